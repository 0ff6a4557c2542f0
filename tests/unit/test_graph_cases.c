/* The graph's text, known values, limits and messages, and small programs with results that can be written down. */
#include "tests/unit/support/support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define VALUES(...) ((double[]){__VA_ARGS__})
#define GRAPH(text, ...) ((struct test_call){"graph", {__VA_ARGS__}, .attrs = {STRING("program", text)}})

/* first, first + step, ... */
static struct tensor *ramp(int ndim, const int64_t *shape, double first, double step) {
    struct tensor *tensor = tensor_new(F32, ndim, shape, ROW_MAJOR);
    for (int64_t i = 0; i < tensor->count; i++) tensor_set(tensor, i, first + step * (double)i);
    return tensor;
}

static struct tensor *constant(struct tensor *tensor) {
    tensor->flags = TENON_ARG_CONSTANT;
    return tensor;
}

static bool gives_as(DLDataType dtype, struct test_call call, int ndim, const int64_t *shape, const double *values,
                     double tolerance) {
    bool right = true;
    for (int64_t fuse = 0; fuse < 2; fuse++) {
        call.attrs[2] = INT_LIST("fuse", 1, &fuse);
        call.outputs[0] = tensor_new(dtype, ndim, shape, random_strided());
        right = right && call_succeeds(&call) && tensor_matches(call.outputs[0], values, tolerance);
    }
    return right;
}

static bool gives(struct test_call call, int ndim, const int64_t *shape, const double *values) {
    return gives_as(F32, call, ndim, shape, values,
                    1e-6 * max_abs(values, tensor_new(U8, ndim, shape, ROW_MAJOR)->count));
}

/* ---- Faults that fusing compilers have shipped ---- */

#define X_AND_W "x = input(0); w = weight(0); "

static void groups_stay_apart(void) {
    struct test_call call =
        GRAPH(X_AND_W "y = conv(x, w, groups=2); output(y)", tensor_of(F32, SHAPE(1, 4, 1, 1), VALUES(0, 0, 0, 1)),
              ramp(SHAPE(16, 2, 1, 1), 1, 0));
    CU_ASSERT(gives(call, SHAPE(1, 16, 1, 1), VALUES(0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1)));
}

static void same_padding_counts_dilation_and_puts_the_odd_cell_last(void) {
    struct tensor *x = ramp(SHAPE(1, 1, 5), 1, 1);
    CU_ASSERT(gives(
        GRAPH(X_AND_W "y = conv(x, w, dilation=2, auto_pad=SAME_UPPER); output(y)", x, ramp(SHAPE(1, 1, 3), 1, 0)),
        SHAPE(1, 1, 5), VALUES(4, 6, 9, 6, 8)));
    CU_ASSERT(gives(GRAPH(X_AND_W "y = conv(x, w, auto_pad=same_upper); output(y)", x, ramp(SHAPE(1, 1, 2), 1, 0)),
                    SHAPE(1, 1, 5), VALUES(3, 5, 7, 9, 5)));
    CU_ASSERT(gives(GRAPH(X_AND_W "y = conv(x, w, auto_pad=same_lower); output(y)", x, ramp(SHAPE(1, 1, 2), 1, 0)),
                    SHAPE(1, 1, 5), VALUES(1, 3, 5, 7, 9)));
}

static void a_full_size_constant_is_added(void) {
    struct tensor *addend = constant(ramp(SHAPE(1, 136, 28, 28), 0, 1));
    struct test_call call =
        GRAPH(X_AND_W "k = weight(1); c = conv(x, w, groups=4); y = add(c, k); output(y)",
              ramp(SHAPE(1, 136, 28, 28), 1, 0), constant(ramp(SHAPE(136, 34, 1, 1), 1, 0)), NULL, addend);
    CU_ASSERT(gives(call, SHAPE(1, 136, 28, 28), tensor_values(ramp(SHAPE(1, 136, 28, 28), 34, 1))));
}

