/* The weight gradient from the folded dy: dweight[j][phase][channel] = sum over i of folded[i + j][phase][channel] *
 * x[i]. That is Winograd's algorithm with the taps and the outputs swapped: spread the folded dy, evaluate x, multiply
 * with the sum running over a box's tiles, and combine the points into taps. */
#include "plugin/ops/conv/backward.h"
#include "plugin/ops/conv/fold.h"
#include "plugin/ops/conv/phase.h"
#include "plugin/ops/conv/points.h"

#include <string.h>

/* In floats: a panel of x's points, and the products of one strip of rows, share the second-level cache. */
enum { PANEL_FLOATS = 128 << 10, STRIP_FLOATS = 48 << 10, FOLDED_FLOATS = 512 << 10, FOLDED_CHANNELS = 256 };

static struct product_shape shape_of(const struct phase_axis *axes, int64_t channels) {
    const int64_t columns = round_up(channels, gemm_kernels()->lanes);
    return band_product((const struct band *[]){axes[0].bands, axes[1].bands, axes[2].bands}, 1,
                        (struct columns){columns, columns});
}

static int64_t strip_rows(const struct product_shape *shape) {
    return max64(STRIP_FLOATS / (shape->points * shape->panel) / 16 * 16, 16);
}

bool fold_weight_plan(const struct gradients *p, struct weight_plan *plan) {
    const struct geometry *g = &p->g;
    struct problem folded;
    struct phase_plan phase;
    if (g->batch == 0 || !fold_problem(p, &folded)) return false;
    folded.y = p->x;
    folded.weight.dtype = DTYPE_F32; /* words pair channels, and this sum runs over pixels */
    phase_choose(&folded, true, &phase);
    const int64_t phases = all_folded_phases(g), wanted = max64(FOLDED_CHANNELS / phases, phases <= 64 ? 16 : 1);
    const int64_t channels =
        min64(even_part(g->out_channels, wanted + wanted / 2, wanted < 16 ? 1 : 16), g->out_channels);
    if (phase.cycles > gather_cycles(g) || (double)kernel_volume(g) * (double)channels > 8192) return false;

    memcpy(plan->axes, phase.axes, sizeof plan->axes);
    plan->part[DIM_C] = channels;
    const struct product_shape shape = shape_of(plan->axes, plan->part[DIM_N]);
    const int64_t row = shape.pieces * round_up(phases * channels, 16) + 16;
    const int64_t rows = max64(min64(PANEL_FLOATS / (shape.points * shape.panel), 256), 32);
    plan->box[DIM_N] = shape_box(plan->axes, g->batch, clamp64(FOLDED_FLOATS / (shape.points * row), 1, rows));
    plan->boxes = ceil_div(g->batch, plan->box[DIM_N]);
    int64_t tiles = plan->pixels = plan->box[DIM_N], inputs = tiles;
    for (int a = 0; a < 3; a++) {
        const struct phase_axis *axis = &plan->axes[a];
        plan->part[DIM_D + a] = g->axes[a].kernel;
        plan->taps[a] = folded_phases(&g->axes[a]) * axis->bands->pieces * axis->bands->span;
        plan->box[DIM_D + a] = axis->box;
        plan->boxes *= ceil_div(axis->cells, axis->box);
        plan->pixels *= axis->box;
        tiles *= axis->box / axis->outputs;
        inputs *= axis->box + axis->bands->taps - 1;
    }
    int64_t *used = &plan->scratch_floats;
    plan->at_columns =
        take_floats(used, max64(inputs * (round_up(phases * channels, 16) + 16), channels * padded_row(plan->pixels)));
    plan->at_folded_points = take_floats(used, shape.points * (tiles * row + 16));
    plan->at_x_points = take_floats(used, shape.points * (tiles * gemm_kernels()->panel + 16));
    plan->at_products =
        take_floats(used, 2 * (max64(STRIP_FLOATS, shape.points * 16 * gemm_kernels()->panel) + shape.points * 16));
    return true;
}

/* Rows [first, first + count) of the products, which run over pieces, phases and output channels. */
struct strip {
    int64_t first, count, columns, panel;
};

/* Adds a strip's taps, [tap][row][column], to where they belong among the sums. */
static void add_strip(const struct geometry *g, const struct window *w, const struct strip *strip, const float *taps,
                      int64_t channels, struct stage sums) {
    struct runs runs = {.length = strip->columns, .to_strides[3] = sums.stride[DIM_C], .from_strides[3] = strip->panel};
    for (int64_t row = 0; row < strip->count; row += runs.counts[3]) {
        const int64_t channel = (strip->first + row) % channels;
        int64_t phase = (strip->first + row) % w->words / channels, piece = (strip->first + row) / w->words;
        runs.counts[3] = min64(channels - channel, strip->count - row);
        runs.from = taps + row * strip->panel;
        runs.to = sums.data + channel * sums.stride[DIM_C];
        for (int64_t a = 2, step = strip->count * strip->panel; a >= 0; step *= w->bands[a--]->span) {
            const struct band *band = w->bands[a];
            const int64_t phases = folded_phases(&g->axes[a]), stride = sums.stride[DIM_D + a];
            /* The band's padding comes before its first tap, and is dropped. */
            const int64_t j = (piece % band->pieces - band->pieces) * band->span + band->taps, skip = max64(-j, 0);
            runs.from += skip * step;
            runs.to += (phase % phases + (j + skip) * phases) * stride;
            runs.counts[a] = band->span - skip;
            runs.from_strides[a] = step;
            runs.to_strides[a] = phases * stride;
            phase /= phases;
            piece /= band->pieces;
        }
        elementwise_kernels()->add_runs(&runs);
    }
}

