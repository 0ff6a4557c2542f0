#include "registry/hosts/onnxruntime/kernel.h"

#include "registry/hosts/onnxruntime/session.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* ONNX Runtime offers constant weights one at a time and then frees them, but a layer takes all at once. So the
 * kernel holds copies until the first run. It holds them for good if some other weight is not constant. */
struct kernel {
    OrtKernelImpl base;
    struct session *session;
    const struct onnx_operator *op;
    struct node node; /* Its inputs are the constant weights, without data. */
    void *copies[MAX_INPUTS];
    pthread_mutex_t lock;
    TenonLayer *_Atomic layer;
};

static OrtStatus *take_weight(OrtKernelImpl *base, const OrtValue *value, int index, OrtAllocator *allocator,
                              OrtSharedPrePackedWeightCache *cache, bool *taken) {
    (void)allocator, (void)cache;
    struct kernel *kernel = (struct kernel *)base;
    *taken = kernel->op->weights >> index & 1;
    if (!*taken) return NULL;
    struct tensor *weight = &kernel->node.inputs[index];
    size_t bytes;
    TRY(tensor_from_value(value, weight));
    TRY(ort->GetTensorSizeInBytes(value, &bytes));
    kernel->copies[index] = malloc(bytes + 1);
    if (!kernel->copies[index]) return failure(ORT_FAIL, "no memory for a weight of %zu bytes", bytes);
    if (bytes) memcpy(kernel->copies[index], weight->data, bytes);
    weight->data = NULL;
    return NULL;
}

static void free_copies(struct kernel *kernel) {
    for (int i = 0; i < MAX_INPUTS; i++) {
        free(kernel->copies[i]);
        kernel->copies[i] = NULL;
    }
}

/* ---- A run ---- */

/* Adds this run's inputs to the constant ones, and tells whether the latter are all of the weights. */
static OrtStatus *read_inputs(const struct kernel *kernel, OrtKernelContext *context, struct node *node,
                              bool *weights_are_constant) {
    size_t count;
    TRY(ort->KernelContext_GetInputCount(context, &count));
    *weights_are_constant = true;
    for (size_t i = 0; i < count; i++) {
        const OrtValue *value = NULL;
        if (!node->inputs[i].present) TRY(ort->KernelContext_GetInput(context, i, &value));
        if (!value) continue;
        TRY(tensor_from_value(value, &node->inputs[i]));
        if (kernel->op->weights >> i & 1) *weights_are_constant = false;
    }
    return NULL;
}

static void lend_copies(const struct kernel *kernel, struct node *node) {
    for (int i = 0; i < MAX_INPUTS; i++)
        if (kernel->copies[i]) node->inputs[i].data = kernel->copies[i];
}

static OrtStatus *build_request(const struct kernel *kernel, const struct node *node, const TenonContext *context,
                                struct request *request) {
    TRY(request_translate(kernel->op, node, request));
    return status_from_tenon(tenon_infer(kernel->session->registry, kernel->op->name, &request->call, context),
                             context->message);
}

static OrtStatus *create_layer(struct kernel *kernel, struct node node, const TenonContext *context) {
    struct request request;
    lend_copies(kernel, &node);
    TRY(build_request(kernel, &node, context, &request));
    for (size_t arg = 0; arg < request.call.input_count; arg++)
        for (int i = 0; request.inputs[arg].tensor && i < MAX_INPUTS; i++)
            if (kernel->copies[i] && request.inputs[arg].tensor->data == kernel->copies[i])
                request.inputs[arg].flags = TENON_ARG_CONSTANT;
    TenonLayer *layer;
    TRY(status_from_tenon(
        tenon_layer_create(kernel->session->registry, kernel->op->name, &request.call, context, &layer),
        context->message));
    free_copies(kernel);
    kernel->layer = layer;
    return NULL;
}

static OrtStatus *ensure_layer(struct kernel *kernel, const struct node *node, const TenonContext *context) {
    if (kernel->layer) return NULL;
    pthread_mutex_lock(&kernel->lock);
    OrtStatus *status = kernel->layer ? NULL : create_layer(kernel, *node, context);
    pthread_mutex_unlock(&kernel->lock);
    return status;
}

