#include "plugin/kernels/chain.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec_dtype.h"
#include "plugin/kernels/vec_math.h"

#include <math.h>

/* ---- Functions of a vector ---- */

INLINE vec square_root(vec x) {
#if LANES == 16
    return _mm512_sqrt_ps(x);
#elif LANES == 8
    return _mm256_sqrt_ps(x);
#else
#define ROOT_OF_LANE(lane) sqrtf(x[lane])
    return (vec){EACH_LANE(ROOT_OF_LANE)};
#endif
}

/* exp(x / 2) is a normal number wherever exp(x) is neither 0 nor infinite. */
INLINE vec exponential(vec x) {
    vec scale;
    const vec rest = vec_exp_parts(vec_at_most(x * 0.5F, vec_splat(80)), &scale), root = vec_fma(rest, scale, scale);
    return root * root;
}

/* Up to here the parts of pi below have so few bits that their products with a count of half turns are exact. */
#define MOST_REDUCED 8192.F

/* sin(x - turns * pi), where that is within pi / 2 of zero. */
INLINE vec reduced_sine(vec x, vec turns) {
    vec r = vec_fma(turns, vec_splat(-0x1.92p1F), x);
    r = vec_fma(turns, vec_splat(-0x1.fb4p-11F), r);
    r = vec_fma(turns, vec_splat(-0x1.4442d2p-23F), r);
    const vec r2 = r * r;
    vec series = vec_fma(r2, vec_splat(-1.F / 39916800), vec_splat(1.F / 362880));
    series = vec_fma(r2, series, vec_splat(-1.F / 5040));
    series = vec_fma(r2, series, vec_splat(1.F / 120));
    series = vec_fma(r2, series, vec_splat(-1.F / 6));
    return vec_fma(r * r2, series, r);
}

static __attribute__((noinline)) vec redo_large(vec x, vec result, float (*function)(float)) {
    for (int lane = 0; lane < LANES; lane++)
        if (fabsf(x[lane]) > MOST_REDUCED) result[lane] = function(x[lane]);
    return result;
}

enum wave { SINE, COSINE };

INLINE vec wave(vec x, const enum wave kind) {
    const vec shifter = vec_splat(0x1.8p23F), per_pi = vec_splat(0.318309886F); /* rounds to a whole number */
    const vec shifted = kind == COSINE ? vec_fma(x, per_pi, vec_splat(0.5F)) + shifter : vec_fma(x, per_pi, shifter);
    vec result = reduced_sine(x, kind == COSINE ? shifted - shifter - 0.5F : shifted - shifter);
    result = (vec)((uvec)result ^ (uvec)shifted << 31);
    if (__builtin_expect(vec_any(vec_abs(x) > MOST_REDUCED), 0))
        return redo_large(x, result, kind == COSINE ? cosf : sinf);
    return result;
}

/* x + gain * sin(pi * frequency * x)^2. The series interpolates sin(pi r)^2 / r^2 at Chebyshev's points, to 1e-7. From
 * 2^22 half turns on, where f32 keeps no phase, r may be anything, and its square is held to the series' range. */
INLINE vec snake(vec x, vec frequency, vec gain) {
    const vec shifter = vec_splat(0x1.8p23F), r = vec_fma(x, frequency, shifter - vec_fma(x, frequency, shifter));
    const vec r2 = vec_at_most(r * r, vec_splat(0.25F));
    vec series = vec_fma(r2, vec_splat(-3.35610867F), vec_splat(13.0497961F));
    series = vec_fma(r2, series, vec_splat(-30.1014004F));
    series = vec_fma(r2, series, vec_splat(42.7271919F));
    series = vec_fma(r2, series, vec_splat(-32.4696693F));
    series = vec_fma(r2, series, vec_splat(9.86960411F));
    return vec_fma(r2 * gain, series, x);
}

