/* Looking at a pool, for reports and for tests.
 *
 * Offers: totals, who holds what, what waits unread, and a check of every invariant.
 * Needs: pool.
 * Locking: call with no lock. Nothing here takes a lease or needs a membership. The calls of stats.c and check.c take
 * the pool's lock. Those of census.c never do, so a viewer that is stopped cannot stall a job, and a job that is
 * stopped cannot stall a viewer. The price is that a busy pool's rows may be a few messages apart. */
#ifndef ZL_INSPECT_H
#define ZL_INSPECT_H

#include "pool/pool.h"

/* cffi: begin */
enum { ZL_HOST = -1, ZL_NAMED_HOLDERS = 8 };

typedef struct zl_stats {
    uint64_t live_bytes, live_blocks, peak_bytes;
    uint64_t used_bytes; /* live bytes, rounded up to the pages and spans that hold them */
    uint64_t resident_bytes, space_bytes, max_blocks, members;
    uint64_t counters[ZL_COUNTERS];
} zl_stats_t;

typedef struct zl_holder {
    int64_t pid;
    uint64_t held_bytes, held_blocks;
} zl_holder_t;

typedef struct zl_member_row {
    int64_t pid;                      /* 0 for member 0, whose holds last as long as the pool */
    uint64_t pid_namespace;           /* in which `pid` means that process, or 0 if that is unknown */
    uint32_t slot, alive;             /* `slot` is the member's index */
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
    ZL_IN_SNAPSHOT, /* published, so not waiting for anyone */
    ZL_IN_PIPE,
    ZL_IN_TOPIC /* its last message, which is not waiting for anyone either */
} zl_backlog_kind_t;

/* What waits unread in one place. A storage that was sent there twice counts twice in `tensors` and once in `bytes`. */
typedef struct zl_backlog_row {
    zl_backlog_kind_t kind;
    uint32_t block;
    uint64_t generation;
    uint64_t messages, capacity, puts; /* of a queue; the last also of a topic */
    uint32_t topic, has_reader;        /* of a queue that is a subscription */
    uint64_t dropped;
    uint64_t tensors, bytes;          /* on any device */
    uint32_t holders;                 /* the processes that have the queue or scope, or the sender of an outbox */
    uint32_t slots[ZL_NAMED_HOLDERS]; /* the first of those, as members */
} zl_backlog_row_t;

/* A CachedDataset. `bytes` is what its table and its samples take. */
typedef struct zl_samples_row {
    uint32_t block;
    uint64_t generation;
    uint64_t length, ready, bytes, limit_bytes, hits, misses;
} zl_samples_row_t;

typedef struct zl_census {
    uint64_t unread_bytes;                    /* each block once, however many places it waits in */
    uint64_t used_slab_bytes[ZL_MAX_DEVICES]; /* of the slabs that have a live block */
    uint32_t member_count, backlog_count, samples_count;
    zl_member_row_t *members;
    zl_backlog_row_t *backlogs;
    zl_samples_row_t *samples;
} zl_census_t;

/* census.c. A glimpse stands in for a pool, with private copies of its header, members and lock. So a call that only
 * reads, such as zl_stats(), can run on it without touching the real lock. It must not outlive `pool`.
 * zl_glimpse() and zl_census() give NULL for lack of memory. */
zl_pool_t *zl_glimpse(const zl_pool_t *pool);
void zl_free_glimpse(zl_pool_t *glimpse);
zl_census_t *zl_census(const zl_pool_t *glimpse);
void zl_free_census(zl_census_t *census);

/* stats.c */
void zl_stats(zl_pool_t *pool, zl_stats_t *stats);
/* The members that hold tensors or messages on ZL_HOST, or blocks in the slabs of a device. Returns their number. */
size_t zl_holders(zl_pool_t *pool, int device, zl_holder_t holders[ZL_MAX_MEMBERS]);
void zl_mark_snapshot(zl_pool_t *pool, uint32_t scope); /* a census will count its tickets as published, not unread */

/* check.c. Returns NULL, or the invariant that is broken. */
const char *zl_check(zl_pool_t *pool);
/* cffi: end */

/* For check.c and check_slabs.c, whose functions run under the lock and return as zl_check() does. */
#define REQUIRE(condition)                   \
    do {                                     \
        if (!(condition)) return #condition; \
    } while (0)
const char *zl_check_slabs(const zl_pool_t *pool);

#endif
