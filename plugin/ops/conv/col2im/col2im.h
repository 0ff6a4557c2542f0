/* The col2im algorithm: one product of the input with all taps of some output channels, then overlap-add. It multiplies
 * exactly what the definition does and reads weights in place, so it serves layers with few output channels, calls of a
 * few frames, and any transposed convolution that the other algorithms decline. */
#ifndef TENON_CONV_COL2IM_H
#define TENON_CONV_COL2IM_H

#include "plugin/ops/conv/algorithm.h"
#include "plugin/tile/balance.h"

enum { COL2IM_PREFETCH_FLOATS = 48 << 10 }; /* the most input that a product prefetches for the next */

/* What lies along a vector. */
enum col2im_form {
    COL2IM_PIXELS,  /* products [channel][tap][pixel]; sums by channel, with W split by phase */
    COL2IM_TAPS,    /* products [pixel][channel][tap]; sums by channel */
    COL2IM_CHANNELS /* products [pixel][tap][channel]; sums by pixel */
};

/* A tile is a box of the output. Its sums take their terms in the order of the input, whatever the box. */
struct col2im_plan {
    struct outline outline;
    enum col2im_form form;
    struct tiling tiling; /* channels are those of one group */
    int64_t taps[3];      /* in one product */
    int64_t pixels;       /* at most, in one product */
    int depth;            /* of struct product */
    bool weight_in_place;
    bool cuts_taps; /* Products take a stride of taps on the outermost axis, so tiles that are cut there share no work.
                     */
    int64_t at_input, at_weights, at_products, at_sums, at_spare; /* floats into a worker's scratch */
};

extern const struct algorithm col2im_algorithm;

/* The problem itself; or in `room` a convolution, of one group and unit strides, as the transposed one that it equals.
 */
const struct problem *as_transposed(const struct problem *p, struct problem *room);

/* The floats that a tile's sums keep on each side of W, so that whole rows of taps can be added. */
static inline int64_t col2im_margin(const struct col2im_plan *plan) {
    return plan->form == COL2IM_PIXELS ? 0 : plan->taps[2] - 1;
}

/* Whether products can read x where it lies, as far as its channels go. */
bool col2im_reads_in_place(const struct problem *p, enum col2im_form form);

bool col2im_run(struct call *call, const struct problem *p, const void *plan, char *shared);

#endif
