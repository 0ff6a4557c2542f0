#include "plugin/ops/conv/bands.h"

enum { MAX_SPAN = 4 };

const struct band *band_of(const struct phase_axis *axis, int64_t phase) {
    const struct band *band = axis->bands;
    while (phase >= band->first_phase + band->phases) band++;
    return band;
}

/* A band ends where its phases start to read the next input, or run out of taps. */
void cut_bands(const struct axis *axis, int64_t shift, struct phase_axis *out) {
    const int64_t s = axis->stride;
    *out = (struct phase_axis){.shift = shift, .cells = ceil_div(axis->out + shift, s), .spacing = axis->dilation};
    for (int64_t phase = 0; phase < s;) {
        const int64_t at = phase - shift + axis->pad, offset = floor_div(at, s), tap = at - offset * s;
        const int64_t longer = axis->kernel % s, phases = min64(s - phase, (tap < longer ? longer : s) - tap);
        out->bands[out->band_count++] = (struct band){.first_phase = phase,
                                                      .phases = phases,
                                                      .first_tap = tap,
                                                      .taps = ceil_div(axis->kernel - tap, s),
                                                      .offset = offset};
        phase += phases;
    }
}

void set_outputs(struct phase_axis *axis, int outputs) {
    axis->points = 1;
    for (struct band *band = axis->bands; band < axis->bands + axis->band_count; band++) {
        const bool direct = outputs == 1 || band->taps < 2;
        band->pieces = direct ? band->taps : ceil_div(band->taps, MAX_SPAN);
        band->span = direct ? 1 : (int)ceil_div(band->taps, band->pieces);
        band->outputs = direct ? 1 : outputs;
        band->points = band->outputs + band->span - 1;
        axis->points = (int)max64(axis->points, band->points);
    }
    axis->outputs = axis->points > 1 ? outputs : 1;
}

struct columns band_columns(const struct phase_axis *w, int64_t stride, int64_t channels) {
    const int lanes = gemm_kernels()->lanes;
    const int64_t phase_stride = w->band_count > 1 ? round_up(channels, lanes) : channels;
    const int64_t cell = round_up(phase_stride * stride, lanes);
    return (struct columns){w->even && channels > 4 && cell % stride == 0 ? cell / stride : phase_stride, cell};
}

struct product_shape band_product(const struct band *const bands[3], int64_t stride_w, struct columns columns) {
    struct product_shape shape = {
        .points = bands[0]->points * bands[1]->points * bands[2]->points,
        .pieces = bands[0]->pieces * bands[1]->pieces * bands[2]->pieces,
        .columns = bands[2]->phases == stride_w ? columns.cell : bands[2]->phases * columns.phase_stride,
    };
    shape.panel = even_panel(shape.columns);
    shape.panels = ceil_div(shape.columns, shape.panel);
    return shape;
}

void band_reach(const struct phase_axis *axis, int64_t first, int64_t count, int64_t *start, int64_t *end) {
    *start = INT64_MAX;
    *end = INT64_MIN;
    for (const struct band *band = axis->bands; band < axis->bands + axis->band_count; band++) {
        *start = min64(*start, first + band->offset - max64(band->pieces * band->span - 1, 0) * axis->spacing);
        *end = max64(*end, first + band->offset + count);
    }
}

int64_t shape_box(struct phase_axis axes[3], int64_t batch, int64_t rows) {
    for (int a = 2; a >= 0; a--) {
        struct phase_axis *axis = &axes[a];
        const int64_t tiles = even_part(ceil_div(axis->cells, axis->outputs), rows + rows / 6, 1);
        axis->box = tiles * axis->outputs;
        rows = max64((rows + tiles / 2) / tiles, 1);
    }
    return even_part(batch, rows, 1);
}
