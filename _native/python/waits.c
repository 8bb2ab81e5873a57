/* The Flag type, which is an event, and the Waiter type, from which Python makes conditions and barriers. */
#include "python/glue.h"

#include <structmember.h>

typedef struct flag {
    PyObject_HEAD
    PyObject *lease;
    zl_sync_t *sync;
} flag_t;

typedef struct watch {
    zl_sync_t *flag;
    uint64_t changes;
} watch_t;

/* Any change means that the flag has been set, even if it is clear again by now. */
static bool watch_flag(void *subject, uint64_t sleep_ns, bool Py_UNUSED(suspicious)) {
    watch_t *watch = subject;
    zl_sync_sleep(watch->flag, watch->changes, sleep_ns);
    return watch->flag->value != watch->changes;
}

static PyObject *flag_wait(flag_t *flag, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    static const char *const names[] = {"timeout", NULL};
    PyObject *timeout = Py_None;
    double seconds;
    if (!zl_read_arguments(args, count, keywords, names, &timeout)) return NULL;
    watch_t watch = {flag->sync, flag->sync->value};
    if (watch.changes % 2) Py_RETURN_TRUE;
    int was_set = zl_read_timeout(timeout, &seconds) ? zl_wait_in_spells(watch_flag, &watch, seconds) : -1;
    return was_set < 0 ? NULL : PyBool_FromLong(was_set);
}

static PyObject *flag_is_set(flag_t *flag, PyObject *Py_UNUSED(none)) { return PyBool_FromLong(flag->sync->value % 2); }

static PyObject *flag_set(flag_t *flag, PyObject *Py_UNUSED(none)) {
    zl_flag_change(flag->sync, true);
    Py_RETURN_NONE;
}

static PyObject *flag_clear(flag_t *flag, PyObject *Py_UNUSED(none)) {
    zl_flag_change(flag->sync, false);
    Py_RETURN_NONE;
}

static PyObject *flag_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *lease;
    zl_sync_t *sync = PyArg_ParseTuple(args, "O", &lease) ? zl_sync_of(lease) : NULL;
    flag_t *flag = sync ? (flag_t *)PyType_GenericAlloc(type, 0) : NULL;
    if (!flag) return NULL;
    flag->lease = Py_NewRef(lease);
    flag->sync = sync;
    return (PyObject *)flag;
}

static void flag_dealloc(flag_t *flag) {
    PyTypeObject *type = Py_TYPE((PyObject *)flag);
    Py_DECREF(flag->lease);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(flag);
    Py_DECREF(type);
}

/* Only the thread that made a waiter may use it. */
typedef struct waiter {
    PyObject_HEAD
    zl_lease_t *line;
    uint32_t block; /* 0 once it has left */
} waiter_t;

static zl_verdict_t verdict_after(waiter_t *waiter, uint64_t sleep_ns) {
    return waiter->block ? zl_waiter_sleep(waiter->line->pool, waiter->block, sleep_ns) : ZL_LEFT;
}

static bool await_verdict(void *subject, uint64_t sleep_ns, bool suspicious) {
    waiter_t *waiter = subject;
    if (suspicious) zl_line_patrol(waiter->line->pool, waiter->line->block);
    return verdict_after(waiter, sleep_ns) != ZL_WAITING;
}

static PyObject *waiter_wait(waiter_t *waiter, PyObject *timeout) {
    double seconds;
    if (!zl_read_timeout(timeout, &seconds) || zl_wait_in_spells(await_verdict, waiter, seconds) < 0) return NULL;
    return PyLong_FromLong(verdict_after(waiter, 0));
}

static PyObject *waiter_withdraw(waiter_t *waiter, PyObject *Py_UNUSED(none)) {
    return PyLong_FromLong(waiter->block ? zl_waiter_withdraw(waiter->line->pool, waiter->block) : ZL_LEFT);
}

static void leave_line(waiter_t *waiter) {
    if (waiter->block) zl_line_leave(waiter->line->pool, waiter->block);
    waiter->block = 0;
}

static PyObject *waiter_leave(waiter_t *waiter, PyObject *Py_UNUSED(none)) {
    leave_line(waiter);
    Py_RETURN_NONE;
}

