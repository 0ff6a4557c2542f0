/* conv_backward and conv_transpose_backward on seeded random problems, against the definition in f64. */
#include "tests/unit/support/layer.h"

#include <math.h>

enum { DY, X, WEIGHT };
enum { DX, DWEIGHT, DBIAS, GRADIENTS };

static struct test_call random_call(const struct layer *d, DLDataType dtype) {
    const int ndim = d->rank + 2;
    struct test_call call = layer_call(d, true);
    const enum layout layout = one_in(2) ? CHANNELS_LAST : ROW_MAJOR;
    call.inputs[DY] = tensor_random(dtype, ndim, d->y_shape, one_in(3) ? random_layout() : layout);
    call.inputs[X] = tensor_random(dtype, ndim, d->x_shape, one_in(3) ? random_layout() : layout);
    call.inputs[WEIGHT] = tensor_random(dtype, ndim, d->weight_shape, one_in(3) ? random_strided() : ROW_MAJOR);
    call.outputs[DX] = tensor_random(dtype, ndim, d->x_shape, one_in(3) ? random_layout() : layout);
    call.outputs[DWEIGHT] = tensor_random(dtype, ndim, d->weight_shape, one_in(3) ? random_strided() : ROW_MAJOR);
    call.outputs[DBIAS] = tensor_random(dtype, 1, &d->y_shape[1], random_strided());
    call.threads = (int)random_int(0, 3);
    return call;
}

static bool runs_right(const struct layer *d, struct test_call *call) {
    double *expected[GRADIENTS];
    for (int i = 0; i < GRADIENTS; i++)
        expected[i] = call->outputs[i]->flags ? tensor_values(call->outputs[i]) : doubles_new(call->outputs[i]->count);
    const double *dy = tensor_values(call->inputs[DY]);
    layer_reference(d, (struct layer_values){.x = tensor_values(call->inputs[X]),
                                             .weight = tensor_values(call->inputs[WEIGHT]),
                                             .dy = dy,
                                             .dx = expected[DX],
                                             .dweight = expected[DWEIGHT]});
    const int64_t cells = d->y_shape[2] * d->y_shape[3] * d->y_shape[4];
    for (int64_t i = 0; i < call->inputs[DY]->count; i++) expected[DBIAS][i / cells % d->y_shape[1]] += dy[i];
    bool right = call_succeeds(call);
    /* A lone channel's dy may sum to nearly nothing, which leaves the rounding of its terms. */
    const double rounding = 1e-6 * sqrt((double)(cells * d->batch));
    for (int i = 0; right && i < GRADIENTS; i++)
        right = tensor_matches(call->outputs[i], expected[i],
                               1e-4 * max_abs(expected[i], call->outputs[i]->count) + (i == DBIAS ? rounding : 0));
    if (!right) layer_print(d, call);
    return right;
}

static void gradients_match_the_definition(void) {
    const DLDataType dtypes[] = {F32, F32, F32, BF16, F16};
    for (int round = 0; round < 500; round++, tensors_free()) {
        const struct layer d = layer_random(round % LAYER_KINDS, round % 10 < 9 ? 2e6 : 2e7);
        struct test_call call = random_call(&d, dtypes[random_int(0, 4)]);
        for (int i = 0; i < GRADIENTS; i++) call.outputs[i]->flags = one_in(4) ? TENON_ARG_ADD_TO : 0;
        CU_ASSERT_FATAL(runs_right(&d, &call));
    }
}

/* A tile of several groups has all the channels of each, however many workers would like it smaller. */
static void small_groups_are_right_on_any_workers(void) {
    struct layer d = {
        true,        .rank = 1,      .batch = 1,      .groups = 3,        .in_channels = 22, .out_channels = 4,
        .in = {235}, .kernel = {23}, .padding = {11}, .padding_end = {11}};
    layer_set_shapes(&d);
    for (int threads = 2; threads <= 16; threads *= 2, tensors_free()) {
        struct test_call call = random_call(&d, F32);
        call.inputs[DY] = tensor_random(F32, 3, d.y_shape, CHANNELS_LAST);
        call.outputs[DX] = tensor_new(F32, 3, d.x_shape, CHANNELS_LAST);
        call.threads = threads;
        CU_ASSERT(runs_right(&d, &call));
    }
}

static void non_finite_values_reach_only_their_cells(void) {
    for (int round = 0; round < 200; round++, tensors_free()) {
        const struct layer d = layer_random(round % LAYER_KINDS, round % 10 < 9 ? 2e6 : 2e7);
        struct test_call call = random_call(&d, F32);
        for (int64_t n = random_int(1, 3); n > 0; n--) poison(call.inputs[random_int(DY, WEIGHT)]);
        CU_ASSERT_FATAL(runs_right(&d, &call));
    }
}

