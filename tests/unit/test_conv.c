/* conv and conv_transpose on seeded random problems, against the definition in f64. */
#include "tests/unit/support/layer.h"

#include <math.h>
#include <stdlib.h>

static const char *const activations[] = {"none", "relu", "leaky_relu", "bounded_relu", "sigmoid",
                                          "tanh", "gelu", "elu",        "silu"};

static double activate(int activation, double x) {
    const double rectified = x < 0 ? 0 : x;
    const double results[] = {x,
                              rectified,
                              x < 0 ? x * 0.01 : x,
                              x > 6 ? 6 : rectified,
                              1 / (1 + exp(-x)),
                              tanh(x),
                              x * erfc(-x / sqrt(2)) / 2,
                              x < 0 ? expm1(x) : x,
                              x / (1 + exp(-x))};
    return results[activation];
}

static struct test_call random_call(const struct layer *d, DLDataType dtype) {
    const int ndim = d->rank + 2;
    struct test_call call = layer_call(d, false);
    const enum layout layout = one_in(2) ? CHANNELS_LAST : ROW_MAJOR;
    call.inputs[0] = tensor_random(dtype, ndim, d->x_shape, one_in(3) ? random_layout() : layout);
    call.inputs[1] = tensor_random(dtype, ndim, d->weight_shape, one_in(3) ? random_strided() : ROW_MAJOR);
    call.inputs[1]->flags = one_in(2) ? TENON_ARG_CONSTANT : 0;
    if (!one_in(4)) call.inputs[2] = tensor_random(dtype, 1, &d->y_shape[1], random_strided());
    call.outputs[0] = tensor_new(dtype, ndim, d->y_shape, one_in(3) ? random_layout() : layout);
    call.threads = (int)random_int(0, 3);
    return call;
}

static bool runs_right_after(const struct layer *d, struct test_call *call, int input_activation, int activation) {
    const struct tensor *y = call->outputs[0], *bias = call->inputs[2], *residual = call->inputs[3];
    double *expected = residual ? tensor_values(residual) : doubles_new(y->count);
    double *x = tensor_values(call->inputs[0]);
    for (int64_t i = 0; input_activation && i < call->inputs[0]->count; i++) x[i] = activate(input_activation, x[i]);
    layer_reference(d, (struct layer_values){.x = x, .weight = tensor_values(call->inputs[1]), .y = expected});
    const int64_t cells = d->y_shape[2] * d->y_shape[3] * d->y_shape[4];
    for (int64_t i = 0; bias && i < y->count; i++) expected[i] += tensor_get(bias, i / cells % d->y_shape[1]);
    const double tolerance =
        1e-5 * max_abs(expected, y->count) + (activation || input_activation || y->flags ? 3e-7 : 0);
    for (int64_t i = 0; (activation || y->flags) && i < y->count; i++)
        expected[i] = activate(activation, expected[i]) + (y->flags ? tensor_get(y, i) : 0);
    call->attrs[LAYER_ATTRS] = STRING("activation", activations[activation]);
    call->attrs[LAYER_ATTRS + 1] = STRING("input_activation", activations[input_activation]);
    const bool right = call_succeeds(call) && tensor_matches(y, expected, tolerance);
    if (!right) layer_print(d, call);
    return right;
}

static bool runs_right(const struct layer *d, struct test_call *call, int activation) {
    return runs_right_after(d, call, 0, activation);
}

static bool gives_the_same_bits_to_64_workers(struct test_call *call) {
    const double *first = tensor_values(call->outputs[0]);
    call->threads = 64, call->order = ORDER_REVERSED;
    memset(call->outputs[0]->memory, 0xFF, call->outputs[0]->memory_bytes);
    return call_succeeds(call) && tensor_matches(call->outputs[0], first, 0);
}

static void every_algorithm_matches_the_definition(void) {
    const char *const algorithms[] = {"transform_winograd", "transform_fft", "direct", "planar", "col2im", "depthwise"};
    int uses[COUNT_OF(algorithms)] = {0};
    for (int round = 0; round < 800; round++, tensors_free()) {
        const struct layer d = layer_random(round % LAYER_KINDS, round % 10 < 9 ? 2e6 : 2e7);
        struct test_call call = random_call(&d, F32);
        CU_ASSERT_FATAL(runs_right(&d, &call, 0));
        for (size_t i = 0; i < COUNT_OF(algorithms); i++) uses[i] += strstr(call.log, algorithms[i]) != NULL;
    }
    for (size_t i = 0; i < COUNT_OF(algorithms); i++) CU_ASSERT(uses[i] >= 3);
}

