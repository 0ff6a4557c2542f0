#include "plugin/ops/conv/gather.h"

#include <string.h>

int64_t choose_columns(const struct geometry *g, int64_t columns, int64_t part[DIMS]) {
    /* Whole kernels keep rows of the weights contiguous, and 16 channels fill the vectors of a transpose. */
    int64_t taps = 1;
    for (int a = 2; a >= 0; a--) {
        const struct axis *axis = &g->axes[a];
        const int64_t most = max64(columns, 1024) / taps;
        taps *= part[DIM_D + a] = axis->kernel <= most
                                      ? axis->kernel
                                      : even_part(axis->kernel, most, axis->stride <= most ? axis->stride : 1);
    }
    const int64_t channels = max64(columns / taps, taps <= 64 ? 16 : 1);
    part[DIM_C] = clamp64(even_part(g->out_channels, channels, channels < 16 ? 1 : 16), 1, max64(g->out_channels, 1));
    return part[DIM_C] * taps;
}

int64_t count_columns_parts(const struct geometry *g, const int64_t part[DIMS]) {
    int64_t parts = ceil_div(g->out_channels, part[DIM_C]);
    for (int a = 0; a < 3; a++) parts *= ceil_div(g->axes[a].kernel, part[DIM_D + a]);
    return parts;
}

void take_columns_part(const struct geometry *g, const int64_t part[DIMS], int64_t *number, struct box *taps) {
    for (int d = DIM_W; d >= DIM_C; d--)
        take_part(number, d == DIM_C ? g->out_channels : g->axes[d - DIM_D].kernel, part[d], &taps->start[d],
                  &taps->count[d]);
}

struct box whole_input(const struct geometry *g) {
    return (struct box){.count = {g->batch, 0, g->axes[0].in, g->axes[1].in, g->axes[2].in}, UNIT_STEPS};
}

static int64_t reached(const struct axis *axis, int64_t input, int64_t tap) {
    return input * axis->stride + tap * axis->dilation - axis->pad;
}

bool clip_to_tap(const struct geometry *g, const struct box *taps, struct box *input) {
    for (int d = DIM_D; d < DIMS; d++) {
        const struct axis *axis = &g->axes[d - DIM_D];
        int64_t start;
        input->start[d] += clip_cells(reached(axis, input->start[d], taps->start[d]), axis->stride, axis->out, &start,
                                      &input->count[d]);
    }
    return box_pixels(input) > 0;
}

bool taps_leave_image(const struct geometry *g, const struct box *input, const struct box *taps) {
    for (int d = DIM_D; d < DIMS; d++) {
        const struct axis *axis = &g->axes[d - DIM_D];
        if (reached(axis, input->start[d], taps->start[d]) < 0 ||
            reached(axis, input->start[d] + input->count[d] - 1, taps->start[d] + taps->count[d] - 1) >= axis->out)
            return true;
    }
    return false;
}

/* A stage by pixel that splits W by phase would have a channels-first dy transposed a period at a time. Whole rows go
 * much faster, so they are transposed to a buffer first. */
static void load_through_buffer(const struct stage *stage, const struct view *dy, const struct box *cells) {
    enum { CHANNELS = 32, PIXELS = 256 };
    _Alignas(64) float buffer[CHANNELS * PIXELS];
    int64_t size[DIMS];
    const int64_t parts = cut_box(cells, PIXELS, size);
    for (int64_t i = 0; i < parts * ceil_div(cells->count[DIM_C], CHANNELS); i++) {
        struct box indices = {UNIT_STEPS};
        memcpy(indices.count, cells->count, sizeof indices.count);
        indices = box_part(&indices, size, i % parts);
        indices.start[DIM_C] = i / parts * CHANNELS;
        indices.count[DIM_C] = min64(CHANNELS, cells->count[DIM_C] - indices.start[DIM_C]);
        struct box far = *cells, near = {UNIT_STEPS};
        struct stage to = *stage;
        to.skip += indices.start[DIM_W];
        for (int d = 0; d < DIMS; d++) {
            far.start[d] += indices.start[d] * far.step[d];
            far.count[d] = near.count[d] = indices.count[d];
            if (d != DIM_W)
                to.data = (float *)((char *)to.data + indices.start[d] * to.stride[d] * dtype_bytes(to.dtype));
        }
        struct stage rows = stage_by_pixel(buffer, &near, near.count[DIM_C]);
        rows.dtype = stage->dtype;
        stage_load(&rows, dy, &far);
        struct view held = view_dense(buffer, rows.dtype, DIMS, near.count);
        memcpy(held.stride, rows.stride, sizeof rows.stride);
        stage_load(&to, &held, &near);
    }
}

