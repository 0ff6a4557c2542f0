/* The choice among the phase algorithm's forms, by their estimated cycles. */
#include "plugin/kernels/winograd.h"
#include "plugin/ops/conv/phase.h"

#include <errno.h>
#include <math.h>

/* The product of the axes' error gains that keeps the error under half of the accuracy contract. */
#define MAX_ERROR_GAIN 12.0
#define MAX_ROW_FLOATS 1e6
#define MAX_WORKSPACE_PACK_BYTES 24e6
enum { MAX_STRIDE = 1 << 12, SHORT_AXIS = 32 };

/* Sums over an axis's bands. The whole problem's are their products over the axes. */
struct tally {
    double multiplies, inputs, outputs, weights, tiles;
    int passes;
};

/* Each form has its own packed weights. So that inputs of many sizes settle on few, only the short axes of images
 * count exactly how they divide into tiles. */
static double count_tiles(const struct geometry *g, const struct phase_axis *axis) {
    if (axis->cells <= (g->rank > 1 ? SHORT_AXIS : axis->outputs)) return (double)ceil_div(axis->cells, axis->outputs);
    return ((double)axis->cells + (axis->outputs - 1) / 2.0) / axis->outputs;
}

static struct tally tally_axis(const struct geometry *g, const struct phase_axis *axis) {
    struct tally sum = {.tiles = count_tiles(g, axis), .passes = axis->outputs > 1};
    for (const struct band *band = axis->bands; band < axis->bands + axis->band_count; band++) {
        const double points = sum.tiles * (band->points > 1 ? band->points : axis->outputs);
        sum.multiplies += points * (double)(band->pieces * band->phases);
        sum.inputs += points * (double)band->pieces;
        sum.outputs += points * (double)band->phases;
        sum.weights += (double)(band->points * band->pieces * band->phases);
    }
    return sum;
}

static struct tally tally_plan(const struct geometry *g, const struct phase_plan *plan) {
    struct tally all = {1, 1, 1, 1, 1, 0};
    for (int a = 0; a < 3; a++) {
        const struct tally axis = tally_axis(g, &plan->axes[a]);
        all = (struct tally){all.multiplies * axis.multiplies, all.inputs * axis.inputs, all.outputs * axis.outputs,
                             all.weights * axis.weights,       all.tiles * axis.tiles,   all.passes + axis.passes};
    }
    return all;
}

/* Enough channels that the narrowest band fills a panel. Direct products gain from more, since each call of oneDNN's
 * has a price. So does a channels-last y, whose runs are a block long, unless long sums hide the writing. */
static int64_t choose_block(const struct problem *p, const struct phase_plan *plan, double rows) {
    const struct geometry *g = &p->g;
    const struct phase_axis *w = &plan->axes[2];
    int64_t phases = INT64_MAX;
    for (int b = 0; b < w->band_count; b++) phases = min64(phases, w->bands[b].phases);
    int64_t block = round_up(ceil_div(plan->winograd ? 64 : plan->operand == DTYPE_F32 ? 128 : 256, phases), 16);
    if (!w->even && plan->words <= 256) block = max64(block, 64);
    /* Light weights go whole, so that each cell of a channels-last y is one run. */
    if (!w->even && !plan->winograd && view_elements(&p->weight) <= 32768) block = g->out_channels;
    block = g->out_channels < 2 * block ? g->out_channels : even_part(g->out_channels, block, 16);

    /* With too few rows to split, workers share the weights, and need an even number of tiles for that. */
    const int64_t tiles = g->groups * g->axes[0].stride * g->axes[1].stride * ceil_div(g->out_channels, block);
    if (rows >= 24 || tiles > 5 || tiles % 2 == 0 || block * phases < 48) return block;
    return even_part(g->out_channels,
                     round_up(ceil_div(g->out_channels, ceil_div(g->out_channels, block) + 1), block >= 32 ? 16 : 1),
                     block >= 32 ? 16 : 1);
}

/* The rows of a box's products. Few keep its points in the second-level cache; many spread the cost of
 * streaming the weights. */
