/* Convolution and transposed convolution as nodes. */
#include "plugin/ops/graph/statement.h"

#include "plugin/ops/conv/schema.h"

extern const struct op conv_op, conv_transpose_op;

enum auto_pad { AUTO_PAD_NONE, SAME_UPPER, SAME_LOWER };

/* The padding with which each axis has its size over the stride, rounded up. */
static void pad_to_same(struct statement *s, enum auto_pad auto_pad, int64_t before[3], int64_t after[3]) {
    const struct node *x = s->operands[0], *weight = s->operands[1];
    const int rank = x->ndim - 2;
    int64_t stride[3] = {1, 1, 1}, dilation[3] = {1, 1, 1};
    spatial_attribute(s, "stride", rank, 1, stride);
    spatial_attribute(s, "dilation", rank, 1, dilation);
    for (int i = 0, a = 3 - rank; i < rank; i++, a++) {
        const int64_t in = x->shape[DIM_D + i], taps = weight->shape[DIM_D + i];
        const int64_t reach = min64(shape_elements(2, (int64_t[]){max64(taps - 1, 0), dilation[a]}), MAX_ELEMENTS);
        const int64_t total = max64((ceil_div(in, stride[a]) - 1) * stride[a] + reach + 1 - in, 0);
        before[i] = (total + (auto_pad == SAME_LOWER)) / 2;
        after[i] = total - before[i];
    }
}

/* Sets the node's geometry and shape, by the operator's own rules. */
static bool read_geometry(struct statement *s, struct node *node) {
    const struct node *x = s->operands[0], *weight = s->operands[1];
    const TenonOperator *op = s->code ? &conv_transpose_op.record : &conv_op.record;
    char message[256];
    struct call call = {op, .context = {.message = message, sizeof message}, .nesting.parent = s->g->call};
    TenonAttr attrs[ATTR_GROUPS + 1];
    bool unknown_sizes = false;
    for (int i = 0; i <= ATTR_GROUPS; i++) {
        attrs[i] = operator_attribute(s, &op->attrs[i].value, &unknown_sizes);
        call.attrs[i] = &attrs[i];
    }
    int64_t pads[2][3];
    const enum auto_pad auto_pad = s->code ? AUTO_PAD_NONE : choice(s, "auto_pad", "none, same_upper, same_lower");
    if (auto_pad) pad_to_same(s, auto_pad, pads[0], pads[1]);
    for (int end = 0; auto_pad && end < 2; end++) {
        attrs[ATTR_PADDING + end].values = pads[end];
        attrs[ATTR_PADDING + end].count = x->ndim - 2;
    }
    const struct view x_view = view_dense(NULL, DTYPE_F32, x->ndim, x->shape),
                      weight_view = view_dense(NULL, DTYPE_F32, weight->ndim, weight->shape);
    struct geometry read = {0}, *g = &node->is.conv.g;
    geometry_read(&call, s->code, &x_view, &weight_view, &read, node->shape);
    /* Field by field, since the struct's padding is hashed too. */
    g->transposed = read.transposed, g->padding_mode = read.padding_mode, g->rank = read.rank;
    g->batch = read.batch, g->groups = read.groups, g->in_channels = read.in_channels,
    g->out_channels = read.out_channels;
    for (int a = 0; a < 3; a++) g->axes[a] = read.axes[a];
    for (int d = DIM_D; unknown_sizes && d < node->ndim; d++) node->shape[d] = TENON_UNKNOWN;
    return nested_succeeded(s->g, &call);
}

static bool is_unpadded(const struct geometry *g) {
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++)
        if (axis->pad != 0 || padded_end(axis) > axis->in) return false;
    return true;
}

/* Reads the input of a pad or of a nearest resize in its place. */
static struct node *look_through(struct node *x, union parameters *is) {
    struct geometry *g = &is->conv.g;
    const struct origin *origin = x->origin;
    if (origin && origin->kind == ORIGIN_PAD && !g->transposed &&
        (is_unpadded(g) || (origin->mode == PAD_ZEROS && g->padding_mode == PAD_ZEROS))) {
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
    if (!node || !read_geometry(s, node)) return NULL;
    if (bias && (bias->ndim != 1 || !dims_match(bias->shape[0], node->shape[DIM_C])))
        return REFUSE(s->g, "bias has shape %s; it must have a value for each of the %" PRId64 " output channels",
                      shape_text(bias->ndim, bias->shape).text, node->shape[DIM_C]);
    if (node_elements(x) == 0 || node_elements(weight) == 0) return bias_alone(s->g, bias, node->ndim, node->shape);
    node->operands[0] = look_through(x, &node->is);
    node->by_pixel = true;
    return node_add(s->g, node);
}
