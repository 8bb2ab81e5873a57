/* What a Pipe and a SimpleQueue need beside a Channel: reading a frame, making a message block, and measuring and
 * handing on what is unread. A frame is the standard library's: its length in four bytes, and then its body. */
#include "python/glue.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/uio.h>

/* After a call that has failed. If it need not be made again, an exception is set. */
static bool was_only_interrupted(void) {
    if (errno == EINTR) return !PyErr_CheckSignals();
    PyErr_SetFromErrno(PyExc_OSError);
    return false;
}

/* Fills two buffers, in one system call if their bytes have come. Raises as the standard Connection does. */
static bool read_fully(int fd, struct iovec parts[2]) {
    for (bool begun = false; parts[0].iov_len + parts[1].iov_len;) {
        ssize_t got;
        Py_BEGIN_ALLOW_THREADS
        got = readv(fd, parts, 2);
        Py_END_ALLOW_THREADS
        if (got < 0 && was_only_interrupted()) continue;
        if (!got && begun) PyErr_SetString(PyExc_OSError, "got end of file during message");
        if (!got && !begun) PyErr_SetNone(PyExc_EOFError);
        if (got <= 0) return false;
        begun = true;
        for (struct iovec *part = parts; part < parts + 2; part++) {
            size_t taken = zl_min((size_t)got, part->iov_len);
            *part = (struct iovec){(char *)part->iov_base + taken, part->iov_len - taken};
            got -= (ssize_t)taken;
        }
    }
    return true;
}

static bool is_short(uint32_t header, int most_bytes) { return ntohl(header) <= (uint32_t)most_bytes; }

static PyObject *number_in(uint32_t header) { return PyLong_FromLong((int32_t)ntohl(header)); }

/* The header is only peeked at, and then taken with the body. So a reader that is killed leaves no half frame. */
static PyObject *read_socket(int fd, int most_bytes) {
    uint32_t header;
    ssize_t peeked;
    do {
        Py_BEGIN_ALLOW_THREADS
        peeked = recv(fd, &header, sizeof header, MSG_PEEK);
        Py_END_ALLOW_THREADS
    } while (peeked < 0 && errno != ENOTSOCK && was_only_interrupted());
    struct iovec parts[2] = {{&header, sizeof header}, {&header, 0}};
    if (PyErr_Occurred() || (peeked != sizeof header && !read_fully(fd, parts))) return NULL;
    if (!is_short(header, most_bytes)) return read_fully(fd, parts) ? number_in(header) : NULL;
    PyObject *body = PyBytes_FromStringAndSize(NULL, ntohl(header));
    if (body) parts[1] = (struct iovec){PyBytes_AsString(body), ntohl(header)};
    if (body && !read_fully(fd, parts)) Py_CLEAR(body);
    return body;
}

/* A FIFO cannot be peeked at. So the kernel is made to write the header, and then the body's first byte, where the next
 * reader will find them. That one goes on with a frame of which only the header was taken. */
static PyObject *read_fifo(int fd, int most_bytes, volatile zl_bookmark_t *bookmark) {
    struct iovec parts[2] = {{(void *)&bookmark->header, sizeof bookmark->header}, {parts, 0}};
    uint32_t header = bookmark->header;
    if (!header || bookmark->first_byte != ZL_NO_BYTE_YET) {
        bookmark->header = 0;
        bookmark->first_byte = ZL_NO_BYTE_YET;
        bool has_header = read_fully(fd, parts);
        header = bookmark->header;
        if (!has_header) bookmark->header = 0;
        if (!has_header) return NULL;
    }
    bool is_long = !is_short(header, most_bytes);
    PyObject *result = is_long ? number_in(header) : PyBytes_FromStringAndSize(NULL, ntohl(header));
    if (result && header && !is_long) {
        char *body = PyBytes_AsString(result);
        parts[0] = (struct iovec){(void *)&bookmark->first_byte, 1};
        parts[1] = (struct iovec){body + 1, ntohl(header) - 1};
        if (read_fully(fd, parts))
            body[0] = (char)bookmark->first_byte;
        else
            Py_CLEAR(result);
    }
    if (result) bookmark->header = 0;
    return result;
}

