/* Max-pooling. A window's winner is its first largest value in row-major order, or its last NaN. */
#include "plugin/kernels/pool_common.h"
#include "plugin/kernels/vec_weave.h"

#include <math.h>

/* ---- Windows ---- */

/* The taps of a window that lie on cells: where the first is, and how to step to the others. */
struct taps {
    const char *data;
    int64_t cell;
    int64_t count[3], step[3], cell_step[3];
};

INLINE struct taps taps_of_rows(const struct pool_tile *t, int64_t channel, struct row row) {
    const struct pool_axis *axes = t->axes;
    const struct span d = window_cells(&axes[0], row.d), h = window_cells(&axes[1], row.h);
    struct taps taps = {.data = cell_at(&t->group.full, channel, d.first, h.first, 0),
                        .cell = ((t->depth_is_batch ? 0 : d.first * axes[1].full) + h.first) * axes[2].full,
                        .count = {d.count, h.count}};
    int64_t cells = 1;
    UNROLL
    for (int a = 2; a >= 0; a--) {
        /* A dilation of the axis's length or more is never stepped by, and could overflow. */
        const int64_t dilation = min64(axes[a].dilation, axes[a].full);
        taps.step[a] = t->group.full.step[a] * dilation;
        taps.cell_step[a] = cells * dilation;
        cells *= axes[a].full;
    }
    return taps;
}

INLINE struct taps narrow_taps(const struct pool_tile *t, struct taps taps, int64_t w) {
    const struct span cells = window_cells(&t->axes[2], w);
    taps.data += cells.first * t->group.full.step[2];
    taps.cell += cells.first;
    taps.count[2] = cells.count;
    return taps;
}

/* A walk through the rows of a window, of which it has at least one. `cell` counts from the window's first. */
struct line {
    const char *data;
    int64_t cell, i, j;
};

INLINE bool next_line(const struct taps *taps, struct line *line) {
    if (++line->j < taps->count[1]) {
        line->data += taps->step[1];
        line->cell += taps->cell_step[1];
        return true;
    }
    if (++line->i == taps->count[0]) return false;
    *line = (struct line){taps->data + line->i * taps->step[0], line->i * taps->cell_step[0], line->i, 0};
    return true;
}

/* ---- One cell at a time ---- */

/* An output cell. */
struct place {
    int64_t channel;
    struct row row;
    int64_t w;
};

INLINE char *place_in(const struct planes *planes, struct place at) {
    return cell_at(planes, at.channel, at.row.d, at.row.h, at.w);
}

INLINE void store_cell(const struct pool_group *g, enum dtype dtype, struct place at, double value, int64_t cell) {
    scalar_store(dtype, place_in(&g->pooled, at), value);
    const int64_t index = g->base + at.channel * g->base_step + cell;
    if (g->index_bytes == 8) *(int64_t *)place_in(&g->indices, at) = index;
    else if (g->index_bytes == 4) *(int32_t *)place_in(&g->indices, at) = (int32_t)index;
}

INLINE void pool_cell(const struct pool_group *g, const enum dtype dtype, const struct taps *taps, struct place at) {
    double most = -INFINITY;
    int64_t where = 0;
    struct line line = {.data = taps->data};
    do {
        for (int64_t k = 0, cell = line.cell; k < taps->count[2]; k++, cell += taps->cell_step[2]) {
            const double value = scalar_load(dtype, line.data + k * taps->step[2]);
            where += (cell - where) & -(int64_t)(value > most);
            most = value > most ? value : most;
            if (__builtin_expect(!isnan(value), 1)) continue;
            most = value;
            where = cell;
        }
    } while (next_line(taps, &line));
    store_cell(g, dtype, at, most, taps->cell + where);
}

INLINE void cells_body(const struct pool_tile *t, const enum dtype dtype) {
    for (struct row row = first_row(t->rows, t->axes[1].pooled); row.left > 0; next_row(&row)) {
        for (int64_t c = 0; c < t->group.channels; c++) {
            const struct taps rows = taps_of_rows(t, c, row);
            for (int64_t w = t->columns.first; w < t->columns.first + t->columns.count; w++) {
                const struct taps taps = narrow_taps(t, rows, w);
                pool_cell(&t->group, dtype, &taps, (struct place){c, row, w});
            }
        }
    }
}
SCALAR_KERNEL(cells, cells_body)

