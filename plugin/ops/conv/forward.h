/* The positions in conv_transpose's schema. */
#ifndef TENON_CONV_FORWARD_H
#define TENON_CONV_FORWARD_H

#include "plugin/ops/conv/problem.h"

enum { IN_X, IN_WEIGHT, IN_BIAS, IN_RESIDUAL, IN_WEIGHT_SCALE, IN_WEIGHT_ZERO_POINT };
enum {
    ATTR_ACTIVATION = GEOMETRY_ATTR_COUNT,
    ATTR_ALPHA,
    ATTR_X_SCALE,
    ATTR_X_ZERO_POINT,
    ATTR_Y_SCALE,
    ATTR_Y_ZERO_POINT
};

#endif
