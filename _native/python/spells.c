/* What the types over a ZL_SYNC block have in common: reading their arguments, and waiting as Python expects. */
#include "python/glue.h"

/* A wake ends a spell at once. Its length bounds only how late a death is noticed, or a signal that another thread has
 * received. Spells grow with the wait, so that a long one costs next to no CPU time. */
enum { SHORTEST_SPELL_NS = 10 * 1000 * 1000, LONGEST_SPELL_NS = 100 * 1000 * 1000 };

int zl_wait_in_spells(zl_turn_t *turn, void *subject, double seconds) {
    if (!(seconds > 0)) return turn(subject, 0, true);
    uint64_t start_ns = zl_now_ns(), spell_end_ns = start_ns + SHORTEST_SPELL_NS;
    uint64_t deadline_ns = seconds > 1e9 ? UINT64_MAX : start_ns + (uint64_t)(seconds * 1e9);
    for (uint64_t now_ns = start_ns; now_ns < deadline_ns; now_ns = zl_now_ns()) {
        if (PyErr_CheckSignals()) return -1;
        bool is_over, suspicious = now_ns >= spell_end_ns;
        if (suspicious) spell_end_ns = now_ns + zl_min(now_ns - start_ns, LONGEST_SPELL_NS);
        /* The turn takes what it waits for before it has the GIL again. Otherwise a thread that drops the GIL only
         * while it holds a lock would keep that lock from the others for good. */
        Py_BEGIN_ALLOW_THREADS
        is_over = turn(subject, zl_min(spell_end_ns, deadline_ns) - now_ns, suspicious);
        Py_END_ALLOW_THREADS
        if (is_over) return 1;
    }
    return turn(subject, 0, true);
}

bool zl_read_timeout(PyObject *timeout, double *seconds) {
    *seconds = timeout == Py_None ? INFINITY : PyFloat_AsDouble(timeout);
    return *seconds != -1 || !PyErr_Occurred();
}

bool zl_read_arguments(PyObject *const *args, Py_ssize_t count, PyObject *keywords, const char *const *names,
                       PyObject **found) {
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!names[i]) return PyErr_Format(PyExc_TypeError, "expected at most %zd arguments, got %zd", i, count);
        found[i] = args[i];
    }
    for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keywords); i++) {
        PyObject *keyword = PyTuple_GetItem(keywords, i);
        Py_ssize_t place = count;
        while (names[place] && PyUnicode_CompareWithASCIIString(keyword, names[place])) place++;
        if (!names[place]) return PyErr_Format(PyExc_TypeError, "unknown or repeated argument %R", keyword);
        found[place] = args[count + i];
    }
    return true;
}

zl_sync_t *zl_sync_of(PyObject *object) {
    zl_lease_t *lease = zl_as_lease(object);
    if (!lease) return NULL;
    if (lease->pool->blocks[lease->block].kind == ZL_SYNC) return (zl_sync_t *)lease->address;
    PyErr_SetString(PyExc_TypeError, "expected a lease from new_sync()");
    return NULL;
}

int zl_add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int failed = !type || PyModule_AddType(module, (PyTypeObject *)type);
    Py_XDECREF(type);
    return failed;
}
