/* Weights transformed and laid out for the phase algorithm's products. */
#include "plugin/kernels/winograd.h"
#include "plugin/ops/conv/fold.h"
#include "plugin/ops/conv/phase.h"
#include "plugin/tile/copy.h"

#include <string.h>

/* The sum over the phases before `end` of their points times their pieces. */
static int64_t rows_before(const struct phase_axis *axis, int64_t end) {
    int64_t rows = 0;
    for (const struct band *band = axis->bands; band < axis->bands + axis->band_count; band++)
        rows += clamp64(end - band->first_phase, 0, band->phases) * band->points * band->pieces;
    return rows;
}

/* The floats that one block of channels takes for each row and input channel. */
static int64_t block_width(const struct geometry *g, const struct phase_axis *w, int64_t channels) {
    static const struct band single = {.points = 1, .pieces = 1};
    const struct columns columns = band_columns(w, g->axes[2].stride, channels);
    int64_t width = 0;
    for (const struct band *band = w->bands; band < w->bands + w->band_count; band++) {
        const struct product_shape shape =
            band_product((const struct band *[]){&single, &single, band}, g->axes[2].stride, columns);
        width += shape.panels * shape.panel * shape.points * shape.pieces;
    }
    return width;
}

int64_t phase_pack_offset(const struct problem *p, const struct phase_plan *plan, int64_t group,
                          const int64_t phases[2], int64_t channel) {
    const struct geometry *g = &p->g;
    const struct phase_axis *d = &plan->axes[0], *h = &plan->axes[1], *w = &plan->axes[2];
    const struct band *d_band = band_of(d, phases[0]), *h_band = band_of(h, phases[1]);
    const int64_t d_rows = d_band->points * d_band->pieces, h_rows = h_band->points * h_band->pieces;
    const int64_t rows = (group * rows_before(d, INT32_MAX) + rows_before(d, phases[0])) * rows_before(h, INT32_MAX) +
                         d_rows * rows_before(h, phases[1]);
    const int64_t width = block_width(g, w, plan->block), rest = g->out_channels % plan->block;
    const int64_t all_blocks = g->out_channels / plan->block * width + (rest ? block_width(g, w, rest) : 0);
    return (rows * all_blocks + d_rows * h_rows * (channel / plan->block) * width) * plan->words;
}

/* The weights as this problem's (input channel, output channel, taps): a folded one has the first two swapped. */
static struct view weight_of_group(const struct problem *p, int64_t group) {
    const struct view *weight = &p->weight;
    struct view part = *weight;
    part.shape[DIM_N] /= p->g.groups;
    part.data += group * part.shape[DIM_N] * part.stride[DIM_N] * part.item;
    if (!p->unfolded) return part;
    part.shape[DIM_C] = part.shape[DIM_N], part.stride[DIM_C] = weight->stride[DIM_N];
    part.shape[DIM_N] = weight->shape[DIM_C], part.stride[DIM_N] = weight->stride[DIM_C];
    return part;
}

/* The words that the weights' input channels make; a folded problem has as many for each of its phases. */
static int64_t source_rows(const struct problem *p, const struct phase_plan *plan) {
    return p->unfolded ? plan->words / all_folded_phases(p->unfolded) : plan->words;
}

int64_t phase_pack_scratch(const struct problem *p, struct phase_plan *plan) {
    const int64_t *taps = p->weight.shape + DIM_D,
                  row = taps[0] * taps[1] * taps[2] *
                        round_up(plan->block, plan->block > 4 || plan->axes[2].band_count > 1 ? 16 : 1);
    plan->pack_rows = even_part(source_rows(p, plan), max64(16384 / row, p->unfolded && row < 4096 ? 16 : 1), 1);
    return 2 * (plan->pack_rows * row + 32);
}

struct packing {
    const struct problem *p;
    const struct phase_plan *plan;
    float *pack;
};

/* Some rows of one block's weights, as [word][D][H][W][output channel]. */
struct taps {
    struct stage stage;
    int64_t first_row, rows;
    struct columns columns;
};

