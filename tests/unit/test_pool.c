/* The pooling operators against plain loops. */
#include "tests/unit/support/support.h"

#include <math.h>
#include <stdio.h>

/* Axes are the last `rank` of three. */
struct problem {
    int rank;
    int64_t batch, channels;
    int64_t full[3], pooled[3], kernel[3], stride[3], dilation[3], pad[3], pad_end[3];
    int64_t ceil_mode;
    bool whole_tensor;
    DLDataType dtype, index_dtype;
    enum layout layout; /* of most tensors */
};

static int64_t product(const int64_t sizes[3]) {
    return sizes[0] * sizes[1] * sizes[2];
}

static int64_t planes(const struct problem *p) {
    return p->batch * p->channels;
}

static int64_t coordinate(const int64_t sizes[3], int64_t flat, int a) {
    return flat / (a == 0 ? sizes[1] * sizes[2] : a == 1 ? sizes[2] : 1) % sizes[a];
}

static int64_t tap_position(const struct problem *p, int a, int64_t window, int64_t tap) {
    return window * p->stride[a] + tap * p->dilation[a] - p->pad[a];
}

/* The cell under a tap of a window, both counted in row-major order, or -1 for padding. */
static int64_t tap_cell(const struct problem *p, int64_t window, int64_t tap) {
    int64_t cell = 0;
    for (int a = 0; a < 3; a++) {
        const int64_t at = tap_position(p, a, coordinate(p->pooled, window, a), coordinate(p->kernel, tap, a));
        if (at < 0 || at >= p->full[a]) return -1;
        cell = cell * p->full[a] + at;
    }
    return cell;
}

/* Counts the windows one by one. Returns whether there are some, each on a cell. */
static bool place_windows(struct problem *p, int a) {
    const int64_t end = p->full[a] + p->pad_end[a] + (p->ceil_mode ? p->stride[a] - 1 : 0);
    for (p->pooled[a] = 0; tap_position(p, a, p->pooled[a], p->kernel[a] - 1) < end; p->pooled[a]++) {
        bool on_cell = false;
        for (int64_t tap = 0; tap < p->kernel[a]; tap++) {
            const int64_t at = tap_position(p, a, p->pooled[a], tap);
            on_cell |= at >= 0 && at < p->full[a];
        }
        if (!on_cell) return p->ceil_mode && tap_position(p, a, p->pooled[a], 0) >= p->full[a] && p->pooled[a] > 0;
    }
    return p->pooled[a] > 0;
}

static void random_axis(struct problem *p, int a, int64_t longest, bool dilates) {
    do {
        p->full[a] = random_int(1, longest);
        p->kernel[a] = random_int(1, a == 2 && one_in(5) ? 40 : 4);
        p->stride[a] = one_in(2) ? p->kernel[a] : random_int(1, 5);
        p->dilation[a] = dilates && one_in(4) ? random_int(2, 3) : 1;
        p->pad[a] = one_in(2) ? 0 : random_int(0, p->kernel[a] - 1);
        p->pad_end[a] = one_in(2) ? p->pad[a] : random_int(0, p->kernel[a] - 1);
    } while (!place_windows(p, a));
}

/* A large one is enough work for several threads, tiles and bands. Some others are many tiny images. */
static struct problem random_problem(bool large, bool dilates) {
    const bool tiny = !large && one_in(5);
    static const int64_t channels[] = {1, 2, 3, 8, 9, 16, 20, 33, 50, 64, 70};
    for (;;) {
        struct problem p = {.rank = (int)random_int(1, 3),
                            .batch = tiny ? random_int(8, 300) : random_int(1, 3),
                            .channels = channels[random_int(0, COUNT_OF(channels) - 1)],
                            .ceil_mode = one_in(3),
                            .whole_tensor = one_in(3),
                            .dtype = (DLDataType[]){F32, F32, BF16, F16, F64}[random_int(0, 4)],
                            .index_dtype = one_in(3) ? I32 : I64,
                            .layout = one_in(2) ? (enum layout)one_in(2) : random_layout()};
        for (int a = 0; a < 3; a++) {
            p.full[a] = p.pooled[a] = p.kernel[a] = p.stride[a] = p.dilation[a] = 1;
            const int64_t longest = (a == 2 ? 80 : 9) * (large ? p.rank == 1 ? 80 : 4 : 1);
            if (a >= 3 - p.rank) random_axis(&p, a, tiny ? 5 : longest, dilates);
        }
        const int64_t cells = planes(&p) * product(p.full), taps = planes(&p) * product(p.pooled) * product(p.kernel);
        if (large ? cells > 60000 && cells < 120000 && taps < 300000 : cells < 5000 && taps < 20000) return p;
    }
}

