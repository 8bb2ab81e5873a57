/* Work that touches memory: copies, fills, and writing or waiting for a word. */
#include <stdlib.h>
#include <string.h>

#include "standin.h"

static bool known(const void *address) { return region_at(address, ON_DEVICE | PINNED | RESERVED); }

/* As documented, pageable memory is read before the call returns, and a copy into it blocks. */
static int copy(void *target, const void *source, size_t size_bytes, stream_t *stream, bool between_peers) {
    TRY(stream_resolve(&stream));
    if (!size_bytes) return OK;
    int device = between_peers ? OWNING_DEVICE : stream->device;
    work_t work = {.action = COPY,
                   .target = target,
                   .source = source,
                   .size_bytes = size_bytes,
                   .target_known = known(target),
                   .source_known = known(source)};
    REQUIRE(target && (!work.target_known || reachable(target, size_bytes, device, READ_WRITE)), INVALID_VALUE);
    REQUIRE(source && (!work.source_known || reachable(source, size_bytes, device, READ)), INVALID_VALUE);
    if (stream->capture) return stream_submit(stream, work);
    if (!work.source_known) {
        work.source = memcpy(malloc(size_bytes), source, size_bytes);
        work.staged = true;
    }
    TRY(stream_submit(stream, work));
    return work.target_known ? OK : stream_finish(stream, stream->submitted);
}

int cuMemcpyAsync(void *target, const void *source, size_t size_bytes, stream_t *stream) {
    ENTER(NEEDS_CONTEXT);
    return copy(target, source, size_bytes, stream, false);
}

int cuMemcpyDtoDAsync(void *target, const void *source, size_t size_bytes, stream_t *stream) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(known(target) && known(source), INVALID_VALUE);
    return copy(target, source, size_bytes, stream, false);
}

int cuMemcpyHtoDAsync(void *target, const void *source, size_t size_bytes, stream_t *stream) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(known(target) && !region_at(source, ON_DEVICE), INVALID_VALUE);
    return copy(target, source, size_bytes, stream, false);
}

int cuMemcpyDtoHAsync(void *target, const void *source, size_t size_bytes, stream_t *stream) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(known(source) && !region_at(target, ON_DEVICE), INVALID_VALUE);
    return copy(target, source, size_bytes, stream, false);
}

int cuMemcpyPeerAsync(void *target, void *to, const void *source, void *from, size_t size_bytes, stream_t *stream) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(to && from, INVALID_CONTEXT);
    REQUIRE(region_at(target, ON_DEVICE) && region_at(source, ON_DEVICE), INVALID_VALUE);
    return copy(target, source, size_bytes, stream, true);
}

/* Between two device addresses even this form does not block the host. */
int cuMemcpy(void *target, const void *source, size_t size_bytes) {
    ENTER(NEEDS_CONTEXT);
    TRY(capture_forbid_unsafe_call());
    TRY(copy(target, source, size_bytes, NULL, false));
    return region_at(target, ON_DEVICE) && region_at(source, ON_DEVICE) ? OK : cuStreamSynchronize(NULL);
}

static int submit_on_target(stream_t *stream, work_t work) {
    TRY(stream_resolve(&stream));
    int access = work.action == WAIT_VALUE ? READ : READ_WRITE;
    REQUIRE(reachable(work.target, work.size_bytes, stream->device, access), INVALID_VALUE);
    work.target_known = true;
    return stream_submit(stream, work);
}

int cuMemsetD8Async(void *target, unsigned char byte, size_t size_bytes, stream_t *stream) {
    ENTER(NEEDS_CONTEXT);
    return submit_on_target(stream,
                            (work_t){.action = FILL, .target = target, .size_bytes = size_bytes, .value = byte});
}

static int on_word(action_t action, stream_t *stream, void *word, size_t size_bytes, uint64_t value, unsigned flags) {
    REQUIRE(size_bytes == 4 || supports(HAS_STREAM_MEMORY_OPS), NOT_SUPPORTED);
    REQUIRE((uintptr_t)word % size_bytes == 0 && flags <= (action == WAIT_VALUE ? 3u : 1u), INVALID_VALUE);
    return submit_on_target(
        stream, (work_t){.action = action, .target = word, .size_bytes = size_bytes, .value = value, .compare = flags});
}

int cuStreamWriteValue32(stream_t *stream, void *word, uint32_t value, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    return on_word(WRITE_VALUE, stream, word, 4, value, flags);
}

int cuStreamWriteValue64(stream_t *stream, void *word, uint64_t value, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    return on_word(WRITE_VALUE, stream, word, 8, value, flags);
}

int cuStreamWaitValue32(stream_t *stream, void *word, uint32_t value, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    return on_word(WAIT_VALUE, stream, word, 4, value, flags);
}

int cuStreamWaitValue64(stream_t *stream, void *word, uint64_t value, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    return on_word(WAIT_VALUE, stream, word, 8, value, flags);
}
