/* The thin vector type that kernels are written on: the compiler's vector extension, so +, -, * and
 * comparisons work as they read, plus the few operations that need an intrinsic. Nothing needs alignment,
 * and the `_n` forms touch only the first n lanes, 0 <= n <= LANES. */
#ifndef TENON_VEC_H
#define TENON_VEC_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__)
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__)
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

#if LANES > 4
#include <immintrin.h>
#endif

/* Under a sanitizer, every inlined and unrolled copy of its checks would make a build take half an hour. */
#ifdef TENON_SANITIZED
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#endif

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4))); /* also a mask: each lane -1 or 0 */
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef uint16_t hvec __attribute__((vector_size(LANES * 2))); /* the bits of bf16 or f16 */

/* EACH_LANE(f) is f(0), f(1), ...: the way to write a constant shuffle for any width. */
#define FOUR_LANES(f, i) f((i)), f((i) + 1), f((i) + 2), f((i) + 3)
#if LANES == 16
#define EACH_LANE(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4), FOUR_LANES(f, 8), FOUR_LANES(f, 12)
#elif LANES == 8
#define EACH_LANE(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4)
#else
#define EACH_LANE(f) FOUR_LANES(f, 0)
#endif

INLINE vec vec_splat(float value) {
#define SAME_VALUE(lane) value
    return (vec){EACH_LANE(SAME_VALUE)};
}

INLINE ivec vec_lane_numbers(void) {
#define LANE_NUMBER(lane) lane
    return (ivec){EACH_LANE(LANE_NUMBER)};
}

INLINE vec vec_load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void vec_store(void *to, vec v) {
    memcpy(to, &v, sizeof v);
}

/* For a line that is likely outside the first-level cache. Stores wait for their lines one after the other, but these
 * loads overlap. */
INLINE void vec_store_far(void *to, vec v) {
    __builtin_prefetch(to, 0, 3);
    vec_store(to, v);
}

/* The other lanes are zero. */
INLINE vec vec_load_n(const void *from, int n) {
#if LANES == 16
    if (__builtin_constant_p(n) && n == LANES) return vec_load(from);
    return _mm512_maskz_loadu_ps((__mmask16)((1U << n) - 1), from);
#elif LANES == 8
    if (n == LANES) return vec_load(from);
    return _mm256_maskload_ps(from, (__m256i)(vec_lane_numbers() < n));
#else
    if (n == LANES) return vec_load(from);
    vec v = {0};
    memcpy(&v, from, n * sizeof(float));
    return v;
#endif
}

INLINE void vec_store_n(void *to, vec v, int n) {
#if LANES == 16
    if (__builtin_constant_p(n) && n == LANES) vec_store(to, v);
    else _mm512_mask_storeu_ps(to, (__mmask16)((1U << n) - 1), v);
#else
    /* AVX2's masked store takes dozens of cycles on AMD. */
    if (n == LANES) {
        vec_store(to, v);
        return;
    }
    int at = 0;
    UNROLL
    for (int piece = LANES / 2; piece > 0; piece /= 2) {
        if (!(n & piece)) continue;
        memcpy((float *)to + at, (const float *)&v + at, piece * sizeof(float));
        at += piece;
    }
#endif
}

/* The same pointer, of which the compiler now knows nothing: it stays in a register of its own, and is not
 * recomputed from a table of offsets that would not fit in the others. */
INLINE float *opaque(const float *pointer) {
    __asm__("" : "+r"(pointer));
    return (float *)pointer;
}

/* How many lanes to take when `left` elements remain. */
INLINE int lanes_for(int64_t left) {
    if (left <= 0) return 0;
    return left < LANES ? (int)left : LANES;
}

/* a * b + c. The build never fuses on its own, so a result does not depend on how a loop was compiled. */
INLINE vec vec_fma(vec a, vec b, vec c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
#define FUSED_LANE(lane) __builtin_fmaf(a[lane], b[lane], c[lane])
    return (vec){EACH_LANE(FUSED_LANE)};
#else
    return a * b + c;
#endif
}

/* Left to choose among the forms of an FMA, GCC moves sums between registers, and each move takes an FMA's turn. */
INLINE void add_product(vec *sum, vec a, vec b) {
#if LANES > 4
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
#else
    *sum = vec_fma(a, b, *sum);
#endif
}

/* Adds floats, or the i32 values that the same bits hold. */
INLINE vec vec_add_as(bool integer, vec a, vec b) {
    return integer ? (vec)((uvec)a + (uvec)b) : a + b;
}

