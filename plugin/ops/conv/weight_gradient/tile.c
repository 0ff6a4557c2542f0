/* One tile of a weight gradient. Its sums lie as [input channel][D][H][W][output channel]. */
#include "plugin/ops/conv/depthwise.h"
#include "plugin/ops/conv/transform/guard.h"
#include "plugin/ops/conv/weight_gradient/weight_gradient.h"

#include <string.h>

struct job {
    const struct problem *p;
    const struct weight_plan *plan;
    struct problem dy; /* with dy as its input, to load that as x is */
    float *partials;   /* [part][split] */
    int64_t slices;    /* of a part, in which its splits are added up */
};

struct tile {
    const struct job *job;
    const struct weight_plan *plan;
    float *scratch;
    int64_t group;
    struct sums sums;
    struct polyphase axes[3];
    struct band_shape shapes[3];
    bool has_products; /* The points hold sums. */

    /* The box at hand. */
    struct window window;
    struct grid grid;
    struct box dy_box;
    struct stage dy;
    struct upcoming *upcoming;
};

static int64_t *table_at(const struct tile *t, int64_t offset) {
    return (int64_t *)(t->scratch + offset);
}

static void locate_part(struct tile *t, int64_t number, float *values) {
    const struct weight_plan *plan = t->plan;
    const struct tiling *weights = &plan->weights;
    struct box *box = &t->sums.box;
    *box = (struct box){UNIT_STEPS};
    take_part(&number, weights->total[DIM_C], weights->size[DIM_C], &box->start[DIM_C], &box->count[DIM_C]);
    take_pixels(weights, &number, box);
    t->group = number;
    struct box room = *box;
    memcpy(room.count + DIM_D, weights->size + DIM_D, 3 * sizeof(int64_t));
    t->sums.stage = stage_by_pixel(values, &room, plan->row);
    if (plan->depthwise) t->sums.stage.stride[DIM_N] = 1;
    t->sums.values = values, t->sums.spare = t->scratch + plan->at_spare, t->sums.floats = plan->sums_floats;
}

static void store_part(const struct tile *t) {
    const struct view dweight = t->plan->depthwise ? t->job->p->weight : weight_of_group(t->job->p, t->group);
    store_sums(&dweight, &t->sums);
}

/* Sets the window, and the box of dy in whole tiles. */
static struct window locate_box(const struct tile *t, int64_t number, struct box *dy) {
    const struct geometry *g = &t->job->p->g;
    const struct box *part = &t->sums.box;
    struct window w = locate_window(g, t->axes, &t->plan->boxes, &number);
    w.input.start[DIM_C] = t->group * g->in_channels + part->start[DIM_N], w.input.count[DIM_C] = part->count[DIM_N];
    *dy = w.cells;
    dy->start[DIM_C] = t->plan->depthwise ? part->start[DIM_N] : t->group * g->out_channels + part->start[DIM_C];
    dy->count[DIM_C] = part->count[t->plan->depthwise ? DIM_N : DIM_C];
    for (int a = 0; a < 3; a++) {
        const int d = DIM_D + a;
        w.input.count[d] = pixels_read(&t->axes[a], &t->shapes[a], w.cells.count[d]);
        dy->start[d] = w.residues[a] + w.cells.start[d] * t->axes[a].spacing, dy->step[d] = t->axes[a].spacing;
        dy->count[d] = round_up(w.cells.count[d], cell_unit(&t->shapes[a]));
    }
    return w;
}

static void open_box(struct tile *t) {
    const struct weight_plan *plan = t->plan;
    t->grid = (struct grid){t->axes,
                            &t->window,
                            {t->axes[0].bands, t->axes[1].bands, t->axes[2].bands},
                            .shapes = {t->shapes, t->shapes + 1, t->shapes + 2}};
    count_grid(&t->grid);
    const bool guarded = t->grid.points > 1;
    t->window.peaks = guarded ? (int32_t *)(t->scratch + plan->at_peaks) : NULL;
    open_window(
        t->job->p, &t->window,
        (struct window_room){t->scratch + plan->at_source, pixel_row(t->window.input.count[DIM_C]), guarded, true});
    /* As in a window, vectors that run past a pixel's channels find those of the next. */
    const int64_t channels = t->dy_box.count[DIM_C];
    t->dy = stage_by_pixel(t->scratch + plan->at_dy, &t->dy_box, channels % machine.costs.lanes ? channels : plan->row);
    load_input(&t->job->dy, &t->dy_box, &t->dy, guarded ? (int32_t *)(t->scratch + plan->at_dy_peaks) : NULL);
}

