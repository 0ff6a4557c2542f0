/* The gradients as a convolution of stride 1. Folding dy moves each stride's worth of cells into channels:
 *   folded[cell][phase][channel] = dy[cell * stride + phase - pad][channel], or 0 outside dy, so that
 *   dx[i] = sum over j, phase and channel of folded[i + j][phase][channel] * w[channel][phase + j * stride].
 * That is a transposed convolution with reversed taps, which the phase algorithm runs, Winograd and all. The taps
 * of dweight come from the same transforms of the folded dy. */
#ifndef TENON_CONV_FOLD_H
#define TENON_CONV_FOLD_H

#include "plugin/ops/conv/gather.h"

/* How many phases of an axis have a tap. */
static inline int64_t folded_phases(const struct axis *axis) {
    return min64(axis->kernel, axis->stride);
}

static inline int64_t all_folded_phases(const struct geometry *g) {
    return folded_phases(&g->axes[0]) * folded_phases(&g->axes[1]) * folded_phases(&g->axes[2]);
}

/* Whether any zero is multiplied, for a cell outside dy or a tap past the kernel's end. */
static inline bool folding_pads(const struct geometry *g) {
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++)
        if (axis->kernel > axis->stride || axis->pad > 0 ||
            (axis->in - 1) * axis->stride + axis->kernel - axis->pad > axis->out)
            return true;
    return false;
}

/* The problem whose y is dx. False if taps are dilated. */
bool fold_problem(const struct gradients *gradients, struct problem *p);

/* The first tap of each phase, for those output channels of a group. */
struct box folded_taps(const struct geometry *g, int64_t group, int64_t first_channel, int64_t channels);

/* Loads a box of cells to a dense stage by pixel. */
void fold_load(const struct geometry *g, const struct view *dy, const struct box *cells, const struct box *taps,
               struct stage stage);

#endif
