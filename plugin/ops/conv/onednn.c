#include "plugin/ops/conv/onednn.h"

#include "plugin/onednn/matmul.h"
#include "plugin/ops/conv/transform/form.h"
#include "plugin/tile/copy.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { MAX_TILE_FLOATS = 1 << 20, MAX_WEIGHTS = 4 << 20 };

/* Each call of a primitive costs as much as this many of our tiles. */
#define PRIMITIVE_TILES 4

/* Where our costs are only a guess, oneDNN's kernels, which its makers tuned, get the benefit of this much doubt. */
#define UNMEASURED_ADVANTAGE 2

static const int64_t tile_cells[3][3] = {{1, 1, 96}, {1, 8, 14}, {2, 4, 14}}; /* by rank */

static void shape_tile(const struct problem *p, struct onednn_plan *plan) {
    const struct geometry *g = &p->g;
    const bool narrow =
        p->x.dtype == DTYPE_BF16 && p->weight.dtype == DTYPE_BF16 && has_plain_input(p) && matmul_is_native(DTYPE_BF16);
    plan->shape = (struct convolution_shape){g->transposed, narrow ? DTYPE_BF16 : DTYPE_F32, g->rank,
                                             .inputs = g->in_channels, g->out_channels};
    for (int a = 0; a < 3; a++) cut_phases(&g->axes[a], g->transposed, a, true, &plan->axes[a]);
    plan->tiling = tiling_of_cells(plan->axes, g->batch);
    plan->tiling.size[DIM_N] = 1;
    for (int a = 0; a < 3; a++) {
        const struct polyphase *axis = &plan->axes[a];
        const int64_t cells = plan->tiling.size[DIM_D + a] =
            tile_cells[kernel_volume(g) == g->axes[2].kernel ? 0 : g->rank - 1][a];
        plan->shape.axes[a].in = window_extent(axis, cells), plan->shape.axes[a].out = cells * axis->phases;
        plan->shape.axes[a].kernel = g->axes[a].kernel, plan->shape.axes[a].dilation = axis->tap_step;
        plan->shape.axes[a].stride = axis->phases * axis->cell_step;
        plan->shape.axes[a].crop = g->transposed ? (plan->shape.axes[a].in - cells) * axis->phases : 0;
    }
}

static double window_pixels(const struct convolution_shape *s) {
    return (double)s->axes[0].in * (double)s->axes[1].in * (double)s->axes[2].in;
}

static double output_pixels(const struct convolution_shape *s) {
    return (double)s->axes[0].out * (double)s->axes[1].out * (double)s->axes[2].out;
}

static double estimate_cycles(const struct problem *p, const struct onednn_plan *plan) {
    const struct costs *costs = &machine.costs;
    const struct convolution_shape *s = &plan->shape;
    const int64_t *cells = plan->tiling.size + DIM_D;
    const double in = (double)ceil_div(s->inputs, costs->lanes), out = (double)ceil_div(s->outputs, costs->lanes),
                 weights = (double)view_elements(&p->weight), bytes = weights * dtype_bytes(s->dtype);
    double arithmetic =
        (double)(cells[0] * cells[1] * cells[2] * kernel_volume(&p->g) * s->inputs) * out * costs->fma * 1.1;
    if (s->dtype == DTYPE_BF16) arithmetic /= 2 * matmul_bf16_advantage();
    const double tile =
        overlapped(arithmetic, streaming_cycles(bytes, bytes)) + window_pixels(s) * in * copy_cycles(&p->x, true) +
        output_pixels(s) * out * (costs->store + copy_cycles(&p->y, true)) + PRIMITIVE_TILES * costs->tile;
    return (tile * (double)tiling_count(&plan->tiling) + (p->constant ? 0 : weights)) /
           (costs->measured ? 1 : UNMEASURED_ADVANTAGE);
}

/* It competes only for weights whose menu has a place for its pack. */
static void estimate(const struct problem *p, double rival, void *state) {
    struct onednn_plan *plan = state;
    const struct geometry *g = &p->g;
    plan->outline = (struct outline){"onednn", IMPOSSIBLE, .multiplies_padding = true};
    if (is_integer(p) || g->groups > 1 || g->in_channels == 0 || view_elements(&p->weight) > MAX_WEIGHTS ||
        !has_polyphase_form(g) || (rival < IMPOSSIBLE && !packs_for_onednn(p)))
        return;
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++)
        if (axis->kernel < axis->stride && g->transposed) return;
    shape_tile(p, plan);
    const double cycles = estimate_cycles(p, plan);
    if (cycles >= rival ||
        window_pixels(&plan->shape) * (double)g->in_channels + output_pixels(&plan->shape) * (double)g->out_channels >
            MAX_TILE_FLOATS)
        return;
    struct convolution *convolution = convolution_acquire(&plan->shape);
    if (!convolution) return;
    plan->pack_bytes = round_up((int64_t)convolution_pack_bytes(convolution), 64);
    plan->outline.cycles = cycles;
    convolution_release(convolution);
}

