/* The Lease type, and the calls that make one or copy its block. */
#include "python/glue.h"

#include <structmember.h>
#include <sys/mman.h>

enum { KEEP_GIL_BYTES = 64 << 10 }; /* a shorter copy would end before another thread could wake */

PyTypeObject *zl_lease_type;
static zl_pool_t *home;

zl_pool_t *zl_home(void) {
    if (!home) {
        int64_t address = zl_take_integer(PyObject_CallNoArgs(zl_hooks.home));
        if (address != -1) home = (zl_pool_t *)(uintptr_t)address;
    }
    return home;
}

zl_pool_t *zl_pool_from(PyObject *address) {
    zl_pool_t *pool = PyLong_AsVoidPtr(address);
    return pool || PyErr_Occurred() ? pool : zl_home();
}

/* Read without the lock. Only a process that has the block can give it to another, so a count of 1 cannot be stale.
 * It acquires, so that the caller sees all that the block's other users wrote before they let go. */
bool zl_is_sole_user(const zl_lease_t *lease) {
    const zl_pool_t *pool = lease->pool;
    return pool->member && pool->leases[lease->block] == 2 &&
           ZL_RACY(__atomic_load_n(&pool->blocks[lease->block].references, __ATOMIC_ACQUIRE)) == 1;
}

void zl_copy_without_gil(void *to, const void *from, size_t size_bytes) {
    PyThreadState *thread = size_bytes > KEEP_GIL_BYTES ? PyEval_SaveThread() : NULL;
    zl_copy_part(to, from, size_bytes, size_bytes);
    if (thread) PyEval_RestoreThread(thread);
}

zl_lease_t *zl_as_lease(PyObject *object) {
    if (Py_TYPE(object) == zl_lease_type) return (zl_lease_t *)object;
    PyErr_Format(PyExc_TypeError, "expected a Lease, got %R", Py_TYPE(object));
    return NULL;
}

zl_lease_t *zl_lease_adopt(zl_pool_t *pool, uint32_t block) {
    zl_lease_t *lease = PyObject_New(zl_lease_t, zl_lease_type);
    if (!lease) {
        zl_release(pool, block);
        return NULL;
    }
    zl_use_pool(pool);
    lease->pool = pool;
    lease->block = block;
    lease->slab = pool->blocks[block].slab;
    lease->ordinal = -1;
    lease->streams = NULL;
    lease->address = pool->blocks[block].kind == ZL_DEVICE_DATA ? NULL : zl_address(pool, block);
    lease->size_bytes = zl_size_bytes(pool, block);
    return lease;
}

static void lease_dealloc(zl_lease_t *lease) {
    zl_release(lease->pool, lease->block);
    zl_unuse_pool(lease->pool);
    Py_XDECREF(lease->streams);
    PyObject_Free(lease);
    Py_DECREF(zl_lease_type);
}

static zl_lease_t *allocate_from(zl_pool_t *pool, uint64_t size_bytes, zl_kind_t kind) {
    uint32_t block;
    if (kind == ZL_DATA && ZL_PEEK(pool->header->settings.pin)) { /* while it changes, either value will do */
        PyObject *pinned = PyObject_CallFunction(zl_hooks.allocate_pinned, "K", (unsigned long long)size_bytes);
        if (pinned != Py_None) return (zl_lease_t *)pinned;
        Py_DECREF(pinned);
    }
    /* Allocating a huge page or more may spend milliseconds on collapsing small pages, so let other threads run. */
    PyThreadState *thread = size_bytes >= ZL_HUGE_PAGE_BYTES ? PyEval_SaveThread() : NULL;
    zl_status_t status = zl_alloc(pool, size_bytes, kind, false, &block);
    if (thread) PyEval_RestoreThread(thread);
    if (!status) return zl_lease_adopt(pool, block);
    if (status == ZL_GAVE_UP) return zl_raise(status, pool);
    return (zl_lease_t *)PyObject_CallFunction(zl_hooks.grow, "KKi", (unsigned long long)(uintptr_t)pool,
                                               (unsigned long long)size_bytes, kind);
}

zl_lease_t *zl_lease_allocate(zl_pool_t *pool, uint64_t size_bytes, zl_kind_t kind) {
    zl_lease_t *lease = NULL;
    if (pool) ZL_TRACED("allocate", lease = allocate_from(pool, size_bytes, kind));
    return lease;
}

zl_pool_t *zl_mapped_pool(uint64_t id) {
    if (!home || zl_id(home) != id) return zl_find_pool(id);
    zl_use_pool(home);
    return home;
}

