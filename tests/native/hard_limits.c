/* hard_limits CASE
 *
 * Fills each table of a small pool. The next request must be refused with its own status and change nothing, and one
 * must succeed again as soon as there is room. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "harness.h"

static zl_pool_t *pool;
static uint32_t blocks[1 << 14];

static void expect_refused(uint64_t size_bytes, zl_kind_t kind, zl_status_t status) {
    uint32_t block;
    zl_stats_t before = stats_of(pool);
    EXPECT_EQUAL(zl_alloc(pool, size_bytes, kind, true, &block), status);
    zl_stats_t after = stats_of(pool);
    after.members = before.members; /* the first request enrols this process */
    EXPECT(!memcmp(&before, &after, sizeof before));
    EXPECT_SOUND(pool);
}

static size_t fill(uint64_t size_bytes, zl_status_t refusal) {
    size_t count = 0;
    while (zl_alloc(pool, size_bytes, ZL_DATA, true, &blocks[count]) == ZL_OK) EXPECT(++count < COUNT(blocks));
    expect_refused(size_bytes, ZL_DATA, refusal);
    zl_release(pool, blocks[0]);
    EXPECT_OK(zl_alloc(pool, size_bytes, ZL_DATA, true, &blocks[0]));
    return count;
}

static void release_all(size_t count) {
    while (count) zl_release(pool, blocks[--count]);
}

static void block_table(void) {
    pool = new_pool(10);
    size_t count = fill(64, ZL_NO_BLOCKS);
    EXPECT_EQUAL(count, stats_of(pool).max_blocks - 2); /* no block has number 0, and the root is one */
    zl_handle_t handle;
    EXPECT(zl_offer(pool, blocks[0], 0, &handle) != ZL_OK); /* the outbox would be one more */
    EXPECT_EQUAL(zl_references(pool, blocks[0]), 1);
    release_all(count);
    expect_everything_back(pool);
}

static void ticket_table(void) {
    pool = new_pool(10);
    zl_port_t port = new_queue(pool, UINT64_MAX);
    marked_t marked = new_marked(pool, 100, 1), carried[] = {marked, marked};
    uint32_t scope, count = 0;
    zl_handle_t handle, last;
    zl_status_t status;
    EXPECT_OK(zl_alloc(pool, 0, ZL_SCOPE, true, &scope));
    for (; (status = zl_offer(pool, marked.block, scope, &handle)) == ZL_OK; count++) last = handle;
    EXPECT_EQUAL(status, ZL_NO_TICKETS);
    EXPECT_EQUAL(count, pool->max_tickets - 1);
    EXPECT_EQUAL(zl_offer(pool, marked.block, 0, &handle), ZL_NO_TICKETS);

    /* With one ticket free, a message that carries blocks must be refused, whether the put runs out of tickets at one
     * of the blocks or at the message itself. */
    zl_retire(pool, &last);
    for (size_t carries = 1; carries <= COUNT(carried); carries++) {
        EXPECT_EQUAL(put_letter(&port, 0, 0, carried, carries), ZL_NO_TICKETS);
        EXPECT(!zl_queue_length(&port) && !zl_queue_unfinished(&port));
        EXPECT_EQUAL(zl_references(pool, marked.block), count);
        EXPECT_SOUND(pool);
    }
    EXPECT_OK(put_letter(&port, 0, 0, NULL, 0));
    zl_release(pool, scope);
    EXPECT(zl_references(pool, marked.block) == 1 && is_intact(pool, marked));
    zl_release(pool, marked.block);
    zl_release(pool, port.queue);
    expect_everything_back(pool);
}

static void space(void) {
    pool = new_pool(10);
    CHANGE_SETTING(pool, limit_bytes, UINT64_C(1) << 62);
    expect_refused(4 * MIB + 1, ZL_DATA, ZL_NO_SPACE);
    expect_refused(UINT64_C(1) << 44, ZL_DATA, ZL_NO_SPACE); /* its count of pages is 0 in 32 bits */
    EXPECT_EQUAL(fill(64 * KIB, ZL_NO_SPACE), 64);
    expect_refused(1, ZL_MESSAGE, ZL_NO_SPACE);
    release_all(64);
    zl_release(pool, new_marked(pool, 4 * MIB, 1).block); /* the pieces have merged again */
    expect_everything_back(pool);
}

