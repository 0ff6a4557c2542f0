#include "plugin/ops/conv/geometry.h"

/* No axis is longer, cropped or not, so that index arithmetic has room in 64 bits. */
#define MAX_EXTENT ((int64_t)1 << 48)

static bool read_channels(struct call *call, const struct view *x, const struct view *weight, struct geometry *g) {
    const int64_t inputs = weight->shape[0];
    if (!dims_match(inputs, x->shape[1]))
        return INVALID(call, "weight has %" PRId64 " input channels but x has %" PRId64 "; they must be equal", inputs,
                       x->shape[1]);
    if (inputs != TENON_UNKNOWN && inputs % g->groups != 0)
        return INVALID(call, "groups is %" PRId64 "; it must divide the %" PRId64 " input channels", g->groups, inputs);
    g->batch = g->y_shape[0] = x->shape[0];
    g->in_channels = inputs / g->groups;
    g->out_channels = weight->shape[1];
    g->y_shape[1] = TENON_UNKNOWN;
    if (g->out_channels != TENON_UNKNOWN && __builtin_mul_overflow(g->out_channels, g->groups, &g->y_shape[1]))
        return INVALID(call, "groups is %" PRId64 ", which overflows the number of output channels", g->groups);
    return true;
}

/* `crop` is the cells taken from both ends, less the output padding. */
static bool size_output(struct call *call, struct axis *axis, int number, int64_t crop) {
    if (axis->kernel == 0 || axis->in == 0)
        return INVALID(call, "%s has size 0 on spatial axis %d; it must be at least 1", axis->in ? "weight" : "x",
                       number);
    axis->out = TENON_UNKNOWN;
    int64_t spread, reach;
    if (__builtin_mul_overflow(max64(axis->kernel - 1, 0), axis->dilation, &reach) || reach > MAX_EXTENT)
        return INVALID(call, "dilation is %" PRId64 " with %" PRId64 " taps; they must span at most 2^48 cells",
                       axis->dilation, axis->kernel);
    if (__builtin_mul_overflow(max64(axis->in - 1, 0), axis->stride, &spread) || spread > MAX_EXTENT)
        return INVALID(call, "stride is %" PRId64 " with %" PRId64 " inputs; they must span at most 2^48 cells",
                       axis->stride, axis->in);
    if (axis->in == TENON_UNKNOWN || axis->kernel == TENON_UNKNOWN) return true;
    axis->out = spread + reach + 1 - crop;
    if (axis->out < 1)
        return INVALID(
            call, "padding crops %" PRId64 " of the %" PRId64 " cells on spatial axis %d; at least one must remain",
            crop, spread + reach + 1, number);
    return true;
}

bool geometry_read(struct call *call, const struct view *x, const struct view *weight, struct geometry *g) {
    if (x->ndim < 3 || x->ndim > 5)
        return INVALID(call, "x has %d dimensions; it must have 3 to 5: batch, channels and spatial axes", x->ndim);
    if (weight->ndim != x->ndim)
        return INVALID(call, "weight has %d dimensions but x has %d; they must be equal", weight->ndim, x->ndim);
    g->rank = x->ndim - 2;
    int64_t stride[3], dilation[3], pad[3], pad_end[3], extra[3];
    attr_axes(call, ATTR_STRIDE, g->rank, 1, 1, stride);
    attr_axes(call, ATTR_DILATION, g->rank, 1, 1, dilation);
    attr_axes(call, ATTR_PADDING, g->rank, -MAX_EXTENT, 0, pad);
    attr_axes(call, attr_present(call, ATTR_PADDING_END) ? ATTR_PADDING_END : ATTR_PADDING, g->rank, -MAX_EXTENT, 0,
              pad_end);
    attr_axes(call, ATTR_OUTPUT_PADDING, g->rank, 0, 0, extra);
    g->groups = attr_int(call, ATTR_GROUPS, 1, MAX_EXTENT);
    if (call->status != TENON_OK || !read_channels(call, x, weight, g)) return false;

    const struct view x5 = view_as_5d(x), weight5 = view_as_5d(weight);
    for (int a = 0; a < 3; a++) {
        struct axis *axis = &g->axes[a];
        *axis = (struct axis){.in = x5.shape[a + 2],
                              .kernel = weight5.shape[a + 2],
                              .stride = stride[a],
                              .dilation = dilation[a],
                              .pad = pad[a]};
        const int number = a - (3 - g->rank);
        if (!size_output(call, axis, number, pad[a] + pad_end[a] - extra[a])) return false;
        if (number >= 0) g->y_shape[number + 2] = axis->out;
    }
    return true;
}
