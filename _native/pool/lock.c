/* The two locks, and what must be put right before a pool's records can be used: a dead owner's half-done change,
 * growth that this process has not mapped, and holds that were dropped without the lock. */
#include "pool/pool.h"

#include <linux/futex.h>

enum { SPINS = 500, FIRST_SLEEP_NS = 1000 * 1000, RECHECK_NS = 20 * 1000 * 1000 };

zl_status_t (*_Atomic zl_waiter)(zl_pool_t *pool, uint64_t waited_ns);
_Thread_local bool zl_without_waiter;
_Thread_local zl_status_t zl_lock_failure;

static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool has_process_lock;

void zl_process_lock(void) {
    ZL_ASSERT(!zl_locked_header);
    pthread_mutex_lock(&process_lock);
    has_process_lock = true;
}

void zl_process_unlock(void) {
    has_process_lock = false;
    pthread_mutex_unlock(&process_lock);
}

/* The mutex's futex: its owner's thread id and some flags. Only glibc shows where it is. */
#ifdef __GLIBC__
static uint32_t lock_word(const zl_header_t *header) { return (uint32_t)ZL_PEEK(header->mutex.__data.__lock); }
bool zl_may_need_repair(const zl_pool_t *pool) {
    return lock_word(pool->header) & FUTEX_OWNER_DIED || ZL_PEEK(pool->header->needs_repair);
}
#else
static uint32_t lock_word(const zl_header_t *header) { return (void)header, 0; }
bool zl_may_need_repair(const zl_pool_t *pool) { return (void)pool, true; }
#endif

int zl_lock_owner(const zl_pool_t *pool) {
    uint32_t thread = lock_word(pool->header) & FUTEX_TID_MASK;
    return thread ? (int)thread : pool->members[ZL_PEEK(pool->header->writer) % ZL_MAX_MEMBERS].pid;
}

/* Whether `result` says that we have the mutex. The repair is left to a flag, since this process may be unable to. */
static bool is_taken(zl_header_t *header, int result) {
    if (result != EOWNERDEAD) return result == 0;
    header->needs_repair = 1;
    atomic_signal_fence(memory_order_seq_cst);
    pthread_mutex_consistent(&header->mutex);
    return true;
}

static bool try_once(zl_header_t *header) { return is_taken(header, pthread_mutex_trylock(&header->mutex)); }

/* Each trylock takes the mutex's cache line away from its owner, which only reading the lock word does not. */
static bool spin(zl_header_t *header) {
    for (int spins = 0; spins < SPINS;) {
        do zl_pause();
        while (++spins < SPINS && lock_word(header));
        if (try_once(header)) return true;
    }
    return false;
}

/* An unlock wakes one waiter. If that one is killed before it takes the mutex, nobody wakes the rest, so each sleeps
 * only for a short while. */
static bool sleep_for(zl_header_t *header, uint64_t most_ns) {
    uint64_t until_ns = zl_clock_ns(CLOCK_REALTIME) + most_ns;
    struct timespec until = {(time_t)(until_ns / 1000000000), (long)(until_ns % 1000000000)};
    return is_taken(header, pthread_mutex_timedlock(&header->mutex, &until));
}

void zl_sleep_on_lock(zl_pool_t *pool) {
    if (sleep_for(pool->header, RECHECK_NS)) pthread_mutex_unlock(&pool->header->mutex);
}

static void unlock_mutex(zl_header_t *header) {
    if (ZL_DEBUG) zl_locked_header = NULL;
    pthread_mutex_unlock(&header->mutex);
}

static void start_journal(zl_pool_t *pool) {
    uint32_t member = atomic_load_explicit(&pool->member, memory_order_relaxed);
    pool->header->writer = member;
    pool->journal = &pool->members[member].journal;
    ZL_ASSERT(!pool->journal->length);
    ZL_STEP("locked");
}

