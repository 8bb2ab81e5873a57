/* Which storage stands for which block in this process, in both directions.
 *
 * An entry has torch's own weak reference to the storage. That keeps the storage's C++ address from being reused, so
 * the address can name it. We are not told when a storage ends, so its entry stays until the block's index is next
 * used, or until trim_heap(). And torch can point a storage at other memory, as a resize does, so an entry is believed
 * only while the storage's memory is still the block's. */
#include "python/glue.h"

#include <malloc.h>

enum { CHUNK_ENTRIES = 1024, CHUNKS = ZL_MAX_BLOCKS / CHUNK_ENTRIES, FEWEST_BUCKET_BITS = 8 };

typedef struct entry {
    uintptr_t storage; /* 0 for none */
    uint64_t pool_id, generation;
    uint32_t block;
    /* For a block on a GPU, whose Lease is an attribute of the storage's Python object. Torch's weak reference could
     * revive a storage whose attributes the garbage collector is about to clear, and Python's cannot. */
    PyObject *python_weak;
    struct entry *next; /* in its bucket */
} entry_t;

/* trim_heap() frees chunks, so a pointer to an entry must not be kept while Python code can run. */
static entry_t **chunks[ZL_MAX_POOLS]; /* by pool and block */
static entry_t **buckets;              /* by storage */
static unsigned bucket_bits;
static size_t entry_count;
static bool has_met_gpus;
static PyObject *lease_attribute; /* the name under which a storage on a GPU keeps its Lease */

static entry_t *entry_for(const zl_lease_t *lease) {
    entry_t ***pool_chunks = &chunks[lease->pool->registry_index];
    if (!*pool_chunks && !(*pool_chunks = calloc(CHUNKS, sizeof **pool_chunks))) return (entry_t *)PyErr_NoMemory();
    entry_t **chunk = &(*pool_chunks)[lease->block / CHUNK_ENTRIES];
    if (!*chunk && !(*chunk = calloc(CHUNK_ENTRIES, sizeof **chunk))) return (entry_t *)PyErr_NoMemory();
    return &(*chunk)[lease->block % CHUNK_ENTRIES];
}

/* The link that leads to the storage's entry, or else the one at the end of its bucket. */
static entry_t **link_to(uintptr_t storage) {
    entry_t **link = &buckets[storage * UINT64_C(0x9e3779b97f4a7c15) >> (64 - bucket_bits)];
    while (*link && (*link)->storage != storage) link = &(*link)->next;
    return link;
}

/* Without memory for more buckets, the old ones still serve. */
static void rehash(unsigned bits) {
    entry_t **old = buckets, **fresh = calloc((size_t)1 << bits, sizeof *fresh);
    if (!fresh) return;
    size_t old_count = old ? (size_t)1 << bucket_bits : 0;
    buckets = fresh;
    bucket_bits = bits;
    for (size_t i = 0; i < old_count; i++) {
        for (entry_t *entry = old[i], *next; entry; entry = next) {
            next = entry->next;
            entry->next = NULL;
            *link_to(entry->storage) = entry;
        }
    }
    free(old);
}

/* Before torch 2.10 a storage's attributes last as long as its last weak reference, so this can run any Python code. */
static int free_weak(uintptr_t storage) {
    return storage ? zl_take_truth(zl_call_on_address(zl_hooks.free_weak, storage)) : 0;
}

/* Returns the entry's weak reference, or 0. The caller frees it once it has done with all entries. */
static uintptr_t forget(entry_t *entry) {
    uintptr_t storage = entry ? entry->storage : 0;
    if (!storage) return 0;
    *link_to(storage) = entry->next;
    entry->storage = 0;
    Py_CLEAR(entry->python_weak);
    entry_count--;
    return storage;
}

/* For a block on a GPU. Its Lease knows its GPU and its streams, so the storage keeps that very object. */
static int lease_on(PyObject *storage, zl_lease_t **lease) {
    PyObject *noted = PyObject_GetAttr(storage, lease_attribute);
    if (noted && Py_TYPE(noted) == zl_lease_type)
        *lease = (zl_lease_t *)noted;
    else
        Py_XDECREF(noted);
    return noted ? 0 : -1;
}

