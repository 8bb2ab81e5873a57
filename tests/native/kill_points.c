/* kill_points SCENARIO once|twice|without-rollback
 *
 * Runs a scenario again and again on a new pool, and kills its victim one step later each time, until the victim gets
 * to the end. With `twice`, the process that comes to repair and sweep is killed too. */
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "harness.h"

enum { SMALL_BYTES = 700, SLOT_BYTES = 16384, LARGE_BYTES = 5 * ZL_PAGE_BYTES + 1, SLAB_BYTES = 1 << 20 };
enum { REPAIR_STEPS_SAMPLED = 16 };
static const uint64_t SIZES[LETTER_PARCELS] = {SMALL_BYTES, SLOT_BYTES, LARGE_BYTES};

/* Shared memory in which the processes that get killed tell the survivor how far they came. */
static struct notes {
    parcel_t parcels[LETTER_PARCELS];
    volatile unsigned done; /* how many of the scenario's calls have returned */
    bool victim_died, repairer_died;
    unsigned uncommitted_steps;
    char step[48];
} *notes;

static zl_pool_t *pool;
static zl_port_t port;
static marked_t blocks[LETTER_PARCELS];
static uint32_t scope;
static gate_t after_overwrite, asleep;
static pid_t sleeper;
static bool without_rollback;

/* Counts the steps of the core down, and kills the process at 0. */
static struct {
    unsigned steps_left, uncommitted_steps;
    pid_t pid;
    bool in_child; /* the steps that count are those of the child of `pid` */
    bool *died;
} fuse;

static void burn_fuse(const char *name) {
    if ((getpid() != fuse.pid) != fuse.in_child) return;
    fuse.uncommitted_steps = strcmp(name, "after commit") ? fuse.uncommitted_steps + 1 : 0;
    if (--fuse.steps_left) return;
    if (fuse.died == &notes->victim_died) {
        notes->uncommitted_steps = fuse.uncommitted_steps;
        snprintf(notes->step, sizeof notes->step, "%s", name);
    }
    if (without_rollback) pool->journal->length = 0;
    *fuse.died = true;
    raise(SIGKILL);
}

static void light_fuse(unsigned steps, bool *died) {
    fuse.steps_left = steps;
    fuse.pid = getpid();
    fuse.died = died;
    on_step = burn_fuse;
}

static void overwrite(void) {
    for (size_t i = 0; i < COUNT(SIZES); i++) overwrite_free_blocks(pool, SIZES[i]);
}

static void allocate_blocks(void) {
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = new_marked(pool, SIZES[i], 100 + i);
}

static void release_blocks(void) {
    for (size_t i = 0; i < COUNT(blocks); i++) zl_release(pool, blocks[i].block);
}

static void expect_blocks_intact(void) {
    for (size_t i = 0; i < COUNT(blocks); i++) EXPECT(is_intact(pool, blocks[i]));
}

static void offer_blocks(void) {
    for (size_t i = 0; i < COUNT(blocks); i++, notes->done++) notes->parcels[i] = offer_marked(pool, blocks[i], scope);
}

static void claim_offered(void) {
    for (size_t i = 0; i < notes->done; i++) zl_release(pool, claim_marked(pool, &notes->parcels[i]).block);
}

/* Leaves blocks that only their tickets hold, from a sender that has ended and that nobody has swept. */
static void offer_and_exit(void) {
    pid_t sender = checked_fork();
    if (!sender) {
        allocate_blocks();
        offer_blocks();
        new_marked(pool, LARGE_BYTES, 0);
        _exit(0);
    }
    expect_success(sender);
}

static void claim_blocks(void) {
    for (notes->done = 0; notes->done < COUNT(blocks); notes->done++) claim_marked(pool, &notes->parcels[notes->done]);
}

static void retire_blocks(void) {
    for (notes->done = 0; notes->done < COUNT(blocks); notes->done++)
        zl_retire(pool, &notes->parcels[notes->done].handle);
}

