/* What a tile needs besides products: overlap-add, fills and the activation. */
#ifndef TENON_KERNELS_ELEMENTWISE_H
#define TENON_KERNELS_ELEMENTWISE_H

#include "plugin/kernels/isa.h"

#include <stdbool.h>
#include <stdint.h>

enum activation_kind {
    ACTIVATION_NONE,
    ACTIVATION_RELU,
    ACTIVATION_LEAKY_RELU,
    ACTIVATION_BOUNDED_RELU,
    ACTIVATION_SIGMOID,
    ACTIVATION_TANH,
    ACTIVATION_GELU,
    ACTIVATION_ELU,
    ACTIVATION_SILU
};

struct activation {
    enum activation_kind kind;
    float alpha;
};

/* to = activation(from + addend), for `count` rows of `length` floats. `to` may be `from`, and `addend` NULL. */
struct rows {
    float *to;
    const float *from, *addend;
    int64_t count, length, to_row, from_row, addend_row;
    struct activation activation;
    /* If set, gets each row's largest magnitude, as its bits: those order NaN above infinity. There is then no addend,
     * and `to` may be NULL. */
    int32_t *peaks;
};

/* Runs of `length` floats in a loop nest, outermost level first. Runs of `to` may overlap. */
enum { RUN_LEVELS = 4 };
struct runs {
    float *to;
    const float *from;
    int64_t length, counts[RUN_LEVELS], to_strides[RUN_LEVELS], from_strides[RUN_LEVELS];
    bool integer; /* they hold i32 */
};

/* Rows of i32 sums become (sum - offset) * scale + bias in f32, or stay sum - offset if there is no scale. The tables
 * run along a row, or with `by_row` hold one value for each. `offsets`, which are i32, may be NULL. */
struct rescale {
    float *values;
    int64_t rows, length;
    const float *offsets, *scales, *biases;
    bool by_row;
};

struct elementwise_kernels {
    void (*add_runs)(const struct runs *runs);
    void (*rescale)(const struct rescale *rescale);
    /* Adds 128 to each byte of that many words, which turns i8 into u8. */
    void (*make_unsigned)(float *words, int64_t count);
    float (*total)(const float *values, int64_t count);
    /* Repeats `pattern`, of `period` floats, over `count`. */
    void (*fill)(float *to, int64_t count, const float *pattern, int64_t period);
    void (*activate)(const struct rows *rows);
    bool (*all_finite)(const float *values, int64_t length, int64_t runs, int64_t stride);
};
DECLARE_KERNELS(elementwise)

#endif
