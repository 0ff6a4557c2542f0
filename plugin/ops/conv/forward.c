/* The conv_transpose operator. */
#include "plugin/ops/conv/col2im/col2im.h"
#include "plugin/ops/conv/depthwise.h"
#include "plugin/ops/conv/doubling.h"
#include "plugin/ops/conv/phase.h"
#include "plugin/ops/conv/quantized.h"
#include "plugin/tile/copy.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* Below this, looking up a plan costs more than it saves. */
#define MIN_CYCLES_TO_HASH 50e3

static const TenonArgSpec inputs[] = {
    {"x", "(N, C, spatial...) with 1 to 3 spatial axes.", TENON_SPEC_BLOCKED, 0},
    {"weight", "(C, out channels / groups, taps...).", TENON_SPEC_WEIGHT, 0},
    {"bias", "(out channels).", TENON_SPEC_OPTIONAL, 0},
    {"residual", "Shaped like y, and added before the activation.", TENON_SPEC_OPTIONAL | TENON_SPEC_BLOCKED, 0},
    {"weight_scale", "With i8 or u8: f32, one value or (out channels).", TENON_SPEC_OPTIONAL, 0},
    {"weight_zero_point", "With i8 or u8: of the weight's dtype, one value or (out channels).", TENON_SPEC_OPTIONAL, 0},
};
static const TenonArgSpec outputs[] = {
    {"y", "(N, out channels, spatial...). Of x's dtype, or f32 for i8 and u8, unless another is requested.",
     TENON_SPEC_BLOCKED | TENON_SPEC_ADD_TO, 0},
};
static const TenonAttrSpec attrs[] = {
    GEOMETRY_ATTRS,
    STRING_ATTR("activation", "none", "none, relu, leaky_relu, bounded_relu, sigmoid, tanh or gelu."),
    EMPTY_ATTR("alpha", TENON_ATTR_FLOATS, "The slope of leaky_relu (default 0.01) or the bound of bounded_relu (6)."),
    EMPTY_ATTR("x_scale", TENON_ATTR_FLOATS, "Of an i8 or u8 x. Default: 1."),
    EMPTY_ATTR("x_zero_point", TENON_ATTR_INTS, "Of an i8 or u8 x. Default: 0."),
    EMPTY_ATTR("y_scale", TENON_ATTR_FLOATS, "Of an i8 or u8 y. Default: 1."),
    EMPTY_ATTR("y_zero_point", TENON_ATTR_INTS, "Of an i8 or u8 y. Default: 0."),
};
static const char *const samples[] = {
    "conv_transpose x=2x8x5x6 weight=8x4x4x4 bias=4 stride=2 padding=1",
    "conv_transpose x=2x48x12x12:cl weight=48x32x4x4 bias=32 stride=2 padding=1 activation=relu",
    "conv_transpose x=1x32x3x4x13:cl weight=32x24x2x2x2 stride=2",
    "conv_transpose x=1x32x40x40 weight=32x3x3x3 residual=1x3x79x79:c8 stride=2 padding=1 y=:c16",
    "conv_transpose x=2x24x13x19 weight=24x7x2x2 bias=7 stride=2",
    "conv_transpose x=1x40x21x30 weight=40x2x6x6 stride=2 padding=2",
    "conv_transpose x=1x64x2 weight=64x32x16 bias=32 stride=8",
    "conv_transpose x=1x21x9x11:cl weight=21x32x4x4 stride=2 padding=1",
    "conv_transpose x=1x6x9:f16 weight=6x2x3:f16 stride=2 dilation=3 groups=2 padding=2 padding_end=-1",
    "conv_transpose x=1x24x9x9:cl weight=24x1x4x4 stride=2 padding=1 groups=24",
    "conv_transpose x=1x64x16x16:bf16 weight=64x64x2x2:bf16 bias=64:bf16 stride=2",
    ("conv_transpose x=1x64x9x9:u8:0..255 weight=64x32x3x3:i8:-128..127 weight_scale=32:0.001..0.01 stride=2 "
     "x_scale=0.02 x_zero_point=128 y_scale=0.5 y=:i8"),
};

