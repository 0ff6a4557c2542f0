/* The form and the tiles of the col2im algorithm. */
#include "plugin/ops/conv/col2im/col2im.h"
#include "plugin/ops/conv/epilogue.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* In floats: sums, products and staged weights share the second-level cache. */
enum { SUMS_FLOATS = 48 << 10, PRODUCT_FLOATS = 16 << 10, WEIGHT_FLOATS = 512 << 10, MAX_TAPS = 2048 };

const struct problem *as_transposed(const struct problem *p, struct problem *room) {
    if (p->g.transposed) return p;
    *room = *p;
    room->g = with_taps_reversed(p->g);
    room->weight = reversed_taps(weight_of_group(p, 0));
    return room;
}

bool col2im_reads_in_place(const struct problem *p, enum col2im_form form) {
    const struct view *x = &p->x;
    if (x->dtype != DTYPE_F32 || x->block > 1 || !has_plain_input(p)) return false;
    if (form == COL2IM_PIXELS) return !view_is_channels_last(x);
    return x->stride[DIM_C] == 1 || view_elements(x) <= 16384;
}

/* Whether each input channel's weights are one dense row in the order of the form's products. */
static bool weight_fits(const struct problem *p, const struct col2im_plan *plan) {
    const int64_t channels = plan->tiling.size[DIM_C];
    const struct box part = {.count = {1, channels, plan->taps[0], plan->taps[1], plan->taps[2]}};
    struct stage stage = stage_of_weights(NULL, &part, plan->form == COL2IM_CHANNELS, 0);
    /* Smaller parts must fit too. */
    if (plan->form == COL2IM_CHANNELS && p->g.out_channels % channels != 0) return false;
    for (int a = plan->cuts_taps ? 4 - p->g.rank : 0; a < 3; a++)
        if (plan->taps[a] < p->g.axes[a].kernel) return false;
    /* With vectors along pixels, weights are read down their columns, which must then be close. */
    return borrow_weights(&stage, &p->weight, &part) &&
           (plan->form != COL2IM_PIXELS || llabs(stage.stride[DIM_N]) < 256);
}

/* The most inputs that reach `outputs` cells through `taps`. */
static int64_t inputs_for(const struct axis *axis, int64_t outputs, int64_t taps) {
    return min64(axis->in, (outputs - 1 + (taps - 1) * axis->dilation) / axis->stride + 1);
}

static int64_t product_columns(const struct col2im_plan *plan, const struct tiling *tiling) {
    return tiling->size[DIM_C] * plan->taps[0] * plan->taps[1] * plan->taps[2];
}

/* Few pixels stream the weights along their rows, and few columns the input along its own. */
static int choose_depth(const struct col2im_plan *plan, int64_t pixels) {
    if (plan->form == COL2IM_PIXELS) return 64;
    if (pixels <= 18) return 16;
    return product_columns(plan, &plan->tiling) <= 64 ? 256 : 64;
}

/* A row first, but not so long that a tile has no rows left to share its halo. A tile holds whole cells, unless the
 * stride is longer than it is. */
static void shape_pixels(const struct geometry *g, struct col2im_plan *plan) {
    struct tiling *tiling = &plan->tiling;
    int64_t room = max64(SUMS_FLOATS / (tiling->size[DIM_C] * tiling->size[DIM_GROUPS]), 1);
    for (int a = 2; a >= 0; a--) {
        const struct axis *axis = &g->axes[a];
        int64_t rows = 1;
        for (int b = 0; b < a; b++) rows *= min64(g->axes[b].out, 4 * plan->taps[b]);
        const int64_t most = max64(room / rows, min64(4 * plan->taps[a], 4096));
        tiling->total[DIM_D + a] = axis->out;
        tiling->unit[DIM_D + a] = min64(most, axis->out) >= axis->stride ? axis->stride : 1;
        tiling->size[DIM_D + a] = even_part(axis->out, most, tiling->unit[DIM_D + a]);
        room = max64(room / tiling->size[DIM_D + a], 1);
    }
    tiling->total[DIM_N] = g->batch, tiling->size[DIM_N] = even_part(g->batch, room, 1), tiling->unit[DIM_N] = 1;
}

