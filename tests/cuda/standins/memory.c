/* This process's addresses: virtual memory management, plain allocations, their IPC, and pinned host memory. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

enum { TYPE_PINNED = 1, LOCATION_DEVICE = 1, HANDLE_POSIX_FD = 1, REGISTER_READ_ONLY = 8 };
enum { HAS_RDMA_WITH_VMM = 110, POINTER_IS_RDMA_CAPABLE = 15 };
/* What cuMemCreate notes in the file position of an allocation, where every importer finds it. */
enum { NOTE_RDMA = 2, NOTE_SECOND_ORDINAL = 4 };
typedef struct {
    int type, id;
} location_t;
typedef struct {
    int type, handle_types;
    location_t location;
    void *win32;
    unsigned char compression, rdma_capable, unused[6];
} properties_t;
typedef struct {
    location_t location;
    int flags;
} access_t;
typedef struct handle {
    struct handle *next;
    uint64_t id;
    int fd;
    extent_t extent;
} handle_t;
typedef struct {
    region_t region;
    bool rdma_capable;
} noted_region_t; /* every region is one of these */
typedef struct {
    int pid, fd;
    extent_t extent;
} exported_t;
_Static_assert(sizeof(exported_t) <= sizeof(ipc_handle_t), "must fit CUipcMemHandle");

#define UNBACKED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

static region_t *regions;
static handle_t *handles;

static region_t *region_overlapping(const void *address, size_t size_bytes, int kinds) {
    const char *start = address;
    for (region_t *r = regions; r; r = r->next)
        if ((r->kind & kinds) && start < r->start + r->size_bytes && r->start < start + size_bytes) return r;
    return NULL;
}

region_t *region_at(const void *address, int kinds) { return region_overlapping(address, 1, kinds); }

static region_t *region_starting(const void *address, int kinds) {
    region_t *region = region_at(address, kinds);
    return region && region->start == address ? region : NULL;
}

static region_t *region_add(kind_t kind, void *start, size_t size_bytes, int device, int access) {
    noted_region_t *noted = malloc(sizeof *noted);
    noted->region = (region_t){regions, kind, start, size_bytes, device, -1, {access, access}};
    noted->rdma_capable = kind & (ALLOCATED | IPC_OPENED);
    return regions = &noted->region;
}

static void region_remove(region_t *region) {
    region_t **link = &regions;
    while (*link != region) link = &(*link)->next;
    *link = region->next;
    if (region->fd >= 0) close(region->fd);
    free(region);
}

bool reachable(const void *address, size_t size_bytes, int device, int access) {
    for (const char *at = address, *end = at + size_bytes; at < end;) {
        region_t *region = region_at(at, ON_DEVICE | PINNED);
        if (!region || (region->access[device == OWNING_DEVICE ? region->device : device] & access) != access)
            return false;
        at = region->start + region->size_bytes;
        /* Only mappings join up: two registrations side by side do not make one. */
        if (at < end && region->kind != MAPPED) return false;
    }
    return true;
}

/* The stand-in's own descriptors must not keep device memory alive in a child. Exported ones do, as they really do. */
void memory_after_fork(void) {
    for (; handles; handles = handles->next) close(handles->fd);
    for (; regions; regions = regions->next)
        if (regions->fd >= 0) close(regions->fd);
}

static handle_t **handle_link(uint64_t id) {
    handle_t **link = &handles;
    while (*link && (*link)->id != id) link = &(*link)->next;
    return link;
}

static int handle_adopt(int fd, uint64_t *id) {
    static uint64_t last_id;
    extent_t extent;
    REQUIRE(fd >= 0, OPERATING_SYSTEM);
    int status = physical_describe(fd, &extent);
    if (!status && ordinal_of(extent.board) < 0) status = INVALID_DEVICE;
    if (status) {
        close(fd);
        return status;
    }
    handle_t *handle = malloc(sizeof *handle);
    *handle = (handle_t){handles, *id = ++last_id, fd, extent};
    handles = handle;
    return OK;
}