static struct tensor *new_tensor(const struct problem *p, DLDataType dtype, const int64_t sizes[3]) {
    int64_t shape[5] = {p->batch, p->channels};
    memcpy(shape + 2, sizes + 3 - p->rank, p->rank * sizeof(int64_t));
    return tensor_new(dtype, p->rank + 2, shape, one_in(4) ? random_layout() : p->layout);
}

/* Half of the time with many ties, and now and then with values that are not finite. */
static struct tensor *new_values(const struct problem *p, const int64_t sizes[3]) {
    static const double special[] = {-INFINITY, -INFINITY, INFINITY, NAN, -0.0};
    struct tensor *t = new_tensor(p, p->dtype, sizes);
    const bool ties = one_in(2);
    const int rarity = one_in(3) ? (int)random_int(1, 30) : 0;
    for (int64_t i = 0; i < t->count; i++) {
        const double value = ties ? (double)random_int(-2, 1) : random_real();
        tensor_set(t, i, rarity && one_in(rarity) ? special[random_int(0, COUNT_OF(special) - 1)] : value);
    }
    return t;
}

static int64_t plane_base(const struct problem *p, int64_t plane) {
    return p->whole_tensor ? plane * product(p->full) : 0;
}

#define AXES(p, name, field) INT_LIST(name, (p)->rank, (p)->field + 3 - (p)->rank)
#define WINDOWS(p) \
    AXES(p, "kernel", kernel), AXES(p, "stride", stride), AXES(p, "padding", pad), AXES(p, "padding_end", pad_end)

static TenonAttr scope(const struct problem *p) {
    return p->whole_tensor ? STRING("index_scope", "tensor") : STRING("index_scope", "plane");
}

static bool gives(struct test_call *call, const double *expected, double tolerance) {
    call->threads = (int)random_int(0, 5);
    call->order = one_in(2) ? ORDER_THREADS : ORDER_REVERSED;
    if (call_succeeds(call) && tensor_matches(call->outputs[0], expected, tolerance)) return true;
    printf("    %s\n", call->log);
    return false;
}

static void for_problems(bool (*is_right)(const struct problem *), bool dilates) {
    for (int round = 0; round < 625; round++) {
        const struct problem p = random_problem(round >= 600, dilates);
        CU_ASSERT_FATAL(is_right(&p));
        tensors_free();
    }
}

/* ---- Windows ---- */

static bool max_pool_is_right(const struct problem *p) {
    struct tensor *x = new_values(p, p->full), *y = new_tensor(p, p->dtype, p->pooled);
    struct tensor *indices = one_in(8) ? NULL : new_tensor(p, p->index_dtype, p->pooled);
    const double *values = tensor_values(x);
    double *most = doubles_new(y->count), *where = doubles_new(y->count);
    for (int64_t i = 0; i < y->count; i++) {
        const int64_t plane = i / product(p->pooled);
        where[i] = -1;
        for (int64_t tap = 0; tap < product(p->kernel); tap++) {
            const int64_t cell = tap_cell(p, i % product(p->pooled), tap);
            if (cell < 0) continue;
            const double value = values[plane * product(p->full) + cell];
            if (where[i] >= 0 && !(value > most[i]) && !isnan(value)) continue;
            most[i] = value;
            where[i] = (double)(plane_base(p, plane) + cell);
        }
    }
    struct test_call call = {
        "max_pool",
        {x},
        {y, indices},
        .attrs = {WINDOWS(p), AXES(p, "dilation", dilation), INTS("ceil_mode", p->ceil_mode), scope(p)}};
    return gives(&call, most, 0) && (!indices || tensor_matches(indices, where, 0));
}

