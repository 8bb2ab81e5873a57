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

/* 1 if the header could be seen without taking it, or 0. */
static int peek_header(int fd, uint32_t *header) {
    ssize_t got;
    do {
        Py_BEGIN_ALLOW_THREADS
        got = recv(fd, header, sizeof *header, MSG_PEEK);
        Py_END_ALLOW_THREADS
        if (got >= 0 || errno == ENOTSOCK) return got == sizeof *header;
    } while (was_only_interrupted());
    return -1;
}

/* On a socket the header is taken together with the body, so a reader that is killed leaves no half frame behind. */
static PyObject *read_frame(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd, is_socket, most_bytes;
    if (!PyArg_ParseTuple(args, "ipi", &fd, &is_socket, &most_bytes)) return NULL;
    uint32_t header;
    int peeked = is_socket ? peek_header(fd, &header) : 0;
    struct iovec parts[2] = {{&header, sizeof header}, {&header, 0}};
    if (peeked < 0 || (!peeked && !read_fully(fd, parts))) return NULL;
    int32_t size_bytes = (int32_t)ntohl(header);
    if (size_bytes < 0 || size_bytes > most_bytes) return read_fully(fd, parts) ? PyLong_FromLong(size_bytes) : NULL;
    PyObject *body = PyBytes_FromStringAndSize(NULL, size_bytes);
    if (body) parts[1] = (struct iovec){PyBytes_AsString(body), (size_t)size_bytes};
    if (body && !read_fully(fd, parts)) Py_CLEAR(body);
    return body;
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

static PyObject *unread_bytes(PyObject *Py_UNUSED(module), PyObject *object) {
    zl_lease_t *owner = zl_as_lease(object);
    if (!owner) return NULL;
    zl_pool_t *pool = owner->pool;
    zl_status_t status = zl_lock(pool);
    if (status) return zl_raise(status, pool);
    uint64_t size_bytes = 0;
    ZL_FOR_EACH_TICKET (pool, owner->block, ticket) {
        const zl_block_t *block = &pool->blocks[pool->tickets[ticket].block];
        if (block->kind == ZL_MESSAGE) size_bytes += block->size_bytes;
    }
    zl_unlock(pool);
    return PyLong_FromUnsignedLongLong(size_bytes);
}

/* Order: a writer adds its tickets and then looks at the state. So either it sees the seal, or this sees them. */
static PyObject *seal_scope(PyObject *Py_UNUSED(module), PyObject *object) {
    zl_lease_t *scope = zl_as_lease(object);
    if (!scope) return NULL;
    zl_status_t status = zl_lock(scope->pool);
    if (status) return zl_raise(status, scope->pool);
    zl_block_t *block = &scope->pool->blocks[scope->block];
    ZL_SET(scope->pool, block->state, ZL_SEALED);
    bool has_tickets = block->first;
    zl_unlock(scope->pool);
    return PyBool_FromLong(has_tickets);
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
        {"unread_bytes", unread_bytes, METH_O, NULL},
        {"seal_scope", seal_scope, METH_O, NULL},
        {"is_sealed", is_sealed, METH_O, NULL},
        {"move_to_outbox", move_to_outbox, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
