/* Views of views. */
#include "plugin/ops/graph/node.h"

#include <stdlib.h>

/* Walks both shapes from the end. Each run of old axes that continue each other must be cut into whole new axes. */
bool view_reshaped(const struct view *of, int ndim, const int64_t *shape, struct view *view) {
    *view = view_dense(of->data, of->dtype, ndim, shape);
    if (view_elements(of) == 0) return true;
    int64_t left = 1, stride = 1; /* of the present run */
    for (int d = ndim - 1, old = of->ndim - 1; d >= 0; d--) {
        while (left % shape[d] != 0) {
            if (left == 1) stride = of->stride[old];
            else if (of->shape[old] > 1 && of->stride[old] != stride * left) return false;
            left *= of->shape[old--];
        }
        view->stride[d] = shape[d] > 1 ? stride : 1;
        stride *= shape[d];
        left /= shape[d];
    }
    return true;
}

void broadcast_strides(const struct view *view, int ndim, int64_t *strides) {
    for (int d = 0, own = view->ndim - ndim; d < ndim; d++, own++)
        strides[d] = own >= 0 && view->shape[own] > 1 ? view->stride[own] : 0;
}

bool view_through(const struct node *node, const struct view *of, struct view *view, int64_t *offset) {
    *offset = 0;
    if (node->kind == NODE_RESHAPE) return view_reshaped(of, node->ndim, node->shape, view);
    int64_t strides[TENON_MAX_RANK] = {0};
    broadcast_strides(of, node->ndim, strides);
    *view = view_dense(of->data, of->dtype, node->ndim, node->shape);
    for (int d = 0; d < node->ndim; d++) {
        if (node->kind == NODE_SLICE && node_elements(node) > 0)
            *offset += node->is.slice.start[d] * strides[d] * of->item;
        if (node->shape[d] <= 1) view->stride[d] = 1;
        else if (node->kind == NODE_SLICE) view->stride[d] = strides[d] * node->is.slice.step[d];
        else view->stride[d] = strides[node->kind == NODE_TRANSPOSE ? node->is.order[d] : d];
    }
    if (view->data) view->data += *offset;
    if (node->kind != NODE_AS_F32) return true;
    return view->dtype == node->dtype && (!node->is.by_pixel || view->stride[1] == 1);
}

static uint64_t distance(const struct view *view, int d) {
    return view->shape[d] > 1 && view->stride[d] != 0 ? (uint64_t)llabs(view->stride[d]) : UINT64_MAX;
}

void order_axes(const struct view *view, int order[TENON_MAX_RANK]) {
    for (int count = 0; count < view->ndim; count++) {
        const int d = view->ndim - 1 - count;
        int at = count;
        for (; at > 0 && distance(view, order[at - 1]) > distance(view, d); at--) order[at] = order[at - 1];
        order[at] = d;
    }
}