static int lease_in(const entry_t *entry, zl_lease_t **lease) {
    zl_pool_t *pool = zl_mapped_pool(entry->pool_id);
    if (!pool) return 0;
    bool held = entry->block < pool->max_blocks && zl_retain_if_held(pool, entry->block, entry->generation);
    if (held) *lease = zl_lease_adopt(pool, entry->block);
    zl_unuse_pool(pool);
    return held && !*lease ? -1 : 0;
}

static int known_lease(PyObject *storage, uintptr_t implementation, zl_lease_t **lease) {
    const entry_t *entry = *link_to(implementation);
    if (entry && !entry->python_weak ? lease_in(entry, lease) : has_met_gpus && lease_on(storage, lease)) return -1;
    if (!*lease) return 0;
    int64_t address = zl_take_integer(ZL_ASK(storage, data_ptr));
    if (address <= 0 || (uintptr_t)address != (uintptr_t)(*lease)->address) Py_CLEAR(*lease);
    return address == -1 ? -1 : 0;
}

int zl_lease_of_fields(const zl_storage_fields_t *storage, zl_lease_t **lease) {
    const entry_t *entry = *link_to((uintptr_t)storage);
    *lease = NULL;
    if (entry && lease_in(entry, lease)) return -1;
    if (*lease && (*lease)->address != storage->data) Py_CLEAR(*lease);
    return 0;
}

int zl_lease_of(PyObject *storage, zl_lease_t **lease) {
    *lease = NULL;
    int64_t implementation = zl_take_integer(ZL_ASK(storage, _cdata));
    if (implementation == -1 || known_lease(storage, (uintptr_t)implementation, lease)) return -1;
    const void *born = *lease ? NULL : zl_born_memory((uintptr_t)implementation);
    if (born && zl_lease_born_at(born, lease)) return -1;
    if (!born || !*lease) return 0;
    /* Torch made this storage under use_pool(), and we meet it for the first time. */
    PyObject *standing = zl_introduce(*lease, storage);
    if (!standing) Py_CLEAR(*lease);
    Py_XDECREF(standing);
    return standing ? 0 : -1;
}

