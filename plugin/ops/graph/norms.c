/* Sums over axes, and the norms that are made of them: moments, a few nodes on those, and one pass over the tensor. */
#include "plugin/ops/graph/statement.h"

#include <string.h>

static struct node *moment(struct graph *g, struct node *x, unsigned axes, int64_t group, double correction,
                           int which) {
    struct node *node = node_draft(g, NODE_MOMENTS, 1, &x);
    if (!node) return NULL;
    node->is.moments.axes = axes;
    node->is.moments.group = group;
    node->is.moments.correction = correction;
    for (int d = 0; d < x->ndim; d++)
        if (axes >> d & 1) node->shape[d] = 1;
    node = node_add(g, node);
    return node ? node_result(g, node, which, DTYPE_F32, node->ndim, node->shape) : NULL;
}

/* The x of which this is square(x - mean(x)) over those axes, or NULL. */
static struct node *deviation_of(const struct node *square, unsigned axes) {
    if (!is_map(square, VECTOR_SQUARE) || !is_map(square->operands[0], VECTOR_SUB)) return NULL;
    struct node *x = square->operands[0]->operands[0], *mean = square->operands[0]->operands[1];
    if (mean->kind != NODE_RESULT || mean->is.index != RESULT_MEAN) return NULL;
    const struct node *moments = mean->operands[0];
    const bool same = moments->kind == NODE_MOMENTS && moments->operands[0] == x && moments->is.moments.axes == axes;
    return same && moments->is.moments.group == 1 ? x : NULL;
}

static unsigned axes_from(int first, int ndim) {
    return (1U << ndim) - (1U << first);
}

static unsigned read_axes(struct statement *s, const struct node *x) {
    const struct integer_list list = axes_attribute(s, "axes", x->ndim, x->ndim);
    unsigned axes = 0;
    for (int i = 0; i < list.count; i++) axes |= 1U << list.at[i];
    return axes;
}

static struct node *drop_axes(struct statement *s, struct node *reduced, unsigned axes) {
    if (integer(s, "keepdims", 1, 0, 1) || !reduced) return reduced;
    int64_t shape[TENON_MAX_RANK];
    int ndim = 0;
    for (int d = 0; d < reduced->ndim; d++)
        if (!(axes >> d & 1)) shape[ndim++] = reduced->shape[d];
    return node_reshape(s->g, reduced, ndim, shape);
}

struct node *lower_reduction(struct statement *s) {
    struct node *x = operand(s, 0);
    if (!x) return NULL;
    const unsigned axes = read_axes(s, x);
    struct node *centred = s->code == RESULT_MEAN && s->g->fuse ? deviation_of(x, axes) : NULL;
    if (centred) return drop_axes(s, moment(s->g, centred, axes, 1, 0, RESULT_VARIANCE), axes);
    const double correction = s->code == RESULT_VARIANCE ? real(s, "correction", 0) : 0;
    return drop_axes(s, moment(s->g, x, axes, 1, correction, s->code), axes);
}

static struct node *l2_norm(struct graph *g, struct node *x, unsigned axes) {
    return node_unary(g, VECTOR_SQRT, moment(g, node_unary(g, VECTOR_SQUARE, x), axes, 1, 0, RESULT_SUM));
}

struct node *lower_l2_norm(struct statement *s) {
    struct node *x = operand(s, 0);
    const unsigned axes = x ? read_axes(s, x) : 0;
    return drop_axes(s, l2_norm(s->g, x, axes), axes);
}

struct node *lower_weight_norm(struct statement *s) {
    struct node *v = operand(s, 0), *gain = operand(s, 1);
    if (!v || !gain) return NULL;
    const unsigned axes = axes_from(0, v->ndim) & ~(1U << axis_attribute(s, 0, v->ndim));
    return node_binary(s->g, VECTOR_MUL, v, node_binary(s->g, VECTOR_DIV, gain, l2_norm(s->g, v, axes)));
}

/* (x - mean) / sqrt(variance + epsilon) * scale + bias. The last two may be NULL. */
static struct node *normalize(struct graph *g, struct node *x, struct node *mean, struct node *variance, double epsilon,
                              struct node *scale, struct node *bias) {
    struct node *factor = node_unary(g, VECTOR_RSQRT, node_map(g, VECTOR_LINEAR, 1, &variance, 1, epsilon));
    if (scale) factor = node_binary(g, VECTOR_MUL, factor, scale);
    return node_map(g, MAP_NORMALIZE, 4, (struct node *[]){x, mean, factor, bias ? bias : node_number(g, 0)}, 0, 0);
}

static struct node *standardize(struct graph *g, struct node *x, unsigned axes, int64_t group, double epsilon,
                                struct node *scale, struct node *bias) {
    struct node *mean = moment(g, x, axes, group, 0, RESULT_MEAN);
    return normalize(g, x, mean, moment(g, x, axes, group, 0, RESULT_VARIANCE), epsilon, scale, bias);
}

