#include "plugin/ops/conv/engine.h"

#include "plugin/ops/conv/recent.h"
#include "plugin/tile/copy.h"

#include <string.h>

/* Fixed tiles are cut for this many workers. */
enum { NOMINAL_WORKERS = 8 };

_Static_assert(sizeof(struct conv_plan) <= MAX_PLAN_BYTES, "a plan must fit among the recent ones");

/* Whether the axis takes one input to just its taps. */
static bool copies_kernel(const struct geometry *g, const struct axis *axis) {
    return g->transposed && axis->in == 1 && axis->pad == 0 && axis->dilation == 1 && axis->out == axis->kernel;
}

static bool is_pointwise(const struct axis *axis) {
    return axis->kernel == 1 && axis->stride == 1 && axis->pad == 0 && axis->out == axis->in;
}

/* Makes one dimension of W and d, if in each view the second continues the first. */
static bool merge_views(struct view *const views[3], int d) {
    for (int i = 0; i < 3; i++)
        if (views[i]->present &&
            (views[i]->shape[DIM_W] == 1 || views[i]->stride[d] != views[i]->stride[DIM_W] * views[i]->shape[DIM_W]))
            return false;
    for (int i = 0; i < 3; i++) views[i]->shape[DIM_W] *= views[i]->shape[d], views[i]->shape[d] = 1;
    return true;
}

/* As far as memory allows, the pixels of a pointwise layer become one row. So does the small image that a generator's
 * first layer makes of one pixel: its kernel is then its stride, and nothing overlaps. That weight is no longer of the
 * shape for which the plan keeps packs. */
static struct problem simplified(const struct problem *given) {
    struct problem p = *given;
    struct axis *w = &p.g.axes[2];
    p.x.present = p.y.present = p.weight.present = true;
    /* Without pixels, as without channels, y is its bias. */
    if (p.g.axes[0].in == 0 || p.g.axes[1].in == 0 || w->in == 0) {
        p.g.in_channels = 0;
        for (int a = 0; a < 3; a++) p.g.axes[a].in = max64(p.g.axes[a].in, 1);
        return p;
    }
    for (int d = DIM_H; d >= DIM_D && !p.load.call && !p.finish.call; d--) {
        struct axis *axis = &p.g.axes[d - DIM_D];
        if (axis->out == 1) break;
        if (is_pointwise(w) && is_pointwise(axis) && merge_views((struct view *[]){&p.x, &p.y, &p.residual}, d)) {
            w->in = w->out *= axis->out;
        } else if (copies_kernel(&p.g, w) && copies_kernel(&p.g, axis) &&
                   merge_views((struct view *[]){&p.weight, &p.y, &p.residual}, d)) {
            w->out = w->stride = w->kernel *= axis->kernel;
            p.constant = false;
        } else {
            break;
        }
        *axis = (struct axis){1, 1, 1, 1, 1, 0};
    }
    return p;
}

/* The shared workspace starts with the bias. */
static size_t bias_bytes(const struct problem *p) {
    return round_up(p->y.shape[DIM_C], 16) * sizeof(float);
}

static void add_choice(const struct problem *p, int64_t workers, struct choice *choice, struct conv_plan *plan) {
    choice->algorithm->divide(p, p->fixed_tiles ? NOMINAL_WORKERS : workers, &choice->plan);
    const struct outline *outline = &choice->plan.outline;
    plan->tiles = max64(plan->tiles, outline->tiles);
    plan->shared_bytes = max64((int64_t)plan->shared_bytes, (int64_t)(bias_bytes(p) + outline->shared_bytes));
    plan->worker_bytes = max64((int64_t)plan->worker_bytes, (int64_t)outline->worker_bytes);
}

static bool needs_finite_weights(const struct problem *p, const struct outline *outline) {
    return outline->multiplies_padding && reads_zero_padding(&p->g);
}

