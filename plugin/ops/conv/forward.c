/* The operators conv and conv_transpose. */
#include "plugin/ops/conv/engine.h"
#include "plugin/ops/conv/quantized.h"

#include <float.h>

#define ACTIVATIONS "none, relu, leaky_relu, bounded_relu, sigmoid, tanh, gelu, elu, silu"

#define INPUTS(weight_doc)                                                                                         \
    {"x", "(N, C, spatial...) with 1 to 3 spatial axes.", TENON_SPEC_BLOCKED, 0},                                  \
        {"weight", weight_doc, TENON_SPEC_WEIGHT, 0}, {"bias", "(out channels).", TENON_SPEC_OPTIONAL, 0}, {       \
        "residual", "Shaped like y, and added before the activation.", TENON_SPEC_OPTIONAL | TENON_SPEC_BLOCKED, 0 \
    }

#define ACTIVATION_ATTRS                                                                                              \
    STRING_ATTR("activation", "none", "One of " ACTIVATIONS "."),                                                     \
        EMPTY_ATTR("alpha", TENON_ATTR_FLOATS,                                                                        \
                   "The slope of leaky_relu (default 0.01), the bound of bounded_relu (6) or the scale of elu (1)."), \
        STRING_ATTR("input_activation", "none", "The same for x, before any padding."),                               \
        EMPTY_ATTR("input_alpha", TENON_ATTR_FLOATS, "Its alpha.")

static const TenonArgSpec inputs[] = {INPUTS("(out channels, C / groups, taps...).")};
static const TenonArgSpec outputs[] = {
    {"y", "(N, out channels, spatial...). Of x's dtype, unless another is requested.",
     TENON_SPEC_BLOCKED | TENON_SPEC_ADD_TO, 0},
};
static const TenonAttrSpec attrs[] = {CONV_ATTRS, ACTIVATION_ATTRS};
static const char *const samples[] = {
    "conv x=2x8x5x6 weight=4x8x3x3 bias=4 padding=1",
    "conv x=2x48x20x20:cl weight=32x48x3x3 bias=32 padding=1 activation=relu",
    "conv x=1x32x400 weight=32x32x7 residual=1x32x400 dilation=3 padding=9 input_activation=leaky_relu input_alpha=0.1",
    "conv x=1x16x6x9x10:cl weight=24x16x3x3x3 padding=1 padding_mode=reflect activation=silu",
    "conv x=1x3x30x30:c8 weight=32x3x7x7 stride=2 padding=3 y=:c16",
    "conv x=1x64x14x14 weight=24x64x1x1",
    "conv x=1x24x9x9:cl weight=24x1x3x3 stride=2 padding=1 groups=24",
    "conv x=1x6x19:f16 weight=4x3x3:f16 stride=2 dilation=3 groups=2 padding=2 padding_end=-1",
    "conv x=1x64x16x16:bf16 weight=64x64x2x2:bf16 bias=64:bf16 stride=2",
};

