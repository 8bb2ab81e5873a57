/* Leases on blocks in slabs, and the list on which their dropped storages wait for queued GPU work. */
#include "python/glue.h"

#include <sys/eventfd.h>

typedef int stream_getter_t(int32_t ordinal, void **stream);
typedef int capture_query_t(void *stream, int *status);

typedef struct dropped {
    struct dropped *next;
    zl_pool_t *pool;
    uint32_t block;
    PyObject *storage; /* a weak reference, or NULL for a pinned block */
    void *stream;      /* the current stream of the thread that dropped the storage, if that may be in a capture */
    int ordinal;
} dropped_t;

static dropped_t *_Atomic dropped;
static _Atomic int bell = -1; /* an eventfd, once this process may have queued GPU work on slabs */
static stream_getter_t *_Atomic current_stream;
static capture_query_t *_Atomic query_capture;
int zl_dlpack_gpu;

/* This cannot be asked later. The stream may be another library's, which may destroy it at any time after the drop, and
 * the driver can crash on the handle of a destroyed stream. A thread with no context may get no answer. */
static bool may_be_captured(void *stream) {
    int status = 0;
    return stream && (query_capture(stream, &status) || status);
}

/* Runs on any thread, with or without the GIL. If it cannot put the block on the list, nobody could tell when the GPU
 * has finished with it, so the lease is never ended. */
bool zl_defer_release(zl_pool_t *pool, uint32_t block, PyObject *storage, int ordinal) {
    if (bell < 0) return false;
    stream_getter_t *getter = current_stream;
    dropped_t *entry = getter ? malloc(sizeof *entry) : NULL;
    if (!entry) return true;
    *entry = (dropped_t){.pool = pool, .block = block, .storage = storage, .ordinal = ordinal};
    if (storage && getter(ordinal, &entry->stream)) {
        free(entry);
        return true;
    }
    if (!may_be_captured(entry->stream)) entry->stream = NULL;
    dropped_t *head = dropped;
    do entry->next = head;
    while (!atomic_compare_exchange_weak(&dropped, &head, entry));
    if (!head) eventfd_write(bell, 1);
    return true;
}

static PyObject *defer_releases(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd;
    unsigned long long getter, query;
    if (!PyArg_ParseTuple(args, "iKKi", &fd, &getter, &query, &zl_dlpack_gpu)) return NULL;
    query_capture = (capture_query_t *)(uintptr_t)query;
    current_stream = (stream_getter_t *)(uintptr_t)getter;
    bell = fd;
    Py_RETURN_NONE;
}

/* A forked child has no GPU work, and nobody to empty the list. */
static void stop_deferring(void) { bell = -1; }

/* Appends to the caller's list rather than return one. Ctrl-C could drop a return value, and so release its blocks
 * while the GPU still uses them. */
static PyObject *take_dropped(PyObject *Py_UNUSED(module), PyObject *list) {
    for (dropped_t *entry = atomic_exchange(&dropped, NULL), *next; entry; entry = next) {
        zl_retain(entry->pool, entry->block); /* kept for good if memory runs out below */
        PyObject *item =
            Py_BuildValue("NOiK", zl_lease_adopt(entry->pool, entry->block), entry->storage ? entry->storage : Py_None,
                          entry->ordinal, (unsigned long long)(uintptr_t)entry->stream);
        int failed = !item || PyList_Append(list, item);
        Py_XDECREF(item);
        if (failed) return NULL;
        zl_release(entry->pool, entry->block);
        zl_unuse_pool(entry->pool);
        Py_XDECREF(entry->storage);
        next = entry->next;
        free(entry);
    }
    Py_RETURN_NONE;
}

static PyObject *lease_or_status(zl_pool_t *pool, zl_status_t status, uint32_t block) {
    if (status == ZL_SYSTEM || status == ZL_GAVE_UP || status == ZL_NO_ADDRESSES) return zl_raise(status, pool);
    return status || !block ? PyLong_FromLong(status) : (PyObject *)zl_lease_adopt(pool, block);
}

static PyObject *slab_allocate(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long size_bytes;
    uint32_t device, block = 0;
    int last_resort;
    zl_pool_t *pool = zl_home();
    if (!pool || !PyArg_ParseTuple(args, "IKp", &device, &size_bytes, &last_resort)) return NULL;
    zl_status_t status = zl_slab_alloc(pool, device, size_bytes, last_resort, &block);
    return lease_or_status(pool, status, block);
}

static PyObject *slab_open(PyObject *Py_UNUSED(module), PyObject *args) {
    zl_lease_t *slab;
    unsigned long long size_bytes, first_bytes;
    uint32_t device, use, block = 0;
    if (!PyArg_ParseTuple(args, "O!IKIK", zl_lease_type, &slab, &device, &size_bytes, &use, &first_bytes)) return NULL;
    zl_status_t status = zl_slab_open(slab->pool, slab->block, device, size_bytes, use, first_bytes, &block);
    return lease_or_status(slab->pool, status, block);
}

static PyObject *slab_window(PyObject *Py_UNUSED(module), PyObject *args) {
    zl_lease_t *slab;
    unsigned long long offset, size_bytes;
    uint32_t block = 0;
    if (!PyArg_ParseTuple(args, "O!KK", zl_lease_type, &slab, &offset, &size_bytes)) return NULL;
    zl_status_t status = zl_slab_window(slab->pool, slab->block, offset, size_bytes, &block);
    return lease_or_status(slab->pool, status, block);
}

static PyObject *slab_of(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address;
    uint32_t inner, block;
    if (!PyArg_ParseTuple(args, "KI", &address, &inner)) return NULL;
    zl_pool_t *pool = (zl_pool_t *)(uintptr_t)address;
    zl_status_t status = zl_slab_retain(pool, inner, &block);
    return status ? zl_raise(status, pool) : (PyObject *)zl_lease_adopt(pool, block);
}

static PyObject *locate(PyObject *Py_UNUSED(module), PyObject *args) {
    zl_lease_t *lease;
    unsigned long long slab_address;
    int ordinal;
    if (!PyArg_ParseTuple(args, "O!Ki", zl_lease_type, &lease, &slab_address, &ordinal)) return NULL;
    if (!lease->streams && !(lease->streams = PySet_New(NULL))) return NULL;
    lease->address = (char *)(uintptr_t)(slab_address + lease->pool->blocks[lease->block].offset);
    lease->ordinal = ordinal;
    Py_RETURN_NONE;
}

int zl_install_devices(PyObject *module) {
    static PyMethodDef functions[] = {
        {"defer_releases", defer_releases, METH_VARARGS, NULL},
        {"take_dropped", take_dropped, METH_O, NULL},
        {"slab_allocate", slab_allocate, METH_VARARGS, NULL},
        {"slab_open", slab_open, METH_VARARGS, NULL},
        {"slab_window", slab_window, METH_VARARGS, NULL},
        {"slab_of", slab_of, METH_VARARGS, NULL},
        {"locate", locate, METH_VARARGS, NULL},
        {0},
    };
    pthread_atfork(NULL, NULL, stop_deferring);
    return PyModule_AddFunctions(module, functions);
}
