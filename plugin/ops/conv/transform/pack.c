#include "plugin/ops/conv/transform/pack.h"

#include "plugin/tile/copy.h"

#include <fenv.h>
#include <string.h>

static int64_t block_channels(const struct packer *packer) {
    const int64_t block = packer->plan->form.block;
    return min64(block, packer->p->g.out_channels - packer->block * block);
}

struct packer start_packer(const struct problem *p, const struct transform_plan *plan, int64_t group, int64_t block,
                           float *scratch) {
    const struct box taps = {.count = {0, 0, p->g.axes[0].kernel, p->g.axes[1].kernel, p->g.axes[2].kernel}};
    float *totals = scratch + plan->at_totals;
    const int64_t row = round_up(taps_row(&p->g, &plan->form), 16);
    return (struct packer){p,
                           plan,
                           scratch,
                           group,
                           block,
                           stage_by_pixel(scratch + plan->at_taps, &taps, plan->form.phase_stride),
                           .totals = {totals, totals + row, .squares = totals + 2 * row},
                           .finite = true};
}

/* Rows of a narrow dtype are loaded as they are, and then each two or four are woven into one of words. */
bool load_chunk(struct packer *packer) {
    const struct form *form = &packer->plan->form;
    packer->first += packer->words;
    packer->words = min64(packer->plan->chunk, form->words - packer->first);
    if (packer->words == 0) return false;
    const struct view weight = weight_of_group(packer->p, packer->group);
    const int64_t per_word = channels_per_word(form), row = packer->taps.stride[DIM_N],
                  floats = packer->words * row + 16;
    const struct box part = {{min64(packer->first * per_word, weight.shape[DIM_N] - 1), packer->block * form->block},
                             {clamp64(weight.shape[DIM_N] - packer->first * per_word, 0, packer->words * per_word),
                              block_channels(packer), weight.shape[DIM_D], weight.shape[DIM_H], weight.shape[DIM_W]},
                             UNIT_STEPS};
    struct stage stage = packer->taps;
    if (per_word > 1) stage.data += floats, stage.dtype = weight.dtype;
    /* What only fills out a vector, a block or a word must be zero. */
    if (part.count[DIM_C] < form->phase_stride || part.count[DIM_N] < packer->words * per_word)
        memset(stage.data, 0, floats * sizeof(float));
    memset(packer->taps.data + floats - 16, 0, 16 * sizeof(float));
    stage_load(&stage, &weight, &part);
    if (per_word == 1) return true;
    const struct view from = view_dense(stage.data, stage.dtype, 3, (int64_t[]){packer->words, per_word, row});
    struct view to = from;
    to.data = (char *)packer->taps.data, to.stride[1] = 1, to.stride[2] = per_word;
    copy_view(&to, &from);
    return true;
}

void survey_chunk(struct packer *packer) {
    const struct form *form = &packer->plan->form;
    const int64_t row = packer->taps.stride[DIM_N];
    if (is_direct(form)) {
        if (form->operand == DTYPE_F32 && (packer->plan->packing == PACK_IN_PLAN || reads_zero_padding(&packer->p->g)))
            packer->finite &= elementwise_kernels()->all_finite(packer->taps.data, packer->words * row, 1, 0);
        return;
    }
    if (packer->first == 0) memset(packer->totals.sums, 0, 3 * round_up(row, 16) * sizeof(float));
    magnitude_kernels()->add_columns(packer->taps.data, packer->words, row, &packer->totals);
}

static int64_t taps_of(const struct pack_layout *layout, int a, int64_t tap_phase) {
    return layout->axes[a].taps[tap_phase >= layout->axes[a].longer];
}

static int64_t staged_on_axis(const struct packer *packer, int a, int64_t tap_phase, int64_t r) {
    const struct transform_plan *plan = packer->plan;
    return weight_tap(&plan->axes[a], tap_phase, taps_of(&plan->layout, a, tap_phase), r) *
           packer->taps.stride[DIM_D + a];
}

int64_t staged_tap(const struct packer *packer, const int64_t tap_phases[3], const int64_t r[3]) {
    int64_t offset = 0;
    for (int a = 0; a < 3; a++) offset += staged_on_axis(packer, a, tap_phases[a], r[a]);
    return offset;
}

