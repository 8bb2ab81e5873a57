/* NumPy's allocator, with the pool in front of it, through the hook of NEP 49. */
#include "python/glue.h"

enum { SET_HANDLER = 304, DEFAULT_HANDLER = 306 }; /* places in NumPy's table of C functions, which never change */
enum { LEAST_BYTES = 1 << 20 };                    /* below this, two copies cost less than the receiver's mapping */
enum { MAX_DEPTH = 16 };

typedef struct handler {
    char name[127];
    uint8_t version;
    void *context;
    void *(*malloc)(void *context, size_t size_bytes);
    void *(*calloc)(void *context, size_t count, size_t item_bytes);
    void *(*realloc)(void *context, void *address, size_t size_bytes);
    void (*free)(void *context, void *address, size_t size_bytes);
} handler_t;

static const handler_t *numpys;
static PyObject *our_capsule, *default_capsule, *array_type;
static PyObject *(*set_handler)(PyObject *capsule); /* for this thread's context; returns the one before */
static _Thread_local uint64_t births;

static void *in_pool(size_t size_bytes) {
    void *address = size_bytes >= LEAST_BYTES ? zl_give_birth(size_bytes) : NULL;
    births += address != NULL;
    return address;
}

static void *allocate(void *Py_UNUSED(context), size_t size_bytes) {
    void *address = in_pool(size_bytes);
    return address ? address : numpys->malloc(numpys->context, size_bytes);
}

static void *allocate_zeros(void *Py_UNUSED(context), size_t count, size_t item_bytes) {
    size_t size_bytes;
    void *address = __builtin_mul_overflow(count, item_bytes, &size_bytes) ? NULL : in_pool(size_bytes);
    return address ? memset(address, 0, size_bytes) : numpys->calloc(numpys->context, count, item_bytes);
}

static void *reallocate(void *Py_UNUSED(context), void *address, size_t size_bytes) {
    const zl_birth_t *birth = zl_birth_at(address);
    if (!birth) return numpys->realloc(numpys->context, address, size_bytes);
    void *moved = numpys->realloc(numpys->context, NULL, size_bytes); /* unlike its malloc, this needs no GIL */
    if (!moved) return NULL;
    memcpy(moved, address, zl_min(size_bytes, zl_size_bytes(birth->pool, birth->block)));
    zl_end_birth(address);
    return moved;
}

static void release(void *Py_UNUSED(context), void *address, size_t size_bytes) {
    if (!zl_end_birth(address)) numpys->free(numpys->context, address, size_bytes);
}

static PyObject *bind_numpy(PyObject *Py_UNUSED(module), PyObject *args) {
    static handler_t ours = {"zerolink_mp", 1, NULL, allocate, allocate_zeros, reallocate, release};
    PyObject *capsule;
    void **api = PyArg_ParseTuple(args, "OO", &capsule, &array_type) ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    if (!api) return NULL;
    memcpy(&set_handler, &api[SET_HANDLER], sizeof set_handler);
    default_capsule = *(PyObject **)api[DEFAULT_HANDLER];
    if (!(numpys = PyCapsule_GetPointer(default_capsule, "mem_handler"))) return NULL;
    return (our_capsule = PyCapsule_New(&ours, "mem_handler", NULL)) ? Py_NewRef(Py_None) : NULL;
}

typedef struct search {
    PyObject *found;
    unsigned depth;
} search_t;

/* Goes only through objects that have no other reference than the one that led here. It runs no Python, so the counts
 * hold throughout. An object with a finalizer could hand its arrays back to the program as it ends. */
static int find_arrays(PyObject *object, void *argument) {
    search_t *search = argument;
    PyTypeObject *type = Py_TYPE(object);
    if (Py_REFCNT(object) != 1) return 0;
    if ((PyObject *)type == array_type) return PyList_Append(search->found, object);
    if (search->depth == MAX_DEPTH || PyType_Check(object) || !PyType_IS_GC(type) ||
        PyType_GetSlot(type, Py_tp_finalize) || PyType_GetSlot(type, Py_tp_del))
        return 0;
    traverseproc traverse = (traverseproc)PyType_GetSlot(type, Py_tp_traverse);
    return traverse ? traverse(object, find_arrays, &(search_t){search->found, search->depth + 1}) : 0;
}

static void restore_handler(PyObject *capsule) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(set_handler(capsule));
    PyErr_Restore(type, value, traceback);
}

/* call_with_arrays(function, argument, found) adds to `found` the arrays that only the result refers to. */
static PyObject *call_with_arrays(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *function, *argument, *found, *before;
    if (!PyArg_ParseTuple(args, "OOO!", &function, &argument, &PyList_Type, &found)) return NULL;
    if (!our_capsule) return ZL_CALL(function, argument);
    if (!(before = set_handler(our_capsule))) return NULL;
    if (before != default_capsule) restore_handler(before); /* the program has an allocator of its own */
    uint64_t births_before = births;
    PyObject *result = ZL_CALL(function, argument);
    restore_handler(before);
    Py_DECREF(before);
    if (result && births != births_before && find_arrays(result, &(search_t){found, 0})) Py_CLEAR(result);
    return result;
}

int zl_install_numpy_allocator(PyObject *module) {
    static PyMethodDef functions[] = {
        {"bind_numpy", bind_numpy, METH_VARARGS, NULL},
        {"call_with_arrays", call_with_arrays, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
