/* max_unpool and the two backward operators on the CPU: the operators that follow indices.
 *
 * A scatter must apply a plane's values in order, so groups of channels are its natural tasks. Where those are too
 * few, a group is cut into bands of pooled cells, and each band takes the full cells up to the last one that the end
 * of the band names. Indices that came from a pool never point past their band's cells, and those that point before
 * them are applied afterwards, which is still in order. A group with other indices is redone as one band. */
#include "plugin/ops/pool/spread.h"
#include "plugin/ops/pool/staging.h"
#include "plugin/tile/copy.h"

#include <stdatomic.h>
#include <string.h>

enum { MIXED_WIDTH = 16, PACK_ELEMENTS = 2048 };
enum { TINY_TILE_BYTES = 1 << 14, LEAST_TINY_IMAGES = 8 }; /* A tile of tiny images stays in L1. */
enum { BALANCED_GROUPS = 8 }; /* for each worker: so many share out well enough without bands */

struct job {
    struct groups groups;
    enum action action;
    const struct view *given[POOL_TENSORS];
    bool copied[POOL_TENSORS]; /* whether it is replaced by a flat copy in the workspace */
    int64_t count, per_tile;   /* of groups */
    int64_t bands;
    int64_t tiny_images;                           /* in a tile, or 0 if they are not that small */
    bool zeroed;                                   /* the full tensor, ahead of the scatter */
    int64_t slices, slice_cells, full_slice_cells; /* along the outermost pooled axis that is longer than 1 */
    struct sweep *sweeps;                          /* of each band of each group, if there are several */
    atomic_bool strayed;                           /* an index named a cell outside its plane */
};

/* ---- Scheduling ---- */

/* Makes stride[4] lead through a whole plane, if one stride can. */
static bool flatten(struct view *view) {
    int64_t step = 1, cells = 1;
    for (int d = 4; d >= 2; d--) {
        if (view->shape[d] <= 1) continue;
        if (cells == 1) step = view->stride[d];
        if (view->stride[d] % cells != 0 || view->stride[d] / cells != step) return false;
        cells *= view->shape[d];
    }
    view->stride[4] = step;
    return true;
}

/* A tensor whose planes are not flat is replaced by a dense one in the workspace. Returns the bytes of those. */
static size_t set_tensors(struct job *job, char *workspace) {
    groups_set_tensors(&job->groups, job->given[FULL], job->given[POOLED], job->given[INDICES]);
    size_t bytes = 0;
    for (int t = 0; t < POOL_TENSORS; t++) {
        struct view *view = &job->groups.tensors[t];
        if (flatten(view)) continue;
        job->copied[t] = true;
        view->data = workspace ? workspace + bytes : NULL;
        bytes += round_up((int64_t)view_set_dense(view, view_is_channels_last(view)), 64);
        flatten(view);
    }
    return bytes;
}

/* Of one plane. A gather of few values reads only their own cache lines. */
static int64_t touched_bytes(const struct job *job) {
    const int64_t all = plane_bytes(&job->groups), values = job->groups.pooling.pooled_cells;
    return job->action == GATHER && values < all / 128 ? max64(values, 1) * 128 : all;
}

static void cut_bands(const struct call *call, struct job *job) {
    const struct pooling *p = &job->groups.pooling;
    int a = 0;
    while (a < 2 && p->axes[a].pooled == 1) a++;
    job->slices = p->axes[a].pooled;
    const int64_t overlap = p->axes[a].full % max64(job->slices, 1); /* of windows, as far as the shapes show it */
    job->slice_cells = job->full_slice_cells = 1;
    for (a++; a < 3; a++) {
        job->slice_cells *= p->axes[a].pooled;
        job->full_slice_cells *= p->axes[a].full;
    }
    /* Placing and joining bands goes through a slice of each, and those that overlap the band before, one index at a
     * time. Each of those takes as long as several others. */
    enum { SLOW_SLICE_COST = 6 };
    const double idle = (double)round_up(job->count, call->workers) / (double)job->count - 1;
    const bool balanced = job->zeroed || idle * (double)job->slices <= SLOW_SLICE_COST * (double)(1 + overlap) ||
                          job->count >= BALANCED_GROUPS * call->workers;
    job->bands = balanced || p->pooled_cells == 0 ? 1 : min64(call->workers, job->slices);
    job->per_tile = job->bands > 1 ? 1 : ceil_div(TILE_BYTES, job->groups.width * touched_bytes(job));
}

