/* A matrix product whose rows, two by two, are interleaved straight into the rows of an image. */
#ifndef TENON_KERNELS_DOUBLING_H
#define TENON_KERNELS_DOUBLING_H

#include "plugin/kernels/isa.h"

#include <stdint.h>

enum { DOUBLING_PAIRS = 3 }; /* of rows in a register block */

/* Where one vector of interleaved results goes: its first lanes to the end of one row, and the others to the next. */
struct landing {
    int64_t offsets[2];
    int lanes[2];
};

/* The row of the image that a pair starts in. */
struct pair {
    int64_t offset;
    float bias;
};

/* For pair i, pixel j and t < 2, lane 2 j + t of the landings gets the bias + sum over l < k of A[2 i + t][l] *
 * x[l][j]. A is packed as [block of pairs][l][row], and x has room to a whole number of the product kernels' panels. */
struct doubling {
    int64_t k, pair_count, panels;
    const float *a, *x;
    int64_t x_row;
    const struct pair *pairs;
    const struct landing *landings;
    float *y;

    /* The next x, to prefetch: k rows of `next_bytes`. */
    const char *next;
    int64_t next_row, next_bytes;
};

struct doubling_kernels {
    void (*multiply)(const struct doubling *doubling);
};
DECLARE_KERNELS(doubling)

#endif
