/* A depthwise convolution over a block of cells, with vectors along channels. */
#ifndef TENON_KERNELS_STENCIL_H
#define TENON_KERNELS_STENCIL_H

#include "plugin/kernels/isa.h"

#include <stdint.h>

/* Cell j and tap t read pixel first + j * cell_step + t * tap_step. One outside [0, pixels) is padding. */
struct stencil_axis {
    int64_t cells, taps, pixels;
    int64_t first, cell_step, tap_step;
    int64_t x_stride, y_stride, weight_stride; /* between pixels, cells and taps */
};

/* y[cell][c] = bias[c] + sum over the taps that read no padding of x[pixel][c] * weights[tap][c] */
struct stencil {
    const float *x, *bias;
    float *weights, *y;
    int64_t channels;
    struct stencil_axis axes[3];
    float least, most; /* bounds on y, which a NaN passes */
};

struct stencil_kernels {
    void (*apply)(const struct stencil *stencil);

    /* The gradient of the weights: adds the sum over cells of x[pixel][c] * y[cell][c] to each. No tap may read
     * padding. */
    void (*correlate)(const struct stencil *stencil);
};
DECLARE_KERNELS(stencil)

#endif
