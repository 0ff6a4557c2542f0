/* The ordinary convolutions on which stock is faster than Tenon, as measured with AVX2 and with AVX-512. */
#include "registry/hosts/pytorch/hook.h"

#include <stdlib.h>

/* A weight of more elements than this does not stay in a core's L2, so reading it bounds a call on few cells. */
enum { LARGE_WEIGHT = 1 << 18, FEW_CELLS = 16 };

struct layer {
    int64_t cells; /* of the output, in all samples */
    int64_t taps, weight_elements;
    bool padded, strided;
};

static struct layer measure(const struct convolution *c) {
    struct layer layer = {.cells = c->x->shape[0], .taps = 1};
    for (int axis = 0; axis < c->x->ndim - 2; axis++) {
        const int64_t taps = c->weight->shape[axis + 2], padding = axis_value(c->padding, axis);
        const int64_t stride = axis_value(c->stride, axis), reach = (taps - 1) * axis_value(c->dilation, axis);
        const int64_t size = (c->x->shape[axis + 2] + 2 * padding - reach - 1) / stride + 1;
        if (__builtin_mul_overflow(layer.cells, size, &layer.cells)) layer.cells = INT64_MAX;
        layer.taps *= taps;
        layer.padded |= padding > 0;
        layer.strided |= stride > 1;
    }
    layer.weight_elements = c->weight->shape[0] * c->weight->shape[1] * layer.taps;
    return layer;
}

/* Bad shapes are for the plugin to name. */
static bool has_plain_ranks(const struct convolution *c) {
    return c->x->ndim >= 3 && c->x->ndim <= 5 && c->weight->ndim == c->x->ndim;
}

/* Other dtypes are mostly slow on stock. */
static bool is_comparable(const struct convolution *c) {
    return c->x->dtype.bits == 32 && has_plain_ranks(c);
}

static bool stock_multiplies_bf16(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx512bf16") && !getenv("ONEDNN_MAX_CPU_ISA");
#else
    return false;
#endif
}

/* With so few channels the plugin multiplies in f32, at half of such a CPU's rate. */
static bool is_long_bf16_stem(const struct convolution *c) {
    enum { FEW_CHANNELS = 3, MANY_OUTPUTS = 64, LONG_SUM = 128 };
    if (c->x->dtype.code != kDLBfloat || !has_plain_ranks(c) || c->x->shape[1] > FEW_CHANNELS) return false;
    return c->weight->shape[0] >= MANY_OUTPUTS && measure(c).taps * c->x->shape[1] >= LONG_SUM;
}

const char *why_forward_is_slower(const struct convolution *c) {
    if (is_long_bf16_stem(c) && stock_multiplies_bf16()) return "stock is faster on a bf16 stem with a long kernel";
    if (!is_comparable(c)) return NULL;
    const struct layer layer = measure(c);
    if (c->x->ndim == 3 && layer.padded && layer.cells <= FEW_CELLS && layer.weight_elements > LARGE_WEIGHT &&
        !frozen_has(c->weight))
        return "stock is faster on a few padded frames, unless the weight is frozen";
    return NULL;
}

const char *why_backward_is_slower(const struct convolution *c) {
    enum { SMALL_KERNEL = 3 * 3 };
    if (!is_comparable(c)) return NULL;
    const struct layer layer = measure(c);
    if (layer.cells == 1 && layer.weight_elements > LARGE_WEIGHT) return "stock is faster on a single output cell";
    if (c->x->ndim == 4 && c->groups > 1 && c->x->shape[0] > 1 && layer.taps == SMALL_KERNEL && !layer.strided &&
        looks_channels_last(c->x))
        return "stock is faster on a batch of channels-last images with groups and a 3x3 kernel";
    return NULL;
}
