/* Errors stay local: on ugly data, each cell's error is small beside its own scale, in results and in gradients. */
#include "tests/unit/support/layer.h"

#include <fenv.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum ugliness { MASK, SILENCE, OUTLIERS, RAMP, ONE_PIXEL, OFFSET, UGLINESSES };

static int64_t pixels_of(const struct tensor *t) {
    return t->count / t->shape[0] / t->shape[1];
}

/* Changes whole pixels, or for outliers single values. A masked or silent part is a slab on one axis. */
static void make_ugly(struct tensor *t, enum ugliness kind) {
    const int axis = (int)random_int(2, t->ndim - 1);
    const int64_t pixels = pixels_of(t), edge = random_int(0, t->shape[axis] - 1), lone = random_int(0, pixels - 1);
    int64_t inner = 1;
    for (int d = axis + 1; d < t->ndim; d++) inner *= t->shape[d];
    const double large = pow(10, (double)random_int(1, 9));
    for (int64_t i = 0; i < t->count; i++) {
        const int64_t at = i / inner % t->shape[axis];
        const double value = tensor_get(t, i);
        if (kind == MASK && at >= edge) tensor_set(t, i, -large);
        if ((kind == SILENCE && at >= edge) || (kind == ONE_PIXEL && i % pixels != lone)) tensor_set(t, i, 0);
        if (kind == OUTLIERS && one_in(3000)) tensor_set(t, i, value * large);
        if (kind == RAMP) tensor_set(t, i, value * pow(3, (double)(at % 16)));
        if (kind == OFFSET) tensor_set(t, i, value + 30);
    }
}

/* Each value becomes the largest magnitude among its pixel's channels. */
static double *pixel_peaks(const struct tensor *t) {
    double *values = tensor_values(t);
    const int64_t pixels = pixels_of(t), channels = t->shape[1];
    for (int64_t i = 0; i < t->shape[0] * pixels; i++) {
        double *first = values + i / pixels * channels * pixels + i % pixels, peak = 0;
        for (int64_t c = 0; c < channels; c++) peak = fmax(peak, fabs(first[c * pixels]));
        for (int64_t c = 0; c < channels; c++) first[c * pixels] = peak;
    }
    return values;
}

static double *magnitudes(const struct tensor *t) {
    double *values = tensor_values(t);
    for (int64_t i = 0; i < t->count; i++) values[i] = fabs(values[i]);
    return values;
}

static bool is_local(const struct tensor *got, const double *expected, const double *own, double tolerance) {
    for (int64_t i = 0; i < got->count; i++) {
        if (fabs(tensor_get(got, i) - expected[i]) <= 1e-4 * own[i]) continue;
        printf("\n    cell %" PRId64 " is %g, not %g; its own scale is %g\n", i, tensor_get(got, i), expected[i],
               own[i]);
        return false;
    }
    return tensor_matches(got, expected, tolerance * max_abs(expected, got->count));
}

static struct test_call forward_call(struct layer *d, struct tensor *x, struct tensor *weight) {
    struct test_call call = layer_call(d, false);
    call.inputs[0] = x, call.inputs[1] = weight, call.threads = 2;
    call.outputs[0] = tensor_new(F32, d->rank + 2, d->y_shape, one_in(2) ? ROW_MAJOR : CHANNELS_LAST);
    return call;
}

static bool forward_is_local(const struct layer *d, struct test_call *call, double tolerance) {
    const struct tensor *x = call->inputs[0], *weight = call->inputs[1], *y = call->outputs[0];
    double *expected = doubles_new(y->count), *own = doubles_new(y->count);
    layer_reference(d, (struct layer_values){tensor_values(x), tensor_values(weight), .y = expected});
    layer_reference(d, (struct layer_values){pixel_peaks(x), magnitudes(weight), .y = own});
    const bool right = call_succeeds(call) && is_local(y, expected, own, tolerance);
    if (!right) layer_print(d, call);
    return right;
}

static bool gradients_are_local(const struct layer *d, struct test_call *call) {
    const struct tensor *dy = call->inputs[0], *x = call->inputs[1], *weight = call->inputs[2];
    call->outputs[0] = tensor_new(F32, d->rank + 2, d->x_shape, ROW_MAJOR);
    call->outputs[1] = tensor_new(F32, d->rank + 2, d->weight_shape, ROW_MAJOR);
    const struct layer_values expected = {tensor_values(x),      tensor_values(weight),     tensor_values(dy), NULL,
                                          doubles_new(x->count), doubles_new(weight->count)},
                              own = {pixel_peaks(x), magnitudes(weight),    pixel_peaks(dy),
                                     NULL,           doubles_new(x->count), doubles_new(weight->count)};
    layer_reference(d, expected);
    layer_reference(d, own);
    const bool right = call_succeeds(call) && is_local(call->outputs[0], expected.dx, own.dx, 1e-4) &&
                       is_local(call->outputs[1], expected.dweight, own.dweight, 1e-4);
    if (!right) layer_print(d, call);
    return right;
}