/* Near zero 1 - erfc would cancel, so Taylor's series takes over. */
INLINE vec error_function(vec x) {
    const vec x2 = x * x, far = 1 - vec_erfc(vec_abs(x));
    vec series = vec_fma(x2, vec_splat(-1.F / 1320), vec_splat(1.F / 216));
    series = vec_fma(x2, series, vec_splat(-1.F / 42));
    series = vec_fma(x2, series, vec_splat(1.F / 10));
    series = vec_fma(x2, series, vec_splat(-1.F / 3));
    return vec_select(x2 < 0.25F, vec_fma(x * x2, series, x) * 1.12837917F, vec_select(x < 0, -far, far));
}

INLINE vec apply(const enum vector_op op, vec a, vec b, vec c, vec alpha, vec beta) {
    switch (op) {
    case VECTOR_LINEAR: return vec_fma(a, alpha, beta);
    case VECTOR_CLIP: return vec_at_most(vec_at_least(a, alpha), beta);
    case VECTOR_ABS: return vec_abs(a);
    case VECTOR_SQUARE: return a * a;
    case VECTOR_SQRT: return square_root(a);
    case VECTOR_RSQRT: return 1 / square_root(a);
    case VECTOR_RECIPROCAL: return 1 / a;
    case VECTOR_EXP: return exponential(a);
    case VECTOR_SIN: return wave(a, SINE);
    case VECTOR_COS: return wave(a, COSINE);
    case VECTOR_ERF: return error_function(a);
    case VECTOR_TANH: return vec_tanh(a);
    case VECTOR_SIGMOID: return vec_sigmoid(a);
    case VECTOR_SILU: return a * vec_sigmoid(a);
    case VECTOR_LEAKY_RELU: return vec_leaky_relu(a, alpha);
    case VECTOR_ELU: return vec_elu(a, alpha);
    case VECTOR_GELU: return vec_gelu(a);
    /* (1 + tanh(u)) / 2 = sigmoid(2 u) */
    case VECTOR_GELU_TANH: return a * vec_sigmoid(a * vec_fma(a * a, vec_splat(0.0713548163F), vec_splat(1.59576912F)));
    case VECTOR_ROUND_BF16: return vec_from_bits(DTYPE_BF16, vec_to_bits(DTYPE_BF16, a));
    case VECTOR_ROUND_F16: return vec_from_bits(DTYPE_F16, vec_to_bits(DTYPE_F16, a));
    case VECTOR_ADD: return a + b;
    case VECTOR_SUB: return a - b;
    case VECTOR_MUL: return a * b;
    case VECTOR_DIV: return a / b;
    case VECTOR_MIN: return vec_select(vec_is_nan(b), b, vec_at_most(a, b));
    case VECTOR_MAX: return vec_select(vec_is_nan(b), b, vec_at_least(a, b));
    case VECTOR_PRELU: return vec_leaky_relu(a, b);
    case VECTOR_SNAKE: return snake(a, b, c);
    default: return a;
    }
}

/* ---- Steps ---- */

#define AT(block, i) ((block).data + row * (block).pitch + (i))

/* How far on to prefetch, in whole rows if they are short. A long step leaves few of its loads in flight, and would
 * wait for each that misses. */
INLINE int64_t ahead(struct block block, int64_t columns) {
    enum { AHEAD_FLOATS = 512 };
    return columns > AHEAD_FLOATS ? AHEAD_FLOATS : block.pitch * (AHEAD_FLOATS / (uint32_t)columns);
}

/* The loads of operands that `op` does not use fold away. */
INLINE void run_step(const enum vector_op op, const bool normalized, const struct vector_step *step,
                     const struct block *blocks, int64_t rows, int64_t columns) {
    const struct block to = blocks[step->to], a = blocks[step->from[0]], b = blocks[step->from[1]],
                       c = blocks[step->from[2]];
    const struct block centre = blocks[step->norm[0]], scale = blocks[step->norm[1]], shift = blocks[step->norm[2]];
    const vec alpha = vec_splat(step->alpha), beta = vec_splat(step->beta);
    const int rest = (int)(columns % LANES);
    const int64_t whole = columns - rest;
    const int64_t a_ahead = ahead(a, columns), to_ahead = ahead(to, columns);
#define LOAD(block, i, n) vec_load_n(AT(block, i), n)
#define FIRST(i, n) \
    (normalized ? vec_fma(LOAD(a, i, n) - LOAD(centre, i, n), LOAD(scale, i, n), LOAD(shift, i, n)) : LOAD(a, i, n))
#define COMPUTE(i, n) vec_store_n(AT(to, i), apply(op, FIRST(i, n), LOAD(b, i, n), LOAD(c, i, n), alpha, beta), n)
    for (int64_t row = 0; whole && row < rows; row++)
        for (int64_t i = 0; i < whole; i += LANES) {
            if (op >= VECTOR_FIRST_LONG) {
                __builtin_prefetch(AT(a, i) + a_ahead);
                __builtin_prefetch(AT(to, i) + to_ahead);
            }
            COMPUTE(i, LANES);
        }
    for (int64_t row = 0; rest && row < rows; row++) COMPUTE(whole, rest);
}