/* Undoes what the dead owner had not committed, and works out again what is not journalled. */
static bool roll_back_dead_owner(zl_pool_t *pool) {
    zl_header_t *header = pool->header;
    pool->journal = &pool->members[header->writer].journal;
    for (uint64_t entry = 0; entry < pool->journal->length; entry++)
        if (!zl_reach(pool, (char *)header + pool->journal->entries[entry].where, 1)) return false;
    zl_rollback(pool);
    header->resident_pages = zl_resident_pages(pool, 0, header->resident_end);
    header->growths++;
    for (uint32_t member = 1; member < header->members_end; member++) pool->members[member].has_drops = 1;
    header->has_drops = 1;
    return true;
}

static __attribute__((noinline)) zl_status_t put_right(zl_pool_t *pool) {
    zl_header_t *header = pool->header;
    if ((header->needs_repair && !roll_back_dead_owner(pool)) ||
        (pool->growths != header->growths && !zl_catch_up(pool) && !zl_shrink_mapping(pool))) {
        unlock_mutex(header);
        return ZL_NO_ADDRESSES;
    }
    start_journal(pool);
    if (header->needs_repair) {
        if (header->relinking) zl_relink_tables(pool);
        zl_count(pool, ZL_REPAIRS, 1);
        ZL_STEP("repaired");
        header->needs_repair = 0;
    }
    zl_end_dropped_holds(pool);
    zl_finish_freeing(pool);
    return ZL_OK;
}

/* Goes on from having the mutex. Unless it returns ZL_OK, it has let the mutex go. */
static inline zl_status_t enter(zl_pool_t *pool) {
    zl_header_t *header = pool->header;
    if (ZL_DEBUG) zl_locked_header = header;
    if (atomic_load_explicit(&pool->forking, memory_order_relaxed)) {
        unlock_mutex(header);
        return ZL_AGAIN;
    }
    if (header->needs_repair | header->to_free | header->has_drops | (header->growths ^ pool->growths))
        return put_right(pool);
    start_journal(pool);
    return ZL_OK;
}

bool zl_try_lock(zl_pool_t *pool) {
    ZL_ASSERT(!zl_locked_header);
    /* While our last drop still waits, the lock has not been free since, and spinning again would be in vain. */
    return (try_once(pool->header) || (!pool->members[pool->member].has_drops && spin(pool->header))) && !enter(pool);
}

static zl_status_t keep_trying(zl_pool_t *pool) {
    for (uint64_t start_ns = 0;;) {
        zl_status_t status = ZL_OK;
        if (spin(pool->header) || sleep_for(pool->header, FIRST_SLEEP_NS)) {
            if ((status = enter(pool)) != ZL_AGAIN) return status;
            zl_process_lock(); /* another thread is about to fork, and has this lock until it has done so */
            zl_process_unlock();
            continue;
        }
        if (has_process_lock) return ZL_GAVE_UP;
        if (!start_ns) start_ns = zl_now_ns();
        zl_status_t (*waiter)(zl_pool_t *, uint64_t) = zl_waiter;
        if (!waiter || zl_without_waiter)
            zl_sleep_on_lock(pool);
        else if ((status = waiter(pool, zl_now_ns() - start_ns)))
            return status;
    }
}

/* Not inline, so that a first try that succeeds need not set this up. */
static __attribute__((noinline)) zl_status_t lock_slowly(zl_pool_t *pool) {
    zl_status_t status = keep_trying(pool);
    if (status && !has_process_lock) zl_lock_failure = status;
    return status;
}

zl_status_t zl_lock(zl_pool_t *pool) {
    ZL_ASSERT(!zl_locked_header);
    return try_once(pool->header) && !enter(pool) ? ZL_OK : lock_slowly(pool);
}

void zl_unlock(zl_pool_t *pool) {
    zl_commit(pool);
    if (pool->header->to_free) zl_finish_freeing(pool);
    unlock_mutex(pool->header);
    ZL_STEP("unlocked");
}
