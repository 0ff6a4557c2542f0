#include "plugin/ops/conv/transform/survey.h"

#include <float.h>
#include <math.h>

/* A channel whose taps differ in size by more than this was designed. */
#define MAX_TAP_RATIO 1024.F

/* Beyond these, transformed weights could lose bits or overflow. */
#define LEAST_NOISE 1e-25F
#define MOST_NOISE 1e25F

enum { CHUNK = 64 };

/* Sums over the taps, for some channels side by side. */
struct channels {
    float magnitude[CHUNK], coherent[CHUNK], square[CHUNK], least[CHUNK], most[CHUNK];
    float weight[CHUNK]; /* 1 over the noise; 0 for a channel of zeros */
};

static int64_t tap_offset(const struct surveyed *s, int64_t tap) {
    int64_t offset = 0;
    for (int a = 2; a >= 0; tap /= s->taps[a--]) offset += s->starts[a] + tap % s->taps[a] * s->steps[a];
    return offset;
}

static void add_tap(const struct column_totals *totals, int64_t at, int64_t count, struct channels *restrict c) {
    for (int64_t i = 0; i < count; i++) {
        const float magnitude = totals->magnitudes[at + i];
        c->magnitude[i] += magnitude, c->coherent[i] += fabsf(totals->sums[at + i]),
            c->square[i] += totals->squares[at + i];
        c->least[i] = magnitude < c->least[i] ? magnitude : c->least[i];
        c->most[i] = magnitude > c->most[i] ? magnitude : c->most[i];
    }
}

static float larger(float a, float b) {
    return a > b ? a : b;
}

static float smaller(float a, float b) {
    return a < b ? a : b;
}

static void survey_channels(const struct surveyed *s, int64_t first, int64_t count, struct survey *survey) {
    const int64_t taps = s->taps[0] * s->taps[1] * s->taps[2];
    struct channels c = {0};
    for (int64_t i = 0; i < count; i++) c.least[i] = FLT_MAX;
    for (int64_t tap = 0; tap < taps; tap++) add_tap(&s->totals, first + tap_offset(s, tap), count, &c);
    for (int64_t i = 0; i < count; i++) {
        if (c.magnitude[i] == 0) continue;
        /* Errors of mixed signs add up as a random walk. A quarter of the worst case allows for inputs that follow
         * the signs of the weights. */
        const float noise =
            smaller(c.magnitude[i], larger(larger(3 * sqrtf(c.square[i]), c.coherent[i]), c.magnitude[i] / 4));
        survey->designed |=
            !(noise > LEAST_NOISE && c.magnitude[i] < MOST_NOISE) || c.most[i] > MAX_TAP_RATIO * c.least[i];
        c.weight[i] = 1 / noise;
        survey->total = smaller(survey->total, c.magnitude[i] / noise);
        survey->smallest = smaller(survey->smallest, noise), survey->largest = larger(survey->largest, c.magnitude[i]);
        survey->norm += c.square[i];
    }
    for (int64_t tap = 0; tap < taps; tap++) {
        const float *magnitudes = s->totals.magnitudes + first + tap_offset(s, tap);
        float share = survey->shares[tap];
        for (int64_t i = 0; i < count; i++)
            share = c.weight[i] > 0 ? smaller(share, magnitudes[i] * c.weight[i]) : share;
        survey->shares[tap] = share;
    }
}

void finish_survey(const struct surveyed *s, struct survey *survey) {
    const int64_t taps = s->taps[0] * s->taps[1] * s->taps[2];
    survey->designed = !s->totals.fractional || 2 * s->totals.non_zeros < s->weights;
    survey->total = 4, survey->smallest = FLT_MAX, survey->largest = survey->norm = survey->shared = 0;
    for (int64_t tap = 0; tap < taps; tap++) survey->shares[tap] = survey->total / (float)taps;
    for (int64_t phase = 0; phase < s->phases; phase++)
        for (int64_t c = 0; c < s->channels; c += CHUNK)
            survey_channels(s, phase * s->phase_stride + c, min64(CHUNK, s->channels - c), survey);
    for (int64_t tap = 0; tap < taps; tap++) survey->shared += survey->shares[tap];
    survey->norm = sqrtf(survey->norm / (float)(s->phases * s->channels));
    survey->finite = !survey->designed; /* Designed weights take the exact route, whatever they hold. */
}
