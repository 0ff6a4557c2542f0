/* conv_transpose on i8 and u8, against the definition in whole numbers (which f64 holds exactly). */
#include "tests/unit/support/layer.h"

#include <math.h>

enum { X, WEIGHT, BIAS, RESIDUAL, WEIGHT_SCALE, WEIGHT_ZERO_POINT };

static int64_t least_of(DLDataType dtype) {
    return dtype.code == kDLInt ? -128 : 0;
}

static struct test_call random_call(const struct layer *d, DLDataType y, int64_t *x_zero_point) {
    const int ndim = d->rank + 2;
    const DLDataType x = one_in(2) ? U8 : I8, weight = one_in(6) ? U8 : I8;
    struct test_call call = layer_call(d, false);
    call.inputs[X] = tensor_random(x, ndim, d->x_shape, random_layout());
    call.inputs[WEIGHT] = tensor_random(weight, ndim, d->weight_shape, random_strided());
    call.inputs[WEIGHT]->flags = one_in(4) ? 0 : TENON_ARG_CONSTANT;
    if (one_in(4))
        call.inputs[WEIGHT_ZERO_POINT] = tensor_random(weight, one_in(3) ? 0 : 1, &d->y_shape[1], random_strided());
    *x_zero_point = one_in(3) ? 0 : least_of(x) + random_int(0, 255);
    call.attrs[LAYER_ATTRS] = INT_LIST("x_zero_point", 1, x_zero_point);
    call.outputs[0] = tensor_new(y, ndim, d->y_shape, random_layout());
    call.threads = (int)random_int(0, 3);
    return call;
}

static double *exact_sums(const struct layer *d, const struct test_call *call, int64_t x_zero_point) {
    const struct tensor *zero_points = call->inputs[WEIGHT_ZERO_POINT];
    double *x = tensor_values(call->inputs[X]), *weight = tensor_values(call->inputs[WEIGHT]),
           *y = doubles_new(call->outputs[0]->count);
    const int64_t taps = d->kernel[0] * d->kernel[1] * d->kernel[2];
    for (int64_t i = 0; i < call->inputs[X]->count; i++) x[i] -= (double)x_zero_point;
    for (int64_t i = 0; zero_points && i < call->inputs[WEIGHT]->count; i++) {
        const int64_t group = i / taps / d->out_channels / d->in_channels;
        weight[i] -=
            tensor_get(zero_points, (group * d->out_channels + i / taps % d->out_channels) % zero_points->count);
    }
    layer_reference(d, (struct layer_values){.x = x, .weight = weight, .y = y});
    return y;
}

static void sums_are_exact(void) {
    for (int round = 0; round < 500; round++, tensors_free()) {
        const struct layer d =
            layer_random_as(false, one_in(3) ? LAYER_WIDE : round % LAYER_KINDS, round % 8 ? 2e6 : 2e7);
        int64_t zero_point;
        struct test_call call = random_call(&d, I32, &zero_point);
        const bool right =
            call_succeeds(&call) && tensor_matches(call.outputs[0], exact_sums(&d, &call, zero_point), 0);
        if (!right) layer_print(&d, &call);
        CU_ASSERT_FATAL(right);
    }
}

/* Sums far past 2^24, of the products that saturate 16-bit pairs. */
static void extreme_values_do_not_saturate(void) {
    struct layer d = {.rank = 1,
                      .batch = 1,
                      .groups = 1,
                      .in_channels = 4096,
                      .out_channels = 32,
                      .in = {40},
                      .kernel = {4},
                      .stride = {2}};
    layer_set_shapes(&d);
    struct test_call call = layer_call(&d, false);
    struct tensor *x = call.inputs[X] = tensor_new(U8, 3, d.x_shape, ROW_MAJOR);
    struct tensor *weight = call.inputs[WEIGHT] = tensor_new(I8, 3, d.weight_shape, ROW_MAJOR);
    weight->flags = TENON_ARG_CONSTANT;
    for (int64_t i = 0; i < x->count; i++) tensor_set(x, i, 255 - one_in(9));
    for (int64_t i = 0; i < weight->count; i++) tensor_set(weight, i, -128 + one_in(9));
    call.outputs[0] = tensor_new(I32, 3, d.y_shape, ROW_MAJOR);
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], exact_sums(&d, &call, 0), 0));
}