/* Direct products are wrong only where a dy that is not finite meets a zero of padding. */
static bool spoils_padding(const struct tile *t) {
    const int64_t channels = t->dy_box.count[DIM_C], cells = box_pixels(&t->dy_box), row = t->dy.stride[DIM_W];
    return t->window.padded && !elementwise_kernels()->all_finite(t->dy.data, row == channels ? cells * row : channels,
                                                                  row == channels ? 1 : cells, row);
}

/* By the definition, a tap at a time, each on the suspects for which it reads no padding. */
static void add_exactly(const struct tile *t, const struct suspects *suspects) {
    const int64_t inputs = t->window.input.count[DIM_C], outputs = t->dy_box.count[DIM_C], row = t->plan->row;
    int64_t *pixels = table_at(t, t->plan->at_exact), *cells = pixels + suspects->count,
            *channels = cells + suspects->count, *targets = channels + inputs, tap[3];
    float *dy = (float *)(targets + inputs);
    const int64_t *strides = t->sums.stage.stride, *taps = t->sums.box.count + DIM_D;
    for (int64_t c = 0; c < inputs; c++) channels[c] = c, targets[c] = c * strides[DIM_N];
    for (int64_t i = 0; i < taps[0] * taps[1] * taps[2]; i++) {
        tap[0] = i / taps[2] / taps[1], tap[1] = i / taps[2] % taps[1], tap[2] = i % taps[2];
        float *sums = t->sums.values + tap[0] * strides[DIM_D] + tap[1] * strides[DIM_H] + tap[2] * strides[DIM_W];
        const int64_t count = index_suspects(&t->grid, suspects, tap, &t->dy, pixels, cells);
        for (int64_t cell = 0; cell < count; cell++) {
            const float *x = t->window.source.data + pixels[cell], *from = t->dy.data + cells[cell];
            if (!t->plan->depthwise) memcpy(dy + cell * row, from, outputs * sizeof(float));
            for (int64_t c = 0; c < inputs && t->plan->depthwise; c++) sums[c] += x[c] * from[c];
        }
        if (t->plan->depthwise) continue;
        gemm_kernels()->multiply(&(struct product){.m = inputs,
                                                   .n = outputs,
                                                   .k = count,
                                                   .a = t->window.source.data,
                                                   .a_rows = channels,
                                                   .a_terms = pixels,
                                                   .b = dy,
                                                   .b_row = row,
                                                   .b_panel = gemm_kernels()->panel,
                                                   .c = sums,
                                                   .c_rows = targets,
                                                   .accumulate = true});
    }
}

static void add_stencils(struct tile *t) {
    struct stencil s = aim_stencil(t->axes, &t->window, (int64_t[3]){0}, &t->sums.stage, &t->dy);
    for (int64_t n = 0; n < t->dy_box.count[DIM_N];
         n++, s.x += t->window.source.stride[DIM_N], s.y += t->dy.stride[DIM_N])
        stencil_kernels()->correlate(&s);
}

static struct products products_of(const struct tile *t) {
    const int64_t terms = t->shapes[0].pieces * t->shapes[1].pieces * t->shapes[2].pieces * t->sums.box.count[DIM_N];
    return (struct products){t->scratch + t->plan->at_products, t->plan->row, point_stride(terms * t->plan->row)};
}

/* Where each term's row goes: among the points, or in direct products among the sums. */
static void index_targets(const struct tile *t, bool direct) {
    int64_t *targets = table_at(t, t->plan->at_targets), term = 0;
    const int64_t inputs = t->sums.box.count[DIM_N],
                  pieces = t->shapes[0].pieces * t->shapes[1].pieces * t->shapes[2].pieces;
    for (int64_t first = 0; first < inputs; first += TERM_GROUP)
        for (int64_t piece = 0; piece < pieces; piece++)
            for (int64_t c = first; c < min64(first + TERM_GROUP, inputs); c++, term++)
                targets[term] = (direct ? c * pieces + piece : term) * t->plan->row;
}

