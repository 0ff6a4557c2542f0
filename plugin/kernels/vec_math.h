/* Activations on vectors, to a few units in the last place, near zero too. NaN passes through. */
#ifndef TENON_VEC_MATH_H
#define TENON_VEC_MATH_H

#include "plugin/kernels/vec.h"

INLINE vec vec_abs(vec x) {
    return (vec)((ivec)x & INT32_MAX);
}

/* For x <= 0, exp(x) = scale * (1 + rest) with scale a power of two, which is 0 from x = -88 down. */
INLINE vec vec_exp_parts(vec x, vec *scale) {
    const vec shifter = vec_splat(0x1.8p23F + 127); /* leaves the biased exponent in the low bits */
    x = vec_at_least(x, vec_splat(-88));
    const vec shifted = vec_fma(x, vec_splat(1.44269504F), shifter), n = shifted - shifter;
    *scale = (vec)((uvec)shifted << 23);
    const vec r = vec_fma(n, vec_splat(2.12194440e-4F), vec_fma(n, vec_splat(-0.693359375F), x));
    vec series = vec_fma(r, vec_splat(1.F / 5040), vec_splat(1.F / 720));
    series = vec_fma(r, series, vec_splat(1.F / 120));
    series = vec_fma(r, series, vec_splat(1.F / 24));
    series = vec_fma(r, series, vec_splat(1.F / 6));
    series = vec_fma(r, series, vec_splat(0.5F));
    return vec_fma(r * r, series, r);
}

/* exp(x) for x <= 0 */
INLINE vec vec_exp_negative(vec x) {
    vec scale;
    const vec rest = vec_exp_parts(x, &scale);
    return vec_fma(rest, scale, scale);
}

INLINE vec vec_sigmoid(vec x) {
    const vec e = vec_exp_negative(-vec_abs(x));
    return vec_select(x < 0, e, vec_splat(1)) / (e + 1);
}

/* tanh|x| = -m / (m + 2) with m = exp(-2|x|) - 1, which does not cancel for small x. */
INLINE vec vec_tanh(vec x) {
    vec scale;
    const vec rest = vec_exp_parts(vec_abs(x) * -2, &scale), m = vec_fma(rest, scale, scale - 1);
    return (vec)((ivec)vec_abs(m / (m + 2)) | ((ivec)x & INT32_MIN));
}

/* For z >= 0, by Abramowitz and Stegun 7.1.26, which is within 1.5e-7. */
INLINE vec vec_erfc(vec z) {
    const vec t = 1 / vec_fma(z, vec_splat(0.3275911F), vec_splat(1));
    vec series = vec_fma(t, vec_splat(1.061405429F), vec_splat(-1.453152027F));
    series = vec_fma(t, series, vec_splat(1.421413741F));
    series = vec_fma(t, series, vec_splat(-0.284496736F));
    series = vec_fma(t, series, vec_splat(0.254829592F));
    return series * t * vec_exp_negative(-z * z);
}

/* x Phi(x) */
INLINE vec vec_gelu(vec x) {
    const vec tail = vec_erfc(vec_abs(x) * 0.707106781F) * 0.5F;
    return x * vec_select(x < 0, tail, 1 - tail);
}

INLINE vec vec_leaky_relu(vec x, vec slope) {
#if LANES == 16
    return _mm512_mask_mul_ps(x, _mm512_cmp_ps_mask(x, vec_splat(0), _CMP_LT_OQ), x, slope);
#elif LANES == 8
    return _mm256_blendv_ps(x, x * slope, x);
#else
    return vec_select(x < 0, x * slope, x);
#endif
}

INLINE vec vec_elu(vec x, vec alpha) {
    vec scale;
    const vec rest = vec_exp_parts(vec_at_most(x, vec_splat(0)), &scale);
    return vec_select(x < 0, vec_fma(rest, scale, scale - 1) * alpha, x);
}

#endif
