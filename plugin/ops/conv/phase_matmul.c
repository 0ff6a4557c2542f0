/* The oneDNN products of a plan whose bands are all direct. */
#include "plugin/ops/conv/phase.h"

bool matmuls_acquire(const struct problem *p, const struct phase_plan *plan, struct matmuls *matmuls) {
    const struct geometry *g = &p->g;
    const int64_t channels[2] = {plan->block, g->out_channels % plan->block};
    *matmuls = (struct matmuls){0};
    for (int i = 0; i < MAX_BANDS * MAX_BANDS * MAX_BANDS * 2; i++) {
        const int d = i / 2 / MAX_BANDS / MAX_BANDS, h = i / 2 / MAX_BANDS % MAX_BANDS, w = i / 2 % MAX_BANDS,
                  last = i % 2;
        if (d >= plan->axes[0].band_count || h >= plan->axes[1].band_count || w >= plan->axes[2].band_count ||
            channels[last] == 0)
            continue;
        const struct band *bands[] = {&plan->axes[0].bands[d], &plan->axes[1].bands[h], &plan->axes[2].bands[w]};
        const struct columns columns = band_columns(&plan->axes[2], g->axes[2].stride, channels[last]);
        const struct product_shape shape = band_product(bands, g->axes[2].stride, columns);
        const int64_t k = shape.pieces * plan->words;
        if (k == 0) continue;
        matmuls->of[d][h][w][last] = matmul_acquire(
            &(struct matmul_shape){plan->operand, shape.columns, k, k, columns.cell, shape.panel, !is_integer(p)});
        if (!matmuls->of[d][h][w][last]) return false;
    }
    return true;
}

void matmuls_release(struct matmuls *matmuls) {
    for (int d = 0; d < MAX_BANDS; d++)
        for (int h = 0; h < MAX_BANDS; h++)
            for (int w = 0; w < MAX_BANDS; w++)
                for (int last = 0; last < 2; last++) matmul_release(matmuls->of[d][h][w][last]);
}
