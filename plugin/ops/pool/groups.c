#include "plugin/ops/pool/groups.h"

enum { ENOUGH_TILES = 64, VECTOR_CHANNELS = 64, MOST_CHANNELS = 2048 };

/* The kernels read the step of an axis of size 1 too, so it gets one that looks contiguous. */
static struct view tidy(const struct view *tensor) {
    if (!tensor || !tensor->present) return (struct view){.block = 1};
    struct view view = view_as_5d(tensor);
    for (int d = 1; d < 5; d++)
        if (view.shape[d] == 1) view.stride[d] = 1;
    return view;
}

void groups_set_tensors(struct groups *groups, const struct view *full, const struct view *pooled,
                        const struct view *indices) {
    groups->tensors[FULL] = tidy(full);
    groups->tensors[POOLED] = tidy(pooled);
    groups->tensors[INDICES] = tidy(indices);
}

bool groups_fold_batch_into_channels(struct groups *groups) {
    struct pooling *p = &groups->pooling;
    for (const struct view *v = groups->tensors; v < groups->tensors + POOL_TENSORS; v++)
        if (v->present && (v->block > 1 || (p->channels > 1 && v->stride[0] != p->channels * v->stride[1])))
            return false;
    for (struct view *v = groups->tensors; v < groups->tensors + POOL_TENSORS; v++) {
        v->stride[1] = v->stride[0] / p->channels;
        v->shape[1] *= v->shape[0];
        v->shape[0] = 1;
    }
    p->channels *= p->batch;
    p->batch = 1;
    return true;
}

void groups_fold_batch_into_depth(struct groups *groups) {
    struct pooling *p = &groups->pooling;
    for (struct view *v = groups->tensors; v < groups->tensors + POOL_TENSORS; v++) {
        v->stride[2] = v->stride[0];
        v->shape[2] = v->shape[0];
        v->shape[0] = 1;
    }
    p->axes[0].full = p->axes[0].pooled = p->batch;
    p->full_cells *= p->batch;
    p->pooled_cells *= p->batch;
    p->batch = 1;
    groups->depth_is_batch = true;
}

void groups_set_width(struct groups *groups, int64_t width) {
    for (int t = 0; t < POOL_TENSORS; t++) {
        const int block = groups->tensors[t].block;
        if (block == 1) continue;
        width = min64(width, block);
        while (block % width != 0) width--;
    }
    groups->width = min64(width, groups->pooling.channels);
    groups->per_image = ceil_div(groups->pooling.channels, groups->width);
}

static struct planes planes_of(const struct view *v, int64_t image, int64_t channel) {
    static char nowhere; /* C allows no arithmetic on NULL, not even adding zero. */
    if (!v->data) return (struct planes){.data = &nowhere};
    return (struct planes){v->data + (image * v->stride[0] + view_channel_offset(v, channel)) * v->item,
                           view_channel_offset(v, 1) * v->item,
                           {v->stride[2] * v->item, v->stride[3] * v->item, v->stride[4] * v->item}};
}

struct pool_group group_of(const struct groups *groups, int64_t image, int64_t channel, int64_t channels) {
    const struct pooling *p = &groups->pooling;
    const int64_t base_step = p->whole_tensor ? p->full_cells : 0;
    return (struct pool_group){.full = planes_of(&groups->tensors[FULL], image, channel),
                               .pooled = planes_of(&groups->tensors[POOLED], image, channel),
                               .indices = planes_of(&groups->tensors[INDICES], image, channel),
                               .channels = channels,
                               .dtype = groups->tensors[FULL].dtype,
                               .index_bytes = groups->tensors[INDICES].item,
                               .base = (image * p->channels + channel) * base_step,
                               .base_step = base_step};
}

struct pool_group group_at(const struct groups *groups, int64_t number) {
    const int64_t channel = number % groups->per_image * groups->width;
    return group_of(groups, number / groups->per_image, channel,
                    min64(groups->width, groups->pooling.channels - channel));
}

int64_t plane_bytes(const struct groups *groups) {
    const struct view *tensors = groups->tensors;
    return groups->pooling.full_cells * tensors[FULL].item +
           groups->pooling.pooled_cells * (tensors[POOLED].item + tensors[INDICES].item);
}

int64_t tile_width(const struct groups *groups, int tensor, bool along_channels) {
    const int64_t *shape = groups->tensors[tensor].shape, planes = max64(TILE_BYTES / plane_bytes(groups), 1);
    if (!along_channels) return planes > 16 ? planes / 16 * 16 : planes;
    return shape[0] * shape[2] * shape[3] * shape[4] < ENOUGH_TILES ? VECTOR_CHANNELS : min64(shape[1], MOST_CHANNELS);
}

struct tiling cut_tiles(struct groups *groups, int tensor, int64_t width, int64_t most_columns) {
    groups_set_width(groups, width);
    const int64_t *shape = groups->tensors[tensor].shape;
    struct tiling t = {.rows = shape[2] * shape[3], .columns = shape[4]};
    const int64_t plane = plane_bytes(groups), cells = t.rows * t.columns, share = TILE_BYTES / groups->width;
    const int64_t room = plane <= share ? cells : max64(share / ceil_div(plane, cells), 1);
    t.tile_columns = t.columns <= 4 * room ? t.columns : round_up(room, room < 16 ? 1 : 16);
    t.tile_columns = min64(t.tile_columns, most_columns);
    t.tile_rows = clamp64(room / t.tile_columns, 1, t.rows);
    t.row_tiles = ceil_div(t.rows, t.tile_rows);
    t.column_tiles = ceil_div(t.columns, t.tile_columns);
    t.elements = groups->width * t.tile_rows * t.tile_columns;
    t.count = shape[0] * groups->per_image * t.row_tiles * t.column_tiles;
    return t;
}

struct pool_tile tile_at(const struct groups *groups, const struct tiling *t, int64_t number) {
    const struct pooling *p = &groups->pooling;
    const int64_t column = number % t->column_tiles * t->tile_columns;
    const int64_t row = number / t->column_tiles % t->row_tiles * t->tile_rows;
    return (struct pool_tile){.group = group_at(groups, number / t->column_tiles / t->row_tiles),
                              .axes = {p->axes[0], p->axes[1], p->axes[2]},
                              .rows = {row, min64(t->tile_rows, t->rows - row)},
                              .columns = {column, min64(t->tile_columns, t->columns - column)},
                              .depth_is_batch = groups->depth_is_batch,
                              .count_padding = p->count_padding,
                              .divisor = p->divisor};
}
