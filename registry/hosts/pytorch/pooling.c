/* Hooks for max-pool and max-unpool. PyTorch runs their 1D forms as 2D. */
#include "registry/hosts/pytorch/hook.h"

#include <stdatomic.h>

static bool read_indices(struct hook_call *call, int arg) {
    if (!hook_input(call, arg)) return false;
    const DLDataType int64 = {kDLInt, 64, 1};
    return same_dtype(call->inputs[1].dl.dtype, int64) || hook_decline(call, "the indices are not int64");
}

/* ---- Pool ---- */

enum { POOL_X, KERNEL, STRIDE, PADDING, DILATION, CEIL_MODE };
enum { BACK_DY, BACK_X, BACK_INDICES = 7 };

/* Stock's 3D pool has layout rules of its own for a tensor that lacks a batch. */
static bool read_pooled_input(struct hook_call *call, int arg) {
    if (!hook_input(call, arg)) return false;
    return !call->unbatched || call->hook->rank < 3 || is_contiguous(&call->inputs[call->input_count - 1].dl) ||
           hook_decline(call, "a 3D input without a batch is not contiguous");
}

static bool take_pool(struct hook_call *call) {
    if (!read_pooled_input(call, POOL_X) || !hook_attr(call, "kernel", KERNEL, 1) ||
        (call->args[STRIDE].count > 0 && !hook_attr(call, "stride", STRIDE, 1)) ||
        !hook_attr(call, "padding", PADDING, 0) || !hook_attr(call, "dilation", DILATION, 1) ||
        !hook_attr(call, "ceil_mode", CEIL_MODE, 0))
        return false;
    for (int axis = 0; axis < call->hook->rank; axis++)
        if (axis_value(&call->args[PADDING], axis) > axis_value(&call->args[KERNEL], axis) / 2)
            return hook_decline(call, "the padding is more than half the kernel");
    for (int i = 0; i < 2; i++) hook_output(call, true, looks_channels_last(&call->inputs[0].dl));
    return hook_run(call, 0);
}

static bool take_pool_backward(struct hook_call *call) {
    if (!hook_input(call, BACK_DY) || !read_indices(call, BACK_INDICES) || !read_pooled_input(call, BACK_X))
        return false;
    const DLTensor *x = &call->inputs[--call->input_count].dl; /* It only gives the shape and layout. */
    if (!same_dtype(x->dtype, call->inputs[0].dl.dtype)) return hook_decline(call, "the tensors differ in dtype");
    call->attrs[call->attr_count++] = (TenonAttr){"input_size", TENON_ATTR_INTS, x->ndim, x->shape};
    hook_output(call, true, looks_channels_last(x));
    return hook_run(call, 0);
}

#define POOL .op = "max_pool", .signature = "TLLLLi", .results = 2, .take = take_pool, .pass = hook_pass_to_out_form
DEFINE_HOOK(max_pool2d_with_indices, POOL, .rank = 2);
DEFINE_HOOK(max_pool3d_with_indices, POOL, .rank = 3);

#define POOL_BACKWARD                                                                             \
    .op = "max_pool_backward", .signature = "TTLLLLiT", .results = 1, .take = take_pool_backward, \
    .pass = hook_pass_to_out_form
DEFINE_HOOK(max_pool2d_with_indices_backward, POOL_BACKWARD, .rank = 2);
DEFINE_HOOK(max_pool3d_with_indices_backward, POOL_BACKWARD, .rank = 3);

/* ---- Unpool ---- */

enum { UNPOOL_X, INDICES, OUTPUT_SIZE, UNPOOL_STRIDE, UNPOOL_PADDING };

/* A GPU's operator returns before it has read the indices, so it reports a bad one in a second output. That fails a
 * device-side assertion, as stock's kernel does. */
static bool run_with_indices(struct hook_call *call) {
    if (call->inputs[0].dl.device.device_type == kDLCPU) return hook_run(call, 0);
    call->outputs[call->output_count++] = (struct fresh){.wanted = true};
    if (!hook_run(call, 0)) return false;
    const bool guarded = assert_no_bad_index(call->results[1]);
    for (int i = guarded; i < 2; i++) {
        shim.delete_tensor_object(call->results[i]);
        call->results[i] = NULL;
    }
    return guarded;
}

/* Whether any unpool has run that autograd may have recorded. */
static atomic_bool unpool_recorded;

static bool take_unpool(struct hook_call *call) {
    const struct argument *args = call->args, *stride = &args[UNPOOL_STRIDE];
    const int rank = call->hook->rank;
    if (shim.grad_mode_is_enabled() && !unpool_recorded) unpool_recorded = true;
    if (!hook_input(call, UNPOOL_X) || !read_indices(call, INDICES) || !hook_attr(call, "output_size", OUTPUT_SIZE, 1))
        return false;
    bool allowed = args[OUTPUT_SIZE].count == rank;
    for (int axis = 0; rank == 3 && axis < 3; axis++)
        allowed &= stride->count == 3 && args[UNPOOL_PADDING].count == 3 && stride->values[axis] > 0;
    if (!allowed) return hook_decline(call, "a list has a length or a value that PyTorch refuses");
    hook_output(call, true, rank == 2 && looks_channels_last(&call->inputs[0].dl));
    return run_with_indices(call);
}

#define UNPOOL .op = "max_unpool", .results = 1, .take = take_unpool, .pass = hook_pass_to_out_form
DEFINE_HOOK(max_unpool2d, UNPOOL, .signature = "TTL", .rank = 2);
DEFINE_HOOK(max_unpool3d, UNPOOL, .signature = "TTLLL", .rank = 3);

/* ---- Unpool's gradient ----
 * ATen has no operator for it: autograd flattens the planes and gathers along them. Taking just those gathers leaves
 * stock's autograd node in place, with its double backward, forward mode and low cost. */

enum { GATHER_FROM, GATHER_DIM, GATHER_INDEX };

static bool take_gather(struct hook_call *call) {
    if (!unpool_recorded || call->args[GATHER_DIM].values[0] != -1 || !in_unpool_backward() ||
        !hook_input(call, GATHER_FROM) || !read_indices(call, GATHER_INDEX))
        return false;
    hook_output(call, true, false);
    return run_with_indices(call);
}

DEFINE_HOOK(gather, .op = "max_unpool_backward", .signature = "TiTk", .results = 1, .rank = 1, .take = take_gather,
            .pass = hook_pass_to_out_form);
