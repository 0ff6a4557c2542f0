/* Fast transforms for convolution, with vectors along channels.
 *
 * On n inputs, an r-tap correlation has m = n - r + 1 outputs: y = COMBINE(EVALUATE(taps) * SPREAD(inputs)), where the
 * product is taken point by point. Swapping the roles of y and the taps gives the gradient of the taps. Up to 8 inputs
 * it is Winograd's F(m, r), on n points. On 16 or 32 it is a real FFT, with three real points for each complex bin.
 * Several axes are transformed one after the other. */
#ifndef TENON_KERNELS_TRANSFORM_H
#define TENON_KERNELS_TRANSFORM_H

#include "plugin/kernels/isa.h"

#include <stdbool.h>
#include <stdint.h>

enum { WINOGRAD_MAX_POINTS = 8, FFT_MAX_INPUTS = 32, TRANSFORM_MAX_POINTS = 288 /* over all axes */ };

static inline bool is_fft(int inputs) {
    return inputs > WINOGRAD_MAX_POINTS;
}

static inline int transform_points(int inputs) {
    return is_fft(inputs) ? inputs / 2 * 3 - 1 : inputs;
}

/* How much the transform magnifies the rounding error of the products: the norm, at the worst output, of its matrices.
 */
static inline double transform_error_gain(int inputs, int taps) {
    static const double gains[WINOGRAD_MAX_POINTS + 1][WINOGRAD_MAX_POINTS] = {
        [1] = {1, 1},
        [3] = {[2] = 1.13},
        [4] = {[2] = 1.41, 1.29},
        [5] = {[2] = 2.11, 1.83, 1.71},
        [6] = {[2] = 3.12, 2.69, 2.45, 2.34},
        [7] = {[2] = 5.74, 4.86, 4.28, 3.9, 3.71},
        [8] = {[2] = 8.11, 6.8, 6.0, 5.45, 5.1, 4.98}};
    return is_fft(inputs) ? 1.3 : gains[inputs][taps];
}

enum transform_kind {
    TRANSFORM_SPREAD,   /* inputs -> points */
    TRANSFORM_EVALUATE, /* `values` -> points */
    TRANSFORM_COMBINE   /* points -> `values` */
};

/* With one input an axis is left as it is; otherwise 2 <= values < inputs. */
struct transform_axis {
    int inputs;
    int values;   /* SPREAD: the outputs, and so on W the inputs from one tile to the next */
    int readable; /* EVALUATE: the values after these are zero, and are not read */
    int64_t from_step, to_step;
};

/* A line of tiles. Channels go in whole vectors, so both sides need room to the next multiple of their width. */
struct transform {
    enum transform_kind kind;
    struct transform_axis axes[3];
    const float *from;
    float *to;
    int64_t channels;
    int64_t tiles, from_tile, to_tile;
    const float *bias; /* one for each channel, added by COMBINE; may be NULL */
};

struct transform_kernels {
    void (*run)(const struct transform *transform);
};
DECLARE_KERNELS(transform)

#endif
