/* slab_packing CASE
 *
 * A large block in a slab takes pages across several runs. A GPU's slab is only a record, so these need no memory. */
#include <signal.h>

#include "harness.h"

#define PAGE (32 * KIB) /* of a slab of up to 64 MiB */
enum { PAGES = ZL_SLAB_HEAP_PAGES, EDGE_PAGES = 5 /* the fewest that a large block has */ };

static zl_pool_t *pool;
static uint32_t device;
static const zl_slab_t *record;
static uint64_t longest_journal;

static void watch_journal(const char *step) {
    if (!strcmp(step, "before commit")) longest_journal = zl_max(longest_journal, pool->journal->length);
}

static void open_slab(uint64_t size_bytes) {
    uint32_t slab, none;
    pool = new_pool(12);
    CHANGE_SETTING(pool, cache_limit_bytes, MIB);
    EXPECT_OK(zl_device_add(pool, &(zl_device_t){.uuid = {1}, .limit_bytes = size_bytes}, &device));
    EXPECT_OK(zl_alloc(pool, ZL_SLAB_RECORD_BYTES, ZL_SLAB, true, &slab));
    EXPECT_OK(zl_slab_open(pool, slab, device, size_bytes, ZL_SLAB_SHARED, 0, &none));
    record = zl_slab_at(pool, slab);
    zl_release(pool, slab);
    on_step = watch_journal;
}

static uint64_t longest_hole_bytes(void) {
    uint64_t longest = 0, start = 0, page_bytes = (uint64_t)ZL_PAGE_BYTES << record->shift;
    for (uint32_t end = 0; end * page_bytes < record->size_bytes;) {
        const zl_page_t *run = &record->pages[end];
        end += run->tag >= ZL_RUN_USED ? run->pages : 1u << (run->tag & ZL_RUN_DETAIL);
        if (run->tag >= ZL_RUN_USED)
            start = end * page_bytes;
        else
            longest = zl_max(longest, zl_min(end * page_bytes, record->size_bytes) - start);
    }
    return longest;
}

/* 0 if there is no room. */
static uint32_t take(uint64_t size_bytes) {
    uint32_t block;
    zl_status_t status = zl_slab_alloc(pool, device, size_bytes, false, &block);
    EXPECT(status == ZL_OK || status == ZL_NO_SPACE);
    EXPECT(!status || size_bytes <= (uint64_t)ZL_SMALL_BYTES << record->shift || size_bytes > longest_hole_bytes());
    return status ? 0 : block;
}

static void expect_whole_and_close(uint64_t size_bytes) {
    uint32_t whole = take(size_bytes);
    EXPECT(whole && !take(1));
    EXPECT_SOUND(pool);
    zl_release(pool, whole);
    EXPECT_EQUAL(zl_device_trim(pool, device, true), size_bytes);
    on_step = NULL;
    expect_everything_back(pool);
}

static void churn(void) {
    static const uint64_t sizes[] = {2 * MIB, 38 * MIB, 64 * MIB, 130 * MIB, 256 * MIB, 9002 * MIB};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        uint32_t blocks[24] = {0};
        uint64_t random = sizes[i];
        open_slab(sizes[i]);
        for (int turn = 0; turn < 600; turn++) {
            uint32_t *block = &blocks[random_below(&random, COUNT(blocks))];
            if (*block) zl_release(pool, *block);
            *block = take(1 + random_below(&random, sizes[i] >> random_below(&random, 12)));
            if (turn % 4 == 0) EXPECT_SOUND(pool);
        }
        for (size_t j = 0; j < COUNT(blocks); j++)
            if (blocks[j]) zl_release(pool, blocks[j]);
        expect_whole_and_close(sizes[i]);
    }
    printf("longest_journal=%llu\n", (unsigned long long)longest_journal);
}

/* Leaves all but the first pages free, as runs of nearly every order. Returns the block on those. */
static uint32_t open_at_odd_page(void) {
    open_slab(PAGES * PAGE);
    return take(EDGE_PAGES * PAGE);
}

/* The block crosses the most runs, and its release, with both its neighbours gone, merges the most. */
static void longest_change(void) {
    uint32_t left = open_at_odd_page(), wide = take((PAGES - 2 * EDGE_PAGES) * PAGE), right = take(EDGE_PAGES * PAGE);
    EXPECT(left && wide && right);
    zl_release(pool, wide);
    EXPECT((wide = take((PAGES - 2 * EDGE_PAGES) * PAGE)));
    zl_release(pool, left);
    zl_release(pool, right);
    zl_release(pool, wide);
    expect_whole_and_close(PAGES * PAGE);
    EXPECT(longest_journal < ZL_JOURNAL_ENTRIES / 2);
    printf("longest_journal=%llu\n", (unsigned long long)longest_journal);
}

/* Each hole is the only room in the slab, and starts where its runs are shortest. */
static void exact_holes(void) {
    for (uint32_t pages = EDGE_PAGES; pages < 70; pages++) {
        open_slab(PAGES * PAGE);
        uint32_t left = take(65 * PAGE), hole = take(pages * PAGE), right = take((PAGES - 65 - pages) * PAGE);
        zl_release(pool, hole);
        EXPECT(!take(pages * PAGE + 1) && (hole = take(pages * PAGE)));
        zl_release(pool, left);
        zl_release(pool, hole);
        zl_release(pool, right);
        expect_whole_and_close(PAGES * PAGE);
    }
}

static unsigned steps_left;

static void die_at_last_step(const char *step) {
    (void)step;
    if (!--steps_left) raise(SIGKILL);
}

static void deaths(void) {
    uint32_t left = open_at_odd_page();
    unsigned steps = 1;
    for (bool died = true; died; steps++) {
        pid_t victim = checked_fork();
        if (!victim) {
            steps_left = steps;
            on_step = die_at_last_step;
            zl_release(pool, take(26 * PAGE)); /* across four runs, of which it splits the last */
            _exit(0);
        }
        died = was_killed(victim);
        EXPECT_SOUND(pool);
        zl_sweep(pool, true);
        uint32_t rest = take((PAGES - EDGE_PAGES) * PAGE);
        EXPECT(rest);
        zl_release(pool, rest);
    }
    zl_release(pool, left);
    expect_whole_and_close(PAGES * PAGE);
    printf("deaths=%u\n", steps - 2);
}

int main(int argc, char **argv) {
    static const test_case_t cases[] = {
        {"churn", churn},
        {"exact-holes", exact_holes},
        {"longest-change", longest_change},
        {"deaths", deaths},
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
