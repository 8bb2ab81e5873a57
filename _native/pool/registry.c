/* The pools that this process has mapped. */
#include "pool/pool.h"

#include <sys/resource.h>

enum { STALE_NS = 2000 * 1000 * 1000, TIDY_NS = 250 * 1000 * 1000, DESCRIPTORS_PER_IDLE_POOL = 8 };
enum { POOLS_THAT_TAKE_STORAGES = 32 };

static zl_pool_t *pools[ZL_MAX_POOLS];
static uint64_t found_ns[ZL_MAX_POOLS]; /* when each was last looked up */
static _Atomic bool is_guest[ZL_MAX_POOLS];
static _Atomic unsigned pools_end; /* there is none from here on */
static _Atomic uint64_t next_tidy_ns;

static void for_each_pool(void (*visit)(zl_pool_t *)) {
    for (unsigned index = 0; index < pools_end; index++)
        if (pools[index]) visit(pools[index]);
}

static void before_fork(void) {
    zl_process_lock();
    for_each_pool(zl_before_fork);
}

static void after_fork_in_parent(void) {
    for_each_pool(zl_after_fork_in_parent);
    zl_process_unlock();
}

static void after_fork_in_child(void) {
    for_each_pool(zl_after_fork_in_child);
    zl_process_unlock();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* This runs after Python's own exit handlers, and so after a program has waited for its children. */
__attribute__((destructor)) static void leave_at_exit(void) {
    zl_process_lock();
    for_each_pool(zl_remove_path_if_last);
    zl_process_unlock();
}

static zl_pool_t *find(uint64_t id) {
    for (unsigned index = 0; index < pools_end; index++) {
        if (pools[index] && zl_id(pools[index]) == id) {
            zl_use_pool(pools[index]);
            found_ns[index] = zl_now_ns();
            return pools[index];
        }
    }
    return NULL;
}

zl_pool_t *zl_find_pool(uint64_t id) {
    zl_process_lock();
    zl_pool_t *pool = find(id);
    zl_process_unlock();
    return pool;
}

/* A pool is mapped once in a process, so that a block has one address: a second mapping gives way to the first. */
zl_status_t zl_register(zl_pool_t **pool) {
    zl_pool_t *fresh = *pool;
    zl_process_lock();
    *pool = find(zl_id(fresh));
    for (unsigned index = 0; !*pool && index < ZL_MAX_POOLS; index++) {
        if (!pools[index]) {
            fresh->registry_index = index;
            *pool = pools[index] = fresh;
            is_guest[index] = false;
            found_ns[index] = zl_now_ns();
            if (index >= pools_end) pools_end = index + 1;
        }
    }
    zl_process_unlock();
    if (*pool != fresh) zl_unmap(fresh);
    return *pool ? ZL_OK : ZL_NO_POOLS;
}

void zl_note_guest(zl_pool_t *pool) { is_guest[pool->registry_index] = true; }

/* A storage keeps its pool mapped. A server that keeps its replies would so keep the pool of every client that it has
 * ever had, unless only the pools in the first places took them. */
bool zl_takes_storages(const zl_pool_t *pool) {
    return pool->registry_index < POOLS_THAT_TAKE_STORAGES || !is_guest[pool->registry_index];
}

void zl_use_pool(zl_pool_t *pool) { atomic_fetch_add_explicit(&pool->uses, 1, memory_order_relaxed); }
void zl_unuse_pool(zl_pool_t *pool) { atomic_fetch_sub_explicit(&pool->uses, 1, memory_order_release); }

static bool has_unread_tickets(zl_pool_t *pool) {
    if (!pool->member) return false; /* so a process that only looks never waits for the lock */
    if (zl_lock(pool)) return true;
    uint32_t ticket = pool->members[pool->member].outbox_ticket;
    bool unread = ticket && pool->blocks[pool->tickets[ticket].block].first;
    zl_unlock(pool);
    return unread;
}

static void close_if_idle(zl_pool_t *pool) {
    if (pool->uses || has_unread_tickets(pool)) return;
    pools[pool->registry_index] = NULL;
    while (pools_end && !pools[pools_end - 1]) pools_end--;
    zl_unmap(pool);
}

void zl_close_idle_pools(void) {
    zl_process_lock();
    for_each_pool(close_if_idle);
    zl_process_unlock();
}

/* Whether no other program has the pool mapped. Relatives share our lock on this byte, and so do not count. */
static bool is_deserted(const zl_pool_t *pool) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = ZL_MAPPED_BYTE, .l_len = 1};
    return fcntl(pool->fd, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK;
}

/* One reply queue or one small tensor keeps its pool mapped, and with it all the memory that its program had. */
static void clear_if_deserted(zl_pool_t *pool) {
    if (!is_guest[pool->registry_index] || !pool->member || !is_deserted(pool) || zl_sweep(pool, true)) return;
    bool found_dead = !pool->next_sweep_ns;
    if (found_dead) zl_make_room(pool);
}

static unsigned most_idle_pools(void) {
    struct rlimit descriptors, addresses;
    if (getrlimit(RLIMIT_NOFILE, &descriptors) || getrlimit(RLIMIT_AS, &addresses)) return 0;
    if (addresses.rlim_cur != RLIM_INFINITY) return 0;
    return (unsigned)zl_min(descriptors.rlim_cur / DESCRIPTORS_PER_IDLE_POOL, ZL_MAX_POOLS / 4);
}

/* Joining a pool takes far longer than a message. So a server whose clients take turns keeps their pools mapped between
 * their requests, within a share of its descriptors. */
void zl_close_stale_pools(bool before_join) {
    if (pools_end < 2) return;
    uint64_t now_ns = zl_now_ns();
    bool is_due = now_ns >= next_tidy_ns;
    if (!before_join && !is_due) return;
    if (is_due) next_tidy_ns = now_ns + TIDY_NS;
    int error = errno;
    zl_process_lock();
    unsigned room = pools_end == ZL_MAX_POOLS ? 0 : most_idle_pools();
    for (unsigned index = 0; index < pools_end; index++) {
        zl_pool_t *pool = pools[index];
        if (pool && pool->uses && is_due) clear_if_deserted(pool);
        if (!pool || pool->uses) continue;
        if (room && now_ns < found_ns[index] + STALE_NS && !is_deserted(pool))
            room--;
        else
            close_if_idle(pool);
    }
    zl_process_unlock();
    errno = error;
}
