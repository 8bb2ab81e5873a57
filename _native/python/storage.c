/* Torch storages over blocks: making one, and moving an existing one into the pool.
 * A block is exported to torch through DLPack, with a lease that ends when torch calls the deleter. */
#include "python/glue.h"

const dl_exchange_t *zl_exchange;
/* If set, a list that gets the old memory of each storage that this thread moves. */
static _Thread_local PyObject *spared;
static PyObject *moving;                              /* storage -> the thread that is copying it */
static void (*dlpack_deleter)(void *);                /* torch's, which calls end_export() */
static zl_pool_t *_Atomic blanks_pools[ZL_MAX_POOLS]; /* an entry is right while a storage uses that pool */

typedef struct export {
    dl_managed_t managed;
    zl_pool_t *pool; /* NULL while it has no block */
    uint32_t block, slab;
    PyObject *storage; /* on a GPU: a weak reference to the storage that has the block's Lease as an attribute */
    int64_t sizes[];   /* the shape, then the strides */
} export_t;

/* The DLPack deleter. It runs on any thread, with or without the GIL, and perhaps after the interpreter has gone. */
static void end_export(dl_managed_t *managed) {
    export_t *exported = (export_t *)managed;
    if (exported->pool && (!exported->slab || !zl_defer_release(exported->pool, exported->block, exported->storage,
                                                                managed->tensor.device_id))) {
        zl_release(exported->pool, exported->block);
        zl_unuse_pool(exported->pool);
    }
    free(exported);
}

/* A tensor over the lease's memory, or with no lease a blank. `*made` is
 * valid for as long as the tensor's storage has that memory. */
static PyObject *new_export(const zl_lease_t *lease, const zl_view_t *view, unsigned dlpack_code, export_t **made) {
    static max_align_t nowhere;
    size_t list_bytes = view->ndim * sizeof(int64_t);
    export_t *exported = *made = malloc(sizeof *exported + 2 * list_bytes);
    if (!exported) return PyErr_NoMemory();
    bool on_gpu = lease && lease->streams;
    exported->pool = NULL;
    exported->storage = NULL;
    exported->managed = (dl_managed_t){
        .major = DL_MAJOR_VERSION,
        .deleter = end_export,
        .tensor = {.data = lease ? (void *)lease->address : &nowhere,
                   .device_type = on_gpu ? zl_dlpack_gpu : DL_CPU,
                   .device_id = on_gpu ? lease->ordinal : 0,
                   .ndim = (int32_t)view->ndim,
                   .dtype = {(uint8_t)dlpack_code, (uint8_t)(8 * view->item_bytes), 1},
                   .shape = memcpy(exported->sizes, view->shape, list_bytes),
                   .strides = memcpy(exported->sizes + view->ndim, view->strides, list_bytes)},
    };
    void *tensor;
    /* After a failure torch may or may not have called the deleter. So we do not: a small leak is safer. */
    return zl_exchange->import_managed(&exported->managed, &tensor) ? NULL : tensor;
}

static PyObject *export_block(zl_lease_t *lease, const zl_view_t *view, unsigned dlpack_code, export_t **made) {
    if (lease->slab && !lease->streams && zl_take_truth(ZL_CALL(zl_hooks.pin, lease)) < 0) return NULL;
    PyObject *tensor = new_export(lease, view, dlpack_code, made);
    if (!tensor) return NULL;
    zl_retain((*made)->pool = lease->pool, (*made)->block = lease->block);
    zl_use_pool(lease->pool);
    (*made)->slab = lease->slab;
    return tensor;
}

/* The deleter of a filled blank, under the same conditions as end_export(). Its argument is the pool's index and the
 * block, so the storage needs no memory of ours, and a fork has less to copy. */
static void end_blank(void *context) {
    zl_pool_t *pool = blanks_pools[(uintptr_t)context >> 32];
    zl_release(pool, (uint32_t)(uintptr_t)context);
    zl_unuse_pool(pool);
}

