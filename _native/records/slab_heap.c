/* Placing blocks within a slab. Each slab has a heap of its own, which heap.c and buddy.c serve as they do the pool's.
 * That heap always spans ZL_SLAB_HEAP_PAGES pages, of units just large enough for these to cover the slab. */
#include "records/records.h"

enum { MIN_SHIFT = 3 }; /* the heap aligns to 64 units, and CUDA libraries expect the 512 bytes that torch gives */

/* A stand-in for the pool, through which heap.c works on the slab's page records but still writes the pool's journal.
 */
static zl_pool_t as_pool(const zl_pool_t *pool, zl_slab_t *slab) {
    return (zl_pool_t){.header = pool->header,
                       .journal = pool->journal,
                       .pages = slab->pages,
                       .space_pages = ZL_SLAB_HEAP_PAGES,
                       .end_page = (uint32_t)((slab->size_bytes >> slab->shift) / ZL_PAGE_BYTES)};
}

static uint64_t units(const zl_slab_t *slab, uint64_t size_bytes) { return ((size_bytes - 1) >> slab->shift) + 1; }

void zl_slab_heap_init(zl_pool_t *pool, zl_slab_t *slab) {
    for (slab->shift = MIN_SHIFT; units(slab, slab->size_bytes) > ZL_SLAB_HEAP_PAGES * ZL_PAGE_BYTES;) slab->shift++;
    zl_pool_t inner = as_pool(pool, slab);
    zl_heap_init(&inner, &slab->heap);
}

static uint32_t length_of(const zl_page_t *run) {
    return run->tag >= ZL_RUN_USED ? run->pages : 1u << (run->tag & ZL_RUN_DETAIL);
}

/* A large block takes the first free pages that are enough, across as many runs as it needs. A run of its own would
 * have to be a power of two long, and a model's weights would then leave a third of each slab empty.
 * Free pages in a row are at most two runs of each order, so taking or giving them fits the journal. */
static bool take_pages(zl_pool_t *inner, zl_slab_t *slab, uint64_t size_bytes, zl_block_t *place) {
    uint32_t pages = (uint32_t)((place->size_bytes - 1) / ZL_PAGE_BYTES + 1), first = 0, end = 0;
    if (slab->heap.used_pages + pages > inner->end_page + 1) return false;
    /* One of those runs has over a quarter of the pages. So a slab with only small holes needs no walk. */
    if (!zl_buddy_orders(&slab->heap, (pages + 1) / 4 + 1)) return false;
    while (end < first + pages && end < inner->space_pages) {
        const zl_page_t *page = &slab->pages[end];
        end += length_of(page);
        if (page->tag >= ZL_RUN_USED) first = end;
    }
    place->run = first;
    place->offset = (uint64_t)first * ZL_PAGE_BYTES << slab->shift;
    if (end < first + pages || place->offset + size_bytes > slab->size_bytes) return false;
    for (uint32_t run = first; run < first + pages; run += slab->pages[run].pages) {
        uint32_t length = length_of(&slab->pages[run]), wanted = first + pages - run;
        zl_buddy_take(inner, &slab->heap, run, length < wanted ? length : wanted);
    }
    return true;
}

static void give_pages(zl_pool_t *inner, zl_slab_t *slab, const zl_block_t *place) {
    uint32_t end = place->run + (uint32_t)((place->size_bytes - 1) / ZL_PAGE_BYTES + 1);
    for (uint32_t run = place->run, length; run < end; run += length)
        zl_buddy_give(inner, &slab->heap, run, length = slab->pages[run].pages);
}

bool zl_slab_find_place(zl_pool_t *pool, zl_slab_t *slab, uint64_t size_bytes, zl_block_t *place) {
    zl_pool_t inner = as_pool(pool, slab);
    *place = (zl_block_t){.size_bytes = units(slab, size_bytes)};
    if (place->size_bytes > ZL_SMALL_BYTES) {
        if (!slab->blocks && slab->heap.used_pages) zl_heap_free_empty_spans(&inner, &slab->heap);
        return take_pages(&inner, slab, size_bytes, place);
    }
    uint32_t new_pages = 0;
    if (zl_heap_alloc(&inner, &slab->heap, place, &new_pages)) return false;
    /* The heap is mostly larger than the slab, so when the slab is full the heap offers a place beyond its end. */
    place->offset <<= slab->shift;
    if (place->offset + size_bytes > slab->size_bytes) return false;
    /* Refuse a new span that crosses the end. It would never fill, so the heap would go on offering its slots beyond
     * the end when there is room elsewhere. A span at page 0 is allowed, since such a slab has no other room. */
    return !(new_pages && place->run && place->run + new_pages > inner.end_page);
}

/* A window, whose run is ZL_NO_PAGE, adds no live bytes: they belong to a block that spans its slab. Pinned blocks are
 * host memory, so they count among the pool's own as well. */
void zl_slab_count(zl_pool_t *pool, const zl_block_t *block, int sign) {
    zl_slab_t *slab = zl_slab_at(pool, block->slab);
    ZL_ASSERT(pool->blocks[block->slab].state == ZL_IN_SERVICE && (sign > 0 || slab->blocks));
    ZL_ADD(pool, slab->blocks, (uint32_t)sign);
    if (block->run == ZL_NO_PAGE) return;
    ZL_COUNT_LIVE(pool, &pool->header->devices[slab->device], block, sign);
    if (slab->device == ZL_PINNED) ZL_COUNT_LIVE(pool, &pool->header->heap, block, sign);
}

void zl_slab_free(zl_pool_t *pool, const zl_block_t *block) {
    zl_slab_t *slab = zl_slab_at(pool, block->slab);
    zl_slab_count(pool, block, -1);
    if (block->run == ZL_NO_PAGE) return;
    zl_pool_t inner = as_pool(pool, slab);
    zl_block_t place = {.offset = (block->offset - zl_slab_base(pool, block->slab)) >> slab->shift,
                        .size_bytes = units(slab, block->size_bytes),
                        .run = block->run};
    if (place.size_bytes > ZL_SMALL_BYTES)
        give_pages(&inner, slab, &place);
    else
        zl_heap_free(&inner, &slab->heap, &place);
}
