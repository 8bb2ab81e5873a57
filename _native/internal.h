/* One process's view of a pool, and the calls that the C files share. Unless noted, they need the pool's lock. */
#ifndef ZL_INTERNAL_H
#define ZL_INTERNAL_H

#include <fcntl.h>
#include <stdbool.h>
#include <sys/types.h>
#include <time.h>

#include "layout.h"

/* The headers of glibc 2.17, which conda's compilers may use, lack these. */
#ifndef F_OFD_GETLK
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

/* A test build defines zl_fault_step(), and may die in it. Every journalled store is a step too. */
#ifdef ZL_FAULTS
void zl_fault_step(const char *name);
#define ZL_STEP(name) zl_fault_step(name)
#else
#define ZL_STEP(name) ((void)(name))
#endif

/* benchmarks/overhead.py builds with 0, to measure what the counters and trace points cost. */
#ifndef ZL_OBSERVED
#define ZL_OBSERVED 1
#endif

enum { ZL_MAX_POOLS = 64 };

struct zl_pool {
    zl_header_t *header; /* also the start of the mapping */
    zl_member_t *members;
    uint64_t *holds;
    zl_block_t *blocks;
    zl_ticket_t *tickets;
    zl_page_t *pages;
    uint64_t *resident;
    _Atomic bool
        *collapse_later; /* for each slab, a hint that needs no lock: it has small pages, and should be collapsed */
    char *data;
    uint64_t file_bytes;
    uint32_t space_pages, max_blocks, max_tickets;
    uint32_t end_page; /* in a slab's view of its heap, the whole pages that the slab has; 0 in a pool */

    /* This process's references to each block. Its hold bit is set while the count is above 0, and the count moves
     * between 0 and 1 only under the lock. */
    _Atomic uint32_t *leases;
    uint32_t held_blocks;
    zl_journal_t *journal;
    _Atomic uint32_t member; /* 0 until this process first needs to hold something */
    void *lifeline;          /* the mapping that keeps the member's file lock */
    _Atomic int fd;
    ino_t inode;
    dev_t file_system;
    pid_t pid;
    unsigned registry_index;
    _Atomic uint64_t uses, next_sweep_ns, next_collapse_ns;

    bool forking; /* the holds have been copied for a child, and must not change until it exists */
    uint32_t child_member;
    int child_fd;
};

static inline uint64_t zl_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