/* Points a transform at one piece of the staged taps. */
static void aim_at_piece(const struct packer *packer, const int64_t tap_phases[3], int64_t piece, struct transform *t) {
    const struct transform_plan *plan = packer->plan;
    t->from = packer->taps.data;
    for (int a = 2; a >= 0; a--) {
        const struct polyphase *axis = &plan->axes[a];
        const struct band_shape *shape = shape_of_phase(&plan->layout, a, tap_phases[a]);
        const int64_t first = first_tap_of(axis, shape, piece % shape->pieces),
                      left = taps_of(&plan->layout, a, tap_phases[a]) - first,
                      at = staged_on_axis(packer, a, tap_phases[a], first);
        piece /= shape->pieces;
        t->axes[a].inputs = shape->inputs, t->axes[a].values = shape->span;
        t->axes[a].readable = shape->points == 1 ? 1 : (int)clamp64(ceil_div(left, axis->cell_step), 0, shape->span);
        t->axes[a].from_step = staged_on_axis(packer, a, tap_phases[a], first + axis->cell_step) - at;
        if (left > 0) t->from += at;
    }
}

void pack_chunk(const struct packer *packer, const int64_t tap_phases[2], const struct segment *segment, int64_t first,
                int64_t words, float *to) {
    const int64_t phases[] = {tap_phases[0], tap_phases[1], segment->tap_phase}, panel = segment->panel;
    const struct band_shape *shapes[3];
    int64_t pieces = 1, points = 1;
    for (int a = 0; a < 3; a++) {
        shapes[a] = shape_of_phase(&packer->plan->layout, a, phases[a]);
        pieces *= shapes[a]->pieces, points *= shapes[a]->points;
    }
    const int64_t terms = words * pieces, room = room_for_words(&packer->plan->form, words) * pieces,
                  width = round_up(segment->columns, panel), row = packer->taps.stride[DIM_N];
    struct transform t = {.kind = TRANSFORM_EVALUATE, .from_tile = row, .to_tile = panel};
    for (int64_t piece = 0; piece < pieces; piece++) {
        aim_at_piece(packer, phases, piece, &t);
        const float *from = t.from;
        for (int64_t column = 0, strip = 0; column < segment->columns; column += panel) {
            if (column == strip + segment->strip) strip = column;
            for (int64_t a = 2, step = min64(segment->strip, width - strip) * room; a >= 0; step *= shapes[a--]->points)
                t.axes[a].to_step = step;
            t.channels = min64(panel, segment->columns - column);
            for (int64_t word = 0; word < packer->words; word += t.tiles) {
                t.tiles = pieces == 1 ? packer->words : min64(TERM_GROUP, packer->words - word);
                t.from = from + word * row + column;
                t.to = to + strip * points * room + (column - strip) * terms +
                       ((packer->first - first + word) * pieces + piece * t.tiles) * panel;
                transform_kernels()->run(&t);
            }
        }
    }
}

void survey_segment(const struct packer *packer, const int64_t tap_phases[2], const struct segment *segment,
                    struct survey *survey) {
    const struct transform_plan *plan = packer->plan;
    *survey = (struct survey){.finite = packer->finite};
    if (is_direct(&plan->form)) return;
    struct surveyed s = {packer->totals, plan->form.words * kernel_volume(&packer->p->g) * block_channels(packer),
                         .phases = segment->phases, .phase_stride = plan->form.phase_stride,
                         .channels = block_channels(packer)};
    for (int a = 0; a < 3; a++) {
        const int64_t tap_phase = a < 2 ? tap_phases[a] : segment->tap_phase;
        s.taps[a] = taps_of(&plan->layout, a, tap_phase);
        s.starts[a] = staged_on_axis(packer, a, tap_phase, 0);
        s.steps[a] = staged_on_axis(packer, a, tap_phase, 1) - s.starts[a];
    }
    finish_survey(&s, survey);
}

int64_t survey_floats(const struct transform_plan *plan) {
    const struct pack_layout *layout = &plan->layout;
    return FLOATS_IN(struct survey) +
           (is_direct(&plan->form) ? 0 : layout->axes[0].taps[0] * layout->axes[1].taps[0] * layout->axes[2].taps[0]);
}