/* The tiles that are `skipped`, if any, are left out. */
static void add_products(struct tile *t, const bool *skipped) {
    const struct weight_plan *plan = t->plan;
    const struct grid *grid = &t->grid;
    const bool direct = grid->points == 1;
    const int64_t inputs = t->window.input.count[DIM_C], outputs = t->dy_box.count[DIM_C];
    const struct operand x = lay_out_operand(grid, t->scratch + plan->at_x_points);
    struct products dy = {t->dy.data, t->dy.stride[DIM_W], 0};
    if (!direct) {
        dy = (struct products){t->scratch + plan->at_dy_points, plan->row, point_stride(grid->rows * plan->row)};
        spread_input(grid, &x);
        transform_cells(grid, TRANSFORM_EVALUATE, &dy, &t->dy, outputs, NULL);
    }
    const struct tile_box all = all_tiles(grid);
    index_rows(grid, &all, &x, table_at(t, plan->at_rows));
    index_terms(grid, &x, inputs, table_at(t, plan->at_terms));
    const struct products sums = direct ? (struct products){t->sums.values, plan->row, 0} : products_of(t);
    /* With one piece the operand is a plain matrix, unless it is a window with gaps. */
    const int64_t *rows = table_at(t, plan->at_rows);
    const bool plain = grid->pieces == 1 && rows[grid->rows - 1] == (grid->rows - 1) * x.strides[DIM_W] &&
                       (!direct || stage_pixel_stride(&t->window.source, &t->window.input));
    for (int64_t first = 0, end; first < grid->rows; first = end + 1) {
        for (end = skipped ? first : grid->rows; end < grid->rows && !skipped[end];) end++;
        if (end == first) continue;
        gemm_kernels()->multiply(&(struct product){.m = inputs * grid->pieces,
                                                   .n = round_up(outputs, machine.costs.lanes),
                                                   .k = end - first,
                                                   .a = x.data + (plain ? rows[first] : 0),
                                                   .a_row = 1,
                                                   .a_column = plain ? x.strides[DIM_W] : 0,
                                                   .a_rows = table_at(t, plan->at_terms),
                                                   .a_terms = plain ? NULL : rows + first,
                                                   .b = dy.data + first * dy.row,
                                                   .b_row = dy.row,
                                                   .b_panel = even_panel(outputs),
                                                   .panel = (int)even_panel(outputs),
                                                   .c = sums.data,
                                                   .c_row = plan->row,
                                                   .c_rows = table_at(t, plan->at_targets),
                                                   .accumulate = direct || t->has_products,
                                                   .upcoming = t->upcoming,
                                                   .batch = grid->points,
                                                   .a_batch = x.point,
                                                   .b_batch = dy.point,
                                                   .c_batch = sums.point});
        t->has_products = !direct;
    }
}

static void add_box(struct tile *t) {
    open_box(t);
    struct suspects suspects = {(struct suspect *)(t->scratch + t->plan->at_suspects), 0};
    if (t->grid.points > 1) {
        bool *flags = (bool *)(t->scratch + t->plan->at_flags);
        const struct stage peaks = stage_by_pixel(t->scratch + t->plan->at_dy_peaks, &t->dy_box, 1);
        const int64_t count = find_suspect_tiles(&t->grid, &peaks, flags);
        for (int64_t tile = 0; count && tile < t->grid.rows; tile++)
            if (flags[tile]) add_suspects(&t->grid, tile, &suspects);
        if (count < t->grid.rows) add_products(t, count ? flags : NULL);
    } else if (spoils_padding(t)) {
        add_suspects(&t->grid, -1, &suspects);
    } else if (t->plan->depthwise) {
        add_stencils(t);
    } else {
        add_products(t, NULL);
    }
    if (suspects.count) add_exactly(t, &suspects);
}

/* Combines the points of one piece of some input channels, and adds the taps that the kernel has to the sums. */
static void add_piece(const struct tile *t, const float *points, int64_t piece, int64_t first, int64_t count) {
    const struct products products = products_of(t);
    struct transform combine = {TRANSFORM_COMBINE,      .from = points,
                                .to = t->sums.spare,    .channels = t->sums.box.count[DIM_C],
                                .tiles = count,         .from_tile = products.row,
                                .to_tile = products.row};
    struct runs runs = {t->sums.values + first * t->sums.stage.stride[DIM_N],
                        t->sums.spare,
                        combine.channels,
                        .counts[3] = count,
                        .to_strides[3] = t->sums.stage.stride[DIM_N],
                        .from_strides[3] = products.row};
    for (int64_t a = 2, from = products.point, to = count * products.row; a >= 0; a--) {
        const struct band_shape *shape = &t->shapes[a];
        const int64_t tap = first_tap_of(&t->axes[a], shape, piece % shape->pieces), step = t->axes[a].cell_step,
                      stride = t->sums.stage.stride[DIM_D + a];
        combine.axes[a] = (struct transform_axis){shape->inputs, shape->span, 0, from, to};
        runs.counts[a] = clamp64(ceil_div(t->sums.box.count[DIM_D + a] - tap, step), 0, shape->span);
        if (runs.counts[a] == 0) return;
        runs.to += tap * stride, runs.to_strides[a] = step * stride, runs.from_strides[a] = to;
        piece /= shape->pieces, from *= shape->points, to *= shape->span;
    }
    transform_kernels()->run(&combine);
    elementwise_kernels()->add_runs(&runs);
}