static bool has_note(const handle_t *handle, int note) { return lseek(handle->fd, 0, SEEK_CUR) & note; }

static int check_properties(const properties_t *properties) {
    REQUIRE(supports(HAS_VMM), NOT_SUPPORTED);
    REQUIRE(properties->type == TYPE_PINNED && properties->location.type == LOCATION_DEVICE, INVALID_VALUE);
    REQUIRE(valid_device(properties->location.id), INVALID_DEVICE);
    REQUIRE(!properties->handle_types || (properties->handle_types == HANDLE_POSIX_FD && supports(HAS_POSIX_FD)),
            NOT_SUPPORTED);
    REQUIRE(!properties->rdma_capable || supports(HAS_RDMA_WITH_VMM), INVALID_DEVICE);
    return OK;
}

static bool granular(size_t size_bytes) { return size_bytes && size_bytes % GRANULARITY_BYTES == 0; }

static char *reserve_aligned(size_t size_bytes, size_t alignment) {
    char *raw =
        size_bytes < SIZE_MAX - alignment ? mmap(NULL, size_bytes + alignment, PROT_NONE, UNBACKED, -1, 0) : MAP_FAILED;
    if (raw == MAP_FAILED) return NULL;
    size_t lead = -(uintptr_t)raw & (alignment - 1);
    if (lead) munmap(raw, lead);
    munmap(raw + lead + size_bytes, alignment - lead);
    return raw + lead;
}

static int map_extent(void *address, int fd, extent_t extent, int protection) {
    void *mapped = mmap(address, extent.size_bytes, protection, MAP_SHARED | MAP_FIXED, fd, (off_t)extent.offset);
    return mapped == MAP_FAILED || madvise(address, extent.size_bytes, MADV_DONTFORK) ? OPERATING_SYSTEM : OK;
}

int cuMemGetAllocationGranularity(size_t *granularity, const properties_t *properties, int option) {
    ENTER(NEEDS_INIT);
    REQUIRE(option == 0 || option == 1, INVALID_VALUE);
    TRY(check_properties(properties));
    *granularity = GRANULARITY_BYTES;
    return OK;
}

int cuMemGetInfo(size_t *free_bytes, size_t *total) {
    size_t used_bytes;
    ENTER(NEEDS_CONTEXT);
    TRY(physical_used_bytes(board_of(current_device()), &used_bytes));
    *total = total_bytes();
    *free_bytes = used_bytes < *total ? *total - used_bytes : 0;
    return OK;
}

int cuMemCreate(uint64_t *id, size_t size_bytes, const properties_t *properties, unsigned long long flags) {
    int fd;
    ENTER(NEEDS_CONTEXT);
    TRY(check_properties(properties));
    REQUIRE(granular(size_bytes) && !flags, INVALID_VALUE);
    TRY(physical_allocate(board_of(properties->location.id), size_bytes, properties->handle_types, &fd));
    lseek(fd, (properties->rdma_capable ? NOTE_RDMA : 0) | (properties->location.id ? NOTE_SECOND_ORDINAL : 0),
          SEEK_CUR);
    return handle_adopt(fd, id);
}

int cuMemRelease(uint64_t id) {
    ENTER(NEEDS_CONTEXT);
    handle_t **link = handle_link(id), *handle = *link;
    REQUIRE(handle, INVALID_VALUE);
    *link = handle->next;
    close(handle->fd);
    free(handle);
    return OK;
}

/* The descriptor is inheritable: the header does not promise otherwise. */
int cuMemExportToShareableHandle(int *fd, uint64_t id, int type, unsigned long long flags) {
    ENTER(NEEDS_CONTEXT);
    handle_t *handle = *handle_link(id);
    REQUIRE(handle && handle->extent.exportable && type == HANDLE_POSIX_FD && !flags, INVALID_VALUE);
    return (*fd = dup(handle->fd)) < 0 ? OPERATING_SYSTEM : OK;
}

