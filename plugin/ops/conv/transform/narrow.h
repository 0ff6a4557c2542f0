/* Direct products in bf16 and int8, through oneDNN's matrix product. */
#ifndef TENON_CONV_NARROW_H
#define TENON_CONV_NARROW_H

#include "plugin/onednn/matmul.h"
#include "plugin/ops/conv/transform/tile.h"

/* The type that this CPU multiplies the problem's tensors in without widening them, or f32. */
enum dtype native_operand(const struct problem *p);

/* A plan's products, by whether the D, H and W tap phases are shorter ones. */
struct matmuls {
    struct matmul *of[2][2][2];
};

/* Returns false if oneDNN lacks one. Release them either way. */
bool matmuls_acquire(const struct problem *p, const struct transform_plan *plan, struct matmuls *matmuls);
void matmuls_release(struct matmuls *matmuls);

/* As open_window, in words. */
void open_narrow_window(struct transform_tile *t, bool fresh);

/* Computes the segment at hand. Its rows are gathered only if they are `fresh`. Fails only when memory is short. */
bool multiply_narrow(const struct transform_tile *t, const struct matmuls *matmuls, const float *weights, bool fresh);

#endif
