/* A convolution or a transposed one, as its algorithms see it. */
#ifndef TENON_CONV_PROBLEM_H
#define TENON_CONV_PROBLEM_H

#include "plugin/core/machine.h"
#include "plugin/kernels/elementwise.h"
#include "plugin/ops/conv/geometry.h"
#include "plugin/tile/box.h"

#define FLOAT_DTYPES (DTYPE_BIT(DTYPE_F32) | DTYPE_BIT(DTYPE_BF16) | DTYPE_BIT(DTYPE_F16))
#define BYTE_DTYPES (DTYPE_BIT(DTYPE_I8) | DTYPE_BIT(DTYPE_U8))

/* For i8 and u8: y = (sum of (x - x_zero_point) * (weight - its zero point)) * scale + bias. Tables have a value for
 * each output channel. */
struct integer_scales {
    float x_scale, x_zero_point, y_scale, y_zero_point;
    bool has_weight_zero_points;
    const float *scales, *weight_zero_points, *ones;
};

/* Called from tasks, on any thread. The box lies inside the image, and its steps on D, H and W may be any integers. The
 * stage is f32 with channels innermost and a period of 1. */
struct tile_hook {
    void (*call)(void *closure, const struct box *box, const struct stage *stage, int64_t tile);
    void *closure;
};

/* y = activation(conv(pad(input_activation(x))) + bias + residual). Images and the weight have five dimensions. */
struct problem {
    struct geometry g;
    struct view x, residual, y;
    struct view weight; /* (out, in / groups, taps), or transposed (in, out / groups, taps) */
    struct view bias;
    struct activation input_activation, activation;
    struct integer_scales integers;

    /* If set, fills a stage with a box of the input, in place of x. Boxes overlap, and `tile` is 0. x still gives the
     * shape and the layout, and its data, if any, is prefetched. */
    struct tile_hook load;
    /* If set, gets each finished box once, where it lies in y, which must be f32 with channels innermost. No two get
     * the same `tile`, which is below the plan's count. */
    struct tile_hook finish;
    bool fixed_tiles; /* Tiles ignore the number of workers, for the sake of sums that are kept by tile. */

    bool constant;      /* The weight lasts as long as the call's plan, which then keeps its packed forms. */
    int64_t weight_key; /* tells the plan's weights apart */

    const float *biases; /* Set by the engine: one for each output channel. */
};

static inline bool is_integer(const struct problem *p) {
    return p->x.item == 1;
}

/* Whether the algorithms' input is just what x holds. */
static inline bool has_plain_input(const struct problem *p) {
    return !p->load.call && p->input_activation.kind == ACTIVATION_NONE;
}

/* Whether sums may be gathered in y, and finished there. */
static inline bool can_sum_in_y(const struct problem *p) {
    const struct view *residual = &p->residual;
    if (p->y.dtype != DTYPE_F32 || p->y.block > 1 || p->y.add_to || is_integer(p)) return false;
    const int inner = p->y.stride[DIM_C] == 1 && p->y.shape[DIM_C] > 1 ? DIM_C : DIM_W;
    return p->y.stride[inner] == 1 && (!residual->present || (residual->dtype == DTYPE_F32 && residual->block == 1 &&
                                                              residual->stride[inner] == 1));
}

static inline double image_bytes(const struct problem *p) {
    return (double)(view_elements(&p->x) * p->x.item + view_elements(&p->y) * p->y.item);
}

/* Whether products without a transform should fetch the next tile's memory. */
static inline bool repays_prefetch(const struct problem *p) {
    return image_bytes(p) > (machine.costs.near_l3 ? machine.l3_bytes / 2 : machine.l2_bytes);
}

/* One group's weights as (input channel, output channel, taps). */
static inline struct view weight_of_group(const struct problem *p, int64_t group) {
    const struct view *weight = &p->weight;
    struct view part = *weight;
    part.shape[DIM_N] /= p->g.groups;
    if (part.data) part.data += group * part.shape[DIM_N] * part.stride[DIM_N] * part.item;
    if (p->g.transposed) return part;
    part.shape[DIM_C] = part.shape[DIM_N], part.stride[DIM_C] = weight->stride[DIM_N];
    part.shape[DIM_N] = weight->shape[DIM_C], part.stride[DIM_N] = weight->stride[DIM_C];
    return part;
}

static inline struct view reversed_taps(struct view weight) {
    for (int d = DIM_D; d < DIMS; d++) {
        if (weight.data) weight.data += (weight.shape[d] - 1) * weight.stride[d] * weight.item;
        if (weight.shape[d] > 1) weight.stride[d] = -weight.stride[d];
    }
    return weight;
}

/* Cycles to copy one vector between an image and a stage whose channels are innermost, or outermost. */
static inline double copy_cycles(const struct view *image, bool by_pixel) {
    const bool alike = image->shape[DIM_C] == 1 || view_is_channels_last(image) == by_pixel;
    return alike ? machine.costs.copy : machine.costs.transpose;
}

#endif