static PyObject *read_frame(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd, most_bytes;
    PyObject *scope;
    if (!PyArg_ParseTuple(args, "iiO", &fd, &most_bytes, &scope)) return NULL;
    zl_lease_t *lease = scope == Py_None ? NULL : zl_as_lease(scope);
    if (scope != Py_None && !lease) return NULL;
    return lease ? read_fifo(fd, most_bytes, (zl_bookmark_t *)lease->address) : read_socket(fd, most_bytes);
}

static PyObject *sleep_unless_broken(PyObject *Py_UNUSED(module), PyObject *args) {
    struct pollfd end = {0};
    struct timespec time = {0};
    if (!PyArg_ParseTuple(args, "il", &end.fd, &time.tv_nsec)) return NULL;
    int ready;
    Py_BEGIN_ALLOW_THREADS
    ready = ppoll(&end, 1, &time, NULL);
    Py_END_ALLOW_THREADS
    if (ready > 0) errno = end.revents & POLLNVAL ? EBADF : EPIPE;
    return !ready || was_only_interrupted() ? Py_NewRef(Py_None) : NULL;
}

static PyObject *new_message(PyObject *Py_UNUSED(module), PyObject *args) {
    zl_lease_t *neighbour;
    PyObject *parts;
    if (!PyArg_ParseTuple(args, "O!O!", zl_lease_type, &neighbour, &PyList_Type, &parts)) return NULL;
    zl_mail_t mail = {0};
    if (!zl_gather(neighbour->pool, parts, &mail, 0)) return NULL;
    return mail.message ? (PyObject *)zl_lease_adopt(neighbour->pool, mail.message)
                        : PyErr_Format(PyExc_ValueError, "a message cannot be empty");
}

static PyObject *unread_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    zl_lease_t *owner;
    unsigned long long first_tensor_bytes = 0, other_tensor_bytes = 0;
    if (!PyArg_ParseTuple(args, "O!|KK", zl_lease_type, &owner, &first_tensor_bytes, &other_tensor_bytes)) return NULL;
    zl_pool_t *pool = owner->pool;
    zl_status_t status = zl_lock(pool);
    if (status) return zl_raise(status, pool);
    uint64_t size_bytes = 0;
    ZL_FOR_EACH_TICKET (pool, owner->block, ticket) {
        uint32_t index = pool->tickets[ticket].block;
        const zl_block_t *message = &pool->blocks[index];
        size_bytes += message->kind == ZL_MESSAGE ? message->size_bytes : other_tensor_bytes;
        if (message->kind != ZL_MESSAGE) continue;
        ZL_FOR_EACH_TICKET (pool, index, kept)
            size_bytes += kept == message->first ? first_tensor_bytes : other_tensor_bytes;
    }
    zl_unlock(pool);
    return PyLong_FromUnsignedLongLong(size_bytes);
}

/* Turns a scope into the like of a dead member's outbox, which lasts until it is empty or the grace time is over.
 * Order: a writer adds its tickets and then looks at the state. So either this sees them, or it seals again. */
static PyObject *seal_scope(PyObject *Py_UNUSED(module), PyObject *object) {
    zl_lease_t *scope = zl_as_lease(object);
    if (!scope) return NULL;
    zl_pool_t *pool = scope->pool;
    zl_status_t status = zl_lock(pool);
    if (status) return zl_raise(status, pool);
    zl_block_t *block = &pool->blocks[scope->block];
    ZL_SET(pool, block->state, ZL_SEALED);
    uint32_t ticket = block->first ? zl_new_ticket(pool, scope->block, ZL_ROOT, false) : 0;
    if (ticket) ZL_SET(pool, pool->tickets[ticket].orphaned_ns, zl_now_ns());
    zl_unlock(pool);
    Py_RETURN_NONE;
}

