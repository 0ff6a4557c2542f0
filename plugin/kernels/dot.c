#include "plugin/kernels/dot.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec.h"

enum { ROWS = REGISTERS / 8, COLUMNS = 4, DEPTH = 2048 };

/* Some terms of some columns of B, each dense. */
struct columns {
    _Alignas(64) float values[COLUMNS][DEPTH];
    int64_t first, term, depth;
};

INLINE void add_terms(vec sums[ROWS][COLUMNS], const float *const a[ROWS], const struct columns *b, int64_t l,
                      const int columns, const int n) {
    UNROLL
    for (int r = 0; r < ROWS; r++) {
        const vec weights = vec_load_n(a[r] + l, n);
        UNROLL
        for (int j = 0; j < columns; j++) add_product(&sums[r][j], weights, vec_load_n(b->values[j] + l, n));
    }
}

/* Rows past the last repeat it, and are dropped. */
INLINE void multiply_rows(const struct product *p, const struct columns *b, const int columns) {
    for (int64_t i = 0; i < p->m; i += ROWS) {
        const float *a[ROWS];
        vec sums[ROWS][COLUMNS] = {0};
        UNROLL
        for (int r = 0; r < ROWS; r++) a[r] = p->a + min64(i + r, p->m - 1) * p->a_row + b->term;
        int64_t l = 0;
        for (; l + LANES <= b->depth; l += LANES) add_terms(sums, a, b, l, columns, LANES);
        if (l < b->depth) add_terms(sums, a, b, l, columns, (int)(b->depth - l));
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            if (i + r >= p->m) break;
            float *c = p->c + (i + r) * p->c_row + b->first;
            UNROLL
            for (int j = 0; j < columns; j++)
                c[j] = vec_sum(sums[r][j]) + (p->accumulate || b->term > 0 ? c[j] : p->row_bias[i + r]);
        }
    }
}

static void multiply(const struct product *p) {
    struct columns b;
    for (b.term = 0; b.term < p->k; b.term += DEPTH) {
        b.depth = min64(DEPTH, p->k - b.term);
        for (b.first = 0; b.first < p->n; b.first += COLUMNS) {
            const int64_t columns = min64(COLUMNS, p->n - b.first);
            for (int64_t l = 0; l < b.depth; l++)
                for (int64_t j = 0; j < columns; j++) b.values[j][l] = p->b[p->b_terms[b.term + l] + b.first + j];
            if (columns == 1) multiply_rows(p, &b, 1);
            else if (columns == 2) multiply_rows(p, &b, 2);
            else if (columns == 3) multiply_rows(p, &b, 3);
            else multiply_rows(p, &b, COLUMNS);
        }
    }
}

const struct dot_kernels KERNEL_TABLE(dot) = {multiply};
