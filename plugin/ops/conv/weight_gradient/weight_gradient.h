/* The gradient of a convolution's weights: dweight[tap][input][output] = sum over cells of x[cell + tap] * dy[cell].
 * That is the transform algorithm with the taps and the outputs swapped: spread x, evaluate dy, multiply with the sums
 * running over the tiles, and at the end combine the points into taps.
 *
 * The problem is the forward one, with dy as its y and dweight as its weight. */
#ifndef TENON_CONV_WEIGHT_GRADIENT_H
#define TENON_CONV_WEIGHT_GRADIENT_H

#include "plugin/ops/conv/algorithm.h"
#include "plugin/ops/conv/transform/points.h"

/* A tile is a part of the weights, summed over a split of the boxes. Splits follow from the shape alone, and are added
 * up in their order. */
struct weight_plan {
    struct outline outline;
    bool depthwise;
    struct axis_form forms[3];
    struct tiling weights; /* as (input channel, output channel, taps, group); if depthwise, the first are the groups */
    struct tiling boxes;
    int64_t splits, row, sums_floats;

    /* Floats into a worker's scratch. */
    int64_t at_source, at_peaks, at_dy, at_dy_peaks, at_x_points, at_dy_points, at_products, at_sums, at_spare;
    int64_t at_rows, at_terms, at_targets, at_flags, at_suspects, at_exact;
};

void weight_gradient_plan(const struct problem *given, struct weight_plan *plan);
void weight_gradient_run(struct call *call, const struct problem *given, const struct weight_plan *plan);

/* The problem itself; or, where that fills vectors better, in `room` the one with x and dy swapped. */
const struct problem *widest_problem(const struct problem *p, struct problem *room);

/* The axes and the shapes of the part of the taps that starts at `first`. */
void cut_part(const struct geometry *g, const struct weight_plan *plan, const int64_t first[3],
              struct polyphase axes[3], struct band_shape shapes[3]);

#endif
