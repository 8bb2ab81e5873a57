/* Everything on which two processes must agree: the pool's file, and the handles that name its blocks.
 *
 * Offers: the shared types and constants, where each lies in the file, and reading and writing handles.
 * Needs: base.
 * Locking: no call here takes or needs a lock. In the file, one lock guards every record that is not atomic.
 *
 * The file holds indices and offsets, never pointers. Its sections, in order:
 *
 *   header | members | holds | blocks | tickets | page records | resident bitmap | collapse hints | data
 *
 * Each store to a record is first noted in an undo journal (records/records.h). So a death inside the lock leaves the
 * state of the last commit, and every invariant below holds at each commit.
 *
 * A type or constant that is stored in the file or in a handle belongs in this header, and any change to one needs a
 * new ZL_LAYOUT_VERSION. tests/native/test_c_layout.py fails until it has one. Raise it too for a change to
 * what Python writes for other programs to read, such as a published object's manifest.
 *
 * The words:
 *   pool       the shared memory file
 *   member     a process that is enrolled in a pool
 *   block      one allocation, with a count of the references to it
 *   gate       the robust mutex by which the processes of one PID namespace take the pool's lock
 *   hold       a member's reference to a block: one bit in the member's bitmap
 *   lease      one user of a hold inside its process. The hold ends with the last lease
 *   ticket     a reference that is owned by another block, and ends with it
 *   scope      a block that is there to own tickets
 *   outbox     the scope for the tickets that a member sends by a channel that is not ours
 *   handle     the bytes that name a block, and perhaps a ticket, to another process
 *   run        consecutive pages that the allocator treats as one
 *   span       a run that is cut into equal slots for small blocks
 *   resident   a page that has memory behind it. Warming makes a cold page resident, and punching makes it cold
 *   huge page  2 MiB of the data area, the unit in which pages are warmed
 *   slab       an allocation of GPU memory or of pinnable host memory, which has blocks inside it */
#ifndef ZL_LAYOUT_H
#define ZL_LAYOUT_H

#include <pthread.h>

#include "base/base.h"

/* cffi: begin */
enum { ZL_LAYOUT_VERSION = 7 };
enum { ZL_MAX_MEMBERS = 1024, ZL_COUNTERS = 64, ZL_PAGE_BYTES = 4096, ZL_MAX_DIMS = 8 };
enum { ZL_MAPPED_BYTE = ZL_MAX_MEMBERS };      /* each process that maps the pool has a shared lock on this byte */
enum { ZL_PRESENT_BYTE = ZL_MAPPED_BYTE + 1 }; /* another, which it can give up before it ends: see pool/file.c */
enum { ZL_HUGE_PAGE_PAGES = 512, ZL_HUGE_PAGE_BYTES = ZL_HUGE_PAGE_PAGES * ZL_PAGE_BYTES };
enum { ZL_PINNED = 0, ZL_MAX_DEVICES = 65, ZL_SLAB_RECORD_BYTES = 65536 }; /* device 0 is pinned host memory */

typedef enum zl_kind {
    ZL_DATA = 1,    /* a user's bytes */
    ZL_MESSAGE,     /* one queue item; it owns a ticket for each block that it mentions */
    ZL_QUEUE,       /* a zl_queue_t; its tickets are the unread messages, oldest first */
    ZL_SCOPE,       /* it owns tickets. Only a pipe's has bytes, a zl_bookmark_t */
    ZL_SLAB,        /* a zl_slab_t, and for a pinned slab then its memory */
    ZL_DEVICE_DATA, /* a user's bytes on a GPU */
    ZL_PROGRESS,    /* counters that a process's GPU streams write */
    ZL_SYNC,        /* a zl_sync_t; its tickets are its waiters, oldest first */
    ZL_WAITER,      /* no bytes: one thread's wait on a condition or a barrier */
    ZL_CTYPES,      /* the bytes of a Value or an Array */
    ZL_SAMPLES,     /* a zl_samples_t; its tickets are its chunks, in order */
    ZL_TOPIC,       /* a zl_queue_t; its tickets are its last message, if any, and then its links */
    ZL_LINK,        /* no bytes: names one of a topic's subscriptions, without keeping it */
    ZL_CLAIMS       /* no bytes: its tickets are the messages that a queue's readers have claimed, oldest first */
} zl_kind_t;

