/* The dispatcher's side of a hook: registration, the stack of arguments, and the way back to the stock kernel. */
#include "registry/hosts/pytorch/hook.h"

#include <ctype.h>
#include <stdlib.h>

static PyObject *helpers; /* tenon.torch._hooks */

/* ---- The stack ---- */

/* Takes ownership of the value. Returns false if a list has more values than an argument holds. */
static bool unpack(struct argument *arg, char kind, StableIValue value) {
    *arg = (struct argument){0};
    if (kind == 't' || kind == 'l') {
        StableIValue *box = as_pointer(value);
        if (!box) return true;
        value = *box;
        shim.delete_stable_ivalue(box);
    }
    switch (toupper(kind)) {
    case 'T': {
        bool defined = false;
        shim.is_defined(as_pointer(value), &defined);
        if (defined) arg->tensor = as_pointer(value);
        else shim.delete_tensor_object(as_pointer(value));
        return true;
    }
    case 'L': {
        size_t size = 0;
        arg->list = as_pointer(value);
        shim.list_size(arg->list, &size);
        arg->count = (int64_t)size;
        for (size_t i = 0; i < size && i < MAX_VALUES; i++)
            shim.list_get_item(arg->list, i, (StableIValue *)&arg->values[i]);
        return size <= MAX_VALUES;
    }
    default:
        arg->count = 1;
        arg->values[0] = (int64_t)value;
        return true;
    }
}

static void release_arguments(struct hook_call *call) {
    for (int i = 0; i < call->arg_count; i++) {
        if (call->args[i].tensor) shim.delete_tensor_object(call->args[i].tensor);
        if (call->args[i].list) shim.delete_list(call->args[i].list);
    }
}

/* ---- Through Python ---- */

static PyObject *to_python(const struct argument *arg) {
    PyObject *object;
    if (arg->tensor) return shim.tensor_to_pyobject(arg->tensor, NULL, &object) ? torch_failed() : object;
    if (!arg->list) return arg->count ? PyLong_FromLongLong(arg->values[0]) : Py_NewRef(Py_None);
    object = PyList_New(arg->count);
    for (int64_t i = 0; object && i < arg->count; i++) {
        StableIValue value = 0;
        shim.list_get_item(arg->list, i, &value);
        PyObject *item = PyLong_FromLongLong((int64_t)value);
        if (!item || PyList_SetItem(object, i, item) < 0) Py_CLEAR(object);
    }
    return object;
}

/* Takes over the function, which may be NULL after a failure. */
static PyObject *call_python(PyObject *function, const struct argument *args, int count) {
    PyObject *tuple = function ? PyTuple_New(count) : NULL;
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = to_python(&args[i]);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
    }
    PyObject *result = tuple ? PyObject_CallObject(function, tuple) : NULL;
    Py_XDECREF(tuple);
    Py_XDECREF(function);
    return result;
}

bool hook_ask(const struct hook_call *call, const char *question, int first, int count) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *answer = call_python(PyObject_GetAttrString(helpers, question), call->args + first, count);
    if (!answer && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    if (!answer) PyErr_Clear(); /* The arguments are bad, which the plugin is about to find too. */
    const bool yes = answer == Py_True;
    Py_XDECREF(answer);
    PyGILState_Release(gil);
    return yes;
}

/* The slow way, and the only one that keeps the type of stock's exceptions. */
static void run_stock(struct hook_call *call, uint64_t result_count) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *results = call_python(Py_NewRef(call->hook->stock), call->args, call->arg_count);
    if (!results) torch_throw(gil);
    for (uint64_t i = 0; i < result_count; i++) {
        PyObject *result = result_count > 1 ? PyTuple_GetItem(results, i) : results;
        if (result != Py_None) shim.tensor_from_pyobject(result, &call->results[i]);
    }
    Py_DECREF(results);
    PyGILState_Release(gil);
}

/* ---- A call ---- */

void hook_handle(const struct hook *hook, StableIValue *stack, uint64_t result_count) {
    __attribute__((cleanup(release_arguments))) struct hook_call call;
    call.hook = hook;
    call.input_count = call.output_count = call.attr_count = 0;
    memset(call.results, 0, sizeof call.results);
    bool complete = true;
    for (call.arg_count = 0; hook->signature[call.arg_count]; call.arg_count++)
        complete &= unpack(&call.args[call.arg_count], hook->signature[call.arg_count], stack[call.arg_count]);
    for (int i = 0; i < call.arg_count; i++) complete &= hook->signature[i] != 'T' || call.args[i].tensor;

    if (!complete || !(hook->take(&call) || (hook->pass && hook->pass(&call)))) run_stock(&call, result_count);
    for (uint64_t i = 0; i < result_count; i++) {
        if (!call.results[i]) shim.new_uninitialized_tensor(&call.results[i]);
        stack[i] = (uintptr_t)call.results[i];
    }
}

/* ---- Registration ---- */

static struct hook *const hooks[] = {
    &convolution_hook,
    &convolution_backward_hook,
    &max_pool2d_with_indices_hook,
    &max_pool3d_with_indices_hook,
    &max_pool2d_with_indices_backward_hook,
    &max_pool3d_with_indices_backward_hook,
    &max_unpool2d_hook,
    &max_unpool3d_hook,
    &gather_hook,
    NULL,
};

static struct backend {
    const char *key;
    DLDeviceType device;
    void *registrations;
} backends[] = {{"CPU", kDLCPU, NULL}, {"CUDA", kDLCUDA, NULL}};

PyObject *hooks_remove(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    for (size_t b = 0; b < COUNT_OF(backends); b++) {
        if (backends[b].registrations) shim.delete_library_object(backends[b].registrations);
        backends[b].registrations = NULL;
    }
    Py_RETURN_NONE;
}

/* A hook stands in on each device for which a plugin has its operator. */
static bool install(struct hook *hook) {
    PyObject *stock = PyObject_CallMethod(helpers, "stock_kernels", "s", hook->name);
    if (!stock) return false;
    Py_XDECREF(hook->stock);
    hook->stock = stock;
    for (struct backend *backend = backends; backend < backends + COUNT_OF(backends); backend++) {
        if (!tenon_registry_find(registry, hook->op, backend->device)) continue;
        if ((!backend->registrations &&
             shim.library_init_impl("aten", backend->key, "tenon", 0, &backend->registrations)) ||
            shim.library_impl(backend->registrations, hook->name, hook->kernel, TORCH_VERSION))
            return torch_failed();
    }
    return true;
}

/* glibc keeps freed memory only up to twice the largest block that it has seen freed. Stock's large temporaries raise
 * that mark. Without them a model's activations would go back to the kernel, and be faulted in again, on every pass. */
static void keep_activations_warm(void) {
    enum { LARGEST_THAT_COUNTS = 31 << 20 };
    void *volatile block = malloc(LARGEST_THAT_COUNTS);
    free(block);
}

PyObject *hooks_install(PyObject *module, PyObject *helper_module) {
    if (!torch_load()) return NULL;
    keep_activations_warm();
    Py_XDECREF(helpers);
    helpers = Py_NewRef(helper_module);
    for (size_t i = 0; hooks[i]; i++) {
        if (install(hooks[i])) continue;
        Py_DECREF(hooks_remove(module, NULL));
        return NULL;
    }
    Py_RETURN_NONE;
}
