/* The resident bitmap: one bit for each page of the data area, set if the page has memory behind it. */
#include "records/records.h"

/* The bits of the bitmap word around `page` that lie in [page, end). */
static uint64_t word_mask(uint32_t page, uint32_t end) {
    uint64_t from_page = UINT64_MAX << (page % 64);
    return end / 64 > page / 64 ? from_page : from_page & (zl_bit(end) - 1);
}

uint32_t zl_resident_pages(const zl_pool_t *pool, uint32_t first, uint32_t pages) {
    uint32_t count = 0, end = (uint32_t)zl_min(first + pages, pool->header->resident_end);
    for (uint32_t page = first; page < end; page = (page | 63) + 1)
        count += (uint32_t)__builtin_popcountll(pool->resident[page / 64] & word_mask(page, end));
    return count;
}

bool zl_is_resident(const zl_pool_t *pool, uint32_t first, uint32_t pages) {
    uint32_t end = first + pages;
    if (end > pool->header->resident_end) return false;
    const uint64_t *word = &pool->resident[first / 64], *last = &pool->resident[(end - 1) / 64];
    uint64_t missing = ~*word & word_mask(first, end);
    if (word == last || missing) return !missing;
    while (++word < last) missing |= ~*word;
    return !(missing | (~*last & word_mask((end - 1) / 64 * 64, end)));
}

void zl_set_resident(zl_pool_t *pool, zl_range_t range, bool resident) {
    ZL_ASSERT_LOCKED(pool);
    zl_header_t *header = pool->header;
    uint32_t end = range.first + range.pages;
    if (end > header->resident_end) header->resident_end = end;
    atomic_signal_fence(memory_order_seq_cst);
    header->resident_pages -= zl_resident_pages(pool, range.first, range.pages);
    ZL_STEP("resident bitmap");
    for (uint32_t page = range.first; page < end; page = (page | 63) + 1) {
        uint64_t *word = &pool->resident[page / 64];
        *word = resident ? *word | word_mask(page, end) : *word & ~word_mask(page, end);
    }
    if (resident) header->resident_pages += range.pages;
}
