/* The allocator that torch.cuda.MemPool calls for its segments. Each segment is a ZL_SLAB_LENT slab.
 *
 * Torch calls with its allocator's lock taken, and another thread may want that lock while it has the GIL. So nothing
 * here may call Python. Python hands over the driver's functions beforehand, and exports a segment when a tensor in it
 * is first sent. */
#include "device/device.h"

#define EXPORTED __attribute__((visibility("default"), used))

enum { MAX_ORDINALS = 64, LOCATION_DEVICE = 1, READ_WRITE = 3, OUT_OF_MEMORY = 2 };

typedef struct node {
    zl_segment_t segment;
    struct node *next;
} node_t;

static const zl_source_t *_Atomic sources[MAX_ORDINALS];
static node_t *nodes; /* under the process lock */

static _Thread_local int refused_ordinal = -1;

int zl_segments_take_refusal(int ordinal) {
    if (refused_ordinal != ordinal) return 0;
    refused_ordinal = -1;
    return 1;
}

int zl_segments_serve(int ordinal, const zl_source_t *source) {
    if (ordinal < 0 || ordinal >= MAX_ORDINALS) return 0;
    sources[ordinal] = source;
    return 1;
}

static node_t **link_to(uint64_t address) {
    node_t **link = &nodes;
    while (*link && address - (*link)->segment.address >= (*link)->segment.size_bytes) link = &(*link)->next;
    return link;
}

int zl_segment_at(uint64_t address, zl_segment_t *segment) {
    zl_process_lock();
    node_t *node = *link_to(address);
    if (node) *segment = node->segment;
    zl_process_unlock();
    return node != NULL;
}

uint64_t zl_segments_bytes(void) {
    uint64_t size_bytes = 0;
    zl_process_lock();
    for (node_t *node = nodes; node; node = node->next) size_bytes += node->segment.size_bytes;
    zl_process_unlock();
    return size_bytes;
}

static int grant(const zl_driver_t *driver, const zl_segment_t *segment, int ordinal) {
    const int32_t description[] = {LOCATION_DEVICE, ordinal, READ_WRITE}; /* a CUmemAccessDesc */
    return driver->cuMemSetAccess(segment->address, segment->size_bytes, description, 1);
}

/* Makes room on a full GPU, though not at once: a slab's memory is free only when each process has unmapped it. Python
 * does that, so we cannot wait for it here. */
static void retire_empty_slabs(const zl_source_t *source) {
    zl_sweep(source->pool, true);
    zl_device_trim(source->pool, source->device, true);
}

static bool map(const zl_source_t *source, int ordinal, zl_segment_t *segment) {
    const zl_driver_t *driver = &source->driver;
    int status = driver->cuMemCreate(&segment->handle, segment->size_bytes, source->properties, 0);
    if (status == OUT_OF_MEMORY) retire_empty_slabs(source);
    if (status) return false;
    if (!driver->cuMemAddressReserve(&segment->address, segment->size_bytes, source->granularity_bytes, 0, 0)) {
        if (!driver->cuMemMap(segment->address, segment->size_bytes, 0, segment->handle, 0)) {
            if (!grant(driver, segment, ordinal)) {
                for (uint64_t peers = source->peers; peers; peers &= peers - 1)
                    grant(driver, segment, (int)zl_lowest_bit(peers));
                return true;
            }
            driver->cuMemUnmap(segment->address, segment->size_bytes);
        }
        driver->cuMemAddressFree(segment->address, segment->size_bytes);
    }
    driver->cuMemRelease(segment->handle);
    return false;
}

static bool open_slab(const zl_source_t *source, zl_segment_t *segment) {
    uint32_t slab;
    segment->pool = source->pool;
    if (zl_alloc(source->pool, ZL_SLAB_RECORD_BYTES, ZL_SLAB, true, &slab)) return false;
    zl_status_t status = zl_slab_open(source->pool, slab, source->device, segment->size_bytes, ZL_SLAB_LENT,
                                      segment->size_bytes, &segment->block);
    zl_release(source->pool, slab);
    return !status;
}

static void forget(const zl_source_t *source, const zl_segment_t *segment) {
    zl_release(segment->pool, segment->block);
    zl_device_trim(source->pool, source->device, false);
}

/* NULL makes torch free its cache, try again, and then raise its own OutOfMemoryError. */
static void *allocate(size_t size_bytes, int ordinal) {
    const zl_source_t *source = ordinal >= 0 && ordinal < MAX_ORDINALS ? sources[ordinal] : NULL;
    node_t *node = source && size_bytes ? malloc(sizeof *node) : NULL;
    if (!node) return NULL;
    node->segment.size_bytes = zl_round_up(size_bytes, source->granularity_bytes);
    bool recorded = open_slab(source, &node->segment), mapped = false;
    if (!recorded) {
        retire_empty_slabs(source);
        recorded = open_slab(source, &node->segment);
    }
    if (recorded && !source->driver.cuCtxPushCurrent(source->context)) {
        void *context;
        mapped = map(source, ordinal, &node->segment);
        source->driver.cuCtxPopCurrent(&context);
    }
    if (!mapped) {
        if (recorded) forget(source, &node->segment);
        free(node);
        return NULL;
    }
    zl_process_lock();
    node->next = nodes;
    nodes = node;
    zl_process_unlock();
    return (void *)(uintptr_t)node->segment.address;
}

/* Torch expects this to wait for the GPU's queued work, as cudaFree does. If the wait fails, the segment stays until
 * the process ends. */
static void release(void *address, int ordinal) {
    zl_process_lock();
    node_t **link = link_to((uintptr_t)address), *node = *link;
    if (node) *link = node->next;
    zl_process_unlock();
    if (!node) return;
    const zl_source_t *source = sources[ordinal];
    const zl_driver_t *driver = &source->driver;
    const zl_segment_t *segment = &node->segment;
    if (!driver->cuCtxPushCurrent(source->context)) {
        void *context;
        if (!driver->cuCtxSynchronize() && !driver->cuMemUnmap(segment->address, segment->size_bytes)) {
            driver->cuMemAddressFree(segment->address, segment->size_bytes);
            driver->cuMemRelease(segment->handle);
            forget(source, segment);
        }
        driver->cuCtxPopCurrent(&context);
    }
    free(node);
}

/* The waiter would call Python. */
EXPORTED void *zl_segment_alloc(size_t size_bytes, int ordinal, void *stream) {
    (void)stream;
    zl_without_waiter = true;
    void *address = allocate(size_bytes, ordinal);
    refused_ordinal = address ? -1 : ordinal;
    zl_without_waiter = false;
    return address;
}

EXPORTED void zl_segment_free(void *address, size_t size_bytes, int ordinal, void *stream) {
    (void)size_bytes, (void)stream;
    zl_without_waiter = true;
    release(address, ordinal);
    zl_without_waiter = false;
}
