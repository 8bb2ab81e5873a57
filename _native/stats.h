/* Looking at a pool from the side. No call here takes the pool's lock, so a viewer that is stopped cannot stall a job,
 * and a job that is stopped cannot stall a viewer. The price is that a busy pool's rows may be a few messages apart. */
#ifndef ZL_STATS_H
#define ZL_STATS_H

#include "slabs.h"

/* cffi: begin */
enum { ZL_NAMED_HOLDERS = 8 };

typedef struct zl_member_row {
    int64_t pid; /* 0 for the holds that last as long as the pool */
    uint32_t slot, alive;
    uint64_t held_bytes, held_blocks; /* on the host */
    uint64_t sole_bytes;              /* of those blocks to which nothing else refers */
    uint64_t gpu_bytes;
    uint64_t counters[ZL_COUNTERS];
} zl_member_row_t;

typedef enum zl_backlog_kind {
    ZL_IN_QUEUE,
    ZL_IN_SCOPE,
    ZL_IN_OUTBOX,
    ZL_IN_ORPHANED_OUTBOX,
    ZL_IN_SNAPSHOT /* published, so not waiting for anyone */
} zl_backlog_kind_t;

/* What waits unread in one place. A storage that was sent there twice counts twice in `tensors` and once in `bytes`. */
typedef struct zl_backlog_row {
    zl_backlog_kind_t kind;
    uint32_t block;
    uint64_t generation;
    uint64_t messages, capacity, puts; /* of a queue */
    uint64_t tensors, bytes;           /* on any device */
    uint32_t holders;                  /* the processes that have the queue or scope, or the sender of an outbox */
    int64_t pids[ZL_NAMED_HOLDERS];
} zl_backlog_row_t;

typedef struct zl_census {
    uint64_t unread_bytes;                    /* each block once, however many places it waits in */
    uint64_t used_slab_bytes[ZL_MAX_DEVICES]; /* of the slabs that have a live block */
    uint32_t member_count, backlog_count;
    zl_member_row_t *members;
    zl_backlog_row_t *backlogs;
} zl_census_t;

/* census.c. A glimpse is a pool whose header, members and lock are private copies, so the calls that only read a pool
 * run on it without a store to the real one. It must not outlive `pool`. Both calls give NULL for lack of memory. */
zl_pool_t *zl_glimpse(const zl_pool_t *pool);
void zl_free_glimpse(zl_pool_t *glimpse);
zl_census_t *zl_census(const zl_pool_t *glimpse);
void zl_free_census(zl_census_t *census);

/* stats.c */
int zl_first_to_log(zl_pool_t *pool, unsigned counter); /* true once in the pool's life, when the count is above 0 */
void zl_mark_snapshot(zl_pool_t *pool, uint32_t scope); /* its tickets keep a published object */
/* cffi: end */

#endif
