/* Creating and opening a pool, and its settings. */
#include "pool/pool.h"

#include <sys/stat.h>

static bool is_space_order(unsigned order) { return order >= ZL_MIN_SPACE_ORDER && order < ZL_ORDERS; }

zl_status_t zl_create(int fd, uint64_t id, unsigned space_order, const zl_settings_t *settings, zl_pool_t **out) {
    if (!is_space_order(space_order)) return zl_close_and_fail(fd, ZL_NO_SPACE);
    if (fchmod(fd, 0600) || ftruncate(fd, (off_t)zl_file_bytes(space_order))) return zl_close_and_fail(fd, ZL_SYSTEM);
    zl_status_t status = zl_map(fd, space_order, out);
    if (status) return status;

    zl_pool_t *pool = *out;
    zl_header_t *header = pool->header;
    int error = zl_init_gates(pool);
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
    header->pages_end = UINT32_C(1) << ZL_MIN_SPACE_ORDER;
    if ((status = zl_lock(pool))) {
        zl_unmap(pool);
        return status;
    }
    zl_heap_init(pool, &header->heap);
    pool->blocks[zl_new_block(pool, ZL_SCOPE, 0)].references = 1; /* ZL_ROOT */
    zl_unlock(pool);
    __atomic_store_n(&header->magic, ZL_MAGIC, __ATOMIC_RELEASE);
    return zl_register(out);
}

zl_status_t zl_open(int fd, zl_pool_t **out) {
    zl_header_t header;
    ssize_t got = pread(fd, &header, sizeof header, 0);
    if (got < 0) return zl_close_and_fail(fd, ZL_SYSTEM);
    if (got != sizeof header || header.magic != ZL_MAGIC) return zl_close_and_fail(fd, ZL_DAMAGED);
    if (header.version != ZL_LAYOUT_VERSION) return zl_close_and_fail(fd, ZL_VERSION);
    if (!is_space_order(header.space_order)) return zl_close_and_fail(fd, ZL_DAMAGED);
    zl_status_t status = zl_map(fd, header.space_order, out);
    return status ? status : zl_register(out);
}

/* Each setting is one word, and while it changes either value will do. */
void zl_get_settings(zl_pool_t *pool, zl_settings_t *settings) {
    const uint64_t *shared = (const uint64_t *)&pool->header->settings;
    for (size_t word = 0; word < sizeof *settings / sizeof *shared; word++)
        ((uint64_t *)settings)[word] = ZL_PEEK(shared[word]);
}

void zl_set_settings(zl_pool_t *pool, const zl_settings_t *settings) {
    if (zl_lock(pool)) return;
    zl_settings_t *shared = &pool->header->settings;
    ZL_SET_IF_GIVEN(pool, shared->limit_bytes, settings->limit_bytes);
    ZL_SET_IF_GIVEN(pool, shared->cache_limit_bytes, settings->cache_limit_bytes);
    ZL_SET_IF_GIVEN(pool, shared->reserved_bytes, settings->reserved_bytes);
    ZL_SET_IF_GIVEN(pool, shared->grace_ns, settings->grace_ns);
    ZL_SET_IF_GIVEN(pool, shared->verify, settings->verify);
    ZL_SET_IF_GIVEN(pool, shared->pin, settings->pin);
    zl_unlock(pool);
    zl_trim(pool);
}
