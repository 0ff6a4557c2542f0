/* One tile of the scatter algorithm, as the files that compute it share it. */
#ifndef TENON_CONV_SCATTER_TILE_H
#define TENON_CONV_SCATTER_TILE_H

#include "plugin/ops/conv/col2im/col2im.h"

/* Boxes are in the plan's geometry. */
struct scatter_tile {
    const struct problem *p;
    const struct scatter_plan *plan;
    float *scratch;
    int64_t first_group, groups;
    struct sums sums;
    struct box taps;      /* of the weights, for all the tile's groups */
    struct stage weights; /* where those lie */
    struct box input;     /* of one product */
    struct stage source;
    int64_t pixel_stride; /* of the source */
};

static inline int64_t tile_columns(const struct scatter_tile *t) {
    return t->taps.count[DIM_C] * t->taps.count[DIM_D] * t->taps.count[DIM_H] * t->taps.count[DIM_W];
}

/* ---- scatter_winograd.c ---- */

/* Leaves the transformed taps at `weights`, a point after a point. */
void winograd_rows_load_weights(const struct scatter_tile *t);

/* Returns where the products lie: a column's stride is in DIM_C. `next` is the input of the next product, or NULL. */
struct stage winograd_rows_multiply(const struct scatter_tile *t, const struct box *next);

#endif
