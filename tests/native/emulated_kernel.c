/* What QEMU's user mode leaves out of Linux, for the programs that test_c_arm.py links with --wrap.
 *
 * It keeps no lists of robust mutexes, and answers nearly every madvise() with success while it does nothing. */
#include "harness.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/prctl.h>

enum { MOST_LIFELINES = 2 * ZL_MAX_POOLS };

int __real_pthread_mutex_trylock(pthread_mutex_t *mutex);
int __real_pthread_mutex_timedlock(pthread_mutex_t *mutex, const struct timespec *until);
void *__real_mmap(void *address, size_t size_bytes, int protection, int flags, int fd, off_t offset);
int __real_munmap(void *address, size_t size_bytes);
pid_t __real_waitpid(pid_t child, int *status, int options);

static pthread_mutex_t *_Atomic last_gate;
static void *_Atomic not_for_children[MOST_LIFELINES];

static bool has_ended(int thread) {
    char text[256] = "";
    snprintf(text, sizeof text, "/proc/%d/stat", thread);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return errno == ENOENT;
    bool is_zombie = read(fd, text, sizeof text - 1) > 0 && strstr(text, ") Z ");
    close(fd);
    return is_zombie;
}

/* Linux does this as the owner dies. Here its parent does, or the next thread that would sleep on the mutex. */
static void free_if_orphaned(pthread_mutex_t *mutex) {
    int word = __atomic_load_n(&mutex->__data.__lock, __ATOMIC_SEQ_CST), owner = word & FUTEX_TID_MASK;
    if (owner && has_ended(owner))
        __sync_bool_compare_and_swap(&mutex->__data.__lock, word, (word & FUTEX_WAITERS) | FUTEX_OWNER_DIED);
}

int __wrap_pthread_mutex_trylock(pthread_mutex_t *mutex) { return __real_pthread_mutex_trylock(last_gate = mutex); }

int __wrap_pthread_mutex_timedlock(pthread_mutex_t *mutex, const struct timespec *until) {
    free_if_orphaned(mutex);
    return __real_pthread_mutex_timedlock(mutex, until);
}

pid_t __wrap_waitpid(pid_t child, int *status, int options) {
    pid_t found = __real_waitpid(child, status, options);
    if (last_gate) free_if_orphaned(last_gate);
    return found;
}

/* It refuses PR_SET_CHILD_SUBREAPER. That lasts through an exec, so test_c_arm.py sets it before QEMU starts. */
int __wrap_prctl(int option, ...) {
    EXPECT_EQUAL(option, PR_SET_CHILD_SUBREAPER);
    return 0;
}

static void replace(void *old, void *new) {
    for (size_t i = 0; i < MOST_LIFELINES; i++)
        if (not_for_children[i] == old && atomic_compare_exchange_strong(&not_for_children[i], &(void *){old}, new))
            return;
}

/* The core gives these two only for one page. It takes its other ways when the rest are refused. */
int __wrap_madvise(void *address, size_t size_bytes, int advice) {
    (void)size_bytes;
    EXPECT_EQUAL((uintptr_t)address % (size_t)getpagesize(), 0);
    if (advice != MADV_DONTFORK && advice != MADV_DOFORK) return errno = EINVAL, -1;
    replace(address, NULL);
    if (advice == MADV_DONTFORK) replace(NULL, address);
    return 0;
}

/* Linux rounds these sizes up to a page, and QEMU only to 4 KiB. */
void *__wrap_mmap(void *address, size_t size_bytes, int protection, int flags, int fd, off_t offset) {
    EXPECT_EQUAL(((uintptr_t)address | (uintptr_t)offset) % (size_t)getpagesize(), 0);
    return __real_mmap(address, zl_round_up(size_bytes, (size_t)getpagesize()), protection, flags, fd, offset);
}

int __wrap_munmap(void *address, size_t size_bytes) {
    replace(address, NULL);
    if ((uintptr_t)last_gate - (uintptr_t)address < size_bytes) last_gate = NULL;
    return __real_munmap(address, zl_round_up(size_bytes, (size_t)getpagesize()));
}

static void unmap_in_child(void) {
    for (size_t i = 0; i < MOST_LIFELINES; i++)
        if (not_for_children[i]) __wrap_munmap(not_for_children[i], ZL_PAGE_BYTES);
}

/* Its priority puts our fork handler before the core's. */
__attribute__((constructor(101))) static void start(void) {
    pthread_atfork(NULL, NULL, unmap_in_child);
    dprintf(STDOUT_FILENO, "page_bytes=%d\n", getpagesize());
}
