/* The doubling algorithm, for the layers of a channels-first U-Net: the kernel is the stride, which is 2 on W. Vectors
 * run along pixels, so nothing is transposed, and each product writes y itself while the next one runs. */
#ifndef TENON_CONV_DOUBLING_H
#define TENON_CONV_DOUBLING_H

#include "plugin/ops/conv/problem.h"

/* A tile is a run of pixels of one image, and a part of the outputs that each pixel gives. */
struct doubling_plan {
    double cycles;              /* IMPOSSIBLE if it does not apply */
    int64_t runs, pairs, tiles; /* runs in all, and pairs of outputs in a part */

    /* Offsets into a worker's scratch, in floats. */
    int64_t at_weights, at_pairs, at_input, scratch_floats;
};

void doubling_choose(const struct problem *p, struct doubling_plan *plan);
void doubling_divide(const struct problem *p, int64_t workers, struct doubling_plan *plan);
void doubling_run(struct call *call, const struct problem *p, const struct doubling_plan *plan);

#endif
