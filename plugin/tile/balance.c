#include "plugin/tile/balance.h"

#include "plugin/core/machine.h"

#include <math.h>

/* With this many tiles for each, workers end close enough together. */
enum { TILES_PER_WORKER = 8 };

struct tiling tiling_new(void) {
    return (struct tiling){{1, 1, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1}, .repeats = 1};
}

int64_t tiling_count(const struct tiling *tiling) {
    int64_t count = tiling->repeats;
    for (int d = 0; d < TILING_DIMS; d++)
        if (tiling->total[d] > tiling->size[d]) count *= ceil_div(tiling->total[d], tiling->size[d]);
    return count;
}

void take_pixels(const struct tiling *tiling, int64_t *number, struct box *box) {
    static const int order[] = {DIM_W, DIM_H, DIM_D, DIM_N};
    for (const int *d = order; d < order + COUNT_OF(order); d++)
        take_part(number, tiling->total[*d], tiling->size[*d], &box->start[*d], &box->count[*d]);
}

bool halve_box(struct tiling *tiling) {
    for (int d = 0; d < DIMS; d++) {
        if (tiling->unit[d] == 0 || tiling->size[d] <= tiling->unit[d]) continue;
        tiling->size[d] = round_up(tiling->size[d] / 2, tiling->unit[d]);
        return true;
    }
    return false;
}

/* Cuts one dimension into about `growth` times as many parts. Returns whether it can. */
static bool shrink(struct tiling *tiling, int d, double growth) {
    const int64_t total = tiling->total[d], unit = tiling->unit[d], size = tiling->size[d];
    if (unit == 0 || size <= unit || total <= unit) return false;
    const int64_t now = ceil_div(total, size), parts = max64((int64_t)((double)now * growth), now + 1);
    tiling->size[d] = min64(round_up(ceil_div(total, parts), unit), round_up(size, unit) - unit);
    return true;
}

double balance(struct tiling *tiling, int64_t workers, makespan_fn makespan, const void *closure) {
    double least = makespan(closure, tiling, workers);
    for (int64_t tiles; workers > 1 && (tiles = tiling_count(tiling)) < TILES_PER_WORKER * workers;) {
        if (least < machine.costs.wake * (double)ceil_div(tiles, workers)) break;
        const double growth = fmin(2, (double)round_up(tiles + 1, workers) / (double)tiles);
        struct tiling best = *tiling;
        /* An idle worker is worth more than an estimate's last per cents. */
        double bound = least * (tiles < workers ? 1.1 : 0.99);
        for (int d = 0; d < TILING_DIMS; d++) {
            struct tiling trial = *tiling;
            if (!shrink(&trial, d, growth)) continue;
            const double cycles = makespan(closure, &trial, workers);
            if (cycles < bound) least = bound = cycles, best = trial;
        }
        if (tiling_count(&best) == tiles) break;
        *tiling = best;
    }
    return least;
}