static void shape_tile(const struct problem *p, struct col2im_plan *plan) {
    const struct geometry *g = &p->g;
    /* Taps that are far apart share few inputs, so they go one at a time. */
    int64_t taps = 1, pixels = g->batch;
    for (int a = 2; a >= 0; a--) {
        const struct axis *axis = &g->axes[a];
        const bool apart = axis->dilation > 1 && kernel_reach(axis) / axis->stride > (a == 2 ? 64 : 8);
        const int64_t most =
            plan->cuts_taps && a == 3 - g->rank ? min64(axis->stride, MAX_TAPS / taps) : MAX_TAPS / taps;
        taps *= plan->taps[a] = apart ? 1 : even_part(axis->kernel, most, 1);
        pixels *= axis->in;
    }
    /* Few pixels leave room for long rows of weights, which stream best. */
    const int64_t columns = plan->cuts_taps ? 1 : pixels <= 64 && plan->form != COL2IM_PIXELS ? 1024 : 384;
    const int64_t most = max64(min64(columns, WEIGHT_FLOATS / max64(g->in_channels, 1)) / taps, 1);
    const int64_t channels = min64(even_part(g->out_channels, most, most < 16 ? 1 : 16), g->out_channels);
    const int64_t groups = channels < g->out_channels || p->integers.has_weight_zero_points
                               ? 1
                               : even_part(g->groups, 16 / max64(min64(g->in_channels, g->out_channels), 1), 1);
    struct tiling *tiling = &plan->tiling;
    *tiling = tiling_new();
    tiling->total[DIM_C] = g->out_channels, tiling->size[DIM_C] = channels;
    /* The channel form reads weights in place only in the parts that it has. */
    tiling->unit[DIM_C] = groups == 1 && plan->form != COL2IM_CHANNELS;
    tiling->total[DIM_GROUPS] = g->groups, tiling->size[DIM_GROUPS] = groups, tiling->unit[DIM_GROUPS] = 1;
    shape_pixels(g, plan);
    plan->pixels = clamp64(PRODUCT_FLOATS / product_columns(plan, tiling), 64, 1024);
    plan->pixels = clamp64(WEIGHT_FLOATS / max64(g->in_channels * groups, 1), 1, plan->pixels);
    if (plan->form != COL2IM_PIXELS && pixels > 256)
        plan->pixels = min64(plan->pixels, max64(COL2IM_PREFETCH_FLOATS / max64(g->in_channels, 1), 48));
    plan->weight_in_place = weight_fits(p, plan);
    plan->depth = choose_depth(plan, pixels);
}

struct sizing {
    const struct problem *p;
    const struct col2im_plan *plan;
};

