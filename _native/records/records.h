/* Changing the records of a pool's file in steps that can be undone.
 *
 * Offers: the undo journal, the heaps, the resident bitmap, the tables of blocks and tickets, the counters, and
 * the mapping through which this process sees them.
 * Needs: layout.
 * Locking: nothing here takes a lock. Unless noted, the caller has the pool's lock. That lock is in pool/,
 * above this folder, because whoever takes it must first finish a dead owner's changes to these records. */
#ifndef ZL_RECORDS_H
#define ZL_RECORDS_H

#include <sys/types.h>

#include "layout/layout.h"

/* cffi: begin */
typedef struct zl_pool zl_pool_t;

/* counters.c. These need no lock. */
void zl_count(zl_pool_t *pool, unsigned counter, uint64_t amount);
int zl_first_to_log(zl_pool_t *pool, unsigned counter); /* true once in the pool's life, when the count is above 0 */
/* cffi: end */

/* One process's private state for a pool that it has mapped. */
struct zl_pool {
    zl_header_t *header; /* also the start of the file's place in the address space */
    zl_member_t *members;
    zl_holds_t *holds;
    zl_block_t *blocks;
    zl_ticket_t *tickets;
    zl_page_t *pages;
    uint64_t *resident;           /* NULL in the stand-in through which slab_heap.c reaches a slab's heap */
    _Atomic bool *collapse_later; /* for each huge page, a hint that needs no lock: it is still made of small pages */
    char *data;
    uint64_t file_bytes;
    uint8_t *chunks; /* which parts of the file are mapped: see mapping.c */
    uint64_t mapped_chunks;
    _Atomic uint32_t warmers; /* how many threads are warming free pages, which no lease keeps mapped */
    uint32_t growths;         /* the header's, when this process last caught up */
    zl_status_t table_fault;  /* why the last table that could not grow could not, or ZL_OK if it was full */
    uint32_t space_pages, max_blocks, max_tickets;
    const zl_pool_t *original; /* only in a glimpse (inspect/census.c): the pool that it shows */
    uint32_t end_page; /* only in slab_heap.c's stand-in: how many of the heap's pages lie wholly within the slab */

    /* How many leases this process has on each block. Its hold is set while the count is above 0, and the count leaves
     * 0 only under the lock. It is ZL_DROPPING while a thread without the lock marks the hold as dropped. */
    _Atomic uint32_t *leases;
    _Atomic uint32_t droppers; /* how many threads are doing that */
    zl_journal_t *journal;     /* the one in use while a thread of this process has the lock */
    _Atomic uint32_t member;   /* 0 until this process first needs to hold something */
    void *lifeline;            /* the mapping that keeps the member's byte of the file locked: see pool/members.c */
    _Atomic int fd;
    int spare_fd;   /* a copy of `fd`, to be closed when a new member needs a descriptor and none is free */
    int present_fd; /* if the file has a path, a descriptor that keeps it there: see pool/file.c */
    ino_t inode;
    dev_t file_system;
    pid_t pid;
    uint64_t pid_namespace;
    _Atomic uint32_t gate; /* chosen when it is first needed: see pool/gates.c */
    void *gate_keeper;
    unsigned registry_index;
    _Atomic uint64_t uses, next_sweep_ns, next_collapse_ns;

    _Atomic bool forking; /* the holds have been copied for a child, and must not change until it exists */
    uint32_t child_member;
    int child_fd;
    bool lends_lifeline;
};
#define ZL_DROPPING UINT32_MAX

typedef struct zl_range {
    uint32_t first, pages;
} zl_range_t;

