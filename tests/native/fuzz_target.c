/* A libFuzzer entry point for the code that reads bytes from outside. The first byte of an input picks the reader.
 * Random bytes seldom pass a checksum, so most inputs are taken as changes to something genuine. */
#include <fcntl.h>

#include "fuzz_target.h"
#include "harness.h"

enum { SPACE_ORDER = 10, MAX_MESSAGE_BYTES = sizeof(zl_handle_t) + sizeof(zl_view_t) };

fuzz_tally_t fuzz_tally;

typedef struct input {
    const uint8_t *next;
    size_t left;
} input_t;

static uint64_t take(input_t *input, size_t size_bytes) {
    uint64_t value = 0;
    size_bytes = zl_min(size_bytes, input->left);
    if (size_bytes) memcpy(&value, input->next, size_bytes);
    input->next += size_bytes;
    input->left -= size_bytes;
    return value;
}

/* Mostly gives small numbers, since a value that is off by one is what finds a wrong comparison. */
static uint64_t take_number(input_t *input) {
    uint64_t form = take(input, 1);
    switch (form % 8) {
    case 0: return take(input, 8);
    case 1: return (UINT64_C(1) << take(input, 1) % 64) - form / 8 % 2;
    case 2: return -(form / 8 % 4);
    default: return form / 8 % 6;
    }
}

/* On the heap and of the exact size, so that ASan sees a read past the end. */
static void *exact_copy(const void *bytes, size_t size_bytes) {
    void *copy = malloc(size_bytes);
    EXPECT(copy || !size_bytes);
    return size_bytes ? memcpy(copy, bytes, size_bytes) : copy;
}

static zl_pool_t *pool;
static zl_port_t port;
static marked_t held, queued;
static zl_handle_t stale;

static void set_up(void) {
    pool = new_pool(SPACE_ORDER);
    marked_t freed = new_marked(pool, 100, 1);
    zl_name(pool, freed.block, &stale);
    zl_release(pool, freed.block);
    held = new_marked(pool, 100, 2); /* in the record of the stale handle */
    queued = new_marked(pool, 200, 3);
    port = new_queue(pool, 1);
    EXPECT_OK(put_letter(&port, 0, 0, &queued, 1));
}

/* The same rule as zl_view_end_bytes(), in arithmetic that cannot overflow. */
static uint64_t expected_end_bytes(const zl_view_t *view) {
    if (view->offset < 0 || !view->item_bytes) return UINT64_MAX;
    __int128 end = (__int128)view->offset + 1, items = 1;
    for (uint32_t dim = 0; dim < view->ndim; dim++) {
        if (view->shape[dim] < 1 || view->strides[dim] < 0) return UINT64_MAX;
        items *= view->shape[dim];
        end += (__int128)(view->shape[dim] - 1) * view->strides[dim];
        if (items > INT64_MAX || end > INT64_MAX) return UINT64_MAX;
    }
    end *= view->item_bytes;
    return end > INT64_MAX ? UINT64_MAX : (uint64_t)end;
}

static void read_view(const void *bytes, size_t size_bytes) {
    zl_view_t view;
    char again[sizeof view];
    if (zl_view_read(bytes, size_bytes, &view)) return;
    EXPECT(zl_view_write(&view, again) == size_bytes && !memcmp(again, bytes, size_bytes));
    EXPECT_EQUAL(zl_view_end_bytes(&view), expected_end_bytes(&view));
    fuzz_tally.views += zl_view_end_bytes(&view) != UINT64_MAX;
}

/* As a receiver reads a tensor's message. Whatever is accepted must be just what a sender would have written. */
static zl_status_t read_message(const void *bytes, size_t size_bytes, zl_handle_t *handle) {
    char *copy = exact_copy(bytes, size_bytes);
    zl_status_t status = zl_handle_read(copy, size_bytes, handle);
    EXPECT(status == ZL_OK || status == ZL_DAMAGED || status == ZL_VERSION);
    if (!status) {
        read_view(copy + sizeof *handle, handle->extra_bytes);
        zl_handle_write(handle, (const char *)bytes + sizeof *handle, handle->extra_bytes, copy);
        EXPECT(!memcmp(copy, bytes, size_bytes));
    }
    free(copy);
    return status;
}

