/* The planar algorithm: direct products with vectors along pixels. The weights are A, where they lie, and each row of B
 * is a plane of the input seen through one tap. It serves channels-first layers with little arithmetic, few output
 * channels and small groups, and takes any convolution that the other algorithms decline. */
#ifndef TENON_CONV_PLANAR_H
#define TENON_CONV_PLANAR_H

#include "plugin/ops/conv/algorithm.h"
#include "plugin/tile/balance.h"

/* A tile is a box of y. Its sums take the input channels and the taps in parts. */
struct planar_plan {
    struct outline outline;
    bool exact;        /* No zero of padding is multiplied, at the price of one product for each tap and line. */
    bool by_lines;     /* Each line has a product of its own, which writes y itself. */
    bool dots;         /* So few pixels that vectors run along the terms instead. */
    struct geometry g; /* as a convolution */
    struct tiling tiling;
    int64_t inputs, taps[3];                                    /* in a part */
    int64_t folds[3], spacings[3];                              /* see planar.c */
    int64_t at_source, at_weights, at_terms, at_sums, at_spare; /* floats into a worker's scratch */
};

extern const struct algorithm planar_algorithm, exact_planar_algorithm;

#endif
