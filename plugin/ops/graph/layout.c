/* The nodes that only move values. Each is a few views and concatenations. */
#include "plugin/ops/graph/statement.h"

#include <string.h>

static struct node *view_as(struct graph *g, enum node_kind kind, struct node *x, int ndim, const int64_t *shape) {
    struct node *node = node_draft(g, kind, 1, &x);
    if (!node) return NULL;
    node->ndim = ndim;
    for (int d = 0; d < ndim; d++) node->shape[d] = shape[d];
    if (same_shape(node, x)) return x;
    node->by_pixel = x->by_pixel && ndim > 2 && shape[0] == x->shape[0] && shape[1] == x->shape[1];
    return node_add(g, node);
}

struct node *node_reshape(struct graph *g, struct node *x, int ndim, const int64_t *shape) {
    struct node *norm = graph_ok(g) ? as_group_norm(g, x, ndim, shape) : NULL;
    if (norm) return norm;
    return view_as(g, NODE_RESHAPE, graph_ok(g) && x->kind == NODE_RESHAPE ? x->operands[0] : x, ndim, shape);
}

struct node *node_expand(struct graph *g, struct node *x, int ndim, const int64_t *shape) {
    return view_as(g, NODE_EXPAND, x, ndim, shape);
}

struct node *node_slice(struct graph *g, struct node *x, int axis, int64_t start, int64_t step, int64_t count) {
    if (graph_ok(g) && count == x->shape[axis] && count != TENON_UNKNOWN && start == 0 && step == 1) return x;
    struct node *node = node_draft(g, NODE_SLICE, 1, &x);
    if (!node) return NULL;
    for (int d = 0; d < x->ndim; d++) node->is.slice.step[d] = 1;
    node->is.slice.start[axis] = start;
    node->is.slice.step[axis] = count > 1 ? step : 1;
    node->shape[axis] = count;
    return node_add(g, node);
}

struct node *node_as_f32(struct graph *g, struct node *x, bool by_pixel) {
    struct node *node = node_draft(g, NODE_AS_F32, 1, &x);
    if (!node) return NULL;
    node->is.by_pixel = node->by_pixel = by_pixel;
    return node_add(g, node);
}

static struct node *transpose(struct graph *g, struct node *x, const int64_t *order) {
    struct node *node = node_draft(g, NODE_TRANSPOSE, 1, &x);
    if (!node) return NULL;
    bool moves = false;
    for (int d = 0; d < x->ndim; d++) {
        node->shape[d] = x->shape[order[d]];
        node->is.order[d] = x->kind == NODE_TRANSPOSE ? x->is.order[order[d]] : order[d];
        moves |= node->is.order[d] != d;
    }
    if (x->kind == NODE_TRANSPOSE) node->operands[0] = x->operands[0];
    return moves ? node_add(g, node) : node->operands[0];
}

static struct node *concat(struct graph *g, int count, struct node *const *parts, int axis) {
    struct node *node = node_draft(g, NODE_CONCAT, count, parts);
    if (!node) return NULL;
    node->is.axis = axis;
    node->shape[axis] = node->operand_count = 0;
    for (int i = 0; i < count; i++) {
        const struct node *part = parts[i];
        for (int d = 0; d < node->ndim; d++) {
            if (part->ndim != node->ndim || (d != axis && !dims_match(part->shape[d], node->shape[d])))
                return REFUSE(g, "operand 1 has shape %s but operand %d has %s; they may differ only on axis %d",
                              shape_text(parts[0]->ndim, parts[0]->shape).text, i + 1,
                              shape_text(part->ndim, part->shape).text, axis);
            if (d != axis) node->shape[d] = max64(node->shape[d], part->shape[d]);
            else if (part->shape[d] < 0 || node->shape[d] < 0) node->shape[d] = TENON_UNKNOWN;
            else node->shape[d] += part->shape[d];
        }
        if (part->shape[axis] != 0) node->operands[node->operand_count++] = parts[i];
    }
    return node->operand_count > 1 ? node_add(g, node) : node->operands[0];
}

