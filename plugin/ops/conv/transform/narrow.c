#include "plugin/ops/conv/transform/narrow.h"

#include <string.h>

enum dtype native_operand(const struct problem *p) {
    enum dtype operand = DTYPE_F32;
    if (p->x.dtype == DTYPE_BF16 && p->weight.dtype == DTYPE_BF16 && has_plain_input(p)) operand = DTYPE_BF16;
    if (p->weight.dtype == DTYPE_I8) operand = DTYPE_U8;
    return operand != DTYPE_F32 && machine.costs.lanes == MATMUL_WORDS && matmul_is_native(operand) ? operand
                                                                                                    : DTYPE_F32;
}

bool matmuls_acquire(const struct problem *p, const struct transform_plan *plan, struct matmuls *matmuls) {
    const struct pack_layout *layout = &plan->layout;
    *matmuls = (struct matmuls){0};
    for (int i = 0; i < 8; i++) {
        const int shorter[] = {i / 4, i / 2 % 2, i % 2};
        int64_t k = plan->form.words, phases = 0;
        for (int a = 0; a < 3; a++) {
            phases = shorter[a] ? layout->axes[a].phases - layout->axes[a].longer : layout->axes[a].longer;
            k *= phases ? layout->axes[a].taps[shorter[a]] : 0;
        }
        if (k == 0) continue;
        const struct segment segment = segment_at(&plan->form, &(struct band){.phases = phases}, 0);
        struct matmul **matmul = &matmuls->of[shorter[0]][shorter[1]][shorter[2]];
        *matmul = matmul_acquire(&(struct matmul_shape){plan->form.operand, segment.columns, k, k,
                                                        cell_floats(&plan->form, &plan->axes[2], plan->form.block),
                                                        segment.panel, !is_integer(p)});
        if (!*matmul) return false;
    }
    return true;
}

void matmuls_release(struct matmuls *matmuls) {
    for (int i = 0; i < 8; i++) matmul_release(matmuls->of[i / 4][i / 2 % 2][i % 2]);
}

void open_narrow_window(struct transform_tile *t, bool fresh) {
    const struct form *form = &t->plan->form;
    struct window *w = &t->window;
    const int64_t row = form->words * channels_per_word(form), words = box_pixels(&w->input) * form->words;
    w->source = stage_by_pixel(t->scratch + t->plan->at_source, &w->input, form->words);
    w->padded = false; /* oneDNN takes the rows in their order, and skips no tap. */
    if (!fresh) return;
    struct stage stage = stage_by_pixel(w->source.data, &w->input, row);
    stage.dtype = t->p->x.dtype;
    if (stage.dtype == DTYPE_BF16 && row > t->p->g.in_channels) memset(stage.data, 0, words * sizeof(float));
    load_input(t->p, &w->input, &stage, NULL);
    if (stage.dtype == DTYPE_I8) elementwise_kernels()->make_unsigned(stage.data, words);
}

/* oneDNN takes rows that are dense. Without further taps or pixels the window is that already. */
static const float *gather_rows(const struct transform_tile *t, int64_t k, bool fresh) {
    const struct grid *grid = &t->grid;
    if (grid->pieces == 1 && grid->rows == box_pixels(&t->window.input)) return t->operand.data;
    float *rows = t->scratch + t->plan->at_points + (grid->bands[2] - grid->axes[2].bands) * t->plan->band_points;
    for (int64_t row = 0; row < grid->rows && fresh; row++)
        for (int64_t term = 0; term < k; term += TERM_GROUP)
            memcpy(rows + row * k + term, t->operand.data + t->rows[row] + t->terms[term], TERM_GROUP * sizeof(float));
    return rows;
}

bool multiply_narrow(const struct transform_tile *t, const struct matmuls *matmuls, const float *weights, bool fresh) {
    const struct problem *p = t->p;
    const struct pack_layout *layout = &t->plan->layout;
    const int64_t k = t->grid.pieces * t->plan->form.words, cell = t->cells.stride[DIM_W];
    const struct matmul *matmul =
        matmuls->of[t->tap_phases[0] >= layout->axes[0].longer][t->tap_phases[1] >= layout->axes[1].longer]
                   [t->tap_phases[2] >= layout->axes[2].longer];
    const float *a = gather_rows(t, k, fresh), *bias = is_integer(p) ? NULL : t->bias + (t->sums.data - t->cells.data);
    /* One more row, of the zero point alone, gives what that adds to each sum. */
    const int64_t rows = t->grid.rows + is_integer(p);
    if (is_integer(p))
        memset((float *)a + t->grid.rows * k, (int)p->integers.x_zero_point + (p->x.dtype == DTYPE_I8 ? 128 : 0),
               k * sizeof(float));
    if (matmul)
        return matmul_run(
            matmul, &(struct matmul_operands){rows, a, weights, bias, t->sums.data, t->scratch + t->plan->at_matmul});
    gemm_kernels()->multiply(
        &(struct product){.m = rows, .n = t->columns, .a = a, .b = a, .c = t->sums.data, .c_row = cell, .bias = bias});
    return true;
}
