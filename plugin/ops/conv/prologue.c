#include "plugin/ops/conv/prologue.h"

#include "plugin/tile/rows.h"

#include <string.h>

/* The box's cells on an axis that lie in [from, to). */
static struct extent cells_between(const struct box *box, int d, int64_t from, int64_t to) {
    int64_t start, count = box->count[d];
    const int64_t first = clip_cells(box->start[d] - from, box->step[d], to - from, &start, &count);
    return (struct extent){first, first + count};
}

struct extent filled_extent(const struct geometry *g, const struct box *box, int a) {
    const struct axis *axis = &g->axes[a];
    if (g->padding_mode == PAD_ZEROS) return cells_between(box, DIM_D + a, 0, axis->in);
    return cells_between(box, DIM_D + a, -axis->pad, max64(padded_end(axis), axis->in));
}

bool is_inside(const struct geometry *g, const struct box *box) {
    for (int d = DIM_D; d < DIMS; d++)
        if (box->start[d] < 0 || box->start[d] + (box->count[d] - 1) * box->step[d] >= g->axes[d - DIM_D].in)
            return false;
    return true;
}

bool reads_zero_padding(const struct geometry *g) {
    for (const struct axis *axis = g->axes; axis < g->axes + 3 && g->padding_mode == PAD_ZEROS; axis++) {
        if (!g->transposed && (axis->pad > 0 || padded_end(axis) > axis->in)) return true;
        if (g->transposed && (axis->pad + axis->stride <= kernel_reach(axis) ||
                              axis->out + axis->pad > axis->in * axis->stride || axis->pad < 0))
            return true;
    }
    return false;
}

/* A run of the box's cells, and the pixels of x that they hold. */
struct segment {
    int64_t at, count, start, step;
};

static int cut_segments(const struct geometry *g, const struct box *box, int a, struct segment segments[3]) {
    const struct axis *axis = &g->axes[a];
    const int d = DIM_D + a;
    const int64_t bounds[] = {-axis->pad, 0, axis->in, g->padding_mode == PAD_ZEROS ? 0 : padded_end(axis)};
    int count = 0;
    for (int side = -1; side <= 1; side++) {
        if (side && g->padding_mode == PAD_ZEROS) continue;
        const struct extent cells = cells_between(box, d, bounds[side + 1], bounds[side + 2]);
        if (cells.first == cells.end) continue;
        struct segment *s = &segments[count++];
        *s = (struct segment){cells.first, cells.end - cells.first, box->start[d] + cells.first * box->step[d],
                              box->step[d]};
        const int64_t edge = side < 0 ? 0 : axis->in - 1;
        if (side && g->padding_mode == PAD_REFLECT) s->start = 2 * edge - s->start, s->step = -s->step;
        if (side && g->padding_mode == PAD_REPLICATE) s->start = edge, s->step = 0;
        if (side && g->padding_mode == PAD_CIRCULAR) s->start -= side * axis->in;
    }
    return count;
}

/* `byte` is what stands for zero. */
static void clear_margins(const struct stage *stage, const struct box *box, const struct extent filled[3], int byte) {
    const int64_t item = dtype_bytes(stage->dtype), pixel = stage->stride[DIM_W] * item, width = box->count[DIM_W];
    if (stage->stride[DIM_C] != 1) {
        memset(stage->data, byte, box->count[DIM_C] * stage->stride[DIM_C] * item);
        return;
    }
    for (int64_t n = 0; n < box->count[DIM_N]; n++) {
        for (int64_t d = 0; d < box->count[DIM_D]; d++) {
            for (int64_t h = 0; h < box->count[DIM_H]; h++) {
                char *line = (char *)stage->data +
                             (n * stage->stride[DIM_N] + d * stage->stride[DIM_D] + h * stage->stride[DIM_H]) * item;
                const bool empty =
                    d < filled[0].first || d >= filled[0].end || h < filled[1].first || h >= filled[1].end;
                if (empty || filled[2].first > 0) memset(line, byte, (empty ? width : filled[2].first) * pixel);
                if (!empty && filled[2].end < width)
                    memset(line + filled[2].end * pixel, byte, (width - filled[2].end) * pixel);
            }
        }
    }
}