int zl_make_blank(zl_blank_t *blank, const zl_view_t *view, unsigned dlpack_code) {
    export_t *exported;
    blank->view = *view;
    if (!zl_knows_fields()) return 0;
    PyObject *tensor = new_export(NULL, &blank->view, dlpack_code, &exported);
    if (!tensor) return -1;
    if (!(blank->storage = zl_storage_fields(tensor))) {
        Py_DECREF(tensor);
        return 0;
    }
    PyObject_GC_UnTrack(blank->tensor = tensor);
    void *context = blank->storage->context;
    dlpack_deleter = blank->storage->deleter;
    blank->storage->deleter = end_blank;
    blank->storage->context = NULL; /* for which torch calls no deleter */
    dlpack_deleter(context);
    zl_make_fields_resizable(blank->storage);
    return 0;
}

static PyObject *take_blank(zl_blank_t *blank) {
    PyObject *tensor = blank->tensor;
    blank->tensor = NULL;
    PyObject_GC_Track(tensor);
    return tensor;
}

void zl_drop_blank(zl_blank_t *blank) {
    if (blank->tensor) Py_DECREF(take_blank(blank));
}

static bool has_view(const zl_blank_t *blank, const zl_view_t *view) {
    size_t list_bytes = view->ndim * sizeof(int64_t);
    return blank->view.dtype == view->dtype && blank->view.ndim == view->ndim &&
           !memcmp(blank->view.shape, view->shape, list_bytes) &&
           !memcmp(blank->view.strides, view->strides, list_bytes);
}

static PyObject *fill_blank(zl_blank_t *blank, zl_lease_t *lease) {
    zl_pool_t *pool = lease->pool;
    zl_retain(pool, lease->block);
    zl_use_pool(pool);
    atomic_store_explicit(&blanks_pools[pool->registry_index], pool, memory_order_relaxed);
    blank->storage->data = lease->address;
    blank->storage->context = (void *)((uintptr_t)pool->registry_index << 32 | lease->block);
    return take_blank(blank);
}

/* `heir` is the storage that will take the block from this one, or NULL. */
static PyObject *anonymous_storage(zl_lease_t *lease, PyObject *heir) {
    export_t *exported;
    zl_view_t bytes = {.item_bytes = 1, .ndim = 1, .shape = {(int64_t)lease->size_bytes}, .strides = {1}};
    PyObject *tensor = export_block(lease, &bytes, DL_UINT, &exported),
             *storage = tensor ? ZL_ASK(tensor, untyped_storage) : NULL;
    Py_XDECREF(tensor);
    if (storage && lease->streams &&
        (!(exported->storage = PyWeakref_NewRef(heir ? heir : storage, NULL)) || zl_make_resizable(storage, true)))
        Py_CLEAR(storage);
    return storage;
}

/* As zl_introduce(), for a storage that was just made over the block. */
static PyObject *introduce_new(zl_lease_t *lease, PyObject *storage) {
    return !lease->streams && zl_make_resizable(storage, false) ? NULL : zl_introduce(lease, storage);
}

PyObject *zl_storage_over(zl_lease_t *lease) {
    PyObject *storage = zl_known_storage(lease);
    if (storage != Py_None) return storage;
    Py_DECREF(storage);
    if (!(storage = anonymous_storage(lease, NULL))) return NULL;
    PyObject *standing = introduce_new(lease, storage);
    Py_DECREF(storage);
    return standing;
}

/* 1, or 0 if another thread has given the block a storage meanwhile. */
static int introduce_storage_of(zl_lease_t *lease, PyObject *tensor) {
    PyObject *storage = ZL_ASK(tensor, untyped_storage), *standing = storage ? introduce_new(lease, storage) : NULL;
    int is_first = standing ? standing == storage : -1;
    Py_XDECREF(standing);
    Py_XDECREF(storage);
    return is_first;
}

PyObject *zl_first_tensor_over(zl_lease_t *lease, const zl_view_t *view, unsigned dlpack_code, zl_blank_t *blank) {
    PyObject *known = zl_known_storage(lease);
    if (!known) return NULL;
    Py_DECREF(known);
    if (known != Py_None) Py_RETURN_NONE;
    if (lease->slab || (blank->tensor && !has_view(blank, view))) zl_drop_blank(blank);
    if (!lease->slab && !blank->tensor && zl_make_blank(blank, view, dlpack_code)) return NULL;
    export_t *exported;
    blank->was_used = blank->tensor;
    PyObject *tensor = blank->was_used ? fill_blank(blank, lease) : export_block(lease, view, dlpack_code, &exported);
    if (!tensor) return NULL;
    int is_first = blank->was_used ? zl_introduce_fields(lease, blank->storage) : introduce_storage_of(lease, tensor);
    if (is_first > 0) return tensor;
    Py_DECREF(tensor);
    return is_first ? NULL : Py_NewRef(Py_None);
}

