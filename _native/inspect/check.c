/* Verifies the invariants of layout.h from scratch. It takes time in proportion to the pool, and is for tests. */
#include "inspect/inspect.h"

typedef struct tally {
    uint32_t *references; /* for each block, as counted here */
    uint64_t free_runs, open_spans, used_runs, used_slots;
} tally_t;

static const char *check_holds(zl_pool_t *pool, tally_t *tally) {
    for (uint32_t index = 0; index < pool->header->members_end; index++) {
        const zl_member_t *member = &pool->members[index];
        REQUIRE(member->journal.length == 0);
        REQUIRE(!member->outbox_ticket || (member->taken && pool->tickets[member->outbox_ticket].owner == ZL_ROOT));
        ZL_FOR_EACH_HOLD (pool, index, block) {
            REQUIRE((index == 0 || member->taken) && block && block < pool->header->blocks_end);
            REQUIRE(index != pool->member || !index || pool->leases[block] > 0 ||
                    zl_holds(pool, index, (uint32_t)block / 64)->dropped & zl_bit(block));
            tally->references[block]++;
        }
    }
    for (uint32_t block = 1; block < pool->header->blocks_end; block++) {
        uint64_t kept = zl_holds(pool, pool->member, block / 64)->held | zl_holds(pool, 0, block / 64)->held;
        uint32_t leases = pool->leases[block];
        REQUIRE(!leases || leases == ZL_DROPPING || kept & zl_bit(block));
    }
    return NULL;
}

static const char *check_tickets(zl_pool_t *pool, tally_t *tally) {
    const zl_header_t *header = pool->header;
    uint32_t seen = 1;
    for (uint32_t owner = 1; owner < header->blocks_end; owner++) {
        const zl_block_t *block = &pool->blocks[owner];
        uint32_t prev = 0, owned = 0;
        for (uint32_t index = block->first; index; prev = index, index = pool->tickets[index].next, owned++) {
            REQUIRE(index < header->tickets_end && seen++ < header->tickets_end);
            const zl_ticket_t *ticket = &pool->tickets[index];
            REQUIRE(ticket->owner == owner && ticket->prev == prev);
            REQUIRE(ticket->block && ticket->block < header->blocks_end);
            tally->references[ticket->block]++;
        }
        REQUIRE(block->last == prev && (block->references || !owned));
        REQUIRE(block->kind != ZL_QUEUE || !owned || zl_reach_block(pool, owner));
        REQUIRE(block->kind != ZL_QUEUE || !owned || ((zl_queue_t *)zl_address(pool, owner))->length == owned);
        REQUIRE(block->kind != ZL_SAMPLES || !owned || zl_reach_block(pool, owner));
        REQUIRE(block->kind != ZL_SAMPLES || !owned || ((zl_samples_t *)zl_address(pool, owner))->chunks == owned);
    }
    for (uint32_t index = header->free_tickets; index; index = pool->tickets[index].next)
        REQUIRE(index < header->tickets_end && seen++ < header->tickets_end && !pool->tickets[index].block &&
                !zl_is_dormant(pool, ZL_TICKET_TABLE, index));
    uint64_t dormant = 0;
    for (uint32_t index = 0; index < header->tickets_end; index++) {
        dormant += zl_is_dormant(pool, ZL_TICKET_TABLE, index);
        REQUIRE(!zl_is_dormant(pool, ZL_TICKET_TABLE, index) || !pool->tickets[index].block);
    }
    REQUIRE(seen + dormant == header->tickets_end &&
            dormant * sizeof(zl_ticket_t) == header->dormant[ZL_TICKET_TABLE].count * ZL_GROUP_BYTES);
    return NULL;
}

/* Each ZL_CLAIMS block belongs to one queue. A message is in one place: unread in a queue, or claimed. This goes after
 * the tickets have been counted, and before the holds are. */