enum algorithm {
    ALGORITHM_PHASE,
    ALGORITHM_SCATTER,
    ALGORITHM_SCATTER_WINOGRAD,
    ALGORITHM_DEPTHWISE,
    ALGORITHM_DOUBLING
};

struct job {
    struct problem p;
    enum algorithm algorithm;
    struct phase_plan phase;
    struct scatter_plan scatter, scatter_winograd;
    struct depthwise_plan depthwise;
    struct doubling_plan doubling;
};

static bool read_activation(struct call *call, struct problem *p) {
    p->activation = attr_choice(call, ATTR_ACTIVATION, "none, relu, leaky_relu, bounded_relu, sigmoid, tanh, gelu");
    const bool bounded = p->activation == ACTIVATION_BOUNDED_RELU;
    p->alpha = bounded ? 6 : 0.01F;
    if (!attr_present(call, ATTR_ALPHA)) return call->status == TENON_OK;
    if (!bounded && p->activation != ACTIVATION_LEAKY_RELU)
        return INVALID(call, "alpha is given; only leaky_relu and bounded_relu take it");
    const double alpha = attr_float(call, ATTR_ALPHA);
    if (!(alpha >= (bounded ? 0 : -FLT_MAX) && alpha <= FLT_MAX))
        return INVALID(call, "alpha is %g; it must be finite%s", alpha, bounded ? " and not negative" : "");
    p->alpha = (float)alpha;
    return call->status == TENON_OK;
}

static bool check(struct call *call, void *job) {
    struct problem *p = job;
    const struct view *x = &call->in[IN_X], *weight = &call->in[IN_WEIGHT], *y = &call->out[0];
    if (!geometry_read(call, x, weight, &p->g) || !read_activation(call, p)) return false;
    const bool bytes = DTYPE_BIT(x->dtype) & BYTE_DTYPES;
    expect_dtype(call, x, FLOAT_DTYPES | BYTE_DTYPES);
    expect_dtype(call, weight, bytes ? BYTE_DTYPES : FLOAT_DTYPES);
    for (int i = IN_BIAS; i <= IN_RESIDUAL; i++) expect_dtype(call, &call->in[i], FLOAT_DTYPES);
    if (y->item) expect_dtype(call, y, FLOAT_DTYPES | (bytes ? BYTE_DTYPES | DTYPE_BIT(DTYPE_I32) : 0));
    const enum dtype usual = bytes ? DTYPE_F32 : x->dtype, dtype = y->item ? y->dtype : usual;
    return expect_shape(call, &call->in[IN_BIAS], 1, &p->g.y_shape[1]) &&
           expect_shape(call, &call->in[IN_RESIDUAL], x->ndim, p->g.y_shape) && quantized_check(call, dtype, p) &&
           call_output(call, 0, dtype_to_dlpack(dtype), x->ndim, p->g.y_shape,
                       view_is_channels_last(x) || view_is_channels_last(weight));
}

/* Whether the axis takes one input to just its taps. */
static bool copies_kernel(const struct axis *axis) {
    return axis->in == 1 && axis->pad == 0 && axis->dilation == 1 && axis->out == axis->kernel;
}

/* A generator's first layer makes a small image of one pixel. As far as memory allows, that image becomes one row
 * whose kernel is its stride, so that runs are long and nothing overlaps. */
