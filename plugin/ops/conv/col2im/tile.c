/* One tile of the col2im algorithm: for each part of the taps and of the input, multiply and overlap-add. */
#include "plugin/ops/conv/col2im/col2im.h"
#include "plugin/ops/conv/epilogue.h"
#include "plugin/ops/conv/prologue.h"

#include <string.h>

struct run {
    const struct problem *p;
    const struct col2im_plan *plan;
};

struct tile {
    const struct problem *p;
    const struct col2im_plan *plan;
    float *scratch;
    int64_t first_group, groups;
    struct sums sums;
    struct box taps;      /* of the weights, for all the tile's groups */
    struct stage weights; /* where those lie */
    struct box input;     /* of one product */
    struct stage source;
    int64_t pixel_stride; /* of the source */
};

static int64_t tile_columns(const struct tile *t) {
    return t->taps.count[DIM_C] * t->taps.count[DIM_D] * t->taps.count[DIM_H] * t->taps.count[DIM_W];
}

/* At the start of a worker's scratch: the weights that the rest of it holds. */
struct held {
    int64_t start[DIMS];
};

static void lay_out_sums(struct tile *t) {
    const struct col2im_plan *plan = t->plan;
    struct sums *sums = &t->sums;
    struct box room = sums->box;
    const int64_t stride = t->p->g.axes[2].stride, margin = col2im_margin(plan), channels = room.count[DIM_C];
    const int64_t period = plan->form == COL2IM_PIXELS ? min64(stride, room.count[DIM_W]) : 1;
    room.count[DIM_W] = round_up(room.count[DIM_W], period) + 2 * margin;
    sums->values = t->scratch + plan->at_sums;
    sums->spare = t->scratch + plan->at_spare;
    sums->floats = box_pixels(&room) * channels;
    const float *bias = t->p->biases + room.start[DIM_C];
    if (is_integer(t->p)) memset(sums->values, 0, sums->floats * sizeof(float));
    if (plan->form == COL2IM_CHANNELS) {
        sums->stage = stage_by_pixel(sums->values, &room, channels);
        if (!is_integer(t->p)) elementwise_kernels()->fill(sums->values, sums->floats, bias, channels);
    } else {
        sums->stage = stage_by_channel(sums->values, &room, box_pixels(&room));
        for (int64_t c = 0; c < channels && !is_integer(t->p); c++)
            elementwise_kernels()->fill(sums->values + c * box_pixels(&room), box_pixels(&room), bias + c, 1);
    }
    sums->stage.data += margin * sums->stage.stride[DIM_W];
    sums->stage.period = period;
    sums->stage.phase_stride = room.count[DIM_W] / period;
}

static void fetch_weights(struct tile *t) {
    t->weights = stage_of_weights(t->scratch + t->plan->at_weights, &t->taps, t->plan->form == COL2IM_CHANNELS,
                                  padded_row(tile_columns(t)));
    if (t->plan->weight_in_place && borrow_weights(&t->weights, &t->p->weight, &t->taps)) return;
    struct held *held = (struct held *)t->scratch;
    bool same = true;
    for (int d = 0; d < DIMS; d++) {
        same = same && held->start[d] == t->taps.start[d];
        held->start[d] = t->taps.start[d];
    }
    if (same) return;
    const struct integer_scales *integers = &t->p->integers;
    if (integers->has_weight_zero_points)
        stage_dequantize(
            &t->weights, &t->p->weight, &t->taps,
            &(struct quantization){integers->ones, integers->weight_zero_points + t->sums.box.start[DIM_C], 1});
    else stage_load(&t->weights, &t->p->weight, &t->taps);
}

