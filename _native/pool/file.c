/* Mapping and unmapping a pool's file, and keeping its descriptor. */
#include "pool/pool.h"

#include <sys/mman.h>
#include <sys/stat.h>

uint64_t zl_file_bytes(unsigned space_order) { return zl_geometry(space_order).end; }

static void *map_anonymous(uint64_t size_bytes, int protection) {
    void *at = mmap(NULL, size_bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return at == MAP_FAILED ? NULL : at;
}

/* Huge pages need the address and the file offset to agree modulo their size. */
static char *map_aligned(int fd, uint64_t size_bytes) {
    char *room = map_anonymous(size_bytes + ZL_HUGE_PAGE_BYTES, PROT_NONE);
    if (!room) return NULL;
    char *at = room + (-(uintptr_t)room & (ZL_HUGE_PAGE_BYTES - 1));
    if (mmap(at, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_NORESERVE, fd, 0) == MAP_FAILED) {
        munmap(room, size_bytes + ZL_HUGE_PAGE_BYTES);
        return NULL;
    }
    if (at > room) munmap(room, (size_t)(at - room));
    munmap(at + size_bytes, (size_t)(room + ZL_HUGE_PAGE_BYTES - at));
    madvise(at, size_bytes, MADV_DONTDUMP);
    return at;
}

zl_status_t zl_close_and_fail(int fd, zl_status_t status) {
    int error = errno;
    close(fd);
    errno = error;
    return status;
}

/* In a program that was started with a standard stream closed, the pool could get descriptor 1 or 2. Anything printed
 * would then overwrite its header. */
static int above_standard_streams(int fd) {
    if (fd > STDERR_FILENO) return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    zl_close_and_fail(fd, ZL_OK);
    return moved;
}

zl_status_t zl_map(int fd, unsigned space_order, zl_pool_t **out) {
    zl_geometry_t g = zl_geometry(space_order);
    struct stat file;
    if ((fd = above_standard_streams(fd)) < 0) return ZL_SYSTEM;
    if (fstat(fd, &file)) return zl_close_and_fail(fd, ZL_SYSTEM);
    if ((uint64_t)file.st_size != g.end) return zl_close_and_fail(fd, ZL_DAMAGED);
    zl_pool_t *pool = malloc(sizeof *pool);
    void *leases = pool ? map_anonymous(g.max_blocks * sizeof(uint32_t), PROT_READ | PROT_WRITE) : NULL;
    char *base = leases ? map_aligned(fd, g.end) : NULL;
    if (!base) {
        if (leases) munmap(leases, g.max_blocks * sizeof(uint32_t));
        free(pool);
        return zl_close_and_fail(fd, ZL_SYSTEM);
    }
    /* The locker, the helper process that keeps GPU slabs' descriptors, ends when no byte of the file is locked. This
     * lock keeps it going while any process has mapped the pool, member or not. */
    fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = ZL_MAPPED_BYTE, .l_len = 1});
    *pool = (zl_pool_t){
        .header = (void *)base,
        .members = (void *)(base + g.members),
        .holds = (void *)(base + g.holds),
        .blocks = (void *)(base + g.blocks),
        .tickets = (void *)(base + g.tickets),
        .pages = (void *)(base + g.pages),
        .resident = (void *)(base + g.resident),
        .collapse_later = (void *)(base + g.collapse_later),
        .data = base + g.data,
        .file_bytes = g.end,
        .space_pages = UINT32_C(1) << space_order,
        .max_blocks = g.max_blocks,
        .max_tickets = g.max_tickets,
        .leases = leases,
        .fd = fd,
        .inode = file.st_ino,
        .file_system = file.st_dev,
        .pid = getpid(),
        .uses = 1,
    };
    *out = pool;
    return ZL_OK;
}

void zl_unmap(zl_pool_t *pool) {
    if (zl_descriptor(pool) >= 0) close(pool->fd);
    if (pool->lifeline) munmap(pool->lifeline, ZL_PAGE_BYTES);
    munmap((void *)pool->leases, pool->max_blocks * sizeof(uint32_t));
    munmap(pool->header, pool->file_bytes);
    free(pool);
}

uint64_t zl_id(const zl_pool_t *pool) { return pool->header->id; }

int zl_descriptor(const zl_pool_t *pool) {
    struct stat file;
    int fd = pool->fd;
    return !fstat(fd, &file) && file.st_ino == pool->inode && file.st_dev == pool->file_system ? fd : -1;
}

void zl_replace_descriptor(zl_pool_t *pool, int fd) { pool->fd = above_standard_streams(fd); }

uint64_t zl_file_offset(const zl_pool_t *pool, uint32_t block) {
    return (uint64_t)(zl_address(pool, block) - (char *)pool->header);
}
