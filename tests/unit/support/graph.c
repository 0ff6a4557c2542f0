#include "tests/unit/support/graph.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define IS(word) (strcmp(name, word) == 0)

struct cell {
    int lane;
    int64_t number, at[TENON_MAX_RANK];
};

static bool next_cell(const struct value *v, struct cell *cell) {
    if (++cell->number >= v->count) cell->number = 0, cell->lane++;
    for (int64_t d = v->ndim - 1, rest = cell->number; d >= 0 && v->count; rest /= v->shape[d--])
        cell->at[d] = rest % v->shape[d];
    return cell->lane < 2 && v->count > 0;
}
#define EACH_CELL(v, c) for (struct cell c = {.number = -1}; next_cell(v, &(c));)

/* The cell of v under an index of `ndim` dimensions, with broadcasting. */
static double *cell_of(const struct value *v, const struct cell *cell, int ndim) {
    int64_t number = 0;
    for (int d = 0; d < v->ndim; d++)
        number = number * v->shape[d] + (v->shape[d] > 1 ? cell->at[d + ndim - v->ndim] : 0);
    return &v->cells[cell->lane][number];
}

__attribute__((format(printf, 2, 3))) static void append(struct program *p, const char *format, ...) {
    const size_t used = strlen(p->text);
    va_list values;
    va_start(values, format);
    if ((size_t)vsnprintf(p->text + used, sizeof p->text - used, format, values) >= sizeof p->text - used) abort();
    va_end(values);
}

/* Starts its statement. */
static struct value *value_new(struct program *p, int ndim, const int64_t *shape) {
    if (p->value_count == MAX_PROGRAM_VALUES) abort();
    struct value *v = &p->values[p->value_count];
    *v = (struct value){.ndim = ndim, .count = 1};
    snprintf(v->name, sizeof v->name, "v%hd", (short)p->value_count++);
    for (int d = 0; d < ndim; d++) v->count *= v->shape[d] = shape[d];
    v->cells[0] = doubles_new(2 * v->count);
    v->cells[1] = v->cells[0] + v->count;
    append(p, "\n%s = ", v->name);
    return v;
}

static struct value *resized(struct program *p, const struct value *x, int axis, int64_t size) {
    struct value like = *x;
    like.shape[axis] = size;
    return value_new(p, like.ndim, like.shape);
}

/* Adds errors relative to each cell, and to `floor`. */
static struct value *rounded(struct value *v, double floor) {
    for (int64_t i = 0; i < v->count; i++)
        if (isfinite(v->cells[1][i]))
            v->cells[1][i] += (fabs(v->cells[1][i]) + floor) * (i * 7 % 5 < 2 ? 1e-7 : -1e-7) * (1.5 + random_real());
    return v;
}

static struct value *argument(struct program *p, bool weight, int ndim, const int64_t *shape, double offset,
                              double scale, double poison) {
    struct value *v = value_new(p, ndim, shape);
    const int index = weight ? p->weight_count++ : p->input_count++;
    if (2 * index >= MAX_TEST_ARGS) abort();
    const DLDataType dtype = p->awkward && one_in(8) ? (one_in(2) ? BF16 : F16) : F32;
    struct tensor *tensor = tensor_new(dtype, ndim, shape, p->awkward ? random_strided() : ROW_MAJOR);
    for (int64_t i = 0; i < v->count; i++) tensor_set(tensor, i, offset + scale * random_real());
    if (poison != 0 && v->count) tensor_set(tensor, random_int(0, v->count - 1), poison);
    if (weight && !(p->awkward && one_in(4))) tensor->flags = TENON_ARG_CONSTANT;
    EACH_CELL (v, c) v->cells[c.lane][c.number] = tensor_get(tensor, c.number);
    p->call.inputs[2 * index + weight] = tensor;
    append(p, "%s(%d)", weight ? "weight" : "input", index);
    return v;
}

