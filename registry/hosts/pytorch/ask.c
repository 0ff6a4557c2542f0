/* What a hook can find out only from PyTorch's Python objects.
 *
 * It is all asked from C. Bytecode would run the handlers of pending signals, and an exception of theirs has no way out
 * of a kernel: stock runs them after the operator has returned, and so do we. */
#include "registry/hosts/pytorch/hook.h"

/* Takes over the object, which may be NULL after a failure. */
static PyObject *attribute(PyObject *object, const char *name) {
    PyObject *value = object ? PyObject_GetAttrString(object, name) : NULL;
    Py_XDECREF(object);
    return value;
}

/* Calls a function of torch._C. Takes over the arguments, which may be NULL after a failure. */
static PyObject *call_torch(const char *name, PyObject *args) {
    PyObject *module = args ? PyDict_GetItemString(PyImport_GetModuleDict(), "torch._C") : NULL;
    PyObject *function = module ? PyObject_GetAttrString(module, name) : NULL;
    PyObject *result = function ? PyObject_CallObject(function, args) : NULL;
    Py_XDECREF(function);
    Py_XDECREF(args);
    return result;
}

static PyObject *item(PyObject *dict, const char *key) {
    return dict ? PyDict_GetItemString(dict, key) : NULL;
}

static bool starts_with(PyObject *text, const char *start) {
    const char *utf8 = text && PyUnicode_Check(text) ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    return utf8 && strncmp(utf8, start, strlen(start)) == 0;
}

/* Ends a question. One that failed had bad arguments, which stock is about to say. */
static bool answer(PyGILState_STATE gil, PyObject *object, bool yes) {
    Py_XDECREF(object);
    PyErr_Clear();
    PyGILState_Release(gil);
    return yes;
}

static bool is_plumbing(PyObject *frame) {
    PyObject *globals = PyObject_GetAttrString(frame, "f_globals");
    PyObject *name = item(globals, "__name__");
    /* The wrappers that torch.compile generates belong to no module. */
    const bool plumbing = !name || starts_with(name, "tenon.") || starts_with(name, "torch._") ||
                          starts_with(name, "torch.utils.") || starts_with(name, "torch.autograd.");
    Py_XDECREF(globals);
    return plumbing;
}

/* It reads the instance's dictionary, since an attribute may be a property, and so bytecode. */
static bool is_in_eval_mode(PyObject *module) {
    PyObject *fields = module ? PyObject_GenericGetDict(module, NULL) : NULL;
    PyObject *compiled = item(item(fields, "_modules"), "_orig_mod"); /* in torch.compile's wrapper */
    const bool in_eval = compiled ? is_in_eval_mode(compiled) : item(fields, "training") == Py_False;
    Py_XDECREF(fields);
    return in_eval;
}

/* No operator is told its module's mode, and a weight does not know its module. The frame of `forward` does. */
bool caller_is_in_eval_mode(void) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    while (frame && frame != Py_None && is_plumbing(frame)) frame = attribute(frame, "f_back");
    PyObject *locals = attribute(frame, "f_locals");
    PyObject *self = locals ? PyMapping_GetItemString(locals, "self") : NULL;
    Py_XDECREF(locals);
    return answer(gil, self, is_in_eval_mode(self));
}

bool is_being_trained(const struct hook_call *call, int arg) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *tensor = NULL;
    shim.tensor_to_pyobject(call->args[arg].tensor, NULL, &tensor);
    PyObject *required = attribute(tensor, "requires_grad");
    return answer(gil, required, required == Py_True && !caller_is_in_eval_mode());
}

/* Of stock's 3D convolutions only oneDNN's do, and its choice depends on sizes and settings. */
bool stock_keeps_channels_last_3d(const struct hook_call *call, int x_arg) {
    enum { X, WEIGHT, BIAS, COUNT_WITH_GEOMETRY = 9 };
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *args = hook_arguments(call, x_arg, COUNT_WITH_GEOMETRY), *format = NULL;
    if (args) PyTuple_SetItem(args, BIAS, Py_NewRef(Py_None));
    PyObject *backend = call_torch("_select_conv_backend", Py_XNewRef(args));
    if (backend)
        format = call_torch("_conv_determine_backend_memory_format",
                            Py_BuildValue("OON", PyTuple_GetItem(args, X), PyTuple_GetItem(args, WEIGHT), backend));
    Py_XDECREF(args);
    PyObject *torch = format ? PyDict_GetItemString(PyImport_GetModuleDict(), "torch") : NULL;
    return answer(gil, format, torch && format == PyDict_GetItemString(PyModule_GetDict(torch), "channels_last_3d"));
}

bool in_unpool_backward(void) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *node = call_torch("_current_autograd_node", PyTuple_New(0));
    PyObject *name = node ? PyType_GetName(Py_TYPE(node)) : NULL;
    Py_XDECREF(node);
    return answer(gil, name, starts_with(name, "MaxUnpool"));
}

/* torch._assert_async(status.any().logical_not()), which does not wait for the device. */
PyObject *assert_status(PyObject *module, PyObject *status) {
    (void)module;
    PyObject *bad = PyObject_CallMethod(status, "any", NULL);
    PyObject *good = bad ? PyObject_CallMethod(bad, "logical_not", NULL) : NULL;
    PyObject *torch = good ? PyDict_GetItemString(PyImport_GetModuleDict(), "torch") : NULL;
    PyObject *done = torch ? PyObject_CallMethod(torch, "_assert_async", "Os", good, "an index is out of range") : NULL;
    Py_XDECREF(good);
    Py_XDECREF(bad);
    return done;
}

bool assert_no_bad_index(AtenTensorHandle status) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *tensor = NULL;
    PyObject *done = shim.tensor_to_pyobject(status, NULL, &tensor) ? NULL : assert_status(NULL, tensor);
    Py_XDECREF(tensor);
    return answer(gil, done, done);
}
