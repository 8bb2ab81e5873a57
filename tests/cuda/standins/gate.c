/* The way into every call: symbol lookup, the lock, call counts and injected errors. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

typedef struct {
    char name[64];
    long count;
    int code;
    long after, times; /* fail `times` calls (negative: all) once `after` have passed */
} call_t;

#define MAX_CALLS 512

static call_t calls[MAX_CALLS];
static int call_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int depth;
bool initialised, forked;
int sticky_error;

static call_t *call_named(const char *name) {
    for (int i = 0; i < call_count; i++)
        if (!strcmp(calls[i].name, name)) return &calls[i];
    if (call_count == MAX_CALLS) abort();
    snprintf(calls[call_count].name, sizeof calls[0].name, "%s", name);
    return &calls[call_count++];
}

static int injected_error(call_t *call) {
    const char *setting = getenv("CUDA_STANDIN_FAIL");
    size_t length = strlen(call->name);
    if (setting && !strncmp(setting, call->name, length) && setting[length] == '=') return atoi(setting + length + 1);
    if (!call->times || call->after-- > 0) return OK;
    if (call->times > 0) call->times--;
    return call->code;
}

int gate_enter(const char *name, needs_t needs) {
    /* Only the outermost call counts, so the driver's counts hold none of the runtime's forwarding. */
    if (depth++ == 0) {
        pthread_mutex_lock(&lock);
        if (name) {
            call_t *call = call_named(name);
            call->count++;
            TRY(injected_error(call));
        }
    }
    if (needs == NEEDS_NOTHING) return OK;
    REQUIRE(initialised && !forked, NOT_INITIALIZED);
    if (needs == NEEDS_INIT) return OK;
    REQUIRE(current_device() >= 0, INVALID_CONTEXT);
    return sticky_error;
}

void gate_leave(int *unused) {
    (void)unused;
    if (--depth == 0) pthread_mutex_unlock(&lock);
}

void gate_pause(void) {
    pthread_mutex_unlock(&lock);
    usleep(200);
    pthread_mutex_lock(&lock);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }
static void in_child(void) {
    forked = initialised;
    memory_after_fork();
    pthread_mutex_unlock(&lock);
}
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    (void)flags;
    /* These gained a context argument in 13.0, and only the older form is here. */
    bool other_form = version >= 13000 && (!strcmp(name, "cuCtxGetDevice") || !strcmp(name, "cuCtxSynchronize"));
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = other_form ? NULL : dlsym(self, name);
    dlclose(self);
    if (status) *status = !*function;
    return OK;
}

void standin_fail(const char *name, int code, long after, long times) {
    LOCK();
    call_t *call = call_named(name);
    call->code = code;
    call->after = after;
    call->times = times;
}

const char *standin_call(int index, long *count) {
    LOCK();
    if (index >= call_count) return NULL;
    *count = calls[index].count;
    return calls[index].name;
}

/* Returns the fault that queued work had hit, if any. */
int standin_reset(void) {
    LOCK();
    streams_release();
    int fault = sticky_error;
    sticky_error = OK;
    memset(calls, 0, sizeof calls);
    call_count = 0;
    return fault;
}
