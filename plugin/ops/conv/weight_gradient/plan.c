/* The transform, the parts and the scratch of a weight gradient. */
#include "plugin/kernels/stencil.h"
#include "plugin/ops/conv/transform/guard.h"
#include "plugin/ops/conv/weight_gradient/weight_gradient.h"

#include <math.h>
#include <string.h>

/* Gradients have ten times the tolerance of results, and their errors average out over the tiles. */
#define MAX_ERROR_GAIN 40.0

enum {
    NEEDED_TILES = 16,
    WANTED_TILES = 32,
    MAX_PARTIAL_FLOATS = 1 << 20,
    MAX_NEEDED_FLOATS = 4 * MAX_PARTIAL_FLOATS,
    MAX_TAPS = 1024,
    MAX_REACH = 4096,
    MAX_WINDOW_FLOATS = 1 << 20
};
enum { TRANSFORM_ROWS = 96, LEAST_ROWS = 32, DIRECT_ROWS = 256 };

const struct problem *widest_problem(const struct problem *p, struct problem *room) {
    const struct geometry *g = &p->g;
    if (g->out_channels >= min64(g->in_channels, machine.costs.lanes) || g->groups > 1 || !has_unit_strides(g) ||
        g->padding_mode != PAD_ZEROS)
        return p;
    *room = (struct problem){
        .g = with_taps_reversed(adjoint(*g)), .x = p->y, .y = p->x, .weight = reversed_taps(weight_of_group(p, 0))};
    return room;
}

void cut_part(const struct geometry *g, const struct weight_plan *plan, const int64_t first[3],
              struct polyphase axes[3], struct band_shape shapes[3]) {
    for (int a = 0; a < 3; a++) {
        struct axis axis = g->axes[a];
        axis.pad -= first[a] * axis.dilation, axis.kernel = plan->weights.size[DIM_D + a];
        cut_phases(&axis, false, a, false, &axes[a]);
        shapes[a] = shape_band(&axes[a], plan->forms[a], axis.kernel);
    }
}

/* Taps that are very many or far apart go in parts, all of one size so that all have the same boxes. */
static void cut_taps(const struct geometry *g, struct tiling *weights) {
    for (int64_t a = 2, room = MAX_TAPS; a >= 0; room /= weights->size[DIM_D + a--]) {
        const struct axis *axis = &g->axes[a];
        const int64_t most = axis->stride > MAX_REACH ? 1 : a == 2 ? min64(room, MAX_REACH / axis->dilation + 1) : room;
        weights->total[DIM_D + a] = axis->kernel, weights->size[DIM_D + a] = even_part(axis->kernel, most, 1);
    }
}

struct search {
    const struct problem *p;
    struct weight_plan *plan;
    double cells;
};

