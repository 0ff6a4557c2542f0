/* A depthwise convolution over a block of cells, with vectors along channels. */
#ifndef TENON_KERNELS_STENCIL_H
#define TENON_KERNELS_STENCIL_H

#include "plugin/kernels/isa.h"

#include <stdint.h>

/* Where a tap finds its input, from that of the cell, and its weights. */
struct tap {
    int64_t x, weight;
};

/* y[cell][c] = bias[c] + sum over the taps of x[cell + tap.x][c] * weights[tap.weight + c] */
struct stencil {
    const float *x, *bias;
    float *weights, *y;
    int64_t channels, counts[3], x_strides[3], y_strides[3];
    const struct tap *taps;
    int64_t tap_count;
    float least, most; /* bounds on y, which a NaN passes */
    int64_t run;       /* Taps come in runs of this many, whose inputs are those of successive cells on W. */
};

struct stencil_kernels {
    void (*apply)(const struct stencil *stencil);

    /* The gradient of the weights: adds the sum over cells of x[cell + tap.x][c] * y[cell][c] to each. */
    void (*correlate)(const struct stencil *stencil);
};
DECLARE_KERNELS(stencil)

#endif
