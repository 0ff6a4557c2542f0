/* The scatter algorithm's products by Winograd's method down the rows, with vectors along them.
 *
 * product[cell][phase] = sum over j < taps of x[first_cell + cell - j] * w[phase + j * stride], where cells and phases
 * are those of H. Input channels go a few at a time, so that their points stay in cache. */
#include "plugin/kernels/winograd.h"
#include "plugin/ops/conv/col2im/tile.h"

#include <string.h>

static struct transform along_rows(enum transform_kind kind, struct transform_axis axis) {
    const struct transform_axis unit = {1, 1, 0, 1, 0, 0};
    return (struct transform){.kind = kind, .axes = {unit, unit, axis}};
}

void winograd_rows_load_weights(const struct scatter_tile *t) {
    const struct winograd_rows *rows = &t->plan->rows;
    const struct axis *h = &t->p->g.axes[1];
    const int64_t inputs = t->taps.count[DIM_N], row = t->weights.stride[DIM_N], tap = SCATTER_CHUNK * row;
    float *taps = t->scratch + t->plan->at_points;
    /* What only fills out the last tap's phases, or a vector, stays zero. */
    memset(taps, 0, rows->taps * tap * sizeof(float));
    struct transform evaluate = along_rows(
        TRANSFORM_EVALUATE, (struct transform_axis){rows->points, rows->taps, 0, rows->taps, tap, inputs * row});
    evaluate.from = taps, evaluate.tiles = 1;
    for (int64_t first = 0; first < inputs; first += SCATTER_CHUNK) {
        struct box part = t->taps;
        struct stage stage = t->weights;
        part.start[DIM_N] += first;
        part.count[DIM_N] = min64(SCATTER_CHUNK, inputs - first);
        for (int j = 0; j < rows->taps; j++, part.start[DIM_H] += h->stride) {
            part.count[DIM_H] = min64(h->stride, h->kernel - part.start[DIM_H]);
            stage.data = taps + (rows->taps - 1 - j) * tap;
            stage_load(&stage, &t->p->weight, &part);
        }
        evaluate.to = t->weights.data + first * row;
        evaluate.channels = part.count[DIM_N] * row;
        winograd_kernels()->transform(&evaluate);
    }
}

/* The row of x that a cell reads with its last tap. */
static int64_t first_row(const struct scatter_tile *t, int64_t cell) {
    return t->plan->rows.first_cell + cell - (t->plan->rows.taps - 1);
}

/* What some cells read of x, in the chunk of channels that starts at `first`. */
static struct box rows_of_x(const struct scatter_tile *t, const struct box *cells, int64_t first) {
    struct box box = *cells;
    box.start[DIM_C] += first;
    box.count[DIM_C] = min64(SCATTER_CHUNK, cells->count[DIM_C] - first);
    box.count[DIM_H] += t->plan->rows.taps - 1;
    clip_cells(first_row(t, cells->start[DIM_H]), 1, t->p->g.axes[1].in, &box.start[DIM_H], &box.count[DIM_H]);
    return box;
}

/* The input as strips: lines along W, each a Winograd tile high. */
static struct box strips_of(const struct scatter_tile *t) {
    struct box strips = t->input;
    strips.count[DIM_H] /= t->plan->rows.outputs;
    return strips;
}