static void run_normalized(const struct vector_step *step, const struct block *blocks, int64_t rows, int64_t columns) {
#define NORMALIZED_STEP(op) \
    case op: run_step(op, true, step, blocks, rows, columns); break;
    switch (step->op) {
        EACH_NORMALIZED_OP(NORMALIZED_STEP)
    default: break;
    }
}

static void run_plain(const struct vector_step *step, const struct block *blocks, int64_t rows, int64_t columns) {
#define STEP(op) \
    case op: run_step(op, false, step, blocks, rows, columns); break
    switch (step->op) {
        STEP(VECTOR_COPY);
        STEP(VECTOR_LINEAR);
        STEP(VECTOR_CLIP);
        STEP(VECTOR_ABS);
        STEP(VECTOR_SQUARE);
        STEP(VECTOR_SQRT);
        STEP(VECTOR_RSQRT);
        STEP(VECTOR_RECIPROCAL);
        STEP(VECTOR_EXP);
        STEP(VECTOR_SIN);
        STEP(VECTOR_COS);
        STEP(VECTOR_ERF);
        STEP(VECTOR_TANH);
        STEP(VECTOR_SIGMOID);
        STEP(VECTOR_SILU);
        STEP(VECTOR_LEAKY_RELU);
        STEP(VECTOR_ELU);
        STEP(VECTOR_GELU);
        STEP(VECTOR_GELU_TANH);
        STEP(VECTOR_ROUND_BF16);
        STEP(VECTOR_ROUND_F16);
        STEP(VECTOR_ADD);
        STEP(VECTOR_SUB);
        STEP(VECTOR_MUL);
        STEP(VECTOR_DIV);
        STEP(VECTOR_MIN);
        STEP(VECTOR_MAX);
        STEP(VECTOR_PRELU);
        STEP(VECTOR_SNAKE);
    case VECTOR_OPS: break;
    }
}

static void run_steps(const struct vector_step *steps, int count, const struct block *blocks, int64_t rows,
                      int64_t columns) {
    for (const struct vector_step *step = steps; step < steps + count; step++)
        (step->normalized ? run_normalized : run_plain)(step, blocks, rows, columns);
}

static void spread(struct block to, struct block from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) {
        const vec value = vec_splat(*AT(from, 0));
        for (int64_t i = 0; i < columns; i += LANES) vec_store_n(AT(to, i), value, lanes_for(columns - i));
    }
}

/* ---- Sums ----
 * A short run is summed in f32 as differences from one of its values, which are small however large the mean is. The
 * totals are f64, in which sum(x^2) - sum(x)^2 / n keeps more digits than f32 data has. */

enum { RUN = 64 }; /* terms in a lane */

INLINE vec finite_or_zero(vec x) {
    return vec_select(vec_abs(x) < INFINITY, x, vec_splat(0));
}

/* Adds a run of `count` terms in each of the first n lanes to the totals. */
INLINE void add_run(vec origin, vec sum, vec square, int64_t count, int n, double *sums, double *squares) {
    const dvec o = __builtin_convertvector(origin, dvec), s = __builtin_convertvector(sum, dvec);
    const dvec total = o * (double)count + s, total_square = (total + s) * o + __builtin_convertvector(square, dvec);
    for (int lane = 0; lane < n; lane++) sums[lane] += total[lane];
    for (int lane = 0; lane < n; lane++) squares[lane] += total_square[lane];
}

