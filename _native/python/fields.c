/* Reading an ordinary tensor straight from torch's C++ objects.
 *
 * Asking torch takes a dozen calls and makes a Python object for the storage, which together cost more than all else in
 * a small send. _compat/fields.py checks every field that is used here. Whatever is unusual is still asked. */
#include "python/glue.h"

enum { INLINE_DIMS = 5 }; /* a tensor with more keeps its shape elsewhere */
static const uint32_t HAS_PYTHON_OBJECT = 1u << 31;

/* The start of a c10::TensorImpl, and the part of it that begins at `shape_offset`. */
typedef struct tensor_fields {
    void *methods;
    uint32_t users, weak_users;
    zl_storage_fields_t *storage;
    void *autograd, *extras;
} tensor_fields_t;

typedef struct shape_fields {
    uint64_t ndim;
    int64_t shape[INLINE_DIMS], strides[INLINE_DIMS], offset, items;
    uint16_t dtype;
    uint64_t keys; /* these tell the device, the layout and every mode or flag that changes what operations do */
} shape_fields_t;

static Py_ssize_t object_offset, shape_offset; /* 0 while not known */
static unsigned long long usual_keys, inference_keys, usual_deleter;

static const tensor_fields_t *fields_of(PyObject *tensor) { return *(void **)((char *)tensor + object_offset); }
static const shape_fields_t *shape_of(PyObject *tensor) { return (void *)((char *)fields_of(tensor) + shape_offset); }

bool zl_knows_fields(void) { return object_offset; }

zl_storage_fields_t *zl_storage_fields(PyObject *tensor) {
    if (!object_offset) return NULL;
    uint64_t keys = shape_of(tensor)->keys;
    return keys == usual_keys || keys == inference_keys ? fields_of(tensor)->storage : NULL;
}

int zl_read_fields(PyObject *tensor, zl_view_t *view) {
    const zl_storage_fields_t *storage = zl_storage_fields(tensor);
    if (!storage || !storage->data || fields_of(tensor)->autograd || fields_of(tensor)->extras) return -1;
    const shape_fields_t *fields = shape_of(tensor);
    uint64_t ndim = fields->ndim;
    if (ndim > INLINE_DIMS) return -1;
    view->ndim = (uint32_t)ndim;
    view->offset = fields->offset;
    memcpy(view->shape, fields->shape, sizeof fields->shape);
    memcpy(view->strides, fields->strides, sizeof fields->strides);
    return fields->dtype;
}

/* A count of weak users is one more than there are. The loads acquire, so that we see what former users wrote. */
bool zl_is_last_owner(PyObject *tensor) {
    const zl_storage_fields_t *storage = zl_storage_fields(tensor);
    return storage && __atomic_load_n(&fields_of(tensor)->users, __ATOMIC_ACQUIRE) == 1 &&
           __atomic_load_n(&storage->users, __ATOMIC_ACQUIRE) == 1 &&
           (ZL_PEEK(storage->weak_users) & ~HAS_PYTHON_OBJECT) == 1 && storage->data &&
           (uintptr_t)storage->deleter == usual_deleter;
}

static PyObject *bind_fields(PyObject *Py_UNUSED(module), PyObject *args) {
    bool parsed =
        PyArg_ParseTuple(args, "nnKKK", &object_offset, &shape_offset, &usual_keys, &inference_keys, &usual_deleter);
    return parsed ? Py_NewRef(Py_None) : NULL;
}

int zl_install_fields(PyObject *module) {
    static PyMethodDef functions[] = {{"bind_fields", bind_fields, METH_VARARGS, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
