/* The cache of free pages that are resident: adding to it as the pool grows, and punching pages out of the file to give
 * their memory back to the kernel. */
#include "pool/pool.h"

#include <sched.h>

/* Long walks drop the lock between turns. These bound the work of one turn. */
enum { PUNCH_PAGES = 8192, RUNS_PER_TURN = 4096, COLD_PUNCHES_PER_TURN = 64 };

/* The counter of the fallback `pages_kept` in _memory/fallbacks.py. */
enum { PAGES_KEPT = ZL_FALLBACKS + 19 };

static uint64_t cached_pages(const zl_pool_t *pool) {
    return pool->header->resident_pages - pool->header->heap.used_pages;
}

static uint64_t cache_room_pages(const zl_pool_t *pool) {
    const zl_settings_t *settings = &pool->header->settings;
    uint64_t limit = settings->limit_bytes / ZL_PAGE_BYTES, used = pool->header->heap.used_pages;
    uint64_t cache_limit = zl_max(settings->cache_limit_bytes, settings->reserved_bytes) / ZL_PAGE_BYTES;
    return zl_min(cache_limit, limit - zl_min(limit, used));
}

bool zl_cache_has_room(const zl_pool_t *pool, uint32_t pages) {
    return cached_pages(pool) + pages <= cache_room_pages(pool);
}

/* How many of our pages make one of the kernel's, which has 16 or 64 KiB on some Arm machines. */
static uint32_t kernel_page_pages(void) { return (uint32_t)sysconf(_SC_PAGESIZE) / ZL_PAGE_BYTES; }

static zl_range_t round_out(uint32_t first, uint32_t pages, uint32_t unit) {
    uint32_t start = first - first % unit;
    return (zl_range_t){start, (uint32_t)zl_round_up(first + pages, unit) - start};
}

/* Rounds the range out to the kernel's pages, and to whole huge pages if the cache has room for the extra ones. */
zl_range_t zl_mark_resident(zl_pool_t *pool, uint32_t first, uint32_t pages) {
    zl_range_t exact = round_out(first, pages, kernel_page_pages());
    zl_range_t rounded = round_out(first, pages, ZL_HUGE_PAGE_PAGES);
    zl_set_resident(pool, exact, true);
    if (!zl_cache_has_room(pool, rounded.pages - exact.pages)) return exact;
    zl_set_resident(pool, rounded, true);
    return rounded;
}

zl_status_t zl_warm(zl_pool_t *pool, zl_range_t range) {
    zl_status_t status = zl_populate(pool, range);
    zl_status_t locked = zl_lock(pool);
    if (locked) return locked;
    zl_set_resident(pool, range, true); /* again, because a trim may have punched its free pages meanwhile */
    zl_unlock(pool);
    return status;
}

/* Runs under the lock, so that the pages stay free. Where the kernel's pages are larger than ours, the range shrinks to
 * whole ones, because the kernel would round its end up into a neighbouring block.
 * False if this kernel cannot punch at all. The pages then stay in the cache, and nothing relies on their being 0. */
static bool punch(zl_pool_t *pool, uint32_t first, uint32_t end) {
    uint32_t unit = kernel_page_pages();
    first = (uint32_t)zl_round_up(first, unit);
    end -= end % unit;
    if (first >= end) return true;
    if (!zl_punch(pool, pool->data + (uint64_t)first * ZL_PAGE_BYTES, (uint64_t)(end - first) * ZL_PAGE_BYTES))
        return errno != ENOSYS && errno != EOPNOTSUPP && errno != EPERM && errno != EACCES && errno != EINVAL;
    zl_set_resident(pool, (zl_range_t){first, end - first}, false);
    /* The pages are all in one free run, so only the first can have a record that matters. */
    zl_punch(pool, &pool->pages[first + 1], (end - first - 1) * sizeof *pool->pages);
    return true;
}

/* Returns the page at which to end the walk. */
static uint32_t give_up_punching(zl_pool_t *pool) {
    zl_count(pool, PAGES_KEPT, 1);
    return pool->space_pages;
}

static bool has_given_up_punching(const zl_pool_t *pool) { return pool->members[pool->member].counters[PAGES_KEPT]; }

/* One turn of a trim. It spares the first `keep_pages` of the cache, since the allocator comes to low pages first, and
 * punches the rest. Returns the page at which to go on. */
static uint32_t trim_some(zl_pool_t *pool, uint32_t page, uint64_t *keep_pages) {
    for (uint32_t step = 0, end; step < RUNS_PER_TURN && page < pool->header->resident_end; step++, page = end) {
        if (!zl_is_free_until(pool, page, &end)) continue;
        end = (uint32_t)zl_min(end, page + PUNCH_PAGES);
        uint32_t resident = zl_resident_pages(pool, page, end - page);
        if (resident > *keep_pages) {
            uint32_t spared = (uint32_t)(*keep_pages / ZL_HUGE_PAGE_PAGES * ZL_HUGE_PAGE_PAGES);
            *keep_pages = 0;
            return punch(pool, page + spared, end) ? end : give_up_punching(pool);
        }
        *keep_pages -= resident;
    }
    return page;
}

