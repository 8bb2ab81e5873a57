/* Mapping the parts of a pool's file that this process needs.
 *
 * The file is far larger than the memory that it will ever use, and a mapping counts against RLIMIT_AS whether or not
 * it is touched. So the file is given a place in the address space, and is mapped there a chunk at a time. Nothing
 * reserves the rest of that place. It is the middle of the largest gap, which the kernel fills from its ends. */
#include "records/records.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/falloc.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { CHUNK_BYTES = 8 << 20, PLACE_ATTEMPTS = 8, FEW_CHUNKS = 32 };
enum { UNMAPPED, MAPPED, IN_USE }; /* the states of a chunk. IN_USE lasts only while unmap_unused() runs */

static uint64_t chunk_count(const zl_pool_t *pool) { return zl_round_up(pool->file_bytes, CHUNK_BYTES) / CHUNK_BYTES; }
static char *chunk_address(const zl_pool_t *pool, uint64_t chunk) { return (char *)pool->header + chunk * CHUNK_BYTES; }

bool zl_is_pool_file(const zl_pool_t *pool, int fd) {
    struct stat file;
    return !fstat(fd, &file) && file.st_ino == pool->inode && file.st_dev == pool->file_system;
}

/* The file system of a memfd has no size. */
bool zl_has_room(const zl_pool_t *pool, uint64_t size_bytes) {
    struct statfs space;
    int fd = pool->fd;
    return fstatfs(fd, &space) || !space.f_blocks || space.f_bavail * (uint64_t)space.f_bsize >= size_bytes ||
           !zl_is_pool_file(pool, fd);
}