static inline void zl_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Starts to fetch a cache line that we are about to write. Any address will do. */
static inline void zl_prefetch(const void *address) {
#if defined(__x86_64__)
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

static inline uint64_t zl_min(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t zl_max(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t zl_round_up(uint64_t n, uint64_t unit) { return (n + unit - 1) / unit * unit; }
static inline uint64_t zl_bit(uint32_t index) { return UINT64_C(1) << (index % 64); }
static inline uint32_t zl_lowest_bit(uint64_t bits) { return (uint32_t)__builtin_ctzll(bits); }

static inline uint64_t *zl_holds(const zl_pool_t *pool, uint32_t member) {
    return pool->holds + (size_t)member * (pool->max_blocks / 64);
}
static inline uint32_t zl_hold_words(const zl_pool_t *pool) { return (pool->header->blocks_end + 63) / 64; }
static inline bool zl_is_payload(uint32_t kind) { return kind == ZL_DATA || kind == ZL_MESSAGE; }

/* journal.c */
void zl_lock(zl_pool_t *pool);
void zl_unlock(zl_pool_t *pool); /* commits */
void zl_rollback(zl_pool_t *pool);

/* registry.c. The process lock is held across fork(). Take it before a pool's lock. */
void zl_process_lock(void);
void zl_process_unlock(void);
zl_status_t zl_register(zl_pool_t **pool); /* without either lock */
void zl_unmap(zl_pool_t *pool);            /* pool.c; without either lock */

/* fork.c. Called for each pool, under the process lock alone. */
void zl_before_fork(zl_pool_t *pool);
void zl_after_fork_in_parent(zl_pool_t *pool);
void zl_after_fork_in_child(zl_pool_t *pool);

/* members.c */
zl_status_t zl_lock_as_member(zl_pool_t *pool);                   /* locks only if it returns ZL_OK */
zl_status_t zl_enrol(zl_pool_t *pool, uint32_t *member, int *fd); /* under the process lock alone */
bool zl_become(zl_pool_t *pool, uint32_t member, int fd);         /* likewise */
bool zl_is_dead(int fd, uint32_t member);                         /* without either lock */

/* buddy.c */
void zl_list_push(zl_pool_t *pool, uint32_t *head, uint32_t page);
void zl_list_remove(zl_pool_t *pool, uint32_t *head, uint32_t page);
uint32_t zl_buddy_orders(const zl_heap_t *heap, uint32_t pages); /* a bit for each order that can serve `pages` */
void zl_buddy_take(zl_pool_t *pool, zl_heap_t *heap, uint32_t run, uint32_t pages);
void zl_buddy_give(zl_pool_t *pool, zl_heap_t *heap, uint32_t run, uint32_t pages);
uint32_t zl_buddy_free_end(const zl_pool_t *pool, uint32_t page); /* of the free run around `page`, or 0 */

/* heap.c. Allocating fills in the block's offset and run, and reports how many pages it took from the buddy. */
void zl_heap_init(zl_pool_t *pool, zl_heap_t *heap);
zl_status_t zl_heap_alloc(zl_pool_t *pool, zl_heap_t *heap, zl_block_t *block, uint32_t *new_pages);
void zl_heap_free(zl_pool_t *pool, zl_heap_t *heap, const zl_block_t *block);
uint32_t zl_heap_likely_run(const zl_pool_t *pool, const zl_heap_t *heap, uint32_t pages); /* or ZL_NO_PAGE */
void zl_heap_make_way(zl_pool_t *pool, zl_heap_t *heap, uint64_t size_bytes); /* before allocating; commits */
void zl_heap_free_kept_run(zl_pool_t *pool, zl_heap_t *heap);                 /* commits */
void zl_heap_free_empty_spans(zl_pool_t *pool, zl_heap_t *heap);
uint32_t zl_class_bytes(unsigned size_class);
uint64_t zl_class_slots(unsigned size_class); /* a bit for each slot of a span */

/* pages.c */
typedef struct zl_range {
    uint32_t first, pages;
} zl_range_t;
uint32_t zl_resident_pages(const zl_pool_t *pool, uint32_t first, uint32_t pages);
bool zl_is_resident(const zl_pool_t *pool, uint32_t first, uint32_t pages); /* all of them */
zl_range_t zl_mark_resident(zl_pool_t *pool, uint32_t first, uint32_t pages);
bool zl_cache_has_room(const zl_pool_t *pool, uint32_t pages);
zl_status_t zl_warm(zl_pool_t *pool, zl_range_t range); /* without the lock */
void zl_punch_free(zl_pool_t *pool, zl_range_t range);
bool zl_cache_is_over(const zl_pool_t *pool);
int zl_advise(zl_pool_t *pool, zl_range_t range, int advice);

/* populate.c, without the lock */
zl_status_t zl_populate(zl_pool_t *pool, zl_range_t range);
void zl_collapse_some(zl_pool_t *pool, uint32_t block);

/* slabs.c */
static inline zl_slab_t *zl_slab_at(const zl_pool_t *pool, uint32_t slab) { return zl_address(pool, slab); }
static inline uint64_t zl_slab_base(const zl_pool_t *pool, uint32_t slab) { /* what its blocks' offsets start from */
    return zl_slab_at(pool, slab)->device == ZL_PINNED ? pool->blocks[slab].offset + ZL_SLAB_RECORD_BYTES : 0;
}
void zl_slab_free(zl_pool_t *pool, const zl_block_t *block);
const char *zl_check_slabs(const zl_pool_t *pool); /* check_slabs.c */

/* records.c */
uint32_t zl_new_block(zl_pool_t *pool, zl_kind_t kind, uint64_t size_bytes);            /* 0 when the table is full */
uint32_t zl_new_ticket(zl_pool_t *pool, uint32_t block, uint32_t owner, bool at_front); /* likewise */
void zl_end_ticket(zl_pool_t *pool, uint32_t ticket);
void zl_unreference(zl_pool_t *pool, uint32_t block);
void zl_finish_freeing(zl_pool_t *pool); /* frees the dying blocks; commits */

/* leases.c. Each change to this process's holds commits, since its private counts cannot be rolled back. */
/* zl_alloc() under the lock. A failure rolls back. Without `to_warm` it takes only warm pages. */
zl_status_t zl_alloc_locked(zl_pool_t *pool, uint64_t size_bytes, zl_kind_t kind, uint32_t *block, zl_range_t *to_warm);
void zl_add_lease(zl_pool_t *pool, uint32_t block, uint32_t ticket_to_end);
void zl_drop_lease(zl_pool_t *pool, uint32_t block);
void zl_unlock_and_trim(zl_pool_t *pool);

#endif