struct value *program_input(struct program *p, int ndim, const int64_t *shape, double offset, double poison) {
    return argument(p, false, ndim, shape, offset, 1, poison);
}

struct value *program_weight(struct program *p, int ndim, const int64_t *shape, double offset, double scale) {
    return argument(p, true, ndim, shape, offset, scale, 0);
}

/* ---- Elementwise ---- */

static double clip(double x, double least, double most) {
    return isnan(x) ? x : fmin(fmax(x, least), most);
}

static double unary(const char *name, double x) {
    if (IS("relu")) return clip(x, 0, INFINITY);
    if (IS("leaky_relu")) return x < 0 ? 0.01 * x : x;
    if (IS("clip")) return clip(x, 0, 0.75);
    if (IS("square")) return x * x;
    if (IS("sqrt")) return sqrt(x);
    if (IS("rsqrt")) return 1 / sqrt(x);
    if (IS("reciprocal")) return 1 / x;
    if (IS("neg")) return -x;
    if (IS("abs")) return fabs(x);
    if (IS("exp")) return exp(x);
    if (IS("sin")) return sin(x);
    if (IS("cos")) return cos(x);
    if (IS("erf")) return erf(x);
    if (IS("tanh")) return tanh(x);
    if (IS("sigmoid")) return 1 / (1 + exp(-x));
    if (IS("silu")) return x / (1 + exp(-x));
    if (IS("elu")) return x > 0 ? x : expm1(x);
    if (IS("gelu")) return x * erfc(-x / sqrt(2)) / 2;
    if (IS("hard_sigmoid")) return clip(0.2 * x + 0.5, 0, 1);
    if (IS("hard_swish")) return x * clip(x / 6 + 0.5, 0, 1);
    abort();
}

struct value *op_unary(struct program *p, const char *name, struct value *x) {
    struct value *y = value_new(p, x->ndim, x->shape);
    append(p, "%s(%s%s)", name, x->name, IS("clip") ? ", min=0, max=0.75" : "");
    EACH_CELL (y, c) y->cells[c.lane][c.number] = unary(name, x->cells[c.lane][c.number]);
    return rounded(y, IS("gelu") || IS("sin") || IS("cos") ? 0.5 : 0);
}

static double binary(const char *name, double a, double b) {
    if (IS("add")) return a + b;
    if (IS("sub")) return a - b;
    if (IS("mul")) return a * b;
    if (IS("div")) return a / b;
    if (IS("pow")) return pow(a, b);
    if (IS("prelu")) return a < 0 ? a * b : a;
    if (isnan(a) || isnan(b)) return NAN;
    return IS("min") ? fmin(a, b) : fmax(a, b);
}

struct value *op_binary(struct program *p, const char *name, struct value *a, struct value *b) {
    const struct value *lower = a->ndim < b->ndim ? a : b;
    struct value like = a->ndim < b->ndim ? *b : *a;
    for (int d = 0; d < lower->ndim; d++)
        if (lower->shape[d] != 1) like.shape[d + like.ndim - lower->ndim] = lower->shape[d];
    struct value *y = value_new(p, like.ndim, like.shape);
    append(p, "%s(%s, %s)", name, a->name, b->name);
    EACH_CELL (y, c) y->cells[c.lane][c.number] = binary(name, *cell_of(a, &c, y->ndim), *cell_of(b, &c, y->ndim));
    return rounded(y, 0);
}

struct value *op_number(struct program *p, double number) {
    struct value *v = value_new(p, 0, NULL);
    append(p, "identity(%.17g)", number);
    v->cells[0][0] = v->cells[1][0] = number;
    return v;
}

/* ---- Windows ---- */

static int64_t count_taps(const struct value *x, struct window w) {
    return (int64_t)pow((double)w.kernel, x->ndim - 2);
}

