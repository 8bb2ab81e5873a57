/* The pool's C interface. Nothing behind it knows about Python or tensors.
 *
 * Calls return a status and never print or abort. All are safe from any thread, and a process may die at any
 * instruction of any of them. A `block` argument must be one that the calling process holds.
 * build.py hands the text between the two markers to cffi, so it must stay free of preprocessor lines. */
#ifndef ZL_H
#define ZL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* cffi: begin */
enum { ZL_LAYOUT_VERSION = 3, ZL_MAX_MEMBERS = 1024, ZL_COUNTERS = 48, ZL_PAGE_BYTES = 4096, ZL_MAX_DIMS = 8 };

/* A message of up to this size may pass the limit a little, so that a full pool can still report that it is full. */
enum { ZL_ERRAND_BYTES = 65536 };

typedef enum zl_status {
    ZL_OK,
    ZL_SYSTEM,     /* a system call failed: see errno */
    ZL_AGAIN,      /* the queue is empty, full or unfinished */
    ZL_COLD,       /* the block needs new pages, and growth was not allowed */
    ZL_LIMIT,      /* the block would take the pool past its limit */
    ZL_NO_SPACE,   /* no free run of the file is long enough */
    ZL_NO_MEMORY,  /* the kernel refused the pages */
    ZL_NO_BLOCKS,  /* the table of blocks is full */
    ZL_NO_TICKETS, /* the table of tickets is full */
    ZL_NO_MEMBERS, /* the table of members is full */
    ZL_NO_POOLS,   /* this process belongs to too many pools */
    ZL_EXPIRED,    /* the handle's block has been freed */
    ZL_DAMAGED,    /* not a handle, or not a pool */
    ZL_VERSION,    /* made by a release with another layout */
    ZL_NO_TASKS    /* task_done() without an unfinished task */
} zl_status_t;

typedef enum zl_kind {
    ZL_DATA = 1,    /* a user's bytes */
    ZL_MESSAGE,     /* one queue item; its tickets hold the blocks that it mentions */
    ZL_QUEUE,       /* its tickets are the unread messages, oldest first */
    ZL_SCOPE,       /* no bytes: it only owns tickets, which end with it */
    ZL_SLAB,        /* describes a slab: see slabs.h */
    ZL_DEVICE_DATA, /* a user's bytes on a GPU */
    ZL_PROGRESS     /* counters that a process's GPU streams write */
} zl_kind_t;

typedef enum zl_counter {
    ZL_TENSORS_SENT,
    ZL_BYTES_COPIED,
    ZL_BYTES_NOT_COPIED,
    ZL_LEASES_RECOVERED,
    ZL_REPAIRS,
    ZL_INTEGRITY_FAILURES,
    ZL_FALLBACKS = 24 /* one counter for each reason from here on; the first is a fork that found no membership */
} zl_counter_t;

typedef struct zl_pool zl_pool_t;

typedef struct zl_settings {
    uint64_t limit_bytes;
    uint64_t cache_limit_bytes;
    uint64_t reserved_bytes; /* free pages that stay warm whatever the cache limit */
    uint64_t grace_ns;       /* how long a dead sender's outbox lasts */
    uint64_t verify;
    uint64_t pin; /* whether DataLoader workers allocate from pinned slabs */
} zl_settings_t;

typedef struct zl_stats {
    uint64_t live_bytes, live_blocks, peak_bytes;
    uint64_t used_bytes; /* live bytes, rounded up to the pages and spans that hold them */
    uint64_t resident_bytes, space_bytes, max_blocks, members;
    uint64_t counters[ZL_COUNTERS];
} zl_stats_t;

typedef struct zl_holder {
    int64_t pid;
    uint64_t held_bytes, held_blocks;
} zl_holder_t;

