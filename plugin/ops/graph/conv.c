/* Convolution and transposed convolution as nodes. */
#include "plugin/ops/graph/statement.h"

#include <string.h>

enum auto_pad { AUTO_PAD_NONE, SAME_UPPER, SAME_LOWER };

static bool read_channels(struct statement *s, struct geometry *g, int64_t *channels) {
    const struct node *x = s->operands[0], *weight = s->operands[1], *bias = optional_operand(s, 2);
    const int64_t groups = g->groups = integer(s, "groups", 1, 1, MAX_ELEMENTS);
    if (weight->ndim != x->ndim)
        return REFUSE(s->g, "weight has %d dimensions but x has %d; they must be equal", weight->ndim, x->ndim);
    const int64_t whole = weight->shape[0], of_group = weight->shape[1];
    if (whole != TENON_UNKNOWN && whole % groups != 0)
        return REFUSE(s->g, "groups is %" PRId64 "; it must divide the weight's first size, %" PRId64, groups, whole);
    const int64_t all = shape_elements(2, (int64_t[]){of_group, groups}), in = g->transposed ? whole : all;
    *channels = g->transposed ? all : whole;
    if (!dims_match(in, x->shape[DIM_C]))
        return REFUSE(s->g, "weight has %" PRId64 " input channels but x has %" PRId64 "; they must be equal", in,
                      x->shape[DIM_C]);
    if (bias && (bias->ndim != 1 || !dims_match(bias->shape[0], *channels)))
        return REFUSE(s->g, "bias has shape %s; it must have a value for each of the %" PRId64 " output channels",
                      shape_text(bias->ndim, bias->shape).text, *channels);
    g->batch = x->shape[DIM_N];
    g->in_channels = in / groups;
    g->out_channels = *channels / groups;
    return true;
}

/* Sets `out`, and with auto_pad the padding. `end` is the padding at the end, less any output padding. */
static bool size_axis(struct graph *graph, const struct geometry *g, struct axis *axis, int64_t end,
                      enum auto_pad auto_pad) {
    const int number = (int)(axis - g->axes) - (3 - g->rank);
    axis->out = TENON_UNKNOWN;
    if (axis->kernel == 0) return REFUSE(graph, "weight has no taps on spatial axis %d; it needs one", number);
    if (axis->in == TENON_UNKNOWN || axis->kernel == TENON_UNKNOWN) return true;
    if ((double)axis->kernel * (double)axis->dilation > (double)MAX_ELEMENTS ||
        (double)axis->in * (double)axis->stride > (double)MAX_ELEMENTS)
        return DECLINE(graph, "the inputs or the taps of spatial axis %d span over 2^48 cells, which is the limit",
                       number);
    const int64_t reach = kernel_reach(axis);
    if (auto_pad) {
        const int64_t total = max64((ceil_div(axis->in, axis->stride) - 1) * axis->stride + reach + 1 - axis->in, 0);
        axis->pad = (total + (auto_pad == SAME_LOWER)) / 2;
        end = total - axis->pad;
    }
    if (g->transposed) axis->out = (axis->in - 1) * axis->stride + reach + 1 - axis->pad - end;
    else axis->out = floor_div(axis->in + axis->pad + end - reach - 1, axis->stride) + 1;
    if (axis->out < (axis->in > 0))
        return REFUSE(graph, "x has %" PRId64 " cells on spatial axis %d, which leaves no output; it needs one",
                      axis->in, number);
    const int64_t most = g->padding_mode == PAD_REPLICATE ? INT64_MAX : axis->in - (g->padding_mode == PAD_REFLECT);
    if (g->padding_mode != PAD_ZEROS && (axis->in == 0 || max64(axis->pad, end) > most || min64(axis->pad, end) < 0))
        return REFUSE(graph,
                      "x has %" PRId64
                      " cells on spatial axis %d; padding_mode must add cells, and mirror or wrap them only once",
                      axis->in, number);
    return true;
}

/* Reads the input of a pad or of a nearest resize in its place. */
static struct node *look_through(struct node *x, union parameters *is, bool unpadded) {
    struct geometry *g = &is->conv.g;
    const struct origin *origin = x->origin;
    if (origin && origin->kind == ORIGIN_PAD && !g->transposed &&
        (unpadded || (origin->mode == PAD_ZEROS && g->padding_mode == PAD_ZEROS))) {
        g->padding_mode = origin->mode;
        for (int a = 0; a < 3; a++) {
            g->axes[a].in -= origin->before[a] + origin->after[a];
            g->axes[a].pad += origin->before[a];
        }
        x = origin->x;
        origin = x->origin;
    }
    const bool repeated = origin && origin->kind == ORIGIN_REPEAT;
    for (int a = 0; a < 3; a++) is->conv.repeat[a] = repeated ? origin->repeat[a] : 1;
    return repeated ? origin->x : x;
}

/* With no terms to sum, each cell is its bias. */
static struct node *bias_alone(struct graph *g, struct node *bias, int ndim, const int64_t *shape) {
    bias = bias ? node_reshape(g, bias, ndim - 1, (int64_t[]){shape[DIM_C], 1, 1, 1}) : node_number(g, 0);
    return node_expand(g, bias, ndim, shape);
}

struct node *lower_conv(struct statement *s) {
    struct node *x = operand(s, 0), *weight = operand(s, 1), *bias = optional_operand(s, 2);
    if (!expect_image(s->g, x)) return NULL;
    struct node *node = node_draft(s->g, NODE_CONV, bias ? 3 : 2, s->operands);
    if (!node) return NULL;
    struct geometry *g = &node->is.conv.g;
    const int rank = g->rank = x->ndim - 2;
    int64_t stride[3] = {1, 1, 1}, dilation[3] = {1, 1, 1}, pad[3] = {0}, end[3] = {0}, added[3] = {0};
    enum auto_pad auto_pad = AUTO_PAD_NONE;
    spatial_attribute(s, "stride", rank, 1, stride);
    spatial_attribute(s, "dilation", rank, 1, dilation);
    spatial_attribute(s, "padding", rank, -MAX_ELEMENTS, pad);
    if (!spatial_attribute(s, "padding_end", rank, -MAX_ELEMENTS, end)) memcpy(end, pad, sizeof pad);
    g->transposed = s->code;
    if (g->transposed) {
        spatial_attribute(s, "output_padding", rank, 0, added);
    } else {
        g->padding_mode = choice(s, "padding_mode", "zeros, reflect, replicate, circular");
        auto_pad = choice(s, "auto_pad", "none, same_upper, same_lower");
    }
    if (!read_channels(s, g, &node->shape[DIM_C])) return NULL;
    bool unpadded = !auto_pad;
    for (int a = 0, d = rank - 1; a < 3; a++, d++) {
        g->axes[a] = (struct axis){1, 1, 1, stride[a], dilation[a], pad[a]};
        if (d < DIM_D) continue;
        g->axes[a].in = x->shape[d];
        g->axes[a].kernel = weight->shape[d];
        if (!size_axis(s->g, g, &g->axes[a], end[a] - added[a], auto_pad)) return NULL;
        node->shape[d] = g->axes[a].out;
        unpadded &= pad[a] == 0 && end[a] == 0;
    }
    if (node_elements(x) == 0 || node_elements(weight) == 0) return bias_alone(s->g, bias, node->ndim, node->shape);
    node->operands[0] = look_through(x, &node->is, unpadded);
    node->by_pixel = true;
    return node_add(s->g, node);
}
