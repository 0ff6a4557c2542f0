/* Weights transformed and laid out for the products, and surveyed for the guard. */
#ifndef TENON_CONV_PACK_H
#define TENON_CONV_PACK_H

#include "plugin/ops/conv/transform/survey.h"
#include "plugin/ops/conv/transform/transform.h"

/* One block of a group's weights, on its way through a worker's scratch a chunk of words at a time. */
struct packer {
    const struct problem *p;
    const struct transform_plan *plan;
    float *scratch;
    int64_t group, block;
    struct stage taps;    /* [word][D][H][W][output channel] */
    int64_t first, words; /* of the chunk */
    struct column_totals totals;
    bool finite;
};

struct packer start_packer(const struct problem *p, const struct transform_plan *plan, int64_t group, int64_t block,
                           float *scratch);

/* Stages the next chunk, or returns false after the last. */
bool load_chunk(struct packer *packer);

/* Adds the chunk to the block's survey. */
void survey_chunk(struct packer *packer);

/* Packs the chunk's part of a segment, which holds `words` in all and starts at the word `first`. */
void pack_chunk(const struct packer *packer, const int64_t tap_phases[2], const struct segment *segment, int64_t first,
                int64_t words, float *to);

/* After the last chunk. */
void survey_segment(const struct packer *packer, const int64_t tap_phases[2], const struct segment *segment,
                    struct survey *survey);

/* Where tap r of each axis lies in the staged chunk. */
int64_t staged_tap(const struct packer *packer, const int64_t tap_phases[3], const int64_t r[3]);

/* A whole pack is followed by the survey of each segment. */
int64_t survey_floats(const struct transform_plan *plan);
int64_t pack_floats(const struct problem *p, const struct transform_plan *plan);
int64_t survey_offset(const struct transform_plan *plan, int64_t group, int64_t block, const int64_t tap_phases[3]);

/* Packs all the weights into the call's plan, or into `room`. Returns NULL if the call has failed. */
const float *pack_weights(struct call *call, const struct problem *p, const struct transform_plan *plan, float *room);

#endif
