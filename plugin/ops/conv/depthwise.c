#include "plugin/ops/conv/depthwise.h"

#include <math.h>

enum { MAX_TAPS = 1 << 14, MAX_WINDOW_FLOATS = 1 << 20 };

/* Zeros of padding are no part of a window. */
static double window_pixels(const struct problem *p, const struct depthwise_plan *plan,
                            const int64_t size[TILING_DIMS]) {
    double pixels = (double)size[DIM_N];
    for (int a = 0; a < 3; a++) {
        const int64_t extent = window_extent(&plan->axes[a], size[DIM_D + a]);
        pixels *= (double)(p->g.padding_mode == PAD_ZEROS ? min64(extent, p->g.axes[a].in) : extent);
    }
    return pixels;
}

static int64_t all_phases(const struct polyphase axes[3]) {
    return axes[0].phases * axes[1].phases * axes[2].phases;
}

static int64_t box_cells(const int64_t size[TILING_DIMS]) {
    return size[DIM_N] * size[DIM_D] * size[DIM_H] * size[DIM_W];
}

struct sizing {
    const struct problem *p;
    const struct depthwise_plan *plan;
};

static double makespan(const void *closure, const struct tiling *tiling, int64_t workers) {
    const struct sizing *s = closure;
    const struct costs *costs = &machine.costs;
    const double phases = (double)all_phases(s->plan->axes), taps = (double)kernel_volume(&s->p->g),
                 vectors = (double)ceil_div(tiling->size[DIM_C], costs->lanes), cells = (double)box_cells(tiling->size);
    const double each =
        window_pixels(s->p, s->plan, tiling->size) * (s->plan->in_place ? 1 : copy_cycles(&s->p->x, true)) +
        cells * (taps * 1.2 * costs->fma + phases * copy_cycles(&s->p->y, true)) + taps * costs->transpose;
    const int64_t tiles = tiling_count(tiling);
    return equal_makespan((vectors * each + costs->tile + phases * costs->product) * (double)tiles, tiles, workers);
}

/* Halves the box, where that loses least of its window's sharing, until it fits in that many bytes. */
static void shape_box(const struct problem *p, struct depthwise_plan *plan, double bytes) {
    int64_t *size = plan->tiling.size;
    const double room = bytes / sizeof(float) / (double)size[DIM_C];
    while (window_pixels(p, plan, size) + (double)box_cells(size) * (double)plan->axes[2].phases > room) {
        int d = size[DIM_N] > 1 ? DIM_N : size[DIM_D] > size[DIM_H] ? DIM_D : DIM_H;
        if (d != DIM_N && size[DIM_W] > 16 * size[d]) d = DIM_W;
        if (size[d] == 1 || (d == DIM_W && window_extent(&plan->axes[2], 1) > 4 * size[d])) return;
        size[d] = ceil_div(size[d], 2);
    }
}

static void estimate(const struct problem *p, double rival, void *state) {
    (void)rival;
    struct depthwise_plan *plan = state;
    const struct geometry *g = &p->g;
    plan->outline = (struct outline){"depthwise", .cycles = IMPOSSIBLE};
    if (g->in_channels != 1 || g->out_channels != 1 || g->groups == 1 || is_integer(p) || kernel_volume(g) > MAX_TAPS ||
        !has_polyphase_form(g))
        return;
    for (int a = 0; a < 3; a++) cut_phases(&g->axes[a], g->transposed, a, false, &plan->axes[a]);
    struct tiling *tiling = &plan->tiling;
    *tiling = tiling_of_cells(plan->axes, g->batch);

    plan->in_place =
        has_plain_input(p) && is_f32_by_pixel(&p->x) && p->x.stride[DIM_W] > 0 && g->padding_mode == PAD_ZEROS;
    /* Transposing a channels-first image is quickest on long rows of one vector's channels. Small images take more, or
     * setting tiles up would be most of the work. With no copy at either end, whole pixels stream best. */
    const int64_t pixels = p->y.shape[DIM_D] * p->y.shape[DIM_H] * p->y.shape[DIM_W];
    const int64_t least = view_is_channels_last(&p->x) && kernel_volume(g) < 256 ? 64 : 16;
    const bool streams = plan->in_place && !g->transposed && can_sum_in_y(p) && is_f32_by_pixel(&p->y);
    tiling->total[DIM_C] = g->groups, tiling->unit[DIM_C] = 16;
    tiling->size[DIM_C] = even_part(g->groups, streams ? 128 : clamp64(8192 / pixels, least, 128), 16);
    shape_box(p, plan, fmin(machine.l2_bytes / (streams ? 1 : 4), MAX_WINDOW_FLOATS * sizeof(float) / 2.0));

    const double sums = (double)box_cells(tiling->size) * (double)plan->axes[2].phases;
    if ((window_pixels(p, plan, tiling->size) + sums) * (double)tiling->size[DIM_C] < MAX_WINDOW_FLOATS)
        plan->outline.cycles = makespan(&(struct sizing){p, plan}, tiling, 1);
}