/* Of mixed signs, all positive, or with taps of very different sizes. */
static struct tensor *random_weight(const struct layer *d) {
    struct tensor *weight = tensor_random(F32, d->rank + 2, d->weight_shape, ROW_MAJOR);
    const int64_t kind = random_int(0, 3), taps = pixels_of(weight), step = random_int(1, 5);
    for (int64_t i = 0; i < weight->count && kind < 2; i++)
        tensor_set(weight, i,
                   kind ? fabs(tensor_get(weight, i))
                        : tensor_get(weight, i) * pow(0.3, (double)(i % taps * step % 6)));
    weight->flags = one_in(4) ? 0 : TENON_ARG_CONSTANT;
    return weight;
}

static void results_on_ugly_data(void) {
    for (int round = 0, uses = 0; uses < 120; round++, tensors_free()) {
        CU_ASSERT_FATAL(round < 3000);
        struct layer d = layer_random(LAYER_WIDE, 1e7);
        struct test_call call =
            forward_call(&d, tensor_random(F32, d.rank + 2, d.x_shape, random_layout()), random_weight(&d));
        CU_ASSERT_FATAL(call_succeeds(&call));
        if (!strstr(call.log, "transform")) continue;
        make_ugly(call.inputs[0], uses++ % UGLINESSES);
        CU_ASSERT_FATAL(forward_is_local(&d, &call, 1e-5));
        const double *first = tensor_values(call.outputs[0]);
        call.threads = 64, call.order = ORDER_REVERSED;
        CU_ASSERT_FATAL(call_succeeds(&call) && tensor_matches(call.outputs[0], first, 0));
    }
}

static void gradients_on_ugly_data(void) {
    for (int round = 0, uses = 0; uses < 60; round++, tensors_free()) {
        CU_ASSERT_FATAL(round < 5000);
        const struct layer d = layer_random(LAYER_WIDE, 1e7);
        struct test_call call = layer_call(&d, true);
        call.inputs[0] = tensor_random(F32, d.rank + 2, d.y_shape, random_strided());
        call.inputs[1] = tensor_random(F32, d.rank + 2, d.x_shape, random_strided());
        call.inputs[2] = random_weight(&d);
        call.outputs[1] = tensor_new(F32, d.rank + 2, d.weight_shape, ROW_MAJOR);
        CU_ASSERT_FATAL(call_succeeds(&call));
        if (!strstr(call.log, "+transform")) continue;
        make_ugly(call.inputs[0], uses++ % UGLINESSES);
        if (one_in(2)) make_ugly(call.inputs[1], random_int(0, UGLINESSES - 1));
        CU_ASSERT_FATAL(gradients_are_local(&d, &call));
    }
}

static struct layer transposed(int rank, int64_t inputs, int64_t outputs, int64_t side, int64_t kernel,
                               int64_t stride) {
    struct layer d = {.rank = rank, .batch = 1, .groups = 1, .in_channels = inputs, .out_channels = outputs};
    for (int a = 0; a < rank; a++) d.in[a] = side, d.kernel[a] = kernel, d.stride[a] = stride;
    layer_set_shapes(&d);
    return d;
}

static struct tensor *filled(int ndim, const int64_t *shape, double value, uint32_t flags) {
    struct tensor *t = tensor_new(F32, ndim, shape, ROW_MAJOR);
    for (int64_t i = 0; i < t->count; i++) tensor_set(t, i, value);
    t->flags = flags;
    return t;
}

static struct tensor *constant_weight(const struct layer *d) {
    struct tensor *weight = tensor_random(F32, d->rank + 2, d->weight_shape, ROW_MAJOR);
    weight->flags = TENON_ARG_CONSTANT;
    return weight;
}

static void a_masked_frame_or_row_spares_its_neighbours(void) {
    struct layer signal = transposed(1, 16, 64, 128, 4, 2), image = transposed(2, 4, 2, 32, 4, 2);
    for (uint32_t flags = 0; flags <= TENON_ARG_CONSTANT; flags++) {
        struct test_call call =
            forward_call(&signal, filled(3, signal.x_shape, 1, 0), filled(3, signal.weight_shape, 1, flags));
        for (int64_t c = 0; c < 16; c++) tensor_set(call.inputs[0], c * 128 + 127, -1e9);
        CU_ASSERT(call_succeeds(&call) && tensor_get(call.outputs[0], 252) == 32);
        call.inputs[1] = constant_weight(&signal);
        CU_ASSERT(forward_is_local(&signal, &call, 1e-5));
        call = forward_call(&image, filled(4, image.x_shape, 1, 0), filled(4, image.weight_shape, 1, flags));
        for (int64_t i = 0; i < 4 * 32; i++) tensor_set(call.inputs[0], (i / 32 * 32 + 31) * 32 + i % 32, -1e9);
        CU_ASSERT(call_succeeds(&call) && tensor_get(call.outputs[0], 58 * 66 + 2) == 16);
    }
}