/* Moves an output's index to the input that a tap reads. False if that is padding. */
static bool follow_tap(const struct value *x, struct window w, bool transposed, int64_t tap, struct cell *c) {
    for (int d = x->ndim - 1; d >= 2; d--, tap /= w.kernel) {
        const int64_t reach = tap % w.kernel * w.dilation - w.pad;
        if (transposed && (c->at[d] - reach) % w.stride != 0) return false;
        c->at[d] = transposed ? (c->at[d] - reach) / w.stride : c->at[d] * w.stride + reach;
        if (c->at[d] < 0 || c->at[d] >= x->shape[d]) return false;
    }
    return true;
}

static struct value *windowed(struct program *p, const struct value *x, int64_t channels, struct window w,
                              bool transposed) {
    struct value like = *x;
    const int64_t growth = (w.kernel - 1) * w.dilation - w.pad - w.pad_end;
    like.shape[1] = channels;
    for (int d = 2; d < x->ndim; d++)
        like.shape[d] =
            transposed ? (x->shape[d] - 1) * w.stride + 1 + growth : (x->shape[d] - 1 - growth) / w.stride + 1;
    return value_new(p, like.ndim, like.shape);
}

static void append_window(struct program *p, struct window w) {
    append(p, "stride=%d, padding=%d, padding_end=%d)", (int)w.stride, (int)w.pad, (int)w.pad_end);
}

struct value *op_conv(struct program *p, struct value *x, struct value **given, int64_t channels, int64_t groups,
                      struct window w, bool transposed) {
    const int64_t in = x->shape[1] / groups, out = channels / groups, taps = count_taps(x, w);
    const int64_t shape[] = {transposed ? x->shape[1] : channels, transposed ? out : in, w.kernel, w.kernel, w.kernel};
    struct value *weight =
        given && *given ? *given : program_weight(p, x->ndim, shape, 0, 1.7 / sqrt((double)(in * taps)));
    struct value *bias = one_in(4) ? NULL : program_weight(p, 1, &channels, 0, 1),
                 *y = windowed(p, x, channels, w, transposed);
    if (given) *given = weight;
    append(p, "conv%s(%s, %s, %s, groups=%d, dilation=%d, ", transposed ? "_transpose" : "", x->name, weight->name,
           bias ? bias->name : "_", (int)groups, (int)w.dilation);
    append_window(p, w);
    const int64_t plane = x->count ? x->count / x->shape[0] / x->shape[1] : 0;
    EACH_CELL (y, c) {
        const int64_t o = c.at[1], first = o / out * in;
        double sum = bias ? bias->cells[c.lane][o] : 0;
        for (int64_t tap = 0; tap < taps; tap++) {
            struct cell from = c;
            from.at[1] = first;
            if (!follow_tap(x, w, transposed, tap, &from)) continue;
            const double *pixel = cell_of(x, &from, x->ndim);
            for (int64_t i = 0; i < in; i++)
                sum += pixel[i * plane] *
                       weight->cells[c.lane][(transposed ? (first + i) * out + o % out : o * in + i) * taps + tap];
        }
        y->cells[c.lane][c.number] = sum;
    }
    return rounded(y, 3 * fmax(max_abs(y->cells[0], y->count), max_abs(x->cells[0], x->count)));
}

struct value *op_pool(struct program *p, struct value *x, struct window w, bool average, bool count_pad) {
    struct value *y = windowed(p, x, x->shape[1], w, false);
    append(p, "%s_pool(%s, kernel=%d, %s", average ? "avg" : "max", x->name, (int)w.kernel,
           average && !count_pad ? "count_include_pad=0, " : "");
    append_window(p, w);
    EACH_CELL (y, c) {
        double result = average ? 0 : -INFINITY, cells = 0;
        for (int64_t tap = 0; tap < count_taps(x, w); tap++) {
            struct cell from = c;
            const bool inside = follow_tap(x, w, false, tap, &from);
            if (inside) result = binary(average ? "add" : "max", result, *cell_of(x, &from, x->ndim));
            cells += inside || count_pad;
        }
        y->cells[c.lane][c.number] = average ? result / cells : result;
    }
    return rounded(y, max_abs(x->cells[0], x->count));
}

