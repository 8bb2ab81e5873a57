/* Adding the hand-written calls to the module that cffi made. */
#include "python/glue.h"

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
    return PyModule_AddFunctions(module, functions) || zl_install_patience(module) || zl_install_leases(module) ||
           zl_install_identities(module) || zl_install_resizing(module) || zl_install_storages(module) ||
           zl_install_tensors(module) || zl_install_channels(module) || zl_install_stacking(module) ||
           zl_install_devices(module) || zl_install_semlocks(module) || zl_install_waits(module) ||
           zl_install_capsules(module) || zl_install_births(module) || zl_install_torch_allocator(module) ||
           zl_install_numpy_allocator(module) || zl_install_pipes(module) || zl_install_tasks(module) ||
           zl_install_fields(module);
}

/* Called through cffi, so without the GIL. */
void zl_python_install(uintptr_t module) {
    PyGILState_STATE gil = PyGILState_Ensure();
    if (!zl_lease_type && install((PyObject *)module)) PyErr_WriteUnraisable((PyObject *)module);
    PyGILState_Release(gil);
}
