/* The Channel type: one process's end of a queue, a topic or a subscription, with the waiting done so that Python's
 * signal handlers run. A message is a pickle, or for a plain tensor just its handle and view. */
#include "python/glue.h"

#include <poll.h>
#include <structmember.h>
#include <sys/epoll.h>

enum { PICKLE_PROTO = 0x80, MOST_RETURNS = 16 };
static const double RECHECK_SECONDS = 0.05; /* no bell rings when a reader dies with a claim */

/* From Channel.bind(). */
static PyObject *handler_caused, *wait_for_descriptors, *select_names, *select_name, *open_fifo;

static PyObject *channel_type;

typedef struct channel {
    PyObject_HEAD
    zl_lease_t *lease;
    zl_port_t port;
    PyObject *topic;       /* of a subscription: the Lease on its topic */
    PyObject *fifo_keeper; /* what keeps the port's FIFO at its path */
    int selector;          /* an epoll descriptor over the port's bell, or -1 */
    pid_t selector_maker;
    char reader_closed, is_topic, is_watched;
    unsigned returns;    /* how often this process has put one message back */
    uint64_t returned;   /* the generation of that message's block */
    uint32_t unreturned; /* a leased message that could not be put back, which the next get() here delivers */
    pid_t unreturned_in; /* a forked child must not deliver it too */
    bool expects_tensor; /* the last item was one, with `last_view` */
    zl_view_t last_view;
} channel_t;

typedef enum outcome { RAISED, TIMED_OUT, SUCCEEDED, END_OF_FILE } outcome_t;
typedef zl_status_t attempt_t(channel_t *channel, void *argument);

static void end_wait(PyObject **end) {
    if (*end) zl_trace_end(*end, true);
}

static void restore_patience(zl_patience_t *before) { zl_patience = *before; }

static bool has_unreturned(const channel_t *channel) {
    return channel->unreturned && channel->unreturned_in == getpid();
}

static zl_status_t attempt_within(double seconds, zl_event_t event, attempt_t *attempt, channel_t *channel,
                                  void *argument) {
    zl_patience_t *patience = &zl_patience, before = *patience;
    *patience = (zl_patience_t){seconds, event == ZL_READABLE ? zl_hooks.empty_error : zl_hooks.full_error};
    zl_status_t status = attempt(channel, argument);
    *patience = before;
    return status;
}

static PyObject *refuse_closed(void) { return PyErr_Format(PyExc_OSError, "handle is closed"); }

static bool is_writer_closed(const channel_t *channel) { return channel->port.ringer < 0 && channel->port.bell >= 0; }

/* The kernel counts the write ends, so this is right however their processes began and ended. */
static bool has_no_writer(const channel_t *channel) {
    struct pollfd bell = {.fd = channel->port.bell};
    return is_writer_closed(channel) && poll(&bell, 1, 0) > 0 && bell.revents & POLLHUP &&
           !zl_queue_was_sent(&channel->port);
}

static int own_bell(const channel_t *channel) {
    return channel->port.has_fifo ? channel->port.fifo : channel->port.bell;
}

static int select_on(int selector, int bell) {
    return epoll_ctl(selector, EPOLL_CTL_ADD, bell, &(struct epoll_event){.events = EPOLLIN});
}

/* Opening runs Python, so another thread may get there first. */
static zl_status_t take_fifo(channel_t *channel) {
    PyObject *opened = ZL_CALL(open_fifo, channel->lease), *keeper;
    const char *parent, *file;
    int fifo;
    zl_status_t status = ZL_SYSTEM;
    if (opened && PyArg_ParseTuple(opened, "Oiyy", &keeper, &fifo, &parent, &file)) {
        if ((status = zl_bell_adopt_fifo(&channel->port, fifo, parent, file)))
            close(fifo);
        else
            channel->fifo_keeper = Py_NewRef(keeper);
    }
    Py_XDECREF(opened);
    if (status || channel->selector < 0) return status == ZL_AGAIN ? ZL_OK : status;
    if (select_on(channel->selector, fifo)) return ZL_SYSTEM;
    /* A forked child shares the selector with its maker, whom only the pipe can tell to open the FIFO too. */
    if (channel->selector_maker == getpid()) epoll_ctl(channel->selector, EPOLL_CTL_DEL, channel->port.bell, NULL);
    return ZL_OK;
}

/* Afterwards own_bell() follows the queue. */
static zl_status_t try_watch(channel_t *channel, void *for_room) {
    channel->is_watched = true;
    zl_status_t status = !channel->port.has_fifo && zl_queue_was_sent(&channel->port) ? take_fifo(channel) : ZL_OK;
    return status ? status : zl_bell_watch(&channel->port, for_room);
}

static void *raise_unless_raised(zl_status_t status, channel_t *channel) {
    return PyErr_Occurred() ? NULL : zl_raise(status, channel->port.pool);
}

/* Comes before each look at the queue. A selector's user may never ask for it again, so this is where it is moved from
 * the pipe to the FIFO. */
static zl_status_t attend(channel_t *channel) {
    if (channel->topic && channel->reader_closed) return refuse_closed(), ZL_SYSTEM; /* by another thread, meanwhile */
    zl_status_t status = channel->topic ? zl_topic_attend(&channel->port) : ZL_OK;
    if (!status && channel->selector >= 0 && !(channel->port.watched & ZL_FIFO_WATCHED) &&
        zl_queue_was_sent(&channel->port))
        status = try_watch(channel, NULL);
    zl_queue_reclaim(&channel->port);
    return status;
}