/* Where a band's tap j lies in the kernel: at first + j * step if least <= j < end, and otherwise it is zero. */
struct tap_run {
    int64_t first, step, least, end;
};

/* Packs one band on each axis, and returns where the next starts. */
static float *pack_bands(const struct packing *packing, const struct taps *taps, const struct band *const bands[3],
                         const struct tap_run runs[3], float *to) {
    const struct product_shape shape = band_product(bands, packing->p->g.axes[2].stride, taps->columns);
    const int64_t words = packing->plan->words, point = shape.pieces * words * shape.panel;
    struct transform t = {.kind = TRANSFORM_EVALUATE,
                          .tiles = taps->rows,
                          .from_tile = taps->stage.stride[DIM_N],
                          .to_tile = shape.panel};
    for (int64_t piece = 0; piece < shape.pieces; piece++) {
        const float *from = taps->stage.data;
        for (int64_t a = 2, rest = piece, to_step = point; a >= 0;
             rest /= bands[a]->pieces, to_step *= bands[a]->points, a--) {
            const struct band *band = bands[a];
            const int64_t last =
                (band->pieces - rest % band->pieces) * band->span - 1; /* the piece runs down from this j */
            const int64_t first = clamp64(last + 1 - runs[a].end, 0, band->span),
                          end = clamp64(last + 1 - runs[a].least, 0, band->span);
            const int64_t stride = taps->stage.stride[DIM_D + a];
            if (first < end) from += (runs[a].first + (last - first) * runs[a].step) * stride;
            t.axes[a] = (struct transform_axis){band->points,           band->span, (int)first, (int)end,
                                                -runs[a].step * stride, to_step};
        }
        for (int64_t panel = 0; panel < shape.panels; panel++) {
            t.from = from + panel * shape.panel;
            t.to = to + panel * shape.points * point + (piece * words + taps->first_row) * shape.panel;
            t.channels = min64(shape.panel, shape.columns - panel * shape.panel);
            winograd_kernels()->transform(&t);
        }
    }
    return to + shape.panels * shape.points * point;
}

static void pack_phases(const struct packing *packing, const struct taps *taps, int64_t group, int64_t channel) {
    const struct axis *axes = packing->p->g.axes;
    const struct phase_plan *plan = packing->plan;
    for (int64_t row_phase = 0; row_phase < axes[0].stride * axes[1].stride; row_phase++) {
        const int64_t phases[2] = {row_phase / axes[1].stride, row_phase % axes[1].stride};
        float *to = packing->pack + phase_pack_offset(packing->p, plan, group, phases, channel);
        for (int b = 0; b < plan->axes[2].band_count; b++) {
            const struct band *bands[3] = {band_of(&plan->axes[0], phases[0]), band_of(&plan->axes[1], phases[1]),
                                           &plan->axes[2].bands[b]};
            struct tap_run runs[3];
            for (int a = 0; a < 3; a++)
                runs[a] = (struct tap_run){bands[a]->first_tap + (a < 2 ? phases[a] - bands[a]->first_phase : 0),
                                           axes[a].stride, 0, bands[a]->taps};
            to = pack_bands(packing, taps, bands, runs, to);
        }
    }
}

/* A folded problem has one band, and each phase of the kernel makes rows of its own. */
static void pack_folded(const struct packing *packing, struct taps taps, int64_t group, int64_t channel) {
    const struct problem *p = packing->p;
    const struct phase_plan *plan = packing->plan;
    const struct band *bands[3] = {plan->axes[0].bands, plan->axes[1].bands, plan->axes[2].bands};
    float *to = packing->pack + phase_pack_offset(p, plan, group, (int64_t[]){0, 0}, channel);
    for (int64_t i = 0; i < all_folded_phases(p->unfolded); i++, taps.first_row += source_rows(p, plan)) {
        struct tap_run runs[3];
        for (int64_t a = 2, rest = i; a >= 0; rest /= folded_phases(&p->unfolded->axes[a--])) {
            const struct axis *axis = &p->unfolded->axes[a];
            const int64_t phase = rest % folded_phases(axis), all = bands[a]->taps;
            runs[a] = (struct tap_run){phase + (all - 1) * axis->stride, -axis->stride,
                                       all - ceil_div(axis->kernel - phase, axis->stride), all};
        }
        pack_bands(packing, &taps, bands, runs, to);
    }
}

