/* Cutting a job into tiles that keep a number of workers busy. */
#ifndef TENON_TILE_BALANCE_H
#define TENON_TILE_BALANCE_H

#include "plugin/tile/box.h"

/* The dimensions of an image, and one more for groups of channels. */
enum { DIM_GROUPS = DIMS, TILING_DIMS };

/* Each dimension is cut into parts of `size`. Those with a `unit` may shrink, to multiples of it. */
struct tiling {
    int64_t total[TILING_DIMS], size[TILING_DIMS], unit[TILING_DIMS];
    int64_t repeats; /* tiles in each part of them all */
};

/* One tile, with 1 on every dimension. */
struct tiling tiling_new(void);
int64_t tiling_count(const struct tiling *tiling);

/* Takes the next digits of a tile's number, W first, and cuts those pixels out. */
void take_pixels(const struct tiling *tiling, int64_t *number, struct box *box);

/* Halves the outermost dimension that may shrink. Returns whether there is one. */
bool halve_box(struct tiling *tiling);

/* The cycles after which the busiest worker ends. */
typedef double (*makespan_fn)(const void *closure, const struct tiling *tiling, int64_t workers);

/* That, for tiles that are all alike. */
static inline double equal_makespan(double all_cycles, int64_t tiles, int64_t workers) {
    return all_cycles / (double)tiles * (double)ceil_div(tiles, workers);
}

/* Shrinks the tiles for as long as the job then ends sooner, and returns its makespan. */
double balance(struct tiling *tiling, int64_t workers, makespan_fn makespan, const void *closure);

#endif
