/* residency CASE
 *
 * Compares the pool's count of resident bytes with the pages that the kernel holds for its file. */
#include <signal.h>

#include <sys/mman.h>

#include "harness.h"

static zl_pool_t *pool;

/* kernel_bytes() adds up the parts of the file that are not holes, which should be exactly the resident pages. */
static void expect_agreement(void) { EXPECT_EQUAL(kernel_bytes(pool), stats_of(pool).resident_bytes); }

static void churn(uint64_t cache_limit_bytes) {
    marked_t blocks[32] = {0};
    uint64_t random = cache_limit_bytes;
    pool = new_pool(16);
    CHANGE_SETTING(pool, cache_limit_bytes, cache_limit_bytes);
    for (int turn = 1; turn <= 600; turn++) {
        marked_t *slot = &blocks[random_below(&random, COUNT(blocks))];
        if (slot->block) {
            EXPECT(is_intact(pool, *slot));
            zl_release(pool, slot->block);
            slot->block = 0;
        } else {
            *slot = new_marked(pool, 1 + random_below(&random, 8 * KIB << random_below(&random, 10)), random);
        }
        if (turn % 100 == 0) zl_empty_cache(pool);
        expect_agreement();
        zl_stats_t stats = stats_of(pool);
        EXPECT(stats.resident_bytes - stats.used_bytes <= (turn % 100 ? cache_limit_bytes : 0));
    }
    for (size_t i = 0; i < COUNT(blocks); i++)
        if (blocks[i].block) zl_release(pool, blocks[i].block);
    expect_everything_back(pool);
}

static void churn_without_cache(void) { churn(0); }
static void churn_with_cache(void) { churn(8 * MIB); }

static void empty_cache_once(const char *step) {
    if (strcmp(step, "warm")) return;
    on_step = NULL;
    zl_empty_cache(pool);
}

/* Pages are warmed without the lock, so another process may empty the cache just before. */
static void trim_during_growth(void) {
    pool = new_pool(12);
    on_step = empty_cache_once;
    marked_t marked = new_marked(pool, 100 * KIB, 1);
    EXPECT(!on_step && is_intact(pool, marked));
    zl_empty_cache(pool);
    expect_agreement();
    zl_release(pool, marked.block);
    expect_everything_back(pool);
}

static void die_at_the_lock(const char *step) {
    if (!strcmp(step, "locked")) raise(SIGKILL);
}

static void empty_cache_then_die(const char *step) {
    empty_cache_once(step);
    if (!on_step) on_step = die_at_the_lock;
}

/* A process warms pages that a trim has just punched, and dies before it can set their resident bits again. */
static void death_after_a_trim(void) {
    pool = new_pool(12);
    marked_t marked = new_marked(pool, 600 * KIB, 1);
    zl_empty_cache(pool);
    pid_t child = checked_fork();
    if (!child) {
        on_step = empty_cache_then_die;
        new_marked(pool, 20 * KIB, 2);
        _exit(0);
    }
    EXPECT(was_killed(child));
    zl_sweep(pool, true);
    EXPECT(kernel_bytes(pool) > stats_of(pool).resident_bytes);
    zl_empty_cache(pool);
    expect_agreement();
    EXPECT(is_intact(pool, marked));
    zl_release(pool, marked.block);
    expect_everything_back(pool);
}

/* The last large block to be freed is left whole, which must not keep its pages from a small one. */
static void small_after_large(void) {
    pool = new_pool(12);
    uint32_t block;
    zl_release(pool, new_marked(pool, stats_of(pool).space_bytes, 1).block);
    EXPECT_OK(zl_alloc(pool, 64, ZL_DATA, false, &block));
    zl_release(pool, block);
    expect_everything_back(pool);
}