/* The states of a ZL_WAITER block. Each changes only to a later one, by an atomic step that is not journalled. */
typedef enum zl_verdict { ZL_WAITING, ZL_NOTIFIED, ZL_PASSED, ZL_REFUSED, ZL_LEFT } zl_verdict_t;

typedef enum zl_counter {
    ZL_TENSORS_SENT,
    ZL_BYTES_COPIED,
    ZL_BYTES_NOT_COPIED,
    ZL_LEASES_RECOVERED, /* holds on tensors and messages that were taken back from dead members */
    ZL_REPAIRS,
    ZL_INTEGRITY_FAILURES,
    ZL_LOADER_RESTARTS, /* workers of a DataLoader that were replaced */
    ZL_SAMPLE_HITS,     /* reads of the pool's CachedDatasets, past and present */
    ZL_SAMPLE_MISSES,
    ZL_FALLBACKS = 24 /* from here on, one counter for each reason. The first: a forked child could not be enrolled */
} zl_counter_t;

typedef struct zl_settings {
    uint64_t limit_bytes;
    uint64_t cache_limit_bytes; /* free pages that may stay resident */
    uint64_t reserved_bytes;    /* free pages that stay resident whatever the cache limit */
    uint64_t grace_ns;          /* how long a dead sender's outbox lasts */
    uint64_t verify;            /* whether Python sends a checksum of each tensor's bytes */
    uint64_t pin;               /* whether DataLoader workers allocate from pinned slabs */
} zl_settings_t;

typedef enum zl_slab_use {
    ZL_SLAB_SHARED, /* serves any block */
    ZL_SLAB_FITTED, /* made for one large block; a much smaller one would keep all of it from being freed */
    ZL_SLAB_LENT    /* a segment of torch's allocator, which decides what lies where */
} zl_slab_use_t;

/* A GPU, or pinned host memory. Its scope owns a ticket for each of its slabs that is in service.
 * Invariant: resident_bytes is the size of those slabs, and the live figures sum their blocks, without windows. */
typedef struct zl_device {
    uint64_t uuid[2];
    uint64_t limit_bytes, cache_limit_bytes, reserved_bytes;
    uint64_t live_bytes, live_blocks, peak_bytes, resident_bytes;
    uint64_t retirements; /* slabs taken out of service. A process checks its mappings only when this has changed */
    uint32_t scope;       /* 0: this record is unused */
} zl_device_t;
/* cffi: end */

#define ZL_MAGIC UINT64_C(0x6b6e696c6f72657a) /* "zerolink" */
#define ZL_NO_PAGE UINT32_MAX

enum {
    ZL_MIN_SPACE_ORDER = 10,
    ZL_MAX_BLOCKS = 1 << 24,
    ZL_ORDERS = 31,
    ZL_CLASSES = 28,
    ZL_SMALL_BYTES = 16384, /* the largest size class */
    ZL_SPAN_BYTES = 65536,  /* the largest span */
    ZL_JOURNAL_ENTRIES = 1023,
    ZL_ROOT = 1, /* the scope that owns a ticket for each outbox and for each device's scope */
};

/* The record of a page that starts a run. Every other page's tag is 0. A free run has 2^order pages.
 * Invariant: the runs tile the data area, and no free run has a free buddy of its own order. */
