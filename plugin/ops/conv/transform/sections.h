/* In a small image many taps of direct products read nothing but padding. So the cells go in sections, each of which
 * skips the taps that are idle for all of it. */
#ifndef TENON_CONV_SECTIONS_H
#define TENON_CONV_SECTIONS_H

#include "plugin/ops/conv/transform/points.h"

struct sections {
    int count;
    struct row_section rows[MAX_SECTIONS];
    struct tile_box boxes[MAX_SECTIONS];
};

/* One section, unless the grid is direct and has enough to skip. */
void cut_sections(const struct grid *grid, struct sections *sections);

/* About the part of a layer's direct products that is left, where a box has that many rows. */
double busy_share(const struct geometry *g, double rows);

#endif