/* A ticket that the victim had used must be gone, and one that it never came to must still work. The one that it was
 * using when it died may be either. */
static void judge_tickets(void) {
    for (size_t i = 0; i < COUNT(blocks); i++) {
        zl_status_t status = zl_claim(pool, &notes->parcels[i].handle, ZL_DATA);
        EXPECT(status == ZL_OK ? i >= notes->done : status == ZL_EXPIRED && i <= notes->done);
        if (status) continue;
        EXPECT(is_intact(pool, notes->parcels[i].marked));
        zl_release(pool, notes->parcels[i].marked.block);
    }
}

static void allocate_scope(void) { EXPECT_OK(zl_alloc(pool, 0, ZL_SCOPE, true, &scope)); }

static void fill_scope(void) {
    allocate_scope();
    allocate_blocks();
    offer_blocks();
    release_blocks();
}

static void clear_scope(void) { zl_clear_scope(pool, scope); }

static void judge_all_expired(void) {
    for (size_t i = 0; i < COUNT(blocks); i++)
        EXPECT_EQUAL(zl_claim(pool, &notes->parcels[i].handle, ZL_DATA), ZL_EXPIRED);
}

/* The heap keeps the run of the last large block that was freed. The first block here reuses that run, and the second,
 * of another length, makes the heap give it up. */
static void reuse_large(void) {
    zl_release(pool, new_marked(pool, LARGE_BYTES, 3).block);
    new_marked(pool, 2 * LARGE_BYTES, 4);
}

static void free_large(void) { zl_release(pool, new_marked(pool, LARGE_BYTES, 3).block); }

static void allocate_in_vain(void) {
    uint32_t block;
    EXPECT_EQUAL(zl_alloc(pool, 3 * MIB, ZL_DATA, false, &block), ZL_COLD);
    EXPECT_EQUAL(zl_alloc(pool, stats_of(pool).space_bytes, ZL_DATA, true, &block), ZL_NO_SPACE);
}

static void grow(void) { new_marked(pool, MIB + 1, 0); }

static void put_two(void) {
    for (; notes->done < 2; notes->done++) EXPECT_OK(put_letter(&port, 0, notes->done, blocks, COUNT(blocks)));
}

static void queue_two(void) {
    allocate_blocks();
    put_two();
    release_blocks();
    notes->done = 0;
}

/* Returns how many letters there were. They must be whole, in order, and end with number `end` - 1. */
static uint64_t drain(uint64_t end) {
    uint64_t length = zl_queue_length(&port);
    letter_t letter;
    for (uint64_t number = end - length; number != end; number++)
        EXPECT(get_letter(&port, &letter) && letter.number == number && letter.count == COUNT(blocks));
    EXPECT(!get_letter(&port, &letter));
    return length;
}

static void judge_put(void) {
    uint64_t length = drain(zl_queue_length(&port));
    EXPECT(length == notes->done || length == notes->done + 1);
    EXPECT_EQUAL(zl_queue_unfinished(&port), length);
}

static void report_sleep(const char *step) {
    if (strcmp(step, "asleep")) return;
    on_step = NULL;
    open_gate(asleep);
}

/* Starts a reader that waits with no timeout. It must get its letter even if the victim dies between putting the letter
 * and waking it. */
static void start_sleeper(void) {
    asleep = new_gate();
    if (!(sleeper = checked_fork())) {
        letter_t letter;
        on_step = report_sleep;
        for (uint32_t epoch; epoch = zl_queue_epoch(&port, ZL_READABLE), !get_letter(&port, &letter);)
            zl_queue_wait(&port, ZL_READABLE, epoch, UINT64_MAX);
        _exit(0);
    }
    wait_at_gate(asleep);
    free_gate(asleep);
}

static void put_empty_letter(void) { EXPECT_OK(put_letter(&port, 0, 0, NULL, 0)); }

static void judge_sleeper(void) {
    if (!zl_queue_unfinished(&port)) put_empty_letter();
    expect_success(sleeper);
}

