/* The fast path for a plain tensor: on the host, strided, of a common dtype, with no autograd and no attributes.
 * Whatever else a tensor may be is left to _tensors/sending.py. */
#include "python/glue.h"

enum { MAX_DTYPES = 16 };

static struct dtype {
    PyObject *object; /* torch keeps its dtypes for good */
    unsigned char dlpack_code, item_bytes;
    int field; /* as zl_read_fields() gives it */
} dtypes[MAX_DTYPES];
static uint16_t dtype_count;
static Py_ssize_t own_references; /* how many torch itself has to the Python object of a tensor's storage */

/* A table may lead to older ones, for callers that know only an older major version. */
static const dl_exchange_t *exchange_in(PyObject *capsule) {
    const dl_exchange_t *newest = PyCapsule_GetPointer(capsule, "dlpack_exchange_api"), *table = newest;
    while (table && table->major > DL_MAJOR_VERSION) table = table->older;
    if (table && table->major == DL_MAJOR_VERSION && table->minor >= DL_EXCHANGE_MINOR_VERSION &&
        table->import_managed && table->borrow)
        return table;
    if (newest)
        PyErr_Format(PyExc_ValueError, "it has version %u.%u, and we need a complete one of %d.%d or a later %d.x",
                     newest->major, newest->minor, DL_MAJOR_VERSION, DL_EXCHANGE_MINOR_VERSION, DL_MAJOR_VERSION);
    return NULL;
}

static PyObject *try_dlpack(PyObject *Py_UNUSED(module), PyObject *capsule) {
    static int64_t memory, one = 1;
    static dl_managed_t managed = {.major = DL_MAJOR_VERSION,
                                   .tensor = {&memory, DL_CPU, 0, 1, {DL_UINT, 8, 1}, &one, &one, 0}};
    const dl_exchange_t *table = exchange_in(capsule);
    void *tensor = NULL;
    dl_tensor_t seen;
    if (table && !table->import_managed(&managed, &tensor) && !table->borrow(tensor, &seen)) {
        if (seen.data == &memory && seen.ndim == 1 && seen.shape[0] == 1 && seen.strides && seen.strides[0] == 1)
            return Py_BuildValue("NN", tensor, PyLong_FromVoidPtr(&memory));
        PyErr_SetString(PyExc_ValueError, "it describes a tensor otherwise than it was made");
    }
    Py_XDECREF((PyObject *)tensor);
    return NULL;
}

static PyObject *bind_tensors(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *rows;
    if (!PyArg_ParseTuple(args, "OO!n", &capsule, &PyTuple_Type, &rows, &own_references) ||
        !(zl_exchange = exchange_in(capsule)))
        return NULL;
    for (dtype_count = 0; dtype_count < zl_min(MAX_DTYPES, (uint64_t)PyTuple_Size(rows)); dtype_count++) {
        struct dtype *row = &dtypes[dtype_count];
        if (!PyArg_ParseTuple(PyTuple_GetItem(rows, dtype_count), "Obbi", &row->object, &row->dlpack_code,
                              &row->item_bytes, &row->field))
            return NULL;
    }
    Py_RETURN_NONE;
}

static bool find_dtype(PyObject *dtype, zl_view_t *view) {
    for (view->dtype = 0; view->dtype < dtype_count; view->dtype++) {
        view->item_bytes = dtypes[view->dtype].item_bytes;
        if (dtypes[view->dtype].object == dtype) return true;
    }
    return false;
}

/* False if torch must be asked. */
static bool glance_at(PyObject *tensor, zl_view_t *view) {
    int dtype = zl_read_fields(tensor, view);
    for (view->dtype = 0; dtype >= 0 && view->dtype < dtype_count; view->dtype++) {
        view->item_bytes = dtypes[view->dtype].item_bytes;
        if (dtypes[view->dtype].field == dtype) return zl_view_end_bytes(view) != UINT64_MAX;
    }
    return false;
}

