/* The CPU as estimates see it: cache sizes read at load, and what the usual steps cost on its instruction set. */
#ifndef TENON_MACHINE_H
#define TENON_MACHINE_H

#include <stdbool.h>

/* Costs are in cycles of one core, for one vector unless they say otherwise. They only rank algorithms and tiles. */
struct costs {
    const char *isa;
    bool measured; /* on CPUs of this instruction set; otherwise they are a guess */
    int lanes;     /* floats in a vector */
    double fma;
    double copy, transpose;                    /* between an image and a tile */
    double store;                              /* to the second-level cache, and back */
    double winograd, fft;                      /* for each point of a transform along one axis */
    double product;                            /* to start a matrix product */
    double tile;                               /* to set a tile up */
    double wake;                               /* of work that repays waking a thread */
    double l3_bytes, memory_bytes, hash_bytes; /* that one core reads in a cycle */
    double spilled_bytes;                      /* that it writes beyond the second-level cache and reads back */
    bool near_l3;      /* Reading it takes so little time that only long sums gain by prefetching. */
    bool follows_runs; /* Its own prefetcher keeps up with many long runs at once. */
};

struct machine {
    struct costs costs;
    double l2_bytes; /* of one core */
    double l3_bytes; /* that a call can count on, since the cache is shared */
};

extern struct machine machine;

/* Cycles to read that many bytes, in a call that goes round `resident` bytes in all. */
static inline double streaming_cycles(double bytes, double resident) {
    if (resident < machine.l2_bytes / 2) return 0;
    return bytes / (resident < machine.l3_bytes ? machine.costs.l3_bytes : machine.costs.memory_bytes);
}

/* Of the same weights, read that many times. A model's weights seldom fit in the caches, so the first time those of
 * any size come from memory. */
static inline double weight_cycles(double bytes, double times) {
    const double again = streaming_cycles(bytes, bytes);
    return (bytes < machine.l2_bytes / 2 ? bytes / machine.costs.l3_bytes : bytes / machine.costs.memory_bytes) +
           (times - 1) * again;
}

/* What it adds to writing a vector and reading it back, that a tile goes round that many bytes. */
static inline double spill_cycles(double footprint) {
    const double over = footprint / machine.l2_bytes - 0.8;
    return (over < 0 ? 0 : over < 1 ? over : 1) * machine.costs.lanes * sizeof(float) / machine.costs.spilled_bytes;
}

/* Of arithmetic and memory traffic together. Prefetching hides most of the shorter one. */
static inline double overlapped(double arithmetic, double memory) {
    const double exposed = 0.3;
    return arithmetic > memory ? arithmetic + exposed * memory : memory + exposed * arithmetic;
}

#endif
