#include "plugin/ops/conv/transform/form.h"

#include "plugin/onednn/matmul.h"

#include <math.h>
#include <string.h>

/* The product of the axes' error gains that keeps the error under half of the accuracy contract. */
#define MAX_ERROR_GAIN 20.0

/* A weight, with the plan's own copy of it, may take this many times its size, or this many bytes if that is more. */
#define MAX_GROWTH 7.95
#define FREE_BYTES 15.9e6

enum {
    STRIP = 64,
    NARROW_STRIP = 48,
    LARGE_WEIGHT = 100 << 10,
    MAX_GUARDED_TAPS = 1024,
    LEAST_CHANNELS = 8,
    MAX_AXIS_FORMS = 9
};

struct segment segment_at(const struct form *form, const struct band *band, int64_t phase) {
    struct segment s = {phase, band->tap_phase + phase - band->first_phase, .phases = form->merged ? band->phases : 1};
    s.columns = form->merged ? s.phases * form->phase_stride : form->block;
    s.panel = even_panel(s.columns);
    s.strip = round_up(form->merged && !is_direct(form) ? min64(s.columns, STRIP - 15) : s.columns, s.panel);
    return s;
}

int64_t cell_floats(const struct form *form, const struct polyphase *w, int64_t channels) {
    const int lanes = machine.costs.lanes;
    if (!form->merged) return w->phases * round_up(channels, lanes);
    const struct band *last = &w->bands[w->band_count - 1], *first = &w->bands[0];
    return max64(last->first_phase * form->phase_stride + round_up(last->phases * form->phase_stride, lanes),
                 round_up(first->phases * form->phase_stride, lanes));
}

static int64_t rows_of(const struct band_shape *shape) {
    return shape->points * shape->pieces;
}

/* The rows of all tap phases before that one. */
static int64_t rows_before(const struct pack_layout *layout, int a, int64_t tap_phase) {
    const int64_t longer = min64(tap_phase, layout->axes[a].longer);
    return longer * rows_of(&layout->axes[a].shapes[0]) + (tap_phase - longer) * rows_of(&layout->axes[a].shapes[1]);
}

static int64_t block_floats(const struct pack_layout *layout) {
    return layout->widths[0] * rows_of(&layout->axes[2].shapes[0]) +
           layout->widths[1] * rows_of(&layout->axes[2].shapes[1]);
}

void lay_out_pack(const struct geometry *g, const struct polyphase axes[3], const struct form *form,
                  struct pack_layout *layout) {
    for (int a = 0; a < 3; a++) {
        const int64_t phases = layout->axes[a].phases = axes[a].phases, taps = ceil_div(g->axes[a].kernel, phases);
        layout->axes[a].longer = g->axes[a].kernel - (taps - 1) * phases;
        for (int i = 0; i < 2; i++) {
            layout->axes[a].taps[i] = taps - i;
            layout->axes[a].shapes[i] = shape_band(&axes[a], i && phases == 1 ? DIRECT_FORM : form->axes[a], taps - i);
        }
    }
    for (int i = 0; i < 2; i++) {
        const struct band band = {.phases = i ? axes[2].phases - layout->axes[2].longer : layout->axes[2].longer};
        const struct segment s = band.phases ? segment_at(form, &band, 0) : (struct segment){.phases = 1, .panel = 1};
        layout->widths[i] = band.phases / s.phases * round_up(s.columns, s.panel);
    }
    layout->blocks = ceil_div(g->out_channels, form->block);
    layout->floats = g->groups * rows_before(layout, 0, axes[0].phases) * rows_before(layout, 1, axes[1].phases) *
                     layout->blocks * block_floats(layout) * room_for_words(form, form->words);
}

