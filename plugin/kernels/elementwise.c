#include "plugin/kernels/elementwise.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec_math.h"

INLINE void add_run(float *to, const float *from, int64_t whole, int rest, const bool integer) {
    for (int64_t i = 0; i < whole; i += LANES)
        vec_store(to + i, vec_add_as(integer, vec_load(to + i), vec_load(from + i)));
    if (rest)
        vec_store_n(to + whole, vec_add_as(integer, vec_load_n(to + whole, rest), vec_load_n(from + whole, rest)),
                    rest);
}

INLINE void add_runs_as(const struct runs *given, const bool integer) {
    const struct runs r = *given; /* a copy that the stores cannot alias */
    const int rest = (int)(r.length % LANES);
    for (int64_t i = 0; i < r.counts[0]; i++) {
        for (int64_t j = 0; j < r.counts[1]; j++) {
            for (int64_t k = 0; k < r.counts[2]; k++) {
                float *to = r.to + i * r.to_strides[0] + j * r.to_strides[1] + k * r.to_strides[2];
                const float *from = r.from + i * r.from_strides[0] + j * r.from_strides[1] + k * r.from_strides[2];
                for (int64_t l = 0; l < r.counts[3]; l++)
                    add_run(to + l * r.to_strides[3], from + l * r.from_strides[3], r.length - rest, rest, integer);
            }
        }
    }
}

static void add_runs(const struct runs *runs) {
    if (runs->integer) add_runs_as(runs, true);
    else add_runs_as(runs, false);
}

static void rescale(const struct rescale *given) {
    const struct rescale r = *given;
    for (int64_t row = 0; row < r.rows; row++) {
        float *values = r.values + row * r.length;
        for (int64_t i = 0; i < r.length; i += LANES) {
            const int n = lanes_for(r.length - i);
            vec v = vec_load_n(values + i, n);
            if (r.offsets) v = (vec)((uvec)v - (uvec)vec_load_n(r.offsets + i, n));
            if (r.scales)
                v = __builtin_convertvector((ivec)v, vec) *
                        (r.by_row ? vec_splat(r.scales[row]) : vec_load_n(r.scales + i, n)) +
                    (r.by_row ? vec_splat(r.biases[row]) : vec_load_n(r.biases + i, n));
            vec_store_n(values + i, v, n);
        }
    }
}

static void make_unsigned(float *words, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        const int n = lanes_for(count - i);
        vec_store_n(words + i, (vec)((uvec)vec_load_n(words + i, n) ^ 0x80808080U), n);
    }
}

static float total(const float *values, int64_t count) {
    enum { AHEAD = 1024 };
    const int64_t whole = count - count % (2 * LANES);
    vec sums[2] = {vec_load_n(values + whole, lanes_for(count - whole)),
                   vec_load_n(values + whole + LANES, lanes_for(count - whole - LANES))};
    for (int64_t i = 0; i < whole; i += 2 * LANES) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            __builtin_prefetch(values + i + half * LANES + AHEAD);
            sums[half] += vec_load(values + i + half * LANES);
        }
    }
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[0][lane] + sums[1][lane];
    return sum;
}

static void fill(float *to, int64_t count, const float *pattern, int64_t period) {
    if (period == 1) {
        const vec value = vec_splat(*pattern);
        for (int64_t i = 0; i < count; i += LANES) vec_store_n(to + i, value, lanes_for(count - i));
        return;
    }
    memcpy(to, pattern, min64(period, count) * sizeof(float));
    for (int64_t done = period; done < count; done *= 2)
        memcpy(to + done, to, min64(done, count - done) * sizeof(float));
}

INLINE vec apply(vec x, const enum activation_kind kind, vec alpha) {
    switch (kind) {
    case ACTIVATION_RELU: return vec_at_least(x, vec_splat(0));
    case ACTIVATION_LEAKY_RELU: return vec_leaky_relu(x, alpha);
    case ACTIVATION_BOUNDED_RELU: return vec_at_most(vec_at_least(x, vec_splat(0)), alpha);
    case ACTIVATION_SIGMOID: return vec_sigmoid(x);
    case ACTIVATION_TANH: return vec_tanh(x);
    case ACTIVATION_GELU: return vec_gelu(x);
    case ACTIVATION_ELU: return vec_elu(x, alpha);
    case ACTIVATION_SILU: return x * vec_sigmoid(x);
    default: return x;
    }
}

