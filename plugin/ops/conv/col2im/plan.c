/* The form and the tiles of the scatter algorithm. */
#include "plugin/ops/conv/col2im/col2im.h"

#include "plugin/kernels/winograd.h"

#include <math.h>
#include <stdlib.h>

/* In floats: sums, products and staged weights share the second-level cache. */
enum { SUMS_FLOATS = 48 << 10, PRODUCT_FLOATS = 16 << 10, WEIGHT_FLOATS = 512 << 10, MAX_TAPS = 2048 };

bool scatter_reads_in_place(const struct problem *p, enum scatter_form form) {
    const struct view *x = &p->x;
    if (x->dtype != DTYPE_F32 || x->block > 1) return false;
    if (form == SCATTER_PIXELS) return !view_is_channels_last(x);
    return x->stride[DIM_C] == 1 || view_elements(x) <= 16384;
}

/* Whether each input channel's weights are one dense row in the order of the form's products. */
static bool weight_fits(const struct problem *p, const struct scatter_plan *plan) {
    const struct box part = {.count = {1, plan->size[DIM_C], plan->taps[0], plan->taps[1], plan->taps[2]}};
    struct stage stage = stage_of_weights(NULL, &part, plan->form == SCATTER_CHANNELS, 0);
    /* Smaller parts must fit too. */
    if (plan->form == SCATTER_CHANNELS && p->g.out_channels % plan->size[DIM_C] != 0) return false;
    for (int a = plan->lean ? 4 - p->g.rank : 0; a < 3; a++)
        if (plan->taps[a] < p->g.axes[a].kernel) return false;
    /* With vectors along pixels, weights are read down their columns, which must then be close. */
    return borrow_weights(&stage, &p->weight, &part) &&
           (plan->form != SCATTER_PIXELS || llabs(stage.stride[DIM_N]) < 256);
}

/* The most inputs that reach `outputs` cells through `taps`. */
static int64_t inputs_for(const struct axis *axis, int64_t outputs, int64_t taps) {
    return min64(axis->in, (outputs - 1 + (taps - 1) * axis->dilation) / axis->stride + 1);
}

static int64_t product_columns(const struct scatter_plan *plan) {
    return plan->size[DIM_C] * plan->taps[0] * plan->taps[1] * plan->taps[2];
}

static void count_tiles(struct scatter_plan *plan) {
    const struct geometry *g = &plan->g;
    plan->tiles = ceil_div(g->batch, plan->size[DIM_N]) * ceil_div(g->groups, plan->groups) *
                  ceil_div(g->out_channels, plan->size[DIM_C]);
    for (int a = 0; a < 3; a++) plan->tiles *= ceil_div(g->axes[a].out + scatter_shift(plan, a), plan->size[DIM_D + a]);
}

/* A tile holds whole cells, unless the stride is longer than it is, and always whole Winograd tiles. */
static int64_t unit_of(const struct scatter_plan *plan, int a, int64_t size) {
    const int64_t stride = plan->g.axes[a].stride;
    if (a == 1 && plan->rows.points > 1) return stride * plan->rows.outputs;
    return size >= stride ? stride : 1;
}

/* Few pixels stream the weights along their rows, and few columns the input along its own. */
static int choose_depth(const struct scatter_plan *plan, int64_t pixels) {
    if (plan->form == SCATTER_PIXELS) return 64;
    if (pixels <= 18) return 16;
    return product_columns(plan) <= 64 ? 256 : 64;
}

