/* Kernels in C, from PyTorch 2.14 on: their registration, the stack of arguments, and the way back to stock. */
#include "registry/hosts/pytorch/hook.h"

#include <ctype.h>

/* ---- The stack ---- */

/* Takes ownership of the value. */
static void unpack(struct argument *arg, char kind, StableIValue value) {
    *arg = (struct argument){0};
    if (kind == 't' || kind == 'l') {
        StableIValue *box = as_pointer(value);
        if (!box) return;
        value = *box;
        shim.delete_stable_ivalue(box);
    }
    switch (toupper(kind)) {
    case 'T': {
        bool defined = false;
        shim.is_defined(as_pointer(value), &defined);
        if (defined) arg->tensor = as_pointer(value);
        else shim.delete_tensor_object(as_pointer(value));
        break;
    }
    case 'L': {
        size_t size = 0;
        arg->is_list = true;
        arg->list = as_pointer(value);
        shim.list_size(arg->list, &size);
        arg->count = (int64_t)size;
        for (size_t i = 0; i < size && i < MAX_VALUES; i++)
            shim.list_get_item(arg->list, i, (StableIValue *)&arg->values[i]);
        break;
    }
    default: arg->count = 1; arg->values[0] = (int64_t)value;
    }
}

/* A copy of an argument that is present, for the dispatcher to own. */
static StableIValue pack(const struct argument *arg) {
    AtenTensorHandle tensor;
    StableListHandle list;
    if (arg->tensor) return shim.assign_tensors_out(arg->tensor, &tensor) ? 0 : (uintptr_t)tensor;
    if (!arg->is_list) return arg->values[0];
    if (shim.new_list_reserve_size(arg->count, &list)) return 0;
    for (int64_t i = 0; i < arg->count; i++) shim.list_push_back(list, arg->values[i]);
    return (uintptr_t)list;
}

/* ---- Back to stock ---- */

bool hook_pass_to_out_form(struct hook_call *call) {
    struct tensor first;
    if (torch_describe(call->args[0].tensor, &first)) return false;
    StableIValue stack[MAX_ARGUMENTS];
    const int results = call->hook->results;
    for (int i = 0; i < results; i++) {
        const DLDataType dtype = i == 0 ? first.dl.dtype : (DLDataType){kDLInt, 64, 1};
        DLTensor empty = {NULL, first.dl.device, 1, dtype, &(int64_t){0}, &(int64_t){1}, 0};
        stack[call->arg_count + i] = (uintptr_t)torch_library.allocate(&empty);
        if (!stack[call->arg_count + i]) return false;
    }
    for (int i = 0; i < call->arg_count; i++) stack[i] = pack(&call->args[i]);
    const char *form = strstr(call->hook->name, "_backward") ? "grad_input" : "out";
    if (shim.call_dispatcher(call->hook->name, form, stack, TORCH_VERSION)) return false;
    for (int i = 0; i < results; i++) call->results[i] = as_pointer(stack[i]);
    return true;
}

static bool is_on_gpu(const struct hook_call *call) {
    int32_t device = shim.device_type_cpu();
    for (int i = 0; i < call->arg_count && device == shim.device_type_cpu(); i++)
        if (call->args[i].tensor) shim.get_device_type(call->args[i].tensor, &device);
    return device != shim.device_type_cpu();
}

/* The only way that keeps the type of stock's exceptions. It runs no bytecode, and so no signal handler. */
static void run_stock_through_python(struct hook_call *call) {
    const struct hook *hook = call->hook;
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *args = hook_arguments(call, 0, (int)strcspn(hook->signature, "k"));
    PyObject *results = args ? PyObject_CallObject(PyTuple_GetItem(hook->stock, is_on_gpu(call)), args) : NULL;
    Py_XDECREF(args);
    if (!results) torch_throw(gil);
    for (int i = 0; i < hook->results; i++) {
        PyObject *result = hook->results > 1 ? PyTuple_GetItem(results, i) : results;
        if (result != Py_None) shim.tensor_from_pyobject(result, &call->results[i]);
    }
    Py_DECREF(results);
    PyGILState_Release(gil);
}

/* ---- A call ---- */

void hook_handle(const struct hook *hook, StableIValue *stack) {
    __attribute__((cleanup(hook_end))) struct hook_call call;
    hook_begin(&call, hook);
    for (; hook->signature[call.arg_count]; call.arg_count++)
        unpack(&call.args[call.arg_count], hook->signature[call.arg_count], stack[call.arg_count]);
    const bool done =
        hook_is_complete(&call) && ((hooks_are_active() && hook->take(&call)) || (hook->pass && hook->pass(&call)));
    if (!done) run_stock_through_python(&call);
    for (int i = 0; i < hook->results; i++) {
        if (!call.results[i]) shim.new_uninitialized_tensor(&call.results[i]);
        stack[i] = (uintptr_t)call.results[i];
    }
}

/* ---- Registration ---- */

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
static bool install(struct hook *hook, PyObject *stock_kernels) {
    PyObject *stock = PyObject_CallFunction(stock_kernels, "s", hook->name);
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

PyObject *hooks_install(PyObject *module, PyObject *stock_kernels) {
    if (!torch_load()) return NULL;
    if (!shim.library_impl) Py_RETURN_FALSE;
    for (size_t i = 0; hooks[i]; i++) {
        if (install(hooks[i], stock_kernels)) continue;
        Py_DECREF(hooks_remove(module, NULL));
        return NULL;
    }
    Py_RETURN_TRUE;
}
