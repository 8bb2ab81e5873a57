/* A queue is a block whose tickets are its messages. One commit publishes a message and one takes it, so it arrives
 * whole or not at all. Waiters hold no lock. */
#include "channels/channels.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

enum {
    RECHECK_NS = 50 * 1000 * 1000, /* we may never be woken, if a process is killed at the wrong moment */
    SPIN_NS = 150 * 1000,
    LINGER_NS = 250 * 1000,
    POLL_NS = 20 * 1000,
    POLLS_PER_CLOCK = 32,
    LONE_YIELD_NS = 2000,
    LOST_TURN_NS = 1000 * 1000,
    MOST_RESTS = 31,
    RESTS_AFTER_LOST_TURN = 255,
};

static zl_queue_t *queue_of(const zl_port_t *port) {
    ZL_ASSERT_LEASED(port->pool, port->queue);
    return zl_queue_at(port->pool, port->queue);
}

void zl_queue_init(zl_pool_t *pool, uint32_t queue, uint64_t capacity) {
    *zl_queue_at(pool, queue) = (zl_queue_t){.capacity = capacity};
}

/* Starts the next epoch, and takes one sleeper off the count, or all. Returns the word as it was. */
static uint64_t advance(_Atomic uint64_t *word, bool all, uint64_t *next) {
    uint64_t seen = *word;
    do *next = (seen < ZL_SLEEPER || all ? 0 : seen / ZL_SLEEPER - 1) * ZL_SLEEPER + (uint32_t)(seen + 1);
    while (!atomic_compare_exchange_weak(word, &seen, *next));
    ZL_STEP("before wake");
    return seen;
}

bool zl_event_advance(_Atomic uint64_t *word) { return advance(word, false, &(uint64_t){0}) >= ZL_SLEEPER; }
void zl_event_wake(_Atomic uint64_t *word) { syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0); }

/* Starts the event's next epoch, and wakes one sleeper, or for ZL_FINISHED all of them. */
static void announce(zl_queue_t *queue, zl_event_t event) {
    _Atomic uint64_t *word = &queue->events[event];
    bool all = event == ZL_FINISHED;
    uint64_t next, seen = advance(word, all, &next);
    /* If that woke nobody, the sleepers that are still counted have been killed or have timed out, so forget them. */
    if (seen >= ZL_SLEEPER && syscall(SYS_futex, word, FUTEX_WAKE, all ? INT_MAX : 1, NULL, NULL, 0) == 0)
        atomic_compare_exchange_strong(word, &next, (uint32_t)next);
}

/* The bell rings when `length` has changed, so that a reader whom it wakes waits for the lock and does not give up. A
 * message that is only being put back has no other place to go, so it stays even if the bell fails. */
static zl_status_t enqueue(zl_port_t *port, uint32_t message, bool again) {
    zl_pool_t *pool = port->pool;
    zl_queue_t *queue = queue_of(port);
    ZL_ASSERT(!queue->length == !pool->blocks[port->queue].first);
    if (!zl_new_ticket(pool, message, port->queue, again)) return zl_no_record(pool, ZL_NO_TICKETS);
    atomic_thread_fence(memory_order_release); /* for GLANCE */
    ZL_ADD(pool, queue->length, 1);
    if (queue->watched && queue->length == 1 && !zl_bell_ring(port) && !again) return zl_rollback(pool), ZL_SYSTEM;
    if (!again) ZL_ADD(pool, queue->unfinished, 1);
    zl_commit(pool);
    if (ZL_OBSERVED) queue->puts += !again;
    if (queue->watched) zl_bell_settle(port);
    return ZL_OK;
}

static zl_status_t append(zl_port_t *port, uint32_t message) { return enqueue(port, message, false); }

zl_status_t zl_queue_post(zl_port_t *port, const zl_mail_t *mail,
                          zl_status_t (*enter)(zl_port_t *port, uint32_t message)) {
    zl_pool_t *pool = port->pool;
    uint32_t message = mail->message;
    zl_status_t status = message ? ZL_OK : zl_alloc_locked(pool, mail->short_bytes, ZL_MESSAGE, &message, NULL);
    if (status) return status;
    if (!mail->message) memcpy(zl_address(pool, message), mail->bytes, mail->short_bytes);
    for (size_t i = 0; i < mail->count && !status; i++, zl_commit(pool))
        if (!zl_new_ticket(pool, mail->blocks[i], message, false)) status = zl_no_record(pool, ZL_NO_TICKETS);
    if (!status) status = enter(port, message);
    for (size_t i = 0; i < mail->count && !status; i++) zl_drop_lease(pool, mail->blocks[i]);
    if (!status || !mail->message) zl_drop_lease(pool, message);
    return status;
}

