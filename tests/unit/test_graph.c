/* Graphs against their f64 definition: random ones, and the blocks of real models, whose steps are also counted. */
#include "tests/unit/support/graph.h"

#include <math.h>
#include <stdio.h>

#define ANY(array) (array)[random_int(0, COUNT_OF(array) - 1)]

static struct program program, *const p = &program;

static void start(bool awkward) {
    tensors_free();
    memset(p, 0, sizeof *p);
    p->awkward = awkward;
}

/* ---- Blocks, as exporters write them ---- */

static struct window same_size(int64_t kernel, int64_t dilation) {
    return (struct window){kernel, 1, dilation, kernel / 2 * dilation, (kernel - 1) / 2 * dilation};
}

static struct value *conv(struct value *x, int64_t channels, int64_t kernel) {
    return op_conv(p, x, NULL, channels, 1, same_size(kernel, 1), false);
}

static struct value *commuted(const char *name, struct value *a, struct value *b) {
    return one_in(2) ? op_binary(p, name, a, b) : op_binary(p, name, b, a);
}

static struct value *per_channel(const struct value *x, double offset) {
    const int lead = (int)random_int(0, 1);
    return program_weight(p, x->ndim - 1 + lead, (int64_t[]){1, x->shape[1], 1, 1, 1} + 1 - lead, offset, 0.5);
}

static unsigned pixel_axes(const struct value *x) {
    return (1U << x->ndim) - 4;
}

static struct value *snake(struct value *x) {
    struct value *alpha = per_channel(x, 1), *sine = op_unary(p, "sin", commuted("mul", alpha, x));
    struct value *square = op_binary(p, "pow", sine, op_number(p, 2)),
                 *safe = op_binary(p, "add", alpha, op_number(p, 1e-9));
    return commuted("add", x,
                    one_in(2) ? op_binary(p, "div", square, safe)
                              : commuted("mul", op_unary(p, "reciprocal", safe), square));
}

static struct value *adain(struct value *x) {
    struct value *centred = op_binary(p, "sub", x, op_reduce(p, "mean", x, pixel_axes(x)));
    struct value *variance = op_reduce(p, "mean", op_binary(p, "mul", centred, centred), pixel_axes(x));
    struct value *standard =
        op_binary(p, "div", centred, op_unary(p, "sqrt", op_binary(p, "add", variance, op_number(p, 1e-5))));
    struct value *style = program_input(p, x->ndim, (int64_t[]){x->shape[0], 2 * x->shape[1], 1, 1, 1}, 0, 0);
    struct value *gain = op_binary(p, "add", op_number(p, 1), op_slice(p, style, 1, 0, 1, x->shape[1]));
    return commuted("add", commuted("mul", gain, standard), op_slice(p, style, 1, x->shape[1], 1, x->shape[1]));
}

static struct value *exported_group_norm(struct value *x, int64_t groups) {
    const int64_t cells = x->count ? x->count / x->shape[0] / groups : 0;
    struct value *normed = op_group_norm(p, op_reshape(p, x, SHAPE(x->shape[0], groups, cells)), 0, true);
    struct value *scaled = commuted("mul", op_reshape(p, normed, x->ndim, x->shape), per_channel(x, 1));
    return commuted("add", scaled, per_channel(x, 0));
}

static struct value *gate(struct value *x) {
    const int64_t half = x->shape[1] / 2;
    return commuted("mul", op_unary(p, "tanh", op_slice(p, x, 1, 0, 1, half)),
                    op_unary(p, "sigmoid", op_slice(p, x, 1, half, 1, half)));
}

static struct value *normed_weight(int64_t out, int64_t in, int64_t kernel, int ndim) {
    struct value *v = program_weight(p, ndim, (int64_t[]){out, in, kernel, kernel, kernel}, 0, 1);
    struct value *gain = program_weight(p, ndim, (int64_t[]){out, 1, 1, 1, 1}, 1, 0.5);
    return op_binary(p, "mul", op_binary(p, "div", v, op_reduce(p, "l2_norm", v, (1U << ndim) - 2)), gain);
}

/* ---- Random graphs ---- */

static int64_t divisor_of(int64_t number) {
    int64_t divisor = random_int(1, number);
    while (number % divisor) divisor--;
    return divisor;
}

static int64_t shortest_side(const struct value *x) {
    int64_t side = INT64_MAX;
    for (int d = 2; d < x->ndim; d++) side = x->shape[d] < side ? x->shape[d] : side;
    return side;
}

struct images {
    struct value *at[64];
    int count;
};

