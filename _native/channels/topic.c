/* A topic gives each message to all its subscriptions, which are queues. layout.h has the order of the commits.
 *
 * The topic does not keep its subscriptions, so one ends with its last holder, as any queue does. A forked child is a
 * holder too, though it may never read. Therefore a subscription also lapses when the process that last read it closes
 * it or dies: it is emptied, and gets nothing until somebody reads it again. */
#include "channels/channels.h"

enum { LATE_WAKES = 64 };

/* A port for the moment, with no lease. It serves only under the lock. */
static zl_port_t port_for(zl_pool_t *pool, uint32_t queue) {
    return (zl_port_t){.pool = pool, .queue = queue, .bell = -1, .ringer = -1};
}

static uint32_t last_message(const zl_pool_t *pool, uint32_t topic) {
    uint32_t first = pool->blocks[topic].first, block = first ? pool->tickets[first].block : 0;
    return block && pool->blocks[block].kind == ZL_MESSAGE ? block : 0;
}

/* The subscription that a topic's ticket leads to, or 0. It ends a link whose subscription has ended, and commits. */
static uint32_t follow(zl_pool_t *pool, uint32_t ticket) {
    const zl_block_t *link = &pool->blocks[pool->tickets[ticket].block];
    if (link->kind != ZL_LINK) return 0;
    const zl_block_t *queue = &pool->blocks[link->state];
    if (queue->references && queue->generation == link->offset) return link->state;
    zl_end_ticket(pool, ticket);
    zl_commit(pool);
    return 0;
}

static void drop_oldest(zl_pool_t *pool, uint32_t subscription) {
    zl_queue_t *queue = zl_queue_at(pool, subscription);
    ZL_SUB(pool, queue->length, 1);
    ZL_ADD(pool, queue->dropped, 1);
    zl_end_ticket(pool, pool->blocks[subscription].first);
}

/* An interrupted reader puts its message back, though a newer one may have taken the place. */
static bool is_overfull(const zl_queue_t *queue) { return queue->drops && ZL_PEEK(queue->length) > queue->capacity; }

/* Gives a subscription the last message, and commits. The oldest goes in the same commit, or a death in between would
 * leave a reader of the newest message with none. `length` ends as it was, and is not touched: it is read without the
 * lock. */
static zl_status_t deliver(zl_pool_t *pool, uint32_t subscription) {
    zl_queue_t *queue = zl_queue_at(pool, subscription);
    for (; is_overfull(queue); zl_commit(pool)) drop_oldest(pool, subscription);
    if (!zl_is_behind(pool, queue)) return ZL_OK;
    if (!zl_new_ticket(pool, last_message(pool, queue->topic), subscription, false))
        return zl_no_record(pool, ZL_NO_TICKETS);
    uint64_t sequence = zl_queue_at(pool, queue->topic)->sequence;
    bool overflows = queue->drops && queue->length == queue->capacity;
    ZL_ADD(pool, queue->dropped, sequence - queue->sequence - 1 + overflows);
    atomic_thread_fence(memory_order_release);
    if (overflows)
        zl_end_ticket(pool, pool->blocks[subscription].first);
    else
        ZL_ADD(pool, queue->length, 1);
    atomic_thread_fence(memory_order_release); /* zl_topic_attend() takes the new sequence for proof of the length */
    ZL_SET(pool, queue->sequence, sequence);
    zl_commit(pool);
    if (ZL_OBSERVED) queue->puts++;
    return ZL_OK;
}

static void lapse(zl_pool_t *pool, uint32_t subscription) {
    zl_queue_t *queue = zl_queue_at(pool, subscription);
    for (; queue->length; zl_commit(pool)) drop_oldest(pool, subscription);
    ZL_SET(pool, queue->reader, 0);
    zl_commit(pool);
}

/* Maps every subscription, and finishes what a dead publisher began. ZL_AGAIN if one holds the publisher back. Asking
 * whether a reader is alive takes a system call, so that is done only while its backlog is full, or has doubled. */
static zl_status_t make_way(zl_pool_t *pool, uint32_t topic) {
    zl_status_t verdict = ZL_OK, status;
    ZL_FOR_EACH_TICKET (pool, topic, ticket) {
        uint32_t subscription = follow(pool, ticket);
        if (!subscription) continue;
        if (!zl_reach_block(pool, subscription)) return ZL_NO_ADDRESSES;
        if ((status = deliver(pool, subscription))) return status;
        zl_queue_t *queue = zl_queue_at(pool, subscription);
        bool is_full = queue->length >= queue->capacity;
        bool has_doubled = queue->length > 1 && !(queue->length & (queue->length - 1));
        if (!queue->reader || !(is_full || has_doubled)) continue;
        if (zl_has_ended(pool, queue->reader))
            lapse(pool, subscription);
        else if (is_full && !queue->drops)
            verdict = ZL_AGAIN;
    }
    return verdict;
}

/* The bells ring before the commit, since nobody might be left to ring them after it. */
static zl_status_t make_last(zl_port_t *port, uint32_t message) {
    zl_pool_t *pool = port->pool;
    zl_queue_t *topic = zl_queue_at(pool, port->queue);
    zl_status_t status = make_way(pool, port->queue);
    if (status == ZL_NO_ADDRESSES && zl_shrink_mapping(pool)) status = make_way(pool, port->queue);
    if (status) return status;
    uint32_t old_ticket = last_message(pool, port->queue) ? pool->blocks[port->queue].first : 0;
    if (!zl_new_ticket(pool, message, port->queue, true)) return zl_no_record(pool, ZL_NO_TICKETS);
    if (old_ticket) zl_end_ticket(pool, old_ticket);
    ZL_ADD(pool, topic->sequence, 1);
    ZL_FOR_EACH_TICKET (pool, port->queue, ticket) {
        const zl_block_t *link = &pool->blocks[pool->tickets[ticket].block];
        if (link->kind != ZL_LINK || !pool->blocks[link->state].references) continue;
        const zl_queue_t *queue = zl_queue_at(pool, link->state);
        zl_port_t reader = port_for(pool, link->state);
        if (queue->watched && queue->reader && !queue->length && !zl_bell_ring(&reader))
            return zl_rollback(pool), ZL_SYSTEM;
    }
    zl_commit(pool);
    if (ZL_OBSERVED) topic->puts++;
    return ZL_OK;
}

