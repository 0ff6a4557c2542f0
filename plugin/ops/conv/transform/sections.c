#include "plugin/ops/conv/transform/sections.h"

#include <math.h>

enum {
    LEAST_ROWS = 4, /* Fewer would wait for the loads of their weights. */
    MOST_PIECES = 64,
    MOST_CELLS = 40 /* for each that reads padding, on an axis that is worth cutting */
};

static bool can_skip(int64_t channels, int64_t pieces) {
    return channels % TERM_GROUP == 0 && pieces > 1 && pieces <= MOST_PIECES;
}

static int64_t rows_of(const struct grid *grid, const struct tile_box *box) {
    return grid->window->cells.count[DIM_N] * box->count[0] * box->count[1] * box->count[2];
}

static uint64_t idle_pieces(const struct grid *grid, const struct tile_box *box) {
    uint64_t busy = 1;
    for (int64_t a = 2, inner = 1; a >= 0; inner *= grid->bands[a--]->taps) {
        const struct extent *filled = &grid->window->filled[a];
        const uint64_t each = busy;
        busy = 0;
        for (int64_t tap = 0; tap < grid->bands[a]->taps; tap++)
            if (pixel_of(grid, (int)a, box->first[a] + box->count[a] - 1, tap) >= filled->first &&
                pixel_of(grid, (int)a, box->first[a], tap) < filled->end)
                busy |= each << tap * inner;
    }
    return ~busy;
}

/* Cuts where the first tap enters the image and where the last leaves it, on this axis and those after it. */
static void cut_axis(const struct grid *grid, struct tile_box box, int a, struct sections *sections) {
    if (a == 3) {
        sections->boxes[sections->count] = box;
        sections->rows[sections->count++] = (struct row_section){rows_of(grid, &box), idle_pieces(grid, &box)};
        return;
    }
    const struct extent *filled = &grid->window->filled[a];
    const int64_t cells = box.count[a], step = grid->axes[a].cell_step,
                  least = ceil_div(LEAST_ROWS, max64(rows_of(grid, &box) / cells, 1));
    const int64_t enters = clamp64(ceil_div(filled->first - pixel_of(grid, a, 0, 0), step), 0, cells),
                  leaves =
                      clamp64(ceil_div(filled->end - pixel_of(grid, a, 0, grid->bands[a]->taps - 1), step), 0, cells);
    const int64_t ends[] = {min64(enters, leaves), max64(enters, leaves), cells};
    const bool worth = (enters + cells - leaves) * MOST_CELLS >= cells;
    for (int i = 0; i < 3 && box.first[a] < cells; i++) {
        box.count[a] = ends[i] - box.first[a];
        if (ends[i] < cells && (!worth || box.count[a] < least || cells - ends[i] < least)) continue;
        cut_axis(grid, box, a + 1, sections);
        box.first[a] = ends[i];
    }
}

void cut_sections(const struct grid *grid, struct sections *sections) {
    const struct tile_box all = all_tiles(grid);
    sections->count = 0;
    if (grid->points == 1 && grid->window->padded && can_skip(grid->window->input.count[DIM_C], grid->pieces)) {
        cut_axis(grid, all, 0, sections);
        return;
    }
    sections->boxes[0] = all;
    sections->rows[sections->count++] = (struct row_section){grid->rows, 0};
}

double busy_share(const struct geometry *g, double rows) {
    double share = 1, pieces = 1;
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++) {
        const int64_t taps = g->transposed ? ceil_div(axis->kernel, axis->stride) : axis->kernel;
        pieces *= (double)taps;
        if (taps == 1) continue;
        /* Only the first and the last tap count, which is all that most kernels lose. */
        double idle = 1;
        if (!g->transposed)
            idle = (double)(clamp64(ceil_div(axis->pad, axis->stride), 0, axis->out) +
                            clamp64(ceil_div(padded_end(axis) - axis->in, axis->stride), 0, axis->out));
        const double cells = (double)(g->transposed ? ceil_div(axis->out, axis->stride) : axis->out);
        if (idle * MOST_CELLS >= cells && rows * idle >= 2 * LEAST_ROWS * cells)
            share *= 1 - idle / cells / (double)taps;
    }
    const bool skips = g->padding_mode == PAD_ZEROS && can_skip(g->in_channels, (int64_t)fmin(pieces, MOST_PIECES + 1));
    return skips ? 0.1 + 0.9 * share : 1;
}