enum { ZL_RUN_FREE = 0x100, ZL_RUN_USED = 0x200, ZL_RUN_SPAN = 0x300, ZL_RUN_DETAIL = 0xff };
typedef struct zl_page {
    uint32_t tag;        /* ZL_RUN_FREE | order, ZL_RUN_USED, or ZL_RUN_SPAN | size class */
    uint32_t pages;      /* the length of a run that is in use */
    uint32_t next, prev; /* among the free runs of an order, or the spans of a class that have a free slot */
    uint64_t free_slots; /* of a span, a bit for each */
} zl_page_t;

/* An allocator over offsets. It never touches the memory that it hands out. */
typedef struct zl_heap {
    uint64_t live_bytes, live_blocks, peak_bytes, used_pages;
    uint32_t nonempty_orders; /* bit n: free_runs[n] is not empty */
    /* The run of the last large block that was freed. It is left whole, so that the next block of the same length need
     * not split or merge anything. It is resident and tagged ZL_RUN_USED, but it does not count in `used_pages`.
     * A slab's heap keeps none. */
    uint32_t kept_run;
    uint32_t free_runs[ZL_ORDERS];
    uint32_t spans[ZL_CLASSES];
} zl_heap_t;

/* Invariant: references == members that hold the block + tickets that name it (+ 1 for ZL_ROOT and for ZL_CLAIMS).
 * At 0 the block is on the header's `free_blocks` list, or on `to_free` until the tickets that it owns have ended.
 * Order: a receiver sets its hold and ends the ticket in one commit, so the count never passes through 0. */
enum { ZL_BEING_MADE, ZL_IN_SERVICE, ZL_RETIRED }; /* the states of a ZL_SLAB block */
enum { ZL_SNAPSHOT = 1 };                          /* the state of a scope whose tickets keep a published object */
enum { ZL_SEALED = 2 };                            /* that of a pipe's scope which is to get no more tickets */
/* The state of a queue is its ZL_CLAIMS block, which ends with it, or 0 until its first claim. That of a claimed
 * message is its claimant's pid, by which a parent finds its worker's task. Only `claimant` tells who is alive. */
typedef struct zl_block {
    /* From the start of the data area; for ZL_DEVICE_DATA, from that of its slab. A ZL_WAITER has no place, and keeps
     * the identity of its process here. */
    _Alignas(64) uint64_t offset;
    uint64_t size_bytes;
    uint64_t generation; /* a number that no other block of the pool has had */
    uint32_t references;
    uint32_t kind;
    uint32_t run;         /* the first page of the run or span in which the bytes lie */
    uint32_t first, last; /* the tickets that this block owns */
    uint32_t next;        /* on `free_blocks` or `to_free` */
    uint32_t slab;        /* the ZL_SLAB block whose heap `run` belongs to, or 0 for the pool's own */
    uint32_t state;
    uint64_t claimant; /* of a claimed message: the identity of the member that has the claim */
} zl_block_t;

/* The bytes of a ZL_SLAB block. Its heap counts in units of 2^shift bytes, so one size of record serves every slab.
 * Invariant: `blocks` counts the live blocks that lie in the slab, and it stays in service while that is above 0.
 * A window is a block over memory that torch's allocator has placed. Its run is ZL_NO_PAGE, and the heap ignores it. */
enum { ZL_SLAB_HEAP_PAGES = 2048 };
typedef struct zl_slab {
    uint64_t size_bytes;
    uint32_t device, use, shift, blocks;
    zl_heap_t heap;
    zl_page_t pages[ZL_SLAB_HEAP_PAGES];
} zl_slab_t;
_Static_assert(sizeof(zl_slab_t) <= ZL_SLAB_RECORD_BYTES, "a pinned slab's memory starts after its record");

/* A reference to `block` that belongs to the block `owner`. It ends when a receiver claims it, or with its owner. */
typedef struct zl_ticket {
    uint32_t block; /* 0: this record is free */
    uint32_t owner;
    uint32_t next, prev;
    uint64_t serial; /* a number that no other ticket of the pool has had */
    /* On the ticket for an outbox: when its member was found dead. On that for a ZL_NOTIFIED waiter it is no time, but
     * the last serial that had been given out when it was notified. */
    union {
        uint64_t orphaned_ns;
        uint64_t claimed_ns; /* on a ticket of a ZL_CLAIMS block: when the message was taken */
    };
} zl_ticket_t;

