/* The depthwise algorithm, for groups of one channel in and one out: a stencil for each phase, with vectors along
 * channels. */
#ifndef TENON_CONV_DEPTHWISE_H
#define TENON_CONV_DEPTHWISE_H

#include "plugin/kernels/stencil.h"
#include "plugin/ops/conv/algorithm.h"
#include "plugin/ops/conv/polyphase.h"

/* A tile is a box of cells, with all their phases, for a block of channels. */
struct depthwise_plan {
    struct outline outline;
    struct polyphase axes[3];
    struct tiling tiling;
    bool clips; /* x is read in place, and cells at its edges get stencils of their own, without the taps outside it. */
    int64_t at_source, at_weights, at_taps, at_sums, at_spare; /* floats into a worker's scratch */
};

extern const struct algorithm depthwise_algorithm;

/* Aims a stencil at a window's cells in one phase on each axis, with the `reach` of each band's taps, or with NULL all.
 * `weights` is a stage of all taps, and `taps` has room for that many. */
void aim_stencil(const struct polyphase axes[3], const struct window *w, const int64_t phases[3],
                 const struct extent *reach, const struct stage *weights, struct tap *taps, struct stencil *stencil);

#endif
