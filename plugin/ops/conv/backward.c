/* The operators conv_backward and conv_transpose_backward. Each gradient is computed on its own, so none depends on
 * which others are asked for. That of x is the other kind of convolution, of dy with the same weights. */
#include "plugin/ops/conv/bias_gradient.h"
#include "plugin/ops/conv/engine.h"
#include "plugin/ops/conv/schema.h"
#include "plugin/ops/conv/unpad.h"
#include "plugin/ops/conv/weight_gradient/weight_gradient.h"

#include <stdio.h>

enum { GIVEN_DY, GIVEN_X, GIVEN_WEIGHT };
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
static const TenonAttrSpec attrs[] = {CONV_ATTRS}, transposed_attrs[] = {CONV_TRANSPOSE_ATTRS};
static const char *const samples[] = {
    "conv_backward dy=2x4x5x6 x=2x8x10x12 weight=4x8x3x3 stride=2 padding=1 dx=: dweight=: dbias=:",
    "conv_backward dy=4x24x24x24:cl x=4x32x24x24:cl weight=24x32x3x3 padding=1 dx=: dweight=: dbias=:",
    "conv_backward dy=2x32x300 x=2x32x300 weight=32x32x7 padding=3 padding_mode=reflect dx=: dweight=:",
    "conv_backward dy=2x20x5x7:cl x=2x20x5x7:cl weight=20x1x3x3 padding=1 groups=20 dx=: dweight=:",
    "conv_backward dy=1x6x7:bf16 x=1x6x25:bf16:c8 weight=6x2x4:bf16 stride=3 dilation=2 groups=3 dx=:c8 dweight=:f32",
};
static const char *const transposed_samples[] = {
    "conv_transpose_backward dy=2x4x10x12 x=2x8x5x6 weight=8x4x4x4 stride=2 padding=1 dx=: dweight=: dbias=:",
    "conv_transpose_backward dy=4x24x48x48:cl x=4x32x24x24:cl weight=32x24x2x2 stride=2 dx=: dweight=: dbias=:",
    "conv_transpose_backward dy=2x20x10x14:cl x=2x20x5x7:cl weight=20x1x4x4 stride=2 padding=1 groups=20 dx=: "
    "dweight=:",
    ("conv_transpose_backward dy=1x6x25:bf16 x=1x6x7:bf16:c8 weight=6x2x4:bf16 stride=3 dilation=2 groups=3 dx=:c8 "
     "dweight=:f32"),
};

struct job {
    struct geometry g;
    struct conv_plan data;
    struct weight_plan weight;
    struct conv_plan filter; /* in its place, for a long filter */
    struct bias_plan bias;
    char name[64];
};

static bool check_either(struct call *call, bool transposed, struct geometry *g) {
    const struct view *dy = &call->in[GIVEN_DY], *x = &call->in[GIVEN_X], *weight = &call->in[GIVEN_WEIGHT];
    int64_t shape[5];
    if (!geometry_read(call, transposed, x, weight, g, shape) || !expect_shape(call, dy, x->ndim, shape)) return false;
    for (int i = GIVEN_DY; i <= GIVEN_WEIGHT; i++) expect_dtype(call, &call->in[i], FLOAT_DTYPES);
    const struct view *like[] = {x, weight, weight};
    const bool channels_last[] = {view_is_channels_last(x), view_is_channels_last(weight), false};
    for (int i = OUT_DX; i <= OUT_DBIAS; i++) {
        const struct view *out = &call->out[i];
        if (out->item) expect_dtype(call, out, FLOAT_DTYPES);
        call_output(call, i, (out->item ? out : like[i])->dl_dtype, i == OUT_DBIAS ? 1 : x->ndim,
                    i == OUT_DBIAS ? &shape[1] : like[i]->shape, channels_last[i]);
    }
    return call->status == TENON_OK;
}

static bool check(struct call *call, void *job) {
    return check_either(call, false, job);
}

static bool check_transposed(struct call *call, void *job) {
    return check_either(call, true, job);
}

static bool wanted(const struct call *call, int output) {
    return call->out[output].present && view_elements(&call->out[output]) > 0;
}

/* Where padding repeats pixels, the gradient is that of the padded input, at the start of the shared workspace. */
static struct problem data_problem(const struct call *call, const struct geometry *g) {
    struct problem p = {.g = adjoint(*g),
                        .x = view_as_5d(&call->in[GIVEN_DY]),
                        .y = view_as_5d(&call->out[OUT_DX]),
                        .weight = view_as_5d(&call->in[GIVEN_WEIGHT])};
    p.g.padding_mode = PAD_ZEROS;
    if (!repeats_pixels(g)) return p;
    p.y = padded_view(g, &p.y, call->shared);
    for (int a = 0; a < 3; a++) p.g.axes[a].out = p.y.shape[DIM_D + a], p.g.axes[a].pad = 0;
    return p;
}

static size_t padded_bytes(const struct geometry *g, const struct problem *data) {
    return repeats_pixels(g) ? round_up(view_elements(&data->y), 16) * sizeof(float) : 0;
}

/* A transposed convolution's weight has the gradient of the convolution that takes dy to dx. */
static struct problem weight_problem(const struct call *call, const struct geometry *g) {
    struct problem p = {.g = g->transposed ? adjoint(*g) : *g,
                        .x = view_as_5d(&call->in[g->transposed ? GIVEN_DY : GIVEN_X]),
                        .y = view_as_5d(&call->in[g->transposed ? GIVEN_X : GIVEN_DY]),
                        .weight = view_as_5d(&call->out[OUT_DWEIGHT])};
    /* Without pixels, as without images, it is zero. */
    for (struct axis *axis = p.g.axes; axis < p.g.axes + 3; axis++)
        if (axis->in == 0 || axis->out == 0) p.g.batch = 0, axis->in = axis->out = 1;
    return p;
}

