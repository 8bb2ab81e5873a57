/* Enrolling members, telling which are alive, and sweeping: ending the holds of those that are not.
 *
 * A member locks one byte of the file on an open file description of its own. It keeps that description through a
 * one-page MADV_DONTFORK mapping, its lifeline, and closes the descriptor. The kernel then drops the lock exactly when
 * the address space goes, at death or exec, whatever descriptors the program closes and whatever children it has. */
#include "pool/pool.h"

#include <sys/mman.h>

uint64_t zl_own_identity(const zl_pool_t *pool) { return zl_identity(pool); }

/* A record gets a new identity only after its last process has ended. */
bool zl_was_swept(const zl_pool_t *pool, uint64_t identity) {
    uint32_t member = identity % ZL_MAX_MEMBERS;
    return member && (pool->members[member].identity != identity || !ZL_PEEK(pool->members[member].taken));
}

bool zl_has_ended(const zl_pool_t *pool, uint64_t identity) {
    uint32_t member = identity % ZL_MAX_MEMBERS;
    if (!member || identity == zl_identity(pool)) return false;
    if (zl_was_swept(pool, identity)) return true;
    int fd = pool->fd;
    return zl_is_dead(fd, member) && zl_is_pool_file(pool, fd); /* the program may have closed the descriptor */
}