zl_status_t zl_queue_put(zl_port_t *port, const zl_mail_t *mail) {
    zl_queue_t *queue = queue_of(port);
    zl_status_t status = zl_lock_as_member(port->pool);
    if (status) return status;
    status = queue->length >= queue->capacity ? ZL_AGAIN : zl_queue_post(port, mail, append);
    zl_unlock(port->pool);
    if (!status) announce(queue, ZL_READABLE);
    return status;
}

zl_status_t zl_queue_unget(zl_port_t *port, uint32_t message) {
    zl_status_t status = zl_lock(port->pool);
    if (status) return status;
    status = enqueue(port, message, true);
    zl_unlock(port->pool);
    announce(queue_of(port), ZL_READABLE);
    return status;
}

/* The message keeps its tickets for these blocks, so zl_queue_unget() has only to give the queue its ticket back. */
static void lease_contents(zl_pool_t *pool, zl_mail_t *mail) {
    uint32_t ticket = mail->blocks ? pool->blocks[mail->message].first : 0;
    for (mail->count = 0; ticket && mail->count < ZL_MAIL_BLOCKS; ticket = pool->tickets[ticket].next)
        zl_add_lease(pool, mail->blocks[mail->count++] = pool->tickets[ticket].block, 0);
}

/* Maps all of a message before it is taken, so that one which does not fit here stays in the queue. */
static bool reach_message(zl_pool_t *pool, uint32_t message, bool with_contents) {
    if (!with_contents) return zl_reach_block(pool, message);
    ZL_FOR_EACH_TICKET (pool, message, ticket)
        if (!zl_reach_block(pool, pool->tickets[ticket].block)) return false;
    return zl_reach_block(pool, message);
}

/* Reads one of the queue's counts without waiting. A change that is under way may show already. One that a dead process
 * left half done is first undone, or a message could stay hidden. */
static void settle(zl_pool_t *pool) {
    if (zl_may_need_repair(pool) && zl_try_lock(pool)) zl_unlock(pool);
}
/* It acquires, so that whoever sees a count change also sees what its changer wrote before, such as a tensor. */
#define GLANCE(port, count) (settle((port)->pool), ZL_RACY(__atomic_load_n(&queue_of(port)->count, __ATOMIC_ACQUIRE)))

/* A get reads a chain of records that the sender's core wrote last, and stalls on each cache miss in turn. Records are
 * reused last in, first out, so the next message mostly has the same ones. Noting their addresses lets the next get
 * prefetch them all at once. */
static void note_trail(zl_port_t *port, const zl_ticket_t *ticket) {
    const zl_pool_t *pool = port->pool;
    const zl_block_t *message = &pool->blocks[ticket->block];
    const zl_ticket_t *inner = &pool->tickets[message->first];
    const zl_block_t *block = &pool->blocks[inner->block];
    const char *bytes = zl_address(pool, ticket->block);
    const void *lines[] = {
        ticket, message, &pool->pages[message->run], bytes, bytes + 64, inner, block, &pool->header->heap,
    };
    _Static_assert(sizeof lines == sizeof port->trail, "the trail has room for each line");
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        atomic_store_explicit(&port->trail[i], lines[i], memory_order_relaxed);
}

static void prefetch_trail(const zl_port_t *port) {
    for (size_t i = 0; i < sizeof port->trail / sizeof *port->trail; i++)
        zl_prefetch(atomic_load_explicit(&port->trail[i], memory_order_relaxed));
}

