/* stress SEED OPERATIONS KILLS
 *
 * Threads in several processes allocate, pass and drop marked blocks at random, while the first process kills some of
 * them. The seed fixes each thread's choices; the schedule is the machine's. */
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "harness.h"

enum { PROCESSES = 3, THREADS = 3, SLOTS = 12, MAX_KILLS = 10000, SENDERS = (PROCESSES + MAX_KILLS) * THREADS };
enum { QUEUE_CAPACITY = 16, OPERATIONS_BETWEEN_KILLS = 300, JOBS = 4 };

static struct {
    _Atomic uint64_t operations, put, got;
    _Atomic bool killing;
} *totals;

static zl_pool_t *pool;
static zl_port_t port;
static zl_port_t jobs; /* its messages are claimed again and again, and never used up */
static int channel[2]; /* a pipe for handles, whose tickets wait in outboxes */
static uint64_t seed, operations;

typedef struct worker {
    uint64_t id, random, letters;
    marked_t slots[SLOTS]; /* block 0: empty */
    uint32_t last_letter_of[SENDERS];
} worker_t;

static uint64_t random_size(uint64_t *random) {
    unsigned bits = random_below(random, 50) ? 4 + (unsigned)random_below(random, 14) : 21;
    return 1 + random_below(random, UINT64_C(1) << bits);
}

static marked_t *any_slot(worker_t *worker) { return &worker->slots[random_below(&worker->random, SLOTS)]; }

static void drop(marked_t *slot) {
    if (!slot->block) return;
    EXPECT(is_intact(pool, *slot));
    zl_release(pool, slot->block);
    slot->block = 0;
}

static marked_t *empty_slot(worker_t *worker) {
    marked_t *slot = any_slot(worker);
    drop(slot);
    return slot;
}

static marked_t *full_slot(worker_t *worker) {
    marked_t *slot = any_slot(worker);
    if (!slot->block) *slot = new_marked(pool, random_size(&worker->random), random_next(&worker->random));
    return slot;
}

static void allocate(worker_t *worker) { full_slot(worker); }
static void release(worker_t *worker) { empty_slot(worker); }

static void retain(worker_t *worker) {
    marked_t marked = *full_slot(worker);
    zl_retain(pool, marked.block);
    *empty_slot(worker) = marked;
}

static void offer(worker_t *worker) {
    parcel_t parcel = offer_marked(pool, *full_slot(worker), 0);
    if (!random_below(&worker->random, 4) || write(channel[1], &parcel, sizeof parcel) < 0)
        zl_retire(pool, &parcel.handle);
}

static void claim(worker_t *worker) {
    parcel_t parcel;
    if (read(channel[0], &parcel, sizeof parcel) < 0) return;
    marked_t *slot = empty_slot(worker);
    *slot = claim_marked(pool, &parcel);
    if (random_below(&worker->random, 2)) return;
    /* Claiming a second time, after the ticket has ended, must give the same bytes or ZL_EXPIRED. */
    drop(slot);
    zl_status_t status = zl_claim(pool, &parcel.handle, ZL_DATA);
    if (status == ZL_EXPIRED) return;
    EXPECT_OK(status);
    *slot = parcel.marked;
    EXPECT(is_intact(pool, *slot));
}

static void put(worker_t *worker) {
    marked_t blocks[LETTER_PARCELS];
    size_t count = random_below(&worker->random, LETTER_PARCELS + 1);
    for (size_t i = 0; i < count; i++) blocks[i] = *full_slot(worker);
    zl_status_t status = put_letter(&port, worker->id, ++worker->letters, blocks, count);
    EXPECT(status == ZL_OK || status == ZL_AGAIN);
    totals->put += status == ZL_OK;
    EXPECT(zl_queue_length(&port) <= QUEUE_CAPACITY);
}

static void get(worker_t *worker) {
    letter_t letter;
    uint32_t epoch = zl_queue_epoch(&port, ZL_READABLE);
    if (!get_letter(&port, &letter)) {
        zl_queue_wait(&port, ZL_READABLE, epoch, 20000);
        return;
    }
    totals->got++;
    EXPECT(letter.sender < SENDERS && letter.number > worker->last_letter_of[letter.sender]);
    worker->last_letter_of[letter.sender] = (uint32_t)letter.number;
    EXPECT_OK(zl_queue_task_done(&port));
}

static void claim_job(worker_t *worker) {
    uint32_t blocks[ZL_MAIL_BLOCKS];
    zl_mail_t mail = {.blocks = blocks};
    zl_queue_reclaim(&jobs);
    if (zl_queue_claim(&jobs, &mail) == ZL_AGAIN) return;
    if (random_below(&worker->random, 2)) EXPECT_OK(zl_queue_finish(&jobs, mail.message, true));
    zl_drop_mail(pool, &mail); /* abandons the claim, if that still stands */
}

static void expect_each_job_once(void) {
    unsigned seen = 0, count = 0;
    ((zl_queue_t *)zl_address(pool, jobs.queue))->next_reclaim_ns = 0;
    zl_queue_reclaim(&jobs);
    for (letter_t letter; get_letter(&jobs, &letter); count++) seen |= 1u << letter.number;
    EXPECT(count == JOBS && seen == (1u << JOBS) - 1);
    zl_release(pool, jobs.queue);
}

/* The parent releases its blocks at once and its other threads go on allocating, yet the child must find them
 * intact. */
static void fork_and_drop(worker_t *worker) {
    pid_t child = checked_fork();
    if (!child) sched_yield();
    for (size_t i = 0; i < SLOTS; i++) drop(&worker->slots[i]);
    if (!child) _exit(0);
    expect_success(child);
}

