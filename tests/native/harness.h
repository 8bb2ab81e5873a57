/* What the C test programs share. A program reports a failure by printing it and exiting with status 1. */
#ifndef HARNESS_H
#define HARNESS_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#include "channels/channels.h"
#include "device/device.h"
#include "inspect/inspect.h"

#define KIB UINT64_C(1024)
#define MIB (KIB * KIB)
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define EXPECT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define EXPECT_EQUAL(found, wanted) expect_equal(__FILE__, __LINE__, #found, (uint64_t)(found), (uint64_t)(wanted))
#define EXPECT_OK(call) EXPECT_EQUAL(call, ZL_OK)
#define EXPECT_SOUND(pool) expect_sound(__FILE__, __LINE__, pool)

_Noreturn void fail(const char *file, int line, const char *what);
void expect_equal(const char *file, int line, const char *what, uint64_t found, uint64_t wanted);
void expect_sound(const char *file, int line, zl_pool_t *pool);

extern char failure_context[128];     /* printed with a failure */
extern void (*on_step)(const char *); /* called at each step of the core, if set */

typedef struct test_case {
    const char *name;
    void (*run)(void);
} test_case_t;

/* The main() of a program whose one argument names a case. */
int run_case(int argc, char **argv, const test_case_t *cases, size_t count);

uint64_t random_next(uint64_t *state);
uint64_t random_below(uint64_t *state, uint64_t bound);

/* Pools. A new one may use all its space, caches all of it, and keeps a dead sender's tickets for good. */
int new_pool_file(void);
zl_status_t try_new_pool(unsigned space_order, zl_pool_t **pool);
zl_pool_t *new_pool(unsigned space_order);
zl_stats_t stats_of(zl_pool_t *pool);
uint64_t kernel_bytes(zl_pool_t *pool); /* of the data area, by the kernel's own account */
/* Sweeps the dead and empties the cache. Fails unless the pool then has no block and no resident page. Closes it. */
void expect_everything_back(zl_pool_t *pool);

#define CHANGE_SETTING(pool, field, value) \
    do {                                   \
        zl_settings_t settings_;           \
        zl_get_settings(pool, &settings_); \
        settings_.field = (value);         \
        zl_set_settings(pool, &settings_); \
    } while (0)

/* A block in which every byte follows from the seed. */
typedef struct marked {
    uint32_t block;
    uint64_t seed, size_bytes;
} marked_t;

marked_t mark(zl_pool_t *pool, uint32_t block, uint64_t seed);
marked_t new_marked(zl_pool_t *pool, uint64_t size_bytes, uint64_t seed);
bool is_intact(zl_pool_t *pool, marked_t marked);
/* Allocates and overwrites what the allocator would hand out next at this size, so that an early reuse shows. */
void overwrite_free_blocks(zl_pool_t *pool, uint64_t size_bytes);

/* A marked block on its way to another process. */
typedef struct parcel {
    zl_handle_t handle;
    marked_t marked;
} parcel_t;

parcel_t offer_marked(zl_pool_t *pool, marked_t marked, uint32_t scope);
marked_t claim_marked(zl_pool_t *pool, const parcel_t *parcel); /* checks the bytes */

/* A queue message that carries marked blocks. To cover both ways of putting, one with an odd number is written into a
 * block before the put, and one with an even number travels as a short message. */
enum { LETTER_PARCELS = 3 };
typedef struct letter {
    uint64_t sender, number, count;
    parcel_t parcels[LETTER_PARCELS];
} letter_t;

zl_port_t new_queue(zl_pool_t *pool, uint64_t capacity);
zl_status_t put_letter(zl_port_t *port, uint64_t sender, uint64_t number, const marked_t *blocks, size_t count);
bool get_letter(zl_port_t *port, letter_t *letter); /* checks the bytes of its blocks, and lets them go */

/* Processes */
void *shared_zeroes(size_t size_bytes);
pid_t checked_fork(void);
bool was_killed(pid_t child); /* waits; fails unless the child succeeded or got SIGKILL */
void expect_success(pid_t child);

typedef struct gate {
    int ends[2];
} gate_t;

gate_t new_gate(void);
void open_gate(gate_t gate); /* lets one waiting process through */
void wait_at_gate(gate_t gate);
void free_gate(gate_t gate);

#endif