int zl_read_view(PyObject *tensor, zl_view_t *view, const char **first_item) {
    zl_pool_t *home = zl_home();
    if (!home) return -1;
    /* Only Python sends checksums. While that setting changes, either value will do. */
    if ((PyObject *)Py_TYPE(tensor) != zl_hooks.tensor_type || ZL_PEEK(home->header->settings.verify)) return 0;
    int result = zl_take_truth(PyObject_GenericGetDict(tensor, NULL));
    if (result) return result < 0 ? -1 : 0;
    /* A caller that reads the memory itself has torch make it ready, as a lazy clone needs. */
    if (!first_item && glance_at(tensor, view)) return 1;
    /* No complex dtype is listed, so there is no conjugate bit to ask about. */
    if ((result = zl_take_truth(ZL_ASK(tensor, requires_grad))) || (result = zl_take_truth(ZL_ASK(tensor, is_neg))))
        return result < 0 ? -1 : 0;
    PyObject *dtype = ZL_ASK(tensor, dtype);
    if (!dtype) return -1;
    Py_DECREF(dtype); /* only compared */
    if (!find_dtype(dtype, view)) return 0;

    dl_tensor_t borrowed;
    if (zl_exchange->borrow(tensor, &borrowed)) { /* sparse, nested, or with no memory of its own */
        PyErr_Clear();
        return 0;
    }
    if (borrowed.device_type != DL_CPU || !borrowed.data || borrowed.ndim > ZL_MAX_DIMS) return 0;
    view->ndim = (uint32_t)borrowed.ndim;
    for (uint32_t dim = 0; dim < view->ndim; dim++) {
        view->shape[dim] = borrowed.shape[dim];
        view->strides[dim] = borrowed.strides[dim];
    }
    if ((view->offset = zl_take_integer(ZL_ASK(tensor, storage_offset))) < 0) return -1;
    uintptr_t address = (uintptr_t)borrowed.data + borrowed.byte_offset;
    if (address == (uint64_t)view->offset * view->item_bytes) return 0; /* a view into a storage with no memory */
    if (first_item) *first_item = (const char *)address;
    return zl_view_end_bytes(view) != UINT64_MAX;
}

/* Whether the storage will be freed with this temporary tensor. If so, torch counts two users of it: the tensor, and
 * the storage's own Python object. That object in turn has our reference, and those of torch itself. */
static int dies_with(PyObject *tensor, PyObject *storage) {
    if (!zl_hooks.use_count || Py_REFCNT(storage) > 1 + own_references) return 0;
    int64_t users = zl_take_integer(ZL_ASK(tensor, _use_count));
    if (users != 1) return users < 0 ? -1 : 0;
    PyObject *implementation = ZL_ASK(storage, _cdata);
    users = implementation ? zl_take_integer(zl_call_one(zl_hooks.use_count, implementation)) : -1;
    Py_XDECREF(implementation);
    return users < 0 ? -1 : users == 2;
}

typedef enum { FAILED = -1, ASK_PYTHON, COPY, MOVE } way_t;

/* How a storage gets into the pool. Moving means copying it and then pointing it at the copy. One that is about to be
 * freed is only copied, since nobody could tell the difference. A resizable one is safe to move here: torch itself
 * may free its memory at any time, so no NumPy array counts on the storage to keep that. */
static way_t way_in(PyObject *tensor, PyObject *storage, bool temporary) {
    int answer = zl_take_truth(ZL_ASK(storage, is_shared));
    if (answer) return answer < 0 ? FAILED : ASK_PYTHON;
    if (temporary && (answer = dies_with(tensor, storage))) return answer < 0 ? FAILED : COPY;
    if (zl_hooks.swap && (answer = zl_take_truth(ZL_ASK(storage, resizable)))) return answer < 0 ? FAILED : MOVE;
    return ASK_PYTHON;
}

