/* Winograd's transforms, with vectors along channels.
 *
 * F(m, r) computes m outputs of an r-tap correlation from n = m + r - 1 products, by evaluating polynomials
 * at n points: y = COMBINE(EVALUATE(taps) * SPREAD(inputs)). Swapping the roles of y and the taps gives the
 * gradient of the taps. Several axes are transformed one after the other. */
#ifndef TENON_KERNELS_WINOGRAD_H
#define TENON_KERNELS_WINOGRAD_H

#include "plugin/kernels/isa.h"

#include <stdbool.h>
#include <stdint.h>

enum { WINOGRAD_MAX_POINTS = 8 };

enum transform_kind {
    TRANSFORM_SPREAD,   /* n inputs -> n points */
    TRANSFORM_EVALUATE, /* `values` -> n points */
    TRANSFORM_COMBINE   /* n points -> `values` */
};

/* With one point an axis is left as it is; otherwise 2 <= values < points. */
struct transform_axis {
    int points, values;
    int first, end; /* sources outside this range are zero, and are not read */
    int64_t from_step, to_step;
};

/* Channels go in whole vectors, so both sides need room to the next multiple of the vector's width. Only the
 * source of SPREAD does not. */
struct transform {
    enum transform_kind kind;
    struct transform_axis axes[3];
    const float *from; /* the source at `first` on every axis */
    float *to;
    int64_t channels;
    int64_t tiles, from_tile, to_tile;
    const float *bias; /* one for each channel, added by COMBINE; may be NULL */
    uint8_t padding;   /* each byte of the result where an axis has no sources */
};

struct winograd_kernels {
    /* With a bias, true means that all results are finite. */
    bool (*transform)(const struct transform *transform);
};
DECLARE_KERNELS(winograd)

/* How much F(m, 2) on that many points magnifies the rounding error of the products; more taps, less. */
static inline double winograd_error_gain(int points) {
    static const double gains[WINOGRAD_MAX_POINTS + 1] = {1, 1, 1, 1.13, 1.41, 2.11, 3.37, 5.74, 8.11};
    return gains[points];
}

#endif
