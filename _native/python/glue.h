/* The calls that Python makes for each tensor or message.
 *
 * Offers: the types and functions of zerolink_mp/_native.pyi, which module.c adds to the module that cffi has made.
 * Needs: channels, device and sync; CPython's stable ABI; DLPack; and the hooks and torch methods listed below.
 * Locking: all but the DLPack deleter and each zl_turn_t runs with the GIL. Nothing calls Python with a pool's lock.
 *
 * These calls are written by hand rather than bound by cffi, because
 * - a lease must become an object in the call that takes it, or a KeyboardInterrupt could lose it, and
 * - cffi drops the GIL around every call, which costs more than the call.
 *
 * The files are listed from the bottom up: each uses only those before it. Unless noted, a result of NULL or -1 comes
 * with a Python exception. */
#ifndef ZL_GLUE_H
#define ZL_GLUE_H

#include <Python.h>

#include "channels/channels.h"
#include "device/device.h"
#include "sync/sync.h"

/* The parts of the DLPack 1.x ABI that we use. */
enum { DL_MAJOR_VERSION = 1, DL_EXCHANGE_MINOR_VERSION = 2, DL_CPU = 1, DL_UINT = 1 };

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
    const struct dl_exchange *older;
    void *allocate, *export_managed;
    int (*import_managed)(dl_managed_t *tensor, void **object);
    int (*borrow)(void *object, dl_tensor_t *tensor);
} dl_exchange_t;

/* Hooks: the objects that the Python package hands to bind(). Rare and slow work is done by calling them. */
#define ZL_HOOKS(X)                                                                                                    \
    X(home), X(grow), X(join), X(error), X(tracer), X(tensor_type), X(tensor_base), X(storage_base), X(swap), X(view), \
        X(pool_unusual), X(use_count), X(from_weak), X(free_weak), X(reducers), X(tensor_reducer), X(loads),           \
        X(empty_error), X(full_error), X(allocate_pinned), X(pin), X(lock_wait)
#define ZL_POINTER(name) *name
extern struct zl_hooks {
    PyObject ZL_HOOKS(ZL_POINTER);
} zl_hooks;

#define ZL_CALL(...) PyObject_CallFunctionObjArgs(__VA_ARGS__, NULL)
#define ZL_FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL, NULL

/* zl_count() without its atomic add. The GIL excludes this process's other threads, and no other process writes a
 * member's counters. Processes that are not enrolled share member 0's, so they still need it. */
static inline void zl_count_with_gil(zl_pool_t *pool, unsigned counter, uint64_t amount) {
    if (!ZL_OBSERVED) return;
    uint32_t member = atomic_load_explicit(&pool->member, memory_order_relaxed);
    _Atomic uint64_t *count = &pool->members[member].counters[counter];
    if (member)
        atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + amount, memory_order_relaxed);
    else
        zl_count(pool, counter, amount);
}

/* calls.c */
void *zl_raise(zl_status_t status, zl_pool_t *pool); /* returns NULL */
void zl_keep_reason(void); /* takes the present exception, for zl_raise() to raise when it is given ZL_GAVE_UP */
bool zl_expect_arguments(Py_ssize_t given, Py_ssize_t expected);
int zl_take_truth(PyObject *result); /* these two consume `result`, and give -1 for NULL */
int64_t zl_take_integer(PyObject *result);

/* A profiler may bind the hook `tracer`. tracer(phase) starts a phase, and returns a function to call at its end. That
 * function is told whether to count the phase: an attempt that is then made again another way does not count. */
PyObject *zl_trace_begin(const char *phase);
void zl_trace_end(PyObject *end, bool took_place);
#define ZL_TRACE_BEGIN(phase) (ZL_OBSERVED && zl_hooks.tracer ? zl_trace_begin(phase) : NULL)
#define ZL_TRACED(phase, ...)                   \
    do {                                        \
        PyObject *end_ = ZL_TRACE_BEGIN(phase); \
        __VA_ARGS__;                            \
        if (end_) zl_trace_end(end_, true);     \
    } while (0)