static void fetch_input(struct tile *t) {
    const bool planar = t->plan->form == COL2IM_PIXELS;
    if (col2im_reads_in_place(t->p, t->plan->form)) {
        t->source = stage_in_place(&t->p->x, &t->input);
        t->pixel_stride = stage_pixel_stride(&t->source, &t->input);
        if (planar ? t->pixel_stride == 1 : t->pixel_stride != 0) return;
    }
    float *room = t->scratch + t->plan->at_input;
    t->source = planar ? stage_by_channel(room, &t->input, padded_row(box_pixels(&t->input)))
                       : stage_by_pixel(room, &t->input, t->input.count[DIM_C]);
    t->pixel_stride = t->source.stride[DIM_W];
    const struct quantization centered = {t->p->integers.ones, &t->p->integers.x_zero_point, 0};
    if (is_integer(t->p)) stage_dequantize(&t->source, &t->p->x, &t->input, &centered);
    else load_input(t->p, &t->input, &t->source, NULL);
}

/* Returns where the products lie: a column's stride is in DIM_C. */
static struct stage multiply(const struct tile *t, int64_t group, struct upcoming *upcoming) {
    const int64_t in = t->p->g.in_channels, pixels = box_pixels(&t->input), columns = tile_columns(t);
    const float *x = t->source.data + group * in * t->source.stride[DIM_C],
                *weights = t->weights.data + group * in * t->weights.stride[DIM_N];
    struct product product = {
        .k = in, .c = t->scratch + t->plan->at_products, .upcoming = upcoming, .integer = is_integer(t->p)};
    if (t->plan->form == COL2IM_PIXELS) {
        product.m = columns, product.a = weights, product.a_row = 1, product.a_column = t->weights.stride[DIM_N];
        product.n = pixels, product.b = x, product.b_row = t->source.stride[DIM_C], product.c_row = padded_row(pixels);
    } else {
        product.m = pixels, product.a = x, product.a_row = t->pixel_stride, product.a_column = t->source.stride[DIM_C];
        product.n = columns, product.b = weights, product.b_row = t->weights.stride[DIM_N],
        product.c_row = round_up(columns, 16);
    }
    product.depth = t->plan->depth;
    product.b_panel = product.panel = (int)even_panel(product.n);
    gemm_kernels()->multiply(&product);
    return t->plan->form == COL2IM_PIXELS ? stage_by_channel(product.c, &t->input, product.c_row)
                                          : stage_by_pixel(product.c, &t->input, product.c_row);
}

/* The inputs [*first, *first + result) of the range `within` that reach the tile through taps [tap, tap + taps). */
static int64_t inputs_reaching(const struct tile *t, int a, int64_t tap, int64_t taps, const struct box *within,
                               int64_t *first) {
    const struct axis *axis = &t->p->g.axes[a];
    const int d = DIM_D + a;
    const int64_t start = t->sums.box.start[d] + axis->pad - tap * axis->dilation;
    *first = max64(ceil_div(start - (taps - 1) * axis->dilation, axis->stride), within->start[d]);
    return min64(ceil_div(start + t->sums.box.count[d], axis->stride), within->start[d] + within->count[d]) - *first;
}

/* Narrows `runs` on one axis to the inputs that reach the tile through those taps. Returns how many do. */
static int64_t aim_runs(const struct tile *t, const struct stage *products, int a, int64_t tap, int64_t taps,
                        struct runs *runs) {
    const struct axis *axis = &t->p->g.axes[a];
    const struct stage *sums = &t->sums.stage;
    const int d = DIM_D + a;
    int64_t first;
    const int64_t count = inputs_reaching(t, a, t->taps.start[d] + tap, taps, &t->input, &first);
    if (count <= 0) return 0;
    const int64_t at =
        first * axis->stride + (t->taps.start[d] + tap) * axis->dilation - axis->pad - t->sums.box.start[d];
    runs->from +=
        (first - t->input.start[d]) * products->stride[d] + tap * t->weights.stride[d] * products->stride[DIM_C];
    runs->to +=
        a == 2 && sums->period > 1 ? at / sums->period + at % sums->period * sums->phase_stride : at * sums->stride[d];
    return count;
}

static void set_level(struct runs *runs, int level, int64_t count, int64_t to_stride, int64_t from_stride) {
    runs->counts[level] = count;
    runs->to_strides[level] = count > 1 ? to_stride : 0;
    runs->from_strides[level] = from_stride;
}