bool zl_is_exported(const zl_storage_fields_t *storage) {
    return storage->deleter == end_blank || storage->deleter == dlpack_deleter;
}

/* Waits until no other thread is moving this storage. Two that moved it together would each free the buffer that the
 * other is reading. */
static int start_moving(PyObject *storage) {
    for (PyObject *mover; (mover = PyDict_GetItem(moving, storage));) {
        if (PyLong_AsUnsignedLong(mover) == PyThread_get_thread_ident()) {
            PyErr_SetString(PyExc_RuntimeError,
                            "cannot send a tensor from a finalizer or signal handler that interrupted "
                            "the first send of the same storage. Share the tensor beforehand.");
            return -1;
        }
        Py_BEGIN_ALLOW_THREADS
        usleep(200);
        Py_END_ALLOW_THREADS
        if (PyErr_CheckSignals()) return -1;
    }
    PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    int result = thread ? PyDict_SetItem(moving, storage, thread) : -1;
    Py_XDECREF(thread);
    return result;
}

static void stop_moving(PyObject *storage) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyDict_DelItem(moving, storage); /* already gone if we are the child of a fork since the start */
    PyErr_Restore(type, value, traceback);
}

/* `donor` is a storage over the block, with which `storage` swaps pointers. The storage is entered as the block's
 * before that, but identity.c believes an entry only once the pointer is the block's. So the swap completes the move in
 * one step, and no thread sees half of it. */
static int copy_and_swap(PyObject *storage, zl_lease_t *lease, PyObject *donor, PyObject *old_buffers) {
    PyObject *standing = zl_introduce(lease, storage);
    if (!standing) return -1;
    Py_DECREF(standing);
    int64_t size_bytes = zl_take_integer(ZL_ASK(storage, nbytes));
    int64_t from = size_bytes < 0 ? -1 : zl_take_integer(ZL_ASK(storage, data_ptr));
    if (from == -1) return -1;
    if (!from || (uint64_t)size_bytes != lease->size_bytes) {
        PyErr_SetString(PyExc_RuntimeError,
                        "cannot send a storage that has no memory, or that another thread is resizing");
        return -1;
    }
    ZL_TRACED("copy", zl_copy_without_gil(lease->address, (void *)(uintptr_t)from, lease->size_bytes));
    if ((old_buffers || spared) && PyList_Append(old_buffers ? old_buffers : spared, donor)) return -1;
    if (zl_take_truth(ZL_CALL(zl_hooks.swap, storage, donor)) < 0) return -1;
    zl_count_with_gil(lease->pool, ZL_BYTES_COPIED, lease->size_bytes);
    return zl_make_resizable(storage, false);
}

zl_lease_t *zl_move(PyObject *storage, PyObject *old_buffers, zl_pool_t *pool) {
    zl_lease_t *lease;
    PyObject *donor = NULL;
    if (pool && !zl_takes_storages(pool) && !(pool = zl_home())) return NULL;
    if (start_moving(storage)) return NULL;
    if (!zl_lease_of(storage, &lease) && !lease) {
        int64_t size_bytes = zl_take_integer(ZL_ASK(storage, nbytes));
        if (size_bytes >= 0) lease = zl_lease_allocate(pool, (uint64_t)size_bytes, ZL_DATA);
        if (lease &&
            (!(donor = anonymous_storage(lease, storage)) || copy_and_swap(storage, lease, donor, old_buffers)))
            Py_CLEAR(lease);
    }
    stop_moving(storage);
    Py_XDECREF(donor);
    return lease;
}

static zl_lease_t *fill(zl_lease_t *lease, const void *memory) {
    ZL_TRACED("copy", zl_copy_without_gil(lease->address, memory, lease->size_bytes));
    zl_count_with_gil(lease->pool, ZL_BYTES_COPIED, lease->size_bytes);
    return lease;
}

zl_lease_t *zl_copy_of_memory(const void *memory, uint64_t size_bytes, zl_pool_t *pool) {
    zl_lease_t *lease = zl_lease_allocate(pool, size_bytes, ZL_DATA);
    return lease ? fill(lease, memory) : NULL;
}

