/* The attributes and shapes of a transposed convolution, shared by its forward and backward operators. */
#ifndef TENON_CONV_GEOMETRY_H
#define TENON_CONV_GEOMETRY_H

#include "plugin/core/op.h"

/* Along one axis, input i and tap t reach output i * stride + t * dilation - pad. */
struct axis {
    int64_t in, out, kernel, stride, dilation;
    int64_t pad; /* at the start; it may be negative */
};

/* 1D and 2D are 3D with unit axes first. Channels are those of one group. */
struct geometry {
    int rank;
    int64_t batch, groups, in_channels, out_channels;
    struct axis axes[3];
    int64_t y_shape[5]; /* of rank + 2 dimensions, as the host sees it */
};

enum {
    ATTR_STRIDE,
    ATTR_PADDING,
    ATTR_PADDING_END,
    ATTR_OUTPUT_PADDING,
    ATTR_DILATION,
    ATTR_GROUPS,
    GEOMETRY_ATTR_COUNT
};

#define GEOMETRY_ATTRS                                                                                      \
    INT_ATTR("stride", 1, "One value, or one for each spatial axis; so too the next four."),                \
        INT_ATTR("padding", 0, "Cells cropped from the start of the output; a negative value adds cells."), \
        EMPTY_ATTR("padding_end", TENON_ATTR_INTS, "Cells cropped from the end. Default: padding."),        \
        INT_ATTR("output_padding", 0, "Cells added at the end."),                                           \
        INT_ATTR("dilation", 1, "The distance between taps."),                                              \
        INT_ATTR("groups", 1, "Independent groups of channels.")

/* Reads the attributes above, which come first in the schema, and checks x and weight against them. */
bool geometry_read(struct call *call, const struct view *x, const struct view *weight, struct geometry *geometry);

#endif