/* Each part of the weights loads and transforms its channels again, and adds to all its points for each box. */
static void weigh_parts(struct search *s, const struct axis_form forms[3], const struct form_tally *all, int64_t inputs,
                        int64_t outputs) {
    const struct geometry *g = &s->p->g;
    const struct costs *costs = &machine.costs;
    const bool direct = all->points == 1;
    double cells = (double)g->batch, pixels = 1.3;
    for (int a = 0; a < 3; a++) {
        const int64_t spacing =
            forms[a].outputs > 1 && g->axes[a].kernel > 1 ? min64(g->axes[a].dilation, g->axes[a].out) : 1;
        cells *= (double)(round_up(ceil_div(g->axes[a].out, spacing), forms[a].outputs) * spacing);
        pixels *= (double)min64(g->axes[a].stride, g->axes[a].kernel);
    }
    const double in = (double)ceil_div(inputs, costs->lanes), out = (double)ceil_div(outputs, costs->lanes),
                 rows = fmin(direct ? DIRECT_ROWS / 2 : TRANSFORM_ROWS, cells / all->cells),
                 vector = costs->lanes * sizeof(float);
    const double sums = all->rows * (double)inputs * out, points = direct ? 0 : all->inputs * in + all->outputs * out;
    const double footprint = (sums + rows * all->cells * (points + pixels * in + out)) * vector;
    const double spilt =
        fmax(1 - machine.l2_bytes * 0.9 / footprint, 0) * 0.5 * footprint / costs->l3_bytes / (rows * all->cells);
    const double cell = all->products * (double)inputs * out * costs->fma * (out == 1 ? 1.5 : 1.08) * (1 + 5 / rows) +
                        points * point_cycles(forms) + pixels * in * copy_cycles(&s->p->x, true) +
                        out * copy_cycles(&s->p->y, true) + (direct ? 0 : 8) + spilt +
                        2 * costs->tile / (rows * all->cells);
    const double parts = (double)(g->groups * ceil_div(g->in_channels, inputs) * ceil_div(g->out_channels, outputs));
    /* Few parts are split, and each split ends with a pass over its sums. An odd number leaves a worker waiting. */
    const double ending = sums * (point_cycles(forms) + costs->store + 3 * spill_cycles(2 * sums * vector));
    double cycles = (parts > 1 && parts < 8 ? ceil(parts / 2) * 2 : parts) *
                    (cells * cell + ending * fmax(1, fmin(NEEDED_TILES / parts, cells * cell / ending / 8)));
    /* A part whose partial sums leave no room for enough splits would keep a larger machine half idle. */
    if (parts < NEEDED_TILES &&
        (double)(NEEDED_TILES * inputs * outputs) * (double)kernel_volume(g) > MAX_NEEDED_FLOATS)
        cycles *= 1.15;

    if (cycles >= 0.999 * s->plan->outline.cycles || sums * costs->lanes > MAX_PARTIAL_FLOATS) return;
    s->plan->outline.cycles = cycles;
    memcpy(s->plan->forms, forms, sizeof s->plan->forms);
    s->plan->weights.size[DIM_N] = inputs, s->plan->weights.size[DIM_C] = outputs;
}

static void weigh_form(void *closure, const struct axis_form forms[3], const struct form_tally *all) {
    struct search *s = closure;
    const struct geometry *g = &s->p->g;
    /* A tile with mostly padding would leave taps that nothing reaches. */
    for (int a = 0; a < 3; a++)
        if (forms[a].inputs > 1 && g->axes[a].out < forms[a].outputs * g->axes[a].dilation) return;
    if (all->products * (double)(g->in_channels * g->out_channels * g->groups) * s->cells / machine.costs.lanes *
            machine.costs.fma >
        s->plan->outline.cycles)
        return;
    for (int64_t inputs = 16; inputs <= 256 && inputs < 2 * max64(g->in_channels, 16); inputs *= 2)
        for (int64_t outputs = max64(inputs / 4, 16); outputs <= 256; outputs *= 2) {
            weigh_parts(s, forms, all, min64(even_part(g->in_channels, inputs, 16), g->in_channels),
                        min64(even_part(g->out_channels, outputs, 16), g->out_channels));
            if (outputs >= g->out_channels) break;
        }
}

static void choose_form(const struct problem *p, const struct polyphase axes[3], struct weight_plan *plan) {
    const struct geometry *g = &p->g;
    const int64_t *size = plan->weights.size;
    const double taps = (double)(size[DIM_D] * size[DIM_H] * size[DIM_W]);
    struct search s = {p, plan, .cells = (double)view_elements(&p->y) / (double)p->y.shape[DIM_C]};
    plan->outline.cycles = IMPOSSIBLE;
    if (taps == (double)kernel_volume(g) && repays_transforms(g, axes) && has_polyphase_form(g))
        each_form(g, axes, MAX_ERROR_GAIN, weigh_form, &s);
    else
        weigh_form(&s, (struct axis_form[]){DIRECT_FORM, DIRECT_FORM, DIRECT_FORM},
                   &(struct form_tally){taps, 1, 1, taps, 1, 1, 1});
    plan->outline.cycles *= (double)kernel_volume(g) / taps;
}

