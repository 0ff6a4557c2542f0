/* The form, the tiles and the scratch of the transform algorithm, by their estimated cycles. */
#include "plugin/ops/conv/transform/guard.h"
#include "plugin/ops/conv/transform/narrow.h"
#include "plugin/ops/conv/transform/pack.h"

#include <errno.h>
#include <math.h>
#include <string.h>

enum { MAX_SCRATCH_FLOATS = 3 << 20, MAX_TERMS = 1 << 17, MAX_TAPS_ROW = 1 << 16, CHUNK_FLOATS = 48 << 10 };

/* Weights that are packed by each call may take this much, and no more than a reordered copy of each tensor would, as
 * other libraries make. So training needs no more memory than with those. */
#define MAX_CALL_PACK_BYTES 24e6

/* Each call of oneDNN's matrix product costs as much as this many of our tiles. */
#define MATMUL_TILES 8

struct sizing {
    const struct problem *p;
    const struct transform_plan *plan;
};

/* Sums over the bands of an axis, for a box of that many cells. Those of a box are their products over the axes. */
struct tally {
    double products, slots, outputs, rows, pixels, cells;
    double held;  /* the slots that a worker holds at once */
    double lines; /* of slots along W, each of which is a call of a transform */
};

static struct tally tally_axis(const struct transform_plan *plan, int a, int64_t cells) {
    const struct polyphase *axis = &plan->axes[a];
    struct tally sum = {.pixels = (double)transform_extent(plan, a, cells), .cells = (double)(cells * axis->phases)};
    for (const struct band *band = axis->bands; band < axis->bands + axis->band_count; band++) {
        const struct band_shape *shape = shape_of_band(plan, a, band);
        const double tiles = (double)count_tiles(shape, cells), outputs = tiles * shape->points * (double)band->phases,
                     slots = (double)(count_slots(axis, shape, cells) * shape->points);
        sum.products += outputs * (double)shape->pieces, sum.outputs += outputs, sum.slots += slots;
        sum.lines += a < 2               ? slots / shape->points
                     : shape->points > 1 ? (double)(shape->pieces * shape->interleave)
                                         : 1;
        sum.held = a == 2 ? sum.held + slots : fmax(sum.held, slots);
        sum.rows = sum.rows ? fmin(sum.rows, tiles) : tiles;
    }
    return sum;
}

static struct tally tally_box(const struct transform_plan *plan, const int64_t *size) {
    const double images = (double)size[DIM_N];
    struct tally all = {images, images, images, images, images, images, images, images};
    for (int a = 0; a < 3; a++) {
        if (plan->axes[a].cells == 1 && plan->layout.axes[a].taps[0] == 1 && plan->axes[a].phases == 1) continue;
        const struct tally t = tally_axis(plan, a, size[DIM_D + a]);
        all = (struct tally){all.products * t.products, all.slots * t.slots,   all.outputs * t.outputs,
                             all.rows * t.rows,         all.pixels * t.pixels, all.cells * t.cells,
                             all.held * t.held,         all.lines * t.lines};
    }
    return all;
}

static double pack_bytes(const struct transform_plan *plan) {
    return (double)plan->layout.floats * sizeof(float);
}

/* To stage all the weights and pack them, in cache. Points that are written far apart cost half as much again. */
static double packing_cycles(const struct problem *p, const struct transform_plan *plan) {
    const struct costs *costs = &machine.costs;
    const bool direct = is_direct(&plan->form);
    const double staged = (double)p->g.groups * (double)plan->layout.blocks * (double)plan->form.words *
                          (double)taps_row(&p->g, &plan->form) / costs->lanes;
    return staged * (costs->transpose + (direct ? 0 : 3)) +
           weight_cycles((double)view_elements(&p->weight) * p->weight.item, 1) +
           pack_bytes(plan) / sizeof(float) / costs->lanes * point_cycles(plan->form.axes) * (direct ? 1 : 1.5) +
           (double)(p->g.groups * plan->layout.blocks) * (costs->tile + costs->product * (double)kernel_volume(&p->g));
}

