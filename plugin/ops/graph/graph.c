/* The graph operator (docs/graph.md). A call parses its program and schedules it for its own sizes, unless the plan has
 * kept the schedule of one just like it. */
#include "plugin/ops/graph/schedule.h"
#include "plugin/ops/graph/statement.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const TenonArgSpec inputs[] = {
    {"input", "What input(i) reads. The first must be present.", TENON_SPEC_OPTIONAL | TENON_SPEC_REPEATED, 0},
    {"weight", "What weight(i) reads.", TENON_SPEC_OPTIONAL | TENON_SPEC_REPEATED | TENON_SPEC_WEIGHT, 0},
};
static const TenonArgSpec outputs[] = {
    {"output", "An operand of output(...): f32, or bf16 or f16 on request.", TENON_SPEC_OPTIONAL | TENON_SPEC_REPEATED,
     0},
};
static const TenonAttrSpec attrs[] = {
    EMPTY_ATTR("program", TENON_ATTR_STRING, "Statements such as y = add(a, b), and then output(...). Required."),
    EMPTY_ATTR("given", TENON_ATTR_FLOATS, "The numbers that given(i) reads. Infer and create may do without."),
    INT_ATTR("fuse", 1, "0 runs each node on its own."),
};
static const char *const samples[] = {
    "graph input=2x20x300 weight=20x20x3 weight[1]=20 output=: program=x=input(0);w=weight(0);b=weight(1);"
    "p=pad(x,pads=[2,0],axes=2,mode=reflect);c=conv(p,w,b);n=instance_norm(c);a=leaky_relu(n);y=add(a,x);output(y)",
    "graph input=1x8x20x24:cl weight=8x8x2x2 weight[1]=4x16x3x3 weight[2]=4x1x1x1 output=: output[1]=: "
    "program=x=input(0);u=weight(0);v=weight(1);g=weight(2);w=weight_norm(v,g);p=max_pool(x,kernel=2);"
    "t=conv_transpose(p,u,stride=2);s=silu(x);j=concat(t,s,axis=1);y=conv(j,w,padding=1);m=mean(y,axes=[2,3]);output(y,"
    "m)",
    "graph input=2x6x9:bf16 weight=24x6 weight[1]=24x6 output=: given=18 program=x=input(0);i=weight(0);h=weight(1);"
    "n=given(0);r=resize(x,sizes=n,mode=linear);t=transpose(r,perm=[2,0,1]);y=lstm(t,_,_,_,_,i,h);output(y)",
};

/* It holds no pointer to the host's memory between calls, and each run binds its data anew. */
struct job {
    struct graph g;
    struct schedule s;
    uint64_t key;
};

static bool fusion_allowed = true;

__attribute__((constructor)) static void read_environment(void) {
    const char *value = getenv("TENON_FUSE");
    fusion_allowed = !value || strcmp(value, "0") != 0;
}

static bool describe_output(struct call *call, int index, const struct node *node) {
    const struct view *output = &call->out[index];
    unsigned dtypes = DTYPE_BIT(node->dtype);
    if (node->dtype == DTYPE_F32) dtypes |= DTYPE_BIT(DTYPE_BF16) | DTYPE_BIT(DTYPE_F16);
    if (node->kind == NODE_KNOWN) dtypes |= DTYPE_BIT(DTYPE_I32) | DTYPE_BIT(DTYPE_I64);
    if (output->item && !expect_dtype(call, output, dtypes)) return false;
    return call_output(call, index, output->item ? output->dl_dtype : dtype_to_dlpack(node->dtype), node->ndim,
                       node->shape, node->by_pixel);
}

/* All that a schedule depends on, given the plan. */
static uint64_t key_of(const struct call *call, bool fuse) {
    const TenonAttr *program = call->attrs[ATTR_PROGRAM], *given = call->attrs[ATTR_GIVEN];
    const int64_t settings[] = {fuse,
                                call->context.concurrency,
                                call->in_count,
                                given->type,
                                (int64_t)hash_bytes(program->values, program->count, 0),
                                (int64_t)hash_bytes(given->values, given->count * sizeof(double), 0)};
    uint64_t key = hash_bytes(settings, sizeof settings, 0);
    for (const struct view *view = call->in; view < call->out + call->out_count; view++) {
        if (!view->present) continue;
        int64_t words[2 + 2 * TENON_MAX_RANK] = {view - call->in, view->dtype};
        for (int d = 0; d < view->ndim; d++) words[2 + 2 * d] = view->shape[d], words[3 + 2 * d] = view->stride[d];
        key = hash_bytes(words, (2 + 2 * view->ndim) * sizeof *words, key);
    }
    return key;
}

static struct job *parse(struct call *call, bool fuse, uint64_t key) {
    const TenonAttr *program = call->attrs[ATTR_PROGRAM];
    struct job *job = call_allocate(call, sizeof *job);
    if (!job) return NULL;
    job->g = (struct graph){.call = call, .fuse = fuse};
    job->key = key;
    for (int i = 0; i < call->in_count; i++) job->g.symbolic |= !view_is_known(&call->in[i]);
    return graph_parse(&job->g, program->values, program->count) ? job : NULL;
}