/* Returns the strip's taps. */
static const float *multiply_strip(const struct window *w, const struct points *folded, const struct points *x,
                                   const struct strip *strip, struct upcoming *later, float *room) {
    const int64_t points = w->bands[0]->points * w->bands[1]->points * w->bands[2]->points,
                  point = strip->count * strip->panel + 16;
    for (int64_t i = 0; i < points; i++) {
        const float *a = folded->data + i * folded->point + strip->first;
        struct upcoming next = {
            .start = (const char *)(i + 1 < points ? a + folded->point : folded->data + strip->first + strip->count),
            .run_bytes = strip->count * (int64_t)sizeof(float),
            .counts = {folded->rows, 1},
            .strides = {folded->row * (int64_t)sizeof(float)},
            .pace = 1024,
            .then = later};
        gemm_kernels()->multiply(&(struct product){.m = strip->count,
                                                   .n = strip->columns,
                                                   .k = folded->rows,
                                                   .a = a,
                                                   .a_row = 1,
                                                   .a_column = folded->row,
                                                   .b = x->data + i * x->point,
                                                   .b_row = x->row,
                                                   .panel = (int)x->row,
                                                   .depth = 256,
                                                   .c = room + i * point,
                                                   .c_row = strip->panel,
                                                   .upcoming = points > 1 ? &next : later});
    }
    if (points == 1) return room;
    struct transform t = {.kind = TRANSFORM_COMBINE,
                          .from = room,
                          .to = room + points * point,
                          .channels = strip->columns,
                          .tiles = strip->count,
                          .from_tile = strip->panel,
                          .to_tile = strip->panel};
    for (int64_t a = 2, from = point, to = strip->count * strip->panel; a >= 0;
         from *= w->bands[a]->points, to *= w->bands[a--]->span)
        t.axes[a] = (struct transform_axis){w->bands[a]->points, w->bands[a]->span, 0, w->bands[a]->points, from, to};
    winograd_kernels()->transform(&t);
    return t.to;
}

void fold_weight_add(const struct gradients *p, const struct weight_plan *plan, const struct box *input,
                     const struct sums *sums, struct upcoming *upcoming, float *scratch) {
    const struct geometry *g = &p->g;
    const int64_t channels = sums->box.count[DIM_C], inputs = sums->box.count[DIM_N];
    struct window w = {plan->axes,
                       {plan->axes[0].bands, plan->axes[1].bands, plan->axes[2].bands},
                       *input,
                       *input,
                       .words = all_folded_phases(g) * channels};
    for (int d = DIM_D; d < DIMS; d++) {
        w.cells.count[d] = round_up(w.cells.count[d], plan->axes[d - DIM_D].outputs);
        w.input.count[d] += w.bands[d - DIM_D]->taps - 1;
    }
    const struct box taps = folded_taps(g, sums->box.start[DIM_N] / g->in_channels, sums->box.start[DIM_C], channels);
    w.source = stage_by_pixel(scratch + plan->at_columns, &w.input, round_up(w.words, 16) | (g->rank > 1 ? 16 : 0));
    fold_load(g, &p->dy, &w.input, &taps, w.source);
    const struct product_shape shape = shape_of(plan->axes, inputs);
    struct points folded = lay_out_points(&w, shape.pieces, w.words, scratch + plan->at_folded_points);
    folded.row |= 16; /* the product walks down its columns */
    folded.point = folded.rows * folded.row + 16;
    if (!borrow_points(&w, &folded)) spread_input(&w, &folded);

    const struct points x = lay_out_points(&w, 1, shape.panel, scratch + plan->at_x_points);
    const struct stage cells =
        stage_by_pixel(shape.points > 1 ? scratch + plan->at_operand : x.data, &w.cells, shape.panel);
    struct box pixels = *input;
    struct stage to = sums->stage;
    for (int64_t column = 0; column < inputs; column += shape.panel, to.data += shape.panel) {
        pixels.start[DIM_C] = sums->box.start[DIM_N] + column;
        pixels.count[DIM_C] = min64(shape.panel, inputs - column);
        if (box_pixels(&pixels) < box_pixels(&w.cells) || pixels.count[DIM_C] < shape.panel)
            memset(cells.data, 0, box_pixels(&w.cells) * shape.panel * sizeof(float));
        stage_load(&cells, &p->x, &pixels);
        if (shape.points > 1) transform_cells(&w, TRANSFORM_EVALUATE, &x, &cells, shape.panel, NULL);
        const int64_t rows = shape.pieces * w.words, height = strip_rows(&shape);
        for (int64_t row = 0; row < rows; row += height) {
            const struct strip strip = {row, min64(height, rows - row),
                                        round_up(pixels.count[DIM_C], gemm_kernels()->lanes), shape.panel};
            add_strip(g, &w, &strip,
                      multiply_strip(&w, &folded, &x, &strip, column + shape.panel < inputs ? NULL : upcoming,
                                     scratch + plan->at_products),
                      channels, to);
        }
    }
}