static PyObject *count_as_not_copied(zl_lease_t *lease, const zl_view_t *view) {
    zl_count_with_gil(lease->pool, ZL_BYTES_NOT_COPIED,
                      zl_view_end_bytes(view) - (uint64_t)view->offset * view->item_bytes);
    return (PyObject *)lease;
}

/* A Lease, or None for a storage that must stay where it is. */
static PyObject *pool_storage(PyObject *tensor, const zl_view_t *view, bool temporary, zl_pool_t *pool) {
    zl_lease_t *lease = NULL;
    /* The two commonest cases need no Python object for the storage. */
    const zl_storage_fields_t *fields = zl_storage_fields(tensor);
    if (temporary && zl_is_last_owner(tensor))
        return (PyObject *)zl_copy_of_memory(fields->data, fields->size_bytes, pool ? pool : zl_home());
    if (fields && zl_is_exported(fields) && zl_lease_of_fields(fields, &lease)) return NULL;
    if (lease && (!pool || lease->pool == pool)) return count_as_not_copied(lease, view);
    Py_CLEAR(lease);

    PyObject *storage = ZL_ASK(tensor, untyped_storage);
    /* FAILED also stands for a storage that is pooled already: either way, there is nothing more to do. */
    way_t way = !storage || zl_lease_of(storage, &lease) || lease ? FAILED : way_in(tensor, storage, temporary);
    if (lease && pool && lease->pool != pool) {
        Py_CLEAR(lease);
        way = ASK_PYTHON;
    }
    if (lease) count_as_not_copied(lease, view);
    if (way == COPY) lease = zl_copy_of(storage, pool ? pool : zl_home());
    if (way == MOVE) lease = zl_move(storage, NULL, pool ? pool : zl_home());
    Py_XDECREF(storage);
    if (way != ASK_PYTHON) return (PyObject *)lease;
    return PyObject_CallFunction(zl_hooks.pool_unusual, "OOK", tensor, Py_False, (unsigned long long)(uintptr_t)pool);
}

int zl_pool_tensor(PyObject *tensor, const zl_view_t *view, bool temporary, zl_pool_t *pool, zl_lease_t **lease) {
    PyObject *pooled = pool_storage(tensor, view, temporary, pool);
    if (!pooled) return -1;
    if (pooled == Py_None || zl_view_end_bytes(view) > ((zl_lease_t *)pooled)->size_bytes) {
        Py_DECREF(pooled);
        return 0;
    }
    *lease = (zl_lease_t *)pooled;
    return 1;
}

static PyObject *tuple_of(const int64_t *values, uint32_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (uint32_t i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value)) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *tensor_over(zl_lease_t *lease, const zl_view_t *view, zl_blank_t *blank) {
    /* DLPack makes a storage that ends where the tensor does, so it serves only a tensor that spans its block. */
    if (view->offset == 0 && zl_view_end_bytes(view) == lease->size_bytes) {
        ZL_BLANK(own);
        PyObject *tensor = zl_first_tensor_over(lease, view, dtypes[view->dtype].dlpack_code, blank ? blank : &own);
        if (tensor != Py_None) return tensor;
        Py_DECREF(tensor);
    }
    PyObject *storage = zl_storage_over(lease);
    if (!storage) return NULL;
    return PyObject_CallFunction(zl_hooks.view, "NOLNN", storage, dtypes[view->dtype].object, (long long)view->offset,
                                 tuple_of(view->shape, view->ndim), tuple_of(view->strides, view->ndim));
}

PyObject *zl_tensor_over(zl_lease_t *lease, const zl_view_t *view) { return tensor_over(lease, view, NULL); }

int zl_expect_tensor(zl_blank_t *blank, const zl_view_t *view) {
    return zl_make_blank(blank, view, dtypes[view->dtype].dlpack_code);
}

