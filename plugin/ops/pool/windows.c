/* max_pool and avg_unpool on the CPU: the operators that walk windows. Each tile writes its own part of the output. */
#include "plugin/ops/pool/groups.h"
#include "plugin/ops/pool/staging.h"
#include "plugin/tile/copy.h"

enum { SMALL_PLANE_CELLS = 512, SMALL_IMAGE_BYTES = 1 << 14 };

struct job {
    struct groups groups;
    bool pools;
    pool_kernel kernel;
    struct tiling tiling;
    bool along_channels;
    bool stages_input;   /* whole planes go through scratch, to have their channels interleaved */
    bool stages_outputs; /* they are not contiguous the way that the kernel runs, so they go through scratch */
};

static const struct view *input_of(const struct job *job) {
    return &job->groups.tensors[job->pools ? FULL : POOLED];
}

/* Whether 32 bits hold any cell. */
static bool fits_vectors(const struct job *job) {
    const struct pooling *p = &job->groups.pooling;
    const struct pool_axis *last = &p->axes[2];
    return p->full_cells < INT32_MAX - 16 && last->full + last->pad + last->pad_end + last->kernel < INT32_MAX;
}

static bool has_channel_vectors(const struct job *job) {
    const struct view *x = input_of(job);
    const bool has_rows = x->stride[4] == 1 && x->shape[4] > 1;
    return view_channel_offset(x, 1) == 1 && !(has_rows && x->shape[1] < x->shape[4]);
}

/* A tile is part of one image, and its set-up would outweigh a small one. */
static void join_small_images(struct job *job) {
    const struct pooling *p = &job->groups.pooling;
    if (p->batch == 1 || p->channels * plane_bytes(&job->groups) > SMALL_IMAGE_BYTES) return;
    if (groups_fold_batch_into_channels(&job->groups)) return;
    if (p->rank < 3 && !p->whole_tensor && has_channel_vectors(job) && p->batch * p->full_cells < INT32_MAX / 2)
        groups_fold_batch_into_depth(&job->groups);
}

/* Channels-first planes whose rows would leave most of a vector idle. */
static bool has_small_planes(const struct job *job) {
    const struct pooling *p = &job->groups.pooling;
    return !has_channel_vectors(job) && p->channels >= 8 && p->axes[2].pooled < 8 &&
           max64(p->full_cells, p->pooled_cells) <= SMALL_PLANE_CELLS;
}

static void set_tensors(struct call *call, struct job *job) {
    const struct view *x = &call->in[POOL_VALUES], *y = &call->out[POOL_VALUES];
    if (job->pools) groups_set_tensors(&job->groups, x, y, &call->out[POOL_INDICES]);
    else groups_set_tensors(&job->groups, y, x, NULL);
    join_small_images(job);
}

static bool runs_along_channels(const struct job *job) {
    return fits_vectors(job) && (has_channel_vectors(job) || has_small_planes(job));
}

static bool has_row_vectors(const struct job *job) {
    return fits_vectors(job) && input_of(job)->dtype != DTYPE_F64 && input_of(job)->stride[4] == 1;
}

/* A NULL name stands for the scalar kernel. */
static bool use(struct call *call, struct job *job, pool_kernel kernel, const char *name) {
    const struct pooling *p = &job->groups.pooling;
    job->kernel = kernel;
    job->along_channels = runs_along_channels(job);
    job->stages_input = job->along_channels && has_small_planes(job);
    for (int t = 0; name && t < POOL_TENSORS; t++)
        job->stages_outputs |= !is_contiguous(&job->groups.tensors[t], job->along_channels);
    const int output = job->pools ? POOLED : FULL;
    job->tiling = cut_tiles(&job->groups, output, tile_width(&job->groups, output, has_channel_vectors(job)),
                            job->pools ? INT64_MAX : MAX_ROW_CELLS);
    call->algorithm = name ? name : "scalar";
    if (job->stages_outputs) call->worker_bytes = job->tiling.elements * (sizeof(int64_t) + sizeof(double));
    if (job->stages_input)
        call->worker_bytes += job->groups.width * (job->pools ? p->full_cells : p->pooled_cells) * sizeof(double);
    call->max_workers = workers_for_bytes(p->batch * p->channels * plane_bytes(&job->groups));
    return true;
}

