/* The guard keeps errors local. A transform mixes the cells of a tile, so each gets a rounding error in proportion to
 * the tile's largest input. The guard finds the cells for which that is too much, as it is where an input is not
 * finite, and they are computed again by the definition. No verdict depends on the box that a tile is in. */
#ifndef TENON_CONV_GUARD_H
#define TENON_CONV_GUARD_H

#include "plugin/ops/conv/transform/survey.h"

/* A cell of a window. */
struct suspect {
    int32_t n, at[3];
};

struct suspects {
    struct suspect *cells; /* with room for all of the window's */
    int64_t count;
};

/* Of the whole window: the least peak among its filled pixels, and the largest. */
struct peak_range window_peaks(const struct window *w);

/* `sums` is the segment's stage by cell, after the transform, and has `columns` that count. Where the weights are
 * designed, every cell is a suspect, and the sums are not read. */
void find_suspects(const struct grid *grid, const struct survey *survey, struct peak_range peaks,
                   const struct stage *sums, int64_t columns, struct suspects *suspects);

/* For the weight gradient, with the peaks of a stage of whole tiles of dy: whether each tile must take direct products.
 * Returns how many must. */
int64_t find_suspect_tiles(const struct grid *grid, const struct stage *dy_peaks, bool *suspect);

/* Adds the cells of a tile, or of all tiles if it is negative. */
void add_suspects(const struct grid *grid, int64_t tile, struct suspects *suspects);

/* Lists the suspects whose input through that tap is no padding: its offset in the window's source, and theirs in a
 * stage of the cells. Returns how many they are. */
int64_t index_suspects(const struct grid *grid, const struct suspects *suspects, const int64_t tap[3],
                       const struct stage *cells, int64_t *inputs, int64_t *offsets);

/* Leaves out those that only zeros reach. With finite weights they are their bias. The window must have peaks. */
void drop_silent_cells(const struct grid *grid, struct suspects *suspects);

#endif
