/* sync_kill_points SCENARIO
 *
 * Runs a scenario of the mutex, the semaphore, the flag or the line again and again on a new pool, and kills its victim
 * one step later each time, until the victim gets to the end. */
#include <signal.h>

#include "harness.h"
#include "sync/sync.h"

enum { SPELL_NS = 1000 * 1000, BYSTANDERS = 3 };

static struct notes {
    _Atomic bool died;
    char step[48];
} *notes;

static zl_pool_t *pool;
static uint32_t block, waiters[BYSTANDERS];
static zl_sync_t *word;
static pid_t victim, sleeper;
static unsigned steps_left;

static void burn_fuse(const char *name) {
    if (--steps_left) return;
    snprintf(notes->step, sizeof notes->step, "%s", name);
    notes->died = true;
    raise(SIGKILL);
}

static bool died_at(const char *step) { return !strcmp(notes->step, step); }

static void start_sleeper(bool (*is_over)(void)) {
    if ((sleeper = checked_fork())) {
        while (!word->sleepers) usleep(100);
        return;
    }
    for (uint64_t value = word->value; !is_over(); value = word->value) zl_sync_sleep(word, value, SPELL_NS);
    _exit(0);
}

/* The mutex */

static void lock_and_unlock(void) {
    for (int round = 0; round < 2; round++) {
        EXPECT(zl_mutex_try(pool, word));
        EXPECT(zl_mutex_release_or_settle(pool, word));
    }
}

static void judge_mutex(void) {
    int pid = -1;
    bool held = died_at("owed") || died_at("taken") || died_at("signed");
    EXPECT_EQUAL(zl_mutex_try(pool, word), !held);
    EXPECT_EQUAL(zl_mutex_inherit(pool, word, &pid), held);
    EXPECT(!held || pid == victim || died_at("owed") || (!pid && died_at("taken")));
    EXPECT(zl_mutex_release(word) && !zl_mutex_release(word));
}

static void leave_a_dead_holder(void) {
    pid_t holder = checked_fork();
    if (!holder) _exit(!zl_mutex_try(pool, word));
    expect_success(holder);
    zl_sweep(pool, 1); /* so that the victim gets the same record as a member, and must not be taken for the holder */
}

static void inherit_and_unlock(void) {
    int pid;
    EXPECT_EQUAL(word->value % ZL_MAX_MEMBERS, pool->member);
    EXPECT(!zl_mutex_try(pool, word) && zl_mutex_inherit(pool, word, &pid));
    EXPECT(zl_mutex_release(word));
}

static void lock_and_disown(void) {
    EXPECT(zl_mutex_try(pool, word));
    zl_mutex_disown(pool, word);
}

static void judge_disowned(void) {
    int pid;
    EXPECT(!zl_mutex_try(pool, word));
    EXPECT_EQUAL(zl_mutex_inherit(pool, word, &pid), notes->died);
}

static bool has_mutex(void) { return zl_mutex_try(pool, word); }

static void hold_against_a_sleeper(void) {
    EXPECT(zl_mutex_try(pool, word));
    start_sleeper(has_mutex);
}

static void sleep_once(void) { zl_sync_sleep(word, word->value, 1000); }
static void unlock_for_another(void) { EXPECT(zl_mutex_release_or_settle(pool, word)); }
static void judge_sleeper(void) { expect_success(sleeper); }

static void unlock_and_judge_sleeper(void) {
    int pid;
    EXPECT(!zl_mutex_inherit(pool, word, &pid));
    unlock_for_another();
    judge_sleeper();
}

/* The semaphore and the flag */

static bool has_permit(void) { return zl_semaphore_try(word); }
static void await_permit(void) { start_sleeper(has_permit); }
static void give_permit(void) { EXPECT(zl_semaphore_release(word, 1)); }

static void judge_permit(void) {
    judge_sleeper();
    EXPECT_EQUAL(word->value, 0);
}

static bool is_set(void) { return word->value % 2; }
static void await_flag(void) { start_sleeper(is_set); }
static void set_flag(void) { zl_flag_change(word, true); }

/* The line */

static void join_line(void) {
    for (size_t i = 0; i < BYSTANDERS; i++) EXPECT_OK(zl_line_join(pool, block, &waiters[i]));
}

static void leave_line(void) {
    for (size_t i = 0; i < BYSTANDERS; i++) zl_line_leave(pool, waiters[i]);
}

static unsigned count_notified(void) {
    unsigned count = 0;
    while (count < BYSTANDERS && zl_waiter_sleep(pool, waiters[count], 0) == ZL_NOTIFIED) count++;
    for (size_t i = count; i < BYSTANDERS; i++) EXPECT_EQUAL(zl_waiter_sleep(pool, waiters[i], 0), ZL_WAITING);
    return count;
}