/* CTest runs this once for each row of the table, which TENON_ALGORITHM then names. */
static void a_forced_row_keeps_every_contract(void) {
    const char *row = getenv("TENON_ALGORITHM");
    for (int round = 0, uses = 0; uses < (row ? 100 : 10); round++, tensors_free()) {
        CU_ASSERT_FATAL(round < 3000);
        const struct layer d = layer_random(round % LAYER_KINDS, round % 10 < 9 ? 2e6 : 1e7);
        const DLDataType dtype = one_in(6) ? BF16 : F32;
        struct test_call call = random_call(&d, dtype);
        CU_ASSERT_FATAL(call_succeeds(&call));
        if (row && !strstr(call.log, row)) continue;
        uses++;
        if (one_in(3))
            call.inputs[3] = tensor_random(dtype, d.rank + 2, d.y_shape, one_in(2) ? CHANNELS_LAST : random_layout());
        if (one_in(4)) poison(call.inputs[random_int(0, 1)]);
        CU_ASSERT_FATAL(runs_right_after(&d, &call, 2 * one_in(3), (int)random_int(0, 3)) &&
                        gives_the_same_bits_to_64_workers(&call));
    }
}

static void epilogues_and_narrow_floats(void) {
    const DLDataType dtypes[] = {F32, BF16, F16};
    for (int round = 0; round < 300; round++, tensors_free()) {
        const struct layer d = layer_random(round % LAYER_KINDS, 2e6);
        const DLDataType dtype = dtypes[round % 3];
        struct test_call call = random_call(&d, dtype);
        if (one_in(2)) call.inputs[3] = tensor_random(dtype, d.rank + 2, d.y_shape, random_layout());
        if (one_in(3)) {
            call.outputs[0] = tensor_random(dtype, d.rank + 2, d.y_shape, random_layout());
            call.outputs[0]->flags = TENON_ARG_ADD_TO;
        }
        CU_ASSERT_FATAL(runs_right_after(&d, &call, one_in(2) ? 0 : (int)random_int(0, COUNT_OF(activations) - 1),
                                         (int)random_int(0, COUNT_OF(activations) - 1)));
    }
}

static void non_finite_values_reach_only_their_cells(void) {
    for (int round = 0; round < 300; round++, tensors_free()) {
        const struct layer d = layer_random(one_in(2) ? LAYER_WIDE : round % LAYER_KINDS, 3e6);
        struct test_call call = random_call(&d, one_in(4) ? BF16 : F32);
        for (int64_t n = random_int(1, 3); n > 0; n--) poison(call.inputs[random_int(0, 1)]);
        CU_ASSERT_FATAL(runs_right(&d, &call, one_in(3)));
    }
}

static void bits_do_not_depend_on_threads(void) {
    for (int round = 0; round < 80; round++, tensors_free()) {
        const struct layer d = layer_random(round % LAYER_KINDS, 3e7);
        struct test_call call = random_call(&d, one_in(4) ? BF16 : F32);
        if (one_in(4)) poison(call.inputs[0]);
        struct tensor *y = call.outputs[0];
        call.threads = 0;
        CU_ASSERT_FATAL(call_succeeds(&call));
        const double *serial = tensor_values(y);
        call.threads = one_in(2) ? 64 : (int)random_int(2, 7);
        call.order = call.threads == 64 ? ORDER_REVERSED : ORDER_THREADS;
        memset(y->memory, 0xFF, y->memory_bytes);
        CU_ASSERT_FATAL(call_succeeds(&call) && tensor_matches(y, serial, 0));
    }
}

static void most_taps_meet_only_padding(void) {
    for (int round = 0; round < 100; round++, tensors_free()) {
        struct layer d = {one_in(2),
                          .rank = 2,
                          .batch = 2,
                          .groups = random_int(1, 2),
                          .in_channels = random_int(1, 20),
                          .out_channels = random_int(1, 20)};
        for (int a = 0; a < d.rank; a++) {
            d.in[a] = random_int(1, 4), d.kernel[a] = random_int(5, 9), d.dilation[a] = random_int(1, 5),
            d.stride[a] = random_int(1, 2);
            d.padding[a] = random_int(0, (d.kernel[a] - 1) * d.dilation[a]);
            d.padding_end[a] = (d.kernel[a] - 1) * d.dilation[a] - d.padding[a];
        }
        layer_set_shapes(&d);
        struct test_call call = random_call(&d, F32);
        if (one_in(2)) poison(call.inputs[1]);
        CU_ASSERT_FATAL(runs_right(&d, &call, one_in(3)));
    }
}

static void one_pixel_becomes_an_image(void) {
    for (int round = 0; round < 150; round++, tensors_free()) {
        struct layer d = {.rank = (int)random_int(2, 3),
                          .batch = random_int(1, 20),
                          .groups = random_int(1, 2),
                          .in_channels = random_int(1, 40),
                          .out_channels = random_int(1, 40)};
        for (int a = 0; a < d.rank; a++) {
            d.in[a] = one_in(8) ? 2 : 1;
            d.kernel[a] = random_int(1, 4);
            d.stride[a] = random_int(1, 3);
            d.output_padding[a] = one_in(8);
        }
        layer_set_shapes(&d);
        struct test_call call = random_call(&d, one_in(4) ? BF16 : F32);
        if (one_in(3)) call.inputs[3] = tensor_random(F32, d.rank + 2, d.y_shape, random_layout());
        CU_ASSERT_FATAL(runs_right(&d, &call, one_in(3)));
    }
}

