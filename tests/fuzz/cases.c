/* One random case of a unit test, from that test's own generator and f64 reference. Built once for each. */
#include "tests/unit/support/support.h"

#undef TEST_MAIN
#define TEST_MAIN(...) __attribute__((unused)) static const CU_TestInfo all_tests[] = {__VA_ARGS__};

#if defined(CASE_conv) || defined(CASE_conv_backward)
#include "tests/unit/support/layer.h"

/* Gives an axis a huge stride or dilation, or both, and the padding that keeps its tensors small. */
static void stretch_axis(struct layer *d, int a) {
    const int64_t huge = ((int64_t)1 << random_int(8, 38)) + random_int(-1, 1), how = random_int(1, 3);
    int64_t spans = 0;
    if (how & 1) d->dilation[a] = huge, spans += d->kernel[a] - 1;
    if (how & 2) d->stride[a] = huge, spans += d->ordinary ? random_int(0, 3) : d->in[a] - 1;
    const int64_t before = random_int(0, spans);
    d->padding[a] = before * huge + random_int(0, 2);
    d->padding_end[a] = (spans - before) * huge - (d->ordinary ? 0 : random_int(0, 4));
}

static struct layer any_layer(bool backward) {
    const struct layer usual = layer_random(random_int(0, LAYER_KINDS - 1), one_in(8) ? 1e7 : 1e6);
    if (!one_in(3)) return usual;
    struct layer d = usual;
    if (backward) d.mode = ZEROS; /* In the other modes dx is first computed with all its padding. */
    for (int a = 0; a < d.rank; a++)
        if (d.rank == 1 || !one_in(3)) stretch_axis(&d, a);
    bool small = layer_set_shapes(&d);
    for (int a = 0; a < d.rank; a++) small = small && d.y_shape[a + 2] <= 2 * usual.y_shape[a + 2] + 4;
    return small ? d : usual;
}
#endif

/* NOLINTBEGIN(bugprone-suspicious-include) */
#if defined(CASE_conv)
#include "tests/unit/test_conv.c"

bool conv_case(void) {
    const struct layer d = any_layer(false);
    const DLDataType dtype = (DLDataType[]){F32, F32, BF16, F16}[random_int(0, 3)];
    struct test_call call = random_call(&d, dtype);
    if (one_in(4)) call.inputs[3] = tensor_random(dtype, d.rank + 2, d.y_shape, random_layout());
    if (one_in(8)) poison(call.inputs[random_int(0, 1)]);
    return runs_right(&d, &call, one_in(2));
}
#elif defined(CASE_conv_backward)
#include "tests/unit/test_conv_backward.c"

bool conv_backward_case(void) {
    const struct layer d = any_layer(true);
    struct test_call call = random_call(&d, (DLDataType[]){F32, F32, BF16, F16}[random_int(0, 3)]);
    for (int i = 0; i < GRADIENTS; i++) call.outputs[i]->flags = one_in(4) ? TENON_ARG_ADD_TO : 0;
    if (one_in(8)) poison(call.inputs[random_int(DY, WEIGHT)]);
    return runs_right(&d, &call);
}
#elif defined(CASE_conv_transpose_int8)
#include "tests/unit/test_conv_transpose_int8.c"

bool conv_transpose_int8_case(void) {
    const struct layer d = layer_random_as(false, random_int(0, LAYER_KINDS - 1), 1e6);
    int64_t zero_point;
    struct test_call call = random_call(&d, I32, &zero_point);
    return call_succeeds(&call) && tensor_matches(call.outputs[0], exact_sums(&d, &call, zero_point), 0);
}
#elif defined(CASE_graph)
#include "tests/unit/test_graph.c"

bool graph_case(void) {
    return random_graph_is_right(one_in(16) ? 5000 : 200);
}
#elif defined(CASE_lstm)
/* The search would end at some lone output whose terms cancel, so errors count against at least this size. */
#define max_abs(values, count) fmax(max_abs(values, count), 0.1)
#include "tests/unit/test_lstm.c"

bool lstm_case(void) {
    struct problem p = random_problem(false);
    p.least = 0.25; /* Otherwise the search ends at a tiny result, whose terms of size 1 cancel. */
    return all_matches(p, true);
}
#elif defined(CASE_pool)
#include "tests/unit/test_pool.c"

bool pool_case(void) {
    bool (*const checks[])(const struct problem *) = {max_pool_is_right, avg_unpool_is_right, max_unpool_is_right,
                                                      max_pool_backward_is_right, max_unpool_backward_is_right};
    const int64_t which = random_int(0, COUNT_OF(checks) - 1);
    const struct problem p = random_problem(false, which != 1);
    return checks[which](&p);
}
#else
#include "tests/unit/test_convert.c"

bool convert_case(void) {
    int64_t shape[TENON_MAX_RANK];
    const int ndim = random_shape(shape, 0);
    struct tensor *x = random_bytes(random_float(), ndim, shape, layout_for(ndim));
    return converts_floats(x, random_float(), layout_for(ndim));
}
#endif
/* NOLINTEND(bugprone-suspicious-include) */
