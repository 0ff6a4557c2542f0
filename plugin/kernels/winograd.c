/* The n points are pairs +a and -a, then 0 if n is even, then infinity. A pair shares its even and odd
 * parts. The a's are those with the least error gain in a search over eighths: on five points 2.11, against
 * 3.97 for the usual 0, 1, -1, 2. The matrices are written as formulas, which the compiler folds. */
#include "plugin/kernels/winograd.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec.h"

enum { MOST = WINOGRAD_MAX_POINTS, BUFFER_FLOATS = 4096 };

static const double pair_points[MOST + 1][3] = {
    [3] = {0.75}, [4] = {1}, [5] = {0.375, 1.25}, [6] = {0.625, 1.5}, [7] = {0.375, 0.75, 2}, [8] = {0.5, 1, 2},
};

INLINE double power(double base, int exponent) {
    double result = 1;
    UNROLL
    for (int i = 0; i < MOST; i++) result *= i < exponent ? base : 1;
    return result;
}

INLINE vec add_scaled(vec sum, double factor, vec value) {
    return factor == 1 ? sum + value : vec_fma(vec_splat((float)factor), value, sum);
}

/* Sets `factors` to those of the product of (t - a^2) over the pairs but `skipped`, and returns its value at t. */
INLINE double pair_polynomial(int n, int skipped, double t, double factors[4]) {
    double value = factors[0] = 1;
    factors[1] = factors[2] = factors[3] = 0;
    UNROLL
    for (int pair = 0; pair < (n - 1) / 2; pair++) {
        if (pair == skipped) continue;
        const double root = power(pair_points[n][pair], 2);
        value *= t - root;
        UNROLL
        for (int i = 3; i >= 0; i--) factors[i] = (i ? factors[i - 1] : 0) - root * factors[i];
    }
    return value;
}

/* The sum of scale * factors[i] * in[2 i]. */
INLINE vec alternate_sum(const vec *in, const double *factors, int count, double scale) {
    vec sum = in[2 * (count - 1)] * (float)(scale * factors[count - 1]);
    UNROLL
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): count is a constant from 1 to 4 */
    for (int i = count - 2; i >= 0; i--) sum = add_scaled(sum, scale * factors[i], in[2 * i]);
    return sum;
}

/* A finite point takes the coefficients of its Lagrange polynomial; infinity those of the product of all. */
INLINE void spread(const int n, const vec *in, vec *out) {
    const int pairs = (n - 1) / 2, zero = 1 - n % 2;
    double factors[4];
    UNROLL
    for (int pair = 0; pair < pairs; pair++) {
        const double a = pair_points[n][pair];
        const double scale = 1 / (2 * power(a, 1 + zero) * pair_polynomial(n, pair, a * a, factors));
        const vec even = alternate_sum(in + 2 * zero, factors, pairs, zero ? scale : scale * a);
        const vec odd = alternate_sum(in + 1, factors, pairs, zero ? scale * a : scale);
        out[2 * pair] = even + odd;
        out[2 * pair + 1] = even - odd;
    }
    const double at_zero = pair_polynomial(n, -1, 0, factors);
    if (zero) out[n - 2] = alternate_sum(in, factors, pairs + 1, 1 / at_zero);
    out[n - 1] = alternate_sum(in + zero, factors, pairs + 1, 1);
}

INLINE void evaluate(const int n, const int values, const vec *in, vec *out) {
    UNROLL
    for (int pair = 0; pair < (n - 1) / 2; pair++) {
        const double a = pair_points[n][pair];
        vec parts[2] = {in[0], in[1] * (float)a};
        UNROLL
        for (int i = 2; i < values; i++) parts[i % 2] = add_scaled(parts[i % 2], power(a, i), in[i]);
        out[2 * pair] = parts[0] + parts[1];
        out[2 * pair + 1] = parts[0] - parts[1];
    }
    if (n % 2 == 0) out[n - 2] = in[0];
    out[n - 1] = in[values - 1];
}

