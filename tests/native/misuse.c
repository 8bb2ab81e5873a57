/* misuse CASE
 *
 * Breaks one invariant and carries on. An assertion of the debug build must abort the program before the case ends. */
#include <sys/resource.h>

#include "harness.h"

static zl_pool_t *pool;
static uint32_t block; /* this process has one lease on it */

static void store_without_the_lock(void) { ZL_SET(pool, pool->header->settings.grace_ns, 0); }

static void *store_in_thread(void *unused) {
    store_without_the_lock();
    return unused;
}

static void store_under_the_lock_of_another_thread(void) {
    pthread_t thread;
    zl_lock(pool);
    EXPECT(!pthread_create(&thread, NULL, store_in_thread, NULL));
    pthread_join(thread, NULL);
}

static void take_the_locks_in_the_wrong_order(void) {
    zl_lock(pool);
    zl_process_lock();
}

static void overflow_the_journal(void) {
    zl_lock(pool);
    for (int i = 0; i <= ZL_JOURNAL_ENTRIES; i++) ZL_SET(pool, pool->header->settings.grace_ns, 0);
}

static void release_a_block_with_no_references(void) {
    pool->blocks[block].references = 0;
    zl_release(pool, block);
}

static void release_twice(void) {
    zl_release(pool, block);
    zl_release(pool, block);
}

static void free_a_free_slot(void) {
    pool->pages[pool->blocks[block].run].free_slots |= 1;
    zl_release(pool, block);
}

static void take_a_run_with_a_broken_link(void) {
    for (unsigned order = 0; order < ZL_ORDERS; order++) {
        uint32_t run = pool->header->heap.free_runs[order];
        if (run != ZL_NO_PAGE) pool->pages[run].prev = 0;
    }
    new_marked(pool, 64 * KIB, 2);
}

static void take_a_listed_run_that_is_tagged_as_used(void) {
    for (unsigned order = 0; order < ZL_ORDERS; order++) {
        uint32_t run = pool->header->heap.free_runs[order];
        if (run != ZL_NO_PAGE) pool->pages[run].tag = ZL_RUN_USED | order;
    }
    new_marked(pool, 64 * KIB, 2);
}

static void get_from_a_queue_with_a_wrong_length(void) {
    letter_t letter;
    zl_port_t port = new_queue(pool, 4);
    ((zl_queue_t *)zl_address(pool, port.queue))->length = 1;
    get_letter(&port, &letter);
}

int main(int argc, char **argv) {
    static const test_case_t cases[] = {
        {"no-lock", store_without_the_lock},
        {"other-thread", store_under_the_lock_of_another_thread},
        {"lock-order", take_the_locks_in_the_wrong_order},
        {"journal", overflow_the_journal},
        {"underflow", release_a_block_with_no_references},
        {"no-lease", release_twice},
        {"free-slot", free_a_free_slot},
        {"link", take_a_run_with_a_broken_link},
        {"tag", take_a_listed_run_that_is_tagged_as_used},
        {"queue-length", get_from_a_queue_with_a_wrong_length},
    };
    EXPECT(!setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    pool = new_pool(12);
    block = new_marked(pool, 64, 1).block;
    return run_case(argc, argv, cases, COUNT(cases));
}
