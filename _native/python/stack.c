/* torch.stack into the pool, for a DataLoader's workers. Torch copies with ordinary stores, for which the CPU first
 * reads the memory that it is about to overwrite. Streaming stores do not, and write a large batch in half the time. */
#include "python/glue.h"

enum { GIL_TURN_BYTES = 1 << 20 };

static bool is_contiguous(const zl_view_t *view) {
    int64_t items = 1;
    for (uint32_t dim = view->ndim; dim--; items *= view->shape[dim])
        if (view->shape[dim] > 1 && view->strides[dim] != items) return false;
    return true;
}

/* 1 for a plain and contiguous tensor that is like `first`. */
static int read_sample(PyObject *tensor, const zl_view_t *first, zl_view_t *view, const char **bytes) {
    int plain = zl_read_view(tensor, view, bytes);
    if (plain <= 0) return plain;
    return is_contiguous(view) && view->dtype == first->dtype && view->ndim == first->ndim &&
           !memcmp(view->shape, first->shape, view->ndim * sizeof *view->shape);
}

/* The GIL is kept from reading a sample's address until it is copied. Otherwise a queue's feeder thread could move that
 * sample into the pool, and free the memory that we are reading. */
static int copy_samples(PyObject *samples, const zl_view_t *first, const zl_lease_t *lease) {
    Py_ssize_t count = PyTuple_Size(samples);
    uint64_t sample_bytes = lease->size_bytes / (uint64_t)count, turn_bytes = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        zl_view_t view;
        const char *bytes;
        int alike = read_sample(PyTuple_GetItem(samples, i), first, &view, &bytes);
        if (alike <= 0) return alike;
        zl_copy_part(lease->address + (uint64_t)i * sample_bytes, bytes, sample_bytes, lease->size_bytes);
        if ((turn_bytes += sample_bytes) < GIL_TURN_BYTES) continue;
        PyEval_RestoreThread(PyEval_SaveThread());
        turn_bytes = 0;
    }
    return 1;
}

static PyObject *stack(PyObject *samples) {
    zl_view_t first;
    const char *bytes;
    int usable = read_sample(PyTuple_GetItem(samples, 0), &first, &first, &bytes);
    if (usable <= 0 || first.ndim == ZL_MAX_DIMS) return usable < 0 ? NULL : Py_NewRef(Py_None);
    zl_view_t batch = {.dtype = first.dtype, .item_bytes = first.item_bytes, .ndim = first.ndim + 1};
    batch.shape[0] = PyTuple_Size(samples);
    memcpy(batch.shape + 1, first.shape, first.ndim * sizeof *first.shape);
    if (!zl_make_contiguous(&batch)) Py_RETURN_NONE;
    zl_lease_t *lease = zl_lease_allocate(zl_home(), zl_view_end_bytes(&batch), ZL_DATA);
    int copied = lease ? copy_samples(samples, &first, lease) : -1;
    PyObject *tensor = copied > 0 ? zl_tensor_over(lease, &batch) : copied ? NULL : Py_NewRef(Py_None);
    Py_XDECREF((PyObject *)lease);
    return tensor;
}

static PyObject *stack_if_plain(PyObject *Py_UNUSED(module), PyObject *sequence) {
    if (!PyList_CheckExact(sequence) && !PyTuple_CheckExact(sequence)) Py_RETURN_NONE;
    PyObject *samples = PySequence_Tuple(sequence);
    if (!samples) return NULL;
    PyObject *tensor = PyTuple_Size(samples) ? stack(samples) : Py_NewRef(Py_None);
    Py_DECREF(samples);
    return tensor;
}

int zl_install_stacking(PyObject *module) {
    static PyMethodDef functions[] = {{"stack_if_plain", stack_if_plain, METH_O, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
