/* Getting memory from the kernel for a range of the data area, without the lock. No call here changes a byte, so it
 * does not matter that others may be using parts of a huge page.
 *
 * A huge page usually comes several times faster than its 512 small ones, and then serves every process faster. But it
 * is the slower way when the kernel has to compact memory first, or when a VM has handed its free huge pages back to
 * its host. A large range then starts with small pages, and is collapsed bit by bit as blocks reuse it. */
#include "pool/pool.h"

#include <signal.h>
#include <sys/mman.h>

/* Older headers lack these. Older kernels refuse them, which costs speed and nothing else. */
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

enum {
    LARGE_RANGE_PAGES = 8192,
    SLOW_COLLAPSE_NS = 2000 * 1000,
    PAUSE_FACTOR = 20, /* collapsing later takes at most a twentieth of a process's time */
};

typedef struct warming {
    zl_pool_t *pool;
    zl_range_t range;
    _Atomic uint32_t next_huge_page;
    _Atomic bool refused;
    _Atomic uint64_t huge_ns, small_ns; /* what the last 2 MiB took as one huge page, and as small ones */
} warming_t;

/* CPU time, because by the wall clock a thread that was descheduled would conclude that huge pages are slow. */
static uint64_t thread_ns(void) { return zl_clock_ns(CLOCK_THREAD_CPUTIME_ID); }

bool zl_reach_pages(zl_pool_t *pool, zl_range_t range) {
    uint64_t first = range.first / ZL_HUGE_PAGE_PAGES * ZL_HUGE_PAGE_PAGES;
    uint64_t end = zl_round_up(range.first + range.pages, ZL_HUGE_PAGE_PAGES);
    return zl_reach(pool, pool->data + first * ZL_PAGE_BYTES, (end - first) * ZL_PAGE_BYTES);
}

/* The kernel's pages may be larger than ours. It rounds the end of a range up, but refuses a start that is not round.
 * Its huge pages are then much larger too, so ours cannot be collapsed. */
static int advise(zl_pool_t *pool, zl_range_t range, int advice) {
    uint64_t unit = (uint64_t)sysconf(_SC_PAGESIZE), start = (uint64_t)range.first * ZL_PAGE_BYTES;
    if (advice == MADV_COLLAPSE && unit != ZL_PAGE_BYTES) return -1;
    return madvise(pool->data + start - start % unit, start % unit + (uint64_t)range.pages * ZL_PAGE_BYTES, advice);
}

static zl_range_t pages_of(uint32_t huge_page) {
    return (zl_range_t){huge_page * ZL_HUGE_PAGE_PAGES, ZL_HUGE_PAGE_PAGES};
}

/* Whether to fill this part with small pages and collapse it later. Never the range's last part: it is mostly shared
 * with other blocks, and zl_collapse_some() would pass it by. */
static bool puts_off_collapse(const warming_t *work, zl_range_t part) {
    return work->range.pages >= LARGE_RANGE_PAGES && part.first + part.pages < work->range.first + work->range.pages &&
           work->huge_ns > zl_max(SLOW_COLLAPSE_NS, 2 * work->small_ns);
}

static void populate_part(warming_t *work, uint32_t huge_page, zl_range_t part) {
    zl_pool_t *pool = work->pool;
    bool whole = part.pages == ZL_HUGE_PAGE_PAGES, later = whole && puts_off_collapse(work, part);
    uint64_t start_ns = thread_ns();
    ZL_STEP("warm");
    if (whole) pool->collapse_later[huge_page] = later;
    /* The kernel collapses only a range that has a page already. */
    if (whole && !later && !advise(pool, (zl_range_t){part.first, 1}, MADV_POPULATE_WRITE) &&
        !advise(pool, part, MADV_COLLAPSE)) {
        work->huge_ns = thread_ns() - start_ns;
        return;
    }
    if (advise(pool, part, MADV_POPULATE_WRITE) && (errno == ENOMEM || errno == EFAULT)) work->refused = true;
    if (later) work->small_ns = thread_ns() - start_ns;
}

static void *populate_huge_pages(void *argument) {
    warming_t *work = argument;
    uint32_t end = work->range.first + work->range.pages;
    for (uint32_t huge_page; !work->refused && (huge_page = work->next_huge_page++) * ZL_HUGE_PAGE_PAGES < end;) {
        uint32_t page = (uint32_t)zl_max(huge_page * ZL_HUGE_PAGE_PAGES, work->range.first);
        populate_part(work, huge_page,
                      (zl_range_t){page, (uint32_t)zl_min(end, (huge_page + 1) * ZL_HUGE_PAGE_PAGES) - page});
    }
    return NULL;
}

/* Faulting pages in is slower than copying into them, so a large range gets a second thread, which takes no signals. */
zl_status_t zl_populate(zl_pool_t *pool, zl_range_t range) {
    warming_t work = {.pool = pool, .range = range, .next_huge_page = range.first / ZL_HUGE_PAGE_PAGES};
    pthread_t helper;
    bool helped = false;
    if (!zl_has_room(pool, (uint64_t)range.pages * ZL_PAGE_BYTES + ZL_ROOM_AFTER_DATA_BYTES)) return ZL_NO_MEMORY;
    if (range.pages >= LARGE_RANGE_PAGES) {
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        helped = !pthread_create(&helper, NULL, populate_huge_pages, &work);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    populate_huge_pages(&work);
    if (helped) pthread_join(helper, NULL);
    if (work.small_ns) pool->next_collapse_ns = zl_now_ns() + PAUSE_FACTOR * work.huge_ns;
    return work.refused ? ZL_NO_MEMORY : ZL_OK;
}

/* Collapses some of a block's huge pages that were put off, as far as the time budget allows. Only those that lie
 * wholly in the block, because collapsing any other would fill in free pages that have been punched. */
void zl_collapse_some(zl_pool_t *pool, uint32_t index) {
    const zl_block_t *block = &pool->blocks[index];
    uint32_t end = (uint32_t)((block->offset + block->size_bytes) / ZL_PAGE_BYTES / ZL_HUGE_PAGE_PAGES);
    for (uint32_t huge_page = (block->run + ZL_HUGE_PAGE_PAGES - 1) / ZL_HUGE_PAGE_PAGES; huge_page < end;
         huge_page++) {
        if (!pool->collapse_later[huge_page]) continue;
        uint64_t start_ns = zl_now_ns();
        if (start_ns < pool->next_collapse_ns) {
            advise(pool, pages_of(huge_page), MADV_POPULATE_READ); /* cheaper than a fault for each page */
            continue;
        }
        pool->collapse_later[huge_page] = false;
        advise(pool, pages_of(huge_page), MADV_COLLAPSE);
        uint64_t end_ns = zl_now_ns();
        pool->next_collapse_ns = end_ns + PAUSE_FACTOR * (end_ns - start_ns);
    }
}
