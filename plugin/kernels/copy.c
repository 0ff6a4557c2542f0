#include "plugin/kernels/copy.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec_dtype.h"
#include "plugin/kernels/vec_weave.h"

#include <stdlib.h>

enum { VECTOR_BYTES = LANES * 4 };
enum { WIDE_TILE = 8 }; /* the side of a tile of 8-byte elements: a cache line, whatever the vector */

/* One layer of a box. It travels by value, so that stores cannot be taken to change it. */
struct sheet {
    char *to;
    const char *from;
    struct copy_axis columns, rows;
};

INLINE struct sheet sheet_of(const struct copy_box *box, int64_t layer) {
    return (struct sheet){box->to + layer * box->axes[LAYERS].to, box->from + layer * box->axes[LAYERS].from,
                          box->axes[COLUMNS], box->axes[ROWS]};
}

/* As much of it as the sheet has. */
INLINE struct sheet part_of(struct sheet s, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    s.to += row * s.rows.to + column * s.columns.to;
    s.from += row * s.rows.from + column * s.columns.from;
    s.rows.size = min64(rows, s.rows.size - row);
    s.columns.size = min64(columns, s.columns.size - column);
    return s;
}

/* ---- Moving ---- */

INLINE void move_elements(struct sheet s, const int item) {
    const bool by_rows = s.columns.size >= 4 || s.columns.size >= s.rows.size;
    const struct copy_axis inner = by_rows ? s.columns : s.rows, outer = by_rows ? s.rows : s.columns;
    for (int64_t i = 0; i < outer.size; i++, s.to += outer.to, s.from += outer.from) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < inner.size; j++) memcpy(s.to + j * inner.to, s.from + j * inner.from, item);
    }
}

/* At most one vector's bytes. */
INLINE void store_bytes(char *to, vec v, int bytes) {
#if LANES == 16
    _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ULL, bytes), (__m512i)v);
#else
    if (bytes == VECTOR_BYTES) vec_store(to, v);
    else copy_few_bytes(to, &v, bytes, VECTOR_BYTES);
#endif
}

/* memcpy alone would take 16 bytes at a time. */
INLINE void move_piece(char *to, const char *from, const int bytes) {
    if (bytes == sizeof(hvec)) {
        hvec half;
        memcpy(&half, from, sizeof half);
        memcpy(to, &half, sizeof half);
    } else if (bytes == sizeof(vec)) {
        vec_store(to, vec_load(from));
    } else {
        memcpy(to, from, bytes);
    }
}

/* Takes rows of `piece` up to twice as many bytes, as two pieces that may overlap. */
INLINE bool moves_short_rows(struct sheet s, int64_t bytes, const int piece) {
    if (piece > VECTOR_BYTES || bytes >= 2 * piece) return false;
    for (int64_t r = 0; r < s.rows.size; r++, s.to += s.rows.to, s.from += s.rows.from) {
        move_piece(s.to, s.from, piece);
        if (bytes > piece) move_piece(s.to + bytes - piece, s.from + bytes - piece, piece);
    }
    return true;
}

static void move_rows(const struct sheet *given, int64_t bytes) {
    struct sheet s = *given;
    if (moves_short_rows(s, bytes, 1) || moves_short_rows(s, bytes, 2) || moves_short_rows(s, bytes, 4) ||
        moves_short_rows(s, bytes, 8) || moves_short_rows(s, bytes, 16) || moves_short_rows(s, bytes, 32) ||
        moves_short_rows(s, bytes, 64))
        return;
    for (int64_t r = 0; r < s.rows.size; r++, s.to += s.rows.to, s.from += s.rows.from) {
        if (bytes >= 2048) {
            memcpy(s.to, s.from, bytes);
            continue;
        }
        for (int64_t at = 0; at < bytes - VECTOR_BYTES; at += VECTOR_BYTES) vec_store(s.to + at, vec_load(s.from + at));
        vec_store(s.to + bytes - VECTOR_BYTES, vec_load(s.from + bytes - VECTOR_BYTES));
    }
}

/* Rows, at least a vector long, of every other 4-byte element. The second load ends on the last that is wanted. */
static void move_alternate(struct sheet s) {
    const int64_t last = s.columns.size - LANES;
    for (int64_t r = 0; r < s.rows.size; r++, s.to += s.rows.to, s.from += s.rows.from) {
        for (int64_t next = 0; next < s.columns.size; next += LANES) {
            const int64_t at = min64(next, last) * 4;
            const vec low = vec_load(s.from + 2 * at), high = vec_load(s.from + 2 * at + VECTOR_BYTES - 4);
#define ALTERNATE_LANE(lane) (2 * (lane) + ((lane) >= LANES / 2))
            vec_store(s.to + at, __builtin_shufflevector(low, high, EACH_LANE(ALTERNATE_LANE)));
        }
    }
}