/* Libraries of green threads, such as gevent, replace select.select(), and may do so at any time. */
static bool has_green_threads(void) {
    PyObject *select = PyDict_GetItem(select_names, select_name);
    return select && !PyCFunction_Check(select);
}

/* Waits by the call that the standard queue uses, so that other green threads run whenever they would there. */
static bool give_turns(channel_t *channel, double seconds) {
    PyObject *ready = own_bell(channel) < 0
                          ? PyObject_CallFunction(wait_for_descriptors, "[]d", seconds)
                          : PyObject_CallFunction(wait_for_descriptors, "[i]d", own_bell(channel), seconds);
    Py_XDECREF(ready);
    return ready;
}

static zl_status_t has_message(channel_t *channel, void *Py_UNUSED(nothing)) {
    zl_status_t status = attend(channel);
    if (status || zl_queue_length(&channel->port) || has_unreturned(channel)) return status;
    if (channel->is_watched) zl_bell_mend(&channel->port);
    return ZL_AGAIN;
}

static bool sleep_on_bell(channel_t *channel, double seconds) {
    zl_status_t status = attempt_within(seconds, ZL_READABLE, try_watch, channel, NULL);
    if (status) return raise_unless_raised(status, channel);
    return give_turns(channel, seconds < RECHECK_SECONDS ? seconds : RECHECK_SECONDS);
}

/* `selects` is true for the calls in which the standard queue selects on its pipe: poll(), and get() with a timeout.
 * Only they let green threads run. The others must not, for a forked worker has copies of its parent's green threads,
 * which under the standard queue stay frozen while it waits for work. */
static outcome_t keep_trying(channel_t *channel, zl_event_t event, PyObject *timeout, bool selects, attempt_t *attempt,
                             void *argument) {
    double seconds = timeout == Py_None ? INFINITY : PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred()) return RAISED;
    /* A signal handler that runs in here has nothing to do with our caller's timeout. */
    zl_patience_t before __attribute__((cleanup(restore_patience))) = zl_patience;
    zl_patience.error = NULL;
    /* Even with a message ready, or a loop over a busy queue would starve the other green threads. */
    bool green = selects && has_green_threads();
    if (green && !give_turns(channel, 0)) return RAISED;
    double left_seconds = seconds;
    bool no_writer = false;
    PyObject *waiting __attribute__((cleanup(end_wait))) = NULL; /* one phase, however many sleeps */
    for (uint64_t deadline_ns = 0;;) {
        uint32_t epoch = zl_queue_epoch(&channel->port, event);
        /* Skip a first try that looks hopeless, because it would take the lock from the very process that we wait for.
         * After a wait, always try. */
        bool in_vain = !deadline_ns && !no_writer && seconds > 1e-6 && !channel->topic &&
                       !zl_queue_looks_ready(&channel->port, event);
        zl_status_t status = in_vain ? ZL_AGAIN : attempt_within(left_seconds, event, attempt, channel, argument);
        if (status == ZL_OK) return SUCCEEDED;
        if (status != ZL_AGAIN) {
            raise_unless_raised(status, channel);
            return RAISED;
        }
        if (no_writer) return END_OF_FILE;
        /* The last writer may have put a message between our try and its end, so try once more. */
        if (event == ZL_READABLE && (no_writer = has_no_writer(channel))) continue;
        uint64_t now_ns = zl_now_ns();
        if (!deadline_ns)
            deadline_ns = seconds > 1e9 ? UINT64_MAX : now_ns + (seconds > 0 ? (uint64_t)(seconds * 1e9) : 0);
        if (now_ns >= deadline_ns) return TIMED_OUT;
        if (PyErr_CheckSignals()) return RAISED;
        zl_close_stale_pools(false); /* or an idle server would keep the memory of its last clients */
        if (!waiting) waiting = ZL_TRACE_BEGIN("wait");
        if (zl_hooks.tracer && Py_MakePendingCalls()) return RAISED; /* an error that the tracer has put off */
        /* A put wakes only one of those who sleep on the queue itself, so that must be one who takes the message. */
        if (green || attempt == has_message) {
            if (!sleep_on_bell(channel, (double)(deadline_ns - now_ns) * 1e-9)) return RAISED;
        } else {
            Py_BEGIN_ALLOW_THREADS
            zl_queue_wait(&channel->port, event, epoch, deadline_ns - now_ns);
            Py_END_ALLOW_THREADS
        }
        if (seconds <= 1e9) left_seconds = ((double)deadline_ns - (double)zl_now_ns()) * 1e-9;
        if (PyErr_CheckSignals()) return RAISED;
    }
}

static void start_mail(zl_mail_t *mail, uint32_t *blocks) {
    mail->message = 0;
    mail->count = 0;
    mail->blocks = blocks;
}

/* Finds the place for a message's bytes: the mail itself if they are few, or else a new block, which the mail
 * leases. */
static char *place_message(zl_pool_t *pool, zl_mail_t *mail, uint64_t size_bytes, uint64_t most_short_bytes) {
    if (size_bytes <= most_short_bytes) {
        mail->short_bytes = (uint32_t)size_bytes;
        return mail->bytes;
    }
    zl_lease_t *lease = zl_lease_allocate(pool, size_bytes, ZL_MESSAGE);
    if (!lease) return NULL;
    zl_retain(pool, mail->message = lease->block);
    Py_DECREF(lease);
    return zl_address(pool, mail->message);
}