int64_t pack_offset(const struct pack_layout *layout, const struct form *form, int64_t group, int64_t block,
                    const int64_t tap_phases[3]) {
    const int64_t d_rows = rows_of(shape_of_phase(layout, 0, tap_phases[0])),
                  h_rows = rows_of(shape_of_phase(layout, 1, tap_phases[1]));
    const int64_t rows =
        (group * rows_before(layout, 0, layout->axes[0].phases) + rows_before(layout, 0, tap_phases[0])) *
            rows_before(layout, 1, layout->axes[1].phases) +
        d_rows * rows_before(layout, 1, tap_phases[1]);
    /* A merged segment starts at the first of the longer phases, or of the others. */
    const int64_t across =
        tap_phases[2] ? rows_before(layout, 2, tap_phases[2]) * layout->widths[0] / layout->axes[2].longer : 0;
    return ((rows * layout->blocks + d_rows * h_rows * block) * block_floats(layout) + d_rows * h_rows * across) *
           room_for_words(form, form->words);
}

/* A block fills a strip of products. Direct products take more where their sums are short, so that a channels-last y
 * is written in long runs, and more again through oneDNN, each call of which has a price. */
static void choose_columns(const struct geometry *g, struct form *form) {
    const int64_t phases = g->transposed ? g->axes[2].stride : 1, channels = g->out_channels,
                  lanes = machine.costs.lanes;
    const int64_t terms =
        form->words * kernel_volume(g) / (g->transposed ? phases * g->axes[0].stride * g->axes[1].stride : 1);
    int64_t block = lanes == 16 || machine.l2_bytes > 1e6 ? STRIP : STRIP / 2;

    if (is_direct(form))
        block = form->operand == DTYPE_F32 ? clamp64(16384 / max64(terms, 1), STRIP, 4 * STRIP) : 4 * STRIP;
    form->merged = phases > 1 && (g->rank == 1 || channels < 32 || (channels < STRIP && channels % lanes) ||
                                  form->operand != DTYPE_F32);
    if (phases > 2) block = max64(2 * block / phases, form->merged ? 16 : 32);
    form->block = (int)(channels < block + block / 4 || channels < 32 ? channels : even_part(channels, block, 16));
    /* A large weight often meets a single box, whose blocks two workers then share: the larger half should be small. */
    if (phases == 1 && form->block == STRIP && terms * channels > LARGE_WEIGHT &&
        10 * ceil_div(channels, 2 * NARROW_STRIP) * NARROW_STRIP < 9 * ceil_div(channels, 2 * STRIP) * STRIP)
        form->block = NARROW_STRIP;
    form->phase_stride = form->block;
    /* Where a cell's padding can be spread over its phases, a channels-first row transposes in one piece. */
    const int64_t cell = round_up(form->block * phases, lanes);
    if (form->merged && form->block > 4 && cell % phases == 0) form->phase_stride = (int)(cell / phases);
    if (!form->merged) form->phase_stride = (int)round_up(form->block, lanes);
}

struct form direct_form(const struct geometry *g, enum dtype operand) {
    struct form form = {{DIRECT_FORM, DIRECT_FORM, DIRECT_FORM}, operand, .words = (int)g->in_channels};
    if (operand != DTYPE_F32)
        form.words = (int)round_up(ceil_div(g->in_channels, channels_per_word(&form)), MATMUL_WORDS);
    choose_columns(g, &form);
    return form;
}

/* The transforms worth weighing for an axis, the direct form first. Returns how many. */
static int axis_forms(const struct polyphase *axis, int rank, struct axis_form forms[MAX_AXIS_FORMS]) {
    static const int sizes[] = {3, 4, 5, 6, 7, 8, 16, FFT_MAX_INPUTS};
    int64_t taps = 0;
    for (int b = 0; b < axis->band_count; b++) taps = max64(taps, axis->bands[b].taps);
    const int64_t run = taps < 2 ? 0 : ceil_div(taps, min64(axis->cell_step, taps));
    int count = 1;
    forms[0] = DIRECT_FORM;
    for (const int *n = sizes; n < sizes + COUNT_OF(sizes) && run > 1; n++) {
        if (is_fft(*n) ? run < 4 || (rank > 1 && *n == FFT_MAX_INPUTS && run < 9) : *n > 6 && run < 4 && rank > 1)
            continue;
        /* Each piece has a transform of its own, so they are as few as leave the outputs a fair share of it. */
        const int64_t longest = is_fft(*n) ? *n / 2 + 1 : min64(*n - 1, *n / 2 + 2);
        const int span = (int)ceil_div(run, ceil_div(run, longest)), outputs = *n - span + 1;
        if ((double)(ceil_div(run, span) * transform_points(*n)) < 0.9 * (double)(run * outputs))
            forms[count++] = (struct axis_form){*n, outputs, span};
    }
    return count;
}

