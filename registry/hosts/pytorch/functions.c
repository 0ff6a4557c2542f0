/* The functions of tenon._core that serve tenon.torch. tenon/_core.pyi documents them. */
#include "registry/hosts/pytorch/hook.h"

/* ---- A hook, called from a kernel in Python ---- */

static bool read_argument(struct argument *arg, PyObject *object) {
    *arg = (struct argument){.is_list = PyList_Check(object)};
    if (object == Py_None) return true;
    if (torch_is_tensor(object)) return !shim.tensor_from_pyobject(object, &arg->tensor) || torch_failed();
    arg->count = arg->is_list ? PyList_Size(object) : 1;
    for (int i = 0; i < arg->count && i < MAX_VALUES; i++) {
        arg->values[i] = PyLong_AsLongLong(arg->is_list ? PyList_GetItem(object, i) : object);
        if (PyErr_Occurred()) return false;
    }
    return true;
}

static PyObject *give_results(const struct hook_call *call) {
    PyObject *results[MAX_TENSORS] = {0};
    for (int i = 0; i < call->hook->results; i++)
        results[i] = call->results[i] ? torch_give(call->results[i]) : Py_NewRef(Py_None);
    static const char *const formats[] = {NULL, "N", "NN", "NNN"};
    return Py_BuildValue(formats[call->hook->results], results[0], results[1], results[2]);
}

static PyObject *take(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    PyObject *given;
    if (!PyArg_ParseTuple(args, "sO!", &name, &PyTuple_Type, &given) || !torch_load()) return NULL;
    struct hook *const *hook = hooks;
    while (*hook && strcmp((*hook)->name, name) != 0) hook++;
    if (!*hook) return PyErr_Format(PyExc_KeyError, "%s has no hook", name);
    if (!hooks_are_active()) Py_RETURN_NONE;

    __attribute__((cleanup(hook_end))) struct hook_call call;
    hook_begin(&call, *hook);
    for (const int count = (int)strcspn(call.hook->signature, "k"); call.arg_count < count; call.arg_count++) {
        PyObject *object = PyTuple_GetItem(given, call.arg_count);
        if (!object || !read_argument(&call.args[call.arg_count], object)) return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    const bool taken = hook_is_complete(&call) && call.hook->take(&call);
    PyEval_RestoreThread(thread);
    return taken ? give_results(&call) : Py_NewRef(Py_None);
}

static PyObject *hooked(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *devices = PyDict_New();
    for (struct hook *const *hook = hooks; devices && *hook; hook++) {
        PyObject *on_gpu = tenon_registry_find(registry, (*hook)->op, kDLCUDA) ? Py_True : Py_False;
        if (PyDict_SetItemString(devices, (*hook)->name, on_gpu) < 0) Py_CLEAR(devices);
    }
    return devices;
}

/* ---- Where the hooks take calls ---- */

static PyObject *take_everywhere(PyObject *module, PyObject *on) {
    (void)module;
    hooks_everywhere = on == Py_True;
    Py_RETURN_NONE;
}

static PyObject *swap_scope(PyObject *module, PyObject *scope) {
    (void)module;
    const enum scope before = hook_scope;
    hook_scope = (enum scope)PyLong_AsLong(scope);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(before);
}

static PyObject *taking(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyBool_FromLong(hooks_are_active());
}

/* ---- The rest ---- */

/* glibc keeps freed memory only up to twice the largest block that it has seen freed. Stock's large temporaries raise
 * that mark. Without them a model's activations would go back to the kernel, and be faulted in again, on every pass. */
static PyObject *keep_activations_warm(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    enum { LARGEST_THAT_COUNTS = 31 << 20 };
    void *volatile block = malloc(LARGEST_THAT_COUNTS);
    free(block);
    Py_RETURN_NONE;
}

static PyObject *in_eval_mode(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyBool_FromLong(caller_is_in_eval_mode());
}

PyMethodDef torch_functions[] = {
    {"install_hooks", hooks_install, METH_O, NULL},
    {"remove_hooks", hooks_remove, METH_NOARGS, NULL},
    {"hooked", hooked, METH_NOARGS, NULL},
    {"take_everywhere", take_everywhere, METH_O, NULL},
    {"swap_scope", swap_scope, METH_O, NULL},
    {"taking", taking, METH_NOARGS, NULL},
    {"take", take, METH_VARARGS, NULL},
    {"keep_activations_warm", keep_activations_warm, METH_NOARGS, NULL},
    {"in_eval_mode", in_eval_mode, METH_NOARGS, NULL},
    {"assert_status", assert_status, METH_O, NULL},
    {"freeze", frozen_add, METH_VARARGS, NULL},
    {"thaw", frozen_remove, METH_O, NULL},
    {"frozen", frozen_storage, METH_O, NULL},
    {0},
};
