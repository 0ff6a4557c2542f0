#include "plugin/ops/conv/schema.h"

/* No axis is longer, cropped or not, so that index arithmetic has room in 64 bits. */
#define MAX_EXTENT ((int64_t)1 << 48)

static const char *const mode_names[] = {"zeros", "reflect", "replicate", "circular"};

/* The weight's first dimension holds the channels of all groups, and its second those of one. */
static bool read_channels(struct call *call, const struct view *x, const struct view *weight, struct geometry *g,
                          int64_t *y_channels) {
    const int64_t first = weight->shape[0], second = weight->shape[1];
    int64_t all_second = TENON_UNKNOWN;
    if (second != TENON_UNKNOWN && __builtin_mul_overflow(second, g->groups, &all_second))
        return INVALID(call, "groups is %" PRId64 ", which overflows the number of %s channels", g->groups,
                       g->transposed ? "output" : "input");
    const int64_t inputs = g->transposed ? first : all_second;
    if (!dims_match(inputs, x->shape[1]) && !g->transposed && g->groups > 1)
        return INVALID(call,
                       "weight has %" PRId64 " input channels for each of %" PRId64 " groups but x has %" PRId64
                       "; it must have %" PRId64,
                       second, g->groups, x->shape[1], inputs);
    if (!dims_match(inputs, x->shape[1]))
        return INVALID(call, "weight has %" PRId64 " input channels but x has %" PRId64 "; they must be equal", inputs,
                       x->shape[1]);
    if (first != TENON_UNKNOWN && first % g->groups != 0)
        return INVALID(call, "groups is %" PRId64 "; it must divide the %" PRId64 " %s channels", g->groups, first,
                       g->transposed ? "input" : "output");
    g->in_channels = g->transposed ? first / g->groups : second;
    g->out_channels = g->transposed ? second : first / g->groups;
    *y_channels = g->transposed ? all_second : first;
    return true;
}

static bool check_taps(struct call *call, const struct axis *axis, int number) {
    if (axis->kernel == 0) return INVALID(call, "weight has size 0 on spatial axis %d; it must be at least 1", number);
    int64_t reach;
    if (__builtin_mul_overflow(max64(axis->kernel - 1, 0), axis->dilation, &reach) || reach > MAX_EXTENT)
        return INVALID(call, "dilation is %" PRId64 " with %" PRId64 " taps; they must span at most 2^48 cells",
                       axis->dilation, axis->kernel);
    return true;
}

/* `crop` is the cells taken from both ends, less the output padding. */
static bool size_transposed(struct call *call, struct axis *axis, int number, int64_t crop) {
    int64_t spread;
    if (__builtin_mul_overflow(axis->in == TENON_UNKNOWN ? 0 : axis->in - 1, axis->stride, &spread) ||
        spread > MAX_EXTENT)
        return INVALID(call, "stride is %" PRId64 " with %" PRId64 " inputs; they must span at most 2^48 cells",
                       axis->stride, axis->in);
    if (axis->in == TENON_UNKNOWN || axis->kernel == TENON_UNKNOWN) return true;
    axis->out = spread + kernel_reach(axis) + 1 - crop;
    if (axis->out < 1 && axis->in == 0)
        return INVALID(call, "x has size 0 on spatial axis %d, which leaves no output; it must be at least 1", number);
    if (axis->out < 1)
        return INVALID(
            call, "padding crops %" PRId64 " of the %" PRId64 " cells on spatial axis %d; at least one must remain",
            crop, axis->out + crop, number);
    return true;
}

