/* Runs an operator into outputs that the caller's library allocates. */
#include "registry/lib/huge_pages.h"
#include "registry/python/core.h"

#include "dlpack_bridge/view.h"

const struct named_dtype dtypes[DTYPE_COUNT] = {
    {"float32", {kDLFloat, 32, 1}},
    {"int64", {kDLInt, 64, 1}},
    {"bfloat16", {kDLBfloat, 16, 1}},
    {"float16", {kDLFloat, 16, 1}},
    {"float64", {kDLFloat, 64, 1}},
    {"int8", {kDLInt, 8, 1}},
    {"int16", {kDLInt, 16, 1}},
    {"int32", {kDLInt, 32, 1}},
    {"uint8", {kDLUInt, 8, 1}},
    {"uint16", {kDLUInt, 16, 1}},
    {"uint32", {kDLUInt, 32, 1}},
    {"uint64", {kDLUInt, 64, 1}},
    {"bool", {kDLBool, 8, 1}},
    {"complex32", {kDLComplex, 32, 1}},
    {"complex64", {kDLComplex, 64, 1}},
    {"complex128", {kDLComplex, 128, 1}},
    {"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    {"float8_e4m3fnuz", {kDLFloat8_e4m3fnuz, 8, 1}},
    {"float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    {"float8_e5m2fnuz", {kDLFloat8_e5m2fnuz, 8, 1}},
};

void tensor_add_batch(struct tensor *tensor) {
    memmove(tensor->shape + 1, tensor->shape, tensor->dl.ndim * sizeof(int64_t));
    memmove(tensor->strides + 1, tensor->strides, tensor->dl.ndim * sizeof(int64_t));
    tensor->shape[0] = 1;
    tensor->dl.ndim++;
}

static void impose_layout(DLTensor *tensor, enum layout layout) {
    if (layout == LAYOUT_PREFERRED) return;
    struct view view = view_dense(NULL, DTYPE_U8, tensor->ndim, tensor->shape);
    view_set_dense(&view, layout == LAYOUT_CHANNELS_LAST && tensor->ndim > 2);
    memcpy(tensor->strides, view.stride, tensor->ndim * sizeof(int64_t));
}

static bool allocate(struct fresh *fresh, const struct library *library) {
    DLTensor *tensor = &fresh->tensor.dl;
    impose_layout(tensor, fresh->layout);
    DLTensor array = *tensor;
    array.ndim -= fresh->unbatched;
    array.shape += fresh->unbatched;
    array.strides += fresh->unbatched;
    fresh->array = library->allocate(&array);
    if (!fresh->array) return false;
    tensor->data = array.data;
    ask_for_huge_pages(tensor);
    return true;
}

/* Infer writes to every output that it is shown, so one that the caller supplies is shown as a stand-in. */
static TenonStatus infer(struct invocation *invocation, TenonArg *described, const TenonContext *context) {
    TenonCall call = invocation->call;
    for (size_t i = 0; i < call.output_count; i++) {
        struct tensor *tensor = &invocation->fresh[i].tensor;
        tensor->dl.shape = tensor->shape;
        tensor->dl.strides = tensor->strides;
        described[i] = call.outputs[i];
        if (described[i].tensor) tensor->dl.dtype = described[i].tensor->dtype;
        if (described[i].tensor || invocation->fresh[i].wanted) described[i].tensor = &tensor->dl;
    }
    call.outputs = described;
    return tenon_infer(registry, invocation->name, &call, context);
}

/* The registry has no GPU memory to lend. The library's allocator works in stream order, so the workspace may be
 * released as soon as the work is queued. */
static TenonStatus run_on_gpu(const struct invocation *invocation, DLDevice device, TenonContext context) {
    const TenonOperator *op = tenon_registry_find(registry, invocation->name, device.device_type);
    TenonNeeds needs = {.size = TENON_NEEDS_SIZE};
    TenonStatus status = op->query(op, NULL, &invocation->call, &context, &needs);
    if (status != TENON_OK) return status;
    DLTensor bytes = {NULL, device, 1, {kDLUInt, 8, 1}, &(int64_t){(int64_t)needs.workspace_bytes}, &(int64_t){1}, 0};
    void *workspace = invocation->library->allocate(&bytes);
    if (!workspace) {
        snprintf(context.message, context.message_bytes, "%s: cannot allocate %zu bytes of workspace", op->name,
                 needs.workspace_bytes);
        return TENON_NO_MEMORY;
    }
    context.workspace = bytes.data;
    context.workspace_bytes = needs.workspace_bytes;
    status = tenon_run(registry, invocation->name, &invocation->call, &context, invocation->flags);
    invocation->library->release(workspace);
    return status;
}

TenonStatus invoke(struct invocation *invocation) {
    TenonCall *call = &invocation->call;
    const struct library *library = invocation->library;
    TenonContext context = {
        .size = TENON_CONTEXT_SIZE, .message = invocation->message, .message_bytes = sizeof invocation->message};
    call->size = TENON_CALL_SIZE;
    TenonArg described[call->output_count + 1];
    TenonStatus status = infer(invocation, described, &context);
    for (size_t i = 0; i < call->output_count && status == TENON_OK; i++) {
        if (!invocation->fresh[i].wanted) continue;
        call->outputs[i] = described[i];
        if (allocate(&invocation->fresh[i], library)) continue;
        status = TENON_NO_MEMORY;
        snprintf(context.message, context.message_bytes, "%s: cannot allocate an output of shape %s", invocation->name,
                 shape_text(described[i].tensor->ndim, described[i].tensor->shape).text);
    }
    if (status == TENON_OK) {
        const DLDevice device = call->inputs[0].tensor->device;
        if (library->lend) library->lend(&context, device);
        if (device.device_type != kDLCPU) status = run_on_gpu(invocation, device, context);
        else status = tenon_run(registry, invocation->name, call, &context, invocation->flags);
    }
    for (size_t i = 0; i < call->output_count && status != TENON_OK; i++) {
        if (invocation->fresh[i].array) library->release(invocation->fresh[i].array);
        invocation->fresh[i].array = NULL;
    }
    return status;
}
