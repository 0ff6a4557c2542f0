/* Copies on the CPU, a tile at a time. */
#include "plugin/tile/copy.h"

/* A tile that is converted and rearranged passes through a buffer of this size, in L1. */
enum { STAGE_BYTES = 16384, TILE_BYTES = 32768 };

static bool converts(const struct copy *copy) {
    return copy->conversion.to != copy->conversion.from;
}

static bool is_staged(const struct copy *copy) {
    const struct copy_axis *columns = &copy->axes[COLUMNS];
    return converts(copy) && (columns->to != copy->to_item || columns->from != copy->from_item);
}

/* All of the size if that fits, or else the most whole vectors that do. */
static int64_t fit(int64_t size, int64_t room) {
    return size <= room ? size : room < 32 ? max64(room, 1) : room / 32 * 32;
}

/* A tile's size along the first axes, and 1 along the others. */
struct tiles {
    const struct copy *copy;
    int64_t size[BOX_AXES];
    int64_t count, per_share;
};

static int64_t tile_size(const struct tiles *tiles, int a) {
    return a < BOX_AXES ? tiles->size[a] : 1;
}

static int64_t tiles_along(const struct tiles *tiles, int a) {
    return ceil_div(tiles->copy->axes[a].size, tile_size(tiles, a));
}

static struct tiles cut_tiles(struct copy *copy) {
    static const int64_t zero;
    struct tiles tiles = {.copy = copy};
    for (int a = 0; a < copy->rank; a++)
        if (copy->axes[a].size == 0) return tiles;
    if (!copy->from) copy->from = (const char *)&zero;
    const bool transposes = copy_order_axes(copy);
    /* Short rows share cache lines with those of other layers, which must still be in L1 when their turn comes. */
    const bool in_l1 = is_staged(copy) || (!transposes && copy->axes[COLUMNS].size * copy->to_item < 64);
    const int64_t room = (in_l1 ? STAGE_BYTES : TILE_BYTES) / max64(copy->to_item, copy->from_item);
    const int64_t least_rows = transposes ? min64(copy->axes[ROWS].size, 64) : 1;
    int64_t *size = tiles.size;
    size[COLUMNS] = fit(copy->axes[COLUMNS].size, room / least_rows);
    size[ROWS] = fit(copy->axes[ROWS].size, room / size[COLUMNS]);
    size[LAYERS] = fit(copy->axes[LAYERS].size, room / (size[COLUMNS] * size[ROWS]));
    tiles.count = 1;
    for (int a = 0; a < copy->rank; a++) tiles.count *= tiles_along(&tiles, a);
    return tiles;
}

/* Cuts a box's journey in two at a dense buffer, in which `fastest` is the contiguous axis. `box` keeps the way
 * there, and the way on is returned. */
static struct copy_box stop_at(struct copy_box *box, char *buffer, int item, int fastest) {
    struct copy_box onward = *box;
    onward.from = box->to = buffer;
    int64_t step = item;
    for (int i = 0; i < BOX_AXES; i++) {
        const int a = i < LAYERS ? i ^ fastest : i;
        onward.axes[a].from = box->axes[a].to = step;
        step *= box->axes[a].size;
    }
    return onward;
}

/* Converts along the longest contiguous runs that the box has. */
static void convert_box(const struct copy *copy, struct copy_box box, int fastest) {
    const struct copy_axis columns = box.axes[fastest], rows = box.axes[1 - fastest];
    box.axes[COLUMNS] = columns;
    box.axes[ROWS] = rows;
    if (continues(&columns, &rows)) {
        box.axes[COLUMNS].size *= rows.size;
        box.axes[ROWS].size = 1;
    }
    copy_kernels()->convert(&box, copy->conversion);
}

