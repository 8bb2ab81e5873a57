/* Leases, from allocating a block to releasing it, and the tickets by which a block passes to another process. */
#include "pool/pool.h"

#include <sched.h>

enum { ERRAND_ROOM_BYTES = 8 << 20 }; /* how far errands may pass the limit */

bool zl_retain_if_leased(zl_pool_t *pool, uint32_t block) {
    uint32_t seen = atomic_load_explicit(&pool->leases[block], memory_order_acquire);
    while (seen && seen != ZL_DROPPING)
        if (atomic_compare_exchange_weak(&pool->leases[block], &seen, seen + 1)) return true;
    return false;
}

static bool release_unless_last(zl_pool_t *pool, uint32_t block) {
    uint32_t seen = atomic_load_explicit(&pool->leases[block], memory_order_acquire);
    while (seen != 1)
        if (atomic_compare_exchange_weak(&pool->leases[block], &seen, seen - 1)) return true;
    return false;
}

void zl_add_lease(zl_pool_t *pool, uint32_t block, uint32_t ticket_to_end) {
    ZL_ASSERT(pool->member);
    zl_holds_t *holds = zl_holds(pool, pool->member, block / 64);
    bool was_leased = zl_retain_if_leased(pool, block);
    if (!was_leased) {
        /* Another thread may have dropped the hold since we took the lock. Let it finish, and take the drop back. */
        while (pool->leases[block]) sched_yield();
        if (holds->dropped & zl_bit(block)) holds->dropped &= ~zl_bit(block);
    }
    if (!(holds->held & zl_bit(block))) {
        ZL_ADD(pool, holds->held, zl_bit(block));
        ZL_ADD(pool, pool->blocks[block].references, 1);
    }
    if (ticket_to_end) zl_end_ticket(pool, ticket_to_end);
    zl_commit(pool);
    /* At 0 no other thread has a lease to copy or end, so a store will do. Its release order lets zl_retain_if_held(),
     * which takes no lock, see the block's current generation. */
    if (!was_leased) atomic_store_explicit(&pool->leases[block], 1, memory_order_release);
}

/* A forked child that could not be enrolled has leases without holds: another member holds those blocks for it. Without
 * the lock this is still exact, since our bit does not change while we have a lease. */
static bool is_held(const zl_pool_t *pool, uint32_t block) {
    return pool->member && ZL_PEEK(zl_holds(pool, pool->member, block / 64)->held) & zl_bit(block);
}

void zl_drop_lease(zl_pool_t *pool, uint32_t block) {
    ZL_ASSERT_LOCKED(pool);
    ZL_ASSERT_LEASED(pool, block);
    if (atomic_fetch_sub(&pool->leases[block], 1) > 1 || !is_held(pool, block)) return;
    ZL_SUB(pool, zl_holds(pool, pool->member, block / 64)->held, zl_bit(block));
    zl_unreference(pool, block);
    zl_commit(pool);
}

/* Ends a lease without the pool's lock. If it was the last, the lock's next owner ends the hold. */
static __attribute__((noinline)) void drop_for_later(zl_pool_t *pool, uint32_t block) {
    for (pool->droppers++; pool->forking; pool->droppers++) {
        pool->droppers--;
        zl_process_lock(); /* the thread that forks has it until it has done so */
        zl_process_unlock();
    }
    for (uint32_t one = 1; !release_unless_last(pool, block); one = 1) {
        if (!atomic_compare_exchange_strong(&pool->leases[block], &one, ZL_DROPPING)) continue;
        if (is_held(pool, block)) {
            zl_holds(pool, pool->member, block / 64)->dropped |= zl_bit(block);
            ZL_STEP("dropped");
            pool->members[pool->member].has_drops = 1;
            ZL_STEP("member has drops");
            pool->header->has_drops = 1;
        }
        pool->leases[block] = 0;
        break;
    }
    pool->droppers--;
}