static int64_t choose_rows(const struct problem *p, const struct phase_plan *plan, const struct tally *all,
                           int64_t cell, double pack_bytes) {
    const struct geometry *g = &p->g;
    const struct phase_axis *axes = plan->axes;
    const double cells = axes[0].outputs * axes[1].outputs * axes[2].outputs,
                 points = axes[0].points * axes[1].points * axes[2].points;
    /* The points of a tile's bands, its products, and twice its input and its sums, since the next are prefetched.
     * A signal's sums that go straight to y need not stay. */
    const double words = (double)plan->words * (all->inputs / all->tiles / axes[0].band_count / axes[1].band_count +
                                                cells * (plan->x_in_place ? 1 : 1.5));
    const bool sums_pass_through = !plan->winograd && sums_can_go_in_place(p) && g->rank == 1;
    const double floats =
        words + (plan->winograd ? points * 64 : 0) + (sums_pass_through ? 0.5 : 2) * cells * (double)cell;
    const int64_t least = pack_bytes > 12e6 ? 48 : pack_bytes > 600e3 || g->in_channels < 64 ? 24 : 18;
    if (plan->operand != DTYPE_F32) return 256;

    return clamp64((int64_t)(150000 / floats) / 6 * 6, plan->winograd ? least : 2 * least, plan->winograd ? 192 : 384);
}

/* Weights that are packed per call may take about the memory of a reordered copy of each tensor, as other libraries
 * make, so that training needs no more than with those. */
static double room_for_pack(const struct problem *p) {
    const double copies = 1e6 + 4 * (1.3 * (double)view_elements(&p->weight) + (double)view_elements(&p->x) +
                                     (double)view_elements(&p->y));
    return copies < MAX_WORKSPACE_PACK_BYTES ? copies : MAX_WORKSPACE_PACK_BYTES;
}

static void estimate(const struct problem *p, bool constant, struct phase_plan *plan) {
    const struct geometry *g = &p->g;
    const struct tally all = tally_plan(g, plan);
    plan->winograd = all.passes > 0;
    plan->axes[2].even = !p->unfolded && !view_is_channels_last(&p->y);
    plan->block = choose_block(p, plan, all.tiles * (double)g->batch);
    const int64_t lanes = gemm_kernels()->lanes,
                  cell = band_columns(&plan->axes[2], g->axes[2].stride, plan->block).cell;
    const double words = (double)plan->words, groups = (double)g->groups, images = (double)g->batch * groups;
    const double out_vectors =
        (double)g->out_channels / (double)plan->block * (double)cell / (double)lanes / (double)g->axes[2].stride;
    const double pack_vectors = all.weights * words * out_vectors * groups,
                 pack_bytes = pack_vectors * (double)lanes * 4;
    plan->rows = choose_rows(p, plan, &all, cell, pack_bytes);
    const double rows = all.tiles * (double)g->batch, boxes = rows < (double)plan->rows ? 1 : rows / (double)plan->rows;
    const double tiles = boxes * groups * (double)(g->axes[0].stride * g->axes[1].stride) *
                         (double)ceil_div(g->out_channels, plan->block);

    /* A product of few rows or one vector of columns cannot keep both FMA units busy. */
    const double starved = (cell <= lanes * plan->axes[2].band_count ? 1.8 : 1) * (rows < 4 ? 4 / rows : 1);
    double cycles = overlapped(images * all.multiplies * words * out_vectors / 2 * starved,
                               streaming_cycles(pack_bytes * boxes, pack_bytes));
    if (all.inputs > all.tiles)
        cycles += images * all.inputs * ((double)ceil_div(plan->words, lanes) + 1) * (4 + 1.5 * all.passes);
    cycles += images * all.outputs * out_vectors * (1.5 + (all.passes ? 2 + 1.2 * all.passes : 0));
    cycles += (double)view_elements(&p->y) / (double)lanes * copy_cycles(&p->y, true);
    if (!plan->x_in_place) cycles += (double)view_elements(&p->x) / (double)lanes * copy_cycles(&p->x, true);
    plan->box_stream_cycles = fmax(streaming_cycles(pack_bytes, pack_bytes), pack_bytes / 20);
    cycles += tiles * tile_cycles(plan);
    if (!constant)
        cycles +=
            (double)view_elements(&p->weight) / (double)lanes * 10 + pack_vectors * (5 + all.passes) + 3000 * groups;
    const bool fits = all.inputs / all.tiles * words < MAX_ROW_FLOATS && (constant || pack_bytes < room_for_pack(p));
    plan->cycles = fits ? cycles : IMPOSSIBLE;
}

/* The cheapest form of one axis with at most `points`. Shifting by the padding saves a band, and with it a
 * transform of the input, but adds a cell. */
