/* Samples lie end to end in a log of chunks. With a block for each, the allocator's rounding would waste up to half of
 * the memory. Each epoch reads each sample once, so replacing one with another never helps, and the log only grows. */
#include "samples/samples.h"

enum { TABLE_SHARE = 4 }; /* the slots take at most this part of the limit */

static zl_samples_t *samples_at(const zl_pool_t *pool, uint32_t table) {
    return (zl_samples_t *)zl_address(pool, table);
}
static zl_chunk_t *chunks_of(zl_samples_t *samples) { return (zl_chunk_t *)(samples + 1); }
static zl_sample_t *slots_of(zl_samples_t *samples) {
    return (zl_sample_t *)(chunks_of(samples) + samples->most_chunks);
}

static uint64_t slot_count(uint64_t length, uint64_t limit_bytes) {
    return zl_min(length, limit_bytes / TABLE_SHARE / sizeof(zl_sample_t));
}
static uint64_t chunks_for(uint64_t size_bytes) { return zl_round_up(size_bytes, ZL_CHUNK_BYTES) / ZL_CHUNK_BYTES; }
static uint64_t rest_of_chunk(uint64_t at) { return ZL_CHUNK_BYTES - at % ZL_CHUNK_BYTES; }

uint64_t zl_samples_table_bytes(uint64_t length, uint64_t limit_bytes) {
    return sizeof(zl_samples_t) + chunks_for(limit_bytes) * sizeof(zl_chunk_t) +
           slot_count(length, limit_bytes) * sizeof(zl_sample_t);
}

void zl_samples_init(zl_pool_t *pool, uint32_t table, uint64_t length, uint64_t limit_bytes) {
    zl_samples_t *samples = samples_at(pool, table);
    uint64_t table_bytes = zl_samples_table_bytes(length, limit_bytes);
    ZL_ASSERT(table_bytes == zl_size_bytes(pool, table));
    memset(samples, 0, table_bytes);
    samples->length = length;
    samples->slots = slot_count(length, limit_bytes);
    samples->limit_bytes = limit_bytes;
    samples->most_chunks = chunks_for(limit_bytes);
    samples->capacity_bytes = limit_bytes - zl_min(table_bytes, limit_bytes);
    if (zl_lock(pool)) return;
    ZL_SET(pool, pool->blocks[table].state, ZL_IN_SERVICE);
    zl_unlock(pool);
}

uint64_t zl_samples_length(const zl_pool_t *pool, uint32_t table) { return samples_at(pool, table)->length; }

static bool is_kept(zl_samples_t *samples, const zl_sample_t *slot) {
    return slot->state == ZL_SAMPLE_READY && slot->start + slot->size_bytes <= samples->capacity_bytes;
}

uint64_t zl_samples_find(zl_pool_t *pool, uint32_t table, uint64_t index) {
    zl_samples_t *samples = samples_at(pool, table);
    bool found = index < samples->slots && is_kept(samples, &slots_of(samples)[index]);
    atomic_fetch_add_explicit(found ? &samples->hits : &samples->misses, 1, memory_order_relaxed);
    zl_count(pool, found ? ZL_SAMPLE_HITS : ZL_SAMPLE_MISSES, 1);
    return found ? slots_of(samples)[index].size_bytes : 0;
}

/* It reads the file and not a mapping. Workers are new in each epoch, and each would have to fault in the whole log,
 * and keep page tables for it. */
bool zl_samples_read(zl_pool_t *pool, uint32_t table, uint64_t index, uint64_t start, uintptr_t to,
                     uint64_t size_bytes) {
    zl_samples_t *samples = samples_at(pool, table);
    const zl_sample_t *slot = &slots_of(samples)[index];
    if (index >= samples->slots || !is_kept(samples, slot)) return false;
    if (start > slot->size_bytes || size_bytes > slot->size_bytes - start) return false;
    int fd = pool->fd;
    for (uint64_t done = 0; done < size_bytes;) {
        uint64_t at = slot->start + start + done;
        off_t offset = (off_t)(chunks_of(samples)[at / ZL_CHUNK_BYTES].file_offset + at % ZL_CHUNK_BYTES);
        ssize_t got = pread(fd, (char *)to + done, zl_min(size_bytes - done, rest_of_chunk(at)), offset);
        if (got > 0)
            done += (uint64_t)got;
        else if (!got || errno != EINTR)
            return false;
    }
    atomic_thread_fence(memory_order_acquire);
    /* The program may have closed the descriptor, whose number may now be another file's. */
    return is_kept(samples, slot) && zl_is_pool_file(pool, fd);
}

