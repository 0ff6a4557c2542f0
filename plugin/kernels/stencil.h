/* A depthwise convolution over a block of outputs that all take the same taps, with vectors along channels. */
#ifndef TENON_KERNELS_STENCIL_H
#define TENON_KERNELS_STENCIL_H

#include "plugin/kernels/isa.h"

#include <stdint.h>

enum { STENCIL_MAX_TAPS = 256 };

/* y[cell][c] = bias[c] + sum over t < taps of x[cell + x_offsets[t]][c] * weights[weight_offsets[t] + c] */
struct stencil {
    const float *x, *bias; /* the bias may be NULL */
    float *weights, *y;
    int64_t channels, counts[3], x_strides[3], y_strides[3];
    int taps;
    int64_t x_offsets[STENCIL_MAX_TAPS], weight_offsets[STENCIL_MAX_TAPS];
};

/* A stencil's taps are built an axis at a time, from a single one. */
static inline void stencil_start(struct stencil *s) {
    s->taps = 1;
    s->x_offsets[0] = s->weight_offsets[0] = 0;
}

/* Repeats the taps so far `count` times. `x` and `weight` are each the first offset and the step. */
static inline void stencil_repeat(struct stencil *s, int64_t count, const int64_t x[2], const int64_t weight[2]) {
    /* The first copy, in place, comes last. */
    for (int64_t j = count - 1; j >= 0; j--) {
        for (int i = 0; i < s->taps; i++) {
            s->x_offsets[j * s->taps + i] = s->x_offsets[i] + x[0] + j * x[1];
            s->weight_offsets[j * s->taps + i] = s->weight_offsets[i] + weight[0] + j * weight[1];
        }
    }
    s->taps *= (int)count;
}

struct stencil_kernels {
    void (*apply)(const struct stencil *stencil);

    /* The gradient of the weights: adds the sum over cells of x[cell + x_offsets[t]][c] * y[cell][c] to each. */
    void (*correlate)(const struct stencil *stencil);
};
DECLARE_KERNELS(stencil)

#endif
