/* Who holds what, and what waits unread, found without the pool's lock.
 *
 * The tables change while they are read. That can make a figure slightly wrong, but must do no other harm. So each
 * record is copied before it is judged, each index is checked against the glimpse's own bounds, and no list is
 * followed: the tables are scanned in order. */
#include "inspect/inspect.h"

enum { COPY_ATTEMPTS = 8 };

/* The barrier keeps the compiler from reading the shared record again in place of the copy. */
static void copy_once(void *to, const void *from, size_t size_bytes) {
    ZL_RACY(memcpy(to, from, size_bytes));
    __asm__ volatile("" : : "r"(to) : "memory");
    atomic_thread_fence(memory_order_acquire);
}

/* False if a sweep moved a dead member's counts in between, so that they may be in both copies or in neither. */
static bool copy_header_and_members(zl_pool_t *glimpse, const zl_pool_t *pool, uint32_t members_end) {
    zl_header_t *header = glimpse->header;
    copy_once(header, pool->header, sizeof *header);
    for (uint32_t index = 0; index < members_end; index++) {
        copy_once(&glimpse->members[index], &pool->members[index], offsetof(zl_member_t, journal));
        glimpse->members[index].journal.length = 0;
    }
    return !ZL_RACY(
        memcmp(header->departed_counters, pool->header->departed_counters, sizeof header->departed_counters));
}

zl_pool_t *zl_glimpse(const zl_pool_t *pool) {
    uint32_t members_end = (uint32_t)zl_min(zl_max(ZL_PEEK(pool->header->members_end), 1), ZL_MAX_MEMBERS);
    zl_pool_t *glimpse = malloc(sizeof *glimpse);
    if (!glimpse) return NULL;
    copy_once(glimpse, pool, sizeof *glimpse);
    zl_header_t *header = glimpse->header = aligned_alloc(_Alignof(zl_header_t), sizeof *header);
    glimpse->members = aligned_alloc(_Alignof(zl_member_t), members_end * sizeof(zl_member_t));
    if (!header || !glimpse->members) {
        zl_free_glimpse(glimpse);
        return NULL;
    }
    for (int attempt = 0; attempt < COPY_ATTEMPTS; attempt++)
        if (copy_header_and_members(glimpse, pool, members_end)) break;
    glimpse->member = 0;
    glimpse->forking = false;
    pthread_mutex_init(&header->mutex, NULL);
    /* Taking the glimpse's lock must not set about changing the real pool. */
    header->to_free = header->needs_repair = header->has_drops = 0;
    glimpse->growths = header->growths;
    header->members_end = members_end;
    header->blocks_end = (uint32_t)zl_min(zl_max(header->blocks_end, 1), pool->max_blocks);
    header->tickets_end = (uint32_t)zl_min(zl_max(header->tickets_end, 1), pool->max_tickets);
    /* Only the owner of the real lock may map the tables in their place. */
    glimpse->holds = zl_open_aperture(pool, pool->holds, zl_hold_bytes(header->blocks_end));
    glimpse->blocks = zl_open_aperture(pool, pool->blocks, header->blocks_end * sizeof(zl_block_t));
    glimpse->tickets = zl_open_aperture(pool, pool->tickets, header->tickets_end * sizeof(zl_ticket_t));
    glimpse->original = pool;
    if (glimpse->holds && glimpse->blocks && glimpse->tickets) return glimpse;
    zl_free_glimpse(glimpse);
    return NULL;
}

void zl_free_glimpse(zl_pool_t *glimpse) {
    if (glimpse->original) {
        zl_close_aperture(glimpse->holds, zl_hold_bytes(glimpse->header->blocks_end));
        zl_close_aperture(glimpse->blocks, glimpse->header->blocks_end * sizeof(zl_block_t));
        zl_close_aperture(glimpse->tickets, glimpse->header->tickets_end * sizeof(zl_ticket_t));
    }
    free(glimpse->header);
    free(glimpse->members);
    free(glimpse);
}

/* One of the backlogs in which a message lies. That of a topic lies in each of its subscriptions. */
typedef struct place {
    uint32_t row, earlier; /* `earlier` is the index of another place of the message, or 0 */
} place_t;