static void shape_tile(const struct problem *p, struct scatter_plan *plan) {
    const struct geometry *g = &plan->g;
    const bool winograd = plan->rows.points > 1;
    /* Taps that are far apart share few inputs, so they go one at a time. */
    int64_t taps = 1, pixels = g->batch;
    for (int a = 2; a >= 0; a--) {
        const struct axis *axis = &g->axes[a];
        const bool apart = axis->dilation > 1 && (axis->kernel - 1) * axis->dilation / axis->stride > (a == 2 ? 64 : 8);
        const int64_t most = plan->lean && a == 3 - g->rank ? min64(axis->stride, MAX_TAPS / taps) : MAX_TAPS / taps;
        taps *= plan->taps[a] = apart ? 1 : even_part(axis->kernel, most, 1);
        pixels *= axis->in;
    }
    /* Few pixels leave room for long rows of weights, which stream best. */
    const int64_t columns = plan->lean ? 1 : winograd ? 128 : pixels <= 64 && plan->form != SCATTER_PIXELS ? 1024 : 384;
    const int64_t channels =
        max64(min64(columns, WEIGHT_FLOATS / max64(g->in_channels * plan->rows.points, 1)) / taps, 1);
    plan->size[DIM_C] = min64(even_part(g->out_channels, channels, channels < 16 ? 1 : 16), g->out_channels);
    plan->groups = plan->size[DIM_C] < g->out_channels || p->integers.has_weight_zero_points || winograd
                       ? 1
                       : even_part(g->groups, 16 / max64(min64(g->in_channels, g->out_channels), 1), 1);

    /* A row first, but not so long that a tile has no rows left to share its halo. */
    int64_t room = max64(SUMS_FLOATS / (plan->size[DIM_C] * plan->groups), 1);
    for (int a = 2; a >= 0; a--) {
        const struct axis *axis = &g->axes[a];
        int64_t rows = 1;
        for (int b = 0; b < a; b++) rows *= min64(g->axes[b].out, 4 * plan->taps[b]);
        const int64_t most = max64(room / rows, min64(4 * plan->taps[a], 4096));
        plan->size[DIM_D + a] =
            even_part(axis->out + scatter_shift(plan, a), most, unit_of(plan, a, min64(most, axis->out)));
        room = max64(room / plan->size[DIM_D + a], 1);
    }
    plan->size[DIM_N] = even_part(g->batch, room, 1);
    plan->pixels = clamp64(PRODUCT_FLOATS / product_columns(plan), 64, 1024);
    plan->pixels = clamp64(WEIGHT_FLOATS / max64(g->in_channels * plan->groups, 1), 1, plan->pixels);
    if (plan->form != SCATTER_PIXELS && pixels > 256)
        plan->pixels = min64(plan->pixels, max64(SCATTER_PREFETCH_FLOATS / max64(g->in_channels, 1), 48));
    if (winograd) plan->pixels = clamp64(PRODUCT_FLOATS / 2 / product_columns(plan), 64, 192);
    plan->weight_in_place = !winograd && weight_fits(p, plan);
    plan->depth = choose_depth(plan, pixels);
    count_tiles(plan);
}

/* Of spreading and combining that many strips, each a Winograd tile high. */
static double transform_cycles(const struct problem *p, const struct scatter_plan *plan, double strips, int64_t width) {
    const double in = (double)plan->g.in_channels, columns = (double)product_columns(plan),
                 vectors = (double)ceil_div(width, gemm_kernels()->lanes);
    const double staging = winograd_rows_read_in_place(p) ? 0 : copy_cycles(&p->x, false) * plan->rows.points;
    return strips * ((3 * in + 2 * columns) * (vectors + 0.8) * plan->rows.points + in * vectors * staging + in + 200);
}

static void estimate(const struct problem *p, struct scatter_plan *plan) {
    const struct geometry *g = &plan->g;
    const struct winograd_rows *rows = &plan->rows;
    const int64_t lanes = gemm_kernels()->lanes, columns = product_columns(plan),
                  width = inputs_for(&g->axes[2], plan->size[DIM_W], plan->taps[2]);
    double pixels = (double)plan->size[DIM_N], products = (double)(plan->tiles * plan->groups);
    for (int a = 0; a < 3; a++) {
        const bool apart = a == 1 && rows->points > 1;
        pixels *= (double)inputs_for(&g->axes[a], plan->size[DIM_D + a], apart ? 1 : plan->taps[a]);
        products *= (double)ceil_div(g->axes[a].kernel, plan->taps[a]);
    }
    const double in = (double)g->in_channels, calls = (double)ceil_div((int64_t)pixels / rows->outputs, plan->pixels);
    double vectors, adds;
    if (plan->form == SCATTER_PIXELS) {
        vectors =
            (double)(columns * rows->points) * (pixels / rows->outputs + calls * (double)lanes / 2) / (double)lanes;
        adds = (double)columns * pixels / (double)width * (double)(2 * ceil_div(width, lanes) + 3) +
               calls * 40 * (double)columns / (double)plan->size[DIM_C];
    } else {
        const int64_t run = plan->taps[2] * (plan->form == SCATTER_CHANNELS ? plan->size[DIM_C] : 1);
        vectors = pixels * (double)ceil_div(columns, lanes) * (columns <= lanes ? 1.2 : 1);
        adds = pixels * (double)columns / (double)run * (double)(2 * ceil_div(run, lanes) + 5);
    }
    const double weights = in * (double)(columns * rows->points), all_weights = (double)view_elements(&p->weight) * 4;
    const bool by_pixel = plan->form != SCATTER_PIXELS, restaged = all_weights > weights * 4 * (double)plan->groups;
    /* The planes of several images do not follow each other. */
    const bool spans_images = plan->size[DIM_N] > 1 && 2 * pixels <= (double)(plan->size[DIM_N] * plan->pixels);
    double each = overlapped(vectors * (in * (all_weights > 600e3 ? 0.6 : 0.5) + 1.5),
                             streaming_cycles(weights * 4, all_weights) * (plan->weight_in_place ? 1.3 : 1)) +
                  adds + calls * 200;
    if (rows->points > 1) each += transform_cycles(p, plan, pixels / (double)(rows->outputs * width), width);
    else if (!scatter_reads_in_place(p, plan->form) || (!by_pixel && spans_images))
        each += pixels * in / (double)lanes * copy_cycles(&p->x, by_pixel);
    const double staging = plan->weight_in_place ? 0 : weights / (double)lanes * 10;
    plan->cycles =
        products * (each + (restaged ? staging : 0)) + staging * (plan->tiles > 1 ? 2 : 1) + (double)plan->tiles * 1000;
    /* A tile with few of a channels-last y's channels writes only a part of each line. */
    const int64_t run = plan->size[DIM_C] * plan->groups;
    const double sparse =
        view_is_channels_last(&p->y) ? fmax((double)min64(p->y.shape[DIM_C], 16) / (double)run, 1) : 1;
    /* The pixel form interleaves its phases, and for such a y its channels too. */
    const double weaving = by_pixel ? 0 : run > 1 && view_is_channels_last(&p->y) ? 14 : 2;
    plan->cycles += (double)view_elements(&p->y) / (double)lanes *
                    (1 + weaving + sparse * copy_cycles(&p->y, plan->form == SCATTER_CHANNELS));
}