static zl_status_t try_put(channel_t *channel, void *argument) {
    zl_mail_t *mail = argument;
    zl_status_t (*put)(zl_port_t *, const zl_mail_t *) = channel->is_topic ? zl_topic_publish : zl_queue_put;
    zl_status_t status = put(&channel->port, mail);
    if (status == ZL_OK || status == ZL_AGAIN || status == ZL_GAVE_UP || mail->message) return status;
    /* The pool must grow for the short message, or say why it cannot. */
    char *room = place_message(channel->port.pool, mail, mail->short_bytes, 0);
    if (!room) return ZL_SYSTEM;
    if (mail->message) memcpy(room, mail->bytes, mail->short_bytes);
    return put(&channel->port, mail);
}

/* Puts the mail, or ends its leases if that fails. If it is not `written`, an exception is set already. */
static PyObject *deliver(channel_t *channel, zl_mail_t *mail, bool written, PyObject *timeout) {
    outcome_t outcome = written ? keep_trying(channel, ZL_WRITABLE, timeout, false, try_put, mail) : RAISED;
    if (outcome == SUCCEEDED) return Py_NewRef(Py_True);
    zl_drop_mail(channel->port.pool, mail);
    if (outcome == TIMED_OUT) PyErr_SetNone(zl_hooks.full_error);
    return NULL;
}

/* Queue.put() calls this with its own argument. If its frame and this call have the only two references, the caller
 * passed a temporary. From Python 3.14 a frame may borrow its references, and the count proves nothing. */
static bool is_temporary(PyObject *item) { return Py_Version < 0x030E0000 && Py_REFCNT(item) == 2; }

static void write_number(zl_numbered_t *numbered, zl_pool_t *pool, const zl_mail_t *mail, char *room, size_t at) {
    memcpy(room + at, &numbered->number, sizeof numbered->number);
    numbered->size_bytes = at + sizeof numbered->number;
    for (size_t i = 0; i < mail->count; i++) numbered->size_bytes += zl_size_bytes(pool, mail->blocks[i]);
}

PyObject *zl_put_plain(PyObject *object, PyObject *item, bool temporary, PyObject *timeout, zl_numbered_t *numbered) {
    channel_t *channel = (channel_t *)object;
    /* Too large for a small thread's stack, so one is kept. It is taken while in use, since put() can be re-entered. */
    static zl_plain_t *spare;
    if (is_writer_closed(channel)) return refuse_closed();
    double seconds = timeout == Py_None ? INFINITY : PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred()) return NULL;
    zl_plain_t *plain = spare ? spare : malloc(sizeof *plain);
    if (!plain) return PyErr_NoMemory();
    spare = NULL;
    zl_pool_t *pool = channel->port.pool;
    zl_prefetch(&pool->blocks[channel->port.queue]);
    zl_patience_t *patience = &zl_patience, before = *patience;
    *patience = (zl_patience_t){seconds, zl_hooks.full_error};
    PyObject *end_pickle = ZL_TRACE_BEGIN("pickle");
    int is_plain = zl_plain_read(plain, item, temporary, pool);
    if (end_pickle) zl_trace_end(end_pickle, is_plain);
    PyObject *result = is_plain ? NULL : Py_NewRef(Py_False);
    if (is_plain > 0) {
        uint32_t blocks[ZL_MAIL_BLOCKS];
        zl_mail_t mail;
        start_mail(&mail, blocks);
        size_t size_bytes = zl_plain_bytes(plain);
        char *room = place_message(pool, &mail, size_bytes + (numbered ? sizeof numbered->number : 0), ZL_SHORT_BYTES);
        if (room) zl_plain_write(plain, room, &mail);
        if (room && numbered) write_number(numbered, pool, &mail, room, size_bytes);
        result = deliver(channel, &mail, room, timeout);
        if (result && plain->count) zl_count_with_gil(pool, ZL_TENSORS_SENT, plain->count);
    }
    *patience = before;
    zl_plain_clear(plain);
    free(spare);
    spare = plain;
    return result;
}

static PyObject *put_if_plain(PyObject *channel, PyObject *const *args, Py_ssize_t count) {
    return zl_expect_arguments(count, 2) ? zl_put_plain(channel, args[0], is_temporary(args[0]), args[1], NULL) : NULL;
}

/* Copies the parts of a pickle into the mail. Their buffers stay exported from measuring to copying, so that none can
 * change its size in between. */
bool zl_gather(zl_pool_t *pool, PyObject *parts, zl_mail_t *mail, uint64_t most_short_bytes) {
    Py_ssize_t count = PyList_Size(parts), taken = 0;
    Py_buffer *buffers = count < 0 ? NULL : PyMem_Calloc((size_t)count, sizeof *buffers);
    if (!buffers) return count >= 0 && PyErr_NoMemory();
    uint64_t size_bytes = 0;
    for (; taken < count && !PyObject_GetBuffer(PyList_GetItem(parts, taken), &buffers[taken], PyBUF_ANY_CONTIGUOUS);
         taken++)
        size_bytes += (uint64_t)buffers[taken].len;
    char *room = taken == count ? place_message(pool, mail, size_bytes, most_short_bytes) : NULL;
    for (Py_ssize_t i = 0, at = 0; room && i < count; at += buffers[i++].len)
        ZL_TRACED("copy", zl_copy_without_gil(room + at, buffers[i].buf, (size_t)buffers[i].len));
    while (taken) PyBuffer_Release(&buffers[--taken]);
    PyMem_Free(buffers);
    return room;
}

