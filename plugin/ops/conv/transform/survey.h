/* What the guard knows of a segment's weights. */
#ifndef TENON_CONV_SURVEY_H
#define TENON_CONV_SURVEY_H

#include "plugin/kernels/magnitudes.h"
#include "plugin/ops/conv/transform/form.h"

/* An output channel's *noise* is what its weights multiply the rounding errors of a transform by: the sum of their
 * magnitudes if they pull one way, and less if their signs are mixed. */
struct survey {
    bool finite;
    bool designed;  /* not learned, or of a size that transforms cannot carry */
    float total;    /* the least, over the channels, of the sum of all magnitudes over the noise */
    float shared;   /* the sum of `shares` */
    float smallest; /* of the channels' noises that are not zero */
    float largest;
    float norm;     /* the root mean square of the channels' Euclidean norms */
    float shares[]; /* as `total`, for each of the band's taps alone */
};

/* The totals down the input channels of a block's weights, and where a segment's columns lie among them. */
struct surveyed {
    struct column_totals totals;
    int64_t weights;                      /* how many went into them */
    int64_t taps[3], starts[3], steps[3]; /* Tap r of an axis is at start + r * step. */
    int64_t phases, phase_stride, channels;
};

void finish_survey(const struct surveyed *surveyed, struct survey *survey);

#endif