static void choose_axis(const struct geometry *g, int a, int points, struct phase_axis *best) {
    const struct axis *axis = &g->axes[a];
    const int64_t shift = axis->pad - floor_div(axis->pad, axis->stride) * axis->stride;
    double least = IMPOSSIBLE;
    for (int shifted = 0; shifted <= (shift > 0); shifted++) {
        struct phase_axis trial;
        cut_bands(axis, shifted * shift, &trial);
        for (int outputs = 1; outputs == 1 || axis->dilation == 1; outputs++) {
            set_outputs(&trial, outputs);
            if (trial.points > points || trial.outputs != outputs) break;
            if (g->rank == 1 && (trial.points == 4 || trial.points == 6 || trial.points == 7)) continue;
            const struct tally sum = tally_axis(g, &trial);
            double cycles = sum.multiplies * (double)g->out_channels / 2 + sum.inputs * 6;
            /* A long signal's added cell does not count, or its length would decide between two packed forms. */
            if (g->rank == 1 && axis->in > SHORT_AXIS) cycles *= (double)axis->in / (double)trial.cells;
            if (cycles >= least) continue;
            least = cycles;
            *best = trial;
        }
    }
}

static bool applies(const struct problem *p) {
    const struct geometry *g = &p->g;
    const double taps =
        (double)p->weight.shape[DIM_D] * (double)p->weight.shape[DIM_H] * (double)p->weight.shape[DIM_W];
    if (g->in_channels < 4 || (double)g->out_channels * (double)g->axes[2].stride < 8 ||
        taps * (double)min64(g->out_channels, 512) > 1e6)
        return false;
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++)
        if (axis->stride > MAX_STRIDE ||
            (axis->dilation > 1 && (axis->stride > 1 || (axis->kernel - 1) * axis->dilation > 64)))
            return false;
    return g->axes[0].stride * g->axes[1].stride <= MAX_STRIDE;
}

/* Starts from the largest transforms and takes a point at a time from the axis that has most. */
static void choose_f32(const struct problem *p, bool constant, struct phase_plan *plan) {
    const struct geometry *g = &p->g;
    struct phase_plan trial = {.words = g->in_channels, .x_in_place = !p->unfolded && is_f32_by_pixel(&p->x)};
    for (int a = 0; a < 3; a++) choose_axis(g, a, g->rank == 1 ? WINOGRAD_MAX_POINTS : 6, &trial.axes[a]);
    for (;;) {
        double gain = 1;
        int widest = 0;
        for (int a = 0; a < 3; a++) {
            gain *= winograd_error_gain(trial.axes[a].points);
            if (trial.axes[a].points > trial.axes[widest].points) widest = a;
        }
        if (gain <= MAX_ERROR_GAIN) {
            estimate(p, constant, &trial);
            if (trial.cycles < plan->cycles) *plan = trial;
        }
        if (gain == 1) return;
        choose_axis(g, widest, trial.axes[widest].points - 1, &trial.axes[widest]);
    }
}

/* A shortage of memory must not change the algorithm between query and run; run reports it if it lasts. */
static bool has_matmuls(const struct problem *p, const struct phase_plan *plan) {
    struct matmuls matmuls;
    errno = 0;
    const bool all = matmuls_acquire(p, plan, &matmuls) || errno == ENOMEM;
    matmuls_release(&matmuls);
    return all;
}

/* The type that this CPU multiplies the problem's tensors in without widening them, or f32. */
static enum dtype native_operand(const struct problem *p) {
    enum dtype operand = DTYPE_F32;
    if (p->x.dtype == DTYPE_BF16 && p->weight.dtype == DTYPE_BF16 &&
        (!p->unfolded || p->unfolded->out_channels % 2 == 0))
        operand = DTYPE_BF16;
    if (p->weight.dtype == DTYPE_I8 && !p->integers.has_weight_zero_points) operand = DTYPE_U8;
    return operand != DTYPE_F32 && gemm_kernels()->lanes == MATMUL_WORDS && matmul_is_native(operand) ? operand
                                                                                                      : DTYPE_F32;
}

void phase_choose(const struct problem *p, bool constant, struct phase_plan *plan) {
    plan->cycles = IMPOSSIBLE;
    if (!applies(p)) return;
    if (!is_integer(p)) choose_f32(p, constant, plan);

    struct phase_plan trial = {.operand = native_operand(p)};
    if (trial.operand != DTYPE_F32) {
        trial.words = round_up(ceil_div(p->g.in_channels, channels_per_word(&trial)), MATMUL_WORDS);
        for (int a = 0; a < 3; a++) choose_axis(&p->g, a, 1, &trial.axes[a]);
        estimate(p, constant, &trial);
        if (trial.operand == DTYPE_BF16) trial.cycles /= matmul_bf16_advantage();
        if (trial.cycles < plan->cycles && (!p->unfolded || trial.words * 2 == p->g.in_channels) &&
            has_matmuls(p, &trial))
            *plan = trial;
    }
}
