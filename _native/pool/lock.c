/* The two locks, and what must be put right before a pool's records can be used: a dead owner's half-done change,
 * growth that this process has not mapped, and holds that were dropped without the lock.
 *
 * A pool's lock is made of one robust mutex, or gate, for each PID namespace (gates.c). A thread takes its own gate and
 * then looks at the others. Of two that do so at once, at least one sees the other, and lets go. The kernel frees a
 * dead thread's gate. While one namespace alone uses the pool, there is nothing to look at. */
#include "pool/pool.h"

#include <linux/futex.h>

enum { SPINS = 500, FIRST_SLEEP_NS = 1000 * 1000, RECHECK_NS = 20 * 1000 * 1000, FIRST_NAP_NS = 10 * 1000 };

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

static pthread_mutex_t *mutex_of(zl_header_t *header, uint32_t gate) {
    return gate == ZL_FIRST_GATE ? &header->mutex : &header->guest_gates[gate - ZL_FIRST_GUEST_GATE].mutex;
}

static pthread_mutex_t *own_mutex(const zl_pool_t *pool) {
    return mutex_of(pool->header, atomic_load_explicit(&pool->gate, memory_order_relaxed));
}

/* The id of the thread that has a gate, or 0. It is in the mutex's futex: the first word in glibc, else as in musl. */
static uint32_t thread_at(zl_header_t *header, uint32_t gate) {
#ifdef __GLIBC__
    const int *futex = &mutex_of(header, gate)->__data.__lock;
#else
    const int *futex = (const int *)mutex_of(header, gate) + 1;
#endif
    return (uint32_t)ZL_RACY(__atomic_load_n(futex, __ATOMIC_ACQUIRE)) & FUTEX_TID_MASK;
}

/* The first gate, other than `except`, that a thread has. */
static uint32_t taken_gate(zl_header_t *header, uint32_t except) {
    for (uint32_t gate = ZL_FIRST_GATE; gate < ZL_FIRST_GUEST_GATE + header->guests_end; gate++)
        if (gate != except && thread_at(header, gate)) return gate;
    return ZL_NO_GATE;
}

bool zl_may_need_repair(const zl_pool_t *pool) {
    return ZL_PEEK(pool->header->needs_repair) && !taken_gate(pool->header, ZL_NO_GATE);
}

int zl_lock_owner(const zl_pool_t *pool) {
    uint32_t gate = taken_gate(pool->header, pool->gate);
    int thread = gate ? -(int)thread_at(pool->header, gate) : pool->gate ? (int)thread_at(pool->header, pool->gate) : 0;
    return thread ? thread : zl_pid_of(pool, ZL_PEEK(pool->header->writer) % ZL_MAX_MEMBERS);
}

/* The later gate gives way at once, and the earlier waits a little for that, so that both do not let go. */
static __attribute__((noinline)) bool others_are_free(zl_pool_t *pool) {
    if (pool->original) return true; /* a glimpse's copies of them never change */
    for (uint32_t spins = 0, other; (other = taken_gate(pool->header, pool->gate)); zl_pause()) {
        if (other > pool->gate && ++spins < SPINS) continue;
        pthread_mutex_unlock(own_mutex(pool));
        return false;
    }
    return true;
}

/* Goes on from the `result` of trying for our gate. Unless we now have the lock, the gate is let go. */
static inline bool is_taken(zl_pool_t *pool, int result) {
    if (result == EOWNERDEAD)
        pthread_mutex_consistent(own_mutex(pool));
    else if (result)
        return false;
#ifndef __x86_64__ /* there, taking a mutex is a full fence already */
    __sync_synchronize();
#endif
    return !pool->header->guests_end || others_are_free(pool);
}

static bool try_once(zl_pool_t *pool) { return is_taken(pool, pthread_mutex_trylock(own_mutex(pool))); }

/* Each trylock takes the mutex's cache line away from its owner, which only reading the futex does not. */
static bool spin(zl_pool_t *pool) {
    for (int spins = 0; spins < SPINS;) {
        do zl_pause();
        while (++spins < SPINS && taken_gate(pool->header, ZL_NO_GATE));
        if (try_once(pool)) return true;
    }
    return false;
}