/* What one box takes. */
struct box_room {
    double pixels, slots;
    int64_t cells, rows, points, pieces;
};

static struct box_room measure_box(const struct polyphase axes[3], const struct band_shape shapes[3],
                                   const int64_t *size) {
    struct box_room box = {(double)size[DIM_N], (double)size[DIM_N], size[DIM_N], size[DIM_N], 1, 1};
    for (int a = 0; a < 3; a++) {
        const int64_t cells = size[DIM_D + a];
        box.pixels *= (double)pixels_read(&axes[a], &shapes[a], cells);
        box.slots *= (double)(count_slots(&axes[a], &shapes[a], cells) * shapes[a].points);
        box.cells *= cells, box.rows *= count_tiles(&shapes[a], cells);
        box.points *= shapes[a].points, box.pieces *= shapes[a].pieces;
    }
    return box;
}

static void lay_out_scratch(const struct box_room *box, struct weight_plan *plan) {
    const int64_t *size = plan->weights.size, inputs = size[DIM_N], index = FLOATS_IN(int64_t), row = plan->row,
                  terms = plan->depthwise ? 0 : box->pieces * inputs, pixels = (int64_t)box->pixels;
    const bool direct = box->points == 1;
    int64_t used = 0;
    plan->at_source = take_floats(&used, pixels * pixel_row(inputs));
    plan->at_peaks = take_floats(&used, direct ? 0 : pixels);
    plan->at_dy = take_floats(&used, box->cells * row);
    plan->at_dy_peaks = take_floats(&used, direct ? 0 : box->cells);
    plan->at_x_points = take_floats(&used, direct ? 0 : (int64_t)box->slots * point_row(inputs) + 32 * box->points);
    plan->at_dy_points = take_floats(&used, direct ? 0 : box->points * point_stride(box->rows * row));
    plan->at_products = take_floats(&used, direct ? 0 : box->points * point_stride(terms * row));
    plan->at_sums = take_floats(&used, plan->splits > 1 ? 0 : plan->sums_floats);
    plan->at_spare = take_floats(&used, max64(plan->sums_floats, direct ? 0 : box->points * TERM_GROUP * row));
    plan->at_rows = take_floats(&used, box->rows * index);
    plan->at_terms = take_floats(&used, terms * index);
    plan->at_targets = take_floats(&used, terms * index);
    plan->at_flags = take_floats(&used, box->rows);
    plan->at_suspects = take_floats(&used, box->cells * FLOATS_IN(struct suspect));
    plan->at_exact = take_floats(&used, box->cells * (2 * index + row) + 2 * inputs * index);
    plan->outline.worker_bytes = used * sizeof(float);
}

/* A power of two, so that it suits the usual numbers of workers. Past the tiles that are needed, more are cut only
 * while their partial sums are small. */
static int64_t count_splits(const struct weight_plan *plan, int64_t parts, int64_t boxes) {
    const double least_cycles = 2 * machine.costs.wake + 6 * (double)plan->sums_floats;
    int64_t splits = 1;
    for (; 2 * splits <= boxes && parts * splits < WANTED_TILES; splits *= 2) {
        const int64_t tiles = parts * splits,
                      room = tiles < NEEDED_TILES || tiles % 2 ? MAX_NEEDED_FLOATS : MAX_PARTIAL_FLOATS;
        if (2 * tiles * plan->sums_floats > room || plan->outline.cycles / (double)tiles < least_cycles) break;
    }
    return splits;
}

struct box_costs {
    double cycles, cells; /* of one part */
};

