/* Torch's host allocator, with the pool in front of it.
 *
 * A c10::Allocator is a C++ object whose only field points at a table of methods. Ours has a copy of the default
 * allocator's table with two methods replaced. _compat/allocator.py checks the layouts below before it is used. */
#include "python/glue.h"

typedef void deleter_t(void *context);

/* c10::DataPtr. A struct of this size is returned through memory in C, as that class is in C++. */
typedef struct data_pointer {
    void *data;
    deleter_t *deleter;
    void *context;
    int8_t device_type, device_index;
} data_pointer_t;

typedef struct methods {
    void *destructors[2];
    data_pointer_t (*allocate)(void *self, size_t size_bytes);
    void *is_simple_data_ptr;
    deleter_t *(*raw_deleter)(void *self);
    void *copy_data;
    void *allocation_stream_info; /* only in a newer torch */
} methods_t;

typedef struct table {
    void *offset_and_type[2];
    methods_t methods;
} table_t;

static table_t table;
static const methods_t *ours = &table.methods, **torchs;
static deleter_t *torchs_deleter;
static Py_ssize_t pointer_offset; /* of the DataPtr in a storage's C++ object */

/* oneDNN keeps only the address, and frees through raw_deleter(). So this must take either kind of memory. */
static void free_either(void *address) {
    if (!zl_end_birth(address)) torchs_deleter(address);
}

static deleter_t *raw_deleter(void *Py_UNUSED(self)) { return free_either; }

/* Torch's allocator throws when memory runs out. The exception passes through here, where nothing needs undoing. */
static data_pointer_t allocate(void *Py_UNUSED(self), size_t size_bytes) {
    void *address = zl_give_birth(size_bytes);
    if (!address) return (*torchs)->allocate(torchs, size_bytes);
    return (data_pointer_t){address, free_either, address, .device_index = -1};
}

/* The deleter tells the storage that owns the block from one that only borrows its memory, as from_numpy() makes. */
const void *zl_born_memory(uintptr_t storage) {
    const data_pointer_t *pointer = (data_pointer_t *)(storage + (uintptr_t)pointer_offset);
    return torchs && pointer->deleter == free_either ? pointer->data : NULL;
}

static PyObject *wrap_allocator(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address;
    Py_ssize_t table_bytes;
    if (!PyArg_ParseTuple(args, "Knn", &address, &pointer_offset, &table_bytes)) return NULL;
    if (!torchs) {
        torchs = (const methods_t **)(uintptr_t)address;
        torchs_deleter = (*torchs)->raw_deleter(torchs);
        memcpy(&table, (const char *)*torchs - offsetof(table_t, methods), zl_min(sizeof table, (uint64_t)table_bytes));
        table.methods.allocate = allocate;
        table.methods.raw_deleter = raw_deleter;
    }
    return PyLong_FromVoidPtr(&ours);
}

int zl_install_torch_allocator(PyObject *module) {
    static PyMethodDef functions[] = {{"wrap_allocator", wrap_allocator, METH_VARARGS, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
