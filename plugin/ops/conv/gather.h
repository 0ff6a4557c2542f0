/* The gradients of x and of the weights. Both are products with the columns of dy: for each output channel and
 * tap, the values of dy that the input pixels reach. Gathering them is the transpose of the scatter algorithm. */
#ifndef TENON_CONV_GATHER_H
#define TENON_CONV_GATHER_H

#include "plugin/ops/conv/problem.h"

/* Views have five dimensions. */
struct gradients {
    struct geometry g;
    struct view dy, x, weight, dx, dweight;
};

/* Columns as [output channel][tap][pixel], in rows of `row` floats. */
struct gathered {
    float *data;
    int64_t count, row;
    bool padded; /* some taps fell outside dy, and gave zeros */
};

/* Sets the output channels and taps of `part` to about that many columns, and returns how many they are. */
int64_t choose_columns(const struct geometry *g, int64_t columns, int64_t part[DIMS]);

/* Steps `taps` through the output channels and taps in parts of that size: `number` counts them. */
int64_t count_columns_parts(const struct geometry *g, const int64_t part[DIMS]);
void take_columns_part(const struct geometry *g, const int64_t part[DIMS], int64_t *number, struct box *taps);

/* Narrows a box of the input to the pixels that reach dy through the first of `taps`. False if none does. */
bool clip_to_tap(const struct geometry *g, const struct box *taps, struct box *input);

/* In all of these, `taps` is a box of one group's weights; its first dimension gives the group. */
bool taps_leave_image(const struct geometry *g, const struct box *input, const struct box *taps);
struct box reached_cells(const struct geometry *g, const struct box *input, const struct box *taps);
struct upcoming gathered_memory(const struct geometry *g, const struct view *dy, const struct box *input,
                                const struct box *taps);

/* Loads the cells of dy that each tap reaches to a stage of its own, `phase_stride` after that of the tap before.
 * Where a tap falls outside dy, the stage is left as it is. */
void gather_taps(const struct geometry *g, const struct view *dy, const struct box *input, const struct box *taps,
                 const struct stage *first_tap);
struct gathered gather_columns(const struct gradients *p, const struct box *input, const struct box *taps, float *room);

/* What the next gather and product will read: dy, and then x. */
void gather_prefetch(const struct gradients *p, const struct box *input, const struct box *taps,
                     struct upcoming upcoming[2]);

/* About what one gradient takes. */
double gather_cycles(const struct geometry *g);

/* The pixels of the whole input, with no channels. */
struct box whole_input(const struct geometry *g);

#endif