struct node *with_origin(struct graph *g, struct node *node, struct origin origin) {
    struct origin *kept = g->fuse && !g->symbolic ? NEW(g, struct origin, 1) : NULL;
    if (!kept || node == origin.x) return node;
    *kept = origin;
    node->origin = kept;
    return node;
}

static bool within_rank(struct graph *g, int ndim) {
    if (ndim > TENON_MAX_RANK) return DECLINE(g, "gives %d dimensions; the limit is %d", ndim, TENON_MAX_RANK);
    return graph_ok(g);
}

/* ---- Reshaping ---- */

struct node *lower_reshape(struct statement *s) {
    struct graph *g = s->g;
    struct node *x = operand(s, 0);
    const struct integer_list wanted = required_integers(s, "shape");
    const bool copy_zeros = integer(s, "copy_zeros", 0, 0, 1);
    if (!within_rank(g, wanted.count)) return NULL;
    int64_t shape[TENON_MAX_RANK];
    int spare = -1;
    for (int d = 0; d < wanted.count; d++) {
        const int64_t size = wanted.at[d];
        if (size == UNKNOWN_INTEGER) shape[d] = TENON_UNKNOWN;
        else if (size == 0 && copy_zeros && d < x->ndim) shape[d] = x->shape[d];
        else if (size >= copy_zeros) shape[d] = size;
        else if (size == -1 && spare < 0) shape[spare = d] = 1;
        else
            return REFUSE(g, "shape holds %" PRId64 " at position %d; it must hold sizes, and at most one -1", size, d);
    }
    const int64_t have = node_elements(x), others = shape_elements(wanted.count, shape);
    const bool unknown = have == TENON_UNKNOWN || others == TENON_UNKNOWN;
    if (!unknown && (spare < 0 ? have != others : others == 0 || have % others != 0))
        return REFUSE(g, "x has shape %s, which has other elements than %s%s", shape_text(x->ndim, x->shape).text,
                      spare < 0 ? "" : "any multiple of ", shape_text(wanted.count, shape).text);
    if (spare >= 0) shape[spare] = unknown ? TENON_UNKNOWN : have / others;
    return unknown ? node_opaque(g, x, wanted.count, shape) : node_reshape(g, x, wanted.count, shape);
}

static bool is_listed(struct integer_list list, int64_t value) {
    for (int i = 0; i < list.count; i++)
        if (list.at[i] == value) return true;
    return false;
}

struct node *lower_squeeze(struct statement *s) {
    struct node *x = operand(s, 0);
    required_integers(s, "axes");
    if (!graph_ok(s->g)) return NULL;
    const struct integer_list axes = axes_attribute(s, "axes", 0, x->ndim);
    int64_t shape[TENON_MAX_RANK];
    int ndim = 0;
    for (int d = 0; d < x->ndim; d++) {
        if (!is_listed(axes, d)) shape[ndim++] = x->shape[d];
        else if (!dims_match(x->shape[d], 1))
            return REFUSE(s->g, "x has size %" PRId64 " on axis %d; it must be 1", x->shape[d], d);
    }
    return node_reshape(s->g, x, ndim, shape);
}

struct node *lower_unsqueeze(struct statement *s) {
    struct node *x = operand(s, 0);
    const int added = required_integers(s, "axes").count;
    if (!x || !within_rank(s->g, x->ndim + added)) return NULL;
    const struct integer_list axes = axes_attribute(s, "axes", 0, x->ndim + added);
    int64_t shape[TENON_MAX_RANK];
    for (int d = 0, own = 0; d < x->ndim + added; d++) shape[d] = is_listed(axes, d) ? 1 : x->shape[own++];
    return node_reshape(s->g, x, x->ndim + added, shape);
}

struct node *lower_transpose(struct statement *s) {
    struct node *x = operand(s, 0);
    if (!x) return NULL;
    const struct integer_list order = axes_attribute(s, "perm", x->ndim, x->ndim);
    if (order.count != x->ndim) return REFUSE(s->g, "perm has %d axes; it must have all %d", order.count, x->ndim);
    for (int d = 0; !find_attribute(s, "perm") && d < x->ndim; d++) order.at[d] = x->ndim - 1 - d;
    return transpose(s->g, x, order.at);
}

