/* Verifies the invariants of devices and slabs from scratch, as check.c does for the rest. */
#include "inspect/inspect.h"

typedef struct extent {
    uint64_t start, end;
} extent_t;

/* The runs tile the slab's heap, and each page that is in use belongs to a span or to one of the `large_pages`. */
static const char *check_slab_runs(const zl_slab_t *slab, uint64_t large_pages) {
    uint64_t used_pages = 0, span_pages = 0;
    for (uint32_t run = 0, pages; run < ZL_SLAB_HEAP_PAGES; run += pages) {
        uint32_t tag = slab->pages[run].tag;
        REQUIRE(tag >= ZL_RUN_USED || (tag >= ZL_RUN_FREE && tag - ZL_RUN_FREE < ZL_ORDERS));
        pages = tag >= ZL_RUN_USED ? slab->pages[run].pages : 1u << (tag & ZL_RUN_DETAIL);
        REQUIRE(pages && pages <= ZL_SLAB_HEAP_PAGES - run);
        REQUIRE(tag >= ZL_RUN_USED || pages == ZL_SLAB_HEAP_PAGES || slab->pages[run ^ pages].tag != tag);
        used_pages += tag >= ZL_RUN_USED ? pages : 0;
        span_pages += tag >= ZL_RUN_SPAN ? pages : 0;
    }
    REQUIRE(used_pages == slab->heap.used_pages && used_pages == span_pages + large_pages);
    return NULL;
}

static const char *check_slab(const zl_pool_t *pool, uint32_t index, extent_t *extents, zl_device_t *sum) {
    const zl_slab_t *slab = zl_slab_at(pool, index);
    uint32_t blocks = 0, placed = 0, large_pages = 0;
    for (const zl_block_t *block = pool->blocks + 1; block < pool->blocks + pool->header->blocks_end; block++) {
        if (!block->references || block->slab != index) continue;
        uint64_t start = block->offset - zl_slab_base(pool, index);
        REQUIRE(block->kind == (slab->device == ZL_PINNED ? ZL_DATA : ZL_DEVICE_DATA));
        REQUIRE(start < slab->size_bytes && block->size_bytes <= slab->size_bytes - start);
        blocks++;
        if (block->run == ZL_NO_PAGE) continue;
        REQUIRE(start % 512 == 0 && block->run < ZL_SLAB_HEAP_PAGES && slab->pages[block->run].tag >= ZL_RUN_USED);
        extents[placed++] = (extent_t){start, start + block->size_bytes};
        sum->live_bytes += block->size_bytes;
        if (block->size_bytes <= (uint64_t)ZL_SMALL_BYTES << slab->shift) continue;
        uint32_t run = block->run, end = run + (uint32_t)((block->size_bytes - 1) >> slab->shift) / ZL_PAGE_BYTES + 1;
        for (; run < end; run += slab->pages[run].pages)
            REQUIRE(run < ZL_SLAB_HEAP_PAGES && slab->pages[run].tag == ZL_RUN_USED && slab->pages[run].pages);
        REQUIRE(run == end && start == (uint64_t)block->run * ZL_PAGE_BYTES << slab->shift);
        large_pages += end - block->run;
    }
    REQUIRE(blocks == slab->blocks);
    qsort(extents, placed, sizeof *extents, zl_compare_words);
    for (uint32_t i = 1; i < placed; i++) REQUIRE(extents[i - 1].end <= extents[i].start);
    sum->live_blocks += placed;
    sum->resident_bytes += slab->size_bytes;
    return check_slab_runs(slab, large_pages);
}

static const char *check_device(const zl_pool_t *pool, uint32_t index, extent_t *extents) {
    const zl_device_t *device = &pool->header->devices[index];
    zl_device_t sum = {0};
    ZL_FOR_EACH_TICKET (pool, device->scope, ticket) {
        uint32_t slab = pool->tickets[ticket].block;
        REQUIRE(pool->blocks[slab].kind == ZL_SLAB && pool->blocks[slab].state == ZL_IN_SERVICE);
        REQUIRE(zl_slab_at(pool, slab)->device == index);
        const char *fault = check_slab(pool, slab, extents, &sum);
        if (fault) return fault;
    }
    REQUIRE(sum.live_bytes == device->live_bytes && sum.live_blocks == device->live_blocks);
    REQUIRE(sum.resident_bytes == device->resident_bytes);
    return NULL;
}

const char *zl_check_slabs(const zl_pool_t *pool) {
    for (const zl_block_t *block = pool->blocks + 1; block < pool->blocks + pool->header->blocks_end; block++) {
        if (!block->references || !block->slab) continue;
        REQUIRE(block->slab < pool->header->blocks_end && pool->blocks[block->slab].references);
        REQUIRE(pool->blocks[block->slab].state == ZL_IN_SERVICE);
    }
    extent_t *extents = malloc(pool->header->blocks_end * sizeof *extents);
    const char *fault = extents ? NULL : "no memory for the check";
    for (uint32_t device = 0; !fault && device < ZL_MAX_DEVICES; device++) fault = check_device(pool, device, extents);
    free(extents);
    return fault;
}