/* Of one group's product with one part of the taps, over that many pixels, and of its overlap-add. */
static double product_cycles(const struct problem *p, const struct col2im_plan *plan, const struct tiling *tiling,
                             double pixels) {
    const struct costs *costs = &machine.costs;
    const int64_t lanes = costs->lanes, columns = product_columns(plan, tiling), *size = tiling->size,
                  width = inputs_for(&p->g.axes[2], size[DIM_W], plan->taps[2]);
    const double in = (double)p->g.in_channels, calls = (double)ceil_div((int64_t)pixels, plan->pixels);
    const double add = 2.5, start_run = 5; /* for a vector, and for a run of them */
    double vectors, adds;
    if (plan->form == COL2IM_PIXELS) {
        vectors = (double)columns * (pixels + calls * (double)lanes / 2) / (double)lanes;
        adds = (double)columns * pixels / (double)width * (add * (double)ceil_div(width, lanes) + start_run) +
               calls * costs->product / 3 * (double)columns / (double)size[DIM_C];
    } else {
        const int64_t run = plan->taps[2] * (plan->form == COL2IM_CHANNELS ? size[DIM_C] : 1);
        vectors = pixels * (double)ceil_div(columns, lanes) * (columns <= lanes ? 1.2 : 1);
        /* With one run for each pixel, each overlaps the last, and waits for its store. */
        const double stall = columns == run && plan->taps[2] > p->g.axes[2].stride ? 12 : 0;
        adds = pixels * (double)columns / (double)run * (add * (double)ceil_div(run, lanes) + start_run + 2 + stall);
    }
    /* Weights in place are read along rows that lie far apart, which the cache serves worse than a pack. */
    const double all_weights = (double)view_elements(&p->weight) * sizeof(float), unpacked = 1.45;
    const double reads = (double)tiling_count(tiling) * (double)size[DIM_GROUPS] * in * (double)columns *
                         sizeof(float) / (all_weights + 1);
    const double memory = in * (double)columns * sizeof(float) / (all_weights + 1) *
                          weight_cycles(all_weights, fmax(reads, 1)) / fmax(reads, 1);
    double cycles = overlapped(vectors * (in * costs->fma * (all_weights > machine.l2_bytes / 2 ? unpacked : 1.25) + 2),
                               memory * unpacked) +
                    adds + calls * 2 * costs->product;
    /* The planes of several images do not follow each other. */
    const bool spans_images = size[DIM_N] > 1 && 2 * pixels <= (double)(size[DIM_N] * plan->pixels);
    if (!col2im_reads_in_place(p, plan->form) || (plan->form == COL2IM_PIXELS && spans_images))
        cycles += pixels * in / (double)lanes *
                  (copy_cycles(&p->x, plan->form != COL2IM_PIXELS) +
                   (p->load.call && plan->form == COL2IM_PIXELS ? costs->copy : 0));
    return cycles;
}

static double makespan(const void *closure, const struct tiling *tiling, int64_t workers) {
    const struct problem *p = ((const struct sizing *)closure)->p;
    const struct col2im_plan *plan = ((const struct sizing *)closure)->plan;
    const struct costs *costs = &machine.costs;
    const int64_t *size = tiling->size, tiles = tiling_count(tiling);
    double pixels = (double)size[DIM_N], products = (double)(tiles * size[DIM_GROUPS]);
    for (int a = 0; a < 3; a++) {
        pixels *= (double)inputs_for(&p->g.axes[a], size[DIM_D + a], plan->taps[a]);
        products *= (double)ceil_div(p->g.axes[a].kernel, plan->taps[a]);
    }
    const double weights = (double)p->g.in_channels * (double)product_columns(plan, tiling);
    const double staging = plan->weight_in_place         ? 0
                           : p->weight.stride[DIM_W] < 0 ? 2 * weights
                                                         : weights / costs->lanes * 1.5 * costs->transpose;
    const bool restaged = (double)view_elements(&p->weight) > weights * (double)size[DIM_GROUPS];
    double cycles = products * (product_cycles(p, plan, tiling, pixels) + (restaged ? staging : 0)) +
                    staging * (tiles > 1 ? 2 : 1) + (double)tiles * costs->tile;
    /* A tile with few of a channels-last y's channels writes only a part of each line. The pixel form interleaves its
     * phases, and for such a y its channels too. */
    const int64_t run = size[DIM_C] * size[DIM_GROUPS];
    const bool channels_last = view_is_channels_last(&p->y);
    const double sparse = channels_last ? fmax((double)min64(p->y.shape[DIM_C], 16) / (double)run, 1) : 1;
    const double weaving = plan->form != COL2IM_PIXELS ? 0 : run > 1 && channels_last ? 2 * costs->transpose : 2;
    cycles += (double)view_elements(&p->y) / costs->lanes *
              (1 + weaving + sparse * copy_cycles(&p->y, plan->form == COL2IM_CHANNELS));
    return equal_makespan(cycles, tiles, workers);
}

/* Plans rank by what they cost on two workers. That is more where a few large tiles, once cut, overlap. Returns what
 * the best costs on one. */
