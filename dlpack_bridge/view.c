#include "dlpack_bridge/view.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Tensors hold and span at most this many bytes, so sums and small multiples of offsets cannot overflow. */
#define MAX_BYTES ((int64_t)1 << 56)

static const struct {
    DLDataType type;
    const char *name;
} dtypes[] = {
    [DTYPE_F32] = {{kDLFloat, 32, 1}, "f32"},     [DTYPE_BF16] = {{kDLBfloat, 16, 1}, "bf16"},
    [DTYPE_F16] = {{kDLFloat, 16, 1}, "f16"},     [DTYPE_F64] = {{kDLFloat, 64, 1}, "f64"},
    [DTYPE_I8] = {{kDLInt, 8, 1}, "i8"},          [DTYPE_U8] = {{kDLUInt, 8, 1}, "u8"},
    [DTYPE_I32] = {{kDLInt, 32, 1}, "i32"},       [DTYPE_I64] = {{kDLInt, 64, 1}, "i64"},
    [DTYPE_OTHER] = {{0, 0, 0}, "another dtype"},
};

enum dtype dtype_from_dlpack(DLDataType type) {
    for (enum dtype dtype = 0; dtype < DTYPE_OTHER; dtype++)
        if (memcmp(&dtypes[dtype].type, &type, sizeof type) == 0) return dtype;
    return DTYPE_OTHER;
}

DLDataType dtype_to_dlpack(enum dtype dtype) {
    return dtypes[dtype].type;
}

const char *dtype_name(enum dtype dtype) {
    return dtypes[dtype].name;
}

struct short_text shape_text(int ndim, const int64_t *shape) {
    struct short_text out = {"("};
    size_t at = 1;
    for (int d = 0; d < ndim; d++)
        at += snprintf(out.text + at, sizeof out.text - at, "%s%" PRId64, d ? ", " : "", shape[d]);
    out.text[at] = ')';
    return out;
}

struct why {
    char *text;
    size_t bytes;
};

__attribute__((format(printf, 3, 4))) static TenonStatus refuse(struct why why, TenonStatus status, const char *format,
                                                                ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(why.text, why.bytes, format, values);
    va_end(values);
    return status;
}

static TenonStatus read_shape(struct view *view, const DLTensor *tensor, enum view_need need, struct why why) {
    if (tensor->ndim < 0) return refuse(why, TENON_INVALID, "has ndim %d; it must not be negative", tensor->ndim);
    if (tensor->ndim > TENON_MAX_RANK)
        return refuse(why, TENON_UNSUPPORTED, "has %d dimensions; the limit is %d", tensor->ndim, TENON_MAX_RANK);
    if (tensor->ndim > 0 && !tensor->shape)
        return refuse(why, TENON_INVALID, "has %d dimensions but a NULL shape", tensor->ndim);
    view->ndim = tensor->ndim;
    int64_t bytes = view->item;
    for (int d = 0; d < view->ndim; d++) {
        const int64_t size = view->shape[d] = tensor->shape[d];
        if (size < (need == VIEW_MAYBE_UNKNOWN ? TENON_UNKNOWN : 0))
            return refuse(why, TENON_INVALID, "has size %" PRId64 " in dimension %d; it must not be negative", size, d);
        if (size > 1 && (__builtin_mul_overflow(bytes, size, &bytes) || bytes > MAX_BYTES))
            return refuse(why, TENON_INVALID, "has shape %s; it must hold at most 2^56 bytes",
                          shape_text(tensor->ndim, tensor->shape).text);
    }
    return TENON_OK;
}

