/* One tile of the phase algorithm, as the files that compute it share it. */
#ifndef TENON_CONV_PHASE_TILE_H
#define TENON_CONV_PHASE_TILE_H

#include "plugin/ops/conv/phase.h"
#include "plugin/ops/conv/points.h"

struct phase_tile {
    const struct problem *p;
    const struct phase_plan *plan;
    float *scratch;
    int64_t group, phases[2];
    struct window window; /* the channels of its cells count within the group */
    struct columns columns;
    struct stage sums; /* by cell */
    bool in_y;         /* the sums are y itself */
    float *bias;       /* for one cell */
};

/* Transforms and zero padding carry a NaN or an infinity to cells that the definition does not. This computes the
 * tile by the definition, and replaces only the sums that are not finite, so that none depends on the box. */
void phase_redo(struct phase_tile *t, const struct sums *sums);

#endif
