#include "plugin/ops/conv/polyphase.h"

enum { MAX_PHASES = 1 << 12, MAX_STEP = 1 << 16 };

bool has_polyphase_form(const struct geometry *g) {
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++) {
        const bool dilated = axis->dilation > 1 && axis->kernel > 1;
        if (axis->stride > MAX_STEP || (dilated && axis->dilation > MAX_STEP)) return false;
        if (g->transposed && axis->stride > (dilated ? 1 : MAX_PHASES)) return false;
    }
    return !g->transposed || g->axes[0].stride * g->axes[1].stride <= MAX_PHASES;
}

/* A band ends where its phases start to read the next input, or run out of taps. */
static void cut_bands(const struct axis *axis, int64_t dilation, struct polyphase *out) {
    const int64_t s = axis->stride, longer = axis->kernel % s;
    out->origin = INT64_MAX;
    for (int64_t phase = 0; phase < s;) {
        const int64_t at = phase - out->shift + axis->pad, last_input = floor_div(at, s), tap = at - last_input * s;
        const int64_t phases = min64(s - phase, (tap < longer ? longer : s) - tap),
                      taps = ceil_div(axis->kernel - tap, s);
        const int64_t first_input = last_input - max64(taps - 1, 0) * dilation;
        out->bands[out->band_count++] = (struct band){phase, phases, tap, taps, first_input};
        if (taps) out->origin = min64(out->origin, first_input);
        phase += phases;
    }
    for (struct band *band = out->bands; band < out->bands + out->band_count; band++)
        band->offset = band->taps ? band->offset - out->origin : 0;
}

void cut_phases(const struct axis *axis, bool transposed, int a, bool shifted, struct polyphase *out) {
    const int64_t s = axis->stride, dilation = axis->kernel > 1 ? axis->dilation : 1;
    *out = (struct polyphase){.reversed = transposed,
                              .phases = transposed ? s : 1,
                              .cell_step = transposed ? 1 : s,
                              .tap_step = dilation,
                              .residues = 1,
                              .spacing = 1,
                              .load_step = 1};
    if (transposed) {
        out->shift = shifted ? axis->pad - floor_div(axis->pad, s) * s : 0;
        cut_bands(axis, dilation, out);
    } else {
        out->bands[out->band_count++] = (struct band){.phases = 1, .taps = axis->kernel};
        out->origin = -axis->pad;
        if (axis->kernel == 1) out->load_step = s, out->cell_step = 1;
    }
    if (a < 2 && dilation > 1) {
        out->residues = min64(dilation, axis->out);
        out->spacing = out->load_step = dilation, out->tap_step = 1;
    }
    out->cells = ceil_div(axis->out + out->shift, out->phases * out->spacing);
}

const struct band *band_of(const struct polyphase *axis, int64_t phase) {
    const struct band *band = axis->bands;
    while (phase >= band->first_phase + band->phases) band++;
    return band;
}

int64_t window_extent(const struct polyphase *axis, int64_t cells) {
    int64_t reach = 0;
    for (const struct band *band = axis->bands; band < axis->bands + axis->band_count; band++)
        reach = max64(reach, band->offset + (band->taps - 1) * axis->tap_step);
    return (cells - 1) * axis->cell_step + reach + 1;
}

struct tiling tiling_of_cells(const struct polyphase axes[3], int64_t batch) {
    struct tiling tiling = tiling_new();
    tiling.total[DIM_N] = tiling.size[DIM_N] = batch, tiling.unit[DIM_N] = 1;
    for (int a = 0; a < 3; a++) {
        tiling.total[DIM_D + a] = tiling.size[DIM_D + a] = axes[a].cells, tiling.unit[DIM_D + a] = 1;
        tiling.repeats *= axes[a].residues;
    }
    return tiling;
}

struct window locate_window(const struct geometry *g, const struct polyphase axes[3], const struct tiling *tiling,
                            int64_t *number) {
    struct window w = {.cells = {UNIT_STEPS}};
    take_pixels(tiling, number, &w.cells);
    w.input = w.cells;
    for (int a = 2; a >= 0; a--) {
        const struct polyphase *axis = &axes[a];
        const int d = DIM_D + a;
        if (axis->residues > 1) {
            w.residues[a] = *number % axis->residues, *number /= axis->residues;
            const int64_t cells = ceil_div(g->axes[a].out - w.residues[a], axis->spacing);
            w.cells.count[d] = min64(w.cells.count[d], cells - w.cells.start[d]);
        }
        w.input.start[d] = axis->origin + (w.residues[a] + w.cells.start[d] * axis->load_step) * axis->cell_step;
        w.input.count[d] = window_extent(axis, w.cells.count[d]);
        w.input.step[d] = axis->load_step;
    }
    return w;
}

void open_window(const struct problem *p, struct window *w, struct window_room how) {
    w->padded = false;
    for (int a = 0; a < 3; a++) {
        w->filled[a] = filled_extent(&p->g, &w->input, a);
        w->padded |= w->filled[a].end - w->filled[a].first < w->input.count[DIM_D + a];
    }
    if (has_plain_input(p) && is_f32_by_pixel(&p->x) && is_inside(&p->g, &w->input) &&
        (!how.whole_vectors || w->input.count[DIM_C] % machine.costs.lanes == 0)) {
        w->source = stage_in_place(&p->x, &w->input);
        if (how.fresh && w->peaks) find_peaks(&w->source, &w->input, w->peaks);
        return;
    }
    w->source = stage_by_pixel(how.room, &w->input, how.row);
    if (how.fresh) load_input(p, &w->input, &w->source, w->peaks);
}

void place_sums(const struct geometry *g, const struct polyphase axes[3], const struct window *w,
                const int64_t phases[2], struct sums *sums) {
    sums->box = w->cells;
    for (int a = 0; a < 3; a++) {
        const struct polyphase *axis = &axes[a];
        const int d = DIM_D + a;
        const int64_t step = axis->phases * axis->spacing,
                      first = w->cells.start[d] * step + w->residues[a] + (a < 2 ? phases[a] : 0) - axis->shift;
        sums->box.step[d] = a < 2 ? step : 1;
        sums->box.count[d] *= a < 2 ? 1 : step;
        const int64_t skip =
            clip_cells(first, sums->box.step[d], g->axes[a].out, &sums->box.start[d], &sums->box.count[d]);
        if (a < 2) sums->stage.data += skip * sums->stage.stride[d];
        else sums->stage.skip = skip;
    }
    sums->stage.period = axes[2].phases;
}

void move_sums_to_y(const struct problem *p, struct stage *cells, struct sums *sums) {
    const int64_t period = sums->stage.period;
    if (!can_sum_in_y(p) || !is_f32_by_pixel(&p->y) || p->y.shape[DIM_C] == 1) return;
    *cells = sums->stage = stage_in_place(&p->y, &sums->box);
    cells->phase_stride = cells->stride[DIM_W];
    cells->stride[DIM_W] *= period;
    sums->values = NULL;
}
