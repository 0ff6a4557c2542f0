/* The scales and zero points of conv_transpose on i8 and u8. */
#ifndef TENON_CONV_QUANTIZED_H
#define TENON_CONV_QUANTIZED_H

#include "plugin/ops/conv/problem.h"
#include "plugin/ops/conv/schema.h"

/* Checks them, and that there are none unless x is i8 or u8. `y` is the output's dtype. */
bool quantized_check(struct call *call, enum dtype y, const int64_t *channels, struct problem *p);

/* Fills in QUANTIZED_TABLES tables of `floats` each at `room`. */
enum { QUANTIZED_TABLES = 3 };
void quantized_load(const struct call *call, float *room, int64_t floats, struct problem *p);

#endif
