/* Copy-on-write mappings, for readers of a published object and for a loader's NumPy batches. */
#include "pool/pool.h"

#include <sys/mman.h>

enum { OFTEN_NS = 1000 * 1000 * 1000, SMALL_BYTES = 64 << 20 };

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

/* A reader leaves a pool with its last tensor from there, or it would keep the memory of a publisher that has ended.
 * But joining takes far longer than attaching something small, so one that does that often stays while the publisher
 * lives. */
void zl_unmap_private(zl_private_map_t *map) {
    static _Atomic uint64_t last_ns;
    bool is_small = map->size_bytes <= SMALL_BYTES;
    munmap((void *)map->address, map->size_bytes);
    free(map);
    uint64_t now_ns = zl_now_ns();
    if (now_ns - atomic_exchange(&last_ns, now_ns) < OFTEN_NS && is_small)
        zl_close_stale_pools(true);
    else
        zl_close_idle_pools();
}
