/* The tables of blocks and tickets, and the reference counts that tie them together. */
#include "records/records.h"

enum { RECORDS_PER_LOOK = 1024 }; /* how far a table grows between two looks at the file system */

static uint32_t refuse(zl_pool_t *pool, zl_status_t fault) {
    pool->table_fault = fault;
    return 0;
}

/* Takes the record at the end of a table. 0 if the table is full, or its next step cannot be had. */
static __attribute__((noinline)) uint32_t lengthen(zl_pool_t *pool, zl_table_t table) {
    zl_header_t *header = pool->header;
    bool blocks = table == ZL_BLOCK_TABLE;
    uint32_t *end = blocks ? &header->blocks_end : &header->tickets_end, index = *end;
    if (header->dormant[table].count) return refuse(pool, ZL_NO_MEMORY); /* there was no room to wake a group */
    if (index == (blocks ? pool->max_blocks : pool->max_tickets)) return refuse(pool, ZL_OK);
    if (index % RECORDS_PER_LOOK == 0 && !zl_has_room(pool, ZL_ROOM_AFTER_TABLES_BYTES))
        return refuse(pool, ZL_NO_MEMORY);
    if (index % ZL_STEP_RECORDS == 0) {
        if (!zl_reach_records(pool, blocks ? index + 1 : 0, blocks ? 0 : index + 1, 0))
            return refuse(pool, ZL_NO_ADDRESSES);
        header->growths++;
    }
    ZL_ADD(pool, *end, 1);
    return index;
}

static bool can_wake_group(const zl_pool_t *pool, zl_table_t table) {
    return pool->header->dormant[table].count && zl_has_room(pool, ZL_ROOM_AFTER_TABLES_BYTES);
}

uint32_t zl_new_block(zl_pool_t *pool, zl_kind_t kind, uint64_t size_bytes) {
    zl_header_t *header = pool->header;
    if (!header->free_blocks && can_wake_group(pool, ZL_BLOCK_TABLE)) zl_wake_group(pool, ZL_BLOCK_TABLE);
    uint32_t index = header->free_blocks;
    if (index)
        ZL_SET(pool, header->free_blocks, pool->blocks[index].next);
    else if (!(index = lengthen(pool, ZL_BLOCK_TABLE)))
        return 0;
    zl_block_t *block = &pool->blocks[index];
    ZL_ASSERT(!block->references && !block->first);
    block->generation = ++header->last_number;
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
    if (block->kind == ZL_QUEUE && block->state) zl_unreference(pool, block->state);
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

static void end_dropped_holds_of(zl_pool_t *pool, uint32_t member) {
    for (uint32_t word = 0; word < zl_hold_words(pool); word++) {
        zl_holds_t *holds = zl_holds(pool, member, word);
        for (uint64_t bits = holds->dropped; bits; bits &= bits - 1) {
            uint32_t block = word * 64 + zl_lowest_bit(bits);
            if (holds->held & zl_bit(block)) { /* or else an owner died just after the commit below */
                ZL_SUB(pool, holds->held, zl_bit(block));
                zl_unreference(pool, block);
                zl_commit(pool);
            }
            holds->dropped &= ~zl_bit(block);
        }
    }
}

/* Each flag is cleared before the look that it asks for, so a drop that the look misses has set it again. */
void zl_end_dropped_holds(zl_pool_t *pool) {
    if (!pool->header->has_drops) return;
    pool->header->has_drops = 0;
    for (uint32_t member = 1; member < pool->header->members_end; member++)
        if (pool->members[member].has_drops && atomic_exchange(&pool->members[member].has_drops, 0))
            end_dropped_holds_of(pool, member);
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
    if (!header->free_tickets && can_wake_group(pool, ZL_TICKET_TABLE)) zl_wake_group(pool, ZL_TICKET_TABLE);
    uint32_t index = header->free_tickets;
    if (index)
        ZL_SET(pool, header->free_tickets, pool->tickets[index].next);
    else if (!(index = lengthen(pool, ZL_TICKET_TABLE)))
        return 0;
    zl_ticket_t *ticket = &pool->tickets[index];
    ZL_ASSERT(!ticket->block && pool->blocks[owner].references);
    ticket->serial = ++header->last_number;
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