static void divide(const struct problem *p, int64_t workers, void *state) {
    struct depthwise_plan *plan = state;
    const int64_t *size = plan->tiling.size, taps = kernel_volume(&p->g),
                  sums = box_cells(size) * plan->axes[2].phases * size[DIM_C];
    int64_t used = 16; /* for the first channel of the weights that the worker holds */
    plan->at_source = take_floats(&used, plan->in_place ? 0 : (int64_t)window_pixels(p, plan, size) * size[DIM_C]);
    plan->at_weights = take_floats(&used, taps * padded_row(size[DIM_C]));
    plan->at_sums = take_floats(&used, sums);
    plan->at_spare = take_floats(&used, needs_spare(p) ? sums : 0);
    plan->outline.worker_bytes = used * sizeof(float);
    balance(&plan->tiling, workers, makespan, &(struct sizing){p, plan});
    plan->outline.tiles =
        tiling_count(&plan->tiling) * (p->finish.call ? plan->axes[0].phases * plan->axes[1].phases : 1);
}

struct stencil aim_stencil(const struct polyphase axes[3], const struct window *w, const int64_t phases[3],
                           const struct stage *weights, const struct stage *cells) {
    struct stencil s = {.x = w->source.data, .weights = weights->data, .y = cells->data, w->input.count[DIM_C]};
    for (int a = 0; a < 3; a++) {
        const struct polyphase *axis = &axes[a];
        const struct band *band = band_of(axis, phases[a]);
        const int d = DIM_D + a;
        const int64_t tap_phase = band->tap_phase + phases[a] - band->first_phase,
                      first = band->taps ? weight_tap(axis, tap_phase, band->taps, 0) : 0;
        s.weights += first * weights->stride[d];
        s.axes[a] = (struct stencil_axis){w->cells.count[d],
                                          band->taps,
                                          w->input.count[d],
                                          band->offset,
                                          axis->cell_step,
                                          axis->tap_step,
                                          w->source.stride[d],
                                          cells->stride[d],
                                          (weight_tap(axis, tap_phase, band->taps, 1) - first) * weights->stride[d]};
    }
    return s;
}

static struct stage load_taps(const struct view *weight, const struct box *channels, float *room, int64_t *held) {
    const struct box taps = {
        .start[DIM_N] = channels->start[DIM_C],
        .count = {channels->count[DIM_C], 1, weight->shape[DIM_D], weight->shape[DIM_H], weight->shape[DIM_W]},
        UNIT_STEPS};
    struct stage stage = stage_by_pixel(room, &taps, padded_row(channels->count[DIM_C]));
    stage.stride[DIM_N] = 1; /* a group is the weight's first dimension */
    if (*held != taps.start[DIM_N]) stage_load(&stage, weight, &taps);
    *held = taps.start[DIM_N];
    return stage;
}

/* Narrows the input to the pixels that are no zeros of padding, and sets the source. */
static void open_filled_window(const struct sizing *run, struct window *w, float *scratch) {
    for (int d = DIM_D; d < DIMS; d++) {
        const struct extent filled = w->filled[d - DIM_D] = filled_extent(&run->p->g, &w->input, d - DIM_D);
        w->input.start[d] += filled.first * w->input.step[d], w->input.count[d] = filled.end - filled.first;
    }
    w->source = stage_by_pixel(scratch + run->plan->at_source, &w->input, w->input.count[DIM_C]);
    if (box_pixels(&w->input) == 0) return;
    if (run->plan->in_place) w->source = stage_in_place(&run->p->x, &w->input);
    else load_input(run->p, &w->input, &w->source, NULL);
}