/* One that has the shape of x, apart from an axis if that is not -1. */
static struct value *partner(const struct images *images, struct value *x, int axis) {
    for (int turn = 0, first = (int)random_int(0, images->count - 1); turn < images->count; turn++) {
        struct value *other = images->at[(first + turn) % images->count];
        bool same = other != x;
        for (int d = 0; d < x->ndim; d++) same &= d == axis || other->shape[d] == x->shape[d];
        if (same) return other;
    }
    return x;
}

static struct value *random_conv(struct value *x, bool may_grow) {
    const bool transposed = may_grow && one_in(4), keeps_shape = !transposed && !one_in(3);
    struct window w = same_size(random_int(1, x->ndim == 3 ? 7 : 3), one_in(3) ? 2 : 1);
    if (!keeps_shape) w = (struct window){w.kernel, random_int(1, 2), w.dilation, random_int(0, 1), random_int(0, 1)};
    const int64_t growth = (w.kernel - 1) * w.dilation - w.pad - w.pad_end;
    if (shortest_side(x) <= (transposed ? -growth : growth)) w = same_size(w.kernel, w.dilation);
    const int64_t groups = one_in(5) ? divisor_of(x->shape[1]) : 1;
    const int64_t channels = one_in(2) ? x->shape[1] : groups * random_int(1, 20 / groups + 1);
    struct value *weight =
        !transposed && one_in(6) ? normed_weight(channels, x->shape[1] / groups, w.kernel, x->ndim) : NULL;
    struct value *y = op_conv(p, x, &weight, channels, groups, w, transposed);
    return one_in(8)
               ? op_binary(p, "sub", y, op_conv(p, op_unary(p, "neg", x), &weight, channels, groups, w, transposed))
               : y;
}

static struct value *random_operand(const struct images *images, struct value *x) {
    if (one_in(2)) return partner(images, x, -1);
    if (one_in(3)) return op_number(p, 2 * random_real());
    struct value like = *x;
    for (int d = 0; d < x->ndim; d++) like.shape[d] = one_in(2) ? 1 : x->shape[d];
    const int ndim = (int)random_int(0, x->ndim);
    const int64_t *shape = like.shape + x->ndim - ndim;
    return one_in(2) ? program_weight(p, ndim, shape, 0, 1) : program_input(p, ndim, shape, 0, 0);
}

static struct value *random_layout_node(const struct images *images, struct value *x, bool may_grow) {
    static const char *const modes[] = {"constant", "reflect", "replicate", "circular"};
    static const double scales[] = {2, 2, 3, 1.5, 0.5};
    const int axis = (int)random_int(one_in(4) ? 0 : 1, x->ndim - 1), other = (int)random_int(1, x->ndim - 1);
    const int64_t size = x->shape[axis], crop = shortest_side(x) > 2 ? -1 : 0;
    switch (random_int(0, may_grow ? 7 : 2)) {
    case 0: {
        const int64_t step = one_in(3) ? (one_in(2) ? 2 : -1) : 1, first = size ? random_int(0, size - 1) : 0;
        const int64_t most = step < 0 ? first + 1 : (size - first + step - 1) / step;
        return size ? op_slice(p, x, axis, first, step, random_int((most + 1) / 2, most)) : x;
    }
    case 1: return axis == 0 ? x : op_swap_axes(p, op_unary(p, "tanh", op_swap_axes(p, x, axis, other)), axis, other);
    case 2: return op_reshape(p, op_unary(p, "abs", op_reshape(p, x, SHAPE(x->count))), x->ndim, x->shape);
    case 3: return op_concat(p, x, partner(images, x, axis), axis);
    case 4: return random_conv(op_concat(p, partner(images, x, 1), x, 1), false);
    case 5: {
        const double scale = ANY(scales);
        struct value *y = scale < 1 && shortest_side(x) < 2 ? x : op_resize(p, x, scale, scale != 3 && one_in(3));
        return one_in(2) ? random_conv(y, false) : y;
    }
    default: {
        const bool channels_too = one_in(8);
        struct value *y = op_pad(p, x, ANY(modes), 2 - channels_too, random_int(channels_too ? 0 : crop, 3),
                                 random_int(channels_too ? 0 : crop, 3));
        return one_in(3) ? y
                         : op_conv(p, y, NULL, x->shape[1], 1,
                                   (struct window){shortest_side(y) > 2 ? 3 : 1, 1, 1, one_in(3), 0}, false);
    }
    }
}