/* patience.c. Any call that takes a pool's lock may drop the GIL and run Python code before it has the lock. */
typedef struct zl_patience {
    double seconds;  /* how long this thread may wait for the lock */
    PyObject *error; /* the type to raise after that, or NULL to wait for good */
} zl_patience_t;
extern _Thread_local zl_patience_t zl_patience;
extern _Thread_local bool zl_without_python; /* this thread must not take the GIL, and gives up after a short wait */
int zl_install_patience(PyObject *module);

/* questions.c. ZL_ASK() reads a property, or calls a method with no arguments: torch's own, and never an override. */
#define ZL_TENSOR_QUESTIONS(X) X(dtype) X(is_neg) X(requires_grad) X(storage_offset) X(untyped_storage) X(_use_count)
#define ZL_STORAGE_QUESTIONS(X) X(data_ptr) X(is_shared) X(nbytes) X(resizable) X(_cdata) X(_weak_ref)
typedef struct zl_question {
    const char *name;
    PyObject **owner, *descriptor;
    descrgetfunc get;     /* of a property */
    PyCFunction function; /* of a method, for objects of `type` */
    PyObject *type;
} zl_question_t;
#define ZL_QUESTION(name) zl_question_t name;
extern struct zl_questions {
    ZL_TENSOR_QUESTIONS(ZL_QUESTION) ZL_STORAGE_QUESTIONS(ZL_QUESTION)
} zl_questions;
#define ZL_ASK(object, name) zl_ask(&zl_questions.name, object)
PyObject *zl_ask(zl_question_t *question, PyObject *object);
PyObject *zl_call_one(PyObject *function, PyObject *argument);
PyObject *zl_call_on_address(PyObject *function, uintptr_t address);

/* fields.c. These take exactly a torch.Tensor, and raise nothing. They give NULL, false or -1 unless the probe has
 * found the fields and the tensor is an ordinary one on the host. */
typedef struct zl_storage_fields { /* the start of a c10::StorageImpl */
    void *methods;
    uint32_t users, weak_users;
    char *data;
    void (*deleter)(void *);
    void *context;
    uint64_t device, size_bytes;
} zl_storage_fields_t;
int zl_install_fields(PyObject *module);
bool zl_knows_fields(void);
zl_storage_fields_t *zl_storage_fields(PyObject *tensor);
int zl_read_fields(PyObject *tensor,
                   zl_view_t *view);     /* fills in all but the dtype, and gives torch's number for that */
bool zl_is_last_owner(PyObject *tensor); /* its Python object alone has its memory, which is from torch's allocator */

/* capsules.c */
int zl_install_capsules(PyObject *module);

/* lease.c. A Lease object is one lease on a block and one use of its pool. */
typedef struct zl_lease {
    PyObject_HEAD
    zl_pool_t *pool;
    char *address;
    uint64_t size_bytes;
    uint32_t block, slab;
    int ordinal;       /* of the GPU, once locate() has given a device block its address */
    PyObject *streams; /* from then on, the set of streams that may have work on it; otherwise NULL */
} zl_lease_t;

extern PyTypeObject *zl_lease_type;
int zl_install_leases(PyObject *module);
zl_pool_t *zl_home(void);                      /* the pool from which this process allocates */
zl_pool_t *zl_mapped_pool(uint64_t id);        /* takes a use; NULL, with no exception, if it is not mapped */
zl_pool_t *zl_pool_from(PyObject *address);    /* a Lease's `pool`, or 0 for the home pool */
bool zl_is_sole_user(const zl_lease_t *lease); /* nothing has the block but this lease and one storage */
zl_lease_t *zl_as_lease(PyObject *object);
zl_lease_t *zl_lease_adopt(zl_pool_t *pool, uint32_t block); /* takes over a lease, also when it fails */
zl_lease_t *zl_lease_allocate(zl_pool_t *pool, uint64_t size_bytes, zl_kind_t kind);
zl_lease_t *zl_lease_claim(const char *bytes, size_t size_bytes, zl_kind_t kind);
void zl_copy_without_gil(void *to, const void *from, size_t size_bytes);

