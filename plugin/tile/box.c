#include "plugin/tile/box.h"

#include "plugin/tile/copy.h"

#include <stdlib.h>

static const int pixel_dims[] = {DIM_W, DIM_H, DIM_D, DIM_N};

int64_t cut_box(const struct box *box, int64_t pixels, int64_t size[DIMS]) {
    int64_t parts = 1;
    for (size_t i = 0; i < COUNT_OF(pixel_dims); i++) {
        const int64_t count = box->count[pixel_dims[i]];
        const int64_t part = size[pixel_dims[i]] =
            count <= pixels ? count : even_part(count, pixels, i == 0 && pixels >= 64 ? 16 : 1);
        pixels = part < count ? 1 : pixels / count;
        parts *= ceil_div(count, part);
    }
    return parts;
}

struct box box_part(const struct box *box, const int64_t size[DIMS], int64_t part) {
    struct box out = *box;
    for (size_t i = 0; i < COUNT_OF(pixel_dims); i++) {
        const int d = pixel_dims[i];
        take_part(&part, box->count[d], size[d], &out.start[d], &out.count[d]);
        out.start[d] += box->start[d];
    }
    return out;
}

struct stage stage_by_pixel(float *data, const struct box *box, int64_t row) {
    struct stage stage = {.data = data, .stride[DIM_C] = 1, .period = 1};
    for (size_t i = 0; i < COUNT_OF(pixel_dims); row *= box->count[pixel_dims[i++]]) stage.stride[pixel_dims[i]] = row;
    return stage;
}

struct stage stage_by_channel(float *data, const struct box *box, int64_t plane) {
    struct stage stage = stage_by_pixel(data, box, 1);
    stage.stride[DIM_C] = plane;
    return stage;
}

static char *first_cell(const struct view *image, const struct box *box) {
    int64_t offset = view_channel_offset(image, box->start[DIM_C]);
    for (size_t i = 0; i < COUNT_OF(pixel_dims); i++)
        offset += box->start[pixel_dims[i]] * image->stride[pixel_dims[i]];
    return image->data + offset * image->item;
}

struct stage stage_in_place(const struct view *image, const struct box *box) {
    struct stage stage = {.data = (float *)first_cell(image, box), .period = 1};
    for (int d = 0; d < DIMS; d++) stage.stride[d] = image->stride[d] * box->step[d];
    return stage;
}

struct stage stage_of_weights(float *data, const struct box *box, bool channels_last, int64_t row) {
    struct stage stage = stage_by_pixel(data, box, channels_last ? box->count[DIM_C] : 1);
    if (!channels_last) stage.stride[DIM_C] = stage.stride[DIM_N];
    stage.stride[DIM_N] = row;
    return stage;
}

bool borrow_weights(struct stage *stage, const struct view *weight, const struct box *box) {
    for (int d = DIM_C; d < DIMS; d++)
        if (box->count[d] > 1 && weight->stride[d] != stage->stride[d]) return false;
    if (weight->dtype != DTYPE_F32) return false;
    stage->data = weight->data ? (float *)first_cell(weight, box) : NULL;
    stage->stride[DIM_N] = weight->stride[DIM_N];
    return true;
}

int64_t stage_pixel_stride(const struct stage *stage, const struct box *box) {
    int64_t stride = 1, pixels = 1;
    for (size_t i = 0; i < COUNT_OF(pixel_dims); pixels *= box->count[pixel_dims[i++]]) {
        const int d = pixel_dims[i];
        if (box->count[d] == 1) continue;
        if (pixels == 1) stride = stage->stride[d];
        else if (stage->stride[d] != stride * pixels) return 0;
    }
    return stride;
}

/* A range is cut into the end of a period, whole periods and the start of one. This is the piece at `at`. */
struct piece {
    int64_t periods, length;
};

static struct piece piece_at(int64_t at, int64_t left, int64_t period) {
    if (at % period == 0 && left >= period) return (struct piece){left / period, period};
    return (struct piece){1, min64(left, period - at % period)};
}

static void add_axis(struct copy *copy, bool load, int64_t size, int64_t near, int64_t far, int64_t table) {
    if (size == 1) return;
    copy->axes[copy->rank++] =
        (struct copy_axis){size, (load ? near : far) * copy->to_item, (load ? far : near) * copy->from_item, table};
}

