/* The size of the phase algorithm's tiles, and the layout of a worker's scratch. */
#include "plugin/ops/conv/phase.h"

#include <math.h>

enum { MAX_SCRATCH_FLOATS = 2 << 20 };

static int64_t tiles_per_box(const struct geometry *g, const struct phase_plan *plan) {
    return g->groups * g->axes[0].stride * g->axes[1].stride * ceil_div(g->out_channels, plan->block);
}

static void count_tiles(const struct geometry *g, struct phase_plan *plan) {
    plan->tiles = ceil_div(g->batch, plan->images) * tiles_per_box(g, plan);
    for (int a = 0; a < 3; a++) plan->tiles *= ceil_div(plan->axes[a].cells, plan->axes[a].box);
}

static void lay_out_scratch(const struct problem *p, struct phase_plan *plan) {
    const struct geometry *g = &p->g;
    const struct gemm_kernels *kernels = gemm_kernels();
    const int64_t cell = band_columns(&plan->axes[2], g->axes[2].stride, plan->block).cell,
                  row = round_up(plan->words, kernels->lanes);
    int64_t pixels = plan->images, cells = plan->images, inputs = plan->images, products = plan->images, points = 1;
    for (int a = 0; a < 3; a++) {
        const struct phase_axis *axis = &plan->axes[a];
        int64_t start, end, most = 0, all = 0;
        band_reach(axis, 0, axis->box, &start, &end);
        for (const struct band *band = axis->bands; band < axis->bands + axis->band_count; band++) {
            const int64_t rows = axis->box / band->outputs * band->points * max64(band->pieces, 1);
            most = max64(most, rows);
            all += rows;
        }
        pixels *= min64(end - start, g->axes[a].in);
        cells *= axis->box;
        inputs *= a == 2 ? all : most;
        products *= axis->box / axis->outputs * axis->points;
        points *= axis->points;
    }
    const int64_t spare_rows = phase_spare_rows(plan);
    int64_t used = 16; /* for what the worker remembers */
    plan->at_input = take_floats(&used, plan->x_in_place ? 0 : (pixels + spare_rows) * row);
    plan->at_points =
        take_floats(&used, (inputs + ceil_div(inputs, cells) * spare_rows) * row + MAX_BANDS * points * 16);
    plan->at_products = take_floats(&used, plan->winograd ? products * kernels->panel + points * 16 : 0);
    plan->at_sums = take_floats(&used, (cells + spare_rows) * cell);
    plan->at_spare = take_floats(&used, cells * cell);
    plan->at_tables = take_floats(&used, 2 * cell);
    plan->at_taps = take_floats(&used, p->unfolded ? 0 : g->in_channels * plan->block);
    plan->at_redo = take_floats(&used, plan->operand == DTYPE_BF16 && !p->unfolded ? pixels * g->in_channels : 0);
    plan->at_matmul = take_floats(&used, uses_matmul(plan) ? MATMUL_SCRATCH_FLOATS : 0);
    plan->scratch_floats = used;
}

/* Cuts the image into about `growth` times as many boxes, on the outermost dimension that allows it. */
static bool shrink_box(const struct geometry *g, double growth, struct phase_plan *plan) {
    int64_t *size = &plan->images, total = g->batch, unit = 1;
    for (int a = 0; a < 3 && *size <= unit; a++) {
        size = &plan->axes[a].box;
        total = plan->axes[a].cells;
        unit = plan->axes[a].outputs;
    }
    if (*size <= unit) return false;
    const int64_t parts = (int64_t)ceil((double)ceil_div(total, *size) * growth);
    *size = min64(round_up(ceil_div(total, parts), unit), *size - unit);
    return true;
}

static int64_t box_rows(const struct phase_plan *plan) {
    int64_t rows = plan->images;
    for (const struct phase_axis *axis = plan->axes; axis < plan->axes + 3; axis++) rows *= axis->box / axis->outputs;
    return rows;
}

/* The part of the work that a box holds. */
static double box_share(const struct geometry *g, const struct phase_plan *plan) {
    double share = (double)plan->images / (double)g->batch;
    for (const struct phase_axis *axis = plan->axes; axis < plan->axes + 3; axis++)
        share *= (double)axis->box / (double)round_up(axis->cells, axis->outputs);
    return share;
}

/* The heaviest of a box's tiles over their mean: phases differ in their taps, and the last block may be short. */
static double tile_skew(const struct geometry *g, const struct phase_plan *plan) {
    double skew = (double)round_up(g->out_channels, plan->block) / (double)g->out_channels;
    for (int a = 0; a < 2; a++) {
        const struct phase_axis *axis = &plan->axes[a];
        double most = 0, all = 0;
        for (const struct band *band = axis->bands; band < axis->bands + axis->band_count; band++) {
            const double rows = (double)(band->pieces * band->points) / band->outputs;
            most = fmax(most, rows);
            all += rows * (double)band->phases;
        }
        skew *= most * (double)g->axes[a].stride / all;
    }
    return skew;
}

/* Of the boxes that are no larger, takes the one with which the busiest worker ends first. */
static void balance(const struct geometry *g, int64_t workers, struct phase_plan *plan) {
    const double per_box = (double)tiles_per_box(g, plan), skew = tile_skew(g, plan);
    double least = IMPOSSIBLE;
    for (struct phase_plan trial = *plan;;) {
        const double tile =
            overlapped(plan->cycles * box_share(g, &trial), plan->box_stream_cycles) / per_box + tile_cycles(plan);
        const double cycles = tile * fmax((double)ceil_div(trial.tiles, workers), skew);
        /* Idle workers are worth more than the estimate's last per cents. */
        if (cycles < (plan->tiles < workers ? 1.25 : 0.98) * least) {
            least = cycles;
            *plan = trial;
        }
        if (trial.tiles >= 8 * workers || tile < 8 * tile_cycles(plan) || !shrink_box(g, 1.1, &trial)) return;
        /* Fewer rows cannot keep the FMA units busy. */
        if (plan->tiles >= workers && box_rows(&trial) < 6) return;
        count_tiles(g, &trial);
    }
}

void phase_divide(const struct problem *p, int64_t workers, struct phase_plan *plan) {
    plan->images = shape_box(plan->axes, p->g.batch, plan->rows);
    do lay_out_scratch(p, plan);
    while (plan->scratch_floats > MAX_SCRATCH_FLOATS && shrink_box(&p->g, 2, plan));
    plan->scratch_floats = max64(plan->scratch_floats, phase_pack_scratch(p, plan));
    plan->pack_floats = phase_pack_offset(p, plan, p->g.groups, (int64_t[]){0, 0}, 0);
    count_tiles(&p->g, plan);

    /* With our own product no sum depends on the box, so it may shrink, within the same scratch, to suit the workers.
     * oneDNN makes no such promise. */
    if (workers > 1 || uses_matmul(plan)) balance(&p->g, uses_matmul(plan) ? 2 : workers, plan);
}