/* Columns that all read one element. */
INLINE void fill_rows(struct sheet s, const int item) {
    const int64_t bytes = s.columns.size * item;
    for (int64_t r = 0; r < s.rows.size; r++, s.to += s.rows.to, s.from += s.rows.from) {
        uint32_t word;
        UNROLL
        for (int i = 0; i < 4; i += item) memcpy((char *)&word + i, s.from, item);
        const vec v = (vec)((uvec){0} + word);
        int64_t at = 0;
        for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) vec_store(s.to + at, v);
        if (at < bytes) store_bytes(s.to + at, v, (int)(bytes - at));
    }
}

/* Up to LANES rows by one vector's bytes of columns. Narrow elements are first packed, from neighbouring columns,
 * into the 32-bit words that they will leave in. */
INLINE void transpose_tile(struct sheet s, const int item, const bool whole) {
    const int pack = 4 / item, rows = (int)s.rows.size, columns = (int)s.columns.size;
    vec v[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++) {
        uvec words = {0};
        UNROLL
        for (int p = 0; p < pack; p++, s.from += s.columns.from) {
            if (whole) words |= bits_load(item, s.from) << 8 * item * p;
            else if (i * pack + p < columns) words |= bits_load_n(item, s.from, rows) << 8 * item * p;
        }
        v[i] = (vec)words;
    }
    vec_transpose(v);
    UNROLL
    for (int i = 0; i < LANES; i++, s.to += s.rows.to) {
        if (whole) vec_store(s.to, v[i]);
        else if (i < rows) store_bytes(s.to, v[i], columns * item);
    }
}

/* A whole square of 8-byte elements: one perfect shuffle for each bit of its side. */
INLINE void transpose_wide_square(struct sheet s) {
    enum { SIDE = LANES / 2 };
    vec v[SIDE], old[SIDE];
    UNROLL
    for (int i = 0; i < SIDE; i++) v[i] = vec_load(s.from + i * s.columns.from);
    UNROLL
    for (int bit = 1; bit < SIDE; bit *= 2) {
        UNROLL
        for (int i = 0; i < SIDE; i++) old[i] = v[i];
        UNROLL
        for (int i = 0; i < SIDE / 2; i++) {
#define PAIRS_LOW(lane) (ZIP_LOW((lane) / 2) + (lane) / 4 + (lane) % 2)
#define PAIRS_HIGH(lane) (PAIRS_LOW(lane) + LANES / 2)
            v[2 * i] = __builtin_shufflevector(old[i], old[i + SIDE / 2], EACH_LANE(PAIRS_LOW));
            v[2 * i + 1] = __builtin_shufflevector(old[i], old[i + SIDE / 2], EACH_LANE(PAIRS_HIGH));
        }
    }
    UNROLL
    for (int i = 0; i < SIDE; i++) vec_store(s.to + i * s.rows.to, v[i]);
}

INLINE void transpose_wide_tile(struct sheet s) {
    UNROLL
    for (int r = 0; r < WIDE_TILE; r += LANES / 2) {
        UNROLL
        for (int c = 0; c < WIDE_TILE; c += LANES / 2) transpose_wide_square(part_of(s, r, LANES / 2, c, LANES / 2));
    }
}

/* Goes along the lines of the side whose lines lie further apart, so that few of those are open at once. */
INLINE void transpose_tiles(struct sheet s, const int item) {
    const int width = item == 8 ? WIDE_TILE : VECTOR_BYTES / item, height = item == 8 ? WIDE_TILE : LANES;
    const bool along_rows = llabs(s.columns.from) > llabs(s.rows.to);
    /* Three tiles on: across the columns if they are near, and else along them, or lines would evict each other. */
    const int64_t next_load = llabs(s.columns.from) <= 1024 * item ? 48 * s.columns.from : along_rows ? 192 : 0;
    const bool steps_back = (LANES < 16 || item == 8) && s.rows.size >= height && s.columns.size >= width;
    /* A store across two cache lines is slow unless both are there already. */
    const bool straddles = s.rows.to % VECTOR_BYTES != 0 && s.rows.to > 4 * VECTOR_BYTES;
    const int64_t next_store = along_rows ? height * s.rows.to + VECTOR_BYTES - 1 : 3 * VECTOR_BYTES - 1;
    for (int64_t r = 0, c = 0; r < s.rows.size && c < s.columns.size;) {
        struct sheet tile = part_of(s, r, height, c, width);
        /* Without masks a partial tile costs more than a whole one, which may as well overlap its neighbour. */
        if (steps_back && 4 * tile.rows.size * tile.columns.size > height * width)
            tile = part_of(s, min64(r, s.rows.size - height), height, min64(c, s.columns.size - width), width);
        const bool whole = tile.rows.size == height && tile.columns.size == width;
        if (whole && next_load) {
            UNROLL
            for (int i = 0; i < width; i++) __builtin_prefetch(tile.from + i * s.columns.from + next_load);
        }
        if (whole && straddles) {
            UNROLL
            for (int i = 0; i < height; i++) __builtin_prefetch(tile.to + i * s.rows.to + next_store, 1);
        }
        if (whole && item == 8) transpose_wide_tile(tile);
        else if (whole) transpose_tile(tile, item, true);
        else if (LANES == 4 || item == 8 || tile.rows.size * tile.columns.size <= 3 * LANES) move_elements(tile, item);
        else transpose_tile(tile, item, false);
        if (along_rows) {
            r = r + height < s.rows.size ? r + height : 0;
            c += r == 0 ? width : 0;
        } else {
            c = c + width < s.columns.size ? c + width : 0;
            r += c == 0 ? height : 0;
        }
    }
}

