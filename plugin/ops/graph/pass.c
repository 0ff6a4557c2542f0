/* Steps that are one pass over a tensor, for what no convolution takes in. */
#include "plugin/ops/graph/schedule.h"
#include "plugin/tile/copy.h"

enum {
    TILE_CELLS = 1 << 14,
    LEAST_RUN = 32 /* cells along the axis on which the principal leaf is densest, so that it is read in whole lines */
};

struct pass {
    struct source source;
    const struct view *to; /* whose data is set only for run */
    struct view layout;    /* `to` in the source's shape */
};

struct source source_compile(struct schedule *s, struct node *node) {
    const bool joined = node->kind == NODE_CONCAT && (node->inlined || node == s->last_step->node);
    struct source source = {joined ? (int)node->is.axis : node->ndim > 1, joined ? node->operand_count : 1, NULL};
    source.pieces = NEW(s->g, struct piece, source.count);
    for (int64_t i = 0, first = 0; source.pieces && i < source.count; first += source.pieces[i++].size) {
        struct node *part = joined ? node->operands[i] : node;
        source.pieces[i] =
            (struct piece){chain_compile(s, part, NULL), first, part->ndim ? part->shape[source.axis] : 1};
    }
    return source;
}

struct tiles {
    const struct chain *chain;
    struct view to;
    int order[TENON_MAX_RANK];
    int64_t size[TENON_MAX_RANK];
};

static void run_tile(void *job, int64_t tile, void *scratch) {
    const struct tiles *tiles = job;
    struct view to = tiles->to;
    struct region region;
    (void)scratch;
    for (int i = 0; i < to.ndim; i++) {
        const int d = tiles->order[i];
        take_part(&tile, tiles->to.shape[d], tiles->size[d], &region.start[d], &to.shape[d]);
        region.step[d] = 1;
        to.data += region.start[d] * to.stride[d] * to.item;
    }
    chain_run(tiles->chain, &region, &to);
}

/* Returns how many there are. */
static int64_t cut_tiles(struct tiles *tiles) {
    const struct view *to = &tiles->to, *from = tiles->chain->principal;
    int64_t cells = 1, count = 1;
    for (int d = 0; d < to->ndim; d++) tiles->size[d] = 1;
    if (from->ndim > 0) {
        order_axes(from, tiles->order);
        const int densest = tiles->order[0] + to->ndim - from->ndim;
        cells = tiles->size[densest] = min64(to->shape[densest], LEAST_RUN);
    }
    order_axes(to, tiles->order);
    for (int i = 0; i < to->ndim; i++) {
        const int d = tiles->order[i];
        cells /= tiles->size[d];
        tiles->size[d] = clamp64(TILE_CELLS / cells, tiles->size[d], to->shape[d]);
        cells *= tiles->size[d];
        count *= ceil_div(to->shape[d], tiles->size[d]);
    }
    return count;
}

static bool run_pass(struct call *call, struct step *step) {
    const struct pass *pass = step->work;
    const int axis = pass->source.axis;
    for (const struct piece *piece = pass->source.pieces; piece < pass->source.pieces + pass->source.count; piece++) {
        struct tiles tiles = {.chain = piece->chain, .to = pass->layout};
        tiles.to.data = pass->to->data + piece->first * pass->layout.stride[axis] * pass->layout.item;
        tiles.to.shape[axis] = piece->size;
        call_parallel(call, cut_tiles(&tiles), run_tile, &tiles);
    }
    return true;
}

static struct pass *add_pass(struct schedule *s, const char *name, struct node *node, struct node *from) {
    struct step *step = step_add(s, name, node, sizeof(struct pass), run_pass);
    if (!step) return NULL;
    struct pass *pass = step->work;
    pass->source = source_compile(s, from);
    pass->to = &node->view;
    step->workers = workers_for_bytes(2 * node_elements(node) * (int64_t)sizeof(float));
    return graph_ok(s->g) ? pass : NULL;
}

void schedule_pass(struct schedule *s, struct node *node) {
    struct pass *pass = add_pass(s, node->kind == NODE_MAP ? "chain" : "concat", node, node);
    if (!pass) return;
    step_writes(s, node, STORE_ANYHOW, pass->source.pieces->chain->principal);
    pass->layout = node->view;
}

void schedule_copy(struct schedule *s, struct node *node) {
    struct node *from = node->operands[0];
    struct pass *pass = add_pass(s, "copy", node, from);
    if (!pass) return;
    node->view = view_dense(NULL, node->dtype, node->ndim, node->shape);
    view_set_dense(&node->view, node->by_pixel);
    if (!view_reshaped(&node->view, from->ndim, from->shape, &pass->layout)) {
        view_set_dense(&node->view, false);
        view_reshaped(&node->view, from->ndim, from->shape, &pass->layout);
    }
    step_writes_buffer(s, node);
}

/* ---- Outputs that are not written in place ---- */

/* Known sizes may be too large for f32. */
static void deliver_integers(const struct call *call, const struct node *known, const struct view *output) {
    union {
        int64_t wide[MAX_KNOWN];
        int32_t narrow[MAX_KNOWN];
    } values;
    for (int64_t i = 0; i < node_elements(known); i++) {
        const double value = known->values[i];
        const int64_t whole = value > -0x1p63 && value < 0x1p63 ? (int64_t)value : value > 0 ? INT64_MAX : INT64_MIN;
        if (output->dtype == DTYPE_I64) values.wide[i] = whole;
        else values.narrow[i] = (int32_t)whole;
    }
    const struct view from = view_dense(&values, output->dtype, known->ndim, known->shape);
    copy_tensor(call, output, &from, NULL);
}

static bool run_output(struct call *call, struct step *step) {
    const struct view *output = &call->out[*(int *)step->work];
    if (step->node->kind == NODE_KNOWN && (output->dtype == DTYPE_I64 || output->dtype == DTYPE_I32))
        deliver_integers(call, step->node, output);
    else copy_tensor(call, output, &step->node->view, NULL);
    return true;
}

void schedule_output(struct schedule *s, struct node *node, int index) {
    struct step *step = step_add(s, "output", node, sizeof index, run_output);
    if (!step) return;
    *(int *)step->work = index;
    step->folded = false;
    step->workers = workers_for_bytes(2 * node_elements(node) * node->view.item);
    step_reads(s, node);
}
