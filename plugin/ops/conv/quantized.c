#include "plugin/ops/conv/quantized.h"

#include "plugin/tile/copy.h"

#include <float.h>

/* Sums of this many products of two differences of bytes fit in an i32. */
enum { MAX_TERMS = INT32_MAX / (255 * 255) };

static float read_scale(struct call *call, int index) {
    const double scale = attr_present(call, index) ? attr_float(call, index) : 1;
    if (scale >= FLT_MIN && scale <= FLT_MAX) return (float)scale;
    call_fail(call, TENON_INVALID, "%s is %g; it must be positive and finite", call->attrs[index]->name, scale);
    return 1;
}

static float read_zero_point(struct call *call, int index, enum dtype dtype) {
    const int64_t least = dtype == DTYPE_I8 ? -128 : 0;
    return attr_present(call, index) ? (float)attr_int(call, index, least, least + 255) : 0;
}

static bool expect_table(struct call *call, const struct view *table, unsigned dtypes, const int64_t *channels) {
    const bool single = table->ndim == 0 || (table->ndim == 1 && table->shape[0] == 1);
    return expect_dtype(call, table, dtypes) && (single || expect_shape(call, table, 1, channels));
}

static bool refuse_attrs(struct call *call, int first, const char *tensor, enum dtype dtype) {
    for (int index = first; index < first + 2; index++)
        if (attr_present(call, index))
            return INVALID(call, "%s is given but %s is %s; only i8 and u8 take it", call->attrs[index]->name, tensor,
                           dtype_name(dtype));
    return true;
}

static bool sums_fit(struct call *call, const struct geometry *g) {
    double terms = (double)g->in_channels;
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++)
        terms *= (double)max64(axis->dilation > 1 ? axis->kernel : ceil_div(axis->kernel, axis->stride), 1);
    return terms <= MAX_TERMS ||
           UNSUPPORTED(call, "weight gives sums of %.0f terms; in i8 and u8 the limit is %d", terms, MAX_TERMS);
}

bool quantized_check(struct call *call, enum dtype y, const int64_t *channels, struct problem *p) {
    const struct view *x = &call->in[IN_X], *scales = &call->in[IN_WEIGHT_SCALE],
                      *zero_points = &call->in[IN_WEIGHT_ZERO_POINT];
    const bool has_y = call->out[0].present; /* create is given none */
    if (has_y && !(DTYPE_BIT(y) & BYTE_DTYPES) && !refuse_attrs(call, ATTR_Y_SCALE, "y", y)) return false;
    if (!(DTYPE_BIT(x->dtype) & BYTE_DTYPES)) {
        if (scales->present || zero_points->present)
            return INVALID(call, "%s is given but x is %s; only i8 and u8 take it",
                           arg_name(call, scales->present ? scales : zero_points).text, dtype_name(x->dtype));
        return refuse_attrs(call, ATTR_X_SCALE, "x", x->dtype);
    }
    if (!(DTYPE_BIT(y) & FLOAT_DTYPES) && call->out[0].add_to)
        return UNSUPPORTED(call, "y is %s with the add-to flag; only floats take it", dtype_name(y));
    if (p->input_activation.kind != ACTIVATION_NONE)
        return UNSUPPORTED(call, "input_activation is given but x is %s; only floats take it", dtype_name(x->dtype));
    if (y == DTYPE_I32 && (call->in[IN_BIAS].present || call->in[IN_RESIDUAL].present || scales->present ||
                           attr_present(call, ATTR_X_SCALE) || p->activation.kind != ACTIVATION_NONE))
        return INVALID(call, "y is i32, the bare sums; it takes no scale, bias, residual or activation");
    p->integers = (struct integer_scales){.x_scale = read_scale(call, ATTR_X_SCALE),
                                          .x_zero_point = read_zero_point(call, ATTR_X_ZERO_POINT, x->dtype),
                                          .y_scale = read_scale(call, ATTR_Y_SCALE),
                                          .y_zero_point = has_y ? read_zero_point(call, ATTR_Y_ZERO_POINT, y) : 0,
                                          .has_weight_zero_points = zero_points->present};
    return expect_table(call, scales, DTYPE_BIT(DTYPE_F32), channels) &&
           expect_table(call, zero_points, DTYPE_BIT(call->in[IN_WEIGHT].dtype), channels) && sums_fit(call, &p->g);
}

static void load_table(const struct view *table, float *to, int64_t channels) {
    struct view from = *table;
    from.stride[0] = from.ndim == 1 && from.shape[0] > 1 ? from.stride[0] : 0;
    from.shape[0] = channels;
    from.ndim = 1;
    const struct view dense = view_dense(to, DTYPE_F32, 1, &channels);
    if (table->present) copy_view(&dense, &from);
}

void quantized_load(const struct call *call, float *room, int64_t floats, struct problem *p) {
    const int64_t channels = p->y.shape[DIM_C];
    float *zero_points = room, *scales = room + floats, *ones = room + 2 * floats;
    elementwise_kernels()->fill(scales, 2 * floats, &(float){1}, 1);
    load_table(&call->in[IN_WEIGHT_ZERO_POINT], zero_points, channels);
    load_table(&call->in[IN_WEIGHT_SCALE], scales, channels);
    for (int64_t c = 0; c < channels; c++) scales[c] *= p->integers.x_scale;
    p->integers.weight_zero_points = zero_points;
    p->integers.scales = scales;
    p->integers.ones = ones;
    bool any = false;
    for (int64_t c = 0; c < channels && p->integers.has_weight_zero_points; c++) any |= zero_points[c] != 0;
    p->integers.has_weight_zero_points = any;
}