/* These need no lock, if something keeps the block from being freed. */
static inline char *zl_address(const zl_pool_t *pool, uint32_t block) {
    return pool->data + pool->blocks[block].offset;
}
static inline uint64_t zl_size_bytes(const zl_pool_t *pool, uint32_t block) { return pool->blocks[block].size_bytes; }
static inline zl_slab_t *zl_slab_at(const zl_pool_t *pool, uint32_t slab) {
    return (zl_slab_t *)zl_address(pool, slab);
}
static inline uint64_t zl_slab_base(const zl_pool_t *pool, uint32_t slab) { /* what its blocks' offsets start from */
    return zl_slab_at(pool, slab)->device == ZL_PINNED ? pool->blocks[slab].offset + ZL_SLAB_RECORD_BYTES : 0;
}

static inline zl_holds_t *zl_holds(const zl_pool_t *pool, uint32_t member, uint32_t word) {
    return &pool->holds[((size_t)word / ZL_STEP_WORDS * ZL_MAX_MEMBERS + member) * ZL_STEP_WORDS +
                        word % ZL_STEP_WORDS];
}
static inline uint32_t zl_hold_words(const zl_pool_t *pool) { return (pool->header->blocks_end + 63) / 64; }
static inline bool zl_is_dormant(const zl_pool_t *pool, zl_table_t table, uint32_t index) {
    uint32_t group =
        index / (uint32_t)(ZL_GROUP_BYTES / (table == ZL_BLOCK_TABLE ? sizeof(zl_block_t) : sizeof(zl_ticket_t)));
    return pool->header->dormant[table].groups[group / 64] & zl_bit(group);
}
/* The kinds of block that count as live in the statistics. */
static inline bool zl_is_payload(uint32_t kind) { return kind == ZL_DATA || kind == ZL_MESSAGE; }

/* The loop's body may end the ticket that it is given. Block 0 owns no tickets, so it can stand for no owner. */
#define ZL_FOR_EACH_TICKET(pool, owner, ticket)                                                                        \
    for (uint32_t ticket = (pool)->blocks[owner].first, next_; ticket && (next_ = (pool)->tickets[ticket].next, true); \
         ticket = next_)

/* The body may end the hold that it is given. It must not `break`, which would leave only the inner loop. */
#define ZL_FOR_EACH_HOLD(pool, member, block)                             \
    for (uint32_t word_ = 0; word_ < zl_hold_words(pool); word_++)        \
        for (uint64_t bits_ = zl_holds(pool, member, word_)->held, block; \
             bits_ && (block = word_ * 64 + zl_lowest_bit(bits_), true); bits_ &= bits_ - 1)

/* Kept only by a debug build: the header of the pool whose lock this thread has, or NULL. */
extern _Thread_local const zl_header_t *zl_locked_header;
#define ZL_ASSERT_LOCKED(pool) ZL_ASSERT(zl_locked_header == (pool)->header)
#define ZL_ASSERT_LEASED(pool, block) ZL_ASSERT((pool)->leases[block] > 0)

/* The journal. Every change to a shared record goes through ZL_SET, except to the fields of a record that was free at
 * the last commit and stays free if this change is undone.
 *
 * Order: the entry, then the length, then the store. A killed process still completes the stores that it has issued,
 * and the lock orders them for the next owner, so only the compiler needs a fence.
 * The longest change, splitting or merging runs of every order, needs about 700 entries; loops commit as they go. */
static inline void zl_note(zl_pool_t *pool, const void *field, size_t width, const char *step) {
    zl_journal_t *journal = pool->journal;
    uint64_t length = journal->length, old = 0;
    ZL_ASSERT_LOCKED(pool);
    ZL_ASSERT(length < ZL_JOURNAL_ENTRIES);
    ZL_STEP(step);
    memcpy(&old, field, width);
    journal->entries[length] = (zl_undo_t){(uint64_t)((const char *)field - (char *)pool->header) | (width == 8), old};
    atomic_signal_fence(memory_order_seq_cst);
    journal->length = length + 1;
    atomic_signal_fence(memory_order_seq_cst);
}

#define ZL_SET(pool, field, value)                                                                  \
    do {                                                                                            \
        _Static_assert(sizeof(field) == 4 || sizeof(field) == 8, "the journal keeps 4 or 8 bytes"); \
        zl_note(pool, &(field), sizeof(field), __func__);                                           \
        (field) = (value);                                                                          \
    } while (0)