static void merge_axes(struct problem *p) {
    struct view *views[] = {&p->weight, &p->y, &p->residual};
    const size_t count = p->residual.present ? 3 : 2;
    struct axis *w = &p->g.axes[2];
    for (int d = DIM_H; d >= DIM_D && copies_kernel(w) && copies_kernel(&p->g.axes[d - DIM_D]); d--) {
        struct axis *axis = &p->g.axes[d - DIM_D];
        for (size_t i = 0; i < count; i++)
            if (axis->kernel == 1 || views[i]->stride[d] != views[i]->stride[DIM_W] * w->kernel) return;
        w->out = w->stride = w->kernel *= axis->kernel;
        axis->out = axis->stride = axis->kernel = 1;
        for (size_t i = 0; i < count; i++) views[i]->shape[DIM_W] = w->kernel, views[i]->shape[d] = 1;
    }
}

static void take_views(const struct call *call, struct problem *p) {
    p->x = view_as_5d(&call->in[IN_X]);
    p->weight = view_as_5d(&call->in[IN_WEIGHT]);
    p->y = view_as_5d(&call->out[0]);
    if (call->in[IN_RESIDUAL].present) p->residual = view_as_5d(&call->in[IN_RESIDUAL]);
    merge_axes(p);
}

/* The shared workspace holds the bias, any other tables of its size, and then weights that are packed per call. */
static int64_t table_floats(const struct problem *p) {
    return round_up(p->y.shape[DIM_C], 16);
}

static int64_t all_table_floats(const struct problem *p) {
    return table_floats(p) * (1 + (is_integer(p) ? QUANTIZED_TABLES : 0));
}

static double hash_cycles(const struct view *weight) {
    return (double)view_elements(weight) * weight->item / 10;
}

/* Plain scatter multiplies what the definition does, and fills, adds to and copies each output. */
static double least_scatter_cycles(const struct problem *p) {
    const struct geometry *g = &p->g;
    double cycles = (double)g->batch * (double)g->groups * (double)g->in_channels * (double)g->out_channels;
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++)
        cycles *= (double)min64(axis->in, axis->out / axis->stride) * (double)axis->kernel;
    return (cycles / 2 + 8.5 * (double)view_elements(&p->y)) / gemm_kernels()->lanes;
}

/* Returns the estimate of the one that it chose. */
static double choose_algorithm(struct job *job, bool constant) {
    const struct problem *p = &job->p;
    job->algorithm = ALGORITHM_SCATTER;
    if (scatter_takes_tiny(p, &job->scatter)) return 0;
    phase_choose(p, constant, &job->phase);
    depthwise_choose(p, &job->depthwise);
    doubling_choose(p, &job->doubling);
    const double rival = fmin(job->phase.cycles, fmin(job->depthwise.cycles, job->doubling.cycles));
    scatter_choose_winograd(p, rival, &job->scatter_winograd);
    /* Plain scatter is planned only if it could win, or must stand in reserve for the one above. */
    job->scatter.shared_cycles = IMPOSSIBLE;
    if (rival >= fmin(least_scatter_cycles(p), job->scatter_winograd.shared_cycles))
        scatter_choose(p, fmin(rival, job->scatter_winograd.shared_cycles), &job->scatter);
    const double estimates[] = {[ALGORITHM_PHASE] = job->phase.cycles,
                                [ALGORITHM_SCATTER] = job->scatter.shared_cycles,
                                [ALGORITHM_SCATTER_WINOGRAD] = job->scatter_winograd.shared_cycles,
                                [ALGORITHM_DEPTHWISE] = job->depthwise.cycles,
                                [ALGORITHM_DOUBLING] = job->doubling.cycles};
    for (enum algorithm other = 0; other < COUNT_OF(estimates); other++)
        if (estimates[other] < estimates[job->algorithm]) job->algorithm = other;
    return estimates[job->algorithm];
}

static void set_tiles(struct call *call, const char *algorithm, int64_t tiles, int64_t scratch_floats) {
    call->algorithm = algorithm;
    call->max_workers = tiles;
    call->worker_bytes = scratch_floats * sizeof(float);
}