/* ---- What the vector kernels share ---- */

/* In each lane, the winner so far and its cell. */
struct best {
    vec value;
    ivec cell;
};

INLINE struct best none_yet(ivec cell) {
    return (struct best){vec_splat(-INFINITY), cell};
}

INLINE void take(struct best *best, ivec wins, vec value, ivec cell) {
#if LANES == 8
    /* The compiler cannot tell that a mask made of two comparisons is one, and would spend three operations on each. */
    best->cell = (ivec)_mm256_blendv_ps((vec)best->cell, (vec)cell, (vec)wins);
    best->value = _mm256_blendv_ps(best->value, value, (vec)wins);
#else
    best->cell = (ivec)vec_select(wins, (vec)cell, (vec)best->cell);
    best->value = vec_select(wins, value, best->value);
#endif
}

INLINE void consider(struct best *best, vec value, int64_t cell) {
#if LANES == 16
    const __mmask16 is_number = _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q);
    const __mmask16 loses = _mm512_mask_cmp_ps_mask(is_number, value, best->value, _CMP_NGT_UQ);
    best->cell = (ivec)_mm512_mask_blend_epi32(loses, (__m512i)ivec_splat(cell), (__m512i)best->cell);
    best->value = _mm512_mask_blend_ps(loses, value, best->value);
#else
    take(best, (value > best->value) | vec_is_nan(value), value, ivec_splat(cell));
#endif
}

/* For f64, where each cell takes a whole lane too. */
INLINE void consider_wide(struct best *best, vec value, int64_t cell) {
    const wide_ivec is_nan = (wide_vec)value != (wide_vec)value; /* NOLINT(misc-redundant-expression) */
    take(best, (ivec)(((wide_vec)value > (wide_vec)best->value) | is_nan), value, (ivec)((wide_ivec){0} + cell));
}

/* How far to prefetch: along the row for the next windows, but in a tall one down its own rows. */
INLINE int64_t look_ahead(const struct taps *taps) {
    if (taps->count[1] <= 8) return PREFETCH_BYTES;
    return taps->step[1] * (taps->count[2] * taps->step[2] >= 512 ? 2 : 16);
}

/* Cells `first` to `first` + LANES of a row, and -infinity for those that are not among its `length`. */
INLINE vec load_padded(const enum dtype dtype, const char *row, int64_t first, int64_t length) {
    const uvec cells = (uvec)vec_lane_numbers() + (uint32_t)first;
    const char *from = row + first * item_bytes(dtype);
#if LANES == 16
    const __mmask16 inside = _mm512_cmplt_epu32_mask((__m512i)cells, (__m512i)ivec_splat(length));
    if (dtype == DTYPE_F32) return _mm512_mask_loadu_ps(vec_splat(-INFINITY), inside, from);
    const __m256i halves = _mm256_maskz_loadu_epi16(inside, from);
    if (dtype == DTYPE_F16) return _mm512_mask_cvtph_ps(vec_splat(-INFINITY), inside, halves);
    return (vec)_mm512_mask_slli_epi32((__m512i)vec_splat(-INFINITY), inside, _mm512_cvtepu16_epi32(halves), 16);
#else
    if (first >= 0 && first + LANES <= length) return vec_load_as(dtype, from);
    const int64_t start = clamp64(first, 0, max64(length - LANES, 0));
    const vec near = vec_load_as_n(dtype, row + start * item_bytes(dtype), lanes_for(length));
    return vec_select(cells < (uint32_t)length, vec_permute(near, (ivec)((cells - (uint32_t)start) % LANES)),
                      vec_splat(-INFINITY));
#endif
}

/* Where a vector of results goes: to contiguous outputs, along channels or along a row. */
struct results {
    char *values, *indices;
    int64_t base, base_step; /* lane i's index is its cell + base + i * base_step */
    int index_bytes;
};