/* Adds the W taps of one row of taps. Runs that overlap are kept apart, or each would wait for a store. */
static void add_row_of_taps(const struct tile *t, const struct stage *products, struct runs runs, int64_t rows,
                            int64_t row_stride) {
    const struct stage *sums = &t->sums.stage;
    const int64_t taps = t->taps.count[DIM_W], channels = t->taps.count[DIM_C];
    set_level(&runs, 0, t->input.count[DIM_N], sums->stride[DIM_N], products->stride[DIM_N]);
    set_level(&runs, 2, channels, sums->stride[DIM_C], t->weights.stride[DIM_C] * products->stride[DIM_C]);
    set_level(&runs, 3, rows, row_stride, products->stride[DIM_H]);
    if (t->plan->form == COL2IM_PIXELS) {
        set_level(&runs, 1, 1, 0, 0);
        for (int64_t tap = taps - 1; tap >= 0; tap--) {
            struct runs one = runs;
            one.length = aim_runs(t, products, 2, tap, 1, &one);
            if (one.length > 0) elementwise_kernels()->add_runs(&one);
        }
        return;
    }
    const int64_t pixels = aim_runs(t, products, 2, 0, taps, &runs);
    set_level(&runs, 1, pixels, pixels > 1 ? t->p->g.axes[2].stride * sums->stride[DIM_W] : 0, products->stride[DIM_W]);
    runs.length = taps;
    if (t->plan->form == COL2IM_CHANNELS && t->groups == 1) {
        runs.length *= channels;
        runs.counts[2] = 1;
    } else if (t->plan->form == COL2IM_CHANNELS) {
        runs.length = channels;
        set_level(&runs, 2, taps, sums->stride[DIM_W], channels);
    }
    elementwise_kernels()->add_runs(&runs);
}

/* Taps go from the last to the first, so that each sum meets its inputs in their own order. */
static void overlap_add(const struct tile *t, int64_t group, const struct stage *products) {
    const struct stage *sums = &t->sums.stage;
    const struct axis *axes = t->p->g.axes;
    const struct runs all = {.integer = is_integer(t->p),
                             .from = products->data,
                             .to = sums->data + group * t->taps.count[DIM_C] * sums->stride[DIM_C] +
                                   (t->input.start[DIM_N] - t->sums.box.start[DIM_N]) * sums->stride[DIM_N]};
    for (int64_t d_tap = t->taps.count[DIM_D] - 1; d_tap >= 0; d_tap--) {
        for (int64_t h_tap = t->taps.count[DIM_H] - 1; h_tap >= 0; h_tap--) {
            struct runs runs = all;
            const int64_t planes = aim_runs(t, products, 0, d_tap, 1, &runs),
                          rows = aim_runs(t, products, 1, h_tap, 1, &runs);
            for (int64_t d = 0; d < planes && rows > 0; d++) {
                struct runs plane = runs;
                plane.from += d * products->stride[DIM_D];
                plane.to += d * axes[0].stride * sums->stride[DIM_D];
                add_row_of_taps(t, products, plane, rows, rows > 1 ? axes[1].stride * sums->stride[DIM_H] : 0);
            }
        }
    }
}

static void add_input(struct tile *t, const struct box *next) {
    fetch_input(t);
    const bool prefetches =
        next && repays_prefetch(t->p) && box_pixels(next) * next->count[DIM_C] <= COL2IM_PREFETCH_FLOATS;
    struct upcoming upcoming = prefetches ? input_memory(t->p, *next) : (struct upcoming){0};
    for (int64_t group = 0; group < t->groups; group++) {
        const struct stage products = multiply(t, group, prefetches ? &upcoming : NULL);
        overlap_add(t, group, &products);
    }
}

