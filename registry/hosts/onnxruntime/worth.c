#include "registry/hosts/onnxruntime/worth.h"

#include <math.h>

/* What a call of `graph` costs beside its arithmetic, in the multiply-adds that the stock provider does meanwhile. */
#define REGION_MULTIPLIES 400e3

bool is_convolution(const struct vertex *vertex) {
    return vertex_is(vertex, "Conv") || vertex_is(vertex, "ConvTranspose");
}

/* Of a node's convolution; infinity if a size is not known. */
static double count_multiplies(const struct vertex *vertex) {
    if (!is_convolution(vertex)) return 0;
    const struct tensor *weight = &vertex->inputs[1]->tensor;
    const struct tensor *cells = vertex_is(vertex, "Conv") ? &vertex->outputs[0]->tensor : &vertex->inputs[0]->tensor;
    if (!tensor_is_static(weight) || !tensor_is_static(cells)) return INFINITY;
    return tensor_elements(cells) * tensor_elements(weight) / fmax(1, (double)weight->shape[0]);
}

/* A 2D layer on which no transform saves products: a pointwise one, or small windows over one or a few channels. */
static bool is_plain_image_layer(const struct vertex *vertex) {
    enum { FEW_CHANNELS = 4, SMALL_WINDOW = 3 * 3, BLOCK = 8 };
    const struct tensor *weight = &vertex->inputs[1]->tensor;
    if (!vertex_is(vertex, "Conv") || !vertex->inputs[1]->is_constant || weight->ndim != 4 || weight->dtype.bits != 32)
        return false;
    const int64_t taps = weight->shape[2] * weight->shape[3];
    return taps == 1 || (taps <= SMALL_WINDOW && weight->shape[1] <= FEW_CHANNELS && weight->shape[0] % BLOCK == 0);
}

/* What the stock provider fuses into such layers or runs in their blocked layout, and a classifier's last few nodes. */
static bool is_cheap_between_layers(const struct vertex *vertex) {
    static const char *const types[] = {
        "Relu", "Clip", "Add", "MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Reshape", "Squeeze"};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (vertex_is(vertex, types[i])) return true;
    return vertex->outputs[0] && vertex->outputs[0]->is_known;
}

const char *why_stock_is_quicker(struct vertex *const *members, size_t count) {
    double multiplies = 0;
    size_t plain_layers = 0, cheap_nodes = 0;
    for (size_t m = 0; m < count; m++) {
        multiplies += count_multiplies(members[m]);
        if (is_convolution(members[m])) plain_layers += is_plain_image_layer(members[m]);
        else cheap_nodes += is_cheap_between_layers(members[m]);
    }
    if (multiplies < REGION_MULTIPLIES) return "its region is so small that the stock provider is quicker";
    /* With one layer, the stock provider's changes of layout outweigh what it gains in between. */
    if (plain_layers > 1 && plain_layers + cheap_nodes == count)
        return "its region has only pointwise and depthwise layers, at which the stock provider is quicker";
    return NULL;
}