static void burn_3_ms(const char *step) {
    if (strcmp(step, "warm")) return;
    struct timespec start, now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    do clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    while ((now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec < 3000000);
}

static unsigned huge_pages_put_off(void) {
    unsigned count = 0;
    for (uint32_t huge_page = 0; huge_page < pool->space_pages / ZL_HUGE_PAGE_PAGES; huge_page++)
        count += pool->collapse_later[huge_page];
    return count;
}

static void reuse(uint64_t size_bytes, uint64_t next_collapse_ns) {
    pool->next_collapse_ns = next_collapse_ns;
    marked_t marked = new_marked(pool, size_bytes, next_collapse_ns);
    EXPECT(is_intact(pool, marked));
    zl_release(pool, marked.block);
    expect_agreement();
}

/* Where huge pages come slowly, a large block starts with small ones, and is collapsed as its pages are reused. */
static void slow_huge_pages(void) {
    enum { COLLAPSE = 25, SIZE_BYTES = 37 * MIB };
    pool = new_pool(16);
    on_step = burn_3_ms;
    marked_t marked = new_marked(pool, SIZE_BYTES, 1);
    on_step = NULL;
    expect_agreement();
    bool has_huge_pages = !madvise(pool->data, ZL_HUGE_PAGE_BYTES, COLLAPSE);
    unsigned put_off = huge_pages_put_off();
    printf("has_huge_pages=%d put_off=%u\n", has_huge_pages, put_off);
    EXPECT(is_intact(pool, marked));
    zl_release(pool, marked.block);
    reuse(SIZE_BYTES, UINT64_MAX);
    EXPECT_EQUAL(huge_pages_put_off(), put_off);
    for (; put_off; put_off--) reuse(SIZE_BYTES, 0);
    EXPECT_EQUAL(huge_pages_put_off(), 0);
    expect_everything_back(pool);
}

/* Makes each page cold in turn. A range must count as resident exactly if it leaves that page out. */
static void warmth(void) {
    enum { PAGES = 200 };
    pool = new_pool(12);
    zl_release(pool, new_marked(pool, MIB, 1).block);
    for (uint32_t cold = 0; cold < PAGES; cold++) {
        pool->resident[cold / 64] ^= zl_bit(cold);
        for (uint32_t first = 0; first < PAGES; first++)
            for (uint32_t end = first + 1; end <= PAGES; end++)
                EXPECT_EQUAL(zl_is_resident(pool, first, end - first), cold < first || cold >= end);
        pool->resident[cold / 64] ^= zl_bit(cold);
    }
    uint32_t resident_pages = (uint32_t)(stats_of(pool).resident_bytes / ZL_PAGE_BYTES);
    EXPECT(zl_is_resident(pool, 0, resident_pages) && !zl_is_resident(pool, 0, resident_pages + 1));
    expect_everything_back(pool);
}

/* No free run is as long as the reserve, so it goes between the blocks. */
static void scattered_reserve(void) {
    marked_t blocks[16];
    pool = new_pool(12);
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = new_marked(pool, MIB, i);
    for (size_t i = 0; i < COUNT(blocks); i += 2) zl_release(pool, blocks[i].block);
    zl_empty_cache(pool);
    zl_reserve_t progress;
    zl_reserve_start(pool, 5 * MIB, &progress);
    EXPECT_EQUAL(zl_reserve_step(pool, &progress, false), ZL_COLD);
    while (progress.pages_left) EXPECT_OK(zl_reserve_step(pool, &progress, true));
    EXPECT_EQUAL(stats_of(pool).resident_bytes, (8 + 5) * MIB);
    expect_agreement();
    for (size_t i = 1; i < COUNT(blocks); i += 2) {
        EXPECT(is_intact(pool, blocks[i]));
        zl_release(pool, blocks[i].block);
    }
    expect_everything_back(pool);
}

static void punch_within_a_range(void) {
    pool = new_pool(12);
    marked_t marked = new_marked(pool, 2 * MIB, 1);
    zl_release(pool, new_marked(pool, 2 * MIB, 2).block);
    zl_lock(pool);
    zl_heap_free_kept_run(pool, &pool->header->heap);
    zl_punch_free(pool, (zl_range_t){ZL_HUGE_PAGE_PAGES / 2, ZL_HUGE_PAGE_PAGES});
    zl_unlock(pool);
    EXPECT_EQUAL(stats_of(pool).resident_bytes, 3 * MIB);
    EXPECT(is_intact(pool, marked));
    zl_release(pool, marked.block);
    expect_everything_back(pool);
}

int main(int argc, char **argv) {
    static const test_case_t cases[] = {
        {"churn-without-cache", churn_without_cache},
        {"churn-with-cache", churn_with_cache},
        {"small-after-large", small_after_large},
        {"slow-huge-pages", slow_huge_pages},
        {"warmth", warmth},
        {"scattered-reserve", scattered_reserve},
        {"trim-during-growth", trim_during_growth},
        {"death-after-a-trim", death_after_a_trim},
        {"punch-within-a-range", punch_within_a_range},
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
