/* Warming free pages ahead of need. The pages stay free meanwhile, so blocks can be placed in them already, and neither
 * a fork nor a death leaves them in use. */
#include "pool/pool.h"

enum { RUNS_PER_STEP = 4096 }; /* a bound on the work done without dropping the lock */

/* Starts where one block of that size would be placed, since that run can serve smaller blocks too. If no run is long
 * enough, starts from the lowest page. */
void zl_reserve_start(zl_pool_t *pool, uint64_t size_bytes, zl_reserve_t *reserve) {
    uint32_t pages = (uint32_t)zl_min(zl_round_up(size_bytes, ZL_PAGE_BYTES) / ZL_PAGE_BYTES, pool->space_pages);
    uint64_t kept_bytes = size_bytes + 2 * ZL_HUGE_PAGE_BYTES; /* with the rest of the huge pages at its ends */
    zl_settings_t *settings = &pool->header->settings;
    *reserve = (zl_reserve_t){0, 0};
    if (zl_lock(pool)) return;
    ZL_SET(pool, settings->reserved_bytes, zl_max(settings->reserved_bytes, kept_bytes));
    zl_heap_free_kept_run(pool, &pool->header->heap);
    uint32_t run = pages ? zl_heap_choose_run(pool, &pool->header->heap, pages) : ZL_NO_PAGE;
    zl_unlock(pool);
    *reserve = (zl_reserve_t){run == ZL_NO_PAGE ? 0 : run, pages};
}

/* The next free pages, within one huge page. The range is empty if this step has met only blocks. */
static zl_range_t next_free(const zl_pool_t *pool, const zl_reserve_t *reserve) {
    uint32_t page = reserve->next_page;
    for (uint32_t step = 0, end; step < RUNS_PER_STEP && page < pool->space_pages; step++, page = end) {
        if (!zl_is_free_until(pool, page, &end)) continue;
        uint32_t in_huge_page = ZL_HUGE_PAGE_PAGES - page % ZL_HUGE_PAGE_PAGES;
        return (zl_range_t){page, (uint32_t)zl_min(zl_min(end - page, in_huge_page), reserve->pages_left)};
    }
    return (zl_range_t){page, 0};
}

zl_status_t zl_reserve_step(zl_pool_t *pool, zl_reserve_t *reserve, int may_grow) {
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    zl_heap_free_kept_run(pool, &pool->header->heap);
    zl_range_t range = next_free(pool, reserve), to_warm = {0, 0};
    /* The next step reads the record of the page after these. */
    if (!zl_extend_pages(pool, range.first + range.pages + 1) || (range.pages && !zl_reach_pages(pool, range))) {
        zl_unlock(pool);
        return ZL_NO_ADDRESSES;
    }
    uint32_t cold_pages = range.pages - zl_resident_pages(pool, range.first, range.pages);
    /* zl_empty_cache() ends a reserve. So does a full cache: either enough pages are resident already, or the pool's
     * limit allows no more. */
    bool ended = range.first >= pool->space_pages || !pool->header->settings.reserved_bytes ||
                 !zl_cache_has_room(pool, cold_pages);
    if (!ended && cold_pages && may_grow) to_warm = zl_mark_resident(pool, range.first, range.pages);
    if (to_warm.pages) pool->warmers++;
    zl_unlock(pool);
    if (!ended && cold_pages && !may_grow) return ZL_COLD;
    *reserve = (zl_reserve_t){range.first + range.pages, ended ? 0 : reserve->pages_left - range.pages};
    if (!to_warm.pages) return ZL_OK;
    status = zl_populate(pool, to_warm);
    pool->warmers--;
    zl_status_t locked = zl_lock(pool);
    if (locked) return locked;
    zl_set_resident(pool, to_warm, true); /* again, because a trim may have punched the pages meanwhile */
    if (!pool->header->settings.reserved_bytes) zl_punch_free(pool, to_warm); /* it was ended meanwhile */
    zl_unlock(pool);
    return status;
}
