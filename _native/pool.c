/* Making, mapping and unmapping a pool's file. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "journal.h"

typedef struct geometry {
    uint64_t members, holds, blocks, tickets, pages, resident, collapse_later, data, end; /* offsets */
    uint32_t max_blocks, max_tickets;
} geometry_t;

static geometry_t geometry(unsigned space_order) {
    uint64_t pages = UINT64_C(1) << space_order;
    geometry_t g = {.max_blocks = (uint32_t)zl_min(ZL_MAX_BLOCKS, 4 * pages)};
    g.max_tickets = 2 * g.max_blocks;
    g.members = zl_round_up(sizeof(zl_header_t), ZL_PAGE_BYTES);
    g.holds = g.members + ZL_MAX_MEMBERS * sizeof(zl_member_t);
    g.blocks = g.holds + (uint64_t)ZL_MAX_MEMBERS * (g.max_blocks / 8);
    g.tickets = g.blocks + g.max_blocks * sizeof(zl_block_t);
    g.pages = g.tickets + g.max_tickets * sizeof(zl_ticket_t);
    g.resident = g.pages + pages * sizeof(zl_page_t);
    g.collapse_later = g.resident + pages / 8;
    g.data = zl_round_up(g.collapse_later + pages / ZL_HUGE_PAGE_PAGES, ZL_HUGE_PAGE_BYTES);
    g.end = g.data + pages * ZL_PAGE_BYTES;
    return g;
}

uint64_t zl_file_bytes(unsigned space_order) { return geometry(space_order).end; }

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

static zl_status_t close_and_fail(int fd, zl_status_t status) {
    int error = errno;
    close(fd);
    errno = error;
    return status;
}

/* In a program that was started with a standard stream closed, a stray message would land in the pool's header. */
static int above_standard_streams(int fd) {
    if (fd > STDERR_FILENO) return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close_and_fail(fd, ZL_OK);
    return moved;
}

static zl_status_t map(int fd, unsigned space_order, zl_pool_t **out) {
    geometry_t g = geometry(space_order);
    struct stat file;
    if ((fd = above_standard_streams(fd)) < 0) return ZL_SYSTEM;
    if (fstat(fd, &file)) return close_and_fail(fd, ZL_SYSTEM);
    if ((uint64_t)file.st_size != g.end) return close_and_fail(fd, ZL_DAMAGED);
    zl_pool_t *pool = malloc(sizeof *pool);
    void *leases = pool ? map_anonymous(g.max_blocks * sizeof(uint32_t), PROT_READ | PROT_WRITE) : NULL;
    char *base = leases ? map_aligned(fd, g.end) : NULL;
    if (!base) {
        if (leases) munmap(leases, g.max_blocks * sizeof(uint32_t));
        free(pool);
        return close_and_fail(fd, ZL_SYSTEM);
    }
    /* The locker ends when no byte is locked. This one stays so while any process has the pool, member or not. */
    fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = ZL_MAX_MEMBERS, .l_len = 1});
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

static bool is_space_order(unsigned order) { return order >= ZL_MIN_SPACE_ORDER && order < ZL_ORDERS; }

zl_status_t zl_create(int fd, uint64_t id, unsigned space_order, const zl_settings_t *settings, zl_pool_t **out) {
    if (!is_space_order(space_order)) return close_and_fail(fd, ZL_NO_SPACE);
    if (fchmod(fd, 0600) || ftruncate(fd, (off_t)zl_file_bytes(space_order))) return close_and_fail(fd, ZL_SYSTEM);
    zl_status_t status = map(fd, space_order, out);
    if (status) return status;

    zl_pool_t *pool = *out;
    zl_header_t *header = pool->header;
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    int error = pthread_mutex_init(&header->mutex, &kind);
    pthread_mutexattr_destroy(&kind);
    if (error) {
        zl_unmap(pool);
        errno = error;
        return ZL_SYSTEM;
    }
    header->version = ZL_LAYOUT_VERSION;
    header->space_order = space_order;
    header->id = id;
    header->settings = *settings;
    header->blocks_end = header->tickets_end = header->members_end = 1;
    zl_lock(pool);
    zl_heap_init(pool, &header->heap);
    pool->blocks[zl_new_block(pool, ZL_SCOPE, 0)].references = 1; /* ZL_ROOT */
    zl_unlock(pool);
    __atomic_store_n(&header->magic, ZL_MAGIC, __ATOMIC_RELEASE);
    return zl_register(out);
}

zl_status_t zl_open(int fd, zl_pool_t **out) {
    zl_header_t header;
    ssize_t got = pread(fd, &header, sizeof header, 0);
    if (got < 0) return close_and_fail(fd, ZL_SYSTEM);
    if (got != sizeof header || header.magic != ZL_MAGIC) return close_and_fail(fd, ZL_DAMAGED);
    if (header.version != ZL_LAYOUT_VERSION) return close_and_fail(fd, ZL_VERSION);
    if (!is_space_order(header.space_order)) return close_and_fail(fd, ZL_DAMAGED);
    zl_status_t status = map(fd, header.space_order, out);
    return status ? status : zl_register(out);
}

uint64_t zl_id(const zl_pool_t *pool) { return pool->header->id; }

int zl_descriptor(const zl_pool_t *pool) {
    struct stat file;
    int fd = pool->fd;
    return !fstat(fd, &file) && file.st_ino == pool->inode && file.st_dev == pool->file_system ? fd : -1;
}

void zl_replace_descriptor(zl_pool_t *pool, int fd) { pool->fd = above_standard_streams(fd); }

bool zl_is_member(const zl_pool_t *pool) { return pool->member; }

void zl_get_settings(zl_pool_t *pool, zl_settings_t *settings) {
    zl_lock(pool);
    *settings = pool->header->settings;
    zl_unlock(pool);
}

void zl_set_settings(zl_pool_t *pool, const zl_settings_t *settings) {
    zl_lock(pool);
    zl_settings_t *shared = &pool->header->settings;
    ZL_SET_IF_GIVEN(pool, shared->limit_bytes, settings->limit_bytes);
    ZL_SET_IF_GIVEN(pool, shared->cache_limit_bytes, settings->cache_limit_bytes);
    ZL_SET_IF_GIVEN(pool, shared->reserved_bytes, settings->reserved_bytes);
    ZL_SET_IF_GIVEN(pool, shared->grace_ns, settings->grace_ns);
    ZL_SET_IF_GIVEN(pool, shared->verify, settings->verify);
    ZL_SET_IF_GIVEN(pool, shared->pin, settings->pin);
    zl_unlock_and_trim(pool);
}