/* Copies in up to nine pieces, each with two more dimensions: the lanes of a block and the phases of a column. */
static void transfer(const struct stage *stage, const struct view *image, const struct box *box, bool load,
                     const struct quantization *how) {
    if (box_pixels(box) == 0) return;
    int64_t steps[DIMS];
    for (int d = 0; d < DIMS; d++) steps[d] = box->count[d] > 1 ? image->stride[d] * box->step[d] : 0;
    const int64_t table = how ? how->step : 0, *near_steps = stage->stride;
    struct view far = *image, near = {.dtype = stage->dtype, .item = dtype_bytes(stage->dtype)};
    struct box part = *box;
    struct piece channels, columns;
    for (int64_t c = 0; c < box->count[DIM_C]; c += channels.periods * channels.length) {
        part.start[DIM_C] = box->start[DIM_C] + c;
        channels = piece_at(part.start[DIM_C], box->count[DIM_C] - c, image->block);
        for (int64_t w = 0; w < box->count[DIM_W]; w += columns.periods * columns.length) {
            const int64_t at = stage->skip + w;
            columns = piece_at(at, box->count[DIM_W] - w, stage->period);
            part.start[DIM_W] = box->start[DIM_W] + w * box->step[DIM_W];
            far.data = first_cell(image, &part);
            near.data =
                (char *)stage->data + near.item * (c * near_steps[DIM_C] + at / stage->period * near_steps[DIM_W] +
                                                   at % stage->period * stage->phase_stride);
            struct copy copy = load ? copy_between(&near, &far) : copy_between(&far, &near);
            add_axis(&copy, load, columns.length, stage->phase_stride, steps[DIM_W], 0);
            add_axis(&copy, load, columns.periods, near_steps[DIM_W], steps[DIM_W] * columns.length, 0);
            add_axis(&copy, load, channels.length, near_steps[DIM_C], image->lane_stride, table);
            add_axis(&copy, load, channels.periods, near_steps[DIM_C] * image->block, steps[DIM_C],
                     table * image->block);
            for (size_t i = 1; i < COUNT_OF(pixel_dims); i++)
                add_axis(&copy, load, box->count[pixel_dims[i]], near_steps[pixel_dims[i]], steps[pixel_dims[i]], 0);
            if (how) {
                copy.scale = how->scale + c * table;
                copy.zero_point = how->zero_point + c * table;
                copy.conversion.divide = true;
            }
            copy_here(&copy);
        }
    }
}

void stage_load(const struct stage *stage, const struct view *image, const struct box *box) {
    transfer(stage, image, box, true, NULL);
}

void stage_store(const struct stage *stage, const struct view *image, const struct box *box) {
    transfer(stage, image, box, false, NULL);
}

void stage_dequantize(const struct stage *stage, const struct view *image, const struct box *box,
                      const struct quantization *how) {
    transfer(stage, image, box, true, how);
}

void stage_quantize(const struct stage *stage, const struct view *image, const struct box *box,
                    const struct quantization *how) {
    transfer(stage, image, box, false, how);
}

void zero_padding_lanes(const struct view *image, const struct box *box) {
    const int64_t channels = image->shape[DIM_C];
    if (box->start[DIM_C] + box->count[DIM_C] < channels || channels % image->block == 0) return;
    float zero = 0;
    struct box lanes = *box;
    lanes.start[DIM_C] = channels;
    lanes.count[DIM_C] = image->block - channels % image->block;
    stage_store(&(struct stage){.data = &zero, .period = 1, .dtype = image->dtype}, image, &lanes);
}

struct upcoming box_memory(const struct view *image, const struct box *box) {
    int64_t counts[DIMS], strides[DIMS];
    for (int d = 0; d < DIMS; d++) {
        counts[d] = d == DIM_C ? ceil_div(box->count[d], image->block) : box->count[d];
        if (counts[d] <= 0) return (struct upcoming){0};
        strides[d] = counts[d] > 1 ? image->stride[d] * box->step[d] * image->item : 0;
    }
    struct upcoming memory = {
        .start = first_cell(image, box), .run_bytes = image->block * image->item, .counts = {1, 1}, .pace = 1024};
    /* Lines that lie a multiple of 64 kB apart share a set of the second-level cache, and would evict each other. */
    if (counts[DIM_C] > 16 && strides[DIM_C] % (64 << 10) == 0) return (struct upcoming){0};
    /* Dimensions from the smallest stride up: each extends the last level if it can, or opens another. */
    for (int level = -1;;) {
        int next = -1;
        for (int d = 0; d < DIMS; d++)
            if (strides[d] > 0 && (next < 0 || strides[d] < strides[next])) next = d;
        if (next < 0) return memory;
        if (level < 0 && strides[next] <= memory.run_bytes + 64) memory.run_bytes += strides[next] * (counts[next] - 1);
        else if (level >= 0 && strides[next] == memory.strides[level] * memory.counts[level])
            memory.counts[level] *= counts[next];
        else if (++level == 2) return memory;
        else {
            memory.counts[level] = counts[next];
            memory.strides[level] = strides[next];
        }
        strides[next] = 0;
    }
}

struct upcoming *pace_upcoming(struct upcoming *chain, double terms, bool long_runs) {
    enum { LONG_RUN = 1024, MOST_PACE = 1024, LINE = 64 };
    double bytes = 0;
    for (struct upcoming *u = chain; u; u = u->then) {
        if (u->run_bytes >= LONG_RUN && !long_runs) u->counts[1] = 0;
        bytes += (double)((u->run_bytes + 2 * LINE) * u->counts[0] * u->counts[1]);
    }
    const double pace = 16 * bytes / terms;
    for (struct upcoming *u = chain; u; u = u->then) u->pace = pace < MOST_PACE ? (int64_t)pace + LINE : MOST_PACE;
    return bytes > 0 ? chain : NULL;
}
