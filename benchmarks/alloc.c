/* Allocating and freeing one block in C, against malloc. From the project's root:
 *
 *   cc -O2 -flto -D_GNU_SOURCE -I_native benchmarks/alloc.c _native/{records,pool}/[a-z]*.c -pthread -o /tmp/alloc
 *   /tmp/alloc
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "pool/pool.h"

enum { PAIRS = 200000, ROUNDS = 15, SPACE_ORDER = 24 };

static zl_pool_t *pool;

static void pool_pair(size_t size_bytes) {
    uint32_t block;
    if (zl_alloc(pool, size_bytes, ZL_DATA, true, &block)) abort();
    zl_release(pool, block);
}

/* Two lengths in turn, so that no block fits the one that was freed before it. */
static void mixed_pair(size_t size_bytes) {
    static size_t turn;
    pool_pair(size_bytes - turn++ % 2 * size_bytes / 2);
}

static void malloc_pair(size_t size_bytes) {
    void *volatile block = malloc(size_bytes);
    free(block);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_ns(void (*pair)(size_t), size_t size_bytes) {
    double rounds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t start_ns = zl_now_ns();
        for (int i = 0; i < PAIRS; i++) pair(size_bytes);
        rounds[round] = (double)(zl_now_ns() - start_ns) / PAIRS;
    }
    qsort(rounds, ROUNDS, sizeof *rounds, ascending);
    return rounds[ROUNDS / 2];
}

int main(void) {
    zl_settings_t settings = {.limit_bytes = 1 << 30, .cache_limit_bytes = 1 << 28};
    if (zl_create(memfd_create("alloc", 0), 1, SPACE_ORDER, &settings, &pool)) {
        perror("cannot make a pool");
        return 1;
    }
    const size_t sizes[] = {64, 4096, 1 << 20, 16 << 20};
    printf("%10s %10s %10s %20s\n", "bytes", "pool, ns", "malloc, ns", "pool, two sizes, ns");
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        printf("%10zu %10.0f %10.0f %20.0f\n", sizes[i], median_ns(pool_pair, sizes[i]),
               median_ns(malloc_pair, sizes[i]), median_ns(mixed_pair, sizes[i]));
    return 0;
}
