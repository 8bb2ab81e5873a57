/* Stream capture and graphs. A graph is its work in the order of capture, with the addresses it had then. */
#include <pthread.h>
#include <stdlib.h>

#include "standin.h"

enum { MODE_GLOBAL, MODE_THREAD_LOCAL, MODE_RELAXED };
enum { STATUS_NONE, STATUS_ACTIVE, STATUS_INVALIDATED };

struct graph {
    uint64_t id;
    int mode, references;
    bool invalidated;
    pthread_t thread;
    stream_t *origin;
    work_t *work;
    size_t length;
};

static _Thread_local int thread_mode = MODE_GLOBAL;

uint64_t capture_id(const graph_t *graph) { return graph ? graph->id : 0; }

int capture_append(graph_t *graph, work_t work) {
    REQUIRE(!graph->invalidated, CAPTURE_INVALIDATED);
    graph->work = realloc(graph->work, (graph->length + 1) * sizeof work);
    graph->work[graph->length++] = work;
    return OK;
}

int capture_invalidate(graph_t *graph, int code) {
    graph->invalidated = true;
    return code;
}

/* The rule given for cuThreadExchangeStreamCaptureMode. */
int capture_forbid_unsafe_call(void) {
    for (int i = 0; i < stream_count && thread_mode != MODE_RELAXED; i++) {
        graph_t *graph = streams[i].capture;
        if (!graph) continue;
        bool forbidden = pthread_equal(graph->thread, pthread_self())
                             ? graph->mode != MODE_RELAXED
                             : graph->mode == MODE_GLOBAL && thread_mode == MODE_GLOBAL;
        if (forbidden) return capture_invalidate(graph, CAPTURE_UNSUPPORTED);
    }
    return OK;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    ENTER(NEEDS_NOTHING);
    REQUIRE(*mode >= MODE_GLOBAL && *mode <= MODE_RELAXED, INVALID_VALUE);
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return OK;
}

int cuStreamBeginCapture(stream_t *stream, int mode) {
    static uint64_t last_id;
    ENTER(NEEDS_CONTEXT);
    TRY(stream_resolve(&stream));
    REQUIRE(stream >= streams + DEVICE_COUNT, CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    stream->capture = malloc(sizeof *stream->capture);
    *stream->capture =
        (graph_t){.id = ++last_id, .mode = mode, .references = 1, .thread = pthread_self(), .origin = stream};
    return OK;
}

int cuStreamEndCapture(stream_t *stream, graph_t **graph) {
    ENTER(NEEDS_CONTEXT);
    TRY(stream_resolve(&stream));
    graph_t *captured = stream->capture;
    REQUIRE(captured, ILLEGAL_STATE);
    REQUIRE(captured->origin == stream, CAPTURE_UNMATCHED);
    for (int i = 0; i < stream_count; i++)
        if (streams[i].capture == captured) streams[i].capture = NULL;
    *graph = captured->invalidated ? NULL : captured;
    if (*graph) return OK;
    cuGraphDestroy(captured);
    return CAPTURE_INVALIDATED;
}

int cuStreamIsCapturing(stream_t *stream, int *status) {
    ENTER(NEEDS_CONTEXT);
    TRY(stream_resolve(&stream));
    for (int i = 0; i < stream_count && stream < streams + DEVICE_COUNT; i++)
        REQUIRE(!(streams[i].capture && streams[i].blocking && streams[i].device == stream->device), CAPTURE_IMPLICIT);
    *status = !stream->capture ? STATUS_NONE : stream->capture->invalidated ? STATUS_INVALIDATED : STATUS_ACTIVE;
    return OK;
}

int cuGraphGetNodes(graph_t *graph, void **nodes, size_t *count) {
    ENTER(NEEDS_INIT);
    REQUIRE(graph, INVALID_VALUE);
    REQUIRE(!nodes, NOT_SUPPORTED);
    *count = graph->length;
    return OK;
}

int cuGraphInstantiateWithFlags(graph_t **executable, graph_t *graph, unsigned long long flags) {
    (void)flags;
    ENTER(NEEDS_CONTEXT);
    REQUIRE(graph, INVALID_VALUE);
    graph->references++;
    *executable = graph;
    return OK;
}

int cuGraphLaunch(graph_t *executable, stream_t *stream) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(executable, INVALID_VALUE);
    TRY(stream_resolve(&stream));
    for (size_t i = 0; i < executable->length; i++) TRY(stream_submit(stream, executable->work[i]));
    return OK;
}

int cuGraphDestroy(graph_t *graph) {
    ENTER(NEEDS_INIT);
    REQUIRE(graph, INVALID_VALUE);
    if (--graph->references) return OK;
    free(graph->work);
    free(graph);
    return OK;
}

int cuGraphExecDestroy(graph_t *executable) {
    ENTER(NEEDS_INIT);
    return cuGraphDestroy(executable);
}
