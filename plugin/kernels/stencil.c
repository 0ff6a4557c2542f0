/* Along W, let `unit` be the least common multiple of the two steps. Cells and taps that are each a unit apart slide
 * over the same pixels, so they go together and each pixel is loaded once: cells by residue, and taps by fold. */
#include "plugin/kernels/stencil.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec.h"

enum { CELLS = REGISTERS == 32 ? 14 : 10, TAPS = 8, SLIDING_TAPS = 4 };

/* A line of one residue's cells. Its pointers are at the first taps of D and H that read no padding, and distances
 * along W count floats. */
struct line {
    const float *x, *weights, *bias;
    float *y;
    int64_t channels, cells;
    int64_t taps[2], x_steps[2], weight_steps[2];
    int64_t first, length, reach; /* of the first cell's input, of the line's pixels, and of the taps */
    int64_t unit, y_step;
    int64_t folds, fold_taps, longer; /* The first `longer` folds have one more tap. */
    int64_t fold_step, fold_weight_step, weight_step;
    float least, most;
};

/* The constants of one compiled loop. */
struct variant {
    int cells;
    bool clips; /* Some taps read padding. */
    int lanes;
    bool three; /* W has one fold of three taps, for which finding the runs would take as long as they do. */
};

INLINE void add_taps(const struct line *l, const float *x, int64_t at, const float *weight, vec *sums, const int taps,
                     const struct variant v) {
    const int64_t unit = l->unit, length = l->length;
    vec weights[SLIDING_TAPS];
    UNROLL
    for (int t = 0; t < taps; t++) weights[t] = vec_load_n(weight + t * l->weight_step, v.lanes);
    UNROLL
    for (int i = 0; i < v.cells + taps - 1; i++, at += unit) {
        __asm__ volatile("" : "+r"(at)); /* or each would be kept on the stack */
        if (v.clips && __builtin_expect((uint64_t)at >= (uint64_t)length, 0)) continue;
        const vec input = vec_load_n(x + at, v.lanes);
        UNROLL
        for (int t = 0; t < taps; t++)
            if (i >= t && i - t < v.cells) add_product(&sums[i - t], input, weights[t]);
    }
}

/* A run of taps along W, with each tap of D and H. */
INLINE void add_run(const struct line *l, int64_t at, int64_t weight, int64_t c, vec *sums, const int taps,
                    const struct variant v) {
    if (v.clips && (at >= l->length || at + (v.cells + taps - 2) * l->unit < 0)) return;
    for (int64_t d = 0; d < l->taps[0]; d++) {
        const float *x = l->x + d * l->x_steps[0] + c, *weights = l->weights + d * l->weight_steps[0] + weight + c;
        for (int64_t h = l->taps[1]; h > 0; h--, x += l->x_steps[1], weights += l->weight_steps[1])
            add_taps(l, x, at, weights, sums, taps, v);
    }
}

INLINE void apply_cells(const struct line *l, int64_t cell, int64_t c, const struct variant v) {
    vec sums[CELLS];
    UNROLL
    for (int i = 0; i < v.cells; i++) sums[i] = vec_load_n(l->bias + c, v.lanes);
    if (v.three) add_run(l, l->first + cell * l->unit, 0, c, sums, 3, v);
    for (int64_t fold = 0; !v.three && fold < l->folds; fold++) {
        int64_t at = l->first + cell * l->unit + fold * l->fold_step, weight = fold * l->fold_weight_step;
        for (int64_t left = l->fold_taps + (fold < l->longer), run; left > 0; left -= run) {
            /* A run of one tap would load as often as it multiplies, so five go as three and two. */
            run = left == SLIDING_TAPS + 1 ? 3 : min64(left, SLIDING_TAPS);
            if (run == 3) add_run(l, at, weight, c, sums, 3, v);
            else if (run == SLIDING_TAPS) add_run(l, at, weight, c, sums, SLIDING_TAPS, v);
            else if (run == 2) add_run(l, at, weight, c, sums, 2, v);
            else add_run(l, at, weight, c, sums, 1, v);
            at += run * l->unit, weight += run * l->weight_step;
        }
    }
    const int64_t step = l->y_step;
    const vec least = vec_splat(l->least), most = vec_splat(l->most);
    float *y = l->y + cell * step + c;
    UNROLL
    for (int i = 0; i < v.cells; i++, y = opaque(y + step))
        vec_store_n(y, vec_at_most(vec_at_least(sums[i], least), most), v.lanes);
}

