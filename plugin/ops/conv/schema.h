/* The arguments and attributes that the four operators share, and their checks. */
#ifndef TENON_CONV_SCHEMA_H
#define TENON_CONV_SCHEMA_H

#include "plugin/core/op.h"
#include "plugin/ops/conv/geometry.h"

/* Of the forward operators. Only conv_transpose has those for i8 and u8. */
enum { IN_X, IN_WEIGHT, IN_BIAS, IN_RESIDUAL, IN_WEIGHT_SCALE, IN_WEIGHT_ZERO_POINT };

enum {
    ATTR_STRIDE,
    ATTR_PADDING,
    ATTR_PADDING_END,
    ATTR_OUTPUT_PADDING,
    ATTR_PADDING_MODE = ATTR_OUTPUT_PADDING,
    ATTR_DILATION,
    ATTR_GROUPS,
    /* The gradients have none of these. */
    ATTR_ACTIVATION,
    ATTR_ALPHA,
    ATTR_INPUT_ACTIVATION,
    ATTR_INPUT_ALPHA,
    ATTR_X_SCALE,
    ATTR_X_ZERO_POINT,
    ATTR_Y_SCALE,
    ATTR_Y_ZERO_POINT
};

#define GEOMETRY_ATTRS(padding, padding_end, fourth)                                                      \
    INT_ATTR("stride", 1, "One value, or one for each spatial axis; so too paddings and dilation."),      \
        INT_ATTR("padding", 0, padding), EMPTY_ATTR("padding_end", TENON_ATTR_INTS, padding_end), fourth, \
        INT_ATTR("dilation", 1, "The distance between taps."),                                            \
        INT_ATTR("groups", 1, "Independent groups of channels.")

#define CONV_ATTRS                                                                   \
    GEOMETRY_ATTRS("Cells added at the start of the input; a negative value crops.", \
                   "Cells added at the end. Default: padding.",                      \
                   STRING_ATTR("padding_mode", "zeros", "zeros, reflect, replicate or circular."))

#define CONV_TRANSPOSE_ATTRS                                                                   \
    GEOMETRY_ATTRS("Cells cropped from the start of the output; a negative value adds cells.", \
                   "Cells cropped from the end. Default: padding.",                            \
                   INT_ATTR("output_padding", 0, "Cells added at the end."))

/* Reads the attributes above, which come first in a schema, and checks x and weight against them. `y_shape` gets the
 * output's dimensions as the host sees them. */
bool geometry_read(struct call *call, bool transposed, const struct view *x, const struct view *weight,
                   struct geometry *geometry, int64_t y_shape[5]);

#endif
