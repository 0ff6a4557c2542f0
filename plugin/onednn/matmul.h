/* oneDNN's matrix product on a few fixed heights of tile, so that a new input size compiles nothing. */
#ifndef TENON_ONEDNN_MATMUL_H
#define TENON_ONEDNN_MATMUL_H

#include "plugin/onednn/scratch.h"

enum {
    MATMUL_ROWS = 8,  /* it reads and writes a multiple of this many rows */
    MATMUL_WORDS = 16 /* k is a multiple of this */
};

/* C = A B + bias, with A and C row-major and B packed as for struct product. A is bf16 or u8, and B is then bf16 or
 * i8; C and the bias are f32, or i32 for u8. Sizes count 32-bit words, each of which holds two or four successive
 * terms. All fields are 64 bits wide so that shapes compare as bytes. */
struct matmul_shape {
    int64_t dtype, n, k, a_row, c_row, panel, has_bias;
};

struct matmul;

/* Whether this CPU multiplies that dtype of A natively, and for u8 without saturating. */
bool matmul_is_native(enum dtype dtype);

/* How much faster than on vectors a job in bf16 is taken to be: more than 1 where the CPU has matrix units. */
double matmul_bf16_advantage(void);

/* NULL if oneDNN has no fast kernel for it, or with errno ENOMEM if memory is short. */
struct matmul *matmul_acquire(const struct matmul_shape *shape);
void matmul_release(struct matmul *matmul);

struct matmul_operands {
    int64_t rows;
    const float *a, *b, *bias;
    float *c, *scratch;
};

/* Fails only when memory is short. */
bool matmul_run(const struct matmul *matmul, const struct matmul_operands *operands);

#endif
