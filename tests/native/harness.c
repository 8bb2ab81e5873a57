#include "harness.h"

#include <inttypes.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

char failure_context[128];
void (*on_step)(const char *);

void zl_fault_step(const char *name) {
    if (on_step) on_step(name);
}

#ifdef ZL_TSAN
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);

void zl_begin_racy(void) { AnnotateIgnoreReadsBegin(__FILE__, __LINE__); }

uint64_t zl_end_racy(uint64_t result) {
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    return result;
}
#endif

void fail(const char *file, int line, const char *what) {
    dprintf(STDERR_FILENO, "FAILED %s:%d: %s %s\n", file, line, what, failure_context);
    _exit(1);
}

void expect_equal(const char *file, int line, const char *what, uint64_t found, uint64_t wanted) {
    if (found == wanted) return;
    char text[256];
    snprintf(text, sizeof text, "%s is %" PRIu64 ", not %" PRIu64, what, found, wanted);
    fail(file, line, text);
}

void expect_sound(const char *file, int line, zl_pool_t *pool) {
    const char *fault = zl_check(pool);
    if (!fault) return;
    char text[256];
    snprintf(text, sizeof text, "broken invariant: %s", fault);
    fail(file, line, text);
}

int run_case(int argc, char **argv, const test_case_t *cases, size_t count) {
    for (size_t i = 0; argc == 2 && i < count; i++) {
        if (strcmp(argv[1], cases[i].name)) continue;
        cases[i].run();
        return 0;
    }
    fprintf(stderr, "name one of these cases:\n");
    for (size_t i = 0; i < count; i++) fprintf(stderr, "  %s\n", cases[i].name);
    return 2;
}

