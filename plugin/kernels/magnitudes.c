#include "plugin/kernels/magnitudes.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec_math.h"

INLINE void add_column(const float *rows, int64_t count, int64_t length, int64_t at, struct column_totals *totals,
                       ivec *non_zeros, ivec *fractions, const int n) {
    vec sum = vec_splat(0), magnitude = sum, square = sum;
    for (int64_t row = 0; row < count; row++) {
        const vec w = vec_load_n(rows + row * length + at, n), size = vec_abs(w);
        sum += w, magnitude += size, square = vec_fma(w, w, square);
        *non_zeros -= (ivec)size > 0;
        *fractions |= (ivec)(size + 0x1p23F - 0x1p23F) ^ (ivec)size;
    }
    vec_store(totals->sums + at, vec_load(totals->sums + at) + sum);
    vec_store(totals->magnitudes + at, vec_load(totals->magnitudes + at) + magnitude);
    vec_store(totals->squares + at, vec_load(totals->squares + at) + square);
}

static void add_columns(const float *rows, int64_t count, int64_t length, struct column_totals *totals) {
    ivec non_zeros = {0}, fractions = {0};
    int64_t at = 0;
    for (; at + LANES <= length; at += LANES)
        add_column(rows, count, length, at, totals, &non_zeros, &fractions, LANES);
    if (at < length) add_column(rows, count, length, at, totals, &non_zeros, &fractions, (int)(length - at));
    for (int lane = 0; lane < LANES; lane++) totals->non_zeros += non_zeros[lane];
    totals->fractional |= vec_any(fractions != 0);
}

/* The least is the largest of the complements, which makes lanes past the end count for neither. */
static void widen_range(const int32_t *peaks, int64_t length, int64_t runs, int64_t stride, struct peak_range *range) {
    ivec most = (ivec){0} + range->most, complement = (ivec){0} + (range->least ^ INT32_MAX);
    for (int64_t run = 0; run < runs; run++) {
        for (int64_t i = 0; i < length; i += LANES) {
            const int n = lanes_for(length - i);
            const ivec some = (ivec)vec_load_n(peaks + run * stride + i, n);
            most = ivec_max(most, some);
            complement = ivec_max(complement, (some ^ INT32_MAX) & (vec_lane_numbers() < n));
        }
    }
    const ivec both = ivec_max_of_each((const ivec[]){complement, most, complement, most});
    *range = (struct peak_range){both[0] ^ INT32_MAX, both[1]};
}

INLINE bool is_quiet(const float *sums, int64_t columns, float bound) {
    for (int64_t c = 0; c < columns; c += LANES)
        if (vec_any(vec_abs(vec_load_n(sums + c, lanes_for(columns - c))) >= bound)) return false;
    return true;
}

static int64_t first_quiet(const struct samples *s) {
    const float factor = s->factor / (float)s->channels;
    for (int64_t tile = 0; tile < s->count; tile++) {
        vec total = vec_splat(0);
        for (int64_t c = 0; c < s->channels; c += LANES)
            total += vec_abs(vec_load_n(s->x + tile * s->x_step + c, lanes_for(s->channels - c)));
        if (is_quiet(s->sums + tile * s->sums_step, s->columns, vec_sum(total) * factor)) return tile;
    }
    return s->count;
}

const struct magnitude_kernels KERNEL_TABLE(magnitude) = {add_columns, widen_range, first_quiet};