static bool check(struct call *call, void *slot) {
    const bool fuse = attr_int(call, ATTR_FUSE, 0, 1) && fusion_allowed;
    if (!call->in[0].present) return INVALID(call, "input[0] is absent; it is required");
    if (!attr_present(call, ATTR_PROGRAM)) return INVALID(call, "program is missing; it is required");
    const uint64_t key = call->plan ? key_of(call, fuse) : 0;
    struct job *job = call_resume(call, key);
    if (!job && !(job = parse(call, fuse, key))) return false;
    *(struct job **)slot = job;
    struct graph *g = &job->g;
    g->call = call;
    for (int i = 0; i < call->out_count; i++) {
        if (!call->out[i].present) continue;
        if (i >= g->output_count)
            return INVALID(call, "output[%d] is present but the program has %d outputs", i, g->output_count);
        if (!describe_output(call, i, g->outputs[i])) return false;
    }
    return true;
}

static bool schedule(struct call *call, void *slot) {
    struct job *job = *(struct job **)slot;
    if (!job->s.g) {
        job->s.g = &job->g;
        if (!graph_schedule(&job->s) || !call_keep(call, job->key, job)) return false;
    }
    call->algorithm = job->g.fuse ? "fused" : "node by node";
    call->shared_bytes = job->s.bytes[ARENA_WORKSPACE];
    call->worker_bytes = job->s.worker_bytes;
    call->reuse_weights = job->s.reuse_weights;
    for (const struct step *step = job->s.steps; step; step = step->next)
        call->max_workers = max64(call->max_workers, step->workers);
    return true;
}

/* ---- Running ---- */

static void bind(struct job *job, enum arena arena, char *memory) {
    for (struct buffer *buffer = job->s.buffers; buffer; buffer = buffer->next)
        if (buffer->arena == arena) buffer->data = memory + buffer->offset;
    for (struct node *node = job->g.first; node; node = node->next)
        if (node->buffer && node->buffer->arena == arena) node->view.data = node->buffer->data + node->offset;
}

/* The core may have moved a tensor since schedule saw it, to align it. */
static void bind_arguments(struct call *call, struct job *job) {
    for (struct node *node = job->g.first; node; node = node->next) {
        if (!node->view.present || node->buffer || node_elements(node) == 0) continue;
        if (node->kind == NODE_ARGUMENT) node->view.data = call->in[node->is.index].data;
        if (node->output) node->view.data = call->out[node->output - 1].data;
        if (is_view(node)) node->view.data = node->operands[0]->view.data + (node->offset - node->operands[0]->offset);
    }
}

static void log_step(const struct call *call, const struct step *step, double start) {
    const struct node *node = step->node, *conv = node->kind == NODE_CONV ? node : node->producer;
    const struct place *at = conv ? &conv->place : &node->place;
    char line[1024];
    size_t used = snprintf(line, sizeof line, "graph line %d, %.*s = %.*s", at->line, SPAN(at->result), SPAN(at->name));
    for (int i = 0; conv && i < 2; i++)
        used += snprintf(line + used, sizeof line - used, " %s=%s", i ? "weight" : "x",
                         shape_text(conv->operands[i]->ndim, conv->operands[i]->shape).text);
    if (node->producer) used += snprintf(line + used, sizeof line - used, " up to %.*s", SPAN(node->place.result));
    snprintf(line + used, sizeof line - used, " -> %s: %s%s %.3f ms", shape_text(node->ndim, node->shape).text,
             step->name, step->folded ? ", once" : "", log_clock() - start);
    log_line(call, line);
}

static bool run_steps(struct call *call, struct job *job, bool folded) {
    const int workers = call->workers;
    for (struct step *step = job->s.steps; step && call->status == TENON_OK; step = step->next) {
        if (step->folded != folded) continue;
        const double start = log_wanted(call) ? log_clock() : 0;
        call->workers = (int)clamp64(step->workers, 1, workers);
        if (step->run(call, step) && log_wanted(call)) log_step(call, step, start);
    }
    call->workers = workers;
    return call->status == TENON_OK;
}

static void fold(struct call *call, void *closure, void *pack) {
    struct job *job = closure;
    char *memory = aligned_alloc(64, job->s.bytes[ARENA_FOLDING] + 64);
    if (!memory) {
        call_fail(call, TENON_NO_MEMORY, "cannot allocate %" PRId64 " bytes to fold weights",
                  job->s.bytes[ARENA_FOLDING]);
        return;
    }
    bind(job, ARENA_FOLDED, pack);
    bind(job, ARENA_FOLDING, memory);
    run_steps(call, job, true);
    free(memory);
}

/* What depends on constants alone is one pack, named by what it holds and how that is laid out. */
static bool bind_folded(struct call *call, struct job *job) {
    if (job->s.bytes[ARENA_FOLDED] == 0) return true;
    struct {
        uint64_t before, digest[2];
        int64_t stride[TENON_MAX_RANK];
    } key = {0};
    for (const struct buffer *buffer = job->s.buffers; buffer; buffer = buffer->next) {
        if (buffer->arena != ARENA_FOLDED) continue;
        key.before = hash_bytes(&key, sizeof key, 0);
        memcpy(key.digest, buffer->node->digest, sizeof key.digest);
        memcpy(key.stride, buffer->node->view.stride, sizeof key.stride);
    }
    char *pack = (char *)plan_pack(call, &key, sizeof key, job->s.bytes[ARENA_FOLDED], fold, job);
    if (pack) bind(job, ARENA_FOLDED, pack);
    return pack;
}

static bool run(struct call *call, void *slot) {
    struct job *job = *(struct job **)slot;
    bind_arguments(call, job);
    bind(job, ARENA_WORKSPACE, call->shared);
    return bind_folded(call, job) && run_steps(call, job, false);
}

const struct op graph_op = {OP_RECORD("graph", "A program of nodes, fused.", kDLCPU, inputs, outputs, attrs, samples),
                            sizeof(struct job *), check, schedule, run};
