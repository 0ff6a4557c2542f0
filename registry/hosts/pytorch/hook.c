/* The plugin's side of a hook: puts a call together from ATen's arguments, and runs it. */
#include "registry/hosts/pytorch/hook.h"

bool hook_decline(const struct hook_call *call, const char *reason) {
    tenon_note_declined(registry, call->hook->op, reason);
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
    invocation.name = call->hook->op;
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