static TenonStatus read_strides(struct view *view, const DLTensor *tensor, struct why why) {
    if (!tensor->strides || !view_is_known(view) || view_elements(view) == 0) {
        view_set_dense(view, false);
        return TENON_OK;
    }
    const int64_t most = MAX_BYTES / view->item;
    int64_t span = 0;
    for (int d = 0; d < view->ndim; d++) {
        /* An axis of one may have any stride. A small one hints at the layout, but a loop's last step by a huge one
         * would wrap its pointer. */
        const int64_t stride = tensor->strides[d], limit = view->shape[d] == 1 ? INT32_MAX : most;
        const bool sane = stride >= -limit && stride <= limit;
        view->stride[d] = sane ? stride : 0;
        if (view->shape[d] == 1) continue;
        int64_t reach = 0;
        if (!sane || __builtin_mul_overflow(llabs(stride), view->shape[d] - 1, &reach) || reach > most - span)
            return refuse(why, TENON_INVALID, "has strides %s; it must span at most 2^56 bytes",
                          shape_text(view->ndim, tensor->strides).text);
        span += reach;
    }
    return TENON_OK;
}

static TenonStatus fold_lanes(struct view *view, const TenonArg *arg, struct why why) {
    if (arg->format != TENON_FORMAT_BLOCKED_8 && arg->format != TENON_FORMAT_BLOCKED_16)
        return refuse(why, TENON_UNSUPPORTED, "has the unknown format %u", arg->format);
    const int block = (int)arg->format;
    if (view->ndim < 3 || view->shape[view->ndim - 1] != block)
        return refuse(why, TENON_INVALID, "has shape %s; in blocks of %d it must be (N, blocks, ..., %d)",
                      shape_text(view->ndim, view->shape).text, block, block);
    view->block = block;
    view->lane_stride = view->stride[--view->ndim];
    if (view->shape[1] == TENON_UNKNOWN) return TENON_OK;
    const int64_t lanes = view->shape[1] * block;
    if (arg->channels != 0 && (arg->channels < 0 || arg->channels > lanes || arg->channels <= lanes - block))
        return refuse(why, TENON_INVALID,
                      "has %" PRId64 " channels in %" PRId64 " blocks of %d; they must end in the last block",
                      arg->channels, view->shape[1], block);
    view->shape[1] = arg->channels ? arg->channels : lanes;
    return TENON_OK;
}

TenonStatus view_from_arg(struct view *view, const TenonArg *arg, enum view_need need, char *why_text,
                          size_t why_bytes) {
    const struct why why = {why_text, why_bytes};
    const DLTensor *tensor = arg->tensor;
    *view = (struct view){.block = 1, .present = tensor != NULL};
    if (!tensor) return TENON_OK;
    if (arg->flags & ~(uint32_t)(TENON_ARG_CONSTANT | TENON_ARG_READ_ONLY | TENON_ARG_ADD_TO))
        return refuse(why, TENON_UNSUPPORTED, "has the unknown flags %#x", arg->flags);
    const int bits = tensor->dtype.bits * tensor->dtype.lanes;
    if (bits == 0 || bits % 8 != 0)
        return refuse(why, bits ? TENON_UNSUPPORTED : TENON_INVALID,
                      "has elements of %d bits; they must be whole bytes", bits);
    view->add_to = arg->flags & TENON_ARG_ADD_TO;
    view->dl_dtype = tensor->dtype;
    view->dtype = dtype_from_dlpack(tensor->dtype);
    view->item = bits / 8;

    TenonStatus status = read_shape(view, tensor, need, why);
    if (status == TENON_OK) status = read_strides(view, tensor, why);
    if (status == TENON_OK && arg->format != TENON_FORMAT_STRIDED) status = fold_lanes(view, arg, why);
    if (status != TENON_OK || need != VIEW_DATA || view_elements(view) == 0) return status;
    if (!tensor->data)
        return refuse(why, TENON_INVALID, "has shape %s but NULL data; only an empty tensor may",
                      shape_text(view->ndim, view->shape).text);
    if (tensor->byte_offset > (uint64_t)MAX_BYTES)
        return refuse(why, TENON_INVALID, "has byte_offset %" PRIu64 "; it must be at most 2^56", tensor->byte_offset);
    view->data = (char *)tensor->data + tensor->byte_offset;
    return TENON_OK;
}

