/* Hooks for convolution, plain and transposed. The forward one stands at `_convolution`, which `convolution` calls:
 * that is the operator which TorchScript's tracer records, and so the one that a traced model runs. */
#include "registry/hosts/pytorch/hook.h"

enum { X, WEIGHT, BIAS, GEOMETRY };
enum { BACK_DY, BACK_X, BACK_WEIGHT, BACK_BIAS_SIZES, BACK_GEOMETRY, BACK_MASK = 10 };
enum { STRIDE, PADDING, DILATION, TRANSPOSED, OUTPUT_PADDING, GROUPS };

/* Packing a weight this small costs less than finding out if it is being trained. */
enum { SMALL_WEIGHT = 4096 };

/* The plugin takes more than stock does; what stock refuses must still raise its error. */
static bool read_geometry(struct hook_call *call, int first) {
    const struct argument *args = call->args + first;
    const uint8_t kind = call->inputs[0].dl.dtype.code;
    if (kind != kDLFloat && kind != kDLBfloat) return hook_decline(call, "the tensors do not hold floats");
    for (size_t i = 1; i < call->input_count; i++)
        if (!same_dtype(call->inputs[i].dl.dtype, call->inputs[0].dl.dtype))
            return hook_decline(call, "the tensors differ in dtype");
    const bool transposed = args[TRANSPOSED].values[0];
    const struct argument *extra = &args[OUTPUT_PADDING];
    for (int axis = 0; axis < 3; axis++) {
        const int64_t cells = axis_value(extra, axis);
        if (cells >= axis_value(&args[STRIDE], axis) && cells >= axis_value(&args[DILATION], axis))
            return hook_decline(call, "output_padding is below neither the stride nor the dilation");
        if (cells < 0 || (extra->count != 1 && extra->count != call->inputs[0].dl.ndim - 2))
            return hook_decline(call, "output_padding is negative or has the wrong length");
    }
    return hook_attr(call, "stride", first + STRIDE, 1) && hook_attr(call, "padding", first + PADDING, 0) &&
           hook_attr(call, "dilation", first + DILATION, 1) && hook_attr(call, "groups", first + GROUPS, 1) &&
           (!transposed || hook_attr(call, "output_padding", first + OUTPUT_PADDING, 0));
}

/* x, the weight and one more argument come just before the geometry. */
static bool gains(const struct hook_call *call, int x_arg, const char *(*why_slower)(const struct convolution *)) {
    const struct argument *args = call->args + x_arg + GEOMETRY;
    if (args[TRANSPOSED].values[0]) return true;
    const char *why =
        why_slower(&(struct convolution){&call->inputs[x_arg].dl, &call->inputs[x_arg + 1].dl, &args[STRIDE],
                                         &args[PADDING], &args[DILATION], args[GROUPS].values[0]});
    return !why || hook_decline(call, why);
}

/* Stock runs 1D as 2D with a height of 1. */
static bool looks_channels_last_as_2d(const struct tensor *tensor) {
    int64_t shape[] = {tensor->shape[0], tensor->shape[1], 1, tensor->shape[2]};
    int64_t strides[] = {tensor->strides[0], tensor->strides[1], shape[3] * tensor->strides[2], tensor->strides[2]};
    return looks_channels_last(&(DLTensor){.ndim = 4, .shape = shape, .strides = strides});
}

/* The layout of stock's results. */
static bool stock_is_channels_last(const struct hook_call *call, int x_arg) {
    const struct tensor *x = &call->inputs[x_arg], *weight = x + 1;
    if (x->dl.ndim == 3 && weight->dl.ndim == 3) {
        /* A 1D x is made contiguous first. */
        return (is_contiguous(&x->dl) && looks_channels_last_as_2d(x)) || looks_channels_last_as_2d(weight);
    }
    return (looks_channels_last(&x->dl) || looks_channels_last(&weight->dl)) &&
           (x->dl.ndim == 4 || stock_keeps_channels_last_3d(call, x_arg));
}

static bool is_training(const struct hook_call *call) {
    if (hook_scope == SCOPE_TRAINING) return true;
    if (!shim.grad_mode_is_enabled()) return false;
    const DLTensor *weight = &call->inputs[WEIGHT].dl;
    int64_t elements = 1;
    for (int d = 0; d < weight->ndim; d++) elements *= weight->shape[d];
    return elements <= SMALL_WEIGHT || (!frozen_has(weight) && is_being_trained(call, WEIGHT));
}

static bool take_forward(struct hook_call *call) {
    if (call->args[GEOMETRY + TRANSPOSED].values[0]) call->op = "conv_transpose";
    if (!hook_input(call, X) || !hook_input(call, WEIGHT) || (call->args[BIAS].tensor && !hook_input(call, BIAS)) ||
        !read_geometry(call, GEOMETRY) || !gains(call, X, why_forward_is_slower))
        return false;
    hook_output(call, true, stock_is_channels_last(call, X));
    return hook_run(call, is_training(call) ? TENON_RUN_WEIGHTS_CHANGE : 0);
}

static bool take_backward(struct hook_call *call) {
    const int64_t *wanted = call->args[BACK_MASK].values;
    if (call->args[BACK_GEOMETRY + TRANSPOSED].values[0]) call->op = "conv_transpose_backward";
    if (!hook_input(call, BACK_DY) || !hook_input(call, BACK_X) || !hook_input(call, BACK_WEIGHT)) return false;
    if (wanted[1]) frozen_drop(call->inputs[BACK_WEIGHT].dl.data); /* An optimizer is about to change it. */
    if (!read_geometry(call, BACK_GEOMETRY) || !gains(call, BACK_X, why_backward_is_slower)) return false;
    const bool channels_last = stock_is_channels_last(call, BACK_X);
    for (int i = 0; i < 3; i++) hook_output(call, wanted[i], channels_last);
    return hook_run(call, wanted[1] ? TENON_RUN_WEIGHTS_CHANGE : 0);
}

static bool pass_backward(struct hook_call *call) {
    const struct argument *args = call->args, *bias = &args[BACK_BIAS_SIZES];
    const int64_t *bias_sizes = bias->values, *wanted = args[BACK_MASK].values;
    const int32_t mask[] = {(int32_t)wanted[0], (int32_t)wanted[1], (int32_t)wanted[2]};
    const struct argument *g = args + BACK_GEOMETRY;
    return shim.cpu_convolution_backward(
               args[BACK_DY].tensor, args[BACK_X].tensor, args[BACK_WEIGHT].tensor, bias->is_list ? &bias_sizes : NULL,
               bias->count, g[STRIDE].values, g[STRIDE].count, g[PADDING].values, g[PADDING].count, g[DILATION].values,
               g[DILATION].count, (int32_t)g[TRANSPOSED].values[0], g[OUTPUT_PADDING].values, g[OUTPUT_PADDING].count,
               g[GROUPS].values[0], mask, 3, &call->results[0], &call->results[1], &call->results[2]) == 0;
}

DEFINE_NAMED_HOOK(convolution, "_convolution", .op = "conv", .signature = "TTtLLLiLiiiii", .results = 1,
                  .take = take_forward);
DEFINE_HOOK(convolution_backward, .op = "conv_backward", .signature = "TTTlLLLiLiL", .results = 3,
            .take = take_backward, .pass = pass_backward);
