/* The gradients of a layer whose groups have one channel in and one out, as stencils over dy with vectors along
 * channels. Inputs at the image's edge get stencils of their own, so nothing is padded. */
#include "plugin/kernels/stencil.h"
#include "plugin/ops/conv/backward.h"
#include "plugin/ops/conv/depthwise.h"

enum { WINDOW_FLOATS = 64 << 10 };

bool has_depthwise_gradients(const struct geometry *g) {
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++)
        if (axis->dilation > 1 || axis->kernel > STENCIL_MAX_TAPS) return false;
    return g->in_channels == 1 && g->out_channels == 1 && g->groups >= 4 && g->batch > 0 &&
           kernel_volume(g) <= STENCIL_MAX_TAPS;
}

/* The most cells of dy that a box of that size reaches. */
static double window_pixels(const struct geometry *g, const int64_t box[DIMS]) {
    double pixels = (double)box[DIM_N];
    for (int a = 0; a < 3; a++)
        pixels *= (double)min64((box[DIM_D + a] - 1) * g->axes[a].stride + g->axes[a].kernel, g->axes[a].out);
    return pixels;
}

void depthwise_gradient_plan(const struct gradients *p, struct depthwise_boxes *plan, int64_t *used) {
    const struct geometry *g = &p->g;
    const struct box all = whole_input(g);
    /* Transposing a channels-first image is quickest on long rows of one vector's channels. */
    plan->channels = even_part(g->groups, is_f32_by_pixel(&p->dy) ? 64 : 16, 16);
    plan->pixels = 2048;
    do plan->count = cut_box(&all, plan->pixels /= 2, plan->size);
    while (plan->pixels > 1 && window_pixels(g, plan->size) * (double)plan->channels > WINDOW_FLOATS);
    plan->at_window = take_floats(used, (int64_t)window_pixels(g, plan->size) * plan->channels);
}

/* A box of the input, and a stage by pixel for each of the three things that a stencil joins. */
struct tile {
    const struct geometry *g;
    struct box input, window;
    struct stage pixels, dy, taps;
    struct stencil stencil;
    void (*kernel)(const struct stencil *stencil);
};

/* Inputs from `input` on, each of which reaches dy through the same taps. */
struct segment {
    int64_t input, tap, taps;
};

static void apply_segments(struct tile *t, const struct segment segments[3]) {
    struct stencil *s = &t->stencil;
    s->y = t->pixels.data;
    stencil_start(s);
    for (int a = 0; a < 3; a++) {
        const struct axis *axis = &t->g->axes[a];
        const struct segment *segment = &segments[a];
        const int d = DIM_D + a;
        const int64_t cell = segment->input * axis->stride + segment->tap - axis->pad - t->window.start[d];
        s->y += (segment->input - t->input.start[d]) * t->pixels.stride[d];
        if (segment->taps == 0) s->taps = 0;
        else
            stencil_repeat(s, segment->taps, (int64_t[]){cell * t->dy.stride[d], t->dy.stride[d]},
                           (int64_t[]){segment->tap * t->taps.stride[d], t->taps.stride[d]});
    }
    s->x = t->dy.data;
    for (int64_t n = 0; n < t->input.count[DIM_N]; n++, s->x += t->dy.stride[DIM_N], s->y += t->pixels.stride[DIM_N])
        t->kernel(s);
}

static void cut_segments(struct tile *t, int a, struct segment segments[3]) {
    if (a == 3) {
        apply_segments(t, segments);
        return;
    }
    const struct axis *axis = &t->g->axes[a];
    const int d = DIM_D + a;
    const int64_t end = t->input.start[d] + t->input.count[d];
    for (int64_t input = t->input.start[d], count; input < end; input += count) {
        const int64_t cell = input * axis->stride - axis->pad, tap = max64(-cell, 0);
        const int64_t taps = max64(min64(axis->kernel, axis->out - cell) - tap, 0);
        count = taps == axis->kernel ? min64((axis->out - cell - taps) / axis->stride + 1, end - input) : 1;
        segments[a] = (struct segment){input, tap, taps};
        t->stencil.counts[a] = count;
        t->stencil.x_strides[a] = count > 1 ? axis->stride * t->dy.stride[d] : 0;
        t->stencil.y_strides[a] = t->pixels.stride[d];
        cut_segments(t, a + 1, segments);
    }
}

