/* Scattering to and gathering from the cells that indices name. */
#include "plugin/kernels/copy.h"
#include "plugin/kernels/pool_common.h"
#include "plugin/kernels/vec_weave.h"

/* How far ahead of its indices a scatter zeroes: enough for memset to reach its speed. */
enum { FRONT_BYTES = 65536, LEAST_FRONT_CELLS = 2048 };

static void zero_cells(const struct pool_group *g, int64_t first, int64_t end) {
    const int item = item_bytes(g->dtype);
    const struct copy_axis channels = {.size = g->channels, .to = g->full.channel};
    const struct copy_axis cells = {.size = end - first, .to = g->full.step[2]};
    struct copy_axis inner = has_channels_last(g) ? channels : cells, outer = has_channels_last(g) ? cells : channels;
    if (outer.to == inner.size * inner.to) {
        inner.size *= outer.size;
        outer.size = 1;
    }
    char *to = g->full.data + first * cells.to;
    static const int64_t zero;
    if (inner.to != item || (outer.size > 1 && inner.size < 256))
        KERNEL_TABLE(copy).move(&(struct copy_box){to, (const char *)&zero, .axes = {inner, outer, {.size = 1}}}, item);
    else
        for (int64_t i = 0; i < outer.size; i++) memset(to + i * outer.to, 0, inner.size * item);
}

/* The low words of n contiguous indices. Their high words are added to `excess`. */
INLINE ivec load_indices(const char *from, int index_bytes, int n, ivec *excess) {
    prefetch_ahead(from);
    if (index_bytes == 4) return (ivec)vec_load_n(from, n);
    prefetch_ahead(from + sizeof(vec));
    const vec low = vec_load_n(from, lanes_for(2 * n)), high = vec_load_n(from + sizeof(vec), lanes_for(2 * n - LANES));
    *excess |= (ivec)vec_odd_lanes(low, high);
    return (ivec)vec_even_lanes(low, high);
}

/* ---- Any indices ---- */

static void finish(const struct pool_group *g, struct sweep *sweep) {
    if (sweep->zeroed < sweep->high) zero_cells(g, sweep->zeroed, sweep->high);
    sweep->zeroed = sweep->high;
}

static void advance_front(const struct pool_group *g, struct sweep *sweep, int64_t cell) {
    const int64_t cells = FRONT_BYTES / (g->channels * item_bytes(g->dtype));
    const int64_t end = min64(cell + 1 + (has_channels_last(g) ? cells : max64(cells, LEAST_FRONT_CELLS)), sweep->high);
    if (end <= sweep->zeroed) return;
    zero_cells(g, sweep->zeroed, end);
    sweep->zeroed = end;
}

/* For a full cell outside the zeroed ones, named by pooled cell `at`. Returns whether it is now among them. */
static bool reach(const struct pool_group *g, struct sweep *sweep, int64_t at, int64_t cell) {
    if (cell < sweep->low) sweep->below_end = max64(sweep->below_end, at + 1);
    else if (cell >= sweep->high) sweep->above = true;
    else advance_front(g, sweep, cell);
    return cell >= sweep->low && cell < sweep->high;
}

/* A NaN from this sum has no low bits, so rounding cannot carry it into another value. */
INLINE uint16_t add_bf16(uint16_t a, uint16_t b) {
    union {
        uint32_t bits;
        float value;
    } x = {(uint32_t)a << 16}, y = {(uint32_t)b << 16}, sum = {.value = x.value + y.value};
    return (sum.bits + 0x7FFF + (sum.bits >> 16 & 1)) >> 16;
}

INLINE void act(const enum action action, const enum dtype dtype, char *full, char *pooled) {
    if (action == STORE) memcpy(full, pooled, item_bytes(dtype));
    else if (action == GATHER) memcpy(pooled, full, item_bytes(dtype));
    else if (dtype == DTYPE_F64) *(double *)full += *(double *)pooled;
    else if (dtype == DTYPE_BF16) *(uint16_t *)full = add_bf16(*(uint16_t *)full, *(uint16_t *)pooled);
    else scalar_store(dtype, full, (float)scalar_load(dtype, full) + (float)scalar_load(dtype, pooled));
}

