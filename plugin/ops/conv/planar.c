/* Along an axis of stride s, taps whose inputs differ by a multiple of s share a fold: a plane of every s-th input. Tap
 * t is then in fold t % folds, t / folds * spacing cells on. The sums have the pitch of those planes, so one product
 * covers all lines of a box, along with the junk between them. */
#include "plugin/ops/conv/planar.h"

#include "plugin/kernels/dot.h"
#include "plugin/ops/conv/epilogue.h"
#include "plugin/ops/conv/prologue.h"

#include <math.h>
#include <string.h>

enum { MAX_TERMS = 4096, MAX_OUTPUTS = 256, MAX_HALO = 4096, LEAST_PIXELS = 128, MOST_PIXELS = 4096, MOST_DOTS = 12 };

static int64_t halo(const struct planar_plan *plan, int a) {
    return (ceil_div(plan->taps[a], plan->folds[a]) - 1) * plan->spacings[a];
}

static int64_t part_taps(const struct planar_plan *plan) {
    return plan->taps[0] * plan->taps[1] * plan->taps[2];
}

static int64_t all_folds(const struct planar_plan *plan) {
    return plan->folds[0] * plan->folds[1] * plan->folds[2];
}

/* The floats of one fold of one channel, for a box of that size. */
static int64_t plane_floats(const struct planar_plan *plan, const int64_t *size) {
    return size[DIM_N] * (size[DIM_D] + halo(plan, 0)) * (size[DIM_H] + halo(plan, 1)) * (size[DIM_W] + halo(plan, 2));
}

/* From the first sum of a channel to its last. */
static int64_t span_of(const struct planar_plan *plan, const int64_t *size) {
    const int64_t width = size[DIM_W] + halo(plan, 2), height = size[DIM_H] + halo(plan, 1);
    return plane_floats(plan, size) - (halo(plan, 0) * height + halo(plan, 1)) * width - halo(plan, 2);
}

static bool is_planar_f32(const struct view *image) {
    return image->dtype == DTYPE_F32 && image->block == 1 && image->stride[DIM_W] == 1;
}

static void cut_taps(struct planar_plan *plan) {
    for (int64_t a = 2, room = MAX_TERMS, halo_room = MAX_HALO; a >= 0; a--) {
        const struct axis *axis = &plan->g.axes[a];
        const int64_t divisor = common_divisor(axis->stride, axis->dilation), folds = axis->stride / divisor;
        plan->spacings[a] = max64(axis->dilation / divisor, 1);
        const int64_t in_reach = min64((halo_room - 1) / plan->spacings[a] + 1, room) * min64(folds, room);
        plan->taps[a] = plan->exact ? 1 : even_part(axis->kernel, min64(room, in_reach), 1);
        plan->folds[a] = min64(folds, plan->taps[a]);
        room /= plan->taps[a];
        halo_room = max64(halo_room / (halo(plan, (int)a) + 1), 1);
    }
}

