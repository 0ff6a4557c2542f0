#include "plugin/ops/conv/depthwise.h"

#include "plugin/kernels/stencil.h"

enum { SUMS_FLOATS = 64 << 10, MAX_KERNEL_VOLUME = 4096 };

void depthwise_choose(const struct problem *p, struct depthwise_plan *plan) {
    const struct geometry *g = &p->g;
    plan->cycles = IMPOSSIBLE;
    if (g->in_channels != 1 || g->out_channels != 1 || is_integer(p) || kernel_volume(g) > MAX_KERNEL_VOLUME) return;
    /* Transposing a channels-first image is quickest on long rows of one vector's channels. Small images take more, or
     * setting tiles up would be most of the work. */
    const int64_t pixels = p->y.shape[DIM_D] * p->y.shape[DIM_H] * p->y.shape[DIM_W];
    const int64_t channels = plan->size[DIM_C] =
        even_part(g->groups, clamp64(8192 / pixels, is_f32_by_pixel(&p->x) ? 64 : 16, 128), 16);
    int64_t room = SUMS_FLOATS / channels, taps = 1, inputs = channels, stencils = 1;
    plan->tiles = g->batch * ceil_div(g->groups, channels);
    for (int a = 2; a >= 0; a--) {
        const struct axis *axis = &g->axes[a];
        if (axis->dilation > 1) return;
        const int64_t size = plan->size[DIM_D + a] =
            even_part(axis->out, a > 0 && g->axes[a - 1].out > 1 ? room / 4 : room, 1);
        room = max64(room / size, 1);
        taps *= ceil_div(axis->kernel, axis->stride);
        inputs *= min64(axis->in, (size + axis->kernel) / axis->stride + 1);
        stencils *= min64(axis->stride + 1, size);
        plan->tiles *= ceil_div(axis->out, size);
    }
    if (taps > STENCIL_MAX_TAPS) return;
    const int64_t sums = channels * plan->size[DIM_D] * plan->size[DIM_H] * plan->size[DIM_W],
                  lanes = gemm_kernels()->lanes;
    const double vectors = (double)view_elements(&p->y) / (double)g->groups * (double)ceil_div(g->groups, lanes);
    plan->cycles = vectors * (2 + 0.7 * (double)taps + copy_cycles(&p->y, true)) +
                   (double)plan->tiles * (double)(1000 + stencils * (40 + 4 * taps));
    plan->at_input = take_floats(&plan->scratch_floats, is_f32_by_pixel(&p->x) ? 0 : inputs);
    plan->at_weights = take_floats(&plan->scratch_floats, kernel_volume(g) * channels);
    plan->at_sums = take_floats(&plan->scratch_floats, sums);
    plan->at_spare = take_floats(&plan->scratch_floats, sums);
}

struct stage load_depthwise_taps(const struct view *weight, int64_t first, int64_t channels, float *room) {
    const struct box taps = {.start[DIM_N] = first,
                             .count = {channels, 1, weight->shape[DIM_D], weight->shape[DIM_H], weight->shape[DIM_W]},
                             UNIT_STEPS};
    struct stage stage = stage_by_pixel(room, &taps, round_up(channels, 16));
    stage.stride[DIM_N] = 1; /* a group is the weight's first dimension */
    stage_load(&stage, weight, &taps);
    return stage;
}

struct run {
    const struct problem *p;
    const struct depthwise_plan *plan;
};

struct tile {
    const struct geometry *g;
    struct box output, input;
    struct stage sums, source, weights;
    struct stencil stencil;
};

/* Outputs a stride apart that take the same taps: `tap` of `input`, tap + stride of input - 1, and so on. */
struct segment {
    int64_t output, input, tap, taps;
};

static void apply_segments(struct tile *t, const struct segment *segments) {
    struct stencil *s = &t->stencil;
    s->x = t->source.data;
    s->y = t->sums.data;
    stencil_start(s);
    for (int a = 0; a < 3; a++) {
        const struct segment *segment = &segments[a];
        const int d = DIM_D + a;
        s->y += (segment->output - t->output.start[d]) * t->sums.stride[d];
        const int64_t x = t->source.stride[d], weight = t->weights.stride[d];
        if (segment->taps == 0) s->taps = 0;
        else
            stencil_repeat(s, segment->taps, (int64_t[]){(segment->input - t->input.start[d]) * x, -x},
                           (int64_t[]){segment->tap * weight, segment->taps > 1 ? t->g->axes[a].stride * weight : 0});
    }
    stencil_kernels()->apply(s);
}

