/* The two locks, and repair after a process has died with a pool's lock. */
#include "pool/pool.h"

enum { SPINS = 500, RECHECK_NS = 20 * 1000 * 1000 };

static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;

void zl_process_lock(void) {
    ZL_ASSERT(!zl_locked_header);
    pthread_mutex_lock(&process_lock);
}

void zl_process_unlock(void) { pthread_mutex_unlock(&process_lock); }

/* Undoes what the dead owner had not committed. The resident bitmap is not journalled, so its sum is taken again. */
static void repair(zl_pool_t *pool) {
    zl_header_t *header = pool->header;
    pool->journal = &pool->members[header->writer].journal;
    zl_rollback(pool);
    header->resident_pages = zl_resident_pages(pool, 0, header->resident_end);
    zl_count(pool, ZL_REPAIRS, 1);
    ZL_STEP("repaired");
    pthread_mutex_consistent(&header->mutex);
}

/* Each trylock takes the mutex's cache line away from its owner, which only reading the lock word does not. */
static bool looks_taken(const pthread_mutex_t *mutex) {
#ifdef __GLIBC__
    return __atomic_load_n(&mutex->__data.__lock, __ATOMIC_RELAXED) != 0;
#else
    (void)mutex;
    return false;
#endif
}

/* Goes on after a first try has given `result`. Not inline, so that a try that succeeds need not set this up. */
static __attribute__((noinline)) int keep_trying(pthread_mutex_t *mutex, int result) {
    for (int spin = 0; result == EBUSY && spin < SPINS; result = pthread_mutex_trylock(mutex)) {
        do zl_pause();
        while (++spin < SPINS && looks_taken(mutex));
    }
    /* An unlock wakes one waiter. If that one is killed before it takes the mutex, nobody wakes the rest, so each
     * sleeps only for a short while. */
    while (result != 0 && result != EOWNERDEAD) {
        uint64_t until_ns = zl_clock_ns(CLOCK_REALTIME) + RECHECK_NS;
        struct timespec until = {(time_t)(until_ns / 1000000000), (long)(until_ns % 1000000000)};
        result = pthread_mutex_timedlock(mutex, &until);
    }
    return result;
}

static void unlock_mutex(zl_header_t *header) {
    if (ZL_DEBUG) zl_locked_header = NULL;
    pthread_mutex_unlock(&header->mutex);
}

void zl_lock(zl_pool_t *pool) {
    zl_header_t *header = pool->header;
    ZL_ASSERT(!zl_locked_header);
    for (;;) {
        int result = pthread_mutex_trylock(&header->mutex);
        if (result) result = keep_trying(&header->mutex, result);
        if (ZL_DEBUG) zl_locked_header = header;
        if (result == EOWNERDEAD) repair(pool);
        if (!atomic_load_explicit(&pool->forking, memory_order_relaxed)) break;
        /* Another thread is about to fork, and has the process lock until it has done so. Wait for that. */
        unlock_mutex(header);
        zl_process_lock();
        zl_process_unlock();
    }
    uint32_t member = atomic_load_explicit(&pool->member, memory_order_relaxed);
    header->writer = member;
    pool->journal = &pool->members[member].journal;
    ZL_ASSERT(!pool->journal->length);
    ZL_STEP("locked");
    if (header->to_free) zl_finish_freeing(pool); /* a dead owner's unfinished work */
}

void zl_unlock(zl_pool_t *pool) {
    zl_commit(pool);
    if (pool->header->to_free) zl_finish_freeing(pool);
    unlock_mutex(pool->header);
    ZL_STEP("unlocked");
}