static void get_two(void) {
    for (letter_t letter; notes->done < 2;) {
        EXPECT(get_letter(&port, &letter));
        notes->done++;
        EXPECT_OK(zl_queue_task_done(&port));
    }
}

static void judge_get(void) {
    uint64_t length = drain(2), unfinished = zl_queue_unfinished(&port);
    EXPECT(length + notes->done == 2 || length + notes->done == 1);
    EXPECT(unfinished + notes->done == 2 || (unfinished + notes->done == 3 && notes->done));
}

static void clear_queue(void) {
    EXPECT_OK(zl_queue_clear(&port));
    notes->done = 2;
}

static void judge_clear(void) {
    uint64_t length = zl_queue_length(&port);
    EXPECT_EQUAL(drain(2), length);
    EXPECT(length + notes->done <= 2);
}

static void get_and_unget(void) {
    uint32_t carried[2][ZL_MAIL_BLOCKS];
    zl_mail_t mails[] = {{.blocks = carried[0]}, {.blocks = carried[1]}};
    for (size_t i = 0; i < 2; i++) EXPECT_OK(zl_queue_get(&port, &mails[i]));
    for (; notes->done < 2; notes->done++) EXPECT_OK(zl_queue_unget(&port, mails[1 - notes->done].message));
}

static void judge_unget(void) {
    uint64_t length = drain(2);
    EXPECT(!notes->done || length == notes->done || length == notes->done + 1);
}

static zl_mail_t claims[2];

static void claim_two(void) {
    static uint32_t carried[COUNT(claims)][ZL_MAIL_BLOCKS];
    for (size_t i = 0; i < COUNT(claims); i++) {
        claims[i].blocks = carried[i];
        EXPECT_OK(zl_queue_claim(&port, &claims[i]));
    }
}

static void reclaim(void) {
    ((zl_queue_t *)zl_address(pool, port.queue))->next_reclaim_ns = 0;
    zl_queue_reclaim(&port);
}

static void judge_both_back(void) {
    reclaim();
    EXPECT_EQUAL(drain(2), 2);
    EXPECT_EQUAL(zl_queue_unfinished(&port), 2);
}

static void finish_two(void) {
    for (; notes->done < 2; notes->done++) EXPECT_OK(zl_queue_finish(&port, claims[notes->done].message, false));
}

static void judge_finish(void) {
    reclaim();
    uint64_t length = drain(2);
    EXPECT(length + notes->done == 2 || length + notes->done == 1);
}

static void give_two_back(void) {
    for (size_t i = COUNT(claims); i--;) EXPECT_OK(zl_queue_finish(&port, claims[i].message, true));
}

/* Leaves the claims of a reader that has ended, and that nobody has swept. */
static void claim_and_exit(void) {
    queue_two();
    pid_t reader = checked_fork();
    if (!reader) {
        claim_two();
        _exit(0);
    }
    expect_success(reader);
}

static void seize_two(void) {
    zl_seized_t seized;
    EXPECT_EQUAL(zl_queue_seize(&port, getpid(), 0, &seized), ZL_AGAIN);
    EXPECT_EQUAL(zl_queue_seize(&port, 0, UINT64_MAX, &seized), ZL_AGAIN);
    for (; notes->done < 2; notes->done++) EXPECT_OK(zl_queue_seize(&port, seized.pid, 0, &seized));
}

static void queue_two_privately(void) {
    port = new_queue(pool, UINT64_MAX);
    queue_two();
}

static void claim_two_privately(void) {
    queue_two_privately();
    claim_two();
    for (size_t i = 0; i < COUNT(claims); i++) zl_drop_mail(pool, &claims[i]);
}

static void drop_queue(void) { zl_release(pool, port.queue); }

static void fork_and_release(void) {
    if (!checked_fork()) {
        wait_at_gate(after_overwrite);
        expect_blocks_intact();
        _exit(0);
    }
    release_blocks();
}