/* births.c. A birth is a lease that belongs to a library's allocator. Only the last call needs the GIL. */
enum { ZL_LEAST_BIRTH_BYTES = 4096 };
typedef struct zl_birth {
    zl_pool_t *pool;
    uint32_t block;
} zl_birth_t;
int zl_install_births(PyObject *module);
void *zl_give_birth(size_t size_bytes); /* NULL, with no exception, if the memory is to be private */
/* These two take an address that the caller has from an allocator, and give NULL or false for private memory. */
const zl_birth_t *zl_birth_at(const void *address);
bool zl_end_birth(void *address);
int zl_lease_born_at(const void *address, zl_lease_t **lease); /* *lease is NULL for private memory */

/* torch_allocator.c */
int zl_install_torch_allocator(PyObject *module);
const void *zl_born_memory(uintptr_t storage); /* NULL unless that C++ storage owns a birth */

/* numpy_allocator.c */
int zl_install_numpy_allocator(PyObject *module);

/* identity.c */
int zl_install_identities(PyObject *module);
int zl_lease_of(PyObject *storage, zl_lease_t **lease); /* *lease is NULL for a storage outside the pool */
PyObject *zl_known_storage(const zl_lease_t *lease);    /* the storage that this process has over the block, or None */
/* Makes `storage` the block's storage in this process, unless it has one already. Returns whichever it has then. */
PyObject *zl_introduce(zl_lease_t *lease, PyObject *storage);
/* The same two for a host storage that needs no Python object. The first misses one that was born in the pool and never
 * sent. The second takes one that nobody else has seen, and gives 0 if the block has another already. */
int zl_lease_of_fields(const zl_storage_fields_t *storage, zl_lease_t **lease);
int zl_introduce_fields(zl_lease_t *lease, zl_storage_fields_t *storage);

/* device.c */
extern int zl_dlpack_gpu;
int zl_install_devices(PyObject *module);
/* Unless it returns false, takes over a lease on the block, a use of the pool and a reference to `storage`. */
bool zl_defer_release(zl_pool_t *pool, uint32_t block, PyObject *storage, int ordinal);

/* resizing.c */
int zl_install_resizing(PyObject *module);
int zl_make_resizable(PyObject *storage, bool on_gpu); /* does nothing if the probe has not found out how */
void zl_make_fields_resizable(zl_storage_fields_t *storage);

/* storage.c */
extern const dl_exchange_t *zl_exchange;
int zl_install_storages(PyObject *module);
/* `old_buffers` is a list to keep the storage's old memory, or NULL. A storage that is pooled already stays. */
zl_lease_t *zl_move(PyObject *storage, PyObject *old_buffers, zl_pool_t *pool);
zl_lease_t *zl_copy_of(PyObject *storage, zl_pool_t *pool);
zl_lease_t *zl_copy_of_memory(const void *memory, uint64_t size_bytes, zl_pool_t *pool);
bool zl_is_exported(const zl_storage_fields_t *storage); /* it may be over a block, and is no lazy clone */
PyObject *zl_storage_over(zl_lease_t *lease);
/* A blank is a host tensor with no memory yet. A reader that has to wait makes one like its last, so that it need not
 * make the next when that has come. Nothing else can find a blank, not even the garbage collector. */
typedef struct zl_blank {
    PyObject *tensor; /* NULL for none. It stays so if the probe has not found torch's fields */
    bool was_used;
    zl_storage_fields_t *storage;
    zl_view_t view;
} zl_blank_t;
#define ZL_BLANK(name)                                       \
    zl_blank_t name __attribute__((cleanup(zl_drop_blank))); \
    name.tensor = NULL, name.was_used = false
int zl_make_blank(zl_blank_t *blank, const zl_view_t *view, unsigned dlpack_code);
void zl_drop_blank(zl_blank_t *blank);
/* Gives a block its storage by making a tensor with this view of it. None if the block has a storage here already. */
PyObject *zl_first_tensor_over(zl_lease_t *lease, const zl_view_t *view, unsigned dlpack_code, zl_blank_t *blank);

