/* The arithmetic between a graph's layers, on blocks of f32 rows in L1: lists of elementwise steps, the sums of a
 * norm, and weighted sums of taps. */
#ifndef TENON_KERNELS_CHAIN_H
#define TENON_KERNELS_CHAIN_H

#include "plugin/kernels/isa.h"

#include <stdbool.h>
#include <stdint.h>

/* The operands are a, b and c, in that order. */
enum vector_op {
    VECTOR_COPY,
    VECTOR_LINEAR, /* a * alpha + beta */
    VECTOR_CLIP,   /* to [alpha, beta] */
    VECTOR_ABS,
    VECTOR_SQUARE,
    VECTOR_LEAKY_RELU,
    VECTOR_ROUND_BF16,
    VECTOR_ROUND_F16,
    VECTOR_ADD,
    VECTOR_SUB,
    VECTOR_MUL,
    VECTOR_MIN,
    VECTOR_MAX,
    VECTOR_PRELU,
    VECTOR_FIRST_LONG, /* These take ten cycles or more. */
    VECTOR_DIV = VECTOR_FIRST_LONG,
    VECTOR_SQRT,
    VECTOR_RSQRT,
    VECTOR_RECIPROCAL,
    VECTOR_EXP,
    VECTOR_SIN,
    VECTOR_COS,
    VECTOR_ERF,
    VECTOR_TANH,
    VECTOR_SIGMOID,
    VECTOR_SILU,
    VECTOR_ELU,
    VECTOR_GELU,
    VECTOR_GELU_TANH,
    VECTOR_SNAKE, /* a + c * sin(pi * b * a)^2 */
    VECTOR_OPS
};

enum { MAX_VECTOR_OPERANDS = 3 };

/* `to`, `from` and `norm` index the blocks. A step may write over one of its operands. */
struct vector_step {
    enum vector_op op;
    int to, from[MAX_VECTOR_OPERANDS];
    float alpha, beta;
    /* If set, a is first replaced by (a - norm[0]) * norm[1] + norm[2]. On its own that would only wait for memory,
     * which an activation's arithmetic hides. */
    bool normalized;
    int norm[3];
};

#define EACH_NORMALIZED_OP(f)                                                                                      \
    f(VECTOR_COPY) f(VECTOR_CLIP) f(VECTOR_LEAKY_RELU) f(VECTOR_PRELU) f(VECTOR_SILU) f(VECTOR_ELU) f(VECTOR_GELU) \
        f(VECTOR_SNAKE) f(VECTOR_ADD)

static inline bool can_be_normalized(int64_t op) {
#define OR_IS(listed) || op == (listed)
    return false EACH_NORMALIZED_OP(OR_IS);
}

/* Rows of adjacent floats, `pitch` floats apart. With a pitch of 0 all rows are the same one. */
struct block {
    float *data;
    int64_t pitch;
};

/* The sum of `count` blocks that are `stride` floats apart, the first times `first` and the others times `rest`, over
 * `divisor`. So the average of whole numbers is exact where it is whole. */
struct taps {
    struct block block;
    int64_t count, stride;
    float first, rest, divisor;
};

struct chain_kernels {
    void (*run)(const struct vector_step *steps, int count, const struct block *blocks, int64_t rows, int64_t columns);
    /* Fills each row of `to` with the first value of that row of `from`. */
    void (*spread)(struct block to, struct block from, int64_t rows, int64_t columns);
    /* Add the sums of x and of x^2 down each column, or along each row, to those totals. */
    void (*sum_columns)(struct block x, int64_t rows, int64_t columns, double *sums, double *squares);
    void (*sum_rows)(struct block x, int64_t rows, int64_t columns, double *sums, double *squares);
    void (*weigh)(struct block to, const struct taps *taps, int64_t rows, int64_t columns);
};
DECLARE_KERNELS(chain)

#endif