/* Sums `count` vectors of n lanes that lie `stride` apart, in chains enough to hide an addition's latency. */
INLINE void sum_vectors(const float *x, int64_t stride, int64_t count, int n, double *sums, double *squares) {
    enum { CHAINS = 4 };
    for (; count > 0; count -= RUN, x += RUN * stride) {
        const int64_t terms = min64(count, RUN);
        const vec origin = finite_or_zero(vec_load_n(x, n));
        vec sum[CHAINS] = {0}, square[CHAINS] = {0};
        for (int64_t i = 0; i < terms; i += CHAINS) {
            UNROLL
            for (int k = 0; k < CHAINS; k++) {
                if (i + k >= terms) continue;
                const vec difference = vec_load_n(x + (i + k) * stride, n) - origin;
                sum[k] += difference;
                square[k] = vec_fma(difference, difference, square[k]);
            }
        }
        add_run(origin, sum[0] + sum[1] + (sum[2] + sum[3]), square[0] + square[1] + (square[2] + square[3]), terms, n,
                sums, squares);
        if (count <= RUN) break;
    }
}

static void sum_columns(struct block x, int64_t rows, int64_t columns, double *restrict sums,
                        double *restrict squares) {
    for (int64_t row = 0; row < rows; row += RUN) {
        const int64_t count = min64(rows - row, RUN);
        int64_t i = 0;
        for (; i + LANES <= columns; i += LANES) sum_vectors(AT(x, i), x.pitch, count, LANES, sums + i, squares + i);
        if (i < columns) sum_vectors(AT(x, i), x.pitch, count, (int)(columns - i), sums + i, squares + i);
    }
}

/* The smallest of three, since differences from an outlier would all be large. */
INLINE float choose_origin(const float *run, int64_t count) {
    float origin = fabsf(run[count / 2]) < fabsf(run[0]) ? run[count / 2] : run[0];
    origin = fabsf(run[count - 1]) < fabsf(origin) ? run[count - 1] : origin;
    return isfinite(origin) ? origin : 0;
}

static void sum_rows(struct block x, int64_t rows, int64_t columns, double *sums, double *squares) {
    enum { CHAINS = 2, RUN_FLOATS = RUN * LANES };
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t first = 0; first < columns; first += RUN_FLOATS) {
            const int64_t count = min64(columns - first, RUN_FLOATS);
            const float *run = AT(x, first), origin = choose_origin(run, count);
            vec sum[CHAINS] = {0}, square[CHAINS] = {0};
            for (int64_t i = 0; i < count; i += CHAINS * LANES) {
                UNROLL
                for (int k = 0; k < CHAINS; k++) {
                    const int n = lanes_for(count - i - k * LANES);
                    if (n == 0) continue;
                    const vec difference =
                        (vec)((ivec)(vec_load_n(run + i + k * LANES, n) - origin) & (vec_lane_numbers() < n));
                    sum[k] += difference;
                    square[k] = vec_fma(difference, difference, square[k]);
                }
            }
            const double differences = vec_sum(sum[0] + sum[1]), total = origin * (double)count + differences;
            sums[row] += total;
            squares[row] += (total + differences) * origin + vec_sum(square[0] + square[1]);
        }
    }
}

static void weigh(struct block to, const struct taps *given, int64_t rows, int64_t columns) {
    const struct taps taps = *given;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = 0; i < columns; i += LANES) {
            const int n = lanes_for(columns - i);
            const float *from = AT(taps.block, i);
            vec sum = vec_load_n(from, n) * taps.first;
            for (int64_t tap = 1; tap < taps.count; tap++)
                sum = vec_fma(vec_load_n(from + tap * taps.stride, n), vec_splat(taps.rest), sum);
            vec_store_n(AT(to, i), taps.divisor == 1 ? sum : sum / taps.divisor, n);
        }
    }
}

const struct chain_kernels KERNEL_TABLE(chain) = {run_steps, spread, sum_columns, sum_rows, weigh};
