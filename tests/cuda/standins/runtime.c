/* The CUDA runtime calls that torch makes, for LD_PRELOAD, over the stand-in driver's streams and memory.
 *
 * NVIDIA's runtime cannot be used, because it needs the driver's undocumented export tables. It stays loaded beneath
 * this library and supplies the error strings. Kernels cannot run, so a launch fails instead of leaving wrong data. */
#include <stdlib.h>

#include "standin.h"

typedef struct {
    int type, device;
    void *device_pointer, *host_pointer;
    long reserved[8];
} pointer_attributes_t;
typedef struct {
    unsigned x, y, z;
} dim3_t;

/* The fields that torch reads, at their places in CUDA 13's cudaDeviceProp. */
typedef struct {
    char name[256];
    unsigned char uuid[16], unread0[16];
    size_t total_bytes, unread1;
    int unread2, warp_size, unread3[2], threads_per_block, block_limits[3], grid_limits[3], unread4[3];
    int major, minor, unread5[4], multiprocessors, unread6[54], threads_per_multiprocessor, unread7[100];
} properties_t;
_Static_assert(sizeof(properties_t) == 1008 && offsetof(properties_t, major) == 360 &&
                   offsetof(properties_t, threads_per_multiprocessor) == 604,
               "not the layout of CUDA 13");

static _Thread_local int last_error;

static int remember(int status) {
    if (status && status != NOT_READY) last_error = status;
    return status;
}

static int primary_context(int device, void **context) {
    static void *contexts[DEVICE_COUNT];
    TRY(cuInit(0));
    REQUIRE(valid_device(device), INVALID_DEVICE);
    if (!contexts[device]) TRY(cuDevicePrimaryCtxRetain(&contexts[device], device));
    *context = contexts[device];
    return OK;
}

static int bind_device(int device) {
    void *context;
    TRY(primary_context(device, &context));
    return cuCtxSetCurrent(context);
}

static int prepare(needs_t needs) {
    if (needs != NEEDS_NOTHING) TRY(cuInit(0));
    return needs == NEEDS_CONTEXT && current_device() < 0 ? bind_device(0) : OK;
}

