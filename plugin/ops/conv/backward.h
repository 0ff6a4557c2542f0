/* The three gradients of a transposed convolution, each planned and run on its own. */
#ifndef TENON_CONV_BACKWARD_H
#define TENON_CONV_BACKWARD_H

#include "plugin/ops/conv/bands.h"
#include "plugin/ops/conv/gather.h"

/* In the plans, `part` is in the dimensions of the weights: input channels, output channels and taps. `box` cuts
 * the pixels into `boxes` of at most `pixels`. Offsets into a worker's scratch are in floats. */

/* The depthwise route's boxes, each for a block of channels. With `channels` at 0 the route is not taken. */
struct depthwise_boxes {
    int64_t size[DIMS], count, pixels, channels, at_window;
};

/* ---- backward_data.c: by gathering. The folded route is the phase algorithm's. ---- */

struct data_plan {
    int64_t part[DIMS], box[DIMS], boxes, pixels;
    int64_t groups; /* in a tile */
    struct depthwise_boxes depthwise;
    int64_t tiles;
    int64_t at_columns, at_operand, at_sums, at_spare, scratch_floats;
};

void data_gradient_plan(const struct gradients *p, struct data_plan *plan);
void data_gradient_run(struct call *call, const struct gradients *p, const struct data_plan *plan);

/* ---- backward_weight.c ---- */

struct weight_plan {
    int64_t part[DIMS], box[DIMS], boxes, pixels;
    int64_t taps[3]; /* that a tile's sums have room for */
    bool folded;
    struct phase_axis axes[3]; /* if folded */
    struct depthwise_boxes depthwise;
    int64_t inputs; /* channels that `part` cuts: those of a group, or if depthwise all */
    int64_t tiles, splits, partial_floats;
    int64_t at_columns, at_operand, at_sums, at_spare, at_folded_points, at_x_points, at_products, scratch_floats;
};

void weight_gradient_plan(const struct gradients *p, struct weight_plan *plan);
void weight_gradient_run(struct call *call, const struct gradients *p, const struct weight_plan *plan);

/* ---- fold_weight.c ---- */

/* Takes the folded route if it pays, and plans all of it but the input channels, which are set, and the splits. */
bool fold_weight_plan(const struct gradients *p, struct weight_plan *plan);

/* Adds one box of the input to a tile's sums. */
void fold_weight_add(const struct gradients *p, const struct weight_plan *plan, const struct box *input,
                     const struct sums *sums, struct upcoming *upcoming, float *scratch);

/* ---- backward_depthwise.c ---- */

bool has_depthwise_gradients(const struct geometry *g);
void depthwise_gradient_plan(const struct gradients *p, struct depthwise_boxes *plan, int64_t *used);
void depthwise_weight_add(const struct gradients *p, const struct weight_plan *plan, const struct box *input,
                          const struct sums *sums, float *scratch);
void depthwise_data_plan(const struct gradients *p, struct data_plan *plan);
void depthwise_data_tile(const struct gradients *p, const struct data_plan *plan, int64_t number, float *scratch);

/* ---- backward_bias.c ---- */

struct bias_plan {
    int64_t block, box[DIMS], boxes, splits, tiles;
    int64_t shared_floats, scratch_floats;
};

void bias_gradient_plan(const struct view *dy, struct bias_plan *plan);
void bias_gradient_run(struct call *call, const struct view *dy, const struct view *dbias,
                       const struct bias_plan *plan);

#endif