static void make_plan(const struct problem *given, int64_t workers, struct conv_plan *plan) {
    const struct problem p = simplified(given);
    const struct outline *outline = &plan->usual.plan.outline;
    plan->tiles = 0, plan->shared_bytes = plan->worker_bytes = 0, plan->reserve.algorithm = NULL;
    choose_algorithm(&p, &plan->usual);
    add_choice(&p, workers, &plan->usual, plan);
    plan->name = outline->name, plan->cycles = outline->cycles;
    plan->workers = workers_for_cycles(plan->tiles, plan->cycles);
    if (needs_finite_weights(&p, outline) || (outline->ignores_zero_points && p.integers.has_weight_zero_points)) {
        choose_exact_algorithm(&p, &plan->reserve);
        add_choice(&p, is_integer(&p) ? workers : 1, &plan->reserve, plan);
    }
}

void conv_schedule(const struct problem *p, int64_t workers, struct conv_plan *plan) {
    struct plan_key key;
    describe_problem(p, workers, &key);
    if (recall_plan(&key, plan, sizeof *plan)) return;
    make_plan(p, workers, plan);
    remember_plan(&key, plan, sizeof *plan);
}

bool conv_repays_hash(const struct problem *given, const struct conv_plan *plan) {
    /* Finding a plan takes about as long as waking a thread. */
    if (given->constant || plan->cycles < 2 * machine.costs.wake) return false;
    struct problem p = *given;
    p.constant = true;
    p = simplified(&p);
    struct choice kept;
    choose_algorithm(&p, &kept);
    const double hash = (double)view_elements(&p.weight) * p.weight.item / machine.costs.hash_bytes;
    return kept.plan.outline.cycles + hash < 0.95 * plan->cycles;
}

static bool is_finite(const struct view *weight) {
    enum { FLOATS = 4096 };
    struct view dense = *weight;
    view_set_dense(&dense, view_is_channels_last(weight));
    bool in_place = weight->dtype == DTYPE_F32;
    for (int d = 0; d < DIMS; d++) in_place &= weight->shape[d] == 1 || weight->stride[d] == dense.stride[d];
    if (in_place) return elementwise_kernels()->all_finite((const float *)weight->data, view_elements(weight), 1, 0);

    _Alignas(64) float buffer[FLOATS];
    struct tiling parts = tiling_new();
    for (int64_t d = DIM_W, room = FLOATS; d >= 0; room /= parts.size[d--])
        parts.total[d] = weight->shape[d], parts.size[d] = min64(weight->shape[d], room);
    for (int64_t i = 0; i < tiling_count(&parts); i++) {
        struct box box = {UNIT_STEPS};
        int64_t number = i;
        take_pixels(&parts, &number, &box);
        take_part(&number, parts.total[DIM_C], parts.size[DIM_C], &box.start[DIM_C], &box.count[DIM_C]);
        const int64_t row = box_pixels(&box) / box.count[DIM_N] * box.count[DIM_C];
        const struct stage stage = stage_of_weights(buffer, &box, false, row);
        stage_load(&stage, weight, &box);
        if (!elementwise_kernels()->all_finite(buffer, row * box.count[DIM_N], 1, 0)) return false;
    }
    return true;
}

static void note_finite(struct call *call, void *weight, void *answer) {
    (void)call;
    *(bool *)answer = is_finite(weight);
}

static bool takes_weights(struct call *call, struct problem *p, const struct outline *outline) {
    if (is_integer(p)) return !p->integers.has_weight_zero_points;
    if (!needs_finite_weights(p, outline) || view_elements(&p->weight) == 0) return true;
    if (!p->constant) return is_finite(&p->weight);
    const bool *finite = plan_pack(call, &p->weight_key, sizeof p->weight_key, sizeof(bool), note_finite, &p->weight);
    return finite && *finite;
}

bool conv_run(struct call *call, const struct problem *given, const struct conv_plan *plan, char *shared) {
    struct problem p = simplified(given);
    const struct view biases = view_dense(shared, DTYPE_F32, 1, &p.y.shape[DIM_C]);
    if (p.bias.present) copy_view(&biases, &p.bias);
    else memset(shared, 0, bias_bytes(&p));
    p.biases = (const float *)shared;
    const bool usual = !plan->reserve.algorithm || takes_weights(call, &p, &plan->usual.plan.outline);
    const struct choice *choice = usual ? &plan->usual : &plan->reserve;
    if (!usual) call->algorithm = choice->plan.outline.name;
    return call->status == TENON_OK && choice->algorithm->run(call, &p, &choice->plan, shared + bias_bytes(&p));
}
