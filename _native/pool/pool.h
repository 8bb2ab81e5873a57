/* A pool as a process uses it.
 *
 * Offers: making and opening pools, their lock, membership, leases on blocks, and warming and punching pages.
 * Needs: records.
 * Locking: there are two locks. The process lock guards this process's list of pools, and is kept across fork().
 * A pool's lock guards its records. Take the process lock first, and never two pools' locks at once. Call with neither
 * lock unless the comment says otherwise.
 *
 * Taking a pool's lock can fail: see zl_lock(). A call then returns at once with that status. If it has none to return,
 * its results mean nothing, and the caller must look at zl_lock_failure. Ending a lease never waits and never fails.
 *
 * The caller must have a lease on each block that it passes in. */
#ifndef ZL_POOL_H
#define ZL_POOL_H

#include <fcntl.h>
#include <unistd.h>

#include "records/records.h"

/* The headers of glibc 2.17, which conda's compilers may use, lack these. */
#ifndef F_OFD_GETLK
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

/* cffi: begin */
/* An errand is a block of up to this size that is not a user's data, such as a message. It may pass the pool's limit a
 * little, so that a process can still tell another that the pool is full. */
enum { ZL_ERRAND_BYTES = 65536 };

/* pool.c. Creating and opening take over `fd`, also when they fail, and give the caller one use of the pool. */
zl_status_t zl_create(int fd, uint64_t id, unsigned space_order, const zl_settings_t *settings, zl_pool_t **pool);
zl_status_t zl_open(int fd, zl_pool_t **pool);
void zl_get_settings(zl_pool_t *pool, zl_settings_t *settings);
void zl_set_settings(zl_pool_t *pool, const zl_settings_t *settings); /* skips the fields that are UINT64_MAX */

/* file.c. These take no lock, so they may be called under either. */
uint64_t zl_file_bytes(unsigned space_order);
uint64_t zl_id(const zl_pool_t *pool);
int zl_descriptor(const zl_pool_t *pool);           /* -1 once the program has closed it behind our back */
int zl_descriptor_for_child(const zl_pool_t *pool); /* if the file has a path, the child must open it anew */
void zl_replace_descriptor(zl_pool_t *pool, int fd);
uint64_t zl_file_offset(const zl_pool_t *pool, uint32_t block);

/* kernel.c. Why a pool in this file would be unsafe on this kernel, or NULL. It takes no lock. */
const char *zl_kernel_fault(int fd);

/* registry.c. A pool stays mapped while it has a use, or while this process has unread tickets in its outbox. */
void zl_use_pool(zl_pool_t *pool);
void zl_unuse_pool(zl_pool_t *pool);
void zl_close_idle_pools(void);

/* members.c */
bool zl_is_member(const zl_pool_t *pool);
int zl_has_member(zl_pool_t *pool, int pid); /* of this PID namespace */
/* An identity names a process for good, in any PID namespace. A non-member's is ZL_NOBODY. These take no lock. */
uint64_t zl_own_identity(const zl_pool_t *pool);
bool zl_has_ended(const zl_pool_t *pool, uint64_t identity);
bool zl_was_swept(const zl_pool_t *pool, uint64_t identity); /* so its GPU work has ended too */
void zl_note_gpu_use(zl_pool_t *pool); /* after this member's death, its holds last until its GPU work has ended */
/* Ends dead members' holds. Unless `force`, it does nothing if it ran a moment ago. */
zl_status_t zl_sweep(zl_pool_t *pool, int force);

/* cache.c. The cache is the free pages that are resident. Each call punches some of them. */
zl_status_t zl_trim(zl_pool_t *pool);      /* down to the cache limit, if above it */
zl_status_t zl_make_room(zl_pool_t *pool); /* all that the resident bitmap shows; quick when there is none */
void zl_empty_cache(zl_pool_t *pool);      /* all, whatever the bitmap says, and the tables' free records too */
void zl_trim_slack(zl_pool_t *pool, uint32_t block); /* those after a block, up to the end of its last huge page */

/* reserve.c. Start, then step until no pages are left. Each step warms at most one huge page. */
typedef struct zl_reserve {
    uint32_t next_page, pages_left;
} zl_reserve_t;
void zl_reserve_start(zl_pool_t *pool, uint64_t size_bytes, zl_reserve_t *reserve);
zl_status_t zl_reserve_step(zl_pool_t *pool, zl_reserve_t *reserve, int may_grow);