typedef struct walk {
    const zl_pool_t *pool;
    zl_census_t *census;
    uint32_t *row_of;     /* for a queue, a topic or a scope: the index of its backlog + 1 */
    uint32_t *last_place; /* for a message: an index into `places`, or 0 */
    place_t *places;      /* by the index of the ticket that keeps the message there */
} walk_t;

static zl_block_t block_at(const walk_t *walk, uint32_t index) {
    zl_block_t block = {0};
    /* Reading a dormant record would bring its page back. */
    if (index < walk->pool->header->blocks_end && !zl_is_dormant(walk->pool, ZL_BLOCK_TABLE, index))
        copy_once(&block, &walk->pool->blocks[index], sizeof block);
    if (!block.references) block.kind = 0;
    return block;
}

/* Its `block` is 0 if the ticket has ended. */
static zl_ticket_t ticket_at(const walk_t *walk, uint32_t index) {
    const zl_header_t *header = walk->pool->header;
    zl_ticket_t ticket = {0};
    if (index < header->tickets_end && !zl_is_dormant(walk->pool, ZL_TICKET_TABLE, index))
        copy_once(&ticket, &walk->pool->tickets[index], sizeof ticket);
    return ticket.block && ticket.block < header->blocks_end && ticket.owner < header->blocks_end ? ticket
                                                                                                  : (zl_ticket_t){0};
}

static zl_backlog_row_t *backlog_of(const walk_t *walk, uint32_t block) {
    return walk->row_of[block] ? &walk->census->backlogs[walk->row_of[block] - 1] : NULL;
}

/* Copies the start of a block. False if the block has gone meanwhile, and the bytes may be someone else's. */
static bool read_start(const walk_t *walk, uint32_t index, const zl_block_t *block, void *to, size_t size_bytes) {
    if (block->offset > (uint64_t)walk->pool->space_pages * ZL_PAGE_BYTES - size_bytes) return false;
    void *aperture = zl_open_aperture(walk->pool->original, walk->pool->data + block->offset, size_bytes);
    if (!aperture) return false;
    copy_once(to, aperture, size_bytes);
    zl_close_aperture(aperture, size_bytes);
    zl_block_t now = block_at(walk, index);
    return now.kind == block->kind && now.generation == block->generation;
}

static bool read_queue(const walk_t *walk, const zl_block_t *block, zl_backlog_row_t *row) {
    zl_queue_t queue;
    if (!read_start(walk, row->block, block, &queue, sizeof queue)) return false;
    row->messages = queue.length;
    row->capacity = queue.capacity;
    row->puts = queue.puts;
    row->topic = queue.topic;
    row->has_reader = queue.reader != 0;
    row->dropped = queue.dropped;
    return queue.length <= walk->pool->max_tickets; /* longer: a new queue that is not initialised yet */
}

static void count_slab(const walk_t *walk, uint32_t index, const zl_block_t *block) {
    struct {
        uint64_t size_bytes;
        uint32_t device, use, shift, blocks;
    } slab;
    _Static_assert(sizeof slab == offsetof(zl_slab_t, heap), "this is how a zl_slab_t starts");
    if (read_start(walk, index, block, &slab, sizeof slab) && slab.blocks && slab.device < ZL_MAX_DEVICES)
        walk->census->used_slab_bytes[slab.device] += slab.size_bytes;
}

/* False for lack of memory. */
static bool count_samples(const walk_t *walk, uint32_t index, const zl_block_t *block) {
    zl_census_t *census = walk->census;
    zl_samples_t samples;
    if (!read_start(walk, index, block, &samples, sizeof samples)) return true;
    zl_samples_row_t *rows = realloc(census->samples, (census->samples_count + 1) * sizeof *rows);
    if (!rows) return false;
    census->samples = rows;
    rows[census->samples_count++] = (zl_samples_row_t){
        .block = index,
        .generation = block->generation,
        .length = samples.length,
        .ready = samples.ready,
        .bytes = block->size_bytes + zl_min(samples.end_bytes, samples.capacity_bytes),
        .limit_bytes = samples.limit_bytes,
        .hits = samples.hits,
        .misses = samples.misses,
    };
    return true;
}