#define ZL_ADD(pool, field, amount) ZL_SET(pool, field, (field) + (amount))
#define ZL_SUB(pool, field, amount) ZL_SET(pool, field, (ZL_ASSERT((field) >= (amount)), (field) - (amount)))
#define ZL_SET_IF_GIVEN(pool, field, value) ZL_SET(pool, field, (value) == UINT64_MAX ? (field) : (value))

/* Counts a block in (`sign` is 1) or out (-1) of the live figures of a zl_heap_t or a zl_device_t. */
#define ZL_COUNT_LIVE(pool, totals, block, sign)                                                         \
    do {                                                                                                 \
        ZL_ASSERT((sign) > 0 || ((totals)->live_blocks && (totals)->live_bytes >= (block)->size_bytes)); \
        ZL_ADD(pool, (totals)->live_bytes, (uint64_t)(sign) * (block)->size_bytes);                      \
        ZL_ADD(pool, (totals)->live_blocks, (uint64_t)(sign));                                           \
        if ((totals)->live_bytes > (totals)->peak_bytes && (sign) > 0)                                   \
            ZL_SET(pool, (totals)->peak_bytes, (totals)->live_bytes);                                    \
    } while (0)

static inline void zl_commit(zl_pool_t *pool) {
    ZL_ASSERT_LOCKED(pool);
    ZL_STEP("before commit");
    atomic_signal_fence(memory_order_seq_cst);
    pool->journal->length = 0;
    atomic_signal_fence(memory_order_seq_cst);
    ZL_STEP("after commit");
}

void zl_rollback(zl_pool_t *pool); /* journal.c. Undoes every change since the last commit. */

/* mapping.c. Whoever has the lock has all the records mapped, and whoever has a lease has its block's bytes mapped.
 * Anything else must be reached first. Each call that gives false has failed to map, most likely for RLIMIT_AS. */
bool zl_reach(zl_pool_t *pool, const void *address, uint64_t size_bytes);
bool zl_reach_block(zl_pool_t *pool, uint32_t block);
bool zl_reach_records(zl_pool_t *pool, uint32_t blocks, uint32_t tickets, uint32_t pages); /* the first so many */
bool zl_extend_pages(zl_pool_t *pool, uint32_t end); /* call before using the record of any page below `end` */
bool zl_catch_up(zl_pool_t *pool);                   /* maps the records that other processes have added */
/* Unmaps the data that has no lease here, also what the caller has just reached, and then catches up. */
bool zl_shrink_mapping(zl_pool_t *pool);
#define ZL_WITH_ROOM(pool, reach) ((reach) || (zl_shrink_mapping(pool) && (reach)))
/* Punches the kernel's pages that lie wholly in the range, mapped here or not. False if it has punched none. */
bool zl_punch(zl_pool_t *pool, void *address, uint64_t size_bytes);
/* These need no lock. An aperture is a passing second mapping, of the bytes whose place is `address`. */
bool zl_is_pool_file(const zl_pool_t *pool, int fd);
void *zl_open_aperture(const zl_pool_t *pool, const void *address, uint64_t size_bytes);
void zl_close_aperture(void *aperture, uint64_t size_bytes);
/* Whether the file system has this much free. No lock is needed. Records are written through the mapping, where a full
 * one means SIGBUS. So data leaves some room for the tables to grow, and those leave some for the other records. */
enum { ZL_ROOM_AFTER_DATA_BYTES = 8 << 20, ZL_ROOM_AFTER_TABLES_BYTES = 4 << 20 };
bool zl_has_room(const zl_pool_t *pool, uint64_t size_bytes);
/* For these, no other thread may use the pool. */
bool zl_place_file(zl_pool_t *pool, const zl_geometry_t *geometry);
void zl_unmap_file(zl_pool_t *pool);
void zl_unmap_unused_after_fork(zl_pool_t *pool); /* as zl_shrink_mapping(), if much is mapped */

