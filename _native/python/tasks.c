/* The calls by which a process pool uses its two queues. A task and its result are pickles that end with the task's
 * number, which can therefore be read even if the pickle cannot be loaded. zerolink_mp/_native.pyi describes each. */
#include "python/glue.h"

static uint64_t number_of(const zl_pool_t *pool, uint32_t message) {
    uint64_t number;
    ZL_ASSERT(zl_size_bytes(pool, message) > sizeof number);
    memcpy(&number, zl_address(pool, message) + zl_size_bytes(pool, message) - sizeof number, sizeof number);
    return number;
}

/* Takes over a lease on the message. */
static PyObject *with_number(zl_pool_t *pool, uint32_t message) {
    unsigned long long number = number_of(pool, message);
    return Py_BuildValue("KN", number, zl_lease_adopt(pool, message));
}

static PyObject *put_numbered(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!zl_expect_arguments(count, 3) || !zl_port_of(args[0])) return NULL;
    zl_numbered_t numbered = {.number = PyLong_AsUnsignedLongLong(args[1])};
    if (PyErr_Occurred() || zl_take_truth(zl_put_plain(args[0], args[2], false, Py_None, &numbered)) < 0) return NULL;
    return PyLong_FromUnsignedLongLong(numbered.size_bytes);
}

/* The first wait has a time limit, since a signal that comes while it spins does not end the sleep that follows. */
static PyObject *take_numbered(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_port_t *port = zl_expect_arguments(count, 2) ? zl_port_of(args[0]) : NULL;
    if (!port) return NULL;
    /* Loading the pickle maps the blocks that it mentions, so one that does not fit here fails only its own task. */
    zl_mail_t mail;
    mail.blocks = NULL;
    for (uint64_t waits = 0, last_epoch = 0;; waits++) {
        uint32_t epoch = zl_queue_epoch(port, ZL_READABLE);
        if (port->roused && atomic_exchange(&port->roused, false)) Py_RETURN_NONE;
        zl_status_t status = args[1] == Py_True ? zl_queue_claim(port, &mail) : zl_queue_get(port, &mail);
        if (status == ZL_OK) break;
        if (status != ZL_AGAIN) return zl_raise(status, port->pool);
        if (PyErr_CheckSignals()) return NULL;
        Py_BEGIN_ALLOW_THREADS
        if (waits && epoch == last_epoch)
            zl_queue_sleep(port, epoch);
        else
            zl_queue_wait(port, ZL_READABLE, epoch, UINT64_MAX);
        Py_END_ALLOW_THREADS
        last_epoch = epoch;
    }
    return with_number(port->pool, mail.message);
}

static PyObject *wait_for_length(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_port_t *port = zl_expect_arguments(count, 2) ? zl_port_of(args[0]) : NULL;
    uint64_t most = port ? PyLong_AsUnsignedLongLong(args[1]) : 0;
    if (PyErr_Occurred()) return NULL;
    for (uint32_t epoch; epoch = zl_queue_epoch(port, ZL_WRITABLE), zl_queue_length(port) > most;) {
        Py_BEGIN_ALLOW_THREADS
        zl_queue_wait(port, ZL_WRITABLE, epoch, UINT64_MAX);
        Py_END_ALLOW_THREADS
        if (PyErr_CheckSignals()) return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *rouse(PyObject *Py_UNUSED(module), PyObject *channel) {
    zl_port_t *port = zl_port_of(channel);
    if (port) zl_queue_rouse(port);
    return port ? Py_NewRef(Py_None) : NULL;
}

static PyObject *seize(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *channel;
    int pid;
    unsigned long long least_age_ns;
    zl_port_t *port = PyArg_ParseTuple(args, "OiK", &channel, &pid, &least_age_ns) ? zl_port_of(channel) : NULL;
    if (!port) return NULL;
    zl_seized_t seized = {0};
    zl_status_t status = zl_queue_seize(port, pid, least_age_ns, &seized);
    if (status && status != ZL_AGAIN) return zl_raise(status, port->pool);
    PyObject *task = status ? Py_NewRef(Py_None) : with_number(port->pool, seized.message);
    return Py_BuildValue("NiK", task, seized.pid, (unsigned long long)seized.age_ns);
}

static PyObject *unget(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_port_t *port = zl_expect_arguments(count, 2) ? zl_port_of(args[0]) : NULL;
    zl_lease_t *message = port ? zl_as_lease(args[1]) : NULL;
    if (!message) return NULL;
    zl_status_t status = zl_queue_unget(port, message->block);
    return status ? zl_raise(status, port->pool) : Py_NewRef(Py_None);
}

static PyObject *discard_unread(PyObject *Py_UNUSED(module), PyObject *channel) {
    zl_port_t *port = zl_port_of(channel);
    if (!port) return NULL;
    zl_status_t status = zl_queue_clear(port);
    return status ? zl_raise(status, port->pool) : Py_NewRef(Py_None);
}

int zl_install_tasks(PyObject *module) {
    static PyMethodDef functions[] = {
        {"put_numbered", ZL_FAST(put_numbered)},
        {"take_numbered", ZL_FAST(take_numbered)},
        {"wait_for_length", ZL_FAST(wait_for_length)},
        {"rouse", rouse, METH_O, NULL},
        {"seize", seize, METH_VARARGS, NULL},
        {"unget", ZL_FAST(unget)},
        {"discard_unread", discard_unread, METH_O, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
