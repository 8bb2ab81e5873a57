/* The counters of events. Each member adds to its own, so that no two processes write one cache line. */
#include "records/records.h"

void zl_count(zl_pool_t *pool, unsigned counter, uint64_t amount) {
    if (ZL_OBSERVED && counter < ZL_COUNTERS)
        atomic_fetch_add_explicit(&pool->members[pool->member].counters[counter], amount, memory_order_relaxed);
}

int zl_first_to_log(zl_pool_t *pool, unsigned counter) {
    _Static_assert(ZL_COUNTERS <= 64, "`logged` has a bit for each counter");
    zl_header_t *header = pool->header;
    if (counter >= ZL_COUNTERS || header->logged & zl_bit(counter)) return false;
    /* A sweep may be moving a dead member's count to the header. If that hides it, a later call finds it. */
    uint64_t count = ZL_PEEK(header->departed_counters[counter]);
    for (uint32_t index = 0; index < ZL_PEEK(header->members_end); index++)
        count |= ZL_PEEK(pool->members[index].counters[counter]);
    return count && !(atomic_fetch_or(&header->logged, zl_bit(counter)) & zl_bit(counter));
}