/* dormant.c */
void zl_wake_group(zl_pool_t *pool, zl_table_t table); /* its free list must be empty, and a group dormant */
void zl_relink_tables(zl_pool_t *pool);                /* makes every group dormant that can be; call after a commit */
bool zl_punch_dormant(zl_pool_t *pool, uint32_t word); /* among 64 groups of each table. False if they were the last */

/* resident.c */
uint32_t zl_resident_pages(const zl_pool_t *pool, uint32_t first, uint32_t pages);
bool zl_is_resident(const zl_pool_t *pool, uint32_t first, uint32_t pages); /* all of them */
void zl_set_resident(zl_pool_t *pool, zl_range_t range, bool resident);     /* not journalled */

/* buddy.c */
void zl_list_push(zl_pool_t *pool, uint32_t *head, uint32_t page);
void zl_list_remove(zl_pool_t *pool, uint32_t *head, uint32_t page);
uint32_t zl_buddy_orders(const zl_heap_t *heap, uint32_t pages); /* a bit for each order that can serve `pages` */
void zl_buddy_take(zl_pool_t *pool, zl_heap_t *heap, uint32_t run, uint32_t pages);
void zl_buddy_give(zl_pool_t *pool, zl_heap_t *heap, uint32_t run, uint32_t pages);
/* One step of a walk over the pages: whether `page` is free, and where the next step starts. A walk that has dropped
 * the lock may find itself in the middle of a run that is now in use, and then moves on one page at a time. */
bool zl_is_free_until(const zl_pool_t *pool, uint32_t page, uint32_t *end);

/* heap.c. Allocating fills in the block's offset and run. It sets `new_pages` only if it takes a run. */
void zl_heap_init(zl_pool_t *pool, zl_heap_t *heap);
zl_status_t zl_heap_alloc(zl_pool_t *pool, zl_heap_t *heap, zl_block_t *block, uint32_t *new_pages);
void zl_heap_free(zl_pool_t *pool, zl_heap_t *heap, const zl_block_t *block);
uint32_t zl_heap_choose_run(const zl_pool_t *pool, const zl_heap_t *heap, uint32_t pages); /* or ZL_NO_PAGE */
void zl_heap_make_way(zl_pool_t *pool, zl_heap_t *heap, uint64_t size_bytes); /* call before allocating; may commit */
void zl_heap_free_kept_run(zl_pool_t *pool, zl_heap_t *heap);                 /* commits */
void zl_heap_free_empty_spans(zl_pool_t *pool, zl_heap_t *heap);              /* commits */

/* slab_heap.c. Finding a place gives its offset within the slab and its run. The caller rolls a failure back. */
void zl_slab_heap_init(zl_pool_t *pool, zl_slab_t *slab);
bool zl_slab_find_place(zl_pool_t *pool, zl_slab_t *slab, uint64_t size_bytes, zl_block_t *place);
void zl_slab_count(zl_pool_t *pool, const zl_block_t *block, int sign); /* 1 for a new block, -1 for a freed one */
void zl_slab_free(zl_pool_t *pool, const zl_block_t *block);

/* tables.c */
uint32_t zl_new_block(zl_pool_t *pool, zl_kind_t kind, uint64_t size_bytes);            /* 0 when the table is full */
uint32_t zl_new_ticket(zl_pool_t *pool, uint32_t block, uint32_t owner, bool at_front); /* likewise */
/* The reason why one of those two gave 0, where `full` says that its table is full. */
static inline zl_status_t zl_no_record(const zl_pool_t *pool, zl_status_t full) {
    return pool->table_fault ? pool->table_fault : full;
}
void zl_end_ticket(zl_pool_t *pool, uint32_t ticket);
void zl_unreference(zl_pool_t *pool, uint32_t block);
void zl_end_dropped_holds(zl_pool_t *pool); /* of every member; commits */
void zl_finish_freeing(zl_pool_t *pool);    /* empties the header's `to_free` list; commits */

#endif
