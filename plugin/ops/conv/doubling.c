#include "plugin/ops/conv/doubling.h"

#include "plugin/kernels/doubling.h"
#include "plugin/ops/conv/epilogue.h"
#include "plugin/tile/copy.h"

#include <string.h>

/* Each worker packs the weights, and keeps them in its second-level cache. A sum goes in one piece. */
enum { PIXELS = 128, X_ROW = PIXELS + 16, MAX_WEIGHTS = 144 << 10, MAX_TERMS = 512, BLOCK_ROWS = 2 * DOUBLING_PAIRS };

static int64_t plane_pixels(const struct geometry *g) {
    return g->axes[0].in * g->axes[1].in * g->axes[2].in;
}

static int64_t pair_count(const struct geometry *g) {
    return g->out_channels * kernel_volume(g) / 2;
}

/* Whether the dimensions from `first` on are one dense run of f32. */
static bool is_dense_from(const struct view *view, int first) {
    for (int64_t d = DIM_W, step = 1; d >= first; step *= view->shape[d--])
        if (view->shape[d] > 1 && view->stride[d] != step) return false;
    return view->dtype == DTYPE_F32 && view->block == 1;
}

static bool applies(const struct problem *p) {
    const struct geometry *g = &p->g;
    for (const struct axis *axis = g->axes; axis < g->axes + 3; axis++)
        if (axis->kernel != axis->stride || axis->dilation > 1 || axis->pad != 0 || axis->out % axis->stride != 0 ||
            axis->out / axis->stride != axis->in)
            return false;
    return g->transposed && g->axes[2].stride == 2 && 2 * g->axes[2].in >= gemm_kernels()->lanes && g->groups == 1 &&
           g->in_channels > 0 && g->in_channels <= MAX_TERMS && view_elements(&p->weight) <= MAX_WEIGHTS &&
           is_dense_from(&p->x, DIM_D) && is_dense_from(&p->weight, DIM_C) && is_dense_from(&p->y, DIM_W) &&
           has_plain_input(p) && !needs_spare(p) && p->activation.kind == ACTIVATION_NONE && !p->finish.call;
}

static void estimate(const struct problem *p, double rival, void *state) {
    (void)rival;
    struct doubling_plan *plan = state;
    const struct geometry *g = &p->g;
    plan->outline = (struct outline){"doubling", .cycles = IMPOSSIBLE};
    if (!applies(p)) return;
    const struct gemm_kernels *kernels = gemm_kernels();
    const int64_t rows = round_up(2 * pair_count(g), BLOCK_ROWS), weights = rows * g->in_channels;
    const double vectors = (double)(g->batch * round_up(plane_pixels(g), kernels->panel)) / kernels->lanes;
    plan->runs = g->batch * ceil_div(plane_pixels(g), PIXELS);
    const struct costs *costs = &machine.costs;
    plan->outline.cycles = vectors * ((double)weights * costs->fma + (double)(rows + g->in_channels) * costs->copy) +
                           (double)plan->runs * costs->tile / 2 + (double)weights;
    int64_t used = 16; /* for what the worker remembers */
    plan->at_weights = take_floats(&used, weights);
    plan->at_pairs = take_floats(&used, pair_count(g) * FLOATS_IN(struct pair));
    plan->at_input = take_floats(&used, g->in_channels * X_ROW);
    plan->outline.worker_bytes = used * sizeof(float);
}

/* Where runs are few, workers share the weights out too. Each part copies its run of x again. */
static void divide(const struct problem *p, int64_t workers, void *state) {
    struct doubling_plan *plan = state;
    const int64_t all = pair_count(&p->g), wanted = plan->runs % workers ? ceil_div(4 * workers, plan->runs) : 1;
    plan->pairs = round_up(ceil_div(all, clamp64(all / 24, 1, wanted)), DOUBLING_PAIRS);
    plan->outline.tiles = plan->runs * ceil_div(all, plan->pairs);
}

/* At the start of a worker's scratch: the first pair of the part that the rest of it holds. */
struct held {
    int64_t first;
};

struct run {
    const struct problem *p;
    const struct doubling_plan *plan;
};

/* `blocks` blocks, each of `rows` rows, from row `first` on. */
static void pack_blocks(const struct view *weight, int64_t first, int64_t blocks, int64_t rows, float *pack) {
    const int64_t terms = weight->shape[DIM_N], shape[] = {blocks, terms, rows};
    struct view to = view_dense(pack, DTYPE_F32, 3, shape);
    struct view from = view_dense((float *)weight->data + first, DTYPE_F32, 3, shape);
    to.stride[0] = terms * BLOCK_ROWS, to.stride[1] = BLOCK_ROWS;
    from.stride[0] = BLOCK_ROWS, from.stride[1] = weight->stride[DIM_N];
    if (blocks && rows) copy_view(&to, &from);
}