static void waiter_dealloc(waiter_t *waiter) {
    PyTypeObject *type = Py_TYPE((PyObject *)waiter);
    leave_line(waiter);
    Py_DECREF(waiter->line);
    PyObject_Free(waiter);
    Py_DECREF(type);
}

static int as_line(PyObject *object, zl_lease_t **line) {
    *line = (zl_lease_t *)object;
    return zl_sync_of(object) != NULL;
}

static PyObject *waiter_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    zl_lease_t *line;
    waiter_t *waiter = PyArg_ParseTuple(args, "O&", as_line, &line) ? (waiter_t *)PyType_GenericAlloc(type, 0) : NULL;
    if (!waiter) return NULL;
    waiter->line = (zl_lease_t *)Py_NewRef((PyObject *)line);
    uint32_t block;
    zl_status_t status = zl_line_join(line->pool, line->block, &block);
    if (status) {
        zl_raise(status, line->pool);
        Py_DECREF(waiter);
        return NULL;
    }
    waiter->block = block;
    return (PyObject *)waiter;
}

static PyObject *wake_waiters(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_lease_t *line;
    if (!zl_expect_arguments(count, 3) || !as_line(args[0], &line)) return NULL;
    double wanted = PyFloat_AsDouble(args[1]);
    long verdict = PyErr_Occurred() ? 0 : PyLong_AsLong(args[2]);
    if (PyErr_Occurred()) return NULL;
    uint64_t most = wanted > UINT32_MAX ? UINT32_MAX : wanted > 0 ? (uint64_t)wanted : 0;
    zl_status_t status = zl_line_wake(line->pool, line->block, most, (zl_verdict_t)verdict);
    return status ? zl_raise(status, line->pool) : Py_NewRef(Py_None);
}

static PyObject *count_waiters(PyObject *Py_UNUSED(module), PyObject *args) {
    zl_lease_t *line;
    int look_for_dead;
    uint64_t waiting, dead = 0;
    if (!PyArg_ParseTuple(args, "O&p", as_line, &line, &look_for_dead)) return NULL;
    zl_status_t status = zl_line_count(line->pool, line->block, &waiting, look_for_dead ? &dead : NULL);
    if (status) return zl_raise(status, line->pool);
    return Py_BuildValue("KK", (unsigned long long)waiting, (unsigned long long)dead);
}

int zl_install_waits(PyObject *module) {
    static PyMemberDef flag_members[] = {{"_lease", T_OBJECT, offsetof(flag_t, lease), READONLY, NULL}, {0}};
    static PyMethodDef flag_methods[] = {
        {"is_set", (PyCFunction)flag_is_set, METH_NOARGS, "is_set($self)\n--\n\n"},
        {"set", (PyCFunction)flag_set, METH_NOARGS, "set($self)\n--\n\n"},
        {"clear", (PyCFunction)flag_clear, METH_NOARGS, "clear($self)\n--\n\n"},
        {"wait", ZL_KEYWORDS(flag_wait), "wait($self, timeout=None)\n--\n\n"},
        {0},
    };
    static PyType_Slot flag_slots[] = {
        {Py_tp_new, flag_new},
        {Py_tp_dealloc, flag_dealloc},
        {Py_tp_members, flag_members},
        {Py_tp_methods, flag_methods},
        {0},
    };
    static PyType_Spec flag = {"zerolink_mp._native.Flag", sizeof(flag_t), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                               flag_slots};
    static PyMethodDef waiter_methods[] = {
        {"wait", (PyCFunction)waiter_wait, METH_O, NULL},
        {"withdraw", (PyCFunction)waiter_withdraw, METH_NOARGS, NULL},
        {"leave", (PyCFunction)waiter_leave, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot waiter_slots[] = {
        {Py_tp_new, waiter_new},
        {Py_tp_dealloc, waiter_dealloc},
        {Py_tp_methods, waiter_methods},
        {0},
    };
    static PyType_Spec waiter = {"zerolink_mp._native.Waiter", sizeof(waiter_t), 0, Py_TPFLAGS_DEFAULT, waiter_slots};
    static PyMethodDef functions[] = {
        {"wake_waiters", ZL_FAST(wake_waiters)},
        {"count_waiters", count_waiters, METH_VARARGS, NULL},
        {0},
    };
    return zl_add_type(module, &flag) || zl_add_type(module, &waiter) || PyModule_AddFunctions(module, functions);
}