static void fork_doomed_child(void) {
    fuse.in_child = true;
    pid_t child = checked_fork();
    if (!child) {
        release_blocks();
        _exit(0);
    }
    was_killed(child);
    zl_sweep(pool, 1);
    overwrite();
    expect_blocks_intact();
}

static void judge_orphan(void) {
    open_gate(after_overwrite);
    for (int status; wait(&status) > 0;) EXPECT_EQUAL(status, 0);
}

static void sweep(void) { zl_sweep(pool, 1); }

static void offer_and_exit_without_grace(void) {
    CHANGE_SETTING(pool, grace_ns, 0);
    offer_and_exit();
}

static void fill_cache(void) {
    for (size_t i = 0; i < 4; i++) {
        allocate_blocks();
        zl_release(pool, blocks[i % COUNT(blocks)].block);
    }
    zl_release(pool, new_marked(pool, 2 * SMALL_BYTES, 0).block); /* leaves an empty span */
}

static void trim(void) {
    CHANGE_SETTING(pool, cache_limit_bytes, 64 * KIB);
    zl_empty_cache(pool);
}

static void reserve(void) {
    zl_reserve_t progress;
    zl_reserve_start(pool, MIB, &progress);
    while (progress.pages_left) EXPECT_OK(zl_reserve_step(pool, &progress, true));
}

/* To a release, a mutex that this thread has looks as busy as one that another has. */
static void drop_while_locked(void) {
    EXPECT(!pthread_mutex_lock(&pool->header->mutex));
    release_blocks();
    EXPECT(!pthread_mutex_unlock(&pool->header->mutex));
    EXPECT(pool->header->has_drops);
}

static void drop_and_end_holds(void) {
    drop_while_locked();
    stats_of(pool);
}

static void offer_own_blocks(void) {
    allocate_blocks();
    offer_blocks();
}

/* Leaves whole groups of free records in both tables, and a block that is in use after them. */
static void free_many_records(void) {
    static uint32_t scopes[3 * ZL_GROUP_BYTES / sizeof(zl_block_t)];
    zl_handle_t handle;
    for (size_t i = 0; i < COUNT(scopes); i++) {
        EXPECT_OK(zl_alloc(pool, 0, ZL_SCOPE, true, &scopes[i]));
        for (int ticket = 0; ticket < 2; ticket++) EXPECT_OK(zl_offer(pool, port.queue, scopes[i], &handle));
    }
    allocate_blocks();
    offer_blocks();
    release_blocks();
    for (size_t i = 0; i < COUNT(scopes); i++) zl_release(pool, scopes[i]);
}

static void empty_cache(void) {
    zl_empty_cache(pool);
    EXPECT(pool->header->dormant[ZL_BLOCK_TABLE].count && pool->header->dormant[ZL_TICKET_TABLE].count);
}

static void use_up_free_lists(void) {
    zl_handle_t handle;
    empty_cache();
    while (pool->header->free_blocks) allocate_scope();
    while (pool->header->free_tickets) EXPECT_OK(zl_offer(pool, port.queue, scope, &handle));
}

static void wake_groups(void) { offer_marked(pool, new_marked(pool, SMALL_BYTES, 5), scope); }

/* A pinned slab runs the same code as a GPU's, and a test can read its bytes. */
static void open_slab(void) {
    uint32_t slab, first;
    EXPECT_OK(zl_alloc(pool, ZL_SLAB_RECORD_BYTES + SLAB_BYTES, ZL_SLAB, true, &slab));
    EXPECT_OK(zl_slab_open(pool, slab, ZL_PINNED, SLAB_BYTES, ZL_SLAB_SHARED, SMALL_BYTES, &first));
    blocks[0] = mark(pool, first, 100);
    zl_release(pool, slab);
}

static void use_slab(void) {
    uint32_t block;
    EXPECT_OK(zl_slab_alloc(pool, ZL_PINNED, SLAB_BYTES / 4, false, &block));
    mark(pool, block, 101);
    zl_release(pool, block);
}

