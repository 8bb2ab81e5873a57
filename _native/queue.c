/* A queue is a block whose tickets are its messages. One commit publishes a message and one takes it, so it arrives
 * whole or not at all. Waiters hold no lock. */
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "journal.h"

#define SLEEPER (UINT64_C(1) << 32)

enum {
    RECHECK_NS = 50 * 1000 * 1000, /* the process that should wake us, or that was woken in our place, may be killed */
    SPIN_NS = 150 * 1000,
    LOST_TURN_NS = 1000 * 1000,
    MOST_RESTS = 31,
    RESTS_AFTER_LOST_TURN = 255,
};

static zl_queue_t *queue_of(const zl_port_t *port) { return zl_address(port->pool, port->queue); }

void zl_queue_init(zl_pool_t *pool, uint32_t queue, uint64_t capacity) {
    *(zl_queue_t *)zl_address(pool, queue) = (zl_queue_t){.capacity = capacity};
}

static void announce(zl_queue_t *queue, zl_event_t event) {
    _Atomic uint64_t *word = &queue->events[event];
    bool all = event == ZL_FINISHED;
    uint64_t seen = *word, next;
    do next = (seen < SLEEPER || all ? 0 : seen / SLEEPER - 1) * SLEEPER + (uint32_t)(seen + 1);
    while (!atomic_compare_exchange_weak(word, &seen, next));
    ZL_STEP("before wake");
    /* If nobody was there, those still counted have been killed or have timed out. */
    if (seen >= SLEEPER && syscall(SYS_futex, word, FUTEX_WAKE, all ? INT_MAX : 1, NULL, NULL, 0) == 0)
        atomic_compare_exchange_strong(word, &next, (uint32_t)next);
}

/* Under the lock and after the commit. A death just before leaves the bell wrong until the next put or get. */
static void set_bell(const zl_port_t *port, const zl_queue_t *queue) {
    eventfd_t rings;
    if (!queue->watched) return;
    if (queue->length)
        eventfd_write(port->bell, 1);
    else
        eventfd_read(port->bell, &rings);
}

static zl_status_t publish(zl_port_t *port, uint32_t message, bool again) {
    zl_pool_t *pool = port->pool;
    zl_queue_t *queue = queue_of(port);
    if (!zl_new_ticket(pool, message, port->queue, again)) return ZL_NO_TICKETS;
    ZL_ADD(pool, queue->length, 1);
    if (!again) ZL_ADD(pool, queue->unfinished, 1);
    zl_commit(pool);
    if (ZL_OBSERVED) queue->puts += !again;
    set_bell(port, queue);
    return ZL_OK;
}

zl_status_t zl_queue_put(zl_port_t *port, uint32_t message, const uint32_t *blocks, size_t count) {
    zl_pool_t *pool = port->pool;
    zl_queue_t *queue = queue_of(port);
    zl_lock(pool);
    zl_status_t status = queue->length < queue->capacity ? ZL_OK : ZL_AGAIN;
    for (size_t i = 0; i < count && !status; i++, zl_commit(pool))
        if (!zl_new_ticket(pool, blocks[i], message, false)) status = ZL_NO_TICKETS;
    if (!status && !(status = publish(port, message, false))) zl_unhold(pool, message);
    zl_unlock(pool);
    if (!status) announce(queue, ZL_READABLE);
    return status;
}

zl_status_t zl_queue_unget(zl_port_t *port, uint32_t message) {
    zl_lock(port->pool);
    zl_status_t status = publish(port, message, true);
    zl_unlock(port->pool);
    announce(queue_of(port), ZL_READABLE);
    return status;
}

zl_status_t zl_queue_get(zl_port_t *port, uint32_t *message) {
    zl_pool_t *pool = port->pool;
    zl_queue_t *queue = queue_of(port);
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    uint32_t ticket = pool->blocks[port->queue].first;
    if (ticket) {
        *message = pool->tickets[ticket].block;
        ZL_SUB(pool, queue->length, 1);
        zl_hold(pool, *message, ticket);
    }
    set_bell(port, queue);
    bool bounded = queue->capacity != UINT64_MAX;
    zl_unlock(pool);
    if (ticket && bounded) announce(queue, ZL_WRITABLE);
    return ticket ? ZL_OK : ZL_AGAIN;
}

zl_status_t zl_queue_task_done(zl_port_t *port) {
    zl_queue_t *queue = queue_of(port);
    zl_lock(port->pool);
    uint64_t unfinished = queue->unfinished;
    if (unfinished) ZL_SUB(port->pool, queue->unfinished, 1);
    if (unfinished == 1) ZL_ADD(port->pool, queue->finishes, 1);
    zl_unlock(port->pool);
    if (unfinished == 1) announce(queue, ZL_FINISHED);
    return unfinished ? ZL_OK : ZL_NO_TASKS;
}

static uint64_t read_committed(zl_pool_t *pool, const uint64_t *field) {
    zl_lock(pool);
    uint64_t value = *field;
    zl_unlock(pool);
    return value;
}

uint64_t zl_queue_length(zl_port_t *port) { return read_committed(port->pool, &queue_of(port)->length); }
uint64_t zl_queue_unfinished(zl_port_t *port) { return read_committed(port->pool, &queue_of(port)->unfinished); }

bool zl_queue_is_full(zl_port_t *port) { return zl_queue_length(port) >= queue_of(port)->capacity; }

uint32_t zl_queue_finishes(zl_port_t *port) {
    zl_lock(port->pool);
    uint32_t finishes = queue_of(port)->finishes;
    zl_unlock(port->pool);
    return finishes;
}

/* The bell costs a system call for each message, so it is kept only for a queue that somebody selects on. */
void zl_queue_watch(zl_port_t *port) {
    zl_queue_t *queue = queue_of(port);
    zl_lock(port->pool);
    ZL_SET(port->pool, queue->watched, 1);
    zl_commit(port->pool);
    set_bell(port, queue);
    zl_unlock(port->pool);
}

uint32_t zl_queue_epoch(zl_port_t *port, zl_event_t event) { return (uint32_t)queue_of(port)->events[event]; }

/* The spin yields. If the other side shares our core it runs at once, and since both stay runnable the scheduler soon
 * parts them; two processes that wake each other in turn can stay on one core for good, with another one idle.
 * Each miss doubles the number of waits that go straight to sleep. A yield that lost a whole turn to some busy process
 * costs far more, so it earns a long rest. */
static bool spin(zl_port_t *port, _Atomic uint64_t *word, uint32_t epoch, uint64_t timeout_ns) {
    uint32_t rests_left = port->rests_left;
    if (rests_left) {
        port->rests_left = rests_left - 1;
        return false;
    }
    uint64_t start_ns = zl_now_ns(), spent_ns = 0;
    bool changed;
    while (!(changed = (uint32_t)*word != epoch) && spent_ns < zl_min(timeout_ns, SPIN_NS)) {
        sched_yield();
        spent_ns = zl_now_ns() - start_ns;
    }
    bool lost_turn = spent_ns > LOST_TURN_NS;
    uint32_t rests = changed && !lost_turn ? 0 : 2 * port->rests + 1;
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
    if (spin(port, word, epoch, timeout_ns) || !add_sleepers(word, epoch, SLEEPER)) return;
    ZL_STEP("asleep");
    struct timespec timeout = {0, (long)zl_min(timeout_ns, RECHECK_NS)};
    if (syscall(SYS_futex, word, FUTEX_WAIT, epoch, &timeout, NULL, 0)) add_sleepers(word, epoch, -SLEEPER);
}
