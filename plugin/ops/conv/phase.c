/* One tile of the phase algorithm: load the input, spread it to points, multiply, combine, finish. */
#include "plugin/ops/conv/fold.h"
#include "plugin/ops/conv/phase_tile.h"

#include <stdatomic.h>
#include <string.h>

struct run {
    const struct problem *p;
    const struct phase_plan *plan;
    const float *pack;
    struct matmuls matmuls;
    bool prefetches;
    atomic_bool non_finite, out_of_memory;
};

/* At the start of a worker's scratch: whose input, and whose points, the rest of it holds. */
struct held {
    int64_t box;
    const struct band *bands[2];
};

static struct window locate_box(const struct problem *p, const struct phase_plan *plan, int64_t number) {
    const struct geometry *g = &p->g;
    const struct phase_axis *axes = plan->axes;
    const struct box all = {.count = {g->batch, 0, axes[0].cells, axes[1].cells, axes[2].cells}, UNIT_STEPS};
    const int64_t size[DIMS] = {plan->images, 0, axes[0].box, axes[1].box, axes[2].box};
    struct window w = {.axes = axes, .cells = box_part(&all, size, number / g->groups), .words = plan->words};
    frame_input(&w, g);
    w.input.start[DIM_C] = number % g->groups * g->in_channels;
    w.input.count[DIM_C] = g->in_channels;
    if (is_integer(p)) w.padding = (uint8_t)(p->integers.x_zero_point + (p->x.dtype == DTYPE_I8 ? 128.F : 0));
    return w;
}

static void load_input(const struct phase_tile *t) {
    const struct problem *p = t->p;
    const struct window *w = &t->window;
    const int64_t words = box_pixels(&w->input) * w->source.stride[DIM_W],
                  row = w->source.stride[DIM_W] * channels_per_word(t->plan);
    struct stage stage = stage_by_pixel(w->source.data, &w->input, row);
    stage.dtype = is_integer(p) ? p->x.dtype : t->plan->operand;
    if (stage.dtype == DTYPE_BF16 && row > p->g.in_channels) memset(stage.data, 0, words * sizeof(float));
    if (p->unfolded) {
        const struct box taps = folded_taps(p->unfolded, t->group, 0, p->unfolded->out_channels);
        fold_load(p->unfolded, &p->x, &w->input, &taps, stage);
    } else {
        stage_load(&stage, &p->x, &w->input);
    }
    if (stage.dtype == DTYPE_I8) elementwise_kernels()->make_unsigned(stage.data, words);
}

static struct upcoming input_memory(const struct problem *p, const struct phase_plan *plan, int64_t number) {
    const struct window w = locate_box(p, plan, number);
    if (!p->unfolded) return box_memory(&p->x, &w.input);
    const struct box taps = folded_taps(p->unfolded, number % p->g.groups, 0, p->unfolded->out_channels);
    return gathered_memory(p->unfolded, &p->x, &w.input, &taps);
}

/* The outputs that a tile's cells hold, and where they lie among its sums. */
static struct sums locate_sums(const struct phase_tile *t) {
    const struct geometry *g = &t->p->g;
    const struct box *cells = &t->window.cells;
    struct sums sums = {*cells, t->sums, t->sums.data, t->scratch + t->plan->at_spare,
                        box_pixels(cells) * t->columns.cell};
    sums.box.start[DIM_C] += t->group * g->out_channels;
    for (int a = 0; a < 3; a++) {
        const int d = DIM_D + a;
        const int64_t s = g->axes[a].stride,
                      first = cells->start[d] * s + (a < 2 ? t->phases[a] : 0) - t->plan->axes[a].shift;
        sums.box.step[d] = a < 2 ? s : 1;
        sums.box.count[d] *= a < 2 ? 1 : s;
        const int64_t skip =
            clip_cells(first, sums.box.step[d], g->axes[a].out, &sums.box.start[d], &sums.box.count[d]);
        if (a < 2) sums.stage.data += skip * sums.stage.stride[d];
        else sums.stage.skip = skip;
    }
    sums.stage.period = g->axes[2].stride;
    sums.stage.phase_stride = t->columns.phase_stride;
    return sums;
}

