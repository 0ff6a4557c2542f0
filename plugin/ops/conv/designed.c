#include "plugin/ops/conv/designed.h"

#include "plugin/tile/copy.h"

#include <math.h>
#include <string.h>

enum { BATCH = 32, MOST_SAMPLES = 1024 };

/* The same places in every call, so that the same weights get the same algorithm. */
static void draw_samples(const struct view *weight, uint64_t *state, float samples[BATCH]) {
    float raw[BATCH];
    for (int i = 0; i < BATCH; i++) {
        int64_t offset = 0;
        for (int d = 0; d < DIMS; d++) {
            *state = *state * 6364136223846793005U + 1442695040888963407U; /* Knuth's generator */
            offset += (int64_t)((*state >> 32) * (uint32_t)weight->shape[d] >> 32) * weight->stride[d];
        }
        memcpy((char *)raw + i * weight->item, weight->data + offset * weight->item, weight->item);
    }
    const struct view from = view_dense(raw, weight->dtype, 1, (int64_t[]){BATCH}),
                      to = view_dense(samples, DTYPE_F32, 1, from.shape);
    copy_view(&to, &from);
}

/* Exactly half, as 2:4 pruning leaves, is not yet designed; the share allows for a sample's error. */
bool looks_designed(const struct view *weight) {
    const double ordinary_share = 0.3, designed_share = 0.55;
    uint64_t state = 0;
    int zeros = 0;
    bool whole = true;
    for (int count = BATCH; count <= MOST_SAMPLES; count += BATCH) {
        float samples[BATCH];
        draw_samples(weight, &state, samples);
        for (int i = 0; i < BATCH; i++) zeros += samples[i] == 0, whole = whole && samples[i] == truncf(samples[i]);
        if (!whole && zeros < ordinary_share * count) return false;
    }
    return whole || zeros > designed_share * MOST_SAMPLES;
}