/* The transpose of evaluate. */
INLINE void combine(const int n, const int values, const vec *in, vec *out) {
    UNROLL
    for (int pair = 0; pair < (n - 1) / 2; pair++) {
        const vec parts[2] = {in[2 * pair] + in[2 * pair + 1], in[2 * pair] - in[2 * pair + 1]};
        UNROLL
        for (int i = 0; i < values; i++) {
            const double factor = power(pair_points[n][pair], i);
            out[i] = pair ? add_scaled(out[i], factor, parts[i % 2]) : parts[i % 2] * (float)factor;
        }
    }
    if (n % 2 == 0) out[0] += in[n - 2];
    out[values - 1] += in[n - 1];
}

/* One axis transformed along every line of a three-deep loop nest. */
struct pass {
    struct transform_axis axis;
    const float *from, *bias;
    float *to;
    int64_t channels, counts[3], from_strides[3], to_strides[3];
    int64_t readable; /* channels that SPREAD may load */
};

/* Returns `probe`, with NaN in each lane where a result that took the bias is not finite. */
INLINE vec run_line(const struct pass *pass, const float *from, float *to, vec probe, const enum transform_kind kind,
                    const int n, const int values) {
    const int reads = kind == TRANSFORM_EVALUATE ? values : n, writes = kind == TRANSFORM_COMBINE ? values : n;
    const struct transform_axis axis = pass->axis;
    for (int64_t c = 0; c < pass->channels; c += LANES) {
        vec in[MOST], out[MOST];
        const bool whole = kind != TRANSFORM_SPREAD || c + LANES <= pass->readable;
        if (kind == TRANSFORM_COMBINE || (whole && axis.end - axis.first == reads)) {
            UNROLL
            for (int i = 0; i < reads; i++) in[i] = vec_load(from + c + i * axis.from_step);
        } else {
            const int lanes = whole ? LANES : (int)(pass->readable - c);
            UNROLL
            for (int i = 0; i < reads; i++)
                in[i] = i >= axis.first && i < axis.end
                            ? vec_load_n(from + c + (i - axis.first) * axis.from_step, lanes)
                            : vec_splat(0);
        }
        if (n == 1) out[0] = in[0];
        else if (kind == TRANSFORM_SPREAD) spread(n, in, out);
        else if (kind == TRANSFORM_EVALUATE) evaluate(n, values, in, out);
        else combine(n, values, in, out);
        if (kind == TRANSFORM_COMBINE && pass->bias) {
            UNROLL
            for (int i = 0; i < writes; i++) out[i] += vec_load(pass->bias + c);
            vec sum = out[0];
            UNROLL
            for (int i = 1; i < writes; i++) sum += out[i];
            probe = vec_fma(sum, vec_splat(0), probe);
        }
        UNROLL
        for (int i = 0; i < writes; i++) vec_store(to + c + i * axis.to_step, out[i]);
    }
    return probe;
}

INLINE bool run_pass(const struct pass *given, const enum transform_kind kind, const int n, const int values) {
    const struct pass pass = *given; /* a copy that the stores cannot alias */
    vec probe = vec_splat(0);
    for (int64_t i = 0; i < pass.counts[0]; i++) {
        for (int64_t j = 0; j < pass.counts[1]; j++) {
            const float *from = pass.from + i * pass.from_strides[0] + j * pass.from_strides[1];
            float *to = pass.to + i * pass.to_strides[0] + j * pass.to_strides[1];
            for (int64_t k = 0; k < pass.counts[2]; k++)
                probe = run_line(&pass, from + k * pass.from_strides[2], to + k * pass.to_strides[2], probe, kind, n,
                                 values);
        }
    }
    return !vec_any(probe != 0);
}

#define PASSES(n, values)                                          \
    static bool evaluate_##n##_##values(const struct pass *pass) { \
        return run_pass(pass, TRANSFORM_EVALUATE, n, values);      \
    }                                                              \
    static bool combine_##n##_##values(const struct pass *pass) {  \
        return run_pass(pass, TRANSFORM_COMBINE, n, values);       \
    }
#define SPREAD(n)                                      \
    static bool spread_##n(const struct pass *pass) {  \
        return run_pass(pass, TRANSFORM_SPREAD, n, n); \
    }