static PyObject *unseal_scope(PyObject *Py_UNUSED(module), PyObject *object) {
    zl_lease_t *scope = zl_as_lease(object);
    if (!scope) return NULL;
    zl_pool_t *pool = scope->pool;
    zl_status_t status = zl_lock(pool);
    if (status) return zl_raise(status, pool);
    ZL_SET(pool, pool->blocks[scope->block].state, 0);
    zl_unlock(pool);
    Py_RETURN_NONE;
}

static PyObject *is_sealed(PyObject *Py_UNUSED(module), PyObject *object) {
    zl_lease_t *scope = zl_as_lease(object);
    return scope ? PyBool_FromLong(ZL_PEEK(scope->pool->blocks[scope->block].state) == ZL_SEALED) : NULL;
}

/* If `bytes` start with a handle whose ticket is in the scope, makes it one whose ticket is in our outbox. */
static zl_status_t move_handle(zl_lease_t *scope, char *bytes, size_t left_bytes) {
    zl_pool_t *pool = scope->pool;
    zl_handle_t handle;
    memcpy(&handle, bytes, sizeof handle);
    size_t size_bytes = sizeof handle + handle.extra_bytes;
    if (size_bytes > left_bytes || zl_handle_read(bytes, size_bytes, &handle)) return ZL_OK;
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    const zl_ticket_t *ticket = &pool->tickets[handle.ticket < pool->header->tickets_end ? handle.ticket : 0];
    bool is_ours = ticket->block && ticket->owner == scope->block && ticket->serial == handle.ticket_serial;
    zl_kind_t kind = is_ours ? (zl_kind_t)pool->blocks[ticket->block].kind : ZL_DATA;
    zl_unlock(pool);
    if (!is_ours || (status = zl_claim(pool, &handle, kind))) return status;
    uint32_t block = handle.block, extra_bytes = handle.extra_bytes;
    char *moved = malloc(size_bytes);
    if (!(status = moved ? zl_offer(pool, block, 0, &handle) : ZL_SYSTEM)) {
        zl_handle_write(&handle, bytes + sizeof handle, extra_bytes, moved);
        memcpy(bytes, moved, size_bytes);
    }
    free(moved);
    zl_release(pool, block);
    return status;
}

static PyObject *move_to_outbox(PyObject *Py_UNUSED(module), PyObject *args) {
    zl_lease_t *scope;
    PyObject *given, *copy = NULL;
    if (!PyArg_ParseTuple(args, "O!S", zl_lease_type, &scope, &given)) return NULL;
    const char *bytes = PyBytes_AsString(given), *found;
    size_t size_bytes = (size_t)PyBytes_Size(given);
    uint64_t id = zl_id(scope->pool);
    /* Each handle has the pool's id at the same place. */
    for (size_t at = 0; at + sizeof(zl_handle_t) <= size_bytes && ZL_PEEK(scope->pool->blocks[scope->block].first);
         at++) {
        const char *from = bytes + at + offsetof(zl_handle_t, pool_id);
        if (!(found = memmem(from, size_bytes - at - sizeof(zl_handle_t) + sizeof id, &id, sizeof id))) break;
        at += (size_t)(found - from);
        if (!copy && !(copy = PyBytes_FromStringAndSize(bytes, (Py_ssize_t)size_bytes))) return NULL;
        zl_status_t status = move_handle(scope, PyBytes_AsString(copy) + at, size_bytes - at);
        if (status) {
            Py_DECREF(copy);
            return zl_raise(status, scope->pool);
        }
    }
    return copy ? copy : Py_NewRef(given);
}

int zl_install_pipes(PyObject *module) {
    static PyMethodDef functions[] = {
        {"read_frame", read_frame, METH_VARARGS, NULL},
        {"sleep_unless_broken", sleep_unless_broken, METH_VARARGS, NULL},
        {"new_message", new_message, METH_VARARGS, NULL},
        {"unread_bytes", unread_bytes, METH_VARARGS, NULL},
        {"seal_scope", seal_scope, METH_O, NULL},
        {"unseal_scope", unseal_scope, METH_O, NULL},
        {"is_sealed", is_sealed, METH_O, NULL},
        {"move_to_outbox", move_to_outbox, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