static double makespan(const void *closure, const struct tiling *tiling, int64_t workers) {
    const struct problem *p = ((const struct sizing *)closure)->p;
    const struct transform_plan *plan = ((const struct sizing *)closure)->plan;
    const struct form *form = &plan->form;
    const struct costs *costs = &machine.costs;
    const struct tally box = tally_box(plan, tiling->size);
    const bool direct = is_direct(form), narrow = form->operand != DTYPE_F32;
    const int64_t per_window = tiles_per_window(plan), tiles = tiling_count(tiling), phases = plan->axes[2].phases;
    const double groups = (double)p->g.groups, boxes = (double)tiles / (double)per_window / groups,
                 in_vectors = (double)ceil_div(form->words, costs->lanes);
    const double block_vectors = (double)cell_floats(form, &plan->axes[2], form->block) / (double)phases / costs->lanes,
                 out_vectors = block_vectors * (double)plan->layout.blocks;

    /* Few rows or a single vector of columns cannot keep both FMA units busy, and each pass ends by storing its sums.
     */
    const double columns = form->merged ? block_vectors * (double)plan->layout.axes[2].longer : block_vectors;
    const double fma = costs->fma *
                       (columns <= 1                         ? 1.8
                        : columns <= 2 && costs->lanes == 16 ? 1.25
                                                             : 1.05) *
                       fmax(4 / box.rows, 1);
    const double share_of_taps = direct && !narrow ? busy_share(&p->g, box.rows) : 1;
    double arithmetic =
        box.products * share_of_taps * form->words * out_vectors * fma + box.outputs * out_vectors * 1.5;
    if (form->operand == DTYPE_BF16) arithmetic /= matmul_bf16_advantage();
    double shared = plan->packing == PACK_IN_TILE
                        ? arithmetic * 1.1 + packing_cycles(p, plan) / groups
                        : overlapped(arithmetic, (plan->packing == PACK_IN_PLAN
                                                      ? weight_cycles(pack_bytes(plan), boxes) / boxes
                                                      : streaming_cycles(pack_bytes(plan), pack_bytes(plan))) /
                                                     groups);
    const double vector = costs->lanes * sizeof(float),
                 kept = pack_bytes(plan) < machine.l2_bytes ? pack_bytes(plan) : machine.l2_bytes / 4;
    const double footprint =
        kept + ((direct ? 0 : box.held * in_vectors + box.outputs / (double)per_window * out_vectors) +
                box.pixels * in_vectors) *
                   vector;
    const double spill = spill_cycles(footprint);
    if (!direct)
        shared += box.outputs *
                  (out_vectors * (point_cycles(form->axes) + spill / 2) + (double)plan->layout.blocks * 30 / box.rows);
    const bool reads_in_place =
        direct && !narrow && has_plain_input(p) && is_f32_by_pixel(&p->x) && !reads_zero_padding(&p->g);
    shared +=
        box.cells * out_vectors * (direct && is_f32_by_pixel(&p->y) ? costs->store / 2 : copy_cycles(&p->y, true)) +
        box.cells / (double)phases * (double)plan->layout.blocks * (is_f32_by_pixel(&p->y) ? 0 : 2);
    shared += (double)per_window * costs->tile * (narrow ? MATMUL_TILES : 1);

    double window =
        box.pixels * (in_vectors * (reads_in_place ? 1 : copy_cycles(&p->x, true) + spill) + (direct ? 0 : 3)) +
        costs->tile;
    if (!direct) window += box.slots * in_vectors * (point_cycles(form->axes) + spill) + box.lines * costs->product;
    if (narrow && box.products > box.outputs) window += box.products / (double)phases * in_vectors * costs->copy;

    /* Boxes at the edges are smaller. A worker that starts within a window must load it too. */
    double full = 1;
    for (int d = 0; d < DIMS; d++) {
        const int64_t total = round_up(tiling->total[d], max64(tiling->unit[d], 1));
        if (total > tiling->size[d]) full *= (double)total / (double)round_up(total, tiling->size[d]);
    }
    const int64_t share = ceil_div(tiles, workers);
    const double scale = share > 4 * per_window || workers == 1 ? full : sqrt(full);
    return scale * ((double)share * shared / (double)per_window + (double)ceil_div(share, per_window) * window);
}