/* The pickle is a list of parts, or a message of the channel's pool into which they have been gathered. */
static PyObject *put_pickle(channel_t *channel, PyObject *const *args, Py_ssize_t count) {
    if (!zl_expect_arguments(count, 3) || (count = PyList_Size(args[1])) < 0) return NULL;
    if (is_writer_closed(channel)) return refuse_closed();
    zl_pool_t *pool = channel->port.pool;
    zl_mail_t mail;
    start_mail(&mail, PyMem_Calloc((size_t)count, sizeof *mail.blocks));
    if (!mail.blocks) return PyErr_NoMemory();
    zl_lease_t *lease;
    while (mail.count < (size_t)count && (lease = zl_as_lease(PyList_GetItem(args[1], (Py_ssize_t)mail.count))))
        zl_retain(pool, mail.blocks[mail.count++] = lease->block);
    bool written = mail.count == (size_t)count;
    if (written && Py_TYPE(args[0]) == zl_lease_type)
        zl_retain(pool, mail.message = ((zl_lease_t *)args[0])->block);
    else if (written)
        written = zl_gather(pool, args[0], &mail, ZL_SHORT_BYTES);
    PyObject *result = deliver(channel, &mail, written, args[2]);
    PyMem_Free(mail.blocks);
    return result;
}

static zl_status_t try_get(channel_t *channel, void *mail) {
    zl_status_t status = attend(channel);
    return status ? status : zl_queue_get(&channel->port, mail);
}

static PyObject *open_message(zl_pool_t *pool, uint32_t message, zl_blank_t *blank) {
    const char *bytes = zl_address(pool, message);
    uint64_t size_bytes = zl_size_bytes(pool, message);
    if (!size_bytes || (unsigned char)bytes[0] != PICKLE_PROTO) return zl_rebuild(bytes, size_bytes, blank);
    zl_retain(pool, message);
    PyObject *pickle = (PyObject *)zl_lease_adopt(pool, message);
    PyObject *item = pickle ? ZL_CALL(zl_hooks.loads, pickle) : NULL;
    Py_XDECREF(pickle);
    return item;
}

/* Whether the present exception came from a signal handler. If another handler raises while we look, its exception
 * takes the place of the first. */
static bool was_interrupted(void) {
    if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) return true;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    int caused = zl_take_truth(ZL_CALL(handler_caused, error));
    if (caused >= 0) {
        PyErr_Restore(type, error, traceback);
        return caused;
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return true;
}

static bool handler_raises_now(void) { return PyErr_CheckSignals() || (zl_hooks.tracer && Py_MakePendingCalls()); }

static uint64_t generation_of(const channel_t *channel, uint32_t message) {
    return channel->port.pool->blocks[message].generation;
}

/* An item whose unpickling always outlasts the program's alarm would otherwise block the queue for good. */
static bool may_put_back(const channel_t *channel, uint32_t message) {
    return channel->returns < MOST_RETURNS || channel->returned != generation_of(channel, message);
}

static void put_back(channel_t *channel, uint32_t message) {
    uint64_t generation = generation_of(channel, message);
    channel->returns = channel->returned == generation ? channel->returns + 1 : 1;
    channel->returned = generation;
    zl_status_t status = zl_queue_unget(&channel->port, message);
    if (status && !has_unreturned(channel)) {
        zl_retain(channel->port.pool, channel->unreturned = message);
        channel->unreturned_in = getpid();
    }
    if (status != ZL_GAVE_UP) return;
    PyErr_Clear(); /* a second handler has raised while we waited for the lock */
    zl_raise(status, channel->port.pool);
}

/* False, with an exception, if there is no message. */
static bool take(channel_t *channel, PyObject *timeout, bool selects, zl_mail_t *mail) {
    if (channel->reader_closed) return refuse_closed();
    if (has_unreturned(channel)) {
        mail->message = channel->unreturned;
        channel->unreturned = 0;
        return true;
    }
    outcome_t outcome = keep_trying(channel, ZL_READABLE, timeout, selects, try_get, mail);
    if (outcome == TIMED_OUT || outcome == END_OF_FILE)
        PyErr_SetNone(outcome == TIMED_OUT ? zl_hooks.empty_error : PyExc_EOFError);
    return outcome == SUCCEEDED;
}

static bool will_wait(channel_t *channel, PyObject *timeout) {
    bool is_number = PyFloat_CheckExact(timeout) || PyLong_CheckExact(timeout);
    return (timeout == Py_None || (is_number && PyObject_IsTrue(timeout))) &&
           !zl_queue_looks_ready(&channel->port, ZL_READABLE);
}

/* A message that cannot be unpickled is used up, as in the standard queue. But it goes back to the front of the queue
 * if a signal handler raises before we return, since the caller would never see the item. */