static void bits_depend_on_neither_threads_nor_other_gradients(void) {
    for (int round = 0; round < 56; round++, tensors_free()) {
        const struct layer d = layer_random(round % LAYER_KINDS, 3e7);
        struct test_call call = random_call(&d, F32);
        CU_ASSERT_FATAL(call_succeeds(&call));
        const double *all[GRADIENTS];
        for (int i = 0; i < GRADIENTS; i++) {
            all[i] = tensor_values(call.outputs[i]);
            memset(call.outputs[i]->memory, 0xFF, call.outputs[i]->memory_bytes);
            if (!((round % 7 + 1) >> i & 1)) call.outputs[i] = NULL;
        }
        call.threads = one_in(2) ? 64 : (int)random_int(2, 7);
        call.order = call.threads == 64 ? ORDER_REVERSED : ORDER_THREADS;
        CU_ASSERT_FATAL(call_succeeds(&call));
        for (int i = 0; i < GRADIENTS; i++) CU_ASSERT(!call.outputs[i] || tensor_matches(call.outputs[i], all[i], 0));
    }
}

static void filters_with_many_taps_and_hardly_any_channels(void) {
    for (int uses = 0; uses < 40; tensors_free()) {
        struct layer d = layer_random(LAYER_ODD, 2e6);
        d.groups = 1, d.in_channels = random_int(1, 3), d.out_channels = random_int(1, 3),
        d.kernel[0] = random_int(64, 200);
        if (!layer_set_shapes(&d) || d.rank > 1) continue;
        uses++;
        struct test_call call = random_call(&d, one_in(4) ? BF16 : F32);
        call.outputs[DWEIGHT]->flags = one_in(4) ? TENON_ARG_ADD_TO : 0;
        if (one_in(4)) poison(call.inputs[random_int(DY, X)]);
        CU_ASSERT_FATAL(runs_right(&d, &call));
    }
}

/* What autograd passes for y.sum(): one value, with every stride zero. */
static void a_broadcast_gradient_works(void) {
    for (int round = 0; round < 40; round++, tensors_free()) {
        const struct layer d = layer_random(round % LAYER_KINDS, 2e6);
        struct test_call call = random_call(&d, F32);
        struct tensor *dy = call.inputs[DY] = tensor_random(F32, d.rank + 2, d.y_shape, CHANNELS_LAST);
        for (int dim = 0; dim < dy->ndim; dim++)
            if (round % 2 || one_in(2)) dy->dl_strides[dim] = 0;
        CU_ASSERT_FATAL(runs_right(&d, &call));
    }
}

static void empty_tensors_give_zero_gradients(void) {
    for (int empty = 0; empty < 6; empty++) {
        struct layer d = {.ordinary = empty >= 3,
                          .rank = 2,
                          .batch = empty % 3 == 0 ? 0 : 2,
                          .groups = 1,
                          .in_channels = empty % 3 == 1 ? 0 : 3,
                          .out_channels = empty % 3 == 2 ? 0 : 4,
                          .in = {4, 5},
                          .kernel = {3, 3},
                          .stride = {2, 2}};
        layer_set_shapes(&d);
        struct test_call call = random_call(&d, F32);
        CU_ASSERT(runs_right(&d, &call));
    }
}

static void a_wrong_gradient_shape_is_refused(void) {
    struct layer d = {.rank = 1,
                      .batch = 1,
                      .groups = 1,
                      .in_channels = 2,
                      .out_channels = 3,
                      .in = {4},
                      .kernel = {2},
                      .stride = {2}};
    layer_set_shapes(&d);
    struct test_call call = random_call(&d, F32);
    call.inputs[DY] = tensor_random(F32, SHAPE(1, 3, 9), ROW_MAJOR);
    CU_ASSERT(call_fails(&call, TENON_INVALID, "dy has shape (1, 3, 9); it must be (1, 3, 8)"));
}

TEST_MAIN(TEST(gradients_match_the_definition), TEST(small_groups_are_right_on_any_workers),
          TEST(non_finite_values_reach_only_their_cells), TEST(bits_depend_on_neither_threads_nor_other_gradients),
          TEST(filters_with_many_taps_and_hardly_any_channels), TEST(a_broadcast_gradient_works),
          TEST(empty_tensors_give_zero_gradients), TEST(a_wrong_gradient_shape_is_refused))
