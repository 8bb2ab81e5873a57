/* The SemLock type: a lock or a semaphore, with the methods and the errors of the standard library's type of that name.
 * The classes that programs see derive from it, so that a `with` block runs no Python code. */
#include "python/glue.h"

#include <structmember.h>

enum { BETWEEN_LOOKS_NS = 100 * 1000 };

typedef struct semlock {
    PyObject_HEAD
    zl_lease_t *lease;
    zl_sync_t *sync;
    uint64_t most; /* a semaphore's highest count */
    bool is_mutex, is_recursive, outlasts_exit;
    /* Acquisitions less releases in this process, and the last thread to acquire. */
    long count;
    unsigned long thread;
    uint64_t next_look_ns;
    struct semlock *next, **link; /* in `all` */
} semlock_t;

static semlock_t *all;

typedef struct attempt {
    semlock_t *lock;
    bool inherited;
    int dead_pid;
} attempt_t;

static bool is_mine(const semlock_t *lock) { return lock->count > 0 && lock->thread == PyThread_get_thread_ident(); }

static bool try_once(semlock_t *lock) {
    return lock->is_mutex ? zl_mutex_try(lock->lease->pool, lock->sync) : zl_semaphore_try(lock->sync);
}

static bool take_turn(void *subject, uint64_t sleep_ns, bool suspicious) {
    attempt_t *attempt = subject;
    semlock_t *lock = attempt->lock;
    if (lock->is_mutex && suspicious && zl_mutex_inherit(lock->lease->pool, lock->sync, &attempt->dead_pid))
        return attempt->inherited = true;
    uint64_t value = lock->sync->value;
    if (lock->is_mutex ? value : !value) zl_sync_sleep(lock->sync, value, sleep_ns);
    return try_once(lock);
}

/* Asking whether the holder lives is a system call, so a loop of tries that do not wait asks only now and then. */
static bool is_time_to_look(semlock_t *lock) {
    uint64_t now_ns = zl_now_ns();
    if (now_ns < lock->next_look_ns) return false;
    lock->next_look_ns = now_ns + BETWEEN_LOOKS_NS;
    return true;
}

static PyObject *take(semlock_t *lock, double seconds) {
    attempt_t attempt = {.lock = lock};
    if (!(lock->is_recursive && is_mine(lock)) && !try_once(lock)) {
        if (!(seconds > 0) && !(lock->is_mutex && is_time_to_look(lock))) Py_RETURN_FALSE;
        int taken = zl_wait_in_spells(take_turn, &attempt, seconds);
        if (taken <= 0) return taken ? NULL : Py_NewRef(Py_False);
    }
    lock->count++;
    lock->thread = PyThread_get_thread_ident();
    if (attempt.inherited &&
        zl_take_truth(PyObject_CallMethod((PyObject *)lock, "_inherit", "i", attempt.dead_pid)) < 0) {
        lock->count--;
        zl_mutex_release(lock->sync);
        return NULL;
    }
    Py_RETURN_TRUE;
}

static PyObject *acquire(semlock_t *lock, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    static const char *const names[] = {"block", "timeout", NULL};
    if (!count && !keywords) return take(lock, INFINITY);
    PyObject *found[] = {Py_True, Py_None};
    double seconds;
    if (!zl_read_arguments(args, count, keywords, names, found) || !zl_read_timeout(found[1], &seconds)) return NULL;
    int blocks = PyObject_IsTrue(found[0]);
    return blocks < 0 ? NULL : take(lock, blocks ? seconds : 0);
}

static PyObject *enter(semlock_t *lock, PyObject *Py_UNUSED(none)) { return take(lock, INFINITY); }

static PyObject *release(semlock_t *lock, PyObject *Py_UNUSED(none)) {
    if (lock->is_recursive) {
        if (!is_mine(lock))
            return PyErr_Format(PyExc_AssertionError, "attempt to release recursive lock not owned by thread");
        if (lock->count == 1) zl_mutex_release(lock->sync);
    } else if (!(lock->is_mutex ? zl_mutex_release_or_settle(lock->lease->pool, lock->sync)
                                : zl_semaphore_release(lock->sync, lock->most))) {
        return PyErr_Format(PyExc_ValueError, "semaphore or lock released too many times");
    }
    lock->count--;
    Py_RETURN_NONE;
}

static PyObject *leave(semlock_t *lock, PyObject *const *Py_UNUSED(args), Py_ssize_t Py_UNUSED(count)) {
    return release(lock, NULL);
}

static uint64_t value_of(const semlock_t *lock) { return lock->is_mutex ? !lock->sync->value : lock->sync->value; }

static PyObject *get_value(semlock_t *lock, PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLongLong(value_of(lock));
}

static PyObject *get_is_zero(semlock_t *lock, PyObject *Py_UNUSED(none)) { return PyBool_FromLong(!value_of(lock)); }
static PyObject *get_is_mine(semlock_t *lock, PyObject *Py_UNUSED(none)) { return PyBool_FromLong(is_mine(lock)); }
static PyObject *get_count(semlock_t *lock, PyObject *Py_UNUSED(none)) { return PyLong_FromLong(lock->count); }

static PyObject *after_fork(semlock_t *lock, PyObject *Py_UNUSED(none)) {
    lock->count = 0;
    Py_RETURN_NONE;
}

static PyObject *forget_lock_counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    for (semlock_t *lock = all; lock; lock = lock->next)
        if (lock->count) lock->count = 0; /* a needless store would copy a page of the parent's */
    Py_RETURN_NONE;
}

static void disown(semlock_t *lock) {
    if (lock->is_mutex && lock->outlasts_exit) zl_mutex_disown(lock->lease->pool, lock->sync);
}

