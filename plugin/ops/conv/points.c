#include "plugin/ops/conv/points.h"

void frame_input(struct window *w, const struct geometry *g) {
    w->input = w->cells;
    for (int d = DIM_D; d < DIMS; d++) {
        int64_t start, end;
        w->cells.count[d] = round_up(w->cells.count[d], w->axes[d - DIM_D].outputs);
        band_reach(&w->axes[d - DIM_D], w->cells.start[d], w->cells.count[d], &start, &end);
        w->input.start[d] = clamp64(start, 0, g->axes[d - DIM_D].in - 1);
        w->input.count[d] = clamp64(end, 1, g->axes[d - DIM_D].in) - w->input.start[d];
    }
}

struct points lay_out_points(const struct window *w, int64_t pieces, int64_t words, float *data) {
    struct points points = {.data = data, .rows = w->cells.count[DIM_N]};
    for (int a = 0; a < 3; a++) points.rows *= points.counts[a] = w->cells.count[DIM_D + a] / w->bands[a]->outputs;
    /* Each piece is written in whole vectors, over the start of the next. */
    const int64_t lanes = gemm_kernels()->lanes;
    points.row = round_up(max64(pieces - 1, 0) * words + round_up(words, lanes), lanes);
    points.point = points.rows * points.row + 16; /* off a power of two, or all points would share cache sets */
    return points;
}

bool reads_padding(const struct window *w) {
    for (int a = 0; a < 3; a++)
        if (input_of(w, a, 0, 0) < 0 ||
            input_of(w, a, w->cells.count[DIM_D + a], w->bands[a]->pieces - 1) > w->input.count[DIM_D + a])
            return true;
    return false;
}

bool borrow_points(const struct window *w, struct points *points) {
    float *data = w->source.data;
    if (w->bands[0]->taps != 1 || w->bands[1]->taps != 1 || w->bands[2]->taps != 1 || reads_padding(w)) return false;
    for (int a = 0; a < 3; a++) data += input_of(w, a, 0, 0) * w->source.stride[DIM_D + a];
    const int64_t row = points->rows > 1 ? stage_pixel_stride(&w->source, &w->cells) : points->row;
    if (row == 0) return false;
    points->data = data;
    points->row = row;
    return true;
}

/* Clips one axis of a transform to the input, and returns the offset of its first source. */
static int64_t clip_sources(const struct window *w, int a, int64_t input, struct transform_axis *axis) {
    axis->first = (int)clamp64(-input, 0, axis->points);
    axis->end = (int)clamp64(w->input.count[DIM_D + a] - input, 0, axis->points);
    return axis->first < axis->end ? (input + axis->first) * axis->from_step : 0;
}

void spread_input(const struct window *w, const struct points *points) {
    const struct band *const *bands = w->bands;
    const int64_t across = points->counts[2], advance = bands[2]->outputs, *strides = w->source.stride;
    struct transform spread = {.kind = TRANSFORM_SPREAD,
                               .channels = w->words,
                               .from_tile = advance * strides[DIM_W],
                               .to_tile = points->row,
                               .padding = w->padding};
    for (int64_t a = 2, step = points->point; a >= 0; step *= bands[a--]->points)
        spread.axes[a] =
            (struct transform_axis){bands[a]->points, bands[a]->span, .from_step = strides[DIM_D + a], .to_step = step};

    for (int64_t line = 0; line < points->rows / across; line++) {
        const int64_t h = line % points->counts[1], d = line / points->counts[1] % points->counts[0];
        const float *image = w->source.data + line / points->counts[1] / points->counts[0] * strides[DIM_N];
        for (int64_t piece = 0; piece < bands[0]->pieces * bands[1]->pieces * bands[2]->pieces; piece++) {
            const int64_t above = piece / bands[2]->pieces;
            const float *from =
                image +
                clip_sources(w, 0, input_of(w, 0, d * bands[0]->outputs, above / bands[1]->pieces), &spread.axes[0]) +
                clip_sources(w, 1, input_of(w, 1, h * bands[1]->outputs, above % bands[1]->pieces), &spread.axes[1]);
            /* The tiles that lie inside the image go as one run, and those at its edges one by one. */
            for (int64_t tile = 0; tile < across; tile += spread.tiles) {
                const int64_t input = input_of(w, 2, tile * advance, piece % bands[2]->pieces);
                const int64_t slack = w->input.count[DIM_W] - input - bands[2]->points;
                spread.tiles = input >= 0 && slack > 0 ? min64(slack / advance + 1, across - tile) : 1;
                spread.from = from + clip_sources(w, 2, input, &spread.axes[2]);
                spread.to = points->data + (line * across + tile) * points->row + piece * w->words;
                winograd_kernels()->transform(&spread);
            }
        }
    }
}

bool transform_cells(const struct window *w, enum transform_kind kind, const struct points *points,
                     const struct stage *cells, int64_t channels, const float *bias) {
    const struct band *const *bands = w->bands;
    const bool to_cells = kind == TRANSFORM_COMBINE;
    const int64_t across = points->counts[2], advance = bands[2]->outputs * cells->stride[DIM_W];
    struct transform t = {.kind = kind,
                          .channels = channels,
                          .tiles = across,
                          .from_tile = to_cells ? points->row : advance,
                          .to_tile = to_cells ? advance : points->row,
                          .bias = bias};
    for (int64_t a = 2, point = points->point; a >= 0; point *= bands[a--]->points) {
        const int n = bands[a]->points, m = bands[a]->outputs;
        const int64_t cell = cells->stride[DIM_D + a];
        t.axes[a] = to_cells ? (struct transform_axis){n, m, 0, n, point, cell}
                             : (struct transform_axis){n, m, 0, m, cell, point};
    }
    const struct box tiles = {.count = {[DIM_D] = points->counts[0], points->counts[1]}};
    bool finite = true;
    struct stage corners = *cells;
    for (int a = 0; a < 2; a++) corners.stride[DIM_D + a] *= bands[a]->outputs;
    for (int64_t line = 0; line < points->rows / across; line++) {
        float *corner = stage_line(&corners, &tiles, line);
        float *row = points->data + line * across * points->row;
        t.from = to_cells ? row : corner;
        t.to = to_cells ? corner : row;
        finite &= winograd_kernels()->transform(&t);
    }
    return finite;
}
