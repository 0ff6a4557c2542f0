/* A box of the input on its way to a stage: any layout and dtype, the input activation, and the padding. */
#ifndef TENON_CONV_PROLOGUE_H
#define TENON_CONV_PROLOGUE_H

#include "plugin/ops/conv/problem.h"

struct extent {
    int64_t first, end;
};

/* Which of a box's cells on an axis hold pixels, of x or of padding that repeats them. The others are zeros. */
struct extent filled_extent(const struct geometry *g, const struct box *box, int a);

/* Whether a box lies within x. */
bool is_inside(const struct geometry *g, const struct box *box);

/* Whether any tap of any output falls on a zero of padding. */
bool reads_zero_padding(const struct geometry *g);

/* Fills a stage of period 1 with a box that may reach outside x, with positive steps. One that is not by pixel must be
 * dense and by channel. If there are `peaks`, they get each pixel's largest magnitude, densely. */
void load_input(const struct problem *p, const struct box *box, const struct stage *stage, int32_t *peaks);

/* Only the peaks, of a stage by pixel. */
void find_peaks(const struct stage *stage, const struct box *box, int32_t *peaks);

/* The memory that load_input would read. */
struct upcoming input_memory(const struct problem *p, struct box box);

#endif