static void run_phases(const struct sizing *run, const struct window *w, const struct stage *weights, int64_t phases[3],
                       int64_t tile, float *scratch) {
    const struct problem *p = run->p;
    const struct depthwise_plan *plan = run->plan;
    const int64_t channels = w->cells.count[DIM_C], cell = channels * plan->axes[2].phases;
    struct stage cells = stage_by_pixel(scratch + plan->at_sums, &w->cells, cell);
    cells.phase_stride = channels;
    struct sums sums = {w->cells,    cells, cells.data, scratch + plan->at_spare, box_pixels(&w->cells) * cell,
                        .tile = tile};
    place_sums(&p->g, plan->axes, w, phases, &sums);
    if (box_pixels(&sums.box) == 0) return;
    /* Cells are not shifted, so only the last are cropped, and the stencils stop short of those. */
    const int64_t period = plan->axes[2].phases, width = sums.box.count[DIM_W];
    move_sums_to_y(p, &cells, &sums);
    struct bounds bounds = {-INFINITY, INFINITY};
    sums.activated = !sums.values && !p->residual.present && activation_bounds(p, &bounds);
    for (phases[2] = 0; phases[2] < min64(period, width); phases[2]++) {
        struct stencil s = aim_stencil(plan->axes, w, phases, weights, &cells);
        s.bias = p->biases + w->cells.start[DIM_C], s.least = bounds.least, s.most = bounds.most;
        s.y += phases[2] * cells.phase_stride;
        for (int a = 0; a < 3; a++) {
            s.axes[a].first -= w->filled[a].first;
            s.axes[a].cells = a < 2 ? sums.box.count[DIM_D + a] : ceil_div(width - phases[2], period);
        }
        for (int64_t n = 0; n < w->cells.count[DIM_N]; n++, s.x += w->source.stride[DIM_N], s.y += cells.stride[DIM_N])
            stencil_kernels()->apply(&s);
    }
    finish_tile(p, &sums);
}

static void run_tile(void *job, int64_t tile, void *room) {
    const struct sizing *run = job;
    const struct problem *p = run->p;
    const struct depthwise_plan *plan = run->plan;
    float *scratch = room;
    /* Tiles follow the memory of y. */
    const bool channels_last = view_is_channels_last(&p->y);
    int64_t number = tile, first, channels;
    if (channels_last) take_part(&number, p->g.groups, plan->tiling.size[DIM_C], &first, &channels);
    struct window w = locate_window(&p->g, plan->axes, &plan->tiling, &number);
    if (!channels_last) take_part(&number, p->g.groups, plan->tiling.size[DIM_C], &first, &channels);
    if (box_pixels(&w.cells) == 0) return;
    w.cells.start[DIM_C] = w.input.start[DIM_C] = first, w.cells.count[DIM_C] = w.input.count[DIM_C] = channels;
    open_filled_window(run, &w, scratch);
    const struct stage weights = load_taps(&p->weight, &w.cells, scratch + plan->at_weights, room);
    const int64_t rows = plan->axes[0].phases * plan->axes[1].phases;
    for (int64_t i = 0; i < rows; i++)
        run_phases(run, &w, &weights, (int64_t[]){i / plan->axes[1].phases, i % plan->axes[1].phases, 0},
                   tile * rows + i, scratch);
}

static bool run(struct call *call, const struct problem *p, const void *state, char *shared) {
    (void)shared;
    const struct depthwise_plan *plan = state;
    for (int w = 0; w < call->workers; w++) *(int64_t *)worker_scratch(call, w) = -1;
    call_parallel(call, tiling_count(&plan->tiling), run_tile, &(struct sizing){p, plan});
    return true;
}

const struct algorithm depthwise_algorithm = {"depthwise", estimate, divide, run};
