/* The algorithms with vectors along output channels: load a window, spread it to points, multiply each point by packed
 * weights, combine the products, and finish. `direct` is the case of one point, whose products read the window in place
 * through a table of offsets, and `matmul` is that in bf16 or int8, through oneDNN. */
#ifndef TENON_CONV_TRANSFORM_H
#define TENON_CONV_TRANSFORM_H

#include "plugin/ops/conv/algorithm.h"
#include "plugin/ops/conv/transform/form.h"

/* Where the weights are packed: once for the plan, by each call, or by each tile, a few input channels at a time. */
enum packing { PACK_IN_PLAN, PACK_IN_CALL, PACK_IN_TILE };

/* A tile is one box of cells, one group, one phase on D and on H, all phases on W, and one block of output channels.
 * Successive tiles share their window and its points, which a worker keeps. */
struct transform_plan {
    struct outline outline;
    struct form form;
    enum packing packing;
    struct polyphase axes[3];
    struct pack_layout layout;
    struct tiling tiling;
    double tile_terms; /* that the passes of a tile's products go through */
    int64_t chunk;     /* words whose taps are staged at once */

    /* Floats into a worker's scratch. Each W band has its own points and tables, `band_*` apart. */
    int64_t at_source, at_peaks, at_points, band_points, at_rows, band_rows, at_terms, band_terms, at_cells,
        at_products;
    int64_t at_sums, at_spare, at_tables, at_taps, at_totals, at_pack, at_survey, at_suspects, at_redo, at_matmul;
};

extern const struct algorithm transform_algorithm, direct_algorithm, matmul_algorithm;

static inline const struct band_shape *shape_of_band(const struct transform_plan *plan, int a,
                                                     const struct band *band) {
    return shape_of_phase(&plan->layout, a, band->tap_phase);
}

/* The pixels of a window on one axis. */
static inline int64_t transform_extent(const struct transform_plan *plan, int a, int64_t cells) {
    const struct polyphase *axis = &plan->axes[a];
    int64_t extent = 0;
    for (const struct band *band = axis->bands; band < axis->bands + axis->band_count; band++)
        extent = max64(extent, band->offset + pixels_read(axis, shape_of_band(plan, a, band), cells));
    return extent;
}

static inline int64_t tiles_per_window(const struct transform_plan *plan) {
    return plan->layout.blocks * plan->axes[0].phases * plan->axes[1].phases;
}

/* The floats of one input channel's staged taps, for a block. */
static inline int64_t taps_row(const struct geometry *g, const struct form *form) {
    return kernel_volume(g) * form->phase_stride;
}

#endif
