/* Sends a call to the first plugin that takes it, with a plan, threads and workspace. */
#include "registry/lib/internal.h"

#include <stdlib.h>
#include <string.h>

struct TenonLayer {
    TenonRegistry *registry;
    struct route *route;
    struct lease lease;
};

/* The host's call and context at this header's sizes, with the defaults filled in. */
struct request {
    TenonRegistry *registry;
    TenonCall call;
    TenonContext context;
    uint32_t flags;
    struct lease lease;  /* of a layer that is being made */
    struct route *route; /* being tried */
    uint64_t start;      /* nanoseconds */
    char message[512];
};

static void read_sized(void *to, size_t known_bytes, const void *from) {
    const size_t size = from ? *(const size_t *)from : 0;
    if (size >= known_bytes) {
        memcpy(to, from, known_bytes);
    } else {
        memset(to, 0, known_bytes);
        if (size) memcpy(to, from, size / sizeof(void *) * sizeof(void *));
    }
}

static void begin(struct request *request, TenonRegistry *registry, const TenonCall *call, const TenonContext *given) {
    request->registry = registry;
    read_sized(&request->call, TENON_CALL_SIZE, call);
    if (request->call.size > TENON_CALL_SIZE) request->call.size = TENON_CALL_SIZE;
    TenonContext *context = &request->context;
    read_sized(context, TENON_CONTEXT_SIZE, given);
    context->size = TENON_CONTEXT_SIZE;
    context->message = request->message;
    context->message_bytes = sizeof request->message;
    request->message[0] = '\0';
    if (context->parallel_for) return;
    context->parallel_for = tenon_parallel_for;
    context->pool = &context->concurrency;
    if (context->concurrency <= 0) context->concurrency = tenon_get_num_threads();
}

static TenonStatus finish(const struct request *request, const char *name, TenonStatus status,
                          const TenonContext *given) {
    if (status == TENON_UNSUPPORTED) stats_count_decline(request->registry, name, request->message);
    return status == TENON_OK ? status : fail(given, status, "%s", request->message);
}

static int32_t device_of(const TenonCall *call) {
    for (size_t i = 0; i < call->input_count; i++)
        if (call->inputs[i].tensor) return call->inputs[i].tensor->device.device_type;
    return kDLCPU;
}

static TenonStatus dispatch(struct request *request, const char *name, const TenonContext *given,
                            TenonStatus (*attempt)(struct request *request)) {
    if (!name) return fail(given, TENON_INVALID, "the operator's name is NULL");
    if (request->call.input_count && !request->call.inputs)
        return fail(given, TENON_INVALID, "%s: the call counts inputs at a NULL pointer", name);
    const int32_t device = device_of(&request->call);
    TenonStatus status = TENON_UNSUPPORTED;
    request->route = route_find(request->registry->routes, name, device);
    if (!request->route)
        fail(&request->context, status, "%s: no plugin has this operator for device type %d", name, device);
    while (request->route && (status = attempt(request)) == TENON_UNSUPPORTED)
        request->route = route_find(request->route->next, name, device);
    return finish(request, name, status, given);
}

static TenonStatus attempt_infer(struct request *request) {
    const TenonOperator *op = request->route->op;
    return op->infer(op, &request->call, &request->context);
}

TenonStatus tenon_infer(TenonRegistry *registry, const char *name, const TenonCall *call, const TenonContext *context) {
    struct request request;
    begin(&request, registry, call, context);
    return dispatch(&request, name, context, attempt_infer);
}

static TenonStatus query(const struct request *request, TenonPlan *plan, TenonNeeds *needs) {
    const TenonOperator *op = request->route->op;
    *needs = (TenonNeeds){.size = TENON_NEEDS_SIZE};
    return op->query(op, plan, &request->call, &request->context, needs);
}

/* The NULL plan's id is 0. */
static uint64_t key_of(const struct request *request, uint64_t plan_id) {
    return answer_key(request->route->op, plan_id, &request->call, &request->context);
}

/* As query, without plan_bytes, and mostly from memory. */
static TenonStatus ask(const struct request *request, TenonPlan *plan, uint64_t key, TenonNeeds *needs) {
    struct answers *answers = &request->registry->answers;
    if (answer_recall(answers, key, needs)) return TENON_OK;
    const TenonStatus status = query(request, plan, needs);
    if (status == TENON_OK) answer_keep(answers, key, needs);
    return status;
}

static TenonStatus run(struct request *request, TenonPlan *plan, const TenonNeeds *needs) {
    const TenonOperator *op = request->route->op;
    TenonContext context = request->context;
    const bool lend = !context.workspace && needs->workspace_bytes > 0 && op->device_type == kDLCPU;
    if (lend) {
        context.workspace = workspace_take(&request->registry->workspaces, needs->workspace_bytes);
        context.workspace_bytes = needs->workspace_bytes;
        if (!context.workspace)
            return fail(&context, TENON_NO_MEMORY, "%s: cannot allocate %zu bytes of workspace", op->name,
                        needs->workspace_bytes);
    }
    const TenonStatus status = op->run(op, plan, &request->call, &context);
    if (lend) workspace_return(&request->registry->workspaces, context.workspace);
    return status;
}

static void add_call(struct tally *tally, uint64_t nanoseconds) {
    tally->calls++;
    tally->nanoseconds += nanoseconds;
}