/* A group is of one image, and takes about as long to set up as a hundred values take to move. */
static int64_t count_tiny_images(const struct job *job) {
    const struct pooling *p = &job->groups.pooling;
    if (job->groups.per_image > 1 || p->channels * p->pooled_cells > MAX_TINY_VALUES) return 0;
    const int64_t images = min64(TINY_TILE_BYTES / max64(p->channels * touched_bytes(job), 1), p->batch);
    return images < LEAST_TINY_IMAGES ? 0 : images;
}

static bool schedule(struct call *call, struct job *job, enum action action) {
    const struct pooling *p = &job->groups.pooling;
    const struct view *tensors = job->groups.tensors;
    job->action = action;
    job->given[FULL] = action == GATHER ? &call->in[POOL_VALUES] : &call->out[POOL_VALUES];
    job->given[POOLED] = action == GATHER ? &call->out[POOL_VALUES] : &call->in[POOL_VALUES];
    job->given[INDICES] = &call->in[POOL_INDICES];
    call->shared_bytes = set_tensors(job, NULL);

    /* Small planes go many at once, and so do those that are read out of interleaved channels. */
    const bool channels_last = view_is_channels_last(&tensors[FULL]);
    const bool mixed = view_is_channels_last(&tensors[POOLED]) || view_is_channels_last(&tensors[INDICES]);
    const int64_t planes = max64(TILE_BYTES / 2 / max64(touched_bytes(job), 1), mixed ? MIXED_WIDTH : 1);
    groups_set_width(&job->groups, min64(channels_last ? p->channels : planes, PACK_ELEMENTS));
    job->count = p->batch * job->groups.per_image;
    job->tiny_images = count_tiny_images(job);
    call->algorithm = job->tiny_images ? "images" : channels_last ? "channels" : "planes";
    call->max_workers = workers_for_bytes(p->batch * p->channels * touched_bytes(job));
    /* The workers' scratch is used as one table, of a sweep for each band of each group. */
    call->worker_bytes = min64(job->count, BALANCED_GROUPS * MAX_WORKERS) * sizeof(struct sweep);
    if (action != GATHER) call->worker_bytes = max64(call->worker_bytes, spread_worker_bytes(&job->groups));
    return true;
}

/* ---- Sweeps ---- */

static bool is_packed(const struct pool_group *group, struct span cells, const struct planes *planes, int item) {
    if (has_channels_last(group))
        return planes->channel == item && (cells.count == 1 || planes->step[2] == group->channels * item);
    return (cells.count == 1 || planes->step[2] == item) &&
           (group->channels == 1 || planes->channel == cells.count * item);
}

/* Values and indices in another order than the full cells are packed first. */
static void pack_and_follow(const struct job *job, struct pool_group g, struct span cells, struct sweep *sweep) {
    const int item = job->groups.tensors[POOLED].item;
    _Alignas(64) char buffer[PACK_ELEMENTS * (sizeof(int64_t) + sizeof(double))];
    char *scratch = buffer;
    const struct part part = {g.channels, 1, {0, 1}, cells};
    struct staged values = {0};
    if (!is_packed(&g, cells, &g.pooled, item)) values = stage(&g.pooled, item, part, has_channels_last(&g), &scratch);
    scratch = buffer + PACK_ELEMENTS * sizeof(double);
    if (!is_packed(&g, cells, &g.indices, g.index_bytes))
        stage_in(stage(&g.indices, g.index_bytes, part, has_channels_last(&g), &scratch));
    if (job->action != GATHER) stage_in(values);
    indexed_kernels()->follow(&g, cells, sweep, job->action);
    if (job->action == GATHER) stage_out(values);
}

static struct sweep run_sweep(const struct job *job, const struct pool_group *group, struct span cells,
                              struct sweep sweep) {
    const bool whole = is_packed(group, cells, &group->indices, group->index_bytes) &&
                       is_packed(group, cells, &group->pooled, job->groups.tensors[POOLED].item);
    const int64_t most = whole ? cells.count : PACK_ELEMENTS / group->channels;
    for (int64_t done = 0; done < cells.count; done += most)
        pack_and_follow(job, *group, (struct span){cells.first + done, min64(most, cells.count - done)}, &sweep);
    if (job->action != GATHER) indexed_kernels()->finish(group, &sweep);
    return sweep;
}

/* With all of the full cells open to it. */
static void sweep_plane(struct job *job, const struct pool_group *group, struct span cells) {
    const int64_t high = job->groups.pooling.full_cells;
    const struct sweep sweep =
        run_sweep(job, group, cells, (struct sweep){.high = high, .zeroed = job->zeroed ? high : 0});
    if (sweep.above || sweep.below_end > 0) job->strayed = true;
}

static void run_groups(void *memory, int64_t tile, void *scratch) {
    struct job *job = memory;
    (void)scratch;
    for (int64_t number = tile * job->per_tile; number < min64((tile + 1) * job->per_tile, job->count); number++) {
        const struct pool_group group = group_at(&job->groups, number);
        sweep_plane(job, &group, (struct span){0, job->groups.pooling.pooled_cells});
    }
}