/* An unlock wakes one waiter. If that one is killed before it takes the mutex, nobody wakes the rest, so each sleeps
 * only for a short while. Another gate's unlock wakes nobody here, so that is waited for in naps. */
static bool sleep_for(zl_pool_t *pool, uint64_t most_ns) {
    uint64_t until_ns = zl_clock_ns(CLOCK_REALTIME) + most_ns;
    struct timespec until = {(time_t)(until_ns / 1000000000), (long)(until_ns % 1000000000)};
    for (uint64_t nap_ns = FIRST_NAP_NS;; nap_ns *= 2) {
        int result = pthread_mutex_timedlock(own_mutex(pool), &until);
        if (is_taken(pool, result)) return true;
        if (result == ETIMEDOUT || 2 * nap_ns > most_ns) return false;
        nanosleep(&(struct timespec){0, (long)nap_ns}, NULL);
    }
}

/* A waiter may have run code that forked into a new namespace, which leaves the child with no gate. */
void zl_sleep_on_lock(zl_pool_t *pool) {
    if (pool->gate && sleep_for(pool, RECHECK_NS)) pthread_mutex_unlock(own_mutex(pool));
}

static void unlock_mutex(zl_pool_t *pool) {
    if (ZL_DEBUG) zl_locked_header = NULL;
    pthread_mutex_unlock(own_mutex(pool));
}

/* The flag is set around all of an owner's changes. Only the compiler needs a fence, as for the journal. */
static inline void set_needs_repair(zl_header_t *header, uint32_t value) {
    atomic_signal_fence(memory_order_seq_cst);
    __atomic_store_n(&header->needs_repair, value, __ATOMIC_RELAXED);
    atomic_signal_fence(memory_order_seq_cst);
}

static void start_journal(zl_pool_t *pool) {
    uint32_t member = atomic_load_explicit(&pool->member, memory_order_relaxed);
    set_needs_repair(pool->header, 1);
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
    bool owner_died = header->needs_repair;
    if ((owner_died && !roll_back_dead_owner(pool)) ||
        (pool->growths != header->growths && !zl_catch_up(pool) && !zl_shrink_mapping(pool))) {
        unlock_mutex(pool);
        return ZL_NO_ADDRESSES;
    }
    start_journal(pool);
    if (owner_died) {
        if (header->relinking) zl_relink_tables(pool);
        zl_count(pool, ZL_REPAIRS, 1);
        ZL_STEP("repaired");
    }
    zl_end_dropped_holds(pool);
    zl_finish_freeing(pool);
    return ZL_OK;
}

/* Goes on from having the lock. Unless it returns ZL_OK, it has let the lock go. */
static inline zl_status_t enter(zl_pool_t *pool) {
    zl_header_t *header = pool->header;
    if (ZL_DEBUG) zl_locked_header = header;
    if (atomic_load_explicit(&pool->forking, memory_order_relaxed)) {
        unlock_mutex(pool);
        return ZL_AGAIN;
    }
    if (header->needs_repair | header->to_free | header->has_drops | (header->growths ^ pool->growths))
        return put_right(pool);
    start_journal(pool);
    return ZL_OK;
}

bool zl_try_lock(zl_pool_t *pool) {
    ZL_ASSERT(!zl_locked_header);
    if (!pool->gate && zl_choose_gate(pool)) return false;
    /* While our last drop still waits, the lock has not been free since, and spinning again would be in vain. */
    return (try_once(pool) || (!pool->members[pool->member].has_drops && spin(pool))) && !enter(pool);
}

static zl_status_t keep_trying(zl_pool_t *pool) {
    for (uint64_t start_ns = 0;;) {
        zl_status_t status = zl_choose_gate(pool);
        if (status) return status;
        if (spin(pool) || sleep_for(pool, FIRST_SLEEP_NS)) {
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
    return pool->gate && try_once(pool) && !enter(pool) ? ZL_OK : lock_slowly(pool);
}

void zl_unlock(zl_pool_t *pool) {
    zl_commit(pool);
    if (pool->header->to_free) zl_finish_freeing(pool);
    set_needs_repair(pool->header, 0);
    unlock_mutex(pool);
    ZL_STEP("unlocked");
}
