#include "plugin/ops/conv/transform/points.h"

#include <math.h>

struct band_shape shape_band(const struct polyphase *axis, struct axis_form form, int64_t taps) {
    const int64_t folds = clamp64(taps, 1, axis->cell_step), run = form.inputs > 1 ? ceil_div(taps, folds) : 0;
    if (run < 2) return (struct band_shape){1, 1, 1, 1, taps, 1, 1, max64(taps - 1, 0)};
    const int64_t pieces = ceil_div(run, form.span);
    const int span = (int)ceil_div(run, pieces), inputs = is_fft(form.inputs) ? form.inputs : form.outputs + span - 1;
    const int64_t reach = folds - 1 + axis->cell_step * ((pieces - 1) * span + inputs - form.outputs);
    return (struct band_shape){inputs, transform_points(inputs), form.outputs, span, folds * pieces,
                               pieces, axis->tap_step,           reach};
}

/* Grows the box where that saves most of its window. A short line costs a few more pixels, and in a channels-first
 * image the rest of its cache lines. */
struct tiling shape_box(const struct problem *p, const struct polyphase axes[3],
                        const struct band_shape *const shapes[3], double wanted) {
    struct tiling tiling = tiling_of_cells(axes, p->g.batch);
    double halos[3], rows = (double)shapes[2]->interleave;
    int64_t units[3] = {1, 1, 1}, all[3];
    for (int a = 0; a < 3; a++) {
        const int64_t unit = tiling.unit[DIM_D + a] = cell_unit(shapes[a]);
        const double line = view_is_channels_last(&p->x) && view_is_channels_last(&p->y) ? 6 : 32,
                     step = (double)(unit * axes[a].cell_step);
        halos[a] = fmax(((double)pixels_read(&axes[a], shapes[a], unit) + (a == 2 ? line : 0)) / step - 1, 0.01);
        all[a] = ceil_div(axes[a].cells, unit);
    }
    for (;;) {
        int best = -1;
        for (int a = 0; a < 3; a++)
            if (units[a] < all[a] && (best < 0 || halos[a] * (double)units[best] >= halos[best] * (double)units[a]))
                best = a;
        if (best < 0) break;
        const int64_t now = units[best];
        const double fitting = (double)now * wanted / rows;
        const bool whole = all[best] <= 2 * now && (double)all[best] <= 1.25 * fitting;
        units[best] = whole ? all[best] : clamp64((int64_t)fmin(fitting + 0.5, (double)(2 * now)), now, all[best]);
        rows *= (double)units[best] / (double)now;
        if (units[best] == now) break;
    }
    rows = 1;
    for (int a = 0; a < 3; a++) {
        const int64_t unit = tiling.unit[DIM_D + a];
        tiling.size[DIM_D + a] = even_part(axes[a].cells, (units[a] + units[a] / 6) * unit, unit);
        rows *= (double)count_tiles(shapes[a], tiling.size[DIM_D + a]);
    }
    tiling.size[DIM_N] = even_part(p->g.batch, (int64_t)(wanted / rows + 0.4), 1);
    return tiling;
}

void count_grid(struct grid *grid) {
    grid->rows = grid->window->cells.count[DIM_N];
    grid->points = grid->pieces = 1, grid->error_gain = 1;
    for (int a = 0; a < 3; a++) {
        const struct band_shape *shape = grid->shapes[a];
        grid->rows *= grid->tiles[a] = count_tiles(shape, grid->window->cells.count[DIM_D + a]);
        grid->points *= shape->points;
        grid->pieces *= shape->pieces;
        grid->error_gain *= transform_error_gain(shape->inputs, shape->span);
    }
}

static int64_t slots_of(const struct grid *grid, int a) {
    return count_slots(&grid->axes[a], grid->shapes[a], grid->window->cells.count[DIM_D + a]);
}

struct operand lay_out_operand(const struct grid *grid, float *room) {
    const struct window *w = grid->window;
    struct operand operand = {room, .strides[DIM_C] = 1};
    if (grid->points == 1) {
        for (int d = 0; d < DIMS; d++) operand.strides[d] = w->source.stride[d];
        operand.data = w->source.data + band_origin(grid, w->source.stride);
        return operand;
    }
    int64_t step = point_row(w->input.count[DIM_C]);
    for (int a = 2; a >= 0; step *= slots_of(grid, a--)) operand.strides[DIM_D + a] = step;
    operand.strides[DIM_N] = step;
    operand.point = point_stride(step * w->cells.count[DIM_N]);
    return operand;
}

/* The first pixel that a slot's transform reads, from the band's first. */
static int64_t pixel_of_slot(const struct grid *grid, int a, int64_t slot) {
    const struct polyphase *axis = &grid->axes[a];
    const struct band_shape *shape = grid->shapes[a];
    if (shape->points == 1) return slot;
    if (shape->pieces == 1) return first_cell_of(shape, slot) * axis->cell_step;
    return first_cell_of(shape, slot / shape->pieces) * axis->cell_step +
           first_tap_of(axis, shape, slot % shape->pieces) * axis->tap_step;
}