/* Lays a value for each of the tile's channels out as the columns of one cell. */
static void spread_table(const struct phase_tile *t, const float *table, float *cell) {
    const struct box *cells = &t->window.cells;
    memset(cell, 0, t->columns.cell * sizeof(float));
    for (int64_t phase = 0; table && phase < t->p->g.axes[2].stride; phase++)
        memcpy(cell + phase * t->columns.phase_stride, table + t->group * t->p->g.out_channels + cells->start[DIM_C],
               cells->count[DIM_C] * sizeof(float));
}

/* The sums from one column on. */
static struct stage sums_from(const struct phase_tile *t, int64_t column) {
    struct stage sums = t->sums;
    sums.data +=
        t->in_y ? column / t->columns.phase_stride * t->p->y.stride[DIM_W] + column % t->columns.phase_stride : column;
    return sums;
}

/* A product for each line of cells, since those of y do not follow each other. */
static void multiply_lines(const struct phase_tile *t, struct product product, const struct stage *sums) {
    const struct box *cells = &t->window.cells;
    product.m = cells->count[DIM_W];
    product.c_row = sums->stride[DIM_W];
    for (int64_t line = 0; line < box_pixels(cells) / product.m; line++, product.a += product.m * product.a_row) {
        product.c = stage_line(sums, cells, line);
        gemm_kernels()->multiply(&product);
    }
}

/* `product` has A and B of the first point, and its columns start at `first`. Returns false if a transform may
 * have given a sum that is not finite. */
static bool multiply_panels(const struct phase_tile *t, const struct product_shape *shape, const struct points *points,
                            struct product product, int64_t first) {
    const struct points products = lay_out_points(&t->window, 1, shape->panel, t->scratch + t->plan->at_products);
    const int64_t end = first + (t->in_y ? t->window.bands[2]->phases * t->columns.phase_stride : shape->columns);
    bool finite = true;
    product.c_row = products.row;
    for (int64_t column = first; column < end; column += shape->panel) {
        const struct stage sums = sums_from(t, column);
        product.n = min64(shape->panel, end - column);
        product.bias = shape->points > 1 ? NULL : t->bias + column;
        for (int64_t i = 0; i < shape->points; i++, product.b += product.b_panel) {
            product.a = points->data + i * points->point;
            product.c = products.data + i * products.point;
            if (shape->points > 1) gemm_kernels()->multiply(&product);
            else multiply_lines(t, product, &sums);
        }
        if (shape->points > 1)
            finite &= transform_cells(&t->window, TRANSFORM_COMBINE, &products, &sums, product.n, t->bias + column);
    }
    return finite;
}

static void multiply_directly(struct run *run, const struct phase_tile *t, struct product product) {
    const struct window *w = &t->window;
    const struct matmul *matmul =
        run->matmuls.of[w->bands[0] - w->axes[0].bands][w->bands[1] - w->axes[1].bands][w->bands[2] - w->axes[2].bands]
                       [w->cells.count[DIM_C] < t->plan->block];
    /* One more row, of padding alone, gives what the zero point adds to each sum. */
    if (w->padding) memset((float *)product.a + product.m++ * product.k, w->padding, product.k * sizeof(float));
    if (!matmul) gemm_kernels()->multiply(&product);
    else if (!matmul_run(matmul, &(struct matmul_operands){product.m, product.a, product.b, product.bias, product.c,
                                                           t->scratch + t->plan->at_matmul}))
        run->out_of_memory = true;
}

/* Whether the tile can write y itself: nothing is cropped, and each panel's columns are contiguous there. */
static bool fits_in_y(struct phase_tile *t, const struct sums *sums) {
    const struct problem *p = t->p;
    struct window *w = &t->window;
    const int64_t channels = w->cells.count[DIM_C], stride = p->g.axes[2].stride;
    if (!sums_can_go_in_place(p) || uses_matmul(t->plan) || t->columns.phase_stride != channels ||
        box_pixels(&sums->box) != box_pixels(&w->cells) * stride)
        return false;
    for (w->bands[2] = w->axes[2].bands; w->bands[2] < w->axes[2].bands + w->axes[2].band_count; w->bands[2]++) {
        const struct product_shape shape = band_product(w->bands, stride, t->columns);
        if (w->bands[2]->phases > 1 && p->y.stride[DIM_W] != channels && channels % shape.panel != 0) return false;
        /* Transforms write whole vectors. */
        if (shape.points > 1 && t->columns.cell != stride * channels) return false;
        /* Short lines make poor products, which costs more than a copy unless the sums are short too. */
        if (shape.points == 1 && w->cells.count[DIM_W] < (shape.pieces * w->words > 128 ? 24 : 12)) return false;
    }
    return true;
}

