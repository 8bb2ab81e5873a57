/* Blocks that torch and NumPy get from their own allocators, under use_pool().
 *
 * An allocator runs in the middle of an operation, perhaps without the GIL and with its library's locks taken. So
 * nothing here calls Python or waits for long, and whatever the pool cannot give at once is left to private memory.
 *
 * The library frees by address alone, on any thread. A table finds the block from the page in which it starts. It needs
 * no lock, so a fork cannot leave it locked: only the library's one user of an address touches that entry, and a node,
 * once made, stays. */
#include "python/glue.h"

enum { PAGE_BITS = 12, NODE_BITS = 12, NODE_ENTRIES = 1 << NODE_BITS, REST_NS = 1000 * 1000 * 1000 };
_Static_assert(ZL_LEAST_BIRTH_BYTES >= 1 << PAGE_BITS, "two blocks must not start in one page");

static void *_Atomic root[NODE_ENTRIES];
static _Thread_local zl_pool_t *serving; /* NULL outside use_pool() */
static _Thread_local unsigned depth;
static _Atomic uint64_t ceiling_bytes, resume_ns;
static unsigned refusal_counter;

static void *child(void *_Atomic *link, size_t entry_bytes, bool make) {
    void *node = *link, *fresh;
    if (node || !make || !(fresh = calloc(NODE_ENTRIES, entry_bytes))) return node;
    if (atomic_compare_exchange_strong(link, &node, fresh)) return fresh;
    free(fresh);
    return node;
}

static zl_birth_t *entry_at(const void *address, bool make) {
    uintptr_t page = (uintptr_t)address >> PAGE_BITS, top = page >> 2 * NODE_BITS;
    void *_Atomic *middle = top < NODE_ENTRIES ? child(&root[top], sizeof *middle, make) : NULL;
    zl_birth_t *leaf = middle ? child(&middle[(page >> NODE_BITS) % NODE_ENTRIES], sizeof *leaf, make) : NULL;
    return leaf ? &leaf[page % NODE_ENTRIES] : NULL;
}

const zl_birth_t *zl_birth_at(const void *address) {
    const zl_birth_t *birth = entry_at(address, false);
    return birth && birth->pool ? birth : NULL;
}

static zl_status_t allocate(zl_pool_t *pool, uint64_t size_bytes, uint32_t *block) {
    zl_status_t status = zl_alloc(pool, size_bytes, ZL_DATA, false, block);
    if (!status || status == ZL_GAVE_UP || (status = zl_sweep(pool, false))) return status;
    /* Private memory costs nothing until it is written, but the pool's is taken at once. */
    bool may_grow = ZL_PEEK(pool->header->heap.used_pages) * ZL_PAGE_BYTES + size_bytes <= ceiling_bytes;
    return zl_alloc(pool, size_bytes, ZL_DATA, may_grow, block);
}

void *zl_give_birth(size_t size_bytes) {
    zl_pool_t *pool = size_bytes >= ZL_LEAST_BIRTH_BYTES ? serving : NULL;
    if (!pool) return NULL;
    uint32_t block;
    zl_status_t status = ZL_GAVE_UP, failure = zl_lock_failure;
    if (!resume_ns || zl_now_ns() > resume_ns) {
        zl_without_python = true;
        status = allocate(pool, size_bytes, &block);
        zl_without_python = false;
        zl_lock_failure = failure;
        /* The lock's owner may be stopped, and then each allocation would wait in vain. */
        if (status == ZL_GAVE_UP || resume_ns) resume_ns = status == ZL_GAVE_UP ? zl_now_ns() + REST_NS : 0;
    }
    zl_birth_t *birth = status ? NULL : entry_at(zl_address(pool, block), true);
    if (!birth) {
        if (!status) zl_release(pool, block);
        zl_count(pool, refusal_counter, 1);
        return NULL;
    }
    zl_use_pool(pool);
    *birth = (zl_birth_t){pool, block};
    return zl_address(pool, block);
}

bool zl_end_birth(void *address) {
    zl_birth_t *entry = entry_at(address, false);
    if (!entry || !entry->pool) return false;
    zl_birth_t birth = *entry;
    entry->pool = NULL;
    zl_release(birth.pool, birth.block);
    zl_unuse_pool(birth.pool);
    return true;
}

/* Another thread may be resizing the storage, and so ending the birth. That must not leave us with a stray lease. */
int zl_lease_born_at(const void *address, zl_lease_t **lease) {
    const zl_birth_t *entry = zl_birth_at(address);
    zl_pool_t *pool = entry ? ZL_PEEK(entry->pool) : NULL;
    uint32_t block = pool ? ZL_PEEK(entry->block) : 0;
    *lease = NULL;
    if (!pool || !zl_retain_if_leased(pool, block)) return 0;
    if (!(*lease = zl_lease_adopt(pool, block))) return -1;
    if ((*lease)->address != address) Py_CLEAR(*lease);
    return 0;
}

static PyObject *start_serving(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    zl_pool_t *home = zl_home();
    if (!home) return NULL;
    serving = home;
    depth++;
    Py_RETURN_NONE;
}

static PyObject *stop_serving(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    if (depth && !--depth) serving = NULL;
    Py_RETURN_NONE;
}

/* A child that was started inside the block runs code that never asked for it. */
static void stop_in_child(void) {
    serving = NULL;
    depth = 0;
}

static PyObject *allow_growth(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long more_bytes;
    zl_pool_t *home = PyArg_ParseTuple(args, "KI", &more_bytes, &refusal_counter) ? zl_home() : NULL;
    if (home) ceiling_bytes = ZL_PEEK(home->header->heap.used_pages) * ZL_PAGE_BYTES + more_bytes;
    return home ? Py_NewRef(Py_None) : NULL;
}

static PyObject *lease_born_at(PyObject *Py_UNUSED(module), PyObject *number) {
    const void *address = PyLong_AsVoidPtr(number);
    zl_lease_t *lease;
    return PyErr_Occurred() || zl_lease_born_at(address, &lease) ? NULL
           : lease                                               ? (PyObject *)lease
                                                                 : Py_NewRef(Py_None);
}

int zl_install_births(PyObject *module) {
    static PyMethodDef functions[] = {
        {"start_serving", start_serving, METH_NOARGS, NULL},
        {"stop_serving", stop_serving, METH_NOARGS, NULL},
        {"allow_growth", allow_growth, METH_VARARGS, NULL},
        {"lease_born_at", lease_born_at, METH_O, NULL},
        {0},
    };
    pthread_atfork(NULL, NULL, stop_in_child);
    return PyModule_AddFunctions(module, functions);
}