void spread_input(const struct grid *grid, const struct operand *operand) {
    const struct window *w = grid->window;
    const int64_t *from = w->source.stride, *to = operand->strides;
    struct transform t = {.kind = TRANSFORM_SPREAD, .channels = w->input.count[DIM_C]};
    for (int64_t a = 2, step = operand->point; a >= 0; step *= grid->shapes[a--]->points) {
        const struct band_shape *shape = grid->shapes[a];
        const int64_t pixels = shape->points > 1 ? grid->axes[a].cell_step * shape->interleave : 1;
        t.axes[a] = (struct transform_axis){shape->inputs, shape->outputs, 0, pixels * from[DIM_D + a], step};
    }
    /* Each line of tiles goes as one run for each piece and each residue of its cells. */
    const struct band_shape *across = grid->shapes[2];
    const int64_t slots[] = {slots_of(grid, 0), slots_of(grid, 1), slots_of(grid, 2)},
                  runs = across->points > 1 ? across->pieces * across->interleave : 1;
    t.from_tile = across->outputs * t.axes[2].from_step, t.to_tile = runs * to[DIM_W];
    const float *origin = w->source.data + band_origin(grid, from);
    for (int64_t n = 0; n < w->cells.count[DIM_N]; n++) {
        for (int64_t d = 0; d < slots[0]; d++) {
            for (int64_t h = 0; h < slots[1]; h++) {
                const float *line = origin + n * from[DIM_N] + pixel_of_slot(grid, 0, d) * from[DIM_D] +
                                    pixel_of_slot(grid, 1, h) * from[DIM_H];
                for (int64_t run = 0; run < min64(runs, slots[2]); run++) {
                    t.tiles = runs == 1 ? slots[2] : ceil_div(slots[2] - run, runs);
                    t.from = line + pixel_of_slot(grid, 2, run) * from[DIM_W];
                    t.to = operand->data + n * to[DIM_N] + d * to[DIM_D] + h * to[DIM_H] + run * to[DIM_W];
                    transform_kernels()->run(&t);
                }
            }
        }
    }
}

static int64_t *index_tiles(const struct grid *grid, const struct tile_box *box, const int64_t steps[DIMS],
                            int64_t *offsets) {
    const int64_t width = box->count[2], step = steps[DIM_W];
    for (int64_t n = 0; n < grid->window->cells.count[DIM_N]; n++) {
        for (int64_t d = box->first[0]; d < box->first[0] + box->count[0]; d++) {
            for (int64_t h = box->first[1]; h < box->first[1] + box->count[1]; h++) {
                int64_t at = n * steps[DIM_N] + d * steps[DIM_D] + h * steps[DIM_H] + box->first[2] * step;
                for (const int64_t *end = offsets + width; offsets < end; at += step) *offsets++ = at;
            }
        }
    }
    return offsets;
}

int64_t *index_rows(const struct grid *grid, const struct tile_box *box, const struct operand *operand,
                    int64_t *offsets) {
    int64_t steps[DIMS] = {operand->strides[DIM_N]};
    for (int a = 0; a < 3; a++)
        steps[DIM_D + a] = operand->strides[DIM_D + a] *
                           (grid->shapes[a]->points > 1 ? grid->shapes[a]->pieces : grid->axes[a].cell_step);
    return index_tiles(grid, box, steps, offsets);
}

int64_t *index_cells(const struct grid *grid, const struct tile_box *box, const struct stage *cells, int64_t *offsets) {
    return index_tiles(grid, box, cells->stride, offsets);
}

void index_terms(const struct grid *grid, const struct operand *operand, int64_t channels, int64_t *offsets) {
    int64_t steps[3];
    for (int a = 0; a < 3; a++)
        steps[a] = operand->strides[DIM_D + a] * (grid->shapes[a]->points > 1 ? 1 : grid->axes[a].tap_step);
    for (int64_t first = 0; first < channels; first += TERM_GROUP) {
        const int64_t count = min64(TERM_GROUP, channels - first);
        for (int64_t d = 0; d < grid->shapes[0]->pieces; d++) {
            for (int64_t h = 0; h < grid->shapes[1]->pieces; h++) {
                for (int64_t w = 0; w < grid->shapes[2]->pieces; w++, offsets += count) {
                    const int64_t at = first + d * steps[0] + h * steps[1] + w * steps[2];
                    for (int64_t c = 0; c < count; c++) offsets[c] = at + c;
                }
            }
        }
    }
}

void transform_cells(const struct grid *grid, enum transform_kind kind, const struct products *products,
                     const struct stage *cells, int64_t columns, const float *bias) {
    const bool to_cells = kind == TRANSFORM_COMBINE;
    const struct band_shape *const *shapes = grid->shapes;
    const int64_t runs = shapes[2]->interleave, advance = cell_unit(shapes[2]) * cells->stride[DIM_W];
    struct transform t = {.kind = kind,
                          .channels = columns,
                          .from_tile = to_cells ? runs * products->row : advance,
                          .to_tile = to_cells ? advance : runs * products->row,
                          .bias = bias};
    for (int64_t a = 2, point = products->point; a >= 0; point *= shapes[a--]->points) {
        const int64_t cell = shapes[a]->interleave * cells->stride[DIM_D + a];
        t.axes[a] = (struct transform_axis){shapes[a]->inputs, shapes[a]->outputs, shapes[a]->outputs,
                                            to_cells ? point : cell, to_cells ? cell : point};
    }
    float *rows = products->data;
    for (int64_t n = 0; n < grid->window->cells.count[DIM_N]; n++) {
        for (int64_t d = 0; d < grid->tiles[0]; d++) {
            for (int64_t h = 0; h < grid->tiles[1]; h++, rows += grid->tiles[2] * products->row) {
                float *line = cells->data + n * cells->stride[DIM_N] + d * shapes[0]->outputs * cells->stride[DIM_D] +
                              h * shapes[1]->outputs * cells->stride[DIM_H];
                for (int64_t run = 0; run < min64(runs, grid->tiles[2]); run++) {
                    float *row = rows + run * products->row, *corner = line + run * cells->stride[DIM_W];
                    t.tiles = runs == 1 ? grid->tiles[2] : ceil_div(grid->tiles[2] - run, runs);
                    t.from = to_cells ? row : corner, t.to = to_cells ? corner : row;
                    transform_kernels()->run(&t);
                }
            }
        }
    }
}