static bool scan_blocks(walk_t *walk) {
    zl_census_t *census = walk->census;
    for (uint32_t index = ZL_ROOT + 1, room = 0; index < walk->pool->header->blocks_end; index++) {
        zl_block_t block = block_at(walk, index);
        if (block.kind == ZL_SLAB && block.state == ZL_IN_SERVICE) count_slab(walk, index, &block);
        if (block.kind == ZL_SAMPLES && block.state == ZL_IN_SERVICE && !count_samples(walk, index, &block))
            return false;
        bool has_queue = block.kind == ZL_QUEUE || block.kind == ZL_TOPIC;
        if (!has_queue && !(block.kind == ZL_SCOPE && block.first)) continue;
        zl_backlog_row_t row = {.block = index, .generation = block.generation};
        row.kind = block.kind == ZL_QUEUE ? ZL_IN_QUEUE : block.state == ZL_SNAPSHOT ? ZL_IN_SNAPSHOT : ZL_IN_SCOPE;
        if (row.kind == ZL_IN_SCOPE && block.size_bytes) row.kind = ZL_IN_PIPE;
        if (block.kind == ZL_TOPIC) row.kind = ZL_IN_TOPIC;
        if (has_queue && !read_queue(walk, &block, &row)) continue;
        if (census->backlog_count == room) {
            zl_backlog_row_t *rows = realloc(census->backlogs, (room = 2 * room + 16) * sizeof row);
            if (!rows) return false;
            census->backlogs = rows;
        }
        census->backlogs[census->backlog_count++] = row;
        walk->row_of[index] = census->backlog_count;
    }
    return true;
}

static void add_holder(zl_backlog_row_t *row, uint32_t slot) {
    if (row->holders < ZL_NAMED_HOLDERS) row->slots[row->holders] = slot;
    row->holders++;
}

static void count_holds(const walk_t *walk, zl_member_row_t *row) {
    for (uint32_t word = 0; word < zl_hold_words(walk->pool); word++) {
        const zl_holds_t *holds = zl_holds(walk->pool, row->slot, word);
        uint64_t bits = ZL_PEEK(holds->held) & ~holds->dropped;
        for (; bits; bits &= bits - 1) {
            uint32_t index = word * 64 + zl_lowest_bit(bits);
            zl_block_t block = block_at(walk, index);
            if (zl_is_payload(block.kind)) {
                row->held_bytes += block.size_bytes;
                row->sole_bytes += block.references == 1 ? block.size_bytes : 0;
                row->held_blocks++;
            } else if (block.kind == ZL_DEVICE_DATA) {
                row->gpu_bytes += block.size_bytes;
            } else if (block.kind && row->alive && backlog_of(walk, index)) {
                add_holder(backlog_of(walk, index), row->slot);
            }
        }
    }
}

static void count_members(const walk_t *walk) {
    int fd = zl_descriptor(walk->pool);
    for (uint32_t index = 0; index < walk->pool->header->members_end; index++) {
        const zl_member_t *member = &walk->pool->members[index];
        if (index && !member->taken) continue;
        zl_member_row_t row = {.pid = member->pid,
                               .pid_namespace = member->pid_namespace,
                               .slot = index,
                               .alive = index && !zl_is_dead(fd, index)};
        for (unsigned counter = 0; counter < ZL_COUNTERS; counter++) row.counters[counter] = member->counters[counter];
        count_holds(walk, &row);
        if (index || row.held_blocks || row.gpu_bytes) walk->census->members[walk->census->member_count++] = row;
        zl_backlog_row_t *outbox = backlog_of(walk, ticket_at(walk, member->outbox_ticket).block);
        if (!outbox || outbox->kind != ZL_IN_SCOPE) continue;
        outbox->kind = row.alive ? ZL_IN_OUTBOX : ZL_IN_ORPHANED_OUTBOX;
        add_holder(outbox, row.slot);
    }
}

static bool is_unread(const zl_backlog_row_t *row) { return row->kind != ZL_IN_SNAPSHOT && row->kind != ZL_IN_TOPIC; }

static bool lies_unread(const walk_t *walk, uint32_t message) {
    for (uint32_t at = walk->last_place[message]; at; at = walk->places[at].earlier)
        if (is_unread(&walk->census->backlogs[walk->places[at].row])) return true;
    return false;
}