static const char *check_claims(zl_pool_t *pool, tally_t *tally) {
    const zl_header_t *header = pool->header;
    for (uint32_t index = 1; index < header->blocks_end; index++) {
        const zl_block_t *queue = &pool->blocks[index];
        if (!queue->references || queue->kind != ZL_QUEUE || !queue->state) continue;
        REQUIRE(queue->state < header->blocks_end && pool->blocks[queue->state].kind == ZL_CLAIMS);
        REQUIRE(++tally->references[queue->state] == 1);
        ZL_FOR_EACH_TICKET (pool, queue->state, claim) {
            uint32_t message = pool->tickets[claim].block, member = pool->blocks[message].claimant % ZL_MAX_MEMBERS;
            REQUIRE(pool->blocks[message].kind == ZL_MESSAGE && member && member < header->members_end);
            REQUIRE(tally->references[message] == 1);
        }
    }
    return NULL;
}

static const char *check_runs(zl_pool_t *pool, tally_t *tally) {
    const zl_header_t *header = pool->header;
    uint64_t used_pages = 0;
    bool found_kept_run = false;
    for (uint32_t run = 0, pages; run < pool->space_pages; run += pages) {
        const zl_page_t *page = &pool->pages[run];
        unsigned detail = page->tag & ZL_RUN_DETAIL, state = page->tag - detail;
        REQUIRE(state == ZL_RUN_USED || detail < (state == ZL_RUN_FREE   ? ZL_ORDERS
                                                  : state == ZL_RUN_SPAN ? ZL_CLASSES
                                                                         : 0));
        pages = state == ZL_RUN_FREE ? 1u << detail : page->pages;
        REQUIRE(pages && pages <= pool->space_pages - run);
        if (state == ZL_RUN_FREE) {
            REQUIRE(run % pages == 0 && (pages == pool->space_pages || pool->pages[run ^ pages].tag != page->tag));
            tally->free_runs++;
            continue;
        }
        REQUIRE(zl_resident_pages(pool, run, pages) == pages);
        if (run == header->heap.kept_run && state == ZL_RUN_USED) {
            found_kept_run = true;
            continue;
        }
        used_pages += pages;
        if (state == ZL_RUN_USED) {
            tally->used_runs++;
            continue;
        }
        REQUIRE(!(page->free_slots & ~zl_class_slots(detail)));
        REQUIRE(page->free_slots != zl_class_slots(detail) || header->heap.spans[detail] == run);
        tally->open_spans += page->free_slots != 0;
        tally->used_slots += (unsigned)__builtin_popcountll(zl_class_slots(detail) & ~page->free_slots);
    }
    REQUIRE(used_pages == header->heap.used_pages && found_kept_run == (header->heap.kept_run != ZL_NO_PAGE));
    REQUIRE(zl_resident_pages(pool, 0, header->resident_end) == header->resident_pages);
    return NULL;
}

static bool list_is_sound(const zl_pool_t *pool, uint32_t run, uint32_t tag, uint64_t *left) {
    for (uint32_t prev = ZL_NO_PAGE; run != ZL_NO_PAGE; prev = run, run = pool->pages[run].next)
        if (run >= pool->space_pages || !(*left)-- || pool->pages[run].tag != tag || pool->pages[run].prev != prev)
            return false;
    return true;
}

static const char *check_lists(zl_pool_t *pool, tally_t *tally) {
    const zl_heap_t *heap = &pool->header->heap;
    for (unsigned order = 0; order < ZL_ORDERS; order++) {
        REQUIRE(list_is_sound(pool, heap->free_runs[order], ZL_RUN_FREE | order, &tally->free_runs));
        REQUIRE((heap->nonempty_orders >> order & 1) == (heap->free_runs[order] != ZL_NO_PAGE));
    }
    for (unsigned size_class = 0; size_class < ZL_CLASSES; size_class++)
        REQUIRE(list_is_sound(pool, heap->spans[size_class], ZL_RUN_SPAN | size_class, &tally->open_spans));
    REQUIRE(tally->free_runs == 0 && tally->open_spans == 0);
    return NULL;
}