struct node *lower_expand(struct statement *s) {
    struct node *x = operand(s, 0);
    const struct integer_list wanted = required_integers(s, "shape");
    if (!within_rank(s->g, wanted.count)) return NULL;
    const int ndim = (int)max64(x->ndim, wanted.count);
    int64_t shape[TENON_MAX_RANK];
    bool unknown = false;
    for (int d = 0; d < ndim; d++) {
        const int64_t own = d < ndim - x->ndim ? 1 : x->shape[d - (ndim - x->ndim)];
        const int64_t size = d < ndim - wanted.count ? 1 : wanted.at[d - (ndim - wanted.count)];
        unknown |= size == UNKNOWN_INTEGER;
        if (size == UNKNOWN_INTEGER) shape[d] = own == 1 ? TENON_UNKNOWN : own;
        else if (size == 1 || size == -1) shape[d] = own;
        else if (size >= 0 && (own == 1 || dims_match(own, size))) shape[d] = size;
        else
            return REFUSE(s->g, "x has shape %s, which does not broadcast with %" PRId64 " on axis %d",
                          shape_text(x->ndim, x->shape).text, size, d);
    }
    return unknown && x->kind != NODE_KNOWN ? node_opaque(s->g, x, ndim, shape) : node_expand(s->g, x, ndim, shape);
}

struct node *lower_pixel_shuffle(struct statement *s) {
    enum { MAX_FACTOR = 1 << 12 };
    struct graph *g = s->g;
    struct node *x = operand(s, 0);
    const int64_t f = integer(s, "factor", 0, 1, MAX_FACTOR);
    const bool depth_first = choice(s, "order", "crd, dcr");
    if (!graph_ok(g)) return NULL;
    if (x->ndim != 4) return DECLINE(g, "x has %d dimensions; it must have 4", x->ndim);
    const int64_t n = x->shape[0], h = x->shape[2], w = x->shape[3],
                  c = x->shape[1] < 0 ? TENON_UNKNOWN : x->shape[1] / (f * f);
    if (c >= 0 && x->shape[1] % (f * f) != 0)
        return REFUSE(g, "x has %" PRId64 " channels; the factor's square must divide them", x->shape[1]);
    const int64_t shape[] = {n, c, h < 0 ? h : h * f, w < 0 ? w : w * f};
    if (node_elements(x) == TENON_UNKNOWN) return node_opaque(g, x, 4, shape);
    struct node *cut =
        node_reshape(g, x, 6, depth_first ? (int64_t[]){n, f, f, c, h, w} : (int64_t[]){n, c, f, f, h, w});
    struct node *woven = transpose(g, cut, depth_first ? (int64_t[]){0, 3, 4, 1, 5, 2} : (int64_t[]){0, 1, 4, 2, 5, 3});
    struct node *result = node_reshape(g, woven, 4, shape);
    if (result) result->by_pixel |= x->by_pixel;
    return result;
}

/* ---- Cutting and joining ---- */

static struct node *slice_bounds(struct graph *g, struct node *x, int axis, int64_t start, int64_t end, int64_t step) {
    const int64_t size = x->shape[axis];
    if (step == 0) return REFUSE(g, "steps holds 0; it may not");
    if (size == TENON_UNKNOWN || start == UNKNOWN_INTEGER || end == UNKNOWN_INTEGER || step == UNKNOWN_INTEGER)
        return node_slice(g, x, axis, 0, 1, TENON_UNKNOWN);
    start = clamp64(start < 0 ? start + size : start, 0, size - (step < 0));
    end = clamp64(end < 0 ? end + size : end, -(step < 0), size - (step < 0));
    const int64_t count = step > 0 ? ceil_div(end - start, step) : ceil_div(start - end, -step);
    return node_slice(g, x, axis, start, step, clamp64(count, 0, size));
}