static struct value *random_node(const struct images *images, struct value *x, bool may_grow) {
    static const char *const unary[] = {"relu", "leaky_relu", "clip",    "elu",          "gelu",
                                        "silu", "tanh",       "sigmoid", "neg",          "abs",
                                        "sin",  "cos",        "erf",     "hard_sigmoid", "hard_swish"};
    static const char *const binary[] = {"add", "add", "add", "sub", "mul", "min", "max", "prelu"};
    static const char *const sums[] = {"mean", "sum", "variance", "l2_norm"};
    switch (random_int(0, 19)) {
    case 0:
    case 1:
    case 2:
    case 3: return random_conv(x, may_grow);
    case 4:
    case 5:
    case 6: return op_unary(p, ANY(unary), x);
    case 7:
    case 8:
    case 9: return commuted(ANY(binary), x, random_operand(images, x));
    case 10: return op_binary(p, "div", x, op_unary(p, "exp", op_unary(p, "tanh", random_operand(images, x))));
    case 11: return one_in(2) ? snake(x) : op_binary(p, "mul", op_unary(p, "sigmoid", x), x);
    case 12: return one_in(2) ? adain(x) : exported_group_norm(x, divisor_of(x->shape[1]));
    case 13:
        return one_in(3) ? op_batch_norm(p, x)
                         : op_group_norm(p, x, one_in(2) ? 0 : divisor_of(x->shape[1]), one_in(2));
    case 14:
        return op_binary(p, "sub", x,
                         op_unary(p, "tanh", op_reduce(p, ANY(sums), x, random_int(1, (1 << x->ndim) - 1))));
    case 15:
        if (one_in(3)) return x->shape[1] > 1 ? gate(x) : x;
        return op_pool(p, x, (struct window){random_int(2, 3), random_int(1, 2), 1, 1, 1}, one_in(2), one_in(2));
    default: return random_layout_node(images, x, may_grow);
    }
}

static bool random_graph_is_right(int64_t cells) {
    enum { ARGUMENTS_OF_A_NODE = 6 };
    static const double poisons[] = {NAN, INFINITY, -INFINITY};
    start(true);
    const int rank = (int)random_int(1, 3);
    int64_t shape[5] = {one_in(40) ? 0 : random_int(1, one_in(3) ? 3 : 1),
                        one_in(3) ? 16 * random_int(1, 2) : random_int(1, 20)};
    const int64_t side = (int64_t)pow((double)cells / (double)shape[1], 1.0 / rank);
    for (int d = 2; d < rank + 2; d++) shape[d] = random_int(one_in(8) ? 1 : side / 2 + 1, side + 1);
    struct images images = {{program_input(p, rank + 2, shape, one_in(8) ? 100 : 0, one_in(6) ? ANY(poisons) : 0)}, 1};
    for (int nodes = (int)random_int(1, 14); nodes > 0 && p->weight_count + ARGUMENTS_OF_A_NODE <= MAX_TEST_ARGS / 2;
         nodes--) {
        struct value *x = images.at[one_in(5) ? random_int(0, images.count - 1) : images.count - 1];
        struct value *y = random_node(&images, x, x->count <= 2 * cells && x->shape[1] < 40);
        if (y->count <= 8 * cells) images.at[images.count++] = y;
    }
    struct value *outputs[MAX_PROGRAM_OUTPUTS] = {images.at[images.count - 1]};
    const int count = one_in(2) ? 1 : (int)random_int(2, MAX_PROGRAM_OUTPUTS);
    for (int i = 1; i < count; i++) outputs[i] = images.at[random_int(0, images.count - 1)];
    return program_is_right(p, count, outputs);
}

static void small_random_graphs(void) {
    for (int i = 0; i < 400; i++) CU_ASSERT_FATAL(random_graph_is_right(300));
}

static void random_graphs_of_many_tiles(void) {
    for (int i = 0; i < 6; i++) CU_ASSERT_FATAL(random_graph_is_right(30000));
}

/* ---- What is fused. A count includes the steps that fold weights, and those on a norm's few statistics. ---- */

static bool is_right_in_steps(struct value *y, int steps) {
    if (!program_is_right(p, 1, &y)) return false;
    if (p->call.log_lines - 1 > steps) printf("\n    %d steps, not %d:%s", p->call.log_lines - 1, steps, p->text);
    return p->call.log_lines - 1 <= steps;
}

static struct value *signal_of(int64_t channels, int64_t length) {
    start(false);
    return program_input(p, SHAPE(1, channels, length), 0, 0);
}

