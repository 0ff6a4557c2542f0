/* max_unpool, its gradient and convert for CUDA tensors, and the registration table of libtenon_cuda.so. */
#include "plugin/cuda/device.h"
#include "plugin/ops/convert/schema.h"
#include "plugin/ops/pool/schema.h"

/* ---- What every operator on a GPU checks ---- */

static const TenonArg *arg_of(const struct call *call, const struct view *view) {
    return view < call->out ? &call->given->inputs[view - call->in] : &call->given->outputs[view - call->out];
}

/* The core would copy a constant or misaligned tensor on the CPU, which cannot read it. */
static bool check_device(struct call *call) {
    const int device = call->given->inputs[0].tensor->device.device_id;
    for (const struct view *view = call->in; view < call->out + (call->mode == MODE_INFER ? 0 : call->out_count);
         view++) {
        if (!view->present) continue;
        const TenonArg *arg = arg_of(call, view);
        if (call->mode == MODE_CREATE && (arg->flags & TENON_ARG_CONSTANT))
            return UNSUPPORTED(call, "%s is marked constant; on a GPU no input may be", arg_name(call, view).text);
        if ((uintptr_t)view->data % min64(view->item & -view->item, 8) != 0)
            return UNSUPPORTED(call, "%s is not aligned to its elements; on a GPU it must be",
                               arg_name(call, view).text);
        if (arg->tensor->device.device_id != device)
            return INVALID(call, "%s is on GPU %d but %s is on %d; they must be on one", arg_name(call, view).text,
                           arg->tensor->device.device_id, arg_name(call, call->in).text, device);
    }
    return true;
}

static bool run_on_device(struct call *call, void *job, void (*enqueue)(const struct call *call, void *job)) {
    const int device = call->given->inputs[0].tensor->device.device_id;
    const char *why = device_enter(device);
    if (!why) {
        enqueue(call, job);
        why = device_leave(device);
    }
    return !why || call_fail(call, TENON_INTERNAL, "CUDA failed: %s", why);
}

/* ---- convert ---- */

static void enqueue_copy(void *stream, struct copy *copy, const uint32_t *gate) {
    struct launch launch = {stream, 1, gate};
    for (int a = 0; a < copy->rank; a++)
        if (copy->axes[a].size == 0) return;
    const bool transposes = copy_order_axes(copy);
    for (int a = LAYERS; a < copy->rank; a++) launch.count *= copy->axes[a].size;
    const struct copy_axis columns = copy->axes[COLUMNS], rows = copy->axes[ROWS];
    /* With a short side, a warp's elements share cache lines anyway, and most of a square would be idle. */
    if (transposes && min64(columns.size, rows.size) > SQUARE / 4) {
        launch.count *= ceil_div(columns.size, SQUARE) * ceil_div(rows.size, SQUARE);
        launch_transpose(launch, copy);
        return;
    }
    launch.count *= columns.size * rows.size;
    if (!copy->from && !gate && launch.count == columns.size && columns.to == copy->to_item)
        launch_zero(stream, copy->to, columns.size * copy->to_item);
    else launch_copy(launch, copy);
}

void copy_run(const struct call *call, struct copy *copy) {
    enqueue_copy(call->context.stream, copy, NULL);
}

static bool check_convert(struct call *call, void *job) {
    const struct view *x = &call->in[CONVERT_X], *y = &call->out[0];
    if (!convert_check(call, job) || !check_device(call)) return false;
    if (y->present && x->dtype != y->dtype && (x->item == 1 || y->item == 1))
        return UNSUPPORTED(call, "x is %s and y is %s; on a GPU they must be equal or both floats",
                           dtype_name(x->dtype), dtype_name(y->dtype));
    return true;
}

static bool schedule_convert(struct call *call, void *job) {
    (void)job;
    call->algorithm = "copy";
    return true;
}

static void enqueue_convert(const struct call *call, void *job) {
    (void)job;
    copy_tensor(call, &call->out[0], &call->in[CONVERT_X], NULL);
}

static bool run_convert(struct call *call, void *job) {
    return run_on_device(call, job, enqueue_convert);
}

/* ---- max_unpool and its gradient ---- */

enum { OUT_STATUS = 1, STATUS_SIZE = 3, MOST_SPREAD_TAPS = 64 };

#define STATUS_OUTPUT                                                                              \
    {                                                                                              \
        "status", "i64 (3): zeros, or TENON_BAD_INDEX, one such index and the size of its range.", \
            TENON_SPEC_OPTIONAL, 0                                                                 \
    }
static const TenonArgSpec unpool_outputs[] = {MAX_UNPOOL_OUTPUT, STATUS_OUTPUT};
static const TenonArgSpec backward_outputs[] = {MAX_UNPOOL_BACKWARD_OUTPUT, STATUS_OUTPUT};

static bool check_status(struct call *call) {
    return call_output(call, OUT_STATUS, dtype_to_dlpack(DTYPE_I64), 1, (int64_t[]){STATUS_SIZE}, false) &&
           check_device(call);
}

static bool check_unpool(struct call *call, void *job) {
    if (!max_unpool_check(call, job) || !check_status(call)) return false;
    const struct view *x = &call->in[POOL_VALUES];
    if (view_is_known(x) && view_elements(x) >= UINT32_MAX)
        return UNSUPPORTED(call, "x has %" PRId64 " elements; on a GPU the limit is 2^32 - 2", view_elements(x));
    return true;
}