static PyObject *get_one(channel_t *channel, PyObject *timeout, bool selects, uint64_t most_opened_bytes) {
    zl_pool_t *pool = channel->port.pool;
    uint32_t blocks[ZL_MAIL_BLOCKS];
    zl_mail_t mail;
    start_mail(&mail, blocks);
    ZL_BLANK(blank);
    if (channel->expects_tensor && will_wait(channel, timeout) && zl_expect_tensor(&blank, &channel->last_view))
        return NULL;
    channel->expects_tensor = false; /* so a reader that polls an idle queue makes one blank, and no more */
    if (!take(channel, timeout, selects, &mail)) return NULL;
    PyObject *item;
    if (zl_size_bytes(pool, mail.message) > most_opened_bytes)
        item = (zl_retain(pool, mail.message), (PyObject *)zl_lease_adopt(pool, mail.message));
    else
        ZL_TRACED("rebuild", item = open_message(pool, mail.message, &blank));
    if ((channel->expects_tensor = blank.was_used)) channel->last_view = blank.view;
    zl_drop_blank(&blank); /* before the look for signals, since torch lets other threads run meanwhile */
    if (may_put_back(channel, mail.message) && (item ? handler_raises_now() : was_interrupted())) {
        put_back(channel, mail.message);
        Py_CLEAR(item);
    }
    zl_drop_mail(pool, &mail);
    return item;
}

/* Takes a message, adds its item to `items`, and keeps a lease on it in `messages`, from where it can be put back. */
static bool add_to_batch(channel_t *channel, PyObject *timeout, bool selects, PyObject *messages, PyObject *items) {
    zl_pool_t *pool = channel->port.pool;
    uint32_t blocks[ZL_MAIL_BLOCKS];
    zl_mail_t mail;
    start_mail(&mail, blocks);
    if (!take(channel, timeout, selects, &mail)) return false;
    zl_retain(pool, mail.message);
    PyObject *message = (PyObject *)zl_lease_adopt(pool, mail.message), *item = NULL;
    if (message && !PyList_Append(messages, message))
        ZL_TRACED("rebuild", item = open_message(pool, mail.message, NULL));
    bool added = item && !PyList_Append(items, item);
    Py_XDECREF(item);
    Py_XDECREF(message);
    zl_drop_mail(pool, &mail);
    return added;
}

static uint32_t message_at(PyObject *messages, Py_ssize_t index) {
    return ((zl_lease_t *)PyList_GetItem(messages, index))->block;
}

/* A failure after the first item only ends the batch. The message that caused it goes back, for the next call to raise
 * its error. If a signal handler raises, they all go back. */
static PyObject *get_many(channel_t *channel, PyObject *timeout, Py_ssize_t most) {
    PyObject *messages = PyList_New(0), *items = PyList_New(0), *no_wait = PyLong_FromLong(0);
    bool going = messages && items && no_wait && add_to_batch(channel, timeout, timeout != Py_None, messages, items);
    while (going && PyList_Size(items) < most && zl_queue_length(&channel->port))
        going = add_to_batch(channel, no_wait, false, messages, items);
    Py_ssize_t taken = messages && items ? PyList_Size(messages) : 0, kept = taken ? PyList_Size(items) : 0;
    if (taken && may_put_back(channel, message_at(messages, 0)) && (going ? handler_raises_now() : was_interrupted())) {
        while (--taken) zl_queue_unget(&channel->port, message_at(messages, taken));
        put_back(channel, message_at(messages, 0));
        kept = 0;
    } else if (kept && !going) {
        if (taken > kept) put_back(channel, message_at(messages, kept));
        PyErr_Clear();
    }
    if (!kept) Py_CLEAR(items);
    Py_XDECREF(messages);
    Py_XDECREF(no_wait);
    return items;
}

/* `channel[timeout]` is an item, and `channel[timeout, most]` a list of them. `channel[:size_bytes]` does not wait, and
 * gives a larger message than that as a Lease, unopened.
 *
 * These are not methods, because Python runs handlers after each call of a C function, when the item would be lost. It
 * runs none after a subscript, nor when one Python function returns to another. */
static PyObject *get(channel_t *channel, PyObject *key) {
    Py_ssize_t start, stop, step;
    PyObject *timeout;
    if (PyTuple_CheckExact(key))
        return PyArg_ParseTuple(key, "On", &timeout, &stop) ? get_many(channel, timeout, stop) : NULL;
    if (!PySlice_Check(key)) return get_one(channel, key, key != Py_None, UINT64_MAX);
    if (PySlice_Unpack(key, &start, &stop, &step) || !(timeout = PyLong_FromLong(0))) return NULL;
    PyObject *item = get_one(channel, timeout, false, (uint64_t)stop);
    Py_DECREF(timeout);
    return item;
}