static bool y_is_finite(const struct phase_tile *t, const struct box *box) {
    const struct stage y = stage_in_place(&t->p->y, box);
    const int64_t width = box->count[DIM_W], run = y.stride[DIM_W] == box->count[DIM_C] ? width : 1;
    for (int64_t line = 0; line < box_pixels(box) / width; line++)
        if (!elementwise_kernels()->all_finite(stage_line(&y, box, line), run * box->count[DIM_C], width / run,
                                               y.stride[DIM_W]))
            return false;
    return true;
}

static void rescale_sums(const struct phase_tile *t, const struct sums *sums) {
    float *scales = t->bias + t->columns.cell;
    spread_table(t, t->p->integers.scales, scales);
    elementwise_kernels()->rescale(&(struct rescale){sums->values, sums->floats / t->columns.cell, t->columns.cell,
                                                     t->window.padding ? sums->values + sums->floats : NULL,
                                                     t->p->y.dtype == DTYPE_I32 ? NULL : scales, t->bias, false});
}

/* Returns true if the sums need no check: they are finite, or only what the definition multiplies went into them. */
static bool multiply_bands(struct run *run, struct phase_tile *t, bool has_points, struct upcoming *upcoming) {
    const struct problem *p = t->p;
    const struct phase_plan *plan = t->plan;
    struct window *w = &t->window;
    const float *weights = run->pack + phase_pack_offset(p, plan, t->group, t->phases, w->cells.start[DIM_C]);
    float *room = t->scratch + plan->at_points;
    /* A narrow product runs past its last row, which only the end of the input allows. */
    const bool may_borrow = !uses_matmul(plan) || box_pixels(&w->cells) == box_pixels(&w->input);
    bool exact = true;
    for (int b = 0; b < plan->axes[2].band_count; b++) {
        w->bands[2] = &plan->axes[2].bands[b];
        const struct product_shape shape = band_product(w->bands, p->g.axes[2].stride, t->columns);
        struct points points = lay_out_points(w, shape.pieces, plan->words, room);
        room += shape.points * points.point + phase_spare_rows(plan) * points.row;
        const bool borrowed = may_borrow && borrow_points(w, &points);
        if (!borrowed && !has_points) spread_input(w, &points);
        /* One such sum sends a whole folded problem another way, so there the check must not depend on the box. */
        if (shape.points == 1) exact &= p->unfolded ? borrowed && !folding_pads(p->unfolded) : !reads_padding(w);
        const int64_t first = w->bands[2]->first_phase * t->columns.phase_stride, k = shape.pieces * plan->words;
        struct product product = {.m = points.rows,
                                  .n = shape.columns,
                                  .k = k,
                                  .a = points.data,
                                  .a_row = points.row,
                                  .a_column = 1,
                                  .b = weights,
                                  .b_row = shape.panel,
                                  .b_panel = k * shape.panel,
                                  .panel = (int)shape.panel,
                                  .upcoming = upcoming};
        weights += shape.panels * shape.panel * shape.points * k;
        product.depth = shape.points > 1 ? 128 : 256;
        if (shape.points > 1 || t->in_y) {
            exact &= multiply_panels(t, &shape, &points, product, first);
            continue;
        }
        product.bias = is_integer(p) ? NULL : t->bias + first;
        product.c = t->sums.data + first;
        product.c_row = t->columns.cell;
        multiply_directly(run, t, product);
    }
    return exact;
}

static void compute_tile(struct run *run, struct phase_tile *t, const struct sums *sums, bool has_points,
                         struct upcoming *upcoming) {
    const struct problem *p = t->p;
    if (fits_in_y(t, sums)) {
        struct phase_tile in_y = *t;
        in_y.in_y = true;
        in_y.sums = stage_in_place(&p->y, &sums->box);
        in_y.sums.stride[DIM_W] *= p->g.axes[2].stride;
        if (multiply_bands(run, &in_y, has_points, upcoming) || y_is_finite(t, &sums->box)) return;
    }
    const bool exact = multiply_bands(run, t, has_points, upcoming);
    if (is_integer(p)) {
        rescale_sums(t, sums);
    } else if (!exact && !elementwise_kernels()->all_finite(sums->values, sums->floats, 1, 0)) {
        if (p->unfolded) run->non_finite = true;
        else phase_redo(t, sums);
    }
    finish_tile(p, sums);
}

