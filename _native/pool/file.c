/* Mapping and unmapping a pool's file, and keeping its descriptor. */
#include "pool/pool.h"

#include <sys/mman.h>
#include <sys/stat.h>

uint64_t zl_file_bytes(unsigned space_order) { return zl_geometry(space_order).end; }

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
    if (!pool) return zl_close_and_fail(fd, ZL_SYSTEM);
    *pool = (zl_pool_t){
        .space_pages = UINT32_C(1) << space_order,
        .max_blocks = g.max_blocks,
        .max_tickets = g.max_tickets,
        .leases = mmap(NULL, g.max_blocks * sizeof(uint32_t), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
        .fd = fd,
        .spare_fd = -1,
        .inode = file.st_ino,
        .file_system = file.st_dev,
        .pid = getpid(),
        .uses = 1,
    };
    if (pool->leases == MAP_FAILED || !zl_place_file(pool, &g)) {
        zl_unmap(pool);
        return ZL_SYSTEM;
    }
    /* The locker, the helper process that keeps GPU slabs' descriptors, ends when no byte of the file is locked. This
     * lock keeps it going while any process has mapped the pool, member or not. */
    fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = ZL_MAPPED_BYTE, .l_len = 1});
    zl_keep_spare_descriptor(pool);
    *out = pool;
    return ZL_OK;
}

void zl_unmap(zl_pool_t *pool) {
    int error = errno;
    zl_close_spare_descriptor(pool);
    if (zl_descriptor(pool) >= 0) close(pool->fd);
    if (pool->lifeline) munmap(pool->lifeline, ZL_PAGE_BYTES);
    if (pool->leases != MAP_FAILED) munmap((void *)pool->leases, pool->max_blocks * sizeof(uint32_t));
    zl_unmap_file(pool);
    free(pool);
    errno = error;
}

void zl_keep_spare_descriptor(zl_pool_t *pool) {
    if (pool->spare_fd < 0) pool->spare_fd = fcntl(zl_descriptor(pool), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

/* The program may have closed it already, and its number may be another file's by now. */
void zl_close_spare_descriptor(zl_pool_t *pool) {
    if (pool->spare_fd != pool->fd && zl_is_pool_file(pool, pool->spare_fd)) close(pool->spare_fd);
    pool->spare_fd = -1;
}

uint64_t zl_id(const zl_pool_t *pool) { return pool->header->id; }

int zl_descriptor(const zl_pool_t *pool) {
    int fd = pool->fd;
    return zl_is_pool_file(pool, fd) ? fd : -1;
}

void zl_replace_descriptor(zl_pool_t *pool, int fd) {
    pool->fd = above_standard_streams(fd);
    /* The spare has most likely been closed too, and its number may soon be that of another descriptor of this file. */
    if (pool->spare_fd == pool->fd || !zl_is_pool_file(pool, pool->spare_fd)) pool->spare_fd = -1;
}

uint64_t zl_file_offset(const zl_pool_t *pool, uint32_t block) {
    return (uint64_t)(zl_address(pool, block) - (char *)pool->header);
}
