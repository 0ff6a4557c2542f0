/* Average unpooling. Each cell sums, over the windows that hold it, the window's value over its divisor. */
#include "plugin/kernels/pool_common.h"
#include "plugin/kernels/vec_weave.h"

/* The cells from `first` on that a window's size may count. */
INLINE struct span counted_cells(const struct pool_tile *t, int a) {
    const struct pool_axis *axis = &t->axes[a];
    if (!t->count_padding) return (struct span){0, axis->full};
    return (struct span){-axis->pad, axis->full + axis->pad + axis->pad_end};
}

/* A divisor is the product of one factor for each axis. */
INLINE double factor(const struct pool_tile *t, int a, int64_t window) {
    if (t->divisor) return a == 0 ? (double)t->divisor : 1;
    const struct span counted = counted_cells(t, a);
    const int64_t start = window * t->axes[a].stride - t->axes[a].pad - counted.first;
    return (double)(min64(start + t->axes[a].kernel, counted.count) - max64(start, 0));
}

INLINE vec last_factors(const struct pool_tile *t, int64_t window) {
    if (t->divisor) return vec_splat(1);
    const struct pool_axis *axis = &t->axes[2];
    const struct span counted = counted_cells(t, 2);
    const uvec windows = (uvec)vec_lane_numbers() + (uint32_t)window;
    const uvec start = windows * (uint32_t)axis->stride - (uint32_t)(axis->pad + counted.first);
    const uvec end = start + (uint32_t)axis->kernel, limit = (uvec)ivec_splat(counted.count);
    return __builtin_convertvector((ivec)(bits_select(end > limit, limit, end) - (start & (uvec)((ivec)start > 0))),
                                   vec);
}

/* The windows over each of a tile's columns. They are counted along, since two divisions cost as much as a cell. */
INLINE void find_windows(const struct pool_tile *t, struct span windows[MAX_ROW_CELLS]) {
    const struct pool_axis *axis = &t->axes[2];
    struct span over = cell_windows(axis, t->columns.first);
    for (int64_t w = 0, cell = t->columns.first + axis->pad; w < t->columns.count; w++) {
        windows[w] = over;
        const int64_t end = over.first + over.count;
        const bool begins = ++cell == end * axis->stride && end < axis->pooled;
        const bool ends = cell == over.first * axis->stride + axis->kernel;
        over = (struct span){over.first + ends, over.count + begins - ends};
    }
}

/* The last row that was worked out. Those that lie under the same windows are copies of it. */
struct done {
    struct span windows[2];
    const char *data;
};

INLINE bool same_windows(struct span a, struct span b) {
    return a.first == b.first && a.count == b.count;
}

/* How many columns from w on lie under the same windows. */
INLINE int64_t run_length(const struct pool_tile *t, const struct span *columns, int64_t w) {
    int64_t cells = 1;
    while (w + cells < t->columns.count && same_windows(columns[w + cells], columns[w])) cells++;
    return cells;
}

/* Finds the windows over a row of `channels` channels at `to`, and copies the row if it can. */
INLINE bool copy_row(const struct pool_tile *t, struct row row, char *to, int64_t channels, struct done *done) {
    const struct span d = cell_windows(&t->axes[0], row.d), h = cell_windows(&t->axes[1], row.h);
    if (!done->data || !same_windows(d, done->windows[0]) || !same_windows(h, done->windows[1])) {
        *done = (struct done){{d, h}, to};
        return false;
    }
    const int64_t cell = t->group.full.step[2], bytes = channels * item_bytes(t->group.dtype);
    if (cell == bytes) memcpy(to, done->data, t->columns.count * cell);
    for (int64_t w = 0; cell != bytes && w < t->columns.count; w++) memcpy(to + w * cell, done->data + w * cell, bytes);
    return true;
}

/* ---- Vectors along channels ---- */

enum { MOST_VECTORS = 4 };