static void open_empty_slab(void) {
    open_slab();
    zl_release(pool, blocks[0].block);
}

static void retire_slabs(void) { zl_device_trim(pool, ZL_PINNED, true); }

static void judge_slab(void) {
    EXPECT_EQUAL(zl_device_trim(pool, ZL_PINNED, true), 0);
    use_slab();
    EXPECT(is_intact(pool, blocks[0]));
    zl_release(pool, blocks[0].block);
    retire_slabs();
}

typedef struct scenario {
    const char *name;
    void (*setup)(void);   /* in the survivor */
    void (*prepare)(void); /* in the victim, which cannot die yet */
    void (*act)(void);
    void (*judge)(void); /* in the survivor, once the dead are swept and the free blocks overwritten */
} scenario_t;

static const scenario_t SCENARIOS[] = {
    {"join", NULL, NULL, allocate_scope, NULL},
    {"allocate", NULL, NULL, allocate_blocks, NULL},
    {"reuse", NULL, free_large, reuse_large, NULL},
    {"grow", NULL, grow, grow, NULL},
    {"refuse", NULL, NULL, allocate_in_vain, NULL},
    {"offer", NULL, allocate_blocks, offer_blocks, claim_offered},
    {"claim", offer_and_exit, NULL, claim_blocks, judge_tickets},
    {"retire", offer_and_exit, NULL, retire_blocks, judge_tickets},
    {"release", NULL, allocate_blocks, release_blocks, NULL},
    {"drop", NULL, offer_own_blocks, drop_and_end_holds, claim_offered},
    {"relink", free_many_records, NULL, empty_cache, claim_offered},
    {"wake-group", free_many_records, use_up_free_lists, wake_groups, claim_offered},
    {"clear-scope", NULL, fill_scope, clear_scope, judge_all_expired},
    {"fork", NULL, allocate_blocks, fork_and_release, judge_orphan},
    {"forked-child", NULL, allocate_blocks, fork_doomed_child, NULL},
    {"put", NULL, allocate_blocks, put_two, judge_put},
    {"wake", start_sleeper, NULL, put_empty_letter, judge_sleeper},
    {"get", queue_two, NULL, get_two, judge_get},
    {"unget", queue_two, NULL, get_and_unget, judge_unget},
    {"clear", queue_two, NULL, clear_queue, judge_clear},
    {"claim-message", queue_two, NULL, claim_two, judge_both_back},
    {"finish", queue_two, claim_two, finish_two, judge_finish},
    {"give-back", queue_two, claim_two, give_two_back, judge_both_back},
    {"reclaim", claim_and_exit, NULL, reclaim, judge_both_back},
    {"seize", claim_and_exit, NULL, seize_two, judge_finish},
    {"drop-claims", NULL, claim_two_privately, drop_queue, NULL},
    {"drop-queue", NULL, queue_two_privately, drop_queue, NULL},
    {"sweep", offer_and_exit, NULL, sweep, claim_offered},
    {"end-grace", offer_and_exit_without_grace, NULL, sweep, judge_all_expired},
    {"trim", NULL, fill_cache, trim, NULL},
    {"reserve", NULL, fill_cache, reserve, NULL},
    {"open-slab", NULL, NULL, open_slab, retire_slabs},
    {"use-slab", open_slab, NULL, use_slab, judge_slab},
    {"retire-slab", open_empty_slab, NULL, retire_slabs, retire_slabs},
};

static void call(void (*phase)(void)) {
    if (phase) phase();
}

static pid_t start_victim(const scenario_t *scenario, unsigned steps, gate_t start) {
    pid_t victim = checked_fork();
    if (victim) return victim;
    wait_at_gate(start);
    call(scenario->prepare);
    light_fuse(steps, &notes->victim_died);
    scenario->act();
    _exit(0);
}