static void add_points(const struct tile *t) {
    const int64_t inputs = t->sums.box.count[DIM_N],
                  pieces = t->shapes[0].pieces * t->shapes[1].pieces * t->shapes[2].pieces;
    const float *points = products_of(t).data;
    for (int64_t first = 0; first < inputs; first += TERM_GROUP) {
        const int64_t count = min64(TERM_GROUP, inputs - first);
        for (int64_t piece = 0; piece < pieces; piece++, points += count * t->plan->row)
            add_piece(t, points, piece, first, count);
    }
}

static void sum_split(void *closure, int64_t number, void *scratch) {
    const struct job *job = closure;
    const struct weight_plan *plan = job->plan;
    const int64_t parts = plan->outline.tiles / plan->splits, part = number % parts, split = number / parts;
    struct tile t = {job, plan, .scratch = scratch};
    locate_part(&t, part,
                plan->splits > 1 ? job->partials + (part * plan->splits + split) * plan->sums_floats
                                 : t.scratch + plan->at_sums);
    /* A last part that is short is computed whole, and its further taps are never stored. */
    cut_part(&job->p->g, plan, t.sums.box.start + DIM_D, t.axes, t.shapes);
    memset(t.sums.values, 0, t.sums.floats * sizeof(float));
    if (!plan->depthwise) index_targets(&t, t.shapes[0].points * t.shapes[1].points * t.shapes[2].points == 1);

    const int64_t boxes = job->p->g.batch ? tiling_count(&plan->boxes) : 0, end = boxes * (split + 1) / plan->splits;
    for (int64_t box = boxes * split / plan->splits; box < end; box++) {
        t.window = locate_box(&t, box, &t.dy_box);
        if (box_pixels(&t.window.cells) == 0) continue;
        struct upcoming upcoming[2];
        t.upcoming = box + 1 < end ? upcoming : NULL;
        if (t.upcoming) {
            struct box dy;
            upcoming[0] = input_memory(job->p, locate_box(&t, box + 1, &dy).input);
            upcoming[1] = input_memory(&job->dy, dy), upcoming[0].then = &upcoming[1];
        }
        add_box(&t);
    }
    if (t.has_products) add_points(&t);
    if (plan->splits == 1) store_part(&t);
}

/* Of a few input channels of a part. */
static void add_splits(void *closure, int64_t number, void *scratch) {
    const struct job *job = closure;
    const struct weight_plan *plan = job->plan;
    const int64_t part = number / job->slices, first = number % job->slices * TERM_GROUP;
    struct tile t = {job, plan, .scratch = scratch};
    locate_part(&t, part, job->partials + part * plan->splits * plan->sums_floats);
    struct sums *sums = &t.sums;
    if (job->slices > 1) {
        sums->box.start[DIM_N] += first, sums->box.count[DIM_N] = min64(TERM_GROUP, sums->box.count[DIM_N] - first);
        if (sums->box.count[DIM_N] <= 0) return;
        sums->values = sums->stage.data += first * sums->stage.stride[DIM_N];
        sums->floats = sums->box.count[DIM_N] * sums->stage.stride[DIM_N];
    }
    elementwise_kernels()->add_runs(&(struct runs){sums->values, sums->values + plan->sums_floats, sums->floats,
                                                   .counts = {1, 1, 1, plan->splits - 1},
                                                   .from_strides[3] = plan->sums_floats});
    store_part(&t);
}

void weight_gradient_run(struct call *call, const struct problem *given, const struct weight_plan *plan) {
    struct problem room;
    const struct problem *p = widest_problem(given, &room);
    struct job job = {p,
                      plan,
                      {.g = adjoint(p->g), .x = p->y},
                      (float *)call->shared,
                      plan->depthwise ? 1 : ceil_div(plan->weights.size[DIM_N], TERM_GROUP)};
    job.dy.g.padding_mode = PAD_ZEROS;
    call_parallel(call, plan->outline.tiles, sum_split, &job);
    if (plan->splits > 1) call_parallel(call, plan->outline.tiles / plan->splits * job.slices, add_splits, &job);
}