uint64_t random_next(uint64_t *state) {
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
    for (int round = 0; round < 2; round++) bits = (bits ^ bits >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return bits ^ bits >> 32;
}

uint64_t random_below(uint64_t *state, uint64_t bound) { return random_next(state) % bound; }

int new_pool_file(void) {
    int fd = memfd_create("native-test", MFD_CLOEXEC);
    EXPECT(fd >= 0);
    return fd;
}

zl_status_t try_new_pool(unsigned space_order, zl_pool_t **pool) {
    static uint64_t last_id;
    uint64_t space_bytes = (uint64_t)ZL_PAGE_BYTES << space_order;
    zl_settings_t settings = {.limit_bytes = space_bytes, .cache_limit_bytes = space_bytes, .grace_ns = UINT64_MAX};
    return zl_create(new_pool_file(), ++last_id, space_order, &settings, pool);
}

zl_pool_t *new_pool(unsigned space_order) {
    zl_pool_t *pool;
    EXPECT_OK(try_new_pool(space_order, &pool));
    return pool;
}

zl_stats_t stats_of(zl_pool_t *pool) {
    zl_stats_t stats;
    zl_stats(pool, &stats);
    return stats;
}

uint64_t kernel_bytes(zl_pool_t *pool) {
    int fd = zl_descriptor(pool);
    off_t at = pool->data - (char *)pool->header, end = at + (off_t)stats_of(pool).space_bytes;
    uint64_t total = 0;
    for (off_t start; (start = lseek(fd, at, SEEK_DATA)) >= 0 && start < end; total += (uint64_t)(at - start))
        at = (off_t)zl_min((uint64_t)lseek(fd, start, SEEK_HOLE), (uint64_t)end);
    return total;
}

void expect_everything_back(zl_pool_t *pool) {
    CHANGE_SETTING(pool, grace_ns, 0);
    zl_sweep(pool, 1);
    zl_empty_cache(pool);
    EXPECT_SOUND(pool);
    zl_stats_t stats = stats_of(pool);
    EXPECT(stats.members <= 1);
    EXPECT_EQUAL(stats.live_blocks, 0);
    EXPECT_EQUAL(stats.live_bytes, 0);
    EXPECT_EQUAL(stats.used_bytes, 0);
    EXPECT_EQUAL(stats.resident_bytes, 0);
    EXPECT_EQUAL(kernel_bytes(pool), 0);
    uint64_t id = zl_id(pool);
    zl_unuse_pool(pool);
    zl_close_idle_pools();
    EXPECT(!zl_find_pool(id));
}

/* Writes or only checks a marked block's bytes. ASan and UBSan know nothing of the pool's blocks, so they could find
 * nothing here, and would make this loop the bulk of each test. */
__attribute__((no_sanitize("address", "undefined"))) static bool pattern(void *bytes, marked_t marked, bool write) {
    uint64_t *words = bytes, word = random_next(&marked.seed), stride = random_next(&marked.seed) | 1, wrong = 0;
    for (uint64_t left = marked.size_bytes / 8; left; left--, words++, word += stride) {
        if (write) *words = word;
        wrong |= *words ^ word;
    }
    if (write) memcpy(words, &word, marked.size_bytes % 8);
    return !wrong && !memcmp(words, &word, marked.size_bytes % 8);
}

marked_t mark(zl_pool_t *pool, uint32_t block, uint64_t seed) {
    marked_t marked = {block, seed, zl_size_bytes(pool, block)};
    EXPECT_EQUAL((uintptr_t)zl_address(pool, block) % 64, 0);
    pattern(zl_address(pool, block), marked, true);
    return marked;
}

marked_t new_marked(zl_pool_t *pool, uint64_t size_bytes, uint64_t seed) {
    uint32_t block;
    EXPECT_OK(zl_alloc(pool, size_bytes, ZL_DATA, true, &block));
    EXPECT_EQUAL(zl_size_bytes(pool, block), size_bytes);
    return mark(pool, block, seed);
}

bool is_intact(zl_pool_t *pool, marked_t marked) {
    return zl_size_bytes(pool, marked.block) == marked.size_bytes &&
           pattern(zl_address(pool, marked.block), marked, false);
}

void overwrite_free_blocks(zl_pool_t *pool, uint64_t size_bytes) {
    marked_t blocks[4];
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = new_marked(pool, size_bytes, UINT64_MAX - i);
    for (size_t i = 0; i < COUNT(blocks); i++) {
        EXPECT(is_intact(pool, blocks[i]));
        zl_release(pool, blocks[i].block);
    }
}

parcel_t offer_marked(zl_pool_t *pool, marked_t marked, uint32_t scope) {
    parcel_t parcel = {.marked = marked};
    EXPECT_OK(zl_offer(pool, marked.block, scope, &parcel.handle));
    return parcel;
}

marked_t claim_marked(zl_pool_t *pool, const parcel_t *parcel) {
    EXPECT_OK(zl_claim(pool, &parcel->handle, ZL_DATA));
    EXPECT(is_intact(pool, parcel->marked));
    return parcel->marked;
}

zl_port_t new_queue(zl_pool_t *pool, uint64_t capacity) {
    uint32_t queue;
    EXPECT_OK(zl_alloc(pool, sizeof(zl_queue_t), ZL_QUEUE, true, &queue));
    zl_queue_init(pool, queue, capacity);
    return (zl_port_t){.pool = pool, .queue = queue, .bell = -1};
}

zl_status_t put_letter(zl_port_t *port, uint64_t sender, uint64_t number, const marked_t *blocks, size_t count) {
    letter_t letter = {.sender = sender, .number = number, .count = count};
    uint32_t carried[LETTER_PARCELS];
    zl_mail_t mail = {.short_bytes = sizeof letter, .count = count, .blocks = carried};
    for (size_t i = 0; i < count; i++) {
        letter.parcels[i].marked = blocks[i];
        zl_retain(port->pool, carried[i] = blocks[i].block);
        zl_name(port->pool, carried[i], &letter.parcels[i].handle);
    }
    memcpy(mail.bytes, &letter, sizeof letter);
    zl_status_t status = number % 2 ? ZL_COLD : zl_queue_put(port, &mail);
    if (status == ZL_COLD) {
        EXPECT_OK(zl_alloc(port->pool, sizeof letter, ZL_MESSAGE, true, &mail.message));
        memcpy(zl_address(port->pool, mail.message), &letter, sizeof letter);
        status = zl_queue_put(port, &mail);
    }
    if (status) zl_drop_mail(port->pool, &mail);
    return status;
}

bool get_letter(zl_port_t *port, letter_t *letter) {
    uint32_t carried[ZL_MAIL_BLOCKS];
    zl_mail_t mail = {.blocks = carried};
    zl_status_t status = zl_queue_get(port, &mail);
    if (status == ZL_AGAIN) return false;
    EXPECT_OK(status);
    memcpy(letter, zl_address(port->pool, mail.message), sizeof *letter);
    EXPECT_EQUAL(zl_size_bytes(port->pool, mail.message), sizeof *letter);
    EXPECT(letter->count <= LETTER_PARCELS && letter->count == mail.count);
    for (size_t i = 0; i < letter->count; i++)
        zl_release(port->pool, claim_marked(port->pool, &letter->parcels[i]).block);
    zl_drop_mail(port->pool, &mail);
    return true;
}

void *shared_zeroes(size_t size_bytes) {
    void *at = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(at != MAP_FAILED);
    return at;
}

pid_t checked_fork(void) {
    pid_t child = fork();
    EXPECT(child >= 0);
    return child;
}

bool was_killed(pid_t child) {
    int status;
    EXPECT_EQUAL(waitpid(child, &status, 0), child);
    EXPECT(WIFSIGNALED(status) ? WTERMSIG(status) == SIGKILL : WEXITSTATUS(status) == 0);
    return WIFSIGNALED(status);
}

void expect_success(pid_t child) { EXPECT(!was_killed(child)); }

gate_t new_gate(void) {
    gate_t gate;
    EXPECT(!pipe(gate.ends));
    return gate;
}

void open_gate(gate_t gate) { EXPECT_EQUAL(write(gate.ends[1], "", 1), 1); }

void wait_at_gate(gate_t gate) {
    char token;
    EXPECT_EQUAL(read(gate.ends[0], &token, 1), 1);
}

void free_gate(gate_t gate) {
    close(gate.ends[0]);
    close(gate.ends[1]);
}