/* ---- Sums and norms ---- */

struct value *op_reduce(struct program *p, const char *name, struct value *x, unsigned axes) {
    struct value like = *x;
    double terms = 1;
    for (int d = 0; d < x->ndim; d++)
        if (axes >> d & 1) terms *= (double)x->shape[d], like.shape[d] = 1;
    struct value *y = value_new(p, like.ndim, like.shape), mean = *y;
    append(p, "%s(%s, axes=[", name, x->name);
    for (int d = 0; d < x->ndim; d++)
        if (axes >> d & 1) append(p, "%d%s", one_in(2) ? d : d - x->ndim, axes >> d > 1 ? ", " : "");
    append(p, "])");
    mean.cells[0] = doubles_new(y->count), mean.cells[1] = doubles_new(y->count);
    if (IS("variance"))
        EACH_CELL (x, c) *cell_of(&mean, &c, x->ndim) += x->cells[c.lane][c.number] / terms;
    const bool squares = IS("variance") || IS("l2_norm");
    EACH_CELL (x, c)
        *cell_of(y, &c, x->ndim) += pow(x->cells[c.lane][c.number] - *cell_of(&mean, &c, x->ndim), squares ? 2 : 1);
    EACH_CELL (y, c) {
        double *cell = &y->cells[c.lane][c.number];
        *cell = IS("sum") ? *cell : IS("l2_norm") ? sqrt(*cell) : *cell / terms;
    }
    return rounded(y, squares ? 0 : max_abs(x->cells[0], x->count) * (IS("sum") ? sqrt(terms) : 0.5));
}

struct value *op_group_norm(struct program *p, struct value *x, int64_t groups, bool affine) {
    struct value *scale = affine ? program_weight(p, 1, &x->shape[1], 1, 0.5) : NULL;
    struct value *bias = affine ? program_weight(p, 1, &x->shape[1], 0, 1) : NULL, *y = value_new(p, x->ndim, x->shape);
    append(p, "%s_norm(%s, %s, %s", groups ? "group" : "instance", x->name, affine ? scale->name : "_",
           affine ? bias->name : "_");
    if (groups) append(p, ", groups=%d", (int)groups);
    append(p, ")");
    const int64_t size = x->count ? x->count / x->shape[0] / (groups ? groups : x->shape[1]) : 1;
    double mean = 0, variance = 0;
    EACH_CELL (y, c) {
        const double *from = &x->cells[c.lane][c.number];
        if (c.number % size == 0) {
            mean = variance = 0;
            for (int64_t i = 0; i < size; i++) mean += from[i] / (double)size;
            for (int64_t i = 0; i < size; i++) variance += pow(from[i] - mean, 2) / (double)size;
            mean *= 1 + c.lane * 1e-7;
        }
        const double standard = (*from - mean) / sqrt(variance + 1e-5);
        y->cells[c.lane][c.number] = affine ? standard * scale->cells[0][c.at[1]] + bias->cells[0][c.at[1]] : standard;
    }
    return rounded(y, 1);
}

struct value *op_batch_norm(struct program *p, struct value *x) {
    struct value *of[4]; /* scale, bias, mean and variance */
    for (int i = 0; i < 4; i++) of[i] = program_weight(p, 1, &x->shape[1], i % 3 == 0, 0.5);
    struct value *y = value_new(p, x->ndim, x->shape);
    append(p, "batch_norm(%s, %s, %s, %s, %s, epsilon=0.001)", x->name, of[0]->name, of[1]->name, of[2]->name,
           of[3]->name);
    EACH_CELL (y, c) {
        const int64_t i = c.at[1];
        const double standard = (x->cells[c.lane][c.number] - of[2]->cells[0][i]) / sqrt(of[3]->cells[0][i] + 0.001);
        y->cells[c.lane][c.number] = standard * of[0]->cells[0][i] + of[1]->cells[0][i];
    }
    return rounded(y, 1);
}

