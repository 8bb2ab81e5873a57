/* layout_probe
 *
 * Prints the parts of the shared layout that are computed rather than declared. test_c_layout.py takes a fingerprint of
 * the output, so what it prints for a given layout must stay the same, on every architecture. */
#include <inttypes.h>

#include "layout/layout.h"

static void print_bytes(const char *name, const void *bytes, size_t size_bytes) {
    printf("%s ", name);
    for (size_t at = 0; at < size_bytes; at++) printf("%02x", ((const unsigned char *)bytes)[at]);
    printf("\n");
}

/* Gives each byte a value of its own, so that two fields cannot change places unseen. */
static void fill(void *bytes, size_t size_bytes) {
    for (size_t at = 0; at < size_bytes; at++) ((unsigned char *)bytes)[at] = (unsigned char)(at + 1);
}

static void print_sections(void) {
    for (unsigned order = ZL_MIN_SPACE_ORDER; order < ZL_ORDERS; order++) {
        zl_geometry_t geometry = zl_geometry(order);
        print_bytes("sections", &geometry, sizeof geometry);
    }
}

static void print_size_classes(void) {
    for (unsigned size_class = 0; size_class < ZL_CLASSES; size_class++)
        printf("class %" PRIu32 " %" PRIx64 "\n", zl_class_bytes(size_class), zl_class_slots(size_class));
    for (uint32_t size_bytes = 1; size_bytes <= ZL_SMALL_BYTES; size_bytes++)
        if (size_bytes == 1 || zl_class_of(size_bytes) != zl_class_of(size_bytes - 1))
            printf("from %" PRIu32 " class %u\n", size_bytes, zl_class_of(size_bytes));
}

static void print_handles(void) {
    zl_handle_t handle;
    zl_view_t view;
    char extra[sizeof view], sealed[sizeof handle + sizeof view];
    fill(&handle, sizeof handle);
    fill(&view, sizeof view);
    for (view.ndim = 0; view.ndim <= ZL_MAX_DIMS; view.ndim++) {
        /* Cutting some short shows how the checksum treats a last partial word. */
        uint32_t extra_bytes = (uint32_t)zl_view_write(&view, extra) - view.ndim % 3;
        zl_handle_write(&handle, extra, extra_bytes, sealed);
        print_bytes("handle", sealed, sizeof handle + extra_bytes);
    }
}

int main(void) {
    printf("version=%d\n", ZL_LAYOUT_VERSION);
    /* The one struct with a field from the C library, whose size is not ours to choose. */
    printf("header %zu %zu\n", sizeof(zl_header_t), offsetof(zl_header_t, free_blocks));
    print_sections();
    print_size_classes();
    print_handles();
    return 0;
}
