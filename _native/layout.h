/* Everything that lives in the pool's file. It holds indices and offsets, never pointers.
 * Any change here needs a new ZL_LAYOUT_VERSION.
 *
 *   header | members | hold bitmaps | blocks | tickets | page records | resident bitmap | slabs put off | data
 *
 * One robust mutex guards all records. Each store to them is first noted in an undo journal (journal.h), so a death
 * inside the lock leaves the state of the last commit, and every invariant below holds at each commit. */
#ifndef ZL_LAYOUT_H
#define ZL_LAYOUT_H

#include <pthread.h>
#include <stdatomic.h>

#include "slabs.h"

#define ZL_MAGIC UINT64_C(0x6b6e696c6f72657a) /* "zerolink" */
#define ZL_NO_PAGE UINT32_MAX

enum {
    ZL_HUGE_PAGE_PAGES = 512,
    ZL_HUGE_PAGE_BYTES = ZL_HUGE_PAGE_PAGES * ZL_PAGE_BYTES,
    ZL_MIN_SPACE_ORDER = 10,
    ZL_MAX_BLOCKS = 1 << 24,
    ZL_ORDERS = 31,
    ZL_CLASSES = 28,
    ZL_SMALL_BYTES = 16384, /* the largest size class */
    ZL_JOURNAL_ENTRIES = 1023,
    ZL_ROOT = 1, /* the scope that owns every outbox */
};

/* The record of a page that starts a run. Every other page's tag is 0.
 * Invariant: the runs tile the data area, and no free run has a free buddy of its own order. */
enum { ZL_RUN_FREE = 0x100, ZL_RUN_USED = 0x200, ZL_RUN_SPAN = 0x300, ZL_RUN_DETAIL = 0xff };
typedef struct zl_page {
    uint32_t tag;        /* ZL_RUN_FREE | order, ZL_RUN_USED, or ZL_RUN_SPAN | size class */
    uint32_t pages;      /* the length of a run that is in use */
    uint32_t next, prev; /* among the free runs of an order, or the spans of a class that have a free slot */
    uint64_t free_slots; /* of a span */
} zl_page_t;

/* An allocator over offsets. It never touches the memory that it hands out. */
typedef struct zl_heap {
    uint64_t live_bytes, live_blocks, peak_bytes, used_pages;
    uint32_t nonempty_orders; /* bit n: free_runs[n] is not empty */
    /* The pool's last freed large block, left whole for the next of its length, which then splits and merges nothing.
     * It is warm, and its tag is ZL_RUN_USED, but it does not count in `used_pages`. A slab's heap keeps none. */
    uint32_t kept_run;
    uint32_t free_runs[ZL_ORDERS];
    uint32_t spans[ZL_CLASSES];
} zl_heap_t;

/* Invariant: references == members whose hold bit is set + tickets that name the block (+ 1 for ZL_ROOT).
 * At 0 the block is on the free list, or on the dying list until the tickets that it owns are retired.
 * Order: a claim sets its hold bit and retires the ticket in one commit, so the count never passes through 0. */
typedef struct zl_block {
    _Alignas(64) uint64_t offset;
    uint64_t size_bytes;
    uint64_t generation; /* changes with each reuse of this record */
    uint32_t references;
    uint32_t kind;
    uint32_t run;         /* the first page of the run or span that holds the bytes */
    uint32_t first, last; /* the tickets that this block owns */
    uint32_t next;        /* on the free or the dying list */
    uint32_t slab;        /* the ZL_SLAB block whose heap `run` belongs to, or 0 for the pool's own */
    uint32_t state;       /* of a ZL_SLAB block; for reports, also of a snapshot's scope */
} zl_block_t;

/* The bytes of a ZL_SLAB block. Its heap counts in units of 2^shift bytes, so one size of record serves every slab.
 * Invariant: `blocks` counts the live blocks that name the slab, and it stays in service while that is above 0.
 * A block's offset is from the start of a GPU slab, and for a pinned one from the start of the data area as usual.
 * A block whose run is ZL_NO_PAGE is a window, and takes nothing from the heap. */
