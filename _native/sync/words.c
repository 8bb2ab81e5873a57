/* The mutex, the semaphore and the flag. The whole state of each is one word. */
#include "sync/sync.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>

void zl_futex_wait(void *word, uint32_t expected, uint64_t timeout_ns) {
    struct timespec timeout = {(time_t)(timeout_ns / 1000000000), (long)(timeout_ns % 1000000000)};
    ZL_STEP("asleep");
    if (timeout_ns) syscall(SYS_futex, word, FUTEX_WAIT, expected, &timeout, NULL, 0);
    ZL_STEP("awake");
}

void zl_futex_wake(void *word, int count) {
    ZL_STEP("before wake");
    syscall(SYS_futex, word, FUTEX_WAKE, count, NULL, NULL, 0);
}

void zl_sync_sleep(zl_sync_t *sync, uint64_t value, uint64_t timeout_ns) {
    if (!timeout_ns) return;
    sync->sleepers++;
    uint32_t epoch = sync->epoch;
    if (sync->value == value) zl_futex_wait(&sync->epoch, epoch, timeout_ns);
    sync->sleepers--;
}

static void wake(zl_sync_t *sync, int count) {
    ZL_STEP("changed");
    if (!sync->sleepers) return;
    sync->epoch++;
    zl_futex_wake(&sync->epoch, count);
}

static bool take_from(const zl_pool_t *pool, zl_sync_t *mutex, uint64_t holder) {
    uint64_t identity = zl_identity(pool);
    if (!atomic_compare_exchange_strong(&mutex->value, &holder, identity)) return false;
    ZL_STEP("taken");
    atomic_store_explicit(&mutex->signature, (uint64_t)pool->pid << 32 | (uint32_t)identity, memory_order_relaxed);
    ZL_STEP("signed");
    return true;
}

bool zl_mutex_try(const zl_pool_t *pool, zl_sync_t *mutex) { return take_from(pool, mutex, 0); }

static bool take_one(_Atomic uint64_t *count) {
    for (uint64_t seen = *count; seen;)
        if (atomic_compare_exchange_weak(count, &seen, seen - 1)) return true;
    return false;
}

/* An identity never comes again, so if the word still has it after the look, the holder did end with the mutex.
 * The owed release is counted first, so that whoever sees the heir also sees that. */
bool zl_mutex_inherit(const zl_pool_t *pool, zl_sync_t *mutex, int *pid) {
    uint64_t holder = mutex->value;
    if (!zl_has_ended(pool, holder)) return false;
    uint64_t signature = mutex->signature;
    *pid = (uint32_t)signature == (uint32_t)holder ? (int)(signature >> 32) : 0;
    mutex->owed++;
    ZL_STEP("owed");
    if (take_from(pool, mutex, holder)) return true;
    take_one(&mutex->owed);
    return false;
}

bool zl_mutex_release(zl_sync_t *mutex) {
    if (!atomic_exchange(&mutex->value, 0)) return false;
    wake(mutex, 1);
    return true;
}

/* A standard lock stays locked when its holder is killed, so a program may release it in that one's place. By then ours
 * may have passed on, and the release must not take it from the heir. */
bool zl_mutex_release_or_settle(const zl_pool_t *pool, zl_sync_t *mutex) {
    uint64_t holder = mutex->value;
    do {
        bool may_be_late = mutex->owed && holder != zl_identity(pool) && holder != ZL_NOBODY;
        if (may_be_late && !zl_has_ended(pool, holder) && take_one(&mutex->owed)) return true;
        if (!holder) return false;
    } while (!atomic_compare_exchange_strong(&mutex->value, &holder, 0));
    wake(mutex, 1);
    return true;
}

void zl_mutex_disown(const zl_pool_t *pool, zl_sync_t *mutex) {
    uint64_t identity = zl_identity(pool);
    if (mutex->value == identity) atomic_compare_exchange_strong(&mutex->value, &identity, ZL_NOBODY);
}

bool zl_semaphore_try(zl_sync_t *semaphore) { return take_one(&semaphore->value); }

bool zl_semaphore_release(zl_sync_t *semaphore, uint64_t most) {
    uint64_t count = semaphore->value;
    do
        if (count >= most) return false;
    while (!atomic_compare_exchange_weak(&semaphore->value, &count, count + 1));
    wake(semaphore, 1);
    return true;
}

/* It stores even when nothing changes, so that whoever reads the flag next also sees what the caller wrote before. */
void zl_flag_change(zl_sync_t *flag, bool set) {
    uint64_t changes = flag->value;
    while (!atomic_compare_exchange_weak(&flag->value, &changes, changes + (changes % 2 != set))) continue;
    if (set && changes % 2 == 0) wake(flag, INT_MAX);
}