static size_t write_message(input_t *input, const zl_handle_t *handle, char out[MAX_MESSAGE_BYTES]) {
    zl_view_t view = {.ndim = (uint32_t)take(input, 1) % (ZL_MAX_DIMS + 1)};
    char extra[sizeof view];
    view.item_bytes = (uint16_t)take_number(input);
    view.offset = (int64_t)take_number(input);
    for (uint32_t dim = 0; dim < view.ndim; dim++) {
        view.shape[dim] = (int64_t)(take_number(input) + 1);
        view.strides[dim] = (int64_t)take_number(input);
    }
    uint32_t extra_bytes = (uint32_t)zl_view_write(&view, extra);
    zl_handle_write(handle, extra, extra_bytes, out);
    return sizeof *handle + extra_bytes;
}

static void raw_bytes(input_t *input) {
    zl_handle_t handle;
    read_message(input->next, input->left, &handle);
    read_view(input->next, input->left);
}

static void altered_message(input_t *input) {
    char message[MAX_MESSAGE_BYTES + 8] = {0};
    zl_handle_t handle;
    uint64_t cut = take(input, 1), at = take(input, 1), flip = take(input, 1);
    size_t size_bytes = write_message(input, &stale, message);
    EXPECT_OK(read_message(message, size_bytes, &handle));
    cut %= size_bytes + 8;
    EXPECT(cut == size_bytes || read_message(message, cut, &handle) != ZL_OK);
    message[at % size_bytes] ^= (char)flip;
    EXPECT(!flip || read_message(message, size_bytes, &handle) != ZL_OK);
}

/* A view that claims any number of dimensions, in any number of bytes, under a good checksum. */
static void resealed_view(input_t *input) {
    char extra[2 * sizeof(zl_view_t)] = {0}, message[sizeof(zl_handle_t) + sizeof extra];
    zl_view_t head = {.item_bytes = 1, .ndim = (uint32_t)(take_number(input) + take(input, 1) % 12)};
    uint32_t extra_bytes = (uint32_t)(take(input, 1) % (sizeof extra / 8) * 8);
    memcpy(extra, &head, offsetof(zl_view_t, shape));
    zl_handle_t handle;
    zl_handle_write(&stale, extra, extra_bytes, message);
    EXPECT_OK(read_message(message, sizeof handle + extra_bytes, &handle));
}

static void change_fields(input_t *input, zl_handle_t *handle) {
    for (uint64_t changes = take(input, 1) % 4; changes; changes--) {
        uint64_t field = take(input, 1), amount = take_number(input);
        switch (field % 5) {
        case 0: handle->block += (uint32_t)amount; break;
        case 1: handle->pool_id += amount; break;
        case 2: handle->generation += amount; break;
        case 3: handle->ticket += (uint32_t)amount; break;
        default: handle->ticket_serial += amount;
        }
    }
}