/* A hook fills stages by pixel, so any other is filled through a small one. */
static void load_through_hook(const struct problem *p, const struct box *box, const struct stage *stage) {
    enum { CHANNELS = 32, FLOATS = 4096 };
    _Alignas(64) float buffer[FLOATS];
    struct box all = {UNIT_STEPS};
    memcpy(all.count, box->count, sizeof all.count);
    int64_t size[DIMS];
    const int64_t parts = cut_box(&all, FLOATS / clamp64(box->count[DIM_C], 1, CHANNELS), size);
    for (int64_t i = 0; i < parts * ceil_div(box->count[DIM_C], CHANNELS); i++) {
        struct box near = box_part(&all, size, i % parts), far = *box;
        near.start[DIM_C] = i / parts * CHANNELS;
        near.count[DIM_C] = min64(CHANNELS, box->count[DIM_C] - near.start[DIM_C]);
        struct stage to = *stage;
        for (int d = 0; d < DIMS; d++) {
            far.start[d] += near.start[d] * far.step[d], far.count[d] = near.count[d];
            to.data += near.start[d] * to.stride[d];
            near.start[d] = 0;
        }
        const struct stage rows = stage_by_pixel(buffer, &near, near.count[DIM_C]);
        p->load.call(p->load.closure, &far, &rows, 0);
        struct view held = view_dense(buffer, DTYPE_F32, DIMS, near.count);
        memcpy(held.stride, rows.stride, sizeof rows.stride);
        stage_load(&to, &held, &near);
    }
}

static void load_piece(const struct problem *p, const struct box *box, const struct stage *stage,
                       const struct stage *peaks) {
    struct box_rows rows = {stage, stage, NULL, peaks, p->input_activation};
    if (!p->load.call && p->x.dtype == DTYPE_F32 && p->x.block == 1) {
        const struct stage x = stage_in_place(&p->x, box);
        /* Many short rows are better left to a copy. */
        const bool long_rows =
            stage->stride[DIM_C] == 1 ? x.stride[DIM_C] == 1 : x.stride[DIM_W] == 1 && box->count[DIM_W] >= 16;
        if (long_rows && activate_box(&(struct box_rows){stage, &x, NULL, peaks, rows.activation}, box)) return;
    }
    if (!p->load.call) stage_load(stage, &p->x, box);
    else if (stage->stride[DIM_C] == 1) p->load.call(p->load.closure, box, stage, 0);
    else load_through_hook(p, box, stage);
    if (rows.activation.kind == ACTIVATION_NONE) rows.to = NULL;
    if (rows.to || peaks) activate_box(&rows, box);
}

void load_input(const struct problem *p, const struct box *box, const struct stage *stage, int32_t *peaks) {
    struct segment segments[3][3];
    struct extent filled[3];
    int counts[3];
    bool padded = false;
    for (int a = 0; a < 3; a++) {
        counts[a] = cut_segments(&p->g, box, a, segments[a]);
        filled[a] = filled_extent(&p->g, box, a);
        padded |= filled[a].end - filled[a].first < box->count[DIM_D + a];
    }
    const struct stage all_peaks = stage_by_pixel((float *)peaks, box, 1);
    if (padded) clear_margins(stage, box, filled, is_integer(p) ? (uint8_t)(int)p->integers.x_zero_point : 0);
    if (padded && peaks) memset(peaks, 0, box_pixels(box) * sizeof *peaks);
    for (int i = 0; i < counts[0] * counts[1] * counts[2]; i++) {
        struct box piece = *box;
        struct stage to = *stage, piece_peaks = all_peaks;
        for (int d = DIM_W, rest = i; d >= DIM_D; rest /= counts[d-- - DIM_D]) {
            const struct segment *s = &segments[d - DIM_D][rest % counts[d - DIM_D]];
            piece.start[d] = s->start, piece.count[d] = s->count, piece.step[d] = s->count > 1 ? s->step : 1;
            to.data = (float *)((char *)to.data + s->at * to.stride[d] * dtype_bytes(to.dtype));
            if (peaks) piece_peaks.data += s->at * piece_peaks.stride[d];
        }
        load_piece(p, &piece, &to, peaks ? &piece_peaks : NULL);
    }
}

void find_peaks(const struct stage *stage, const struct box *box, int32_t *peaks) {
    const struct stage dense = stage_by_pixel((float *)peaks, box, 1);
    activate_box(&(struct box_rows){.from = stage, .peaks = &dense}, box);
}

struct upcoming input_memory(const struct problem *p, struct box box) {
    for (int d = DIM_D; d < DIMS; d++)
        clip_cells(box.start[d], box.step[d], p->g.axes[d - DIM_D].in, &box.start[d], &box.count[d]);
    return p->x.data ? box_memory(&p->x, &box) : (struct upcoming){0};
}
