/* What every other folder builds on.
 *
 * Offers: status codes, the switches of special builds, arithmetic, clocks, and the copy of a user's bytes.
 * Needs: nothing.
 * Locking: none.
 *
 * All folders but python/ are the core, which knows nothing of Python or tensors. Its calls return a status, and
 * outside a debug build never print or abort. They are safe from any thread, and a process may die at any instruction.
 *
 * In each header, build.py hands the text between the two cffi markers to Python. It must have no preprocessor line. */
#ifndef ZL_BASE_H
#define ZL_BASE_H

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* cffi: begin */
typedef enum zl_status {
    ZL_OK,
    ZL_SYSTEM,       /* a system call failed: see errno */
    ZL_AGAIN,        /* the queue is empty, full or unfinished */
    ZL_COLD,         /* the block needs new pages, and growth was not allowed */
    ZL_LIMIT,        /* the block would take the pool past its limit */
    ZL_NO_SPACE,     /* no free run of the file is long enough */
    ZL_NO_MEMORY,    /* the kernel refused the pages */
    ZL_NO_BLOCKS,    /* the table of blocks is full */
    ZL_NO_TICKETS,   /* the table of tickets is full */
    ZL_NO_MEMBERS,   /* the table of members is full */
    ZL_NO_POOLS,     /* this process belongs to too many pools */
    ZL_EXPIRED,      /* the handle's block has been freed */
    ZL_DAMAGED,      /* not a handle, or not a pool */
    ZL_VERSION,      /* made by a release with another layout */
    ZL_NO_TASKS,     /* task_done() without an unfinished task */
    ZL_NO_ADDRESSES, /* this process cannot map a part of the pool that it needs */
    ZL_GAVE_UP       /* the wait for the pool's lock was ended by zl_waiter */
} zl_status_t;
/* cffi: end */

/* A point at which a test may kill the process. A build with ZL_FAULTS supplies zl_fault_step() to do that. */
#ifdef ZL_FAULTS
void zl_fault_step(const char *name);
#define ZL_STEP(name) zl_fault_step(name)
#else
#define ZL_STEP(name) ((void)(name))
#endif

/* A build with -DZL_DEBUG checks invariants as it runs, and aborts at the first that is broken. Other builds compile
 * the conditions, so that they cannot rot, but never evaluate them. Input from outside is refused, never asserted. */
#ifndef ZL_DEBUG
#define ZL_DEBUG 0
#endif
#define ZL_ASSERT(condition)                                                                                  \
    (ZL_DEBUG && !(condition)                                                                                 \
         ? (dprintf(2, "%s:%d: zerolink_mp assertion failed: %s\n", __FILE__, __LINE__, #condition), abort()) \
         : (void)0)

/* ZL_RACY marks reads that go without the lock on purpose, and ZL_PEEK is such a read of one field, as a relaxed atomic
 * load. Each use says why a stale value does no harm. A build with ZL_TSAN supplies two functions, between which
 * ThreadSanitizer ignores this thread's reads. */
#ifdef ZL_TSAN
void zl_begin_racy(void);
uint64_t zl_end_racy(uint64_t result);
#define ZL_RACY(read) (zl_begin_racy(), zl_end_racy((uint64_t)(read)))
#else
#define ZL_RACY(read) (read)
#endif
#define ZL_PEEK(field) ZL_RACY(__atomic_load_n(&(field), __ATOMIC_RELAXED))

/* benchmarks/overhead.py builds with 0, to measure what the counters and trace points cost. */
#ifndef ZL_OBSERVED
#define ZL_OBSERVED 1
#endif

static inline uint64_t zl_clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

static inline uint64_t zl_now_ns(void) { return zl_clock_ns(CLOCK_MONOTONIC); }

static inline void zl_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` takes no time on most cores, so a spin would be over at once */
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

/* For qsort(), on items that start with a uint64_t. */
static inline int zl_compare_words(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* copy.c. Copies one part of a larger copy, whose size decides whether to go around the CPU's caches. */
void zl_copy_part(void *to, const void *from, size_t size_bytes, size_t whole_bytes);

#endif