static void max_pool_matches_a_plain_loop(void) {
    for_problems(max_pool_is_right, true);
}

static double window_size(const struct problem *p, int64_t window, bool count_padding) {
    double size = 1;
    for (int a = 0; a < 3; a++) {
        int taps = 0;
        for (int64_t tap = 0; tap < p->kernel[a]; tap++) {
            const int64_t at = tap_position(p, a, coordinate(p->pooled, window, a), tap);
            taps += count_padding ? at < p->full[a] + p->pad_end[a] : at >= 0 && at < p->full[a];
        }
        size *= taps;
    }
    return size;
}

static bool avg_unpool_is_right(const struct problem *p) {
    struct tensor *x = new_values(p, p->pooled), *y = new_tensor(p, p->dtype, p->full);
    const int64_t count_padding = one_in(2), divisor = one_in(4) ? 7 : 0;
    double *sums = doubles_new(y->count);
    for (int64_t i = 0; i < x->count; i++) {
        const int64_t window = i % product(p->pooled);
        const double share = tensor_get(x, i) / (divisor ? (double)divisor : window_size(p, window, count_padding));
        for (int64_t tap = 0; tap < product(p->kernel); tap++) {
            const int64_t cell = tap_cell(p, window, tap);
            if (cell >= 0) sums[i / product(p->pooled) * product(p->full) + cell] += share;
        }
    }
    bool overlaps = false;
    for (int a = 0; a < 3; a++) overlaps |= p->kernel[a] > p->stride[a];
    struct test_call call = {"avg_unpool",
                             {x},
                             {y},
                             .attrs = {WINDOWS(p), AXES(p, "output_size", full),
                                       INTS("count_include_pad", count_padding),
                                       INT_LIST("divisor", divisor != 0, &divisor)}};
    const double tolerance = p->dtype.bits == 64 ? 1e-13 : 1e-5;
    return gives(&call, sums, overlaps || p->dtype.bits == 16 ? tolerance : 0);
}

static void avg_unpool_matches_a_plain_loop(void) {
    for_problems(avg_unpool_is_right, false);
}

/* ---- Indices ---- */

/* Mostly within their windows, as a pool's are; else anywhere in the plane, or in the tensor where they may be. */
static struct tensor *new_indices(const struct problem *p) {
    struct tensor *t = new_tensor(p, p->index_dtype, p->pooled);
    const bool in_windows = !one_in(4), crosses = p->whole_tensor && one_in(4);
    for (int64_t i = 0; i < t->count; i++) {
        int64_t cell = in_windows ? -1 : random_int(0, product(p->full) - 1);
        while (cell < 0) cell = tap_cell(p, i % product(p->pooled), random_int(0, product(p->kernel) - 1));
        const int64_t plane = crosses && one_in(9) ? random_int(0, planes(p) - 1) : i / product(p->pooled);
        tensor_set(t, i, (double)(plane_base(p, plane) + cell));
    }
    return t;
}

/* The row-major position in the full tensor that index i names. */
static int64_t target(const struct problem *p, const struct tensor *indices, int64_t i) {
    return (int64_t)tensor_get(indices, i) + (p->whole_tensor ? 0 : i / product(p->pooled) * product(p->full));
}

static bool max_unpool_is_right(const struct problem *p) {
    struct tensor *x = new_values(p, p->pooled), *indices = new_indices(p), *y = new_tensor(p, p->dtype, p->full);
    double *expected = doubles_new(y->count);
    for (int64_t i = 0; i < x->count; i++) expected[target(p, indices, i)] = tensor_get(x, i);
    const TenonAttr size = one_in(2) ? AXES(p, "output_size", full) : INT_LIST("output_size", y->ndim, y->shape);
    struct test_call call = {"max_unpool", {x, indices}, {y}, .attrs = {size, scope(p)}};
    return gives(&call, expected, 0);
}

static void max_unpool_matches_a_plain_loop(void) {
    for_problems(max_unpool_is_right, true);
}

