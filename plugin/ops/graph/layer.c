/* A convolution's step, with its neighbours inside it. What the engine does itself (one activation before, and a
 * residual and one activation after) is left to it. The rest of a prologue fills its tiles, and the rest of an
 * epilogue, with a norm's sums, runs on each finished one. */
#include "plugin/ops/graph/schedule.h"

#include <math.h>

struct layer {
    struct problem problem;
    struct conv_plan plan;
    const struct node *conv, *y;
    const struct view *x; /* what the engine reads, or with a prologue only prefetches */
    const struct node *residual;
    struct source prologue;
    const struct chain *epilogue;
    struct buffer *shared;
};

/* ---- Tiles ---- */

/* A box and its stage in the dimensions of an image of `ndim`. */
static void describe_box(const struct box *box, const struct stage *stage, int ndim, struct region *region,
                         struct view *view) {
    *view = (struct view){(char *)stage->data, .dtype = DTYPE_F32, .item = sizeof(float), .ndim = ndim};
    for (int d = 0; d < ndim; d++) {
        const int dim = d < DIM_D ? d : d + DIMS - ndim;
        region->start[d] = box->start[dim];
        region->step[d] = d < DIM_D ? 1 : box->step[dim];
        view->shape[d] = box->count[dim];
        view->stride[d] = stage->stride[dim];
    }
}

static void load_pieces(const struct layer *layer, const struct box *box, const struct stage *stage) {
    const struct source *source = &layer->prologue;
    struct region region;
    struct view to;
    describe_box(box, stage, layer->y->ndim, &region, &to);
    const int64_t first = box->start[DIM_C], end = first + box->count[DIM_C];
    for (const struct piece *piece = source->pieces; piece < source->pieces + source->count; piece++) {
        const int64_t start = max64(first, piece->first);
        region.start[DIM_C] = start - piece->first;
        to.shape[DIM_C] = min64(end, piece->first + piece->size) - start;
        if (to.shape[DIM_C] <= 0) continue;
        to.data = (char *)(stage->data + (start - first));
        chain_run(piece->chain, &region, &to);
    }
}

/* Where each cell is repeated r times, every r-th cell of a box is again a box of the stored image. */
static void load_phases(const struct layer *layer, const struct box *box, const struct stage *stage, int dim) {
    const int64_t *repeat = layer->conv->is.conv.repeat;
    while (dim < DIMS && repeat[dim - DIM_D] == 1) dim++;
    if (dim == DIMS) {
        load_pieces(layer, box, stage);
        return;
    }
    const int64_t r = repeat[dim - DIM_D];
    for (int64_t phase = 0; phase < min64(r, box->count[dim]); phase++) {
        struct box part = *box;
        struct stage place = *stage;
        part.start[dim] = (box->start[dim] + phase * box->step[dim]) / r;
        part.count[dim] = ceil_div(box->count[dim] - phase, r);
        place.data += phase * stage->stride[dim];
        place.stride[dim] *= r;
        load_phases(layer, &part, &place, dim + 1);
    }
}

static void run_prologue(void *layer, const struct box *box, const struct stage *stage, int64_t tile) {
    (void)tile;
    if (box_pixels(box) > 0) load_phases(layer, box, stage, DIM_D);
}

static void run_epilogue(void *closure, const struct box *box, const struct stage *stage, int64_t tile) {
    const struct layer *layer = closure;
    if (box_pixels(box) == 0) return;
    if (layer->epilogue) {
        struct region region;
        struct view to;
        describe_box(box, stage, layer->y->ndim, &region, &to);
        chain_run(layer->epilogue, &region, &to);
    }
    if (layer->y->sums) tile_sums_add(layer->y->sums, tile, box, stage);
}

static bool run_layer(struct call *call, struct step *step) {
    struct layer *layer = step->work;
    struct problem *p = &layer->problem;
    if (layer->x) p->x.data = layer->x->data;
    if (layer->residual) p->residual.data = layer->residual->view.data;
    if (p->bias.present) p->bias.data = layer->conv->operands[2]->view.data;
    p->weight.data = layer->conv->operands[1]->view.data;
    p->y.data = layer->y->view.data;
    if (layer->y->sums) tile_sums_clear(layer->y->sums);
    return conv_run(call, p, &layer->plan, layer->shared->data);
}

/* ---- Scheduling ---- */

