/* Winograd's transforms of one line of vectors: see transform.h.
 *
 * The n points are pairs +a and -a, then 0 if n is even, then infinity. A pair shares its even and odd
 * parts. The a's are those with the least error gain in a search over sixteenths: on five points 2.11, against
 * 3.97 for the usual 0, 1, -1, 2. The matrices are written as formulas, which the compiler folds. */
#ifndef TENON_KERNELS_WINOGRAD_H
#define TENON_KERNELS_WINOGRAD_H

#include "plugin/kernels/transform.h"
#include "plugin/kernels/vec.h"

static const double pair_points[WINOGRAD_MAX_POINTS + 1][3] = {
    [3] = {0.75}, [4] = {1}, [5] = {0.375, 1.25}, [6] = {0.6875, 1.4375}, [7] = {0.375, 0.75, 2}, [8] = {0.5, 1, 2},
};

INLINE double power(double base, int exponent) {
    double result = 1;
    UNROLL
    for (int i = 0; i < WINOGRAD_MAX_POINTS; i++) result *= i < exponent ? base : 1;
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
INLINE void winograd_spread(const int n, const vec *in, vec *out) {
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

INLINE void winograd_evaluate(const int n, const int values, const vec *in, vec *out) {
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
INLINE void winograd_combine(const int n, const int values, const vec *in, vec *out) {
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

#endif
