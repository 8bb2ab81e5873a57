/* Rolling back. The stores that fill the journal are inline, in records.h. */
#include "records/records.h"

_Thread_local const zl_header_t *zl_locked_header;

/* Each entry is dropped only after it has been undone, so after a death in here the lock's next owner can go on. */
void zl_rollback(zl_pool_t *pool) {
    ZL_ASSERT_LOCKED(pool);
    zl_journal_t *journal = pool->journal;
    while (journal->length) {
        zl_undo_t entry = journal->entries[journal->length - 1];
        memcpy((char *)pool->header + (entry.where & ~UINT64_C(1)), &entry.old, entry.where & 1 ? 8 : 4);
        ZL_STEP("undo");
        atomic_signal_fence(memory_order_seq_cst);
        journal->length--;
        atomic_signal_fence(memory_order_seq_cst);
    }
}