static void prepare_part(const struct run *run, int64_t first, int64_t count, float *scratch) {
    const struct problem *p = run->p;
    const struct geometry *g = &p->g;
    const int64_t whole = count / DOUBLING_PAIRS, rest = count % DOUBLING_PAIRS;
    float *pack = scratch + run->plan->at_weights, *last = pack + whole * g->in_channels * BLOCK_ROWS;
    /* What only fills out a block or a panel is never stored, but must not be slow to multiply. */
    memset(scratch + run->plan->at_input, 0, g->in_channels * X_ROW * sizeof(float));
    if (rest) memset(last, 0, g->in_channels * BLOCK_ROWS * sizeof(float));
    pack_blocks(&p->weight, 2 * first, whole, BLOCK_ROWS, pack);
    pack_blocks(&p->weight, 2 * (first + count - rest), 1, 2 * rest, last);

    struct pair *pair = (struct pair *)(scratch + run->plan->at_pairs);
    const int64_t *stride = p->y.stride;
    for (int64_t i = first; i < first + count; i++) {
        const int64_t h = i % g->axes[1].kernel, d = i / g->axes[1].kernel % g->axes[0].kernel,
                      c = i / g->axes[1].kernel / g->axes[0].kernel;
        *pair++ = (struct pair){c * stride[DIM_C] + d * stride[DIM_D] + h * stride[DIM_H], p->biases[c]};
    }
}

/* Where in a plane of y the outputs of an input line start. */
static int64_t line_offset(const struct problem *p, int64_t line) {
    const struct axis *axes = p->g.axes;
    return line / axes[1].in * axes[0].stride * p->y.stride[DIM_D] +
           line % axes[1].in * axes[1].stride * p->y.stride[DIM_H];
}

/* Of `count` pixels from `first`, and of nothing in the rest of the tile. */
static void place_landings(const struct problem *p, int64_t first, int64_t count, struct landing *landings) {
    const int64_t width = p->g.axes[2].in, lanes = gemm_kernels()->lanes;
    int64_t line = first / width, column = first % width, start = line_offset(p, line);
    for (struct landing *landing = landings; landing < landings + 2 * PIXELS / lanes; landing++) {
        const int64_t pixels = min64(count, lanes / 2), here = min64(pixels, width - column);
        *landing = (struct landing){{start + 2 * column, start + 2 * (column + here)}, {(int)(2 * here)}};
        count -= pixels, column += pixels;
        if (column < width || (count == 0 && here == pixels)) continue;
        column -= width, start = line_offset(p, ++line);
        if (here < pixels) landing->offsets[1] = start, landing->lanes[1] = (int)(2 * column);
    }
}

/* The pixels of a run, in each channel of x. */
static struct view tile_input(const struct problem *p, int64_t number, int64_t *image, int64_t *first) {
    int64_t count;
    *image = number;
    take_part(image, plane_pixels(&p->g), PIXELS, first, &count);
    struct view x = view_dense((float *)p->x.data + *image * p->x.stride[DIM_N] + *first, DTYPE_F32, 2,
                               (int64_t[]){p->g.in_channels, count});
    x.stride[0] = p->x.stride[DIM_C];
    return x;
}

static void run_tile(void *job, int64_t number, void *room) {
    const struct run *run = job;
    const struct problem *p = run->p;
    float *scratch = room;
    struct held *held = room;
    int64_t part = number / run->plan->runs, first_pair, pairs;
    take_part(&part, pair_count(&p->g), run->plan->pairs, &first_pair, &pairs);
    if (held->first != first_pair) prepare_part(run, first_pair, pairs, scratch);
    held->first = first_pair;

    int64_t image, first;
    const struct view next = tile_input(p, (number + 1) % run->plan->runs, &image, &first),
                      x = tile_input(p, number % run->plan->runs, &image, &first);
    struct view staged = view_dense(scratch + run->plan->at_input, DTYPE_F32, 2, x.shape);
    staged.stride[0] = X_ROW;
    copy_view(&staged, &x);
    struct landing landings[2 * PIXELS / 4];
    place_landings(p, first, x.shape[1], landings);
    doubling_kernels()->multiply(&(struct doubling){.k = p->g.in_channels,
                                                    .pair_count = pairs,
                                                    .panels = ceil_div(x.shape[1], gemm_kernels()->panel),
                                                    .a = scratch + run->plan->at_weights,
                                                    .x = (const float *)staged.data,
                                                    .x_row = X_ROW,
                                                    .pairs = (const struct pair *)(scratch + run->plan->at_pairs),
                                                    .landings = landings,
                                                    .y = (float *)p->y.data + image * p->y.stride[DIM_N],
                                                    .next = next.data,
                                                    .next_row = next.stride[0] * next.item,
                                                    .next_bytes = next.shape[1] * next.item});
}

static bool run(struct call *call, const struct problem *p, const void *state, char *shared) {
    (void)shared;
    const struct doubling_plan *plan = state;
    for (int w = 0; w < call->workers; w++) ((struct held *)worker_scratch(call, w))->first = -1;
    call_parallel(call, plan->outline.tiles, run_tile, &(struct run){p, plan});
    return true;
}

const struct algorithm doubling_algorithm = {"doubling", estimate, divide, run};
