/* Writing and reading handles, and the view of an array that may follow one. */
#include "layout/layout.h"

enum { VIEW_HEAD_BYTES = offsetof(zl_view_t, shape) };

/* The checksum catches accidents, not forgery: whoever can send a pickle can run code anyway. Each step maps states one
 * to one, so a change within one word always changes the result. */
static uint64_t mix(uint64_t state, const char *bytes, size_t size_bytes) {
    for (size_t at = 0; at < size_bytes; at += 8) {
        uint64_t word = 0;
        if (size_bytes - at >= 8)
            memcpy(&word, bytes + at, 8);
        else
            memcpy(&word, bytes + at, size_bytes - at);
        state = (state ^ word) * UINT64_C(0x9e3779b97f4a7c15);
        state ^= state >> 32;
    }
    return state;
}

static uint64_t checksum_of(const zl_handle_t *handle, const void *extra) {
    return mix(mix(ZL_MAGIC, (const char *)handle, offsetof(zl_handle_t, checksum)), extra, handle->extra_bytes);
}

void zl_handle_write(const zl_handle_t *handle, const void *extra, uint32_t extra_bytes, void *out) {
    zl_handle_t sealed = *handle;
    sealed.magic = ZL_HANDLE_MAGIC;
    sealed.version = ZL_LAYOUT_VERSION;
    sealed.extra_bytes = extra_bytes;
    sealed.checksum = checksum_of(&sealed, extra);
    memcpy(out, &sealed, sizeof sealed);
    if (extra_bytes) memcpy((char *)out + sizeof sealed, extra, extra_bytes);
}

zl_status_t zl_handle_read(const void *bytes, size_t size_bytes, zl_handle_t *handle) {
    if (size_bytes < offsetof(zl_handle_t, block)) return ZL_DAMAGED;
    memcpy(handle, bytes, zl_min(size_bytes, sizeof *handle));
    if (handle->magic != ZL_HANDLE_MAGIC) return ZL_DAMAGED;
    if (handle->version != ZL_LAYOUT_VERSION) return ZL_VERSION;
    if (size_bytes < sizeof *handle || handle->extra_bytes != size_bytes - sizeof *handle) return ZL_DAMAGED;
    return handle->checksum == checksum_of(handle, (const char *)bytes + sizeof *handle) ? ZL_OK : ZL_DAMAGED;
}

size_t zl_view_bytes(const zl_view_t *view) { return VIEW_HEAD_BYTES + 2 * view->ndim * sizeof(int64_t); }

size_t zl_view_write(const zl_view_t *view, void *out) {
    size_t list_bytes = view->ndim * sizeof(int64_t);
    memcpy(out, view, VIEW_HEAD_BYTES + list_bytes);
    memcpy((char *)out + VIEW_HEAD_BYTES + list_bytes, view->strides, list_bytes);
    return zl_view_bytes(view);
}

zl_status_t zl_view_read(const void *bytes, size_t size_bytes, zl_view_t *view) {
    if (size_bytes < VIEW_HEAD_BYTES) return ZL_DAMAGED;
    memcpy(view, bytes, VIEW_HEAD_BYTES);
    size_t list_bytes = view->ndim * sizeof(int64_t);
    if (view->ndim > ZL_MAX_DIMS || size_bytes != zl_view_bytes(view)) return ZL_DAMAGED;
    memcpy(view->shape, (const char *)bytes + VIEW_HEAD_BYTES, list_bytes);
    memcpy(view->strides, (const char *)bytes + VIEW_HEAD_BYTES + list_bytes, list_bytes);
    return ZL_OK;
}

bool zl_make_contiguous(zl_view_t *view) {
    int64_t items = 1;
    for (uint32_t dim = view->ndim; dim--;) {
        view->strides[dim] = items;
        if (__builtin_mul_overflow(items, view->shape[dim], &items)) return false;
    }
    return zl_view_end_bytes(view) != UINT64_MAX;
}

uint64_t zl_view_end_bytes(const zl_view_t *view) {
    int64_t end, reach, items = 1;
    if (view->offset < 0 || !view->item_bytes || __builtin_add_overflow(view->offset, 1, &end)) return UINT64_MAX;
    for (uint32_t dim = 0; dim < view->ndim; dim++) {
        if (view->shape[dim] < 1 || view->strides[dim] < 0 || __builtin_mul_overflow(items, view->shape[dim], &items) ||
            __builtin_mul_overflow(view->shape[dim] - 1, view->strides[dim], &reach) ||
            __builtin_add_overflow(end, reach, &end))
            return UINT64_MAX;
    }
    return __builtin_mul_overflow(end, view->item_bytes, &end) ? UINT64_MAX : (uint64_t)end;
}
