/* The depthwise algorithm, for groups of one channel in and one out: a stencil for each output phase. Outputs
 * at the image's edge get stencils of their own, so nothing is padded and non-finite values need no care. */
#ifndef TENON_CONV_DEPTHWISE_H
#define TENON_CONV_DEPTHWISE_H

#include "plugin/ops/conv/problem.h"

/* A tile is a box of one output image. */
struct depthwise_plan {
    int64_t size[DIMS];
    double cycles; /* IMPOSSIBLE if it does not apply */
    int64_t tiles;

    /* Offsets into a worker's scratch, in floats. */
    int64_t at_input, at_weights, at_sums, at_spare, scratch_floats;
};

void depthwise_choose(const struct problem *p, struct depthwise_plan *plan);
/* Loads the weights of some groups, with those innermost. */
struct stage load_depthwise_taps(const struct view *weight, int64_t first, int64_t channels, float *room);

void depthwise_run(struct call *call, const struct problem *p, const struct depthwise_plan *plan);

#endif
