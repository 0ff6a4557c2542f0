#include "plugin/tile/copy_plan.h"

#include <stdlib.h>

struct copy copy_between(const struct view *to, const struct view *from) {
    return (struct copy){.to = to->data,
                         .from = from->data,
                         .conversion = {.to = to->dtype, .from = from->dtype},
                         .to_item = to->item,
                         .from_item = from->item};
}

/* An element of another size than 1, 2, 4 or 8 bytes is a row of those. */
static void split_items(struct copy *copy) {
    const int item = copy->to_item, part = (int)min64(item & -item, 8);
    if (part == item) return;
    copy->axes[copy->rank++] = (struct copy_axis){item / part, part, part, 0};
    copy->to_item = copy->from_item = part;
}

/* Drops unit axes, and sorts the others by their step in the destination, made positive. */
static void sort_axes(struct copy *copy) {
    int rank = 0;
    for (int a = 0; a < copy->rank; a++) {
        struct copy_axis axis = copy->axes[a];
        if (axis.size == 1) continue;
        if (axis.to < 0 && axis.table == 0) {
            copy->to += (axis.size - 1) * axis.to;
            if (copy->from) copy->from += (axis.size - 1) * axis.from;
            axis = (struct copy_axis){axis.size, -axis.to, -axis.from, 0};
        }
        int place = rank++;
        for (; place > 0 && llabs(copy->axes[place - 1].to) > llabs(axis.to); place--)
            copy->axes[place] = copy->axes[place - 1];
        copy->axes[place] = axis;
    }
    copy->rank = rank;
}

static void merge_axes(struct copy *copy) {
    int rank = 0;
    for (int a = 0; a < copy->rank; a++) {
        if (rank > 0 && continues(&copy->axes[rank - 1], &copy->axes[a]))
            copy->axes[rank - 1].size *= copy->axes[a].size;
        else copy->axes[rank++] = copy->axes[a];
    }
    while (rank < BOX_AXES) copy->axes[rank++] = (struct copy_axis){1, copy->to_item, copy->from_item, 0};
    copy->rank = rank;
}

/* Makes rows of the axis along which the source is densest, unless columns are. Returns whether it did. */
static bool choose_rows(struct copy *copy) {
    int densest = COLUMNS;
    for (int a = ROWS; a < copy->rank; a++) {
        const struct copy_axis *axis = &copy->axes[a];
        if (axis->size > 1 && axis->from != 0 && llabs(axis->from) < llabs(copy->axes[densest].from)) densest = a;
    }
    if (densest == COLUMNS) return false;
    const struct copy_axis rows = copy->axes[densest];
    for (int a = densest; a > ROWS; a--) copy->axes[a] = copy->axes[a - 1];
    copy->axes[ROWS] = rows;
    return true;
}

bool copy_order_axes(struct copy *copy) {
    split_items(copy);
    sort_axes(copy);
    merge_axes(copy);
    return choose_rows(copy);
}

/* All of the axes but a blocked tensor's channels. */
static struct copy start_copy(const struct view *to, const struct view *from, const struct scaling *scaling) {
    struct copy copy = copy_between(to, from);
    copy.scale = scaling->scale;
    copy.zero_point = scaling->zero_point;
    copy.conversion.divide = scaling->divide;
    for (int d = to->ndim - 1; d >= 0; d--)
        if (d != 1 || (to->block == 1 && from->block == 1))
            copy.axes[copy.rank++] = (struct copy_axis){to->shape[d], to->stride[d] * to->item,
                                                        from->stride[d] * from->item, d == scaling->axis};
    return copy;
}

void copy_tensor(const struct call *call, const struct view *to, const struct view *from,
                 const struct scaling *scaling) {
    static const struct scaling none = {.axis = -1};
    if (!scaling) scaling = &none;
    if (to->block == 1 && from->block == 1) {
        struct copy copy = start_copy(to, from, scaling);
        copy_run(call, &copy);
        return;
    }
    /* Both tensors step evenly through a large block, a small block and a channel. The channels are so many of the
     * first, then of the second, then of the third; each such run is one copy. */
    const int64_t large = max64(to->block, from->block), small = min64(to->block, from->block);
    const int64_t units[] = {large, small > 1 ? small : large, 1}, tabled = scaling->axis == 1;
    int64_t first = 0;
    for (int run = 0; run < 3; run++) {
        const int64_t count = (to->shape[1] - first) / units[run];
        if (count == 0) continue;
        struct copy copy = start_copy(to, from, scaling);
        copy.to += view_channel_offset(to, first) * to->item;
        copy.from += view_channel_offset(from, first) * from->item;
        if (tabled) {
            copy.scale += first;
            copy.zero_point += first;
        }
        for (int u = run; u < 3; u++)
            copy.axes[copy.rank++] = (struct copy_axis){
                u == run ? count : units[u - 1] / units[u], view_channel_offset(to, units[u]) * to->item,
                view_channel_offset(from, units[u]) * from->item, tabled * units[u]};
        copy_run(call, &copy);
        first += count * units[run];
    }
    zero_padding(call, to);
}

void zero_padding(const struct call *call, const struct view *tensor) {
    if (!tensor->present || tensor->shape[1] % tensor->block == 0) return;
    const int part = (int)min64(tensor->item & -tensor->item, 8);
    struct copy copy = {.to = tensor->data + view_channel_offset(tensor, tensor->shape[1]) * tensor->item,
                        .to_item = part,
                        .from_item = part};
    copy.axes[copy.rank++] = (struct copy_axis){tensor->item / part, part, 0, 0};
    for (int d = 0; d < tensor->ndim; d++) {
        const int64_t size = d == 1 ? tensor->block - tensor->shape[1] % tensor->block : tensor->shape[d];
        const int64_t stride = d == 1 ? tensor->lane_stride : tensor->stride[d];
        copy.axes[copy.rank++] = (struct copy_axis){size, stride * tensor->item, 0, 0};
    }
    copy_run(call, &copy);
}
