/* What the parts of the two stand-in libraries share.
 *
 * Types and constants are spelled out by value, so that building needs no CUDA toolkit.
 * One lock guards all state. Every entry point takes it through ENTER, and only a wait lets go of it. */
#ifndef STANDIN_H
#define STANDIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DEVICE_COUNT 2
#define GRANULARITY_BYTES ((size_t)2 << 20)
#define DRIVER_VERSION 13000

/* The driver and the runtime give these the same numbers. */
enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_UNMATCHED = 903,
    CAPTURE_ISOLATION = 905,
    CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
};

enum {
    HAS_HOST_REGISTER = 99,
    HAS_VMM = 102,
    HAS_POSIX_FD = 103,
    HAS_READ_ONLY_REGISTER = 113,
    HAS_STREAM_MEMORY_OPS = 122,
    HAS_IPC_EVENTS = 125
};

typedef struct {
    unsigned char bytes[64];
} ipc_handle_t;
typedef struct stream stream_t;
typedef struct event event_t;
typedef struct graph graph_t;

#define TRY(call)                      \
    do {                               \
        int failure_ = (call);         \
        if (failure_) return failure_; \
    } while (0)
#define REQUIRE(condition, code)         \
    do {                                 \
        if (!(condition)) return (code); \
    } while (0)

/* gate.c */
typedef enum { NEEDS_NOTHING, NEEDS_INIT, NEEDS_CONTEXT } needs_t;
int gate_enter(const char *call, needs_t needs); /* takes the lock whatever it returns */
void gate_leave(int *unused);
void gate_pause(void); /* lets other threads in for a moment */
#define ENTER_AS(call, needs)                                                    \
    int entered_ __attribute__((cleanup(gate_leave))) = gate_enter(call, needs); \
    if (entered_) return entered_
#define ENTER(needs) ENTER_AS(__func__, needs)
#define LOCK() int entered_ __attribute__((cleanup(gate_leave), unused)) = gate_enter(NULL, NEEDS_NOTHING)
extern bool initialised, forked;
extern int sticky_error;
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status);

/* devices.c. An ordinal is this process's name for a device; a board is the machine's. */
int current_device(void); /* -1 without a context */
bool valid_device(int ordinal);
int board_of(int ordinal);
int ordinal_of(int board); /* -1 if hidden */
bool supports(int attribute);
bool peers_connected(void);
size_t total_bytes(void);
int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuDeviceGetName(char *name, int length, int device);
int cuDeviceGetUuid(unsigned char *uuid, int device);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuDeviceCanAccessPeer(int *can, int device, int peer);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxGetCurrent(void **context);
int cuCtxSetCurrent(void *context);

/* physical.c */
typedef struct {
    int board;
    bool exportable;
    size_t offset, size_bytes;
} extent_t;
int machine_open(const char *name);
int physical_allocate(int board, size_t size_bytes, bool exportable, int *fd);
int physical_describe(int fd, extent_t *extent);
int physical_used_bytes(int board, size_t *used_bytes);

/* memory.c */
typedef enum { RESERVED = 1, MAPPED = 2, ALLOCATED = 4, IPC_OPENED = 8, REGISTERED = 16, HOST_ALLOCATED = 32 } kind_t;
#define ON_DEVICE (MAPPED | ALLOCATED | IPC_OPENED)
#define PINNED (REGISTERED | HOST_ALLOCATED)
typedef struct region {
    struct region *next;
    kind_t kind;
    char *start;
    size_t size_bytes;
    int device, fd;
    int access[DEVICE_COUNT]; /* CUmemAccess_flags, by ordinal */
} region_t;
enum { READ = 1, READ_WRITE = 3, OWNING_DEVICE = -1 };
region_t *region_at(const void *address, int kinds);
bool reachable(const void *address, size_t size_bytes, int device, int access);
void memory_after_fork(void);
int cuMemGetInfo(size_t *free_bytes, size_t *total);
int cuMemAlloc(void **address, size_t size_bytes);
int cuMemFree(void *address);
int cuMemHostAlloc(void **address, size_t size_bytes, unsigned flags);
int cuMemFreeHost(void *address);
int cuMemHostRegister(void *address, size_t size_bytes, unsigned flags);
int cuMemHostUnregister(void *address);
int cuIpcGetMemHandle(ipc_handle_t *handle, void *address);
int cuIpcOpenMemHandle(void **address, ipc_handle_t handle, unsigned flags);
int cuIpcCloseMemHandle(void *address);

/* streams.c */
typedef enum { COPY, FILL, WRITE_VALUE, WAIT_VALUE, WAIT_STREAM } action_t;
typedef struct work {
    struct work *next;
    action_t action;
    void *target;
    const void *source;
    size_t size_bytes;
    uint64_t value;   /* the byte, the word, or the position in `other` */
    unsigned compare; /* CUstreamWaitValue_flags */
    stream_t *other;
    bool staged;                     /* `source` is a private copy of pageable memory */
    bool target_known, source_known; /* the driver knew the address when the work was queued */
} work_t;
/* Invariant: submitted - completed is the length of the queue. */
struct stream {
    bool open, blocking, held;
    bool only_waits; /* it gathers the other streams for an event, so no hold applies to it */
    int device;
    uint64_t submitted, completed;
    work_t *first, *last;
    graph_t *capture;
};
#define MAX_STREAMS 4096
extern stream_t streams[MAX_STREAMS];
extern int stream_count;
int stream_resolve(stream_t **stream);
int stream_submit(stream_t *stream, work_t work);
int stream_finish(stream_t *stream, uint64_t position);
int device_finish(int device);
void streams_release(void);
int cuStreamCreate(stream_t **stream, unsigned flags);
int cuStreamDestroy(stream_t *stream);
int cuStreamQuery(stream_t *stream);
int cuStreamSynchronize(stream_t *stream);
int cuCtxSynchronize(void);

/* transfers.c */
int cuMemcpy(void *target, const void *source, size_t size_bytes);
int cuMemcpyAsync(void *target, const void *source, size_t size_bytes, stream_t *stream);
int cuMemcpyPeerAsync(void *target, void *to, const void *source, void *from, size_t size_bytes, stream_t *stream);
int cuMemsetD8Async(void *target, unsigned char byte, size_t size_bytes, stream_t *stream);

/* events.c */
int cuEventCreate(event_t **event, unsigned flags);
int cuEventDestroy(event_t *event);
int cuEventRecord(event_t *event, stream_t *stream);
int cuEventQuery(event_t *event);
int cuEventSynchronize(event_t *event);
int cuStreamWaitEvent(stream_t *stream, event_t *event, unsigned flags);
int cuIpcGetEventHandle(ipc_handle_t *handle, event_t *event);
int cuIpcOpenEventHandle(event_t **event, ipc_handle_t handle);

/* capture.c */
int capture_append(graph_t *graph, work_t work);
int capture_invalidate(graph_t *graph, int code);
int capture_forbid_unsafe_call(void);
uint64_t capture_id(const graph_t *graph);
int cuStreamBeginCapture(stream_t *stream, int mode);
int cuStreamEndCapture(stream_t *stream, graph_t **graph);
int cuStreamIsCapturing(stream_t *stream, int *status);
int cuThreadExchangeStreamCaptureMode(int *mode);
int cuGraphGetNodes(graph_t *graph, void **nodes, size_t *count);
int cuGraphInstantiateWithFlags(graph_t **executable, graph_t *graph, unsigned long long flags);
int cuGraphLaunch(graph_t *executable, stream_t *stream);
int cuGraphDestroy(graph_t *graph);

#endif