static bool max_pool_backward_is_right(const struct problem *p) {
    struct tensor *dy = new_values(p, p->pooled), *indices = new_indices(p), *dx = new_tensor(p, p->dtype, p->full);
    double *expected = doubles_new(dx->count);
    for (int64_t i = 0; i < dy->count; i++) {
        double *sum = &expected[target(p, indices, i)];
        *sum = round_to(p->dtype, *sum + tensor_get(dy, i));
    }
    struct test_call call = {
        "max_pool_backward", {dy, indices}, {dx}, .attrs = {AXES(p, "input_size", full), scope(p)}};
    return gives(&call, expected, 0);
}

static void max_pool_backward_matches_a_plain_loop(void) {
    for_problems(max_pool_backward_is_right, true);
}

static bool max_unpool_backward_is_right(const struct problem *p) {
    struct tensor *dy = new_values(p, p->full), *indices = new_indices(p), *dx = new_tensor(p, p->dtype, p->pooled);
    double *expected = doubles_new(dx->count);
    for (int64_t i = 0; i < dx->count; i++) expected[i] = tensor_get(dy, target(p, indices, i));
    struct test_call call = {"max_unpool_backward", {dy, indices}, {dx}, .attrs = {scope(p)}};
    return gives(&call, expected, 0);
}

static void max_unpool_backward_matches_a_plain_loop(void) {
    for_problems(max_unpool_backward_is_right, true);
}

static void few_values_in_large_planes(void) {
    for (int round = 0; round < 30; round++) {
        struct problem p = random_problem(false, false);
        p.channels = random_int(1, 20);
        for (int a = 0; a < 3; a++) {
            p.full[a] = p.kernel[a] = p.stride[a] = a == 2 ? 2100 : 1;
            p.pooled[a] = p.dilation[a] = 1;
            p.pad[a] = 0;
        }
        CU_ASSERT_FATAL(max_unpool_is_right(&p) && max_pool_backward_is_right(&p));
        tensors_free();
    }
}

/* `which` is one of the three operators below. */
static void plant_bad_indices(int which) {
    for (int round = 0; round < 80; round++) {
        const struct problem p = random_problem(round >= 65, false);
        struct tensor *full = new_tensor(&p, p.dtype, p.full), *pooled = new_tensor(&p, p.dtype, p.pooled);
        struct tensor *indices = new_indices(&p);
        const int64_t limit = product(p.full) * (p.whole_tensor ? planes(&p) : 1), bits = p.index_dtype.bits;
        const int64_t lowest = bits == 64 ? INT64_MIN : INT32_MIN;
        const int64_t bad = (int64_t[]){-1, limit, lowest, -(lowest + 1), (int64_t)1 << bits / 2 << 8}[round % 5];
        memcpy(tensor_at(indices, random_int(0, indices->count - 1)), &bad, bits / 8);
        struct test_call calls[] = {
            {"max_unpool", {pooled, indices}, {full}, .attrs = {scope(&p), AXES(&p, "output_size", full)}},
            {"max_pool_backward", {pooled, indices}, {full}, .attrs = {scope(&p), AXES(&p, "input_size", full)}},
            {"max_unpool_backward", {full, indices}, {pooled}, .attrs = {scope(&p)}}};
        struct test_call *call = &calls[which];
        call->threads = 3;
        char words[128];
        snprintf(words, sizeof words, "holds %lld; it must be from 0 to %lld", (long long)bad, (long long)limit - 1);
        CU_ASSERT_FATAL(run_call(call) == TENON_BAD_INDEX && strstr(call->message, words));
        tensors_free();
    }
}

static void max_unpool_finds_a_bad_index(void) {
    plant_bad_indices(0);
}

static void max_pool_backward_finds_a_bad_index(void) {
    plant_bad_indices(1);
}

static void max_unpool_backward_finds_a_bad_index(void) {
    plant_bad_indices(2);
}

/* ---- Small cases ---- */

static void non_finite_windows(void) {
    struct tensor *x = tensor_of(F32, SHAPE(1, 1, 6), (double[]){-INFINITY, -INFINITY, 1, NAN, 2, 2});
    struct tensor *y = tensor_new(F32, SHAPE(1, 1, 3), ROW_MAJOR),
                  *indices = tensor_new(I64, SHAPE(1, 1, 3), ROW_MAJOR);
    struct test_call call = {"max_pool", {x}, {y, indices}, .attrs = {INTS("kernel", 2)}};
    CU_ASSERT(gives(&call, (double[]){-INFINITY, NAN, 2}, 0) && tensor_matches(indices, (double[]){0, 3, 4}, 0));
}