/* Packed elements come in runs of `period`: the channels of a cell, or else the cells of a channel. */
struct stream {
    struct pool_group g;
    struct span cells;
    bool channels_last;
    int64_t period;
};

INLINE int64_t cell_named(const struct pool_group *g, int64_t channel, int64_t at) {
    return (int64_t)((uint64_t)index_at(g, channel, at) - (g->base + channel * g->base_step));
}

/* Elements `first` to `end`, one at a time. */
INLINE void follow_each(const struct stream *given, struct sweep *sweep, int64_t first, int64_t end,
                        const enum action action, const enum dtype dtype) {
    const struct stream s = *given;
    for (int64_t run = first / s.period, within = first % s.period; first < end; first++) {
        const int64_t c = s.channels_last ? within : run, at = s.cells.first + (s.channels_last ? run : within);
        const int64_t cell = cell_named(&s.g, c, at);
        if ((cell >= sweep->low && cell < sweep->zeroed) || reach(&given->g, sweep, at, cell))
            act(action, dtype, cell_at(&s.g.full, c, 0, 0, cell), cell_at(&s.g.pooled, c, 0, 0, at));
        if (++within < s.period) continue;
        within = 0;
        run++;
    }
}

static __attribute__((noinline)) void follow_slowly(const struct stream *s, struct sweep *sweep, int64_t first,
                                                    int64_t end, enum action action) {
    if (s->g.dtype == DTYPE_F32) follow_each(s, sweep, first, end, action, DTYPE_F32);
    else if (s->g.dtype == DTYPE_F64) follow_each(s, sweep, first, end, action, DTYPE_F64);
    else if (s->g.dtype == DTYPE_F16) follow_each(s, sweep, first, end, action, DTYPE_F16);
    else follow_each(s, sweep, first, end, action, DTYPE_BF16);
}

enum { BATCH = 128 };

/* Where each lane's element lies in the stream. */
struct lanes {
    uvec run, within;
};

INLINE struct lanes first_lanes(uint32_t period) {
    const uvec run = (uvec)lane_quotients(0, period);
    return (struct lanes){run, (uvec)vec_lane_numbers() - run * period};
}

/* The full elements that the next `count` indices name. Returns whether their cells are all ready, and if not, the
 * furthest. */
INLINE bool find_elements(const struct stream *s, const int item, const struct sweep *sweep, const char *indices,
                          int count, struct lanes *lanes, uint32_t elements[BATCH], int64_t *furthest) {
    const uint32_t period = s->period, runs = LANES / period, rest = LANES % period;
    const uint32_t cell_pitch = s->g.full.step[2] / item, channel_pitch = s->g.full.channel / item;
    const uint32_t low = sweep->low, base = s->g.base + low, base_step = s->g.base_step;
    ivec excess = {0};
    uvec most = {0};
    for (int i = 0; i < count; i += LANES) {
        const uvec channel = s->channels_last ? lanes->within : lanes->run;
        uvec cell = (uvec)load_indices(indices + i * s->g.index_bytes, s->g.index_bytes, LANES, &excess) - base;
        if (base_step) cell -= channel * base_step;
        most = bits_select(cell > most, cell, most);
        vec_store(elements + i, (vec)((cell + low) * cell_pitch + channel * channel_pitch));
        const uvec wraps = (uvec)(lanes->within + rest >= period);
        lanes->within += rest - (wraps & period);
        lanes->run += runs - wraps;
    }
    if (!vec_any((excess != 0) | (most >= (uint32_t)(sweep->zeroed - low)))) return true;
    *furthest = vec_any(excess != 0) ? INT64_MAX : 0;
    for (int lane = 0; lane < LANES; lane++) *furthest = max64(*furthest, (int64_t)most[lane] + low);
    return false;
}

