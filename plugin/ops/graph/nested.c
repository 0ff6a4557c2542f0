/* Nodes that are calls of the plugin's other operators, with those operators' own attributes and checks. */
#include "plugin/ops/graph/schedule.h"
#include "plugin/ops/graph/statement.h"

extern const struct op max_pool_op, max_unpool_op, lstm_op;

struct nested {
    const struct op *op;
    TenonAttr attrs[MAX_ATTRS];
};

static int result_count(const struct nested *nested) {
    return (int)min64((int64_t)nested->op->record.output_count, MAX_RESULTS);
}

/* A call with these views, which must outlive it: the node's operands and then its results. */
static struct call *begin(struct graph *g, const struct node *node, struct view *views, enum mode mode,
                          struct nesting nesting) {
    const struct nested *nested = node->nested;
    const int inputs = node->operand_count, count = inputs + result_count(nested);
    TenonCall *given = NEW(g, TenonCall, 1);
    TenonArg *args = NEW(g, TenonArg, count);
    DLTensor *tensors = NEW(g, DLTensor, count);
    if (!tensors) return NULL;
    for (int i = 0; i < count; i++) {
        struct view *view = &views[i];
        const bool unknown = i < inputs && !view_is_known(view);
        tensors[i] =
            (DLTensor){.device = {kDLCPU, 0}, view->ndim, view->dl_dtype, view->shape, unknown ? NULL : view->stride};
        args[i].tensor = view->present ? &tensors[i] : NULL;
    }
    *given = (TenonCall){
        TENON_CALL_SIZE, args, inputs, args + inputs, count - inputs, nested->attrs, nested->op->record.attr_count};
    nesting.parent = g->call;
    return nested_begin(nested->op, mode, given, nesting);
}

struct node *lower_nested(struct statement *s) {
    static const struct op *const ops[] = {
        [NESTED_MAX_POOL] = &max_pool_op, [NESTED_MAX_UNPOOL] = &max_unpool_op, [NESTED_LSTM] = &lstm_op};
    struct graph *g = s->g;
    struct nested *nested = NEW(g, struct nested, 1);
    struct view *views = NEW(g, struct view, s->operand_count + MAX_RESULTS);
    if (!operand(s, 0) || !(s->operands[0] = node_as_f32(g, s->operands[0], false))) return NULL;
    nested->op = ops[s->code];
    bool unknown_sizes = false;
    for (size_t i = 0; i < nested->op->record.attr_count; i++)
        nested->attrs[i] = operator_attribute(s, &nested->op->record.attrs[i].value, &unknown_sizes);
    struct node *node = node_draft(g, NODE_NESTED, s->operand_count, s->operands);
    if (!node) return NULL;
    node->nested = nested;
    node->is.index = g->node_count;
    for (int i = 0; i < s->operand_count; i++)
        if (s->operands[i])
            views[i] = view_dense(NULL, s->operands[i]->dtype, s->operands[i]->ndim, s->operands[i]->shape);
    for (int i = 0; i < MAX_RESULTS; i++) views[s->operand_count + i].present = true;
    const struct call *call = begin(g, node, views, MODE_INFER, (struct nesting){0});
    if (!nested_succeeded(g, call) || !(node = node_add(g, node))) return NULL;
    node->by_pixel &= s->code != NESTED_LSTM;
    for (int i = 0; i < result_count(nested); i++) {
        struct view result = call->out[i];
        for (int d = DIM_D; unknown_sizes && d < result.ndim; d++) result.shape[d] = TENON_UNKNOWN;
        s->results[i] = node_result(g, node, i, result.dtype, result.ndim, result.shape);
    }
    return s->results[0];
}

struct nested_work {
    struct graph *g;
    struct call *call;
    struct buffer *shared;
};

static bool run_nested(struct call *call, struct step *step) {
    const struct nested_work *work = step->work;
    const struct node *node = step->node;
    for (int i = 0; i < node->operand_count; i++)
        if (node->operands[i] && node_elements(node->operands[i]) > 0)
            work->call->in[i].data = node->operands[i]->view.data;
    for (int i = 0; i < result_count(node->nested); i++)
        if (node_elements(node->results[i]) > 0) work->call->out[i].data = node->results[i]->view.data;
    nested_run(work->call, call, work->shared->data);
    work->g->place = node->place;
    return nested_succeeded(work->g, work->call);
}

void schedule_nested(struct schedule *s, struct node *node) {
    struct graph *g = s->g;
    const TenonOperator *op = &node->nested->op->record;
    struct step *step = step_add(s, op->name, node, sizeof(struct nested_work), run_nested);
    struct view *views = NEW(g, struct view, node->operand_count + MAX_RESULTS);
    bool *constant = NEW(g, bool, node->operand_count);
    if (!constant) return;
    uint64_t key = 0;
    for (int i = 0; i < node->operand_count; i++) {
        const struct node *input = node->operands[i];
        if (!input) continue;
        views[i] = input->view;
        step_reads(s, input);
        /* Weights are in the repeated group, which is last. */
        constant[i] =
            input->constant && (op->inputs[min64(i, (int64_t)op->input_count - 1)].flags & TENON_SPEC_REPEATED);
        if (constant[i]) key = hash_bytes(input->digest, sizeof input->digest, key + i);
    }
    for (int i = 0; i < result_count(node->nested); i++) {
        struct node *result = node->results[i];
        if (!result->uses && (op->outputs[i].flags & TENON_SPEC_OPTIONAL)) continue;
        step_writes(s, result, STORE_ANYHOW, NULL);
        views[node->operand_count + i] = result->view;
    }
    struct call *call = begin(g, node, views, MODE_QUERY, (struct nesting){NULL, constant, key});
    if (!nested_succeeded(g, call)) return;
    *(struct nested_work *)step->work = (struct nested_work){g, call, step_scratch(s, (int64_t)call->shared_bytes)};
    step->workers = call->max_workers;
    s->worker_bytes = max64(s->worker_bytes, (int64_t)call->worker_bytes);
    s->reuse_weights |= call->reuse_weights;
}