static void count_call(const struct request *request, bool has_packed) {
    struct route *route = request->route;
    const uint64_t nanoseconds = clock_nanoseconds() - request->start;
    add_call(&route->all, nanoseconds);
    if (!has_packed && route->has_run) return;
    route->has_run = true;
    add_call(&route->first, nanoseconds);
}

static TenonStatus run_unplanned(struct request *request, const TenonNeeds *needs) {
    const TenonStatus status = run(request, NULL, needs);
    if (status == TENON_OK) count_call(request, false);
    return status;
}

/* A lease of all zeros runs without a plan. */
static TenonStatus ask_and_run(struct request *request, const struct lease *lease) {
    TenonNeeds needs;
    const uint64_t key = key_of(request, lease->id);
    TenonStatus status = ask(request, lease->plan, key, &needs);
    if (status == TENON_OK) status = run(request, lease->plan, &needs);
    if (status != TENON_OK) return status;
    /* A run may have added packed weights, unless it repeats one that was counted. */
    const bool has_packed = lease->entry && !cache_has_counted(lease, key) &&
                            query(request, lease->plan, &needs) == TENON_OK &&
                            cache_count(&request->registry->cache, lease, key, needs.plan_bytes);
    count_call(request, has_packed);
    return status;
}

static TenonStatus run_cached(struct request *request, struct held *held) {
    struct lease lease;
    TenonStatus status = cache_acquire(&request->registry->cache, held, &request->context, &lease);
    if (status != TENON_OK) return status;
    status = ask_and_run(request, &lease);
    if (lease.entry) cache_release(&request->registry->cache, &lease);
    else if (status == TENON_OK)
        stats_count_decline(request->registry, "cache",
                            "it is at its limit, so these calls ran without packed weights");
    return status;
}

/* What the plan holds follows from the call alone, so until the cache is full the same call gives the same bits. */
static TenonStatus attempt_run(struct request *request) {
    struct held held = {.op = request->route->op, .call = &request->call};
    bool constants = false, weights = false;
    if (!(request->flags & TENON_RUN_WEIGHTS_CHANGE)) held_survey(&held, &constants, &weights);
    if (constants) held.hold = HOLD_CONSTANTS;
    if (weights) {
        TenonNeeds needs;
        const TenonStatus status = ask(request, NULL, key_of(request, 0), &needs);
        if (status == TENON_OK && (needs.flags & TENON_NEEDS_REUSE_WEIGHTS)) held.hold = HOLD_WEIGHTS_TOO;
        else if (!constants) return status == TENON_OK ? run_unplanned(request, &needs) : status;
    }
    if (held.hold != HOLD_NOTHING && held_describe(&held)) return run_cached(request, &held);
    return ask_and_run(request, &(struct lease){0});
}

TenonStatus tenon_run(TenonRegistry *registry, const char *name, const TenonCall *call, const TenonContext *context,
                      uint32_t flags) {
    if (flags & ~(uint32_t)TENON_RUN_WEIGHTS_CHANGE)
        return fail(context, TENON_UNSUPPORTED, "tenon_run got the unknown flags %#x", flags);
    struct request request;
    begin(&request, registry, call, context);
    request.flags = flags;
    request.start = clock_nanoseconds();
    cache_sweep(&registry->cache, request.start);
    return dispatch(&request, name, context, attempt_run);
}

static TenonStatus attempt_create(struct request *request) {
    struct held held = {.op = request->route->op, .call = &request->call, .hold = HOLD_FOR_LAYER};
    if (held_describe(&held))
        return cache_acquire(&request->registry->cache, &held, &request->context, &request->lease);
    /* A constant is malformed. The plugin can say how. */
    TenonPlan *plan;
    const TenonStatus status = held.op->create(held.op, &request->call, &request->context, &plan);
    if (status != TENON_OK) return status;
    held.op->destroy(held.op, plan);
    return fail(&request->context, TENON_INVALID, "%s: a constant input is not a valid tensor", held.op->name);
}

TenonStatus tenon_layer_create(TenonRegistry *registry, const char *name, const TenonCall *call,
                               const TenonContext *context, TenonLayer **layer) {
    *layer = malloc(sizeof **layer);
    if (!*layer) return fail(context, TENON_NO_MEMORY, "cannot allocate a layer");
    struct request request;
    begin(&request, registry, call, context);
    const TenonStatus status = dispatch(&request, name, context, attempt_create);
    if (status == TENON_OK) {
        **layer = (TenonLayer){registry, request.route, request.lease};
    } else {
        free(*layer);
        *layer = NULL;
    }
    return status;
}

TenonStatus tenon_layer_run(TenonLayer *layer, const TenonCall *call, const TenonContext *context) {
    struct request request;
    begin(&request, layer->registry, call, context);
    request.route = layer->route;
    request.start = clock_nanoseconds();
    cache_sweep(&layer->registry->cache, request.start);
    return finish(&request, layer->route->op->name, ask_and_run(&request, &layer->lease), context);
}

void tenon_layer_destroy(TenonLayer *layer) {
    if (!layer) return;
    cache_release(&layer->registry->cache, &layer->lease);
    workspaces_free(&layer->registry->workspaces); /* The largest may have been this layer's. */
    free(layer);
}
