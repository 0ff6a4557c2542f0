/* oneDNN's convolution and deconvolution of one tile of a fixed shape, so that a new input size compiles nothing. */
#ifndef TENON_ONEDNN_CONVOLUTION_H
#define TENON_ONEDNN_CONVOLUTION_H

#include "plugin/onednn/scratch.h"

/* One dense channels-last image of `dtype`, f32 or bf16, gives one of f32, with a bias. A convolution has no padding; a
 * deconvolution crops `crop` cells from the start, and what exceeds `out` from the end. Weights are of `dtype` too. All
 * fields are 64 bits wide so that shapes compare as bytes. */
struct convolution_shape {
    int64_t transposed, dtype, rank, inputs, outputs;
    struct {
        int64_t in, out, kernel, stride, dilation, crop;
    } axes[3];
};

struct convolution;

/* NULL if oneDNN has no fast kernel for it, or with errno ENOMEM if memory is short. */
struct convolution *convolution_acquire(const struct convolution_shape *shape);
void convolution_release(struct convolution *convolution);

size_t convolution_pack_bytes(const struct convolution *convolution);

/* Packs dense weights of (output channel, input channel, taps). This and the next fail only when memory is short. */
bool convolution_pack(const struct convolution *convolution, void *pack, const void *weights);

bool convolution_run(const struct convolution *convolution, const void *x, const void *pack, const float *bias,
                     float *y, float *scratch);

#endif