static bool schedule(struct call *call, void *argument) {
    static const char *const scatter_names[] = {"scatter_pixels", "scatter_taps", "scatter_channels"};
    struct job *job = argument;
    const struct problem *p = &job->p;
    take_views(call, &job->p);
    const bool constant = input_is_constant(call, IN_WEIGHT);
    const double cycles = choose_algorithm(job, constant);
    if (!constant && cycles > MIN_CYCLES_TO_HASH) {
        struct phase_plan packed;
        phase_choose(p, true, &packed);
        call->reuse_weights = packed.cycles + hash_cycles(&p->weight) < 0.95 * cycles;
    }

    const int64_t workers = call->context.concurrency;
    call->shared_bytes = all_table_floats(p) * sizeof(float);
    switch (job->algorithm) {
    case ALGORITHM_PHASE:
        phase_divide(p, workers, &job->phase);
        set_tiles(call, phase_name(&job->phase), job->phase.tiles, job->phase.scratch_floats);
        call->shared_bytes += constant ? 0 : job->phase.pack_floats * sizeof(float);
        break;
    case ALGORITHM_SCATTER:
        scatter_divide(p, workers, &job->scatter);
        set_tiles(call, scatter_names[job->scatter.form], job->scatter.tiles, job->scatter.scratch_floats);
        break;
    case ALGORITHM_SCATTER_WINOGRAD: /* The plain one stays in reserve for sums that come out non-finite. */
        scatter_divide(p, workers, &job->scatter_winograd);
        scatter_divide(p, 1, &job->scatter);
        set_tiles(call, "scatter_winograd", job->scatter_winograd.tiles,
                  max64(job->scatter_winograd.scratch_floats, job->scatter.scratch_floats));
        break;
    case ALGORITHM_DEPTHWISE: set_tiles(call, "depthwise", job->depthwise.tiles, job->depthwise.scratch_floats); break;
    case ALGORITHM_DOUBLING:
        doubling_divide(p, workers, &job->doubling);
        set_tiles(call, "doubling", job->doubling.tiles, job->doubling.scratch_floats);
        break;
    }
    call->max_workers = workers_for_cycles(call->max_workers, cycles);
    return true;
}

static bool run(struct call *call, void *argument) {
    struct job *job = argument;
    struct problem *p = &job->p;
    /* Since schedule, a misaligned tensor may have given way to a copy. */
    p->x.data = call->in[IN_X].data, p->weight.data = call->in[IN_WEIGHT].data;
    p->y.data = call->out[0].data, p->residual.data = call->in[IN_RESIDUAL].data;
    float *bias = (float *)call->shared;
    const struct view bias_view = view_dense(bias, DTYPE_F32, 1, &p->y.shape[DIM_C]);
    if (call->in[IN_BIAS].present) copy_view(&bias_view, &call->in[IN_BIAS]);
    else memset(bias, 0, table_floats(p) * sizeof(float));
    p->bias = bias;
    if (is_integer(p)) quantized_load(call, bias + table_floats(p), table_floats(p), p);

    if (job->algorithm == ALGORITHM_SCATTER ||
        (job->algorithm == ALGORITHM_SCATTER_WINOGRAD && !scatter_run(call, p, &job->scatter_winograd)))
        scatter_run(call, p, &job->scatter);
    if (job->algorithm == ALGORITHM_DOUBLING) doubling_run(call, p, &job->doubling);
    if (job->algorithm == ALGORITHM_DEPTHWISE) depthwise_run(call, p, &job->depthwise);
    return job->algorithm != ALGORITHM_PHASE ||
           phase_run(call, p, &job->phase, input_is_constant(call, IN_WEIGHT) ? NULL : bias + all_table_floats(p));
}

const struct op conv_transpose_op = {
    OP_RECORD("conv_transpose", "Transposed convolution in 1D, 2D or 3D.", kDLCPU, inputs, outputs, attrs, samples),
    sizeof(struct job), check, schedule, run};
