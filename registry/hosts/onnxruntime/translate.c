#include "registry/hosts/onnxruntime/translate.h"

#include <string.h>

OrtStatus *status_from_tenon(TenonStatus status, const char *message) {
    switch (status) {
    case TENON_OK: return NULL;
    case TENON_UNSUPPORTED: return ort->CreateStatus(ORT_NOT_IMPLEMENTED, message);
    case TENON_INVALID:
    case TENON_BAD_INDEX: return ort->CreateStatus(ORT_INVALID_ARGUMENT, message);
    default: return ort->CreateStatus(ORT_FAIL, message);
    }
}

DLTensor *open_slot(struct slot *slot) {
    slot->tensor = (DLTensor){.device = {kDLCPU, 0}, .shape = slot->shape, .strides = slot->strides};
    return &slot->tensor;
}

/* Unsigned, since an empty tensor's other dimensions may be huge. The plugin refuses those. */
void set_dense_strides(DLTensor *tensor) {
    uint64_t stride = 1;
    for (int d = tensor->ndim - 1; d >= 0; d--) {
        tensor->strides[d] = (int64_t)stride;
        if (tensor->shape[d] > 0) stride *= (uint64_t)tensor->shape[d];
    }
}

static void exchange(int64_t *pair) {
    const int64_t first = pair[0];
    pair[0] = pair[1];
    pair[1] = first;
}

void swap_axes(DLTensor *tensor, int axis) {
    exchange(&tensor->shape[axis - 1]);
    exchange(&tensor->strides[axis - 1]);
}

OrtStatus *add_input(struct request *request, const char *name, const struct tensor *tensor, int ndim) {
    const size_t index = request->call.input_count++;
    request->inputs[index] = (TenonArg){0};
    if (!tensor->present) return NULL;
    const bool ranked = tensor->ndim != TENON_UNKNOWN;
    if (ranked && tensor->ndim != ndim)
        return REFUSE("%s has %d dimensions; it must have %d", name, tensor->ndim, ndim);
    DLTensor *view = request->inputs[index].tensor = open_slot(&request->input_slots[index]);
    view->data = (void *)tensor->data;
    view->dtype = tensor->dtype;
    view->ndim = ndim;
    for (int d = 0; d < ndim; d++) view->shape[d] = ranked ? tensor->shape[d] : TENON_UNKNOWN;
    set_dense_strides(view);
    return NULL;
}

DLTensor *last_input(struct request *request) {
    return request->inputs[request->call.input_count - 1].tensor;
}

void add_ints(struct request *request, const char *name, int count, const int64_t *values) {
    const size_t index = request->call.attr_count++;
    memcpy(request->ints[index], values, count * sizeof *values);
    request->attrs[index] = (TenonAttr){name, TENON_ATTR_INTS, count, request->ints[index]};
}

void add_int(struct request *request, const char *name, int64_t value) {
    add_ints(request, name, 1, &value);
}

void add_text(struct request *request, const char *name, const char *text) {
    request->attrs[request->call.attr_count++] = (TenonAttr){name, TENON_ATTR_STRING, strlen(text), text};
}

OrtStatus *request_translate(const struct onnx_operator *op, const struct node *node, struct request *request) {
    request->awaits_sizes = false;
    request->call = (TenonCall){
        .size = TENON_CALL_SIZE, .inputs = request->inputs, .outputs = request->outputs, .attrs = request->attrs};
    for (int i = 0; i < MAX_OUTPUTS; i++) {
        request->outputs[i] = (TenonArg){.tensor = node->wanted[i] ? open_slot(&request->output_slots[i]) : NULL};
        request->swapped[i] = 0;
        if (node->wanted[i]) request->call.output_count = i + 1;
    }
    return op->translate(node, request);
}

OrtStatus *ask_operator(const TenonOperator *op, const TenonCall *call) {
    char message[256] = "";
    const TenonContext context = {.size = TENON_CONTEXT_SIZE, .message = message, .message_bytes = sizeof message};
    return status_from_tenon(op->infer(op, call, &context), message);
}

OrtStatus *allocate_output(OrtKernelContext *host, size_t index, DLTensor *tensor) {
    OrtValue *value;
    TRY(ort->KernelContext_GetOutput(host, index, tensor->shape, tensor->ndim, &value));
    TRY(ort->GetTensorMutableData(value, &tensor->data));
    set_dense_strides(tensor);
    return NULL;
}