static struct form_tally tally_axis(const struct axis *axis, const struct polyphase *phases, struct axis_form form) {
    struct form_tally sum = {.cells = form.outputs,
                             .gain = transform_error_gain(form.inputs, form.span),
                             .points = transform_points(form.inputs)};
    const int64_t taps = ceil_div(axis->kernel, phases->phases), longer = axis->kernel - (taps - 1) * phases->phases;
    for (int i = 0; i < 1 + (longer < phases->phases); i++) {
        const struct band_shape shape = shape_band(phases, form, taps - i);
        const double count = (double)(i ? phases->phases - longer : longer),
                     points = (double)shape.points / shape.outputs;
        sum.products += count * points * (double)shape.pieces;
        sum.inputs += points * (double)(shape.points > 1 ? shape.pieces : phases->cell_step);
        sum.outputs += count * points;
        sum.rows += count * (double)rows_of(&shape);
    }
    return sum;
}

void each_form(const struct geometry *g, const struct polyphase axes[3], double gain, form_visitor visit,
               void *closure) {
    int counts[3];
    struct axis_form forms[3][MAX_AXIS_FORMS];
    struct form_tally tallies[3][MAX_AXIS_FORMS];
    for (int a = 0; a < 3; a++) {
        counts[a] = axis_forms(&axes[a], g->rank, forms[a]);
        for (int i = 0; i < counts[a]; i++) tallies[a][i] = tally_axis(&g->axes[a], &axes[a], forms[a][i]);
    }
    for (int i = 0; i < counts[0]; i++) {
        for (int j = 0; j < counts[1]; j++) {
            for (int k = 0; k < counts[2]; k++) {
                const struct form_tally *d = &tallies[0][i], *h = &tallies[1][j], *w = &tallies[2][k];
                const struct form_tally all = {d->products * h->products * w->products,
                                               d->inputs * h->inputs * w->inputs,
                                               d->outputs * h->outputs * w->outputs,
                                               d->rows * h->rows * w->rows,
                                               d->cells * h->cells * w->cells,
                                               d->points * h->points * w->points,
                                               d->gain * h->gain * w->gain};
                if (all.gain <= gain && all.points <= TRANSFORM_MAX_POINTS)
                    visit(closure, (struct axis_form[]){forms[0][i], forms[1][j], forms[2][k]}, &all);
            }
        }
    }
}

/* The search for the quickest form that fits in `room` bytes, in a layer of that many cells. */
struct search {
    const struct geometry *g;
    double cells, side, room, least;
    struct form best;
};

static void weigh_form(void *closure, const struct axis_form forms[3], const struct form_tally *all) {
    struct search *s = closure;
    const double lanes = machine.costs.lanes, in = (double)s->g->in_channels, out = (double)s->g->out_channels;
    const double bytes = all->rows * in * out * sizeof(float), rows = fmin(fmax(s->cells / all->cells, 1), 48);
    if (all->points > 1 && bytes * (double)s->g->groups > s->room) return;
    /* Sides are more often a multiple of 4 than of 3 or 5. */
    double waste = 1;
    for (int a = 0; a < 3; a++) waste *= 1 + (forms[a].outputs - 1) / s->side * (4 % forms[a].outputs ? 0.5 : 0.2);
    const double footprint = fmin(bytes, machine.l2_bytes) + fmin(rows, 24) * all->cells *
                                                                 (all->inputs * in + all->outputs * fmin(out, STRIP)) *
                                                                 sizeof(float);
    const double arithmetic = all->products * in * out / lanes * machine.costs.fma * waste;
    const double cycles =
        overlapped(arithmetic, weight_cycles(bytes, fmax(s->cells / all->cells / rows, 1)) / s->cells) +
        (all->points > 1
             ? waste * (all->inputs * in + all->outputs * out) / lanes * (point_cycles(forms) + spill_cycles(footprint))
             : 0);
    /* Memory has a price too: a form must gain a per cent for each time that it holds the weight. */
    const double price = cycles * (1 + 0.01 * all->rows / (double)kernel_volume(s->g));
    if (price >= 0.999 * s->least) return;
    s->least = price;
    memcpy(s->best.axes, forms, sizeof s->best.axes);
}

