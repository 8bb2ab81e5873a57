/* The parts of the DLPack 1.x ABI that we use. */
#ifndef ZL_DLPACK_H
#define ZL_DLPACK_H

#include <stdint.h>

enum { DL_MAJOR_VERSION = 1, DL_CPU = 1, DL_UINT = 1 };

typedef struct dl_dtype {
    uint8_t code, bits;
    uint16_t lanes;
} dl_dtype_t;

typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_id, ndim;
    dl_dtype_t dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor_t;

typedef struct dl_managed {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_managed *);
    uint64_t flags;
    dl_tensor_t tensor;
} dl_managed_t;

/* What the capsule in `Tensor.__dlpack_c_exchange_api__` points at. On failure a call sets a Python error. */
typedef struct dl_exchange {
    uint32_t major, minor;
    void *older, *allocate, *export_managed;
    int (*import_managed)(dl_managed_t *tensor, void **object);
    int (*borrow)(void *object, dl_tensor_t *tensor);
} dl_exchange_t;

#endif