int cuMemImportFromShareableHandle(uint64_t *id, void *fd, int type) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(type == HANDLE_POSIX_FD && supports(HAS_VMM) && supports(HAS_POSIX_FD), NOT_SUPPORTED);
    return handle_adopt(fcntl((int)(intptr_t)fd, F_DUPFD_CLOEXEC, 0), id);
}

/* The header does not say whose number an imported handle gives for its device. With CUDA_STANDIN_EXPORTERS_ORDINAL set
 * it is the exporter's, and otherwise this process's. */
int cuMemGetAllocationPropertiesFromHandle(properties_t *properties, uint64_t id) {
    ENTER(NEEDS_CONTEXT);
    handle_t *handle = *handle_link(id);
    REQUIRE(handle, INVALID_VALUE);
    *properties = (properties_t){.type = TYPE_PINNED,
                                 .handle_types = handle->extent.exportable,
                                 .location = {LOCATION_DEVICE, ordinal_of(handle->extent.board)},
                                 .rdma_capable = has_note(handle, NOTE_RDMA)};
    if (getenv("CUDA_STANDIN_EXPORTERS_ORDINAL")) properties->location.id = has_note(handle, NOTE_SECOND_ORDINAL);
    return OK;
}

int cuPointerGetAttribute(void *value, int attribute, void *address) {
    ENTER(NEEDS_CONTEXT);
    noted_region_t *noted = (noted_region_t *)region_at(address, ON_DEVICE);
    REQUIRE(noted && attribute == POINTER_IS_RDMA_CAPABLE, INVALID_VALUE);
    *(bool *)value = noted->rdma_capable;
    return OK;
}

/* The hint is never honoured, which the contract allows. */
int cuMemAddressReserve(void **address, size_t size_bytes, size_t alignment, void *hint, unsigned long long flags) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(supports(HAS_VMM), NOT_SUPPORTED);
    REQUIRE(granular(size_bytes) && !(alignment & (alignment - 1)) && !flags, INVALID_VALUE);
    REQUIRE((uintptr_t)hint % GRANULARITY_BYTES == 0, INVALID_VALUE);
    *address = reserve_aligned(size_bytes, alignment > GRANULARITY_BYTES ? alignment : GRANULARITY_BYTES);
    REQUIRE(*address, OUT_OF_MEMORY);
    region_add(RESERVED, *address, size_bytes, 0, 0);
    return OK;
}

int cuMemAddressFree(void *address, size_t size_bytes) {
    ENTER(NEEDS_CONTEXT);
    region_t *region = region_starting(address, RESERVED);
    REQUIRE(region && region->size_bytes == size_bytes, INVALID_VALUE);
    REQUIRE(!region_overlapping(address, size_bytes, MAPPED), INVALID_VALUE);
    munmap(address, size_bytes);
    region_remove(region);
    return OK;
}

int cuMemMap(char *address, size_t size_bytes, size_t offset, uint64_t id, unsigned long long flags) {
    ENTER(NEEDS_CONTEXT);
    handle_t *handle = *handle_link(id);
    region_t *reserved = region_at(address, RESERVED);
    REQUIRE(handle && !flags && granular(size_bytes) && granular((uintptr_t)address), INVALID_VALUE);
    REQUIRE(!offset && size_bytes == handle->extent.size_bytes, NOT_SUPPORTED);
    REQUIRE(reserved && address + size_bytes <= reserved->start + reserved->size_bytes, INVALID_VALUE);
    REQUIRE(!region_overlapping(address, size_bytes, MAPPED), INVALID_VALUE);
    TRY(map_extent(address, handle->fd, handle->extent, PROT_NONE));
    region_t *region = region_add(MAPPED, address, size_bytes, ordinal_of(handle->extent.board), 0);
    ((noted_region_t *)region)->rdma_capable = has_note(handle, NOTE_RDMA);
    return OK;
}