static void byte_limit(void) {
    pool = new_pool(14);
    CHANGE_SETTING(pool, limit_bytes, 2 * MIB);
    expect_refused(UINT64_MAX, ZL_DATA, ZL_LIMIT);
    EXPECT_EQUAL(fill(128 * KIB, ZL_LIMIT), 16);
    EXPECT(stats_of(pool).resident_bytes <= 2 * MIB);
    expect_refused(1, ZL_DATA, ZL_LIMIT);
    expect_refused(MIB, ZL_MESSAGE, ZL_LIMIT);
    EXPECT_OK(zl_alloc(pool, KIB, ZL_MESSAGE, true, &blocks[16])); /* a small message may pass the limit */
    release_all(17);
    expect_everything_back(pool);
}

static int next_descriptor(void) {
    int fd = dup(STDERR_FILENO);
    close(fd);
    return fd;
}

static void pool_table(void) {
    zl_pool_t *pools[ZL_MAX_POOLS];
    struct rlimit descriptors; /* each pool takes two */
    EXPECT(!getrlimit(RLIMIT_NOFILE, &descriptors));
    descriptors.rlim_cur = descriptors.rlim_max;
    EXPECT(!setrlimit(RLIMIT_NOFILE, &descriptors));
    for (size_t i = 0; i < COUNT(pools); i++) pools[i] = new_pool(10);
    int fd = next_descriptor();
    EXPECT_EQUAL(try_new_pool(10, &pool), ZL_NO_POOLS);
    EXPECT_EQUAL(next_descriptor(), fd);
    EXPECT_OK(zl_open(dup(zl_descriptor(pools[1])), &pool)); /* one that is mapped already needs no room */
    EXPECT(pool == pools[1]);
    expect_everything_back(pools[0]);
    EXPECT_OK(try_new_pool(10, &pool));
}

/* A thousand processes under a sanitizer are too slow. So this process enrols all the members itself, and keeps each
 * alive by a mapping, as zl_become() would. */
static void *lifelines[ZL_MAX_MEMBERS];

static size_t fill_member_table(void) {
    size_t count = 0;
    uint32_t member;
    zl_status_t status;
    for (int fd; (status = zl_enrol(pool, &member, &fd)) == ZL_OK; count++) {
        lifelines[count] = mmap(NULL, ZL_PAGE_BYTES, PROT_NONE, MAP_SHARED, fd, 0);
        EXPECT(lifelines[count] != MAP_FAILED && !madvise(lifelines[count], ZL_PAGE_BYTES, MADV_DONTFORK) &&
               !close(fd));
    }
    EXPECT_EQUAL(status, ZL_NO_MEMBERS);
    EXPECT_EQUAL(stats_of(pool).members, ZL_MAX_MEMBERS - 1);
    return count;
}

static void end_member(size_t index) { EXPECT(!munmap(lifelines[index], ZL_PAGE_BYTES)); }

static void member_table(void) {
    pool = new_pool(10);
    size_t count = fill_member_table();
    expect_refused(64, ZL_DATA, ZL_NO_MEMBERS);
    end_member(--count);
    zl_release(pool, new_marked(pool, 64, 1).block); /* enrolling sweeps to find a free member */
    while (count) end_member(--count);
    expect_everything_back(pool);
}