static void shape_tile(const struct problem *p, struct planar_plan *plan) {
    const struct geometry *g = &plan->g;
    struct tiling *tiling = &plan->tiling;
    *tiling = tiling_new();
    int64_t *size = tiling->size;
    memcpy(tiling->total,
           (int64_t[]){g->batch, g->out_channels, g->axes[0].out, g->axes[1].out, g->axes[2].out, g->groups},
           sizeof tiling->total);
    memcpy(tiling->unit, (int64_t[]){1, 6, 1, 1, 16, 1}, sizeof tiling->unit);
    size[DIM_C] = min64(even_part(g->out_channels, MAX_OUTPUTS, 6), g->out_channels);
    const int64_t room = (int64_t)(machine.l2_bytes / 4 / sizeof(float));
    plan->inputs =
        min64(even_part(g->in_channels, min64(MAX_TERMS / part_taps(plan), 512), 1), max64(g->in_channels, 1));
    /* A channels-last image is transposed a vector of channels at a time. */
    const bool whole_groups = size[DIM_C] == g->out_channels && plan->inputs >= g->in_channels;
    const int64_t wanted = view_is_channels_last(&p->x) || view_is_channels_last(&p->y) ? 16 : 4;
    if (whole_groups)
        size[DIM_GROUPS] = even_part(g->groups, wanted / max64(min64(g->in_channels, g->out_channels), 1), 1);
    const int64_t per_pixel = size[DIM_GROUPS] * (size[DIM_C] + plan->inputs * all_folds(plan));
    const struct box all = {.count = {g->batch, 0, g->axes[0].out, g->axes[1].out, g->axes[2].out}};
    cut_box(&all, clamp64(room / per_pixel, LEAST_PIXELS, MOST_PIXELS), size);
    /* Images do not follow each other in a plane, so one that is large enough goes alone, and may stay in place. */
    if (plane_floats(plan, size) / size[DIM_N] >= 48 && part_taps(plan) == 1) size[DIM_N] = 1;
    while (size[DIM_GROUPS] * plan->inputs > 1 &&
           size[DIM_GROUPS] * plan->inputs * all_folds(plan) * plane_floats(plan, size) > 4 * room) {
        if (size[DIM_GROUPS] > 1) size[DIM_GROUPS] /= 2;
        else plan->inputs = ceil_div(plan->inputs, 2);
    }
    /* A tile's channels follow each other, so it cannot take a part of each of several groups. */
    if (size[DIM_GROUPS] > 1) tiling->unit[DIM_C] = 0;
}

struct job {
    const struct problem *p;
    const struct planar_plan *plan;
};

static bool weights_fit(const struct problem *p, const struct planar_plan *plan) {
    const struct box part = {.count = {1, plan->inputs, plan->taps[0], plan->taps[1], plan->taps[2]}};
    struct stage stage = stage_of_weights(NULL, &part, false, 0);
    return !p->g.transposed && part_taps(plan) == kernel_volume(&p->g) && borrow_weights(&stage, &p->weight, &part);
}

static double makespan(const void *closure, const struct tiling *tiling, int64_t workers) {
    const struct problem *p = ((const struct job *)closure)->p;
    const struct planar_plan *plan = ((const struct job *)closure)->plan;
    const struct costs *costs = &machine.costs;
    const int64_t *size = tiling->size, tiles = tiling_count(tiling);
    const double inputs = (double)plan->g.in_channels, outputs = (double)size[DIM_C],
                 taps = (double)kernel_volume(&plan->g), parts = ceil(taps / (double)part_taps(plan)),
                 lines = plan->by_lines ? (double)(size[DIM_N] * size[DIM_D] * size[DIM_H]) : 1,
                 vectors = lines * (double)ceil_div(plan->by_lines ? size[DIM_W] : span_of(plan, size), costs->lanes);
    /* A row of B is seldom aligned, and few rows of A or vectors of B leave the FMA units waiting
     * for loads. */
    double term = fmax(vectors * fmax(outputs * costs->fma * 1.1, 1.3), lines * fmax(4, 1.15 * outputs));
    if (plan->dots) term = (double)span_of(plan, size) * (outputs / costs->lanes * 2 * costs->fma + 2);
    const double boxes = (double)tiles / (double)(ceil_div(tiling->total[DIM_C], size[DIM_C]) *
                                                  ceil_div(plan->g.groups, size[DIM_GROUPS]));
    const double weights = inputs * taps * outputs,
                 weight_bytes = (double)view_elements(&p->weight) * p->weight.item + 1;
    double each = overlapped(inputs * taps * term + vectors * fmax(outputs, 3) * costs->store,
                             weights * p->weight.item / weight_bytes * weight_cycles(weight_bytes, boxes) / boxes);
    if (!weights_fit(p, plan)) each += weights / costs->lanes * 3 * costs->transpose;
    const bool pointwise = taps == 1 && has_unit_strides(&plan->g) && size[DIM_N] == 1;
    /* Planes have rows of any alignment, so a transposition to or from them costs half as much again. */
    const bool x_by_pixel = view_is_channels_last(&p->x), y_by_pixel = view_is_channels_last(&p->y);
    double load = x_by_pixel ? 1.5 * costs->transpose : plan->g.axes[2].stride > 1 ? costs->lanes : costs->copy;
    if (p->load.call) load += costs->copy;
    if (!(pointwise && is_planar_f32(&p->x) && has_plain_input(p)))
        each += parts * inputs * (double)all_folds(plan) * (double)plane_floats(plan, size) *
                (load / costs->lanes + (x_by_pixel ? 3 : 12) / (double)(size[DIM_W] + halo(plan, 2)));
    if (!(pointwise && is_planar_f32(&p->y)) && !plan->by_lines)
        each += outputs * vectors *
                ((y_by_pixel ? 2 * costs->transpose : costs->copy) + (p->activation.kind ? costs->store : 0) +
                 8.0 * costs->lanes / (double)size[DIM_W]);
    each = (each + parts * (costs->product + lines * costs->product / 3)) * (double)size[DIM_GROUPS] +
           parts * inputs * taps + costs->tile * (1 + parts * (double)all_folds(plan) / 4);
    return equal_makespan(each * (double)tiles, tiles, workers);
}

