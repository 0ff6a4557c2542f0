/* conv and conv_transpose on small cases worked out from the definition, on plans that are used again, and on bad
 * input. */
#include "tests/unit/support/layer.h"

#define VALUES(...) ((double[]){__VA_ARGS__})

static void bias_reaches_cells_that_no_tap_does(void) {
    struct test_call call = {.op = "conv_transpose",
                             .inputs = {tensor_of(F32, SHAPE(1, 1, 2), VALUES(1, 2)),
                                        tensor_of(F32, SHAPE(1, 1, 1), VALUES(3)),
                                        tensor_of(F32, SHAPE(1), VALUES(0.5))},
                             .outputs = {tensor_new(F32, SHAPE(1, 1, 4), ROW_MAJOR)},
                             .attrs = {INTS("stride", 3)}};
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], VALUES(3.5, 0.5, 0.5, 6.5), 0));
}

static void stride_with_dilation(void) {
    struct test_call call = {.op = "conv_transpose",
                             .inputs = {tensor_of(F32, SHAPE(1, 1, 3, 3), VALUES(0, 0, 0, 0, 1, 0, 0, 0, 0)),
                                        tensor_of(F32, SHAPE(1, 1, 3, 3), VALUES(1, 2, 3, 4, 5, 6, 7, 8, 9))},
                             .outputs = {tensor_new(F32, SHAPE(1, 1, 5, 5), ROW_MAJOR)},
                             .attrs = {INTS("stride", 2), INTS("padding", 2), INTS("dilation", 2)}};
    const double expected[25] = {1, 0, 2, 0, 3, [10] = 4, 0, 5, 0, 6, [20] = 7, 0, 8, 0, 9};
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], expected, 0));
}

static void output_padding_may_reach_the_stride(void) {
    struct test_call call = {.op = "conv_transpose",
                             .inputs = {tensor_of(F32, SHAPE(1, 1, 6), VALUES(1, 2, 3, 4, 5, 6)),
                                        tensor_of(F32, SHAPE(1, 1, 2), VALUES(1, 10)),
                                        tensor_of(F32, SHAPE(1), VALUES(0.5))},
                             .outputs = {tensor_new(F32, SHAPE(1, 1, 9), ROW_MAJOR)},
                             .attrs = {INTS("dilation", 2), INTS("output_padding", 1)}};
    CU_ASSERT(call_succeeds(&call) &&
              tensor_matches(call.outputs[0], VALUES(1.5, 2.5, 13.5, 24.5, 35.5, 46.5, 50.5, 60.5, 0.5), 0));
}

static void strides_of_unit_dimensions_mean_nothing(void) {
    for (enum layout layout = ROW_MAJOR; layout <= SCRAMBLED; layout++) {
        struct test_call call = {
            .op = "conv_transpose",
            .inputs = {tensor_new(F32, SHAPE(1, 1, 2, 2), layout), tensor_new(F32, SHAPE(1, 2, 5, 5), layout)},
            .outputs = {tensor_new(F32, SHAPE(1, 2, 6, 6), layout)}};
        for (int i = 0; i < 2; i++)
            for (int64_t at = 0; at < call.inputs[i]->count; at++) tensor_set(call.inputs[i], at, 1);
        CU_ASSERT_FATAL(call_succeeds(&call));
        double sum = 0;
        for (int64_t at = 0; at < call.outputs[0]->count; at++) sum += tensor_get(call.outputs[0], at);
        CU_ASSERT_EQUAL(sum, 200);
    }
}

static void empty_tensors(void) {
    struct test_call call = {.op = "conv_transpose",
                             .inputs = {tensor_new(F32, SHAPE(0, 3, 2), ROW_MAJOR),
                                        tensor_random(F32, SHAPE(3, 2, 1), ROW_MAJOR),
                                        tensor_of(F32, SHAPE(2), VALUES(7, 8))},
                             .outputs = {tensor_new(F32, SHAPE(0, 2, 2), ROW_MAJOR)}};
    CU_ASSERT(call_succeeds(&call));
    call.inputs[0] = tensor_new(F32, SHAPE(1, 0, 2), ROW_MAJOR);
    call.inputs[1] = tensor_new(F32, SHAPE(0, 2, 1), ROW_MAJOR);
    call.outputs[0] = tensor_new(F32, SHAPE(1, 2, 2), ROW_MAJOR);
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], VALUES(7, 7, 8, 8), 0));
    call.inputs[0] = tensor_new(F32, SHAPE(1, 2, 0), ROW_MAJOR);
    call.inputs[1] = tensor_random(F32, SHAPE(2, 2, 3), ROW_MAJOR);
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], VALUES(7, 7, 8, 8), 0));
    call.op = "conv", call.attrs[0] = INTS("padding", 2);
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], VALUES(7, 7, 8, 8), 0));
}

