/* The convert operator on the CPU. */
#include "plugin/onednn/reorder.h"
#include "plugin/ops/convert/schema.h"
#include "plugin/tile/copy.h"

#include <math.h>
#include <stdatomic.h>

/* ---- Scales and zero points ---- */

static int64_t table_size(const struct call *call, const struct quantization *q) {
    if (!call->in[CONVERT_SCALE].present) return 0;
    return q->axis < 0 ? 1 : call->in[CONVERT_X].shape[q->axis];
}

/* A scale or zero point with one value for each of `size` positions. */
static struct view spread(const struct view *table, int64_t size) {
    struct view view = *table;
    view.stride[0] = view_elements(table) == 1 ? 0 : table->stride[0];
    view.shape[0] = size;
    view.ndim = 1;
    return view;
}

static int64_t integer_at(const struct view *view, int64_t i) {
    const void *at = view->data + i * view->stride[0] * view->item;
    if (view->item == 1) return view->dtype == DTYPE_I8 ? *(const int8_t *)at : *(const uint8_t *)at;
    return view->item == 4 ? *(const int32_t *)at : *(const int64_t *)at;
}

static bool read_scales(struct call *call, float *scales, int64_t size, bool invert) {
    const struct view given = spread(&call->in[CONVERT_SCALE], size), dense = view_dense(scales, DTYPE_F32, 1, &size);
    copy_view(&dense, &given);
    for (int64_t i = 0; i < size; i++) {
        if (!isfinite(scales[i]) || (scales[i] == 0 && call->out[0].item == 1))
            return INVALID(call, "scale holds %g; it must be finite, and to quantize not zero", scales[i]);
        if (invert) scales[i] = 1 / scales[i];
    }
    return true;
}

static bool read_zero_points(struct call *call, float *zero_points, int64_t size, enum dtype quantized) {
    const struct view given = spread(&call->in[CONVERT_ZERO_POINT], size);
    const int least = quantized == DTYPE_I8 ? INT8_MIN : 0;
    for (int64_t i = 0; i < size; i++) {
        const int64_t value = given.present ? integer_at(&given, i) : 0;
        if (value < least || value > least + UINT8_MAX)
            return INVALID(call, "zero_point holds %" PRId64 "; for %s it must be from %d to %d", value,
                           dtype_name(quantized), least, least + UINT8_MAX);
        zero_points[i] = (float)value;
    }
    return true;
}

/* ---- oneDNN's reorder ---- */

/* From this size on a copy takes longer than compiling it, and a tile of planes longer than a call to oneDNN. Past the
 * most pixels a tile's offsets would need over 32 bits. */
enum { LEAST_REORDER_BYTES = 16 << 20, REORDER_CHANNELS = 16, LEAST_PIXELS = 1 << 12, MOST_PIXELS = 1 << 22 };

struct reorders {
    struct reorder *reorder;
    char *to;
    const char *from;
    int64_t tile_bytes;
    atomic_bool failed;
};

static void reorder_tile(void *job, int64_t tile, void *scratch) {
    struct reorders *r = job;
    (void)scratch;
    if (!reorder_run(r->reorder, r->to + tile * r->tile_bytes, r->from + tile * r->tile_bytes)) r->failed = true;
}

static bool is_dense_f32(const struct view *view) {
    struct view dense = *view;
    view_set_dense(&dense, false);
    return view->dtype == DTYPE_F32 && view_same(view, &dense);
}

/* It is as fast as copy_tensor for f32 between a blocked layout and another one or channels-first, and slower
 * elsewhere. Returns whether it made the copy. */
static bool try_reorder(struct call *call, const struct view *to, const struct view *from) {
    if (to->block == from->block || view_elements(to) * to->item < LEAST_REORDER_BYTES ||
        to->shape[1] % REORDER_CHANNELS != 0 || !is_dense_f32(to) || !is_dense_f32(from))
        return false;
    const int64_t planes = to->shape[0] * to->shape[1], pixels = view_elements(to) / planes;
    const int64_t tiles = planes / REORDER_CHANNELS;
    if (pixels < LEAST_PIXELS || pixels > MOST_PIXELS || tiles < 4 * call->workers) return false;
    struct reorders r = {.reorder =
                             reorder_create(&(struct reorder_shape){REORDER_CHANNELS, pixels, to->block, from->block}),
                         .to = to->data,
                         .from = from->data,
                         .tile_bytes = REORDER_CHANNELS * pixels * to->item};
    if (!r.reorder) return false;
    call_parallel(call, tiles, reorder_tile, &r);
    reorder_destroy(r.reorder);
    if (!r.failed) call->algorithm = "onednn reorder";
    return !r.failed;
}

/* ---- The operator ---- */

static bool schedule(struct call *call, void *job) {
    const struct view *x = &call->in[CONVERT_X], *y = &call->out[0];
    call->algorithm = "tiles";
    call->shared_bytes = 2 * table_size(call, job) * sizeof(float);
    call->max_workers = workers_for_bytes(view_elements(x) * (x->item + y->item));
    return true;
}

static bool run(struct call *call, void *job) {
    const struct quantization *q = job;
    const struct view *x = &call->in[CONVERT_X], *y = &call->out[0];
    const int64_t size = table_size(call, q);
    float *scales = (float *)call->shared, *zero_points = scales + size;
    const bool quantizes = y->item == 1;
    if (size > 0 && !(read_scales(call, scales, size, quantizes && !q->divide) &&
                      read_zero_points(call, zero_points, size, quantizes ? y->dtype : x->dtype)))
        return false;
    if (try_reorder(call, y, x)) return true;
    copy_tensor(call, y, x, size > 0 ? &(struct scaling){scales, zero_points, q->axis, q->divide} : NULL);
    return true;
}

const struct op convert_op = {CONVERT_RECORD(kDLCPU), sizeof(struct quantization), convert_check, schedule, run};