static void a_residual_that_lives_on_is_unchanged(void) {
    struct tensor *x = ramp(SHAPE(1, 1, 4), 1, 1), *w = ramp(SHAPE(1, 1, 1), 2, 0);
    CU_ASSERT(gives(
        GRAPH(X_AND_W "a = conv(x, w); c = conv(a, w); s = add(c, a); t = conv(s, w); y = sub(t, a); output(y)", x, w),
        SHAPE(1, 1, 4), VALUES(10, 20, 30, 40)));
    CU_ASSERT(gives(GRAPH(X_AND_W "a = conv(x, w); v = slice(a, starts=-1, ends=-9, axes=2, steps=-1); c = conv(x, w, "
                                  "padding=0, stride=1, groups=1);"
                                  "s = add(c, v); y = conv(s, w); output(y)",
                          x, w),
                    SHAPE(1, 1, 4), VALUES(20, 20, 20, 20)));
}

static void an_f64_operand_is_declined_not_narrowed(void) {
    struct test_call call =
        GRAPH(X_AND_W "k = input(1); c = conv(x, w); y = add(c, k); output(y)", ramp(SHAPE(1, 1, 4), 1, 1),
              ramp(SHAPE(1, 1, 1), 1, 0), tensor_random(F64, SHAPE(1, 1, 4), ROW_MAJOR));
    CU_ASSERT(call_fails(&call, TENON_UNSUPPORTED, "k = input: input[1] is f64"));
}

static void batch_norm_scales_the_bias_too(void) {
    struct test_call call = GRAPH(
        X_AND_W "b = weight(1); c = conv(x, w, b, groups=2); k = constant(values=[3, 4]); v = constant(values=[4, 16]);"
                "y = batch_norm(c, k, b, k, v, epsilon=0); output(y)",
        ramp(SHAPE(1, 2, 1), 1, 1), constant(ramp(SHAPE(2, 1, 1), 2, 0)), NULL, constant(ramp(SHAPE(2), 10, 10)));
    CU_ASSERT(gives(call, SHAPE(1, 2, 1), VALUES(23.5, 40)));
}

static void a_crop_is_not_taken_for_less_padding(void) {
    struct tensor *x = ramp(SHAPE(1, 1, 5), 1, 1), *w = ramp(SHAPE(1, 1, 3), 1, 0);
    CU_ASSERT(gives(GRAPH(X_AND_W "p = pad(x, pads=[-1, -1], axes=2); y = conv(p, w); output(y)", x, w), SHAPE(1, 1, 1),
                    VALUES(9)));
    CU_ASSERT(gives(GRAPH(X_AND_W "p = pad(x, pads=[-1, -1], axes=2); y = conv(p, w, padding=1); output(y)", x, w),
                    SHAPE(1, 1, 3), VALUES(5, 9, 7)));
}

static void a_mask_is_counted_exactly(void) {
    struct tensor *mask = ramp(SHAPE(1, 1, 42), 1, 0), *ones = constant(ramp(SHAPE(1, 1, 41), 1, 0));
    CU_ASSERT(gives_as(F32, GRAPH(X_AND_W "c = conv(x, w); y = div(c, 41); output(y)", mask, ones), SHAPE(1, 1, 2),
                       VALUES(1, 1), 0));
    CU_ASSERT(gives_as(F32, GRAPH(X_AND_W "y = avg_pool(x, kernel=41, stride=1); output(y)", mask, ones),
                       SHAPE(1, 1, 2), VALUES(1, 1), 0));
    CU_ASSERT(gives_as(F32, GRAPH(X_AND_W "y = mean(w); output(y)", mask, ones), SHAPE(1, 1, 1), VALUES(1), 0));
}

static void padding_is_not_activated(void) {
    struct test_call call = GRAPH(X_AND_W "s = sigmoid(x); t = add(s, 1); y = conv(t, w, padding=1); output(y)",
                                  ramp(SHAPE(1, 1, 3), 0, 0), ramp(SHAPE(1, 1, 3), 1, 0));
    CU_ASSERT(gives(call, SHAPE(1, 1, 3), VALUES(3, 4.5, 3)));
}

/* ---- Nodes that the random graphs leave out ---- */

/* EnCodec's padding to a whole number of frames, as PyTorch exports it. */
static const char *const framing =
    "x = input(0)  # (N, C, T)\n"
    "sizes = shape(x); length = gather(sizes, -1); real = cast(length, dtype=f32)\n"
    "hop = given(1); ratio = div(real, hop); frames = ceil(ratio); whole = mul(frames, hop)\n"
    "extra = sub(whole, length); list = unsqueeze(extra, axes=0); one = constant(values=1)\n"
    "zeros = expand(0, shape=4); all = concat(one, list, zeros); pairs = reshape(all, shape=[-1, 2])\n"
    "turned = slice(pairs, starts=-1, ends=-9223372036854775807, steps=-1); ends = transpose(turned)\n"
    "y = pad(x, pads=ends, mode=reflect)\n"
    "output(y)";

