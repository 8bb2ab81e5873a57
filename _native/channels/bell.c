/* A queue's bells: descriptors that are readable while it has messages, and writable while it has room.
 *
 * Relatives share a pipe. Once the queue has been sent to others, who lack that pipe, those who select on it use a FIFO
 * instead, and the pipe stays readable for good, to send its waiters there. Only they keep the FIFO open. Anybody else
 * opens it for the moment, by the path in the queue's block.
 *
 * Order: a bell says "try" before the commit that may give its waiters something to do, and stops saying so only after
 * the commit that takes that away. So a death leaves a false alarm at worst, which the next try puts right. */
#include "channels/channels.h"

#include <limits.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

/* A pipe is writable while it has a free page. A bell has two: one byte takes the first, and a whole page the other. */
typedef enum level { EMPTY, NEITHER, FULL } level_t;
enum { LARGEST_PAGE_BYTES = 65536 };
static char zeros[LARGEST_PAGE_BYTES];

static bool write_zeros(int bell, int ringer, size_t size_bytes) {
    if (ringer >= 0) return write(ringer, zeros, size_bytes) > 0;
    /* A process with no write end still has to ring when it puts a message back, so it opens one for the moment. */
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", bell);
    if ((ringer = open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC)) < 0) return false;
    bool written = write(ringer, zeros, size_bytes) > 0;
    close(ringer);
    return written;
}

static bool tune(int bell, int ringer, level_t level) {
    int bytes;
    if (ioctl(bell, FIONREAD, &bytes)) return false;
    if (level == FULL)
        return bytes > 1 ||
               ((bytes || write_zeros(bell, ringer, 1)) && write_zeros(bell, ringer, (size_t)getpagesize()));
    if (bytes < (int)level) return write_zeros(bell, ringer, 1);
    for (ssize_t taken; bytes > (int)level; bytes -= (int)taken)
        if ((taken = read(bell, zeros, zl_min(sizeof zeros, (size_t)bytes - level))) <= 0) return false;
    return true;
}

static int open_fifo_in(const char *parent, const zl_queue_t *queue) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%.*s", parent, (int)sizeof queue->fifo_file, queue->fifo_file);
    return open(path, O_RDWR | O_NONBLOCK | O_NOFOLLOW | O_NOCTTY | O_CLOEXEC);
}

/* The FIFO goes when nobody selects on it any more, and another user may then make something else at its path. So only
 * a lack of descriptors or memory is a failure. */
static bool tune_fifo(const zl_port_t *port, const zl_queue_t *queue, level_t level) {
    if (port->has_fifo) return tune(port->fifo, port->fifo, level);
    const char *own_parent = getenv("ZEROLINK_DIR");
    int fifo = own_parent && *own_parent ? open_fifo_in(own_parent, queue) : -1;
    if (fifo < 0 && (fifo = open_fifo_in(queue->fifo_parent, queue)) < 0)
        return errno != EMFILE && errno != ENFILE && errno != ENOMEM;
    struct stat file;
    bool tuned = fstat(fifo, &file) || !S_ISFIFO(file.st_mode) || tune(fifo, fifo, level);
    close(fifo);
    return tuned;
}

static void tune_pipe(const zl_port_t *port, const zl_queue_t *queue, level_t level) {
    if (queue->watched & ZL_PIPE_WATCHED && port->bell >= 0)
        tune(port->bell, port->ringer, queue->sent ? NEITHER : level);
}

static bool tune_both(const zl_port_t *port, const zl_queue_t *queue, level_t level) {
    tune_pipe(port, queue, level);
    return !(queue->watched & ZL_FIFO_WATCHED) || tune_fifo(port, queue, level);
}

static level_t level_of(const zl_port_t *port, const zl_queue_t *queue) {
    if (queue->watched & ZL_ROOM_WATCHED && queue->length >= queue->capacity) return FULL;
    return queue->length || zl_is_behind(port->pool, queue) ? NEITHER : EMPTY;
}

bool zl_bell_ring(const zl_port_t *port) { return tune_both(port, zl_queue_at(port->pool, port->queue), NEITHER); }

void zl_bell_settle(const zl_port_t *port) {
    const zl_queue_t *queue = zl_queue_at(port->pool, port->queue);
    level_t level = level_of(port, queue);
    if (level != NEITHER) tune_both(port, queue, level);
}

static void tune_own(const zl_port_t *port, const zl_queue_t *queue) {
    tune_pipe(port, queue, level_of(port, queue));
    if (port->has_fifo) tune_fifo(port, queue, level_of(port, queue));
}

void zl_bell_mend(zl_port_t *port) {
    if ((port->bell < 0 && !port->has_fifo) || !zl_try_lock(port->pool)) return;
    tune_own(port, zl_queue_at(port->pool, port->queue));
    zl_unlock(port->pool);
}

/* A bell costs system calls, so it is kept only for a queue that somebody selects on. */
zl_status_t zl_bell_watch(zl_port_t *port, bool for_room) {
    zl_queue_t *queue = zl_queue_at(port->pool, port->queue);
    uint32_t wanted = (port->has_fifo ? ZL_FIFO_WATCHED : ZL_PIPE_WATCHED) | (for_room ? ZL_ROOM_WATCHED : 0);
    if ((port->watched & wanted) == wanted) return zl_bell_mend(port), ZL_OK;
    if (for_room && fcntl(port->has_fifo ? port->fifo : port->bell, F_SETPIPE_SZ, 2 * getpagesize()) < 0)
        return ZL_SYSTEM;
    zl_status_t status = zl_lock(port->pool);
    if (status) return status;
    queue->watched |= wanted; /* not journalled: another process may already have seen it, and rely on it */
    port->watched |= wanted;
    tune_own(port, queue);
    zl_unlock(port->pool);
    return ZL_OK;
}

/* While anybody has the FIFO its path stays the same, so a death in here spoils nothing that is in use. */
zl_status_t zl_bell_adopt_fifo(zl_port_t *port, int fifo, const char *parent, const char *file) {
    zl_queue_t *queue = zl_queue_at(port->pool, port->queue);
    zl_status_t status = zl_lock(port->pool);
    if (status) return status;
    if (strlen(parent) < sizeof queue->fifo_parent) strcpy(queue->fifo_parent, parent);
    if (strlen(file) < sizeof queue->fifo_file) strcpy(queue->fifo_file, file);
    if (port->has_fifo)
        status = ZL_AGAIN;
    else
        port->fifo = fifo;
    port->has_fifo = true;
    port->watched = 0;
    zl_unlock(port->pool);
    return status;
}

zl_status_t zl_bell_note_sent(zl_port_t *port) {
    zl_queue_t *queue = zl_queue_at(port->pool, port->queue);
    if (port->bell < 0 || ZL_PEEK(queue->sent)) return ZL_OK;
    zl_status_t status = zl_lock(port->pool);
    if (status) return status;
    tune_pipe(port, queue, NEITHER);
    queue->sent = 1;
    zl_unlock(port->pool);
    return ZL_OK;
}
