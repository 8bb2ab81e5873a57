/* Placing blocks: small ones in the slots of a span, the rest in runs of their own. */
#include "records/records.h"

enum { RESIDENT_CANDIDATES = 4 };

void zl_heap_init(zl_pool_t *pool, zl_heap_t *heap) {
    for (unsigned order = 0; order < ZL_ORDERS; order++) heap->free_runs[order] = ZL_NO_PAGE;
    for (unsigned size_class = 0; size_class < ZL_CLASSES; size_class++) heap->spans[size_class] = ZL_NO_PAGE;
    heap->kept_run = ZL_NO_PAGE;
    heap->used_pages = pool->space_pages;
    zl_buddy_give(pool, heap, 0, pool->space_pages);
}

/* The smallest free run whose first `pages` lie within the slab. Failing that the lowest, since the block may still fit
 * if the slab ends part way through a page. */
static __attribute__((noinline)) uint32_t choose_run_in_slab(const zl_pool_t *pool, const zl_heap_t *heap,
                                                             uint32_t orders, uint32_t pages) {
    uint32_t lowest = ZL_NO_PAGE;
    for (; orders; orders &= orders - 1) {
        for (uint32_t run = heap->free_runs[zl_lowest_bit(orders)]; run != ZL_NO_PAGE; run = pool->pages[run].next) {
            if (run + pages <= pool->end_page) return run;
            if (run < lowest) lowest = run;
        }
    }
    return lowest;
}

/* The smallest free run that is already resident, among the first few of each order; failing that, the smallest. */
uint32_t zl_heap_choose_run(const zl_pool_t *pool, const zl_heap_t *heap, uint32_t pages) {
    uint32_t orders = zl_buddy_orders(heap, pages);
    if (!orders) return ZL_NO_PAGE;
    if (!pool->resident) return choose_run_in_slab(pool, heap, orders, pages); /* a slab has no cold pages */
    for (uint32_t left = orders; left; left &= left - 1) {
        uint32_t run = heap->free_runs[zl_lowest_bit(left)];
        for (int tried = 0; run != ZL_NO_PAGE && tried < RESIDENT_CANDIDATES; tried++, run = pool->pages[run].next)
            if (zl_is_resident(pool, run, pages)) return run;
    }
    return heap->free_runs[zl_lowest_bit(orders)];
}

static uint64_t pages_for(uint64_t size_bytes) { return (size_bytes - 1) / ZL_PAGE_BYTES + 1; }

static bool fits_kept_run(const zl_pool_t *pool, const zl_heap_t *heap, uint64_t size_bytes) {
    return heap->kept_run != ZL_NO_PAGE && pool->pages[heap->kept_run].pages == pages_for(size_bytes);
}

static uint32_t take_kept_run(zl_pool_t *pool, zl_heap_t *heap) {
    uint32_t run = heap->kept_run;
    ZL_SET(pool, heap->kept_run, ZL_NO_PAGE);
    ZL_ADD(pool, heap->used_pages, pool->pages[run].pages);
    return run;
}

static void merge_kept_run(zl_pool_t *pool, zl_heap_t *heap) {
    if (heap->kept_run == ZL_NO_PAGE) return;
    uint32_t run = take_kept_run(pool, heap);
    zl_buddy_give(pool, heap, run, pool->pages[run].pages);
}

/* This commits for two reasons. The caller may go on to punch the run's pages, and a rollback would then restore a kept
 * run that is not resident. Or it may go on to split a run, which needs most of the journal. */
void zl_heap_free_kept_run(zl_pool_t *pool, zl_heap_t *heap) {
    merge_kept_run(pool, heap);
    zl_commit(pool);
}

/* Gives up the kept run if a block of this size needs some other run, which might then be cut from its pages. */
void zl_heap_make_way(zl_pool_t *pool, zl_heap_t *heap, uint64_t size_bytes) {
    if (!size_bytes || heap->kept_run == ZL_NO_PAGE) return;
    bool has_place = size_bytes <= ZL_SMALL_BYTES ? heap->spans[zl_class_of((uint32_t)size_bytes)] != ZL_NO_PAGE
                                                  : fits_kept_run(pool, heap, size_bytes);
    if (!has_place) zl_heap_free_kept_run(pool, heap);
}

static zl_status_t take_run(zl_pool_t *pool, zl_heap_t *heap, uint64_t size_bytes, uint32_t *run, uint32_t *pages) {
    if (size_bytes > (uint64_t)pool->space_pages * ZL_PAGE_BYTES) return ZL_NO_SPACE;
    *pages = (uint32_t)pages_for(size_bytes);
    if (fits_kept_run(pool, heap, size_bytes)) {
        *run = take_kept_run(pool, heap);
        return ZL_OK;
    }
    if ((*run = zl_heap_choose_run(pool, heap, *pages)) == ZL_NO_PAGE) return ZL_NO_SPACE;
    if (pool->resident && !zl_extend_pages(pool, *run + *pages)) return ZL_NO_ADDRESSES;
    zl_buddy_take(pool, heap, *run, *pages);
    return ZL_OK;
}