/* One member's holds on 64 blocks. A member that cannot get the lock ends a hold by setting its bit in `dropped`, and
 * whoever takes the lock next does the rest. Until then the hold stands, which only delays the block's reuse.
 * Order: the bit, then the member's `has_drops`, then the header's. The hold ends before its bit is cleared.
 *
 * The section has, for each step of ZL_STEP_RECORDS blocks, the holds of each member. So it grows only at its end. */
typedef struct zl_holds {
    uint64_t held;
    _Atomic uint64_t dropped;
} zl_holds_t;
enum { ZL_STEP_RECORDS = 16384, ZL_STEP_WORDS = ZL_STEP_RECORDS / 64 };
enum { ZL_STEP_HOLD_BYTES = ZL_MAX_MEMBERS * ZL_STEP_WORDS * sizeof(zl_holds_t) };

/* The groups of a table's records that are dormant: all free, on no free list, and perhaps punched. */
typedef enum zl_table { ZL_BLOCK_TABLE, ZL_TICKET_TABLE, ZL_TABLES } zl_table_t;
enum { ZL_GROUP_BYTES = 65536, ZL_MAX_GROUPS = ZL_MAX_BLOCKS / (ZL_GROUP_BYTES / sizeof(zl_block_t)) };
typedef struct zl_dormant {
    uint64_t count, groups[ZL_MAX_GROUPS / 64];
} zl_dormant_t;
_Static_assert(sizeof(zl_block_t) == 2 * sizeof(zl_ticket_t), "twice as many tickets make as many groups");

typedef struct zl_undo {
    uint64_t where; /* an offset in the file; the low bit is set for 8 bytes and clear for 4 */
    uint64_t old;
} zl_undo_t;

typedef struct zl_journal {
    _Alignas(16) uint64_t length;
    zl_undo_t entries[ZL_JOURNAL_ENTRIES];
} zl_journal_t;

/* Member n is alive while byte n of the file is locked. Each has its own journal, which stays in its core's cache.
 * Member 0 is no process. Processes that are not enrolled use its journal and counters, and its holds never end. */
enum { ZL_NOBODY = ZL_MAX_MEMBERS };          /* the identity of member 0, which never ends */
enum { ZL_GATE_BYTES = ZL_PRESENT_BYTE + 1 }; /* from here on, one for each guest gate, which its users share */
typedef struct zl_member {
    _Alignas(64) uint32_t taken;
    uint32_t outbox_ticket; /* ZL_ROOT's ticket for this member's outbox, or 0 until it needs one */
    _Atomic int32_t pid;    /* never the test of life: pids are reused */
    uint32_t uses_gpu;
    uint64_t found_dead_ns;
    uint64_t pid_namespace; /* the one in which `pid` means this process: its inode number, or 0 if unknown */
    /* Names the process that last took this record, and no other ever: a serial times ZL_MAX_MEMBERS, plus the record's
     * index. It is not journalled. */
    _Atomic uint64_t identity;
    _Atomic uint32_t has_drops;
    _Atomic uint32_t is_leaving; /* it no longer needs the file's path. Not journalled */
    _Atomic uint64_t counters[ZL_COUNTERS];
    zl_journal_t journal;
} zl_member_t;

/* The bytes of a ZL_QUEUE block. Invariant: length == the number of tickets that the block owns.
 *
 * A subscription is a queue with a `topic`. A ZL_LINK has its block in `state`, and its generation in `offset`. The
 * topic has these bytes too, and uses `puts`, `sequence` and the event ZL_WRITABLE.
 * Order: one commit publishes a message, and one more for each subscription delivers it. After a death in between, the
 * subscription's `sequence` is behind the topic's, and its reader or the next publisher delivers the message. */