INLINE struct results results_at(const struct pool_group *g, struct place at, bool along_channels) {
    return (struct results){place_in(&g->pooled, at), place_in(&g->indices, at), g->base + at.channel * g->base_step,
                            along_channels ? g->base_step : 0, g->index_bytes};
}

INLINE void move_on(struct results *to, const enum dtype dtype) {
    prefetch_ahead(to->values);
    prefetch_ahead(to->indices);
    to->values += lanes_of(dtype) * item_bytes(dtype);
    to->indices += lanes_of(dtype) * to->index_bytes;
    to->base += lanes_of(dtype) * to->base_step;
}

INLINE void store_best(struct results *to, const enum dtype dtype, struct best best, int n) {
    /* A winner is one of the inputs, so bf16 needs no rounding. */
    bits_store_n(item_bytes(dtype), to->values,
                 dtype == DTYPE_BF16 ? (uvec)best.value >> 16 : vec_to_bits(dtype, best.value), n);
    if (to->index_bytes == 8) {
        const vec zero = {0}, lanes = (vec)vec_lane_numbers();
        wide_ivec low = (wide_ivec)vec_zip_low((vec)best.cell, zero),
                  high = (wide_ivec)vec_zip_high((vec)best.cell, zero);
        if (to->base | to->base_step) {
            low += (wide_ivec)vec_zip_low(lanes, zero) * to->base_step + to->base;
            high += (wide_ivec)vec_zip_high(lanes, zero) * to->base_step + to->base;
        }
        vec_store_n(to->indices, (vec)low, lanes_for(2 * n));
        vec_store_n(to->indices + sizeof(vec), (vec)high, lanes_for(2 * n - LANES));
        prefetch_ahead(to->indices + sizeof(vec));
    } else if (to->index_bytes == 4) {
        vec_store_n(to->indices, (vec)(best.cell + (int32_t)to->base + vec_lane_numbers() * (int32_t)to->base_step), n);
    }
    move_on(to, dtype);
}

INLINE void store_wide(struct results *to, struct best best, int64_t first_cell, int n) {
    const wide_ivec lanes = (wide_ivec)vec_zip_low((vec)vec_lane_numbers(), vec_splat(0));
    const vec indices = (vec)((wide_ivec)best.cell + first_cell + to->base + lanes * to->base_step);
    vec_store_n(to->values, best.value, 2 * n);
    if (to->index_bytes == 8) vec_store_n(to->indices, indices, 2 * n);
    else if (to->index_bytes == 4) vec_store_n(to->indices, vec_even_lanes(indices, indices), n);
    move_on(to, DTYPE_F64);
}

/* ---- Vectors along channels ---- */

enum { MOST_VECTORS = 4 };

/* The last of the vectors has `last` lanes. */
INLINE void pool_channels(struct taps *taps, struct results *to, const enum dtype dtype, const int vectors, int last) {
    const int lanes = lanes_of(dtype), bytes = lanes * item_bytes(dtype);
    struct best best[MOST_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++)
        best[v] =
            dtype == DTYPE_F64 ? (struct best){.value = (vec)((wide_vec){0} - INFINITY)} : none_yet(ivec_splat(0));
    struct line line = {.data = taps->data};
    const int64_t ahead = look_ahead(taps);
    do {
        const char *x = line.data;
        int64_t cell = line.cell, left = taps->count[2];
        do {
            UNROLL
            for (int v = 0; v < vectors; v++) {
                const vec value = load_lanes(dtype, x + v * bytes, v < vectors - 1 ? lanes : last);
                if (dtype == DTYPE_F64) consider_wide(&best[v], value, cell);
                else consider(&best[v], value, cell);
                if (v * bytes % 64 == 0) __builtin_prefetch(x + v * bytes + ahead);
            }
            x += taps->step[2];
            cell += taps->cell_step[2];
        } while (--left > 0);
    } while (next_line(taps, &line));
    UNROLL
    for (int v = 0; v < vectors; v++) {
        const int n = v < vectors - 1 ? lanes : last;
        if (dtype == DTYPE_F64) store_wide(to, best[v], taps->cell, n);
        else
            store_best(to, dtype, (struct best){.value = best[v].value, .cell = best[v].cell + (int32_t)taps->cell}, n);
    }
    taps->data += vectors * bytes;
}

