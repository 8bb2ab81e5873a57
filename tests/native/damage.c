/* damage CASE
 *
 * Shows that the checks on which the other programs rely can fail: zl_check(), the byte patterns and ThreadSanitizer.
 */
#include "harness.h"

static zl_pool_t *pool;

static void expect_caught(const char *name, void *field, uint32_t flip) {
    snprintf(failure_context, sizeof failure_context, "(after damage to %s)", name);
    uint32_t sound, damaged;
    memcpy(&sound, field, sizeof sound);
    damaged = sound ^ flip;
    memcpy(field, &damaged, sizeof damaged);
    EXPECT(zl_check(pool) != NULL);
    memcpy(field, &sound, sizeof sound);
    EXPECT_SOUND(pool);
}

#define EXPECT_CAUGHT(field, flip) expect_caught(#field, (void *)&(field), (uint32_t)(flip))

static void records(void) {
    pool = new_pool(12);
    marked_t small = new_marked(pool, 64, 1), neighbour = new_marked(pool, 64, 2),
             large = new_marked(pool, 20 * KIB, 3);
    zl_port_t port = new_queue(pool, 4);
    EXPECT_OK(put_letter(&port, 0, 0, &large, 1));
    zl_ticket_t *ticket = &pool->tickets[offer_marked(pool, small, 0).handle.ticket];
    uint32_t freed = new_marked(pool, 64, 4).block;
    zl_release(pool, freed);
    EXPECT_SOUND(pool);

    zl_header_t *header = pool->header;
    zl_block_t *slot = &pool->blocks[small.block], *run = &pool->blocks[large.block];
    uint32_t order = zl_lowest_bit(header->heap.nonempty_orders);
    zl_page_t *free_run = &pool->pages[header->heap.free_runs[order]];

    EXPECT_CAUGHT(slot->references, 1);
    EXPECT_CAUGHT(pool->blocks[freed].references, 1);
    EXPECT_CAUGHT(zl_holds(pool, pool->member, 0)->held, zl_bit(small.block));
    EXPECT_CAUGHT(zl_holds(pool, pool->member, 0)->held, zl_bit(freed));
    EXPECT_CAUGHT(pool->leases[small.block], 1);
    EXPECT_CAUGHT(pool->leases[freed], 1);
    EXPECT_CAUGHT(pool->members[pool->member].taken, 1);
    EXPECT_CAUGHT(header->free_blocks, freed);

    EXPECT_CAUGHT(ticket->block, small.block ^ large.block);
    EXPECT_CAUGHT(ticket->owner, 1);
    EXPECT_CAUGHT(ticket->prev, 1);
    EXPECT_CAUGHT(ticket->next, ticket - pool->tickets);
    EXPECT_CAUGHT(pool->blocks[port.queue].last, 1);
    EXPECT_CAUGHT(((zl_queue_t *)zl_address(pool, port.queue))->length, 2);

    EXPECT_CAUGHT(slot->offset, slot->offset ^ pool->blocks[neighbour.block].offset);
    EXPECT_CAUGHT(slot->size_bytes, 128);
    EXPECT_CAUGHT(run->offset, ZL_PAGE_BYTES);
    EXPECT_CAUGHT(pool->pages[slot->run].free_slots, 1);
    EXPECT_CAUGHT(pool->pages[slot->run].free_slots, 1 << 20);
    EXPECT_CAUGHT(pool->pages[run->run].pages, 1);
    EXPECT_CAUGHT(pool->pages[run->run].tag, ZL_RUN_USED ^ ZL_RUN_FREE);
    EXPECT_CAUGHT(free_run->tag, 1);
    EXPECT_CAUGHT(free_run->prev, 1);
    EXPECT_CAUGHT(header->heap.nonempty_orders, 1u << order);

    EXPECT_CAUGHT(header->heap.kept_run, ZL_NO_PAGE ^ run->run);
    EXPECT_CAUGHT(header->heap.live_bytes, 1);
    EXPECT_CAUGHT(header->heap.live_blocks, 1);
    EXPECT_CAUGHT(header->heap.used_pages, 1);
    EXPECT_CAUGHT(header->resident_pages, 1);
    EXPECT_CAUGHT(((uint32_t *)pool->resident)[run->run / 32], 1u << run->run % 32);
}

static void bytes(void) {
    pool = new_pool(12);
    marked_t marked = new_marked(pool, 67, 1);
    char *content = zl_address(pool, marked.block);
    for (uint64_t at = 0; at < marked.size_bytes; at++) {
        content[at] ^= 1;
        EXPECT(!is_intact(pool, marked));
        content[at] ^= 1;
        EXPECT(is_intact(pool, marked));
    }
}

static void early_reuse(void) {
    static const uint64_t sizes[] = {700, 16 * KIB, 20 * KIB + 1};
    pool = new_pool(12);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        marked_t marked = new_marked(pool, sizes[i], i);
        overwrite_free_blocks(pool, sizes[i]);
        EXPECT(is_intact(pool, marked));
        zl_release(pool, marked.block);
        overwrite_free_blocks(pool, sizes[i]);
        EXPECT(!is_intact(pool, marked));
    }
}

static void *allocate_one(void *done) {
    new_marked(pool, 64, 1);
    atomic_store_explicit((_Atomic bool *)done, true, memory_order_relaxed);
    return NULL;
}

/* Reads a record that another thread has written, with no lock in between. A relaxed flag orders nothing. */
static void race(void) {
    pthread_t thread;
    _Atomic bool done = false;
    pool = new_pool(12);
    EXPECT(!pthread_create(&thread, NULL, allocate_one, &done));
    while (!atomic_load_explicit(&done, memory_order_relaxed)) usleep(100);
    EXPECT_EQUAL(pool->header->heap.live_blocks, 1);
    pthread_join(thread, NULL);
}

int main(int argc, char **argv) {
    static const test_case_t cases[] = {
        {"records", records}, {"bytes", bytes}, {"early-reuse", early_reuse}, {"race", race}};
    return run_case(argc, argv, cases, COUNT(cases));
}