static void add_taps(struct tile *t) {
    struct box all = {.start = {t->sums.box.start[DIM_N], t->taps.start[DIM_N]},
                      .count = {t->sums.box.count[DIM_N], t->taps.count[DIM_N]},
                      UNIT_STEPS};
    for (int a = 0; a < 3; a++) {
        const int d = DIM_D + a;
        all.count[d] = t->p->g.axes[a].in;
        int64_t first;
        all.count[d] = inputs_reaching(t, a, t->taps.start[d], t->taps.count[d], &all, &first);
        all.start[d] = first;
        if (all.count[d] <= 0) return;
    }
    fetch_weights(t);
    int64_t size[DIMS];
    const int64_t parts = cut_box(&all, t->plan->pixels, size);
    struct box next = box_part(&all, size, 0);
    for (int64_t part = 1; part <= parts; part++) {
        t->input = next;
        if (part < parts) next = box_part(&all, size, part);
        add_input(t, part < parts ? &next : NULL);
    }
}

/* Goes through the parts of the taps that can reach the tile, on this axis and those after it. */
static void add_parts_of_taps(struct tile *t, int a) {
    if (a == 3) {
        add_taps(t);
        return;
    }
    const struct axis *axis = &t->p->g.axes[a];
    const int d = DIM_D + a;
    const int64_t start = t->sums.box.start[d] + axis->pad, part = t->plan->taps[a];
    const int64_t first = max64(ceil_div(start - (axis->in - 1) * axis->stride, axis->dilation), 0);
    const int64_t end = min64(ceil_div(start + t->sums.box.count[d], axis->dilation), axis->kernel);
    for (t->taps.start[d] = first / part * part; t->taps.start[d] < end; t->taps.start[d] += part) {
        t->taps.count[d] = min64(part, axis->kernel - t->taps.start[d]);
        add_parts_of_taps(t, a + 1);
    }
}

static void rescale_sums(const struct tile *t) {
    const int64_t first = t->sums.box.start[DIM_C], channels = t->sums.box.count[DIM_C],
                  pixels = t->sums.floats / channels;
    const bool by_row = t->plan->form != COL2IM_CHANNELS;
    elementwise_kernels()->rescale(&(struct rescale){t->sums.values, by_row ? channels : pixels,
                                                     by_row ? pixels : channels, NULL, t->p->integers.scales + first,
                                                     t->p->biases + first, by_row});
}

static void run_tile(void *job, int64_t number, void *scratch) {
    const struct run *run = job;
    const struct geometry *g = &run->p->g;
    const struct tiling *tiling = &run->plan->tiling;
    struct tile t = {run->p, run->plan, scratch, .sums = {.box = {UNIT_STEPS}, .tile = number}, .taps = {UNIT_STEPS}};
    struct box *box = &t.sums.box;
    take_pixels(tiling, &number, box);
    take_part(&number, g->out_channels, tiling->size[DIM_C], &t.taps.start[DIM_C], &t.taps.count[DIM_C]);
    take_part(&number, g->groups, tiling->size[DIM_GROUPS], &t.first_group, &t.groups);
    box->start[DIM_C] = t.first_group * g->out_channels + t.taps.start[DIM_C];
    box->count[DIM_C] = t.groups * t.taps.count[DIM_C];
    t.taps.start[DIM_N] = t.first_group * g->in_channels;
    t.taps.count[DIM_N] = t.groups * g->in_channels;
    lay_out_sums(&t);

    if (g->in_channels > 0) add_parts_of_taps(&t, 0);
    if (is_integer(t.p) && t.p->y.dtype != DTYPE_I32) rescale_sums(&t);
    finish_tile(run->p, &t.sums);
}

bool col2im_run(struct call *call, const struct problem *p, const void *state, char *shared) {
    (void)shared;
    const struct col2im_plan *plan = state;
    struct problem room;
    for (int w = 0; w < call->workers; w++) ((struct held *)worker_scratch(call, w))->start[DIM_N] = -1;
    call_parallel(call, plan->outline.tiles, run_tile, &(struct run){as_transposed(p, &room), plan});
    return true;
}