/* Vectors check the indices and turn them into offsets, which leaves a load and a store for each element. */
INLINE void follow_batches(const struct stream *given, struct sweep *sweep, const enum action action,
                           const enum dtype dtype) {
    const struct stream s = *given;
    const int item = item_bytes(dtype);
    const int64_t total = s.cells.count * s.g.channels, end = total / 16 * 16;
    const char *indices = cell_at(&s.g.indices, 0, 0, 0, s.cells.first);
    char *values = cell_at(&s.g.pooled, 0, 0, 0, s.cells.first), *full = s.g.full.data;
    struct lanes lanes = first_lanes(s.period);
    for (int64_t first = 0, furthest; first < end; first += BATCH) {
        const int count = (int)min64(BATCH, end - first);
        uint32_t elements[BATCH];
        if (!find_elements(&s, item, sweep, indices + first * s.g.index_bytes, count, &lanes, elements, &furthest)) {
            if (furthest >= sweep->high) {
                follow_slowly(given, sweep, first, first + count, action);
                continue;
            }
            advance_front(&given->g, sweep, furthest);
        }
        for (int i = 0; i < count; i += 16) {
            char *pooled = values + (first + i) * item;
            prefetch_ahead(pooled);
            UNROLL
            for (int j = 0; j < 16; j++) {
                char *cell = full + (int64_t)elements[i + j] * item;
                if (action == GATHER && j % 4 == 0) prefetch_ahead(cell);
                act(action, dtype, cell, pooled + j * item);
            }
        }
    }
    if (end < total) follow_slowly(given, sweep, end, total, action);
}

/* Whether 31 bits hold any index in range and the offset that it leads to. */
INLINE bool suits_batches(const struct stream *s, const struct sweep *sweep) {
    const struct pool_group *g = &s->g;
    return g->full.channel >= 0 && g->full.step[2] >= 0 && s->period <= INT32_MAX &&
           sweep->high * g->full.step[2] + (g->channels - 1) * g->full.channel <=
               (int64_t)INT32_MAX * item_bytes(g->dtype) &&
           g->base + (g->channels - 1) * g->base_step + sweep->high <= INT32_MAX;
}

INLINE void follow_as(const struct stream *s, struct sweep *sweep, const enum action action) {
    if (s->g.dtype == DTYPE_F32) follow_batches(s, sweep, action, DTYPE_F32);
    else if (s->g.dtype == DTYPE_F64) follow_batches(s, sweep, action, DTYPE_F64);
    else if (s->g.dtype == DTYPE_F16 && action == ADD) follow_batches(s, sweep, action, DTYPE_F16);
    else follow_batches(s, sweep, action, DTYPE_BF16);
}

static void follow(const struct pool_group *g, struct span cells, struct sweep *sweep, enum action action) {
    const struct stream s = {*g, cells, has_channels_last(g), has_channels_last(g) ? g->channels : cells.count};
    if (action == GATHER) sweep->zeroed = sweep->high;
    if (cells.count == 0) return;
    if (!suits_batches(&s, sweep)) follow_slowly(&s, sweep, 0, cells.count * g->channels, action);
    else if (action == STORE) follow_as(&s, sweep, STORE);
    else if (action == ADD) follow_as(&s, sweep, ADD);
    else follow_as(&s, sweep, GATHER);
}

/* ---- Many tiny images ---- */

static void zero_images(const struct tiny_images *images) {
    struct pool_group g = images->group;
    const int64_t item = item_bytes(g.dtype), bytes = g.channels * images->full_cells * item;
    const bool dense = has_channels_last(&g)
                           ? g.full.channel == item && (images->full_cells == 1 || g.full.step[2] == g.channels * item)
                           : g.full.step[2] == item && (g.channels == 1 || g.full.channel == images->full_cells * item);
    if (dense && images->full_step == bytes) {
        memset(g.full.data, 0, images->count * bytes);
        return;
    }
    for (int64_t i = 0; i < images->count; i++, g.full.data += images->full_step) zero_cells(&g, 0, images->full_cells);
}

