/* Which of a pool's mutexes this process uses.
 *
 * A robust mutex names its owner by thread id, and those repeat from one PID namespace to the next. When a thread dies
 * while it tries for a mutex, the kernel frees the mutex if the owner has that thread's id. So one mutex must never
 * serve two namespaces, and each has a gate of its own. lock.c makes one lock of them. */
#include "pool/pool.h"

#include <sys/mman.h>

int zl_init_gates(zl_pool_t *pool) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    int error = pthread_mutex_init(&pool->header->mutex, &kind);
    for (uint32_t gate = 0; !error && gate < ZL_MAX_GUEST_GATES; gate++)
        error = pthread_mutex_init(&pool->header->guest_gates[gate].mutex, &kind);
    pthread_mutexattr_destroy(&kind);
    pool->header->pid_namespace = pool->pid_namespace;
    pool->gate = ZL_FIRST_GATE;
    return error;
}

static bool lock_gate(int fd, uint32_t guest, short type) { return zl_lock_byte(fd, ZL_GATE_BYTES + guest, type); }

/* Two processes of one namespace may each take a new gate at the same time, which does no harm. */
static uint32_t take_guest_gate(zl_pool_t *pool, int fd) {
    zl_header_t *header = pool->header;
    for (uint32_t guest = 0; pool->pid_namespace && guest < header->guests_end; guest++) {
        _Atomic uint64_t *user = &header->guest_gates[guest].pid_namespace;
        if (*user != pool->pid_namespace || !lock_gate(fd, guest, F_RDLCK)) continue;
        if (*user == pool->pid_namespace) return guest;
        lock_gate(fd, guest, F_UNLCK);
    }
    for (uint32_t guest = 0; guest < ZL_MAX_GUEST_GATES; guest++) {
        if (!lock_gate(fd, guest, F_WRLCK)) continue;
        header->guest_gates[guest].pid_namespace = pool->pid_namespace;
        for (uint32_t end = header->guests_end; end <= guest;)
            if (atomic_compare_exchange_weak(&header->guests_end, &end, guest + 1)) break;
        lock_gate(fd, guest, F_RDLCK);
        return guest;
    }
    return ZL_MAX_GUEST_GATES;
}

/* A mapping keeps the gate's byte locked, as a member's lifeline does, but this one passes to forked children. */
static zl_status_t become_guest(zl_pool_t *pool) {
    int fd = zl_reopen(pool);
    if (fd < 0) return ZL_SYSTEM;
    uint32_t guest = take_guest_gate(pool, fd), none = ZL_NO_GATE;
    if (guest == ZL_MAX_GUEST_GATES) return zl_close_and_fail(fd, ZL_NO_MEMBERS);
    void *keeper = mmap(NULL, ZL_PAGE_BYTES, PROT_NONE, MAP_SHARED, fd, 0);
    if (keeper == MAP_FAILED) return zl_close_and_fail(fd, ZL_NO_ADDRESSES);
    close(fd);
    if (atomic_compare_exchange_strong(&pool->gate, &none, ZL_FIRST_GUEST_GATE + guest))
        pool->gate_keeper = keeper;
    else
        munmap(keeper, ZL_PAGE_BYTES); /* another thread was quicker */
    return ZL_OK;
}

zl_status_t zl_choose_gate(zl_pool_t *pool) {
    if (pool->gate) return ZL_OK;
    /* Nobody else uses the lock of a glimpse. */
    bool is_first = pool->original || (pool->pid_namespace && pool->pid_namespace == pool->header->pid_namespace);
    if (!is_first) return become_guest(pool);
    pool->gate = ZL_FIRST_GATE;
    return ZL_OK;
}
