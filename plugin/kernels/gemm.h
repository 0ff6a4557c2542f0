/* GEMM: the f32 matrix product of a tile. */
#ifndef TENON_KERNELS_GEMM_H
#define TENON_KERNELS_GEMM_H

#include "plugin/kernels/isa.h"

#include <stdbool.h>
#include <stdint.h>

enum { TERM_RUN = 4, TERM_GROUP = 16, MAX_SECTIONS = 27 };

/* Successive rows of A. Term l belongs to piece l / TERM_GROUP % pieces, and is zero if that has its bit in `idle`. */
struct row_section {
    int64_t rows;
    uint64_t idle;
};

/* Memory that the caller needs next, as counts[1] x counts[0] runs of bytes. A product prefetches a little of
 * it at a time, so that the wait for it hides behind the arithmetic, and leaves here how far it got. */
struct upcoming {
    const char *start;
    int64_t run_bytes, counts[2], strides[2];
    int64_t pace; /* bytes for each 16 terms of a register block */
    int64_t done_bytes, done[2];
    struct upcoming *then;
};

/* C[i][j] = (accumulate ? C[i][j] : bias[j] or 0) + sum over l of A[i][l] * B[l][j]. Each `depth` terms are
 * summed on their own and then added to C, which bounds the rounding error of a long sum. How a product is
 * cut along m and n never changes a bit.
 *
 * B is cut into panels: B[l][j] = b[j / panel * b_panel + l * b_row + j % panel]. Packed, b_row = panel and
 * b_panel = k * panel; a row-major matrix read in place has b_panel = panel. Either way the next block of B
 * is prefetched, and after the last packed panel, whatever follows it in memory. */
struct product {
    int64_t m, n, k;
    const float *a;
    int64_t a_row, a_column;
    const float *b;
    int64_t b_row, b_panel;
    float *c;
    int64_t c_row;
    const float *bias;
    const float *row_bias; /* one for each row, in place of the bias; only with b_terms */
    bool accumulate;

    int panel; /* whole vectors, at most the kernels' `panel`, which is the default */
    int depth; /* default 128; 16 suits a few rows times a large B in place */
    struct upcoming *upcoming;
    bool b_in_cache; /* A packed B needs no prefetching. */

    /* Indirect products, which read an image where it lies. With all of the first three, A[i][l] is at a_rows[i] +
     * a_terms[l] and row i of C at c_rows[i]. Or else, with the fourth, row l of B is at b_terms[l]. */
    const int64_t *a_rows, *a_terms, *c_rows, *b_terms;
    int64_t in_runs; /* Of the first so many terms of A, each TERM_RUN lie side by side; and B has whole vectors. */
    const struct row_section *sections; /* If set, all m rows, and the terms that each may skip */
    int64_t section_count, pieces;

    /* With a_terms and a bias or sums to add to: C gets the `addend` too, if any, which is laid out as C is, and is
     * then held within bounds. A NaN passes. */
    bool finishes;
    const float *addend;
    float least, most;

    /* That many products of one shape, with their operands so far apart. Default: one. */
    int64_t batch, a_batch, b_batch, c_batch;

    /* C and the bias are i32. With whole numbers below 256 in A and B and a depth of at most 256, C is exact. */
    bool integer;
};

struct gemm_kernels {
    int lanes; /* floats in a vector */
    int panel; /* columns in a panel of B */
    void (*multiply)(const struct product *product);
};
DECLARE_KERNELS(gemm)

#endif
