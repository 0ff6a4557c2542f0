/* A problem that gives the same y with less work. */
#ifndef TENON_CONV_SIMPLIFY_H
#define TENON_CONV_SIMPLIFY_H

#include "plugin/ops/conv/problem.h"

/* Reads no data. A weight that gets another shape counts as not constant, or its packs would follow the input's size.
 */
struct problem simplified(const struct problem *given);

#endif