static const TenonArgSpec transposed_inputs[] = {
    INPUTS("(C, out channels / groups, taps...)."),
    {"weight_scale", "With i8 or u8: f32, one value or (out channels).", TENON_SPEC_OPTIONAL, 0},
    {"weight_zero_point", "With i8 or u8: of the weight's dtype, one value or (out channels).", TENON_SPEC_OPTIONAL, 0},
};
static const TenonArgSpec transposed_outputs[] = {
    {"y", "(N, out channels, spatial...). Of x's dtype, or f32 for i8 and u8, unless another is requested.",
     TENON_SPEC_BLOCKED | TENON_SPEC_ADD_TO, 0},
};
static const TenonAttrSpec transposed_attrs[] = {
    CONV_TRANSPOSE_ATTRS,
    ACTIVATION_ATTRS,
    EMPTY_ATTR("x_scale", TENON_ATTR_FLOATS, "Of an i8 or u8 x. Default: 1."),
    EMPTY_ATTR("x_zero_point", TENON_ATTR_INTS, "Of an i8 or u8 x. Default: 0."),
    EMPTY_ATTR("y_scale", TENON_ATTR_FLOATS, "Of an i8 or u8 y. Default: 1."),
    EMPTY_ATTR("y_zero_point", TENON_ATTR_INTS, "Of an i8 or u8 y. Default: 0."),
};
static const char *const transposed_samples[] = {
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

struct job {
    struct problem p;
    struct conv_plan plan;
};

/* Its alpha is the attribute after it. */
static bool read_activation(struct call *call, int index, struct activation *activation) {
    const enum activation_kind kind = attr_choice(call, index, ACTIVATIONS);
    const bool bounded = kind == ACTIVATION_BOUNDED_RELU;
    *activation = (struct activation){kind, bounded ? 6 : kind == ACTIVATION_ELU ? 1 : 0.01F};
    if (!attr_present(call, index + 1)) return call->status == TENON_OK;
    const char *name = call->attrs[index + 1]->name;
    if (!bounded && kind != ACTIVATION_LEAKY_RELU && kind != ACTIVATION_ELU)
        return INVALID(call, "%s is given; only leaky_relu, bounded_relu and elu take it", name);
    const double alpha = attr_float(call, index + 1);
    if (!(alpha >= (bounded ? 0 : -FLT_MAX) && alpha <= FLT_MAX))
        return INVALID(call, "%s is %g; it must be finite%s", name, alpha, bounded ? " and not negative" : "");
    activation->alpha = (float)alpha;
    return call->status == TENON_OK;
}

static bool check_either(struct call *call, bool transposed, struct problem *p) {
    const struct view *x = &call->in[IN_X], *weight = &call->in[IN_WEIGHT], *y = &call->out[0];
    int64_t shape[5];
    if (!geometry_read(call, transposed, x, weight, &p->g, shape) ||
        !read_activation(call, ATTR_ACTIVATION, &p->activation) ||
        !read_activation(call, ATTR_INPUT_ACTIVATION, &p->input_activation))
        return false;
    const bool bytes = transposed && (DTYPE_BIT(x->dtype) & BYTE_DTYPES);
    expect_dtype(call, x, FLOAT_DTYPES | (transposed ? BYTE_DTYPES : 0));
    expect_dtype(call, weight, bytes ? BYTE_DTYPES : FLOAT_DTYPES);
    for (int i = IN_BIAS; i <= IN_RESIDUAL; i++) expect_dtype(call, &call->in[i], FLOAT_DTYPES);
    if (y->item) expect_dtype(call, y, FLOAT_DTYPES | (bytes ? BYTE_DTYPES | DTYPE_BIT(DTYPE_I32) : 0));
    const enum dtype usual = bytes ? DTYPE_F32 : x->dtype, dtype = y->item ? y->dtype : usual;
    return expect_shape(call, &call->in[IN_BIAS], 1, &shape[1]) &&
           expect_shape(call, &call->in[IN_RESIDUAL], x->ndim, shape) &&
           (!transposed || quantized_check(call, dtype, &shape[1], p)) &&
           call_output(call, 0, dtype_to_dlpack(dtype), x->ndim, shape,
                       view_is_channels_last(x) || view_is_channels_last(weight));
}

static bool check(struct call *call, void *job) {
    return check_either(call, false, job);
}

static bool check_transposed(struct call *call, void *job) {
    return check_either(call, true, job);
}

/* Run takes them again, since a misaligned tensor may have given way to a copy. */
static void take_views(const struct call *call, struct problem *p) {
    p->x = view_as_5d(&call->in[IN_X]);
    p->weight = view_as_5d(&call->in[IN_WEIGHT]);
    p->y = view_as_5d(&call->out[0]);
    p->bias = call->in[IN_BIAS];
    if (call->in[IN_RESIDUAL].present) p->residual = view_as_5d(&call->in[IN_RESIDUAL]);
    p->constant = input_is_constant(call, IN_WEIGHT);
}

/* The shared workspace starts with the tables of i8 and u8, each of this many floats. */
static int64_t table_floats(const struct problem *p) {
    return is_integer(p) ? round_up(p->y.shape[DIM_C], 16) : 0;
}

static bool schedule(struct call *call, void *argument) {
    struct job *job = argument;
    take_views(call, &job->p);
    conv_schedule(&job->p, call->context.concurrency, &job->plan);
    call->algorithm = job->plan.name;
    call->shared_bytes = QUANTIZED_TABLES * table_floats(&job->p) * sizeof(float) + job->plan.shared_bytes;
    call->worker_bytes = job->plan.worker_bytes;
    call->max_workers = job->plan.workers;
    call->reuse_weights = call->mode == MODE_QUERY && conv_repays_hash(&job->p, &job->plan);
    return true;
}

static bool run(struct call *call, void *argument) {
    struct job *job = argument;
    struct problem *p = &job->p;
    take_views(call, p);
    if (is_integer(p)) quantized_load(call, (float *)call->shared, table_floats(p), p);
    return conv_run(call, p, &job->plan, call->shared + QUANTIZED_TABLES * table_floats(p) * sizeof(float));
}

const struct op conv_op = {OP_RECORD("conv", "Convolution in 1D, 2D or 3D.", kDLCPU, inputs, outputs, attrs, samples),
                           sizeof(struct job), check, schedule, run};

const struct op conv_transpose_op = {OP_RECORD_AT(2, "conv_transpose", "Transposed convolution in 1D, 2D or 3D.",
                                                  kDLCPU, transposed_inputs, transposed_outputs, transposed_attrs,
                                                  transposed_samples),
                                     sizeof(struct job), check_transposed, schedule, run};