static PyObject *give_back(channel_t *channel, PyObject *message) {
    if (!zl_as_lease(message)) return NULL;
    put_back(channel, ((zl_lease_t *)message)->block);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static zl_status_t try_claim(channel_t *channel, void *mail) {
    if (has_unreturned(channel)) {
        zl_status_t status = zl_queue_unget(&channel->port, channel->unreturned);
        if (status) return status;
        zl_release(channel->port.pool, channel->unreturned);
        channel->unreturned = 0;
    }
    zl_status_t status = attend(channel);
    return status ? status : zl_queue_claim(&channel->port, mail);
}

/* Unlike get(), this can be a method. If a signal handler makes the caller lose the result, the lease in it ends, and
 * so the claim is abandoned. */
static PyObject *claim(channel_t *channel, PyObject *timeout) {
    if (channel->reader_closed) return refuse_closed();
    uint32_t blocks[ZL_MAIL_BLOCKS];
    zl_mail_t mail;
    start_mail(&mail, blocks);
    outcome_t outcome = keep_trying(channel, ZL_READABLE, timeout, timeout != Py_None, try_claim, &mail);
    if (outcome != SUCCEEDED) {
        if (outcome != RAISED) PyErr_SetNone(outcome == TIMED_OUT ? zl_hooks.empty_error : PyExc_EOFError);
        return NULL;
    }
    zl_pool_t *pool = channel->port.pool;
    PyObject *item, *result = NULL;
    ZL_TRACED("rebuild", item = open_message(pool, mail.message, NULL));
    if (item) {
        zl_retain(pool, mail.message);
        result = Py_BuildValue("NN", zl_lease_adopt(pool, mail.message), item);
    } else if (zl_queue_finish(&channel->port, mail.message, was_interrupted()) == ZL_GAVE_UP) {
        PyErr_Clear(); /* a handler has raised while we waited for the lock */
        zl_raise(ZL_GAVE_UP, pool);
    }
    zl_drop_mail(pool, &mail);
    return result;
}

static PyObject *finish(channel_t *channel, PyObject *const *args, Py_ssize_t count) {
    zl_lease_t *message = zl_expect_arguments(count, 2) ? zl_as_lease(args[0]) : NULL;
    if (!message) return NULL;
    zl_status_t status = zl_queue_finish(&channel->port, message->block, args[1] == Py_True);
    return status && status != ZL_EXPIRED ? zl_raise(status, channel->port.pool) : PyBool_FromLong(!status);
}

/* As on a pipe, end of file counts as something to read. */
static PyObject *poll_for_message(channel_t *channel, PyObject *timeout) {
    if (channel->reader_closed) return refuse_closed();
    outcome_t outcome = keep_trying(channel, ZL_READABLE, timeout, true, has_message, NULL);
    if (outcome != RAISED) return PyBool_FromLong(outcome != TIMED_OUT);
    if (!PyErr_ExceptionMatches(zl_hooks.empty_error) || was_interrupted()) return NULL;
    PyErr_Clear(); /* the time ran out in the wait for the pool's lock */
    Py_RETURN_FALSE;
}

/* Whether a message seems to be there, or comes within microseconds, as a quick server's answer does. */
static PyObject *linger(channel_t *channel, PyObject *Py_UNUSED(none)) {
    uint32_t epoch = zl_queue_epoch(&channel->port, ZL_READABLE);
    return PyBool_FromLong(zl_queue_looks_ready(&channel->port, ZL_READABLE) || zl_queue_linger(&channel->port, epoch));
}

/* The count of unfinished tasks may have come down to 0 and risen again while we slept, which also ends a join. */
static zl_status_t has_finished(channel_t *channel, void *finishes_before) {
    bool finished =
        !zl_queue_unfinished(&channel->port) || zl_queue_finishes(&channel->port) != *(uint32_t *)finishes_before;
    return finished ? ZL_OK : ZL_AGAIN;
}

static PyObject *join(channel_t *channel, PyObject *Py_UNUSED(none)) {
    uint32_t finishes = zl_queue_finishes(&channel->port);
    outcome_t outcome = keep_trying(channel, ZL_FINISHED, Py_None, false, has_finished, &finishes);
    return outcome == RAISED ? NULL : Py_NewRef(Py_None);
}

static zl_status_t has_room(channel_t *channel, void *Py_UNUSED(nothing)) {
    if (channel->is_topic) return zl_topic_check_room(&channel->port);
    return zl_queue_is_full(&channel->port) ? ZL_AGAIN : ZL_OK;
}

static PyObject *wait_for_room(channel_t *channel, PyObject *timeout) {
    outcome_t outcome = keep_trying(channel, ZL_WRITABLE, timeout, false, has_room, NULL);
    if (outcome == TIMED_OUT) PyErr_SetNone(zl_hooks.full_error);
    return outcome == SUCCEEDED ? Py_NewRef(Py_None) : NULL;
}

static PyObject *task_done(channel_t *channel, PyObject *Py_UNUSED(none)) {
    zl_status_t status = zl_queue_task_done(&channel->port);
    return status ? zl_raise(status, channel->port.pool) : Py_NewRef(Py_None);
}

static PyObject *length(channel_t *channel, PyObject *Py_UNUSED(none)) {
    zl_queue_reclaim(&channel->port);
    uint64_t queued = channel->topic ? zl_topic_length(&channel->port) : zl_queue_length(&channel->port);
    return PyLong_FromUnsignedLongLong(queued + has_unreturned(channel));
}

static PyObject *watch(channel_t *channel, PyObject *for_room) {
    if (for_room == Py_True && is_writer_closed(channel)) return refuse_closed();
    zl_status_t status = try_watch(channel, for_room == Py_True ? for_room : NULL);
    if (status) return raise_unless_raised(status, channel);
    return PyLong_FromLong(for_room == Py_True && !channel->port.has_fifo ? channel->port.ringer : own_bell(channel));
}

/* A pipe may have to give way to a FIFO while the program has the descriptor, so that is an epoll over either. */
static PyObject *lasting_bell(channel_t *channel, PyObject *Py_UNUSED(none)) {
    zl_status_t status = channel->topic ? attend(channel) : ZL_OK;
    if (status || (status = try_watch(channel, NULL))) return raise_unless_raised(status, channel);
    if (channel->selector < 0 && channel->port.has_fifo) return PyLong_FromLong(channel->port.fifo);
    if (channel->selector_maker != getpid()) {
        int made = epoll_create1(EPOLL_CLOEXEC), inherited = channel->selector;
        bool failed =
            made < 0 || select_on(made, own_bell(channel)) || (inherited >= 0 && dup3(made, inherited, O_CLOEXEC) < 0);
        if (failed) PyErr_SetFromErrno(PyExc_OSError);
        if (made >= 0 && (failed || inherited >= 0)) close(made);
        if (failed) return NULL;
        if (inherited < 0) channel->selector = made;
        channel->selector_maker = getpid();
    }
    return PyLong_FromLong(channel->selector);
}

static PyObject *note_sent(channel_t *channel, PyObject *Py_UNUSED(none)) {
    zl_status_t status = zl_bell_note_sent(&channel->port);
    if (status || (status = attend(channel))) return raise_unless_raised(status, channel);
    Py_RETURN_NONE;
}

static PyObject *subscribe(channel_t *channel, PyObject *const *args, Py_ssize_t count) {
    zl_lease_t *queue = zl_expect_arguments(count, 2) ? zl_as_lease(args[0]) : NULL;
    if (!queue) return NULL;
    zl_status_t status = zl_topic_subscribe(&channel->port, queue->block, args[1] == Py_True);
    return status ? zl_raise(status, channel->port.pool) : Py_NewRef(Py_None);
}

static PyObject *unsubscribe(channel_t *channel, PyObject *Py_UNUSED(none)) {
    zl_status_t status = zl_topic_leave(&channel->port);
    return status ? zl_raise(status, channel->port.pool) : Py_NewRef(Py_None);
}

static const zl_queue_t *queue_in(const channel_t *channel) { return (zl_queue_t *)channel->lease->address; }

static PyObject *capacity(channel_t *channel, void *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLongLong(queue_in(channel)->capacity);
}

static PyObject *dropped(channel_t *channel, void *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLongLong(ZL_PEEK(queue_in(channel)->dropped)); /* at worst a little early */
}

static PyObject *writer_closed(channel_t *channel, void *Py_UNUSED(nothing)) {
    return PyBool_FromLong(is_writer_closed(channel));
}

static PyObject *has_had_claims(channel_t *channel, void *Py_UNUSED(nothing)) {
    return PyBool_FromLong(ZL_PEEK(channel->port.pool->blocks[channel->port.queue].state) != 0);
}

static void drop_ringer(channel_t *channel) {
    if (channel->port.ringer >= 0) close(channel->port.ringer);
    channel->port.ringer = -1;
}

/* It keeps the GIL, so no other thread can begin to use the old queue, or fork, between the check and the change. */
static PyObject *move_to(channel_t *channel, PyObject *args) {
    zl_lease_t *lease, *old = channel->lease;
    Py_ssize_t idle_references;
    if (!PyArg_ParseTuple(args, "O!n", zl_lease_type, &lease, &idle_references)) return NULL;
    if (Py_REFCNT((PyObject *)channel) > idle_references || channel->is_watched || has_unreturned(channel) ||
        Py_REFCNT((PyObject *)old) > 1 || old->pool->leases[old->block] > 1 ||
        ZL_PEEK(old->pool->blocks[old->block].references) > 1 || zl_queue_length(&channel->port))
        Py_RETURN_FALSE;
    drop_ringer(channel);
    if (channel->port.bell >= 0) close(channel->port.bell);
    if (channel->unreturned) zl_release(old->pool, channel->unreturned); /* the parent's, from before a fork */
    channel->unreturned = 0;
    channel->port = (zl_port_t){.pool = lease->pool, .queue = lease->block, .bell = -1, .ringer = -1};
    channel->lease = (zl_lease_t *)Py_NewRef((PyObject *)lease);
    Py_DECREF(old);
    Py_RETURN_TRUE;
}

static PyObject *close_writer(channel_t *channel, PyObject *Py_UNUSED(none)) {
    drop_ringer(channel);
    Py_RETURN_NONE;
}

static void end_keeper(PyObject *keeper) {
    channel_t *channel = PyCapsule_GetPointer(keeper, NULL);
    drop_ringer(channel);
    Py_DECREF(channel);
}

static PyObject *writer_keeper(channel_t *channel, PyObject *Py_UNUSED(none)) {
    PyObject *keeper = PyCapsule_New(channel, NULL, end_keeper);
    if (keeper) Py_INCREF((PyObject *)channel);
    return keeper;
}

static PyObject *bind_functions(PyObject *Py_UNUSED(nothing), PyObject *args) {
    PyObject *caused, *wait, *names, *opener;
    if (!PyArg_ParseTuple(args, "OOO!O", &caused, &wait, &PyDict_Type, &names, &opener)) return NULL;
    if (!select_name && !(select_name = PyUnicode_InternFromString("select"))) return NULL;
    handler_caused = Py_NewRef(caused);
    wait_for_descriptors = Py_NewRef(wait);
    select_names = Py_NewRef(names);
    open_fifo = Py_NewRef(opener);
    Py_RETURN_NONE;
}

static PyObject *channel_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    zl_lease_t *lease;
    int bell, ringer;
    PyObject *topic = NULL;
    if (!PyArg_ParseTuple(args, "O!ii|O!", zl_lease_type, &lease, &bell, &ringer, zl_lease_type, &topic)) return NULL;
    channel_t *channel = (channel_t *)PyType_GenericAlloc(type, 0);
    if (!channel) return NULL;
    channel->lease = (zl_lease_t *)Py_NewRef((PyObject *)lease);
    channel->topic = Py_XNewRef(topic);
    channel->is_topic = lease->pool->blocks[lease->block].kind == ZL_TOPIC;
    channel->selector = -1;
    channel->port = (zl_port_t){.pool = lease->pool, .queue = lease->block, .bell = bell, .ringer = ringer};
    return (PyObject *)channel;
}