/* Converts next to a tensor that is contiguous along an axis, the longer one if both are, and else between buffers. */
static void stage_box(const struct copy *copy, struct copy_box box) {
    _Alignas(64) char buffers[2][STAGE_BYTES];
    const struct copy_axis columns = box.axes[COLUMNS], rows = box.axes[ROWS];
    const bool can_end = columns.to == copy->to_item;
    const int fastest = rows.from == copy->from_item && (!can_end || rows.size > columns.size) ? ROWS : COLUMNS;
    if (box.axes[fastest].from != copy->from_item) {
        const struct copy_box onward = stop_at(&box, buffers[0], copy->from_item, fastest);
        copy_kernels()->move(&box, copy->from_item);
        box = onward;
    }
    if (box.axes[fastest].to == copy->to_item) {
        convert_box(copy, box, fastest);
        return;
    }
    const struct copy_box onward = stop_at(&box, buffers[1], copy->to_item, fastest);
    convert_box(copy, box, fastest);
    copy_kernels()->move(&onward, copy->to_item);
}

/* The kernels spend less on a row than on a layer, so rows that are copied whole take the longer axis. */
static void lengthen_rows(struct copy_box *box) {
    const struct copy_axis rows = box->axes[ROWS];
    if (rows.size >= 8 || rows.size >= box->axes[LAYERS].size) return;
    box->axes[ROWS] = box->axes[LAYERS];
    box->axes[LAYERS] = rows;
}

static void copy_tile(const struct tiles *tiles, const int64_t *start) {
    const struct copy *copy = tiles->copy;
    struct copy_box box = {.to = copy->to, .from = copy->from};
    int64_t table = 0;
    for (int a = 0; a < copy->rank; a++) {
        box.to += start[a] * copy->axes[a].to;
        box.from += start[a] * copy->axes[a].from;
        table += start[a] * copy->axes[a].table;
    }
    for (int a = 0; a < BOX_AXES; a++) {
        box.axes[a] = copy->axes[a];
        box.axes[a].size = min64(tiles->size[a], copy->axes[a].size - start[a]);
    }
    if (copy->scale) {
        box.scale = copy->scale + table;
        box.zero_point = copy->zero_point + table;
    }
    if (box.axes[COLUMNS].from == copy->from_item || box.axes[COLUMNS].from == 0) lengthen_rows(&box);
    if (!converts(copy)) copy_kernels()->move(&box, copy->to_item);
    else if (is_staged(copy)) stage_box(copy, box);
    else convert_box(copy, box, COLUMNS);
}

static void copy_tiles(const struct tiles *tiles, int64_t first, int64_t count) {
    int64_t start[MAX_COPY_AXES] = {0};
    for (int a = 0; first > 0; first /= tiles_along(tiles, a++))
        start[a] = first % tiles_along(tiles, a) * tile_size(tiles, a);
    for (; count > 0; count--) {
        copy_tile(tiles, start);
        for (int a = 0; a < tiles->copy->rank; a++) {
            start[a] += tile_size(tiles, a);
            if (start[a] < tiles->copy->axes[a].size) break;
            start[a] = 0;
        }
    }
}

static void copy_share(void *job, int64_t share, void *scratch) {
    const struct tiles *tiles = job;
    const int64_t first = share * tiles->per_share;
    (void)scratch;
    copy_tiles(tiles, first, min64(tiles->per_share, tiles->count - first));
}

void copy_run(const struct call *call, struct copy *copy) {
    struct tiles tiles = cut_tiles(copy);
    if (tiles.count == 0) return;
    int64_t bytes = copy->to_item + copy->from_item;
    for (int a = 0; a < copy->rank; a++) bytes *= copy->axes[a].size;
    tiles.per_share = ceil_div(tiles.count, min64(workers_for_bytes(bytes), call->workers * 16));
    call_parallel(call, ceil_div(tiles.count, tiles.per_share), copy_share, &tiles);
}

void copy_here(struct copy *copy) {
    const struct tiles tiles = cut_tiles(copy);
    copy_tiles(&tiles, 0, tiles.count);
}

void copy_view(const struct view *to, const struct view *from) {
    struct copy copy = copy_between(to, from);
    for (int d = to->ndim - 1; d >= 0; d--)
        copy.axes[copy.rank++] =
            (struct copy_axis){to->shape[d], to->stride[d] * to->item, from->stride[d] * from->item, 0};
    copy_here(&copy);
}