/* Cuts one dimension into about `growth` times as many parts; DIMS stands for the groups. Returns whether it can. */
static bool shrink_tile(int d, double growth, struct scatter_plan *plan) {
    const struct geometry *g = &plan->g;
    /* The channel form reads weights in place only in the parts that it has. */
    if (d == DIM_C && plan->form == SCATTER_CHANNELS) return false;
    int64_t *size = d == DIMS ? &plan->groups : &plan->size[d], total = g->groups, unit = 1;
    if (d == DIM_N) total = g->batch;
    if (d == DIM_C) total = plan->groups > 1 ? 1 : g->out_channels;
    if (d >= DIM_D && d < DIMS) {
        total = g->axes[d - DIM_D].out + scatter_shift(plan, d - DIM_D);
        unit = unit_of(plan, d - DIM_D, *size);
    }
    if (*size <= unit || total <= unit) return false;
    const int64_t now = ceil_div(total, *size), parts = max64((int64_t)((double)now * growth), now + 1);
    *size = min64(round_up(ceil_div(total, parts), unit), *size - unit);
    count_tiles(plan);
    return true;
}

static double busiest_worker(const struct scatter_plan *plan, int64_t workers) {
    return plan->cycles / (double)plan->tiles * (double)ceil_div(plan->tiles, workers);
}

/* No sum depends on the tile, so it may shrink, within the same scratch, while the busiest worker gains. */
static void balance(const struct problem *p, int64_t workers, struct scatter_plan *plan) {
    while (plan->tiles < 8 * workers && plan->cycles > 30e3 * (double)plan->tiles) {
        const double growth = fmin(2, (double)round_up(plan->tiles + 1, workers) / (double)plan->tiles);
        struct scatter_plan best = *plan;
        for (int d = 0; d <= DIMS; d++) {
            struct scatter_plan trial = *plan;
            if (!shrink_tile(d, growth, &trial)) continue;
            estimate(p, &trial);
            if (busiest_worker(&trial, workers) < 0.99 * busiest_worker(&best, workers)) best = trial;
        }
        if (best.tiles == plan->tiles) return;
        *plan = best;
    }
}

/* Algorithms are ranked by what they cost on two workers. That is more where a few large tiles, once cut, overlap. */
static void estimate_shared(const struct problem *p, double rival, struct scatter_plan *plan) {
    plan->shared_cycles = plan->cycles;
    if (plan->cycles < 200e3 || plan->cycles > rival || plan->tiles > 3) return;
    struct scatter_plan shared = *plan;
    balance(p, 2, &shared);
    plan->shared_cycles = 2 * busiest_worker(&shared, 2);
}

static void choose_form(const struct problem *p, bool lean, double rival, struct scatter_plan *plan) {
    const enum scatter_form last = p->g.axes[2].dilation > 1 ? SCATTER_PIXELS : SCATTER_CHANNELS;
    for (enum scatter_form form = SCATTER_PIXELS; form <= last; form++) {
        struct scatter_plan trial = {.form = form, .rows = {.outputs = 1, .points = 1}, .g = p->g, .lean = lean};
        shape_tile(p, &trial);
        estimate(p, &trial);
        if (form == SCATTER_PIXELS || trial.cycles < plan->cycles) *plan = trial;
    }
    estimate_shared(p, rival, plan);
}