static void fork_with_member_table_full(void) {
    pool = new_pool(10);
    marked_t inherited = new_marked(pool, 20 * KIB, 1);
    fill_member_table();
    gate_t to_child = new_gate(), to_parent = new_gate();
    pid_t child = checked_fork();
    if (!child) {
        wait_at_gate(to_child);
        EXPECT(is_intact(pool, inherited));
        expect_refused(64, ZL_DATA, ZL_NO_MEMBERS);
        open_gate(to_parent);
        wait_at_gate(to_child);
        marked_t own = new_marked(pool, 20 * KIB, 2);
        EXPECT(is_intact(pool, inherited));
        zl_release(pool, inherited.block);
        zl_release(pool, own.block);
        EXPECT_SOUND(pool);
        _exit(0);
    }
    close(to_parent.ends[1]); /* so that a failed child ends the wait */
    EXPECT_EQUAL(stats_of(pool).counters[ZL_FALLBACKS], 1);
    zl_release(pool, inherited.block);
    zl_sweep(pool, 1);
    overwrite_free_blocks(pool, inherited.size_bytes);
    open_gate(to_child);
    wait_at_gate(to_parent);
    end_member(0);
    open_gate(to_child);
    expect_success(child);
    zl_sweep(pool, 1);
    EXPECT_SOUND(pool);
    EXPECT_EQUAL(stats_of(pool).live_bytes, inherited.size_bytes); /* nobody can tell when such a child has ended */
}

static uint64_t longest_journal;

static void watch_journal(const char *step) {
    (void)step;
    longest_journal = zl_max(longest_journal, pool->journal->length);
    EXPECT(longest_journal < ZL_JOURNAL_ENTRIES);
}

/* Watches the journal's length through the deepest splits and merges, and through each loop whose length the user
 * decides. */
static void journal(void) {
    unsigned order = ZL_ORDERS - 1;
    while (try_new_pool(order, &pool) == ZL_SYSTEM) order--; /* the address space may be smaller */
    on_step = watch_journal;
    uint64_t space_bytes = stats_of(pool).space_bytes;
    EXPECT_EQUAL(zl_alloc(pool, space_bytes / 2 + 1, ZL_DATA, false, blocks), ZL_COLD);
    zl_release(pool, new_marked(pool, 2 * MIB - ZL_PAGE_BYTES, 1).block);

    size_t count = 3 * ZL_JOURNAL_ENTRIES;
    uint32_t message, scope;
    zl_handle_t handle;
    zl_port_t port = new_queue(pool, 1);
    EXPECT_OK(zl_alloc(pool, 0, ZL_SCOPE, true, &scope));
    for (size_t i = 0; i < count; i++) {
        EXPECT_OK(zl_alloc(pool, 1 + i, ZL_DATA, true, &blocks[i]));
        EXPECT_OK(zl_offer(pool, blocks[i], scope, &handle));
        EXPECT_OK(zl_offer(pool, blocks[i], 0, &handle));
        zl_retire(pool, &handle);
    }
    EXPECT_OK(zl_alloc(pool, 1, ZL_MESSAGE, true, &message));
    for (size_t i = 0; i < count; i++) zl_retain(pool, blocks[i]);
    EXPECT_OK(zl_queue_put(&port, &(zl_mail_t){.message = message, .count = count, .blocks = blocks}));
    uint32_t carried[ZL_MAIL_BLOCKS];
    zl_mail_t mail = {.blocks = carried};
    EXPECT_OK(zl_queue_get(&port, &mail));
    EXPECT(mail.message == message && mail.count == ZL_MAIL_BLOCKS);
    EXPECT_OK(zl_queue_unget(&port, mail.message));
    zl_drop_mail(pool, &mail);
    pid_t child = checked_fork();
    if (!child) _exit(0);
    expect_success(child);
    zl_clear_scope(pool, scope);
    zl_release(pool, scope);
    release_all(count);
    zl_release(pool, port.queue);
    zl_sweep(pool, 1);
    zl_empty_cache(pool);
    on_step = NULL;
    expect_everything_back(pool);
    printf("entries=%u\n", (unsigned)longest_journal);
}

int main(int argc, char **argv) {
    static const test_case_t cases[] = {
        {"blocks", block_table}, {"tickets", ticket_table}, {"space", space},     {"bytes", byte_limit},
        {"pools", pool_table},   {"members", member_table}, {"journal", journal}, {"fork", fork_with_member_table_full},
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