static bool take_room(const struct geometry *g, const struct polyphase axes[3], const struct form *form, double *room) {
    struct pack_layout layout;
    lay_out_pack(g, axes, form, &layout);
    const double bytes = (double)layout.floats * sizeof(float);
    if (bytes > *room) return false;
    *room -= bytes;
    return true;
}

/* Adds the quickest form, unless that is the direct one. */
static void add_form(const struct geometry *g, const struct polyphase axes[3], double cells, double *room,
                     struct menu *menu) {
    double side = g->rank == 1 ? cells : g->rank == 2 ? sqrt(cells) : cbrt(cells);
    /* What is upsampled is often a batch of small images. */
    if (g->transposed && g->rank > 1 && !has_unit_strides(g)) side = fmin(side, 24);

    /* The search leaves out the padding of a pack, so a form may turn out too large. */
    for (int attempt = 0; attempt < 3; attempt++) {
        struct search s = {g, cells, side, *room * (1 - 0.25 * attempt), INFINITY, {.words = (int)g->in_channels}};
        each_form(g, axes, MAX_ERROR_GAIN, weigh_form, &s);
        if (is_direct(&s.best)) return;
        choose_columns(g, &s.best);
        if (!take_room(g, axes, &s.best, room)) continue;
        menu->forms[menu->count++] = s.best;
        return;
    }
}

bool repays_transforms(const struct geometry *g, const struct polyphase axes[3]) {
    double taps = 1;
    for (int a = 0; a < 3; a++) taps *= (double)ceil_div(g->axes[a].kernel, axes[a].phases);
    return taps > 1 && taps <= MAX_GUARDED_TAPS && g->in_channels >= LEAST_CHANNELS &&
           g->out_channels * axes[2].phases >= LEAST_CHANNELS;
}

bool packs_for_onednn(const struct problem *p) {
    if (machine.costs.measured || is_integer(p) || p->g.groups > 1) return false;
    struct polyphase axes[3];
    for (int a = 0; a < 3; a++) cut_phases(&p->g.axes[a], p->g.transposed, a, true, &axes[a]);
    return weight_menu(p, axes).count == 0;
}

struct menu weight_menu(const struct problem *p, const struct polyphase axes[3]) {
    const struct geometry *g = &p->g;
    const double weights = (double)view_elements(&p->weight), bytes = weights * p->weight.item;
    double room = fmax(MAX_GROWTH * bytes, FREE_BYTES) - bytes;
    struct menu menu = {0};
    /* The larger a model's weight, the fewer pixels it usually meets. */
    const double many = fmin(g->rank == 1 ? fmax(6e8 / weights, 256) : fmax(2e9 / weights, 1024), 1e5),
                 few = g->rank == 1 ? 96 : 128;
    const struct form direct = direct_form(g, p->weight.item == 1 ? DTYPE_U8 : DTYPE_F32);
    /* A huge upsampling weight, or a volume's large one, may sit at a bottleneck of few pixels; and an image may be
     * hardly larger than a wide kernel. So the direct form of these has the first claim. */
    const bool meets_few = weights > (g->rank == 3    ? 1e6
                                      : g->transposed ? 4e6
                                                      : INFINITY) ||
                           (g->transposed && g->rank > 1 && kernel_volume(g) > 64);
    menu.keeps_direct = meets_few && take_room(g, axes, &direct, &room);
    const double before = room;
    if (!is_integer(p) && repays_transforms(g, axes)) add_form(g, axes, many, &room, &menu);
    const double smaller = 0.76 * (before - room); /* A second form of nearly the first's size would be of no use. */
    menu.keeps_direct = menu.keeps_direct || take_room(g, axes, &direct, &room);
    room = fmin(room, smaller);
    if (menu.count) add_form(g, axes, few, &room, &menu);
    return menu;
}