void gather_taps(const struct geometry *g, const struct view *dy, const struct box *input, const struct box *taps,
                 const struct stage *first_tap) {
    const int64_t rows = taps->count[DIM_D] * taps->count[DIM_H], width = taps->count[DIM_W];
    struct box cells = *input;
    cells.start[DIM_C] = taps->start[DIM_N] / g->in_channels * g->out_channels + taps->start[DIM_C];
    cells.count[DIM_C] = taps->count[DIM_C];
    for (int64_t row = 0; row < rows; row++) {
        /* A stride's worth of W taps reads every cell of a row of dy, and so goes in one copy. */
        for (int64_t w = 0, period; w < width; w += period) {
            period = g->axes[2].dilation == 1 && width - w >= g->axes[2].stride ? g->axes[2].stride : 1;
            struct stage stage = *first_tap;
            stage.period = period;
            int64_t offset = (row * width + w) * stage.phase_stride;
            const int64_t tap[] = {row / taps->count[DIM_H], row % taps->count[DIM_H], w};
            for (int d = DIM_D; d < DIMS; d++) {
                const struct axis *axis = &g->axes[d - DIM_D];
                const int64_t phases = d == DIM_W ? period : 1;
                cells.step[d] = axis->stride / phases;
                cells.count[d] = input->count[d] * phases;
                const int64_t first = reached(axis, input->start[d], taps->start[d] + tap[d - DIM_D]);
                const int64_t skip = clip_cells(first, cells.step[d], axis->out, &cells.start[d], &cells.count[d]);
                if (d == DIM_W) stage.skip = skip;
                else offset += skip * stage.stride[d];
            }
            stage.data = (float *)((char *)stage.data + offset * dtype_bytes(stage.dtype));
            const bool split = period > 1 && period < 16 && stage.stride[DIM_C] == 1 &&
                               stage.stride[DIM_W] != period * stage.phase_stride;
            if (split && cells.count[DIM_C] > 1 && box_pixels(&cells) > 0 && !view_is_channels_last(dy))
                load_through_buffer(&stage, dy, &cells);
            else stage_load(&stage, dy, &cells);
        }
    }
}

struct gathered gather_columns(const struct gradients *p, const struct box *input, const struct box *taps,
                               float *room) {
    const int64_t count = taps->count[DIM_D] * taps->count[DIM_H] * taps->count[DIM_W];
    const struct gathered columns = {room, taps->count[DIM_C] * count, padded_row(box_pixels(input)),
                                     taps_leave_image(&p->g, input, taps)};
    if (columns.padded) memset(room, 0, columns.count * columns.row * sizeof(float));
    struct stage stage = stage_by_channel(room, input, count * columns.row);
    stage.phase_stride = columns.row;
    gather_taps(&p->g, &p->dy, input, taps, &stage);
    return columns;
}

struct box reached_cells(const struct geometry *g, const struct box *input, const struct box *taps) {
    struct box cells = *input;
    cells.start[DIM_C] = taps->start[DIM_N] / g->in_channels * g->out_channels + taps->start[DIM_C];
    cells.count[DIM_C] = taps->count[DIM_C];
    for (int d = DIM_D; d < DIMS; d++) {
        const struct axis *axis = &g->axes[d - DIM_D];
        const int64_t first = reached(axis, input->start[d], taps->start[d]);
        cells.count[d] =
            reached(axis, input->start[d] + input->count[d] - 1, taps->start[d] + taps->count[d] - 1) - first + 1;
        clip_cells(first, 1, axis->out, &cells.start[d], &cells.count[d]);
    }
    return cells;
}

struct upcoming gathered_memory(const struct geometry *g, const struct view *dy, const struct box *input,
                                const struct box *taps) {
    const struct box cells = reached_cells(g, input, taps);
    return box_memory(dy, &cells);
}

void gather_prefetch(const struct gradients *p, const struct box *input, const struct box *taps,
                     struct upcoming upcoming[2]) {
    struct box pixels = *input;
    pixels.start[DIM_C] = taps->start[DIM_N];
    pixels.count[DIM_C] = taps->count[DIM_N];
    upcoming[0] = gathered_memory(&p->g, &p->dy, input, taps);
    upcoming[1] = box_memory(&p->x, &pixels);
    upcoming[0].then = &upcoming[1];
}

double gather_cycles(const struct geometry *g) {
    const struct box all = whole_input(g);
    const double columns = (double)g->groups * (double)g->out_channels * (double)kernel_volume(g);
    return (double)box_pixels(&all) * columns * (double)(g->in_channels + 32) * 1.15 / (2 * gemm_kernels()->lanes) +
           columns * (double)g->in_channels / 3;
}