static void run_tiny_images(void *memory, int64_t tile, void *scratch) {
    struct job *job = memory;
    const struct pooling *p = &job->groups.pooling;
    const struct view *tensors = job->groups.tensors;
    const int64_t first = tile * job->tiny_images;
    const struct tiny_images images = {.group = group_of(&job->groups, first, 0, p->channels),
                                       .count = min64(job->tiny_images, p->batch - first),
                                       .pooled_cells = p->pooled_cells,
                                       .full_cells = p->full_cells,
                                       .full_step = tensors[FULL].stride[0] * tensors[FULL].item,
                                       .pooled_step = tensors[POOLED].stride[0] * tensors[POOLED].item,
                                       .index_step = tensors[INDICES].stride[0] * tensors[INDICES].item};
    (void)scratch;
    if (!indexed_kernels()->follow_tiny(&images, job->action)) job->strayed = true;
}

/* ---- Bands ---- */

static struct span band_cells(const struct job *job, int64_t band) {
    const int64_t each = job->slices / job->bands, more = job->slices % job->bands;
    return (struct span){(band * each + min64(band, more)) * job->slice_cells,
                         (each + (band < more)) * job->slice_cells};
}

/* The end of the furthest full slice that a band's last row names: the rest of its last slice reaches no further,
 * but by chance. */
static int64_t band_end(const struct job *job, const struct pool_group *group, int64_t band) {
    const struct span cells = band_cells(job, band);
    const int64_t limit = job->groups.pooling.full_cells, end = cells.first + cells.count;
    int64_t most = 0;
    for (int64_t cell = end - job->slice_cells; cell < end; cell++) {
        for (int64_t c = 0; c < group->channels; c++)
            most = max64(most, max64(index_at(group, c, cell), 0) - group->base - c * group->base_step);
    }
    return round_up(min64(most, limit - 1) + 1, job->full_slice_cells);
}

static void place_bands(void *memory, int64_t number, void *scratch) {
    const struct job *job = memory;
    const struct pool_group group = group_at(&job->groups, number);
    (void)scratch;
    for (int64_t band = 0, low = 0; band < job->bands; band++) {
        const bool last = band == job->bands - 1;
        const int64_t high = last ? job->groups.pooling.full_cells : max64(low, band_end(job, &group, band));
        job->sweeps[number * job->bands + band] = (struct sweep){.low = low, .high = high, .zeroed = low};
        low = high;
    }
}

static void run_band(void *memory, int64_t tile, void *scratch) {
    struct job *job = memory;
    const struct pool_group group = group_at(&job->groups, tile / job->bands);
    const struct span cells = band_cells(job, tile % job->bands);
    (void)scratch;
    if (job->action == GATHER) sweep_plane(job, &group, cells);
    else job->sweeps[tile] = run_sweep(job, &group, cells, job->sweeps[tile]);
}

static void join_bands(void *memory, int64_t number, void *scratch) {
    struct job *job = memory;
    const struct sweep *sweeps = &job->sweeps[number * job->bands];
    const struct pool_group group = group_at(&job->groups, number);
    for (int64_t band = 0; band < job->bands; band++) {
        if (sweeps[band].above) {
            run_groups(job, number, scratch);
            return;
        }
    }
    for (int64_t band = 0; band < job->bands; band++) {
        const int64_t first = band_cells(job, band).first, low = sweeps[band].low;
        if (sweeps[band].below_end == 0) continue;
        const struct span cells = {first, sweeps[band].below_end - first};
        if (run_sweep(job, &group, cells, (struct sweep){.high = low, .zeroed = low}).below_end > 0)
            job->strayed = true;
    }
}

/* ---- Indices outside their planes ---- */

/* One index at a time, in order. This finds the first bad one, and serves whole-tensor indices that cross planes. */
static bool follow_strays(struct call *call, struct job *job) {
    const struct pooling *p = &job->groups.pooling;
    const int64_t limit = index_limit(p);
    for (int64_t number = 0; p->whole_tensor && job->action != GATHER && number < job->count; number++) {
        const struct pool_group group = group_at(&job->groups, number);
        indexed_kernels()->finish(&group, &(struct sweep){.high = p->full_cells});
    }
    for (int64_t plane = 0; plane < p->batch * p->channels; plane++) {
        struct pool_group group = group_of(&job->groups, plane / p->channels, plane % p->channels, 1);
        for (int64_t cell = 0; cell < p->pooled_cells; cell++) {
            const int64_t index = index_at(&group, 0, cell);
            if (index < 0 || index >= limit)
                return call_fail(call, TENON_BAD_INDEX,
                                 "indices holds %" PRId64 "; it must be from 0 to %" PRId64 ", a cell of the %s", index,
                                 limit - 1, p->whole_tensor ? "tensor" : "plane");
            if (!p->whole_tensor) continue;
            if (index < group.base || index - group.base >= p->full_cells) {
                const int64_t other = index / p->full_cells;
                group.full = group_of(&job->groups, other / p->channels, other % p->channels, 1).full;
                group.base = other * p->full_cells;
            }
            struct sweep sweep = {.high = p->full_cells, .zeroed = p->full_cells};
            indexed_kernels()->follow(&group, (struct span){cell, 1}, &sweep, job->action);
        }
    }
    return true;
}

