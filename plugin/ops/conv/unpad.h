/* The gradient of padding that repeats pixels: each cell of padding is added to the pixel that it came from. */
#ifndef TENON_CONV_UNPAD_H
#define TENON_CONV_UNPAD_H

#include "plugin/ops/conv/problem.h"

enum { UNPAD_SCRATCH_FLOATS = 32 << 10 };

bool repeats_pixels(const struct geometry *g);

/* An f32 image like dx, with the padding that a convolution reads. */
struct view padded_view(const struct geometry *g, const struct view *dx, void *data);

/* Fails the call if that is too large to hold. */
bool unpad_check(struct call *call, const struct geometry *g, const struct view *padded);

/* Writes or adds to dx, and leaves junk in `padded`. */
void unpad(struct call *call, const struct geometry *g, const struct view *padded, const struct view *dx);

#endif