int64_t survey_offset(const struct transform_plan *plan, int64_t group, int64_t block, const int64_t tap_phases[3]) {
    const struct polyphase *axes = plan->axes;
    const int64_t row =
        ((group * axes[0].phases + tap_phases[0]) * axes[1].phases + tap_phases[1]) * plan->layout.blocks + block;
    const int64_t index = plan->form.merged ? 2 * row + (tap_phases[2] > 0) : row * axes[2].phases + tap_phases[2];
    return plan->layout.floats + index * survey_floats(plan);
}

int64_t pack_floats(const struct problem *p, const struct transform_plan *plan) {
    return survey_offset(plan, p->g.groups, 0, (int64_t[]){0, 0, 0});
}

struct packing_job {
    const struct problem *p;
    const struct transform_plan *plan;
    float *pack;
    int64_t parts; /* of each block's words */
};

/* Packs the staged chunk for every segment; or, after the last, surveys them. */
static void visit_segments(const struct packer *packer, float *pack) {
    const struct transform_plan *plan = packer->plan;
    const int64_t longer = plan->layout.axes[2].longer;
    const struct band bands[] = {{0, longer, 0, 0, 0}, {longer, plan->axes[2].phases - longer, longer, 0, 0}};
    int64_t phases[3];
    for (phases[0] = 0; phases[0] < plan->axes[0].phases; phases[0]++) {
        for (phases[1] = 0; phases[1] < plan->axes[1].phases; phases[1]++) {
            for (phases[2] = 0; phases[2] < plan->axes[2].phases;) {
                const struct segment segment = segment_at(&plan->form, &bands[phases[2] >= longer], phases[2]);
                if (packer->words)
                    pack_chunk(packer, phases, &segment, 0, plan->form.words,
                               pack + pack_offset(&plan->layout, &plan->form, packer->group, packer->block, phases));
                else
                    survey_segment(packer, phases, &segment,
                                   (struct survey *)(pack + survey_offset(plan, packer->group, packer->block, phases)));
                phases[2] += segment.phases;
            }
        }
    }
}

/* A survey needs all of a block's words. Where blocks are few, other tasks share the packing with the one that makes
 * it. */
static void pack_part(void *closure, int64_t number, void *scratch) {
    const struct packing_job *job = closure;
    const struct transform_plan *plan = job->plan;
    const int64_t part = number % job->parts, block = number / job->parts,
                  chunks = ceil_div(plan->form.words, plan->chunk);
    const int64_t first = chunks * part / job->parts * plan->chunk,
                  end = chunks * (part + 1) / job->parts * plan->chunk;
    struct packer packer =
        start_packer(job->p, plan, block / plan->layout.blocks, block % plan->layout.blocks, scratch);
    packer.first = first;
    while ((part == 0 || packer.first + packer.words < end) && load_chunk(&packer)) {
        if (part == 0) survey_chunk(&packer);
        if (packer.first < end) visit_segments(&packer, job->pack);
    }
    if (part == 0) visit_segments(&packer, job->pack);
}

static void fill_pack(struct call *call, void *closure, void *pack) {
    struct packing_job *job = closure;
    const struct transform_plan *plan = job->plan;
    const int64_t blocks = job->p->g.groups * plan->layout.blocks;
    job->pack = pack;
    job->parts = clamp64(call->workers / blocks, 1, ceil_div(plan->form.words, plan->chunk));
    /* A kept pack also serves later callers, which may not flush denormals or round as this one does. */
    femode_t mode;
    fegetmode(&mode);
    if (plan->packing == PACK_IN_PLAN) fesetmode(FE_DFL_MODE);
    call_parallel(call, blocks * job->parts, pack_part, job);
    fesetmode(&mode);
}

const float *pack_weights(struct call *call, const struct problem *p, const struct transform_plan *plan, float *room) {
    struct packing_job job = {p, plan, NULL, 0};
    if (plan->packing == PACK_IN_CALL) {
        fill_pack(call, &job, room);
        return room;
    }
    const struct {
        int64_t weight, groups, transposed, strides[3];
        struct form form;
    } key = {p->weight_key,
             p->g.groups,
             p->g.transposed,
             {p->g.axes[0].stride, p->g.axes[1].stride, p->g.axes[2].stride},
             plan->form};
    return plan_pack(call, &key, sizeof key, pack_floats(p, plan) * sizeof(float), fill_pack, &job);
}