zl_status_t zl_queue_take(zl_port_t *port, zl_mail_t *mail, zl_status_t (*note)(zl_port_t *port, uint32_t message)) {
    zl_pool_t *pool = port->pool;
    zl_queue_t *queue = queue_of(port);
    prefetch_trail(port);
    if (!ZL_PEEK(queue->length) && !zl_queue_length(port)) {
        if (ZL_PEEK(queue->watched)) zl_bell_mend(port);
        return ZL_AGAIN;
    }
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    uint32_t ticket = pool->blocks[port->queue].first;
    ZL_ASSERT(!queue->length == !ticket);
    if (ticket && !ZL_WITH_ROOM(pool, reach_message(pool, pool->tickets[ticket].block, mail->blocks))) {
        zl_unlock(pool);
        return ZL_NO_ADDRESSES;
    }
    if (ticket && note && (status = note(port, pool->tickets[ticket].block))) {
        zl_rollback(pool);
        zl_unlock(pool);
        return status;
    }
    if (ticket) {
        note_trail(port, &pool->tickets[ticket]);
        mail->message = pool->tickets[ticket].block;
        atomic_thread_fence(memory_order_release);
        ZL_SUB(pool, queue->length, 1);
        if (queue->watched & ZL_ROOM_WATCHED && queue->length + 1 == queue->capacity) zl_bell_ring(port);
        zl_add_lease(pool, mail->message, ticket);
    }
    if (queue->watched) zl_bell_settle(port);
    if (ticket) lease_contents(pool, mail);
    bool bounded = queue->capacity != UINT64_MAX && !queue->drops;
    zl_unlock(pool);
    if (ticket && bounded) announce(queue->topic ? zl_queue_at(pool, queue->topic) : queue, ZL_WRITABLE);
    return ticket ? ZL_OK : ZL_AGAIN;
}

zl_status_t zl_queue_get(zl_port_t *port, zl_mail_t *mail) { return zl_queue_take(port, mail, NULL); }

zl_status_t zl_queue_clear(zl_port_t *port) {
    zl_pool_t *pool = port->pool;
    zl_queue_t *queue = queue_of(port);
    if (!zl_queue_length(port)) return ZL_OK;
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    if (queue->watched & ZL_ROOM_WATCHED) zl_bell_ring(port);
    for (; queue->length; zl_commit(pool)) {
        ZL_SUB(pool, queue->length, 1);
        zl_end_ticket(pool, pool->blocks[port->queue].first);
    }
    if (queue->watched) zl_bell_settle(port);
    zl_unlock_and_trim(pool);
    announce(queue, ZL_WRITABLE);
    return ZL_OK;
}

void zl_queue_restore(zl_port_t *port, uint32_t message) {
    ZL_ASSERT(port->pool->header->free_tickets);
    enqueue(port, message, true);
    announce(queue_of(port), ZL_READABLE);
}

void zl_drop_mail(zl_pool_t *pool, const zl_mail_t *mail) {
    for (size_t i = 0; i < mail->count; i++) zl_release(pool, mail->blocks[i]);
    if (mail->message) zl_release(pool, mail->message);
}

zl_status_t zl_queue_task_done(zl_port_t *port) {
    zl_queue_t *queue = queue_of(port);
    zl_status_t status = zl_lock(port->pool);
    if (status) return status;
    uint64_t unfinished = queue->unfinished;
    atomic_thread_fence(memory_order_release);
    if (unfinished) ZL_SUB(port->pool, queue->unfinished, 1);
    if (unfinished == 1) ZL_ADD(port->pool, queue->finishes, 1);
    zl_unlock(port->pool);
    if (unfinished == 1) announce(queue, ZL_FINISHED);
    return unfinished ? ZL_OK : ZL_NO_TASKS;
}

uint64_t zl_queue_length(zl_port_t *port) { return GLANCE(port, length); }
uint64_t zl_queue_unfinished(zl_port_t *port) { return GLANCE(port, unfinished); }
uint32_t zl_queue_finishes(zl_port_t *port) { return (uint32_t)GLANCE(port, finishes); }
bool zl_queue_is_full(zl_port_t *port) { return zl_queue_length(port) >= queue_of(port)->capacity; }

uint32_t zl_queue_epoch(zl_port_t *port, zl_event_t event) { return (uint32_t)queue_of(port)->events[event]; }

bool zl_queue_looks_ready(zl_port_t *port, zl_event_t event) {
    const zl_queue_t *queue = queue_of(port);
    uint64_t length = ZL_PEEK(queue->length); /* a wrong guess costs one needless try, or one short wait */
    return event == ZL_READABLE ? length > 0 : event != ZL_WRITABLE || length < queue->capacity;
}