/* A message's tensors count for its queue, so this goes before count_tensors(). */
static void count_messages(const walk_t *walk) {
    for (uint32_t index = 1; index < walk->pool->header->tickets_end; index++) {
        zl_ticket_t ticket = ticket_at(walk, index);
        zl_backlog_row_t *owner = backlog_of(walk, ticket.owner), *named = backlog_of(walk, ticket.block);
        if (ticket.owner == ZL_ROOT && ticket.orphaned_ns && named && named->kind == ZL_IN_SCOPE)
            named->kind = ZL_IN_ORPHANED_OUTBOX;
        if (!owner || named || (owner->kind != ZL_IN_QUEUE && owner->kind != ZL_IN_PIPE && owner->kind != ZL_IN_TOPIC))
            continue;
        zl_block_t message = block_at(walk, ticket.block);
        if (message.kind != ZL_MESSAGE) continue;
        if (is_unread(owner) && !lies_unread(walk, ticket.block)) walk->census->unread_bytes += message.size_bytes;
        walk->places[index] = (place_t){walk->row_of[ticket.owner] - 1, walk->last_place[ticket.block]};
        walk->last_place[ticket.block] = index;
        owner->bytes += message.size_bytes;
    }
}

typedef struct pairs {
    uint64_t *words;
    size_t count, room;
} pairs_t;

static bool add_pair(pairs_t *pairs, uint32_t block, uint32_t row) {
    if (pairs->count == pairs->room) {
        uint64_t *words = realloc(pairs->words, (pairs->room = 2 * pairs->room + 1024) * sizeof *words);
        if (!words) return false;
        pairs->words = words;
    }
    pairs->words[pairs->count++] = (uint64_t)block << 32 | row;
    return true;
}

/* A pair of block and backlog for each time that the one waits in the other. */
static bool find_pairs(const walk_t *walk, pairs_t *pairs) {
    for (uint32_t index = 1; index < walk->pool->header->tickets_end; index++) {
        zl_ticket_t ticket = ticket_at(walk, index);
        if (walk->row_of[ticket.owner] && !add_pair(pairs, ticket.block, walk->row_of[ticket.owner] - 1)) return false;
        for (uint32_t at = walk->last_place[ticket.owner]; at; at = walk->places[at].earlier)
            if (!add_pair(pairs, ticket.block, walk->places[at].row)) return false;
    }
    return true;
}

/* A tensor may wait in one backlog several times, and in several backlogs. To count its bytes once, this sorts the
 * pairs, which brings the repeats together. */
static bool count_tensors(const walk_t *walk) {
    pairs_t found = {0};
    bool done = find_pairs(walk, &found);
    uint64_t *pairs = found.words;
    size_t count = done ? found.count : 0;
    if (count) qsort(pairs, count, sizeof *pairs, zl_compare_words);
    for (size_t i = 0, last_unread = 0; i < count; i++) {
        uint32_t index = (uint32_t)(pairs[i] >> 32);
        zl_block_t block = block_at(walk, index);
        if (block.kind != ZL_DATA && block.kind != ZL_DEVICE_DATA) continue;
        zl_backlog_row_t *row = &walk->census->backlogs[(uint32_t)pairs[i]];
        row->tensors++;
        if (!i || pairs[i] != pairs[i - 1]) row->bytes += block.size_bytes;
        if (!is_unread(row) || index == last_unread) continue;
        walk->census->unread_bytes += block.size_bytes;
        last_unread = index;
    }
    free(pairs);
    return done;
}

zl_census_t *zl_census(const zl_pool_t *glimpse) {
    zl_census_t *census = calloc(1, sizeof *census);
    if (!census) return NULL;
    walk_t walk = {.pool = glimpse,
                   .census = census,
                   .row_of = calloc(glimpse->header->blocks_end + 1, sizeof *walk.row_of),
                   .last_place = calloc(glimpse->header->blocks_end + 1, sizeof *walk.last_place),
                   .places = calloc(glimpse->header->tickets_end + 1, sizeof *walk.places)};
    census->members = calloc(glimpse->header->members_end, sizeof *census->members);
    bool done = walk.row_of && walk.last_place && walk.places && census->members && scan_blocks(&walk);
    if (done) {
        count_members(&walk);
        count_messages(&walk);
        done = count_tensors(&walk);
    }
    free(walk.row_of);
    free(walk.last_place);
    free(walk.places);
    if (!done) zl_free_census(census);
    return done ? census : NULL;
}

void zl_free_census(zl_census_t *census) {
    free(census->members);
    free(census->backlogs);
    free(census->samples);
    free(census);
}