/* A list with a value for each channel, or for each run of `repeat` channels, shaped to broadcast along x's. */
static struct node *along_channels(struct graph *g, struct node *list, int64_t repeat, const struct node *x) {
    if (!list) return NULL;
    int64_t shape[TENON_MAX_RANK] = {list->shape[0], 1, 1, 1, 1, 1, 1, 1};
    if (repeat > 1) {
        list = node_expand(g, node_reshape(g, list, 2, shape), 2, (int64_t[]){shape[0], repeat});
        shape[0] *= repeat;
    }
    return node_reshape(g, list, x->ndim - 1, shape);
}

static struct node *channel_operand(struct statement *s, int index, const char *name) {
    const struct node *x = s->operands[0];
    struct node *list = optional_operand(s, index);
    if (list && (list->ndim != 1 || !dims_match(list->shape[0], x->shape[1])))
        return REFUSE(s->g, "%s has shape %s but x has %s; it must have a value for each channel", name,
                      shape_text(list->ndim, list->shape).text, shape_text(x->ndim, x->shape).text);
    return along_channels(s->g, list, 1, x);
}

static struct node *with_channels(struct statement *s, int least) {
    struct node *x = operand(s, 0);
    return x && x->ndim < least ? REFUSE(s->g, "x has %d dimensions; it must have at least %d", x->ndim, least) : x;
}

struct node *lower_batch_norm(struct statement *s) {
    struct node *x = with_channels(s, 2);
    if (!x || !operand(s, 3) || !operand(s, 4)) return NULL;
    struct node *scale = channel_operand(s, 1, "scale"), *bias = channel_operand(s, 2, "bias");
    struct node *mean = channel_operand(s, 3, "mean"), *variance = channel_operand(s, 4, "variance");
    return normalize(s->g, x, mean, variance, real(s, "epsilon", 1e-5), scale, bias);
}

static struct node *norm_groups(struct statement *s, struct node *x, int64_t group) {
    struct node *scale = channel_operand(s, 1, "scale"), *bias = channel_operand(s, 2, "bias");
    return standardize(s->g, x, axes_from(2, x->ndim), group, real(s, "epsilon", 1e-5), scale, bias);
}

struct node *lower_instance_norm(struct statement *s) {
    struct node *x = with_channels(s, 3);
    if (!x) return NULL;
    const struct origin origin = {ORIGIN_INSTANCE_NORM, x, .scale = optional_operand(s, 1),
                                  .bias = optional_operand(s, 2), .epsilon = real(s, "epsilon", 1e-5)};
    return with_origin(s->g, norm_groups(s, x, 1), origin);
}

struct node *lower_group_norm(struct statement *s) {
    struct node *x = with_channels(s, 2);
    const int64_t groups = integer(s, "groups", 0, 1, MAX_ELEMENTS);
    if (!x) return NULL;
    if (x->shape[1] > 0 && x->shape[1] % groups != 0)
        return REFUSE(s->g, "groups is %" PRId64 " but x has %" PRId64 " channels; it must divide them", groups,
                      x->shape[1]);
    return norm_groups(s, x, max64(x->shape[1] / groups, 1));
}

struct node *as_group_norm(struct graph *g, const struct node *x, int ndim, const int64_t *shape) {
    const struct origin *norm = x->origin;
    if (!norm || norm->kind != ORIGIN_INSTANCE_NORM || norm->x->kind != NODE_RESHAPE || node_elements(x) == 0)
        return NULL;
    struct node *whole = norm->x->operands[0];
    if (ndim < 2 || whole->ndim != ndim || memcmp(whole->shape, shape, ndim * sizeof(int64_t)) != 0 ||
        shape[0] != x->shape[0] || shape[1] % x->shape[1] != 0)
        return NULL;
    const int64_t group = shape[1] / x->shape[1];
    struct node *scale = along_channels(g, norm->scale, group, whole),
                *bias = along_channels(g, norm->bias, group, whole);
    return standardize(g, whole, axes_from(2, ndim), group, norm->epsilon, scale, bias);
}

struct node *lower_layer_norm(struct statement *s) {
    struct node *x = operand(s, 0), *scale = optional_operand(s, 1), *bias = optional_operand(s, 2);
    if (!x) return NULL;
    const unsigned axes = axes_from(axis_attribute(s, -1, x->ndim), x->ndim);
    struct node *y = standardize(s->g, x, axes, 1, real(s, "epsilon", 1e-5), NULL, NULL);
    if (scale) y = node_binary(s->g, VECTOR_MUL, y, scale);
    return bias ? node_binary(s->g, VECTOR_ADD, y, bias) : y;
}