static void a_vocoder_block_is_its_convolutions(void) {
    struct value *x = conv(signal_of(8, 150), 16, 3), *sum = NULL;
    for (int64_t kernel = 3; kernel <= 7; kernel += 2) {
        struct value *inner = conv(op_unary(p, "leaky_relu", x), 16, kernel);
        struct value *branch = op_binary(p, "add", conv(op_unary(p, "leaky_relu", inner), 16, kernel), x);
        sum = sum ? op_binary(p, "add", sum, branch) : branch;
    }
    struct value *y =
        op_unary(p, "tanh", conv(op_unary(p, "leaky_relu", op_binary(p, "div", sum, op_number(p, 3))), 1, 7));
    CU_ASSERT(is_right_in_steps(y, 8));
}

static void snake_costs_no_pass(void) {
    struct value *x = conv(signal_of(8, 150), 24, 3);
    struct value *y = op_binary(p, "add", x, conv(snake(conv(snake(x), 24, 7)), 24, 1));
    CU_ASSERT(is_right_in_steps(y, 3 + 4));
}

static void padding_cropping_and_gates_move_nothing(void) {
    struct value *x = op_pad(p, op_unary(p, "elu", signal_of(8, 150)), "reflect", 2, 6, 0);
    x = gate(op_conv(p, x, NULL, 32, 1, (struct window){7, 1, 1, 0, 0}, false));
    struct value *y = op_slice(p, op_conv(p, x, NULL, 8, 1, (struct window){4, 2, 1, 0, 0}, true), 2, 1, 1, 299);
    CU_ASSERT(is_right_in_steps(y, 2));
}

static void a_norm_reads_no_tensor(void) {
    for (int form = 0; form < 3; form++) {
        struct value *x = conv(signal_of(8, 150), 16, 3);
        x = form == 0 ? op_group_norm(p, x, 0, true) : form == 1 ? exported_group_norm(x, 4) : adain(x);
        struct value *y = conv(op_unary(p, "silu", x), 16, 3);
        /* The moments and the scale; for the exported form also the shift, and each group's two repeated by channel. */
        CU_ASSERT(is_right_in_steps(y, 2 + (form == 1 ? 6 : 2)));
    }
}

static void snake_follows_a_norm(void) {
    struct value *y = conv(snake(adain(conv(signal_of(8, 150), 24, 3))), 24, 3);
    CU_ASSERT(is_right_in_steps(y, 2 + 2 + 2));
}

static void skips_and_upsampling_move_nothing(void) {
    start(false);
    struct value *skip =
        op_unary(p, "leaky_relu", op_group_norm(p, conv(program_input(p, SHAPE(2, 3, 12, 20), 0, 0), 16, 3), 0, true));
    struct value *low = op_conv(p, skip, NULL, 20, 1, (struct window){3, 2, 1, 1, 1}, false);
    struct value *y = conv(op_concat(p, conv(op_resize(p, low, 2, false), 16, 3), skip, 1), 4, 3);
    CU_ASSERT(is_right_in_steps(y, 4 + 2));
}

/* ---- Accuracy ---- */

/* The input is exact, so the reference allows only for the rounding of the mean. */
static void a_large_mean_does_not_cancel(void) {
    for (int by_pixel = 0; by_pixel < 2; by_pixel++) {
        start(false);
        struct value *x = program_input(p, 3, by_pixel ? (int64_t[]){2, 9000, 20} : (int64_t[]){2, 3, 70000}, 1e4, 0);
        struct value *y = op_reduce(p, "variance", x, by_pixel ? 2 : 4);
        CU_ASSERT(program_is_right(p, 1, &y));
    }
}

static void long_chains_are_cut(void) {
    struct value *x = signal_of(5, 40), *y = x, *cheap = op_unary(p, "tanh", op_unary(p, "abs", x));
    for (int i = 0; i < 100; i++) y = op_binary(p, i % 2 ? "add" : "max", op_unary(p, "sin", y), i % 3 ? cheap : x);
    CU_ASSERT(program_is_right(p, 1, &y));
}

TEST_MAIN(TEST(small_random_graphs), TEST(random_graphs_of_many_tiles), TEST(a_vocoder_block_is_its_convolutions),
          TEST(snake_costs_no_pass), TEST(padding_cropping_and_gates_move_nothing), TEST(a_norm_reads_no_tensor),
          TEST(snake_follows_a_norm), TEST(skips_and_upsampling_move_nothing), TEST(a_large_mean_does_not_cancel),
          TEST(long_chains_are_cut))
