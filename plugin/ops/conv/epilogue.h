/* A box of sums on its way to y: the residual, the activation, and any layout and dtype. */
#ifndef TENON_CONV_EPILOGUE_H
#define TENON_CONV_EPILOGUE_H

#include "plugin/ops/conv/problem.h"

/* A finished box of sums, bias included. `stage` lies within the `floats` at `values`, and `spare` is as large; or
 * `values` is NULL, and the stage is y itself. */
struct sums {
    struct box box;
    struct stage stage;
    float *values, *spare;
    int64_t floats;
    int64_t tile;
    bool activated; /* They have had the residual and the activation. */
};

/* An activation that a kernel applies as it stores. */
struct bounds {
    float least, most;
};

/* Returns whether the problem's is of that kind; if not, the bounds change nothing. */
bool activation_bounds(const struct problem *p, struct bounds *bounds);

/* Whether finish_tile may use the spare buffer. */
static inline bool needs_spare(const struct problem *p) {
    return p->residual.present || p->y.add_to;
}

/* Writes or adds them to an image. */
void store_sums(const struct view *image, const struct sums *sums);

/* Adds the residual, activates, and writes or adds to y. */
void finish_tile(const struct problem *p, const struct sums *sums);

/* The memory that finish_tile will touch, chained before `then`. */
void output_memory(const struct problem *p, const struct box *box, struct upcoming memory[2], struct upcoming *then);

#endif
