/* The conv_transpose_backward operator. Each gradient is computed on its own, so none depends on which others are
 * asked for. */
#include "plugin/ops/conv/backward.h"
#include "plugin/ops/conv/fold.h"
#include "plugin/ops/conv/phase.h"

enum { IN_DY, IN_X, IN_WEIGHT };
enum { OUT_DX, OUT_DWEIGHT, OUT_DBIAS };

static const TenonArgSpec inputs[] = {
    {"dy", "The gradient of y, before any activation.", TENON_SPEC_BLOCKED, 0},
    {"x", "The forward call's. Only dweight reads its data.", TENON_SPEC_BLOCKED, 0},
    {"weight", "The forward call's. Only dx reads its data.", 0, 0},
};
static const TenonArgSpec outputs[] = {
    {"dx", "Shaped like x.", TENON_SPEC_OPTIONAL | TENON_SPEC_ADD_TO | TENON_SPEC_BLOCKED, 0},
    {"dweight", "Shaped like weight.", TENON_SPEC_OPTIONAL | TENON_SPEC_ADD_TO, 0},
    {"dbias", "(out channels).", TENON_SPEC_OPTIONAL | TENON_SPEC_ADD_TO, 0},
};
static const TenonAttrSpec attrs[] = {GEOMETRY_ATTRS};
static const char *const samples[] = {
    "conv_transpose_backward dy=2x4x10x12 x=2x8x5x6 weight=8x4x4x4 stride=2 padding=1 dx=: dweight=: dbias=:",
    "conv_transpose_backward dy=4x24x48x48:cl x=4x32x24x24:cl weight=32x24x2x2 stride=2 dx=: dweight=: dbias=:",
    "conv_transpose_backward dy=2x20x10x14:cl x=2x20x5x7:cl weight=20x1x4x4 stride=2 padding=1 groups=20 dx=: "
    "dweight=:",
    ("conv_transpose_backward dy=1x6x25:bf16 x=1x6x7:bf16:c8 weight=6x2x4:bf16 stride=3 dilation=2 groups=3 dx=:c8 "
     "dweight=:f32"),
};

struct job {
    struct gradients p;
    struct data_plan data;
    struct weight_plan weight;
    struct bias_plan bias;
    struct problem folded;
    struct phase_plan phase;
    bool data_is_folded;
};

static bool check(struct call *call, void *argument) {
    struct geometry *g = argument;
    const struct view *dy = &call->in[IN_DY], *x = &call->in[IN_X], *weight = &call->in[IN_WEIGHT];
    if (!geometry_read(call, x, weight, g) || !expect_shape(call, dy, x->ndim, g->y_shape)) return false;
    for (int i = IN_DY; i <= IN_WEIGHT; i++) expect_dtype(call, &call->in[i], FLOAT_DTYPES);
    const struct view *like[] = {x, weight, weight};
    const bool channels_last[] = {view_is_channels_last(x), view_is_channels_last(weight), false};
    for (int i = OUT_DX; i <= OUT_DBIAS; i++) {
        const struct view *out = &call->out[i];
        if (out->item) expect_dtype(call, out, FLOAT_DTYPES);
        call_output(call, i, (out->item ? out : like[i])->dl_dtype, i == OUT_DBIAS ? 1 : x->ndim,
                    i == OUT_DBIAS ? &g->y_shape[1] : like[i]->shape, channels_last[i]);
    }
    return call->status == TENON_OK;
}

static bool wanted(const struct call *call, int output) {
    return call->out[output].present && view_elements(&call->out[output]) > 0;
}

static void take_views(const struct call *call, struct gradients *p) {
    p->dy = view_as_5d(&call->in[IN_DY]);
    p->x = view_as_5d(&call->in[IN_X]);
    p->weight = view_as_5d(&call->in[IN_WEIGHT]);
    if (wanted(call, OUT_DX)) p->dx = view_as_5d(&call->out[OUT_DX]);
    if (wanted(call, OUT_DWEIGHT)) p->dweight = view_as_5d(&call->out[OUT_DWEIGHT]);
}

/* The gather route stays in reserve for sums that come out non-finite, which rules out adding to dx. */
static void plan_folded_data(const struct call *call, struct job *job) {
    if (job->p.dx.add_to || job->data.depthwise.channels || !fold_problem(&job->p, &job->folded)) return;
    struct phase_plan phase;
    phase_choose(&job->folded, false, &phase);
    job->data_is_folded = phase.cycles < gather_cycles(&job->p.g);
    if (!job->data_is_folded) return;
    phase_divide(&job->folded, call->context.concurrency, &phase);
    job->phase = phase;
}

static bool schedule(struct call *call, void *argument) {
    struct job *job = argument;
    take_views(call, &job->p);
    if (wanted(call, OUT_DX)) {
        data_gradient_plan(&job->p, &job->data);
        plan_folded_data(call, job);
    }
    if (wanted(call, OUT_DWEIGHT)) weight_gradient_plan(&job->p, &job->weight);
    if (wanted(call, OUT_DBIAS)) bias_gradient_plan(&job->p.dy, &job->bias);
    static const char *const names[2][2] = {{"gather", "gather+folded_dweight"}, {"folded_dx+gather", "folded"}};
    call->algorithm = has_depthwise_gradients(&job->p.g) ? "depthwise" : names[job->data_is_folded][job->weight.folded];
    call->shared_bytes =
        sizeof(float) * max64(max64(job->weight.partial_floats, job->phase.pack_floats), job->bias.shared_floats);
    call->worker_bytes = sizeof(float) * max64(max64(job->data.scratch_floats, job->phase.scratch_floats),
                                               max64(job->weight.scratch_floats, job->bias.scratch_floats));
    const int64_t tiles =
        max64(max64(job->data.tiles, job->phase.tiles), max64(job->weight.tiles * job->weight.splits, job->bias.tiles));
    call->max_workers =
        workers_for_cycles(tiles, (wanted(call, OUT_DX) || wanted(call, OUT_DWEIGHT) ? gather_cycles(&job->p.g) : 0) +
                                      (double)view_elements(&job->p.dy) / 4);
    return true;
}

static bool run(struct call *call, void *argument) {
    struct job *job = argument;
    take_views(call, &job->p);
    const bool folded = job->data_is_folded && fold_problem(&job->p, &job->folded) &&
                        phase_run(call, &job->folded, &job->phase, (float *)call->shared);
    if (call->status != TENON_OK) return false;
    if (wanted(call, OUT_DX) && !folded) data_gradient_run(call, &job->p, &job->data);
    if (wanted(call, OUT_DWEIGHT)) weight_gradient_run(call, &job->p, &job->weight);
    if (wanted(call, OUT_DBIAS)) bias_gradient_run(call, &job->p.dy, &call->out[OUT_DBIAS], &job->bias);
    return true;
}

const struct op conv_transpose_backward_op = {
    OP_RECORD("conv_transpose_backward", "The gradients of conv_transpose.", kDLCPU, inputs, outputs, attrs, samples),
    sizeof(struct job), check, schedule, run};
