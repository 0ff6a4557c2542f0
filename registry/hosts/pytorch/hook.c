/* What all hooks share: puts a plugin's call together from ATen's arguments, and runs it. */
#include "registry/hosts/pytorch/hook.h"

_Atomic bool hooks_everywhere;
_Thread_local enum scope hook_scope;

struct hook *const hooks[] = {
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

/* ---- ATen's arguments ---- */

void hook_begin(struct hook_call *call, const struct hook *hook) {
    call->hook = hook;
    call->op = hook->op;
    call->input_count = call->output_count = call->attr_count = call->arg_count = 0;
    memset(call->results, 0, sizeof call->results);
}

void hook_end(struct hook_call *call) {
    for (int i = 0; i < call->arg_count; i++) {
        if (call->args[i].tensor) shim.delete_tensor_object(call->args[i].tensor);
        if (call->args[i].list) shim.delete_list(call->args[i].list);
    }
}

bool hook_is_complete(const struct hook_call *call) {
    for (int i = 0; i < call->arg_count; i++)
        if (call->args[i].count > MAX_VALUES || (call->hook->signature[i] == 'T' && !call->args[i].tensor))
            return false;
    return true;
}

static PyObject *to_python(const struct argument *arg) {
    PyObject *object;
    if (arg->tensor) return shim.tensor_to_pyobject(arg->tensor, NULL, &object) ? torch_failed() : object;
    if (!arg->is_list) return arg->count ? PyLong_FromLongLong(arg->values[0]) : Py_NewRef(Py_None);
    object = PyList_New(arg->count);
    for (int64_t i = 0; object && i < arg->count; i++) {
        StableIValue value = 0;
        if (i < MAX_VALUES) value = arg->values[i];
        else shim.list_get_item(arg->list, i, &value);
        PyObject *item = PyLong_FromLongLong((int64_t)value);
        if (!item || PyList_SetItem(object, i, item) < 0) Py_CLEAR(object);
    }
    return object;
}

PyObject *hook_arguments(const struct hook_call *call, int first, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = to_python(&call->args[first + i]);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

/* ---- The call to the plugin ---- */

bool hook_decline(const struct hook_call *call, const char *reason) {
    tenon_note_declined(registry, call->op, reason);
    return false;
}

bool hook_input(struct hook_call *call, int arg) {
    struct tensor *tensor = &call->inputs[call->input_count++];
    const char *fault = torch_describe(call->args[arg].tensor, tensor);
    if (fault) return hook_decline(call, fault);
    if (!tensor->dl.data) return hook_decline(call, "a tensor is empty or has no memory");
    const int rank = call->hook->rank;
    if (call->input_count == 1) call->unbatched = rank > 0 && tensor->dl.ndim == rank + 1;
    if (rank > 0 && tensor->dl.ndim != rank + 2 - call->unbatched)
        return hook_decline(call, "a tensor has the wrong number of dimensions");
    if (call->unbatched) tensor_add_batch(tensor);
    return true;
}

void hook_output(struct hook_call *call, bool wanted, bool channels_last) {
    call->outputs[call->output_count++] = (struct fresh){
        .wanted = wanted,
        .unbatched = call->unbatched,
        .layout = channels_last && !call->unbatched ? LAYOUT_CHANNELS_LAST : LAYOUT_CONTIGUOUS,
    };
}

bool hook_attr(struct hook_call *call, const char *name, int arg, int64_t least) {
    const struct argument *from = &call->args[arg];
    bool allowed = from->count > 0;
    for (int i = 0; i < from->count; i++) allowed &= from->values[i] >= least && from->values[i] <= INT32_MAX;
    call->attrs[call->attr_count++] = (TenonAttr){name, TENON_ATTR_INTS, (uint32_t)from->count, from->values};
    return allowed || hook_decline(call, "an argument is outside the range that PyTorch allows");
}

bool hook_run(struct hook_call *call, uint32_t flags) {
    TenonArg inputs[MAX_TENSORS] = {0}, outputs[MAX_TENSORS] = {0};
    for (size_t i = 0; i < call->input_count; i++) inputs[i].tensor = &call->inputs[i].dl;
    struct invocation invocation;
    invocation.name = call->op;
    invocation.library = &torch_library;
    invocation.call =
        (TenonCall){0, inputs, call->input_count, outputs, call->output_count, call->attrs, call->attr_count};
    invocation.fresh = call->outputs;
    invocation.flags = frozen_mark(inputs, call->input_count) ? 0 : flags;
    const TenonStatus status = invoke(&invocation);
    for (size_t i = 0; i < call->output_count; i++) call->results[i] = call->outputs[i].array;
    /* The registry counts what is unsupported. */
    if (status != TENON_OK && status != TENON_UNSUPPORTED) hook_decline(call, invocation.message);
    return status == TENON_OK;
}

/* ---- Layouts ---- */

bool is_contiguous(const DLTensor *tensor) {
    int64_t span = 1;
    for (int d = tensor->ndim - 1; d >= 0; span *= tensor->shape[d--])
        if (tensor->shape[d] > 1 && tensor->strides[d] != span) return false;
    return true;
}

/* From the channels, through the spatial axes from the last, to the batch, each stride must clear the dimension
 * before it. Where channels-first would fit as well, as when all sizes but the batch's are 1, that wins. */
bool looks_channels_last(const DLTensor *tensor) {
    const int64_t *shape = tensor->shape, *strides = tensor->strides;
    if (tensor->ndim < 4 || tensor->ndim > 5 || strides[1] == 0) return false;
    int64_t span = strides[1] * shape[1];
    for (int d = tensor->ndim - 1; d >= 2; d--) {
        if (strides[d] < span) return false;
        span = strides[d] * shape[d];
    }
    return strides[0] >= span && span != strides[1];
}
