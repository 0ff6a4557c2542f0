/* dx[input channel][pixel] = weight[input channel][column] * columns[column][pixel], with weights read in place. */
#include "plugin/ops/conv/backward.h"

#include <string.h>

enum { PIXELS = 256, CHANNELS = 256, COLUMN_FLOATS = 48 << 10 };

void data_gradient_plan(const struct gradients *p, struct data_plan *plan) {
    const struct geometry *g = &p->g;
    if (has_depthwise_gradients(g)) {
        depthwise_data_plan(p, plan);
        return;
    }
    const struct box all = whole_input(g);
    plan->boxes = cut_box(&all, g->in_channels * kernel_volume(g) < 256 ? 4 * PIXELS : PIXELS, plan->box);
    plan->pixels = plan->box[DIM_N] * plan->box[DIM_D] * plan->box[DIM_H] * plan->box[DIM_W];
    const int64_t row = padded_row(plan->pixels),
                  columns = choose_columns(g, min64(COLUMN_FLOATS / row, 1024), plan->part);
    const int64_t channels = plan->part[DIM_N] =
        even_part(g->in_channels, plan->boxes * g->groups < 4 ? max64(g->in_channels / 4, 48) : CHANNELS, 1);
    plan->groups = even_part(g->groups, 16 / g->in_channels, 1);
    plan->tiles = plan->boxes * ceil_div(g->groups, plan->groups) * ceil_div(g->in_channels, channels);
    plan->at_columns = take_floats(&plan->scratch_floats, columns * row);
    plan->at_operand = take_floats(&plan->scratch_floats, columns * channels);
    plan->at_sums = take_floats(&plan->scratch_floats, plan->groups * channels * row);
    plan->at_spare = take_floats(&plan->scratch_floats, plan->groups * channels * row);
}

struct run {
    const struct gradients *p;
    const struct data_plan *plan;
};

/* Adds the product of some taps to `sums`, or starts them. Returns whether it multiplied padding. */
static bool multiply_taps(const struct run *run, const struct box *input, const struct box *taps,
                          const struct stage *sums, bool accumulate, float *scratch) {
    const struct gathered columns = gather_columns(run->p, input, taps, scratch + run->plan->at_columns);
    struct stage weights = stage_of_weights(scratch + run->plan->at_operand, taps, false, columns.count);
    if (!borrow_weights(&weights, &run->p->weight, taps)) stage_load(&weights, &run->p->weight, taps);
    struct box next = *taps;
    next.start[DIM_C] += taps->count[DIM_C];
    struct upcoming upcoming = box_memory(&run->p->weight, &next);
    gemm_kernels()->multiply(
        &(struct product){.m = taps->count[DIM_N],
                          .n = box_pixels(input),
                          .k = columns.count,
                          .a = weights.data,
                          .a_row = weights.stride[DIM_N],
                          .a_column = 1,
                          .b = columns.data,
                          .b_row = columns.row,
                          .b_panel = gemm_kernels()->panel,
                          .c = sums->data,
                          .c_row = sums->stride[DIM_C],
                          .accumulate = accumulate,
                          .upcoming = next.start[DIM_C] < run->p->g.out_channels ? &upcoming : NULL});
    return columns.padded;
}

/* A tap at a time, each on just the pixels that reach dy through it: no zero meets a non-finite weight. */
static void redo_exactly(const struct run *run, const struct box *input, struct box taps, const struct stage *sums,
                         float *scratch) {
    const struct geometry *g = &run->p->g;
    const int64_t part[DIMS] = {0, run->plan->part[DIM_C], 1, 1, 1};
    memset(sums->data, 0, taps.count[DIM_N] * sums->stride[DIM_C] * sizeof(float));
    for (int64_t i = 0; i < count_columns_parts(g, part); i++) {
        int64_t number = i;
        take_columns_part(g, part, &number, &taps);
        struct box inside = *input;
        if (!clip_to_tap(g, &taps, &inside)) continue;
        const struct stage terms = stage_by_channel(scratch + run->plan->at_spare, &inside, sums->stride[DIM_C]);
        multiply_taps(run, &inside, &taps, &terms, false, scratch);
        struct runs runs = {.to = sums->data, .from = terms.data, .length = inside.count[DIM_W]};
        inside.count[DIM_C] = taps.count[DIM_N];
        for (int d = DIM_D; d < DIMS; d++) runs.to += (inside.start[d] - input->start[d]) * sums->stride[d];
        for (int d = 0; d < RUN_LEVELS; d++) {
            runs.counts[d] = inside.count[d];
            runs.to_strides[d] = sums->stride[d];
            runs.from_strides[d] = terms.stride[d];
        }
        elementwise_kernels()->add_runs(&runs);
    }
}

static void run_group(const struct run *run, const struct box *input, struct box taps, const struct stage *sums,
                      float *scratch) {
    const struct geometry *g = &run->p->g;
    const int64_t parts = count_columns_parts(g, run->plan->part);
    bool padded = false;
    for (int64_t i = 0; i < parts; i++) {
        int64_t number = i;
        take_columns_part(g, run->plan->part, &number, &taps);
        padded |= multiply_taps(run, input, &taps, sums, i > 0, scratch);
    }
    const bool finite = !padded || elementwise_kernels()->all_finite(sums->data, box_pixels(input), taps.count[DIM_N],
                                                                     sums->stride[DIM_C]);
    if (!finite || parts == 0) redo_exactly(run, input, taps, sums, scratch);
}

static void run_tile(void *job, int64_t number, void *room) {
    const struct run *run = job;
    const struct geometry *g = &run->p->g;
    const struct data_plan *plan = run->plan;
    float *scratch = room;
    if (plan->depthwise.channels) {
        depthwise_data_tile(run->p, plan, number, scratch);
        return;
    }
    int64_t first, channels, first_group, groups;
    take_part(&number, g->in_channels, plan->part[DIM_N], &first, &channels);
    take_part(&number, g->groups, plan->groups, &first_group, &groups);
    const struct box all = whole_input(g);
    struct sums sums = {box_part(&all, plan->box, number), .values = scratch + plan->at_sums,
                        .spare = scratch + plan->at_spare};
    sums.box.start[DIM_C] = first_group * g->in_channels + first;
    sums.box.count[DIM_C] = groups * channels;
    sums.stage = stage_by_channel(sums.values, &sums.box, padded_row(box_pixels(&sums.box)));
    sums.floats = groups * channels * sums.stage.stride[DIM_C];
    for (int64_t group = 0; group < groups; group++) {
        struct stage own = sums.stage;
        own.data += group * channels * own.stride[DIM_C];
        run_group(run, &sums.box,
                  (struct box){.start = {sums.box.start[DIM_C] + group * channels}, .count = {channels}, UNIT_STEPS},
                  &own, scratch);
    }
    store_sums(&run->p->dx, &sums);
}

void data_gradient_run(struct call *call, const struct gradients *p, const struct data_plan *plan) {
    call_parallel(call, plan->tiles, run_tile, &(struct run){p, plan});
}
