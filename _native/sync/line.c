/* The line of those who wait on a condition or a barrier.
 *
 * Each waiter is a block with no bytes, so there can be any number, also in a full pool. The line's tickets keep them
 * in order. A waiter sleeps on its block's state and changes it without the pool's lock, so that it can always time out
 * or leave. Whoever next walks the line ends its ticket.
 *
 * Verdicts are given from the front, so no ZL_NOTIFIED waiter stands behind one that is ZL_WAITING. */
#include "sync/sync.h"

/* The wakes that are put off until the pool's lock is free, since a woken thread may take our core. By then a waiter's
 * block may be another's, which at worst ends one spell of its sleep early. */
typedef struct wakes {
    size_t count;
    uint32_t *states[64];
} wakes_t;

static void send_wakes(wakes_t *wakes) {
    while (wakes->count) zl_futex_wake(wakes->states[--wakes->count], 1);
}

static zl_block_t *waiter_of(const zl_pool_t *pool, uint32_t ticket) {
    return &pool->blocks[pool->tickets[ticket].block];
}

static zl_verdict_t verdict_of(const zl_block_t *waiter) { return __atomic_load_n(&waiter->state, __ATOMIC_SEQ_CST); }

static bool is_dead(const zl_pool_t *pool, const zl_block_t *waiter) { return zl_has_ended(pool, waiter->offset); }

static bool decide(zl_block_t *waiter, zl_verdict_t verdict) {
    uint32_t waiting = ZL_WAITING;
    return __atomic_compare_exchange_n(&waiter->state, &waiting, verdict, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static void strike_off(zl_pool_t *pool, uint32_t ticket) {
    zl_end_ticket(pool, ticket);
    zl_commit(pool);
}

/* Only those who had joined by `last_serial` are woken. */
static void wake_first(zl_pool_t *pool, uint32_t line, uint64_t count, zl_verdict_t verdict, uint64_t last_serial,
                       wakes_t *wakes) {
    ZL_FOR_EACH_TICKET (pool, line, ticket) {
        zl_block_t *waiter = waiter_of(pool, ticket);
        if (!count || pool->tickets[ticket].serial > last_serial) break;
        if (verdict_of(waiter) != ZL_WAITING) continue;
        if (is_dead(pool, waiter)) {
            strike_off(pool, ticket);
            continue;
        }
        pool->tickets[ticket].orphaned_ns = last_serial; /* not journalled, because the verdict is not */
        if (!decide(waiter, verdict)) continue;
        ZL_STEP("decided");
        count--;
        if (wakes->count == sizeof wakes->states / sizeof *wakes->states) send_wakes(wakes);
        wakes->states[wakes->count++] = &waiter->state;
    }
}

static void strike_off_finished(zl_pool_t *pool, uint32_t line) {
    ZL_FOR_EACH_TICKET (pool, line, ticket)
        if (verdict_of(waiter_of(pool, ticket)) > ZL_NOTIFIED) strike_off(pool, ticket);
}

zl_status_t zl_line_join(zl_pool_t *pool, uint32_t line, uint32_t *waiter) {
    ZL_ASSERT_LEASED(pool, line);
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    strike_off_finished(pool, line);
    if (!(status = zl_alloc_locked(pool, 0, ZL_WAITER, waiter, NULL))) {
        ZL_SET(pool, pool->blocks[*waiter].offset, zl_identity(pool));
        if (!zl_new_ticket(pool, *waiter, line, false)) {
            status = zl_no_record(pool, ZL_NO_TICKETS);
            zl_drop_lease(pool, *waiter);
        }
    }
    zl_unlock(pool);
    return status;
}

/* A forked child has a lease on its parent's waiters too, and must only let go of that. */
void zl_line_leave(zl_pool_t *pool, uint32_t waiter) {
    zl_block_t *block = &pool->blocks[waiter];
    if (block->offset == zl_identity(pool)) __atomic_store_n(&block->state, ZL_LEFT, __ATOMIC_SEQ_CST);
    ZL_STEP("left");
    zl_release(pool, waiter);
}

zl_status_t zl_line_wake(zl_pool_t *pool, uint32_t line, uint64_t count, zl_verdict_t verdict) {
    ZL_ASSERT_LEASED(pool, line);
    /* Only a waiter that joins during this call can be missed here. */
    if (!ZL_PEEK(pool->blocks[line].first)) return ZL_OK;
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    wakes_t wakes = {0};
    wake_first(pool, line, count, verdict, pool->header->last_number, &wakes);
    strike_off_finished(pool, line);
    zl_unlock(pool);
    send_wakes(&wakes);
    return ZL_OK;
}

zl_status_t zl_line_count(zl_pool_t *pool, uint32_t line, uint64_t *waiting, uint64_t *dead) {
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    *waiting = 0;
    if (dead) *dead = 0;
    ZL_FOR_EACH_TICKET (pool, line, ticket) {
        const zl_block_t *waiter = waiter_of(pool, ticket);
        if (verdict_of(waiter) != ZL_WAITING) continue;
        bool has_died = dead && is_dead(pool, waiter);
        if (verdict_of(waiter) == ZL_WAITING) ++*(has_died ? dead : waiting); /* it may have left before it ended */
    }
    zl_unlock(pool);
    return ZL_OK;
}

/* The first waiter that died with a notification, or 0. */
static uint32_t find_unused_notification(const zl_pool_t *pool, uint32_t line) {
    ZL_FOR_EACH_TICKET (pool, line, ticket) {
        const zl_block_t *waiter = waiter_of(pool, ticket);
        if (verdict_of(waiter) == ZL_WAITING) break;
        /* The second look is for one that left, and then ended, after the first. */
        if (verdict_of(waiter) == ZL_NOTIFIED && is_dead(pool, waiter) && verdict_of(waiter) == ZL_NOTIFIED)
            return ticket;
    }
    return 0;
}

/* A death between passing a notification on and striking it off wakes one waiter too many, and never one too few. */
void zl_line_patrol(zl_pool_t *pool, uint32_t line) {
    if (!zl_try_lock(pool)) return;
    wakes_t wakes = {0};
    for (uint32_t ticket; (ticket = find_unused_notification(pool, line)); strike_off(pool, ticket))
        wake_first(pool, line, 1, ZL_NOTIFIED, pool->tickets[ticket].orphaned_ns, &wakes);
    zl_unlock(pool);
    send_wakes(&wakes);
}

zl_verdict_t zl_waiter_sleep(zl_pool_t *pool, uint32_t waiter, uint64_t timeout_ns) {
    zl_block_t *block = &pool->blocks[waiter];
    if (verdict_of(block) == ZL_WAITING) zl_futex_wait(&block->state, ZL_WAITING, timeout_ns);
    return verdict_of(block);
}

zl_verdict_t zl_waiter_withdraw(zl_pool_t *pool, uint32_t waiter) {
    zl_block_t *block = &pool->blocks[waiter];
    if (block->offset == zl_identity(pool)) decide(block, ZL_REFUSED);
    return verdict_of(block);
}