static void estimate_any(const struct problem *p, bool exact, struct planar_plan *plan) {
    plan->outline = (struct outline){exact ? "planar_exact" : "planar", IMPOSSIBLE, .multiplies_padding = !exact};
    if (is_integer(p) || (p->g.transposed && !has_unit_strides(&p->g))) return;
    plan->exact = exact;
    plan->g = p->g.transposed ? with_taps_reversed(p->g) : p->g;
    cut_taps(plan);
    shape_tile(p, plan);
    plan->outline.skips_padding = part_taps(plan) < kernel_volume(&p->g) && p->g.padding_mode == PAD_ZEROS;
    plan->dots = !exact && span_of(plan, plan->tiling.total) <= min64(MOST_DOTS, machine.costs.lanes - 2) &&
                 plan->inputs * part_taps(plan) >= 64;
    plan->outline.cycles = makespan(&(struct job){p, plan}, &plan->tiling, 1);
    if (exact || plan->dots || plan->outline.skips_padding || p->g.in_channels == 0 || !can_sum_in_y(p) ||
        view_is_channels_last(&p->y) || p->y.shape[DIM_W] == 1)
        return;
    plan->by_lines = true;
    const double cycles = makespan(&(struct job){p, plan}, &plan->tiling, 1);
    plan->by_lines = cycles < plan->outline.cycles;
    plan->outline.cycles = fmin(cycles, plan->outline.cycles);
}

static void estimate(const struct problem *p, double rival, void *plan) {
    (void)rival;
    estimate_any(p, false, plan);
}

static void estimate_exact(const struct problem *p, double rival, void *plan) {
    (void)rival;
    estimate_any(p, true, plan);
}

static void divide(const struct problem *p, int64_t workers, void *state) {
    struct planar_plan *plan = state;
    const int64_t *size = plan->tiling.size, plane = padded_row(plane_floats(plan, size)),
                  terms = plan->inputs * part_taps(plan), outputs = size[DIM_GROUPS] * size[DIM_C];
    int64_t used = 0;
    plan->at_source = take_floats(&used, all_folds(plan) * size[DIM_GROUPS] * plan->inputs * plane);
    plan->at_weights = take_floats(&used, weights_fit(p, plan) ? 0 : size[DIM_C] * padded_row(terms));
    plan->at_terms = take_floats(&used, terms * FLOATS_IN(int64_t));
    plan->at_sums = take_floats(&used, outputs * plane);
    plan->at_spare = take_floats(&used, needs_spare(p) ? outputs * plane : 0);
    plan->outline.worker_bytes = used * sizeof(float);
    balance(&plan->tiling, workers, makespan, &(struct job){p, plan});
    plan->outline.tiles = tiling_count(&plan->tiling);
}