/* For a program that has closed the pool's descriptor: copies the header's mapping, and points the copy elsewhere. */
static bool map_without_descriptor(const zl_pool_t *pool, void *at, uint64_t offset, uint64_t size_bytes) {
    return pool->chunks[0] && mremap(pool->header, 0, size_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at &&
           !remap_file_pages(at, size_bytes, 0, offset / (uint64_t)sysconf(_SC_PAGESIZE), MAP_NONBLOCK);
}

/* Maps at `wanted`, or anywhere if that is NULL. It never replaces another mapping. */
static char *map_part(const zl_pool_t *pool, char *wanted, uint64_t offset, uint64_t size_bytes) {
    char *at = mmap(wanted, size_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (at == MAP_FAILED) return NULL;
    int fd = pool->fd, flags = MAP_SHARED | MAP_FIXED | MAP_NORESERVE;
    /* The descriptor is checked twice, because another thread may be closing it. */
    if ((!wanted || at == wanted) &&
        ((zl_is_pool_file(pool, fd) && mmap(at, size_bytes, PROT_READ | PROT_WRITE, flags, fd, (off_t)offset) == at &&
          zl_is_pool_file(pool, fd)) ||
         map_without_descriptor(pool, at, offset, size_bytes))) {
        madvise(at, size_bytes, MADV_DONTDUMP);
        return at;
    }
    munmap(at, size_bytes);
    return NULL;
}

static uint64_t end_of_like(const zl_pool_t *pool, uint64_t chunk, uint64_t stop) {
    uint64_t end = chunk;
    while (end < stop && pool->chunks[end] == pool->chunks[chunk]) end++;
    return end;
}

static __attribute__((noinline)) bool map_chunks(zl_pool_t *pool, uint64_t first, uint64_t stop) {
    for (uint64_t end; first < stop; first = end) {
        end = end_of_like(pool, first, stop);
        if (pool->chunks[first]) continue;
        if (!map_part(pool, chunk_address(pool, first), first * CHUNK_BYTES, (end - first) * CHUNK_BYTES)) return false;
        memset(&pool->chunks[first], MAPPED, end - first);
        pool->mapped_chunks += end - first;
    }
    return true;
}

static uint64_t offset_of(const zl_pool_t *pool, const void *address) {
    return (uintptr_t)address - (uintptr_t)pool->header;
}

bool zl_reach(zl_pool_t *pool, const void *address, uint64_t size_bytes) {
    uint64_t offset = offset_of(pool, address), first = offset / CHUNK_BYTES;
    uint64_t last = (offset + size_bytes - 1) / CHUNK_BYTES;
    return !size_bytes || (first == last && pool->chunks[first]) || map_chunks(pool, first, last + 1);
}

bool zl_reach_block(zl_pool_t *pool, uint32_t block) {
    return pool->blocks[block].kind == ZL_DEVICE_DATA ||
           zl_reach(pool, zl_address(pool, block), zl_size_bytes(pool, block));
}

bool zl_reach_records(zl_pool_t *pool, uint32_t blocks, uint32_t tickets, uint32_t pages) {
    blocks = (uint32_t)zl_min(zl_round_up(blocks, ZL_STEP_RECORDS), pool->max_blocks);
    tickets = (uint32_t)zl_min(zl_round_up(tickets, ZL_STEP_RECORDS), pool->max_tickets);
    return zl_reach(pool, pool->holds, zl_hold_bytes(blocks)) &&
           zl_reach(pool, pool->blocks, blocks * sizeof *pool->blocks) &&
           zl_reach(pool, pool->tickets, tickets * sizeof *pool->tickets) &&
           zl_reach(pool, pool->pages, pages * sizeof *pool->pages);
}

bool zl_extend_pages(zl_pool_t *pool, uint32_t end) {
    uint32_t pages_end = pool->header->pages_end;
    if (end <= pages_end || pages_end == pool->space_pages) return true;
    while (pages_end < end && pages_end < pool->space_pages) pages_end *= 2;
    if (!zl_reach_records(pool, 0, 0, pages_end)) return false;
    pool->header->growths++;
    pool->header->pages_end = pages_end;
    return true;
}

/* Any process may come to free a block of a slab, so each maps the records of all the slabs. */
bool zl_catch_up(zl_pool_t *pool) {
    const zl_header_t *header = pool->header;
    if (!zl_reach_records(pool, header->blocks_end, header->tickets_end, header->pages_end)) return false;
    for (uint32_t device = 0; device < ZL_MAX_DEVICES; device++)
        ZL_FOR_EACH_TICKET (pool, header->devices[device].scope, ticket)
            if (!zl_reach(pool, zl_slab_at(pool, pool->tickets[ticket].block), ZL_SLAB_RECORD_BYTES)) return false;
    pool->growths = header->growths;
    return true;
}

void *zl_open_aperture(const zl_pool_t *pool, const void *address, uint64_t size_bytes) {
    uint64_t offset = offset_of(pool, address), before = offset % (uint64_t)sysconf(_SC_PAGESIZE);
    char *at = map_part(pool, NULL, offset - before, before + size_bytes);
    return at ? at + before : NULL;
}

void zl_close_aperture(void *aperture, uint64_t size_bytes) {
    uint64_t before = (uintptr_t)aperture % (uint64_t)sysconf(_SC_PAGESIZE);
    if (aperture) munmap((char *)aperture - before, before + size_bytes);
}

static bool punch_through_mapping(zl_pool_t *pool, uint64_t start, uint64_t end) {
    char *in_place = (char *)pool->header + start;
    uint64_t first = start / CHUNK_BYTES, stop = zl_round_up(end, CHUNK_BYTES) / CHUNK_BYTES;
    if (!memchr(&pool->chunks[first], UNMAPPED, stop - first)) return !madvise(in_place, end - start, MADV_REMOVE);
    void *aperture = zl_open_aperture(pool, in_place, end - start);
    bool punched = aperture && !madvise(aperture, end - start, MADV_REMOVE);
    zl_close_aperture(aperture, end - start);
    return punched;
}

/* It works on a copy of the descriptor. Another thread may close ours and open one of the program's files under the
 * same number, which must not get the hole. */
static bool punch_through_descriptor(const zl_pool_t *pool, uint64_t start, uint64_t end) {
    int fd = pool->fd, copy = zl_is_pool_file(pool, fd) ? fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1) : -1;
    if (copy < 0) return errno = EBADF, false;
    int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, error = EBADF;
    if (zl_is_pool_file(pool, copy)) error = fallocate(copy, mode, (off_t)start, (off_t)(end - start)) ? errno : 0;
    close(copy);
    errno = error;
    return !error;
}

/* A sandbox may refuse MADV_REMOVE, and so does Linux after mlockall(). */
bool zl_punch(zl_pool_t *pool, void *address, uint64_t size_bytes) {
    uint64_t unit = (uint64_t)sysconf(_SC_PAGESIZE), start = zl_round_up(offset_of(pool, address), unit);
    uint64_t end = (offset_of(pool, address) + size_bytes) / unit * unit;
    return start < end && (punch_through_mapping(pool, start, end) || punch_through_descriptor(pool, start, end));
}

/* The middle of the largest gap between this process's mappings, or 0 if that is too small. It is aligned, because huge
 * pages need the address and the offset in the file to agree modulo their size. */
static uintptr_t choose_place(uint64_t size_bytes) {
    FILE *maps = fopen("/proc/self/maps", "re");
    uint64_t last_end = 0, gap = 0, gap_bytes = 0;
    if (!maps) return 0;
    /* What lies from 2^56 on is the kernel's. */
    for (uint64_t start, end; fscanf(maps, "%" SCNx64 "-%" SCNx64 "%*[^\n]", &start, &end) == 2 && !(start >> 56);
         last_end = end) {
        if (start < last_end || start - last_end <= gap_bytes) continue;
        gap = last_end;
        gap_bytes = start - last_end;
    }
    fclose(maps);
    errno = ENOMEM;
    return gap_bytes < size_bytes + 4 * CHUNK_BYTES ? 0 : zl_round_up(gap + (gap_bytes - size_bytes) / 2, CHUNK_BYTES);
}

static void unmap_chunks(zl_pool_t *pool, uint64_t first) {
    for (uint64_t end; first < chunk_count(pool); first = end) {
        end = end_of_like(pool, first, chunk_count(pool));
        if (pool->chunks[first] == UNMAPPED) continue;
        bool stays = pool->chunks[first] == IN_USE;
        if (!stays) {
            munmap(chunk_address(pool, first), (end - first) * CHUNK_BYTES);
            pool->mapped_chunks -= end - first;
        }
        memset(&pool->chunks[first], stays ? MAPPED : UNMAPPED, end - first);
    }
}

static bool map_fixed_parts(zl_pool_t *pool, char *base, const zl_geometry_t *g) {
    pool->header = (void *)base;
    pool->members = (void *)(base + g->members);
    pool->holds = (void *)(base + g->holds);
    pool->blocks = (void *)(base + g->blocks);
    pool->tickets = (void *)(base + g->tickets);
    pool->pages = (void *)(base + g->pages);
    pool->resident = (void *)(base + g->resident);
    pool->collapse_later = (void *)(base + g->collapse_later);
    pool->data = base + g->data;
    /* The last chunk marks the end of the place, so that no other pool takes what lies before it for a gap. */
    bool mapped = zl_reach(pool, base, g->holds) && zl_reach(pool, pool->resident, g->data - g->resident) &&
                  zl_reach(pool, base + g->end - 1, 1);
    for (uint32_t page = 1; mapped && page < pool->space_pages; page *= 2)
        mapped = zl_reach(pool, &pool->pages[page], sizeof *pool->pages);
    return mapped;
}

bool zl_place_file(zl_pool_t *pool, const zl_geometry_t *geometry) {
    pool->file_bytes = geometry->end;
    pool->growths = UINT32_MAX;
    if (!(pool->chunks = calloc(chunk_count(pool), 1))) return false;
    /* Another thread may choose the same place at the same time. */
    for (uintptr_t attempt = 0, place; attempt < PLACE_ATTEMPTS && (place = choose_place(geometry->end)); attempt++) {
        if (map_fixed_parts(pool, (char *)place, geometry)) return true;
        unmap_chunks(pool, 0);
        errno = ENOMEM;
    }
    return false;
}

void zl_unmap_file(zl_pool_t *pool) {
    if (pool->chunks) unmap_chunks(pool, 0);
    free(pool->chunks);
}

static void unmap_unused(zl_pool_t *pool) {
    uint64_t first = offset_of(pool, pool->data) / CHUNK_BYTES + 1, last = chunk_count(pool) - 1;
    if (pool->warmers) return;
    for (uint32_t block = 1, end = ZL_PEEK(pool->header->blocks_end); block < end; block++) {
        uint32_t leases = pool->leases[block];
        if (!leases || leases == ZL_DROPPING) continue;
        if (!zl_size_bytes(pool, block) || pool->blocks[block].kind == ZL_DEVICE_DATA) continue;
        uint64_t start = offset_of(pool, zl_address(pool, block));
        for (uint64_t at = zl_max(start / CHUNK_BYTES, first); at * CHUNK_BYTES < start + zl_size_bytes(pool, block);)
            pool->chunks[at++] = IN_USE;
    }
    pool->chunks[last] = IN_USE;
    unmap_chunks(pool, zl_min(first, last));
    pool->growths--; /* so that the slabs' records are mapped again */
}

void zl_unmap_unused_after_fork(zl_pool_t *pool) {
    pool->warmers = 0;
    if (pool->mapped_chunks >= FEW_CHUNKS) unmap_unused(pool);
}

bool zl_shrink_mapping(zl_pool_t *pool) {
    unmap_unused(pool);
    return zl_catch_up(pool);
}