static const char *check_place(const zl_pool_t *pool, const zl_block_t *block, tally_t *tally) {
    REQUIRE(block->run < pool->space_pages);
    const zl_page_t *page = &pool->pages[block->run];
    uint64_t within = block->offset - (uint64_t)block->run * ZL_PAGE_BYTES;
    REQUIRE(block->offset % 64 == 0 && within + block->size_bytes <= (uint64_t)page->pages * ZL_PAGE_BYTES);
    if (block->size_bytes > ZL_SMALL_BYTES) {
        REQUIRE(page->tag == ZL_RUN_USED && within == 0 && block->run != pool->header->heap.kept_run);
        REQUIRE(tally->used_runs-- > 0);
        return NULL;
    }
    REQUIRE(page->tag >= ZL_RUN_SPAN);
    uint32_t slot_bytes = zl_class_bytes(page->tag & ZL_RUN_DETAIL);
    REQUIRE(block->size_bytes <= slot_bytes && within % slot_bytes == 0);
    REQUIRE(!(page->free_slots & zl_bit((uint32_t)(within / slot_bytes))) && tally->used_slots-- > 0);
    return NULL;
}

static const char *check_blocks(zl_pool_t *pool, tally_t *tally) {
    const zl_header_t *header = pool->header;
    uint64_t live_bytes = 0, live_blocks = 0, unused = 0, dormant = 0;
    tally->references[ZL_ROOT]++;
    for (uint32_t index = 1; index < header->blocks_end; index++) {
        const zl_block_t *block = &pool->blocks[index];
        REQUIRE(block->references == tally->references[index]);
        bool is_dormant = zl_is_dormant(pool, ZL_BLOCK_TABLE, index);
        REQUIRE(!is_dormant || !block->references);
        dormant += is_dormant;
        unused += !block->references && !is_dormant;
        if (!block->references || !block->size_bytes) continue;
        const char *fault = block->slab ? NULL : check_place(pool, block, tally);
        if (fault) return fault;
        live_bytes += zl_is_payload(block->kind) ? block->size_bytes : 0;
        live_blocks += zl_is_payload(block->kind);
    }
    for (uint32_t index = header->free_blocks; index; index = pool->blocks[index].next)
        REQUIRE(index < header->blocks_end && unused-- > 0 && !pool->blocks[index].references &&
                !zl_is_dormant(pool, ZL_BLOCK_TABLE, index));
    REQUIRE(dormant * sizeof(zl_block_t) == header->dormant[ZL_BLOCK_TABLE].count * ZL_GROUP_BYTES);
    REQUIRE(unused == 0 && !header->to_free && tally->used_runs == 0 && tally->used_slots == 0);
    REQUIRE(live_bytes == header->heap.live_bytes && live_blocks == header->heap.live_blocks);
    return NULL;
}

/* check_blocks() has shown that each block starts a slot or a run of its own size, so two overlap only if they start
 * together. */
static const char *check_overlap(zl_pool_t *pool, tally_t *tally) {
    uint64_t *offsets = malloc(pool->header->blocks_end * sizeof *offsets);
    size_t count = 0;
    bool overlap = false;
    if (!offsets) return "no memory for the check";
    for (uint32_t index = 1; index < pool->header->blocks_end; index++)
        if (tally->references[index] && pool->blocks[index].size_bytes && !pool->blocks[index].slab)
            offsets[count++] = pool->blocks[index].offset;
    qsort(offsets, count, sizeof *offsets, zl_compare_words);
    for (size_t i = 1; i < count; i++) overlap |= offsets[i] == offsets[i - 1];
    free(offsets);
    REQUIRE(!overlap);
    return NULL;
}

const char *zl_check(zl_pool_t *pool) {
    static const char *(*const checks[])(zl_pool_t *, tally_t *) = {
        check_tickets, check_claims, check_holds, check_runs, check_lists, check_blocks, check_overlap,
    };
    if (zl_lock(pool)) return "the lock cannot be taken";
    tally_t tally = {.references = calloc(pool->header->blocks_end, sizeof(uint32_t))};
    const char *fault = tally.references ? NULL : "no memory for the check";
    for (size_t i = 0; !fault && i < sizeof checks / sizeof *checks; i++) fault = checks[i](pool, &tally);
    if (!fault) fault = zl_check_slabs(pool);
    zl_unlock(pool);
    free(tally.references);
    return fault;
}