static void max_unpool_keeps_the_last_duplicate(void) {
    struct tensor *x = tensor_of(F32, SHAPE(1, 1, 4), (double[]){10, 20, 30, 40});
    struct tensor *indices = tensor_of(I64, SHAPE(1, 1, 4), (double[]){1, 6, 1, 5});
    struct tensor *y = tensor_new(F32, SHAPE(1, 1, 8), ROW_MAJOR);
    struct test_call forward = {"max_unpool", {x, indices}, {y}, .attrs = {INTS("kernel", 2)}};
    CU_ASSERT(gives(&forward, (double[]){0, 30, 0, 0, 0, 40, 20, 0}, 0));
    struct test_call backward = {"max_unpool_backward", {y, indices}, .outputs = {x}};
    CU_ASSERT(gives(&backward, (double[]){30, 20, 30, 40}, 0));
}

/* In scratch they follow 27 indices of 4 bytes, where UBSan watches. */
static void staged_doubles_are_aligned(void) {
    struct tensor *x = tensor_new(F64, SHAPE(1, 9, 6), ROW_MAJOR), *y = tensor_random(F64, SHAPE(1, 9, 3), ROW_MAJOR);
    struct test_call call = {
        "max_pool", {x}, {y, tensor_new(I32, SHAPE(1, 9, 3), ROW_MAJOR)}, .attrs = {INTS("kernel", 2)}};
    CU_ASSERT(call_succeeds(&call) && isnan(tensor_get(y, 26)));
}

static void odd_sizes_get_every_maximum_back(void) {
    struct tensor *x = tensor_random(F32, SHAPE(2, 3, 45, 45), ROW_MAJOR),
                  *back = tensor_new(F32, 4, x->shape, ROW_MAJOR);
    struct tensor *y = tensor_new(F32, SHAPE(2, 3, 22, 22), ROW_MAJOR),
                  *indices = tensor_new(I64, 4, y->shape, ROW_MAJOR);
    struct test_call pool = {"max_pool", {x}, {y, indices}, .attrs = {INTS("kernel", 2)}};
    struct test_call unpool = {
        "max_unpool", {y, indices}, {back}, .attrs = {INTS("kernel", 2), INTS("output_size", 45, 45)}};
    CU_ASSERT_FATAL(call_succeeds(&pool) && call_succeeds(&unpool));
    int64_t in_place = 0;
    for (int64_t i = 0; i < x->count; i++) in_place += tensor_get(back, i) == tensor_get(x, i);
    CU_ASSERT_EQUAL(in_place, y->count);
}

static void empty_inputs(void) {
    struct test_call pool = {"max_pool",
                             {tensor_new(F32, SHAPE(0, 2, 4), ROW_MAJOR)},
                             {tensor_new(F32, SHAPE(0, 2, 2), ROW_MAJOR)},
                             .attrs = {INTS("kernel", 2)}};
    CU_ASSERT(call_succeeds(&pool));
    struct test_call unpool = {"max_unpool",
                               {tensor_new(F32, SHAPE(1, 2, 0), ROW_MAJOR), tensor_new(I64, SHAPE(1, 2, 0), ROW_MAJOR)},
                               {tensor_new(F32, SHAPE(1, 2, 3), CHANNELS_LAST)},
                               .attrs = {INTS("output_size", 3)}};
    CU_ASSERT(gives(&unpool, doubles_new(6), 0));
}

/* With tensors of (1, 2, 4), which need not suit the attributes: those are judged first. */
static bool refuses(const char *op, TenonAttr first, TenonAttr second, TenonStatus status, const char *words) {
    struct test_call call = {op,
                             {tensor_random(F32, SHAPE(1, 2, 4), ROW_MAJOR)},
                             {tensor_new(F32, SHAPE(1, 2, 4), ROW_MAJOR)},
                             .attrs = {first, second}};
    if (find_operator(op)->input_count > 1) call.inputs[1] = tensor_random(I64, SHAPE(1, 2, 4), ROW_MAJOR);
    return call_fails(&call, status, words);
}

