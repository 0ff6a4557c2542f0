/* dbias: the sum of dy over all but its channels, in blocks whose totals are added in f64 and in a fixed order. */
#include "plugin/ops/conv/bias_gradient.h"

#include "plugin/ops/conv/epilogue.h"

#include <string.h>

enum { BOX_FLOATS = 8192, MAX_BLOCK = 256, WANTED_TILES = 64 };

static struct box whole_image(const struct view *dy) {
    struct box all = {UNIT_STEPS};
    for (int d = 0; d < DIMS; d++) all.count[d] = dy->shape[d];
    return all;
}

void bias_gradient_plan(const struct view *dy, struct bias_plan *plan) {
    const struct box all = whole_image(dy);
    const int64_t channels = dy->shape[DIM_C], plane = all.count[DIM_D] * all.count[DIM_H] * all.count[DIM_W];
    plan->block = min64(view_is_channels_last(dy) ? even_part(channels, MAX_BLOCK, 16)
                                                  : clamp64(BOX_FLOATS / plane, 1, MAX_BLOCK),
                        channels);
    plan->boxes = all.count[DIM_N] ? cut_box(&all, BOX_FLOATS / plan->block, plan->box) : 0;
    plan->splits = clamp64(WANTED_TILES / ceil_div(channels, plan->block), 1, plan->boxes / 8);
    plan->tiles = plan->splits * ceil_div(channels, plan->block);
    plan->shared_floats = plan->splits * channels * 2;
    plan->scratch_floats = BOX_FLOATS + 2 * MAX_BLOCK;
}

struct run {
    const struct view *dy;
    const struct bias_plan *plan;
    double *totals; /* [split][channel] */
};

static void add_box(const struct view *dy, const struct box *box, double *totals, float *scratch) {
    const int64_t pixels = box_pixels(box), channels = box->count[DIM_C];
    const bool by_pixel = view_is_channels_last(dy);
    struct stage stage = stage_in_place(dy, box);
    int64_t step = dy->dtype == DTYPE_F32 && dy->block == 1 ? stage_pixel_stride(&stage, box) : 0;
    if (step == 0 || (by_pixel ? stage.stride[DIM_C] : step) != 1) {
        stage = by_pixel ? stage_by_pixel(scratch + MAX_BLOCK, box, channels)
                         : stage_by_channel(scratch + MAX_BLOCK, box, pixels);
        step = stage.stride[DIM_W];
        stage_load(&stage, dy, box);
    }
    const float one = 1;
    if (by_pixel)
        gemm_kernels()->multiply(&(struct product){.m = 1,
                                                   .n = channels,
                                                   .k = pixels,
                                                   .a = &one,
                                                   .b = stage.data,
                                                   .b_row = step,
                                                   .b_panel = gemm_kernels()->panel,
                                                   .c = scratch});
    for (int64_t c = 0; c < channels; c++)
        totals[c] += by_pixel ? scratch[c] : elementwise_kernels()->total(stage.data + c * stage.stride[DIM_C], pixels);
}

static void sum_split(void *job, int64_t number, void *scratch) {
    const struct run *run = job;
    const struct bias_plan *plan = run->plan;
    struct box all = whole_image(run->dy);
    take_part(&number, run->dy->shape[DIM_C], plan->block, &all.start[DIM_C], &all.count[DIM_C]);
    double totals[MAX_BLOCK] = {0};
    for (int64_t i = plan->boxes * number / plan->splits; i < plan->boxes * (number + 1) / plan->splits; i++) {
        const struct box box = box_part(&all, plan->box, i);
        add_box(run->dy, &box, totals, scratch);
    }
    memcpy(run->totals + number * run->dy->shape[DIM_C] + all.start[DIM_C], totals, all.count[DIM_C] * sizeof(double));
}

void bias_gradient_run(struct call *call, const struct view *dy, const struct view *dbias,
                       const struct bias_plan *plan) {
    struct run run = {dy, plan, (double *)call->shared};
    call_parallel(call, plan->tiles, sum_split, &run);
    const int64_t channels = dy->shape[DIM_C];
    struct view image = view_dense(dbias->data, dbias->dtype, DIMS, (int64_t[]){1, channels, 1, 1, 1});
    image.stride[DIM_C] = dbias->stride[0];
    image.add_to = dbias->add_to;
    float *values = (float *)call->scratch;
    for (int64_t first = 0; first < channels; first += MAX_BLOCK) {
        const struct box box = {{0, first}, {1, min64(MAX_BLOCK, channels - first), 1, 1, 1}, UNIT_STEPS};
        for (int64_t c = 0; c < box.count[DIM_C]; c++) {
            double total = 0;
            for (int64_t split = 0; split < plan->splits; split++) total += run.totals[split * channels + first + c];
            values[c] = (float)total;
        }
        store_sums(&image, &(struct sums){box, stage_by_pixel(values, &box, 1), values, values + MAX_BLOCK,
                                          .floats = box.count[DIM_C]});
    }
}
