/* The scatter algorithm: one product of the input with all taps of some output channels, then overlap-add.
 * It multiplies exactly what the definition does, takes any geometry, and reads weights in place, so it serves
 * layers with few output channels, calls of a few frames, and whatever the other algorithms decline. */
#ifndef TENON_CONV_SCATTER_H
#define TENON_CONV_SCATTER_H

#include "plugin/ops/conv/problem.h"

enum {
    SCATTER_PREFETCH_FLOATS = 48 << 10, /* the most input that a product prefetches for the next */
    SCATTER_CHUNK = 64                  /* input channels whose Winograd points are held at once */
};

/* What lies along a vector. */
enum scatter_form {
    SCATTER_PIXELS,  /* products [channel][tap][pixel]; sums by channel, with W split by phase */
    SCATTER_TAPS,    /* products [pixel][channel][tap]; sums by channel */
    SCATTER_CHANNELS /* products [pixel][tap][channel]; sums by pixel */
};

/* F(outputs, taps) on H, for the pixel form. It adds up each phase's taps, so the tiles see an H axis whose kernel is
 * its stride, and whose inputs are the cells from `first_cell` on. Without it, outputs = points = 1. */
struct winograd_rows {
    int outputs, taps, points;
    int64_t first_cell;
};

/* A tile is a box of the output. Its sums take their terms in the order of the input, whatever the box. */
struct scatter_plan {
    enum scatter_form form;
    struct winograd_rows rows;
    struct geometry g;  /* as the tiles see it */
    int64_t size[DIMS]; /* of a tile; channels are those of one group */
    int64_t groups;     /* in a tile */
    int64_t taps[3];    /* in one product */
    int64_t pixels;     /* at most, in one product */
    int depth;          /* of struct product */
    bool weight_in_place;
    bool lean; /* Products take a stride of taps on the outermost axis, so tiles that are cut there share no work. */
    double cycles, shared_cycles; /* in all, on one worker and on two */
    int64_t tiles;

    /* Offsets into a worker's scratch, in floats. */
    int64_t at_input, at_weights, at_points, at_products, at_combined, at_sums, at_spare, scratch_floats;
};

/* ---- scatter_plan.c ---- */

/* Plans a problem so small that weighing the algorithms would take longer than any of them. */
bool scatter_takes_tiny(const struct problem *p, struct scatter_plan *plan);

/* An estimate above `rival` is not refined. The second sets `shared_cycles` to IMPOSSIBLE if it does not apply. */
void scatter_choose(const struct problem *p, double rival, struct scatter_plan *plan);
void scatter_choose_winograd(const struct problem *p, double rival, struct scatter_plan *plan);
void scatter_divide(const struct problem *p, int64_t workers, struct scatter_plan *plan);

/* The floats that a tile's sums keep on each side of W, so that whole rows of taps can be added. */
static inline int64_t scatter_margin(const struct scatter_plan *plan) {
    return plan->form == SCATTER_PIXELS ? 0 : plan->taps[2] - 1;
}

/* Tiles are cut as if the output began this much sooner, so that they hold whole Winograd tiles. */
static inline int64_t scatter_shift(const struct scatter_plan *plan, int a) {
    return a == 1 && plan->rows.points > 1 ? plan->g.axes[1].pad : 0;
}

/* A distance between points that do not share cache sets. */
static inline int64_t scatter_point(int64_t channels, int64_t plane) {
    return channels * plane | 16;
}

static inline bool winograd_rows_read_in_place(const struct problem *p) {
    return p->x.dtype == DTYPE_F32 && p->x.block == 1 && p->x.stride[DIM_W] == 1;
}

/* Whether products can read x where it lies, as far as its channels go. */
bool scatter_reads_in_place(const struct problem *p, enum scatter_form form);

/* scatter.c. Winograd's method carries a NaN or an infinity to cells that the definition does not. If it meets one it
 * returns false, and leaves y to a plan without it. */
bool scatter_run(struct call *call, const struct problem *p, const struct scatter_plan *plan);

#endif