/* leases.c */
uint32_t zl_references(zl_pool_t *pool, uint32_t block); /* its holds and the tickets that name it */
void zl_clear_scope(zl_pool_t *pool, uint32_t scope);    /* ends the tickets that it owns */

/* private_map.c. A copy-on-write mapping of a part of a pool's file shows the pool's pages until this process writes
 * to them. A page that has been written hides the file for good, and so would hide a block's next contents. Therefore
 * a mapping serves only blocks that the caller held when it was made, and each only until the caller releases it. */
typedef struct zl_private_map {
    uintptr_t address; /* where the byte at `offset` is */
    uint64_t offset, size_bytes;
} zl_private_map_t;

/* Covers the file's bytes from `start` to before `end`. NULL, with errno set, on failure. */
zl_private_map_t *zl_map_private(int fd, uint64_t start, uint64_t end);
void zl_unmap_private(zl_private_map_t *map);
/* cffi: end */

/* lock.c. Taking a pool's lock repairs what a dead owner has left half done. Unlocking commits.
 *
 * zl_lock() fails if it cannot map the records or get a gate, or with ZL_GAVE_UP. Under the process lock it
 * gives up after a millisecond. Otherwise it calls zl_waiter from then on, until it has the lock or the waiter returns
 * a status. A waiter passes the time in zl_sleep_on_lock(), and may run any code, since the thread has no lock. */
zl_status_t zl_lock(zl_pool_t *pool);
bool zl_try_lock(zl_pool_t *pool); /* never sleeps */
void zl_unlock(zl_pool_t *pool);
extern zl_status_t (*_Atomic zl_waiter)(zl_pool_t *pool, uint64_t waited_ns);
extern _Thread_local bool zl_without_waiter;      /* this thread must not call it, and waits for good */
extern _Thread_local zl_status_t zl_lock_failure; /* set by each failure, but for those under the process lock */
void zl_sleep_on_lock(zl_pool_t *pool);           /* until it is free, or for 20 ms */
/* The id of the thread that has it, or of the last process that had. It is negated if it is another PID namespace's. */
int zl_lock_owner(const zl_pool_t *pool);
bool zl_may_need_repair(const zl_pool_t *pool); /* if not, what is read without the lock is at worst a little early */
void zl_process_lock(void);
void zl_process_unlock(void);

/* gates.c. These need no lock. */
enum { ZL_NO_GATE, ZL_FIRST_GATE, ZL_FIRST_GUEST_GATE };
int zl_init_gates(zl_pool_t *pool); /* of a new pool; gives an errno */
zl_status_t zl_choose_gate(zl_pool_t *pool);
/* A member's pid, negated if it is another PID namespace's. */
static inline int zl_pid_of(const zl_pool_t *pool, uint32_t member) {
    const zl_member_t *record = &pool->members[member];
    return ZL_PEEK(record->pid_namespace) == pool->pid_namespace ? record->pid : -record->pid;
}

/* file.c */
uint64_t zl_pid_namespace(void);                   /* 0 if /proc does not say */
void zl_leave_gate(zl_pool_t *pool);               /* no other thread may use the pool */
bool zl_lock_byte(int fd, off_t byte, short type); /* never waits */
bool zl_is_dead(int fd, uint32_t member);          /* takes no lock */
int zl_reopen(const zl_pool_t *pool);              /* a descriptor with an open file description of its own, or -1 */
void zl_remove_path_if_last(zl_pool_t *pool);      /* for a process that is about to leave the pool */
zl_status_t zl_map(int fd, unsigned space_order, zl_pool_t **pool); /* takes over `fd`, also when it fails */
void zl_unmap(zl_pool_t *pool);
zl_status_t zl_close_and_fail(int fd, zl_status_t status); /* returns `status`, and keeps errno */
void zl_keep_spare_descriptor(zl_pool_t *pool); /* these two under the process lock, once the pool is registered */
void zl_close_spare_descriptor(zl_pool_t *pool);

