/* Two devices, their properties and their primary contexts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

#define MAX_CONTEXT_DEPTH 32

typedef struct {
    int board, retained;
} device_t; /* its address is the primary context */

static device_t devices[DEVICE_COUNT];
static int visible_count;
static _Thread_local device_t *stack[MAX_CONTEXT_DEPTH];
static _Thread_local int stack_depth;

int current_device(void) {
    return stack_depth && stack[stack_depth - 1]->retained ? (int)(stack[stack_depth - 1] - devices) : -1;
}

bool valid_device(int ordinal) { return ordinal >= 0 && ordinal < visible_count; }
int board_of(int ordinal) { return devices[ordinal].board; }

int ordinal_of(int board) {
    for (int i = 0; i < visible_count; i++)
        if (devices[i].board == board) return i;
    return -1;
}

bool supports(int attribute) {
    const char *lacking = getenv("CUDA_STANDIN_LACKS");
    for (char *end; lacking && *lacking; lacking = *end ? end + 1 : end)
        if (strtol(lacking, &end, 10) == attribute) return false;
    return true;
}

bool peers_connected(void) {
    const char *setting = getenv("CUDA_STANDIN_PEER_ACCESS");
    return !setting || strcmp(setting, "0");
}

size_t total_bytes(void) {
    const char *setting = getenv("CUDA_STANDIN_MEMORY_BYTES");
    return setting ? strtoull(setting, NULL, 10) : (size_t)1 << 30;
}

static int board_named(const char *name, size_t length) {
    static const char *const uuids[] = {"GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0",
                                        "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"};
    for (int board = 0; board < DEVICE_COUNT; board++)
        if ((length == 1 && *name == '0' + board) || (length >= 6 && !strncmp(name, uuids[board], length)))
            return board;
    return -1;
}

int cuInit(unsigned flags) {
    ENTER(NEEDS_NOTHING);
    REQUIRE(!flags, INVALID_VALUE);
    REQUIRE(!forked, NOT_INITIALIZED);
    if (initialised) return OK;
    const char *names = getenv("CUDA_VISIBLE_DEVICES");
    /* As with the real driver, the list ends at the first entry that names no device. */
    for (names = names ? names : "0,1"; *names;) {
        size_t length = strcspn(names, ",");
        int board = board_named(names, length);
        if (board < 0 || ordinal_of(board) >= 0) break;
        devices[visible_count++].board = board;
        names += length + (names[length] == ',');
    }
    initialised = visible_count > 0;
    return initialised ? OK : NO_DEVICE;
}

#define ENTER_DEVICE(device) \
    ENTER(NEEDS_INIT);       \
    REQUIRE(valid_device(device), INVALID_DEVICE)

int cuDriverGetVersion(int *version) {
    ENTER(NEEDS_NOTHING);
    *version = DRIVER_VERSION;
    return OK;
}

int cuDeviceGetCount(int *count) {
    ENTER(NEEDS_INIT);
    *count = visible_count;
    return OK;
}

int cuDeviceGet(int *device, int ordinal) {
    ENTER_DEVICE(ordinal);
    *device = ordinal;
    return OK;
}

int cuDeviceGetName(char *name, int length, int device) {
    ENTER_DEVICE(device);
    snprintf(name, (size_t)length, "Stand-in GPU %d", board_of(device));
    return OK;
}

int cuDeviceGetUuid(unsigned char *uuid, int device) {
    ENTER_DEVICE(device);
    memset(uuid, 0xa0 + board_of(device), 16);
    return OK;
}

int cuDeviceTotalMem(size_t *size_bytes, int device) {
    ENTER_DEVICE(device);
    *size_bytes = total_bytes();
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { UNIFIED_ADDRESSING = 41, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, HOST_POINTER_IS_DEVICE_POINTER = 91 };
    enum { HAS_RDMA_WITH_VMM = 110, HAS_RDMA = 116 };
    ENTER_DEVICE(device);
    switch (attribute) {
    case CAPABILITY_MAJOR: *value = 9; return OK;
    case CAPABILITY_MINOR: *value = 0; return OK;
    case UNIFIED_ADDRESSING:
    case HOST_POINTER_IS_DEVICE_POINTER: *value = 1; return OK;
    case HAS_HOST_REGISTER:
    case HAS_VMM:
    case HAS_POSIX_FD:
    case HAS_RDMA_WITH_VMM:
    case HAS_RDMA:
    case HAS_READ_ONLY_REGISTER:
    case HAS_STREAM_MEMORY_OPS:
    case HAS_IPC_EVENTS: *value = supports(attribute); return OK;
    default: return INVALID_VALUE;
    }
}

int cuDeviceCanAccessPeer(int *can, int device, int peer) {
    ENTER_DEVICE(device);
    REQUIRE(valid_device(peer), INVALID_DEVICE);
    *can = device != peer && peers_connected();
    return OK;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    ENTER_DEVICE(device);
    devices[device].retained++;
    *context = &devices[device];
    return OK;
}

int cuDevicePrimaryCtxRelease(int device) {
    ENTER_DEVICE(device);
    REQUIRE(devices[device].retained, INVALID_CONTEXT);
    devices[device].retained--;
    return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    ENTER_DEVICE(device);
    *flags = 0;
    *active = devices[device].retained > 0;
    return OK;
}

static bool live_context(const void *context) {
    for (int i = 0; i < visible_count; i++)
        if (context == &devices[i]) return devices[i].retained;
    return false;
}

int cuCtxGetCurrent(void **context) {
    ENTER(NEEDS_INIT);
    *context = stack_depth ? stack[stack_depth - 1] : NULL;
    return OK;
}

int cuCtxSetCurrent(void *context) {
    ENTER(NEEDS_INIT);
    REQUIRE(!context || live_context(context), INVALID_CONTEXT);
    if (stack_depth) stack_depth--;
    if (context) stack[stack_depth++] = context;
    return OK;
}

int cuCtxPushCurrent(void *context) {
    ENTER(NEEDS_INIT);
    REQUIRE(live_context(context), INVALID_CONTEXT);
    REQUIRE(stack_depth < MAX_CONTEXT_DEPTH, OUT_OF_MEMORY);
    stack[stack_depth++] = context;
    return OK;
}

int cuCtxPopCurrent(void **context) {
    ENTER(NEEDS_INIT);
    REQUIRE(stack_depth, INVALID_CONTEXT);
    stack_depth--;
    if (context) *context = stack[stack_depth];
    return OK;
}

int cuCtxGetDevice(int *device) {
    ENTER(NEEDS_CONTEXT);
    *device = current_device();
    return OK;
}