static bool whole_mappings(char *address, size_t size_bytes) {
    char *at = address;
    for (region_t *r; at < address + size_bytes && (r = region_starting(at, MAPPED));) at += r->size_bytes;
    return size_bytes && at == address + size_bytes;
}

/* Does not wait for queued work, which then faults. */
int cuMemUnmap(char *address, size_t size_bytes) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(whole_mappings(address, size_bytes), INVALID_VALUE);
    REQUIRE(mmap(address, size_bytes, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0) != MAP_FAILED, OPERATING_SYSTEM);
    for (region_t *region; (region = region_overlapping(address, size_bytes, MAPPED));) region_remove(region);
    return OK;
}

int cuMemSetAccess(char *address, size_t size_bytes, const access_t *grants, size_t count) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(count && whole_mappings(address, size_bytes), INVALID_VALUE);
    for (region_t *region = regions; region; region = region->next) {
        if (region->kind != MAPPED || region->start < address || region->start >= address + size_bytes) continue;
        for (const access_t *grant = grants; grant < grants + count; grant++) {
            int device = grant->location.id;
            REQUIRE(grant->location.type == LOCATION_DEVICE, INVALID_VALUE);
            REQUIRE(!grant->flags || grant->flags == READ || grant->flags == READ_WRITE, INVALID_VALUE);
            REQUIRE(valid_device(device), INVALID_DEVICE);
            REQUIRE(device == region->device || peers_connected(), PEER_ACCESS_UNSUPPORTED);
            region->access[device] = grant->flags;
        }
        /* The access flags have the values of PROT_READ and PROT_WRITE. */
        REQUIRE(!mprotect(region->start, region->size_bytes, region->access[0] | region->access[1]), OPERATING_SYSTEM);
    }
    return OK;
}

int cuMemGetAccess(unsigned long long *flags, const location_t *location, void *address) {
    ENTER(NEEDS_CONTEXT);
    region_t *region = region_at(address, MAPPED);
    REQUIRE(region && location->type == LOCATION_DEVICE && valid_device(location->id), INVALID_VALUE);
    *flags = (unsigned long long)region->access[location->id];
    return OK;
}

static int map_plainly(kind_t kind, int fd, void **address) {
    extent_t extent;
    int status = physical_describe(fd, &extent);
    if (!status && ordinal_of(extent.board) < 0) status = INVALID_DEVICE;
    if (!status && !(*address = reserve_aligned(extent.size_bytes, GRANULARITY_BYTES))) status = OUT_OF_MEMORY;
    if (!status) status = map_extent(*address, fd, extent, PROT_READ | PROT_WRITE);
    if (status)
        close(fd);
    else
        region_add(kind, *address, extent.size_bytes, ordinal_of(extent.board), READ_WRITE)->fd = fd;
    return status;
}

static int unmap_when_idle(void *address, kind_t kind) {
    TRY(capture_forbid_unsafe_call());
    TRY(device_finish(current_device()));
    region_t *region = region_starting(address, kind);
    REQUIRE(region, INVALID_VALUE);
    munmap(address, region->size_bytes);
    region_remove(region);
    return OK;
}

int cuMemAlloc(void **address, size_t size_bytes) {
    int fd;
    ENTER(NEEDS_CONTEXT);
    REQUIRE(size_bytes, INVALID_VALUE);
    TRY(capture_forbid_unsafe_call());
    size_bytes += -size_bytes & (GRANULARITY_BYTES - 1);
    TRY(physical_allocate(board_of(current_device()), size_bytes, false, &fd));
    return map_plainly(ALLOCATED, fd, address);
}

int cuMemFree(void *address) {
    ENTER(NEEDS_CONTEXT);
    return unmap_when_idle(address, ALLOCATED);
}