/* For `cells` cells under the same windows. */
INLINE void unpool_channels(const struct pool_tile *t, const enum dtype dtype, const struct span windows[3],
                            int64_t channel, char *y, int64_t cells, const int vectors) {
    const struct pool_group *g = &t->group;
    const int lanes = lanes_of(dtype), bytes = lanes * item_bytes(dtype);
    const int last = vectors > 1 ? lanes : (int)min64(g->channels - channel, lanes);
    vec sums[MOST_VECTORS] = {0};
    for (int64_t d = windows[0].first; d < windows[0].first + windows[0].count; d++) {
        for (int64_t h = windows[1].first; h < windows[1].first + windows[1].count; h++) {
            const double outer = factor(t, 0, d) * factor(t, 1, h);
            for (int64_t w = windows[2].first; w < windows[2].first + windows[2].count; w++) {
                const double divisor = outer * factor(t, 2, w);
                const char *x = cell_at(&g->pooled, channel, d, h, w);
                UNROLL
                for (int v = 0; v < vectors; v++) {
                    const vec value = load_lanes(dtype, x + v * bytes, last);
                    if (dtype == DTYPE_F64) sums[v] = (vec)((wide_vec)sums[v] + (wide_vec)value / divisor);
                    else sums[v] += value / (float)divisor;
                    prefetch_ahead(x + v * bytes);
                }
            }
        }
    }
    for (y += channel * item_bytes(dtype); cells > 0; cells--, y += g->full.step[2]) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            if (dtype == DTYPE_F64) vec_store_n(y + v * bytes, sums[v], 2 * last);
            else vec_store_as_n(dtype, y + v * bytes, sums[v], last);
            prefetch_ahead(y + v * bytes);
        }
    }
}

INLINE void channels_body(const struct pool_tile *t, const enum dtype dtype) {
    struct span columns[MAX_ROW_CELLS];
    find_windows(t, columns);
    struct done done = {0};
    for (struct row row = first_row(t->rows, t->axes[1].full); row.left > 0; next_row(&row)) {
        char *y = cell_at(&t->group.full, 0, row.d, row.h, t->columns.first);
        if (copy_row(t, row, y, t->group.channels, &done)) continue;
        for (int64_t w = 0, cells; w < t->columns.count; w += cells, y += cells * t->group.full.step[2]) {
            const struct span windows[3] = {done.windows[0], done.windows[1], columns[w]};
            cells = run_length(t, columns, w);
            int64_t c = 0;
            for (; c + MOST_VECTORS * lanes_of(dtype) <= t->group.channels; c += MOST_VECTORS * lanes_of(dtype))
                unpool_channels(t, dtype, windows, c, y, cells, MOST_VECTORS);
            for (; c + 2 * lanes_of(dtype) <= t->group.channels; c += 2 * lanes_of(dtype))
                unpool_channels(t, dtype, windows, c, y, cells, 2);
            for (; c < t->group.channels; c += lanes_of(dtype)) unpool_channels(t, dtype, windows, c, y, cells, 1);
        }
    }
}
VECTOR_KERNEL(channels, channels_body, true)

/* ---- Vectors along rows ---- */

/* Sums down the first two axes the windows `along` the last one. */
INLINE void sum_line(const struct pool_tile *t, const enum dtype dtype, int64_t channel, const struct span windows[2],
                     struct span along, float *line) {
    for (int64_t at = 0; at < along.count; at += LANES) {
        const int n = lanes_for(along.count - at);
        const vec factors = last_factors(t, along.first + at);
        vec sum = {0};
        for (int64_t d = windows[0].first; d < windows[0].first + windows[0].count; d++)
            for (int64_t h = windows[1].first; h < windows[1].first + windows[1].count; h++)
                sum += vec_load_as_n(dtype, cell_at(&t->group.pooled, channel, d, h, along.first + at), n) /
                       (factors * (float)(factor(t, 0, d) * factor(t, 1, h)));
        vec_store(line + at, (vec)((ivec)sum & (vec_lane_numbers() < n)));
    }
}

/* Where a vector of cells lies among the windows: lane i is `rest` cells into window `base` + `ahead`. */
struct place {
    ivec ahead, rest;
    int64_t base;
};

INLINE struct place place_of(const struct pool_axis *axis, int64_t cell) {
    const int64_t base = (cell + axis->pad) / axis->stride, rest = (cell + axis->pad) % axis->stride;
    const ivec ahead = lane_quotients(rest, axis->stride);
    return (struct place){ahead, vec_lane_numbers() + (int32_t)rest - ahead * (int32_t)axis->stride, base};
}