static void silence_is_silent(void) {
    struct layer d = transposed(1, 16, 64, 128, 4, 2);
    struct test_call call = forward_call(&d, filled(3, d.x_shape, 0, 0), constant_weight(&d));
    for (int64_t c = 0; c < 16; c++) tensor_set(call.inputs[0], c * 128 + 68, 1);
    CU_ASSERT_FATAL(call_succeeds(&call));
    for (int64_t i = 0; i < call.outputs[0]->count; i++)
        CU_ASSERT_EQUAL_FATAL(tensor_get(call.outputs[0], i) != 0, i % 258 >= 136 && i % 258 <= 139);
}

static double hann_squared(int64_t i, int64_t length) {
    return pow(sin(M_PI * (double)i / (double)length), 4);
}

/* The first samples of an inverse STFT are a millionth of the others, until they are divided by the envelope. */
static void designed_weights_take_direct_products(void) {
    struct layer d = transposed(1, 400, 1, 77, 400, 100);
    struct test_call call =
        forward_call(&d, filled(3, d.x_shape, 0, 0), filled(3, d.weight_shape, 0, TENON_ARG_CONSTANT));
    for (int64_t i = 0; i < 400 * 77; i++) tensor_set(call.inputs[0], i, hann_squared(i / 77, 400));
    for (int64_t i = 0; i < 400; i++) tensor_set(call.inputs[1], i * 401, 1);
    CU_ASSERT_FATAL(call_succeeds(&call));
    CU_ASSERT_DOUBLE_EQUAL(tensor_get(call.outputs[0], 1) / hann_squared(1, 400), 1, 1e-6);

    d = transposed(1, 130, 1, 150, 128, 32);
    call = forward_call(&d, tensor_random(F32, 3, d.x_shape, ROW_MAJOR), constant_weight(&d));
    for (int64_t bin = 0; bin < 130; bin++)
        for (int64_t t = 0; t < 128; t++)
            tensor_set(call.inputs[1], bin * 128 + t,
                       hann_squared(t, 128) * cos(M_PI * (double)(bin % 65 * t) / 64 + (bin < 65 ? 0 : M_PI / 2)));
    CU_ASSERT(forward_is_local(&d, &call, 1e-5));
}

static void a_mask_is_counted_exactly(void) {
    struct layer d = {true,           .rank = 2,       .batch = 1, .groups = 1, .in_channels = 32, .out_channels = 32,
                      .in = {30, 30}, .kernel = {3, 3}};
    layer_set_shapes(&d);
    struct test_call call =
        forward_call(&d, filled(4, d.x_shape, 0, 0), filled(4, d.weight_shape, 1, TENON_ARG_CONSTANT));
    for (int64_t i = 0; i < call.inputs[0]->count; i++) tensor_set(call.inputs[0], i, one_in(2));
    CU_ASSERT(forward_is_local(&d, &call, 0));
}

static void only_weights_that_are_mostly_zeros_skip_the_transform(void) {
    struct layer d = {true,           .rank = 2,       .batch = 1, .groups = 1, .in_channels = 64, .out_channels = 64,
                      .in = {26, 26}, .kernel = {3, 3}};
    layer_set_shapes(&d);
    for (int64_t zeros = 2; zeros <= 3; zeros++) {
        struct test_call call = forward_call(&d, tensor_random(F32, 4, d.x_shape, CHANNELS_LAST), constant_weight(&d));
        for (int64_t i = 0; i < call.inputs[1]->count; i++)
            if (i % 4 < zeros) tensor_set(call.inputs[1], i, 0);
        CU_ASSERT(forward_is_local(&d, &call, 1e-5));
        CU_ASSERT_PTR_NOT_NULL(strstr(call.log, zeros == 2 ? "transform" : "direct"));
    }
}

static void masked_padding_reaches_no_gradient(void) {
    struct layer d = transposed(1, 128, 32, 300, 16, 8);
    d.batch = 2;
    layer_set_shapes(&d);
    for (int power = 4; power <= 9; power += 5) {
        struct test_call call = layer_call(&d, true);
        struct tensor *dy = call.inputs[0] = tensor_random(F32, 3, d.y_shape, ROW_MAJOR),
                      *x = call.inputs[1] = tensor_random(F32, 3, d.x_shape, ROW_MAJOR);
        call.inputs[2] = constant_weight(&d);
        for (int64_t i = 0; i < x->count; i++)
            if (i % 300 >= 200) tensor_set(x, i, pow(10, power));
        for (int64_t i = 0; i < dy->count; i++)
            if (i % d.y_shape[2] >= 200 * 8) tensor_set(dy, i, 0);
        CU_ASSERT(gradients_are_local(&d, &call));
    }
}