/* The last block steps back over the one before, so that it is whole. */
INLINE void apply_line(const struct line *l, const int cells, const bool three) {
    for (int64_t next = 0; next < l->cells; next += cells) {
        const int64_t cell = min64(next, l->cells - cells), at = l->first + cell * l->unit;
        const bool inside = at >= 0 && at + (cells - 1) * l->unit + l->reach < l->length;
        int64_t c = 0;
        for (; inside && c + LANES <= l->channels; c += LANES)
            apply_cells(l, cell, c, (struct variant){cells, false, LANES, three});
        for (; c + LANES <= l->channels; c += LANES)
            apply_cells(l, cell, c, (struct variant){cells, true, LANES, three});
        if (c < l->channels) apply_cells(l, cell, c, (struct variant){cells, true, (int)(l->channels - c), three});
    }
}

/* Seven divides the sides of most classifiers' images. */
#define EACH_BLOCK(f) f(14) f(10) f(8) f(7) f(4) f(2) f(1)
#define LINE_FUNCTIONS(cells)                                 \
    static void line_##cells(const struct line *l) {          \
        if ((cells) <= CELLS) apply_line(l, cells, false);    \
    }                                                         \
    static void line_of_three_##cells(const struct line *l) { \
        if ((cells) <= CELLS) apply_line(l, cells, true);     \
    }
EACH_BLOCK(LINE_FUNCTIONS)

typedef void (*line_fn)(const struct line *);

/* A block costs as much as a few more cells would. */
static line_fn choose_block(int64_t width, bool three) {
#define BLOCK_ROW(cells) {cells, {line_##cells, line_of_three_##cells}},
    static const struct block {
        int cells;
        line_fn runs[2];
    } blocks[] = {EACH_BLOCK(BLOCK_ROW)};
    line_fn best = NULL;
    int64_t least = INT64_MAX;
    for (const struct block *block = blocks; block < blocks + COUNT_OF(blocks); block++) {
        const int64_t cost = ceil_div(width, block->cells) * (block->cells + 4);
        if (block->cells <= min64(width, CELLS) && cost < least) least = cost, best = block->runs[three];
    }
    return best;
}

/* Narrows a line to the taps of D or H that read no padding for that cell. */
INLINE void enter_cell(const struct stencil_axis *axis, int a, int64_t cell, struct line *l) {
    const int64_t pixel = axis->first + cell * axis->cell_step, step = axis->tap_step;
    const int64_t first = pixel >= 0  ? 0
                          : step == 1 ? -pixel
                                      : ceil_div(-pixel, step),
                  end = min64(step == 1 ? axis->pixels - pixel : ceil_div(axis->pixels - pixel, step), axis->taps);
    l->taps[a] = max64(end - first, 0);
    l->y += cell * axis->y_stride;
    if (l->taps[a] == 0) return;
    l->x += (pixel + first * step) * axis->x_stride;
    l->weights += first * axis->weight_stride;
}

