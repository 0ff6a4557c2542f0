#include "plugin/kernels/transform.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/fft.h"
#include "plugin/kernels/winograd.h"

/* What lies between two passes stays in the first-level cache. */
enum { BUFFER_FLOATS = TRANSFORM_MAX_POINTS * 16, CHANNELS_AT_ONCE = 32 };

/* One axis transformed along every line of a loop nest, innermost level first. */
enum { LEVELS = 4 };
struct level {
    int64_t count, from, to, bias;
};

struct pass {
    const float *from, *bias;
    float *to;
    int count; /* values to read or to write, where that is not a constant */
    int64_t from_step, to_step;
    struct level levels[LEVELS];
};

INLINE void winograd_line(struct line from, struct line to, const float *bias, const enum transform_kind kind,
                          const int n, const int values) {
    const int reads = kind == TRANSFORM_EVALUATE ? values : n, writes = kind == TRANSFORM_COMBINE ? values : n;
    vec in[WINOGRAD_MAX_POINTS], out[WINOGRAD_MAX_POINTS];
    UNROLL
    for (int i = 0; i < reads; i++)
        in[i] = kind != TRANSFORM_EVALUATE || i < from.count ? get_point(&from) : vec_splat(0);
    if (n == 1) out[0] = in[0];
    else if (kind == TRANSFORM_SPREAD) winograd_spread(n, in, out);
    else if (kind == TRANSFORM_EVALUATE) winograd_evaluate(n, values, in, out);
    else winograd_combine(n, values, in, out);
    if (kind == TRANSFORM_COMBINE && bias) {
        const vec offset = vec_load(bias);
        UNROLL
        for (int i = 0; i < writes; i++) out[i] += offset;
    }
    UNROLL
    for (int i = 0; i < writes; i++) put_point(&to, out[i]);
}

INLINE void run_lines(const struct pass *pass, const float *from, float *to, const float *bias,
                      const enum transform_kind kind, const int n, const int values) {
    const struct level inner = pass->levels[0];
    struct line in = {(float *)from, pass->from_step, kind == TRANSFORM_SPREAD ? n : pass->count},
                out = {to, pass->to_step, pass->count};
    for (int64_t i = inner.count; i > 0;
         i--, in.data = opaque(in.data + inner.from), out.data = opaque(out.data + inner.to)) {
        if (!is_fft(n)) winograd_line(in, out, bias, kind, n, values);
        else if (kind == TRANSFORM_COMBINE) fft_combine(n, in, out, bias ? vec_load(bias) : vec_splat(0));
        else fft_to_points(n, kind == TRANSFORM_SPREAD, in, out);
        if (kind == TRANSFORM_COMBINE && bias) bias += inner.bias;
    }
}

INLINE void run_pass(const struct pass *pass, const enum transform_kind kind, const int n, const int values) {
    const struct level *l = pass->levels;
    for (int64_t i = 0; i < l[3].count; i++) {
        for (int64_t j = 0; j < l[2].count; j++) {
            const float *from = pass->from + i * l[3].from + j * l[2].from, *bias = pass->bias;
            float *to = pass->to + i * l[3].to + j * l[2].to;
            for (int64_t k = l[1].count; k > 0; k--, from += l[1].from, to += l[1].to) {
                run_lines(pass, from, to, bias, kind, n, values);
                if (kind == TRANSFORM_COMBINE && bias) bias += l[1].bias;
            }
        }
    }
}

#define PASSES(n, values)                                          \
    static void evaluate_##n##_##values(const struct pass *pass) { \
        run_pass(pass, TRANSFORM_EVALUATE, n, values);             \
    }                                                              \
    static void combine_##n##_##values(const struct pass *pass) {  \
        run_pass(pass, TRANSFORM_COMBINE, n, values);              \
    }
#define SPREAD(n)                                     \
    static void spread_##n(const struct pass *pass) { \
        run_pass(pass, TRANSFORM_SPREAD, n, n);       \
    }
#define PASS_NAMES(n, values) [n][values] = {spread_##n, evaluate_##n##_##values, combine_##n##_##values},
/* clang-format off */
/* An FFT takes any number of values, and is listed under 0. */
#define EACH_SIZE(f) \
    f(1, 1) f(3, 2) f(4, 2) f(4, 3) f(5, 2) f(5, 3) f(5, 4) f(6, 2) f(6, 3) f(6, 4) f(6, 5) \
    f(7, 2) f(7, 3) f(7, 4) f(7, 5) f(7, 6) f(8, 2) f(8, 3) f(8, 4) f(8, 5) f(8, 6) f(8, 7) f(16, 0) f(32, 0)
EACH_SIZE(PASSES)
SPREAD(1) SPREAD(3) SPREAD(4) SPREAD(5) SPREAD(6) SPREAD(7) SPREAD(8) SPREAD(16) SPREAD(32)
static void (*const passes[FFT_MAX_INPUTS + 1][WINOGRAD_MAX_POINTS][3])(const struct pass *) = {EACH_SIZE(PASS_NAMES)};
/* clang-format on */

/* Some tiles on their way. Dimensions are the three axes and then the tiles. */
enum { TILES = 3 };
struct block {
    const float *data;
    int64_t channels, counts[4], strides[4];
};

