/* Pickling a plain item: a small tree of tuples, lists and dicts, whose leaves are None, bools, numbers, short strings
 * and plain tensors. The result is an ordinary pickle, written without a Pickler.
 *
 * The pickle first rebuilds the tensors and puts them in its memo, and the tree only refers to them by index. So the
 * tree is walked before any tensor is copied, without running Python or dropping the GIL, and no other thread can
 * change it meanwhile. */
#include "python/glue.h"

enum { MAX_DEPTH = 16, MAX_SHARED = 64 };

/* Opcodes, as in the pickle module. */
#define PROTO_4 "\x80\x04"
#define MEMOIZE "\x94"
#define TUPLE1 "\x85"

typedef struct walk {
    zl_plain_t *plain;
    PyObject *shared[MAX_SHARED]; /* containers that might come again */
    size_t shared_count;
} walk_t;

static bool emit(zl_plain_t *plain, const void *bytes, size_t size_bytes) {
    if (size_bytes > sizeof plain->tree - plain->tree_bytes) return false;
    memcpy(plain->tree + plain->tree_bytes, bytes, size_bytes);
    plain->tree_bytes += size_bytes;
    return true;
}

static bool emit_text(zl_plain_t *plain, const char *opcode, const char *text, Py_ssize_t size_bytes) {
    uint32_t length = (uint32_t)size_bytes;
    return emit(plain, opcode, 1) && emit(plain, &length, 4) && emit(plain, text, (size_t)size_bytes);
}

static bool emit_tensor(zl_plain_t *plain, PyObject *tensor, bool temporary) {
    size_t index = Py_REFCNT(tensor) > 1 ? 0 : plain->count;
    while (index < plain->count && plain->tensors[index].object != tensor) index++;
    if (index == ZL_PLAIN_TENSORS) return false;
    if (index == plain->count) {
        zl_plain_tensor_t *entry = &plain->tensors[plain->count++];
        entry->object = Py_NewRef(tensor);
        entry->temporary = temporary;
        entry->lease = NULL;
    }
    return emit(plain, (char[]){'h', (char)(index + 1)}, 2);
}

/* A container that comes twice must arrive as one object, which is left to the real Pickler. */
static bool is_first_visit(walk_t *walk, PyObject *container) {
    if (Py_REFCNT(container) == 1) return true;
    for (size_t i = 0; i < walk->shared_count; i++)
        if (walk->shared[i] == container) return false;
    if (walk->shared_count == MAX_SHARED) return false;
    walk->shared[walk->shared_count++] = container;
    return true;
}

static bool emit_object(walk_t *walk, PyObject *object, bool temporary, int depth);

static bool emit_container(walk_t *walk, PyObject *container, bool temporary, int depth) {
    bool dict = PyDict_CheckExact(container), tuple = PyTuple_CheckExact(container);
    if (!dict && !tuple && !PyList_CheckExact(container)) return false;
    if (depth == MAX_DEPTH || !is_first_visit(walk, container) || !emit(walk->plain, "(", 1)) return false;
    PyObject *key, *item;
    for (Py_ssize_t at = 0; dict ? PyDict_Next(container, &at, &key, &item) : at < Py_SIZE(container);) {
        if (!dict) item = tuple ? PyTuple_GetItem(container, at++) : PyList_GetItem(container, at++);
        if (dict && !emit_object(walk, key, false, depth + 1)) return false;
        if (!emit_object(walk, item, temporary && Py_REFCNT(item) == 1, depth + 1)) return false;
    }
    return emit(walk->plain, dict ? "d" : tuple ? "t" : "l", 1);
}

static bool emit_object(walk_t *walk, PyObject *object, bool temporary, int depth) {
    zl_plain_t *plain = walk->plain;
    if ((PyObject *)Py_TYPE(object) == zl_hooks.tensor_type) return emit_tensor(plain, object, temporary);
    if (object == Py_None) return emit(plain, "N", 1);
    if (PyBool_Check(object)) return emit(plain, object == Py_True ? "\x88" : "\x89", 1);
    if (PyLong_CheckExact(object)) {
        int overflow;
        int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
        bool narrow = value == (int32_t)value;
        return !overflow && (narrow ? emit(plain, "J", 1) : emit(plain, "\x8a\x08", 2)) &&
               emit(plain, &value, narrow ? 4 : 8);
    }
    if (PyFloat_CheckExact(object)) {
        union {
            double value;
            uint64_t bits;
        } number = {PyFloat_AsDouble(object)};
        number.bits = __builtin_bswap64(number.bits);
        return emit(plain, "G", 1) && emit(plain, &number.bits, 8);
    }
    if (PyBytes_CheckExact(object)) return emit_text(plain, "B", PyBytes_AsString(object), PyBytes_Size(object));
    if (PyUnicode_CheckExact(object)) {
        Py_ssize_t size_bytes = PyUnicode_GetLength(object);
        const char *text = size_bytes < ZL_PLAIN_TREE_BYTES ? PyUnicode_AsUTF8AndSize(object, &size_bytes) : NULL;
        if (!text) PyErr_Clear(); /* a lone surrogate */
        return text && emit_text(plain, "X", text, size_bytes);
    }
    return emit_container(walk, object, temporary, depth);
}

