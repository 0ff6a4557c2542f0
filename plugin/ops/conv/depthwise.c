#include "plugin/ops/conv/depthwise.h"

#include <math.h>

enum { MAX_TAPS = 1 << 14, MAX_EDGE_CELLS = 4, MAX_WINDOW_FLOATS = 1 << 20 };

static double window_pixels(const struct depthwise_plan *plan, const int64_t size[TILING_DIMS]) {
    double pixels = (double)size[DIM_N];
    for (int a = 0; a < 3; a++) pixels *= (double)window_extent(&plan->axes[a], size[DIM_D + a]);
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
    const double each = window_pixels(s->plan, tiling->size) * (s->plan->clips ? 1 : copy_cycles(&s->p->x, true)) +
                        cells * (taps * 1.4 * costs->fma + phases * copy_cycles(&s->p->y, true)) +
                        taps * costs->transpose;
    const int64_t tiles = tiling_count(tiling);
    return equal_makespan((vectors * each + costs->tile + phases * costs->product) * (double)tiles, tiles, workers);
}

/* Halves the box, where that loses least of its window's sharing, until it fits in that many bytes. */
static void shape_box(struct depthwise_plan *plan, double bytes) {
    int64_t *size = plan->tiling.size;
    const double room = bytes / sizeof(float) / (double)size[DIM_C];
    while (window_pixels(plan, size) + (double)box_cells(size) * (double)plan->axes[2].phases > room) {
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
    plan->outline = (struct outline){"depthwise", IMPOSSIBLE, .multiplies_padding = true};
    if (g->in_channels != 1 || g->out_channels != 1 || g->groups == 1 || is_integer(p) || kernel_volume(g) > MAX_TAPS ||
        !has_polyphase_form(g))
        return;
    for (int a = 0; a < 3; a++) cut_phases(&g->axes[a], g->transposed, a, false, &plan->axes[a]);
    struct tiling *tiling = &plan->tiling;
    *tiling = tiling_of_cells(plan->axes, g->batch);

    plan->clips = has_plain_input(p) && is_f32_by_pixel(&p->x) && g->padding_mode == PAD_ZEROS;
    for (int a = 0; a < 3; a++) {
        const int64_t edges = window_extent(&plan->axes[a], 1) - 1;
        plan->clips &= edges <= MAX_EDGE_CELLS && 3 * edges <= plan->axes[a].cells * plan->axes[a].cell_step;
    }
    plan->outline.multiplies_padding = !plan->clips;
    /* Transposing a channels-first image is quickest on long rows of one vector's channels. Small images take more, or
     * setting tiles up would be most of the work. With no copy at either end, whole pixels stream best. */
    const int64_t pixels = p->y.shape[DIM_D] * p->y.shape[DIM_H] * p->y.shape[DIM_W];
    const int64_t least = view_is_channels_last(&p->x) && kernel_volume(g) < 256 ? 64 : 16;
    const bool streams = plan->clips && !g->transposed && can_sum_in_y(p) && is_f32_by_pixel(&p->y);
    tiling->total[DIM_C] = g->groups, tiling->unit[DIM_C] = 16;
    tiling->size[DIM_C] = even_part(g->groups, streams ? 512 : clamp64(8192 / pixels, least, 128), 16);
    shape_box(plan, fmin(machine.l2_bytes / (streams ? 1 : 4), MAX_WINDOW_FLOATS * sizeof(float) / 2.0));

    const double sums = (double)box_cells(tiling->size) * (double)plan->axes[2].phases;
    if ((window_pixels(plan, tiling->size) + sums) * (double)tiling->size[DIM_C] < MAX_WINDOW_FLOATS)
        plan->outline.cycles = makespan(&(struct sizing){p, plan}, tiling, 1);
}

static void divide(const struct problem *p, int64_t workers, void *state) {
    struct depthwise_plan *plan = state;
    const int64_t *size = plan->tiling.size, taps = kernel_volume(&p->g),
                  sums = box_cells(size) * plan->axes[2].phases * size[DIM_C];
    int64_t used = 0;
    plan->at_source = take_floats(&used, plan->clips ? 0 : (int64_t)window_pixels(plan, size) * size[DIM_C]);
    plan->at_weights = take_floats(&used, taps * size[DIM_C]);
    plan->at_taps = take_floats(&used, taps * FLOATS_IN(struct tap));
    plan->at_sums = take_floats(&used, sums);
    plan->at_spare = take_floats(&used, needs_spare(p) ? sums : 0);
    plan->outline.worker_bytes = used * sizeof(float);
    balance(&plan->tiling, workers, makespan, &(struct sizing){p, plan});
    plan->outline.tiles =
        tiling_count(&plan->tiling) * (p->finish.call ? plan->axes[0].phases * plan->axes[1].phases : 1);
}

void aim_stencil(const struct polyphase axes[3], const struct window *w, const int64_t phases[3],
                 const struct extent *reach, const struct stage *weights, struct tap *taps, struct stencil *s) {
    *s = (struct stencil){
        .x = w->source.data, .weights = weights->data, .channels = w->input.count[DIM_C], .taps = taps, .tap_count = 1};
    taps[0] = (struct tap){0, 0};
    /* The taps so far are repeated along each further axis. The first copy, in place, comes last. */
    for (int a = 2; a >= 0; a--) {
        const struct polyphase *axis = &axes[a];
        const struct band *band = band_of(axis, phases[a]);
        const int64_t tap_phase = band->tap_phase + phases[a] - band->first_phase, pixel = w->source.stride[DIM_D + a];
        const int64_t first = reach ? reach[a].first : 0, count = reach ? reach[a].end - first : band->taps;
        for (int64_t j = count - 1; j >= 0; j--) {
            const int64_t r = first + j;
            const int64_t x = (band->offset + r * axis->tap_step) * pixel,
                          weight = weight_tap(axis, tap_phase, band->taps, r) * weights->stride[DIM_D + a];
            for (int64_t i = 0; i < s->tap_count; i++)
                taps[j * s->tap_count + i] = (struct tap){taps[i].x + x, taps[i].weight + weight};
        }
        s->tap_count *= count;
        if (a == 2) s->run = axis->tap_step == axis->cell_step ? count : 1;
        s->counts[a] = w->cells.count[DIM_D + a];
        s->x_strides[a] = axis->cell_step * pixel;
    }
}

static struct stage load_taps(const struct view *weight, const struct box *channels, float *room) {
    const struct box taps = {
        .start[DIM_N] = channels->start[DIM_C],
        .count = {channels->count[DIM_C], 1, weight->shape[DIM_D], weight->shape[DIM_H], weight->shape[DIM_W]},
        UNIT_STEPS};
    struct stage stage = stage_by_pixel(room, &taps, round_up(channels->count[DIM_C], 16));
    stage.stride[DIM_N] = 1; /* a group is the weight's first dimension */
    stage_load(&stage, weight, &taps);
    return stage;
}

/* Cells of one phase that all take the same taps. */
struct block {
    const struct sizing *run;
    const struct window *w;
    const struct stage *weights, *sums;
    const int64_t *phases;
    struct tap *taps;
    struct bounds bounds;
    int64_t ends[3]; /* of all the phase's cells */
    struct extent cells[3], reach[3];
};

static void apply_block(const struct block *b) {
    struct stencil s;
    aim_stencil(b->run->plan->axes, b->w, b->phases, b->reach, b->weights, b->taps, &s);
    s.bias = b->run->p->biases + b->w->cells.start[DIM_C];
    s.least = b->bounds.least, s.most = b->bounds.most;
    s.y = b->sums->data + b->phases[2] * b->sums->phase_stride;
    for (int a = 0; a < 3; a++) {
        s.counts[a] = b->cells[a].end - b->cells[a].first, s.y_strides[a] = b->sums->stride[DIM_D + a];
        s.x += b->cells[a].first * s.x_strides[a], s.y += b->cells[a].first * s.y_strides[a];
    }
    for (int64_t n = 0; n < b->w->cells.count[DIM_N];
         n++, s.x += b->w->source.stride[DIM_N], s.y += b->sums->stride[DIM_N])
        stencil_kernels()->apply(&s);
}

/* Cuts this axis and those after it. The cells whose taps all lie inside go together, and the others one by one. */
static void cut_block(struct block *b, int a) {
    if (a == 3) {
        apply_block(b);
        return;
    }
    const struct polyphase *axis = &b->run->plan->axes[a];
    const struct band *band = band_of(axis, b->phases[a]);
    const struct extent *filled = &b->w->filled[a];
    for (int64_t cell = 0; cell < b->ends[a]; cell = b->cells[a].end) {
        b->cells[a] = (struct extent){cell, b->ends[a]}, b->reach[a] = (struct extent){0, band->taps};
        if (b->run->plan->clips && band->taps) {
            const int64_t pixel = band->offset + cell * axis->cell_step,
                          slack = filled->end - 1 - pixel - (band->taps - 1) * axis->tap_step;
            int64_t start, count = band->taps;
            const int64_t first =
                clip_cells(pixel - filled->first, axis->tap_step, filled->end - filled->first, &start, &count);
            b->reach[a] = (struct extent){first, first + count};
            b->cells[a].end = min64(cell + 1 + (count == band->taps ? slack / axis->cell_step : 0), b->ends[a]);
        }
        cut_block(b, a + 1);
    }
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
        struct block block = {
            run,     w,
            weights, &cells,
            phases,  (struct tap *)(scratch + plan->at_taps),
            bounds,  .ends = {sums.box.count[DIM_D], sums.box.count[DIM_H], ceil_div(width - phases[2], period)}};
        cut_block(&block, 0);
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
    if (plan->clips) w.source = stage_in_place(&p->x, &w.input);
    else open_window(p, &w, (struct window_room){scratch + plan->at_source, channels, .fresh = true});
    for (int a = 0; a < 3 && plan->clips; a++) w.filled[a] = filled_extent(&p->g, &w.input, a);
    const struct stage weights = load_taps(&p->weight, &w.cells, scratch + plan->at_weights);
    const int64_t rows = plan->axes[0].phases * plan->axes[1].phases;
    for (int64_t i = 0; i < rows; i++)
        run_phases(run, &w, &weights, (int64_t[]){i / plan->axes[1].phases, i % plan->axes[1].phases, 0},
                   tile * rows + i, scratch);
}

static bool run(struct call *call, const struct problem *p, const void *state, char *shared) {
    (void)shared;
    const struct depthwise_plan *plan = state;
    call_parallel(call, tiling_count(&plan->tiling), run_tile, &(struct sizing){p, plan});
    return true;
}

const struct algorithm depthwise_algorithm = {"depthwise", estimate, divide, run};