/* A plain sum in f32 has an error of about 1e-5 here, so the contract allows four times that. */
static void an_offset_may_cancel(void) {
    struct layer d = transposed(2, 32, 32, 32, 4, 2);
    struct test_call call = forward_call(&d, tensor_random(F32, 4, d.x_shape, ROW_MAJOR), constant_weight(&d));
    struct tensor *x = call.inputs[0], *weight = call.inputs[1];
    for (int64_t i = 0; i < x->count; i++) tensor_set(x, i, tensor_get(x, i) * sqrt(3) + 100);
    for (int64_t i = 0; i < 32 * 16; i++) {
        double mean = 0;
        for (int64_t c = 0; c < 32; c++) mean += tensor_get(weight, c * 32 * 16 + i) / 32;
        for (int64_t c = 0; c < 32; c++)
            tensor_set(weight, c * 32 * 16 + i, tensor_get(weight, c * 32 * 16 + i) - mean);
    }
    CU_ASSERT(forward_is_local(&d, &call, 1e-5) && strstr(call.log, "transform"));
}

static void scale(struct tensor *t, double factor) {
    for (int64_t i = 0; i < t->count; i++) tensor_set(t, i, tensor_get(t, i) * factor);
}

static void tiny_and_huge_values(void) {
    const double factors[][2] = {{1e-39, 1e6}, {1e6, 1e-39}, {1e-18, 1e-18}, {2e38, 1e-3}, {1e-3, 2e38}};
    struct layer d = transposed(2, 16, 16, 12, 4, 2);
    for (size_t i = 0; i < COUNT_OF(factors); i++) {
        struct test_call call = forward_call(&d, tensor_random(F32, 4, d.x_shape, ROW_MAJOR), constant_weight(&d));
        scale(call.inputs[0], factors[i][0]), scale(call.inputs[1], factors[i][1]);
        CU_ASSERT(forward_is_local(&d, &call, 1e-5));
    }
}

static void a_pack_ignores_flush_to_zero(void) {
    struct layer d = transposed(2, 16, 16, 12, 4, 2);
    struct test_call test = forward_call(&d, tensor_random(F32, 4, d.x_shape, ROW_MAJOR), constant_weight(&d));
    scale(test.inputs[0], 1e6), scale(test.inputs[1], 1e-39);
    TenonPlan *plan = NULL;
    femode_t mode;
    fegetmode(&mode);
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | 0x8040);
#endif
    run_on_plan(&plan, &test);
    fesetmode(&mode);
    run_on_plan(&plan, &test);
    double *expected = doubles_new(test.outputs[0]->count);
    layer_reference(&d,
                    (struct layer_values){tensor_values(test.inputs[0]), tensor_values(test.inputs[1]), .y = expected});
    CU_ASSERT(tensor_matches(test.outputs[0], expected, 1e-5 * max_abs(expected, test.outputs[0]->count)));
    find_operator(test.op)->destroy(find_operator(test.op), plan);
}

static void a_nan_leaves_other_samples_their_bits(void) {
    for (int64_t outputs = 3; outputs <= 48; outputs += 45) {
        struct layer d = transposed(2, 64, outputs, 12, 4, 2);
        d.batch = 4;
        layer_set_shapes(&d);
        struct test_call call = forward_call(&d, tensor_random(F32, 4, d.x_shape, ROW_MAJOR), constant_weight(&d));
        CU_ASSERT_FATAL(call_succeeds(&call));
        const double *clean = tensor_values(call.outputs[0]);
        tensor_set(call.inputs[0], 77, NAN);
        CU_ASSERT_FATAL(call_succeeds(&call));
        for (int64_t i = call.outputs[0]->count / 4; i < call.outputs[0]->count; i++)
            CU_ASSERT_EQUAL_FATAL(tensor_get(call.outputs[0], i), clean[i]);
    }
}

TEST_MAIN(TEST(results_on_ugly_data), TEST(gradients_on_ugly_data), TEST(a_masked_frame_or_row_spares_its_neighbours),
          TEST(silence_is_silent), TEST(designed_weights_take_direct_products), TEST(a_mask_is_counted_exactly),
          TEST(only_weights_that_are_mostly_zeros_skip_the_transform), TEST(masked_padding_reaches_no_gradient),
          TEST(an_offset_may_cancel), TEST(tiny_and_huge_values), TEST(a_pack_ignores_flush_to_zero),
          TEST(a_nan_leaves_other_samples_their_bits))
