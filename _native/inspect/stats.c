/* A pool's totals, and how much each member holds, read under the lock. */
#include "inspect/inspect.h"

void zl_mark_snapshot(zl_pool_t *pool, uint32_t scope) { pool->blocks[scope].state = ZL_SNAPSHOT; }

void zl_stats(zl_pool_t *pool, zl_stats_t *stats) {
    const zl_header_t *header = pool->header;
    if (zl_lock(pool)) return;
    *stats = (zl_stats_t){
        .live_bytes = header->heap.live_bytes,
        .live_blocks = header->heap.live_blocks,
        .peak_bytes = header->heap.peak_bytes,
        .used_bytes = header->heap.used_pages * ZL_PAGE_BYTES,
        .resident_bytes = header->resident_pages * ZL_PAGE_BYTES,
        .space_bytes = (uint64_t)pool->space_pages * ZL_PAGE_BYTES,
        .max_blocks = pool->max_blocks,
    };
    memcpy(stats->counters, header->departed_counters, sizeof stats->counters);
    for (uint32_t index = 0; index < header->members_end; index++) {
        stats->members += pool->members[index].taken;
        for (unsigned counter = 0; counter < ZL_COUNTERS; counter++)
            stats->counters[counter] += pool->members[index].counters[counter];
    }
    zl_unlock(pool);
}

static bool is_on(const zl_pool_t *pool, const zl_block_t *block, int device) {
    if (device == ZL_HOST) return zl_is_payload(block->kind);
    return block->slab && zl_slab_at(pool, block->slab)->device == (uint32_t)device;
}

static zl_holder_t holder(const zl_pool_t *pool, uint32_t member, int device) {
    zl_holder_t total = {.pid = zl_pid_of(pool, member)};
    ZL_FOR_EACH_HOLD (pool, member, block) {
        if (!is_on(pool, &pool->blocks[block], device)) continue;
        total.held_bytes += pool->blocks[block].size_bytes;
        total.held_blocks++;
    }
    return total;
}

size_t zl_holders(zl_pool_t *pool, int device, zl_holder_t holders[ZL_MAX_MEMBERS]) {
    size_t count = 0;
    /* The lock is dropped between members, so a report may miss one that enrols meanwhile in any case. */
    for (uint32_t member = 1; member < ZL_PEEK(pool->header->members_end); member++) {
        if (zl_lock(pool)) return 0;
        if (pool->members[member].taken && (holders[count] = holder(pool, member, device)).held_blocks) count++;
        zl_unlock(pool);
    }
    return count;
}
