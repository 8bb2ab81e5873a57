/* Devices, their slabs, and the blocks in those. records/slab_heap.c decides where in a slab a block lies. */
#include "device/device.h"

static zl_status_t start_device(zl_pool_t *pool, zl_device_t *device) {
    uint32_t scope = zl_new_block(pool, ZL_SCOPE, 0);
    if (!scope) return zl_no_record(pool, ZL_NO_BLOCKS);
    if (!zl_new_ticket(pool, scope, ZL_ROOT, false)) return zl_no_record(pool, ZL_NO_TICKETS);
    ZL_SET(pool, device->scope, scope);
    return ZL_OK;
}

zl_status_t zl_device_add(zl_pool_t *pool, const zl_device_t *wanted, uint32_t *index) {
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    status = ZL_LIMIT;
    for (*index = ZL_PINNED + 1; *index < ZL_MAX_DEVICES; ++*index) {
        zl_device_t *device = &pool->header->devices[*index];
        if (device->scope && memcmp(device->uuid, wanted->uuid, sizeof device->uuid)) continue;
        if (!device->scope) {
            *device = (zl_device_t){.limit_bytes = wanted->limit_bytes, .cache_limit_bytes = wanted->cache_limit_bytes};
            memcpy(device->uuid, wanted->uuid, sizeof device->uuid);
        }
        if ((status = device->scope ? ZL_OK : start_device(pool, device))) zl_rollback(pool);
        break;
    }
    zl_unlock(pool);
    return status;
}

void zl_device_get(zl_pool_t *pool, uint32_t device, zl_device_t *record) {
    if (zl_lock(pool)) return;
    *record = pool->header->devices[device];
    zl_unlock(pool);
}

void zl_device_set_limits(zl_pool_t *pool, uint32_t index, const zl_device_t *record) {
    zl_device_t *device = &pool->header->devices[index];
    if (zl_lock(pool)) return;
    ZL_SET_IF_GIVEN(pool, device->limit_bytes, record->limit_bytes);
    ZL_SET_IF_GIVEN(pool, device->cache_limit_bytes, record->cache_limit_bytes);
    zl_unlock(pool);
}

static zl_status_t add_block(zl_pool_t *pool, uint32_t index, uint64_t offset, uint32_t run, uint64_t size_bytes,
                             uint32_t *out) {
    zl_slab_t *slab = zl_slab_at(pool, index);
    if (!(*out = zl_new_block(pool, slab->device == ZL_PINNED ? ZL_DATA : ZL_DEVICE_DATA, size_bytes)))
        return zl_no_record(pool, ZL_NO_BLOCKS);
    zl_block_t *block = &pool->blocks[*out];
    block->slab = index;
    block->offset = zl_slab_base(pool, index) + offset;
    block->run = run;
    if (!zl_reach_block(pool, *out)) return ZL_NO_ADDRESSES;
    zl_slab_count(pool, block, 1);
    zl_add_lease(pool, *out, 0);
    return ZL_OK;
}

/* The caller rolls a failure back. */
static zl_status_t alloc_in(zl_pool_t *pool, uint32_t slab, uint64_t size_bytes, uint32_t *block) {
    zl_block_t place;
    if (!zl_slab_find_place(pool, zl_slab_at(pool, slab), size_bytes, &place)) return ZL_NO_SPACE;
    return add_block(pool, slab, place.offset, place.run, size_bytes, block);
}

static bool may_serve(const zl_slab_t *slab, uint64_t size_bytes, bool last_resort) {
    if (slab->use == ZL_SLAB_LENT || size_bytes > slab->size_bytes) return false;
    return slab->use == ZL_SLAB_SHARED || last_resort || size_bytes > slab->size_bytes / 2;
}

/* Oldest slab first, so that the newer ones drain and can be given back. */
zl_status_t zl_slab_alloc(zl_pool_t *pool, uint32_t device, uint64_t size_bytes, int last_resort, uint32_t *block) {
    zl_status_t status = size_bytes ? zl_lock_as_member(pool) : ZL_NO_SPACE;
    if (status) return status;
    status = ZL_NO_SPACE;
    ZL_FOR_EACH_TICKET (pool, pool->header->devices[device].scope, ticket) {
        uint32_t slab = pool->tickets[ticket].block;
        if (!may_serve(zl_slab_at(pool, slab), size_bytes, last_resort)) continue;
        if ((status = alloc_in(pool, slab, size_bytes, block))) zl_rollback(pool);
        if (status != ZL_NO_SPACE) break;
    }
    zl_unlock(pool);
    return status;
}

static zl_status_t put_in_service(zl_pool_t *pool, uint32_t index) {
    zl_slab_t *slab = zl_slab_at(pool, index);
    zl_device_t *device = &pool->header->devices[slab->device];
    zl_status_t status = device->scope ? ZL_OK : start_device(pool, device);
    if (status) return status;
    if (slab->device != ZL_PINNED && device->resident_bytes + slab->size_bytes > device->limit_bytes) return ZL_LIMIT;
    if (!zl_new_ticket(pool, index, device->scope, false)) return zl_no_record(pool, ZL_NO_TICKETS);
    pool->header->growths++;
    ZL_SET(pool, pool->blocks[index].state, ZL_IN_SERVICE);
    ZL_ADD(pool, device->resident_bytes, slab->size_bytes);
    zl_slab_heap_init(pool, slab);
    return ZL_OK;
}