static void bad_attributes_are_refused(void) {
    const TenonAttr none = {0}, two = INTS("kernel", 2);
    const int64_t huge = (int64_t)1 << 40;
    CU_ASSERT(refuses("max_pool", none, none, TENON_INVALID, "kernel is missing"));
    CU_ASSERT(refuses("max_pool", INTS("kernel", 0), none, TENON_INVALID, "kernel is 0"));
    CU_ASSERT(refuses("max_pool", INTS("kernel", 5), none, TENON_INVALID, "kernel spans 5 cells but x has 4"));
    CU_ASSERT(refuses("max_pool", INTS("kernel", huge), INTS("dilation", huge), TENON_INVALID, "at most 2^48"));
    CU_ASSERT(refuses("max_pool", two, INTS("padding", 2), TENON_UNSUPPORTED, "holds only padding"));
    CU_ASSERT(refuses("max_pool", two, STRING("index_scope", "row"), TENON_INVALID, "plane, tensor"));
    CU_ASSERT(refuses("max_pool", two, none, TENON_INVALID, "it must be (1, 2, 2)"));
    CU_ASSERT(refuses("max_unpool", none, none, TENON_INVALID, "output_size and kernel are both missing"));
    CU_ASSERT(refuses("max_unpool", INTS("output_size", 4, 4), none, TENON_INVALID, "output_size has 2 values"));
    CU_ASSERT(refuses("max_unpool", INTS("output_size", 1, 3, 4), none, TENON_INVALID, "batch and channels, 1 and 2"));
    CU_ASSERT(refuses("max_unpool", INTS("output_size", -4), none, TENON_INVALID, "from 1 to 2^48"));
    CU_ASSERT(refuses("max_unpool", two, INTS("stride", huge << 10), TENON_INVALID, "at most 2^48"));
    CU_ASSERT(refuses("max_unpool", two, INTS("padding", 4), TENON_INVALID, "padding crops 8 of the 8"));
    CU_ASSERT(refuses("max_pool_backward", none, none, TENON_INVALID, "input_size has 0 values"));
    CU_ASSERT(refuses("avg_unpool", two, INTS("output_size", 4), TENON_INVALID, "pools to 2 cells but x has 4"));
    CU_ASSERT(refuses("avg_unpool", two, INTS("divisor", 0), TENON_INVALID, "divisor is 0"));
}

static void bad_tensors_are_refused(void) {
    struct tensor *x = tensor_random(F32, SHAPE(1, 2, 4), ROW_MAJOR);
    struct test_call call = {
        "max_unpool", {x, x}, {tensor_new(F32, SHAPE(1, 2, 8), ROW_MAJOR)}, .attrs = {INTS("kernel", 2)}};
    CU_ASSERT(call_fails(&call, TENON_UNSUPPORTED, "indices is f32; it must be i32 or i64"));
    call.inputs[1] = tensor_random(I64, SHAPE(1, 2, 3), ROW_MAJOR);
    CU_ASSERT(call_fails(&call, TENON_INVALID, "indices has shape (1, 2, 3)"));
    call.inputs[0] = tensor_random(F32, SHAPE(2, 3), ROW_MAJOR);
    CU_ASSERT(call_fails(&call, TENON_INVALID, "x has 2 dimensions"));
}

TEST_MAIN(TEST(max_pool_matches_a_plain_loop), TEST(avg_unpool_matches_a_plain_loop),
          TEST(max_unpool_matches_a_plain_loop), TEST(max_pool_backward_matches_a_plain_loop),
          TEST(max_unpool_backward_matches_a_plain_loop), TEST(few_values_in_large_planes),
          TEST(max_unpool_finds_a_bad_index), TEST(max_pool_backward_finds_a_bad_index),
          TEST(max_unpool_backward_finds_a_bad_index), TEST(non_finite_windows), TEST(staged_doubles_are_aligned),
          TEST(max_unpool_keeps_the_last_duplicate), TEST(odd_sizes_get_every_maximum_back), TEST(empty_inputs),
          TEST(bad_attributes_are_refused), TEST(bad_tensors_are_refused))