static double choose_form(const struct problem *p, bool cuts_taps, double rival, struct col2im_plan *plan) {
    static const char *const names[] = {"col2im_pixels", "col2im_taps", "col2im_channels"};
    const enum col2im_form last = p->g.axes[2].dilation > 1 ? COL2IM_PIXELS : COL2IM_CHANNELS;
    for (enum col2im_form form = COL2IM_PIXELS; form <= last; form++) {
        if (rival == 0 && form != min64(last, COL2IM_TAPS)) continue;
        struct col2im_plan trial = {.outline.name = names[form], .form = form, .cuts_taps = cuts_taps};
        shape_tile(p, &trial);
        trial.outline.cycles = makespan(&(struct sizing){p, &trial}, &trial.tiling, 1);
        if (trial.outline.cycles < plan->outline.cycles) *plan = trial;
    }
    const double alone = plan->outline.cycles;
    struct tiling shared = plan->tiling;
    if (alone > 6 * machine.costs.wake && alone < rival && tiling_count(&shared) <= 3)
        plan->outline.cycles = 2 * balance(&shared, 2, makespan, &(struct sizing){p, plan});
    return alone;
}

/* It multiplies what the definition does, and fills, adds to and copies each output. */
static double least_cycles(const struct problem *p) {
    const struct geometry *g = &p->g;
    double products = (double)g->batch * (double)g->groups * (double)g->in_channels * (double)g->out_channels;
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++)
        products *= (double)min64(axis->in, axis->out / axis->stride) * (double)axis->kernel;
    return (products * machine.costs.fma + 2 * machine.costs.copy * (double)view_elements(&p->y)) / machine.costs.lanes;
}

static void estimate(const struct problem *given, double rival, void *state) {
    struct col2im_plan *plan = state;
    const struct geometry *g = &given->g;
    plan->outline.cycles = IMPOSSIBLE;
    if (!g->transposed && (g->groups > 1 || !has_unit_strides(g) || g->padding_mode != PAD_ZEROS)) return;
    struct problem room;
    const struct problem *p = as_transposed(given, &room);
    if (rival > 0 && least_cycles(p) > rival) return;
    if (choose_form(p, false, rival, plan) * 1.2 > plan->outline.cycles || g->rank == 1) return;
    struct col2im_plan cut = {.outline.cycles = IMPOSSIBLE};
    choose_form(p, true, rival, &cut);
    if (cut.outline.cycles < plan->outline.cycles) *plan = cut;
}

static void divide(const struct problem *given, int64_t workers, void *state) {
    struct col2im_plan *plan = state;
    struct problem room;
    const struct problem *p = as_transposed(given, &room);
    const int64_t *size = plan->tiling.size, columns = round_up(product_columns(plan, &plan->tiling), 16),
                  pixels = padded_row(plan->pixels + 16), inputs = size[DIM_GROUPS] * p->g.in_channels;
    const int64_t width = round_up(size[DIM_W], min64(p->g.axes[2].stride, size[DIM_W])) + 2 * col2im_margin(plan);
    const int64_t sums = size[DIM_N] * size[DIM_C] * size[DIM_GROUPS] * size[DIM_D] * size[DIM_H] * width;
    int64_t used = 16; /* for what the worker remembers */
    plan->at_input = take_floats(&used, inputs * (plan->form == COL2IM_PIXELS ? pixels : plan->pixels));
    plan->at_products = take_floats(&used, columns * pixels);
    plan->at_weights = take_floats(&used, plan->weight_in_place ? 0 : inputs * padded_row(columns));
    plan->at_sums = take_floats(&used, sums);
    plan->at_spare = take_floats(&used, needs_spare(p) ? sums : 0);
    plan->outline.worker_bytes = used * sizeof(float);
    balance(&plan->tiling, workers, makespan, &(struct sizing){p, plan});
    plan->outline.tiles = tiling_count(&plan->tiling);
}

const struct algorithm col2im_algorithm = {"col2im", estimate, divide, col2im_run};
