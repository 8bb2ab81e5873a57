/* Letting torch resize a storage over a block.
 *
 * Torch resizes any storage that has a flag and an allocator: it allocates, copies, and drops the old memory, which for
 * a block ends the lease. One that comes from DLPack has neither, and no call sets them, so they are written where
 * _compat/storages.py has found them. Refusing instead would not be safe: torch changes a tensor's shape before it asks
 * the storage to grow, and leaves it so, and the next write would run on into other blocks. */
#include "python/glue.h"

static Py_ssize_t flag_offset, allocator_offset;
static unsigned long long host_allocator, gpu_allocator; /* 0 while not known */

int zl_make_resizable(PyObject *storage, bool on_gpu) {
    unsigned long long allocator = on_gpu ? gpu_allocator : host_allocator;
    if (!allocator) return 0;
    int64_t address = zl_take_integer(ZL_ASK(storage, _cdata));
    if (address == -1) return -1;
    char *fields = (char *)(uintptr_t)address;
    memcpy(fields + allocator_offset, &allocator, sizeof allocator);
    fields[flag_offset] = true;
    return 0;
}

static PyObject *bind_resizing(PyObject *Py_UNUSED(module), PyObject *args) {
    return PyArg_ParseTuple(args, "nnK", &flag_offset, &allocator_offset, &host_allocator) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *bind_gpu_allocator(PyObject *Py_UNUSED(module), PyObject *args) {
    return PyArg_ParseTuple(args, "K", &gpu_allocator) ? Py_NewRef(Py_None) : NULL;
}

/* For a torch that has no call for this. It runs no Python, so no other Python thread sees half of it. */
static PyObject *exchange_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long first, second;
    unsigned char count, saved[UCHAR_MAX];
    if (!PyArg_ParseTuple(args, "KKb", &first, &second, &count)) return NULL;
    memcpy(saved, (void *)(uintptr_t)first, count);
    memcpy((void *)(uintptr_t)first, (void *)(uintptr_t)second, count);
    memcpy((void *)(uintptr_t)second, saved, count);
    Py_RETURN_NONE;
}

static PyObject *make_resizable(PyObject *Py_UNUSED(module), PyObject *storage) {
    return zl_make_resizable(storage, false) ? NULL : Py_NewRef(Py_None);
}

int zl_install_resizing(PyObject *module) {
    static PyMethodDef functions[] = {
        {"bind_resizing", bind_resizing, METH_VARARGS, NULL},
        {"bind_gpu_allocator", bind_gpu_allocator, METH_VARARGS, NULL},
        {"exchange_bytes", exchange_bytes, METH_VARARGS, NULL},
        {"make_resizable", make_resizable, METH_O, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