/* The rows of a box. Few keep its points in the second-level cache; many spread the cost of reading the weights. */
static double wanted_rows(const struct transform_plan *plan) {
    const struct form *form = &plan->form;
    if (form->operand != DTYPE_F32) return 256;
    double points = 1, slots = 1, pixels = 1, cells = 1;
    for (int a = 0; a < 3; a++) {
        const struct band_shape *shape = &plan->layout.axes[a].shapes[0];
        points *= shape->points, cells *= shape->outputs, pixels *= shape->outputs * (double)plan->axes[a].cell_step;
        slots *= (double)(shape->points > 1 ? shape->points * shape->pieces : plan->axes[a].cell_step);
    }
    /* The window and the sums count twice, since the next are prefetched. */
    const double floats =
        (points > 1 ? slots * plan->axes[2].band_count * form->words + points * fmin(form->block, 64) : 0) +
        2 * (pixels * form->words + cells * (double)cell_floats(form, &plan->axes[2], form->block));
    const double room = machine.l2_bytes * 0.7 - fmin(pack_bytes(plan), machine.l2_bytes * 0.25);
    double least = pack_bytes(plan) < machine.l2_bytes * 0.75 ? 12 : pack_bytes(plan) < machine.l3_bytes / 4 ? 30 : 48;
    if (plan->packing == PACK_IN_TILE) least = 96;
    if (points == 1) return fmin(fmax(room / sizeof(float) / floats, 2 * least), 2048);
    return fmin(fmax(room / sizeof(float) / floats, least), 192);
}

static int64_t choose_chunk(const struct problem *p, const struct transform_plan *plan) {
    double row = (double)taps_row(&p->g, &plan->form);
    if (plan->packing == PACK_IN_TILE)
        row = (double)plan->layout.floats / (double)(p->g.groups * plan->layout.blocks * plan->form.words);
    const int64_t most =
        clamp64((int64_t)(CHUNK_FLOATS / row), plan->packing == PACK_IN_TILE && !is_direct(&plan->form) ? 32 : 16, 256);
    return min64(even_part(plan->form.words, most, TERM_GROUP), plan->form.words);
}

static bool fits(const struct transform_plan *plan) {
    const struct tally box = tally_box(plan, plan->tiling.size);
    const double row = (double)point_row(plan->form.words),
                 cell = (double)cell_floats(&plan->form, &plan->axes[2], plan->form.block);
    const double points = plan->form.operand != DTYPE_F32 ? box.products / (double)plan->axes[2].phases
                          : is_direct(&plan->form)        ? 0
                                                          : box.held;
    return (box.pixels + points) * row + box.rows * cell < MAX_SCRATCH_FLOATS;
}

/* Shifting the cells saves a band, and with it a transform of the input, but may add a cell. */
static void choose_shifts(const struct problem *p, struct transform_plan *plan) {
    for (int a = 0; a < 3; a++) {
        if (plan->axes[a].shift == 0 || (a == 2 && plan->form.merged)) continue;
        const struct polyphase shifted = plan->axes[a];
        double cycles[2];
        for (int i = 1; i >= 0; i--) {
            if (i == 0) cut_phases(&p->g.axes[a], true, a, false, &plan->axes[a]);
            const struct tally all = tally_axis(plan, a, plan->axes[a].cells);
            cycles[i] = all.products * (double)p->g.out_channels * machine.costs.fma +
                        (is_direct(&plan->form) ? 0 : all.slots * point_cycles(plan->form.axes));
        }
        if (cycles[1] < cycles[0]) plan->axes[a] = shifted;
    }
}

static void weigh(const struct problem *p, enum packing packing, struct transform_plan *trial,
                  struct transform_plan *best) {
    trial->packing = packing;
    const struct pack_layout *layout = &trial->layout;
    trial->tiling =
        shape_box(p, trial->axes,
                  (const struct band_shape *[]){layout->axes[0].shapes, layout->axes[1].shapes, layout->axes[2].shapes},
                  wanted_rows(trial));
    trial->tiling.repeats *= p->g.groups * tiles_per_window(trial);
    while (!fits(trial))
        if (!halve_box(&trial->tiling)) return;
    const struct sizing sizing = {p, trial};
    trial->outline.cycles = makespan(&sizing, &trial->tiling, 1);
    if (packing == PACK_IN_CALL)
        trial->outline.cycles += packing_cycles(p, trial) + 2 * streaming_cycles(pack_bytes(trial), pack_bytes(trial)) +
                                 machine.costs.wake / 4;
    if (trial->outline.cycles < best->outline.cycles) *best = *trial;
}

