/* What an algorithm offers the engine. */
#ifndef TENON_CONV_ALGORITHM_H
#define TENON_CONV_ALGORITHM_H

#include "plugin/ops/conv/problem.h"

#define IMPOSSIBLE 1e300

/* How each algorithm's plan starts. */
struct outline {
    /* Set by estimate. */
    const char *name;
    double cycles;           /* in all; IMPOSSIBLE if the algorithm does not apply */
    bool multiplies_padding; /* It is wrong for weights that are not finite. */
    bool skips_padding;      /* ...but not in every cell whose taps meet padding. */
    bool ignores_zero_points;

    /* Set by divide. Neither size depends on the workers. */
    int64_t tiles;
    size_t shared_bytes, worker_bytes;
};

struct algorithm {
    const char *name; /* for TENON_ALGORITHM */
    /* Plans from shapes alone, into zeroed memory. An estimate above `rival` need not be refined, and with a
     * rival of 0 any plan will do. */
    void (*estimate)(const struct problem *p, double rival, void *plan);
    /* Settles the tiles. They may follow the workers, but no bit of the result may follow them. */
    void (*divide)(const struct problem *p, int64_t workers, void *plan);
    /* Returns false if the call has failed. */
    bool (*run)(struct call *call, const struct problem *p, const void *plan, char *shared);
};

#endif
