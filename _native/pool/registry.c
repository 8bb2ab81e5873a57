/* The pools that this process has mapped. */
#include "pool/pool.h"

static zl_pool_t *pools[ZL_MAX_POOLS];

static void for_each_pool(void (*visit)(zl_pool_t *)) {
    for (unsigned index = 0; index < ZL_MAX_POOLS; index++)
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

static zl_pool_t *find(uint64_t id) {
    for (unsigned index = 0; index < ZL_MAX_POOLS; index++) {
        if (pools[index] && zl_id(pools[index]) == id) {
            zl_use_pool(pools[index]);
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
        }
    }
    zl_process_unlock();
    if (*pool != fresh) zl_unmap(fresh);
    return *pool ? ZL_OK : ZL_NO_POOLS;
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
    zl_unmap(pool);
}

void zl_close_idle_pools(void) {
    zl_process_lock();
    for_each_pool(close_if_idle);
    zl_process_unlock();
}