static OrtStatus *allocate_outputs(OrtKernelContext *context, struct request *request) {
    for (size_t i = 0; i < request->call.output_count; i++) {
        DLTensor *tensor = request->outputs[i].tensor;
        if (!tensor) continue;
        if (request->swapped[i]) swap_axes(tensor, request->swapped[i]);
        TRY(allocate_output(context, i, tensor));
        if (request->swapped[i]) swap_axes(tensor, request->swapped[i]);
    }
    return NULL;
}

static OrtStatus *compute(OrtKernelImpl *base, OrtKernelContext *host) {
    struct kernel *kernel = (struct kernel *)base;
    const struct onnx_operator *op = kernel->op;
    char message[MESSAGE_BYTES];
    const TenonContext context = pool_context(&kernel->session->pool, host, message);
    struct node node = kernel->node;
    bool constant;
    TRY(read_inputs(kernel, host, &node, &constant));
    if (constant) TRY(ensure_layer(kernel, &node, &context));
    else lend_copies(kernel, &node);

    struct request request;
    TRY(build_request(kernel, &node, &context, &request));
    TRY(allocate_outputs(host, &request));
    TRY(status_from_tenon(constant ? tenon_layer_run(kernel->layer, &request.call, &context)
                                   : tenon_run(kernel->session->registry, op->name, &request.call, &context, 0),
                          message));
    if (op->finish) op->finish(&request);
    return NULL;
}

/* ---- Its life ---- */

static void release(OrtKernelImpl *base) {
    struct kernel *kernel = (struct kernel *)base;
    tenon_layer_destroy(kernel->layer);
    free_copies(kernel);
    pthread_mutex_destroy(&kernel->lock);
    free(kernel);
}

static OrtStatus *create_kernel(void *op, const OrtKernelInfo *info, OrtKernelImpl **created) {
    struct node node = {0};
    const OrtEp *provider;
    struct kernel *kernel;
    TRY(node_from_kernel(info, &node));
    TRY(ep_api->KernelInfo_GetEp(info, &provider));
    TRY(ALLOCATE(kernel, 1));
    *kernel = (struct kernel){
        .base = {OLDEST_API, .Compute = compute, .Release = release, .PrePackWeight = take_weight},
        .session = (struct session *)provider,
        .op = op,
        .node = node,
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    *created = &kernel->base;
    return NULL;
}

/* ---- The operators ---- */

static const struct onnx_operator *const operators[] = {&onnx_conv_transpose, &onnx_max_pool, &onnx_max_unpool,
                                                        &onnx_lstm, &onnx_projected_lstm};
enum { OPERATOR_COUNT = sizeof operators / sizeof(void *) };

const struct onnx_operator *kernel_operator(const char *type) {
    for (int i = 0; i < OPERATOR_COUNT; i++)
        if (strcmp(operators[i]->type, type) == 0) return operators[i];
    return NULL;
}

const char *kernel_refusal(const struct onnx_operator *op, const struct vertex *vertex) {
    if (op != &onnx_max_pool || (vertex->output_count > 1 && vertex->outputs[1])) return NULL;
    return "without Indices and outside a region, it is quicker in the layout of the stock provider";
}

/* A kernel takes any type: the plugin's infer decides. */
static OrtStatus *add_kernel(OrtKernelRegistry *kernels, OrtKernelDefBuilder *builder, const struct onnx_operator *op) {
    OrtKernelDef *definition;
    TRY(ep_api->KernelDefBuilder_SetExecutionProvider(builder, PROVIDER_NAME));
    TRY(ep_api->KernelDefBuilder_SetDomain(builder, op->domain));
    TRY(ep_api->KernelDefBuilder_SetOperatorType(builder, op->type));
    TRY(ep_api->KernelDefBuilder_SetSinceVersion(builder, 1, op->last_version));
    TRY(ep_api->KernelDefBuilder_Build(builder, &definition));
    OrtStatus *status = ep_api->KernelRegistry_AddKernel(kernels, definition, create_kernel, (void *)op);
    ep_api->ReleaseKernelDef(definition);
    return status;
}

OrtStatus *kernels_register(OrtKernelRegistry *kernels) {
    for (int i = 0; i < OPERATOR_COUNT; i++) {
        OrtKernelDefBuilder *builder;
        TRY(ep_api->CreateKernelDefBuilder(&builder));
        OrtStatus *status = add_kernel(kernels, builder, operators[i]);
        ep_api->ReleaseKernelDefBuilder(builder);
        TRY(status);
    }
    return NULL;
}