/* With hardly any channels a weight gradient would leave vectors empty, unless they run along its many taps. */
static bool is_long_filter(const struct geometry *g) {
    return g->groups == 1 && g->in_channels < 4 && g->out_channels < 4 && g->batch > 0 && kernel_volume(g) >= 64;
}

static struct view with_images_as_channels(struct view view) {
    const struct view given = view;
    view.shape[DIM_N] = given.shape[DIM_C], view.stride[DIM_N] = view_channel_offset(&given, 1);
    view.shape[DIM_C] = given.shape[DIM_N], view.stride[DIM_C] = given.stride[DIM_N];
    view.block = 1; /* Its few channels lie in one block. */
    return view;
}

/* The gradient is the convolution of x by dy, summed over the images, with stride and dilation swapped. */
static struct problem filter_problem(const struct problem *p) {
    struct problem q = {p->g, with_images_as_channels(p->x), .y = with_images_as_channels(p->weight),
                        .weight = with_images_as_channels(p->y)};
    q.g.batch = p->g.in_channels, q.g.in_channels = p->g.batch;
    for (int a = 0; a < 3; a++) {
        const struct axis *axis = &p->g.axes[a];
        q.g.axes[a] = (struct axis){axis->in, axis->kernel, axis->out, axis->dilation, axis->stride, axis->pad};
    }
    return q;
}

static void add_needs(struct call *call, size_t shared_bytes, size_t worker_bytes, int64_t workers) {
    call->shared_bytes = max64((int64_t)call->shared_bytes, (int64_t)shared_bytes);
    call->worker_bytes = max64((int64_t)call->worker_bytes, (int64_t)worker_bytes);
    call->max_workers = max64(call->max_workers, workers);
}

static bool schedule(struct call *call, void *argument) {
    struct job *job = argument;
    if (wanted(call, OUT_DX)) {
        const struct problem p = data_problem(call, &job->g);
        if (!unpad_check(call, &job->g, &p.y)) return false;
        conv_schedule(&p, call->context.concurrency, &job->data);
        add_needs(call, padded_bytes(&job->g, &p) + job->data.shared_bytes, job->data.worker_bytes, job->data.workers);
        if (repeats_pixels(&job->g)) add_needs(call, 0, UNPAD_SCRATCH_FLOATS * sizeof(float), 1);
    }
    if (wanted(call, OUT_DWEIGHT)) {
        const struct problem p = weight_problem(call, &job->g);
        const struct outline *outline = &job->weight.outline;
        if (is_long_filter(&p.g)) {
            const struct problem q = filter_problem(&p);
            conv_schedule(&q, call->context.concurrency, &job->filter);
            add_needs(call, job->filter.shared_bytes, job->filter.worker_bytes, job->filter.workers);
            job->weight.outline.name = job->filter.name;
        } else {
            weight_gradient_plan(&p, &job->weight);
            add_needs(call, outline->shared_bytes, outline->worker_bytes,
                      workers_for_cycles(outline->tiles, outline->cycles));
        }
    }
    if (wanted(call, OUT_DBIAS)) {
        const struct view dy = view_as_5d(&call->in[GIVEN_DY]);
        bias_gradient_plan(&dy, &job->bias);
        add_needs(
            call, job->bias.shared_floats * sizeof(float), job->bias.scratch_floats * sizeof(float),
            workers_for_cycles(job->bias.tiles, (double)view_elements(&dy) / machine.costs.lanes * machine.costs.copy));
    }
    if (call->mode == MODE_RUN)
        snprintf(job->name, sizeof job->name, "%s+%s", job->data.name ? job->data.name : "none",
                 job->weight.outline.name ? job->weight.outline.name : "none");
    call->algorithm = job->name;
    return true;
}

static bool run(struct call *call, void *argument) {
    struct job *job = argument;
    if (wanted(call, OUT_DX)) {
        const struct problem p = data_problem(call, &job->g);
        if (!conv_run(call, &p, &job->data, call->shared + padded_bytes(&job->g, &p))) return false;
        const struct view dx = view_as_5d(&call->out[OUT_DX]);
        if (repeats_pixels(&job->g)) unpad(call, &job->g, &p.y, &dx);
    }
    if (wanted(call, OUT_DWEIGHT)) {
        const struct problem p = weight_problem(call, &job->g);
        const struct problem q = filter_problem(&p);
        if (!is_long_filter(&p.g)) weight_gradient_run(call, &p, &job->weight);
        else if (!conv_run(call, &q, &job->filter, call->shared)) return false;
    }
    const struct view dy = view_as_5d(&call->in[GIVEN_DY]);
    if (wanted(call, OUT_DBIAS)) bias_gradient_run(call, &dy, &call->out[OUT_DBIAS], &job->bias);
    return true;
}

const struct op conv_backward_op = {
    OP_RECORD("conv_backward", "The gradients of conv.", kDLCPU, inputs, outputs, attrs, samples), sizeof(struct job),
    check, schedule, run};

const struct op conv_transpose_backward_op = {OP_RECORD("conv_transpose_backward", "The gradients of conv_transpose.",
                                                        kDLCPU, inputs, outputs, transposed_attrs, transposed_samples),
                                              sizeof(struct job), check_transposed, schedule, run};
