/* The convolution engine, as the operators and the graph call it. */
#ifndef TENON_CONV_ENGINE_H
#define TENON_CONV_ENGINE_H

#include "plugin/ops/conv/choose.h"

/* Plain data, which may be copied and kept for any problem of the same shapes, strides and dtypes. */
struct conv_plan {
    const char *name; /* of the algorithm */
    double cycles;
    int64_t tiles;
    int64_t workers; /* that are worth waking */
    size_t shared_bytes, worker_bytes;

    struct choice usual;
    struct choice reserve; /* for weights that the usual one cannot take or is slow on, if there are such */
};

/* Reads no data. y must not be empty. */
void conv_schedule(const struct problem *p, int64_t workers, struct conv_plan *plan);

/* Whether constant weights would gain more than it costs to hash them. */
bool conv_repays_hash(const struct problem *given, const struct conv_plan *plan);

/* `shared` is aligned to 64 bytes, and the call's workers have the plan's worker_bytes. Returns false if the call has
 * failed. */
bool conv_run(struct call *call, const struct problem *given, const struct conv_plan *plan, char *shared);

static inline int64_t workers_for_cycles(int64_t tiles, double cycles) {
    return cycles / machine.costs.wake < (double)tiles ? (int64_t)(cycles / machine.costs.wake) + 1 : tiles;
}

#endif
