/* Which storage stands for which block in this process, in both directions.
 *
 * The link is torch's own weak reference. It keeps the storage's C++ address from being reused, so that address names
 * the storage. Nothing is told when a storage ends: its record stays until the block's number is next used. And torch
 * can point a storage elsewhere, so a record is believed only while the storage's memory is still the block's. */
#include "python/glue.h"

enum { CHUNK_RECORDS = 1024, CHUNKS = ZL_MAX_BLOCKS / CHUNK_RECORDS };

typedef struct record {
    uintptr_t storage; /* 0 for none */
    uint64_t pool_id, generation;
    uint32_t block;
    /* For a slab's block. Torch's reference would revive a storage that the collector is about to rob of its lease. */
    PyObject *python_weak;
    struct record *next; /* in its bucket */
} record_t;

static record_t **chunks[ZL_MAX_POOLS]; /* by pool and block; records never move */
static record_t **buckets;              /* by storage */
static unsigned bucket_bits;
static size_t record_count;
static bool has_met_slabs;
static PyObject *lease_attribute; /* the name under which a storage over a slab keeps its Lease */

static record_t *record_for(const zl_lease_t *lease) {
    record_t ***pool_chunks = &chunks[lease->pool->registry_index];
    if (!*pool_chunks && !(*pool_chunks = calloc(CHUNKS, sizeof **pool_chunks))) return (record_t *)PyErr_NoMemory();
    record_t **chunk = &(*pool_chunks)[lease->block / CHUNK_RECORDS];
    if (!*chunk && !(*chunk = calloc(CHUNK_RECORDS, sizeof **chunk))) return (record_t *)PyErr_NoMemory();
    return &(*chunk)[lease->block % CHUNK_RECORDS];
}

/* The link that leads to the storage's record, or else the one at the end of its bucket. */
static record_t **link_to(uintptr_t storage) {
    record_t **link = &buckets[storage * UINT64_C(0x9e3779b97f4a7c15) >> (64 - bucket_bits)];
    while (*link && (*link)->storage != storage) link = &(*link)->next;
    return link;
}

/* Without memory for more buckets, the old ones still serve. */
static void rehash(unsigned bits) {
    record_t **old = buckets, **fresh = calloc((size_t)1 << bits, sizeof *fresh);
    if (!fresh) return;
    size_t old_count = old ? (size_t)1 << bucket_bits : 0;
    buckets = fresh;
    bucket_bits = bits;
    for (size_t i = 0; i < old_count; i++) {
        for (record_t *record = old[i], *next; record; record = next) {
            next = record->next;
            record->next = NULL;
            *link_to(record->storage) = record;
        }
    }
    free(old);
}

static int free_weak(uintptr_t storage) { return zl_take_truth(zl_call_on_address(zl_hooks.free_weak, storage)); }

static int forget(record_t *record) {
    uintptr_t storage = record ? record->storage : 0;
    if (!storage) return 0;
    *link_to(storage) = record->next;
    record->storage = 0;
    Py_CLEAR(record->python_weak);
    record_count--;
    return free_weak(storage);
}

/* A lease on a slab's block knows its GPU and its streams, so the storage keeps that very object. */
static int lease_on(PyObject *storage, zl_lease_t **lease) {
    PyObject *noted = PyObject_GetAttr(storage, lease_attribute);
    if (noted && Py_TYPE(noted) == zl_lease_type)
        *lease = (zl_lease_t *)noted;
    else
        Py_XDECREF(noted);
    return noted ? 0 : -1;
}

static int lease_in(const record_t *record, zl_lease_t **lease) {
    zl_pool_t *pool = zl_mapped_pool(record->pool_id);
    if (!pool) return 0;
    bool held = record->block < pool->max_blocks && zl_retain_if_held(pool, record->block, record->generation);
    if (held) *lease = zl_lease_adopt(pool, record->block);
    zl_unuse_pool(pool);
    return held && !*lease ? -1 : 0;
}

int zl_lease_of(PyObject *storage, zl_lease_t **lease) {
    *lease = NULL;
    int64_t address = zl_take_integer(ZL_ASK(storage, _cdata));
    if (address == -1) return -1;
    const record_t *record = *link_to((uintptr_t)address);
    if (record && !record->python_weak ? lease_in(record, lease) : has_met_slabs && lease_on(storage, lease)) return -1;
    if (!*lease) return 0;
    address = zl_take_integer(ZL_ASK(storage, data_ptr));
    if (address <= 0 || (uintptr_t)address != (uintptr_t)(*lease)->address) Py_CLEAR(*lease);
    return address == -1 ? -1 : 0;
}

PyObject *zl_known_storage(const zl_lease_t *lease) {
    const record_t *record = record_for(lease);
    if (!record) return NULL;
    if (!record->storage || record->pool_id != zl_id(lease->pool) ||
        record->generation != lease->pool->blocks[lease->block].generation)
        Py_RETURN_NONE;
    PyObject *storage = record->python_weak ? PyObject_CallNoArgs(record->python_weak)
                                            : zl_call_on_address(zl_hooks.from_weak, record->storage);
    if (!storage || storage == Py_None) return storage;
    zl_lease_t *current;
    int failed = zl_lease_of(storage, &current);
    bool same = current && current->pool == lease->pool && current->block == lease->block;
    Py_XDECREF((PyObject *)current);
    if (same) return storage;
    Py_DECREF(storage);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* Takes over both weak references, unless it fails. */
static int remember(const zl_lease_t *lease, uintptr_t storage, PyObject *python_weak) {
    record_t *record = record_for(lease);
    if (!record || forget(record) || forget(*link_to(storage))) return -1;
    *record = (record_t){.storage = storage,
                         .pool_id = zl_id(lease->pool),
                         .generation = lease->pool->blocks[lease->block].generation,
                         .block = lease->block,
                         .python_weak = python_weak};
    *link_to(storage) = record;
    if (++record_count >> bucket_bits) rehash(bucket_bits + 1);
    return 0;
}

/* What may start the garbage collector, and so let other threads run, comes before the look. */
PyObject *zl_introduce(zl_lease_t *lease, PyObject *storage) {
    PyObject *python_weak = NULL;
    has_met_slabs |= lease->slab != 0;
    if (lease->slab && (PyObject_SetAttr(storage, lease_attribute, (PyObject *)lease) ||
                        !(python_weak = PyWeakref_NewRef(storage, NULL))))
        return NULL;
    int64_t weak = zl_take_integer(ZL_ASK(storage, _weak_ref));
    PyObject *standing = weak == -1 ? NULL : zl_known_storage(lease);
    if (standing == Py_None) {
        Py_CLEAR(standing);
        if (!remember(lease, (uintptr_t)weak, python_weak)) return Py_NewRef(storage);
    }
    Py_XDECREF(python_weak);
    if (standing && free_weak((uintptr_t)weak)) Py_CLEAR(standing);
    return standing;
}

static PyObject *lease_of(PyObject *Py_UNUSED(module), PyObject *storage) {
    zl_lease_t *lease;
    return zl_lease_of(storage, &lease) ? NULL : lease ? (PyObject *)lease : Py_NewRef(Py_None);
}

int zl_install_identities(PyObject *module) {
    static PyMethodDef functions[] = {{"lease_of", lease_of, METH_O, NULL}, {0}};
    rehash(8);
    if (!buckets) PyErr_NoMemory();
    return !buckets || !(lease_attribute = PyUnicode_InternFromString("_zerolink_lease")) ||
           PyModule_AddFunctions(module, functions);
}