/* One turn of punching every free page below `stop`, whatever the resident bitmap says of it. Returns the page at which
 * to go on. */
static uint32_t punch_some(zl_pool_t *pool, uint32_t page, uint32_t stop) {
    for (uint32_t step = 0, punches = 0, end; step < RUNS_PER_TURN && page < stop; step++, page = end) {
        if (!zl_is_free_until(pool, page, &end)) continue;
        end = (uint32_t)zl_min(end, zl_min(page + PUNCH_PAGES, stop));
        bool resident = zl_resident_pages(pool, page, end - page);
        if (!punch(pool, page, end)) return give_up_punching(pool);
        if (resident || ++punches == COLD_PUNCHES_PER_TURN) return end;
    }
    return page;
}

void zl_punch_free(zl_pool_t *pool, zl_range_t range) {
    uint32_t stop = (uint32_t)zl_min(range.first + range.pages, pool->header->resident_end);
    for (uint32_t page = range.first; page < stop;) page = punch_some(pool, page, stop);
}

/* A trim that follows a release must not wait. It stops at a busy lock, and a later release goes on with it. */
static zl_status_t lock_for_trim(zl_pool_t *pool, bool may_wait) {
    return may_wait ? zl_lock(pool) : zl_try_lock(pool) ? ZL_OK : ZL_AGAIN;
}

static zl_status_t trim_to(zl_pool_t *pool, uint64_t target_pages, bool may_wait) {
    uint64_t keep_pages = target_pages;
    for (uint32_t page = 0;; sched_yield()) {
        zl_status_t status = lock_for_trim(pool, may_wait);
        if (status) return status;
        zl_heap_free_kept_run(pool, &pool->header->heap);
        bool done = page >= pool->header->resident_end || cached_pages(pool) <= target_pages;
        if (!done) page = trim_some(pool, page, &keep_pages);
        zl_unlock(pool);
        if (done) return ZL_OK;
    }
}

/* Trims to a quarter below the limit, or each of the next releases would start another walk. */
static zl_status_t unlock_and_trim(zl_pool_t *pool, bool may_wait) {
    zl_commit(pool);
    if (pool->header->to_free) zl_finish_freeing(pool);
    uint64_t room = cache_room_pages(pool), reserved = pool->header->settings.reserved_bytes / ZL_PAGE_BYTES;
    bool over = cached_pages(pool) > room && !has_given_up_punching(pool);
    zl_unlock(pool);
    return over ? trim_to(pool, zl_max(room - room / 4, zl_min(room, reserved)), may_wait) : ZL_OK;
}

void zl_unlock_and_trim(zl_pool_t *pool) { unlock_and_trim(pool, false); }

zl_status_t zl_trim(zl_pool_t *pool) {
    zl_status_t status = zl_lock(pool);
    return status ? status : unlock_and_trim(pool, true);
}

static zl_status_t end_reserve_and_spans(zl_pool_t *pool) {
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    ZL_SET(pool, pool->header->settings.reserved_bytes, 0);
    zl_heap_free_empty_spans(pool, &pool->header->heap);
    zl_unlock(pool);
    return ZL_OK;
}

zl_status_t zl_make_room(zl_pool_t *pool) {
    zl_status_t status = end_reserve_and_spans(pool);
    return status ? status : trim_to(pool, 0, true);
}

static void punch_free_records(zl_pool_t *pool) {
    if (zl_lock(pool)) return;
    zl_relink_tables(pool);
    bool more = zl_shrink_mapping(pool);
    zl_unlock(pool);
    for (uint32_t word = 0; more; word++) {
        sched_yield();
        if (zl_lock(pool)) return;
        more = zl_punch_dormant(pool, word);
        zl_unlock(pool);
    }
}

void zl_empty_cache(zl_pool_t *pool) {
    if (end_reserve_and_spans(pool)) return;
    for (uint32_t page = 0, done = false; !done; sched_yield()) {
        if (zl_lock(pool)) return;
        zl_heap_free_kept_run(pool, &pool->header->heap);
        page = punch_some(pool, page, pool->header->resident_end);
        done = page >= pool->header->resident_end;
        zl_unlock(pool);
    }
    punch_free_records(pool);
}

/* Growth warms whole huge pages, for the blocks that usually follow. This undoes that for a caller that expects no
 * more, such as one that has just published an object. */
void zl_trim_slack(zl_pool_t *pool, uint32_t block) {
    if (pool->blocks[block].slab) return; /* its run is in a GPU's or a pinned slab's own heap */
    if (zl_lock(pool)) return;
    zl_heap_free_kept_run(pool, &pool->header->heap);
    uint32_t page = pool->blocks[block].run;
    page += pool->pages[page].pages;
    uint32_t stop = pool->header->settings.reserved_bytes ? 0 : (uint32_t)zl_round_up(page, ZL_HUGE_PAGE_PAGES);
    for (uint32_t end; page < stop; page = end)
        if (zl_is_free_until(pool, page, &end) && zl_resident_pages(pool, page, end - page)) punch(pool, page, end);
    zl_unlock(pool);
}
