/* Carries a Python exception through PyTorch's C++ frames. PyTorch's stable functions have no way to do that, so this
 * uses the C++ runtime's own ABI, which is frozen.
 *
 * What is thrown is a standard exception with the same message, and that is what TorchScript and C++ callers see. All
 * of PyTorch's bindings turn std::out_of_range into an IndexError, and std::runtime_error into a RuntimeError. All but
 * those of torch.ops destroy it only after that, and the destructor then puts the original exception back. */
#include "registry/hosts/pytorch/shim.h"

struct thrown {
    void *base[2]; /* either class: its table of virtual functions, and its text */
    PyObject *original, *message;
    void (*destroy_base)(void *);
};

static PyObject *take_exception(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* Not str(error), which would run the handlers of pending signals. */
static PyObject *message_of(PyObject *error) {
    PyObject *args = PyObject_GetAttrString(error, "args");
    PyObject *first = args && PyTuple_Size(args) > 0 ? PyTuple_GetItem(args, 0) : NULL;
    PyObject *message = first && PyUnicode_Check(first) ? Py_NewRef(first) : PyType_GetName(Py_TYPE(error));
    Py_XDECREF(args);
    return message;
}

static void destroy(void *object) {
    struct thrown *thrown = object;
    const PyGILState_STATE gil = PyGILState_Ensure();
    if (PyErr_Occurred() == PyExc_RuntimeError && thrown->message) {
        PyObject *pending = take_exception(), *message = message_of(pending);
        PyObject *error = message && PyUnicode_Compare(message, thrown->message) == 0 ? thrown->original : pending;
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_XDECREF(message);
        Py_DECREF(pending);
    }
    Py_DECREF(thrown->original);
    Py_XDECREF(thrown->message);
    PyGILState_Release(gil);
    thrown->destroy_base(object);
}

void torch_throw(PyGILState_STATE gil) {
    PyObject *original = take_exception();
    const bool index = PyErr_GivenExceptionMatches(original, PyExc_IndexError);
    void *(*allocate)(size_t) = torch_symbol("__cxa_allocate_exception");
    void (*throw)(void *, void *type, void (*destroy)(void *)) = torch_symbol("__cxa_throw");
    void (*construct)(void *, const char *) =
        torch_symbol(index ? "_ZNSt12out_of_rangeC2EPKc" : "_ZNSt13runtime_errorC2EPKc");
    void *type = torch_symbol(index ? "_ZTISt12out_of_range" : "_ZTISt13runtime_error");
    struct thrown *thrown = allocate(sizeof *thrown);
    thrown->destroy_base = torch_symbol(index ? "_ZNSt12out_of_rangeD2Ev" : "_ZNSt13runtime_errorD2Ev");
    thrown->original = original;
    thrown->message = message_of(original);
    const char *text = thrown->message ? PyUnicode_AsUTF8AndSize(thrown->message, NULL) : NULL;
    PyErr_Clear();
    construct(thrown, text ? text : "out of memory");
    PyGILState_Release(gil);
    throw(thrown, type, destroy);
    __builtin_unreachable();
}
