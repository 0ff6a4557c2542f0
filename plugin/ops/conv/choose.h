/* The table of algorithms, and the choice among them. */
#ifndef TENON_CONV_CHOOSE_H
#define TENON_CONV_CHOOSE_H

#include "plugin/ops/conv/col2im/col2im.h"
#include "plugin/ops/conv/depthwise.h"
#include "plugin/ops/conv/doubling.h"
#include "plugin/ops/conv/onednn.h"
#include "plugin/ops/conv/planar.h"
#include "plugin/ops/conv/transform/transform.h"

struct choice {
    const struct algorithm *algorithm;
    union {
        struct outline outline;
        struct transform_plan transform;
        struct depthwise_plan depthwise;
        struct doubling_plan doubling;
        struct planar_plan planar;
        struct col2im_plan col2im;
        struct onednn_plan onednn;
    } plan;
};

/* The algorithm with the least estimate, or the one that TENON_ALGORITHM names if that applies. */
void choose_algorithm(const struct problem *p, struct choice *choice);

/* One that takes any weights. */
void choose_exact_algorithm(const struct problem *p, struct choice *choice);

/* What stands by for designed weights, if the usual choice is a transform that nobody forced. */
bool choose_for_designed(const struct problem *p, const struct choice *usual, struct choice *choice);

#endif