enum { ZL_PIPE_WATCHED = 1, ZL_FIFO_WATCHED = 2, ZL_ROOM_WATCHED = 4 };
typedef enum zl_event { ZL_READABLE, ZL_WRITABLE, ZL_FINISHED, ZL_EVENTS } zl_event_t;
#define ZL_SLEEPER (UINT64_C(1) << 32)
typedef struct zl_queue {
    uint64_t capacity, length;
    uint64_t unfinished; /* puts that no task_done() has answered */
    uint64_t puts;       /* for reports only, so not journalled */
    uint32_t watched;    /* which bells somebody selects on, and whether for room too. Not journalled */
    uint32_t finishes;   /* how often `unfinished` has come down to 0 */
    /* The low half, the epoch, counts the event and is a futex. The high half counts those who sleep on it, and may be
     * too high after a death. Both change without the lock. */
    _Atomic uint64_t events[ZL_EVENTS];
    uint64_t next_reclaim_ns; /* when to look for abandoned claims again. A hint, so not journalled */
    uint32_t sent;            /* processes that lack the queue's pipe may have it. Not journalled */
    uint32_t topic;
    uint64_t sequence; /* the number of the last message that was published, or delivered here */
    uint64_t reader;   /* the identity of the process that last read the subscription, or 0 while it has lapsed */
    uint64_t dropped;
    uint32_t drops; /* a full subscription drops its oldest message, and does not hold the publisher back */
    /* The path of the queue's FIFO, in two parts: containers may each see the first in another place. */
    char fifo_parent[256], fifo_file[128];
} zl_queue_t;
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a futex is the low half of an event word");

/* The bytes of a pipe's scope, the only scope that has any: how far the reader of a one-way pipe has come in a frame.
 * Invariant: the header has been read and the body has not, if `header` is not 0 and `first_byte` is ZL_NO_BYTE_YET.
 * No pickle starts with that byte. Raw bytes that do are misread after a death in the very call that takes them. */
enum { ZL_NO_BYTE_YET = 0xa5 };
typedef struct zl_bookmark {
    uint32_t header;
    uint8_t first_byte;
} zl_bookmark_t;

/* The bytes of a ZL_SYNC block. Each change to `value` is one atomic step, so no death can leave one half done.
 * Order: a sleeper counts itself and then reads `value`. A waker changes `value` and then reads the count. */
typedef struct zl_sync {
    /* For a mutex, its holder's identity, or 0. For a semaphore, its count. For a flag, how often it has changed, which
     * is odd while it is set. */
    _Atomic uint64_t value;
    _Atomic uint64_t signature; /* for reports only: a mutex's holder's pid, above the low half of its identity */
    _Atomic uint32_t epoch;     /* a futex, which changes at each wake */
    _Atomic uint32_t sleepers;  /* may be too high after a death, which costs only needless wakes */
    _Atomic uint64_t owed;      /* for a mutex, the releases that dead holders never made */
} zl_sync_t;

/* The bytes of a ZL_SAMPLES block, the table of a CachedDataset, once the block's state is ZL_IN_SERVICE. `most_chunks`
 * of zl_chunk_t follow, and then `slots` of zl_sample_t. The samples lie end to end in a log, which is cut into chunks.
 * Invariant: `chunks` == the number of tickets that the block owns, and a slot that is ZL_SAMPLE_READY never changes.
 * Order: a writer reserves a range in one commit, copies without the lock, and then makes the slot ready in one store.
 * After a death in between, the next writer of that slot takes the range over.
 * Order: `capacity_bytes` only falls, and does so before a chunk is given back. A reader checks it after its copy. */