/* The inner loop runs through the images, so it is long and has constant steps whatever their shape and layout. */
INLINE bool follow_images(const struct tiny_images *given, const enum action action, const enum dtype dtype,
                          const int index_bytes) {
    const struct tiny_images images = *given;
    const struct pool_group *g = &images.group;
    bool inside = true;
    for (int64_t c = 0; c < g->channels; c++) {
        for (int64_t at = 0; at < images.pooled_cells; at++) {
            const char *index = cell_at(&g->indices, c, 0, 0, at);
            char *pooled = cell_at(&g->pooled, c, 0, 0, at), *full = cell_at(&g->full, c, 0, 0, 0);
            uint64_t base = g->base + c * g->base_step;
            for (int64_t i = 0; i < images.count; i++) {
                const uint64_t cell = (index_bytes == 8 ? *(const int64_t *)index : *(const int32_t *)index) - base;
                if (cell < (uint64_t)images.full_cells)
                    act(action, dtype, full + (int64_t)cell * g->full.step[2], pooled);
                else inside = false;
                index += images.index_step;
                pooled += images.pooled_step;
                full += images.full_step;
                base += g->channels * g->base_step;
            }
        }
    }
    return inside;
}

INLINE bool follow_images_of(const struct tiny_images *images, const enum action action, const enum dtype dtype) {
    if (images->group.index_bytes == 8) return follow_images(images, action, dtype, 8);
    return follow_images(images, action, dtype, 4);
}

INLINE bool follow_images_as(const struct tiny_images *images, const enum action action) {
    const enum dtype dtype = images->group.dtype;
    if (dtype == DTYPE_F32) return follow_images_of(images, action, DTYPE_F32);
    if (dtype == DTYPE_F64) return follow_images_of(images, action, DTYPE_F64);
    if (dtype == DTYPE_F16 && action == ADD) return follow_images_of(images, action, DTYPE_F16);
    return follow_images_of(images, action, DTYPE_BF16);
}

static bool follow_tiny(const struct tiny_images *images, enum action action) {
    if (action == GATHER) return follow_images_as(images, GATHER);
    zero_images(images);
    return action == STORE ? follow_images_as(images, STORE) : follow_images_as(images, ADD);
}

/* ---- Indices that stay in windows which tile the output ---- */

/* The cells of a window that one vector of values is offered to, as steps from the first. */
struct offers {
    int count;
    int32_t cell[MAX_SPREAD_TAPS];
    int64_t offset[MAX_SPREAD_TAPS];
};

INLINE void list_offers(const struct pool_tile *t, int64_t columns, struct offers *offers) {
    offers->count = 0;
    for (int64_t d = 0; d < t->axes[0].kernel; d++) {
        for (int64_t h = 0; h < t->axes[1].kernel; h++) {
            for (int64_t w = 0; w < columns; w++) {
                const int64_t cell = (d * t->axes[1].full + h) * t->axes[2].full + w;
                offers->cell[offers->count] = (int32_t)cell;
                offers->offset[offers->count++] = cell * t->group.full.step[2];
            }
        }
    }
}

/* Each cell takes the lanes whose `step` leads to it, and zero for the others. `taken` counts those. */
INLINE void offer(const struct offers *offers, const int item, char *to, uvec bits, ivec step, int n, ivec *taken) {
    int i = 0;
    do {
#if LANES == 16
        const __mmask16 takes = _mm512_cmpeq_epi32_mask((__m512i)step, _mm512_set1_epi32(offers->cell[i]));
        const uvec kept = (uvec)_mm512_maskz_mov_epi32(takes, (__m512i)bits);
        *taken = (ivec)_mm512_mask_add_epi32((__m512i)*taken, takes, (__m512i)*taken, _mm512_set1_epi32(1));
#else
        const ivec takes = step == offers->cell[i];
        const uvec kept = bits & (uvec)takes;
        *taken -= takes;
#endif
        bits_store_n(item, to + offers->offset[i], kept, n);
        prefetch_ahead(to + offers->offset[i]);
    } while (++i < offers->count);
}