/* Under the lock. ZL_AGAIN if the slot is another writer's, or is ready. */
static zl_status_t reserve(zl_pool_t *pool, zl_samples_t *samples, zl_sample_t *slot, uint64_t size_bytes,
                           zl_wanted_chunk_t *wanted) {
    uint64_t state = slot->state;
    if (state == ZL_SAMPLE_READY) return ZL_AGAIN;
    /* The second look tells a writer that died from one that finished, and then ended. */
    if (state != ZL_SAMPLE_ABSENT && (!zl_has_ended(pool, state) || slot->state != state)) return ZL_AGAIN;
    uint64_t start = size_bytes <= slot->size_bytes ? slot->start : samples->end_bytes;
    uint64_t held_bytes = samples->chunks * ZL_CHUNK_BYTES;
    if (start + size_bytes > samples->capacity_bytes) return ZL_LIMIT;
    if (start + size_bytes > held_bytes) {
        *wanted = (zl_wanted_chunk_t){samples->chunks, zl_min(ZL_CHUNK_BYTES, samples->capacity_bytes - held_bytes)};
        return ZL_COLD;
    }
    ZL_SET(pool, samples->end_bytes, zl_max(samples->end_bytes, start + size_bytes));
    ZL_SET(pool, slot->start, start);
    ZL_SET(pool, slot->size_bytes, size_bytes);
    ZL_SET(pool, slot->state, zl_identity(pool));
    return ZL_OK;
}

/* The lease keeps a chunk that is given back meanwhile from being reused under the copy. */
static zl_status_t copy_into_chunk(zl_pool_t *pool, zl_samples_t *samples, uint64_t at, const char *from,
                                   uint64_t size_bytes) {
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    uint32_t chunk = (uint32_t)chunks_of(samples)[at / ZL_CHUNK_BYTES].block;
    if (at / ZL_CHUNK_BYTES >= samples->chunks)
        status = ZL_LIMIT;
    else if (!ZL_WITH_ROOM(pool, zl_reach_block(pool, chunk)))
        status = ZL_NO_ADDRESSES;
    else
        zl_add_lease(pool, chunk, 0);
    zl_unlock(pool);
    if (status) return status;
    ZL_STEP("before a sample's copy");
    zl_copy_part(zl_address(pool, chunk) + at % ZL_CHUNK_BYTES, from, size_bytes, samples->limit_bytes);
    zl_release(pool, chunk);
    return ZL_OK;
}

zl_status_t zl_samples_write(zl_pool_t *pool, uint32_t table, uint64_t index, const char *from, uint64_t size_bytes,
                             zl_wanted_chunk_t *wanted) {
    zl_samples_t *samples = samples_at(pool, table);
    if (index >= samples->slots) return ZL_LIMIT;
    zl_sample_t *slot = &slots_of(samples)[index];
    zl_status_t status = zl_lock_as_member(pool);
    if (status) return status;
    status = reserve(pool, samples, slot, size_bytes, wanted);
    zl_unlock(pool);
    if (status) return status == ZL_AGAIN ? ZL_OK : status;
    for (uint64_t done = 0, part; !status && done < size_bytes; done += part) {
        part = zl_min(size_bytes - done, rest_of_chunk(slot->start + done));
        status = copy_into_chunk(pool, samples, slot->start + done, from + done, part);
    }
    ZL_STEP("before a sample is ready");
    slot->state = status ? ZL_SAMPLE_ABSENT : ZL_SAMPLE_READY;
    if (!status) samples->ready++;
    return status;
}

zl_status_t zl_samples_offer_chunk(zl_pool_t *pool, uint32_t table, uint64_t position, uint32_t chunk) {
    zl_samples_t *samples = samples_at(pool, table);
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    if (position == samples->chunks && position * ZL_CHUNK_BYTES < samples->capacity_bytes) {
        if (zl_new_ticket(pool, chunk, table, false)) {
            chunks_of(samples)[position] = (zl_chunk_t){chunk, zl_file_offset(pool, chunk)};
            ZL_ADD(pool, samples->chunks, 1);
        } else {
            zl_rollback(pool);
            status = zl_no_record(pool, ZL_NO_TICKETS);
        }
    }
    zl_unlock(pool);
    return status;
}

/* Under the lock. Returns how many chunks it gave back. */
static uint64_t shorten(zl_pool_t *pool, uint32_t table, uint64_t most_chunks) {
    zl_samples_t *samples = samples_at(pool, table);
    uint64_t given = 0, ready = 0;
    for (; given < most_chunks && samples->chunks; given++, zl_commit(pool)) {
        ZL_SUB(pool, samples->chunks, 1);
        ZL_SET(pool, samples->capacity_bytes, samples->chunks * ZL_CHUNK_BYTES);
        zl_end_ticket(pool, pool->blocks[table].last);
    }
    for (uint64_t index = 0; index < samples->slots; index++) ready += is_kept(samples, &slots_of(samples)[index]);
    samples->ready = ready;
    return given;
}

bool zl_samples_give_back(zl_pool_t *pool, uint64_t size_bytes) {
    uint64_t wanted = zl_max(chunks_for(size_bytes), 1), given = 0;
    if (zl_lock(pool)) return false;
    for (uint32_t index = ZL_ROOT + 1; given < wanted && index < pool->header->blocks_end; index++) {
        const zl_block_t *block = &pool->blocks[index];
        /* Reading a dormant record would bring its page back. */
        if (zl_is_dormant(pool, ZL_BLOCK_TABLE, index) || !block->references || block->kind != ZL_SAMPLES) continue;
        if (block->first && ZL_WITH_ROOM(pool, zl_reach_block(pool, index)))
            given += shorten(pool, index, wanted - given);
    }
    zl_unlock_and_trim(pool);
    return given;
}