/* Loads rows of a narrow dtype as they are, and then weaves each two or four of them into one of words. */
static void load_taps(const struct phase_plan *plan, const struct view *weight, struct box part,
                      const struct taps *taps) {
    const int64_t per_word = channels_per_word(plan), row = taps->stage.stride[DIM_N], floats = taps->rows * row + 16;
    part.start[DIM_N] = min64(taps->first_row * per_word, weight->shape[DIM_N] - 1);
    part.count[DIM_N] = clamp64(weight->shape[DIM_N] - taps->first_row * per_word, 0, taps->rows * per_word);
    struct stage stage = taps->stage;
    if (per_word > 1) stage.data += floats, stage.dtype = weight->dtype;
    /* What only fills out a vector or a word must be zero. */
    if (part.count[DIM_C] % gemm_kernels()->lanes || part.count[DIM_N] < taps->rows * per_word)
        memset(taps->stage.data, 0, (per_word > 1 ? 2 : 1) * floats * sizeof(float));
    stage_load(&stage, weight, &part);
    if (per_word == 1) return;
    const struct view from = view_dense(stage.data, stage.dtype, 3, (int64_t[]){taps->rows, per_word, row});
    struct view to = from;
    to.data = (char *)taps->stage.data, to.stride[1] = 1, to.stride[2] = per_word;
    copy_view(&to, &from);
}

static void pack_task(void *job, int64_t task, void *scratch) {
    const struct packing *packing = job;
    const struct problem *p = packing->p;
    const struct phase_plan *plan = packing->plan;
    struct box part = {.count = {0, 0, p->weight.shape[DIM_D], p->weight.shape[DIM_H], p->weight.shape[DIM_W]},
                       UNIT_STEPS};
    struct taps taps;
    take_part(&task, source_rows(p, plan), plan->pack_rows, &taps.first_row, &taps.rows);
    take_part(&task, p->g.out_channels, plan->block, &part.start[DIM_C], &part.count[DIM_C]);
    taps.columns = band_columns(&plan->axes[2], p->g.axes[2].stride, part.count[DIM_C]);
    taps.stage = stage_by_pixel(scratch, &part, taps.columns.phase_stride);
    const struct view weight = weight_of_group(p, task);
    load_taps(plan, &weight, part, &taps);
    if (p->unfolded) pack_folded(packing, taps, task, part.start[DIM_C]);
    else pack_phases(packing, &taps, task, part.start[DIM_C]);
}

static void fill_pack(struct call *call, void *job, void *pack) {
    struct packing *packing = job;
    const struct problem *p = packing->p;
    const struct phase_plan *plan = packing->plan;
    packing->pack = pack;
    call_parallel(
        call, p->g.groups * ceil_div(source_rows(p, plan), plan->pack_rows) * ceil_div(p->g.out_channels, plan->block),
        pack_task, packing);
}

const float *phase_pack(struct call *call, const struct problem *p, const struct phase_plan *plan, float *room) {
    struct packing packing = {p, plan, NULL};
    if (room) {
        fill_pack(call, &packing, room);
        return room;
    }
    const bool spread = plan->axes[2].even && (p->g.out_channels | plan->block) % gemm_kernels()->lanes;
    int64_t key[4 + 3 * 3] = {p->g.groups, plan->block, plan->operand, [12] = spread};
    for (int a = 0; a < 3; a++) {
        key[3 + 3 * a] = p->g.axes[a].stride;
        key[4 + 3 * a] = plan->axes[a].bands[0].first_tap;
        key[5 + 3 * a] = plan->axes[a].outputs;
    }
    return plan_pack(call, key, sizeof key, plan->pack_floats * sizeof(float), fill_pack, &packing);
}
