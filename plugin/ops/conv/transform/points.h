/* From a window of pixels to the operands of a band's products, and between products and cells. */
#ifndef TENON_CONV_POINTS_H
#define TENON_CONV_POINTS_H

#include "plugin/kernels/transform.h"
#include "plugin/ops/conv/polyphase.h"

/* The transform of an axis: F(outputs, span) on that many inputs. With one input its products are direct. */
struct axis_form {
    int inputs, outputs, span;
};
#define DIRECT_FORM ((struct axis_form){1, 1, 1})

/* How a band's taps go through it. A stride s folds them into s runs, each of which reads every s-th pixel, and each
 * run is cut into pieces of `span`, filled up with zeros. In direct products each tap is a piece. The cells of a tile
 * lie `interleave` apart, which makes a dilated correlation a plain one. */
struct band_shape {
    int inputs, points, outputs, span;
    int64_t pieces, fold_pieces, interleave;
    int64_t reach; /* the last tap that a tile's first cell would read if it were its last */
};

struct band_shape shape_band(const struct polyphase *axis, struct axis_form form, int64_t taps);

static inline int64_t first_tap_of(const struct polyphase *axis, const struct band_shape *shape, int64_t piece) {
    if (shape->points == 1) return piece;
    return piece / shape->fold_pieces + piece % shape->fold_pieces * shape->span * axis->cell_step;
}

/* Boxes hold a multiple of this many cells, so that no tile depends on its box. */
static inline int64_t cell_unit(const struct band_shape *shape) {
    return shape->outputs * shape->interleave;
}

static inline int64_t count_tiles(const struct band_shape *shape, int64_t cells) {
    if (shape->outputs == 1) return cells;
    return cells / cell_unit(shape) * shape->interleave + min64(cells % cell_unit(shape), shape->interleave);
}

static inline int64_t first_cell_of(const struct band_shape *shape, int64_t tile) {
    if (shape->interleave == 1) return tile * shape->outputs;
    return tile / shape->interleave * cell_unit(shape) + tile % shape->interleave;
}

/* The pixels that whole tiles of that many cells read, from the band's first. */
static inline int64_t pixels_read(const struct polyphase *axis, const struct band_shape *shape, int64_t cells) {
    return (round_up(cells, cell_unit(shape)) - 1) * axis->cell_step + shape->reach * axis->tap_step + 1;
}

/* The positions along an axis at which a point is kept: each piece of each tile, or where it is direct each pixel. */
static inline int64_t count_slots(const struct polyphase *axis, const struct band_shape *shape, int64_t cells) {
    return shape->points > 1 ? count_tiles(shape, cells) * shape->pieces : pixels_read(axis, shape, cells);
}

/* Cuts all cells into boxes of about `wanted` tiles. */
struct tiling shape_box(const struct problem *p, const struct polyphase axes[3],
                        const struct band_shape *const shapes[3], double wanted);

/* A window's tiles, with one band on each axis. Each tile is a row of the products, in the order N, D, H, W. */
struct grid {
    const struct polyphase *axes;
    const struct window *window;
    const struct band *bands[3];
    const struct band_shape *shapes[3];
    int64_t tiles[3], rows, points, pieces;
    double error_gain;
};

/* Sets the counts from the rest. */
void count_grid(struct grid *grid);

/* The window's pixel that a cell reads through a tap, on one axis. */
static inline int64_t pixel_of(const struct grid *grid, int a, int64_t cell, int64_t tap) {
    return grid->bands[a]->offset + cell * grid->axes[a].cell_step + tap * grid->axes[a].tap_step;
}

/* Where the band's first pixel lies in a stage of the window. */
static inline int64_t band_origin(const struct grid *grid, const int64_t strides[DIMS]) {
    return grid->bands[0]->offset * strides[DIM_D] + grid->bands[1]->offset * strides[DIM_H] +
           grid->bands[2]->offset * strides[DIM_W];
}

/* The input of each point's product. Without a transform it is the window itself. */
struct operand {
    float *data;
    int64_t strides[DIMS]; /* between slots */
    int64_t point;
};

/* The floats between points: off a power of two, or all would share cache sets. */
static inline int64_t point_stride(int64_t floats) {
    return round_up(floats, 16) | 16;
}

static inline int64_t point_row(int64_t channels) {
    return pixel_row(round_up(channels, machine.costs.lanes));
}

struct operand lay_out_operand(const struct grid *grid, float *room);
void spread_input(const struct grid *grid, const struct operand *operand);

/* Some of a grid's tiles, in all of its images. */
struct tile_box {
    int64_t first[3], count[3];
};

static inline struct tile_box all_tiles(const struct grid *grid) {
    return (struct tile_box){.count = {grid->tiles[0], grid->tiles[1], grid->tiles[2]}};
}

/* The offset of each of those rows in an operand, and in a stage of the cells. They return the end of the list. */
int64_t *index_rows(const struct grid *grid, const struct tile_box *box, const struct operand *operand,
                    int64_t *offsets);
int64_t *index_cells(const struct grid *grid, const struct tile_box *box, const struct stage *cells, int64_t *offsets);

/* The offset of each term of a row. Terms go by groups of channels, then by piece, then by channel, so that a product
 * uses each cache line of the operand up at once. */
void index_terms(const struct grid *grid, const struct operand *operand, int64_t channels, int64_t *offsets);

/* [point][row][column], with rows of `row` floats. */
struct products {
    float *data;
    int64_t row, point;
};

/* Between products and a stage of whole tiles of cells: COMBINE writes the cells, with the bias, and EVALUATE reads
 * them. */
void transform_cells(const struct grid *grid, enum transform_kind kind, const struct products *products,
                     const struct stage *cells, int64_t columns, const float *bias);

#endif