INLINE void rows_body(const struct pool_tile *t, const enum dtype dtype) {
    const struct pool_axis *axis = &t->axes[2];
    const int64_t vectors = ceil_div(t->columns.count, LANES), overlap = ceil_div(axis->kernel, axis->stride);
    struct place places[MAX_ROW_CELLS / LANES];
    for (int64_t v = 0; v < vectors; v++) places[v] = place_of(axis, t->columns.first + v * LANES);

    /* line[i] is for window origin + i, and zero where there is none. */
    float line[2 * MAX_ROW_CELLS + 2 * LANES];
    const int64_t origin = (t->columns.first + axis->pad) / axis->stride - overlap + 1;
    const int64_t end = (t->columns.first + t->columns.count - 1 + axis->pad) / axis->stride + 1;
    const struct span along = {max64(origin, 0), min64(end, axis->pooled) - max64(origin, 0)};
    memset(line, 0, (end - origin + LANES) * sizeof(float));

    for (int64_t c = 0; c < t->group.channels; c++) {
        struct done done = {0};
        for (struct row row = first_row(t->rows, t->axes[1].full); row.left > 0; next_row(&row)) {
            char *y = cell_at(&t->group.full, c, row.d, row.h, t->columns.first);
            if (copy_row(t, row, y, 1, &done)) continue;
            sum_line(t, dtype, c, done.windows, along, line + (along.first - origin));
            for (int64_t v = 0; v < vectors; v++) {
                vec sum = {0};
                for (int64_t back = overlap - 1; back >= 0; back--) {
                    const vec shares = vec_permute(vec_load(line + (places[v].base - back - origin)), places[v].ahead);
                    sum += (vec)((ivec)shares & (places[v].rest < (int32_t)(axis->kernel - back * axis->stride)));
                }
                vec_store_as_n(dtype, y + v * LANES * item_bytes(dtype), sum, lanes_for(t->columns.count - v * LANES));
                prefetch_ahead(y + v * LANES * item_bytes(dtype));
            }
        }
    }
}
VECTOR_KERNEL(rows, rows_body, false)

/* ---- One cell at a time ---- */

/* Adds one row of windows to a row of cells. `outer` is their divisors' factor for the first two axes. */
INLINE void add_shares(const struct pool_tile *t, const enum dtype dtype, const char *values, double outer,
                       struct span windows, double sums[MAX_ROW_CELLS]) {
    const struct pool_axis *axis = &t->axes[2];
    int64_t start = windows.first * axis->stride - axis->pad - t->columns.first;
    for (int64_t w = windows.first; w < windows.first + windows.count; w++, start += axis->stride) {
        const double share = scalar_load(dtype, values + w * t->group.pooled.step[2]) / (outer * factor(t, 2, w));
        const int64_t end = min64(start + axis->kernel, t->columns.count);
        for (int64_t cell = max64(start, 0); cell < end; cell++) sums[cell] += share;
    }
}

INLINE void cells_body(const struct pool_tile *t, const enum dtype dtype) {
    const struct span last = cell_windows(&t->axes[2], t->columns.first + t->columns.count - 1);
    const int64_t first = cell_windows(&t->axes[2], t->columns.first).first;
    const struct span along = {first, last.first + last.count - first};
    double sums[MAX_ROW_CELLS];
    for (int64_t c = 0; c < t->group.channels; c++) {
        struct done done = {0};
        for (struct row row = first_row(t->rows, t->axes[1].full); row.left > 0; next_row(&row)) {
            char *y = cell_at(&t->group.full, c, row.d, row.h, t->columns.first);
            if (copy_row(t, row, y, 1, &done)) continue;
            memset(sums, 0, t->columns.count * sizeof *sums);
            const struct span *windows = done.windows;
            for (int64_t d = windows[0].first; d < windows[0].first + windows[0].count; d++)
                for (int64_t h = windows[1].first; h < windows[1].first + windows[1].count; h++)
                    add_shares(t, dtype, cell_at(&t->group.pooled, c, d, h, 0), factor(t, 0, d) * factor(t, 1, h),
                               along, sums);
            if (dtype == DTYPE_F64 && t->group.full.step[2] == sizeof *sums)
                memcpy(y, sums, t->columns.count * sizeof *sums);
            else
                for (int64_t w = 0; w < t->columns.count; w++)
                    scalar_store(dtype, y + w * t->group.full.step[2], sums[w]);
        }
    }
}
SCALAR_KERNEL(cells, cells_body)

const struct avg_unpool_kernels KERNEL_TABLE(avg_unpool) = {channels, rows, cells};
