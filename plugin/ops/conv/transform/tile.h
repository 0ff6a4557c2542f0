/* One tile of the transform algorithm, as the files that compute it share it. */
#ifndef TENON_CONV_TRANSFORM_TILE_H
#define TENON_CONV_TRANSFORM_TILE_H

#include "plugin/ops/conv/transform/sections.h"
#include "plugin/ops/conv/transform/transform.h"

struct transform_tile {
    const struct problem *p;
    const struct transform_plan *plan;
    float *scratch;
    int64_t group, block, phases[2];
    struct window window;
    struct stage cells; /* of the sums: whole tiles, with each cell's phases `phase_stride` apart */
    const float *bias;  /* as the columns of one cell */
    struct upcoming *upcoming;

    /* Direct products that write y itself may also finish it. */
    bool finishes;
    const float *residual;
    struct bounds bounds;

    /* The segment at hand. */
    struct grid grid;
    struct sections sections; /* in whose order the rows go */
    struct operand operand;
    const int64_t *rows, *terms;
    struct segment segment;
    int64_t tap_phases[3];
    struct stage sums; /* `cells`, from its first column */
    int64_t columns;   /* that count */
};

/* tile.c */
bool transform_run(struct call *call, const struct problem *p, const void *plan, char *shared);

#endif