static zl_status_t place(zl_pool_t *pool, zl_block_t *block, zl_range_t *to_warm) {
    zl_heap_t *heap = &pool->header->heap;
    bool errand = block->kind != ZL_DATA && block->kind != ZL_CTYPES && block->size_bytes <= ZL_ERRAND_BYTES;
    uint64_t limit_bytes = pool->header->settings.limit_bytes + (errand ? ERRAND_ROOM_BYTES : 0);
    uint32_t pages = 0, kept_run = heap->kept_run;
    if (block->size_bytes > limit_bytes) return ZL_LIMIT;
    zl_status_t status = zl_heap_alloc(pool, heap, block, &pages);
    if (status) return status;
    if (!pages)
        return ZL_WITH_ROOM(pool, zl_reach(pool, pool->data + block->offset, block->size_bytes)) ? ZL_OK
                                                                                                 : ZL_NO_ADDRESSES;
    if (heap->used_pages * ZL_PAGE_BYTES > limit_bytes) return ZL_LIMIT;
    bool is_warm = block->run == kept_run || zl_is_resident(pool, block->run, pages);
    if (!is_warm && !to_warm) return ZL_COLD;
    if (!ZL_WITH_ROOM(pool, zl_reach_pages(pool, (zl_range_t){block->run, pages}))) return ZL_NO_ADDRESSES;
    if (!is_warm) *to_warm = zl_mark_resident(pool, block->run, pages);
    return ZL_OK;
}

zl_status_t zl_alloc_locked(zl_pool_t *pool, uint64_t size_bytes, zl_kind_t kind, uint32_t *block,
                            zl_range_t *to_warm) {
    zl_heap_make_way(pool, &pool->header->heap, size_bytes);
    if (!(*block = zl_new_block(pool, kind, size_bytes))) return zl_no_record(pool, ZL_NO_BLOCKS);
    if (!size_bytes) pool->blocks[*block].offset = 0; /* what a ZL_WAITER has left there is no place */
    zl_status_t status = size_bytes ? place(pool, &pool->blocks[*block], to_warm) : ZL_OK;
    if (status)
        zl_rollback(pool);
    else
        zl_add_lease(pool, *block, 0);
    return status;
}

zl_status_t zl_alloc(zl_pool_t *pool, uint64_t size_bytes, zl_kind_t kind, int may_grow, uint32_t *block) {
    zl_range_t to_warm = {0, 0};
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    status = zl_alloc_locked(pool, size_bytes, kind, block, may_grow ? &to_warm : NULL);
    zl_unlock(pool);
    if (!status && !to_warm.pages && size_bytes >= ZL_HUGE_PAGE_BYTES) zl_collapse_some(pool, *block);
    if (!to_warm.pages) return status;
    /* Cached pages make way for the new ones. */
    if ((status = zl_trim(pool)) || (status = zl_warm(pool, to_warm))) zl_release(pool, *block);
    if (status == ZL_NO_MEMORY && zl_make_room(pool) == ZL_GAVE_UP) return ZL_GAVE_UP;
    return status;
}

void zl_retain(zl_pool_t *pool, uint32_t block) {
    ZL_ASSERT_LEASED(pool, block);
    atomic_fetch_add(&pool->leases[block], 1);
}

bool zl_retain_if_held(zl_pool_t *pool, uint32_t block, uint64_t generation) {
    if (!zl_retain_if_leased(pool, block)) return false;
    if (pool->blocks[block].generation == generation) return true;
    zl_release(pool, block);
    return false;
}

void zl_release(zl_pool_t *pool, uint32_t block) {
    ZL_ASSERT_LEASED(pool, block);
    if (release_unless_last(pool, block)) return;
    if (!zl_try_lock(pool)) {
        drop_for_later(pool, block);
        return;
    }
    zl_drop_lease(pool, block);
    zl_unlock_and_trim(pool);
}

void zl_name(zl_pool_t *pool, uint32_t block, zl_handle_t *handle) {
    *handle = (zl_handle_t){.block = block,
                            .pool_id = zl_id(pool),
                            .generation = pool->blocks[block].generation,
                            .pid = pool->pid,
                            .fd = pool->fd};
}

