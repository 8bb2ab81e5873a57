/* Adding the hand-written calls to the module that cffi made, and what they all share. */
#include "glue.h"

#include <sys/syscall.h>
#include <unistd.h>

struct zl_hooks zl_hooks;

void *zl_raise(zl_status_t status, zl_pool_t *pool) {
    PyObject *error = PyObject_CallFunction(zl_hooks.error, "iKi", status, (unsigned long long)(uintptr_t)pool, errno);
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

/* A profiler must not change the outcome of a transfer. On the main thread its error may be a signal handler's, which
 * is put off until Python next runs. Elsewhere it is only reported. */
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

static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args), PyObject *hooks) {
#define ROW(name)             \
    {                         \
        #name, &zl_hooks.name \
    }
    static const struct {
        const char *name;
        PyObject **hook;
    } rows[] = {ZL_HOOKS(ROW)};
    Py_ssize_t known = 0;
    for (size_t i = 0; hooks && i < sizeof rows / sizeof *rows; i++) {
        PyObject *hook = PyDict_GetItemString(hooks, rows[i].name), *old = *rows[i].hook;
        if (!hook) continue;
        *rows[i].hook = hook == Py_None ? NULL : Py_NewRef(hook);
        Py_XDECREF(old);
        known++;
    }
    if (hooks && known != PyDict_Size(hooks)) return PyErr_Format(PyExc_TypeError, "unknown hook among %R", hooks);
    Py_RETURN_NONE;
}

static PyObject *count(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned counter;
    unsigned long long amount;
    if (!PyArg_ParseTuple(args, "IK", &counter, &amount) || !zl_home()) return NULL;
    if (counter >= ZL_COUNTERS) return PyErr_Format(PyExc_ValueError, "there is no counter %u", counter);
    zl_count_with_gil(zl_home(), counter, amount);
    Py_RETURN_NONE;
}

static int install(PyObject *module) {
    static PyMethodDef functions[] = {
        {"count", count, METH_VARARGS, NULL},
        {"bind", (PyCFunction)(void (*)(void))bind, METH_VARARGS | METH_KEYWORDS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions) || zl_install_leases(module) || zl_install_identities(module) ||
           zl_install_storages(module) || zl_install_tensors(module) || zl_install_channels(module) ||
           zl_install_stacking(module) || zl_install_devices(module);
}

/* Called through cffi, so without the GIL. */
void zl_python_install(uintptr_t module) {
    PyGILState_STATE gil = PyGILState_Ensure();
    if (!zl_lease_type && install((PyObject *)module)) PyErr_WriteUnraisable((PyObject *)module);
    PyGILState_Release(gil);
}