enum { ZL_BEING_MADE, ZL_IN_SERVICE, ZL_RETIRED, ZL_SLAB_HEAP_PAGES = 2048 };
typedef struct zl_slab {
    uint64_t size_bytes;
    uint32_t device, use, shift, blocks;
    zl_heap_t heap;
    zl_page_t pages[ZL_SLAB_HEAP_PAGES];
} zl_slab_t;
_Static_assert(sizeof(zl_slab_t) <= ZL_SLAB_RECORD_BYTES, "a pinned slab's memory starts after its record");

/* A hold on `block` that belongs to no process. It ends when claimed, or with its owner. */
typedef struct zl_ticket {
    uint32_t block; /* 0: this record is free */
    uint32_t owner;
    uint32_t next, prev;
    uint64_t serial;      /* changes with each reuse of this record */
    uint64_t orphaned_ns; /* on the ticket for an outbox: when its member was found dead */
} zl_ticket_t;

typedef struct zl_undo {
    uint64_t where; /* an offset in the file; the low bit is set for 8 bytes and clear for 4 */
    uint64_t old;
} zl_undo_t;

typedef struct zl_journal {
    _Alignas(16) uint64_t length;
    zl_undo_t entries[ZL_JOURNAL_ENTRIES];
} zl_journal_t;

/* Member n lives while byte n of the file is locked. Each has a journal of its own, which stays in its core's cache.
 * Slot 0 is no process: it lends its journal and counters to non-members, and its holds last as long as the pool. */
typedef struct zl_member {
    _Alignas(64) uint32_t taken;
    uint32_t outbox_ticket;
    _Atomic int32_t pid; /* never the test of life: pids are reused */
    uint32_t uses_gpu;
    uint64_t found_dead_ns;
    _Atomic uint64_t counters[ZL_COUNTERS];
    zl_journal_t journal;
} zl_member_t;

/* The bytes of a ZL_QUEUE block. Invariant: length == the number of tickets that the block owns. */
typedef struct zl_queue {
    uint64_t capacity, length, unfinished;
    uint64_t puts; /* for reports only, so not journalled */
    uint32_t watched;
    uint32_t finishes; /* how often `unfinished` has come down to 0 */
    /* Low half: an epoch, which is the futex. High half: at least the number of sleepers. Changed without the lock. */
    _Atomic uint64_t events[ZL_EVENTS];
} zl_queue_t;

typedef struct zl_header {
    uint64_t magic; /* this and `version` stay in place in every layout */
    uint32_t version;
    uint32_t space_order; /* the data area has 2^space_order pages */
    uint64_t id;
    zl_settings_t settings;

    _Alignas(64) pthread_mutex_t mutex;
    uint32_t writer; /* whose journal the mutex's owner uses */
    uint32_t to_free;

    _Alignas(64) uint32_t free_blocks;
    uint32_t free_tickets;
    zl_heap_t heap;

    _Alignas(64) uint32_t blocks_end; /* no record from here on has been used */
    uint32_t tickets_end, members_end;
    /* The resident bitmap is not journalled. A bit is set before its page is touched and cleared after it is punched,
     * so a death leaves an overestimate, and repair counts the bits again. Free pages do go uncounted after a death in
     * zl_warm() that follows a trim, and after a punch in a huge page that the kernel could not split. They stay so
     * until they are next used, or until zl_empty_cache(). */
    uint32_t resident_end;
    uint64_t resident_pages;
    uint64_t departed_counters[ZL_COUNTERS];
    _Atomic uint64_t logged; /* a bit for each counter whose cause some process has logged */
    zl_device_t devices[ZL_MAX_DEVICES];
} zl_header_t;

_Static_assert(sizeof(zl_page_t) == 24 && sizeof(zl_block_t) == 64 && sizeof(zl_ticket_t) == 32 &&
                   sizeof(zl_queue_t) == ZL_QUEUE_BYTES && sizeof(zl_handle_t) == 56 && sizeof(zl_heap_t) == 280 &&
                   offsetof(zl_heap_t, spans) == 164,
               "shared layout changed: bump ZL_LAYOUT_VERSION");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a futex is the low half of an event word");

#endif