INLINE void channels_body(const struct pool_tile *t, const enum dtype dtype) {
    const int lanes = lanes_of(dtype);
    for (struct row row = first_row(t->rows, t->axes[1].pooled); row.left > 0; next_row(&row)) {
        const struct taps rows = taps_of_rows(t, 0, row);
        for (int64_t w = t->columns.first; w < t->columns.first + t->columns.count; w++) {
            struct taps taps = narrow_taps(t, rows, w);
            struct results to = results_at(&t->group, (struct place){0, row, w}, true);
            int64_t left = t->group.channels;
            for (; left >= MOST_VECTORS * lanes; left -= MOST_VECTORS * lanes)
                pool_channels(&taps, &to, dtype, MOST_VECTORS, lanes);
            for (; left > lanes; left -= 2 * lanes)
                pool_channels(&taps, &to, dtype, 2, (int)min64(left - lanes, lanes));
            if (left > 0) pool_channels(&taps, &to, dtype, 1, (int)left);
        }
    }
}
VECTOR_KERNEL(channels, channels_body, true)

/* ---- Vectors along rows ---- */

/* Some neighbouring taps of a vector of windows, the first of which has them from cell `start` of a row on. Returns
 * how many. ANY_STRIDE loads each window by itself. */
enum { ANY_STRIDE = 0 };
INLINE int load_taps(vec taps[LANES], const enum dtype dtype, const char *row, const struct pool_axis *axis,
                     int64_t start, const int stride) {
    const int count = stride == ANY_STRIDE ? LANES : stride;
    UNROLL
    for (int i = 0; i < count; i++) {
        const int64_t first = start + i * (stride == ANY_STRIDE ? axis->stride : LANES);
        taps[i] = load_padded(dtype, row, first, axis->full);
        if (i * LANES * item_bytes(dtype) % 64 == 0) prefetch_ahead(row + first * item_bytes(dtype));
    }
    if (stride == ANY_STRIDE) vec_transpose(taps);
    else vec_weave(taps, stride, true);
    return count;
}

/* A vector of windows, the first of which starts at cell `start` of its rows. */
INLINE struct best pool_windows(const struct taps *rows, const enum dtype dtype, const struct pool_axis *axis,
                                int64_t start, const int stride, const bool tiled) {
    const int64_t kernel = tiled ? stride : axis->kernel, dilation = tiled ? 1 : axis->dilation;
    const ivec starts = (ivec)((uvec)vec_lane_numbers() * (uint32_t)(stride ? stride : axis->stride) + (uint32_t)start);
    ivec skipped = {0};
    for (int64_t cell = start; cell < 0; cell += dilation) skipped += (starts + skipped < 0) & (int32_t)dilation;

    struct best best = none_yet(skipped);
    struct line line = {.data = rows->data};
    do {
        for (int64_t tap = 0; tap < kernel;) {
            vec taps[LANES];
            const int count = load_taps(taps, dtype, line.data, axis, start + tap * dilation, stride);
            UNROLL
            for (int i = 0; i < count; i++) {
                consider(&best, taps[i], line.cell + tap * dilation);
                if (++tap == kernel || dilation > 1) break;
            }
        }
    } while (next_line(rows, &line));
    best.cell = (ivec)((uvec)best.cell + (uvec)starts + (uint32_t)rows->cell);
    return best;
}

/* With `tiled`, the kernel is the stride and there is no dilation. */
INLINE void pool_rows(const struct pool_tile *t, const enum dtype dtype, const int stride, const bool tiled) {
    for (int64_t c = 0; c < t->group.channels; c++) {
        for (struct row row = first_row(t->rows, t->axes[1].pooled); row.left > 0; next_row(&row)) {
            const struct taps rows = taps_of_rows(t, c, row);
            struct results to = results_at(&t->group, (struct place){c, row, t->columns.first}, false);
            int64_t start = t->columns.first * t->axes[2].stride - t->axes[2].pad;
            for (int64_t left = t->columns.count; left > 0; left -= LANES, start += LANES * t->axes[2].stride) {
                const struct best best = pool_windows(&rows, dtype, &t->axes[2], start, stride, tiled);
                if (left >= LANES) store_best(&to, dtype, best, LANES);
                else store_best(&to, dtype, best, (int)left);
            }
        }
    }
}