int zl_plain_read(zl_plain_t *plain, PyObject *item, bool temporary, zl_pool_t *pool) {
    walk_t walk;
    walk.plain = plain;
    walk.shared_count = plain->count = plain->tree_bytes = 0;
    plain->is_tensor = (PyObject *)Py_TYPE(item) == zl_hooks.tensor_type;
    if (!emit_object(&walk, item, temporary, 0) || !emit(plain, ".", 1)) return 0;
    if (plain->count && PyDict_GetItemWithError(zl_hooks.reducers, zl_hooks.tensor_type) != zl_hooks.tensor_reducer)
        return PyErr_Occurred() ? -1 : 0;
    /* Nothing is copied until every tensor is known to be plain. */
    for (size_t i = 0; i < plain->count; i++) {
        int result = zl_read_view(plain->tensors[i].object, &plain->tensors[i].view, NULL);
        if (result <= 0) return result;
    }
    for (size_t i = 0; i < plain->count; i++) {
        zl_plain_tensor_t *entry = &plain->tensors[i];
        int result = zl_pool_tensor(entry->object, &entry->view, entry->temporary, pool, &entry->lease);
        if (result <= 0 || entry->lease->pool != pool) return result < 0 ? -1 : 0;
    }
    return 1;
}

static char *append(char *to, const void *bytes, size_t size_bytes) {
    return (char *)memcpy(to, bytes, size_bytes) + size_bytes;
}
#define APPEND(to, literal) append(to, literal, sizeof literal - 1)

static size_t handle_bytes(const zl_plain_tensor_t *entry) { return sizeof(zl_handle_t) + zl_view_bytes(&entry->view); }

static char *append_handle(char *to, const zl_plain_tensor_t *entry) {
    char view[sizeof entry->view];
    zl_handle_t handle;
    zl_name(entry->lease->pool, entry->lease->block, &handle);
    zl_handle_write(&handle, view, (uint32_t)zl_view_write(&entry->view, view), to);
    return to + handle_bytes(entry);
}

#define FIND_REBUILD "czerolink_mp._native\nrebuild\n" MEMOIZE "0"
#define BEFORE_HANDLE "h\0C"
#define AFTER_HANDLE TUPLE1 "R" MEMOIZE "0"
_Static_assert(sizeof(zl_handle_t) + sizeof(zl_view_t) < 256 && ZL_PLAIN_TENSORS < 256,
               "lengths and indices are one byte");

size_t zl_plain_bytes(const zl_plain_t *plain) {
    if (plain->is_tensor) return handle_bytes(plain->tensors);
    size_t size_bytes = sizeof PROTO_4 - 1 + (plain->count ? sizeof FIND_REBUILD - 1 : 0) + plain->tree_bytes;
    for (size_t i = 0; i < plain->count; i++)
        size_bytes += sizeof BEFORE_HANDLE + handle_bytes(&plain->tensors[i]) + sizeof AFTER_HANDLE - 1;
    return size_bytes;
}

static void write_message(const zl_plain_t *plain, char *to) {
    if (plain->is_tensor) {
        append_handle(to, plain->tensors);
        return;
    }
    to = APPEND(to, PROTO_4);
    if (plain->count) to = APPEND(to, FIND_REBUILD);
    for (size_t i = 0; i < plain->count; i++) {
        to = APPEND(to, BEFORE_HANDLE);
        *to++ = (char)handle_bytes(&plain->tensors[i]);
        to = APPEND(append_handle(to, &plain->tensors[i]), AFTER_HANDLE);
    }
    append(to, plain->tree, plain->tree_bytes);
}

/* The mail's leases replace the Lease objects. Where one is then the last on its block, the put ends the hold while it
 * has the lock anyway. */
void zl_plain_write(zl_plain_t *plain, char *to, zl_mail_t *mail) {
    write_message(plain, to);
    for (zl_plain_tensor_t *entry = plain->tensors; entry < plain->tensors + plain->count; entry++) {
        zl_retain(entry->lease->pool, mail->blocks[mail->count++] = entry->lease->block);
        Py_CLEAR(entry->lease);
    }
}

void zl_plain_clear(zl_plain_t *plain) {
    for (size_t i = 0; i < plain->count; i++) {
        Py_XDECREF((PyObject *)plain->tensors[i].lease);
        Py_DECREF(plain->tensors[i].object);
    }
}
