/* DLPack's table of C functions, which torch lacks before 2.10, made of calls that Python could make. */
#include "python/glue.h"

/* The struct in a capsule, from before DLPack had versions. */
typedef struct unversioned {
    dl_tensor_t tensor;
    dl_managed_t *context;
    void (*deleter)(struct unversioned *);
} unversioned_t;

static PyObject *from_capsule, *tensor_base;

static void end_unversioned(unversioned_t *wrapper) {
    if (wrapper->context->deleter) wrapper->context->deleter(wrapper->context);
    free(wrapper);
}

static int import_managed(dl_managed_t *managed, void **tensor) {
    unversioned_t *wrapper = malloc(sizeof *wrapper);
    PyObject *capsule = wrapper ? PyCapsule_New(wrapper, "dltensor", NULL) : PyErr_NoMemory();
    if (!capsule) {
        free(wrapper);
        return -1;
    }
    *wrapper = (unversioned_t){managed->tensor, managed, end_unversioned};
    *tensor = zl_call_one(from_capsule, capsule);
    Py_DECREF(capsule);
    return *tensor ? 0 : -1;
}

/* Gives the tuple's length or -1. Of a longer one than a plain tensor has, it reads only the start. */
static int32_t read_sizes(PyObject *tuple, int64_t *sizes) {
    Py_ssize_t count = PyTuple_Size(tuple);
    for (Py_ssize_t i = 0; i < count && i < ZL_MAX_DIMS; i++) sizes[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
    return PyErr_Occurred() ? -1 : (int32_t)count;
}

/* Not through a capsule, which is slower and in which torch alters the strides of dimensions of size 1. The result
 * lasts until this thread's next call. A question can run Python code that makes one, so all are asked first. */
static int borrow(void *tensor, dl_tensor_t *described) {
#define QUESTION(question) question = {.name = #question, .owner = &tensor_base}
    static zl_question_t QUESTION(is_cpu), QUESTION(data_ptr), QUESTION(shape), QUESTION(stride);
    static _Thread_local int64_t sizes[ZL_MAX_DIMS], strides[ZL_MAX_DIMS];
    int on_host = zl_take_truth(zl_ask(&is_cpu, tensor));
    *described = (dl_tensor_t){.device_type = on_host ? DL_CPU : 0, .shape = sizes, .strides = strides};
    if (on_host <= 0) return on_host;
    int64_t address = zl_take_integer(zl_ask(&data_ptr, tensor));
    described->data = (void *)(uintptr_t)address;
    PyObject *size_tuple = address == -1 ? NULL : zl_ask(&shape, tensor);
    PyObject *stride_tuple = size_tuple ? zl_ask(&stride, tensor) : NULL;
    bool failed =
        !stride_tuple || (described->ndim = read_sizes(size_tuple, sizes)) < 0 || read_sizes(stride_tuple, strides) < 0;
    Py_XDECREF(size_tuple);
    Py_XDECREF(stride_tuple);
    return failed ? -1 : 0;
}

static PyObject *dlpack_table_over(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    static dl_exchange_t table = {DL_MAJOR_VERSION, DL_EXCHANGE_MINOR_VERSION, .import_managed = import_managed,
                                  .borrow = borrow};
    if (!zl_expect_arguments(count, 2)) return NULL;
    from_capsule = Py_NewRef(args[0]);
    tensor_base = Py_NewRef(args[1]);
    return PyCapsule_New(&table, "dlpack_exchange_api", NULL);
}

int zl_install_capsules(PyObject *module) {
    static PyMethodDef functions[] = {{"dlpack_table_over", ZL_FAST(dlpack_table_over)}, {0}};
    return PyModule_AddFunctions(module, functions);
}
