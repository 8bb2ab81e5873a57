/* The fields of a storage's C++ object. Chiefly, letting torch resize a storage over a block.
 *
 * Torch resizes any storage that has a flag and an allocator: it allocates, copies, and drops the old memory, which for
 * a block ends the lease. One that comes from DLPack has neither, and no call sets them, so they are written where
 * _compat/storages.py has found them. Refusing instead would not be safe: torch changes a tensor's shape before it asks
 * the storage to grow, and leaves it so, and the next write would run on into other blocks. */
#include "python/glue.h"

static Py_ssize_t flag_offset, allocator_offset;
static unsigned long long host_allocator, gpu_allocator; /* 0 while not known */

static void give_allocator(char *fields, unsigned long long allocator) {
    memcpy(fields + allocator_offset, &allocator, sizeof allocator);
    fields[flag_offset] = true;
}

void zl_make_fields_resizable(zl_storage_fields_t *storage) { give_allocator((char *)storage, host_allocator); }

int zl_make_resizable(PyObject *storage, bool on_gpu) {
    unsigned long long allocator = on_gpu ? gpu_allocator : host_allocator;
    if (!allocator) return 0;
    int64_t address = zl_take_integer(ZL_ASK(storage, _cdata));
    if (address == -1) return -1;
    give_allocator((char *)(uintptr_t)address, allocator);
    return 0;
}

static PyObject *bind_resizing(PyObject *Py_UNUSED(module), PyObject *args) {
    return PyArg_ParseTuple(args, "nnK", &flag_offset, &allocator_offset, &host_allocator) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *bind_gpu_allocator(PyObject *Py_UNUSED(module), PyObject *args) {
    return PyArg_ParseTuple(args, "K", &gpu_allocator) ? Py_NewRef(Py_None) : NULL;
}

/* swap_fields(offset, first, second), for a torch that has no call for this. It exchanges two storages' address,
 * deleter and deleter's argument. It runs no Python meanwhile, so no other Python thread sees half of it. */
static PyObject *swap_fields(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    int64_t offset = zl_expect_arguments(count, 3) ? PyLong_AsLong(args[0]) : -1;
    int64_t first = offset == -1 ? -1 : zl_take_integer(ZL_ASK(args[1], _cdata));
    int64_t second = first == -1 ? -1 : zl_take_integer(ZL_ASK(args[2], _cdata));
    if (second == -1) return NULL;
    void *saved[3], *ones = (void *)(uintptr_t)(first + offset), *others = (void *)(uintptr_t)(second + offset);
    memcpy(saved, ones, sizeof saved);
    memmove(ones, others, sizeof saved);
    memcpy(others, saved, sizeof saved);
    Py_RETURN_NONE;
}

/* Also for a torch that has no call for it. The count of strong references follows the pointer to the methods. */
static PyObject *read_use_count(PyObject *Py_UNUSED(module), PyObject *address) {
    const uint32_t *fields = PyLong_AsVoidPtr(address);
    return fields ? PyLong_FromUnsignedLong(ZL_PEEK(fields[2])) : PyErr_Format(PyExc_ValueError, "not a storage");
}

static PyObject *make_resizable(PyObject *Py_UNUSED(module), PyObject *storage) {
    return zl_make_resizable(storage, false) ? NULL : Py_NewRef(Py_None);
}

int zl_install_resizing(PyObject *module) {
    static PyMethodDef functions[] = {
        {"bind_resizing", bind_resizing, METH_VARARGS, NULL},
        {"bind_gpu_allocator", bind_gpu_allocator, METH_VARARGS, NULL},
        {"swap_fields", ZL_FAST(swap_fields)},
        {"read_use_count", read_use_count, METH_O, NULL},
        {"make_resizable", make_resizable, METH_O, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
