/* Reading properties of a tensor or a storage, and calling its methods. A send makes a dozen such calls, and finding a
 * method by its name costs as much as running it, so torch's C function is found once and then called directly. */
#include "python/glue.h"

struct zl_questions zl_questions = {
#define TENSOR_QUESTION(question) .question = {.name = #question, .owner = &zl_hooks.tensor_base},
#define STORAGE_QUESTION(question) .question = {.name = #question, .owner = &zl_hooks.storage_base},
    ZL_TENSOR_QUESTIONS(TENSOR_QUESTION) ZL_STORAGE_QUESTIONS(STORAGE_QUESTION)};

/* The C function behind a method that takes no argument, or NULL. */
static PyCFunction function_of(PyObject *bound) {
    bool suits = PyCFunction_Check(bound) && PyCFunction_GetFlags(bound) == METH_NOARGS;
    return suits ? PyCFunction_GetFunction(bound) : NULL;
}

static PyObject *ask_slowly(zl_question_t *question, PyObject *object) {
    if (!question->descriptor && !(question->descriptor = PyObject_GetAttrString(*question->owner, question->name)))
        return NULL;
    descrgetfunc get = PyType_GetSlot(Py_TYPE(question->descriptor), Py_tp_descr_get);
    if (!get) return PyErr_Format(PyExc_TypeError, "this torch's %s is not a method or a property", question->name);
    PyObject *found = get(question->descriptor, object, *question->owner);
    if (Py_TYPE(question->descriptor) == &PyGetSetDescr_Type) {
        question->get = get;
        return found;
    }
    if (!found) return NULL;
    /* The descriptor has accepted the object, so it will accept any other of that type. */
    if (Py_TYPE(question->descriptor) == &PyMethodDescr_Type && !question->type &&
        (question->function = function_of(found)))
        question->type = Py_NewRef((PyObject *)Py_TYPE(object));
    PyObject *answer = PyObject_CallNoArgs(found);
    Py_DECREF(found);
    return answer;
}

PyObject *zl_ask(zl_question_t *question, PyObject *object) {
    if ((PyObject *)Py_TYPE(object) == question->type) return question->function(object, NULL);
    return question->get ? question->get(question->descriptor, object, NULL) : ask_slowly(question, object);
}

PyObject *zl_call_one(PyObject *function, PyObject *argument) {
    int flags = PyCFunction_CheckExact(function) ? PyCFunction_GetFlags(function) & ~METH_STATIC : 0;
    if (flags == METH_O) return PyCFunction_GetFunction(function)(PyCFunction_GetSelf(function), argument);
    return ZL_CALL(function, argument);
}

PyObject *zl_call_on_address(PyObject *function, uintptr_t address) {
    PyObject *number = PyLong_FromVoidPtr((void *)address), *result = number ? zl_call_one(function, number) : NULL;
    Py_XDECREF(number);
    return result;
}