zl_status_t zl_slab_open(zl_pool_t *pool, uint32_t index, uint32_t device, uint64_t size_bytes, zl_slab_use_t use,
                         uint64_t first_bytes, uint32_t *block) {
    zl_slab_t *slab = zl_slab_at(pool, index);
    memset(slab, 0, sizeof *slab); /* nobody else knows of it yet */
    slab->size_bytes = size_bytes;
    slab->device = device;
    slab->use = use;
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    status = put_in_service(pool, index);
    if (!status && first_bytes) status = alloc_in(pool, index, first_bytes, block);
    if (!status && !first_bytes && use != ZL_SLAB_LENT) {
        zl_device_t *record = &pool->header->devices[device];
        ZL_SET(pool, record->reserved_bytes, zl_max(record->reserved_bytes, record->resident_bytes));
    }
    if (status) zl_rollback(pool);
    zl_unlock(pool);
    return status;
}

zl_status_t zl_slab_window(zl_pool_t *pool, uint32_t index, uint64_t offset, uint64_t size_bytes, uint32_t *block) {
    const zl_slab_t *slab = zl_slab_at(pool, index);
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    bool sound = pool->blocks[index].state == ZL_IN_SERVICE && slab->use == ZL_SLAB_LENT && size_bytes &&
                 offset < slab->size_bytes && size_bytes <= slab->size_bytes - offset;
    status = sound ? add_block(pool, index, offset, ZL_NO_PAGE, size_bytes, block) : ZL_DAMAGED;
    if (status) zl_rollback(pool);
    zl_unlock(pool);
    return status;
}

zl_status_t zl_slab_retain(zl_pool_t *pool, uint32_t inner, uint32_t *block) {
    zl_status_t status = (*block = pool->blocks[inner].slab) ? zl_lock_as_member(pool) : ZL_DAMAGED;
    if (status) return status;
    if (zl_reach_block(pool, *block))
        zl_add_lease(pool, *block, 0);
    else
        status = ZL_NO_ADDRESSES;
    zl_unlock(pool);
    return status;
}

uint64_t zl_device_trim(zl_pool_t *pool, uint32_t index, int all) {
    zl_device_t *device = &pool->header->devices[index];
    uint64_t retired_bytes = 0;
    if (zl_lock(pool)) return 0;
    uint64_t cache_bytes = index == ZL_PINNED ? pool->header->settings.cache_limit_bytes : device->cache_limit_bytes;
    uint64_t room_bytes = all ? 0 : zl_max(cache_bytes, device->reserved_bytes);
    if (all) ZL_SET(pool, device->reserved_bytes, 0);
    ZL_FOR_EACH_TICKET (pool, device->scope, ticket) {
        zl_block_t *record = &pool->blocks[pool->tickets[ticket].block];
        const zl_slab_t *slab = zl_slab_at(pool, pool->tickets[ticket].block);
        if (slab->blocks) continue;
        bool over_limit = index != ZL_PINNED && device->resident_bytes > device->limit_bytes;
        if (slab->use != ZL_SLAB_LENT && !over_limit && slab->size_bytes <= room_bytes) {
            room_bytes -= slab->size_bytes;
            continue;
        }
        retired_bytes += slab->size_bytes;
        ZL_SUB(pool, device->resident_bytes, slab->size_bytes);
        ZL_ADD(pool, device->retirements, 1);
        ZL_SET(pool, record->state, ZL_RETIRED);
        zl_end_ticket(pool, ticket);
        zl_commit(pool);
    }
    zl_unlock_and_trim(pool);
    return retired_bytes;
}

void zl_slab_info(zl_pool_t *pool, uint32_t index, zl_slab_info_t *info) {
    const zl_slab_t *slab = zl_slab_at(pool, index);
    const zl_block_t *record = &pool->blocks[index];
    if (zl_lock(pool)) return;
    *info = (zl_slab_info_t){slab->size_bytes, record->generation, slab->device, record->state == ZL_IN_SERVICE};
    zl_unlock(pool);
}

int zl_slab_is_wanted(zl_pool_t *pool, uint32_t index, uint64_t generation) {
    if (zl_lock(pool)) return true;
    const zl_block_t *record = index < pool->header->blocks_end ? &pool->blocks[index] : NULL;
    bool wanted = record && record->references && record->generation == generation && record->state != ZL_RETIRED;
    zl_unlock(pool);
    return wanted;
}

int zl_slab_has_blocks_here(zl_pool_t *pool, uint32_t slab) {
    bool found = false;
    if (zl_lock(pool)) return true;
    for (uint32_t word = 0; !found && word < zl_hold_words(pool); word++)
        for (uint64_t bits = zl_holds(pool, pool->member, word)->held; bits; bits &= bits - 1)
            found |= pool->blocks[word * 64 + zl_lowest_bit(bits)].slab == slab;
    zl_unlock(pool);
    return found;
}

int zl_has_retired_slabs(zl_pool_t *pool) {
    bool found = false;
    if (zl_lock(pool)) return false;
    for (uint32_t index = 1; !found && index < pool->header->blocks_end; index++) {
        const zl_block_t *record = &pool->blocks[index];
        found = record->references && record->kind == ZL_SLAB && record->state == ZL_RETIRED &&
                record->size_bytes == ZL_SLAB_RECORD_BYTES;
    }
    zl_unlock(pool);
    return found;
}

int zl_revoke(zl_pool_t *pool, uint32_t index) {
    zl_block_t *block = &pool->blocks[index];
    if (zl_lock(pool)) return false;
    bool alone = block->references == 1 && pool->leases[index] == 1;
    if (alone) ZL_SET(pool, block->generation, ++pool->header->last_number);
    zl_unlock(pool);
    return alone;
}
