/* What locks, semaphores, events, conditions and barriers are made of.
 *
 * Offers: a mutex, a semaphore and a flag, each in the bytes of a ZL_SYNC block, and a line of waiters on such a block.
 * Needs: pool.
 * Locking: call with no lock. Only the line uses the pool's lock. The caller must have a lease on each block.
 *
 * A process may be killed between a change and the wake that should follow it, or just after it has been woken in place
 * of another. So sleep in short spells, and try again after each. */
#ifndef ZL_SYNC_H
#define ZL_SYNC_H

#include "pool/pool.h"

/* words.c. These take no lock, so a signal handler may call them whatever it has interrupted. */
void zl_futex_wait(void *word, uint32_t expected, uint64_t timeout_ns);
void zl_futex_wake(void *word, int count);
void zl_sync_sleep(zl_sync_t *sync, uint64_t value, uint64_t timeout_ns); /* unless it has another value by now */

bool zl_mutex_try(const zl_pool_t *pool, zl_sync_t *mutex);
/* Takes the mutex if its holder has ended, and gives that one's pid, or 0 if it did not live to leave it. */
bool zl_mutex_inherit(const zl_pool_t *pool, zl_sync_t *mutex, int *pid);
bool zl_mutex_release(zl_sync_t *mutex);                       /* whoever holds it; false if nobody does */
void zl_mutex_disown(const zl_pool_t *pool, zl_sync_t *mutex); /* if we hold it, it will stay locked after our end */
/* A release that, by any process but the holder, first makes up for one that a dead holder owed, and does no more. */
bool zl_mutex_release_or_settle(const zl_pool_t *pool, zl_sync_t *mutex);

bool zl_semaphore_try(zl_sync_t *semaphore);
bool zl_semaphore_release(zl_sync_t *semaphore, uint64_t most); /* false if the count is at `most` */

void zl_flag_change(zl_sync_t *flag, bool set);

/* line.c. Joining gives a lease on a new ZL_WAITER block, which leaving ends. */
zl_status_t zl_line_join(zl_pool_t *pool, uint32_t line, uint32_t *waiter);
void zl_line_leave(zl_pool_t *pool, uint32_t waiter);
/* Gives the verdict to the first `count` who wait and are alive. */
zl_status_t zl_line_wake(zl_pool_t *pool, uint32_t line, uint64_t count, zl_verdict_t verdict);
/* With `dead`, those who have died waiting are counted there instead, at the cost of system calls for each waiter. */
zl_status_t zl_line_count(zl_pool_t *pool, uint32_t line, uint64_t *waiting, uint64_t *dead);
/* A waiter that is ZL_NOTIFIED and dies before it leaves has made no use of that. This passes each such notification
 * on. It does nothing if the pool's lock is busy, so whoever waits should call it from time to time. */
void zl_line_patrol(zl_pool_t *pool, uint32_t line);
/* These two take no lock, and give the waiter's verdict so far. Withdrawing turns ZL_WAITING into ZL_REFUSED. */
zl_verdict_t zl_waiter_sleep(zl_pool_t *pool, uint32_t waiter, uint64_t timeout_ns);
zl_verdict_t zl_waiter_withdraw(zl_pool_t *pool, uint32_t waiter);

#endif