static bool is_gone_or_zombie(int pid) {
    char text[1024], state;
    int threads;
    snprintf(text, sizeof text, "/proc/%d/stat", pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return errno == ENOENT;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    text[length > 0 ? length : 0] = 0;
    const char *fields = strrchr(text, ')');
    return fields &&
           sscanf(fields, ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %d", &state,
                  &threads) == 2 &&
           state == 'Z' && threads <= 1;
}

/* A member's byte is unlocked a moment before the GPU driver sees the process's files close and stops its work. The
 * driver has done so once the process is gone, or is a zombie with no other thread. After an exec, if the pid has been
 * reused, or from another PID namespace, neither will be seen, so then we wait for a fixed time. */
static bool gpu_work_has_ended(zl_pool_t *pool, uint32_t index) {
    const uint64_t patience_ns = UINT64_C(10000000000);
    zl_member_t *member = &pool->members[index];
    if (!member->uses_gpu || (zl_pid_of(pool, index) > 0 && is_gone_or_zombie(member->pid))) return true;
    if (!member->found_dead_ns) member->found_dead_ns = zl_now_ns();
    return zl_now_ns() - member->found_dead_ns >= patience_ns;
}

void zl_note_gpu_use(zl_pool_t *pool) {
    if (zl_lock_as_member(pool)) return;
    ZL_SET(pool, pool->members[pool->member].uses_gpu, 1);
    zl_unlock(pool);
}

bool zl_is_member(const zl_pool_t *pool) { return pool->member; }

int zl_has_member(zl_pool_t *pool, int pid) {
    bool found = false;
    if (zl_lock(pool)) return true;
    for (uint32_t member = 1; member < pool->header->members_end; member++)
        found |= pool->members[member].taken && zl_pid_of(pool, member) == pid;
    zl_unlock(pool);
    return found;
}

static zl_status_t take_member(zl_pool_t *pool, int fd, uint32_t *taken) {
    uint32_t member = 1;
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    for (; member < ZL_MAX_MEMBERS; member++) {
        if (pool->members[member].taken || !zl_lock_byte(fd, member, F_WRLCK)) continue;
        pool->members[member].is_leaving = false;
        pool->members[member].pid = pool->pid;
        pool->members[member].pid_namespace = pool->pid_namespace;
        pool->members[member].identity = ++pool->header->last_number * ZL_MAX_MEMBERS + member;
        pool->members[member].uses_gpu = 0;
        pool->members[member].found_dead_ns = 0;
        ZL_SET(pool, pool->members[member].taken, 1);
        if (member >= pool->header->members_end) ZL_SET(pool, pool->header->members_end, member + 1);
        break;
    }
    zl_unlock(pool);
    return (*taken = member % ZL_MAX_MEMBERS) ? ZL_OK : ZL_NO_MEMBERS;
}

zl_status_t zl_enrol(zl_pool_t *pool, uint32_t *member, int *fd) {
    if ((*fd = zl_reopen(pool)) < 0 && errno == EMFILE) {
        zl_close_spare_descriptor(pool);
        *fd = zl_reopen(pool);
    }
    if (*fd < 0) return ZL_SYSTEM;
    zl_status_t status = take_member(pool, *fd, member);
    if (status == ZL_NO_MEMBERS && !(status = zl_sweep(pool, 1))) status = take_member(pool, *fd, member);
    if (status) close(*fd);
    return status;
}

bool zl_become(zl_pool_t *pool, uint32_t member, int fd) {
    void *lifeline = mmap(NULL, ZL_PAGE_BYTES, PROT_NONE, MAP_SHARED, fd, 0);
    if (lifeline == MAP_FAILED) return false;
    madvise(lifeline, ZL_PAGE_BYTES, MADV_DONTFORK);
    ZL_STEP("lifeline mapped");
    close(fd);
    zl_keep_spare_descriptor(pool);
    pool->lifeline = lifeline;
    pool->member = member;
    return true;
}

/* The process lock keeps another thread from forking while the descriptor is open. The child would inherit it, and this
 * member would seem alive for as long as the child is. */
static zl_status_t enrol_self(zl_pool_t *pool) {
    uint32_t member;
    int fd;
    zl_status_t status = ZL_OK;
    zl_process_lock();
    if (!pool->member && !(status = zl_enrol(pool, &member, &fd)) && !zl_become(pool, member, fd)) {
        close(fd);
        status = ZL_SYSTEM;
    }
    zl_process_unlock();
    return status;
}

/* Enrolling does not wait long for the pool's lock, because it has the process lock. So the waiting is done here. */
zl_status_t zl_lock_as_member(zl_pool_t *pool) {
    for (;;) {
        zl_status_t status = pool->member ? ZL_OK : enrol_self(pool);
        if (status && status != ZL_GAVE_UP) return status;
        /* A signal handler may fork during the wait, and its child may be no member. */
        if ((status = zl_lock(pool)) || pool->member) return status;
        zl_unlock(pool);
    }
}

/* The member's record is freed last, so if we die in here the next sweep finds it and does the rest. */
static void recover(zl_pool_t *pool, uint32_t index) {
    zl_member_t *member = &pool->members[index];
    uint64_t *departed = pool->header->departed_counters;
    ZL_FOR_EACH_HOLD (pool, index, block) {
        zl_holds_t *holds = zl_holds(pool, index, (uint32_t)block / 64);
        holds->dropped &= ~zl_bit(block);
        ZL_SUB(pool, holds->held, zl_bit(block));
        if (zl_is_payload(pool->blocks[block].kind) || pool->blocks[block].slab)
            ZL_ADD(pool, departed[ZL_LEASES_RECOVERED], 1);
        zl_unreference(pool, block);
        zl_commit(pool);
    }
    for (unsigned counter = 0; counter < ZL_COUNTERS; counter++) {
        uint64_t *count = (uint64_t *)&member->counters[counter]; /* nobody adds to it any more */
        ZL_ADD(pool, departed[counter], *count);
        ZL_SET(pool, *count, 0);
    }
    if (member->outbox_ticket) ZL_SET(pool, pool->tickets[member->outbox_ticket].orphaned_ns, zl_now_ns());
    ZL_SET(pool, member->outbox_ticket, 0);
    ZL_SET(pool, member->taken, 0);
}

/* A dead member's outbox ends when it is empty, or when the grace time is over. */
static zl_status_t end_orphaned_outboxes(zl_pool_t *pool) {
    zl_status_t status = zl_lock(pool);
    if (status) return status;
    uint64_t now_ns = zl_now_ns();
    ZL_FOR_EACH_TICKET (pool, ZL_ROOT, index) {
        zl_ticket_t *ticket = &pool->tickets[index];
        if (!ticket->orphaned_ns) continue;
        bool overdue = now_ns >= ticket->orphaned_ns && now_ns - ticket->orphaned_ns >= pool->header->settings.grace_ns;
        if (!overdue && pool->blocks[ticket->block].first) continue;
        zl_end_ticket(pool, index);
        zl_commit(pool);
    }
    zl_unlock_and_trim(pool);
    return ZL_OK;
}

zl_status_t zl_sweep(zl_pool_t *pool, int force) {
    uint64_t start_ns = zl_now_ns();
    if (!force && start_ns < pool->next_sweep_ns) return ZL_OK;
    zl_status_t status;
    int fd = zl_descriptor(pool);
    uint32_t found = 0;
    /* The first look at each member is without the lock. One that it misses is left for the next sweep. */
    for (uint32_t member = 1; fd >= 0 && member < ZL_PEEK(pool->header->members_end); member++) {
        if (member == pool->member || !ZL_PEEK(pool->members[member].taken) || !zl_is_dead(fd, member)) continue;
        if ((status = zl_lock(pool))) return status;
        /* Look again: a new member may have taken the record, and `fd` may have come to mean another file. */
        if (pool->members[member].taken && zl_is_dead(fd, member) && zl_descriptor(pool) == fd &&
            gpu_work_has_ended(pool, member)) {
            recover(pool, member);
            found++;
        }
        zl_unlock(pool);
    }
    status = end_orphaned_outboxes(pool);
    /* Looking costs a system call for each member, so spend at most a tenth of the time on finding nobody. */
    uint64_t end_ns = zl_now_ns();
    pool->next_sweep_ns = found ? 0 : end_ns + 10 * (end_ns - start_ns);
    return status;
}
