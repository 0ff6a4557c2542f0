/* What the guard of the fast transforms needs to know of weights, inputs and sums. */
#ifndef TENON_KERNELS_MAGNITUDES_H
#define TENON_KERNELS_MAGNITUDES_H

#include "plugin/kernels/isa.h"

#include <stdbool.h>
#include <stdint.h>

/* Running totals down the columns of rows of weights. The tables have room to a whole vector. */
struct column_totals {
    float *sums, *magnitudes, *squares;
    int64_t non_zeros;
    bool fractional; /* some weight is no whole number */
};

/* The least and the largest of some peaks, which are the bits of magnitudes. */
struct peak_range {
    int32_t least, most;
};

/* A line of tiles, each with one pixel of its input and one cell of its sums. */
struct samples {
    const float *x, *sums;
    int64_t count, x_step, sums_step, channels, columns;
    float factor;
};

struct magnitude_kernels {
    void (*add_columns)(const float *rows, int64_t count, int64_t length, struct column_totals *totals);
    void (*widen_range)(const int32_t *peaks, int64_t length, int64_t runs, int64_t stride, struct peak_range *range);
    /* The first tile whose sums are all smaller than `factor` times the mean magnitude of its input, or `count`. */
    int64_t (*first_quiet)(const struct samples *samples);
};
DECLARE_KERNELS(magnitude)

#endif