/* This member's outbox: the scope for tickets that travel by a channel which is not ours, so that we cannot tell when
 * it ends. ZL_ROOT keeps the outbox, so it outlasts its member. 0 if a table is full. */
static uint32_t outbox(zl_pool_t *pool) {
    zl_member_t *member = &pool->members[pool->member];
    if (!member->outbox_ticket) {
        uint32_t scope = zl_new_block(pool, ZL_SCOPE, 0),
                 ticket = scope ? zl_new_ticket(pool, scope, ZL_ROOT, false) : 0;
        if (!ticket) return 0;
        ZL_SET(pool, member->outbox_ticket, ticket);
    }
    return pool->tickets[member->outbox_ticket].block;
}

zl_status_t zl_offer(zl_pool_t *pool, uint32_t block, uint32_t scope, zl_handle_t *handle) {
    ZL_ASSERT_LEASED(pool, block);
    zl_name(pool, block, handle);
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    if ((scope || (scope = outbox(pool))) && (handle->ticket = zl_new_ticket(pool, block, scope, false))) {
        handle->ticket_serial = pool->tickets[handle->ticket].serial;
    } else {
        zl_rollback(pool);
        status = zl_no_record(pool, ZL_NO_TICKETS);
    }
    zl_unlock(pool);
    return status;
}

/* The handle's ticket, or 0 if it has ended. Only tickets in a scope are ever named by a handle. */
static uint32_t ticket_of(const zl_pool_t *pool, const zl_handle_t *handle) {
    if (handle->ticket >= pool->header->tickets_end) return 0;
    const zl_ticket_t *ticket = &pool->tickets[handle->ticket];
    bool same = ticket->block && ticket->block == handle->block && ticket->serial == handle->ticket_serial;
    return same && ticket->owner != ZL_ROOT && pool->blocks[ticket->owner].kind == ZL_SCOPE ? handle->ticket : 0;
}

static zl_status_t match(const zl_block_t *block, const zl_handle_t *handle, zl_kind_t kind) {
    return block->generation != handle->generation ? ZL_EXPIRED : block->kind != kind ? ZL_DAMAGED : ZL_OK;
}

zl_status_t zl_claim(zl_pool_t *pool, const zl_handle_t *handle, zl_kind_t kind) {
    if (handle->pool_id != zl_id(pool) || handle->block <= ZL_ROOT || handle->block >= pool->max_blocks)
        return ZL_DAMAGED;
    const zl_block_t *block = &pool->blocks[handle->block];
    /* A handle without a ticket came in a queue's message, and the get has leased its block already, so no lock is
     * needed. A GPU block always takes the lock, because zl_revoke() may be changing its generation. */
    if (!handle->ticket && kind == ZL_DATA && zl_retain_if_held(pool, handle->block, handle->generation)) {
        if (block->kind == kind) return ZL_OK;
        zl_release(pool, handle->block);
    }
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    status = handle->block < pool->header->blocks_end && block->references ? match(block, handle, kind) : ZL_EXPIRED;
    if (!status && !ZL_WITH_ROOM(pool, zl_reach_block(pool, handle->block))) status = ZL_NO_ADDRESSES;
    if (!status) zl_add_lease(pool, handle->block, ticket_of(pool, handle));
    zl_unlock(pool);
    return status;
}

zl_status_t zl_retire(zl_pool_t *pool, const zl_handle_t *handle) {
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    uint32_t ticket = ticket_of(pool, handle);
    if (ticket) zl_end_ticket(pool, ticket);
    zl_unlock_and_trim(pool);
    return ZL_OK;
}

void zl_clear_scope(zl_pool_t *pool, uint32_t scope) {
    ZL_ASSERT_LEASED(pool, scope);
    if (zl_lock(pool)) return;
    for (; pool->blocks[scope].first; zl_commit(pool)) zl_end_ticket(pool, pool->blocks[scope].first);
    zl_unlock_and_trim(pool);
}

uint32_t zl_references(zl_pool_t *pool, uint32_t block) {
    if (zl_lock(pool)) return UINT32_MAX;
    uint32_t references = pool->blocks[block].references;
    zl_unlock(pool);
    return references;
}
