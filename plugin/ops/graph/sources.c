/* The nodes that values start from: arguments, constants and sizes. */
#include "plugin/ops/graph/statement.h"

#include <math.h>
#include <string.h>

/* The one operand of input, weight and given. */
static int64_t position(struct statement *s) {
    const struct node *x = operand(s, 0);
    const double value = x && x->kind == NODE_KNOWN && x->ndim == 0 ? x->values[0] : -1;
    if (value >= 0 && value <= UINT32_MAX && value == floor(value)) return (int64_t)value;
    graph_fail(s->g, TENON_INVALID, "its operand must be a whole number from 0");
    return 0;
}

struct node *lower_argument(struct statement *s) {
    struct call *call = s->g->call;
    const int64_t index = 2 * position(s) + s->code;
    if (index >= call->in_count || !call->in[index].present)
        return REFUSE(s->g, "%s[%" PRId64 "] is absent; it is required", s->code ? "weight" : "input", index / 2);
    const struct view *view = &call->in[index];
    const bool indices = view->dtype == DTYPE_I32 || view->dtype == DTYPE_I64;
    if (!indices && view->dtype != DTYPE_F32 && view->dtype != DTYPE_BF16 && view->dtype != DTYPE_F16)
        return DECLINE(s->g, "%s is %s; it must be f32, bf16, f16, i32 or i64", arg_name(call, view).text,
                       dtype_name(view->dtype));
    struct node *node = node_draft(s->g, NODE_ARGUMENT, 0, NULL);
    if (!node) return NULL;
    node->is.index = index;
    node->dtype = indices ? view->dtype : DTYPE_F32;
    node->ndim = view->ndim;
    memcpy(node->shape, view->shape, view->ndim * sizeof(int64_t));
    node->constant = input_is_constant(call, (int)index);
    return node_add(s->g, node);
}

/* The elements of a known value of that shape, or -1 if there can be none. */
static int64_t known_elements(struct graph *g, struct integer_list shape) {
    for (int d = 0; d < shape.count; d++)
        if (shape.at[d] < 0) graph_fail(g, TENON_INVALID, "shape must hold known sizes from 0");
    if (shape.count > TENON_MAX_RANK || (graph_ok(g) && shape_elements(shape.count, shape.at) > MAX_KNOWN))
        graph_fail(g, TENON_UNSUPPORTED, "a known value has at most %d dimensions and %d elements", TENON_MAX_RANK,
                   MAX_KNOWN);
    return graph_ok(g) ? shape_elements(shape.count, shape.at) : -1;
}

struct node *lower_constant(struct statement *s) {
    const struct real_list values = reals(s, "values");
    struct integer_list shape = integers(s, "shape");
    int64_t length = values.count;
    if (values.count < 0) return REFUSE(s->g, "values is missing; it is required");
    if (shape.count < 0) shape = (struct integer_list){1, &length};
    if (known_elements(s->g, shape) != values.count)
        return REFUSE(s->g, "values has %d items; it must have one for each element of shape", values.count);
    return node_known(s->g, shape.count, shape.at, values.at);
}

struct node *lower_given(struct statement *s) {
    const TenonAttr *given = s->g->call->attrs[ATTR_GIVEN];
    struct integer_list shape = integers(s, "shape");
    shape.count = (int)max64(shape.count, 0);
    const int64_t first = position(s), count = known_elements(s->g, shape);
    const bool unknown = given->count == 0 && s->g->call->mode <= MODE_CREATE;
    if (!unknown && first + count > given->count)
        return REFUSE(s->g, "given has %u values; it must have at least %" PRId64, given->count, first + count);
    double values[MAX_KNOWN];
    for (int64_t i = 0; i < count; i++) {
        if (unknown) values[i] = NAN;
        else if (given->type == TENON_ATTR_INTS) values[i] = (double)((const int64_t *)given->values)[first + i];
        else values[i] = ((const double *)given->values)[first + i];
    }
    s->g->symbolic |= unknown;
    s->g->varying = true;
    return graph_ok(s->g) ? node_known(s->g, shape.count, shape.at, values) : NULL;
}

static double size_value(int64_t size) {
    return size == TENON_UNKNOWN ? NAN : (double)size;
}

static int64_t bound(struct statement *s, const char *key, int fallback, int ndim) {
    const int64_t at = integer(s, key, fallback, -MAX_INTEGER, MAX_INTEGER);
    return clamp64(at < 0 ? at + ndim : at, 0, ndim);
}

struct node *lower_shape(struct statement *s) {
    const struct node *x = operand(s, 0);
    if (!x) return NULL;
    const int64_t start = bound(s, "start", 0, x->ndim), count = max64(bound(s, "end", x->ndim, x->ndim) - start, 0);
    double sizes[TENON_MAX_RANK];
    for (int64_t i = 0; i < count; i++) sizes[i] = size_value(x->shape[start + i]);
    s->g->varying |= !x->constant;
    return node_known(s->g, 1, &count, sizes);
}

struct node *lower_size(struct statement *s) {
    const struct node *x = operand(s, 0);
    if (!x) return NULL;
    const int64_t size = find_attribute(s, "axis") ? x->shape[axis_attribute(s, 0, x->ndim)] : node_elements(x);
    s->g->varying |= !x->constant;
    return node_number(s->g, size_value(size));
}