/* ---- Layout ---- */

struct value *op_reshape(struct program *p, struct value *x, int ndim, const int64_t *shape) {
    struct value *y = value_new(p, ndim, shape);
    const int64_t spare = y->count ? random_int(0, ndim) : ndim;
    append(p, "reshape(%s, shape=[", x->name);
    for (int d = 0; d < ndim; d++) append(p, "%s%d", d ? ", " : "", d == spare ? -1 : (int)shape[d]);
    append(p, "])");
    memcpy(y->cells, x->cells, sizeof y->cells);
    return y;
}

struct value *op_swap_axes(struct program *p, struct value *x, int a, int b) {
    struct value like = *x;
    like.shape[a] = x->shape[b], like.shape[b] = x->shape[a];
    struct value *y = value_new(p, like.ndim, like.shape);
    append(p, "transpose(%s, perm=[", x->name);
    for (int d = 0; d < x->ndim; d++) append(p, "%s%d", d ? "," : "", d == a ? b : d == b ? a : d);
    append(p, "])");
    EACH_CELL (y, c) {
        struct cell from = c;
        from.at[a] = c.at[b], from.at[b] = c.at[a];
        y->cells[c.lane][c.number] = *cell_of(x, &from, x->ndim);
    }
    return y;
}

struct value *op_slice(struct program *p, struct value *x, int axis, int64_t start, int64_t step, int64_t count) {
    struct value *y = resized(p, x, axis, count);
    const int64_t end = start + step * count;
    append(p, "slice(%s, starts=%d, ends=%g, axes=%d, steps=%d)", x->name, (int)start, end < 0 ? -1e30 : (double)end,
           axis, (int)step);
    EACH_CELL (y, c) {
        struct cell from = c;
        from.at[axis] = start + step * c.at[axis];
        y->cells[c.lane][c.number] = *cell_of(x, &from, x->ndim);
    }
    return y;
}

struct value *op_concat(struct program *p, struct value *a, struct value *b, int axis) {
    struct value *y = resized(p, a, axis, a->shape[axis] + b->shape[axis]);
    append(p, "concat(%s, %s, axis=%d)", a->name, b->name, axis);
    EACH_CELL (y, c) {
        struct cell from = c;
        const bool second = c.at[axis] >= a->shape[axis];
        from.at[axis] -= second * a->shape[axis];
        y->cells[c.lane][c.number] = *cell_of(second ? b : a, &from, y->ndim);
    }
    return y;
}

/* The cell that padding at `at` repeats, of those that a crop leaves; -1 for a constant. */
static int64_t padded_cell(const char *name, int64_t at, int64_t first, int64_t last) {
    while (at < first || at > last) {
        if (IS("constant")) return -1;
        if (IS("circular")) at += at < first ? last + 1 - first : first - last - 1;
        else if (IS("reflect") && last > first) at = 2 * (at < first ? first : last) - at;
        else at = at < first ? first : last;
    }
    return at;
}

struct value *op_pad(struct program *p, struct value *x, const char *mode, int first_axis, int64_t before,
                     int64_t after) {
    struct value like = *x;
    for (int d = first_axis; d < x->ndim; d++) like.shape[d] += before + after;
    struct value *y = value_new(p, like.ndim, like.shape);
    const double constant = one_in(4) ? 0.5 : 0;
    append(p, "pad(%s, mode=%s, value=%g, pads=[", x->name, mode, constant);
    for (int i = 0; i < 2 * x->ndim; i++)
        append(p, "%s%d", i ? "," : "", (int)(i % x->ndim < first_axis ? 0 : i < x->ndim ? before : after));
    append(p, "])");
    EACH_CELL (y, c) {
        struct cell from = c;
        bool inside = true;
        for (int d = first_axis; d < x->ndim; d++) {
            from.at[d] = padded_cell(mode, c.at[d] - before, before < 0 ? -before : 0,
                                     x->shape[d] - 1 + (after < 0 ? after : 0));
            inside &= from.at[d] >= 0;
        }
        y->cells[c.lane][c.number] = inside ? *cell_of(x, &from, x->ndim) : constant;
    }
    return y;
}

