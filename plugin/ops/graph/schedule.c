/* A step for each node that is stored, in the program's order, and a view for each node that is not inlined. */
#include "plugin/ops/graph/schedule.h"

struct step *step_add(struct schedule *s, const char *name, struct node *node, size_t work_bytes,
                      bool (*run)(struct call *call, struct step *step)) {
    struct step *step = NEW(s->g, struct step, 1);
    void *work = graph_allocate(s->g, work_bytes);
    if (!work) return NULL;
    *step = (struct step){name, node, run, work, node->constant, s->step_count++, .workers = 1};
    *(s->last_step ? &s->last_step->next : &s->steps) = step;
    return s->last_step = step;
}

void step_reads(struct schedule *s, const struct node *node) {
    struct buffer *buffer = node->buffer;
    if (!buffer || !graph_ok(s->g)) return;
    buffer->last = s->last_step->number;
    if (buffer->arena == ARENA_FOLDING && !s->last_step->folded) buffer->arena = ARENA_FOLDED;
}

struct buffer *step_scratch(struct schedule *s, int64_t bytes) {
    struct buffer *buffer = NEW(s->g, struct buffer, 1);
    if (!buffer) return NULL;
    const struct step *step = s->last_step;
    *buffer =
        (struct buffer){step->folded ? ARENA_FOLDING : ARENA_WORKSPACE, step->number, step->number, .bytes = bytes};
    *(s->last_buffer ? &s->last_buffer->next : &s->buffers) = buffer;
    return s->last_buffer = buffer;
}

/* A host may give any stride for an axis of one cell. */
static struct view tidy(struct view view) {
    for (int d = 0; d < view.ndim; d++)
        if (view.shape[d] == 1) view.stride[d] = 1;
    return view;
}

void step_writes_buffer(struct schedule *s, struct node *node) {
    node->buffer = step_scratch(s, view_elements(&node->view) * node->view.item);
    if (node->buffer) node->buffer->node = node;
}

static bool suits(const struct view *output, const struct node *node, enum storing storing) {
    if (node->uses == 1 && storing == STORE_ANYHOW) return true;
    return output->dtype == DTYPE_F32 && ((!node->by_pixel && storing == STORE_ANYHOW) || is_f32_by_pixel(output));
}

void step_writes(struct schedule *s, struct node *node, enum storing storing, const struct view *like) {
    if (node->output) {
        node->view = tidy(s->g->call->out[node->output - 1]);
        if (suits(&node->view, node, storing)) return;
        node->output = 0;
    }
    node->view = view_dense(NULL, node->dtype, node->ndim, node->shape);
    if (node->by_pixel || storing == STORE_BY_PIXEL) {
        view_set_dense(&node->view, true);
    } else if (like && like->ndim == node->ndim && view_elements(like) == node_elements(node)) {
        int order[TENON_MAX_RANK];
        order_axes(like, order);
        for (int64_t i = 0, step = 1; i < node->ndim; step *= node->shape[order[i++]])
            node->view.stride[order[i]] = step;
    }
    node->view = tidy(node->view);
    step_writes_buffer(s, node);
}

/* A failed call must leave its outputs untouched, and a layer can fail for want of memory for its weights. So only the
 * last layer and what follows it write to the host's tensors. */
static void choose_direct_outputs(struct graph *g) {
    const struct node *layer = g->last;
    while (layer->previous && !(layer->uses && !layer->inlined &&
                                (layer->kind == NODE_CONV || layer->kind == NODE_NESTED || layer->producer)))
        layer = layer->previous;
    for (int i = 0; i < min64(g->output_count, g->call->out_count); i++) {
        struct node *node = g->outputs[i];
        const bool computed = node->kind >= NODE_MAP && node->kind <= NODE_RESAMPLE && !node->constant;
        if (g->call->out[i].present && computed && node->number >= layer->number) node->output = i + 1;
    }
}

static void schedule_known(struct graph *g, struct node *node) {
    float *values = NEW(g, float, node_elements(node));
    for (int64_t i = 0; values && i < node_elements(node); i++) values[i] = (float)node->values[i];
    node->view = view_dense(values, DTYPE_F32, node->ndim, node->shape);
}

static void schedule_view(struct schedule *s, struct node *node) {
    const struct node *of = node->operands[0];
    if (view_through(node, &of->view, &node->view, &node->offset)) {
        node->buffer = of->buffer;
        node->offset += of->offset;
    } else {
        schedule_copy(s, node);
    }
}

static void schedule_node(struct schedule *s, struct node *node) {
    if (node->kind == NODE_RESULT) return;
    if (node->kind == NODE_NESTED) schedule_nested(s, node);
    else if (node->kind == NODE_MOMENTS) schedule_moments(s, node);
    else if (node_elements(node) == 0) node->view = view_dense(NULL, node->dtype, node->ndim, node->shape);
    else if (node->kind == NODE_ARGUMENT) node->view = tidy(s->g->call->in[node->is.index]);
    else if (node->kind == NODE_KNOWN) schedule_known(s->g, node);
    else if (is_view(node)) schedule_view(s, node);
    else if (node->kind == NODE_CONV || node->producer) schedule_conv(s, node);
    else if (node->kind == NODE_RESAMPLE) schedule_resample(s, node);
    else schedule_pass(s, node);
}

bool graph_schedule(struct schedule *s) {
    struct graph *g = s->g;
    struct call *call = g->call;
    graph_fuse(g);
    choose_direct_outputs(g);
    for (struct node *node = g->first; node && graph_ok(g); node = node->next) {
        g->place = node->place;
        if (node->uses && !node->inlined) schedule_node(s, node);
    }
    g->place = (struct place){0};
    for (int i = 0; i < min64(g->output_count, call->out_count); i++)
        if (call->out[i].present && g->outputs[i]->output != i + 1 && node_elements(g->outputs[i]) > 0)
            schedule_output(s, g->outputs[i], i);
    place_buffers(s);
    return graph_ok(g);
}
