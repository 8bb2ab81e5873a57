/* Blocks that lie in a slab rather than in the pool's own heap: GPU memory, and host memory that may be pinned.
 *
 * A slab is described by a ZL_SLAB block. Its device has a ticket for that block while the slab is in service, and each
 * process that has mapped or pinned the slab holds it too. A pinned slab's memory follows the description in the same
 * block, so its pages cannot be punched out or reused until the last process has unpinned them.
 * Nothing here calls CUDA. */
#ifndef ZL_SLABS_H
#define ZL_SLABS_H

#include "zl.h"

/* cffi: begin */
enum { ZL_PINNED = 0, ZL_MAX_DEVICES = 65, ZL_SLAB_RECORD_BYTES = 65536 }; /* device 0 is pinned host memory */

typedef enum zl_slab_use {
    ZL_SLAB_SHARED, /* serves any block */
    ZL_SLAB_FITTED, /* made for one large block; a much smaller one would keep all of it from being freed */
    ZL_SLAB_LENT    /* a segment of torch's allocator, which decides what lies where */
} zl_slab_use_t;

/* Invariant: resident_bytes is the size of the slabs in `scope`, and the live figures sum their blocks, without
 * windows. */
typedef struct zl_device {
    uint64_t uuid[2];
    uint64_t limit_bytes, cache_limit_bytes, reserved_bytes;
    uint64_t live_bytes, live_blocks, peak_bytes, resident_bytes;
    uint64_t retirements; /* so that a process need not look at each of its mappings */
    uint32_t scope;       /* 0: this record is unused */
} zl_device_t;

typedef struct zl_slab_info {
    uint64_t size_bytes, generation;
    uint32_t device, in_service;
} zl_slab_info_t;

/* slabs.c. Adding a GPU that is known already only finds its number. */
zl_status_t zl_device_add(zl_pool_t *pool, const zl_device_t *wanted, uint32_t *device);
void zl_device_get(zl_pool_t *pool, uint32_t device, zl_device_t *record);
void zl_device_set_limits(zl_pool_t *pool, uint32_t device, const zl_device_t *record); /* as zl_set_settings */
/* Takes empty slabs out of service: all of them, or those beyond the cache limit. Returns their size. */
uint64_t zl_device_trim(zl_pool_t *pool, uint32_t device, int all);
void zl_slab_info(zl_pool_t *pool, uint32_t slab, zl_slab_info_t *info);
int zl_slab_is_wanted(zl_pool_t *pool, uint32_t slab, uint64_t generation); /* being made, or in service; any number */
int zl_slab_has_blocks_here(zl_pool_t *pool, uint32_t slab);
int zl_revoke(zl_pool_t *pool, uint32_t block); /* if the caller's is the only reference, makes every handle stale */

/* members.c */
void zl_note_gpu_use(zl_pool_t *pool); /* this member's GPU work may touch what it holds */
int zl_has_member(zl_pool_t *pool, int pid);
/* cffi: end */

/* Each of these gives one reference to `*block`. */
zl_status_t zl_slab_alloc(zl_pool_t *pool, uint32_t device, uint64_t size_bytes, int last_resort, uint32_t *block);
/* Puts a new ZL_SLAB block in service, and allocates from it before anyone can trim it. If `first_bytes` is 0 and the
 * slab is not lent, it is a reserve: the device's cache gets room for it instead. */
zl_status_t zl_slab_open(zl_pool_t *pool, uint32_t slab, uint32_t device, uint64_t size_bytes, zl_slab_use_t use,
                         uint64_t first_bytes, uint32_t *block);
/* A block over part of a lent slab. It keeps the slab in service, and its maker must keep torch from reusing the part.
 */
zl_status_t zl_slab_window(zl_pool_t *pool, uint32_t slab, uint64_t offset, uint64_t size_bytes, uint32_t *block);
zl_status_t zl_slab_retain(zl_pool_t *pool, uint32_t inner, uint32_t *block); /* the slab that `inner` lies in */

#endif
