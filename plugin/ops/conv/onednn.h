/* oneDNN's own convolution or deconvolution, on staged windows of one fixed shape for each weight. */
#ifndef TENON_CONV_ONEDNN_H
#define TENON_CONV_ONEDNN_H

#include "plugin/onednn/convolution.h"
#include "plugin/ops/conv/algorithm.h"
#include "plugin/ops/conv/polyphase.h"

/* A tile is a box of cells of one image, with all phases and channels. Those at the edges are computed whole. */
struct onednn_plan {
    struct outline outline;
    struct polyphase axes[3];
    struct tiling tiling;
    struct convolution_shape shape;
    size_t pack_bytes;
    int64_t at_source, at_sums, at_spare, at_onednn; /* floats into a worker's scratch */
};

extern const struct algorithm onednn_algorithm;

#endif