/* ACTIVATION_NONE unless the engine has this map. */
static struct activation as_activation(const struct node *node) {
    const float alpha = (float)node->is.map.alpha, beta = (float)node->is.map.beta;
    switch (node->kind == NODE_MAP ? node->is.map.op : VECTOR_COPY) {
    case VECTOR_CLIP:
        if (alpha != 0 || !(beta > 0)) break;
        return (struct activation){beta == INFINITY ? ACTIVATION_RELU : ACTIVATION_BOUNDED_RELU, beta};
    case VECTOR_LEAKY_RELU: return (struct activation){ACTIVATION_LEAKY_RELU, alpha};
    case VECTOR_ELU: return (struct activation){ACTIVATION_ELU, alpha};
    case VECTOR_SIGMOID: return (struct activation){ACTIVATION_SIGMOID, 0};
    case VECTOR_TANH: return (struct activation){ACTIVATION_TANH, 0};
    case VECTOR_GELU: return (struct activation){ACTIVATION_GELU, 0};
    case VECTOR_SILU: return (struct activation){ACTIVATION_SILU, 0};
    default: break;
    }
    return (struct activation){ACTIVATION_NONE, 0};
}

static void schedule_prologue(struct schedule *s, struct layer *layer) {
    struct problem *p = &layer->problem;
    struct node *x = layer->conv->operands[0];
    const int64_t *repeat = layer->conv->is.conv.repeat;
    const bool repeats = repeat[0] * repeat[1] * repeat[2] > 1;
    if (!repeats && x->inlined && !x->operands[0]->inlined) {
        p->input_activation = as_activation(x);
        if (p->input_activation.kind != ACTIVATION_NONE) x = x->operands[0];
    }
    if (!repeats && !x->inlined) {
        layer->x = &x->view;
        p->x = view_as_5d(layer->x);
        step_reads(s, x);
        return;
    }
    layer->prologue = source_compile(s, x);
    if (!graph_ok(s->g)) return;
    const struct axis *axes = p->g.axes;
    p->load = (struct tile_hook){run_prologue, layer};
    p->x = view_dense(NULL, DTYPE_F32, DIMS,
                      (int64_t[]){x->shape[DIM_N], x->shape[DIM_C], axes[0].in, axes[1].in, axes[2].in});
    view_set_dense(&p->x, true);
    const struct view *principal = layer->prologue.pieces->chain->principal;
    if (!repeats && principal->ndim == x->ndim && view_elements(principal) == node_elements(x) &&
        is_f32_by_pixel(principal)) {
        layer->x = principal;
        p->x = view_as_5d(principal);
    }
}

/* Gives the engine the start of the epilogue, and returns the last node that it then computes. */
static struct node *take_residual_and_activation(struct schedule *s, struct layer *layer, struct node *done) {
    if (done != layer->y && done->uses == 1 && is_map(done->consumer, VECTOR_ADD)) {
        struct node *sum = done->consumer, *other = sum->operands[sum->operands[0] == done];
        if (!other->inlined && same_shape(other, done)) {
            layer->residual = other;
            layer->problem.residual = view_as_5d(&other->view);
            step_reads(s, other);
            done = sum;
        }
    }
    if (done != layer->y && done->uses == 1) {
        layer->problem.activation = as_activation(done->consumer);
        if (layer->problem.activation.kind != ACTIVATION_NONE) done = done->consumer;
    }
    return done;
}

void schedule_conv(struct schedule *s, struct node *node) {
    struct call *call = s->g->call;
    struct step *step = step_add(s, "conv", node, sizeof(struct layer), run_layer);
    if (!step) return;
    struct layer *layer = step->work;
    struct problem *p = &layer->problem;
    struct node *conv = node->producer ? node->producer : node;
    const struct node *weight = conv->operands[1];
    layer->conv = conv;
    layer->y = node;
    p->g = conv->is.conv.g;
    p->weight = view_as_5d(&weight->view);
    p->constant = weight->constant;
    p->weight_key = (int64_t)weight->digest[0];
    if (conv->operand_count > 2) p->bias = conv->operands[2]->view;
    for (int i = 1; i < conv->operand_count; i++) step_reads(s, conv->operands[i]);
    schedule_prologue(s, layer);

    struct node *done = take_residual_and_activation(s, layer, conv);
    p->fixed_tiles = node->summed;
    if (done != node || node->summed) p->finish = (struct tile_hook){run_epilogue, layer};
    step_writes(s, node, p->finish.call ? STORE_BY_PIXEL : STORE_ANYHOW, NULL);
    if (done != node) layer->epilogue = chain_compile(s, node, done);
    if (!graph_ok(s->g)) return;
    p->y = view_as_5d(&node->view);
    conv_schedule(p, call->context.concurrency, &layer->plan);
    if (node->summed) tile_sums_schedule(s, node, layer->plan.tiles);
    layer->shared = step_scratch(s, (int64_t)layer->plan.shared_bytes);
    step->name = layer->plan.name;
    step->workers = layer->plan.workers;
    s->worker_bytes = max64(s->worker_bytes, (int64_t)layer->plan.worker_bytes);
    if (!s->reuse_weights && !weight->constant)
        s->reuse_weights = weight->kind != NODE_ARGUMENT || conv_repays_hash(p, &layer->plan);
}