static void amounts_follow_from_shapes(void) {
    struct test_call call = GRAPH(framing, ramp(SHAPE(1, 1, 6), 1, 1));
    call.attrs[1] = INTS("given", 0, 4);
    CU_ASSERT(gives(call, SHAPE(1, 1, 9), VALUES(2, 1, 2, 3, 4, 5, 6, 5, 4)));
    CU_ASSERT(gives_as(
        I64,
        GRAPH("x = input(0); n = size(x); m = mul(n, 16777217); r = mod(-7, n); k = less(r, 3); w = where(k, 0, m);"
              "y = constant(values=[w, r]); output(y)",
              ramp(SHAPE(2, 3), 0, 0)),
        SHAPE(2), VALUES(100663302, 5), 0));
}

static bool infers(const char *text, int ndim, int64_t *shape, int result_ndim, const int64_t *result_shape) {
    const TenonOperator *op = find_operator("graph");
    int64_t sizes[TENON_MAX_RANK], strides[TENON_MAX_RANK];
    DLTensor x = {NULL, {kDLCPU, 0}, ndim, F32, shape, NULL, 0}, y = {.shape = sizes, .strides = strides};
    char message[256] = "";
    const TenonCall call = {
        TENON_CALL_SIZE, &(TenonArg){.tensor = &x}, 1, &(TenonArg){.tensor = &y}, 1, &STRING("program", text), 1};
    if (op->infer(op, &call, &(TenonContext){.size = TENON_CONTEXT_SIZE, message, sizeof message}) != TENON_OK)
        return !puts(message);
    return y.ndim == result_ndim && memcmp(sizes, result_shape, result_ndim * sizeof *sizes) == 0;
}

static void unknown_sizes_give_unknown_sizes(void) {
#define ONE_NODE(text) "x = input(0); y = " text "; output(y)"
    CU_ASSERT(infers(framing, SHAPE(-1, 8, -1), SHAPE(-1, 8, -1)));
    CU_ASSERT(infers(ONE_NODE("reshape(x, shape=[0, 4, -1], copy_zeros=1)"), SHAPE(2, 8, -1), SHAPE(2, 4, -1)));
    CU_ASSERT(infers(ONE_NODE("concat(x, x, axis=1)"), SHAPE(-1, 8, 5), SHAPE(-1, 16, 5)));
    CU_ASSERT(infers(ONE_NODE("conv(x, x, stride=2)"), SHAPE(4, -1, -1, 3), SHAPE(4, 4, -1, 1)));
    CU_ASSERT(infers(ONE_NODE("resize(x, scales=[2, 3])"), SHAPE(-1, -1, -1, 3), SHAPE(-1, -1, -1, 9)));
    CU_ASSERT(infers(ONE_NODE("max_pool(x, kernel=2)"), SHAPE(-1, 3, -1, 6), SHAPE(-1, 3, -1, 3)));
    CU_ASSERT(infers(ONE_NODE("group_norm(x, groups=4)"), SHAPE(-1, -1, -1), SHAPE(-1, -1, -1)));
    CU_ASSERT(infers(ONE_NODE("mean(x, axes=[2, 3], keepdims=0)"), SHAPE(-1, 3, -1, -1), SHAPE(-1, 3)));
}

