/* Streams and the work queued on them.
 *
 * Work runs as soon as it can, unless its stream is held. A held stream is the laziest GPU that the contract allows:
 * it runs only what a host synchronisation depends on, or what a test tells it to run. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "standin.h"

enum { LEGACY_STREAM = 1, NON_BLOCKING = 1, WAIT_GEQ = 0, WAIT_EQ, WAIT_AND, WAIT_NOR };

/* The first entries are the devices' default streams. No entry is reused, so a stale handle is always caught. */
stream_t streams[MAX_STREAMS] = {{.open = true, .device = 0}, {.open = true, .device = 1}};
int stream_count = DEVICE_COUNT;
static bool all_held, polling;

static bool is_default(const stream_t *stream) { return stream < streams + DEVICE_COUNT; }

int stream_resolve(stream_t **stream) {
    if ((uintptr_t)*stream <= LEGACY_STREAM) *stream = &streams[current_device()];
    uintptr_t distance = (uintptr_t)*stream - (uintptr_t)streams;
    REQUIRE(distance < sizeof streams && distance % sizeof **stream == 0 && (*stream)->open, INVALID_HANDLE);
    return OK;
}

static bool value_arrived(const work_t *work) {
    bool wide = work->size_bytes == 8;
    uint64_t word = wide ? __atomic_load_n((uint64_t *)work->target, __ATOMIC_ACQUIRE)
                         : __atomic_load_n((uint32_t *)work->target, __ATOMIC_ACQUIRE);
    switch (work->compare) {
    case WAIT_EQ: return word == work->value;
    case WAIT_AND: return word & work->value;
    case WAIT_NOR: return wide ? ~(word | work->value) != 0 : (uint32_t)~(word | work->value) != 0;
    default: return wide ? (int64_t)(word - work->value) >= 0 : (int32_t)(word - work->value) >= 0;
    }
}

static bool advance(stream_t *stream, uint64_t position, bool forced);

/* A forced wait pulls in the write that it waits for, if this process has queued one. */
static void force_writers(const work_t *wait) {
    for (stream_t *stream = streams; stream < streams + stream_count && !value_arrived(wait); stream++) {
        uint64_t position = stream->completed + 1;
        const work_t *work = stream->first;
        for (; work && (work->action != WRITE_VALUE || work->target != wait->target); work = work->next) position++;
        if (work) advance(stream, position, true);
    }
}

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static _Thread_local double copying_seconds;
double standin_copying_seconds(void) { return copying_seconds; }

/* Returns false if the work has to wait. */
static bool perform(const work_t *work, bool forced) {
    if ((work->target_known && !reachable(work->target, work->size_bytes, OWNING_DEVICE, 0)) ||
        (work->source_known && !reachable(work->source, work->size_bytes, OWNING_DEVICE, 0))) {
        sticky_error = ILLEGAL_ADDRESS;
        return true;
    }
    switch (work->action) {
    case COPY:
        copying_seconds -= thread_seconds();
        memmove(work->target, work->source, work->size_bytes);
        copying_seconds += thread_seconds();
        break;
    case FILL: memset(work->target, (int)work->value, work->size_bytes); break;
    case WRITE_VALUE:
        if (work->size_bytes == 8)
            __atomic_store_n((uint64_t *)work->target, work->value, __ATOMIC_RELEASE);
        else
            __atomic_store_n((uint32_t *)work->target, (uint32_t)work->value, __ATOMIC_RELEASE);
        break;
    case WAIT_VALUE:
        if (forced) force_writers(work);
        return value_arrived(work);
    case WAIT_STREAM: return forced ? advance(work->other, work->value, true) : work->other->completed >= work->value;
    }
    return true;
}

static bool advance(stream_t *stream, uint64_t position, bool forced) {
    static bool advancing[MAX_STREAMS]; /* streams that wait for each other must stall, not recurse */
    bool *active = &advancing[stream - streams];
    if (!*active) {
        *active = true;
        for (work_t *work; stream->completed < position && perform(work = stream->first, forced);) {
            stream->first = work->next;
            stream->completed++;
            if (work->staged) free((void *)work->source);
            free(work);
        }
        *active = false;
    }
    return stream->completed >= position;
}

/* Runs what can run on `only`, or on every stream that is not held. Returns whether any of those is left waiting. */
static bool run_ready(stream_t *only, bool despite_holds) {
    bool waiting, progressed;
    do {
        waiting = progressed = false;
        for (stream_t *stream = streams; stream < streams + stream_count; stream++) {
            if ((only && stream != only) || (!despite_holds && !stream->only_waits && (all_held || stream->held)))
                continue;
            uint64_t before = stream->completed;
            waiting |= !advance(stream, stream->submitted, false);
            progressed |= stream->completed != before;
        }
    } while (progressed);
    return waiting;
}

/* Another process can end a wait at any time, so a thread watches for as long as there is one. */
static void *poll_waits(void *unused) {
    LOCK();
    while (run_ready(NULL, false)) gate_pause();
    polling = false;
    return unused;
}

