/* A guess, from a sample, at weights that the guard will find designed. It would compute each of their cells again,
 * which takes longer than direct products do. A wrong guess costs only time. */
#ifndef TENON_CONV_DESIGNED_H
#define TENON_CONV_DESIGNED_H

#include "plugin/ops/conv/problem.h"

/* Whether a weight that is not empty seems mostly zeros, as after pruning, or all whole numbers. */
bool looks_designed(const struct view *weight);

#endif