static void cells_move_as_the_hosts_move_them(void) {
    struct tensor *deep = ramp(SHAPE(1, 8, 1, 1), 0, 1), *line = ramp(SHAPE(1, 1, 4), 1, 1);
    CU_ASSERT(
        gives(GRAPH(ONE_NODE("pixel_shuffle(x, factor=2)"), deep), SHAPE(1, 2, 2, 2), VALUES(0, 1, 2, 3, 4, 5, 6, 7)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("pixel_shuffle(x, factor=2, order=dcr)"), deep), SHAPE(1, 2, 2, 2),
                    VALUES(0, 2, 4, 6, 1, 3, 5, 7)));
    CU_ASSERT(
        gives(GRAPH("x = input(0); _, _, y = split(x, axis=1); output(y)", deep), SHAPE(1, 2, 1, 1), VALUES(6, 7)));
    CU_ASSERT(gives(GRAPH("x = input(0); _, y = split(x, axis=1, sizes=[1, 3, 4]); output(y)", deep), SHAPE(1, 3, 1, 1),
                    VALUES(1, 2, 3)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("gather(x, -2, axis=2)"), line), SHAPE(1, 1), VALUES(3)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("squeeze(x, axes=[0, -2])"), line), SHAPE(4), VALUES(1, 2, 3, 4)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("pad(x, pads=[-5, 3], axes=2, value=7)"), line), SHAPE(1, 1, 2), VALUES(7, 7)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("resize(x, sizes=7, mode=linear, coordinates=align_corners)"), line), SHAPE(1, 1, 7),
                    VALUES(1, 1.5, 2, 2.5, 3, 3.5, 4)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("resize(x, scales=0.5, coordinates=half_pixel, rounding=round_prefer_ceil)"), line),
                    SHAPE(1, 1, 2), VALUES(2, 4)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("resize(x, sizes=[1, 2, 3], rounding=ceil)"), line), SHAPE(1, 2, 3),
                    VALUES(1, 3, 4, 1, 3, 4)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("avg_pool(x, kernel=3, ceil_mode=1)"), line), SHAPE(1, 1, 2), VALUES(2, 4)));
    CU_ASSERT(gives(GRAPH("x = input(0); p, i = max_pool(x, kernel=2); n = neg(p); s = shape(x); y = max_unpool(n, i, "
                          "output_size=s); output(y)",
                          line),
                    SHAPE(1, 1, 4), VALUES(0, -2, 0, -4)));
    CU_ASSERT(gives_as(I64, GRAPH("x = input(0); _, i = max_pool(x, kernel=2); output(i)", line), SHAPE(1, 1, 2),
                       VALUES(1, 3), 0));
}

static void sums_and_norms(void) {
    struct tensor *x = tensor_of(F32, SHAPE(2, 2), VALUES(3, 4, 6, -8));
    CU_ASSERT(gives(GRAPH(ONE_NODE("weight_norm(x, 10)"), x), SHAPE(2, 2), VALUES(6, 8, 6, -8)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("layer_norm(x, 2, 1, epsilon=0)"), x), SHAPE(2, 2), VALUES(-1, 3, 3, -1)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("variance(x, axes=0, keepdims=0, correction=1)"), x), SHAPE(2), VALUES(4.5, 72)));
    CU_ASSERT(gives(GRAPH(ONE_NODE("sum(x, axes=1)"), ramp(SHAPE(2, 0), 0, 0)), SHAPE(2, 1), VALUES(0, 0)));
    CU_ASSERT(gives(GRAPH(X_AND_W "b = constant(values=5); y = conv(x, w, b, padding=2); output(y)",
                          ramp(SHAPE(1, 2, 0), 0, 0), ramp(SHAPE(1, 2, 3), 1, 0)),
                    SHAPE(1, 1, 2), VALUES(5, 5)));
}

static void an_infinite_scale_after_a_norm_keeps_each_sign(void) {
    struct test_call call =
        GRAPH(X_AND_W "b = weight(1); n = instance_norm(x, _, b, epsilon=0); y = mul(n, w); output(y)",
              tensor_of(F32, SHAPE(1, 2, 2), VALUES(1, 3, 1, 3)),
              tensor_of(F32, SHAPE(2, 1), VALUES(INFINITY, INFINITY)), NULL, tensor_of(F32, SHAPE(2), VALUES(0, 0.5)));
    CU_ASSERT(gives(call, SHAPE(1, 2, 2), VALUES(-INFINITY, INFINITY, -INFINITY, INFINITY)));
}

static void a_long_average_is_exact_at_its_edges_and_between(void) {
    enum { CELLS = 3000, REACH = 500 };
    static double expected[CELLS];
    for (int i = 0; i < CELLS; i++) expected[i] = (fmax(i - REACH, 0) + fmin(i + REACH, CELLS - 1)) / 2;
    CU_ASSERT(gives(GRAPH(ONE_NODE("avg_pool(x, kernel=1001, stride=1, padding=500, count_include_pad=0)"),
                          ramp(SHAPE(1, 1, CELLS), 0, 1)),
                    SHAPE(1, 1, CELLS), expected));
}