/* A census takes no lock, so it reads the tables while they change. */
static void take_census(void) {
    zl_pool_t *glimpse = zl_glimpse(pool);
    zl_census_t *census = glimpse ? zl_census(glimpse) : NULL;
    EXPECT(census && census->member_count >= 2); /* this process and the first */
    zl_free_census(census);
    zl_free_glimpse(glimpse);
}

/* These look at the members before they take the lock, or without it. */
static void report(void) {
    zl_holder_t holders[ZL_MAX_MEMBERS];
    size_t count = zl_holders(pool, ZL_HOST, holders);
    for (size_t i = 0; i < count; i++) EXPECT(holders[i].held_bytes >= holders[i].held_blocks);
    EXPECT(!zl_first_to_log(pool, ZL_INTEGRITY_FAILURES)); /* nothing here counts one */
}

static void reserve(worker_t *worker) {
    zl_reserve_t progress;
    zl_reserve_start(pool, random_below(&worker->random, 4 * MIB), &progress);
    while (progress.pages_left) EXPECT_OK(zl_reserve_step(pool, &progress, true));
}

static void keep_house(worker_t *worker) {
    switch (random_below(&worker->random, 7)) {
    case 0: zl_sweep(pool, 1); break;
    case 1: zl_empty_cache(pool); break;
    case 2: CHANGE_SETTING(pool, cache_limit_bytes, random_below(&worker->random, 32 * MIB)); break;
    case 3: take_census(); break;
    case 4: report(); break;
    case 5: reserve(worker); break;
    default: EXPECT_SOUND(pool);
    }
}

static void *work(void *argument) {
    static const struct {
        unsigned per_thousand;
        void (*run)(worker_t *);
    } mix[] = {{180, allocate}, {180, release}, {40, claim_job}, {40, retain},       {120, offer},
               {130, claim},    {150, put},     {150, get},      {2, fork_and_drop}, {8, keep_house}};
    worker_t *worker = argument;
    for (uint64_t done = 0; done < operations || totals->killing; done++, totals->operations++) {
        size_t choice = 0;
        for (uint64_t draw = random_below(&worker->random, 1000); draw >= mix[choice].per_thousand; choice++)
            draw -= mix[choice].per_thousand;
        mix[choice].run(worker);
    }
    /* The other half stay held until the process ends, so that a sweep has something to do. */
    for (size_t i = 0; i < SLOTS / 2; i++) drop(&worker->slots[i]);
    return NULL;
}

static pid_t start_process(void) {
    static uint64_t started;
    static worker_t workers[THREADS];
    uint64_t first_id = THREADS * started++;
    pid_t child = checked_fork();
    if (child) return child;
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        workers[i].id = first_id + i;
        workers[i].random = seed << 32 | workers[i].id;
        EXPECT(!pthread_create(&threads[i], NULL, work, &workers[i]));
    }
    for (size_t i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    _exit(0);
}

static void kill_at_random(pid_t processes[PROCESSES], uint64_t kills) {
    for (uint64_t random = seed; kills; kills--) {
        for (uint64_t until = totals->operations + OPERATIONS_BETWEEN_KILLS; totals->operations < until; usleep(500))
            for (size_t i = 0; i < PROCESSES; i++) EXPECT_EQUAL(waitpid(processes[i], NULL, WNOHANG), 0);
        pid_t *victim = &processes[random_below(&random, PROCESSES)];
        EXPECT(!kill(*victim, SIGKILL) && was_killed(*victim));
        EXPECT_SOUND(pool);
        *victim = start_process();
    }
    totals->killing = false;
}

int main(int argc, char **argv) {
    EXPECT_EQUAL(argc, 4);
    seed = strtoull(argv[1], NULL, 10);
    operations = strtoull(argv[2], NULL, 10);
    uint64_t kills = strtoull(argv[3], NULL, 10);
    EXPECT(kills <= MAX_KILLS);
    EXPECT(!prctl(PR_SET_CHILD_SUBREAPER, 1) && !pipe2(channel, O_NONBLOCK));
    totals = shared_zeroes(sizeof *totals);
    totals->killing = kills > 0;
    pool = new_pool(18);
    port = new_queue(pool, QUEUE_CAPACITY);
    jobs = new_queue(pool, JOBS);
    for (uint64_t number = 0; number < JOBS; number++) EXPECT_OK(put_letter(&jobs, 0, number, NULL, 0));

    pid_t processes[PROCESSES];
    for (size_t i = 0; i < PROCESSES; i++) processes[i] = start_process();
    kill_at_random(processes, kills);
    for (size_t i = 0; i < PROCESSES; i++) expect_success(processes[i]);
    for (int status; wait(&status) > 0;) EXPECT_EQUAL(status, 0); /* the children of the killed */

    /* What is still unread has outlived its sender. */
    zl_sweep(pool, 1);
    for (letter_t letter; get_letter(&port, &letter);) totals->got++;
    for (parcel_t parcel; read(channel[0], &parcel, sizeof parcel) > 0;)
        zl_release(pool, claim_marked(pool, &parcel).block);
    /* Each killed thread may have put or got one letter without counting it. */
    EXPECT(totals->put > 0 && (uint64_t)llabs((long long)(totals->put - totals->got)) <= kills * THREADS);
    printf("operations=%" PRIu64 " letters=%" PRIu64 " repairs=%" PRIu64 "\n", (uint64_t)totals->operations,
           (uint64_t)totals->got, stats_of(pool).counters[ZL_REPAIRS]);
    expect_each_job_once();
    zl_release(pool, port.queue);
    expect_everything_back(pool);
    return 0;
}