/* tensor.c */
int zl_install_tensors(PyObject *module);
/* These two give 1, or 0 for a tensor that is not plain. `temporary` says that the caller has the last reference to the
 * tensor object, so the program cannot see it again. */
int zl_read_view(PyObject *tensor, zl_view_t *view, const char **first_item); /* `first_item` may be NULL */
/* `pool` is where the tensor should be, or NULL if any will do. It may have to stay in another. */
int zl_pool_tensor(PyObject *tensor, const zl_view_t *view, bool temporary, zl_pool_t *pool, zl_lease_t **lease);
PyObject *zl_tensor_over(zl_lease_t *lease, const zl_view_t *view);
int zl_expect_tensor(zl_blank_t *blank, const zl_view_t *view);
PyObject *zl_rebuild(const char *bytes, size_t size_bytes, zl_blank_t *blank); /* `blank` may be NULL */

/* stack.c */
int zl_install_stacking(PyObject *module);

/* plain.c */
enum { ZL_PLAIN_TENSORS = ZL_MAIL_BLOCKS, ZL_PLAIN_TREE_BYTES = 8192 };
typedef struct zl_plain_tensor {
    PyObject *object;
    zl_lease_t *lease;
    bool temporary;
    zl_view_t view;
} zl_plain_tensor_t;

typedef struct zl_plain {
    bool is_tensor;
    size_t count, tree_bytes;
    zl_plain_tensor_t tensors[ZL_PLAIN_TENSORS];
    char tree[ZL_PLAIN_TREE_BYTES];
} zl_plain_t;

/* 1 if the item is plain and its tensors are now in `pool`, or 0. Clear afterwards, whatever the result. */
int zl_plain_read(zl_plain_t *plain, PyObject *item, bool temporary, zl_pool_t *pool);
size_t zl_plain_bytes(const zl_plain_t *plain);
void zl_plain_write(zl_plain_t *plain, char *to, zl_mail_t *mail); /* gives the mail a lease on each tensor */
void zl_plain_clear(zl_plain_t *plain);

/* channel.c */
int zl_install_channels(PyObject *module);
bool zl_gather(zl_pool_t *pool, PyObject *parts, zl_mail_t *mail, uint64_t most_short_bytes);
zl_port_t *zl_port_of(PyObject *channel);
typedef struct zl_numbered {
    uint64_t number;     /* goes after the pickle */
    uint64_t size_bytes; /* set to that of the message and its tensors */
} zl_numbered_t;
/* Gives True, or False for an item that is not plain. `numbered` may be NULL, and must be for a bare tensor. */
PyObject *zl_put_plain(PyObject *channel, PyObject *item, bool temporary, PyObject *timeout, zl_numbered_t *numbered);

/* tasks.c */
int zl_install_tasks(PyObject *module);

/* pipe.c */
int zl_install_pipes(PyObject *module);

/* spells.c. A turn sleeps for at most `sleep_ns`, and says whether the wait is over. It must not call Python. With
 * `suspicious` it also looks for a death that would keep the wait from ever ending. */
typedef bool zl_turn_t(void *subject, uint64_t sleep_ns, bool suspicious);
int zl_wait_in_spells(zl_turn_t *turn, void *subject, double seconds); /* 1, or 0 if the time ran out */
bool zl_read_timeout(PyObject *timeout, double *seconds);              /* None is infinity */
/* Puts the arguments of a METH_FASTCALL call into `found`, in the order of `names`, which ends with NULL. */
bool zl_read_arguments(PyObject *const *args, Py_ssize_t count, PyObject *keywords, const char *const *names,
                       PyObject **found);
zl_sync_t *zl_sync_of(PyObject *lease);
int zl_add_type(PyObject *module, PyType_Spec *spec);
#define ZL_KEYWORDS(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL | METH_KEYWORDS

/* semlock.c */
int zl_install_semlocks(PyObject *module);

/* waits.c */
int zl_install_waits(PyObject *module);

#endif