static __attribute__((noinline)) void transpose_directly(const struct sheet *s, int item) {
    if (item == 4) transpose_tiles(*s, 4);
    else if (item == 2) transpose_tiles(*s, 2);
    else if (item == 1) transpose_tiles(*s, 1);
    else transpose_tiles(*s, 8);
}

/* Stores to rows that share a set or two of the L1 cache take up to three times as long. Such rows are put
 * together in a buffer, and written one at a time. */
static void transpose(const struct sheet *s, int item) {
    enum { ALIASING = 2048, STRIP = 1024 };
    if (LANES == 4 || s->rows.to % ALIASING != 0 || s->rows.size <= 4 || s->columns.size * item < 2 * VECTOR_BYTES) {
        transpose_directly(s, item);
        return;
    }
    _Alignas(64) char strip[LANES][STRIP + 64];
    for (int64_t r = 0; r < s->rows.size; r += LANES) {
        for (int64_t c = 0; c < s->columns.size; c += STRIP / item) {
            struct sheet in = part_of(*s, r, LANES, c, STRIP / item), out = in;
            out.from = in.to = strip[0];
            out.rows.from = in.rows.to = sizeof strip[0];
            transpose_directly(&in, item);
            move_rows(&out, out.columns.size * item);
        }
    }
}

/* A transpose between `width` lines, at least a vector long, and their elements interleaved. */
INLINE void weave(struct sheet s, const int item, const int width, const bool undo) {
    const int64_t length = undo ? s.columns.size : s.rows.size, vector = LANES * item;
    for (int64_t next = 0; next < length; next += LANES) {
        const int64_t at = (next < length - LANES ? next : length - LANES) * item;
        vec v[MAX_WEAVE];
        UNROLL
        for (int i = 0; i < width; i++)
            v[i] = (vec)bits_load(item, s.from + (undo ? at * width + i * vector : at + i * s.columns.from));
        vec_weave(v, width, undo);
        UNROLL
        for (int i = 0; i < width; i++)
            bits_store(item, s.to + (undo ? at + i * s.rows.to : at * width + i * vector), (uvec)v[i]);
    }
}

INLINE bool weaves(struct sheet s, const int item, const int width) {
    /* AVX2 loads part of a vector of narrow elements piece by piece, so for those a transpose is never the better way.
     */
    if (width > (LANES == 8 && item < 4 ? MAX_WEAVE : max64(3, LANES / 2))) return false;
    if (s.columns.size == width && s.rows.to == width * item && s.rows.size >= LANES) weave(s, item, width, false);
    else if (s.rows.size == width && s.columns.from == width * item && s.columns.size >= LANES)
        weave(s, item, width, true);
    else return false;
    return true;
}

INLINE bool try_weave(struct sheet s, const int item) {
    return weaves(s, item, 2) || weaves(s, item, 3) || weaves(s, item, 4) || weaves(s, item, 5) || weaves(s, item, 6) ||
           weaves(s, item, 7) || weaves(s, item, 8);
}

/* Elements of 8 bytes go on vectors only in whole squares. */
INLINE bool has_no_wide_tile(struct sheet s, const int item) {
    return item == 8 && min64(s.rows.size, s.columns.size) < WIDE_TILE;
}