/* Defines a call that is counted, takes injected errors, initialises what it needs, and remembers its failure. */
#define CALL(name, needs, parameters, expression)                                           \
    int name parameters {                                                                   \
        int status __attribute__((cleanup(gate_leave))) = gate_enter(#name, NEEDS_NOTHING); \
        if (!status) status = prepare(NEEDS_##needs);                                       \
        return remember(status ? status : (expression));                                    \
    }

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int status = last_error;
    last_error = OK;
    return status;
}

static int get_properties(properties_t *properties, int device) {
    *properties = (properties_t){.total_bytes = total_bytes(),
                                 .warp_size = 32,
                                 .threads_per_block = 1024,
                                 .block_limits = {1024, 1024, 64},
                                 .grid_limits = {INT32_MAX, 65535, 65535},
                                 .major = 9,
                                 .multiprocessors = 1,
                                 .threads_per_multiprocessor = 2048};
    TRY(cuDeviceGetName(properties->name, sizeof properties->name, device));
    return cuDeviceGetUuid(properties->uuid, device);
}

CALL(cudaDriverGetVersion, NOTHING, (int *version), (*version = DRIVER_VERSION, OK))
CALL(cudaRuntimeGetVersion, NOTHING, (int *version), (*version = DRIVER_VERSION, OK))
CALL(cudaGetDriverEntryPointByVersion, NOTHING,
     (const char *name, void **function, int version, uint64_t flags, int *found),
     cuGetProcAddress_v2(name, function, version, flags, found))
CALL(cudaGetDeviceCount, INIT, (int *count), cuDeviceGetCount(count))
CALL(cudaGetDevice, INIT, (int *device), (*device = current_device() < 0 ? 0 : current_device(), OK))
CALL(cudaSetDevice, INIT, (int device), bind_device(device))
CALL(cudaGetDeviceProperties, INIT, (properties_t *properties, int device), get_properties(properties, device))
CALL(cudaDeviceGetAttribute, INIT, (int *value, int attribute, int device),
     cuDeviceGetAttribute(value, attribute, device))
CALL(cudaDeviceCanAccessPeer, INIT, (int *can, int device, int peer), cuDeviceCanAccessPeer(can, device, peer))
CALL(cudaDeviceEnablePeerAccess, CONTEXT, (int peer, unsigned flags), peers_connected() ? OK : PEER_ACCESS_UNSUPPORTED)
CALL(cudaDeviceSynchronize, CONTEXT, (void), cuCtxSynchronize())

static int get_pointer_attributes(pointer_attributes_t *attributes, void *address) {
    enum { UNREGISTERED, HOST, DEVICE };
    region_t *region = region_at(address, ON_DEVICE | PINNED);
    if (!region)
        *attributes = (pointer_attributes_t){UNREGISTERED, -2, NULL, address, {0}};
    else if (region->kind & PINNED)
        *attributes = (pointer_attributes_t){HOST, region->device, address, address, {0}};
    else
        *attributes = (pointer_attributes_t){DEVICE, region->device, address, NULL, {0}};
    return OK;
}

static int copy_between_peers(void *target, int to, const void *source, int from, size_t size_bytes, stream_t *stream) {
    void *target_context, *source_context;
    TRY(primary_context(to, &target_context));
    TRY(primary_context(from, &source_context));
    return cuMemcpyPeerAsync(target, target_context, source, source_context, size_bytes, stream);
}

CALL(cudaMemGetInfo, CONTEXT, (size_t *free_bytes, size_t *total), cuMemGetInfo(free_bytes, total))
CALL(cudaMalloc, CONTEXT, (void **address, size_t size), size ? cuMemAlloc(address, size) : (*address = NULL, OK))
CALL(cudaFree, CONTEXT, (void *address), address ? cuMemFree(address) : OK)
CALL(cudaHostAlloc, CONTEXT, (void **address, size_t size, unsigned flags),
     size ? cuMemHostAlloc(address, size, flags) : (*address = NULL, OK))
CALL(cudaFreeHost, CONTEXT, (void *address), address ? cuMemFreeHost(address) : OK)
CALL(cudaHostRegister, CONTEXT, (void *address, size_t size, unsigned flags), cuMemHostRegister(address, size, flags))
CALL(cudaHostUnregister, CONTEXT, (void *address), cuMemHostUnregister(address))
CALL(cudaPointerGetAttributes, INIT, (pointer_attributes_t *out, void *address), get_pointer_attributes(out, address))
CALL(cudaMemcpy, CONTEXT, (void *target, const void *source, size_t size, int kind), cuMemcpy(target, source, size))
CALL(cudaMemcpyAsync, CONTEXT, (void *target, const void *source, size_t size, int kind, stream_t *stream),
     cuMemcpyAsync(target, source, size, stream))
CALL(cudaMemcpyPeerAsync, CONTEXT, (void *target, int to, const void *source, int from, size_t size, stream_t *stream),
     copy_between_peers(target, to, source, from, size, stream))
CALL(cudaMemset, CONTEXT, (void *target, int byte, size_t size), cuMemsetD8Async(target, byte, size, NULL))
CALL(cudaMemsetAsync, CONTEXT, (void *target, int byte, size_t size, stream_t *stream),
     cuMemsetD8Async(target, byte, size, stream))

CALL(cudaIpcGetMemHandle, CONTEXT, (ipc_handle_t *handle, void *address), cuIpcGetMemHandle(handle, address))
CALL(cudaIpcOpenMemHandle, CONTEXT, (void **address, ipc_handle_t handle, unsigned flags),
     cuIpcOpenMemHandle(address, handle, flags))
CALL(cudaIpcCloseMemHandle, CONTEXT, (void *address), cuIpcCloseMemHandle(address))
CALL(cudaIpcGetEventHandle, CONTEXT, (ipc_handle_t *handle, event_t *event), cuIpcGetEventHandle(handle, event))
CALL(cudaIpcOpenEventHandle, CONTEXT, (event_t **event, ipc_handle_t handle), cuIpcOpenEventHandle(event, handle))

CALL(cudaDeviceGetStreamPriorityRange, CONTEXT, (int *least, int *greatest), (*least = 0, *greatest = -3, OK))
CALL(cudaStreamCreate, CONTEXT, (stream_t **stream), cuStreamCreate(stream, 0))
CALL(cudaStreamCreateWithFlags, CONTEXT, (stream_t **stream, unsigned flags), cuStreamCreate(stream, flags))
CALL(cudaStreamCreateWithPriority, CONTEXT, (stream_t **stream, unsigned flags, int priority),
     cuStreamCreate(stream, flags))
CALL(cudaStreamDestroy, CONTEXT, (stream_t *stream), cuStreamDestroy(stream))
CALL(cudaStreamQuery, CONTEXT, (stream_t *stream), cuStreamQuery(stream))
CALL(cudaStreamSynchronize, CONTEXT, (stream_t *stream), cuStreamSynchronize(stream))
CALL(cudaStreamWaitEvent, CONTEXT, (stream_t *stream, event_t *event, unsigned flags),
     cuStreamWaitEvent(stream, event, flags))

CALL(cudaEventCreate, CONTEXT, (event_t **event), cuEventCreate(event, 0))
CALL(cudaEventCreateWithFlags, CONTEXT, (event_t **event, unsigned flags), cuEventCreate(event, flags))
CALL(cudaEventDestroy, CONTEXT, (event_t *event), cuEventDestroy(event))
CALL(cudaEventRecord, CONTEXT, (event_t *event, stream_t *stream), cuEventRecord(event, stream))
CALL(cudaEventRecordWithFlags, CONTEXT, (event_t *event, stream_t *stream, unsigned flags),
     flags ? NOT_SUPPORTED : cuEventRecord(event, stream))
CALL(cudaEventQuery, CONTEXT, (event_t *event), cuEventQuery(event))
CALL(cudaEventSynchronize, CONTEXT, (event_t *event), cuEventSynchronize(event))

static int get_capture_info(stream_t *stream, int *status, uint64_t *id, graph_t **graph, size_t *dependency_count) {
    TRY(cuStreamIsCapturing(stream, status));
    TRY(stream_resolve(&stream));
    if (id) *id = capture_id(stream->capture);
    if (graph) *graph = stream->capture;
    if (dependency_count) *dependency_count = 0;
    return OK;
}

CALL(cudaThreadExchangeStreamCaptureMode, NOTHING, (int *mode), cuThreadExchangeStreamCaptureMode(mode))
CALL(cudaStreamBeginCapture, CONTEXT, (stream_t *stream, int mode), cuStreamBeginCapture(stream, mode))
CALL(cudaStreamEndCapture, CONTEXT, (stream_t *stream, graph_t **graph), cuStreamEndCapture(stream, graph))
CALL(cudaStreamIsCapturing, CONTEXT, (stream_t *stream, int *state), cuStreamIsCapturing(stream, state))
CALL(cudaStreamGetCaptureInfo, CONTEXT,
     (stream_t *stream, int *state, uint64_t *id, graph_t **graph, void *dependencies, void *edges, size_t *count),
     get_capture_info(stream, state, id, graph, count))
CALL(cudaGraphGetNodes, CONTEXT, (graph_t *graph, void **nodes, size_t *count), cuGraphGetNodes(graph, nodes, count))
CALL(cudaGraphInstantiateWithFlags, CONTEXT, (graph_t **executable, graph_t *graph, unsigned long long flags),
     cuGraphInstantiateWithFlags(executable, graph, flags))
CALL(cudaGraphLaunch, CONTEXT, (graph_t *executable, stream_t *stream), cuGraphLaunch(executable, stream))
CALL(cudaGraphDestroy, CONTEXT, (graph_t *graph), cuGraphDestroy(graph))
CALL(cudaGraphExecDestroy, CONTEXT, (graph_t *executable), cuGraphDestroy(executable))

static int launch(void) { return getenv("CUDA_STANDIN_SKIP_KERNELS") ? OK : NOT_SUPPORTED; }

/* These three must succeed, or the generated code skips the launch and nobody sees an error. */
CALL(__cudaPushCallConfiguration, NOTHING, (dim3_t grid, dim3_t block, size_t shared_bytes, void *stream), OK)
CALL(__cudaPopCallConfiguration, NOTHING, (dim3_t *grid, dim3_t *block, size_t *shared_bytes, void *stream), OK)
CALL(__cudaGetKernel, NOTHING, (void **kernel, void *function), (*kernel = function, OK))
CALL(__cudaLaunchKernel, NOTHING, (void), launch())
CALL(cudaLaunchKernel, NOTHING, (void), launch())
CALL(cudaLaunchKernelExC, NOTHING, (void), launch())
