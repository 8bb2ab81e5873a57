/* Giving back the memory of the tables of blocks and tickets. A group of records that are all free can be made dormant:
 * it is then on no free list and nobody reads it, so its pages can be punched. */
#include "records/records.h"

#include <sys/mman.h>
#include <unistd.h>

typedef struct table {
    char *records;
    size_t record_bytes, in_use_at, next_at; /* the offsets of a field that is 0 in a free record, and of its link */
    uint32_t end, *free_list;
    zl_dormant_t *dormant;
} table_t;

static table_t table_of(const zl_pool_t *pool, zl_table_t which) {
    zl_header_t *header = pool->header;
    if (which == ZL_BLOCK_TABLE)
        return (table_t){(char *)pool->blocks,       sizeof(zl_block_t), offsetof(zl_block_t, references),
                         offsetof(zl_block_t, next), header->blocks_end, &header->free_blocks,
                         &header->dormant[which]};
    return (table_t){(char *)pool->tickets,       sizeof(zl_ticket_t), offsetof(zl_ticket_t, block),
                     offsetof(zl_ticket_t, next), header->tickets_end, &header->free_tickets,
                     &header->dormant[which]};
}

static uint32_t *field(const table_t *table, uint32_t index, size_t offset) {
    return (uint32_t *)(table->records + index * table->record_bytes + offset);
}

/* Puts the group's free records in front of the list that starts at `*head`, lowest first. Returns how many. */
static uint32_t link_group(const table_t *table, uint32_t group, uint32_t *head) {
    uint32_t size = (uint32_t)(ZL_GROUP_BYTES / table->record_bytes), linked = 0;
    for (uint32_t index = (uint32_t)zl_min((group + 1) * size, table->end); index-- > zl_max(group * size, 1);) {
        if (*field(table, index, table->in_use_at)) continue;
        *field(table, index, table->next_at) = *head;
        *head = index;
        linked++;
    }
    return linked;
}

void zl_wake_group(zl_pool_t *pool, zl_table_t which) {
    table_t table = table_of(pool, which);
    uint32_t word = 0, head = 0;
    while (!table.dormant->groups[word]) word++;
    uint32_t group = word * 64 + zl_lowest_bit(table.dormant->groups[word]);
    link_group(&table, group, &head);
    ZL_SET(pool, *table.free_list, head);
    ZL_SUB(pool, table.dormant->groups[word], zl_bit(group));
    ZL_SUB(pool, table.dormant->count, 1);
}

/* Too long for the journal. But the result depends only on which records are in use, so after a death in here the
 * repair can start it again. */
void zl_relink_tables(zl_pool_t *pool) {
    ZL_ASSERT(!pool->journal->length && !pool->header->to_free);
    pool->header->relinking = 1;
    atomic_signal_fence(memory_order_seq_cst);
    for (zl_table_t which = 0; which < ZL_TABLES; which++) {
        table_t table = table_of(pool, which);
        uint32_t size = (uint32_t)(ZL_GROUP_BYTES / table.record_bytes), head = 0, count = 0;
        for (uint32_t group = (table.end + size - 1) / size; group--;) {
            uint64_t *word = &table.dormant->groups[group / 64];
            uint32_t longer = head;
            if (!(*word & zl_bit(group)) && link_group(&table, group, &longer) == size) *word |= zl_bit(group);
            ZL_STEP("relink");
            if (*word & zl_bit(group))
                count++;
            else
                head = longer;
        }
        *table.free_list = head;
        table.dormant->count = count;
    }
    atomic_signal_fence(memory_order_seq_cst);
    pool->header->relinking = 0;
}

bool zl_punch_dormant(zl_pool_t *pool, uint32_t word) {
    enum { LEASE_BYTES = ZL_GROUP_BYTES / sizeof(zl_block_t) * sizeof(uint32_t) };
    for (zl_table_t which = 0; which < ZL_TABLES; which++) {
        table_t table = table_of(pool, which);
        for (uint64_t bits = table.dormant->groups[word]; bits; bits &= bits - 1) {
            size_t group = word * 64 + zl_lowest_bit(bits);
            zl_punch(pool, table.records + group * ZL_GROUP_BYTES, ZL_GROUP_BYTES);
            /* This process's counts of leases are all 0 there, unless a thread has yet to finish a drop. A larger
             * page would have other groups' counts too. */
            if (which == ZL_BLOCK_TABLE && !pool->droppers && sysconf(_SC_PAGESIZE) == LEASE_BYTES)
                madvise((char *)pool->leases + group * LEASE_BYTES, LEASE_BYTES, MADV_DONTNEED);
        }
    }
    uint64_t done_bytes = (word + UINT64_C(1)) * 64 * ZL_GROUP_BYTES;
    return done_bytes <
           zl_max(pool->header->blocks_end * sizeof(zl_block_t), pool->header->tickets_end * sizeof(zl_ticket_t));
}