static double gelu_by_tanh(double x) {
    return x / (1 + exp(-2 * sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static double inverse_square(double x) {
    return 1 / (x * x);
}

static double to_f16(double x) {
    return round_to(F16, x);
}

/* Relative to each result, over the whole range of f32. */
static void functions_are_accurate_everywhere(void) {
    static const struct {
        const char *program;
        double (*function)(double), floor;
    } cases[] = {{ONE_NODE("sin(x)"), sin, 0.2},
                 {ONE_NODE("cos(x)"), cos, 0.2},
                 {ONE_NODE("exp(x)"), exp, 1e-37},
                 {ONE_NODE("erf(x)"), erf, 1e-37},
                 {ONE_NODE("pow(x, 0.5)"), sqrt, 0},
                 {ONE_NODE("pow(x, -2)"), inverse_square, 1e-37},
                 {ONE_NODE("cast(x, dtype=f16)"), to_f16, 0},
                 {ONE_NODE("gelu(x, approximate=tanh)"), gelu_by_tanh, 1}};
    struct tensor *x = ramp(SHAPE(6001), 0, 0), *y = ramp(SHAPE(6001), 0, 0);
    for (int i = 3; i < x->count; i++)
        tensor_set(x, i, ldexp(random_real(), (int)(i % 2 ? random_int(-3, 15) : random_int(-120, 127))));
    tensor_set(x, 1, NAN), tensor_set(x, 2, INFINITY);
    for (size_t c = 0; c < COUNT_OF(cases); c++) {
        struct test_call call = GRAPH(cases[c].program, x);
        call.outputs[0] = y;
        CU_ASSERT_FATAL(call_succeeds(&call));
        for (int i = 0; i < x->count; i++) {
            const double got = tensor_get(y, i), due = round_to(F32, cases[c].function(tensor_get(x, i)));
            const bool right =
                got == due || (isnan(got) && isnan(due)) || fabs(got - due) <= 1e-6 * (fabs(due) + cases[c].floor);
            if (!right) printf("\n    %s of %.9g gave %.9g, not %.9g", cases[c].program, tensor_get(x, i), got, due);
            CU_ASSERT_FATAL(right);
        }
    }
}

/* Two LSTMs of one shape, whose weights are slices of the same constants, against the operator. */
static void each_lstm_packs_its_own_weights(void) {
    struct tensor *x = tensor_random(F32, SHAPE(9, 5, 8), ROW_MAJOR),
                  *both = constant(tensor_random(F32, SHAPE(2, 32, 8), ROW_MAJOR));
    struct tensor *y = x;
    for (int layer = 0; layer < 2; layer++) {
        struct tensor *weight = tensor_of(F32, SHAPE(32, 8), tensor_values(both) + layer * 32 * 8);
        struct test_call alone = {
            "lstm", {y, [5] = weight, weight}, .attrs = {STRING("gate_order", "iofg"), FLOATS("clip", 1.5)}};
        y = alone.outputs[0] = tensor_new(F32, SHAPE(9, 5, 8), ROW_MAJOR);
        CU_ASSERT_FATAL(call_succeeds(&alone));
    }
    CU_ASSERT(gives_as(F32,
                       GRAPH(X_AND_W "u = gather(w, 0); v = gather(w, 1); zero = expand(0, shape=[1, 5, 8]);"
                                     "t = lstm(x, zero, zero, _, _, u, u, gate_order=iofg, clip=1.5);"
                                     "y, h = lstm(t, _, _, _, _, v, v, gate_order=iofg, clip=1.5); output(y, h)",
                             x, both),
                       SHAPE(9, 5, 8), tensor_values(y), 1e-5));
}

/* ---- Plans ---- */

static void a_plan_serves_any_program_and_length_without_growing(void) {
    static const char *const programs[] = {
        X_AND_W
        "n = size(x); g = mul(w, 2); k = div(w, n); m = mul(g, k); s = sum(m); t = mul(x, s); y = mean(t); output(y)",
        X_AND_W
        "n = size(x); g = mul(w, 3); k = div(w, n); m = mul(g, k); s = sum(m); t = mul(x, s); y = mean(t); output(y)"};
    const TenonOperator *op = find_operator("graph");
    struct tensor *x = ramp(SHAPE(40), 1, 0), *w = constant(ramp(SHAPE(300), 1, 0)), *y = ramp(SHAPE(1), 0, 0);
    const TenonArg inputs[] = {tensor_arg(x), tensor_arg(w)};
    TenonArg output = tensor_arg(y);
    TenonAttr program = STRING("program", "x = input(0); output(x)");
    const TenonCall call = {TENON_CALL_SIZE, inputs, 2, &output, 1, &program, 1};
    const TenonContext context = {
        .size = TENON_CONTEXT_SIZE, .workspace = doubles_new(1 << 12), .workspace_bytes = 8 << 12};
    TenonPlan *plan;
    CU_ASSERT_EQUAL_FATAL(op->create(op, &call, NULL, &plan), TENON_OK);
    TenonNeeds early = {.size = TENON_NEEDS_SIZE}, late = early;
    for (int length = 1; length <= 40; length++) {
        x->dl_shape[0] = length;
        program = STRING("program", programs[length % 2]);
        CU_ASSERT_EQUAL(op->run(op, plan, &call, &context), TENON_OK);
        CU_ASSERT_DOUBLE_EQUAL(tensor_get(y, 0), 300.0 * (2 + length % 2) / length, 1e-3);
        CU_ASSERT_EQUAL(op->query(op, plan, &call, &context, length <= 2 ? &early : &late), TENON_OK);
    }
    CU_ASSERT_EQUAL(late.plan_bytes, early.plan_bytes);
    op->destroy(op, plan);
}

/* Each call's text, tensors and workspace are new and unreadable afterwards. More kinds come than a plan keeps. */
static void a_kept_schedule_holds_nothing_of_the_hosts(void) {
    static const char text[] = "x = input(0); k = given(0); a = add(x, k); v = slice(a, starts=2, ends=6, axes=2);"
                               "y = max_pool(v, kernel=2, index_scope=plane); r = slice(x, starts=5, ends=6, axes=2);"
                               "z = sub(y, r); output(z, y)";
    const TenonOperator *op = find_operator("graph");
    TenonPlan *plan = NULL;
    for (int turn = 0; turn < 60; turn++) {
        const double offset = (double)random_int(0, turn < 30 ? 1 : 6);
        struct tensor *own = tensor_new(U8, SHAPE(sizeof text), ROW_MAJOR), *workspace = ramp(SHAPE(1 << 15), NAN, 0);
        struct tensor *x = ramp(SHAPE(1, 1, 6), turn, 1), *z = ramp(SHAPE(1, 1, 2), 0, 0),
                      *y = ramp(SHAPE(1, 1, 2), 0, 0);
        const char *program = memcpy(tensor_at(own, 0), text, sizeof text);
        const TenonAttr attrs[] = {STRING("program", program), FLOATS("given", offset)};
        const TenonCall call = {
            TENON_CALL_SIZE, (TenonArg[]){tensor_arg(x)}, 1, (TenonArg[]){tensor_arg(z), tensor_arg(y)}, 2, attrs, 2};
        const TenonContext context = {
            .size = TENON_CONTEXT_SIZE, .workspace = tensor_at(workspace, 0), .workspace_bytes = 4 << 15};
        if (!plan) CU_ASSERT_EQUAL_FATAL(op->create(op, &call, NULL, &plan), TENON_OK);
        CU_ASSERT_EQUAL(op->run(op, plan, &call, &context), TENON_OK);
        CU_ASSERT(tensor_matches(z, VALUES(offset - 2, offset), 0));
        CU_ASSERT(tensor_matches(y, VALUES(turn + offset + 3, turn + offset + 5), 0));
        for (struct tensor *const *used = (struct tensor *[]){own, workspace, x, y, z, NULL}; *used; used++)
            mprotect((*used)->memory, (*used)->memory_bytes, PROT_NONE);
    }
    op->destroy(op, plan);
}

static char *repeated(const char *start, const char *format, int count, const char *end) {
    char *text = (char *)doubles_new(8 * count + 64), *at = stpcpy(text, start);
    for (int i = 0; i < count; i++) at += sprintf(at, format, i + 1, i);
    memcpy(at, end, strlen(end) + 1);
    return text;
}

static void the_workspace_holds_only_what_is_live(void) {
    const TenonOperator *op = find_operator("graph");
    const TenonArg input = tensor_arg(ramp(SHAPE(1000), 0, 0));
    TenonArg output = input;
    const char *text = repeated("v0 = input(0);", "v%d = sin(v%d);", 500, "output(v500)");
    const TenonAttr attrs[] = {STRING("program", text), INTS("fuse", 0)};
    TenonNeeds needs = {.size = TENON_NEEDS_SIZE};
    CU_ASSERT_EQUAL(op->query(op, NULL, &(TenonCall){TENON_CALL_SIZE, &input, 1, &output, 1, attrs, 2}, NULL, &needs),
                    TENON_OK);
    CU_ASSERT(needs.workspace_bytes < 2 * 4000 + 256);
}

static void a_plan_counts_the_schedules_that_it_keeps(void) {
    enum { NODES = 500, LEAST_BYTES_A_NODE = 256 };
    const TenonOperator *op = find_operator("graph");
    const TenonArg input = tensor_arg(ramp(SHAPE(1000), 0, 0));
    TenonArg output = tensor_arg(ramp(SHAPE(1000), 0, 0));
    const TenonAttr program = STRING("program", repeated("v0 = input(0);", "v%d = sin(v%d);", NODES, "output(v500)"));
    const TenonCall call = {TENON_CALL_SIZE, &input, 1, &output, 1, &program, 1};
    TenonPlan *plan;
    CU_ASSERT_EQUAL_FATAL(op->create(op, &call, NULL, &plan), TENON_OK);
    TenonNeeds needs = {.size = TENON_NEEDS_SIZE};
    for (int i = 0; i < 2; i++) CU_ASSERT_EQUAL(op->query(op, plan, &call, NULL, &needs), TENON_OK);
    CU_ASSERT(needs.plan_bytes > (size_t)NODES * LEAST_BYTES_A_NODE);
    op->destroy(op, plan);
}

/* ---- Refusals ---- */

static void a_message_names_the_node_and_the_rule(void) {
    static const struct {
        const char *line;
        TenonStatus status;
        const char *message;
    } cases[] = {
        {"y = add(x, w)", TENON_INVALID,
         "line 2, y = add: a has shape (1, 8, 20) but b has (4, 6, 3); they must broadcast"},
        {"y = conv(x, w)", TENON_INVALID, "line 2, y = conv: weight has 6 input channels but x has 8"},
        {"y = conv(x, x, stride=0)", TENON_INVALID, "y = conv: stride is 0; it must be at least 1"},
        {"y = conv(x, x, dilation=2)", TENON_INVALID, "y = conv: x has 20 cells on spatial axis 0 with its padding"},
        {"y = conv(x)", TENON_INVALID, "y = conv: operand 2 is absent"},
        {"y = softmin(x)", TENON_UNSUPPORTED, "line 2, y = softmin: there is no such node"},
        {"y = relu(x, alpha=1)", TENON_UNSUPPORTED, "y = relu: has no attribute 'alpha'"},
        {"y = elu(x, alpha=1, alpha=2)", TENON_INVALID, "alpha is given twice"},
        {"y = elu(x, alpha=1x)", TENON_INVALID, "'1x' is not a number"},
        {"y = relu(x, x)", TENON_INVALID, "has 2 operands; it takes at most 1"},
        {"y, z = relu(x)", TENON_INVALID, "has 2 results; it gives at most 1"},
        {"y = relu(y)", TENON_INVALID, "'y' is not defined"},
        {"x = relu(x)", TENON_INVALID, "'x' is defined twice"},
        {"2y = relu(x)", TENON_INVALID, "'2y' is not a name"},
        {"y = relu(x", TENON_INVALID, "y = relu: the line ends where ',' or ')' must come"},
        {"y = relu(x) %n", TENON_INVALID, "found '%' where ';' or the end of the line must come"},
        {"output(x)", TENON_INVALID, "line 3: a statement follows output"},
        {"y = input(1)", TENON_INVALID, "input[1] is absent"},
        {"y = given(0)", TENON_INVALID, "given has 0 values"},
        {"y = reshape(x, shape=[7, -1])", TENON_INVALID,
         "x has shape (1, 8, 20), which has other elements than any multiple of (7, 1)"},
        {"y = reshape(x, shape=w)", TENON_UNSUPPORTED, "shape holds 'w', which is not a known value"},
        {"y = reshape(x, shape=[2.5, 64])", TENON_INVALID, "shape holds 2.5; it must hold whole numbers"},
        {"y = transpose(x, perm=[0, 1, -2])", TENON_INVALID, "perm names axis 1 twice"},
        {"y = concat(x, w, axis=1)", TENON_INVALID, "they may differ only on axis 1"},
        {"y, z = split(x, axis=1, sizes=[4, 5])", TENON_INVALID, "add up to the 8 cells"},
        {"y = pad(x, pads=[1, 1], axes=2, mode=mirror)", TENON_UNSUPPORTED, "mode is 'mirror'; it must be one of"},
        {"y = expand(x, shape=[1e9, 1e9, 1, 1])", TENON_UNSUPPORTED, "the limit is 2^48 elements"},
        {"y = floor(x)", TENON_UNSUPPORTED, "takes only known values"},
        {"y = group_norm(x, groups=3)", TENON_INVALID, "groups is 3 but x has 8 channels"},
        {"y = max_pool(x, kernel=30)", TENON_INVALID, "line 2, y = max_pool: kernel spans 30 cells"},
        {"_, i = max_pool(x, kernel=1); y = add(x, i)", TENON_UNSUPPORTED, "y = add: an operand is i64"},
        {"y = lstm(x)", TENON_INVALID, "y = lstm: weight_ih[0] is absent"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char text[256];
        snprintf(text, sizeof text, X_AND_W "\n%s\noutput(y)", cases[i].line);
        struct test_call call = GRAPH(text, ramp(SHAPE(1, 8, 20), 0, 0), ramp(SHAPE(4, 6, 3), 0, 0));
        call.outputs[0] = ramp(SHAPE(1, 8, 20), 0, 0);
        CU_ASSERT(call_fails(&call, cases[i].status, cases[i].message));
    }
    CU_ASSERT(
        call_fails(&GRAPH("x = input(0)", ramp(SHAPE(1), 0, 0)), TENON_INVALID, "the program must end with output"));
}

static void the_longest_program_runs_and_a_longer_one_is_declined(void) {
    struct tensor *x = ramp(SHAPE(2), 0, 1);
    struct test_call call = GRAPH("", x);
    const char *text = repeated("v0 = input(0);", "v%d = add(v%d, 1);", 65535, "output(v65535)");
    call.attrs[0] = STRING("program", text);
    call.outputs[0] = ramp(SHAPE(2), 0, 0);
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], VALUES(65535, 65536), 0));
    text = repeated("v0 = input(0);", "v%d = add(v%d, 1);", 65536, "output(v65536)");
    call.attrs[0] = STRING("program", text);
    CU_ASSERT(call_fails(&call, TENON_UNSUPPORTED, "over 65536 values"));
}

TEST_MAIN(TEST(groups_stay_apart), TEST(same_padding_counts_dilation_and_puts_the_odd_cell_last),
          TEST(a_full_size_constant_is_added), TEST(a_residual_that_lives_on_is_unchanged),
          TEST(an_f64_operand_is_declined_not_narrowed), TEST(batch_norm_scales_the_bias_too),
          TEST(a_crop_is_not_taken_for_less_padding), TEST(a_mask_is_counted_exactly), TEST(padding_is_not_activated),
          TEST(amounts_follow_from_shapes), TEST(unknown_sizes_give_unknown_sizes),
          TEST(cells_move_as_the_hosts_move_them), TEST(sums_and_norms),
          TEST(an_infinite_scale_after_a_norm_keeps_each_sign), TEST(a_long_average_is_exact_at_its_edges_and_between),
          TEST(functions_are_accurate_everywhere), TEST(each_lstm_packs_its_own_weights),
          TEST(a_plan_serves_any_program_and_length_without_growing), TEST(a_kept_schedule_holds_nothing_of_the_hosts),
          TEST(the_workspace_holds_only_what_is_live), TEST(a_plan_counts_the_schedules_that_it_keeps),
          TEST(a_message_names_the_node_and_the_rule), TEST(the_longest_program_runs_and_a_longer_one_is_declined))
