/* busy_lock CASE
 *
 * What a process can do while another, which is stopped, has the pool's lock. */
#include <sched.h>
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

/* Starts `run` as process 1 of a new PID namespace, and gives its pid as we see it. */
static pid_t start_container(void (*run)(void)) {
    static int home = -1;
    if (home < 0) home = open("/proc/self/ns/pid", O_RDONLY);
    EXPECT(!unshare(CLONE_NEWPID));
    pid_t child = fork();
    if (!child) {
        EXPECT_EQUAL(getpid(), 1);
        run();
        _exit(0);
    }
    EXPECT(child > 0 && !setns(home, CLONE_NEWPID));
    return child;
}

static struct {
    _Atomic uint64_t rounds[3], inside;
} *tally;
static unsigned seat;

/* Two owners at once would show here, or in the journal. */
static void lock_for_good(void) {
    for (uint32_t block;;) {
        uint64_t mark = ++tally->rounds[seat] * COUNT(tally->rounds) + seat;
        EXPECT_OK(zl_lock(pool));
        tally->inside = mark;
        for (int spins = 0; spins < 30; spins++) zl_pause();
        EXPECT_EQUAL(tally->inside, mark);
        zl_unlock(pool);
        EXPECT_OK(zl_alloc(pool, 100, ZL_DATA, true, &block));
        zl_release(pool, block);
    }
}

/* All have the thread id 1. There are more namespaces in all than gates, so those must be reused. */
static void containers(void) {
    pid_t running[COUNT(tally->rounds)];
    uint64_t state = 1, kills = getenv("ZEROLINK_TEST_KILLS") ? (uint64_t)atoll(getenv("ZEROLINK_TEST_KILLS")) : 300;
    pool = new_pool(12);
    tally = shared_zeroes(sizeof *tally);
    for (seat = 0; seat < COUNT(running); seat++) running[seat] = start_container(lock_for_good);
    for (uint64_t round = 0; round < kills; round++) {
        seat = (unsigned)random_below(&state, COUNT(running));
        for (uint64_t before = tally->rounds[seat], naps = 0; tally->rounds[seat] < before + 4 && naps < 20; naps++)
            usleep(50);
        EXPECT(!kill(running[seat], SIGKILL) && was_killed(running[seat]));
        running[seat] = start_container(lock_for_good);
        if (round % 16 == 0) EXPECT_SOUND(pool);
    }
    for (seat = 0; seat < COUNT(running); seat++) EXPECT(!kill(running[seat], SIGKILL) && was_killed(running[seat]));
    printf("repairs=%d gates=%d\n", (int)stats_of(pool).counters[ZL_REPAIRS], (int)pool->header->guests_end);
    expect_everything_back(pool);
}

static void lock_and_stay(void) {
    EXPECT_OK(zl_lock(pool));
    ZL_ADD(pool, pool->header->settings.pin, 1);
    open_gate(paused);
    pause();
}

static zl_status_t die_waiting(zl_pool_t *busy, uint64_t waited_ns) {
    (void)waited_ns;
    EXPECT_EQUAL(zl_lock_owner(busy), -1);
    open_gate(paused);
    while (busy) zl_sleep_on_lock(busy);
    return ZL_OK;
}

static void wait_for_the_lock(void) {
    zl_waiter = die_waiting;
    zl_lock(pool);
    EXPECT(!"the lock has two owners");
}

/* With one robust mutex for all, the kernel would take the waiter for the owner, and free the lock. */
static void namesake(void) {
    pool = new_pool(12);
    paused = new_gate();
    zl_fork_patience_ns = 0;
    pid_t holder = start_container(lock_and_stay);
    wait_at_gate(paused);
    for (int round = 0; round < 5; round++) {
        pid_t waiter = start_container(wait_for_the_lock);
        wait_at_gate(paused);
        usleep(500);
        EXPECT(!kill(waiter, SIGKILL) && was_killed(waiter));
        EXPECT(!zl_try_lock(pool) && !zl_may_need_repair(pool));
    }
    EXPECT(!kill(holder, SIGKILL) && was_killed(holder) && zl_may_need_repair(pool));
    EXPECT(stats_of(pool).counters[ZL_REPAIRS] == 1 && !pool->header->settings.pin);
    expect_everything_back(pool);
}

int main(int argc, char **argv) {
    static const test_case_t cases[] = {{"never-waits", never_waits},    {"gives-up", gives_up},
                                        {"fork", fork_without_the_lock}, {"slow-drop", slow_drop},
                                        {"containers", containers},      {"namesake", namesake}};
    return run_case(argc, argv, cases, COUNT(cases));
}
