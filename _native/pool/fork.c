/* Giving a forked child its holds.
 *
 * A child needs its own holds on all that it inherits before the parent can release any, so the parent enrols it ahead
 * of the fork. A member is alive while its byte of the file is locked (members.c), and the child inherits that lock as
 * an open, close-on-exec descriptor. After a failed fork or an exec nothing keeps the descriptor, and the next sweep
 * ends the holds.
 *
 * A fork handler cannot refuse the fork. So where the child cannot have holds, what it inherits is kept another way,
 * for longer than it need be, and that is counted as a fallback. */
#include "pool/pool.h"

#include <sched.h>
#include <sys/mman.h>

uint64_t zl_fork_patience_ns = UINT64_C(10000000000);

static bool has_holds(const zl_pool_t *pool) {
    for (uint32_t word = 0; pool->member && word < zl_hold_words(pool); word++)
        if (zl_holds(pool, pool->member, word)->held) return true;
    return false;
}

static void copy_holds(zl_pool_t *pool, uint32_t to_member) {
    for (uint32_t word = 0; word < zl_hold_words(pool); word++) {
        uint64_t held = zl_holds(pool, pool->member, word)->held, *to = &zl_holds(pool, to_member, word)->held;
        uint64_t fresh = held ? held & ~*to : 0;
        if (!fresh) continue;
        ZL_ADD(pool, *to, fresh);
        for (; fresh; fresh &= fresh - 1) ZL_ADD(pool, pool->blocks[word * 64 + zl_lowest_bit(fresh)].references, 1);
        zl_commit(pool);
    }
}

/* From here until after the fork, no other thread of this process starts to change its holds. */
static void freeze_holds(zl_pool_t *pool) {
    pool->forking = true;
    while (pool->droppers) sched_yield();
}

static zl_status_t enrol_child(zl_pool_t *pool, bool *refused) {
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    if (has_holds(pool) && !pool->child_member && !*refused) {
        zl_unlock(pool);
        if ((status = zl_enrol(pool, &pool->child_member, &pool->child_fd))) pool->child_member = 0;
        *refused = status && status != ZL_GAVE_UP;
        return ZL_GAVE_UP; /* to be called again */
    }
    freeze_holds(pool);
    zl_end_dropped_holds(pool);
    if (pool->member) copy_holds(pool, pool->child_member); /* member 0 keeps them for as long as the pool lasts */
    zl_unlock(pool);
    return ZL_OK;
}

/* Needs no lock. Our present holds never end, and the child inherits our lifeline, so they outlast us both. */
static void share_membership(zl_pool_t *pool) {
    freeze_holds(pool);
    if (pool->child_member) close(pool->child_fd);
    pool->child_member = 0;
    for (uint32_t block = 1, end = ZL_PEEK(pool->header->blocks_end); block < end; block++)
        zl_retain_if_leased(pool, block);
    pool->lends_lifeline = pool->lifeline && !madvise(pool->lifeline, ZL_PAGE_BYTES, MADV_DOFORK);
}

void zl_before_fork(zl_pool_t *pool) {
    int error = errno;
    bool refused = false;
    zl_status_t status;
    pool->child_member = 0;
    for (uint64_t start_ns = zl_now_ns(); (status = enrol_child(pool, &refused)) == ZL_GAVE_UP;)
        if (zl_now_ns() - start_ns > zl_fork_patience_ns) break;
    if (status) share_membership(pool);
    if (refused || (status && pool->member)) zl_count(pool, ZL_FALLBACKS, 1);
    errno = error;
}

void zl_after_fork_in_parent(zl_pool_t *pool) {
    int error = errno;
    ZL_STEP("forked parent");
    if (pool->child_member) close(pool->child_fd);
    if (pool->lends_lifeline) madvise(pool->lifeline, ZL_PAGE_BYTES, MADV_DONTFORK);
    zl_keep_spare_descriptor(pool);
    pool->lends_lifeline = pool->forking = false;
    errno = error;
}

void zl_after_fork_in_child(zl_pool_t *pool) {
    ZL_STEP("forked child");
    pool->lends_lifeline = pool->forking = false;
    pool->droppers = 0;
    pool->pid = getpid();
    pool->lifeline = NULL;
    if (!getppid()) { /* the parent is in another PID namespace */
        pool->pid_namespace = zl_pid_namespace();
        zl_leave_gate(pool);
    }
    pool->member = pool->child_member;
    zl_unmap_unused_after_fork(pool);
    if (!pool->member) return;
    pool->members[pool->member].pid = pool->pid;
    pool->members[pool->member].pid_namespace = pool->pid_namespace;
    zl_become(pool, pool->member, pool->child_fd); /* if this fails, the descriptor stays open and keeps us alive */
}
