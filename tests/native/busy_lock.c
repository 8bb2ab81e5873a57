/* busy_lock CASE
 *
 * What a process can do while another, which is stopped, has the pool's lock. */
#include <signal.h>
#include <sys/wait.h>

#include "harness.h"

static zl_pool_t *pool;
static pid_t owner;
static unsigned waits;

static zl_status_t give_up(zl_pool_t *busy, uint64_t waited_ns) {
    (void)waited_ns;
    EXPECT_EQUAL(zl_lock_owner(busy), owner);
    waits++;
    return ZL_GAVE_UP;
}

/* Forked before the blocks are made, so that it holds none of them. */
static gate_t start_owner(void) {
    gate_t go = new_gate();
    pool = new_pool(12);
    if ((owner = checked_fork())) return go;
    wait_at_gate(go);
    EXPECT_OK(zl_lock(pool));
    raise(SIGSTOP);
    zl_unlock(pool);
    _exit(0);
}

static void stop_owner(gate_t go) {
    open_gate(go);
    EXPECT_EQUAL(waitpid(owner, NULL, WUNTRACED), owner);
    zl_waiter = give_up;
}

static void end_owner(int signal) {
    zl_waiter = NULL;
    EXPECT(!kill(owner, signal));
    was_killed(owner);
}

static void never_waits(void) {
    gate_t go = start_owner();
    zl_port_t port = new_queue(pool, 1);
    marked_t dropped = new_marked(pool, 20 * KIB, 1), kept = new_marked(pool, 20 * KIB, 2);
    letter_t letter;
    zl_settings_t settings;
    stop_owner(go);
    zl_release(pool, dropped.block);
    zl_get_settings(pool, &settings);
    EXPECT(!get_letter(&port, &letter) && !zl_queue_length(&port) && !zl_queue_is_full(&port));
    EXPECT_EQUAL(waits, 0);
    end_owner(SIGCONT);
    EXPECT_EQUAL(stats_of(pool).live_bytes, kept.size_bytes);
    overwrite_free_blocks(pool, kept.size_bytes);
    EXPECT(is_intact(pool, kept));
    zl_release(pool, kept.block);
    zl_release(pool, port.queue);
    expect_everything_back(pool);
}

static void gives_up(void) {
    gate_t go = start_owner();
    zl_port_t port = new_queue(pool, 2);
    marked_t marked = new_marked(pool, 100, 1);
    parcel_t parcel = offer_marked(pool, marked, 0);
    EXPECT_OK(put_letter(&port, 0, 0, &marked, 1));
    zl_stats_t before = stats_of(pool);
    uint32_t block, carried[ZL_MAIL_BLOCKS];
    zl_handle_t handle;
    stop_owner(go);
    EXPECT_EQUAL(zl_alloc(pool, 100, ZL_DATA, true, &block), ZL_GAVE_UP);
    EXPECT_EQUAL(zl_offer(pool, marked.block, 0, &handle), ZL_GAVE_UP);
    EXPECT_EQUAL(zl_claim(pool, &parcel.handle, ZL_DATA), ZL_GAVE_UP);
    EXPECT_EQUAL(zl_retire(pool, &parcel.handle), ZL_GAVE_UP);
    EXPECT_EQUAL(put_letter(&port, 0, 2, &marked, 1), ZL_GAVE_UP);
    EXPECT_EQUAL(zl_queue_get(&port, &(zl_mail_t){.blocks = carried}), ZL_GAVE_UP);
    EXPECT_EQUAL(zl_queue_task_done(&port), ZL_GAVE_UP);
    zl_lock_failure = ZL_OK;
    zl_empty_cache(pool);
    EXPECT(zl_lock_failure == ZL_GAVE_UP && waits == 8);
    end_owner(SIGKILL);
    EXPECT(stats_of(pool).live_bytes == before.live_bytes && zl_queue_length(&port) == 1);
    zl_release(pool, marked.block);
    zl_release(pool, port.queue);
    zl_release(pool, claim_marked(pool, &parcel).block);
    expect_everything_back(pool);
}

/* The child has no holds of its own, and must find its block intact after its parent has released it and ended. */
static void fork_without_the_lock(void) {
    gate_t go = start_owner(), enrolled = new_gate(), forks = new_gate(), look = new_gate(), done = new_gate();
    pid_t parent = checked_fork();
    if (!parent) {
        marked_t inherited = new_marked(pool, 20 * KIB, 1);
        open_gate(enrolled);
        wait_at_gate(forks);
        zl_fork_patience_ns = 0;
        if (checked_fork()) {
            zl_release(pool, inherited.block);
            _exit(0);
        }
        wait_at_gate(look);
        EXPECT(is_intact(pool, inherited));
        open_gate(done);
        _exit(0);
    }
    close(done.ends[1]); /* so that a failed child ends the wait. The owner has a copy, but ends before */
    wait_at_gate(enrolled);
    stop_owner(go);
    open_gate(forks);
    expect_success(parent);
    end_owner(SIGCONT);
    zl_sweep(pool, 1);
    EXPECT(stats_of(pool).live_bytes == 20 * KIB && stats_of(pool).counters[ZL_FALLBACKS] == 1);
    overwrite_free_blocks(pool, 20 * KIB);
    open_gate(look);
    wait_at_gate(done);
    while (stats_of(pool).live_bytes) zl_sweep(pool, 1);
    expect_everything_back(pool);
}

static gate_t paused, resume;
static _Thread_local bool pauses;

static void pause_the_dropper(const char *step) {
    if (!pauses || strcmp(step, "member has drops")) return;
    pool->header->has_drops = 1; /* as any other drop would */
    open_gate(paused);
    wait_at_gate(resume);
}

static void *drop_slowly(void *block) {
    pauses = true;
    zl_release(pool, *(uint32_t *)block);
    return NULL;
}

/* The block's record goes dormant while a thread is still dropping it. Its next user must wait for that thread. */
static void slow_drop(void) {
    static uint32_t blocks[3000];
    uint32_t *slow = &blocks[1500];
    pthread_t thread;
    pool = new_pool(14);
    paused = new_gate(), resume = new_gate();
    for (size_t i = 0; i < COUNT(blocks); i++) EXPECT_OK(zl_alloc(pool, 64, ZL_DATA, true, &blocks[i]));
    for (size_t i = 0; i < COUNT(blocks); i++)
        if (&blocks[i] != slow) zl_release(pool, blocks[i]);
    on_step = pause_the_dropper;
    EXPECT_OK(zl_lock(pool));
    EXPECT(!pthread_create(&thread, NULL, drop_slowly, slow));
    wait_at_gate(paused);
    zl_unlock(pool);
    zl_empty_cache(pool);
    EXPECT(zl_is_dormant(pool, ZL_BLOCK_TABLE, *slow));
    EXPECT_EQUAL(pool->leases[*slow], ZL_DROPPING);
    open_gate(resume);
    pthread_join(thread, NULL);
    expect_everything_back(pool);
}

int main(int argc, char **argv) {
    static const test_case_t cases[] = {{"never-waits", never_waits},
                                        {"gives-up", gives_up},
                                        {"fork", fork_without_the_lock},
                                        {"slow-drop", slow_drop}};
    return run_case(argc, argv, cases, COUNT(cases));
}