struct view view_dense(void *data, enum dtype dtype, int ndim, const int64_t *shape) {
    struct view view = {.data = data,
                        .present = true,
                        .dtype = dtype,
                        .dl_dtype = dtype_to_dlpack(dtype),
                        .item = dtype_bytes(dtype),
                        .ndim = ndim,
                        .block = 1};
    for (int d = 0; d < ndim; d++) view.shape[d] = shape[d];
    view_set_dense(&view, false);
    return view;
}

size_t view_set_dense(struct view *view, bool channels_last) {
    channels_last = channels_last && view->block == 1 && view->ndim > 2;
    int64_t step = view->block;
    view->lane_stride = view->block > 1;
    for (int place = view->ndim - 1; place >= 0; place--) {
        int d = place;
        if (channels_last && place > 0) d = place == view->ndim - 1 ? 1 : place + 1;
        const int64_t size = d == 1 ? (view->shape[d] + view->block - 1) / view->block : view->shape[d];
        view->stride[d] = step;
        if (size > 1) step *= size;
    }
    return view_elements(view) == 0 ? 0 : (size_t)step * view->item;
}

struct view view_physical(const struct view *view) {
    struct view out = *view;
    if (view->block == 1) return out;
    if (view->shape[1] != TENON_UNKNOWN) out.shape[1] = (view->shape[1] + view->block - 1) / view->block;
    out.shape[out.ndim] = view->block;
    out.stride[out.ndim++] = view->lane_stride;
    out.block = 1;
    return out;
}

struct view view_as_5d(const struct view *view) {
    struct view out = *view;
    const int missing = 5 - view->ndim;
    for (int d = 2; d < 5; d++) {
        out.shape[d] = d - missing < 2 ? 1 : view->shape[d - missing];
        out.stride[d] = d - missing < 2 ? 0 : view->stride[d - missing];
    }
    out.ndim = 5;
    return out;
}

bool view_is_known(const struct view *view) {
    for (int d = 0; d < view->ndim; d++)
        if (view->shape[d] == TENON_UNKNOWN) return false;
    return true;
}

int64_t view_elements(const struct view *view) {
    int64_t count = 1;
    for (int d = 0; d < view->ndim; d++) count *= view->shape[d];
    return count;
}

bool view_is_channels_last(const struct view *view) {
    if (view->ndim < 3 || view->shape[1] < 2 || view->stride[1] == 0) return false;
    if (view->block > 1) return true;
    bool has_pixels = false;
    for (int d = 2; d < view->ndim; d++) {
        if (view->shape[d] < 2 || view->stride[d] == 0) continue;
        if (llabs(view->stride[d]) <= llabs(view->stride[1])) return false;
        has_pixels = true;
    }
    return has_pixels;
}

void view_copy_bytes(const struct view *to_view, const struct view *from_view) {
    const struct view to = view_physical(to_view), from = view_physical(from_view);
    int ndim = to.ndim;
    int64_t run = 1;
    while (ndim > 0 && (to.shape[ndim - 1] == 1 || (to.stride[ndim - 1] == run && from.stride[ndim - 1] == run)))
        run *= to.shape[--ndim];
    int64_t index[TENON_MAX_RANK] = {0}, to_at = 0, from_at = 0;
    for (int64_t left = view_elements(&to); left > 0; left -= run) {
        memcpy(to.data + to_at * to.item, from.data + from_at * to.item, run * to.item);
        for (int d = ndim - 1; d >= 0; d--) {
            const int64_t step = ++index[d] < to.shape[d] ? 1 : 1 - to.shape[d];
            to_at += step * to.stride[d];
            from_at += step * from.stride[d];
            if (step == 1) break;
            index[d] = 0;
        }
    }
}