/* Blocks go fastest, as they share their points. But the phases of one band share those too, and in a channels-first y
 * they also share cache lines, which two workers should not. */
static void pick_phases_and_block(struct phase_tile *t, int64_t number) {
    const struct geometry *g = &t->p->g;
    const struct phase_plan *plan = t->plan;
    const int64_t phases = g->axes[0].stride * g->axes[1].stride;
    const bool phases_first = plan->axes[2].even && plan->axes[0].band_count == 1 && plan->axes[1].band_count == 1;
    int64_t block = phases_first ? number / phases : number;
    take_part(&block, g->out_channels, plan->block, &t->window.cells.start[DIM_C], &t->window.cells.count[DIM_C]);
    const int64_t phase = phases_first ? number % phases : block;
    t->phases[0] = phase / g->axes[1].stride;
    t->phases[1] = phase % g->axes[1].stride;
}

static void run_tile(void *job, int64_t number, void *scratch) {
    struct run *run = job;
    const struct problem *p = run->p;
    const struct phase_plan *plan = run->plan;
    const struct geometry *g = &p->g;
    const int64_t per_box = ceil_div(g->out_channels, plan->block) * g->axes[0].stride * g->axes[1].stride,
                  box = number / per_box;
    struct phase_tile t = {
        .p = p, .plan = plan, .scratch = scratch, .group = box % g->groups, .window = locate_box(p, plan, box)};
    struct window *w = &t.window;
    pick_phases_and_block(&t, number % per_box);
    for (int a = 0; a < 2; a++) w->bands[a] = band_of(&plan->axes[a], t.phases[a]);
    t.columns = band_columns(&plan->axes[2], g->axes[2].stride, w->cells.count[DIM_C]);
    t.sums = stage_by_pixel(t.scratch + plan->at_sums, &w->cells, t.columns.cell);
    const struct sums sums = locate_sums(&t);
    if (box_pixels(&sums.box) == 0 || run->non_finite) return;

    struct held *held = scratch;
    w->source = plan->x_in_place ? stage_in_place(&p->x, &w->input)
                                 : stage_by_pixel(t.scratch + plan->at_input, &w->input,
                                                  round_up(plan->words, gemm_kernels()->lanes));
    if (held->box != box && !plan->x_in_place) load_input(&t);
    const bool has_points = held->box == box && held->bands[0] == w->bands[0] && held->bands[1] == w->bands[1];
    *held = (struct held){box, {w->bands[0], w->bands[1]}};
    t.bias = t.scratch + plan->at_tables;
    spread_table(&t, p->bias, t.bias);

    /* The products fetch this tile's output, and on a box's last tile the next box's input. */
    struct upcoming upcoming[2] = {box_memory(&p->y, &sums.box)};
    if ((number + 1) % per_box == 0 && number + 1 < plan->tiles) {
        upcoming[1] = input_memory(p, plan, box + 1);
        upcoming[0].then = &upcoming[1];
    }
    compute_tile(run, &t, &sums, has_points, run->prefetches ? upcoming : NULL);
}

bool phase_run(struct call *call, const struct problem *p, const struct phase_plan *plan, float *room) {
    struct run run = {.p = p, .plan = plan, .pack = phase_pack(call, p, plan, room)};
    /* From the last-level cache, the CPU's own prefetching serves long runs of whole pixels better. */
    run.prefetches =
        !view_is_channels_last(&p->y) || view_elements(&p->x) * p->x.item + view_elements(&p->y) * p->y.item > 20 << 20;

    run.out_of_memory = uses_matmul(plan) && !matmuls_acquire(p, plan, &run.matmuls);
    if (run.pack && !run.out_of_memory) {
        for (int w = 0; w < call->workers; w++) {
            ((struct held *)worker_scratch(call, w))->box = -1;
            if (uses_matmul(plan)) matmul_open_scratch(worker_scratch(call, w) + plan->at_matmul);
        }
        call_parallel(call, plan->tiles, run_tile, &run);
        for (int w = 0; uses_matmul(plan) && w < call->workers; w++)
            matmul_close_scratch(worker_scratch(call, w) + plan->at_matmul);
    }
    if (uses_matmul(plan)) matmuls_release(&run.matmuls);
    if (run.out_of_memory)
        return call_fail(call, TENON_NO_MEMORY, "oneDNN cannot allocate what a matrix product needs");
    return run.pack && !run.non_finite;
}
