/* A copy-on-write mapping of a part of a pool's file: it shows the pool's pages until this process writes to them.
 *
 * A page that has been written hides the file for good, and so would hide a block's next contents. Therefore a mapping
 * serves only blocks that the caller held when it was made, and each of those only until the caller releases it. */
#ifndef ZL_PRIVATE_MAP_H
#define ZL_PRIVATE_MAP_H

#include <stdint.h>

/* cffi: begin */
typedef struct zl_private_map {
    uintptr_t address; /* where the byte at `offset` is */
    uint64_t offset, size_bytes;
} zl_private_map_t;

/* Covers the file's bytes from `start` to before `end`. NULL, with errno set, on failure. */
zl_private_map_t *zl_map_private(int fd, uint64_t start, uint64_t end);
void zl_unmap_private(zl_private_map_t *map);
/* cffi: end */

#endif