static void channel_dealloc(channel_t *channel) {
    PyTypeObject *type = Py_TYPE((PyObject *)channel);
    drop_ringer(channel);
    if (channel->port.bell >= 0) close(channel->port.bell);
    if (channel->selector >= 0) close(channel->selector);
    if (channel->port.has_fifo) close(channel->port.fifo);
    Py_XDECREF(channel->fifo_keeper);
    if (channel->unreturned) zl_release(channel->port.pool, channel->unreturned);
    Py_DECREF(channel->lease);
    Py_XDECREF(channel->topic);
    PyObject_Free(channel);
    Py_DECREF(type);
}

zl_port_t *zl_port_of(PyObject *channel) {
    if (Py_TYPE(channel) == (PyTypeObject *)channel_type) return &((channel_t *)channel)->port;
    PyErr_SetString(PyExc_TypeError, "a Channel is needed");
    return NULL;
}

static PyObject *new_queue(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *bound;
    unsigned long long address = 0;
    int kind = ZL_QUEUE;
    if (!PyArg_ParseTuple(args, "O|Ki", &bound, &address, &kind)) return NULL;
    uint64_t items = bound == Py_None ? UINT64_MAX : PyLong_AsUnsignedLongLong(bound);
    if (PyErr_Occurred()) return NULL;
    zl_pool_t *pool = address ? (zl_pool_t *)(uintptr_t)address : zl_home();
    zl_lease_t *lease = zl_lease_allocate(pool, sizeof(zl_queue_t), (zl_kind_t)kind);
    if (lease) zl_queue_init(lease->pool, lease->block, items);
    return (PyObject *)lease;
}