/* Transforms one axis of a block into `to`: a buffer, unless it is the last. */
INLINE void run_axis(const struct transform *t, const int a, bool last, float *to, struct block *block,
                     struct pass *pass) {
    const struct transform_axis *axis = &t->axes[a];
    int64_t to_strides[4] = {t->axes[0].to_step, t->axes[1].to_step, t->axes[2].to_step, t->to_tile};
    block->counts[a] = t->kind == TRANSFORM_COMBINE ? axis->values : transform_points(axis->inputs);
    int64_t step = block->channels;
    UNROLL
    for (int d = TILES; d >= 0; d--) {
        if (!last) to_strides[d] = step;
        step *= block->counts[d];
    }
    pass->count = t->kind == TRANSFORM_EVALUATE ? axis->readable : axis->values;
    pass->from_step = block->strides[a], pass->to_step = to_strides[a];
    pass->from = block->data;
    block->data = pass->to = to;
    struct level *level = pass->levels;
    *level = (struct level){block->channels / LANES, LANES, LANES, LANES};
    UNROLL
    for (int d = TILES; d >= 0; d--) {
        const struct level next = {block->counts[d], block->strides[d], to_strides[d], 0};
        block->strides[d] = to_strides[d];
        if (d == a || next.count == 1) continue;
        if (next.from == level->count * level->from && next.to == level->count * level->to &&
            !(pass->bias && level->bias))
            level->count *= next.count;
        else *++level = next;
    }
    while (++level < pass->levels + LEVELS) *level = (struct level){1, 0, 0, 0};
    /* A short innermost loop would spend most of its time starting. */
    const struct level channels = pass->levels[0];
    if (channels.count < 4 && channels.count < pass->levels[1].count && !is_fft(axis->inputs))
        pass->levels[0] = pass->levels[1], pass->levels[1] = channels;
    passes[axis->inputs][is_fft(axis->inputs) ? 0 : axis->values][t->kind](pass);
}

INLINE void run_block(const struct transform *t, struct block block, float *to, const float *bias) {
    _Alignas(64) float buffers[2][BUFFER_FLOATS];
    const struct transform_axis *w = &t->axes[2];
    int last = 2;
    while (last > 0 && t->axes[last].inputs == 1) last--;
    /* Neighbouring tiles share inputs, whose columns go through the passes on D and H only once. */
    const int64_t tiles = block.counts[TILES];
    const bool shares = t->kind == TRANSFORM_SPREAD && last == 2;
    if (shares) {
        block.counts[TILES] = (tiles - 1) * w->values + w->inputs, block.strides[TILES] = w->from_step;
        block.counts[2] = 1;
    }
    struct pass pass;
    int turn = 0;
    UNROLL
    for (int a = 0; a < 3; a++) {
        if (a > last || (t->axes[a].inputs == 1 && a < last)) continue;
        if (shares && a == 2) {
            block.strides[2] = block.strides[TILES];
            block.counts[TILES] = tiles, block.strides[TILES] *= w->values;
        }
        pass.bias = a == last ? bias : NULL;
        run_axis(t, a, a == last, a == last ? to : buffers[turn++], &block, &pass);
    }
}

static void clear_points(const struct transform *t) {
    const struct transform_axis *axes = t->axes;
    for (int64_t tile = 0; tile < t->tiles; tile++)
        for (int z = 0; z < transform_points(axes[0].inputs); z++)
            for (int y = 0; y < transform_points(axes[1].inputs); y++)
                for (int x = 0; x < transform_points(axes[2].inputs); x++)
                    memset(t->to + tile * t->to_tile + z * axes[0].to_step + y * axes[1].to_step + x * axes[2].to_step,
                           0, round_up(t->channels, LANES) * sizeof(float));
}

static void run(const struct transform *t) {
    struct block block = {.strides[TILES] = t->from_tile};
    int points = 1, active = 0;
    for (int a = 0; a < 3; a++) {
        const struct transform_axis *axis = &t->axes[a];
        block.counts[a] = t->kind == TRANSFORM_SPREAD     ? axis->inputs
                          : t->kind == TRANSFORM_EVALUATE ? axis->readable
                                                          : transform_points(axis->inputs);
        block.strides[a] = axis->from_step;
        points *= transform_points(axis->inputs);
        active += axis->inputs > 1;
        if (block.counts[a] > 0) continue;
        clear_points(t);
        return;
    }
    const int64_t all = round_up(t->channels, LANES);
    int64_t channels = all, tiles = t->tiles;
    if (active > 1) {
        const int64_t room = BUFFER_FLOATS / points / LANES * LANES;
        channels = min64(min64(all, room), max64(CHANNELS_AT_ONCE, room / t->tiles / LANES * LANES));
        tiles = room / channels;
    }
    for (int64_t tile = 0; tile < t->tiles; tile += tiles) {
        for (int64_t c = 0; c < all; c += channels) {
            block.counts[TILES] = min64(tiles, t->tiles - tile);
            block.data = t->from + tile * t->from_tile + c;
            block.channels = min64(channels, all - c);
            run_block(t, block, t->to + tile * t->to_tile + c, t->bias ? t->bias + c : NULL);
        }
    }
}

const struct transform_kernels KERNEL_TABLE(transform) = {run};