/* Takes the image where it lies, or else a copy in `room`. */
static struct stage by_pixel(const struct view *image, const struct box *box, float *room) {
    if (is_f32_by_pixel(image) && box_pixels(box) > 0) return stage_in_place(image, box);
    const struct stage stage = stage_by_pixel(room, box, box->count[DIM_C]);
    stage_load(&stage, image, box);
    return stage;
}

static void run_stencils(struct tile *t, const struct view *dy, float *room) {
    t->window =
        reached_cells(t->g, &t->input,
                      &(struct box){.count = {1, 1, t->g->axes[0].kernel, t->g->axes[1].kernel, t->g->axes[2].kernel}});
    t->window.start[DIM_C] = t->input.start[DIM_C];
    t->stencil.channels = t->window.count[DIM_C] = t->input.count[DIM_C];
    t->dy = by_pixel(dy, &t->window, room);
    t->stencil.weights = t->taps.data;
    t->stencil.bias = NULL;
    struct segment segments[3];
    cut_segments(t, 0, segments);
}

void depthwise_weight_add(const struct gradients *p, const struct weight_plan *plan, const struct box *input,
                          const struct sums *sums, float *scratch) {
    struct tile t;
    t.g = &p->g, t.kernel = stencil_kernels()->correlate;
    t.input = *input;
    t.input.start[DIM_C] = sums->box.start[DIM_N], t.input.count[DIM_C] = sums->box.count[DIM_N];
    t.pixels = by_pixel(&p->x, &t.input, scratch + plan->at_operand);
    t.taps = sums->stage;
    run_stencils(&t, &p->dy, scratch + plan->depthwise.at_window);
}

void depthwise_data_plan(const struct gradients *p, struct data_plan *plan) {
    const struct depthwise_boxes *boxes = &plan->depthwise;
    depthwise_gradient_plan(p, &plan->depthwise, &plan->scratch_floats);
    plan->tiles = boxes->count * ceil_div(p->g.groups, boxes->channels);
    plan->at_operand = take_floats(&plan->scratch_floats, kernel_volume(&p->g) * boxes->channels);
    plan->at_sums = take_floats(&plan->scratch_floats, boxes->pixels * boxes->channels);
    plan->at_spare = take_floats(&plan->scratch_floats, boxes->pixels * boxes->channels);
}

void depthwise_data_tile(const struct gradients *p, const struct data_plan *plan, int64_t number, float *scratch) {
    const struct depthwise_boxes *boxes = &plan->depthwise;
    const struct box all = whole_input(&p->g);
    /* Tiles follow the memory of dx. */
    const int64_t blocks = plan->tiles / boxes->count;
    const bool channels_first = !view_is_channels_last(&p->dx);
    int64_t block = channels_first ? number / boxes->count : number;
    struct tile t;
    t.g = &p->g, t.kernel = stencil_kernels()->apply;
    t.input = box_part(&all, boxes->size, channels_first ? number % boxes->count : number / blocks);
    take_part(&block, p->g.groups, boxes->channels, &t.input.start[DIM_C], &t.input.count[DIM_C]);
    const int64_t channels = t.input.count[DIM_C];
    t.taps = load_depthwise_taps(&p->weight, t.input.start[DIM_C], channels, scratch + plan->at_operand);
    t.pixels = stage_by_pixel(scratch + plan->at_sums, &t.input, channels);
    run_stencils(&t, &p->dy, scratch + boxes->at_window);
    store_sums(&p->dx, &(struct sums){t.input, t.pixels, t.pixels.data, scratch + plan->at_spare,
                                      box_pixels(&t.input) * channels});
}