INLINE vec vec_select(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

/* A NaN in x passes through both. */
INLINE vec vec_at_least(vec x, vec least) {
#if LANES == 16
    return _mm512_max_ps(least, x);
#elif LANES == 8
    return _mm256_max_ps(least, x);
#else
    return vec_select(x < least, least, x);
#endif
}

INLINE vec vec_at_most(vec x, vec most) {
#if LANES == 16
    return _mm512_min_ps(most, x);
#elif LANES == 8
    return _mm256_min_ps(most, x);
#else
    return vec_select(x > most, most, x);
#endif
}

INLINE bool vec_any(ivec mask) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif LANES == 8
    return _mm256_movemask_ps((__m256)mask) != 0;
#else
    return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

INLINE ivec ivec_max(ivec a, ivec b) {
#if LANES == 16
    return (ivec)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif LANES == 8
    return (ivec)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return (ivec)vec_select(a > b, (vec)a, (vec)b);
#endif
}

/* a0 b0 a1 b1 ... from the low and from the high halves. */
INLINE vec vec_zip_low(vec a, vec b) {
#define ZIP_LOW(lane) ((lane) / 2 + (lane) % 2 * LANES)
    return __builtin_shufflevector(a, b, EACH_LANE(ZIP_LOW));
}

INLINE vec vec_zip_high(vec a, vec b) {
#define ZIP_HIGH(lane) (ZIP_LOW(lane) + LANES / 2)
    return __builtin_shufflevector(a, b, EACH_LANE(ZIP_HIGH));
}

/* Swaps, in each pair of rows `distance` apart, the groups of lanes that lie off the diagonal. */
#define SWAP_ROWS(rows, distance, first, second)                                   \
    UNROLL                                                                         \
    for (int i = 0; i < LANES; i++) {                                              \
        if (i & (distance)) continue;                                              \
        const vec a = (rows)[i], b = (rows)[i + (distance)];                       \
        (rows)[i] = __builtin_shufflevector(a, b, EACH_LANE(first));               \
        (rows)[i + (distance)] = __builtin_shufflevector(a, b, EACH_LANE(second)); \
    }

INLINE void vec_transpose(vec rows[LANES]) {
    /* Each 4x4 block within its 128 bits, where shuffles are cheapest, and then the blocks. */
#define PAIR_LOW(lane) ((lane) / 4 * 4 + (lane) % 4 / 2 + (lane) % 2 * LANES)
#define PAIR_HIGH(lane) (PAIR_LOW(lane) + 2)
    SWAP_ROWS(rows, 2, PAIR_LOW, PAIR_HIGH)
    SWAP_ROWS(rows, 1, PAIR_LOW, PAIR_HIGH)
#if LANES > 4
#define BLOCKS_EVEN(lane) ((lane) / 4 * 8 + (lane) % 4)
#define BLOCKS_ODD(lane) (BLOCKS_EVEN(lane) + 4)
    SWAP_ROWS(rows, 4, BLOCKS_EVEN, BLOCKS_ODD)
#endif
#if LANES > 8
    SWAP_ROWS(rows, 8, BLOCKS_EVEN, BLOCKS_ODD)
#endif
}

/* Lane i, for i < 4, is the largest lane of four[i]. */
INLINE ivec ivec_max_of_each(const ivec four[4]) {
#define LARGER_OF_PAIRS(a, b) \
    ivec_max(__builtin_shufflevector(a, b, EACH_LANE(PAIR_LOW)), __builtin_shufflevector(a, b, EACH_LANE(PAIR_HIGH)))
    const ivec even = LARGER_OF_PAIRS(four[0], four[2]), odd = LARGER_OF_PAIRS(four[1], four[3]);
    ivec all = LARGER_OF_PAIRS(even, odd);
#if LANES > 8
#define EIGHT_ON(lane) ((lane) ^ 8)
    all = ivec_max(all, __builtin_shufflevector(all, all, EACH_LANE(EIGHT_ON)));
#endif
#if LANES > 4
#define FOUR_ON(lane) ((lane) ^ 4)
    all = ivec_max(all, __builtin_shufflevector(all, all, EACH_LANE(FOUR_ON)));
#endif
    return all;
}

INLINE float vec_sum(vec v) {
#if LANES > 8
    v += __builtin_shufflevector(v, v, EACH_LANE(EIGHT_ON));
#endif
#if LANES > 4
    v += __builtin_shufflevector(v, v, EACH_LANE(FOUR_ON));
#endif
#define TWO_ON(lane) ((lane) ^ 2)
    v += __builtin_shufflevector(v, v, EACH_LANE(TWO_ON));
    return v[0] + v[1];
}

#endif
