/* A transposed convolution as its algorithms see it, and the epilogue that they share. */
#ifndef TENON_CONV_PROBLEM_H
#define TENON_CONV_PROBLEM_H

#include "plugin/kernels/elementwise.h"
#include "plugin/ops/conv/geometry.h"
#include "plugin/tile/box.h"

/* For i8 and u8: y = (sum of (x - x_zero_point) * (weight - its zero point)) * scale + bias. Tables have a value for
 * each output channel. */
struct integers {
    float x_scale, x_zero_point, y_scale, y_zero_point;
    bool has_weight_zero_points;
    const float *scales, *weight_zero_points, *ones;
};

/* Views have five dimensions. */
struct problem {
    struct geometry g;
    struct view x, weight, residual, y;
    const float *bias; /* one for each output channel, zeros if it has none; NULL in a folded problem */
    enum activation activation;
    float alpha;
    struct integers integers;

    /* If set, this problem is the data gradient of that one: see fold.h. */
    const struct geometry *unfolded;
};

static inline bool is_integer(const struct problem *p) {
    return p->x.item == 1;
}

/* Estimates are in cycles of a core with two FMA units. They only rank algorithms. */
#define IMPOSSIBLE 1e300

#define FLOAT_DTYPES (DTYPE_BIT(DTYPE_F32) | DTYPE_BIT(DTYPE_BF16) | DTYPE_BIT(DTYPE_F16))

#define BYTE_DTYPES (DTYPE_BIT(DTYPE_I8) | DTYPE_BIT(DTYPE_U8))

/* A thread is worth waking for about 10 microseconds of work. */
static inline int64_t workers_for_cycles(int64_t tiles, double cycles) {
    return cycles / 30e3 < (double)tiles ? (int64_t)(cycles / 30e3) + 1 : tiles;
}

static inline int64_t kernel_volume(const struct geometry *g) {
    return g->axes[0].kernel * g->axes[1].kernel * g->axes[2].kernel;
}

/* Cycles to read that many bytes of weights, when a call goes through `resident` bytes of them in all. */
static inline double streaming_cycles(double bytes, double resident) {
    if (resident < 600e3) return 0;
    return bytes / (resident < 20e6 ? 20 : 10);
}

/* Cycles of arithmetic that prefetching overlaps with cycles of memory traffic. */
static inline double overlapped(double arithmetic, double memory) {
    return arithmetic > memory ? arithmetic + memory / 5 : memory + arithmetic / 5;
}

/* Cycles to copy one vector between an image and a stage whose channels are innermost, or outermost. */
static inline double copy_cycles(const struct view *image, bool by_pixel) {
    return image->shape[DIM_C] == 1 || view_is_channels_last(image) == by_pixel ? 4 : 6;
}

/* A finished box of sums, bias included. `stage` lies within the `floats` at `values`; `spare` is as large. */
struct sums {
    struct box box;
    struct stage stage;
    float *values, *spare;
    int64_t floats;
};

/* Whether the sums, with the bias, are all that y is to hold. */
static inline bool sums_are_final(const struct problem *p) {
    return !p->y.add_to && !p->residual.present && p->activation == ACTIVATION_NONE && !is_integer(p);
}

/* Whether sums with channels innermost may be written straight to y, with no call to finish_tile. */
static inline bool sums_can_go_in_place(const struct problem *p) {
    return is_f32_by_pixel(&p->y) && sums_are_final(p);
}

/* Writes or adds them to an image. */
void store_sums(const struct view *image, const struct sums *sums);

/* Adds the residual, activates, and writes or adds to y. */
void finish_tile(const struct problem *p, const struct sums *sums);

#endif