INLINE bool has_margins(const struct pool_axis *axes, struct row row, bool beside) {
    return (row.d + 1 == axes[0].pooled && axes[0].full > axes[0].pooled * axes[0].kernel) ||
           (row.h + 1 == axes[1].pooled && axes[1].full > axes[1].pooled * axes[1].kernel) ||
           (beside && axes[2].full > axes[2].pooled * axes[2].kernel);
}

/* Zeroes the cells that no window holds past one pooled row of a group, and if asked those beside it. */
static void zero_margins(const struct pool_tile *t, struct pool_group g, struct row row, bool beside) {
    const struct pool_axis *axes = t->axes;
    const int64_t d_end = (row.d + 1) * axes[0].kernel, h_end = (row.h + 1) * axes[1].kernel;
    for (int64_t d = d_end - axes[0].kernel; d < (row.d + 1 == axes[0].pooled ? axes[0].full : d_end); d++) {
        for (int64_t h = h_end - axes[1].kernel; h < (row.h + 1 == axes[1].pooled ? axes[1].full : h_end); h++) {
            const int64_t first = (d * axes[1].full + h) * axes[2].full;
            const int64_t held = d >= d_end || h >= h_end ? 0 : beside ? axes[2].pooled * axes[2].kernel : axes[2].full;
            if (held < axes[2].full) zero_cells(&g, first + held, first + axes[2].full);
        }
    }
}

/* The state of a spread. */
struct spread {
    ivec taken, excess;
    uint32_t negative_zero; /* the bits that adding to zero would clear, or else 0 */
};

/* Of n values, and their indices less `base`. Other lanes get a step that leads nowhere. */
INLINE uvec load_pooled(const struct pool_group *g, const int item, const char *values, const char *indices, uvec base,
                        int n, struct spread *s, ivec *step) {
    *step = (ivec)((uvec)load_indices(indices, g->index_bytes, n, &s->excess) - base);
    if (n < LANES) *step |= vec_lane_numbers() >= n;
    prefetch_ahead(values);
    const uvec bits = bits_load_n(item, values, n);
    return s->negative_zero ? bits & (uvec)(bits != s->negative_zero) : bits;
}

/* `cell` is the first of the first window. */
INLINE void spread_channels(const struct pool_tile *t, const struct pool_group *g, const struct offers *offers,
                            const int item, struct row row, int64_t cell, struct spread *s) {
    const uvec bases = (uvec)vec_lane_numbers() * (uint32_t)g->base_step;
    for (int64_t w = t->columns.first; w < t->columns.first + t->columns.count; w++, cell += t->axes[2].kernel) {
        const char *values = cell_at(&g->pooled, 0, row.d, row.h, w),
                   *indices = cell_at(&g->indices, 0, row.d, row.h, w);
        char *to = g->full.data + cell * g->full.step[2];
        for (int64_t c = 0; c < g->channels; c += LANES) {
            const uvec base = bases + (uint32_t)(g->base + c * g->base_step + cell);
            ivec step;
            if (c + LANES <= g->channels) {
                const uvec bits =
                    load_pooled(g, item, values + c * item, indices + c * g->index_bytes, base, LANES, s, &step);
                offer(offers, item, to + c * item, bits, step, LANES, &s->taken);
            } else {
                const int n = (int)(g->channels - c);
                const uvec bits =
                    load_pooled(g, item, values + c * item, indices + c * g->index_bytes, base, n, s, &step);
                offer(offers, item, to + c * item, bits, step, n, &s->taken);
            }
        }
    }
}

