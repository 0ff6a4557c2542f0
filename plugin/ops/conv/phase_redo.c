/* A tile of the phase algorithm by the plain definition, for the sums that came out non-finite. */
#include "plugin/ops/conv/phase_tile.h"

#include <math.h>

/* Adds one tap's products to the sums at `to`, in the cells whose input lies inside the image. */
static void add_tap(const struct phase_tile *t, const int64_t j[3], int64_t phase, struct stage to) {
    const struct geometry *g = &t->p->g;
    const struct window *w = &t->window;
    const int64_t channels = w->cells.count[DIM_C];
    struct box tap = {{w->input.start[DIM_C], w->cells.start[DIM_C]}, {g->in_channels, channels, 1, 1, 1}, UNIT_STEPS};
    struct stage from = w->source;
    int64_t counts[3];
    for (int a = 0; a < 3; a++) {
        const struct band *band = w->bands[a];
        const int d = DIM_D + a;
        tap.start[d] = band->first_tap + (a < 2 ? t->phases[a] : phase) - band->first_phase + j[a] * g->axes[a].stride;
        const int64_t input = input_of(w, a, band->span - 1, band->pieces - 1) - j[a] * w->axes[a].spacing,
                      skip = max64(-input, 0);
        counts[a] = min64(w->cells.count[d], w->input.count[d] - input) - skip;
        if (counts[a] <= 0) return;
        from.data += (input + skip) * from.stride[d];
        to.data += skip * to.stride[d];
    }
    const struct stage weights = stage_by_pixel(t->scratch + t->plan->at_taps, &tap, channels);
    stage_load(&weights, &t->p->weight, &tap);
    struct product product = {.m = counts[2],
                              .n = channels,
                              .k = g->in_channels,
                              .a_row = w->source.stride[DIM_W],
                              .a_column = 1,
                              .b = weights.data,
                              .b_row = channels,
                              .b_panel = gemm_kernels()->panel,
                              .c_row = t->columns.cell,
                              .accumulate = true};
    const struct box lines = {.count = {[DIM_D] = counts[0], counts[1]}};
    for (int64_t line = 0; line < w->cells.count[DIM_N] * counts[0] * counts[1]; line++) {
        product.a = stage_line(&from, &lines, line);
        product.c = stage_line(&to, &lines, line);
        gemm_kernels()->multiply(&product);
    }
}

void phase_redo(struct phase_tile *t, const struct sums *sums) {
    struct window *w = &t->window;
    if (t->plan->operand != DTYPE_F32) {
        w->source = stage_by_pixel(t->scratch + t->plan->at_redo, &w->input, t->p->g.in_channels);
        stage_load(&w->source, &t->p->x, &w->input);
    }
    elementwise_kernels()->fill(sums->spare, sums->floats, t->bias, t->columns.cell);
    for (int64_t phase = 0; phase < t->p->g.axes[2].stride; phase++) {
        w->bands[2] = band_of(&w->axes[2], phase);
        struct stage to = t->sums;
        to.data = sums->spare + phase * t->columns.phase_stride;
        int64_t j[3];
        for (j[0] = 0; j[0] < w->bands[0]->taps; j[0]++)
            for (j[1] = 0; j[1] < w->bands[1]->taps; j[1]++)
                for (j[2] = 0; j[2] < w->bands[2]->taps; j[2]++) add_tap(t, j, phase, to);
    }
    for (int64_t i = 0; i < sums->floats; i++)
        if (!isfinite(sums->values[i])) sums->values[i] = sums->spare[i];
}