static void zero_points_of_zero_keep_the_route(void) {
    struct layer d = {.rank = 1,
                      .batch = 1,
                      .groups = 1,
                      .in_channels = 128,
                      .out_channels = 64,
                      .in = {200},
                      .kernel = {4},
                      .stride = {2}};
    layer_set_shapes(&d);
    struct test_call call = layer_call(&d, false);
    call.inputs[X] = tensor_random(U8, 3, d.x_shape, ROW_MAJOR),
    call.inputs[WEIGHT] = tensor_random(I8, 3, d.weight_shape, ROW_MAJOR);
    call.outputs[0] = tensor_new(I32, 3, d.y_shape, ROW_MAJOR);
    CU_ASSERT_FATAL(call_succeeds(&call));
    const bool fast = strstr(call.log, "algorithm=matmul");
    call.inputs[WEIGHT_ZERO_POINT] = tensor_of(I8, SHAPE(1), (double[]){0});
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], exact_sums(&d, &call, 0), 0));
    CU_ASSERT_EQUAL(strstr(call.log, "algorithm=matmul") != NULL, fast);
}

static void sums_are_scaled_and_requantized(void) {
    const DLDataType dtypes[] = {F32, U8, I8, BF16};
    for (int round = 0; round < 200; round++, tensors_free()) {
        const struct layer d = layer_random_as(false, one_in(2) ? LAYER_WIDE : random_int(0, LAYER_KINDS - 1), 2e6);
        int64_t zero_point;
        struct test_call call = random_call(&d, dtypes[round % 4], &zero_point);
        const struct tensor *y = call.outputs[0];
        const struct tensor *bias = call.inputs[BIAS] = tensor_random(F32, 1, &d.y_shape[1], random_strided());
        const struct tensor *scales = call.inputs[WEIGHT_SCALE] =
            tensor_random(F32, one_in(4) ? 0 : 1, &d.y_shape[1], random_strided());
        const bool bytes = y->dl.dtype.bits == 8;
        call.attrs[LAYER_ATTRS + 1] = FLOATS("x_scale", 0x1p-12);
        call.attrs[LAYER_ATTRS + 2] = STRING("activation", "leaky_relu");
        call.attrs[LAYER_ATTRS + 3] = bytes ? FLOATS("y_scale", 0.25) : (TenonAttr){0};
        call.attrs[LAYER_ATTRS + 4] = bytes ? INTS("y_zero_point", 7) : (TenonAttr){0};
        double *expected = exact_sums(&d, &call, zero_point), most = 0;
        for (int64_t i = 0; i < y->count; i++) {
            const int64_t channel = i / (y->count / d.batch / d.y_shape[1]) % d.y_shape[1];
            const double sum =
                expected[i] * 0x1p-12 * tensor_get(scales, channel % scales->count) + tensor_get(bias, channel);
            const double least = (double)least_of(y->dl.dtype), active = sum < 0 ? sum * 0.01 : sum;
            expected[i] = bytes ? fmin(fmax(active * 4 + 7, least), least + 255) : active;
            most = fmax(most, fabs(sum));
        }
        CU_ASSERT_FATAL(call_succeeds(&call) && tensor_matches(y, expected, bytes ? 0.501 : 1e-6 * most));
    }
}

static void bad_quantization_is_refused(void) {
    struct test_call call = {
        .op = "conv_transpose",
        .inputs = {tensor_random(U8, SHAPE(1, 2, 3), ROW_MAJOR), tensor_random(I8, SHAPE(2, 4, 1), ROW_MAJOR)},
        .outputs = {tensor_new(F32, SHAPE(1, 4, 3), ROW_MAJOR)}};
    call.attrs[0] = INTS("x_zero_point", -1);
    CU_ASSERT(call_fails(&call, TENON_INVALID, "x_zero_point is -1; it must be at least 0"));
    call.attrs[0] = FLOATS("x_scale", 0);
    CU_ASSERT(call_fails(&call, TENON_INVALID, "x_scale is 0"));
    call.attrs[0] = FLOATS("y_scale", 2);
    CU_ASSERT(call_fails(&call, TENON_INVALID, "y_scale is given but y is f32"));
    call.attrs[0] = (TenonAttr){0};
    call.inputs[WEIGHT_SCALE] = tensor_random(F32, SHAPE(3), ROW_MAJOR);
    CU_ASSERT(call_fails(&call, TENON_INVALID, "weight_scale has shape (3); it must be (4)"));
    call.inputs[WEIGHT_SCALE] = NULL;
    call.inputs[X] = tensor_new(U8, SHAPE(1, 40000, 3), ROW_MAJOR);
    call.inputs[WEIGHT] = tensor_new(I8, SHAPE(40000, 4, 1), ROW_MAJOR);
    CU_ASSERT(call_fails(&call, TENON_UNSUPPORTED, "40000 terms"));
}

TEST_MAIN(TEST(sums_are_exact), TEST(extreme_values_do_not_saturate), TEST(zero_points_of_zero_keep_the_route),
          TEST(sums_are_scaled_and_requantized), TEST(bad_quantization_is_refused))