static double interpolate(const struct value *x, struct cell c, int d, double scale, bool linear) {
    if (d == x->ndim) return *cell_of(x, &c, x->ndim);
    const double position = fmax(linear ? ((double)c.at[d] + 0.5) / scale - 0.5 : (double)c.at[d] / scale, 0);
    c.at[d] = (int64_t)position;
    const double first = interpolate(x, c, d + 1, scale, linear), fraction = position - floor(position);
    if (!linear || ++c.at[d] == x->shape[d]) return first;
    return first * (1 - fraction) + interpolate(x, c, d + 1, scale, linear) * fraction;
}

struct value *op_resize(struct program *p, struct value *x, double scale, bool linear) {
    struct value like = *x;
    for (int d = 2; d < x->ndim; d++) like.shape[d] = (int64_t)((double)x->shape[d] * scale);
    struct value *y = value_new(p, like.ndim, like.shape);
    append(p, "resize(%s, %sscales=[1, 1", x->name, linear ? "mode=linear, coordinates=half_pixel, " : "");
    for (int d = 2; d < x->ndim; d++) append(p, ", %g", scale);
    append(p, "])");
    EACH_CELL (y, c) y->cells[c.lane][c.number] = interpolate(x, c, 2, scale, linear);
    return rounded(y, linear * max_abs(x->cells[0], x->count) * (double)x->shape[x->ndim - 1]);
}

/* ---- Running it ---- */

static bool runs_right(struct program *p, int count, struct value *const *outputs, bool fuse) {
    struct test_call *call = &p->call;
    static const int64_t switches[] = {0, 1};
    call->attrs[1] = INT_LIST("fuse", 1, &switches[fuse]);
    call->log_lines = 0;
    if (!call_succeeds(call)) return false;
    for (int i = 0; i < count; i++) {
        const struct value *y = outputs[i];
        double drift = 0;
        for (int64_t cell = 0; cell < y->count; cell++)
            drift = fmax(drift, fabs(y->cells[1][cell] - y->cells[0][cell]));
        if (tensor_matches(call->outputs[i], y->cells[0], 1e-5 * max_abs(y->cells[0], y->count) + 50 * drift + 1e-30))
            continue;
        printf("    in %s, with fuse=%d\n", y->name, fuse);
        return false;
    }
    return true;
}

bool program_is_right(struct program *p, int count, struct value *const *outputs) {
    struct test_call *call = &p->call;
    append(p, "\noutput(");
    for (int i = 0; i < count; i++) {
        append(p, "%s%s", outputs[i]->name, i + 1 < count ? ", " : ")\n");
        call->outputs[i] = tensor_new(p->awkward && one_in(8) ? BF16 : F32, outputs[i]->ndim, outputs[i]->shape,
                                      p->awkward ? random_strided() : CHANNELS_LAST);
    }
    call->op = "graph";
    call->attrs[0] = STRING("program", p->text);
    bool right = runs_right(p, count, outputs, false) && runs_right(p, count, outputs, true);
    double *serial[MAX_PROGRAM_OUTPUTS];
    for (int i = 0; i < count; i++) serial[i] = tensor_values(call->outputs[i]);
    call->threads = (int)random_int(2, 9);
    call->order = one_in(4) ? ORDER_THREADS : ORDER_REVERSED;
    right = right && runs_right(p, count, outputs, true);
    for (int i = 0; right && i < count; i++) right = tensor_matches(call->outputs[i], serial[i], 0);
    if (!right)
        printf("    on %d threads, with %d inputs of %lld cells:%s", call->threads, p->input_count,
               (long long)p->values[0].count, p->text);
    return right;
}
