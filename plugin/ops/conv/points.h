/* From a box of pixels to the operands of a band's products, and from products back to pixels. */
#ifndef TENON_CONV_POINTS_H
#define TENON_CONV_POINTS_H

#include "plugin/kernels/winograd.h"
#include "plugin/ops/conv/bands.h"

/* A box of cells, the input that it reads, and one band on each axis. */
struct window {
    const struct phase_axis *axes;
    const struct band *bands[3];
    struct box cells;    /* padded to whole Winograd tiles */
    struct box input;    /* clipped to the image */
    struct stage source; /* of the input, by pixel */
    int64_t words;       /* of each pixel */
    uint8_t padding;     /* each byte of a pixel outside the input */
};

/* Pads the cells, and sets the pixels of `input` to what they read of an image of that geometry. */
void frame_input(struct window *window, const struct geometry *g);

/* The input that `cell` reads with the first tap of a piece, counted from the start of the window's input. */
static inline int64_t input_of(const struct window *w, int a, int64_t cell, int64_t piece) {
    const struct band *band = w->bands[a];
    return w->cells.start[DIM_D + a] + cell + band->offset -
           ((band->pieces - piece) * band->span - 1) * w->axes[a].spacing - w->input.start[DIM_D + a];
}

/* An operand of a band's products: [point][row][piece][word]. A row is a Winograd tile. */
struct points {
    float *data;
    int64_t counts[3], rows, row, point;
};

struct points lay_out_points(const struct window *w, int64_t pieces, int64_t words, float *data);

/* Whether direct bands read any pixel outside the input. */
bool reads_padding(const struct window *w);

/* With one tap on every axis, the source may serve as it is. */
bool borrow_points(const struct window *w, struct points *points);

void spread_input(const struct window *w, const struct points *points);

/* Between points and a stage of the cells: COMBINE writes the cells, with the bias, and EVALUATE reads them.
 * Returns what the transform does. */
bool transform_cells(const struct window *w, enum transform_kind kind, const struct points *points,
                     const struct stage *cells, int64_t channels, const float *bias);

#endif
