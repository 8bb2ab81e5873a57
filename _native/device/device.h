/* Blocks that lie in a slab rather than in the pool's own heap: GPU memory, and host memory that may be pinned.
 *
 * Offers: devices, their slabs, the blocks in those, and an allocator that lends slabs to torch.
 * Needs: pool. It links no CUDA library: Python makes the slabs, or hands over the driver's functions.
 * Locking: call with no lock; each call takes the locks that it needs.
 *
 * A ZL_SLAB block describes a slab. The slab's device owns a ticket for that block while the slab is in service, and
 * each process that has mapped or pinned the slab holds the block. A pinned slab's memory is part of the same block,
 * so its pages cannot be punched or reused until the last process has unpinned them. */
#ifndef ZL_DEVICE_H
#define ZL_DEVICE_H

#include "pool/pool.h"

/* cffi: begin */
typedef struct zl_slab_info {
    uint64_t size_bytes, generation;
    uint32_t device, in_service;
} zl_slab_info_t;

/* slabs.c. Adding a GPU that is known already only finds its number. */
zl_status_t zl_device_add(zl_pool_t *pool, const zl_device_t *wanted, uint32_t *device);
void zl_device_get(zl_pool_t *pool, uint32_t device, zl_device_t *record);
/* Sets `limit_bytes` and `cache_limit_bytes`, each unless it is UINT64_MAX. It ignores every other field, including
 * `reserved_bytes`, and it retires no slab: call zl_device_trim() for that. */
void zl_device_set_limits(zl_pool_t *pool, uint32_t device, const zl_device_t *record);
/* Retires empty slabs: `all` of them, which ends the device's reserve, or those beyond its limits. Gives their size. */
uint64_t zl_device_trim(zl_pool_t *pool, uint32_t device, int all);
void zl_slab_info(zl_pool_t *pool, uint32_t slab, zl_slab_info_t *info);
/* Whether that slab is being made or is in service. The caller needs no lease, and `slab` may be any number. */
int zl_slab_is_wanted(zl_pool_t *pool, uint32_t slab, uint64_t generation);
int zl_slab_has_blocks_here(zl_pool_t *pool, uint32_t slab); /* whether this process holds a block in the slab */
int zl_has_retired_slabs(zl_pool_t *pool); /* whether a member has yet to unmap a GPU slab that is retired */
/* If nothing but the caller's one lease refers to the block, makes every handle for it stale and returns true. */
int zl_revoke(zl_pool_t *pool, uint32_t block);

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
    uint64_t address, size_bytes, handle; /* the handle is CUDA's, for the physical memory */
    zl_pool_t *pool;
    uint32_t block;
} zl_segment_t;

/* segments.c. A segment is what torch.cuda.MemPool gets from its allocator. Each of ours is a ZL_SLAB_LENT slab. */
int zl_segments_serve(int ordinal, const zl_source_t *source); /* keeps the pointer; 0 if the ordinal is too high */
int zl_segment_at(uint64_t address, zl_segment_t *segment);    /* 0 if the address is in none */
uint64_t zl_segments_bytes(void);                              /* of this process, on all GPUs */
int zl_segments_take_refusal(int ordinal); /* whether this thread's last request was refused, on that GPU */
/* cffi: end */

/* slabs.c. Each of these gives one lease on `*block`. As a `last_resort`, a ZL_SLAB_FITTED slab serves any block. */
zl_status_t zl_slab_alloc(zl_pool_t *pool, uint32_t device, uint64_t size_bytes, int last_resort, uint32_t *block);
/* Puts a new ZL_SLAB block in service, and allocates `first_bytes` from it before a trim can retire it as empty.
 * With 0 it gives no block. Unless it is lent, such a slab is a reserve: `reserved_bytes` is raised to cover it. */
zl_status_t zl_slab_open(zl_pool_t *pool, uint32_t slab, uint32_t device, uint64_t size_bytes, zl_slab_use_t use,
                         uint64_t first_bytes, uint32_t *block);
/* A block over part of a lent slab. It keeps the slab in service. The caller must keep torch from reusing the part. */
zl_status_t zl_slab_window(zl_pool_t *pool, uint32_t slab, uint64_t offset, uint64_t size_bytes, uint32_t *block);
zl_status_t zl_slab_retain(zl_pool_t *pool, uint32_t inner, uint32_t *block); /* the slab that `inner` lies in */

#endif