int cuIpcGetMemHandle(ipc_handle_t *handle, void *address) {
    ENTER(NEEDS_CONTEXT);
    region_t *region = region_at(address, ALLOCATED);
    REQUIRE(region, INVALID_VALUE);
    exported_t exported;
    memset(&exported, 0, sizeof exported); /* torch compares handles byte by byte, padding included */
    extent_t extent;
    TRY(physical_describe(region->fd, &extent));
    exported.pid = getpid();
    exported.fd = region->fd;
    exported.extent.board = extent.board;
    exported.extent.offset = extent.offset;
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &exported, sizeof exported);
    return OK;
}

/* The opened memory holds no lock, so it is not kept from reuse once the exporter frees it or dies. */
int cuIpcOpenMemHandle(void **address, ipc_handle_t handle, unsigned flags) {
    exported_t exported;
    char path[64];
    ENTER(NEEDS_CONTEXT);
    memcpy(&exported, &handle, sizeof exported);
    REQUIRE(flags <= 1, INVALID_VALUE);
    REQUIRE(exported.pid != getpid(), INVALID_CONTEXT);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", exported.pid, exported.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    REQUIRE(fd >= 0, INVALID_HANDLE);
    lseek(fd, (off_t)exported.extent.offset, SEEK_SET);
    return map_plainly(IPC_OPENED, fd, address);
}

int cuIpcCloseMemHandle(void *address) {
    ENTER(NEEDS_CONTEXT);
    return unmap_when_idle(address, IPC_OPENED);
}

int cuMemHostAlloc(void **address, size_t size_bytes, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(size_bytes && flags < 8, INVALID_VALUE);
    TRY(capture_forbid_unsafe_call());
    *address = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, UNBACKED, -1, 0);
    REQUIRE(*address != MAP_FAILED, OUT_OF_MEMORY);
    region_add(HOST_ALLOCATED, *address, size_bytes, current_device(), READ_WRITE);
    return OK;
}

int cuMemFreeHost(void *address) {
    ENTER(NEEDS_CONTEXT);
    return unmap_when_idle(address, HOST_ALLOCATED);
}

int cuMemHostRegister(void *address, size_t size_bytes, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    bool read_only = flags & REGISTER_READ_ONLY;
    size_t lead = (uintptr_t)address % (size_t)getpagesize();
    REQUIRE(supports(HAS_HOST_REGISTER) && (!read_only || supports(HAS_READ_ONLY_REGISTER)), NOT_SUPPORTED);
    REQUIRE(size_bytes && size_bytes < (size_t)512 << 30 && flags < 16, INVALID_VALUE);
    REQUIRE(!msync((char *)address - lead, size_bytes + lead, MS_ASYNC), INVALID_VALUE); /* fails on a gap */
    REQUIRE(!region_overlapping(address, size_bytes, ON_DEVICE | RESERVED), INVALID_VALUE);
    REQUIRE(!region_overlapping(address, size_bytes, PINNED), ALREADY_REGISTERED);
    TRY(capture_forbid_unsafe_call());
    madvise((char *)address - lead, size_bytes + lead, MADV_DONTFORK); /* nothing promises that a child keeps it */
    region_add(REGISTERED, address, size_bytes, current_device(), read_only ? READ : READ_WRITE);
    return OK;
}

int cuMemHostUnregister(void *address) {
    ENTER(NEEDS_CONTEXT);
    region_t *region = region_starting(address, REGISTERED);
    REQUIRE(region, NOT_REGISTERED);
    TRY(capture_forbid_unsafe_call());
    region_remove(region);
    return OK;
}

int cuMemHostGetDevicePointer(void **device_address, void *address, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(!flags && region_at(address, PINNED), INVALID_VALUE);
    *device_address = address;
    return OK;
}

/* Counts handles for kinds == 0, and otherwise regions. */
long standin_resources(int kinds) {
    long count = 0;
    LOCK();
    for (handle_t *handle = handles; handle && !kinds; handle = handle->next) count++;
    for (region_t *region = regions; region; region = region->next) count += (region->kind & kinds) != 0;
    return count;
}