struct tile {
    const struct problem *p;
    const struct planar_plan *plan;
    float *scratch;
    int64_t first_group, groups;
    struct sums sums;
    struct box planes; /* the sums' box with its halo */
    struct box taps;   /* of one group's weights, as (output channel, input channel, taps) */
    struct box input;  /* of the first fold */
    struct stage source;
    int64_t fold; /* floats between folds */
    bool started; /* The sums hold the bias. */
    struct upcoming *upcoming;
};

/* Returns false, without loading, where a part of a long kernel meets nothing but padding. */
static bool load_folds(struct tile *t) {
    const struct planar_plan *plan = t->plan;
    const struct problem *p = t->p;
    t->input = t->planes;
    t->input.start[DIM_C] = t->first_group * plan->g.in_channels + t->taps.start[DIM_C];
    t->input.count[DIM_C] = t->groups * t->taps.count[DIM_C];
    for (int d = DIM_D; d < DIMS; d++) {
        const struct axis *axis = &plan->g.axes[d - DIM_D];
        t->input.start[d] = t->planes.start[d] * axis->stride + t->taps.start[d] * axis->dilation - axis->pad;
        t->input.step[d] = t->input.count[d] > 1 ? axis->stride : 1;
        const int64_t last =
            t->input.start[d] + (t->input.count[d] - 1) * axis->stride + (plan->folds[d - DIM_D] - 1) * axis->dilation;
        if (plan->outline.skips_padding && (last < 0 || t->input.start[d] >= axis->in)) return false;
    }
    if (all_folds(plan) == 1 && has_plain_input(p) && is_planar_f32(&p->x) && is_inside(&p->g, &t->input)) {
        t->source = stage_in_place(&p->x, &t->input);
        if (stage_pixel_stride(&t->source, &t->input) == 1) {
            const int64_t channel = t->source.stride[DIM_C];
            t->source = stage_by_channel(t->source.data, &t->input, channel);
            return true;
        }
    }
    t->source = stage_by_channel(t->scratch + plan->at_source, &t->input, padded_row(box_pixels(&t->input)));
    t->fold = t->input.count[DIM_C] * t->source.stride[DIM_C];
    for (int64_t i = 0; i < all_folds(plan); i++) {
        struct box box = t->input;
        for (int64_t a = 2, rest = i; a >= 0; rest /= plan->folds[a--])
            box.start[DIM_D + a] += rest % plan->folds[a] * plan->g.axes[a].dilation;
        struct stage stage = t->source;
        stage.data += i * t->fold;
        load_input(p, &box, &stage, NULL);
    }
    return true;
}

/* In the order of the weights in memory, which for a transposed convolution is that of reversed taps. */
static void index_terms(const struct tile *t, int64_t *terms) {
    const struct planar_plan *plan = t->plan;
    int64_t count = 1, fold = t->fold;
    terms[0] = 0;
    for (int d = DIM_W; d >= DIM_C; count *= t->taps.count[d--]) {
        const int64_t folds = d == DIM_C ? 1 : plan->folds[d - DIM_D],
                      step = (d == DIM_C ? 1 : plan->spacings[d - DIM_D]) * t->source.stride[d];
        for (int64_t j = t->taps.count[d] - 1; j >= 0; j--) {
            const int64_t tap = d != DIM_C && t->p->g.transposed ? t->taps.count[d] - 1 - j : j;
            const int64_t offset = folds == 1 ? tap * step : tap % folds * fold + tap / folds * step;
            for (int64_t i = 0; i < count; i++) terms[j * count + i] = terms[i] + offset;
        }
        fold *= folds;
    }
}

static struct stage fetch_weights(const struct tile *t, int64_t group) {
    struct view weight = weight_of_group(t->p, t->first_group + group);
    const int64_t input_stride = weight.stride[DIM_N];
    weight.stride[DIM_N] = weight.stride[DIM_C], weight.stride[DIM_C] = input_stride;
    struct box box = t->taps;
    for (int d = DIM_D; d < DIMS && t->p->g.transposed; d++)
        box.start[d] = weight.shape[d] - box.start[d] - box.count[d];
    struct stage stage = stage_of_weights(t->scratch + t->plan->at_weights, &box, false,
                                          padded_row(box_pixels(&box) / box.count[DIM_N] * box.count[DIM_C]));
    if (!borrow_weights(&stage, &weight, &box)) stage_load(&stage, &weight, &box);
    return stage;
}