static void schedule(void) {
    pthread_t thread;
    if (forked || !run_ready(NULL, false) || polling) return;
    if (pthread_create(&thread, NULL, poll_waits, NULL)) abort();
    pthread_detach(thread);
    polling = true;
}

static void append(stream_t *stream, work_t work) {
    work_t *queued = malloc(sizeof *queued);
    *queued = work;
    queued->next = NULL;
    *(stream->first ? &stream->last->next : &stream->first) = queued;
    stream->last = queued;
    stream->submitted++;
}

/* A device's default stream and its blocking streams wait for each other. */
static int join_implicitly(stream_t *stream) {
    for (stream_t *other = streams; other < streams + stream_count; other++) {
        if (other->device != stream->device) continue;
        if (!(is_default(stream) && other->blocking) && !(stream->blocking && is_default(other))) continue;
        if (other->capture) return capture_invalidate(other->capture, CAPTURE_IMPLICIT);
        if (other->first) append(stream, (work_t){.action = WAIT_STREAM, .other = other, .value = other->submitted});
    }
    return OK;
}

int stream_submit(stream_t *stream, work_t work) {
    if (stream->capture) return capture_append(stream->capture, work);
    TRY(join_implicitly(stream));
    append(stream, work);
    schedule();
    return OK;
}

int stream_finish(stream_t *stream, uint64_t position) {
    while (!advance(stream, position, true)) gate_pause();
    schedule();
    return sticky_error;
}

int device_finish(int device) {
    for (stream_t *stream = streams; stream < streams + stream_count; stream++)
        if (stream->device == device && stream->first) TRY(stream_finish(stream, stream->submitted));
    return OK;
}

int cuStreamCreate(stream_t **stream, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags <= NON_BLOCKING, INVALID_VALUE);
    REQUIRE(stream_count < MAX_STREAMS, OUT_OF_MEMORY);
    *stream = &streams[stream_count++];
    **stream = (stream_t){.open = true, .blocking = !flags, .device = current_device()};
    return OK;
}

int cuStreamDestroy(stream_t *stream) {
    ENTER(NEEDS_CONTEXT);
    TRY(stream_resolve(&stream));
    REQUIRE(!is_default(stream), INVALID_HANDLE);
    stream->open = false;
    return OK;
}

int cuStreamGetId(stream_t *stream, unsigned long long *id) {
    ENTER(NEEDS_CONTEXT);
    TRY(stream_resolve(&stream));
    *id = (unsigned long long)(stream - streams) + 1;
    return OK;
}

static int prepare_inspection(stream_t **stream) {
    TRY(stream_resolve(stream));
    if ((*stream)->capture) return capture_invalidate((*stream)->capture, CAPTURE_UNSUPPORTED);
    TRY(capture_forbid_unsafe_call());
    return is_default(*stream) ? join_implicitly(*stream) : OK;
}

int cuStreamQuery(stream_t *stream) {
    ENTER(NEEDS_CONTEXT);
    TRY(prepare_inspection(&stream));
    schedule();
    return stream->first ? NOT_READY : OK;
}

int cuStreamSynchronize(stream_t *stream) {
    ENTER(NEEDS_CONTEXT);
    TRY(prepare_inspection(&stream));
    return stream_finish(stream, stream->submitted);
}

int cuCtxSynchronize(void) {
    ENTER(NEEDS_CONTEXT);
    for (stream_t *stream = streams; stream < streams + stream_count; stream++)
        if (stream->capture && stream->device == current_device())
            return capture_invalidate(stream->capture, CAPTURE_UNSUPPORTED);
    return device_finish(current_device());
}

void streams_release(void) {
    all_held = false;
    for (int i = 0; i < stream_count; i++) streams[i].held = false;
    schedule();
}

/* The controls take a stream and, to tell default streams apart, a device. Device -1 means every stream. */
static int select_stream(stream_t **stream, int device) {
    REQUIRE(device < DEVICE_COUNT, INVALID_DEVICE);
    if (device < 0)
        *stream = NULL;
    else if ((uintptr_t)*stream <= LEGACY_STREAM)
        *stream = &streams[device];
    return *stream ? stream_resolve(stream) : OK;
}

int standin_hold(stream_t *stream, int device, int held) {
    LOCK();
    TRY(select_stream(&stream, device));
    *(stream ? &stream->held : &all_held) = held;
    schedule();
    return OK;
}

int standin_run(stream_t *stream, int device) {
    LOCK();
    TRY(select_stream(&stream, device));
    run_ready(stream, true);
    schedule();
    return OK;
}

int standin_pending(stream_t *only, int device, long *count) {
    LOCK();
    TRY(select_stream(&only, device));
    *count = 0;
    for (stream_t *stream = streams; stream < streams + stream_count; stream++)
        if (!only || stream == only) *count += (long)(stream->submitted - stream->completed);
    return OK;
}
