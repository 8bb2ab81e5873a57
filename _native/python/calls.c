/* Calling up into Python: the hooks, errors, and the profiler's phases. */
#include "python/glue.h"

#include <sys/syscall.h>

struct zl_hooks zl_hooks;

static _Thread_local PyObject *reason;

void zl_keep_reason(void) {
    PyObject *type, *error, *traceback, *old = reason;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    reason = error;
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    Py_XDECREF(old);
}

void *zl_raise(zl_status_t status, zl_pool_t *pool) {
    PyObject *error = status == ZL_GAVE_UP ? reason : NULL;
    if (error)
        reason = NULL;
    else
        error = PyObject_CallFunction(zl_hooks.error, "iKi", status, (unsigned long long)(uintptr_t)pool, errno);
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

bool zl_expect_arguments(Py_ssize_t given, Py_ssize_t expected) {
    if (given != expected) PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, given);
    return given == expected;
}

int zl_take_truth(PyObject *result) {
    int truth = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return truth;
}

int64_t zl_take_integer(PyObject *result) {
    int64_t value = result ? PyLong_AsLong(result) : -1;
    Py_XDECREF(result);
    return value;
}

static int raise_again(void *error) {
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
    return -1;
}

/* A profiler must not change the outcome of a transfer, so an error from the tracer is not raised here. On the main
 * thread the error may come from a signal handler, so it is raised when Python next runs. On any other thread it is
 * only reported. */
static void set_tracer_error_aside(void) {
    PyObject *type, *error, *traceback;
    if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear();
        PyErr_SetInterrupt();
        return;
    }
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (syscall(SYS_gettid) == getpid() && !Py_AddPendingCall(raise_again, error)) {
        Py_DECREF(type);
        Py_XDECREF(traceback);
        return;
    }
    PyErr_Restore(type, error, traceback);
    PyErr_WriteUnraisable(NULL);
}

PyObject *zl_trace_begin(const char *phase) {
    PyObject *tracer = Py_NewRef(zl_hooks.tracer), *end = PyObject_CallFunction(tracer, "s", phase);
    if (!end) set_tracer_error_aside();
    Py_DECREF(tracer);
    return end;
}

void zl_trace_end(PyObject *end, bool took_place) {
    PyObject *type, *value, *traceback;
    int error = errno;
    PyErr_Fetch(&type, &value, &traceback);
    if (zl_take_truth(ZL_CALL(end, took_place ? Py_True : Py_False)) < 0) set_tracer_error_aside();
    Py_DECREF(end);
    PyErr_Restore(type, value, traceback);
    errno = error;
}