/* With one tap: a product for each line's cells whose input is no padding. */
static void multiply_filled(const struct tile *t, struct product product) {
    struct box filled = t->input;
    for (int a = 0; a < 3; a++) {
        const struct extent extent = filled_extent(&t->p->g, &t->input, a);
        filled.count[DIM_D + a] = extent.end - extent.first;
        product.b += extent.first * t->source.stride[DIM_D + a],
            product.c += extent.first * t->source.stride[DIM_D + a];
    }
    product.n = filled.count[DIM_W];
    for (int64_t line = 0; line * product.n < box_pixels(&filled); line++) {
        struct product one = product;
        const int64_t offset = stage_line(&t->source, &filled, line) - t->source.data;
        one.b += offset, one.c += offset;
        gemm_kernels()->multiply(&one);
    }
}

static void multiply_lines(const struct tile *t, struct product product) {
    const struct box *box = &t->sums.box;
    const int64_t *from = t->source.stride, *to = t->sums.stage.stride;
    product.batch = box->count[DIM_H], product.b_batch = from[DIM_H], product.c_batch = to[DIM_H];
    for (int64_t n = 0; n < box->count[DIM_N]; n++) {
        for (int64_t d = 0; d < box->count[DIM_D]; d++) {
            struct product plane = product;
            plane.b += n * from[DIM_N] + d * from[DIM_D], plane.c += n * to[DIM_N] + d * to[DIM_D];
            gemm_kernels()->multiply(&plane);
        }
    }
}

static void add_part(struct tile *t) {
    int64_t *terms = (int64_t *)(t->scratch + t->plan->at_terms);
    if (!load_folds(t)) return;
    index_terms(t, terms);
    const int64_t outputs = t->taps.count[DIM_N], inputs = t->taps.count[DIM_C],
                  n = t->plan->by_lines ? t->sums.box.count[DIM_W] : span_of(t->plan, t->sums.box.count);
    for (int64_t group = 0; group < t->groups; group++) {
        const struct stage weights = fetch_weights(t, group);
        const struct product product = {.m = outputs,
                                        .n = n,
                                        .k = box_pixels(&t->taps) / outputs * inputs,
                                        .a = weights.data,
                                        .a_row = weights.stride[DIM_N],
                                        .a_column = 1,
                                        .b = t->source.data + group * inputs * t->source.stride[DIM_C],
                                        .b_terms = terms,
                                        .b_panel = even_panel(n),
                                        .panel = (int)even_panel(n),
                                        .c = t->sums.stage.data + group * outputs * t->sums.stage.stride[DIM_C],
                                        .c_row = t->sums.stage.stride[DIM_C],
                                        .row_bias = t->p->biases + t->sums.box.start[DIM_C] + group * outputs,
                                        .accumulate = t->started,
                                        .upcoming = t->upcoming};
        if (t->plan->exact) multiply_filled(t, product);
        else if (t->plan->by_lines) multiply_lines(t, product);
        else if (t->plan->dots) dot_kernels()->multiply(&product);
        else gemm_kernels()->multiply(&product);
    }
    t->started = true;
}

/* Goes through the parts of this dimension of the weights, and of those after it. */
static void add_parts(struct tile *t, int d) {
    if (d == DIMS) {
        add_part(t);
        return;
    }
    const struct planar_plan *plan = t->plan;
    const int64_t total = d == DIM_C ? plan->g.in_channels : plan->g.axes[d - DIM_D].kernel,
                  part = d == DIM_C ? plan->inputs : plan->taps[d - DIM_D];
    for (t->taps.start[d] = 0; t->taps.start[d] < total; t->taps.start[d] += part) {
        t->taps.count[d] = min64(part, total - t->taps.start[d]);
        add_parts(t, d + 1);
    }
}