PyObject *zl_known_storage(const zl_lease_t *lease) {
    const entry_t *entry = entry_for(lease);
    if (!entry) return NULL;
    if (!entry->storage || entry->pool_id != zl_id(lease->pool) ||
        entry->generation != lease->pool->blocks[lease->block].generation)
        Py_RETURN_NONE;
    PyObject *storage = entry->python_weak ? PyObject_CallNoArgs(entry->python_weak)
                                           : zl_call_on_address(zl_hooks.from_weak, entry->storage);
    if (!storage || storage == Py_None) return storage;
    zl_lease_t *current = NULL;
    int64_t implementation = zl_take_integer(ZL_ASK(storage, _cdata));
    int failed = implementation == -1 || known_lease(storage, (uintptr_t)implementation, &current);
    bool same = current && current->pool == lease->pool && current->block == lease->block;
    Py_XDECREF((PyObject *)current);
    if (same) return storage;
    Py_DECREF(storage);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* Takes over both weak references, unless it fails. `stale` gets those that they replace. */
static int remember(const zl_lease_t *lease, uintptr_t storage, PyObject *python_weak, uintptr_t stale[2]) {
    entry_t *entry = entry_for(lease);
    if (!entry) return -1;
    stale[0] = forget(entry);
    stale[1] = forget(*link_to(storage));
    *entry = (entry_t){.storage = storage,
                       .pool_id = zl_id(lease->pool),
                       .generation = lease->pool->blocks[lease->block].generation,
                       .block = lease->block,
                       .python_weak = python_weak};
    *link_to(storage) = entry;
    if (++entry_count >> bucket_bits) rehash(bucket_bits + 1);
    return 0;
}

/* Making Python objects can start the garbage collector, and so let another thread run and give the block a storage. So
 * they are all made before zl_known_storage() is asked. */
PyObject *zl_introduce(zl_lease_t *lease, PyObject *storage) {
    PyObject *python_weak = NULL;
    has_met_gpus |= lease->streams != NULL;
    if (lease->streams && (PyObject_SetAttr(storage, lease_attribute, (PyObject *)lease) ||
                           !(python_weak = PyWeakref_NewRef(storage, NULL))))
        return NULL;
    int64_t weak = zl_take_integer(ZL_ASK(storage, _weak_ref));
    PyObject *standing = weak == -1 ? NULL : zl_known_storage(lease);
    if (standing == Py_None) {
        Py_CLEAR(standing);
        uintptr_t stale[2];
        if (!remember(lease, (uintptr_t)weak, python_weak, stale))
            return free_weak(stale[0]) || free_weak(stale[1]) ? NULL : Py_NewRef(storage);
    }
    Py_XDECREF(python_weak);
    if (standing && free_weak((uintptr_t)weak)) Py_CLEAR(standing);
    return standing;
}

int zl_introduce_fields(zl_lease_t *lease, zl_storage_fields_t *storage) {
    PyObject *standing = zl_known_storage(lease);
    if (!standing) return -1;
    Py_DECREF(standing);
    if (standing != Py_None) return 0;
    uintptr_t stale[2];
    if (remember(lease, (uintptr_t)storage, NULL, stale)) return -1;
    storage->weak_users++;
    return free_weak(stale[0]) || free_weak(stale[1]) ? -1 : 1;
}

static PyObject *lease_of(PyObject *Py_UNUSED(module), PyObject *storage) {
    zl_lease_t *lease;
    return zl_lease_of(storage, &lease) ? NULL : lease ? (PyObject *)lease : Py_NewRef(Py_None);
}

static PyObject *forget_storage(PyObject *Py_UNUSED(module), PyObject *storage) {
    int64_t address = zl_take_integer(ZL_ASK(storage, _cdata));
    return address == -1 || free_weak(forget(*link_to((uintptr_t)address))) ? NULL : Py_NewRef(Py_None);
}

/* A storage has a lease on its block, so an entry for a block with none can never be believed again. */
static bool is_leased(const entry_t *entry) {
    zl_pool_t *pool = zl_mapped_pool(entry->pool_id);
    if (!pool) return false;
    bool leased = entry->block < pool->max_blocks && pool->leases[entry->block] &&
                  pool->blocks[entry->block].generation == entry->generation;
    zl_unuse_pool(pool);
    return leased;
}

static int trim_chunk(entry_t **chunk) {
    bool is_needed = false;
    uintptr_t stale[CHUNK_ENTRIES], *end = stale;
    for (entry_t *entry = *chunk; entry < *chunk + CHUNK_ENTRIES; entry++) {
        if (entry->storage && is_leased(entry))
            is_needed = true;
        else
            *end++ = forget(entry);
    }
    if (!is_needed) {
        free(*chunk);
        *chunk = NULL;
    }
    while (end > stale)
        if (free_weak(*--end)) return -1;
    return 0;
}

/* A weak reference keeps only a hundred bytes of its storage, but those lie among all else that the tensor had, so
 * malloc can give none of their pages back. Even without them it returns only the top of its heap, unless asked. */
static PyObject *trim_heap(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    for (size_t pool = 0; pool < ZL_MAX_POOLS; pool++)
        for (size_t i = 0; chunks[pool] && i < CHUNKS; i++)
            if (chunks[pool][i] && trim_chunk(&chunks[pool][i])) return NULL;
    unsigned bits = FEWEST_BUCKET_BITS;
    while (entry_count >> bits) bits++;
    if (bits < bucket_bits) rehash(bits);
#ifdef __GLIBC__
    Py_BEGIN_ALLOW_THREADS
    malloc_trim(0);
    Py_END_ALLOW_THREADS
#endif
    Py_RETURN_NONE;
}

int zl_install_identities(PyObject *module) {
    static PyMethodDef functions[] = {
        {"lease_of", lease_of, METH_O, NULL},
        {"forget_storage", forget_storage, METH_O, NULL},
        {"trim_heap", trim_heap, METH_NOARGS, NULL},
        {0},
    };
    rehash(FEWEST_BUCKET_BITS);
    if (!buckets) PyErr_NoMemory();
    return !buckets || !(lease_attribute = PyUnicode_InternFromString("_zerolink_lease")) ||
           PyModule_AddFunctions(module, functions);
}
