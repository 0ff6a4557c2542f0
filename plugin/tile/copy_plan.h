/* From tensors of any format to copies along a few plain axes, for any device. */
#ifndef TENON_OPS_COPY_PLAN_H
#define TENON_OPS_COPY_PLAN_H

#include "plugin/core/op.h"
#include "plugin/kernels/copy.h"

/* Channels can take three axes, and an element of an odd size one. */
enum { MAX_COPY_AXES = TENON_MAX_RANK + 2 };

struct copy {
    char *to;
    const char *from; /* NULL: zeros */
    const float *scale, *zero_point;
    struct conversion conversion;
    int to_item, from_item;
    int rank;
    struct copy_axis axes[MAX_COPY_AXES];
};

/* With no axes yet. */
struct copy copy_between(const struct view *to, const struct view *from);

/* Merges the axes, none of which is empty, and pads them to BOX_AXES. Columns then run along the destination's fastest
 * axis, and rows along the source's if that is another one. Returns whether it is. */
bool copy_order_axes(struct copy *copy);

/* Each plugin defines this: a copy with axes in any order, on the host's threads or stream. */
void copy_run(const struct call *call, struct copy *copy);

/* Tables of f32 for a quantization, as struct conversion uses them. */
struct scaling {
    const float *scale, *zero_point;
    int axis; /* the dimension that they run along, or -1 */
    bool divide;
};

/* As copy_view, but either view may be blocked, and `to` then has its padding zeroed. `scaling` may be NULL. */
void copy_tensor(const struct call *call, const struct view *to, const struct view *from,
                 const struct scaling *scaling);

/* Zeroes the lanes past the last channel, if the tensor is present and blocked. */
void zero_padding(const struct call *call, const struct view *tensor);

#endif