static void disown_all(void) {
    for (semlock_t *lock = all; lock; lock = lock->next) disown(lock);
}

static PyObject *disown_and_call(PyObject *keeper, PyObject *args, PyObject *keywords) {
    disown_all();
    return PyObject_Call(PyDict_GetItemString(PyModule_GetDict(keeper), "wrapped"), args, keywords);
}

/* The wrapper is in C because Python code could run a signal handler, whose exception would send a forked child on into
 * its parent's code. A module keeps the wrapped function, since a module's builtin is pickled by its name. */
static bool wrap(PyObject *os, PyMethodDef *method) {
    PyObject *name = PyModule_GetNameObject(os), *keeper = name ? PyModule_NewObject(name) : NULL;
    PyObject *wrapped = keeper ? PyObject_GetAttrString(os, method->ml_name) : NULL;
    PyObject *wrapper = wrapped ? PyCFunction_NewEx(method, keeper, name) : NULL;
    bool done = wrapper && !PyModule_AddObjectRef(keeper, "wrapped", wrapped) &&
                !PyObject_SetAttrString(os, method->ml_name, wrapper);
    Py_XDECREF(wrapper);
    Py_XDECREF(wrapped);
    Py_XDECREF(keeper);
    Py_XDECREF(name);
    return done;
}

#define DISOWNING(name, parameters) \
    {name, (PyCFunction)(void (*)(void))disown_and_call, METH_VARARGS | METH_KEYWORDS, name parameters "\n--\n\n"}

/* These end a member and run no exit handler, which the others would take for a kill. Each forked child ends so. */
static PyObject *disown_locks_before_ends(PyObject *Py_UNUSED(module), PyObject *os) {
    static PyMethodDef ends[] = {
        DISOWNING("_exit", "(status)"),
        DISOWNING("execv", "(path, argv, /)"),
        DISOWNING("execve", "(path, argv, env)"),
        {0},
    };
    for (PyMethodDef *end = ends; end->ml_name; end++)
        if (!wrap(os, end)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *semlock_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *lease, *maxvalue;
    int is_recursive, outlasts_exit;
    if (!PyArg_ParseTuple(args, "OOpp", &lease, &maxvalue, &is_recursive, &outlasts_exit)) return NULL;
    uint64_t most = maxvalue == Py_None ? 1 : PyLong_AsUnsignedLongLong(maxvalue);
    zl_sync_t *sync = PyErr_Occurred() ? NULL : zl_sync_of(lease);
    semlock_t *lock = sync ? (semlock_t *)PyType_GenericAlloc(type, 0) : NULL;
    if (!lock) return NULL;
    lock->lease = (zl_lease_t *)Py_NewRef(lease);
    lock->sync = sync;
    lock->most = most;
    lock->is_mutex = maxvalue == Py_None;
    lock->is_recursive = lock->is_mutex && is_recursive;
    lock->outlasts_exit = outlasts_exit;
    if ((lock->next = all)) all->link = &lock->next;
    *(lock->link = &all) = lock;
    return (PyObject *)lock;
}

/* A process that drops a lock which it holds has left the release to another. */
static void semlock_dealloc(semlock_t *lock) {
    PyTypeObject *type = Py_TYPE((PyObject *)lock);
    disown(lock);
    if ((*lock->link = lock->next)) lock->next->link = lock->link;
    Py_DECREF(lock->lease);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(lock);
    Py_DECREF(type);
}

static PyObject *new_sync(PyObject *Py_UNUSED(module), PyObject *number) {
    uint64_t value = PyLong_AsUnsignedLongLong(number);
    zl_lease_t *lease = PyErr_Occurred() ? NULL : zl_lease_allocate(zl_home(), sizeof(zl_sync_t), ZL_SYNC);
    if (lease) *(zl_sync_t *)lease->address = (zl_sync_t){.value = value};
    return (PyObject *)lease;
}

int zl_install_semlocks(PyObject *module) {
    static PyMemberDef members[] = {{"_lease", T_OBJECT, offsetof(semlock_t, lease), READONLY, NULL}, {0}};
    static PyMethodDef methods[] = {
        {"acquire", ZL_KEYWORDS(acquire), "acquire($self, block=True, timeout=None)\n--\n\n"},
        {"release", (PyCFunction)release, METH_NOARGS, "release($self)\n--\n\n"},
        {"__enter__", (PyCFunction)enter, METH_NOARGS, NULL},
        {"__exit__", ZL_FAST(leave)},
        {"_count", (PyCFunction)get_count, METH_NOARGS, NULL},
        {"_is_mine", (PyCFunction)get_is_mine, METH_NOARGS, NULL},
        {"_get_value", (PyCFunction)get_value, METH_NOARGS, NULL},
        {"_is_zero", (PyCFunction)get_is_zero, METH_NOARGS, NULL},
        {"_after_fork", (PyCFunction)after_fork, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, semlock_new},
        {Py_tp_dealloc, semlock_dealloc},
        {Py_tp_members, members},
        {Py_tp_methods, methods},
        {0},
    };
    static PyType_Spec spec = {"zerolink_mp._native.SemLock", sizeof(semlock_t), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    static PyMethodDef functions[] = {
        {"new_sync", new_sync, METH_O, NULL},
        {"disown_locks_before_ends", disown_locks_before_ends, METH_O, NULL},
        {"forget_lock_counts", forget_lock_counts, METH_NOARGS, NULL},
        {0},
    };
    Py_AtExit(disown_all); /* for the locks that the interpreter never frees */
    return zl_add_type(module, &spec) || PyModule_AddFunctions(module, functions);
}
