/* Events. One is a position in a stream; an interprocess one is also a pair of counters in a shared file. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

enum { DISABLE_TIMING = 2, INTERPROCESS = 4 };
#define SHARED_SLOTS ((size_t)1 << 20)

typedef struct {
    uint64_t recorded, completed;
} slot_t;
struct event {
    struct event *next;
    int device;
    stream_t *stream; /* NULL until it is recorded in this process */
    uint64_t position, capture_id;
    slot_t *slot;
};

static event_t *events;
static slot_t *slots; /* slots[0].recorded counts those handed out */

static int map_slots(void) {
    if (slots) return OK;
    size_t size_bytes = SHARED_SLOTS * sizeof *slots;
    int fd = machine_open("events");
    REQUIRE(fd >= 0, OPERATING_SYSTEM);
    void *mapped = ftruncate(fd, (off_t)size_bytes) ? MAP_FAILED
                                                    : mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    REQUIRE(mapped != MAP_FAILED, OPERATING_SYSTEM);
    slots = mapped;
    return OK;
}

static event_t **event_link(const event_t *event) {
    event_t **link = &events;
    while (*link && *link != event) link = &(*link)->next;
    return link;
}

static event_t *event_add(slot_t *slot) {
    event_t *event = malloc(sizeof *event);
    *event = (event_t){.next = events, .device = current_device(), .slot = slot};
    return events = event;
}

static uint64_t load(const uint64_t *word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

static graph_t *capture_of(const event_t *event) {
    graph_t *graph = event->stream ? event->stream->capture : NULL;
    return graph && capture_id(graph) == event->capture_id ? graph : NULL;
}

#define ENTER_EVENT(event) \
    ENTER(NEEDS_CONTEXT);  \
    REQUIRE(*event_link(event), INVALID_HANDLE)

int cuEventCreate(event_t **event, unsigned flags) {
    slot_t *slot = NULL;
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags < 8, INVALID_VALUE);
    if (flags & INTERPROCESS) {
        REQUIRE(flags & DISABLE_TIMING, INVALID_VALUE);
        REQUIRE(supports(HAS_IPC_EVENTS), NOT_SUPPORTED);
        TRY(map_slots());
        uint64_t index = __atomic_add_fetch(&slots->recorded, 1, __ATOMIC_RELAXED);
        REQUIRE(index < SHARED_SLOTS, OUT_OF_MEMORY);
        slot = &slots[index];
    }
    *event = event_add(slot);
    return OK;
}

int cuEventDestroy(event_t *event) {
    ENTER_EVENT(event);
    *event_link(event) = event->next;
    free(event);
    return OK;
}

int cuEventRecord(event_t *event, stream_t *stream) {
    ENTER_EVENT(event);
    TRY(stream_resolve(&stream));
    REQUIRE(stream->device == event->device, INVALID_HANDLE);
    if (!stream->capture) {
        work_t mark = {.action = WAIT_STREAM, .other = stream}; /* takes a place in the queue and does nothing */
        if (event->slot)
            mark = (work_t){.action = WRITE_VALUE,
                            .target = &event->slot->completed,
                            .size_bytes = 8,
                            .value = __atomic_add_fetch(&event->slot->recorded, 1, __ATOMIC_ACQ_REL)};
        TRY(stream_submit(stream, mark));
    }
    event->stream = stream;
    event->position = stream->submitted;
    event->capture_id = capture_id(stream->capture);
    return OK;
}

/* A stream of the stand-in's own gathers the others. As documented, a capture under way is lost. */
int cuCtxRecordEvent(void *context, event_t *event) {
    static stream_t *gatherers[DEVICE_COUNT];
    void *current;
    ENTER_EVENT(event);
    TRY(cuCtxGetCurrent(&current));
    REQUIRE(context == current, NOT_SUPPORTED);
    stream_t **gatherer = &gatherers[current_device()];
    if (!*gatherer) TRY(cuStreamCreate(gatherer, 1));
    (*gatherer)->only_waits = true;
    for (stream_t *stream = streams; stream < streams + stream_count; stream++) {
        if (stream->device != current_device()) continue;
        if (stream->capture) return capture_invalidate(stream->capture, CAPTURE_UNSUPPORTED);
        if (stream->first && stream != *gatherer)
            TRY(stream_submit(*gatherer, (work_t){.action = WAIT_STREAM, .other = stream, .value = stream->submitted}));
    }
    return cuEventRecord(event, *gatherer);
}

static int prepare_inspection(const event_t *event) {
    if (capture_of(event)) return capture_invalidate(capture_of(event), CAPTURED_EVENT);
    return capture_forbid_unsafe_call();
}

int cuEventQuery(event_t *event) {
    ENTER_EVENT(event);
    TRY(prepare_inspection(event));
    if (event->slot) return load(&event->slot->completed) >= load(&event->slot->recorded) ? OK : NOT_READY;
    return !event->stream || event->stream->completed >= event->position ? OK : NOT_READY;
}

int cuEventSynchronize(event_t *event) {
    ENTER_EVENT(event);
    TRY(prepare_inspection(event));
    slot_t *slot = event->slot;
    uint64_t recorded = slot ? load(&slot->recorded) : 0;
    if (event->stream) TRY(stream_finish(event->stream, event->position));
    while (slot && load(&slot->completed) < recorded) gate_pause();
    return OK;
}

int cuStreamWaitEvent(stream_t *stream, event_t *event, unsigned flags) {
    ENTER_EVENT(event);
    REQUIRE(!flags, NOT_SUPPORTED);
    TRY(stream_resolve(&stream));
    if (capture_of(event)) {
        stream->capture = capture_of(event);
        return OK;
    }
    if (!event->stream && !event->slot) return OK;
    if (stream->capture) return capture_invalidate(stream->capture, CAPTURE_ISOLATION);
    if (event->slot)
        return stream_submit(stream, (work_t){.action = WAIT_VALUE,
                                              .target = &event->slot->completed,
                                              .size_bytes = 8,
                                              .value = load(&event->slot->recorded)});
    return stream_submit(stream, (work_t){.action = WAIT_STREAM, .other = event->stream, .value = event->position});
}

int cuIpcGetEventHandle(ipc_handle_t *handle, event_t *event) {
    ENTER_EVENT(event);
    REQUIRE(event->slot, INVALID_HANDLE);
    size_t index = (size_t)(event->slot - slots);
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &index, sizeof index);
    return OK;
}

int cuIpcOpenEventHandle(event_t **event, ipc_handle_t handle) {
    size_t index;
    ENTER(NEEDS_CONTEXT);
    TRY(map_slots());
    memcpy(&index, &handle, sizeof index);
    REQUIRE(index && index < SHARED_SLOTS && index <= load(&slots->recorded), INVALID_HANDLE);
    *event = event_add(&slots[index]);
    return OK;
}
