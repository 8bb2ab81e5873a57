/* The memory of a CachedDataset: bytes that are stored once under a number, and then read by any process.
 *
 * Offers: making the table, storing and reading samples, and giving their memory back when the pool runs short.
 * Needs: pool.
 * Locking: call with no lock, and with a lease on `table`, a ZL_SAMPLES block. Finding and reading take no lock. */
#ifndef ZL_SAMPLES_H
#define ZL_SAMPLES_H

#include "pool/pool.h"

/* cffi: begin */
/* The size of the block to allocate for a dataset of that length. The limit covers it too. */
uint64_t zl_samples_table_bytes(uint64_t length, uint64_t limit_bytes);
void zl_samples_init(zl_pool_t *pool, uint32_t table, uint64_t length, uint64_t limit_bytes);
uint64_t zl_samples_length(const zl_pool_t *pool, uint32_t table);

/* The sample's size, or 0 if it is not kept. This counts a hit or a miss. */
uint64_t zl_samples_find(zl_pool_t *pool, uint32_t table, uint64_t index);
/* Copies a part of a sample that was found. After false, the bytes mean nothing: the sample has been given back. */
bool zl_samples_read(zl_pool_t *pool, uint32_t table, uint64_t index, uint64_t start, uintptr_t to,
                     uint64_t size_bytes);

/* Gives ZL_OK also if another writer has come first, ZL_LIMIT if the sample will never fit, and ZL_COLD if the log
 * needs another chunk. Then allocate a ZL_DATA block of the wanted size, offer it, and try again. */
typedef struct zl_wanted_chunk {
    uint64_t position, size_bytes;
} zl_wanted_chunk_t;
zl_status_t zl_samples_write(zl_pool_t *pool, uint32_t table, uint64_t index, const char *from, uint64_t size_bytes,
                             zl_wanted_chunk_t *wanted);
zl_status_t zl_samples_offer_chunk(zl_pool_t *pool, uint32_t table, uint64_t position, uint32_t chunk);

/* Takes about that much from the ends of the pool's logs, for good. False if they had nothing. It needs no lease. */
bool zl_samples_give_back(zl_pool_t *pool, uint64_t size_bytes);
/* cffi: end */

#endif