/* True once the epoch has passed. */
static bool poll_epoch(_Atomic uint64_t *word, uint32_t epoch, uint64_t until_ns) {
    for (unsigned turn = 1; (uint32_t)*word == epoch; turn++) {
        if (turn % POLLS_PER_CLOCK == 0 && zl_now_ns() >= until_ns) return false;
        zl_pause();
    }
    return true;
}

static bool takes_rest(zl_port_t *port) {
    uint32_t rests_left = port->rests_left;
    if (rests_left) port->rests_left = rests_left - 1;
    return rests_left;
}

bool zl_queue_linger(zl_port_t *port, uint32_t epoch) {
    if (takes_rest(port)) return false;
    bool changed = poll_epoch(&queue_of(port)->events[ZL_READABLE], epoch, zl_now_ns() + LINGER_NS);
    port->rests_left = port->rests = changed ? 0 : (uint32_t)zl_min(2 * port->rests + 1, MOST_RESTS);
    return changed;
}

/* Waits for a moment without sleeping, and returns true if the epoch has passed.
 *
 * It yields as it spins. If the other side shares our core, it then runs at once, and since both stay runnable the
 * scheduler soon moves one away. Two processes that sleep and wake each other in turn can instead stay on one core for
 * good, with another one idle. While yields come straight back, nobody else wants the core, and polling between them
 * sees a message sooner.
 *
 * Each spin that fails doubles the number of rests: waits that skip the spin. A yield that gave a whole time slice to
 * some busy process costs far more than a sleep, so after one the rests may grow much further. */
static bool spin(zl_port_t *port, _Atomic uint64_t *word, uint32_t epoch, uint64_t timeout_ns) {
    if (takes_rest(port)) return false;
    uint64_t start_ns = zl_now_ns(), now_ns = start_ns, end_ns = start_ns + zl_min(timeout_ns, SPIN_NS);
    bool changed;
    while (!(changed = port->has_core ? poll_epoch(word, epoch, now_ns + POLL_NS) : (uint32_t)*word != epoch) &&
           now_ns < end_ns) {
        uint64_t yielded_ns = zl_now_ns();
        sched_yield();
        now_ns = zl_now_ns();
        port->has_core = now_ns - yielded_ns < LONE_YIELD_NS;
    }
    bool lost_turn = now_ns - start_ns > LOST_TURN_NS;
    uint32_t rests = changed && !lost_turn ? 0 : 2 * port->rests + 1;
    if (rests || port->rests)
        port->rests_left = port->rests = (uint32_t)zl_min(rests, lost_turn ? RESTS_AFTER_LOST_TURN : MOST_RESTS);
    return changed;
}

static bool add_sleepers(_Atomic uint64_t *word, uint32_t epoch, uint64_t amount) {
    uint64_t seen = *word;
    while ((uint32_t)seen == epoch)
        if (atomic_compare_exchange_weak(word, &seen, seen + amount)) return true;
    return false;
}

void zl_queue_wait(zl_port_t *port, zl_event_t event, uint32_t epoch, uint64_t timeout_ns) {
    _Atomic uint64_t *word = &queue_of(port)->events[event];
    if (spin(port, word, epoch, timeout_ns) || !add_sleepers(word, epoch, ZL_SLEEPER)) return;
    ZL_STEP("asleep");
    struct timespec timeout = {0, (long)zl_min(timeout_ns, RECHECK_NS)};
    if (syscall(SYS_futex, word, FUTEX_WAIT, epoch, &timeout, NULL, 0)) add_sleepers(word, epoch, -ZL_SLEEPER);
}

void zl_queue_sleep(zl_port_t *port, uint32_t epoch) {
    _Atomic uint64_t *word = &queue_of(port)->events[ZL_READABLE];
    if (add_sleepers(word, epoch, ZL_SLEEPER) && syscall(SYS_futex, word, FUTEX_WAIT, epoch, NULL, NULL, 0))
        add_sleepers(word, epoch, -ZL_SLEEPER);
}

/* The count of sleepers is no guide here: a process may have died between lowering it and waking one. */
void zl_queue_rouse(zl_port_t *port) {
    _Atomic uint64_t *word = &queue_of(port)->events[ZL_READABLE];
    port->roused = true;
    for (uint64_t seen = *word; !atomic_compare_exchange_weak(word, &seen, (uint32_t)(seen + 1));) zl_pause();
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
