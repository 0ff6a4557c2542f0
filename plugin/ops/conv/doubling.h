/* The doubling algorithm, for the layers of a channels-first U-Net: the kernel is the stride, which is 2 on W. Vectors
 * run along pixels, so nothing is transposed, and each product writes y itself while the next one runs. */
#ifndef TENON_CONV_DOUBLING_H
#define TENON_CONV_DOUBLING_H

#include "plugin/ops/conv/algorithm.h"

/* A tile is a run of pixels of one image, and a part of the outputs that each pixel gives. */
struct doubling_plan {
    struct outline outline;
    int64_t runs, pairs;                    /* runs in all, and pairs of outputs in a part */
    int64_t at_weights, at_pairs, at_input; /* floats into a worker's scratch */
};

extern const struct algorithm doubling_algorithm;

#endif