PyObject *zl_rebuild(const char *bytes, size_t size_bytes, zl_blank_t *blank) {
    zl_lease_t *lease = zl_lease_claim(bytes, size_bytes, ZL_DATA);
    if (!lease) return NULL;
    __builtin_prefetch(lease->address); /* for the caller, who will read it next */
    zl_view_t view;
    bool sound = !zl_view_read(bytes + sizeof(zl_handle_t), size_bytes - sizeof(zl_handle_t), &view) &&
                 view.dtype < dtype_count && view.item_bytes == dtypes[view.dtype].item_bytes &&
                 zl_view_end_bytes(&view) <= lease->size_bytes;
    PyObject *tensor = sound ? tensor_over(lease, &view, blank) : zl_raise(ZL_DAMAGED, lease->pool);
    Py_DECREF(lease);
    return tensor;
}

static PyObject *describe(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_pool_t *pool = zl_expect_arguments(count, 2) ? PyLong_AsVoidPtr(args[1]) : NULL;
    if (!pool && PyErr_Occurred()) return NULL;
    PyObject *tensor = args[0];
    zl_view_t view;
    zl_lease_t *lease;
    char bytes[sizeof view];
    int plain = zl_read_view(tensor, &view, NULL);
    if (plain > 0) plain = zl_pool_tensor(tensor, &view, false, pool, &lease);
    if (plain <= 0) return plain < 0 ? NULL : Py_NewRef(Py_None);
    zl_count_with_gil(lease->pool, ZL_TENSORS_SENT, 1);
    return Py_BuildValue("NN", lease, PyBytes_FromStringAndSize(bytes, (Py_ssize_t)zl_view_write(&view, bytes)));
}

static PyObject *rebuild(PyObject *Py_UNUSED(module), PyObject *handle) {
    char *bytes;
    Py_ssize_t size_bytes;
    PyObject *tensor = NULL;
    if (!PyBytes_AsStringAndSize(handle, &bytes, &size_bytes))
        ZL_TRACED("rebuild", tensor = zl_rebuild(bytes, (size_t)size_bytes, NULL));
    return tensor;
}

/* Whatever is not a plain shape, bad ones too, is left for torch to read. */
static bool read_shape(PyObject *shape, zl_view_t *view) {
    if (PyTuple_Size(shape) == 1 && PyTuple_Check(PyTuple_GetItem(shape, 0))) shape = PyTuple_GetItem(shape, 0);
    if (PyTuple_Size(shape) < 1 || PyTuple_Size(shape) > ZL_MAX_DIMS) return false;
    view->ndim = (uint32_t)PyTuple_Size(shape);
    for (uint32_t dim = 0; dim < view->ndim; dim++) {
        PyObject *size = PyTuple_GetItem(shape, dim);
        int overflow;
        if (!PyLong_CheckExact(size)) return false;
        view->shape[dim] = PyLong_AsLongLongAndOverflow(size, &overflow);
    }
    return zl_make_contiguous(view);
}

static PyObject *empty_if_plain(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_view_t view = {0};
    if (!zl_expect_arguments(count, 2) || PyTuple_Size(args[0]) < 0) return NULL;
    if (!find_dtype(args[1], &view) || !read_shape(args[0], &view)) Py_RETURN_NONE;
    zl_lease_t *lease = zl_lease_allocate(zl_home(), zl_view_end_bytes(&view), ZL_DATA);
    PyObject *tensor = lease ? zl_tensor_over(lease, &view) : NULL;
    Py_XDECREF((PyObject *)lease);
    return tensor;
}

int zl_install_tensors(PyObject *module) {
    static PyMethodDef functions[] = {
        {"try_dlpack", try_dlpack, METH_O, NULL}, {"bind_tensors", bind_tensors, METH_VARARGS, NULL},
        {"describe", ZL_FAST(describe)},          {"empty_if_plain", ZL_FAST(empty_if_plain)},
        {"rebuild", rebuild, METH_O, NULL},       {0},
    };
    return PyModule_AddFunctions(module, functions);
}