struct node *lower_slice(struct statement *s) {
    struct node *x = operand(s, 0);
    const struct integer_list starts = required_integers(s, "starts"), ends = required_integers(s, "ends"),
                              steps = integers(s, "steps");
    if (!graph_ok(s->g)) return NULL;
    const struct integer_list axes = axes_attribute(s, "axes", starts.count, x->ndim);
    if (axes.count != starts.count || ends.count != starts.count || (steps.count >= 0 && steps.count != starts.count))
        return REFUSE(s->g, "starts has %d values; ends, axes and steps must have as many", starts.count);
    for (int i = 0; x && i < starts.count; i++)
        x = slice_bounds(s->g, x, (int)axes.at[i], starts.at[i], ends.at[i], steps.count < 0 ? 1 : steps.at[i]);
    return x;
}

struct node *lower_gather(struct statement *s) {
    struct graph *g = s->g;
    struct node *x = operand(s, 0), *indices = operand(s, 1), *cells[MAX_KNOWN];
    if (!x || !indices) return NULL;
    const int axis = axis_attribute(s, 0, x->ndim), ndim = x->ndim - 1 + indices->ndim;
    const int64_t count = node_elements(indices), size = x->shape[axis];
    if (indices->kind != NODE_KNOWN || (count != 1 && x->kind != NODE_KNOWN))
        return DECLINE(g, "indices must be known, and have one element unless x is known too");
    if (!within_rank(g, ndim)) return NULL;
    int64_t shape[TENON_MAX_RANK];
    for (int d = 0; d < ndim; d++) {
        if (d < axis) shape[d] = x->shape[d];
        else shape[d] = d < axis + indices->ndim ? indices->shape[d - axis] : x->shape[d + 1 - indices->ndim];
    }
    cells[0] = node_slice(g, x, axis, 0, 1, 0);
    for (int64_t i = 0; i < count; i++) {
        const int64_t index = whole_number(g, "indices", indices->values[i]);
        if (index == UNKNOWN_INTEGER || size == TENON_UNKNOWN) return node_opaque(g, x, ndim, shape);
        if (index < -size || index >= size)
            return REFUSE(g, "indices holds %" PRId64 " but the axis has %" PRId64 " cells", index, size);
        cells[i] = node_slice(g, x, axis, (index + size) % size, 1, 1);
    }
    return node_reshape(g, concat(g, (int)max64(count, 1), cells, axis), ndim, shape);
}

struct node *lower_split(struct statement *s) {
    struct node *x = operand(s, 0);
    if (!x) return NULL;
    const int axis = axis_attribute(s, 0, x->ndim);
    const struct integer_list sizes = integers(s, "sizes");
    const int64_t total = x->shape[axis];
    if (sizes.count >= 0 && sizes.count < s->result_count)
        return REFUSE(s->g, "sizes has %d values; it must have one for each of the %d results", sizes.count,
                      s->result_count);
    bool unknown = total == TENON_UNKNOWN;
    int64_t at = 0;
    for (int i = 0; graph_ok(s->g) && i < (sizes.count < 0 ? s->result_count : sizes.count); i++) {
        int64_t size = sizes.count >= 0 ? sizes.at[i] : UNKNOWN_INTEGER;
        if (sizes.count < 0 && !unknown) size = min64(ceil_div(total, s->result_count), total - at);
        unknown |= size == UNKNOWN_INTEGER;
        if (size != UNKNOWN_INTEGER && (size < 0 || (!unknown && size > total - at))) at = -1;
        if (at < 0) break;
        if (i < s->result_count)
            s->results[i] = node_slice(s->g, x, axis, unknown ? 0 : at, 1, max64(size, TENON_UNKNOWN));
        at += max64(size, 0);
    }
    if (at < 0 || (!unknown && at != total))
        return REFUSE(s->g, "sizes must be from 0, and add up to the %" PRId64 " cells of the axis", total);
    return s->results[0];
}

struct node *lower_concat(struct statement *s) {
    for (int i = 0; i < max64(s->operand_count, 1); i++)
        if (!operand(s, i)) return NULL;
    return concat(s->g, s->operand_count, s->operands, axis_attribute(s, 0, s->operands[0]->ndim));
}

/* ---- Padding ---- */

