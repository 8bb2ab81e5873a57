/* A buddy allocator over page numbers. A request takes only the pages that it needs from the front of a run, and the
 * tail goes straight back, so 37 MiB does not cost 64. Lists are last in, first out, because the run that was freed
 * last is the most likely to be resident still. */
#include "records/records.h"

void zl_list_push(zl_pool_t *pool, uint32_t *head, uint32_t page) {
    ZL_SET(pool, pool->pages[page].next, *head);
    ZL_SET(pool, pool->pages[page].prev, ZL_NO_PAGE);
    if (*head != ZL_NO_PAGE) ZL_SET(pool, pool->pages[*head].prev, page);
    ZL_SET(pool, *head, page);
}

void zl_list_remove(zl_pool_t *pool, uint32_t *head, uint32_t page) {
    uint32_t next = pool->pages[page].next, prev = pool->pages[page].prev;
    uint32_t *link = prev == ZL_NO_PAGE ? head : &pool->pages[prev].next;
    ZL_ASSERT(*link == page && (next == ZL_NO_PAGE || pool->pages[next].prev == page));
    ZL_SET(pool, *link, next);
    if (next != ZL_NO_PAGE) ZL_SET(pool, pool->pages[next].prev, prev);
}

static void add_run(zl_pool_t *pool, zl_heap_t *heap, uint32_t run, unsigned order) {
    ZL_ASSERT(!pool->pages[run].tag && run % (1u << order) == 0);
    if (heap->free_runs[order] == ZL_NO_PAGE) ZL_ADD(pool, heap->nonempty_orders, 1u << order);
    ZL_SET(pool, pool->pages[run].tag, ZL_RUN_FREE | order);
    zl_list_push(pool, &heap->free_runs[order], run);
}

static void remove_run(zl_pool_t *pool, zl_heap_t *heap, uint32_t run, unsigned order) {
    ZL_ASSERT(pool->pages[run].tag == (ZL_RUN_FREE | order));
    zl_list_remove(pool, &heap->free_runs[order], run);
    ZL_SET(pool, pool->pages[run].tag, 0);
    if (heap->free_runs[order] == ZL_NO_PAGE) ZL_SUB(pool, heap->nonempty_orders, 1u << order);
}

static void coalesce(zl_pool_t *pool, zl_heap_t *heap, uint32_t run, unsigned order) {
    for (; 1u << order < pool->space_pages; order++) {
        uint32_t buddy = run ^ (1u << order);
        if (pool->pages[buddy].tag != (ZL_RUN_FREE | order)) break;
        remove_run(pool, heap, buddy, order);
        run &= buddy;
    }
    add_run(pool, heap, run, order);
}

uint32_t zl_buddy_orders(const zl_heap_t *heap, uint32_t pages) {
    unsigned least = pages == 1 ? 0 : 32 - (unsigned)__builtin_clz(pages - 1);
    return heap->nonempty_orders >> least << least;
}

void zl_buddy_take(zl_pool_t *pool, zl_heap_t *heap, uint32_t run, uint32_t pages) {
    unsigned order = pool->pages[run].tag & ZL_RUN_DETAIL;
    remove_run(pool, heap, run, order);
    for (uint32_t at = pages; at < 1u << order; at += at & -at) add_run(pool, heap, run + at, zl_lowest_bit(at));
    ZL_SET(pool, pool->pages[run].tag, ZL_RUN_USED);
    ZL_SET(pool, pool->pages[run].pages, pages);
    ZL_ADD(pool, heap->used_pages, pages);
}

/* Frees the run in pieces whose lengths are powers of two. It starts with the last and smallest, whose buddy is in the
 * tail that zl_buddy_take() cut off, so each piece can merge with what follows it. */
void zl_buddy_give(zl_pool_t *pool, zl_heap_t *heap, uint32_t run, uint32_t pages) {
    ZL_SET(pool, pool->pages[run].tag, 0);
    ZL_SUB(pool, heap->used_pages, pages);
    for (; pages; pages &= pages - 1) coalesce(pool, heap, run + (pages & (pages - 1)), zl_lowest_bit(pages));
}

bool zl_is_free_until(const zl_pool_t *pool, uint32_t page, uint32_t *end) {
    bool used = pool->pages[page].tag >= ZL_RUN_USED;
    for (unsigned order = 0; !used && order < ZL_ORDERS; order++) {
        uint32_t run = page >> order << order;
        if (pool->pages[run].tag != (ZL_RUN_FREE | order)) continue;
        *end = run + (1u << order);
        return true;
    }
    *end = page + (used ? pool->pages[page].pages : 1);
    return false;
}