/* pool.c. Opening takes over `fd`, also when it fails, and gives the caller one use of the pool. */
uint64_t zl_file_bytes(unsigned space_order);
zl_status_t zl_create(int fd, uint64_t id, unsigned space_order, const zl_settings_t *settings, zl_pool_t **pool);
zl_status_t zl_open(int fd, zl_pool_t **pool);
uint64_t zl_id(const zl_pool_t *pool);
int zl_descriptor(const zl_pool_t *pool); /* -1 once the program has closed it behind our back */
void zl_replace_descriptor(zl_pool_t *pool, int fd);
bool zl_is_member(const zl_pool_t *pool);
void zl_get_settings(zl_pool_t *pool, zl_settings_t *settings);
void zl_set_settings(zl_pool_t *pool, const zl_settings_t *settings); /* but not those that are UINT64_MAX */

/* registry.c. A pool stays mapped while it has a use. */
void zl_use_pool(zl_pool_t *pool);
void zl_unuse_pool(zl_pool_t *pool);
void zl_close_idle_pools(void);

/* stats.c */
void zl_count(zl_pool_t *pool, unsigned counter, uint64_t amount);
void zl_stats(zl_pool_t *pool, zl_stats_t *stats);
enum { ZL_HOST = -1 };
/* The members that hold tensors or messages on the host, or blocks on one of the devices of slabs.h. */
size_t zl_holders(zl_pool_t *pool, int device, zl_holder_t holders[ZL_MAX_MEMBERS]);

/* members.c. Takes back what dead members held. Unless `force`, it skips its turn when it ran a moment ago. */
void zl_sweep(zl_pool_t *pool, int force);

/* pages.c */
void zl_trim(zl_pool_t *pool);                       /* down to the cache limit, if above it */
void zl_make_room(zl_pool_t *pool);                  /* every free page that is counted; quick when there is none */
void zl_empty_cache(zl_pool_t *pool);                /* every free page, at a system call for each free run */
void zl_trim_slack(zl_pool_t *pool, uint32_t block); /* the free pages after a block, up to the next huge page */

/* reserve.c. A reserve is warmed a slab at a time, until no pages are left. */
typedef struct zl_reserve {
    uint32_t next_page, pages_left;
} zl_reserve_t;
void zl_reserve_start(zl_pool_t *pool, uint64_t size_bytes, zl_reserve_t *reserve);
zl_status_t zl_reserve_step(zl_pool_t *pool, zl_reserve_t *reserve, int may_grow);

/* leases.c */
uint32_t zl_references(zl_pool_t *pool, uint32_t block); /* the processes and tickets that hold it */
uint64_t zl_file_offset(const zl_pool_t *pool, uint32_t block);
void zl_clear_scope(zl_pool_t *pool, uint32_t scope);

/* check.c. Returns NULL, or the invariant that does not hold. */
const char *zl_check(zl_pool_t *pool);
/* cffi: end */

/* registry.c */
zl_pool_t *zl_find_pool(uint64_t id); /* takes a use */

/* What names a block in another process. `check` covers the other fields and the bytes that follow the handle. */
typedef struct zl_handle {
    uint16_t magic, version;
    uint32_t block;
    uint64_t pool_id, generation, ticket_serial;
    uint32_t ticket; /* 0 when the message that carries the handle holds the block */
    int32_t pid, fd; /* where a stranger may find the pool */
    uint32_t extra_bytes;
    uint64_t checksum;
} zl_handle_t;

/* A strided array within a block; it travels behind a handle. Offset and strides count items. */
typedef struct zl_view {
    uint16_t dtype, item_bytes;
    uint32_t ndim;
    int64_t offset, shape[ZL_MAX_DIMS], strides[ZL_MAX_DIMS];
} zl_view_t;

/* handle.c. These read bytes from outside, and trust none of them. */
void zl_handle_write(const zl_handle_t *handle, const void *extra, uint32_t extra_bytes, void *out);
zl_status_t zl_handle_read(const void *bytes, size_t size_bytes, zl_handle_t *handle);
size_t zl_view_bytes(const zl_view_t *view);
size_t zl_view_write(const zl_view_t *view, void *out); /* at most sizeof *view */
zl_status_t zl_view_read(const void *bytes, size_t size_bytes, zl_view_t *view);
uint64_t zl_view_end_bytes(const zl_view_t *view); /* UINT64_MAX for an impossible view */
bool zl_make_contiguous(zl_view_t *view);          /* sets the strides; false for an impossible shape */

