/* Queues and topics of messages between processes.
 *
 * Offers: putting, getting, claiming and waiting, on a queue that is a block of a pool; its bells; and topics.
 * Needs: pool.
 * Locking: call with no lock; each call takes the pool's lock for as long as it needs it. The caller must have a lease
 * on the queue's block, and for a subscription also on its topic's.
 *
 * Only zl_queue_wait() and zl_queue_sleep() wait for an event. To wait without missing an event: read zl_queue_epoch(),
 * try the call, and on ZL_AGAIN wait for that epoch to pass. */
#ifndef ZL_CHANNELS_H
#define ZL_CHANNELS_H

#include "pool/pool.h"

typedef struct zl_port { /* one process's end of a queue */
    zl_pool_t *pool;
    uint32_t queue;
    /* The read end and the write end of the nonblocking pipe that relatives share: see bell.c. `ringer` is -1 in a
     * process that has given up the right to put, and both are in one that has only the queue's block. */
    int bell, ringer;
    int fifo; /* open for reading and writing, if `has_fifo` */
    bool has_fifo;
    uint32_t watched;                   /* the bits of the queue's `watched` that this port has asked for */
    _Atomic uint32_t rests, rests_left; /* how many waits go straight to sleep since spinning last failed */
    _Atomic bool has_core;              /* the last yield found nobody else waiting to run */
    _Atomic bool roused;                /* set by zl_queue_rouse(), for the reader in this process to clear */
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

/* These two need no lock, if the blocks are leased. */
static inline zl_queue_t *zl_queue_at(const zl_pool_t *pool, uint32_t block) {
    return (zl_queue_t *)zl_address(pool, block);
}
static inline bool zl_queue_was_sent(const zl_port_t *port) {
    return port->bell < 0 || ZL_PEEK(zl_queue_at(port->pool, port->queue)->sent); /* it never changes back */
}
/* Under the lock: whether this is a subscription that has yet to be given its topic's last message. */
static inline bool zl_is_behind(const zl_pool_t *pool, const zl_queue_t *queue) {
    return queue->reader && queue->sequence != zl_queue_at(pool, queue->topic)->sequence;
}

/* bell.c. Watching makes the port's bell, which is its FIFO if it has one, follow the queue from now on. */
zl_status_t zl_bell_watch(zl_port_t *port, bool for_room);
void zl_bell_mend(zl_port_t *port); /* ends a false alarm, unless the lock is busy */
/* On ZL_OK the port has taken `fifo`, whose path is given. ZL_AGAIN if it has one already. */
zl_status_t zl_bell_adopt_fifo(zl_port_t *port, int fifo, const char *parent, const char *file);
zl_status_t zl_bell_note_sent(zl_port_t *port); /* call before the queue goes to a process that lacks its pipe */
/* Under the lock: ring before a commit that ends an empty or a full state, and settle after one that may begin it. */
bool zl_bell_ring(const zl_port_t *port); /* false, with errno, on failure */
void zl_bell_settle(const zl_port_t *port);

/* queue.c */
void zl_queue_init(zl_pool_t *pool, uint32_t queue, uint64_t capacity);
/* On ZL_OK a put has used up the mail's leases. It gives ZL_COLD rather than grow the pool for a short message. */
zl_status_t zl_queue_put(zl_port_t *port, const zl_mail_t *mail);
/* `blocks` needs room for ZL_MAIL_BLOCKS. Further blocks get no lease; the message's tickets keep them. If `blocks` is
 * NULL, only the message itself is mapped and leased. */
zl_status_t zl_queue_get(zl_port_t *port, zl_mail_t *mail);
zl_status_t zl_queue_clear(zl_port_t *port);                   /* drops the unread messages, without mapping them */
zl_status_t zl_queue_unget(zl_port_t *port, uint32_t message); /* back to the front; the caller keeps its lease */
void zl_drop_mail(zl_pool_t *pool, const zl_mail_t *mail);     /* ends its leases */
zl_status_t zl_queue_task_done(zl_port_t *port);
/* These four never wait for the lock, and neither does a get on an empty queue. */
uint64_t zl_queue_length(zl_port_t *port);
uint64_t zl_queue_unfinished(zl_port_t *port);
uint32_t zl_queue_finishes(zl_port_t *port);
bool zl_queue_is_full(zl_port_t *port);
bool zl_queue_looks_ready(zl_port_t *port, zl_event_t event); /* a hint, read without the lock */
uint32_t zl_queue_epoch(zl_port_t *port, zl_event_t event);
void zl_queue_wait(zl_port_t *port, zl_event_t event, uint32_t epoch, uint64_t timeout_ns);
/* For a thread with other work to do: spins very briefly, unless that has lately been in vain. It never yields. */
bool zl_queue_linger(zl_port_t *port, uint32_t epoch);
/* Waits for ZL_READABLE with no time limit. A death can lose a wake-up, so this is only for a queue whose users are
 * watched by a process that calls zl_queue_rouse(), which wakes every reader, after each death. */
void zl_queue_sleep(zl_port_t *port, uint32_t epoch);
void zl_queue_rouse(zl_port_t *port);
/* For claims.c. zl_queue_take() is a get that calls `note` in the commit that takes the message, and takes nothing if
 * that fails. zl_queue_restore() is an unget under the lock. It commits, and needs a free ticket. */
zl_status_t zl_queue_take(zl_port_t *port, zl_mail_t *mail, zl_status_t (*note)(zl_port_t *port, uint32_t message));
void zl_queue_restore(zl_port_t *port, uint32_t message);
/* For topic.c. zl_queue_post() is a put under the lock, in which `enter` gives the message its place and commits.
 * Advancing starts an event's next epoch, and says whether there is a sleeper to wake. */
zl_status_t zl_queue_post(zl_port_t *port, const zl_mail_t *mail,
                          zl_status_t (*enter)(zl_port_t *port, uint32_t message));
bool zl_event_advance(_Atomic uint64_t *word);
void zl_event_wake(_Atomic uint64_t *word);

/* topic.c. The first three take a port on a topic, which zl_queue_init() has made with no bound. Publishing is as a
 * put, and `subscription` is a new queue whose capacity is its depth. */
zl_status_t zl_topic_publish(zl_port_t *port, const zl_mail_t *mail);
zl_status_t zl_topic_check_room(zl_port_t *port);
zl_status_t zl_topic_subscribe(zl_port_t *port, uint32_t subscription, bool drops);
/* Call before each look at a queue. For a subscription, it makes this process the reader and fetches what is owed. */
zl_status_t zl_topic_attend(zl_port_t *port);
uint64_t zl_topic_length(zl_port_t *port);   /* of a subscription, as a get would find it. It never waits */
zl_status_t zl_topic_leave(zl_port_t *port); /* lets the subscription lapse, if this process is its reader */

/* claims.c. A claim is a get that can be undone until it is finished. It is abandoned when its process dies, or ends
 * its last lease on the message. Finishing gives ZL_EXPIRED if this process does not have the claim. */
zl_status_t zl_queue_claim(zl_port_t *port, zl_mail_t *mail);
zl_status_t zl_queue_finish(zl_port_t *port, uint32_t message, bool goes_back);
/* Puts the messages of abandoned claims back at the front, unless the lock is busy or somebody has only just looked. */
void zl_queue_reclaim(zl_port_t *port);
/* Ends the oldest claim of a process, or for pid 0 of any, and gives the caller a lease on its message. It gives
 * ZL_AGAIN for a claim that is too young, which it still describes, or if there is none. */
typedef struct zl_seized {
    uint32_t message;
    int pid;
    uint64_t age_ns;
} zl_seized_t;
zl_status_t zl_queue_seize(zl_port_t *port, int pid, uint64_t least_age_ns, zl_seized_t *seized);

#endif