static bool schedule_max_pool(struct call *call, void *memory) {
    struct job *job = memory;
    job->pools = true;
    set_tensors(call, job);
    const struct max_pool_kernels *kernels = max_pool_kernels();
    const struct pool_axis *last = &job->groups.pooling.axes[2];
    if (runs_along_channels(job)) return use(call, job, kernels->channels, "channels");
    if (has_row_vectors(job)) {
        /* Wide windows fill vectors by themselves, and a few narrow ones would leave most lanes idle. */
        const bool near = (last->kernel - 1) * last->dilation < MAX_ROW_CELLS && last->stride < MAX_ROW_CELLS;
        const bool narrow =
            last->stride <= 4 ? last->kernel < 16 * last->pooled : last->kernel < 24 && last->pooled > 3;
        if (near && (narrow || last->dilation > 1)) return use(call, job, kernels->rows, "rows");
        if (last->dilation == 1) return use(call, job, kernels->windows, "windows");
    }
    return use(call, job, kernels->cells, NULL);
}

static bool schedule_avg_unpool(struct call *call, void *memory) {
    struct job *job = memory;
    set_tensors(call, job);
    const struct avg_unpool_kernels *kernels = avg_unpool_kernels();
    const struct pool_axis *last = &job->groups.pooling.axes[2];
    const bool near = last->stride < 1 << 20 && last->kernel / last->stride < MAX_ROW_CELLS;
    if (runs_along_channels(job)) return use(call, job, kernels->channels, "channels");
    if (has_row_vectors(job) && near) return use(call, job, kernels->rows, "rows");
    return use(call, job, kernels->cells, NULL);
}

static void run_staged(const struct job *job, struct pool_tile *tile, char *scratch) {
    struct pool_group *g = &tile->group;
    const struct view *x = input_of(job), *y = &job->groups.tensors[job->pools ? POOLED : FULL];
    const struct part part = {g->channels, y->shape[3], tile->rows, tile->columns};
    const struct staged indices = stage(&g->indices, g->index_bytes, part, job->along_channels, &scratch);
    const struct staged values =
        stage(job->pools ? &g->pooled : &g->full, y->item, part, job->along_channels, &scratch);
    const struct part whole = {g->channels, x->shape[3], {0, x->shape[2] * x->shape[3]}, {0, x->shape[4]}};
    if (job->stages_input) stage_in(stage(job->pools ? &g->full : &g->pooled, x->item, whole, true, &scratch));
    job->kernel(tile);
    stage_out(values);
    stage_out(indices);
}

static void run_tile(void *memory, int64_t number, void *scratch) {
    const struct job *job = memory;
    struct pool_tile tile = tile_at(&job->groups, &job->tiling, number);
    if (job->stages_outputs) run_staged(job, &tile, scratch);
    else job->kernel(&tile);
}

static bool run(struct call *call, void *memory) {
    struct job *job = memory;
    struct view *tensors = job->groups.tensors; /* which had no data when they were scheduled */
    tensors[job->pools ? FULL : POOLED].data = call->in[POOL_VALUES].data;
    tensors[job->pools ? POOLED : FULL].data = call->out[POOL_VALUES].data;
    if (tensors[INDICES].present) tensors[INDICES].data = call->out[POOL_INDICES].data;
    call_parallel(call, job->tiling.count, run_tile, job);
    for (int i = 0; i < call->out_count; i++) zero_padding(call, &call->out[i]);
    return true;
}

const struct op max_pool_op = {MAX_POOL_RECORD(kDLCPU), sizeof(struct job), max_pool_check, schedule_max_pool, run};
const struct op avg_unpool_op = {AVG_UNPOOL_RECORD(kDLCPU), sizeof(struct job), avg_unpool_check, schedule_avg_unpool,
                                 run};
