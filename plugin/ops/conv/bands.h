/* How the phases of an axis group into bands, and the shapes of the products that those give. See phase.h. */
#ifndef TENON_CONV_BANDS_H
#define TENON_CONV_BANDS_H

#include "plugin/ops/conv/problem.h"

/* y[cell, phase] = sum over j < taps of x[cell + offset - j * spacing] * w[first_tap + (phase - first_phase) + j * s].
 * The taps, reversed and padded with zeros, are cut into `pieces` of `span`, and each piece is an
 * F(outputs, span). A direct band has outputs = span = points = 1. */
struct band {
    int64_t first_phase, phases, first_tap, taps, offset, pieces;
    int outputs, span, points;
};

enum { MAX_BANDS = 3 };

struct phase_axis {
    struct band bands[MAX_BANDS];
    int band_count;
    int outputs; /* of its Winograd bands; boxes hold a multiple of it */
    int points;  /* the most of any band */
    bool even;   /* W: spread a cell's padding over its phases, so that a row transposes in one piece */
    int64_t shift, cells, spacing;
    int64_t box; /* cells in a box */
};

void cut_bands(const struct axis *axis, int64_t shift, struct phase_axis *out);

/* Gives each band of several taps F(outputs, span), or with 1 makes it direct. */
void set_outputs(struct phase_axis *axis, int outputs);

const struct band *band_of(const struct phase_axis *axis, int64_t phase);

/* The inputs that `count` cells from `first` read, before they are clipped to the image. */
void band_reach(const struct phase_axis *axis, int64_t first, int64_t count, int64_t *start, int64_t *end);

/* The product's columns for a block of channels: a cell holds its W phases, each with its channels. */
struct columns {
    int64_t phase_stride, cell;
};
struct columns band_columns(const struct phase_axis *w, int64_t stride, int64_t channels);

/* The product of one band on each axis. */
struct product_shape {
    int64_t points, pieces, columns, panel, panels;
};
struct product_shape band_product(const struct band *const bands[3], int64_t stride_w, struct columns columns);

/* Fills a box with about `rows` Winograd tiles, W first so that its rows of memory are long. Returns its images. */
int64_t shape_box(struct phase_axis axes[3], int64_t batch, int64_t rows);

#endif