static zl_status_t take_slot(zl_pool_t *pool, zl_heap_t *heap, zl_block_t *block, uint32_t *new_pages) {
    unsigned size_class = zl_class_of((uint32_t)block->size_bytes);
    uint32_t *spans = &heap->spans[size_class], slot_bytes = zl_class_bytes(size_class);
    if (*spans == ZL_NO_PAGE) {
        uint32_t run;
        zl_status_t status = take_run(pool, heap, slot_bytes * zl_slot_count(size_class), &run, new_pages);
        if (status) return status;
        ZL_SET(pool, pool->pages[run].tag, ZL_RUN_SPAN | size_class);
        ZL_SET(pool, pool->pages[run].free_slots, zl_class_slots(size_class));
        zl_list_push(pool, spans, run);
    }
    zl_page_t *span = &pool->pages[*spans];
    ZL_ASSERT(span->tag == (ZL_RUN_SPAN | size_class) && span->free_slots);
    uint32_t slot = zl_lowest_bit(span->free_slots);
    block->run = *spans;
    block->offset = (uint64_t)block->run * ZL_PAGE_BYTES + slot * slot_bytes;
    ZL_SUB(pool, span->free_slots, zl_bit(slot));
    if (!span->free_slots) zl_list_remove(pool, spans, block->run);
    return ZL_OK;
}

zl_status_t zl_heap_alloc(zl_pool_t *pool, zl_heap_t *heap, zl_block_t *block, uint32_t *new_pages) {
    bool small = block->size_bytes <= ZL_SMALL_BYTES;
    zl_status_t status = small ? take_slot(pool, heap, block, new_pages)
                               : take_run(pool, heap, block->size_bytes, &block->run, new_pages);
    if (status) return status;
    if (!small) block->offset = (uint64_t)block->run * ZL_PAGE_BYTES;
    if (zl_is_payload(block->kind)) ZL_COUNT_LIVE(pool, heap, block, 1);
    return ZL_OK;
}

static void free_span_if_empty(zl_pool_t *pool, zl_heap_t *heap, uint32_t run) {
    zl_page_t *span = &pool->pages[run];
    unsigned size_class = span->tag & ZL_RUN_DETAIL;
    if (span->free_slots != zl_class_slots(size_class)) return;
    zl_list_remove(pool, &heap->spans[size_class], run);
    zl_buddy_give(pool, heap, run, span->pages);
}

/* An empty span is freed unless it is first in its class's list. That one stays, or a single block that comes and goes
 * would split and merge runs each time. */
static void free_slot(zl_pool_t *pool, zl_heap_t *heap, const zl_block_t *block) {
    zl_page_t *span = &pool->pages[block->run];
    unsigned size_class = span->tag & ZL_RUN_DETAIL;
    uint32_t *spans = &heap->spans[size_class];
    uint32_t slot = (uint32_t)(block->offset - (uint64_t)block->run * ZL_PAGE_BYTES) / zl_class_bytes(size_class);
    ZL_ASSERT(span->tag >= ZL_RUN_SPAN && !(span->free_slots & zl_bit(slot)));
    if (!span->free_slots) {
        if (*spans != ZL_NO_PAGE) free_span_if_empty(pool, heap, *spans);
        zl_list_push(pool, spans, block->run);
    }
    ZL_ADD(pool, span->free_slots, zl_bit(slot));
    if (*spans != block->run) free_span_if_empty(pool, heap, block->run);
}

static void free_run(zl_pool_t *pool, zl_heap_t *heap, uint32_t run) {
    ZL_ASSERT(pool->pages[run].tag == ZL_RUN_USED && run != heap->kept_run);
    merge_kept_run(pool, heap);
    ZL_SET(pool, heap->kept_run, run);
    ZL_SUB(pool, heap->used_pages, pool->pages[run].pages);
}

void zl_heap_free(zl_pool_t *pool, zl_heap_t *heap, const zl_block_t *block) {
    if (block->size_bytes <= ZL_SMALL_BYTES)
        free_slot(pool, heap, block);
    else
        free_run(pool, heap, block->run);
    if (zl_is_payload(block->kind)) ZL_COUNT_LIVE(pool, heap, block, -1);
}

void zl_heap_free_empty_spans(zl_pool_t *pool, zl_heap_t *heap) {
    for (unsigned size_class = 0; size_class < ZL_CLASSES; size_class++) {
        if (heap->spans[size_class] != ZL_NO_PAGE) free_span_if_empty(pool, heap, heap->spans[size_class]);
        zl_commit(pool);
    }
}
