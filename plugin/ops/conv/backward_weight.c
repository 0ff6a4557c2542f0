/* The weight gradient. A tile is a part of the weights, summed over boxes of the input: by the folded route where
 * that pays, and otherwise as dweight[column][input channel] = columns[column][pixel] * x[pixel][input channel].
 * Small weights leave too few tiles, so the boxes are split too. The splits depend on the shape alone, and are added
 * up in their order. */
#include "plugin/ops/conv/backward.h"

#include <string.h>

enum { PIXELS = 128, CHANNELS = 256, COLUMNS = 256, WANTED_TILES = 32, MAX_PARTIAL_FLOATS = 1 << 20 };

static int64_t sums_row(const struct weight_plan *plan) {
    return round_up(plan->part[DIM_N], plan->part[DIM_N] > 4 ? 16 : 1);
}

static int64_t sums_floats(const struct weight_plan *plan) {
    return sums_row(plan) * plan->part[DIM_C] * plan->taps[0] * plan->taps[1] * plan->taps[2];
}

static void plan_gathering(const struct geometry *g, struct weight_plan *plan) {
    const struct box all = whole_input(g);
    const int64_t columns = choose_columns(g, COLUMNS, plan->part);
    memcpy(plan->taps, plan->part + DIM_D, sizeof plan->taps);
    plan->pixels = columns * plan->part[DIM_N] < 1024 ? 8 * PIXELS : PIXELS * (columns <= COLUMNS ? 2 : 1);
    plan->boxes = g->batch ? cut_box(&all, plan->pixels, plan->box) : 0;
    plan->at_columns = take_floats(&plan->scratch_floats, columns * padded_row(plan->pixels));
}

static void plan_depthwise(const struct gradients *p, struct weight_plan *plan) {
    depthwise_gradient_plan(p, &plan->depthwise, &plan->scratch_floats);
    plan->inputs = p->g.groups;
    plan->part[DIM_N] = plan->depthwise.channels;
    plan->part[DIM_C] = 1;
    for (int a = 0; a < 3; a++) plan->taps[a] = plan->part[DIM_D + a] = p->g.axes[a].kernel;
    memcpy(plan->box, plan->depthwise.size, sizeof plan->box);
    plan->boxes = plan->depthwise.count;
    plan->pixels = plan->depthwise.pixels;
}

static void plan_products(const struct gradients *p, struct weight_plan *plan) {
    const struct geometry *g = &p->g;
    plan->inputs = g->in_channels;
    plan->part[DIM_N] = min64(
        even_part(g->in_channels, kernel_volume(g) > 64 ? CHANNELS / 2 : CHANNELS, g->in_channels > CHANNELS ? 64 : 16),
        g->in_channels);
    plan->folded = fold_weight_plan(p, plan);
    if (!plan->folded) plan_gathering(g, plan);
}

void weight_gradient_plan(const struct gradients *p, struct weight_plan *plan) {
    const struct geometry *g = &p->g;
    if (has_depthwise_gradients(g)) plan_depthwise(p, plan);
    else plan_products(p, plan);
    plan->tiles = p->weight.shape[DIM_N] / plan->inputs * ceil_div(plan->inputs, plan->part[DIM_N]) *
                  count_columns_parts(g, plan->part);
    int64_t splits = min64(WANTED_TILES / plan->tiles, MAX_PARTIAL_FLOATS / (plan->tiles * sums_floats(plan)));
    if (plan->tiles < 8 && plan->tiles % 2) splits = max64(min64(splits, plan->boxes / 2) / 2 * 2, 2);
    else splits = min64(splits, plan->boxes / 2);
    plan->splits = clamp64(splits, 1, plan->boxes);
    plan->partial_floats = plan->splits > 1 ? plan->splits * plan->tiles * sums_floats(plan) : 0;
    plan->at_operand = take_floats(&plan->scratch_floats, plan->pixels * sums_row(plan));
    plan->at_sums = take_floats(&plan->scratch_floats, plan->splits > 1 ? 0 : sums_floats(plan));
    plan->at_spare = take_floats(&plan->scratch_floats, p->dweight.add_to ? sums_floats(plan) : 0);
}

struct run {
    const struct gradients *p;
    const struct weight_plan *plan;
    float *partials; /* [tile][split] */
};

/* The sums lie as [output channel][D][H][W][input channel]. */
static struct sums locate_tile(const struct run *run, int64_t number, float *values, float *scratch) {
    const struct geometry *g = &run->p->g;
    const struct weight_plan *plan = run->plan;
    struct sums sums = {.box = {UNIT_STEPS}, .values = values, .spare = scratch + plan->at_spare};
    take_part(&number, plan->inputs, plan->part[DIM_N], &sums.box.start[DIM_N], &sums.box.count[DIM_N]);
    take_columns_part(g, plan->part, &number, &sums.box);
    sums.box.start[DIM_N] += number * plan->inputs;
    struct box room = sums.box;
    if (plan->folded) memcpy(room.count + DIM_D, plan->taps, sizeof plan->taps);
    sums.stage = stage_of_weights(values, &room, false, 1);
    for (int d = DIM_C; d < DIMS; d++) sums.stage.stride[d] *= sums_row(plan);
    sums.floats = sums.box.count[DIM_C] * sums.stage.stride[DIM_C];
    return sums;
}

