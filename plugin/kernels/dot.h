/* Products of a large A with a few columns of B, with vectors along the terms, so that A streams through once. */
#ifndef TENON_KERNELS_DOT_H
#define TENON_KERNELS_DOT_H

#include "plugin/kernels/gemm.h"

struct dot_kernels {
    /* As the GEMM's, for a product with b_terms, dense rows of A, and either row biases or sums to add to. */
    void (*multiply)(const struct product *product);
};
DECLARE_KERNELS(dot)

#endif