/* Runs `d` on the plan's constant weights, checks the result, and returns what the plan then holds. */
static size_t check_on_plan(TenonPlan **plan, struct layer *d, struct tensor *weight, enum layout layout) {
    CU_ASSERT_FATAL(layer_set_shapes(d));
    struct test_call test = layer_call(d, false);
    struct tensor *x = test.inputs[0] = tensor_random(F32, d->rank + 2, d->x_shape, layout),
                  *y = test.outputs[0] = tensor_new(F32, d->rank + 2, d->y_shape, layout);
    test.inputs[1] = weight;
    const size_t bytes = run_on_plan(plan, &test);
    double *expected = doubles_new(y->count);
    layer_reference(d, (struct layer_values){.x = tensor_values(x), .weight = tensor_values(weight), .y = expected});
    CU_ASSERT(tensor_matches(y, expected, 1e-5 * max_abs(expected, y->count)));
    return bytes;
}

static void one_plan_serves_any_size_padding_and_layout(void) {
    struct tensor *weight = tensor_random(F32, SHAPE(24, 21, 4, 8), ROW_MAJOR);
    weight->flags = TENON_ARG_CONSTANT;
    TenonPlan *plan = NULL;
    for (int round = 0; round < 60; round++) {
        struct layer d = {.rank = 2, .batch = 1, .groups = one_in(4) ? 2 : 1, .out_channels = 21, .kernel = {4, 8}};
        d.in_channels = 24 / d.groups;
        for (int a = 0; a < 2; a++) {
            d.in[a] = random_int(3, 14), d.stride[a] = one_in(4) ? random_int(1, 4) : d.kernel[a] / 2;
            d.padding[a] = random_int(0, 2), d.padding_end[a] = random_int(0, 2),
            d.output_padding[a] = random_int(0, 1);
        }
        check_on_plan(&plan, &d, weight, random_int(ROW_MAJOR, CHANNELS_LAST));
    }
    find_operator("conv_transpose")->destroy(find_operator("conv_transpose"), plan);
}

static void new_lengths_only_choose_from_the_menu(void) {
    struct tensor *weight = tensor_random(F32, SHAPE(64, 32, 4), ROW_MAJOR);
    weight->flags = TENON_ARG_CONSTANT;
    struct layer d = {.rank = 1,
                      .batch = 1,
                      .groups = 1,
                      .in_channels = 64,
                      .out_channels = 32,
                      .in = {200},
                      .kernel = {4},
                      .stride = {2},
                      .padding = {1},
                      .padding_end = {1}};
    TenonPlan *plan = NULL;
    size_t held = 0, forms = 0;
    for (; d.in[0] < 700; d.in[0] += 17) {
        const size_t bytes = check_on_plan(&plan, &d, weight, ROW_MAJOR);
        forms += bytes != held, held = bytes;
    }
    CU_ASSERT(forms <= 3);
    find_operator("conv_transpose")->destroy(find_operator("conv_transpose"), plan);
}

