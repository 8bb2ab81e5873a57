/* The fast path for a plain tensor: on the host, strided, of a common dtype, with no autograd and no attributes.
 * Whatever else a tensor may be is left to _tensors/reduce.py. */
#include "glue.h"

#include "dlpack.h"

/* An entry of the `dtypes` hook: (torch.dtype, DLPack code, item size). */
static PyObject *dtype_field(Py_ssize_t index, Py_ssize_t field) {
    return PyTuple_GetItem(PyTuple_GetItem(zl_hooks.dtypes, index), field);
}

static int find_dtype(PyObject *tensor, zl_view_t *view) {
    PyObject *dtype = PyObject_GetAttr(tensor, zl_names.dtype);
    if (!dtype) return -1;
    Py_DECREF(dtype); /* only compared; torch keeps its dtypes for good */
    for (view->dtype = 0; view->dtype < PyTuple_Size(zl_hooks.dtypes); view->dtype++)
        if (dtype_field(view->dtype, 0) == dtype) return 1;
    return 0;
}

static int read_view(PyObject *tensor, zl_view_t *view) {
    int result;
    /* No complex dtype is listed, so there is no conjugate bit to ask about. */
    if ((result = zl_take_truth(PyObject_GetAttr(tensor, zl_names.requires_grad))) ||
        (result = zl_take_truth(PyObject_GetAttr(tensor, zl_names.__dict__))) ||
        (result = zl_take_truth(ZL_METHOD(tensor, is_neg))))
        return result < 0 ? -1 : 0;
    if ((result = find_dtype(tensor, view)) <= 0) return result;

    const dl_exchange_t *exchange = PyCapsule_GetPointer(zl_hooks.exchange, "dlpack_exchange_api");
    dl_tensor_t borrowed;
    if (!exchange) return -1;
    if (exchange->borrow(tensor, &borrowed)) { /* sparse, nested, or with no memory of its own */
        PyErr_Clear();
        return 0;
    }
    if (borrowed.device_type != DL_CPU || !borrowed.data || borrowed.ndim > ZL_MAX_DIMS) return 0;
    view->item_bytes = borrowed.dtype.bits / 8;
    view->ndim = (uint32_t)borrowed.ndim;
    for (uint32_t dim = 0; dim < view->ndim; dim++) {
        view->shape[dim] = borrowed.shape[dim];
        view->strides[dim] = borrowed.strides[dim];
    }
    if ((view->offset = zl_take_integer(ZL_METHOD(tensor, storage_offset))) < 0) return -1;
    return zl_view_end_bytes(view) != UINT64_MAX;
}

/* A resizable storage belongs to torch's allocator, and no NumPy view points at it. */
static int is_ordinary(PyObject *storage) {
    int result = zl_hooks.swap ? zl_take_truth(ZL_METHOD(storage, resizable)) : 0;
    if (result <= 0) return result;
    result = zl_take_truth(ZL_CALL(zl_hooks.is_torch_shared, storage));
    return result < 0 ? -1 : !result;
}

/* A Lease, or None for a storage that must stay where it is. */
static PyObject *pool_storage(PyObject *tensor, const zl_view_t *view) {
    zl_lease_t *lease = NULL;
    PyObject *storage = ZL_METHOD(tensor, untyped_storage);
    int ordinary = !storage || zl_lease_of(storage, &lease) ? -1 : lease ? 0 : is_ordinary(storage);
    if (lease) zl_count(lease->pool, ZL_BYTES_NOT_COPIED, zl_view_end_bytes(view) - (uint64_t)view->offset * view->item_bytes);
    if (ordinary > 0) lease = zl_move(storage, false);
    Py_XDECREF(storage);
    return lease || ordinary ? (PyObject *)lease : ZL_CALL(zl_hooks.pool_unusual, tensor);
}

int zl_describe(PyObject *tensor, zl_view_t *view, zl_lease_t **lease) {
    if ((PyObject *)Py_TYPE(tensor) != zl_hooks.tensor_type) return 0;
    zl_pool_t *home = zl_home();
    int plain = !home ? -1 : home->header->settings.verify ? 0 : read_view(tensor, view);
    if (plain <= 0) return plain;
    PyObject *pooled = pool_storage(tensor, view);
    if (!pooled) return -1;
    *lease = (zl_lease_t *)pooled;
    if (pooled == Py_None || zl_view_end_bytes(view) > (*lease)->size_bytes) {
        Py_DECREF(pooled);
        return 0;
    }
    zl_count(home, ZL_TENSORS_SENT, 1);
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

static PyObject *tensor_over(zl_lease_t *lease, const zl_view_t *view) {
    /* DLPack makes a storage that ends where the tensor does, so it serves only a tensor that spans its block. */
    if (view->offset == 0 && zl_view_end_bytes(view) == lease->size_bytes) {
        PyObject *tensor = zl_first_tensor_over(lease, view, (unsigned)PyLong_AsLong(dtype_field(view->dtype, 1)));
        if (tensor != Py_None) return tensor;
        Py_DECREF(tensor);
    }
    PyObject *storage = zl_storage_over(lease);
    if (!storage) return NULL;
    return PyObject_CallFunction(zl_hooks.view, "NOLNN", storage, dtype_field(view->dtype, 0), (long long)view->offset,
                                 tuple_of(view->shape, view->ndim), tuple_of(view->strides, view->ndim));
}

PyObject *zl_rebuild(const char *bytes, size_t size_bytes) {
    zl_lease_t *lease = zl_lease_claim(bytes, size_bytes, ZL_DATA);
    if (!lease) return NULL;
    zl_view_t view;
    bool sound = !zl_view_read(bytes + sizeof(zl_handle_t), size_bytes - sizeof(zl_handle_t), &view) &&
                 view.dtype < PyTuple_Size(zl_hooks.dtypes) && view.item_bytes == PyLong_AsLong(dtype_field(view.dtype, 2)) &&
                 zl_view_end_bytes(&view) <= lease->size_bytes;
    PyObject *tensor = sound ? tensor_over(lease, &view) : zl_raise(ZL_DAMAGED, lease->pool);
    Py_DECREF(lease);
    return tensor;
}

static PyObject *describe(PyObject *Py_UNUSED(module), PyObject *tensor) {
    zl_view_t view;
    zl_lease_t *lease;
    char bytes[sizeof view];
    int plain = zl_describe(tensor, &view, &lease);
    if (plain <= 0) return plain < 0 ? NULL : Py_NewRef(Py_None);
    return Py_BuildValue("NN", lease, PyBytes_FromStringAndSize(bytes, (Py_ssize_t)zl_view_write(&view, bytes)));
}

static PyObject *rebuild(PyObject *Py_UNUSED(module), PyObject *handle) {
    char *bytes;
    Py_ssize_t size_bytes;
    return PyBytes_AsStringAndSize(handle, &bytes, &size_bytes) ? NULL : zl_rebuild(bytes, (size_t)size_bytes);
}

int zl_install_tensors(PyObject *module) {
    static PyMethodDef functions[] = {
        {"describe", describe, METH_O, NULL},
        {"rebuild", rebuild, METH_O, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
