/* The phase algorithm, for layers with enough channels to fill vectors.
 *
 * Along an axis of stride s, output o + shift = cell * s + phase. Each phase is an ordinary convolution of the
 * input with every s-th tap, and neighbouring phases that read the same inputs form a band, which one matrix
 * product serves. A band of two or more taps is computed directly or by Winograd's method; kernel = stride is
 * one band of one tap, so one product and a shuffle. */
#ifndef TENON_CONV_PHASE_H
#define TENON_CONV_PHASE_H

#include "plugin/onednn/matmul.h"
#include "plugin/ops/conv/bands.h"

/* A tile is one box of cells, one group, one phase on D and on H, all phases on W, and one block of output
 * channels. Successive tiles share their input, which a worker keeps. */
struct phase_plan {
    struct phase_axis axes[3];
    int64_t images, block, rows;
    /* What the products take: f32, or on direct bands bf16 or u8. Those travel in 32-bit words of two or four input
     * channels, and so through the same code. */
    enum dtype operand;
    int64_t words; /* of one pixel's input channels */
    bool winograd, x_in_place;
    double cycles, box_stream_cycles; /* of the call, and of one box's pass over the weights */
    int64_t pack_floats, tiles;
    int64_t pack_rows; /* words that one task packs */

    /* Offsets into a worker's scratch, in floats. */
    int64_t at_input, at_points, at_products, at_sums, at_spare, at_tables, at_taps, at_redo, at_matmul, scratch_floats;
};

/* oneDNN does the narrow products. */
static inline bool uses_matmul(const struct phase_plan *plan) {
    return plan->operand != DTYPE_F32;
}

static inline int64_t channels_per_word(const struct phase_plan *plan) {
    return 4 / dtype_bytes(plan->operand);
}

/* What it costs to set a tile up. */
static inline double tile_cycles(const struct phase_plan *plan) {
    return uses_matmul(plan) ? 15000 : 2000;
}

/* oneDNN's products may run this far past the last row. */
static inline int64_t phase_spare_rows(const struct phase_plan *plan) {
    return uses_matmul(plan) ? MATMUL_ROWS : 0;
}

static inline const char *phase_name(const struct phase_plan *plan) {
    if (plan->winograd) return "phase_winograd";
    return uses_matmul(plan) ? "phase_onednn" : "phase_direct";
}

/* ---- phase_choose.c ---- */

/* Chooses the operands, bands and transforms. Unless the weights are constant, packing counts in `cycles`, which is
 * IMPOSSIBLE if the algorithm does not apply. */
void phase_choose(const struct problem *p, bool constant, struct phase_plan *plan);

/* ---- phase_divide.c ---- */

/* Settles the tiles, which may follow the number of workers, and the scratch, which does not. */
void phase_divide(const struct problem *p, int64_t workers, struct phase_plan *plan);

/* ---- phase_matmul.c ---- */

/* oneDNN's products for a plan, by D, H and W band and by whether the block is a last, shorter one. */
struct matmuls {
    struct matmul *of[MAX_BANDS][MAX_BANDS][MAX_BANDS][2];
};

/* Returns false if oneDNN lacks one. Release them either way. */
bool matmuls_acquire(const struct problem *p, const struct phase_plan *plan, struct matmuls *matmuls);
void matmuls_release(struct matmuls *matmuls);

/* ---- phase_pack.c ----
 * In the order of the tiles: [group][D phase][H phase][block][W band][panel][point][piece][word][column]. */

/* Where the weights of a tile start; past the last group, the size of the pack. */
int64_t phase_pack_offset(const struct problem *p, const struct phase_plan *plan, int64_t group,
                          const int64_t phases[2], int64_t channel);

/* Sets pack_rows, and returns the floats of scratch that packing takes. */
int64_t phase_pack_scratch(const struct problem *p, struct phase_plan *plan);

/* Packs the weights into `room`, or if that is NULL into the call's plan. Returns NULL on failure. */
const float *phase_pack(struct call *call, const struct problem *p, const struct phase_plan *plan, float *room);

/* ---- phase.c ---- */

/* Packs as above, and runs. A folded problem cannot mend its non-finite sums: it returns false, with no failure of the
 * call, if it meets any. */
bool phase_run(struct call *call, const struct problem *p, const struct phase_plan *plan, float *room);

#endif