zl_lease_t *zl_copy_of(PyObject *storage, zl_pool_t *pool) {
    int64_t size_bytes = zl_take_integer(ZL_ASK(storage, nbytes));
    zl_lease_t *lease = size_bytes < 0 ? NULL : zl_lease_allocate(pool, (uint64_t)size_bytes, ZL_DATA);
    int64_t from = lease ? zl_take_integer(ZL_ASK(storage, data_ptr)) : -1;
    if (from == 0) PyErr_SetString(PyExc_RuntimeError, "cannot send a storage that has no memory");
    if (from <= 0) {
        Py_XDECREF((PyObject *)lease);
        return NULL;
    }
    return fill(lease, (void *)(uintptr_t)from);
}

static PyObject *storage_over(PyObject *Py_UNUSED(module), PyObject *lease) {
    return zl_as_lease(lease) ? zl_storage_over((zl_lease_t *)lease) : NULL;
}

/* These two are for a move in which Python does the copy, such as one on a GPU. The move is complete when the caller
 * has introduced the storage, and then swapped its pointer with the donor's. */
static PyObject *donor_for(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_lease_t *lease = zl_expect_arguments(count, 2) ? zl_as_lease(args[1]) : NULL;
    return lease ? anonymous_storage(lease, args[0]) : NULL;
}

static PyObject *introduce(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_lease_t *lease = zl_expect_arguments(count, 2) ? zl_as_lease(args[1]) : NULL;
    return lease ? zl_introduce(lease, args[0]) : NULL;
}

static PyObject *move(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_pool_t *pool = zl_expect_arguments(count, 3) ? zl_pool_from(args[2]) : NULL;
    return pool ? (PyObject *)zl_move(args[0], args[1] == Py_None ? NULL : args[1], pool) : NULL;
}

/* Another thread may send the storage, or fork, during the copy. So whether it may move is asked again after that. */
static PyObject *move_across(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_lease_t *old = zl_expect_arguments(count, 4) ? zl_as_lease(args[1]) : NULL;
    zl_pool_t *pool = old ? zl_pool_from(args[3]) : NULL;
    if (!pool) return NULL;
    if (!zl_is_sole_user(old) || !zl_takes_storages(pool)) return Py_NewRef(args[1]);
    PyObject *storage = args[0], *donor = NULL, *result = NULL;
    if (start_moving(storage)) return NULL;
    zl_lease_t *lease = zl_copy_of(storage, pool);
    if (lease && (donor = anonymous_storage(lease, storage)) && !PyList_Append(args[2], donor)) {
        PyObject *standing = NULL;
        if (!zl_is_sole_user(old))
            result = PySequence_DelItem(args[2], -1) ? NULL : Py_NewRef(args[1]);
        else if ((standing = zl_introduce(lease, storage)) &&
                 zl_take_truth(ZL_CALL(zl_hooks.swap, storage, donor)) >= 0 && !zl_make_resizable(storage, false))
            result = Py_NewRef((PyObject *)lease);
        Py_XDECREF(standing);
    }
    stop_moving(storage);
    Py_XDECREF(donor);
    Py_XDECREF((PyObject *)lease);
    return result;
}

static PyObject *copy_of(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_pool_t *pool = count == 1 ? zl_home() : zl_expect_arguments(count, 2) ? zl_pool_from(args[1]) : NULL;
    return pool ? (PyObject *)zl_copy_of(args[0], pool) : NULL;
}

static PyObject *spare_old_buffers(PyObject *Py_UNUSED(module), PyObject *list) {
    PyObject *before = spared;
    spared = list == Py_None ? NULL : Py_NewRef(list);
    Py_XDECREF(before);
    Py_RETURN_NONE;
}

int zl_install_storages(PyObject *module) {
    static PyMethodDef functions[] = {
        {"spare_old_buffers", spare_old_buffers, METH_O, NULL},
        {"storage_over", storage_over, METH_O, NULL},
        {"donor_for", ZL_FAST(donor_for)},
        {"introduce", ZL_FAST(introduce)},
        {"move", ZL_FAST(move)},
        {"move_across", ZL_FAST(move_across)},
        {"copy_of", ZL_FAST(copy_of)},
        {0},
    };
    return !(moving = PyDict_New()) || PyModule_AddObjectRef(module, "moving", moving) ||
           PyModule_AddFunctions(module, functions);
}