static void packs_are_few_and_bounded_by_the_weight(void) {
    const struct layer layers[] = {
        {false, .rank = 3, .in_channels = 128, .out_channels = 64, .kernel = {4, 4, 4}, .stride = {2, 2, 2}},
        {true, .rank = 2, .in_channels = 320, .out_channels = 256, .kernel = {3, 3}, .padding = {1, 1},
         .padding_end = {1, 1}},
        {true, .rank = 1, .in_channels = 300, .out_channels = 300, .kernel = {7}, .padding = {6}}};
    for (size_t i = 0; i < COUNT_OF(layers); i++, tensors_free()) {
        struct layer d = layers[i];
        struct tensor *weight = NULL;
        TenonPlan *plan = NULL;
        size_t bytes = 0, growths = 0;
        for (int round = 0; round < 16; round++) {
            d.batch = d.groups = 1;
            for (int a = 0; a < d.rank; a++)
                d.in[a] = random_int(1, (d.rank == 3 ? 9 : d.rank == 2 ? 24 : 400) >> round % 3);
            layer_set_shapes(&d);
            struct test_call test = layer_call(&d, false);
            if (!weight)
                weight = tensor_random(F32, d.rank + 2, d.weight_shape, ROW_MAJOR), weight->flags = TENON_ARG_CONSTANT;
            test.inputs[0] = tensor_random(F32, d.rank + 2, d.x_shape, round % 2), test.inputs[1] = weight;
            test.outputs[0] = tensor_new(F32, d.rank + 2, d.y_shape, round % 2);
            const size_t now = run_on_plan(&plan, &test);
            growths += now > bytes + 64, bytes = now;
        }
        CU_ASSERT(growths <= 4 && (bytes <= 16000000 || bytes <= 8 * sizeof(float) * (size_t)weight->count));
        find_operator("conv")->destroy(find_operator("conv"), plan);
    }
}

static void groups_do_not_mix(void) {
    struct test_call call = {.op = "conv",
                             .inputs = {tensor_of(F32, SHAPE(1, 4, 1, 1), VALUES(0, 0, 0, 1)),
                                        tensor_new(F32, SHAPE(16, 2, 1, 1), ROW_MAJOR)},
                             .outputs = {tensor_new(F32, SHAPE(1, 16, 1, 1), ROW_MAJOR)},
                             .attrs = {INTS("groups", 2)}};
    for (int64_t i = 0; i < 32; i++) tensor_set(call.inputs[1], i, 1);
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], VALUES([8] = 1, 1, 1, 1, 1, 1, 1, 1), 0));
}

static void each_padding_mode(void) {
    const char *const modes[] = {"zeros", "reflect", "replicate", "circular"};
    const double expected[][4] = {{0, 1, 12, 30}, {32, 21, 12, 32}, {11, 11, 12, 33}, {23, 31, 12, 31}};
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        struct test_call call = {
            .op = "conv",
            .inputs = {tensor_of(F32, SHAPE(1, 1, 3), VALUES(1, 2, 3)), tensor_of(F32, SHAPE(1, 1, 2), VALUES(10, 1))},
            .outputs = {tensor_new(F32, SHAPE(1, 1, 5), ROW_MAJOR)},
            .attrs = {INTS("padding", 2), INTS("padding_end", 1), STRING("padding_mode", modes[i])}};
        CU_ASSERT(call_succeeds(&call) &&
                  tensor_matches(call.outputs[0],
                                 VALUES(expected[i][0], expected[i][1], expected[i][2], 23, expected[i][3]), 0));
    }
}

/* Its taps go in parts, forward and backward. */
static void a_long_filter(void) {
    struct layer d = {true,         .rank = 1,        .batch = 1,     .groups = 1, .in_channels = 1, .out_channels = 1,
                      .in = {9300}, .kernel = {9001}, .padding = {40}};
    layer_set_shapes(&d);
    struct tensor *x = tensor_random(F32, 3, d.x_shape, ROW_MAJOR),
                  *weight = tensor_random(F32, 3, d.weight_shape, ROW_MAJOR),
                  *dy = tensor_random(F32, 3, d.y_shape, ROW_MAJOR);
    const struct layer_values v = {tensor_values(x),       tensor_values(weight), tensor_values(dy),
                                   doubles_new(dy->count), doubles_new(x->count), doubles_new(weight->count)};
    layer_reference(&d, v);
    struct test_call call = layer_call(&d, false);
    call.inputs[0] = x, call.inputs[1] = weight, call.outputs[0] = tensor_new(F32, 3, d.y_shape, ROW_MAJOR);
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], v.y, 1e-5 * max_abs(v.y, dy->count)));
    call = layer_call(&d, true);
    call.inputs[0] = dy, call.inputs[1] = x, call.inputs[2] = weight;
    call.outputs[0] = tensor_new(F32, 3, d.x_shape, ROW_MAJOR),
    call.outputs[1] = tensor_new(F32, 3, d.weight_shape, ROW_MAJOR);
    CU_ASSERT(call_succeeds(&call) && tensor_matches(call.outputs[0], v.dx, 1e-4 * max_abs(v.dx, x->count)) &&
              tensor_matches(call.outputs[1], v.dweight, 1e-4 * max_abs(v.dweight, weight->count)));
}