/* ---- Few values in a large output ---- */

enum { SPARSE_CELLS = 1024 }; /* for each value */

struct fill {
    char *data;
    int64_t bytes, each;
};

static void zero_share(void *memory, int64_t share, void *scratch) {
    const struct fill *fill = memory;
    (void)scratch;
    memset(fill->data + share * fill->each, 0, min64(fill->each, fill->bytes - share * fill->each));
}

/* Nothing is gained by meeting the zeros in cache here, and one long memset bypasses it where that is faster. */
static bool zero_if_sparse(const struct call *call, const struct job *job) {
    const struct pooling *p = &job->groups.pooling;
    if (job->action == GATHER || p->full_cells / SPARSE_CELLS < p->pooled_cells) return false;
    const struct view full = view_physical(&job->groups.tensors[FULL]);
    int64_t lowest, highest;
    view_extent(&full, &lowest, &highest);
    struct fill fill = {full.data + lowest, view_elements(&full) * full.item, 0};
    if (highest - lowest + full.item != fill.bytes) return false;
    fill.each = round_up(ceil_div(fill.bytes, call->workers), 4096);
    call_parallel(call, ceil_div(fill.bytes, fill.each), zero_share, &fill);
    return true;
}

/* ---- The operators ---- */

static bool follow_indices(struct call *call, struct job *job) {
    job->sweeps = (struct sweep *)call->scratch;
    job->zeroed = !job->tiny_images && zero_if_sparse(call, job);
    cut_bands(call, job);
    if (job->tiny_images) {
        call_parallel(call, ceil_div(job->groups.pooling.batch, job->tiny_images), run_tiny_images, job);
    } else if (job->bands == 1) {
        call_parallel(call, ceil_div(job->count, job->per_tile), run_groups, job);
    } else {
        if (job->action != GATHER) call_parallel(call, job->count, place_bands, job);
        call_parallel(call, job->count * job->bands, run_band, job);
        if (job->action != GATHER) call_parallel(call, job->count, join_bands, job);
    }
    return !job->strayed || follow_strays(call, job);
}

static bool run(struct call *call, void *memory) {
    struct job *job = memory;
    const struct view *tensors = job->groups.tensors;
    const int output = job->action == GATHER ? POOLED : FULL;
    set_tensors(job, call->shared);
    for (int t = 0; t < POOL_TENSORS; t++)
        if (job->copied[t] && t != output)
            copy_tensor(call, &tensors[t], (struct view[]){view_as_5d(job->given[t])}, NULL);
    const bool spread =
        job->action != GATHER && !job->tiny_images && try_spread(call, &job->groups, job->action == ADD);
    if (!spread && !follow_indices(call, job)) return false;
    if (job->copied[output]) copy_tensor(call, (struct view[]){view_as_5d(job->given[output])}, &tensors[output], NULL);
    else zero_padding(call, job->given[output]);
    return true;
}

static bool schedule_store(struct call *call, void *job) {
    return schedule(call, job, STORE);
}

static bool schedule_add(struct call *call, void *job) {
    return schedule(call, job, ADD);
}

static bool schedule_gather(struct call *call, void *job) {
    return schedule(call, job, GATHER);
}

static const TenonArgSpec unpool_outputs[] = {MAX_UNPOOL_OUTPUT}, backward_outputs[] = {MAX_UNPOOL_BACKWARD_OUTPUT};

const struct op max_unpool_op = {MAX_UNPOOL_RECORD(kDLCPU, unpool_outputs), sizeof(struct job), max_unpool_check,
                                 schedule_store, run};
const struct op max_pool_backward_op = {MAX_POOL_BACKWARD_RECORD(kDLCPU), sizeof(struct job), max_pool_backward_check,
                                        schedule_add, run};
const struct op max_unpool_backward_op = {MAX_UNPOOL_BACKWARD_RECORD(kDLCPU, backward_outputs), sizeof(struct job),
                                          max_unpool_backward_check, schedule_gather, run};