enum extra { PLAIN, WITH_ADDEND, WITH_PEAKS, ONLY_PEAKS };

/* Returns the largest magnitude in each lane, if that is wanted. */
INLINE ivec activate_row(const struct rows *r, int64_t row, const enum activation_kind kind, const enum extra extra) {
    const float *from = r->from + row * r->from_row,
                *addend = extra == WITH_ADDEND ? r->addend + row * r->addend_row : NULL;
    float *to = extra == ONLY_PEAKS ? NULL : r->to + row * r->to_row;
    const vec alpha = vec_splat(r->activation.alpha);
    ivec peak = {0};
    int64_t i = 0;
    for (; i + LANES <= r->length; i += LANES) {
        const vec x = vec_load(from + i), y = apply(extra == WITH_ADDEND ? x + vec_load(addend + i) : x, kind, alpha);
        if (extra != ONLY_PEAKS) vec_store_far(to + i, y);
        peak = ivec_max(peak, (ivec)vec_abs(y));
    }
    if (i == r->length) return peak;
    const int n = (int)(r->length - i);
    const vec x = vec_load_n(from + i, n),
              y = apply(extra == WITH_ADDEND ? x + vec_load_n(addend + i, n) : x, kind, alpha);
    if (extra != ONLY_PEAKS) vec_store_n(to + i, y, n);
    return ivec_max(peak, (ivec)vec_abs(y) & (vec_lane_numbers() < n));
}

INLINE void activate_rows(const struct rows *given, const enum activation_kind kind, const enum extra extra) {
    const struct rows r = *given; /* a copy that the stores cannot alias */
    if (extra < WITH_PEAKS) {
        for (int64_t row = 0; row < r.count; row++) activate_row(&r, row, kind, extra);
        return;
    }
    /* Four rows share the shuffles that find their largest lanes. */
    int64_t row = 0;
    for (; row + 4 <= r.count; row += 4) {
        ivec four[4];
        UNROLL
        for (int i = 0; i < 4; i++) four[i] = activate_row(&r, row + i, kind, extra);
        const ivec peaks = ivec_max_of_each(four);
        memcpy(r.peaks + row, &peaks, 4 * sizeof(int32_t));
    }
    for (; row < r.count; row++) {
        const ivec one = activate_row(&r, row, kind, extra);
        r.peaks[row] = ivec_max_of_each((const ivec[]){one, one, one, one})[0];
    }
}

static void activate(const struct rows *rows) {
    const enum activation_kind wanted = rows->activation.kind;
    const bool is_fused = wanted <= ACTIVATION_LEAKY_RELU; /* the others take far longer than a second pass */
    if (rows->to) {
        UNROLL
        for (enum activation_kind kind = ACTIVATION_NONE; kind <= ACTIVATION_SILU; kind++) {
            if (kind != wanted) continue;
            if (rows->addend) activate_rows(rows, kind, WITH_ADDEND);
            else if (rows->peaks && kind <= ACTIVATION_LEAKY_RELU) activate_rows(rows, kind, WITH_PEAKS);
            else activate_rows(rows, kind, PLAIN);
        }
    }
    if (!rows->peaks || (rows->to && is_fused)) return;
    struct rows results = *rows;
    if (rows->to) results.from = rows->to, results.from_row = rows->to_row;
    activate_rows(&results, ACTIVATION_NONE, ONLY_PEAKS);
}

static bool all_finite(const float *values, int64_t length, int64_t runs, int64_t stride) {
    /* 0 * x is +0 or -0 unless x is not finite. Each OR takes two cycles, so two chains keep up with the loads. */
    ivec bits[2] = {{0}, {0}};
    for (int64_t run = 0; run < runs; run++) {
        const float *from = values + run * stride;
        int64_t i = 0;
        for (; i + 2 * LANES <= length; i += 2 * LANES) {
            bits[0] |= (ivec)(vec_load(from + i) * 0);
            bits[1] |= (ivec)(vec_load(from + i + LANES) * 0);
        }
        for (; i < length; i += LANES) bits[0] |= (ivec)(vec_load_n(from + i, lanes_for(length - i)) * 0);
    }
    return !vec_any(((bits[0] | bits[1]) & INT32_MAX) != 0);
}

const struct elementwise_kernels KERNEL_TABLE(elementwise) = {add_runs, rescale,  make_unsigned, total,
                                                              fill,     activate, all_finite};