static void weigh_form(const struct problem *p, const struct polyphase axes[3], const struct form *form, bool kept,
                       struct transform_plan *best) {
    const int64_t taps = kernel_volume(&p->g) / (axes[0].phases * axes[1].phases * axes[2].phases) + 1;
    if (taps_row(&p->g, form) * min64(form->words, TERM_GROUP) > TERM_GROUP * MAX_TAPS_ROW ||
        taps * form->words > MAX_TERMS)
        return;
    struct transform_plan trial = {.form = *form, .axes = {axes[0], axes[1], axes[2]}};
    const bool fft = is_fft(form->axes[0].inputs) || is_fft(form->axes[1].inputs) || is_fft(form->axes[2].inputs);
    trial.outline.name = form->operand != DTYPE_F32 ? "matmul"
                         : is_direct(form)          ? "direct"
                         : fft                      ? "transform_fft"
                                                    : "transform_winograd";
    lay_out_pack(&p->g, axes, form, &trial.layout);
    choose_shifts(p, &trial);
    if (p->constant && kept) {
        weigh(p, PACK_IN_PLAN, &trial, best);
        return;
    }
    const double copies = 1e6 + sizeof(float) * (1.3 * (double)view_elements(&p->weight) +
                                                 (double)view_elements(&p->x) + (double)view_elements(&p->y));
    if (pack_bytes(&trial) < fmin(copies, MAX_CALL_PACK_BYTES)) weigh(p, PACK_IN_CALL, &trial, best);
    if (form->operand == DTYPE_F32 && axes[0].phases * axes[1].phases * axes[2].phases == 1)
        weigh(p, PACK_IN_TILE, &trial, best);
}

static bool start_plan(const struct problem *p, struct polyphase axes[3], struct transform_plan *plan) {
    const struct geometry *g = &p->g;
    plan->outline.cycles = IMPOSSIBLE;
    if (g->in_channels == 0 || g->in_channels > MAX_TERMS || kernel_volume(g) > MAX_TAPS_ROW || !has_polyphase_form(g))
        return false;
    for (int a = 0; a < 3; a++) cut_phases(&g->axes[a], g->transposed, a, true, &axes[a]);
    return true;
}

static void estimate_transform(const struct problem *p, double rival, void *plan) {
    (void)rival;
    struct polyphase axes[3];
    if (!start_plan(p, axes, plan)) return;
    const struct menu menu = weight_menu(p, axes);
    for (int i = 0; i < menu.count; i++) weigh_form(p, axes, &menu.forms[i], true, plan);
}

/* Where a weight can be kept in a narrow form, that takes the place of its direct one on the menu. */
static bool keeps_narrow(const struct problem *p) {
    return p->weight.dtype == DTYPE_BF16 && machine.costs.lanes == MATMUL_WORDS && matmul_is_native(DTYPE_BF16);
}

static void estimate_direct(const struct problem *p, double rival, void *plan) {
    struct polyphase axes[3];
    if (!start_plan(p, axes, plan) || is_integer(p) ||
        plain_products(&p->g) / machine.costs.lanes * machine.costs.fma / 2 > rival)
        return;
    const struct form form = direct_form(&p->g, DTYPE_F32);
    weigh_form(p, axes, &form, p->constant && !keeps_narrow(p) && weight_menu(p, axes).keeps_direct, plan);
}

/* A shortage of memory must not change the algorithm between query and run; run reports it if it lasts. */
static bool has_matmuls(const struct problem *p, const struct transform_plan *plan) {
    struct matmuls matmuls;
    errno = 0;
    const bool all = matmuls_acquire(p, plan, &matmuls) || errno == ENOMEM;
    matmuls_release(&matmuls);
    return all;
}

static void estimate_matmul(const struct problem *p, double rival, void *state) {
    struct transform_plan *plan = state;
    struct polyphase axes[3];
    plan->outline.cycles = IMPOSSIBLE;
    if (native_operand(p) == DTYPE_F32 || p->g.in_channels < 4 || !start_plan(p, axes, plan)) return;
    const struct form form = direct_form(&p->g, native_operand(p));
    weigh_form(p, axes, &form, p->constant && weight_menu(p, axes).keeps_direct, plan);
    if (plan->outline.cycles >= rival || !has_matmuls(p, plan)) plan->outline.cycles = IMPOSSIBLE;
    plan->outline.multiplies_padding = !is_integer(p), plan->outline.ignores_zero_points = true;
}

/* The most that any one band takes, and all points with their padding. */
struct band_room {
    int64_t rows, slots, points, outputs, pieces, pixels, cells;
};

static struct band_room measure_bands(const struct transform_plan *plan) {
    const int64_t *size = plan->tiling.size, images = size[DIM_N];
    struct band_room all = {images, images, 1, images, 1, images, images};
    for (int a = 0; a < 3; a++) {
        const struct polyphase *axis = &plan->axes[a];
        const int64_t cells = size[DIM_D + a];
        struct band_room most = {0};
        for (const struct band *band = axis->bands; band < axis->bands + axis->band_count; band++) {
            const struct band_shape *shape = shape_of_band(plan, a, band);
            const int64_t tiles = count_tiles(shape, cells);
            most.rows = max64(most.rows, tiles), most.outputs = max64(most.outputs, tiles * shape->points);
            most.slots = max64(most.slots, count_slots(axis, shape, cells) * shape->points);
            most.points = max64(most.points, shape->points), most.pieces = max64(most.pieces, shape->pieces);
        }
        all = (struct band_room){all.rows * most.rows,     all.slots * most.slots,
                                 all.points * most.points, all.outputs * most.outputs,
                                 all.pieces * most.pieces, all.pixels * transform_extent(plan, a, cells),
                                 all.cells * cells};
    }
    return all;
}

