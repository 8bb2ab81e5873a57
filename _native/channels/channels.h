/* Queues of messages between processes.
 *
 * Offers: putting, getting and waiting, on a queue that is a block of a pool.
 * Needs: pool.
 * Locking: call with no lock; each call takes the pool's lock for as long as it needs it. The caller must have a lease
 * on the queue's block.
 *
 * Only zl_queue_wait() waits for an event. To wait without missing an event: read zl_queue_epoch(), try the call, and
 * on ZL_AGAIN wait for that epoch to pass. */
#ifndef ZL_CHANNELS_H
#define ZL_CHANNELS_H

#include "pool/pool.h"

typedef struct zl_port { /* one process's end of a queue */
    zl_pool_t *pool;
    uint32_t queue;
    /* The read end and the write end of a nonblocking pipe, which after zl_queue_watch() has a byte in it while there
     * are messages. `ringer` is -1 in a process that has given up the right to put. */
    int bell, ringer;
    _Atomic uint32_t rests, rests_left; /* how many waits go straight to sleep since spinning last failed */
    _Atomic bool has_core;              /* the last yield found nobody else waiting to run */
    const void *_Atomic trail[8];       /* the cache lines that the last get touched */
} zl_port_t;

/* Mail is a message before its put or after its get, with a lease on `message` and on each of the `count` blocks that
 * it mentions. A short one needs no block before its put, which allocates one while it has the lock anyway. */
enum { ZL_SHORT_BYTES = 512, ZL_MAIL_BLOCKS = 128 };
typedef struct zl_mail {
    uint32_t message; /* the block with its bytes, or 0 if they are in `bytes` */
    uint32_t short_bytes;
    size_t count;
    uint32_t *blocks;
    char bytes[ZL_SHORT_BYTES];
} zl_mail_t;

/* queue.c */
void zl_queue_init(zl_pool_t *pool, uint32_t queue, uint64_t capacity);
/* On ZL_OK a put has used up the mail's leases. It gives ZL_COLD rather than grow the pool for a short message. */
zl_status_t zl_queue_put(zl_port_t *port, const zl_mail_t *mail);
/* `blocks` needs room for ZL_MAIL_BLOCKS. Further blocks get no lease; the message's tickets keep them. */
zl_status_t zl_queue_get(zl_port_t *port, zl_mail_t *mail);
zl_status_t zl_queue_unget(zl_port_t *port, uint32_t message); /* back to the front; the caller keeps its lease */
void zl_drop_mail(zl_pool_t *pool, const zl_mail_t *mail);     /* ends its leases */
zl_status_t zl_queue_task_done(zl_port_t *port);
zl_status_t zl_queue_watch(zl_port_t *port);
/* These four never wait for the lock, and neither does a get on an empty queue. */
uint64_t zl_queue_length(zl_port_t *port);
uint64_t zl_queue_unfinished(zl_port_t *port);
uint32_t zl_queue_finishes(zl_port_t *port);
bool zl_queue_is_full(zl_port_t *port);
bool zl_queue_looks_ready(zl_port_t *port, zl_event_t event); /* a hint, read without the lock */
uint32_t zl_queue_epoch(zl_port_t *port, zl_event_t event);
void zl_queue_wait(zl_port_t *port, zl_event_t event, uint32_t epoch, uint64_t timeout_ns);

#endif