static bool check_padding(struct call *call, enum padding_mode mode, int64_t in, int number, const char *name,
                          int64_t pad) {
    if (pad > MAX_EXTENT) return INVALID(call, "%s is %" PRId64 "; it must be at most 2^48", name, pad);
    if (mode != PAD_ZEROS && pad < 0)
        return INVALID(call, "%s is %" PRId64 "; in %s mode it must not be negative", name, pad, mode_names[mode]);
    if (mode != PAD_ZEROS && in == 0)
        return INVALID(call, "x has size 0 on spatial axis %d; in %s mode it must be at least 1", number,
                       mode_names[mode]);
    const int64_t most = mode == PAD_REFLECT ? in - 1 : in;
    if ((mode == PAD_REFLECT || mode == PAD_CIRCULAR) && in != TENON_UNKNOWN && pad > most)
        return INVALID(call,
                       "%s is %" PRId64 " but x has %" PRId64
                       " cells on spatial axis %d; in %s mode it must be at most %" PRId64,
                       name, pad, in, number, mode_names[mode], most);
    return true;
}

static bool size_convolved(struct call *call, enum padding_mode mode, struct axis *axis, int number, int64_t pad_end) {
    if (!check_padding(call, mode, axis->in, number, "padding", axis->pad) ||
        !check_padding(call, mode, axis->in, number, "padding_end", pad_end))
        return false;
    if (axis->in == TENON_UNKNOWN || axis->kernel == TENON_UNKNOWN) return true;
    const int64_t padded = axis->in + axis->pad + pad_end;
    if (padded <= kernel_reach(axis))
        return INVALID(
            call, "x has %" PRId64 " cells on spatial axis %d with its padding; the kernel needs at least %" PRId64,
            padded, number, kernel_reach(axis) + 1);
    axis->out = (padded - kernel_reach(axis) - 1) / axis->stride + 1;
    return true;
}

bool geometry_read(struct call *call, bool transposed, const struct view *x, const struct view *weight,
                   struct geometry *g, int64_t y_shape[5]) {
    if (x->ndim < 3 || x->ndim > 5)
        return INVALID(call, "x has %d dimensions; it must have 3 to 5: batch, channels and spatial axes", x->ndim);
    if (weight->ndim != x->ndim)
        return INVALID(call, "weight has %d dimensions but x has %d; they must be equal", weight->ndim, x->ndim);
    *g = (struct geometry){.transposed = transposed, .rank = x->ndim - 2, .batch = y_shape[0] = x->shape[0]};
    int64_t stride[3], dilation[3], pad[3], pad_end[3], extra[3] = {0};
    attr_axes(call, ATTR_STRIDE, g->rank, 1, 1, stride);
    attr_axes(call, ATTR_DILATION, g->rank, 1, 1, dilation);
    attr_axes(call, ATTR_PADDING, g->rank, -MAX_EXTENT, 0, pad);
    attr_axes(call, attr_present(call, ATTR_PADDING_END) ? ATTR_PADDING_END : ATTR_PADDING, g->rank, -MAX_EXTENT, 0,
              pad_end);
    if (transposed) attr_axes(call, ATTR_OUTPUT_PADDING, g->rank, 0, 0, extra);
    else g->padding_mode = attr_choice(call, ATTR_PADDING_MODE, "zeros, reflect, replicate, circular");
    g->groups = attr_int(call, ATTR_GROUPS, 1, MAX_EXTENT);
    if (call->status != TENON_OK || !read_channels(call, x, weight, g, &y_shape[1])) return false;

    const struct view x5 = view_as_5d(x), weight5 = view_as_5d(weight);
    for (int a = 0; a < 3; a++) {
        struct axis *axis = &g->axes[a];
        *axis = (struct axis){x5.shape[a + 2], TENON_UNKNOWN, weight5.shape[a + 2], stride[a], dilation[a], pad[a]};
        const int number = a - (3 - g->rank);
        if (!check_taps(call, axis, number) ||
            !(transposed ? size_transposed(call, axis, number, pad[a] + pad_end[a] - extra[a])
                         : size_convolved(call, g->padding_mode, axis, number, pad_end[a])))
            return false;
        if (number >= 0) y_shape[number + 2] = axis->out;
    }
    return true;
}
