/* The five functions of the ABI, shared by every operator. */
#include "plugin/core/internal.h"

#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 64, NESTED_MESSAGE_BYTES = 512 };

static const struct op *op_of(const struct call *call) {
    return (const struct op *)call->op;
}

static void *job_of(const struct call *call) {
    return call->out + call->out_count;
}

/* Copies what both sides know of a struct that starts with its size. */
static void read_sized(void *to, size_t known_bytes, const void *from) {
    const size_t size = from ? *(const size_t *)from : 0;
    memset(to, 0, known_bytes);
    if (size) memcpy(to, from, size < known_bytes ? size : known_bytes);
}

/* Checks a call. `own` receives the host's TenonCall at this header's size. Pair it with finish. */
static bool begin(struct call *call, TenonCall *own, const TenonCall *given, const TenonContext *context) {
    read_sized(&call->context, TENON_CONTEXT_SIZE, context);
    read_sized(own, TENON_CALL_SIZE, given);
    call->given = own;
    if (!TENON_HAS(own, TenonCall, output_count))
        return INVALID(call, "the call is NULL or its size is %zu; it must be TENON_CALL_SIZE", own->size);
    if (call->mode == MODE_CREATE) own->output_count = 0;
    if ((own->input_count && !own->inputs) || (own->output_count && !own->outputs) || (own->attr_count && !own->attrs))
        return INVALID(call, "the call counts inputs, outputs or attributes at a NULL pointer");
    if (own->input_count > MAX_ARGS || own->output_count > MAX_ARGS)
        return UNSUPPORTED(call, "got %zu inputs and %zu outputs; the limit is %d of each", own->input_count,
                           own->output_count, MAX_ARGS);

    call->in_count = arg_slots(call->op->inputs, call->op->input_count, own->input_count);
    call->out_count = arg_slots(call->op->outputs, call->op->output_count, own->output_count);
    const size_t job_bytes = op_of(call)->job_bytes;
    const size_t bytes = (call->in_count + call->out_count) * sizeof(struct view) + job_bytes;
    call->in = call->nesting.parent ? call_allocate(call, bytes) : malloc(bytes);
    if (!call->in) return call_fail(call, TENON_NO_MEMORY, "cannot allocate the record of a call");
    call->out = call->in + call->in_count;
    memset(job_of(call), 0, job_bytes);
    return read_attrs(call) && read_args(call) && op_of(call)->check(call, job_of(call)) && call->status == TENON_OK;
}

static TenonStatus finish(struct call *call) {
    release_memory(call);
    free(call->in);
    return call->status;
}

static bool has_work(const struct call *call) {
    for (int i = 0; i < call->out_count; i++)
        if (call->out[i].present && view_elements(&call->out[i]) > 0) return true;
    return false;
}

static size_t workspace_bytes(const struct call *call, int workers) {
    const size_t bytes = call->shared_bytes + workers * call->worker_bytes;
    return bytes ? bytes + ALIGNMENT - 1 : 0;
}

static bool schedule(struct call *call) {
    call->algorithm = "none";
    call->max_workers = 1;
    call->context.concurrency = clamp64(call->context.concurrency, 1, MAX_WORKERS);
    if (has_work(call) && !op_of(call)->schedule(call, job_of(call))) return false;
    if ((call->shared_bytes | call->worker_bytes) >> 48)
        return UNSUPPORTED(call, "needs over 2^48 bytes of workspace, which is the limit");
    call->shared_bytes = round_up((int64_t)call->shared_bytes, ALIGNMENT);
    call->worker_bytes = round_up((int64_t)call->worker_bytes, ALIGNMENT);
    call->workers = (int)clamp64(call->max_workers, 1, call->context.concurrency);
    return true;
}

static bool divide_workspace(struct call *call) {
    char *workspace = call->context.workspace;
    const size_t bytes = workspace ? call->context.workspace_bytes : 0;
    if (bytes < workspace_bytes(call, 1))
        return INVALID(call, "the workspace has %zu bytes; it needs at least %zu", bytes, workspace_bytes(call, 1));
    if (!call->context.parallel_for) call->workers = 1;
    while (bytes < workspace_bytes(call, call->workers)) call->workers--;
    static _Alignas(ALIGNMENT) char nothing[1];
    call->shared = workspace_bytes(call, 1) ? workspace + (-(uintptr_t)workspace & (ALIGNMENT - 1)) : nothing;
    call->scratch = call->shared + call->shared_bytes;
    return true;
}

static bool is_misaligned(const struct view *view) {
    const int alignment = view->item & -view->item;
    return (uintptr_t)view->data & (min64(alignment, 8) - 1);
}

/* Runs with each tensor that is off its element's alignment replaced by an aligned copy. The copy keeps
 * the strides, since schedule has seen them. */
