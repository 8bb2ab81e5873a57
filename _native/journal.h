/* Undoable stores. Under the lock, every change to a shared record goes through ZL_SET, except to the fields of a
 * record that was free at the last commit and stays free if this change is undone.
 *
 * Order: the entry, then the length, then the store. A killed process still completes the stores that it has issued,
 * and the mutex orders them for the next owner, so only the compiler needs a fence.
 * The longest change, splitting or merging runs of every order, needs about 700 entries; loops commit as they go. */
#ifndef ZL_JOURNAL_H
#define ZL_JOURNAL_H

#include <string.h>

#include "internal.h"

static inline void zl_note(zl_pool_t *pool, const void *field, size_t width, const char *step) {
    zl_journal_t *journal = pool->journal;
    uint64_t length = journal->length, old = 0;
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
#define ZL_SUB(pool, field, amount) ZL_SET(pool, field, (field) - (amount))
#define ZL_SET_IF_GIVEN(pool, field, value) ZL_SET(pool, field, (value) == UINT64_MAX ? (field) : (value))

static inline void zl_commit(zl_pool_t *pool) {
    ZL_STEP("before commit");
    atomic_signal_fence(memory_order_seq_cst);
    pool->journal->length = 0;
    atomic_signal_fence(memory_order_seq_cst);
    ZL_STEP("after commit");
}

#endif