bool scatter_takes_tiny(const struct problem *p, struct scatter_plan *plan) {
    if (view_elements(&p->y) > 512 || p->g.groups > 4 ||
        (double)view_elements(&p->x) * (double)p->g.out_channels * (double)kernel_volume(&p->g) > 8192)
        return false;
    *plan = (struct scatter_plan){
        p->g.axes[2].dilation > 1 ? SCATTER_PIXELS : SCATTER_TAPS, {.outputs = 1, .points = 1}, .g = p->g};
    shape_tile(p, plan);
    return true;
}

void scatter_choose(const struct problem *p, double rival, struct scatter_plan *plan) {
    choose_form(p, false, rival, plan);
    if (p->g.rank == 1 || plan->shared_cycles < 1.2 * plan->cycles) return;
    struct scatter_plan lean;
    choose_form(p, true, rival, &lean);
    if (lean.shared_cycles < plan->shared_cycles) *plan = lean;
}

void scatter_choose_winograd(const struct problem *p, double rival, struct scatter_plan *plan) {
    const struct geometry *g = &p->g;
    const struct axis *h = &g->axes[1];
    const int64_t taps = ceil_div(h->kernel, h->stride), first = h->pad / h->stride;
    plan->shared_cycles = IMPOSSIBLE;
    if (taps < 2 || taps > WINOGRAD_MAX_POINTS - 2 || h->dilation > 1 || h->pad < 0 || is_integer(p) || p->y.add_to ||
        g->in_channels < 4 || g->out_channels > 24)
        return;
    /* Its points and products have no parts of their own, so they must be small. */
    const double columns = (double)g->axes[0].kernel * (double)h->stride * (double)g->axes[2].kernel;
    if (columns > 384 || (double)g->in_channels * fmax(columns, 32) > WEIGHT_FLOATS / 4.0) return;
    const int64_t cells = min64(h->in + taps - 1, ceil_div(h->out + h->pad, h->stride)) - first;
    if (cells < 2) return;
    int64_t outputs = 2;
    for (int64_t m = 3; m + taps - 1 <= WINOGRAD_MAX_POINTS; m++)
        if (ceil_div(cells, m) * (m + taps - 1) < ceil_div(cells, outputs) * (outputs + taps - 1)) outputs = m;
    *plan = (struct scatter_plan){SCATTER_PIXELS, {(int)outputs, (int)taps, (int)(outputs + taps - 1), first}, .g = *g};
    plan->g.axes[1] = (struct axis){round_up(cells, outputs), h->out, h->stride, h->stride, 1, h->pad % h->stride};
    shape_tile(p, plan);
    estimate(p, plan);
    estimate_shared(p, rival, plan);
}

static void lay_out_winograd(struct scatter_plan *plan, int64_t *used) {
    const struct winograd_rows *rows = &plan->rows;
    const int64_t columns = product_columns(plan), plane = padded_row(plan->pixels + 15);
    plan->at_input = take_floats(used, SCATTER_CHUNK * padded_row(plan->pixels * rows->points));
    plan->at_points = take_floats(used, rows->points * scatter_point(SCATTER_CHUNK, max64(plane, padded_row(columns))));
    plan->at_products = take_floats(used, rows->points * scatter_point(columns, plane));
    /* The rows of a product are padded to whole vectors, and may be as short as one pixel. */
    plan->at_combined = take_floats(used, columns * padded_row(plan->pixels * rows->outputs * 16));
}

void scatter_divide(const struct problem *p, int64_t workers, struct scatter_plan *plan) {
    const struct geometry *g = &plan->g;
    const int64_t *size = plan->size, columns = round_up(product_columns(plan), 16),
                  pixels = padded_row(plan->pixels + 16);
    const int64_t width = round_up(size[DIM_W], unit_of(plan, 2, size[DIM_W])) + 2 * scatter_margin(plan);
    const int64_t sums = size[DIM_N] * size[DIM_C] * plan->groups * size[DIM_D] * size[DIM_H] * width,
                  inputs = plan->groups * g->in_channels;
    int64_t used = 16; /* for what the worker remembers */
    if (plan->rows.points > 1) {
        lay_out_winograd(plan, &used);
    } else {
        plan->at_input = take_floats(&used, inputs * (plan->form == SCATTER_PIXELS ? pixels : plan->pixels));
        plan->at_products = take_floats(&used, columns * pixels);
    }
    plan->at_weights = take_floats(&used, plan->weight_in_place ? 0 : plan->rows.points * inputs * padded_row(columns));
    plan->at_sums = take_floats(&used, sums);
    plan->at_spare = take_floats(&used, p->residual.present || p->y.add_to ? sums : 0);
    plan->scratch_floats = used;
    balance(p, workers, plan);
}