/* The `count` cells that padding adds at one end of an axis. */
static struct node *border(struct graph *g, struct node *x, int axis, int64_t count, bool at_end,
                           enum padding_mode mode, double value) {
    const int64_t size = x->shape[axis];
    int64_t shape[TENON_MAX_RANK];
    memcpy(shape, x->shape, sizeof shape);
    shape[axis] = count;
    if (count == 0) return node_slice(g, x, axis, 0, 1, 0);
    if (mode == PAD_ZEROS) return node_expand(g, node_number(g, value), x->ndim, shape);
    if (size == 0) return REFUSE(g, "x has no cells on axis %d; this mode needs one", axis);
    if (mode == PAD_REPLICATE || size == 1)
        return node_expand(g, node_slice(g, x, axis, at_end ? size - 1 : 0, 1, 1), x->ndim, shape);
    /* The other modes repeat a period, which is laid next to x. */
    struct node *periods = x;
    if (mode == PAD_REFLECT) {
        struct node *mirrored = node_slice(g, x, axis, size - 1 - at_end, -1, size - 1);
        struct node *upright = node_slice(g, x, axis, at_end, 1, size - 1);
        periods = count < size
                      ? mirrored
                      : concat(g, 2, (struct node *[]){at_end ? mirrored : upright, at_end ? upright : mirrored}, axis);
    }
    while (periods && periods->shape[axis] < count) periods = concat(g, 2, (struct node *[]){periods, periods}, axis);
    return periods ? node_slice(g, periods, axis, at_end ? 0 : periods->shape[axis] - count, 1, count) : NULL;
}

struct node *lower_pad(struct statement *s) {
    struct graph *g = s->g;
    struct node *x = operand(s, 0);
    const struct integer_list pads = required_integers(s, "pads");
    struct origin origin = {ORIGIN_PAD, .mode = choice(s, "mode", "constant, reflect, replicate, circular")};
    const double value = real(s, "value", 0);
    if (!graph_ok(g)) return NULL;
    const struct integer_list axes = axes_attribute(s, "axes", x->ndim, x->ndim);
    if (pads.count != 2 * axes.count)
        return REFUSE(g, "pads has %d values; it must have two for each of the %d axes", pads.count, axes.count);
    int64_t *before = pads.at, *after = pads.at + axes.count;
    for (int i = 0; x && i < axes.count; i++) {
        const int axis = (int)axes.at[i];
        if (before[i] == 0 && after[i] == 0) continue;
        if (x->shape[axis] == TENON_UNKNOWN || before[i] == UNKNOWN_INTEGER || after[i] == UNKNOWN_INTEGER) {
            x = node_slice(g, x, axis, 0, 1, TENON_UNKNOWN);
            before[i] = after[i] = 0;
            continue;
        }
        const int64_t left = x->shape[axis] + min64(before[i], 0) + min64(after[i], 0);
        if (left < 0 && (origin.mode != PAD_ZEROS || x->shape[axis] + before[i] + after[i] < 0))
            return REFUSE(g, "pads crops more than the %" PRId64 " cells of axis %d", x->shape[axis], axis);
        x = node_slice(g, x, axis, max64(-before[i], 0), 1, max64(left, 0));
        /* A crop that passes the tensor's other end goes on into the cells that are added there. */
        before[i] = max64(before[i] + min64(left, 0), 0);
        after[i] = max64(after[i] + min64(left, 0), 0);
    }
    origin.x = x;
    bool for_conv = x && x->ndim <= 5 && node_elements(x) > 0 && (origin.mode != PAD_ZEROS || value == 0);
    for (int i = 0; x && i < axes.count; i++) {
        const int axis = (int)axes.at[i];
        if (before[i] == 0 && after[i] == 0) continue;
        for_conv &= axis >= 2 && (origin.mode == PAD_ZEROS || max64(before[i], after[i]) < x->shape[axis]);
        if (for_conv) {
            origin.before[3 - x->ndim + axis] = before[i];
            origin.after[3 - x->ndim + axis] = after[i];
        }
        struct node *parts[] = {border(g, x, axis, before[i], false, origin.mode, value), x,
                                border(g, x, axis, after[i], true, origin.mode, value)};
        x = concat(g, 3, parts, axis);
    }
    return for_conv ? with_origin(g, x, origin) : x;
}
