/* The shape of a convolution or of a transposed one. */
#ifndef TENON_CONV_GEOMETRY_H
#define TENON_CONV_GEOMETRY_H

#include "plugin/core/arith.h"

#include <stdbool.h>

/* Output o and tap t read input o * stride + t * dilation - pad. Transposed, input i and tap t reach output
 * i * stride + t * dilation - pad. */
struct axis {
    int64_t in, out, kernel, stride, dilation;
    int64_t pad; /* at the start; it may be negative. That at the end follows from `out`. */
};

enum padding_mode { PAD_ZEROS, PAD_REFLECT, PAD_REPLICATE, PAD_CIRCULAR };

/* 1D and 2D are 3D with unit axes first. Channels are those of one group. */
struct geometry {
    bool transposed;
    enum padding_mode padding_mode; /* Any but zeros needs a convolution whose padding mirrors or wraps only once. */
    int rank;
    int64_t batch, groups, in_channels, out_channels;
    struct axis axes[3];
};

static inline int64_t kernel_volume(const struct geometry *g) {
    return g->axes[0].kernel * g->axes[1].kernel * g->axes[2].kernel;
}

static inline int64_t kernel_reach(const struct axis *axis) {
    return (axis->kernel - 1) * axis->dilation;
}

/* One past the last input that a convolution reads. */
static inline int64_t padded_end(const struct axis *axis) {
    return (axis->out - 1) * axis->stride + kernel_reach(axis) - axis->pad + 1;
}

/* The multiplications of the plain definition. */
static inline double plain_products(const struct geometry *g) {
    double products = (double)g->batch * (double)g->groups * (double)g->in_channels * (double)g->out_channels;
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++)
        products *= (double)axis->kernel * (double)(g->transposed ? axis->in : axis->out);
    return products;
}

static inline bool has_unit_strides(const struct geometry *g) {
    return g->axes[0].stride == 1 && g->axes[1].stride == 1 && g->axes[2].stride == 1;
}

/* What takes the gradient of y to that of x, with the same weights. */
static inline struct geometry adjoint(struct geometry g) {
    const struct geometry given = g;
    g.transposed = !given.transposed;
    g.in_channels = given.out_channels, g.out_channels = given.in_channels;
    for (int a = 0; a < 3; a++) g.axes[a].in = given.axes[a].out, g.axes[a].out = given.axes[a].in;
    return g;
}

/* With unit strides, each kind of convolution is the other with its taps reversed. */
static inline struct geometry with_taps_reversed(struct geometry g) {
    g.transposed = !g.transposed;
    for (struct axis *axis = g.axes; axis < g.axes + 3; axis++) axis->pad = kernel_reach(axis) - axis->pad;
    return g;
}

#endif