static bool check_backward(struct call *call, void *job) {
    return max_unpool_backward_check(call, job) && check_status(call);
}

static int64_t slot_count(const struct call *call) {
    return 2 * view_elements(&call->in[POOL_VALUES]);
}

static bool schedule_unpool(struct call *call, void *job) {
    (void)job;
    call->algorithm = "scatter";
    call->shared_bytes = (FLAG_COUNT + slot_count(call)) * sizeof(uint32_t);
    return true;
}

static bool schedule_backward(struct call *call, void *job) {
    (void)job;
    call->algorithm = "gather";
    return true;
}

static void zero_tensor(const struct call *call, const struct view *tensor, const uint32_t *gate) {
    const struct view all = view_physical(tensor);
    struct copy copy = {.to = all.data, .to_item = all.item, .from_item = all.item};
    for (int d = 0; d < all.ndim; d++)
        copy.axes[copy.rank++] = (struct copy_axis){all.shape[d], all.stride[d] * all.item, 0, 0};
    enqueue_copy(call->context.stream, &copy, gate);
}

/* It also clears the status. */
static struct unpool begin_unpool(const struct call *call, const struct pooling *p, const struct view *full,
                                  const struct view *pooled) {
    const struct view *status = &call->out[OUT_STATUS];
    if (status->present) zero_tensor(call, status, NULL);
    return (struct unpool){.full = view_as_5d(full),
                           .pooled = view_as_5d(pooled),
                           .indices = view_as_5d(&call->in[POOL_INDICES]),
                           .channels_last = view_is_channels_last(full),
                           .limit = index_limit(p),
                           .plane_step = p->whole_tensor ? 0 : p->full_cells,
                           .status = (int64_t *)status->data,
                           .status_stride = status->stride[0]};
}

/* The host cannot wait to see what the indices are like, so each step is launched and gated by the one before:
 *   1. If the shapes suggest windows side by side, each thread fills its own. That is all, unless one missed.
 *   2. Zero, scatter in any order, and read back. That is all, unless duplicates held different values.
 *   3. Find the last of each target's duplicates, and store those. */
static void enqueue_unpool(const struct call *call, void *job) {
    struct pooling *p = job;
    const struct view *x = &call->in[POOL_VALUES], *y = &call->out[POOL_VALUES];
    struct unpool u = begin_unpool(call, p, y, x);
    u.flags = (uint32_t *)call->shared;
    u.claims = u.flags + FLAG_COUNT;
    u.slots = slot_count(call);
    struct launch elements = {call->context.stream, view_elements(x), NULL};
    launch_zero(elements.stream, u.flags, FLAG_COUNT * sizeof *u.flags);
    if (guess_windows(p, MOST_SPREAD_TAPS)) {
        for (int a = 0; a < 3; a++) u.kernel[a] = p->axes[a].kernel;
        launch_unpool(elements, &u, STEP_SPREAD);
        zero_padding(call, y);
        elements.gate = &u.flags[FLAG_MISSED];
    }
    zero_tensor(call, y, elements.gate);
    launch_unpool(elements, &u, STEP_SCATTER);
    launch_unpool(elements, &u, STEP_VERIFY);

    elements.gate = &u.flags[FLAG_CONFLICT];
    const struct launch slots = {elements.stream, u.slots, elements.gate};
    launch_unpool(slots, &u, STEP_CLEAR_CLAIMS);
    launch_unpool(elements, &u, STEP_CLAIM);
    launch_unpool(slots, &u, STEP_SETTLE);
}

static void enqueue_backward(const struct call *call, void *job) {
    const struct view *dx = &call->out[POOL_VALUES];
    const struct unpool u = begin_unpool(call, job, &call->in[POOL_VALUES], dx);
    launch_unpool((struct launch){call->context.stream, view_elements(dx), NULL}, &u, STEP_GATHER);
    zero_padding(call, dx);
}

static bool run_unpool(struct call *call, void *job) {
    return run_on_device(call, job, enqueue_unpool);
}

static bool run_backward(struct call *call, void *job) {
    return run_on_device(call, job, enqueue_backward);
}

/* ---- The table ---- */

static const struct op ops[] = {
    {MAX_UNPOOL_RECORD(kDLCUDA, unpool_outputs), sizeof(struct pooling), check_unpool, schedule_unpool, run_unpool},
    {MAX_UNPOOL_BACKWARD_RECORD(kDLCUDA, backward_outputs), sizeof(struct pooling), check_backward, schedule_backward,
     run_backward},
    {CONVERT_RECORD(kDLCUDA), sizeof(struct quantization), check_convert, schedule_convert, run_convert},
};
static const TenonOperator *const operators[] = {&ops[0].record, &ops[1].record, &ops[2].record};

const char *plugin_target(void) {
    return "cuda";
}

const TenonPlugin *tenon_get_plugin(uint32_t abi_major, uint32_t abi_minor) {
    static const TenonPlugin plugin = {TENON_PLUGIN_SIZE, TENON_ABI_MAJOR, TENON_ABI_MINOR,    "tenon_cuda",
                                       TENON_VERSION,     operators,       COUNT_OF(operators)};
    (void)abi_minor;
    return abi_major == TENON_ABI_MAJOR ? &plugin : NULL;
}
