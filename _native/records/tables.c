/* The tables of blocks and tickets, and the reference counts that tie them together. */
#include "records/records.h"

uint32_t zl_new_block(zl_pool_t *pool, zl_kind_t kind, uint64_t size_bytes) {
    zl_header_t *header = pool->header;
    uint32_t index = header->free_blocks;
    if (index)
        ZL_SET(pool, header->free_blocks, pool->blocks[index].next);
    else if ((index = header->blocks_end) < pool->max_blocks)
        ZL_ADD(pool, header->blocks_end, 1);
    else
        return 0;
    zl_block_t *block = &pool->blocks[index];
    ZL_ASSERT(!block->references && !block->first);
    block->generation++;
    block->kind = kind;
    block->size_bytes = size_bytes;
    block->slab = 0;
    block->state = ZL_BEING_MADE;
    return index;
}

static void free_block(zl_pool_t *pool, uint32_t index) {
    zl_block_t *block = &pool->blocks[index];
    if (block->slab)
        zl_slab_free(pool, block);
    else if (block->size_bytes)
        zl_heap_free(pool, &pool->header->heap, block);
    ZL_SET(pool, block->next, pool->header->free_blocks);
    ZL_SET(pool, pool->header->free_blocks, index);
}

/* A block may own more tickets than one journal could end. So a block that owns any goes on the `to_free` list, and
 * zl_finish_freeing() ends them one commit at a time. */
void zl_unreference(zl_pool_t *pool, uint32_t index) {
    zl_block_t *block = &pool->blocks[index];
    ZL_SUB(pool, block->references, 1);
    if (block->references) return;
    if (!block->first) {
        free_block(pool, index);
        return;
    }
    ZL_SET(pool, block->next, pool->header->to_free);
    ZL_SET(pool, pool->header->to_free, index);
}

void zl_finish_freeing(zl_pool_t *pool) {
    for (uint32_t index; (index = pool->header->to_free); zl_commit(pool)) {
        zl_block_t *block = &pool->blocks[index];
        if (block->first) {
            zl_end_ticket(pool, block->first);
        } else {
            ZL_SET(pool, pool->header->to_free, block->next);
            free_block(pool, index);
        }
    }
}

/* The two links that point at a ticket. Each is in its neighbour, or at an end of the list in the block that owns
 * it. */
static uint32_t *link_before(zl_pool_t *pool, const zl_ticket_t *ticket) {
    return ticket->prev ? &pool->tickets[ticket->prev].next : &pool->blocks[ticket->owner].first;
}

static uint32_t *link_after(zl_pool_t *pool, const zl_ticket_t *ticket) {
    return ticket->next ? &pool->tickets[ticket->next].prev : &pool->blocks[ticket->owner].last;
}

uint32_t zl_new_ticket(zl_pool_t *pool, uint32_t block, uint32_t owner, bool at_front) {
    zl_header_t *header = pool->header;
    uint32_t index = header->free_tickets;
    if (index)
        ZL_SET(pool, header->free_tickets, pool->tickets[index].next);
    else if ((index = header->tickets_end) < pool->max_tickets)
        ZL_ADD(pool, header->tickets_end, 1);
    else
        return 0;
    zl_ticket_t *ticket = &pool->tickets[index];
    ZL_ASSERT(!ticket->block && pool->blocks[owner].references);
    ticket->serial++;
    ticket->orphaned_ns = 0;
    ticket->owner = owner;
    ticket->prev = at_front ? 0 : pool->blocks[owner].last;
    ZL_SET(pool, ticket->next, at_front ? pool->blocks[owner].first : 0);
    ZL_SET(pool, ticket->block, block);
    uint32_t *before = link_before(pool, ticket), *after = link_after(pool, ticket);
    ZL_SET(pool, *before, index);
    ZL_SET(pool, *after, index);
    ZL_ADD(pool, pool->blocks[block].references, 1);
    return index;
}

void zl_end_ticket(zl_pool_t *pool, uint32_t index) {
    zl_ticket_t *ticket = &pool->tickets[index];
    uint32_t block = ticket->block, *before = link_before(pool, ticket), *after = link_after(pool, ticket);
    ZL_ASSERT(block && *before == index && *after == index);
    ZL_SET(pool, *before, ticket->next);
    ZL_SET(pool, *after, ticket->prev);
    ZL_SET(pool, ticket->block, 0);
    ZL_SET(pool, ticket->next, pool->header->free_tickets);
    ZL_SET(pool, pool->header->free_tickets, index);
    zl_unreference(pool, block);
}
