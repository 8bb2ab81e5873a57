/* Giving a forked child its holds.
 *
 * A child needs its own holds on all that it inherits before the parent can release any, so the parent enrols it ahead
 * of the fork. A member is alive while its byte of the file is locked (members.c), and the child inherits that lock as
 * an open, close-on-exec descriptor. After a failed fork or an exec nothing keeps the descriptor, and the next sweep
 * ends the holds. */
#include "pool/pool.h"

static void copy_holds(zl_pool_t *pool, uint32_t to_member) {
    uint64_t *from = zl_holds(pool, pool->member), *to = zl_holds(pool, to_member);
    for (uint32_t word = 0; word < zl_hold_words(pool); word++) {
        uint64_t fresh = from[word] ? from[word] & ~to[word] : 0;
        if (!fresh) continue;
        ZL_ADD(pool, to[word], fresh);
        for (; fresh; fresh &= fresh - 1) ZL_ADD(pool, pool->blocks[word * 64 + zl_lowest_bit(fresh)].references, 1);
        zl_commit(pool);
    }
}

void zl_before_fork(zl_pool_t *pool) {
    int error = errno;
    pool->child_member = 0;
    zl_lock(pool);
    if (pool->held_blocks) {
        zl_unlock(pool);
        /* A fork handler cannot refuse the fork. If the child cannot be enrolled, its holds go to member 0, which keeps
         * those blocks for as long as the pool lasts. */
        if (zl_enrol(pool, &pool->child_member, &pool->child_fd)) {
            pool->child_member = 0;
            zl_count(pool, ZL_FALLBACKS, 1);
        }
        zl_lock(pool);
        copy_holds(pool, pool->child_member);
    }
    pool->forking = true;
    zl_unlock(pool);
    errno = error;
}

void zl_after_fork_in_parent(zl_pool_t *pool) {
    int error = errno;
    ZL_STEP("forked parent");
    if (pool->child_member) close(pool->child_fd);
    pool->forking = false;
    errno = error;
}

void zl_after_fork_in_child(zl_pool_t *pool) {
    ZL_STEP("forked child");
    pool->forking = false;
    pool->pid = getpid();
    pool->lifeline = NULL;
    pool->member = pool->child_member;
    if (!pool->member) {
        pool->held_blocks = 0;
        return;
    }
    pool->members[pool->member].pid = pool->pid;
    zl_become(pool, pool->member, pool->child_fd); /* if this fails, the descriptor stays open and keeps us alive */
}
