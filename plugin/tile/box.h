/* The edge of a tile: boxes of an image of any layout and dtype, moved to and from f32 in a worker's cache. */
#ifndef TENON_TILE_BOX_H
#define TENON_TILE_BOX_H

#include "plugin/core/op.h"
#include "plugin/kernels/gemm.h"

enum { DIM_N, DIM_C, DIM_D, DIM_H, DIM_W, DIMS };

/* The cells start + i * step, i < count, of an (N, C, D, H, W) image. The step on C is 1. */
struct box {
    int64_t start[DIMS], count[DIMS], step[DIMS];
};
#define UNIT_STEPS .step = {1, 1, 1, 1, 1}

/* Where a box lies in a buffer. With a period above 1, W is split by phase: column w is at
 * (skip + w) / period * stride[DIM_W] + (skip + w) % period * phase_stride. */
struct stage {
    float *data;
    int64_t stride[DIMS];
    int64_t period, phase_stride, skip;
    enum dtype dtype; /* f32 unless set; strides count its elements */
};

/* Between an i8 or u8 image and an f32 stage: one value for all channels, or with a step of 1 one for each. Where
 * it is NULL, values are copied as they are. */
struct quantization {
    const float *scale, *zero_point;
    int64_t step;
};

static inline int64_t box_pixels(const struct box *box) {
    return box->count[DIM_N] * box->count[DIM_D] * box->count[DIM_H] * box->count[DIM_W];
}

/* Sets `size` to cut a box into parts of at most `pixels`, each a run in the order N, D, H, W. Returns how many. */
int64_t cut_box(const struct box *box, int64_t pixels, int64_t size[DIMS]);
struct box box_part(const struct box *box, const int64_t size[DIMS], int64_t part);

/* Dense stages: channels innermost in rows of `row` floats, or outermost in planes of `plane`. */
struct stage stage_by_pixel(float *data, const struct box *box, int64_t row);
struct stage stage_by_channel(float *data, const struct box *box, int64_t plane);

/* A box of the weights, each input channel's in a dense row: output channels then taps, or the other way round. */
struct stage stage_of_weights(float *data, const struct box *box, bool channels_last, int64_t row);

/* Points such a stage at the weights themselves, if their rows are like that. */
bool borrow_weights(struct stage *stage, const struct view *weight, const struct box *box);

static inline bool is_f32_by_pixel(const struct view *image) {
    return image->dtype == DTYPE_F32 && image->block == 1 && image->stride[DIM_C] == 1;
}

/* The box where it lies in an f32 strided image. */
struct stage stage_in_place(const struct view *image, const struct box *box);

/* The start of one of the box's lines along W, counted in the order N, D, H. */
static inline float *stage_line(const struct stage *stage, const struct box *box, int64_t line) {
    const int64_t plane = line / box->count[DIM_H];
    return stage->data + plane / box->count[DIM_D] * stage->stride[DIM_N] +
           plane % box->count[DIM_D] * stage->stride[DIM_D] + line % box->count[DIM_H] * stage->stride[DIM_H];
}

/* The one distance between successive pixels of a box in its stage, or 0 if there is none. */
int64_t stage_pixel_stride(const struct stage *stage, const struct box *box);

void stage_load(const struct stage *stage, const struct view *image, const struct box *box);
void stage_store(const struct stage *stage, const struct view *image, const struct box *box);
void stage_dequantize(const struct stage *stage, const struct view *image, const struct box *box,
                      const struct quantization *how);
void stage_quantize(const struct stage *stage, const struct view *image, const struct box *box,
                    const struct quantization *how);

/* Zeroes the lanes past the last channel of a blocked image, in the pixels of a box that reaches that channel. */
void zero_padding_lanes(const struct view *image, const struct box *box);

/* The memory of a box, for a product to prefetch. */
struct upcoming box_memory(const struct view *image, const struct box *box);

/* Spreads the prefetching of a chain evenly over passes of that many terms in all. Long runs, which the CPU
 * prefetches on its own, are dropped unless asked for. Returns NULL if nothing is left. */
struct upcoming *pace_upcoming(struct upcoming *chain, double terms, bool long_runs);

static inline float *worker_scratch(const struct call *call, int worker) {
    return (float *)(call->scratch + worker * call->worker_bytes);
}

#define FLOATS_IN(type) ((int64_t)(sizeof(type) / sizeof(float)))

/* Hands out the parts of a worker's scratch: returns an offset in floats, and leaves room for a vector's overrun. */
static inline int64_t take_floats(int64_t *used, int64_t floats) {
    const int64_t at = *used;
    *used += round_up(floats, 16) + 16;
    return at;
}

/* Room for that many floats in whole vectors, and off a power of two, or rows would share cache sets. */
static inline int64_t padded_row(int64_t floats) {
    return round_up(floats, 16) | 16;
}

/* The size of each of the fewest equal parts of `total` that are at most `most` (or `multiple`) long. */
static inline int64_t even_part(int64_t total, int64_t most, int64_t multiple) {
    const int64_t units = max64(ceil_div(total, multiple), 1);
    return ceil_div(units, ceil_div(units, max64(most / multiple, 1))) * multiple;
}

/* A panel that leaves no narrow last one of that many columns. */
static inline int64_t even_panel(int64_t columns) {
    const struct gemm_kernels *kernels = gemm_kernels();
    return even_part(columns, kernels->panel, kernels->lanes);
}

/* Of the `count` cells first + i * step, sets which lie in [0, end), and returns how many come before those. */
static inline int64_t clip_cells(int64_t first, int64_t step, int64_t end, int64_t *start, int64_t *count) {
    const int64_t skip = clamp64(ceil_div(-first, step), 0, *count);
    *count = max64(min64(*count, ceil_div(end - first, step)) - skip, 0);
    *start = first + skip * step;
    return skip;
}

/* Takes the next digit of a tile's number, and cuts that part of `size` out of `total`. */
static inline void take_part(int64_t *tile, int64_t total, int64_t size, int64_t *start, int64_t *count) {
    const int64_t parts = ceil_div(total, size);
    *start = *tile % parts * size;
    *count = min64(size, total - *start);
    *tile /= parts;
}

#endif