/* Rows of any length end inside vectors, and the channels fill register blocks or do not. */
static void channels_first_unet_layers(void) {
    int uses = 0;
    for (int round = 0; round < 120; round++, tensors_free()) {
        struct layer d = {.rank = (int)random_int(1, 3),
                          .batch = random_int(1, 3),
                          .groups = 1,
                          .in_channels = random_int(1, 70),
                          .out_channels = random_int(1, 40)};
        for (int a = 0; a < d.rank; a++) {
            const bool last = a == d.rank - 1;
            d.in[a] = last ? random_int(2, d.rank == 1 ? 700 : 40) : random_int(1, d.rank == 2 ? 30 : 6);
            d.kernel[a] = d.stride[a] = last ? 2 : random_int(1, 3);
        }
        layer_set_shapes(&d);
        struct test_call call = random_call(&d, F32);
        call.inputs[0] = tensor_random(F32, d.rank + 2, d.x_shape, ROW_MAJOR);
        call.outputs[0] = tensor_new(F32, d.rank + 2, d.y_shape, one_in(4) ? random_strided() : ROW_MAJOR);
        if (one_in(4)) poison(call.inputs[random_int(0, 1)]);
        CU_ASSERT_FATAL(runs_right(&d, &call, 0) && gives_the_same_bits_to_64_workers(&call));
        uses += strstr(call.log, "doubling") != NULL;
    }
    CU_ASSERT(uses >= 20);
}

/* Any part of such an output takes nearly all inputs, so the taps are cut too. */
static void kernels_larger_than_their_image(void) {
    for (int round = 0; round < 24; round++, tensors_free()) {
        struct layer d = {
            .rank = 2 + round % 2, .batch = 1, .groups = 1, .in_channels = random_int(100, 300), .out_channels = 1};
        for (int a = 0; a < d.rank; a++) {
            d.in[a] = d.rank == 2 ? random_int(6, 12) : random_int(3, 5);
            d.kernel[a] = d.rank == 2 ? random_int(16, 24) : random_int(8, 11);
            d.stride[a] = random_int(2, 4);
            d.padding[a] = d.padding_end[a] = (d.kernel[a] - d.stride[a]) / 2;
        }
        layer_set_shapes(&d);
        struct test_call call = random_call(&d, F32);
        CU_ASSERT_FATAL(runs_right(&d, &call, 0) && gives_the_same_bits_to_64_workers(&call));
    }
}

/* Long sums and three transformed axes are where Winograd's error is largest. */
static void deep_layers_keep_the_accuracy(void) {
    struct layer cases[] = {
        {.rank = 1, .in_channels = 2048, .in = {140}, .kernel = {4}},
        {.rank = 2, .in_channels = 512, .in = {15, 15}, .kernel = {4, 4}},
        {.rank = 3, .in_channels = 128, .in = {8, 8, 8}, .kernel = {4, 4, 4}},
        {true, .rank = 1, .in_channels = 1024, .in = {200}, .kernel = {11}},
        {true, .rank = 1, .in_channels = 1024, .in = {200}, .kernel = {3}},
        {true, .rank = 2, .in_channels = 512, .in = {16, 16}, .kernel = {3, 3}},
        {true, .rank = 2, .in_channels = 128, .in = {18, 26}, .kernel = {5, 5}},
        {true, .rank = 3, .in_channels = 96, .in = {8, 8, 8}, .kernel = {3, 3, 3}},
    };
    size_t uses = 0;
    for (struct layer *d = cases; d < cases + COUNT_OF(cases); d++) {
        d->batch = 2, d->groups = 1, d->out_channels += d->out_channels ? 0 : 32;
        for (int a = 0; a < d->rank; a++) d->stride[a] = 2 - d->ordinary, d->padding[a] = d->padding_end[a] = 1;
        layer_set_shapes(d);
        struct test_call call = random_call(d, F32);
        call.inputs[1]->flags = TENON_ARG_CONSTANT;
        CU_ASSERT(runs_right(d, &call, 0));
        uses += strstr(call.log, "transform") != NULL;
    }
    CU_ASSERT(uses >= COUNT_OF(cases) - 2); /* Which form is best depends on the machine. */
}

TEST_MAIN(TEST(every_algorithm_matches_the_definition), TEST(epilogues_and_narrow_floats),
          TEST(non_finite_values_reach_only_their_cells), TEST(bits_do_not_depend_on_threads),
          TEST(most_taps_meet_only_padding), TEST(one_pixel_becomes_an_image), TEST(kernels_larger_than_their_image),
          TEST(channels_first_unet_layers), TEST(a_forced_row_keeps_every_contract),
          TEST(deep_layers_keep_the_accuracy))