enum { ZL_SAMPLE_ABSENT, ZL_SAMPLE_READY, ZL_CHUNK_BYTES = ZL_HUGE_PAGE_BYTES };
typedef struct zl_samples {
    uint64_t length, slots; /* of the dataset, and how many of its first samples can be kept */
    uint64_t limit_bytes, most_chunks, chunks, end_bytes;
    _Atomic uint64_t capacity_bytes;
    _Alignas(64) _Atomic uint64_t hits, misses, ready; /* for reports only, so not journalled */
} zl_samples_t;
typedef struct zl_chunk {
    uint64_t block, file_offset;
} zl_chunk_t;
typedef struct zl_sample {
    uint64_t start, size_bytes;
    _Atomic uint64_t state; /* ZL_SAMPLE_ABSENT, ZL_SAMPLE_READY, or the identity of the member that is writing it */
} zl_sample_t;

/* The gate of a PID namespace other than that of the pool's maker. It passes to another when its byte is unlocked.
 * Invariant: the pool's lock is with a thread that has taken its own gate and has then seen all the others free. */
enum { ZL_MAX_GUEST_GATES = 255 };
typedef struct zl_gate {
    _Alignas(64) pthread_mutex_t mutex;
    _Atomic uint64_t pid_namespace;
} zl_gate_t;

typedef struct zl_header {
    uint64_t magic; /* this and `version` stay in place in every layout */
    uint32_t version;
    uint32_t space_order; /* the data area has 2^space_order pages */
    uint64_t id;
    zl_settings_t settings;
    uint64_t pid_namespace; /* the maker's */

    _Alignas(64) pthread_mutex_t mutex; /* the gate of the maker's namespace */
    _Atomic uint32_t guests_end;        /* no guest gate from here on has ever been used */
    uint32_t writer;                    /* the member whose journal is in use under the lock */
    uint32_t to_free;                   /* a list of blocks that have no reference left, but still own tickets */
    /* These three are not journalled. Each gives the next owner of the lock something to do first. */
    uint32_t needs_repair; /* set while the lock has an owner, so it stays set if that one dies */
    uint32_t growths;      /* changes when there are more records that each process must map */
    _Atomic uint32_t has_drops;

    _Alignas(64) uint32_t free_blocks;
    uint32_t free_tickets;
    uint64_t last_number; /* of the generations and serials. It is not journalled, so none comes twice */
    zl_heap_t heap;

    _Alignas(64) uint32_t blocks_end; /* for each table, no record from its end on has ever been used */
    uint32_t tickets_end, members_end;
    uint32_t pages_end; /* a power of two. From it on, only the records of pages at powers of two have been used */
    uint32_t relinking; /* the free lists of the tables are being made anew */
    /* The resident bitmap is not journalled. A bit is set before its page is touched and cleared after it is punched,
     * so a death leaves an overestimate, and repair counts the bits again. A free page can have memory and no bit in
     * two cases: a process died in zl_warm() after a trim had punched the pages that it was filling, or the kernel
     * could not split a huge page to punch a part of it. That lasts until the page is used, or zl_empty_cache(). */
    uint32_t resident_end; /* no page from here on has ever been resident */
    uint64_t resident_pages;
    uint64_t departed_counters[ZL_COUNTERS]; /* the sums over the members that have gone */
    _Atomic uint64_t logged;                 /* a bit for each counter whose cause some process has logged */
    zl_device_t devices[ZL_MAX_DEVICES];
    zl_dormant_t dormant[ZL_TABLES];
    zl_gate_t guest_gates[ZL_MAX_GUEST_GATES];
} zl_header_t;

/* The offset of each section in the file, and the sizes of its tables. */
typedef struct zl_geometry {
    uint64_t members, holds, blocks, tickets, pages, resident, collapse_later, data, end;
    uint32_t max_blocks, max_tickets;
} zl_geometry_t;

/* How much of the section of holds the first so many blocks need. */
static inline uint64_t zl_hold_bytes(uint32_t blocks) {
    return zl_round_up(blocks, ZL_STEP_RECORDS) / ZL_STEP_RECORDS * ZL_STEP_HOLD_BYTES;
}