static int64_t lay_out_scratch(const struct problem *p, struct transform_plan *plan) {
    const struct form *form = &plan->form;
    const struct band_room most = measure_bands(plan);
    const bool direct = is_direct(form), narrow = form->operand != DTYPE_F32;
    const int64_t spare_rows = narrow ? MATMUL_ROWS : 0, bands = plan->axes[2].band_count, index = FLOATS_IN(int64_t),
                  cell = cell_floats(form, &plan->axes[2], form->block), taps = round_up(taps_row(&p->g, form), 16);
    int64_t strip = 0;
    for (const struct band *band = plan->axes[2].bands; band < plan->axes[2].bands + bands; band++)
        strip = max64(strip, segment_at(form, band, band->first_phase).strip);
    plan->band_points = narrow   ? (most.rows + spare_rows) * most.pieces * form->words
                        : direct ? 0
                                 : round_up(most.slots * point_row(form->words) + 32 * most.points, 16);
    plan->band_rows = most.rows * index, plan->band_terms = most.pieces * form->words * index;

    int64_t used = 16; /* for what the worker remembers */
    plan->at_source = take_floats(&used, (most.pixels + spare_rows) * pixel_row(form->words));
    plan->at_peaks = take_floats(&used, direct ? 0 : most.pixels);
    plan->at_points = take_floats(&used, bands * plan->band_points);
    plan->at_rows = take_floats(&used, bands * plan->band_rows);
    plan->at_terms = take_floats(&used, bands * plan->band_terms);
    plan->at_cells = take_floats(&used, plan->band_rows);
    plan->at_products = take_floats(&used, direct ? 0 : most.outputs * strip + 32 * most.points);
    plan->at_sums = take_floats(&used, (most.cells + spare_rows) * cell);
    plan->at_spare = take_floats(&used, needs_spare(p) ? most.cells * cell : 0);
    plan->at_tables = take_floats(&used, 2 * cell + 16);
    plan->at_taps = take_floats(&used, (narrow ? 2 : 1) * (plan->chunk * taps + 16));
    plan->at_totals = take_floats(&used, direct ? 0 : 3 * taps);
    plan->at_pack =
        take_floats(&used, plan->packing == PACK_IN_TILE ? (plan->chunk + 1) * most.pieces * most.points * strip : 0);
    plan->at_survey = take_floats(&used, survey_floats(plan));
    plan->at_suspects = take_floats(&used, most.cells * FLOATS_IN(struct suspect));
    plan->at_redo = take_floats(&used, (2 * most.cells + plan->chunk) * index);
    plan->at_matmul = take_floats(&used, narrow ? ONEDNN_SCRATCH_FLOATS : 0);
    return used;
}

static void divide(const struct problem *p, int64_t workers, void *state) {
    struct transform_plan *plan = state;
    plan->chunk = choose_chunk(p, plan);
    plan->outline.worker_bytes = lay_out_scratch(p, plan) * sizeof(float);
    plan->outline.shared_bytes = plan->packing == PACK_IN_CALL ? pack_floats(p, plan) * sizeof(float) : 0;
    /* With our own product no sum depends on the box. oneDNN makes no such promise. */
    balance(&plan->tiling, plan->form.operand == DTYPE_BF16 ? 4 : workers, makespan, &(struct sizing){p, plan});
    plan->outline.tiles = tiling_count(&plan->tiling);
    const double rows =
        tally_box(plan, plan->tiling.size).products / (double)(plan->axes[0].phases * plan->axes[1].phases);
    plan->tile_terms =
        rows * plan->form.words * fmax(plan->form.block, machine.costs.lanes) / (6 * gemm_kernels()->panel);
}

const struct algorithm transform_algorithm = {"transform", estimate_transform, divide, transform_run};
const struct algorithm direct_algorithm = {"direct", estimate_direct, divide, transform_run};
const struct algorithm matmul_algorithm = {"matmul", estimate_matmul, divide, transform_run};
