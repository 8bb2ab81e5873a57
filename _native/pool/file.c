/* Mapping and unmapping a pool's file, and keeping its descriptor. */
#include "pool/pool.h"

#include <libgen.h>
#include <limits.h>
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

uint64_t zl_pid_namespace(void) {
    struct stat file;
    return stat("/proc/self/ns/pid", &file) ? 0 : file.st_ino;
}

void zl_leave_gate(zl_pool_t *pool) {
    if (pool->gate_keeper) munmap(pool->gate_keeper, ZL_PAGE_BYTES);
    pool->gate_keeper = NULL;
    pool->gate = ZL_NO_GATE;
}

int zl_reopen(const zl_pool_t *pool) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", zl_descriptor(pool));
    return open(path, O_RDWR | O_CLOEXEC);
}

bool zl_lock_byte(int fd, off_t byte, short type) {
    return !fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = type, .l_start = byte, .l_len = 1});
}

/* If the kernel cannot say, the member counts as alive, which only delays the reuse of its blocks. */
bool zl_is_dead(int fd, uint32_t member) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = member, .l_len = 1};
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

/* A pool in a shared folder has a path, which the last process to leave should remove. The locks on ZL_MAPPED_BYTE and
 * on a member's byte cannot tell it that it is the last: they last as long as the mappings, so of two processes that
 * exit together each would see the other's. So each also has a lock that it can give up, on a descriptor that is never
 * mapped. Until then its opener may have had that lock on the pool's own descriptor, to keep the path in place. */
static bool become_present(zl_pool_t *pool) {
    int fd = zl_reopen(pool);
    if (fd < 0 || (pool->present_fd = above_standard_streams(fd)) < 0) return false;
    zl_lock_byte(pool->present_fd, ZL_PRESENT_BYTE, F_RDLCK);
    zl_lock_byte(pool->fd, ZL_PRESENT_BYTE, F_UNLCK);
    return true;
}

/* A member that has closed its descriptors has no lock on ZL_PRESENT_BYTE, and needs the path to get new ones. */
static bool has_staying_member(const zl_pool_t *pool, int fd) {
    for (uint32_t member = 1; member < ZL_PEEK(pool->header->members_end); member++)
        if (!pool->members[member].is_leaving && !zl_is_dead(fd, member)) return true;
    return false;
}

/* Order: a process says that it is leaving and then looks at the others, so of two at least one finds itself the last.
 * Its exclusive lock keeps a newcomer from opening the file just as the path goes. */
void zl_remove_path_if_last(zl_pool_t *pool) {
    int fd = zl_descriptor(pool), present_fd = pool->present_fd;
    if (present_fd < 0) return;
    pool->present_fd = -1;
    if (pool->member) pool->members[pool->member].is_leaving = true;
    if (present_fd != fd && zl_is_pool_file(pool, present_fd)) close(present_fd);
    if (has_staying_member(pool, fd) || !zl_lock_byte(fd, ZL_PRESENT_BYTE, F_WRLCK)) return;
    char link[32], path[PATH_MAX] = "";
    struct stat file;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0 && !lstat(path, &file) && file.st_ino == pool->inode &&
        file.st_dev == pool->file_system && !unlink(path))
        rmdir(dirname(path));
    zl_lock_byte(fd, ZL_PRESENT_BYTE, F_UNLCK);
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
        .present_fd = -1,
        .inode = file.st_ino,
        .file_system = file.st_dev,
        .pid = getpid(),
        .pid_namespace = zl_pid_namespace(),
        .uses = 1,
    };
    if (pool->leases == MAP_FAILED || !zl_place_file(pool, &g) || (file.st_nlink && !become_present(pool))) {
        zl_unmap(pool);
        return ZL_SYSTEM;
    }
    /* The locker, the helper process that keeps GPU slabs' descriptors, ends when no byte of the file is locked. This
     * lock keeps it going while any process has mapped the pool, member or not. */
    zl_lock_byte(fd, ZL_MAPPED_BYTE, F_RDLCK);
    zl_keep_spare_descriptor(pool);
    *out = pool;
    return ZL_OK;
}

void zl_unmap(zl_pool_t *pool) {
    int error = errno;
    zl_remove_path_if_last(pool);
    zl_leave_gate(pool);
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

int zl_descriptor_for_child(const zl_pool_t *pool) {
    return zl_is_pool_file(pool, pool->present_fd) ? pool->present_fd : zl_descriptor(pool);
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
