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
    bool in_place;                                    /* x is read where it lies. */
    int64_t at_source, at_weights, at_sums, at_spare; /* floats into a worker's scratch */
};

extern const struct algorithm depthwise_algorithm;

/* The stencil of a window's first image, for its cells in one phase on each axis. `weights` is a stage of all taps. */
struct stencil aim_stencil(const struct polyphase axes[3], const struct window *w, const int64_t phases[3],
                           const struct stage *weights, const struct stage *cells);

#endif