static struct box input_box(const struct run *run, int64_t number) {
    const struct box all = whole_input(&run->p->g);
    return box_part(&all, run->plan->box, number);
}

/* Adds one box's product to the C of `product`. */
static void multiply_box(const struct run *run, struct box input, const struct box *taps, struct product product,
                         float *scratch) {
    const struct gathered columns = gather_columns(run->p, &input, taps, scratch + run->plan->at_columns);
    input.start[DIM_C] = taps->start[DIM_N];
    input.count[DIM_C] = taps->count[DIM_N];
    const struct stage x = stage_by_pixel(scratch + run->plan->at_operand, &input, sums_row(run->plan));
    stage_load(&x, &run->p->x, &input);
    product.m = columns.count, product.a = columns.data, product.a_row = columns.row, product.a_column = 1;
    product.n = input.count[DIM_C], product.b = x.data, product.b_row = x.stride[DIM_W],
    product.b_panel = gemm_kernels()->panel;
    product.k = box_pixels(&input), product.accumulate = true;
    gemm_kernels()->multiply(&product);
}

/* A tap at a time, each on just the pixels that reach dy through it: no zero meets a non-finite value. */
static void add_box_exactly(const struct run *run, const struct box *input, const struct sums *sums, float *scratch) {
    const int64_t single[DIMS] = {sums->box.count[DIM_N], 0, 1, 1, 1},
                  taps = box_pixels(&sums->box) / sums->box.count[DIM_N];
    for (int64_t i = 0; i < taps; i++) {
        const struct box tap = box_part(&sums->box, single, i);
        struct product product = {.c = sums->values, .c_row = sums->stage.stride[DIM_C]};
        for (int d = DIM_D; d < DIMS; d++) product.c += (tap.start[d] - sums->box.start[d]) * sums->stage.stride[d];
        struct box inside = *input;
        if (clip_to_tap(&run->p->g, &tap, &inside)) multiply_box(run, inside, &tap, product, scratch);
    }
}

/* Sums the boxes from `first` to `end`. */
static void add_products(const struct run *run, int64_t first, int64_t end, const struct sums *sums, float *scratch) {
    const struct weight_plan *plan = run->plan;
    for (int64_t box = first; box < end; box++) {
        const struct box input = input_box(run, box), next = input_box(run, min64(box + 1, end - 1));
        struct upcoming upcoming[2];
        gather_prefetch(run->p, &next, &sums->box, upcoming);
        const struct product product = {
            .c = sums->values, .c_row = sums_row(plan), .upcoming = box + 1 < end ? upcoming : NULL};
        if (plan->folded) fold_weight_add(run->p, plan, &input, sums, product.upcoming, scratch);
        else multiply_box(run, input, &sums->box, product, scratch);
    }
    if (elementwise_kernels()->all_finite(sums->values, sums->floats, 1, 0)) return;
    memset(sums->values, 0, sums->floats * sizeof(float));
    for (int64_t box = first; box < end; box++) {
        const struct box input = input_box(run, box);
        add_box_exactly(run, &input, sums, scratch);
    }
}

static void sum_split(void *job, int64_t number, void *room) {
    const struct run *run = job;
    const struct weight_plan *plan = run->plan;
    float *scratch = room;
    const int64_t tile = number % plan->tiles, split = number / plan->tiles;
    float *values =
        plan->splits > 1 ? run->partials + (tile * plan->splits + split) * sums_floats(plan) : scratch + plan->at_sums;
    const struct sums sums = locate_tile(run, tile, values, scratch);
    const int64_t first = plan->boxes * split / plan->splits, end = plan->boxes * (split + 1) / plan->splits;
    memset(values, 0, sums.floats * sizeof(float));
    if (plan->depthwise.channels) {
        for (int64_t box = first; box < end; box++) {
            const struct box input = input_box(run, box);
            depthwise_weight_add(run->p, plan, &input, &sums, scratch);
        }
    } else {
        add_products(run, first, end, &sums, scratch);
    }
    if (plan->splits == 1) store_sums(&run->p->dweight, &sums);
}

static void add_splits(void *job, int64_t tile, void *scratch) {
    const struct run *run = job;
    const int64_t floats = sums_floats(run->plan);
    const struct sums sums = locate_tile(run, tile, run->partials + tile * run->plan->splits * floats, scratch);
    elementwise_kernels()->add_runs(&(struct runs){.to = sums.values,
                                                   .from = sums.values + floats,
                                                   .length = sums.floats,
                                                   .counts = {1, 1, 1, run->plan->splits - 1},
                                                   .from_strides[3] = floats});
    store_sums(&run->p->dweight, &sums);
}

void weight_gradient_run(struct call *call, const struct gradients *p, const struct weight_plan *plan) {
    struct run run = {p, plan, (float *)call->shared};
    call_parallel(call, plan->tiles * plan->splits, sum_split, &run);
    if (plan->splits > 1) call_parallel(call, plan->tiles, add_splits, &run);
}
