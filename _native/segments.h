/* The allocator that torch.cuda.MemPool calls for its segments. Each segment is a lent slab (slabs.h).
 *
 * Torch calls with its allocator's lock held, and another thread may want that lock while it has the GIL. So nothing
 * here may call Python: it hands over the driver's functions beforehand, and exports a segment when it is first sent.
 */
#ifndef ZL_SEGMENTS_H
#define ZL_SEGMENTS_H

#include "slabs.h"

/* cffi: begin */
typedef struct zl_driver {
    int (*cuCtxPushCurrent)(void *context);
    int (*cuCtxPopCurrent)(void **context);
    int (*cuCtxSynchronize)(void);
    int (*cuMemCreate)(uint64_t *handle, size_t size_bytes, const void *properties, uint64_t flags);
    int (*cuMemRelease)(uint64_t handle);
    int (*cuMemAddressReserve)(uint64_t *address, size_t size_bytes, size_t alignment, uint64_t hint, uint64_t flags);
    int (*cuMemAddressFree)(uint64_t address, size_t size_bytes);
    int (*cuMemMap)(uint64_t address, size_t size_bytes, size_t offset, uint64_t handle, uint64_t flags);
    int (*cuMemUnmap)(uint64_t address, size_t size_bytes);
    int (*cuMemSetAccess)(uint64_t address, size_t size_bytes, const void *grants, size_t count);
} zl_driver_t;

typedef struct zl_source { /* where one GPU's segments come from */
    zl_driver_t driver;
    zl_pool_t *pool;
    void *context;
    const void *properties; /* a CUmemAllocationProp */
    uint64_t granularity_bytes;
    uint64_t peers; /* a bit for each other ordinal that can be given access */
    uint32_t device;
} zl_source_t;

typedef struct zl_segment {
    uint64_t address, size_bytes, handle;
    zl_pool_t *pool;
    uint32_t block;
} zl_segment_t;

int zl_segments_serve(int ordinal, const zl_source_t *source); /* keeps the pointer; 0 if the ordinal is too high */
int zl_segment_at(uint64_t address, zl_segment_t *segment);
/* cffi: end */

#endif