/* The boxes are shared among the splits as tiles are among workers. A small one wastes more of its products. */
static double split_cycles(const void *closure, const struct tiling *boxes, int64_t splits) {
    const struct box_costs *costs = closure;
    const double cells = (double)(boxes->size[DIM_N] * boxes->size[DIM_D] * boxes->size[DIM_H] * boxes->size[DIM_W]);
    const int64_t share = ceil_div(tiling_count(boxes), splits);
    return costs->cycles / costs->cells * cells * (double)share * (1 + 0.03 * (double)share);
}

void weight_gradient_plan(const struct problem *given, struct weight_plan *plan) {
    struct problem room;
    const struct problem *p = widest_problem(given, &room);
    const struct geometry *g = &p->g;
    *plan = (struct weight_plan){.forms = {DIRECT_FORM, DIRECT_FORM, DIRECT_FORM},
                                 .weights = tiling_new(),
                                 .depthwise = g->in_channels == 1 && g->out_channels == 1 && g->groups > 1};
    struct tiling *weights = &plan->weights;
    int64_t *size = weights->size;
    struct polyphase axes[3];
    struct band_shape shapes[3];
    cut_taps(g, weights);
    cut_part(g, plan, (int64_t[3]){0}, axes, shapes);
    if (plan->depthwise) {
        /* Transposing a channels-first image is quickest on long rows of one vector's channels. */
        weights->total[DIM_N] = g->groups, size[DIM_N] = even_part(g->groups, is_f32_by_pixel(&p->x) ? 64 : 16, 16);
        plan->outline.cycles =
            (plain_products(g) + 2 * (double)view_elements(&p->x) * machine.costs.transpose) / machine.costs.lanes;
    } else {
        weights->total[DIM_N] = g->in_channels, weights->total[DIM_C] = g->out_channels,
        weights->total[DIM_GROUPS] = g->groups;
        size[DIM_N] = min64(g->in_channels, 16), size[DIM_C] = min64(g->out_channels, 16);
        if (g->batch > 0) choose_form(p, axes, plan);
        cut_part(g, plan, (int64_t[3]){0}, axes, shapes);
    }
    const bool direct = shapes[0].points * shapes[1].points * shapes[2].points == 1;
    const int64_t columns = size[plan->depthwise ? DIM_N : DIM_C];
    plan->outline.name = plan->depthwise ? "depthwise" : direct ? "direct" : "transform";
    plan->row = columns <= gemm_kernels()->panel ? round_up(columns, machine.costs.lanes) : padded_row(columns);
    plan->sums_floats = (plan->depthwise ? 1 : size[DIM_N]) * size[DIM_D] * size[DIM_H] * size[DIM_W] * plan->row;
    plan->boxes = shape_box(p, axes, (const struct band_shape *[]){shapes, shapes + 1, shapes + 2},
                            direct ? (size[DIM_N] * size[DIM_C] > 1024 ? 1 : 4) * DIRECT_ROWS : TRANSFORM_ROWS);
    struct box_room box;
    do box = measure_box(axes, shapes, plan->boxes.size);
    while ((box.pixels + (direct ? 0 : box.slots)) * (double)size[DIM_N] >
               (direct ? machine.l2_bytes / 12 : MAX_WINDOW_FLOATS) &&
           halve_box(&plan->boxes));

    const int64_t parts = tiling_count(weights);
    plan->splits = count_splits(
        plan, parts, g->batch ? tiling_count(&plan->boxes) * box.rows / (direct ? DIRECT_ROWS / 4 : LEAST_ROWS) : 0);
    const struct box_costs costs = {plan->outline.cycles / (double)parts,
                                    (double)plan->boxes.repeats * (double)g->batch *
                                        (double)(axes[0].cells * axes[1].cells * axes[2].cells)};
    if (g->batch) balance(&plan->boxes, plan->splits, split_cycles, &costs);
    plan->outline.tiles = parts * plan->splits;
    plan->outline.shared_bytes = plan->splits > 1 ? plan->outline.tiles * plan->sums_floats * sizeof(float) : 0;
    lay_out_scratch(&box, plan);
}
