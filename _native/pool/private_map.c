/* Copy-on-write mappings, for readers of a published object. */
#include "pool/pool.h"

#include <sys/mman.h>

zl_private_map_t *zl_map_private(int fd, uint64_t start, uint64_t end) {
    zl_private_map_t *map = malloc(sizeof *map);
    if (!map) return NULL;
    map->offset = start - start % (uint64_t)sysconf(_SC_PAGESIZE);
    map->size_bytes = end - map->offset;
    void *at = mmap(NULL, map->size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, (off_t)map->offset);
    if (at == MAP_FAILED) {
        int error = errno;
        free(map);
        errno = error;
        return NULL;
    }
    madvise(at, map->size_bytes, MADV_DONTDUMP);
    map->address = (uintptr_t)at;
    return map;
}

void zl_unmap_private(zl_private_map_t *map) {
    munmap((void *)map->address, map->size_bytes);
    free(map);
    zl_close_idle_pools(); /* or a reader would keep the pool of a publisher that has ended */
}