/* Takes a use of the handle's pool. If this process has not mapped it, the hook `join` finds a descriptor for it. */
static zl_pool_t *pool_of(const zl_handle_t *handle) {
    if (!zl_home()) return NULL;
    zl_pool_t *pool = zl_mapped_pool(handle->pool_id);
    zl_close_stale_pools(!pool);
    if (pool) return pool;
    int64_t fd = zl_take_integer(
        PyObject_CallFunction(zl_hooks.join, "Kii", (unsigned long long)handle->pool_id, handle->pid, handle->fd));
    if (fd < 0) return NULL;
    zl_status_t status = zl_open((int)fd, &pool);
    if (status) return zl_raise(status, NULL);
    zl_note_guest(pool);
    return pool;
}

zl_lease_t *zl_lease_claim(const char *bytes, size_t size_bytes, zl_kind_t kind) {
    zl_handle_t handle;
    zl_status_t status = zl_handle_read(bytes, size_bytes, &handle);
    if (status) return zl_raise(status, NULL);
    zl_pool_t *pool = pool_of(&handle);
    if (!pool) return NULL;
    status = zl_claim(pool, &handle, kind);
    zl_lease_t *lease = status ? zl_raise(status, pool) : zl_lease_adopt(pool, handle.block);
    zl_unuse_pool(pool);
    return lease;
}

static PyObject *seal(const zl_handle_t *handle, PyObject *extra) {
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)sizeof *handle + PyBytes_Size(extra));
    if (bytes) zl_handle_write(handle, PyBytes_AsString(extra), (uint32_t)PyBytes_Size(extra), PyBytes_AsString(bytes));
    return bytes;
}

static PyObject *lease_name(zl_lease_t *lease, PyObject *extra) {
    zl_handle_t handle;
    if (PyBytes_Size(extra) < 0) return NULL;
    zl_name(lease->pool, lease->block, &handle);
    return seal(&handle, extra);
}

static PyObject *lease_offer(zl_lease_t *lease, PyObject *const *args, Py_ssize_t count) {
    if (!zl_expect_arguments(count, 2) || PyBytes_Size(args[0]) < 0) return NULL;
    zl_lease_t *scope = args[1] == Py_None ? NULL : zl_as_lease(args[1]);
    if (args[1] != Py_None && !scope) return NULL;
    zl_handle_t handle;
    zl_status_t status =
        zl_offer(lease->pool, lease->block, scope && scope->pool == lease->pool ? scope->block : 0, &handle);
    if (status) return zl_raise(status, lease->pool);
    PyObject *bytes = seal(&handle, args[0]);
    if (!bytes) zl_retire(lease->pool, &handle);
    return bytes;
}

static PyObject *lease_kind(zl_lease_t *lease, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLong(lease->pool->blocks[lease->block].kind);
}

static PyObject *lease_copy_from(zl_lease_t *lease, PyObject *object) {
    zl_lease_t *source = zl_as_lease(object);
    if (!source) return NULL;
    if (lease->size_bytes != source->size_bytes || !lease->address || !source->address || lease->streams ||
        source->streams)
        return PyErr_Format(PyExc_ValueError, "a copy needs two host blocks of one size");
    ZL_TRACED("copy", zl_copy_without_gil(lease->address, source->address, lease->size_bytes));
    zl_count_with_gil(lease->pool, ZL_BYTES_COPIED, lease->size_bytes);
    Py_RETURN_NONE;
}

static int lease_buffer(zl_lease_t *lease, Py_buffer *buffer, int flags) {
    if (!lease->address || lease->streams) {
        buffer->obj = NULL;
        PyErr_SetString(PyExc_BufferError, "this block is on a GPU, where the CPU cannot read it");
        return -1;
    }
    return PyBuffer_FillInfo(buffer, (PyObject *)lease, lease->address, (Py_ssize_t)lease->size_bytes, 0, flags);
}

static PyObject *allocate(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    zl_pool_t *pool = count == 2 ? zl_home() : zl_expect_arguments(count, 3) ? zl_pool_from(args[2]) : NULL;
    if (!pool) return NULL;
    uint64_t size_bytes = PyLong_AsUnsignedLongLong(args[0]);
    long kind = PyErr_Occurred() ? 0 : PyLong_AsLong(args[1]);
    return PyErr_Occurred() ? NULL : (PyObject *)zl_lease_allocate(pool, size_bytes, (zl_kind_t)kind);
}

static PyObject *try_allocate(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address, size_bytes;
    int kind, may_grow, error;
    if (!PyArg_ParseTuple(args, "KKip", &address, &size_bytes, &kind, &may_grow)) return NULL;
    zl_pool_t *pool = (zl_pool_t *)(uintptr_t)address;
    uint32_t block;
    zl_status_t status;
    Py_BEGIN_ALLOW_THREADS
    status = zl_alloc(pool, size_bytes, (zl_kind_t)kind, may_grow, &block);
    error = errno;
    Py_END_ALLOW_THREADS
    errno = error;
    if (status == ZL_SYSTEM || status == ZL_GAVE_UP) return zl_raise(status, pool);
    return status ? PyLong_FromLong(status) : (PyObject *)zl_lease_adopt(pool, block);
}