zl_status_t zl_topic_check_room(zl_port_t *port) {
    zl_status_t status = zl_lock_as_member(port->pool);
    if (status) return status;
    status = make_way(port->pool, port->queue);
    zl_unlock(port->pool);
    return status == ZL_AGAIN ? ZL_AGAIN : ZL_OK; /* the publish itself can do more about any other failure */
}

/* Sleepers are woken after the unlock, or the first would take our core only to wait for the lock. A subscription may
 * have ended by then. That is harmless, since a wake only names an address, and every sleeper expects false ones. */
zl_status_t zl_topic_publish(zl_port_t *port, const zl_mail_t *mail) {
    zl_pool_t *pool = port->pool;
    _Atomic uint64_t *sleepers[LATE_WAKES];
    size_t count = 0;
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    /* A message that is to wait gets no tickets for its contents yet, or each try would give it more. */
    if (mail->message && make_way(pool, port->queue) == ZL_AGAIN) status = ZL_AGAIN;
    if (status || (status = zl_queue_post(port, mail, make_last))) return zl_unlock(pool), status;
    ZL_FOR_EACH_TICKET (pool, port->queue, ticket) {
        uint32_t subscription = follow(pool, ticket);
        if (!subscription) continue;
        deliver(pool, subscription); /* if there is no ticket for it now, its reader tries again */
        _Atomic uint64_t *word = &zl_queue_at(pool, subscription)->events[ZL_READABLE];
        if (!zl_event_advance(word)) continue;
        if (count < LATE_WAKES)
            sleepers[count++] = word;
        else
            zl_event_wake(word);
    }
    zl_unlock_and_trim(pool);
    for (size_t i = 0; i < count; i++) zl_event_wake(sleepers[i]);
    return ZL_OK;
}

zl_status_t zl_topic_subscribe(zl_port_t *port, uint32_t subscription, bool drops) {
    zl_pool_t *pool = port->pool;
    zl_queue_t *queue = zl_queue_at(pool, subscription);
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    ZL_FOR_EACH_TICKET (pool, port->queue, ticket) follow(pool, ticket);
    uint32_t link = zl_new_block(pool, ZL_LINK, 0);
    if (!link || !zl_new_ticket(pool, link, port->queue, false)) {
        status = zl_no_record(pool, link ? ZL_NO_TICKETS : ZL_NO_BLOCKS);
        zl_rollback(pool);
    } else { /* nobody else can see the link or the subscription before the commit */
        pool->blocks[link].state = subscription;
        pool->blocks[link].offset = pool->blocks[subscription].generation;
        queue->topic = port->queue;
        queue->drops = drops;
        queue->reader = zl_identity(pool);
        queue->sequence = zl_max(zl_queue_at(pool, port->queue)->sequence, 1) - 1;
        zl_commit(pool);
        status = deliver(pool, subscription);
    }
    zl_unlock(pool);
    return status;
}

/* Without the lock. A wrong "no" is followed by a wake, or by a bell. */
static bool seems_behind(const zl_pool_t *pool, const zl_queue_t *queue) {
    return ZL_PEEK(zl_queue_at(pool, queue->topic)->sequence) !=
           ZL_RACY(__atomic_load_n(&queue->sequence, __ATOMIC_ACQUIRE));
}

/* It counts the message that is owed, and does not fetch it. Whoever only asks must not become the reader. */
uint64_t zl_topic_length(zl_port_t *port) {
    zl_pool_t *pool = port->pool;
    const zl_queue_t *queue = zl_queue_at(pool, port->queue);
    bool is_owed = seems_behind(pool, queue);
    uint64_t length = zl_queue_length(port);
    if (is_owed && zl_try_lock(pool)) {
        length = queue->length + seems_behind(pool, queue);
        zl_unlock(pool);
    } else if (is_owed) {
        length = zl_max(length, 1);
    }
    return queue->drops ? zl_min(length, queue->capacity) : length;
}

zl_status_t zl_topic_attend(zl_port_t *port) {
    zl_pool_t *pool = port->pool;
    zl_queue_t *queue = zl_queue_at(pool, port->queue);
    if (!queue->topic) return ZL_OK;
    if (ZL_PEEK(queue->reader) == zl_identity(pool) && !seems_behind(pool, queue) && !is_overfull(queue) &&
        !zl_may_need_repair(pool))
        return ZL_OK;
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    ZL_SET(pool, queue->reader, zl_identity(pool));
    if (queue->watched && zl_is_behind(pool, queue)) zl_bell_ring(port);
    zl_commit(pool);
    status = deliver(pool, port->queue);
    zl_unlock(pool);
    return status;
}

zl_status_t zl_topic_leave(zl_port_t *port) {
    zl_pool_t *pool = port->pool;
    zl_queue_t *queue = zl_queue_at(pool, port->queue);
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    if (queue->reader == zl_identity(pool)) lapse(pool, port->queue);
    zl_unlock_and_trim(pool);
    _Atomic uint64_t *room = &zl_queue_at(pool, queue->topic)->events[ZL_WRITABLE];
    if (zl_event_advance(room)) zl_event_wake(room);
    return ZL_OK;
}