static void divide(const struct problem *p, int64_t workers, void *state) {
    (void)workers;
    struct onednn_plan *plan = state;
    const int64_t sums = (int64_t)output_pixels(&plan->shape) * p->g.out_channels;
    int64_t used = 0;
    plan->at_source = take_floats(&used, (int64_t)window_pixels(&plan->shape) * p->g.in_channels);
    plan->at_sums = take_floats(&used, sums);
    plan->at_spare = take_floats(&used, needs_spare(p) ? sums : 0);
    plan->at_onednn = take_floats(&used, ONEDNN_SCRATCH_FLOATS);
    plan->outline.worker_bytes = used * sizeof(float);
    plan->outline.shared_bytes = p->constant ? 0 : plan->pack_bytes;
    plan->outline.tiles = tiling_count(&plan->tiling);
}

struct job {
    const struct problem *p;
    const struct onednn_plan *plan;
    struct convolution *convolution;
    const void *pack;
    atomic_bool out_of_memory;
};

static void fill_pack(struct call *call, void *closure, void *pack) {
    const struct job *job = closure;
    const struct view given = weight_of_group(job->p, 0);
    struct view dense = view_dense(NULL, job->plan->shape.dtype, DIMS, given.shape);
    dense.stride[DIM_N] = kernel_volume(&job->p->g), dense.stride[DIM_C] = dense.stride[DIM_N] * given.shape[DIM_N];
    dense.data = malloc(view_elements(&dense) * dense.item);
    if (dense.data) copy_view(&dense, &given);
    if (!dense.data || !convolution_pack(job->convolution, pack, dense.data))
        call_fail(call, TENON_NO_MEMORY, "cannot allocate what packing the weights needs");
    free(dense.data);
}

static void run_tile(void *closure, int64_t tile, void *room) {
    struct job *job = closure;
    const struct problem *p = job->p;
    const struct onednn_plan *plan = job->plan;
    float *scratch = room;
    int64_t number = tile;
    struct window w = locate_window(&p->g, plan->axes, &plan->tiling, &number);
    if (box_pixels(&w.cells) == 0) return;
    struct box whole = w.cells;
    for (int a = 0; a < 3; a++)
        w.input.count[DIM_D + a] = plan->shape.axes[a].in, whole.count[DIM_D + a] = plan->shape.axes[a].out;
    w.input.count[DIM_C] = p->g.in_channels;
    struct stage source = stage_by_pixel(scratch + plan->at_source, &w.input, p->g.in_channels);
    source.dtype = plan->shape.dtype;
    load_input(p, &w.input, &source, NULL);
    float *values = scratch + plan->at_sums;
    if (!convolution_run(job->convolution, source.data, job->pack, p->biases, values, scratch + plan->at_onednn))
        job->out_of_memory = true;

    struct sums sums = {w.cells,
                        stage_by_pixel(values, &whole, p->g.out_channels),
                        values,
                        scratch + plan->at_spare,
                        box_pixels(&whole) * p->g.out_channels,
                        .tile = tile};
    sums.box.count[DIM_C] = p->g.out_channels;
    for (int d = DIM_D; d < DIMS; d++) {
        const struct polyphase *axis = &plan->axes[d - DIM_D];
        const int64_t first = w.cells.start[d] * axis->phases * axis->spacing + w.residues[d - DIM_D] - axis->shift;
        sums.box.step[d] = axis->spacing, sums.box.count[d] *= axis->phases;
        sums.stage.data += sums.stage.stride[d] * clip_cells(first, axis->spacing, p->g.axes[d - DIM_D].out,
                                                             &sums.box.start[d], &sums.box.count[d]);
    }
    finish_tile(p, &sums);
}

static bool run(struct call *call, const struct problem *p, const void *state, char *shared) {
    const struct onednn_plan *plan = state;
    struct job job = {p, plan, convolution_acquire(&plan->shape), .pack = shared};
    const struct {
        int64_t weight;
        struct convolution_shape shape;
    } key = {p->weight_key, plan->shape};
    job.out_of_memory = !job.convolution;
    if (job.convolution && p->constant) job.pack = plan_pack(call, &key, sizeof key, plan->pack_bytes, fill_pack, &job);
    else if (job.convolution) fill_pack(call, &job, shared);
    if (job.convolution && call->status == TENON_OK) {
        onednn_open_scratch(call, plan->at_onednn);
        call_parallel(call, plan->outline.tiles, run_tile, &job);
        onednn_close_scratch(call, plan->at_onednn);
    }
    convolution_release(job.convolution);
    if (job.out_of_memory) call_fail(call, TENON_NO_MEMORY, "oneDNN cannot allocate what a convolution needs");
    return call->status == TENON_OK;
}

const struct algorithm onednn_algorithm = {"onednn", estimate, divide, run};