static PyObject *claim(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    char *bytes;
    Py_ssize_t size_bytes;
    if (!zl_expect_arguments(count, 2) || PyBytes_AsStringAndSize(args[0], &bytes, &size_bytes)) return NULL;
    long kind = PyLong_AsLong(args[1]);
    return PyErr_Occurred() ? NULL : (PyObject *)zl_lease_claim(bytes, (size_t)size_bytes, (zl_kind_t)kind);
}

static PyObject *retire(PyObject *Py_UNUSED(module), PyObject *sealed) {
    char *bytes;
    Py_ssize_t size_bytes;
    zl_handle_t handle;
    if (PyBytes_AsStringAndSize(sealed, &bytes, &size_bytes)) return NULL;
    zl_status_t status = zl_handle_read(bytes, (size_t)size_bytes, &handle);
    if (status) return zl_raise(status, NULL);
    zl_pool_t *pool = zl_find_pool(handle.pool_id); /* a pool stays mapped while we have tickets in it */
    if (pool) {
        status = zl_retire(pool, &handle);
        zl_unuse_pool(pool);
    }
    return status ? zl_raise(status, NULL) : Py_NewRef(Py_None);
}

static PyObject *copy_out(PyObject *Py_UNUSED(module), PyObject *args) {
    zl_lease_t *block;
    Py_ssize_t start, size;
    int as_bytes = false;
    if (!PyArg_ParseTuple(args, "O!nn|p", zl_lease_type, &block, &start, &size, &as_bytes)) return NULL;
    if (start < 0 || size < 0 || (uint64_t)start + (uint64_t)size > block->size_bytes)
        return PyErr_Format(PyExc_ValueError, "the range is outside the block");
    PyObject *copy = (as_bytes ? PyBytes_FromStringAndSize : PyByteArray_FromStringAndSize)(NULL, size);
    if (!copy) return NULL;
    char *to = (as_bytes ? PyBytes_AsString : PyByteArray_AsString)(copy);
    uintptr_t first = zl_round_up((uintptr_t)to, ZL_HUGE_PAGE_BYTES);
    uintptr_t end = ((uintptr_t)to + (size_t)size) / ZL_HUGE_PAGE_BYTES * ZL_HUGE_PAGE_BYTES;
    Py_BEGIN_ALLOW_THREADS
    if (first < end) madvise((void *)first, end - first, MADV_HUGEPAGE); /* as NumPy does for its own arrays */
    memcpy(to, block->address + start, (size_t)size);
    Py_END_ALLOW_THREADS
    return copy;
}

static PyObject *forget_home(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    home = NULL;
    Py_RETURN_NONE;
}

int zl_install_leases(PyObject *module) {
    _Static_assert(sizeof(void *) == sizeof(unsigned long long), "a pool needs a 64-bit address space");
    static PyMemberDef members[] = {
        {"pool", T_ULONGLONG, offsetof(zl_lease_t, pool), READONLY, NULL},
        {"address", T_ULONGLONG, offsetof(zl_lease_t, address), READONLY, NULL},
        {"nbytes", T_ULONGLONG, offsetof(zl_lease_t, size_bytes), READONLY, NULL},
        {"block", T_UINT, offsetof(zl_lease_t, block), READONLY, NULL},
        {"slab", T_UINT, offsetof(zl_lease_t, slab), READONLY, NULL},
        {"ordinal", T_INT, offsetof(zl_lease_t, ordinal), READONLY, NULL},
        {"streams", T_OBJECT, offsetof(zl_lease_t, streams), READONLY, NULL},
        {0},
    };
    static PyMethodDef methods[] = {
        {"name", (PyCFunction)lease_name, METH_O, NULL},
        {"offer", ZL_FAST(lease_offer)},
        {"copy_from", (PyCFunction)lease_copy_from, METH_O, NULL},
        {0},
    };
    static PyGetSetDef properties[] = {{"kind", (getter)lease_kind, NULL, NULL, NULL}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, lease_dealloc}, {Py_tp_members, members},        {Py_tp_methods, methods},
        {Py_tp_getset, properties},     {Py_bf_getbuffer, lease_buffer}, {0},
    };
    static PyType_Spec spec = {"zerolink_mp._native.Lease", sizeof(zl_lease_t), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    static PyMethodDef functions[] = {
        {"allocate", ZL_FAST(allocate)},
        {"try_allocate", try_allocate, METH_VARARGS, NULL},
        {"claim", ZL_FAST(claim)},
        {"retire", retire, METH_O, NULL},
        {"copy_out", copy_out, METH_VARARGS, NULL},
        {"forget_home", forget_home, METH_NOARGS, NULL},
        {0},
    };
    zl_lease_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return !zl_lease_type || PyModule_AddType(module, zl_lease_type) || PyModule_AddFunctions(module, functions);
}
