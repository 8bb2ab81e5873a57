/* Waiting for a pool's lock as Python expects: without the GIL, with signal handlers running, and no longer than the
 * caller's timeout. The hook `lock_wait` is called between sleeps, and ends the wait by raising. */
#include "python/glue.h"

_Thread_local zl_patience_t zl_patience;
_Thread_local bool zl_without_python;

enum { SHORT_WAIT_NS = 100 * 1000 * 1000 }; /* enough for an owner that only waits for a core */

static zl_status_t wait_a_while(zl_pool_t *pool, uint64_t waited_ns) {
    if (zl_without_python) {
        if (waited_ns >= SHORT_WAIT_NS) return ZL_GAVE_UP;
        zl_sleep_on_lock(pool);
        return ZL_OK;
    }
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    zl_patience_t patience = zl_patience;
    zl_status_t failure = zl_lock_failure;
    zl_patience.error = NULL; /* the timeout is not that of a signal handler's own calls */
    double waited = (double)waited_ns * 1e-9;
    PyObject *overdue = patience.error && waited >= patience.seconds ? patience.error : Py_None;
    PyObject *result = PyObject_CallFunction(zl_hooks.lock_wait, "idO", zl_lock_owner(pool), waited, overdue);
    zl_patience = patience;
    zl_lock_failure = failure;
    if (!result) zl_keep_reason();
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
    if (result) {
        Py_BEGIN_ALLOW_THREADS
        zl_sleep_on_lock(pool);
        Py_END_ALLOW_THREADS
    }
    PyGILState_Release(gil);
    return result ? ZL_OK : ZL_GAVE_UP;
}

/* checked(function, *arguments), for the calls that cffi binds. Many of those have no status in which to say that they
 * did not get the lock. */
static PyObject *checked(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *function = PyTuple_GetItem(args, 0), *rest = function ? PyTuple_GetSlice(args, 1, PY_SSIZE_T_MAX) : NULL;
    zl_lock_failure = ZL_OK;
    PyObject *result = rest ? PyObject_CallObject(function, rest) : NULL;
    Py_XDECREF(rest);
    if (!result || !zl_lock_failure) return result;
    Py_DECREF(result);
    return zl_raise(zl_lock_failure, NULL);
}

static PyObject *within(PyObject *Py_UNUSED(module), PyObject *args) {
    zl_patience_t before = zl_patience, patience;
    PyObject *function;
    if (!PyArg_ParseTuple(args, "dOO", &patience.seconds, &patience.error, &function)) return NULL;
    zl_patience = patience;
    PyObject *result = PyObject_CallNoArgs(function);
    zl_patience = before;
    return result;
}

static void stop_asking_python(void) { zl_waiter = NULL; }

int zl_install_patience(PyObject *module) {
    static PyMethodDef functions[] = {
        {"checked", checked, METH_VARARGS, NULL},
        {"within", within, METH_VARARGS, NULL},
        {0},
    };
    zl_waiter = wait_a_while;
    Py_AtExit(stop_asking_python);
    return PyModule_AddFunctions(module, functions);
}