/* leases.c. Allocating, claiming and retaining each give one reference, which zl_release() takes back. */
zl_status_t zl_alloc(zl_pool_t *pool, uint64_t size_bytes, zl_kind_t kind, int may_grow, uint32_t *block);
void zl_retain(zl_pool_t *pool, uint32_t block);
bool zl_retain_if_held(zl_pool_t *pool, uint32_t block, uint64_t generation); /* by this process; takes no lock */
void zl_release(zl_pool_t *pool, uint32_t block);
void zl_name(zl_pool_t *pool, uint32_t block, zl_handle_t *handle); /* a handle with no ticket */
zl_status_t zl_offer(zl_pool_t *pool, uint32_t block, uint32_t scope, zl_handle_t *handle); /* scope 0: the outbox */
zl_status_t zl_claim(zl_pool_t *pool, const zl_handle_t *handle, zl_kind_t kind);
void zl_retire(zl_pool_t *pool, const zl_handle_t *handle);
void *zl_address(const zl_pool_t *pool, uint32_t block);
uint64_t zl_size_bytes(const zl_pool_t *pool, uint32_t block);

/* queue.c. No call but zl_queue_wait() blocks: read zl_queue_epoch(), try, and on ZL_AGAIN wait for a later epoch. */
typedef enum zl_event { ZL_READABLE, ZL_WRITABLE, ZL_FINISHED, ZL_EVENTS } zl_event_t;

typedef struct zl_port { /* one process's end of a queue */
    zl_pool_t *pool;
    uint32_t queue;
    int bell; /* an eventfd that is readable while the queue has messages, once someone watches it */
    _Atomic uint32_t rests, rests_left; /* waits that skip the spin */
    _Atomic bool has_core;              /* the last yield found nobody else waiting to run */
    const void *_Atomic trail[8];       /* the cache lines that the last get touched */
} zl_port_t;

/* A message outside its queue. It has a reference to `message` and to each of `blocks`, the blocks that it mentions.
 * A short one need not have a block yet: the put finds one while it has the lock anyway. */
enum { ZL_SHORT_BYTES = 512, ZL_MAIL_BLOCKS = 128 };
typedef struct zl_mail {
    uint32_t message; /* the block with its bytes, or 0 if they are in `bytes` */
    uint32_t short_bytes;
    size_t count;
    uint32_t *blocks;
    char bytes[ZL_SHORT_BYTES];
} zl_mail_t;

void zl_queue_init(zl_pool_t *pool, uint32_t queue, uint64_t capacity);
/* On ZL_OK a put has taken over the mail's references. It does not grow the pool for a short message. */
zl_status_t zl_queue_put(zl_port_t *port, const zl_mail_t *mail);
/* `blocks` needs room for ZL_MAIL_BLOCKS. Any more are held by the message alone. */
zl_status_t zl_queue_get(zl_port_t *port, zl_mail_t *mail);
zl_status_t zl_queue_unget(zl_port_t *port, uint32_t message); /* back to the front; the caller keeps its reference */
void zl_drop_mail(zl_pool_t *pool, const zl_mail_t *mail);
zl_status_t zl_queue_task_done(zl_port_t *port);
uint64_t zl_queue_length(zl_port_t *port);
uint64_t zl_queue_unfinished(zl_port_t *port);
uint32_t zl_queue_finishes(zl_port_t *port);
bool zl_queue_is_full(zl_port_t *port);
void zl_queue_watch(zl_port_t *port);
bool zl_queue_looks_ready(zl_port_t *port, zl_event_t event); /* without the lock, so a death can make it wrong */
uint32_t zl_queue_epoch(zl_port_t *port, zl_event_t event);
void zl_queue_wait(zl_port_t *port, zl_event_t event, uint32_t epoch, uint64_t timeout_ns);
enum { ZL_QUEUE_BYTES = 64 };

/* copy.c */
void zl_copy_part(void *to, const void *from, size_t size_bytes, size_t whole_bytes); /* of a copy of that size */

#endif