int zl_install_channels(PyObject *module) {
    static PyMemberDef members[] = {
        {"lease", T_OBJECT, offsetof(channel_t, lease), READONLY, NULL},
        {"bell", T_INT, offsetof(channel_t, port.bell), READONLY, NULL},
        {"ringer", T_INT, offsetof(channel_t, port.ringer), 0, NULL},
        {"reader_closed", T_BOOL, offsetof(channel_t, reader_closed), 0, NULL},
        {"is_watched", T_BOOL, offsetof(channel_t, is_watched), READONLY, NULL},
        {0},
    };
    static PyGetSetDef properties[] = {
        {"capacity", (getter)capacity, NULL, NULL, NULL},
        {"writer_closed", (getter)writer_closed, NULL, NULL, NULL},
        {"dropped", (getter)dropped, NULL, NULL, NULL},
        {"has_had_claims", (getter)has_had_claims, NULL, NULL, NULL},
        {0},
    };
    static PyMethodDef methods[] = {
        {"put_if_plain", ZL_FAST(put_if_plain)},
        {"put_pickle", ZL_FAST(put_pickle)},
        {"wait_for_room", (PyCFunction)wait_for_room, METH_O, NULL},
        {"claim", (PyCFunction)claim, METH_O, NULL},
        {"finish", ZL_FAST(finish)},
        {"poll", (PyCFunction)poll_for_message, METH_O, NULL},
        {"linger", (PyCFunction)linger, METH_NOARGS, NULL},
        {"join", (PyCFunction)join, METH_NOARGS, NULL},
        {"task_done", (PyCFunction)task_done, METH_NOARGS, NULL},
        {"length", (PyCFunction)length, METH_NOARGS, NULL},
        {"give_back", (PyCFunction)give_back, METH_O, NULL},
        {"watch", (PyCFunction)watch, METH_O, NULL},
        {"lasting_bell", (PyCFunction)lasting_bell, METH_NOARGS, NULL},
        {"note_sent", (PyCFunction)note_sent, METH_NOARGS, NULL},
        {"move_to", (PyCFunction)move_to, METH_VARARGS, NULL},
        {"subscribe", ZL_FAST(subscribe)},
        {"unsubscribe", (PyCFunction)unsubscribe, METH_NOARGS, NULL},
        {"close_writer", (PyCFunction)close_writer, METH_NOARGS, NULL},
        {"writer_keeper", (PyCFunction)writer_keeper, METH_NOARGS, NULL},
        {"bind", bind_functions, METH_VARARGS | METH_STATIC, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, channel_new},
        {Py_tp_dealloc, channel_dealloc},
        {Py_tp_members, members},
        {Py_tp_methods, methods},
        {Py_mp_subscript, get},
        {Py_tp_getset, properties},
        {0},
    };
    static PyType_Spec spec = {"zerolink_mp._native.Channel", sizeof(channel_t), 0, Py_TPFLAGS_DEFAULT, slots};
    static PyMethodDef functions[] = {{"new_queue", new_queue, METH_VARARGS, NULL}, {0}};
    PyObject *type = PyType_FromSpec(&spec);
    int failed = !type || PyModule_AddType(module, (PyTypeObject *)type) || PyModule_AddFunctions(module, functions);
    channel_type = type;
    return failed;
}