INLINE void rows_body(const struct pool_tile *t, const enum dtype dtype) {
    const struct pool_axis *axis = &t->axes[2];
    if (axis->stride == 2 && axis->kernel == 2 && axis->dilation == 1) pool_rows(t, dtype, 2, true);
    else if (axis->stride == 1) pool_rows(t, dtype, 1, false);
    else if (axis->stride == 2) pool_rows(t, dtype, 2, false);
    else if (axis->stride == 3) pool_rows(t, dtype, 3, false);
    else if (axis->stride == 4) pool_rows(t, dtype, 4, false);
    else pool_rows(t, dtype, ANY_STRIDE, false);
}
VECTOR_KERNEL(rows, rows_body, false)

/* ---- Vectors within a window ---- */

/* Each lane has seen its cells in order, so the winner is the least cell among the lanes with the largest value. */
INLINE void store_winner(const struct pool_group *g, const enum dtype dtype, struct place at, struct best best) {
    vec most = best.value;
    UNROLL
    for (int half = LANES / 2; half > 0; half /= 2)
        most = vec_at_least(most, vec_permute(most, vec_lane_numbers() ^ half));
    /* The value's sign rides along, since zeros of both signs tie. */
    uvec key = ((uvec)best.cell << 1 | (uvec)best.value >> 31) | (uvec)(best.value != most);
    UNROLL
    for (int half = LANES / 2; half > 0; half /= 2) {
        const uvec other = (uvec)vec_permute((vec)key, vec_lane_numbers() ^ half);
        key = bits_select(other < key, other, key);
    }
    store_cell(g, dtype, at, ((vec)(((uvec)most & INT32_MAX) | key << 31))[0], key[0] >> 1);
}

INLINE void store_last_nan(const struct pool_group *g, const enum dtype dtype, struct place at, struct best best) {
    const ivec cells = best.cell | ~vec_is_nan(best.value);
    int last = 0;
    for (int lane = 1; lane < LANES; lane++) last = cells[lane] > cells[last] ? lane : last;
    store_cell(g, dtype, at, best.value[last], cells[last]);
}

INLINE void pool_window(const struct pool_tile *t, const enum dtype dtype, const struct taps *taps, struct place at) {
    struct best best = none_yet(ivec_splat(0));
    struct line line = {.data = taps->data};
    const int64_t step = LANES * item_bytes(dtype), whole = taps->count[2] / LANES * LANES;
    const int64_t ahead = look_ahead(taps);
    do {
        const char *x = line.data;
        for (int64_t k = 0; k < whole; k += LANES, x += step) {
            consider(&best, vec_load_as(dtype, x), line.cell + k);
            __builtin_prefetch(x + ahead);
        }
        if (whole < taps->count[2]) {
            consider(&best, load_padded(dtype, line.data, whole, taps->count[2]), line.cell + whole);
            __builtin_prefetch(x + ahead);
        }
    } while (next_line(taps, &line));
    best.cell += vec_lane_numbers() + (int32_t)taps->cell;
    if (vec_any(vec_is_nan(best.value))) store_last_nan(&t->group, dtype, at, best);
    else store_winner(&t->group, dtype, at, best);
}

INLINE void windows_body(const struct pool_tile *t, const enum dtype dtype) {
    for (int64_t c = 0; c < t->group.channels; c++) {
        for (struct row row = first_row(t->rows, t->axes[1].pooled); row.left > 0; next_row(&row)) {
            const struct taps rows = taps_of_rows(t, c, row);
            for (int64_t w = t->columns.first; w < t->columns.first + t->columns.count; w++) {
                const struct taps taps = narrow_taps(t, rows, w);
                pool_window(t, dtype, &taps, (struct place){c, row, w});
            }
        }
    }
}
VECTOR_KERNEL(windows, windows_body, false)

const struct max_pool_kernels KERNEL_TABLE(max_pool) = {channels, rows, windows, cells};
