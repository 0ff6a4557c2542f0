#include "registry/hosts/onnxruntime/kernel.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* ONNX Runtime offers constant weights one at a time and then frees them, but a layer takes all at once. So the
 * kernel holds copies until the first run. It holds them for good if some other weight is not constant. */
struct kernel {
    OrtKernelImpl base;
    struct kernel_type type;
    struct node node; /* Its inputs are the constant weights, without data. */
    void *copies[MAX_INPUTS];
    int64_t concurrency;
    pthread_mutex_t lock;
    TenonLayer *_Atomic layer;
};

static OrtStatus *take_weight(OrtKernelImpl *base, const OrtValue *value, int index, OrtAllocator *allocator,
                              OrtSharedPrePackedWeightCache *cache, bool *taken) {
    (void)allocator, (void)cache;
    struct kernel *kernel = (struct kernel *)base;
    *taken = kernel->type.op->weights >> index & 1;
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

/* ---- ONNX Runtime's threads ---- */

struct loop {
    TenonTask task;
    void *closure;
};

static void run_task(void *state, size_t index) {
    const struct loop *loop = state;
    loop->task(loop->closure, (int64_t)index);
}

/* It fails only in a build without this part of the API, and then has run nothing. */
static void parallel_for(void *context, int64_t count, TenonTask task, void *closure) {
    struct loop loop = {task, closure};
    if (succeeded(ort->KernelContext_ParallelFor(context, run_task, count, 0, &loop))) return;
    for (int64_t index = 0; index < count; index++) task(closure, index);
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
        if (kernel->type.op->weights >> i & 1) *weights_are_constant = false;
    }
    return NULL;
}

static void lend_copies(const struct kernel *kernel, struct node *node) {
    for (int i = 0; i < MAX_INPUTS; i++)
        if (kernel->copies[i]) node->inputs[i].data = kernel->copies[i];
}

static OrtStatus *create_layer(struct kernel *kernel, struct node node, const TenonContext *context) {
    struct request request;
    lend_copies(kernel, &node);
    TRY(request_build(kernel->type.registry, kernel->type.op, &node, &request));
    for (size_t arg = 0; arg < request.call.input_count; arg++)
        for (int i = 0; request.inputs[arg].tensor && i < MAX_INPUTS; i++)
            if (kernel->copies[i] && request.inputs[arg].tensor->data == kernel->copies[i])
                request.inputs[arg].flags = TENON_ARG_CONSTANT;
    TenonLayer *layer;
    TRY(status_from_tenon(
        tenon_layer_create(kernel->type.registry, kernel->type.op->name, &request.call, context, &layer),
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
        OrtValue *value;
        if (request->swapped[i]) swap_axes(tensor, request->swapped[i]);
        TRY(ort->KernelContext_GetOutput(context, i, tensor->shape, tensor->ndim, &value));
        TRY(ort->GetTensorMutableData(value, &tensor->data));
        set_dense_strides(tensor);
        if (request->swapped[i]) swap_axes(tensor, request->swapped[i]);
    }
    return NULL;
}

static OrtStatus *compute(OrtKernelImpl *base, OrtKernelContext *host) {
    struct kernel *kernel = (struct kernel *)base;
    const struct onnx_operator *op = kernel->type.op;
    char message[256];
    const TenonContext context = {.size = TENON_CONTEXT_SIZE,
                                  .message = message,
                                  .message_bytes = sizeof message,
                                  .parallel_for = parallel_for,
                                  .pool = host,
                                  .concurrency = kernel->concurrency};
    struct node node = kernel->node;
    bool constant;
    TRY(read_inputs(kernel, host, &node, &constant));
    if (constant) TRY(ensure_layer(kernel, &node, &context));
    else lend_copies(kernel, &node);

    struct request request;
    TRY(request_build(kernel->type.registry, op, &node, &request));
    TRY(allocate_outputs(host, &request));
    TRY(status_from_tenon(constant ? tenon_layer_run(kernel->layer, &request.call, &context)
                                   : tenon_run(kernel->type.registry, op->name, &request.call, &context, 0),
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

/* ONNX Runtime does not tell the size of its pool. A smaller one runs the spare workers after the others, and
 * they find no tile left. */
static int64_t usable_cpus(void) {
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
}

OrtStatus *kernel_create(void *type, const OrtKernelInfo *info, OrtKernelImpl **created) {
    struct node node = {0};
    TRY(node_from_kernel(info, &node));
    struct kernel *kernel = malloc(sizeof *kernel);
    if (!kernel) return failure(ORT_FAIL, "no memory for a kernel");
    *kernel = (struct kernel){
        .base = {OLDEST_API, .Compute = compute, .Release = release, .PrePackWeight = take_weight},
        .type = *(const struct kernel_type *)type,
        .node = node,
        .concurrency = usable_cpus(),
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    *created = &kernel->base;
    return NULL;
}