static void run_aligned(struct call *call, struct view *view) {
    const struct view *end = call->out + call->out_count;
    while (view < end && !is_misaligned(view)) view++;
    if (view == end) {
        op_of(call)->run(call, job_of(call));
        return;
    }
    const struct view original = *view;
    int64_t lowest, highest;
    view_extent(view, &lowest, &highest);
    char *copy = malloc(highest - lowest + view->item);
    if (!copy) {
        call_fail(call, TENON_NO_MEMORY, "cannot allocate an aligned copy of %s", arg_name(call, view).text);
        return;
    }
    view->data = copy - lowest;
    view_copy_bytes(view, &original);
    run_aligned(call, view + 1);
    if (view >= call->out && call->status == TENON_OK) view_copy_bytes(&original, view);
    free(copy);
}

TenonStatus op_infer(const TenonOperator *self, const TenonCall *given, const TenonContext *context) {
    struct call call = {.op = self, .mode = MODE_INFER};
    TenonCall own;
    begin(&call, &own, given, context);
    return finish(&call);
}

TenonStatus op_create(const TenonOperator *self, const TenonCall *given, const TenonContext *context,
                      TenonPlan **plan) {
    struct call call = {.op = self, .mode = MODE_CREATE};
    TenonCall own;
    const bool checked = begin(&call, &own, given, context);
    if (plan) *plan = checked ? plan_new(&call) : NULL;
    else call_fail(&call, TENON_INVALID, "plan is NULL; create needs a place to put it");
    return finish(&call);
}

TenonStatus op_query(const TenonOperator *self, TenonPlan *plan, const TenonCall *given, const TenonContext *context,
                     TenonNeeds *needs) {
    struct call call = {.op = self, .mode = MODE_QUERY, .plan = plan};
    TenonCall own;
    if (!begin(&call, &own, given, context) || !schedule(&call)) return finish(&call);
    if (needs && TENON_HAS(needs, TenonNeeds, workspace_bytes)) {
        const TenonNeeds answer = {.size = needs->size,
                                   .workspace_bytes = workspace_bytes(&call, call.workers),
                                   .min_workspace_bytes = workspace_bytes(&call, 1),
                                   .plan_bytes = plan_bytes(plan),
                                   .flags = call.reuse_weights ? TENON_NEEDS_REUSE_WEIGHTS : 0};
        memcpy(needs, &answer, needs->size < TENON_NEEDS_SIZE ? needs->size : TENON_NEEDS_SIZE);
    } else {
        call_fail(&call, TENON_INVALID, "needs is NULL or its size is unset; it must be TENON_NEEDS_SIZE");
    }
    return finish(&call);
}

TenonStatus op_run(const TenonOperator *self, TenonPlan *plan, const TenonCall *given, const TenonContext *context) {
    struct call call = {.op = self, .mode = MODE_RUN, .plan = plan};
    TenonCall own;
    if (begin(&call, &own, given, context) && check_overlap(&call) && schedule(&call) && divide_workspace(&call)) {
        const double start = log_wanted(&call) ? log_clock() : 0;
        if (has_work(&call)) run_aligned(&call, call.in);
        if (log_wanted(&call) && call.status == TENON_OK) log_call(&call, start);
    }
    return finish(&call);
}

static TenonContext nested_context(const struct call *parent, char *message) {
    TenonContext context = parent->context;
    context.size = TENON_CONTEXT_SIZE;
    context.message = message;
    context.message_bytes = NESTED_MESSAGE_BYTES;
    return context;
}

struct call *nested_begin(const struct op *op, enum mode mode, const TenonCall *given, struct nesting nesting) {
    struct {
        struct call call;
        TenonCall own;
        char message[NESTED_MESSAGE_BYTES];
    } *nested = call_allocate(nesting.parent, sizeof *nested);
    if (!nested) return NULL;
    const TenonContext context = nested_context(nesting.parent, nested->message);
    nested->call = (struct call){.op = &op->record, .mode = mode, .nesting = nesting};
    if (begin(&nested->call, &nested->own, given, &context) && mode == MODE_QUERY) schedule(&nested->call);
    return &nested->call;
}

bool nested_run(struct call *call, struct call *parent, char *shared) {
    call->nesting.parent = parent;
    call->context = nested_context(parent, call->context.message);
    call->mode = MODE_RUN;
    call->plan = parent->plan;
    call->workers = (int)clamp64(call->max_workers, 1, parent->workers);
    call->shared = shared;
    call->scratch = parent->scratch;
    return !has_work(call) || op_of(call)->run(call, job_of(call));
}

void op_destroy(const TenonOperator *self, TenonPlan *plan) {
    (void)self;
    plan_free(plan);
}
