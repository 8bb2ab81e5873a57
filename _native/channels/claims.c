/* A claim is a message that its reader has taken and not yet finished: a ticket in the queue's ZL_CLAIMS block. One
 * commit moves a message from the queue to there, and one moves it back, so no death can lose or double it. */
#include "channels/channels.h"

enum { LONGEST_REST_NS = 1000 * 1000 };

static uint32_t claims_of(const zl_port_t *port) { return port->pool->blocks[port->queue].state; }
static const zl_block_t *claimed(const zl_pool_t *pool, uint32_t ticket) {
    return &pool->blocks[pool->tickets[ticket].block];
}

static zl_status_t start_claim(zl_port_t *port, uint32_t message) {
    zl_pool_t *pool = port->pool;
    if (!claims_of(port)) {
        uint32_t claims = zl_new_block(pool, ZL_CLAIMS, 0);
        if (!claims) return zl_no_record(pool, ZL_NO_BLOCKS);
        ZL_SET(pool, pool->blocks[claims].references, 1);
        ZL_SET(pool, pool->blocks[port->queue].state, claims);
    }
    uint32_t ticket = zl_new_ticket(pool, message, claims_of(port), false);
    if (!ticket) return zl_no_record(pool, ZL_NO_TICKETS);
    pool->tickets[ticket].claimed_ns = zl_now_ns();
    ZL_SET(pool, pool->blocks[message].state, (uint32_t)pool->pid);
    ZL_SET(pool, pool->blocks[message].claimant, zl_identity(pool));
    return ZL_OK;
}

zl_status_t zl_queue_claim(zl_port_t *port, zl_mail_t *mail) { return zl_queue_take(port, mail, start_claim); }

/* Ending the claim first frees the ticket that the queue then needs, so this cannot fail. The extra reference keeps the
 * message from being freed in between. */
static void give_back(zl_port_t *port, uint32_t ticket) {
    zl_pool_t *pool = port->pool;
    zl_ticket_t *record = &pool->tickets[ticket];
    uint32_t message = record->block;
    /* Note these in the journal. A new ticket sets them without it, as if its record were free at the last commit. */
    ZL_SET(pool, record->owner, record->owner);
    ZL_SET(pool, record->prev, record->prev);
    ZL_SET(pool, record->claimed_ns, record->claimed_ns);
    ZL_ADD(pool, pool->blocks[message].references, 1);
    zl_end_ticket(pool, ticket);
    ZL_SUB(pool, pool->blocks[message].references, 1);
    zl_queue_restore(port, message);
}

zl_status_t zl_queue_finish(zl_port_t *port, uint32_t message, bool goes_back) {
    zl_pool_t *pool = port->pool;
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    uint32_t ticket = pool->blocks[claims_of(port)].first;
    while (ticket && pool->tickets[ticket].block != message) ticket = pool->tickets[ticket].next;
    if (!ticket || claimed(pool, ticket)->claimant != zl_identity(pool))
        status = ZL_EXPIRED;
    else if (goes_back)
        give_back(port, ticket);
    else
        zl_end_ticket(pool, ticket);
    zl_unlock(pool);
    return status;
}

/* A sweep ends a dead member's holds before its record can serve another process. That one could have a hold on the
 * same message only by a fork, and then has another identity. */
static bool is_abandoned(const zl_pool_t *pool, uint32_t ticket, int fd) {
    uint64_t claimant = claimed(pool, ticket)->claimant;
    uint32_t message = pool->tickets[ticket].block, member = claimant % ZL_MAX_MEMBERS;
    return !(zl_holds(pool, member, message / 64)->held & zl_bit(message)) ||
           pool->members[member].identity != claimant || (member != pool->member && fd >= 0 && zl_is_dead(fd, member));
}

/* The reads without the lock only decide whether to look now or at the next call. */
void zl_queue_reclaim(zl_port_t *port) {
    zl_pool_t *pool = port->pool;
    if (!ZL_PEEK(pool->blocks[port->queue].state)) return;
    zl_queue_t *queue = zl_queue_at(pool, port->queue);
    if (ZL_PEEK(queue->next_reclaim_ns) - zl_now_ns() <= LONGEST_REST_NS || !zl_try_lock(pool)) return;
    uint64_t start_ns = zl_now_ns();
    uint32_t ticket = pool->blocks[claims_of(port)].last;
    /* Newest first, which leaves the oldest at the very front. */
    for (int fd = ticket ? zl_descriptor(pool) : -1; ticket;) {
        uint32_t older = pool->tickets[ticket].prev;
        if (is_abandoned(pool, ticket, fd)) give_back(port, ticket);
        ticket = older;
    }
    /* Looking costs a system call for each claim, so all readers together spend about a tenth of the time on it. */
    uint64_t end_ns = zl_now_ns();
    queue->next_reclaim_ns = end_ns + zl_min(10 * (end_ns - start_ns), LONGEST_REST_NS);
    zl_unlock(pool);
}

zl_status_t zl_queue_seize(zl_port_t *port, int pid, uint64_t least_age_ns, zl_seized_t *seized) {
    zl_pool_t *pool = port->pool;
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    uint32_t ticket = pool->blocks[claims_of(port)].first;
    while (ticket && pid && claimed(pool, ticket)->state != (uint32_t)pid) ticket = pool->tickets[ticket].next;
    *seized = (zl_seized_t){0};
    if (ticket)
        *seized = (zl_seized_t){pool->tickets[ticket].block, (int)claimed(pool, ticket)->state,
                                zl_now_ns() - pool->tickets[ticket].claimed_ns};
    if (!ticket || seized->age_ns < least_age_ns)
        status = ZL_AGAIN;
    else if (!ZL_WITH_ROOM(pool, zl_reach_block(pool, seized->message)))
        status = ZL_NO_ADDRESSES;
    else
        zl_add_lease(pool, seized->message, ticket);
    zl_unlock(pool);
    return status;
}