static void locate_tile(struct tile *t, int64_t number) {
    const struct tiling *tiling = &t->plan->tiling;
    struct box *box = &t->sums.box;
    *box = t->taps = (struct box){UNIT_STEPS};
    take_part(&number, tiling->total[DIM_C], tiling->size[DIM_C], &t->taps.start[DIM_N], &t->taps.count[DIM_N]);
    take_pixels(tiling, &number, box);
    take_part(&number, tiling->total[DIM_GROUPS], tiling->size[DIM_GROUPS], &t->first_group, &t->groups);
    box->start[DIM_C] = t->first_group * tiling->total[DIM_C] + t->taps.start[DIM_N];
    box->count[DIM_C] = t->groups * t->taps.count[DIM_N];
    t->planes = *box;
    for (int a = 0; a < 3; a++) t->planes.count[DIM_D + a] += halo(t->plan, a);
}

static void start_sums(struct tile *t) {
    const struct problem *p = t->p;
    struct sums *sums = &t->sums;
    sums->stage = stage_by_channel(t->scratch + t->plan->at_sums, &t->planes, padded_row(box_pixels(&t->planes)));
    sums->values = sums->stage.data, sums->spare = t->scratch + t->plan->at_spare;
    sums->floats = sums->box.count[DIM_C] * sums->stage.stride[DIM_C];
    if (box_pixels(&t->planes) == box_pixels(&sums->box) && can_sum_in_y(p) && !view_is_channels_last(&p->y) &&
        sums->box.count[DIM_W] > 1) {
        const struct stage y = stage_in_place(&p->y, &sums->box);
        if (stage_pixel_stride(&y, &sums->box) == 1) sums->stage = y, sums->values = NULL;
    }
    if (t->plan->by_lines) sums->stage = stage_in_place(&p->y, &sums->box), sums->values = NULL;
    /* Otherwise the first product adds the bias. */
    t->started = t->plan->exact || t->plan->outline.skips_padding || p->g.in_channels == 0;
    for (int64_t c = 0; c < sums->box.count[DIM_C] && t->started; c++)
        elementwise_kernels()->fill(sums->stage.data + c * sums->stage.stride[DIM_C], span_of(t->plan, sums->box.count),
                                    p->biases + sums->box.start[DIM_C] + c, 1);
}

static void run_tile(void *closure, int64_t number, void *scratch) {
    const struct job *job = closure;
    const struct geometry *g = &job->plan->g;
    struct tile t = {job->p, job->plan, scratch, .sums.tile = number}, next = t;
    locate_tile(&t, number);
    start_sums(&t);

    /* The products fetch the next tile's input, as its first tap sees it, and its output. */
    struct upcoming upcoming[3];
    if (number + 1 < job->plan->outline.tiles && has_unit_strides(g) && repays_prefetch(job->p)) {
        locate_tile(&next, number + 1);
        next.planes.start[DIM_C] = next.first_group * g->in_channels;
        next.planes.count[DIM_C] = next.groups * min64(g->in_channels, job->plan->inputs);
        for (int a = 0; a < 3; a++) next.planes.start[DIM_D + a] -= g->axes[a].pad;
        upcoming[2] = input_memory(job->p, next.planes);
        output_memory(job->p, &next.sums.box, upcoming, &upcoming[2]);
        t.upcoming = upcoming;
    }
    add_parts(&t, DIM_C);
    finish_tile(job->p, &t.sums);
}

static bool run(struct call *call, const struct problem *p, const void *state, char *shared) {
    (void)shared;
    const struct planar_plan *plan = state;
    call_parallel(call, plan->outline.tiles, run_tile, &(struct job){p, plan});
    return true;
}

const struct algorithm planar_algorithm = {"planar", estimate, divide, run};
const struct algorithm exact_planar_algorithm = {"planar_exact", estimate_exact, divide, run};