INLINE void move_box(const struct copy_box *box, const int item) {
    for (int64_t layer = 0; layer < box->axes[LAYERS].size; layer++) {
        const struct sheet s = sheet_of(box, layer);
        const bool contiguous = s.columns.to == item;
        if (contiguous && s.columns.from == item) move_rows((const struct sheet[]){s}, s.columns.size * item);
        else if (contiguous && s.columns.from == 0 && item <= 4) fill_rows(s, item);
        else if (contiguous && item == 4 && s.columns.from == 8 && s.rows.from != 4 && s.columns.size >= LANES)
            move_alternate(s);
        else if (!contiguous || s.rows.from != item || has_no_wide_tile(s, item)) move_elements(s, item);
        else if (item == 8 || !try_weave(s, item)) transpose((const struct sheet[]){s}, item);
    }
}

static void move(const struct copy_box *box, int item) {
    if (item == 4) move_box(box, 4);
    else if (item == 2) move_box(box, 2);
    else if (item == 1) move_box(box, 1);
    else move_box(box, 8);
}

/* ---- Converting ---- */

INLINE bool is_integer(enum dtype dtype) {
    return dtype == DTYPE_I8 || dtype == DTYPE_U8;
}

/* NaN becomes the zero point. */
INLINE vec quantize(vec x, vec scale, vec zero_point, struct conversion how) {
    const float least = how.to == DTYPE_I8 ? -128 : 0;
    const vec shifter = vec_splat(0x1.8p23F); /* adding it rounds all that will not saturate */
    x = how.divide ? x / scale : x * scale;
    x = (vec)(~vec_is_nan(x) & (ivec)x) + shifter - shifter + zero_point;
    return vec_at_most(vec_at_least(x, vec_splat(least)), vec_splat(least + 255));
}

INLINE vec table_load(const float *table, int64_t at, int64_t step, int n) {
    return step ? vec_load_n(table + at, n) : vec_splat(table[at]);
}

INLINE vec rescale(const struct copy_box *box, struct conversion how, vec x, int64_t at, int n) {
    if (!is_integer(how.to) && !(is_integer(how.from) && box->scale)) return x;
    const int64_t step = box->axes[COLUMNS].table;
    const vec scale = table_load(box->scale, at, step, n), zero_point = table_load(box->zero_point, at, step, n);
    return is_integer(how.to) ? quantize(x, scale, zero_point, how) : (x - zero_point) * scale;
}

INLINE vec load_source(struct conversion how, const char *from, const int n) {
    if (how.from != DTYPE_F64 || item_bytes(how.to) != 2)
        return n == LANES ? vec_load_as(how.from, from) : vec_load_as_n(how.from, from, n);
    uint64_t __attribute__((vector_size(LANES * 8))) bits = {0};
    memcpy(&bits, from, n * sizeof(double));
    return __builtin_convertvector((dvec)ROUND_TO_ODD(bits), vec);
}

INLINE void convert_box(const struct copy_box *given, struct conversion how) {
    const struct copy_box box = *given;
    const int to_item = item_bytes(how.to), from_item = item_bytes(how.from);
    for (int64_t layer = 0; layer < box.axes[LAYERS].size; layer++) {
        struct sheet s = sheet_of(&box, layer);
        const int last = (int)(s.columns.size % LANES);
        for (int64_t r = 0; r < s.rows.size; r++, s.to += s.rows.to, s.from += s.rows.from) {
            const int64_t table = layer * box.axes[LAYERS].table + r * s.rows.table;
            int64_t c = 0;
            for (; c + LANES <= s.columns.size; c += LANES) {
                const vec x = load_source(how, s.from + c * from_item, LANES);
                prefetch_ahead(s.from + c * from_item);
                vec_store_as(how.to, s.to + c * to_item, rescale(&box, how, x, table + c * s.columns.table, LANES));
            }
            if (last == 0) continue;
            const vec x = load_source(how, s.from + c * from_item, last);
            vec_store_as_n(how.to, s.to + c * to_item, rescale(&box, how, x, table + c * s.columns.table, last), last);
        }
    }
}

INLINE void convert_from(const struct copy_box *box, struct conversion how, const enum dtype from) {
    UNROLL
    for (enum dtype to = DTYPE_F32; to <= DTYPE_U8; to++)
        if (to != from && !(is_integer(to) && is_integer(from)) && how.to == to)
            convert_box(box, (struct conversion){to, from, how.divide});
}

static void convert(const struct copy_box *box, struct conversion how) {
    switch (how.from) {
    case DTYPE_BF16: convert_from(box, how, DTYPE_BF16); break;
    case DTYPE_F16: convert_from(box, how, DTYPE_F16); break;
    case DTYPE_F64: convert_from(box, how, DTYPE_F64); break;
    case DTYPE_I8: convert_from(box, how, DTYPE_I8); break;
    case DTYPE_U8: convert_from(box, how, DTYPE_U8); break;
    default: convert_from(box, how, DTYPE_F32);
    }
}

const struct copy_kernels KERNEL_TABLE(copy) = {.move = move, .convert = convert};