/* The cells past the last window of a row, if the tile reaches it. They are offered to like the others. */
INLINE int64_t end_margin(const struct pool_tile *t) {
    const struct pool_axis *axis = &t->axes[2];
    return t->columns.first + t->columns.count == axis->pooled ? axis->full - axis->pooled * axis->kernel : 0;
}

/* `owners` gives, for each vector of cells under a vector of windows, the window of each lane. */
INLINE void spread_row(const struct pool_tile *t, const struct pool_group *g, const struct offers *offers,
                       const int item, struct row row, int64_t cell, const ivec *owners, struct spread *s) {
    const char *values = cell_at(&g->pooled, 0, row.d, row.h, t->columns.first);
    const char *indices = cell_at(&g->indices, 0, row.d, row.h, t->columns.first);
    char *to = g->full.data + cell * item;
    uvec cells = (uvec)vec_lane_numbers() + (uint32_t)cell;
    for (int64_t w = 0; w < t->columns.count; w += LANES) {
        const int n = lanes_for(t->columns.count - w);
        const uvec base = (uvec)ivec_splat(g->base);
        ivec step;
        const uvec bits =
            n == LANES ? load_pooled(g, item, values + w * item, indices + w * g->index_bytes, base, LANES, s, &step)
                       : load_pooled(g, item, values + w * item, indices + w * g->index_bytes, base, n, s, &step);
        const ivec *owner = owners;
        const int64_t margin = w + n == t->columns.count ? end_margin(t) : 0;
        for (int64_t left = n * t->axes[2].kernel + margin; left > 0;
             left -= LANES, owner++, cells += LANES, to += LANES * item) {
            const uvec wide = (uvec)vec_permute((vec)bits, *owner);
            const ivec wide_step = (ivec)((uvec)vec_permute((vec)step, *owner) - cells);
            if (left >= LANES) offer(offers, item, to, wide, wide_step, LANES, &s->taken);
            else offer(offers, item, to, wide, wide_step, (int)left, &s->taken);
        }
    }
}

INLINE bool spread_body(const struct pool_tile *given, const int item, const bool along_channels, bool add) {
    const struct pool_tile tile = *given, *t = &tile;
    const struct pool_axis *axes = t->axes;
    struct offers offers = {0};
    list_offers(t, along_channels ? axes[2].kernel : 1, &offers);
    ivec owners[2 * MAX_SPREAD_TAPS];
    for (int i = 0; !along_channels && i * LANES < (LANES + 1) * axes[2].kernel; i++)
        owners[i] = lane_quotients(i * LANES, axes[2].kernel);

    struct spread s = {.negative_zero = (uint32_t)add << (8 * item - 1)};
    for (int64_t c = 0; c < (along_channels ? 1 : t->group.channels); c++) {
        const struct pool_group g = along_channels ? t->group : one_channel(t->group, c);
        for (struct row row = first_row(t->rows, axes[1].pooled); row.left > 0; next_row(&row)) {
            const int64_t cell = (row.d * axes[0].kernel * axes[1].full + row.h * axes[1].kernel) * axes[2].full +
                                 t->columns.first * axes[2].kernel;
            if (along_channels) spread_channels(t, &g, &offers, item, row, cell, &s);
            else spread_row(t, &g, &offers, item, row, cell, owners, &s);
            if (t->columns.first == 0 && has_margins(axes, row, along_channels))
                zero_margins(given, g, row, along_channels);
        }
    }
    int64_t taken = 0;
    for (int lane = 0; lane < LANES; lane++) taken += s.taken[lane];
    return taken == t->group.channels * t->rows.count * t->columns.count && !vec_any(s.excess != 0);
}

static bool spread(const struct pool_tile *t, bool along_channels, bool add) {
    if (t->group.dtype == DTYPE_F32)
        return along_channels ? spread_body(t, 4, true, add) : spread_body(t, 4, false, add);
    return along_channels ? spread_body(t, 2, true, add) : spread_body(t, 2, false, add);
}

const struct indexed_kernels KERNEL_TABLE(indexed) = {follow, finish, spread, follow_tiny};