#define PASS_NAMES(n, values) [n][values] = {spread_##n, evaluate_##n##_##values, combine_##n##_##values},
/* clang-format off */
#define EACH_SIZE(f) \
    f(1, 1) f(3, 2) f(4, 2) f(4, 3) f(5, 2) f(5, 3) f(5, 4) f(6, 2) f(6, 3) f(6, 4) f(6, 5) \
    f(7, 2) f(7, 3) f(7, 4) f(7, 5) f(7, 6) f(8, 2) f(8, 3) f(8, 4) f(8, 5) f(8, 6) f(8, 7)
EACH_SIZE(PASSES)
SPREAD(1) SPREAD(3) SPREAD(4) SPREAD(5) SPREAD(6) SPREAD(7) SPREAD(8)
static bool (*const passes[MOST + 1][MOST][3])(const struct pass *) = {EACH_SIZE(PASS_NAMES)};
/* clang-format on */

/* A block of the transform on its way: dimensions are the three axes and then the tiles. */
struct block {
    const float *data;
    int64_t counts[4], strides[4];
};

static bool transform_block(const struct transform *t, struct block block, float *to, struct pass *pass,
                            const float *bias) {
    _Alignas(64) float buffers[2][BUFFER_FLOATS];
    bool finite = true;
    int last = 2;
    while (last > 0 && t->axes[last].points == 1) last--;
    for (int a = 0, turn = 0; a <= last; a++) {
        const struct transform_axis *axis = &t->axes[a];
        if (axis->points == 1 && a < last) continue;
        int64_t to_strides[4] = {t->axes[0].to_step, t->axes[1].to_step, t->axes[2].to_step, t->to_tile};
        block.counts[a] = t->kind == TRANSFORM_COMBINE ? axis->values : axis->points;
        for (int64_t d = 3, step = pass->channels; a < last && d >= 0; step *= block.counts[d--]) to_strides[d] = step;
        pass->axis = (struct transform_axis){
            .first = axis->first, .end = axis->end, .from_step = block.strides[a], .to_step = to_strides[a]};
        pass->from = block.data;
        block.data = pass->to = a < last ? buffers[turn++] : to;
        pass->bias = a < last ? NULL : bias;
        for (int d = 0, level = 0; d < 4; d++) {
            if (d != a) {
                pass->counts[level] = block.counts[d];
                pass->from_strides[level] = block.strides[d];
                pass->to_strides[level++] = to_strides[d];
            }
            block.strides[d] = to_strides[d];
        }
        finite = passes[axis->points][axis->values][t->kind](pass);
        pass->readable = pass->channels;
    }
    return finite;
}

static void pad_points(const struct transform *t) {
    const struct transform_axis *axes = t->axes;
    for (int64_t tile = 0; tile < t->tiles; tile++)
        for (int z = 0; z < axes[0].points; z++)
            for (int y = 0; y < axes[1].points; y++)
                for (int x = 0; x < axes[2].points; x++)
                    memset(t->to + tile * t->to_tile + z * axes[0].to_step + y * axes[1].to_step + x * axes[2].to_step,
                           t->padding, t->channels * sizeof(float));
}

static bool transform(const struct transform *t) {
    struct block block = {.strides[3] = t->from_tile};
    int points = 1, active = 0;
    for (int a = 0; a < 3; a++) {
        block.counts[a] = t->axes[a].end - t->axes[a].first;
        block.strides[a] = t->axes[a].from_step;
        points *= t->axes[a].points;
        active += t->axes[a].points > 1;
        if (block.counts[a] > 0) continue;
        pad_points(t);
        return true;
    }
    /* What lies between two passes stays in the first-level cache. */
    const int64_t all = round_up(t->channels, LANES), room = BUFFER_FLOATS / points / LANES * LANES;
    const int64_t channels = active > 1 ? min64(all, room) : all, tiles = active > 1 ? room / channels : t->tiles;
    bool finite = true;
    for (int64_t tile = 0; tile < t->tiles; tile += tiles) {
        for (int64_t c = 0; c < all; c += channels) {
            struct pass pass;
            pass.channels = min64(channels, all - c);
            pass.readable = t->channels - c;
            block.counts[3] = min64(tiles, t->tiles - tile);
            block.data = t->from + tile * t->from_tile + c;
            finite &= transform_block(t, block, t->to + tile * t->to_tile + c, &pass, t->bias ? t->bias + c : NULL);
        }
    }
    return finite;
}

const struct winograd_kernels KERNEL_TABLE(winograd) = {transform};