/* Lays the points out as [point][channel][strip][W], with channels `plane` apart. */
static void spread_chunk(const struct scatter_tile *t, const struct box *box, int64_t plane) {
    const struct winograd_rows *rows = &t->plan->rows;
    struct stage source = stage_by_channel(t->scratch + t->plan->at_input, box, padded_row(box_pixels(box)));
    if (winograd_rows_read_in_place(t->p)) source = stage_in_place(&t->p->x, box);
    else stage_load(&source, &t->p->x, box);

    const struct box strips = strips_of(t);
    const int64_t width = box->count[DIM_W], row = source.stride[DIM_H];
    struct transform spread =
        along_rows(TRANSFORM_SPREAD,
                   (struct transform_axis){rows->points, rows->taps, 0, 0, row, scatter_point(SCATTER_CHUNK, plane)});
    struct transform_axis *axis = &spread.axes[2];
    spread.channels = width, spread.tiles = box->count[DIM_C];
    spread.from_tile = source.stride[DIM_C], spread.to_tile = plane;
    source.stride[DIM_H] = 0;
    for (int64_t strip = 0; strip < box_pixels(&strips) / width; strip++) {
        const int64_t top =
            first_row(t, strips.start[DIM_H] + strip % strips.count[DIM_H] * rows->outputs) - box->start[DIM_H];
        axis->first = (int)max64(-top, 0);
        axis->end = (int)min64(box->count[DIM_H] - top, rows->points);
        spread.from = stage_line(&source, &strips, strip) + max64(top, 0) * row;
        spread.to = t->scratch + t->plan->at_points + strip * width;
        winograd_kernels()->transform(&spread);
    }
}

static struct stage combine_products(const struct scatter_tile *t, int64_t plane) {
    const struct winograd_rows *rows = &t->plan->rows;
    const struct box strips = strips_of(t);
    const int64_t width = strips.count[DIM_W];
    struct box room = t->input;
    room.count[DIM_W] = round_up(width, gemm_kernels()->lanes);
    const struct stage products =
        stage_by_channel(t->scratch + t->plan->at_combined, &room, padded_row(box_pixels(&room)));
    struct transform combine = along_rows(
        TRANSFORM_COMBINE, (struct transform_axis){rows->points, rows->outputs, 0, rows->points,
                                                   scatter_point(tile_columns(t), plane), room.count[DIM_W]});
    combine.channels = width, combine.tiles = tile_columns(t);
    combine.from_tile = plane, combine.to_tile = products.stride[DIM_C];
    for (int64_t strip = 0; strip < box_pixels(&strips) / width; strip++) {
        combine.from = t->scratch + t->plan->at_products + strip * width;
        combine.to = products.data + strip * rows->outputs * room.count[DIM_W];
        winograd_kernels()->transform(&combine);
    }
    return products;
}

struct stage winograd_rows_multiply(const struct scatter_tile *t, const struct box *next) {
    const int64_t inputs = t->input.count[DIM_C], pixels = box_pixels(&t->input) / t->plan->rows.outputs;
    /* A strip is written in whole vectors, over the start of the next. */
    const int64_t plane = padded_row(pixels + 15), row = t->weights.stride[DIM_N];
    const int64_t panel = even_panel(pixels);
    for (int64_t first = 0; first < inputs; first += SCATTER_CHUNK) {
        const struct box box = rows_of_x(t, &t->input, first);
        spread_chunk(t, &box, plane);

        const bool last = first + SCATTER_CHUNK >= inputs;
        struct upcoming upcoming = {0};
        if (!last || next) {
            const struct box ahead = last ? rows_of_x(t, next, 0) : rows_of_x(t, &t->input, first + SCATTER_CHUNK);
            upcoming = box_memory(&t->p->x, &ahead);
        }
        for (int point = 0; point < t->plan->rows.points; point++)
            gemm_kernels()->multiply(&(struct product){
                .m = tile_columns(t),
                .n = pixels,
                .k = box.count[DIM_C],
                .a = t->weights.data + (point * inputs + first) * row,
                .a_row = 1,
                .a_column = row,
                .b = t->scratch + t->plan->at_points + point * scatter_point(SCATTER_CHUNK, plane),
                .b_row = plane,
                .b_panel = panel,
                .panel = (int)panel,
                .c = t->scratch + t->plan->at_products + point * scatter_point(tile_columns(t), plane),
                .c_row = plane,
                .accumulate = first > 0,
                .upcoming = &upcoming});
    }
    return combine_products(t, plane);
}