static void wait_in_vain(void) {
    for (int round = 0; round < 2; round++) {
        uint32_t waiter;
        EXPECT_OK(zl_line_join(pool, block, &waiter));
        EXPECT_EQUAL(zl_waiter_sleep(pool, waiter, 1000), ZL_WAITING);
        EXPECT_EQUAL(zl_waiter_withdraw(pool, waiter), ZL_REFUSED);
        zl_line_leave(pool, waiter);
    }
}

static void judge_next_notification(void) {
    uint64_t waiting, dead;
    join_line();
    EXPECT_OK(zl_line_count(pool, block, &waiting, &dead));
    EXPECT(waiting == BYSTANDERS && dead <= notes->died && (dead || !died_at("asleep")));
    EXPECT_OK(zl_line_wake(pool, block, 1, ZL_NOTIFIED));
    zl_line_patrol(pool, block);
    EXPECT_EQUAL(count_notified(), 1);
    leave_line();
}

static void notify_two(void) { EXPECT_OK(zl_line_wake(pool, block, 2, ZL_NOTIFIED)); }

static void judge_notified(void) {
    unsigned count = count_notified();
    EXPECT(count == 2 || (count < 2 && notes->died));
    EXPECT_OK(zl_line_wake(pool, block, 1, ZL_NOTIFIED));
    EXPECT_EQUAL(count_notified(), count + 1);
    leave_line();
}

static void leave_an_unused_notification(void) {
    gate_t joined = new_gate(), notified = new_gate();
    pid_t first = checked_fork();
    if (!first) {
        EXPECT_OK(zl_line_join(pool, block, &waiters[0]));
        open_gate(joined);
        wait_at_gate(notified);
        _exit(0);
    }
    wait_at_gate(joined);
    join_line();
    EXPECT_OK(zl_line_wake(pool, block, 1, ZL_NOTIFIED));
    zl_line_patrol(pool, block);
    EXPECT_EQUAL(count_notified(), 0);
    open_gate(notified);
    expect_success(first);
    free_gate(joined);
    free_gate(notified);
}

static void patrol(void) { zl_line_patrol(pool, block); }

static void judge_passed_on(void) {
    patrol();
    unsigned count = count_notified();
    EXPECT(count == 1 || (count == 2 && notes->died));
    leave_line();
}

typedef struct scenario {
    const char *name;
    void (*setup)(void), (*act)(void), (*judge)(void); /* only `act` runs in the victim */
} scenario_t;

static const scenario_t SCENARIOS[] = {
    {"lock", NULL, lock_and_unlock, judge_mutex},
    {"inherit", leave_a_dead_holder, inherit_and_unlock, judge_mutex},
    {"disown", NULL, lock_and_disown, judge_disowned},
    {"sleep", hold_against_a_sleeper, sleep_once, unlock_and_judge_sleeper},
    {"unlock", hold_against_a_sleeper, unlock_for_another, judge_sleeper},
    {"permit", await_permit, give_permit, judge_permit},
    {"flag", await_flag, set_flag, judge_sleeper},
    {"wait", NULL, wait_in_vain, judge_next_notification},
    {"notify", join_line, notify_two, judge_notified},
    {"pass-on", leave_an_unused_notification, patrol, judge_passed_on},
};

static void run_trial(const scenario_t *scenario, unsigned steps) {
    memset(notes, 0, sizeof *notes);
    snprintf(failure_context, sizeof failure_context, "(step %u)", steps);
    pool = new_pool(12);
    CHANGE_SETTING(pool, cache_limit_bytes, MIB); /* too small for a huge page, which each trial would have to fill */
    EXPECT_OK(zl_alloc(pool, sizeof *word, ZL_SYNC, true, &block));
    *(word = (zl_sync_t *)zl_address(pool, block)) = (zl_sync_t){0};
    if (scenario->setup) scenario->setup();
    if (!(victim = checked_fork())) {
        steps_left = steps;
        on_step = burn_fuse;
        scenario->act();
        _exit(0);
    }
    bool killed = was_killed(victim);
    EXPECT_EQUAL(killed, notes->died);
    snprintf(failure_context, sizeof failure_context, "(step %u, \"%s\")", steps, notes->step);
    scenario->judge();
    EXPECT_SOUND(pool);
    zl_release(pool, block);
    zl_sweep(pool, 1);
    for (uint32_t index = ZL_ROOT + 1; index < pool->header->blocks_end; index++) EXPECT(!zl_references(pool, index));
    expect_everything_back(pool);
}

int main(int argc, char **argv) {
    EXPECT_EQUAL(argc, 2);
    notes = shared_zeroes(sizeof *notes);
    const scenario_t *scenario = SCENARIOS;
    while (strcmp(scenario->name, argv[1])) EXPECT(++scenario < SCENARIOS + COUNT(SCENARIOS));
    unsigned steps = 0;
    do run_trial(scenario, ++steps);
    while (notes->died);
    printf("deaths=%u\n", steps - 1);
    return 0;
}
