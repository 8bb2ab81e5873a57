/* Letting torch resize a host storage over a block.
 *
 * Torch resizes any storage that has a flag and an allocator: it allocates, copies, and drops the old memory, which for
 * a block ends the lease. One that comes from DLPack has neither, and no call sets them, so they are written where
 * _compat/storages.py has found them. Refusing instead would not be safe: torch changes a tensor's shape before it asks
 * the storage to grow, and leaves it so, and the next write would run on into other blocks. */
#include "python/glue.h"

static Py_ssize_t flag_offset, allocator_offset;
static unsigned long long allocator; /* 0 while the places are not known */

int zl_make_resizable(PyObject *storage) {
    if (!allocator) return 0;
    int64_t address = zl_take_integer(ZL_ASK(storage, _cdata));
    if (address == -1) return -1;
    char *fields = (char *)(uintptr_t)address;
    memcpy(fields + allocator_offset, &allocator, sizeof allocator);
    fields[flag_offset] = true;
    return 0;
}

static PyObject *bind_resizing(PyObject *Py_UNUSED(module), PyObject *args) {
    return PyArg_ParseTuple(args, "nnK", &flag_offset, &allocator_offset, &allocator) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *make_resizable(PyObject *Py_UNUSED(module), PyObject *storage) {
    return zl_make_resizable(storage) ? NULL : Py_NewRef(Py_None);
}

int zl_install_resizing(PyObject *module) {
    static PyMethodDef functions[] = {
        {"bind_resizing", bind_resizing, METH_VARARGS, NULL},
        {"make_resizable", make_resizable, METH_O, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
