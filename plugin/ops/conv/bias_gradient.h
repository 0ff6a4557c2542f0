/* The gradient of a bias. */
#ifndef TENON_CONV_BIAS_GRADIENT_H
#define TENON_CONV_BIAS_GRADIENT_H

#include "plugin/tile/box.h"

struct bias_plan {
    int64_t block, box[DIMS], boxes, splits, tiles;
    int64_t shared_floats, scratch_floats;
};

void bias_gradient_plan(const struct view *dy, struct bias_plan *plan);
void bias_gradient_run(struct call *call, const struct view *dy, const struct view *dbias,
                       const struct bias_plan *plan);

#endif