static void bad_convolutions_are_named(void) {
    const struct {
        TenonAttr attrs[2];
        const char *words;
    } cases[] = {
        {{INTS("groups", 2)}, "weight has 6 input channels for each of 2 groups but x has 6; it must have 12"},
        {{INTS("dilation", 3)}, "x has 5 cells on spatial axis 0 with its padding; the kernel needs at least 7"},
        {{INTS("padding", 5), STRING("padding_mode", "reflect")},
         "padding is 5 but x has 5 cells on spatial axis 0; in reflect mode it must be at most 4"},
        {{INTS("padding_end", -1), STRING("padding_mode", "circular")},
         "padding_end is -1; in circular mode it must not be negative"},
        {{STRING("padding_mode", "edge")}, "padding_mode is 'edge'; it must be one of zeros, reflect"},
        {{FLOATS("input_alpha", 0.1)}, "input_alpha is given; only leaky_relu"},
        {{INTS("padding", 1)}, "y has shape (1, 2, 3); it must be (1, 2, 5)"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct test_call call = {
            .op = "conv",
            .inputs = {tensor_random(F32, SHAPE(1, 6, 5), ROW_MAJOR), tensor_random(F32, SHAPE(2, 6, 3), ROW_MAJOR)},
            .outputs = {tensor_new(F32, SHAPE(1, 2, 3), ROW_MAJOR)},
            .attrs = {cases[i].attrs[0], cases[i].attrs[1]}};
        CU_ASSERT(call_fails(&call, TENON_INVALID, cases[i].words));
    }
}

/* Large layers, described but never allocated. */
static void workspace_is_bounded_and_fits_64_workers(void) {
    const TenonOperator *op = find_operator("conv_transpose");
    const int64_t layers[][5] = {/* channels in and out, side, kernel, stride */ {256, 128, 64, 3, 2},
                                 {256, 256, 32, 4, 2},
                                 {1024, 512, 28, 2, 2},
                                 {256, 128, 64, 2, 2},
                                 {64, 3, 512, 4, 2},
                                 {512, 1, 4000, 48, 8},
                                 {64, 3, 20000, 4, 2},
                                 {512, 512, 9000, 4, 2}};
    for (size_t i = 0; i < COUNT_OF(layers); i++) {
        const int64_t *l = layers[i], side = (l[2] - 1) * l[4] + l[3];
        DLTensor tensors[3];
        int64_t shapes[3][4] = {{1, l[0], l[2], l[2]}, {l[0], l[1], l[3], l[3]}, {1, l[1], side, side}};
        for (int t = 0; t < 3; t++)
            tensors[t] = (DLTensor){.device = {kDLCPU, 0}, .ndim = 4, .dtype = F32, .shape = shapes[t]};
        TenonArg args[] = {{.tensor = &tensors[0]}, {.tensor = &tensors[1]}, {.tensor = &tensors[2]}};
        const TenonCall call = {TENON_CALL_SIZE, args, 2, args + 2, 1, &INT_LIST("stride", 1, &l[4]), 1};
        TenonNeeds two = {.size = TENON_NEEDS_SIZE}, many = two;
        CU_ASSERT_EQUAL(op->query(op, NULL, &call, &(TenonContext){.size = TENON_CONTEXT_SIZE, .concurrency = 2}, &two),
                        TENON_OK);
        CU_ASSERT_EQUAL(
            op->query(op, NULL, &call, &(TenonContext){.size = TENON_CONTEXT_SIZE, .concurrency = 64}, &many),
            TENON_OK);
        CU_ASSERT(many.min_workspace_bytes == two.min_workspace_bytes && two.min_workspace_bytes < 32 << 20);
        const size_t each = two.workspace_bytes - two.min_workspace_bytes;
        CU_ASSERT_FATAL(each > 0);
        const size_t workers = 1 + (many.workspace_bytes - many.min_workspace_bytes) / each;
        CU_ASSERT(workers >= 48 && workers <= 64);
    }
}

static struct test_call good_call(void) {
    return (struct test_call){
        .op = "conv_transpose",
        .inputs = {tensor_random(F32, SHAPE(1, 6, 5), ROW_MAJOR), tensor_random(F32, SHAPE(6, 2, 3), ROW_MAJOR)},
        .outputs = {tensor_new(F32, SHAPE(1, 2, 7), ROW_MAJOR)}};
}

static void bad_attributes_are_named(void) {
    const struct {
        TenonAttr attr;
        TenonStatus status;
        const char *words;
    } cases[] = {
        {INTS("stride", 0), TENON_INVALID, "conv_transpose: stride is 0; it must be at least 1"},
        {INTS("stride", 1, 1), TENON_INVALID, "stride has 2 values"},
        {FLOATS("stride", 1), TENON_INVALID, "stride holds floats"},
        {INTS("stride", (int64_t)1 << 50), TENON_INVALID, "stride is 1125899906842624 with 5 inputs"},
        {INTS("dilation", (int64_t)1 << 50), TENON_INVALID, "dilation is 1125899906842624 with 3 taps"},
        {INTS("padding", 4), TENON_INVALID, "padding crops 8 of the 7 cells"},
        {INTS("output_padding", -1), TENON_INVALID, "output_padding is -1"},
        {INTS("groups", 4), TENON_INVALID, "groups is 4; it must divide the 6 input channels"},
        {INTS("stride", 2), TENON_INVALID, "y has shape (1, 2, 7); it must be (1, 2, 11)"},
        {STRING("activation", "%s%n"), TENON_INVALID, "activation is '%s%n'; it must be one of none, relu"},
        {FLOATS("alpha", 0.2), TENON_INVALID, "only leaky_relu, bounded_relu and elu"},
        {INTS("strides", 1), TENON_UNSUPPORTED, "no attribute 'strides'"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct test_call call = good_call();
        call.attrs[0] = cases[i].attr;
        CU_ASSERT(call_fails(&call, cases[i].status, cases[i].words));
    }
}

static void bad_tensors_are_named(void) {
    struct test_call call = good_call();
    call.inputs[0] = tensor_random(F32, SHAPE(1, 8, 5), ROW_MAJOR);
    CU_ASSERT(call_fails(&call, TENON_INVALID, "weight has 6 input channels but x has 8; they must be equal"));
    call.inputs[0] = tensor_random(F64, SHAPE(1, 6, 5), ROW_MAJOR);
    CU_ASSERT(call_fails(&call, TENON_UNSUPPORTED, "x is f64"));
    call.inputs[0] = NULL;
    CU_ASSERT(call_fails(&call, TENON_INVALID, "x is absent"));
    call = good_call();
    call.inputs[2] = tensor_random(F32, SHAPE(3), ROW_MAJOR);
    CU_ASSERT(call_fails(&call, TENON_INVALID, "bias has shape (3); it must be (2)"));
    call = good_call();
    call.inputs[3] = call.outputs[0];
    CU_ASSERT(call_fails(&call, TENON_INVALID, "overlaps residual"));
    call = good_call();
    call.outputs[0]->dl.strides = (int64_t[]){14, 3, 1};
    CU_ASSERT(call_fails(&call, TENON_INVALID, "overlaps itself"));
    call = good_call();
    call.outputs[0]->flags = TENON_ARG_READ_ONLY;
    CU_ASSERT(call_fails(&call, TENON_INVALID, "y is read-only"));
    call = good_call();
    call.inputs[1]->dl_shape[2] = (int64_t)1 << 30;
    call.inputs[1]->dl.strides = (int64_t[]){0, 0, 0};
    call.attrs[0] = INTS("dilation", (int64_t)1 << 40);
    CU_ASSERT(call_fails(&call, TENON_INVALID, "dilation is 1099511627776 with 1073741824 taps"));
}

TEST_MAIN(TEST(bias_reaches_cells_that_no_tap_does), TEST(stride_with_dilation),
          TEST(output_padding_may_reach_the_stride), TEST(strides_of_unit_dimensions_mean_nothing), TEST(empty_tensors),
          TEST(one_plan_serves_any_size_padding_and_layout), TEST(new_lengths_only_choose_from_the_menu),
          TEST(workspace_is_bounded_and_fits_64_workers), TEST(bad_attributes_are_named), TEST(bad_tensors_are_named),
          TEST(packs_are_few_and_bounded_by_the_weight), TEST(groups_do_not_mix), TEST(each_padding_mode),
          TEST(a_long_filter), TEST(bad_convolutions_are_named))