static void apply(const struct stencil *s) {
    const struct stencil_axis *w = &s->axes[2];
    const int64_t divisor = common_divisor(w->cell_step, w->tap_step), residues = w->tap_step / divisor,
                  folds = w->cell_step / divisor;
    struct line all = {s->x,
                       s->weights,
                       s->bias,
                       .channels = s->channels,
                       .length = w->pixels * w->x_stride,
                       .reach = (w->taps - 1) * w->tap_step * w->x_stride,
                       .unit = folds * w->tap_step * w->x_stride,
                       .y_step = residues * w->y_stride,
                       .folds = min64(folds, w->taps),
                       .fold_taps = w->taps / folds,
                       .longer = w->taps % folds,
                       .fold_step = w->tap_step * w->x_stride,
                       .fold_weight_step = w->weight_stride,
                       .weight_step = folds * w->weight_stride,
                       .least = s->least,
                       .most = s->most};
    for (int a = 0; a < 2; a++)
        all.x_steps[a] = s->axes[a].tap_step * s->axes[a].x_stride, all.weight_steps[a] = s->axes[a].weight_stride;
    for (int64_t residue = 0; residue < min64(residues, w->cells); residue++) {
        all.cells = ceil_div(w->cells - residue, residues);
        all.first = (w->first + residue * w->cell_step) * w->x_stride;
        all.y = s->y + residue * w->y_stride;
        const line_fn run = choose_block(all.cells, folds == 1 && w->taps == 3);
        struct line line = all;
        for (int64_t d = 0; d < s->axes[0].cells; d++) {
            for (int64_t h = 0; h < s->axes[1].cells; h++) {
                line.x = all.x, line.weights = all.weights, line.y = all.y;
                enter_cell(&s->axes[0], 0, d, &line);
                enter_cell(&s->axes[1], 1, h, &line);
                run(&line);
            }
        }
    }
}

/* Takes that many taps from `tap` on, and leaves it after them. */
INLINE void correlate_taps(const struct stencil *s, int64_t tap[3], int64_t c, const int taps, const int n) {
    const struct stencil_axis *axes = s->axes;
    vec sums[TAPS];
    int64_t offsets[TAPS], places[TAPS];
    UNROLL
    for (int t = 0; t < taps; t++) {
        sums[t] = vec_splat(0), offsets[t] = places[t] = c;
        for (int a = 0; a < 3; a++) {
            offsets[t] += (axes[a].first + tap[a] * axes[a].tap_step) * axes[a].x_stride;
            places[t] += tap[a] * axes[a].weight_stride;
        }
        for (int a = 2; a >= 0 && ++tap[a] == axes[a].taps; a--) tap[a] = 0;
    }
    const int64_t x_step = axes[2].cell_step * axes[2].x_stride, y_step = axes[2].y_stride;
    for (int64_t d = 0; d < axes[0].cells; d++) {
        for (int64_t h = 0; h < axes[1].cells; h++) {
            const float *x = s->x + d * axes[0].cell_step * axes[0].x_stride + h * axes[1].cell_step * axes[1].x_stride;
            const float *y = s->y + d * axes[0].y_stride + h * axes[1].y_stride + c;
            for (int64_t w = axes[2].cells; w > 0; w--, x += x_step, y += y_step) {
                const vec factor = vec_load_n(y, n);
                UNROLL
                for (int t = 0; t < taps; t++) sums[t] = vec_fma(vec_load_n(x + offsets[t], n), factor, sums[t]);
            }
        }
    }
    UNROLL
    for (int t = 0; t < taps; t++) {
        float *weight = s->weights + places[t];
        vec_store_n(weight, vec_load_n(weight, n) + sums[t], n);
    }
}

INLINE void correlate_channels(const struct stencil *s, int64_t c, const int n) {
    int64_t tap[3] = {0}, left = s->axes[0].taps * s->axes[1].taps * s->axes[2].taps;
    for (; left >= TAPS; left -= TAPS) correlate_taps(s, tap, c, TAPS, n);
    for (; left >= 3; left -= 3) correlate_taps(s, tap, c, 3, n);
    for (; left > 0; left--) correlate_taps(s, tap, c, 1, n);
}

static void correlate(const struct stencil *s) {
    int64_t c = 0;
    for (; c + LANES <= s->channels; c += LANES) correlate_channels(s, c, LANES);
    if (c < s->channels) correlate_channels(s, c, (int)(s->channels - c));
}

const struct stencil_kernels KERNEL_TABLE(stencil) = {apply, correlate};