/* A handle with a good checksum and any fields may take only the block, and end only the ticket, that it names. */
static void resealed_handle(input_t *input) {
    zl_handle_t genuine = offer_marked(pool, held, 0).handle, starts[] = {genuine, stale, stale, stale};
    uint32_t message_ticket = pool->blocks[port.queue].first, message = pool->tickets[message_ticket].block;
    const uint32_t inner_tickets[] = {message_ticket, pool->blocks[message].first};
    for (size_t i = 0; i < COUNT(inner_tickets); i++) { /* no sender names these, and no handle may end them */
        zl_name(pool, pool->tickets[inner_tickets[i]].block, &starts[2 + i]);
        starts[2 + i].ticket = inner_tickets[i];
        starts[2 + i].ticket_serial = pool->tickets[inner_tickets[i]].serial;
    }
    uint64_t choice = take(input, 1);
    zl_handle_t handle = starts[choice % COUNT(starts)];
    zl_kind_t kind = choice / 4 % 2 ? ZL_DATA : (zl_kind_t)(ZL_DATA + choice / 8 % 4);
    change_fields(input, &handle);
    char sealed[sizeof handle];
    zl_handle_write(&handle, NULL, 0, sealed);
    EXPECT_OK(read_message(sealed, sizeof sealed, &handle));

    bool used = choice / 32 % 2;
    if (used) {
        zl_retire(pool, &handle);
    } else {
        const zl_block_t *named = handle.block < pool->max_blocks ? &pool->blocks[handle.block] : NULL;
        bool exact = handle.pool_id == zl_id(pool) && handle.block > ZL_ROOT && named && named->references &&
                     named->generation == handle.generation && named->kind == kind;
        zl_status_t status = zl_claim(pool, &handle, kind);
        EXPECT(exact ? status == ZL_OK : status == ZL_EXPIRED || status == ZL_DAMAGED);
        if ((used = exact)) zl_release(pool, handle.block);
        fuzz_tally.claims += exact;
    }
    bool ended = used && handle.block == genuine.block && handle.ticket == genuine.ticket &&
                 handle.ticket_serial == genuine.ticket_serial;
    EXPECT_EQUAL(zl_references(pool, held.block), ended ? 1 : 2);
    EXPECT(zl_references(pool, queued.block) == 2 && zl_queue_length(&port) == 1);
    EXPECT(is_intact(pool, held) && is_intact(pool, queued));
    zl_retire(pool, &genuine);
    EXPECT_SOUND(pool);
}

/* Damages the magic, version, space order and file size. zl_open() checks only these, because the rest of a header
 * changes under the pool's lock. */
static void damaged_header(input_t *input) {
    zl_header_t header;
    memcpy(&header, pool->header, sizeof header);
    uint64_t choice = take(input, 1), file_bytes = zl_file_bytes(SPACE_ORDER);
    header.id = ~header.id;
    if (choice & 1) header.magic += take_number(input);
    if (choice & 2) header.version += (uint32_t)take_number(input);
    if (choice & 4) header.space_order += (uint32_t)take_number(input);
    if (choice & 8) file_bytes = (choice & 16 ? file_bytes + take_number(input) : take(input, 2)) % (64 * MIB);
    int fd = new_pool_file();
    EXPECT(write(fd, &header, sizeof header) == sizeof header && !ftruncate(fd, (off_t)file_bytes));

    bool is_pool = file_bytes >= sizeof header && header.magic == ZL_MAGIC;
    bool fits = header.space_order >= ZL_MIN_SPACE_ORDER && header.space_order < ZL_ORDERS &&
                file_bytes == zl_file_bytes(header.space_order);
    zl_pool_t *opened;
    zl_status_t status = zl_open(fd, &opened);
    EXPECT_EQUAL(status, !is_pool                              ? ZL_DAMAGED
                         : header.version != ZL_LAYOUT_VERSION ? ZL_VERSION
                         : fits                                ? ZL_OK
                                                               : ZL_DAMAGED);
    if (!status) {
        EXPECT_EQUAL(zl_id(opened), header.id);
        zl_unuse_pool(opened);
        zl_close_idle_pools();
        fuzz_tally.opens++;
    }
    EXPECT(fcntl(fd, F_GETFD) < 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes) {
    static void (*const readers[])(input_t *) = {
        raw_bytes,       altered_message, altered_message, resealed_view,
        resealed_handle, resealed_handle, resealed_handle, damaged_header,
    };
    if (!pool) set_up();
    input_t input = {data, size_bytes};
    if (size_bytes) readers[take(&input, 1) % COUNT(readers)](&input);
    return 0;
}
