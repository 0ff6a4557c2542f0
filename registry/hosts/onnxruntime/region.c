#include "registry/hosts/onnxruntime/region.h"

#include <stdlib.h>
#include <string.h>

/* With constant weights a layer holds them, and ONNX Runtime frees its own. Otherwise every run passes them all, and
 * their plan is found by a hash. */
struct region {
    OrtNodeComputeInfo base;
    struct region *next;
    struct session *session;
    struct program program;
    TenonLayer *layer;
    struct program_call *_Atomic idle; /* The last run's call, which spares the next its infer if no size changes. */
};

static bool is_fed(const struct region *region, const struct port *port) {
    return port->role != OUTPUT && !(port->role == WEIGHT && region->layer);
}

/* ---- A run ---- */

static OrtStatus *run(const struct region *region, OrtKernelContext *host, struct program_call *call) {
    const struct program *program = &region->program;
    struct session *session = region->session;
    EACH_PORT (program, port) {
        if (!is_fed(region, port)) continue;
        const OrtValue *value;
        struct tensor tensor;
        TRY(ort->KernelContext_GetInput(host, port->index, &value));
        TRY(tensor_from_value(value, &tensor));
        TRY(call_bind(call, program, port, &tensor));
    }
    char message[MESSAGE_BYTES];
    const TenonContext context = pool_context(&session->pool, host, message);
    if (!call->is_inferred)
        TRY(status_from_tenon(tenon_infer(session->registry, "graph", &call->call, &context), message));
    call->is_inferred = true;
    EACH_PORT (program, port)
        if (port->role == OUTPUT) TRY(allocate_output(host, port->index, call->call.outputs[port->position].tensor));
    return status_from_tenon(region->layer ? tenon_layer_run(region->layer, &call->call, &context)
                                           : tenon_run(session->registry, "graph", &call->call, &context, 0),
                             message);
}

static void discard(struct program_call *call) {
    if (call) call_close(call);
    free(call);
}

static OrtStatus *compute(OrtNodeComputeInfo *base, void *state, OrtKernelContext *host) {
    (void)state;
    struct region *region = (struct region *)base;
    struct program_call *call = atomic_exchange(&region->idle, NULL);
    OrtStatus *status = NULL;
    if (!call) {
        TRY(ALLOCATE(call, 1));
        status = call_open(call, &region->program, 0, region->session->fuse);
    }
    if (!status) status = run(region, host, call);
    discard(status ? call : atomic_exchange(&region->idle, call));
    return status;
}

static OrtStatus *create_state(OrtNodeComputeInfo *base, OrtNodeComputeContext *context, void **state) {
    (void)context;
    *state = base;
    return NULL;
}

static void release_state(OrtNodeComputeInfo *base, void *state) {
    (void)base, (void)state;
}

/* ---- Its life ---- */

/* A plan serves any program over its weights. The region's own may need ranks that only a run will tell. */
static OrtStatus *create_layer(struct region *region, struct program_call *call) {
    static const char any_program[] = "x = input(0); output(x)";
    TRY(call_open(call, &region->program, 1, true));
    call->attrs[0] = (TenonAttr){"program", TENON_ATTR_STRING, strlen(any_program), any_program};
    call->call.output_count = 0;
    char message[MESSAGE_BYTES];
    const TenonContext context = {
        .size = TENON_CONTEXT_SIZE, .message = message, .message_bytes = sizeof message, .concurrency = 1};
    return status_from_tenon(
        tenon_layer_create(region->session->registry, "graph", &call->call, &context, &region->layer), message);
}

OrtStatus *region_create(struct session *session, struct program *program) {
    struct region *region;
    TRY(ALLOCATE(region, 1));
    *region =
        (struct region){{OLDEST_API, create_state, compute, release_state}, .session = session, .program = *program};
    *program = (struct program){0};
    struct program_call call = {0};
    OrtStatus *status = region->program.has_constant_weights ? create_layer(region, &call) : NULL;
    call_close(&call);
    if (status) {
        regions_free(region);
        return status;
    }
    EACH_PORT (&region->program, port) port->tensor.data = NULL;
    region->next = session->pending;
    session->pending = region;
    return NULL;
}

void regions_free(struct region *first) {
    for (struct region *region = first, *next; region; region = next) {
        next = region->next;
        discard(region->idle);
        tenon_layer_destroy(region->layer);
        program_free(&region->program);
        free(region);
    }
}

/* ---- Meeting its fused node ---- */

struct ends {
    const OrtValueInfo **values; /* the inputs, and then the outputs */
    size_t input_count, output_count;
};

static OrtStatus *read_ends(const OrtNode *node, struct ends *ends) {
    TRY(ort->Node_GetNumInputs(node, &ends->input_count));
    TRY(ort->Node_GetNumOutputs(node, &ends->output_count));
    TRY(ALLOCATE(ends->values, ends->input_count + ends->output_count));
    TRY(ort->Node_GetInputs(node, ends->values, ends->input_count));
    return ort->Node_GetOutputs(node, ends->values + ends->input_count, ends->output_count);
}

static bool find_port(const struct ends *ends, struct port *port) {
    const OrtValueInfo **values = ends->values + (port->role == OUTPUT ? ends->input_count : 0);
    const size_t count = port->role == OUTPUT ? ends->output_count : ends->input_count;
    for (port->index = 0; port->index < count; port->index++) {
        const char *name;
        if (succeeded(ort->GetValueInfoName(values[port->index], &name)) && strcmp(name, port->name) == 0) return true;
    }
    return false;
}

/* No two regions share an output. */
static OrtStatus *take_pending(struct session *session, const struct ends *ends, OrtNodeComputeInfo **compiled) {
    struct region **link = &session->pending;
    while (*link && !find_port(ends, &(*link)->program.ports[(*link)->program.port_count - 1])) link = &(*link)->next;
    struct region *region = *link;
    if (!region) return failure(ORT_FAIL, "ONNX Runtime fused nodes that Tenon did not claim");
    EACH_PORT (&region->program, port)
        if ((port->role == OUTPUT || is_fed(region, port)) && !find_port(ends, port))
            return failure(ORT_FAIL, "the fused node lacks the value %s", port->name);
    *link = region->next;
    region->next = NULL;
    *compiled = &region->base;
    return NULL;
}

OrtStatus *regions_compile(OrtEp *base, const OrtGraph **graphs, const OrtNode **fused_nodes, size_t count,
                           OrtNodeComputeInfo **compiled, OrtNode **context_nodes) {
    (void)graphs, (void)context_nodes;
    for (size_t i = 0; i < count; i++) {
        struct ends ends = {0};
        OrtStatus *status = read_ends(fused_nodes[i], &ends);
        if (!status) status = take_pending((struct session *)base, &ends, &compiled[i]);
        free(ends.values);
        if (!status) continue;
        regions_release(base, compiled, i);
        return status;
    }
    return NULL;
}

void regions_release(OrtEp *base, OrtNodeComputeInfo **compiled, size_t count) {
    (void)base;
    for (size_t i = 0; i < count; i++) {
        regions_free((struct region *)compiled[i]);
        compiled[i] = NULL;
    }
}
