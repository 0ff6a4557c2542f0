/* Whether a problem's weights are finite, which matters where an algorithm multiplies them by zeros of padding. */
#ifndef TENON_CONV_FINITE_H
#define TENON_CONV_FINITE_H

#include "plugin/ops/conv/problem.h"

/* The answer for a constant is kept in the call's plan. */
bool has_finite_weights(struct call *call, const struct problem *p);

/* A tap that meets padding does so in the first or the last cell, where such a weight leaves a NaN that no activation
 * hides. So weights that change need no pass of their own, if y can be looked at and written again. */
bool shows_in_corners(const struct problem *p);
bool has_finite_corners(const struct problem *p);

#endif