/* registry.c */
enum { ZL_MAX_POOLS = 1024 };
/* Closes the idle pools that are unlikely to be needed again, and gives back the memory that ended programs have left
 * in the others. Unless `before_join`, not if it ran a moment ago. */
void zl_close_stale_pools(bool before_join);
void zl_note_guest(zl_pool_t *pool);           /* it is not this process's home */
bool zl_takes_storages(const zl_pool_t *pool); /* whether a storage that this process goes on using may move there */
zl_status_t zl_register(zl_pool_t **pool);
zl_pool_t *zl_find_pool(uint64_t id); /* gives a use, or NULL if this process has not mapped the pool */

/* fork.c. Called for each pool, under the process lock alone. */
extern uint64_t zl_fork_patience_ns; /* how long a fork waits for a pool's lock */
void zl_before_fork(zl_pool_t *pool);
void zl_after_fork_in_parent(zl_pool_t *pool);
void zl_after_fork_in_child(zl_pool_t *pool);

/* members.c */
zl_status_t zl_lock_as_member(zl_pool_t *pool); /* enrols this process if need be. Locks only if it returns ZL_OK */
static inline uint64_t zl_identity(const zl_pool_t *pool) {
    uint32_t member = pool->member;
    return member ? pool->members[member].identity : ZL_NOBODY;
}
/* Under the process lock alone. Enrolling makes a new member, which is alive while `fd` is open. zl_become() makes this
 * process that member, and if it succeeds closes `fd`. */
zl_status_t zl_enrol(zl_pool_t *pool, uint32_t *member, int *fd);
bool zl_become(zl_pool_t *pool, uint32_t member, int fd);

/* populate.c */
bool zl_reach_pages(zl_pool_t *pool, zl_range_t range); /* under the pool's lock; maps all that warming them needs */
zl_status_t zl_populate(zl_pool_t *pool, zl_range_t range);
void zl_collapse_some(zl_pool_t *pool, uint32_t block);

/* cache.c. To grow, mark the pages under the lock, and then warm the range that this returns without it. */
zl_status_t zl_warm(zl_pool_t *pool, zl_range_t range);
/* Under the pool's lock: */
zl_range_t zl_mark_resident(zl_pool_t *pool, uint32_t first, uint32_t pages);
bool zl_cache_has_room(const zl_pool_t *pool, uint32_t pages);
void zl_punch_free(zl_pool_t *pool, zl_range_t range);
void zl_unlock_and_trim(zl_pool_t *pool); /* zl_unlock() for callers that may have freed pages; never waits */

/* leases.c. Allocating, retaining and claiming each give one lease, which zl_release() ends. */
zl_status_t zl_alloc(zl_pool_t *pool, uint64_t size_bytes, zl_kind_t kind, int may_grow, uint32_t *block);
void zl_retain(zl_pool_t *pool, uint32_t block);
bool zl_retain_if_leased(zl_pool_t *pool, uint32_t block);                    /* whatever block has that number now */
bool zl_retain_if_held(zl_pool_t *pool, uint32_t block, uint64_t generation); /* false if this process has no lease */
void zl_release(zl_pool_t *pool, uint32_t block);
void zl_name(zl_pool_t *pool, uint32_t block, zl_handle_t *handle); /* makes a handle with no ticket */
/* Makes a handle with a ticket, which belongs to `scope`, or if that is 0 to this member's outbox. */
zl_status_t zl_offer(zl_pool_t *pool, uint32_t block, uint32_t scope, zl_handle_t *handle);
zl_status_t zl_claim(zl_pool_t *pool, const zl_handle_t *handle, zl_kind_t kind); /* also ends the handle's ticket */
zl_status_t zl_retire(zl_pool_t *pool, const zl_handle_t *handle);                /* only ends the handle's ticket */
/* Under the pool's lock. Each commits when it changes a hold, because the private counts cannot be rolled back.
 * A failed allocation rolls back. Without `to_warm` it takes only resident pages. */
zl_status_t zl_alloc_locked(zl_pool_t *pool, uint64_t size_bytes, zl_kind_t kind, uint32_t *block, zl_range_t *to_warm);
void zl_add_lease(zl_pool_t *pool, uint32_t block, uint32_t ticket_to_end); /* the block need not be held yet */
void zl_drop_lease(zl_pool_t *pool, uint32_t block);

#endif