static inline zl_geometry_t zl_geometry(unsigned space_order) {
    uint64_t pages = UINT64_C(1) << space_order;
    zl_geometry_t g = {.max_blocks = (uint32_t)zl_min(ZL_MAX_BLOCKS, 4 * pages)};
    g.max_tickets = 2 * g.max_blocks;
    g.members = zl_round_up(sizeof(zl_header_t), ZL_PAGE_BYTES);
    g.holds = zl_round_up(g.members + ZL_MAX_MEMBERS * sizeof(zl_member_t), ZL_GROUP_BYTES);
    g.blocks = g.holds + zl_hold_bytes(g.max_blocks);
    g.tickets = g.blocks + g.max_blocks * sizeof(zl_block_t);
    g.pages = g.tickets + g.max_tickets * sizeof(zl_ticket_t);
    g.resident = g.pages + pages * sizeof(zl_page_t);
    g.collapse_later = g.resident + pages / 8;
    g.data = zl_round_up(g.collapse_later + pages / ZL_HUGE_PAGE_PAGES, ZL_HUGE_PAGE_BYTES);
    g.end = g.data + pages * ZL_PAGE_BYTES;
    return g;
}

/* The size classes: 64 to 512 bytes in steps of 64, then four classes to each doubling. */
static inline uint32_t zl_class_bytes(unsigned size_class) {
    if (size_class < 8) return 64 * (size_class + 1);
    return (5 + size_class % 4) << (5 + size_class / 4);
}

static inline unsigned zl_class_of(uint32_t size_bytes) {
    uint32_t last = size_bytes - 1;
    if (last < 512) return last / 64;
    unsigned shift = 29 - (unsigned)__builtin_clz(last);
    return 4 * (shift - 5) + (last >> shift) - 4;
}

static inline uint32_t zl_slot_count(unsigned size_class) {
    return (uint32_t)zl_min(64, ZL_SPAN_BYTES / zl_class_bytes(size_class));
}

/* A bit for each slot of a span. */
static inline uint64_t zl_class_slots(unsigned size_class) { return UINT64_MAX >> (64 - zl_slot_count(size_class)); }

/* A handle. Any number of extra bytes may follow it, and `checksum` covers those and the other fields. */
enum { ZL_HANDLE_MAGIC = 'Z' | 'L' << 8 };
typedef struct zl_handle {
    uint16_t magic, version;
    uint32_t block;
    uint64_t pool_id, generation, ticket_serial;
    uint32_t ticket; /* 0 when the handle travels in a queue's message, which has a ticket of its own for the block */
    int32_t pid, fd; /* a process that has not mapped the pool can open /proc/PID/fd/FD */
    uint32_t extra_bytes;
    uint64_t checksum;
} zl_handle_t;

/* A strided array within a block, sent as a handle's extra bytes. Offset and strides count items. */
typedef struct zl_view {
    uint16_t dtype, item_bytes;
    uint32_t ndim;
    int64_t offset, shape[ZL_MAX_DIMS], strides[ZL_MAX_DIMS];
} zl_view_t;

/* handle.c. The two readers take bytes from outside, and trust none of them. */
void zl_handle_write(const zl_handle_t *handle, const void *extra, uint32_t extra_bytes, void *out);
zl_status_t zl_handle_read(const void *bytes, size_t size_bytes, zl_handle_t *handle);
size_t zl_view_bytes(const zl_view_t *view);
size_t zl_view_write(const zl_view_t *view, void *out); /* writes at most sizeof *view */
zl_status_t zl_view_read(const void *bytes, size_t size_bytes, zl_view_t *view);
uint64_t zl_view_end_bytes(const zl_view_t *view); /* UINT64_MAX for an impossible view */
bool zl_make_contiguous(zl_view_t *view);          /* sets the strides; false for an impossible shape */

#endif
