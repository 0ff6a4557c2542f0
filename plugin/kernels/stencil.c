#include "plugin/kernels/stencil.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec.h"

enum { CELLS = REGISTERS == 32 ? 14 : 8, TAPS = 8, SLIDING_TAPS = 4 };

/* Each input that the taps share is loaded once. */
INLINE void add_taps(const struct stencil *s, const struct tap *first, const float *x, int64_t c, vec *sums,
                     const int taps, const int cells, const int n) {
    const int64_t step = s->x_strides[2];
    vec weights[SLIDING_TAPS];
    UNROLL
    for (int t = 0; t < taps; t++) weights[t] = vec_load_n(s->weights + first[t].weight + c, n);
    x += first->x + c;
    UNROLL
    for (int i = 0; i < cells + taps - 1; i++, x = opaque(x + step)) {
        const vec input = vec_load_n(x, n);
        UNROLL
        for (int t = 0; t < taps; t++)
            if (i >= t && i - t < cells) add_product(&sums[i - t], input, weights[t]);
    }
}

INLINE void apply_cells(const struct stencil *s, const float *x, float *y, int64_t c, const int cells, const int n) {
    vec sums[CELLS];
    UNROLL
    for (int i = 0; i < cells; i++) sums[i] = vec_load_n(s->bias + c, n);
    for (const struct tap *tap = s->taps, *end = tap + s->tap_count; tap < end;) {
        int64_t left = s->run;
        for (; left >= SLIDING_TAPS; left -= SLIDING_TAPS, tap += SLIDING_TAPS)
            add_taps(s, tap, x, c, sums, SLIDING_TAPS, cells, n);
        if (left == 3) add_taps(s, tap, x, c, sums, 3, cells, n);
        else if (left == 2) add_taps(s, tap, x, c, sums, 2, cells, n);
        else if (left == 1) add_taps(s, tap, x, c, sums, 1, cells, n);
        tap += left;
    }
    const int64_t step = s->y_strides[2];
    const vec least = vec_splat(s->least), most = vec_splat(s->most);
    UNROLL
    for (int i = 0; i < cells; i++) vec_store_n(y + i * step + c, vec_at_most(vec_at_least(sums[i], least), most), n);
}

/* The last block of a row steps back over the one before, so that it is whole. */
INLINE void apply_rows(const struct stencil *s, const int cells) {
    const int64_t channels = s->channels, width = s->counts[2];
    for (int64_t d = 0; d < s->counts[0]; d++) {
        for (int64_t h = 0; h < s->counts[1]; h++) {
            for (int64_t next = 0; next < width; next += cells) {
                const int64_t w = next < width - cells ? next : width - cells;
                const float *x = s->x + d * s->x_strides[0] + h * s->x_strides[1] + w * s->x_strides[2];
                float *y = s->y + d * s->y_strides[0] + h * s->y_strides[1] + w * s->y_strides[2];
                int64_t c = 0;
                for (; c + LANES <= channels; c += LANES) apply_cells(s, x, y, c, cells, LANES);
                if (c < channels) apply_cells(s, x, y, c, cells, (int)(channels - c));
            }
        }
    }
}

static void apply(const struct stencil *s) {
    const int64_t width = s->counts[2];
    /* Seven divides the sides of most classifiers' images. */
    const int64_t by_most = round_up(width, CELLS), by_eight = round_up(width, 8), by_seven = round_up(width, 7);
    if (width >= CELLS && by_most * 10 <= min64(by_eight, by_seven) * 11) apply_rows(s, CELLS);
    else if (width >= 8 && by_eight <= by_seven) apply_rows(s, 8);
    else if (width >= 7) apply_rows(s, 7);
    else if (width >= 3) apply_rows(s, 3);
    else apply_rows(s, 1);
}

INLINE void correlate_taps(const struct stencil *s, int first, int64_t c, const int taps, const int n) {
    vec sums[TAPS];
    int64_t offsets[TAPS];
    UNROLL
    for (int t = 0; t < taps; t++) sums[t] = vec_splat(0), offsets[t] = s->taps[first + t].x;
    for (int64_t d = 0; d < s->counts[0]; d++) {
        for (int64_t h = 0; h < s->counts[1]; h++) {
            const float *x = s->x + d * s->x_strides[0] + h * s->x_strides[1] + c;
            const float *y = s->y + d * s->y_strides[0] + h * s->y_strides[1] + c;
            for (int64_t w = 0; w < s->counts[2]; w++, x += s->x_strides[2], y += s->y_strides[2]) {
                const vec factor = vec_load_n(y, n);
                UNROLL
                for (int t = 0; t < taps; t++) sums[t] = vec_fma(vec_load_n(x + offsets[t], n), factor, sums[t]);
            }
        }
    }
    UNROLL
    for (int t = 0; t < taps; t++) {
        float *weight = s->weights + s->taps[first + t].weight + c;
        vec_store_n(weight, vec_load_n(weight, n) + sums[t], n);
    }
}

INLINE void correlate_channels(const struct stencil *s, int64_t c, const int n) {
    int t = 0;
    for (; t + TAPS <= s->tap_count; t += TAPS) correlate_taps(s, t, c, TAPS, n);
    for (; t + 3 <= s->tap_count; t += 3) correlate_taps(s, t, c, 3, n);
    for (; t < s->tap_count; t++) correlate_taps(s, t, c, 1, n);
}

static void correlate(const struct stencil *s) {
    int64_t c = 0;
    for (; c + LANES <= s->channels; c += LANES) correlate_channels(s, c, LANES);
    if (c < s->channels) correlate_channels(s, c, (int)(s->channels - c));
}

const struct stencil_kernels KERNEL_TABLE(stencil) = {apply, correlate};
