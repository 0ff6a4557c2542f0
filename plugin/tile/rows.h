/* An activation over a box, between f32 stages that are contiguous along the same dimension. */
#ifndef TENON_TILE_ROWS_H
#define TENON_TILE_ROWS_H

#include "plugin/kernels/elementwise.h"
#include "plugin/tile/box.h"

/* As struct rows, with stages of period 1. Peaks are by pixel, and need channels to be contiguous. */
struct box_rows {
    const struct stage *to, *from, *addend;
    const struct stage *peaks; /* of int32_t */
    struct activation activation;
};

/* Returns false, having done nothing, if neither channels nor columns are contiguous in all the stages. */
bool activate_box(const struct box_rows *rows, const struct box *box);

#endif