static void cut_segments(struct tile *t, int a, struct segment *segments) {
    if (a == 3) {
        apply_segments(t, segments);
        return;
    }
    const struct axis *axis = &t->g->axes[a];
    const int64_t s = axis->stride, start = t->output.start[DIM_D + a], end = start + t->output.count[DIM_D + a];
    for (int64_t first = start; first < min64(start + s, end); first++) {
        for (int64_t output = first, count; output < end; output += count * s) {
            const int64_t input = floor_div(output + axis->pad, s), tap = output + axis->pad - input * s;
            const int64_t taps = ceil_div(axis->kernel - tap, s), skipped = max64(input - (axis->in - 1), 0);
            const int64_t taken = max64(min64(taps, input + 1) - skipped, 0);
            count = taken == taps && taps > 0 ? min64(axis->in - input, ceil_div(end - output, s)) : 1;
            segments[a] = (struct segment){output, input - skipped, tap + skipped * s, taken};
            t->stencil.counts[a] = count;
            t->stencil.x_strides[a] = t->source.stride[DIM_D + a];
            t->stencil.y_strides[a] = count > 1 ? s * t->sums.stride[DIM_D + a] : 0;
            cut_segments(t, a + 1, segments);
        }
    }
}

static void run_tile(void *job, int64_t number, void *room) {
    const struct run *run = job;
    const struct problem *p = run->p;
    const struct depthwise_plan *plan = run->plan;
    float *scratch = room;
    struct tile t;
    t.g = &p->g;
    t.output = (struct box){.count[DIM_N] = 1, UNIT_STEPS};
    /* Tiles follow the output's memory. */
    const int orders[2][4] = {{DIM_W, DIM_H, DIM_D, DIM_C}, {DIM_C, DIM_W, DIM_H, DIM_D}};
    for (int i = 0; i < 4; i++) {
        const int d = orders[p->y.stride[DIM_C] == 1][i];
        take_part(&number, p->y.shape[d], plan->size[d], &t.output.start[d], &t.output.count[d]);
    }
    t.output.start[DIM_N] = number;
    t.input = t.output;
    const int64_t channels = t.output.count[DIM_C];
    for (int d = DIM_D; d < DIMS; d++) {
        const struct axis *axis = &p->g.axes[d - DIM_D];
        const int64_t start = t.output.start[d] + axis->pad;
        t.input.start[d] = clamp64(ceil_div(start - axis->kernel + 1, axis->stride), 0, axis->in - 1);
        t.input.count[d] =
            max64(min64(ceil_div(start + t.output.count[d], axis->stride), axis->in) - t.input.start[d], 0);
    }
    t.weights = load_depthwise_taps(&p->weight, t.output.start[DIM_C], channels, scratch + plan->at_weights);
    t.source = is_f32_by_pixel(&p->x) ? stage_in_place(&p->x, &t.input)
                                      : stage_by_pixel(scratch + plan->at_input, &t.input, plan->size[DIM_C]);
    if (!is_f32_by_pixel(&p->x)) stage_load(&t.source, &p->x, &t.input);
    t.sums = sums_can_go_in_place(p) ? stage_in_place(&p->y, &t.output)
                                     : stage_by_pixel(scratch + plan->at_sums, &t.output, channels);

    t.stencil.weights = t.weights.data;
    t.stencil.bias = p->bias + t.output.start[DIM_C];
    t.stencil.channels = channels;
    struct segment segments[3];
    cut_segments(&t, 0, segments);
    if (!sums_can_go_in_place(p))
        finish_tile(p, &(struct sums){t.output, t.sums, t.sums.data, scratch + plan->at_spare,
                                      box_pixels(&t.output) * channels});
}

void depthwise_run(struct call *call, const struct problem *p, const struct depthwise_plan *plan) {
    call_parallel(call, plan->tiles, run_tile, &(struct run){p, plan});
}