/* Forked ahead of the first death, because a fork takes the lock and would do the repair itself. */
static pid_t start_repairer(unsigned steps, gate_t start) {
    pid_t repairer = checked_fork();
    if (repairer) return repairer;
    wait_at_gate(start);
    light_fuse(steps, &notes->repairer_died);
    zl_sweep(pool, 1);
    _exit(0);
}

static void run_trial(const scenario_t *scenario, unsigned steps, unsigned repair_steps) {
    *notes = (struct notes){0};
    snprintf(failure_context, sizeof failure_context, "(step %u, repair step %u)", steps, repair_steps);
    gate_t start = new_gate(), repair = new_gate();
    after_overwrite = new_gate();
    pool = new_pool(12);
    /* A cache too small for a whole huge page spares each trial 2 MiB of new pages. */
    if (scenario->act != grow) CHANGE_SETTING(pool, cache_limit_bytes, MIB);

    /* The child of a process that holds nothing starts as no member. */
    pid_t victim = scenario->act == allocate_scope ? start_victim(scenario, steps, start) : 0;
    marked_t bystanders[] = {new_marked(pool, SMALL_BYTES, 1), new_marked(pool, LARGE_BYTES, 2)};
    port = new_queue(pool, 8);
    call(scenario->setup);
    if (!victim) victim = start_victim(scenario, steps, start);
    pid_t repairer = repair_steps ? start_repairer(repair_steps, repair) : 0;
    open_gate(start);
    was_killed(victim);
    snprintf(failure_context, sizeof failure_context, "(step %u, \"%s\"; repair step %u)", steps, notes->step,
             repair_steps);
    if (repairer) {
        open_gate(repair);
        was_killed(repairer);
    }

    EXPECT_SOUND(pool);
    zl_sweep(pool, 1);
    EXPECT_SOUND(pool);
    overwrite();
    call(scenario->judge);
    for (size_t i = 0; i < COUNT(bystanders); i++) {
        EXPECT(is_intact(pool, bystanders[i]));
        zl_release(pool, bystanders[i].block);
    }
    drop_queue();
    expect_everything_back(pool);
    free_gate(start);
    free_gate(repair);
    free_gate(after_overwrite);
}

static unsigned kill_once(const scenario_t *scenario) {
    for (unsigned steps = 1;; steps++) {
        run_trial(scenario, steps, 0);
        if (!notes->victim_died) return steps - 1;
    }
}

/* Trying every pair of steps for the two deaths would take minutes. So each first death is paired with one random early
 * step of the repair. The first death that leaves the most to undo is then paired with every step of the repair and of
 * the sweep after it. */
static unsigned kill_twice(const scenario_t *scenario) {
    unsigned pairs = 0, worst = 1, most_uncommitted = 0;
    uint64_t random = 1;
    for (unsigned steps = 1;; steps++) {
        run_trial(scenario, steps, 1 + (unsigned)random_below(&random, REPAIR_STEPS_SAMPLED));
        if (!notes->victim_died) break;
        pairs += notes->repairer_died;
        if (notes->uncommitted_steps > most_uncommitted) {
            most_uncommitted = notes->uncommitted_steps;
            worst = steps;
        }
    }
    for (unsigned repair_steps = 1;; repair_steps++, pairs++) {
        run_trial(scenario, worst, repair_steps);
        if (!notes->repairer_died) return pairs;
    }
}

int main(int argc, char **argv) {
    EXPECT_EQUAL(argc, 3);
    EXPECT(!prctl(PR_SET_CHILD_SUBREAPER, 1));
    notes = shared_zeroes(sizeof *notes);
    without_rollback = !strcmp(argv[2], "without-rollback");
    const scenario_t *scenario = SCENARIOS;
    while (strcmp(scenario->name, argv[1])) EXPECT(++scenario < SCENARIOS + COUNT(SCENARIOS));
    printf("deaths=%u\n", strcmp(argv[2], "twice") ? kill_once(scenario) : kill_twice(scenario));
    return 0;
}
