/* A node that is wrong is left to the stock provider like any other, so that the error is the stock one. */
#include "registry/hosts/onnxruntime/claim.h"

#include "registry/hosts/onnxruntime/ask.h"
#include "registry/hosts/onnxruntime/kernel.h"
#include "registry/hosts/onnxruntime/partition.h"
#include "registry/hosts/onnxruntime/region.h"
#include "registry/hosts/onnxruntime/spelling.h"
#include "registry/hosts/onnxruntime/worth.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

/* A stage with more weights or nodes than this is cut, to stay within the limits of `graph`. */
enum { MAX_REGION_WEIGHTS = 2000, MAX_REGION_NODES = 8000 };

static const char extra_rounding[] = "it would round an f16 tensor that the stock provider keeps in f32";

struct claims {
    struct session *session;
    OrtEpGraphSupportInfo *support;
    const TenonOperator *graph;
    struct model model;
};

static OrtStatus *find_kernel(const struct claims *claims, const struct vertex *vertex,
                              const struct onnx_operator **op) {
    const OrtKernelDef *definition;
    TRY(ep_api->EpGraphSupportInfo_LookUpKernel(claims->support, vertex->node, &definition));
    *op = definition ? kernel_operator(vertex->type) : NULL;
    return NULL;
}

/* ---- Regions ---- */

static OrtStatus *check_worth(const struct claims *claims, struct vertex *const *members, size_t count) {
    if (claims->session->strict) return NULL;
    for (size_t m = 0; m < count; m++)
        if (members[m]->adds_rounding) return REFUSE("%s", extra_rounding);
    const char *reason = why_stock_is_quicker(members, count);
    return reason ? REFUSE("%s", reason) : NULL;
}

static OrtStatus *check_outputs(const struct program *program) {
    EACH_PORT (program, port)
        if (port->role == OUTPUT && port->tensor.dtype.code == kDLBool) return REFUSE("a bool would leave its region");
    return program->counts[OUTPUT] ? NULL : REFUSE("nothing reads its region's results");
}

static OrtStatus *fuse_nodes(const struct claims *claims, struct vertex *const *members, size_t count, bool constant) {
    const OrtNode **nodes;
    TRY(ALLOCATE(nodes, count));
    for (size_t m = 0; m < count; m++) nodes[m] = members[m]->node;
    const OrtNodeFusionOptions options = {OLDEST_API, .drop_constant_initializers = constant};
    OrtStatus *status = ep_api->EpGraphSupportInfo_AddNodesToFuse(claims->support, nodes, count, &options);
    free(nodes);
    return status;
}

static OrtStatus *claim_region(const struct claims *claims, struct vertex *const *members, size_t count) {
    const struct onnx_operator *alone = NULL;
    if (count == 1) TRY(find_kernel(claims, members[0], &alone));
    if (alone && !kernel_refusal(alone, members[0])) {
        members[0]->inside = false;
        return NULL;
    }
    struct program program = {0};
    OrtStatus *objection = check_worth(claims, members, count);
    if (!objection) objection = program_write(&program, members, count, false);
    if (!objection) objection = check_outputs(&program);
    if (!objection) objection = ask_about_program(claims->graph, &program);
    const bool constant = program.has_constant_weights;
    if (!objection) objection = region_create(claims->session, &program);
    program_free(&program);
    if (!objection) return fuse_nodes(claims, members, count, constant);
    for (size_t m = 0; m < count; m++) vertex_leave(members[m], ort->GetErrorMessage(objection));
    ort->ReleaseStatus(objection);
    return NULL;
}

static OrtStatus *claim_stage(const struct claims *claims, int stage, struct vertex **members) {
    size_t count = 0, sources = 0;
    EACH_VERTEX (&claims->model, vertex) {
        if (!vertex->inside || vertex->stage != stage) continue;
        members[count++] = vertex;
        for (size_t i = 0; i < vertex->input_count; i++)
            sources += vertex->forms[i] == AS_TENSOR && !vertex->inputs[i]->producer;
        if (sources < MAX_REGION_WEIGHTS && count < MAX_REGION_NODES) continue;
        TRY(claim_region(claims, members, count));
        count = sources = 0;
    }
    return count ? claim_region(claims, members, count) : NULL;
}

/* A kernel finds such weights' packed form by a hash, where a region would pack them on every run. */
static bool packs_fed_weights(const struct vertex *vertex) {
    const struct onnx_operator *op = kernel_operator(vertex->type);
    for (size_t i = 0; op && i < vertex->input_count; i++) {
        const struct value *value = vertex->inputs[i];
        if (op->weights >> i & 1 && value && !value->producer && !value->is_constant && !value->is_overridable)
            return true;
    }
    return false;
}

static OrtStatus *claim_regions(struct claims *claims) {
    struct model *model = &claims->model;
    const bool strict = claims->session->strict;
    ask_about_nodes(claims->graph, model);
    EACH_VERTEX (model, vertex) {
        if (vertex->statement && !strict && packs_fed_weights(vertex)) vertex_leave(vertex, "its weights are fed");
        vertex->is_heavy = strict || is_convolution(vertex);
    }
    const int stages = partition(model);
    find_roundings(model);
    struct vertex **members;
    TRY(ALLOCATE(members, model->vertex_count));
    OrtStatus *status = NULL;
    for (int stage = 0; !status && stage < stages; stage++) status = claim_stage(claims, stage, members);
    free(members);
    return status;
}

/* A program's numbers have a decimal point, whatever the process's locale. */
static OrtStatus *claim_regions_in_c_locale(struct claims *claims) {
    const locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    if (!plain) return out_of_memory();
    const locale_t before = uselocale(plain);
    OrtStatus *status = claim_regions(claims);
    uselocale(before);
    freelocale(plain);
    return status;
}

static OrtStatus *claim_regions_if_any(struct claims *claims, bool nested) {
    const struct session *session = claims->session;
    const char *obstacle = session->no_regions;
    if (!obstacle && !claims->graph) obstacle = "no plugin has the operator graph";
    if (!obstacle && nested && !session->nested_regions)
        obstacle = "this release of ONNX Runtime cannot fuse nodes inside an If or a Loop";
    bool any = session->strict;
    EACH_VERTEX (&claims->model, vertex) {
        if (!is_convolution(vertex)) continue;
        any = true;
        if (obstacle) vertex_leave(vertex, obstacle);
    }
    return any && !obstacle ? claim_regions_in_c_locale(claims) : NULL;
}

/* ---- Single nodes ---- */

static bool is_tiny(const struct onnx_operator *op, const struct node *node) {
    const DLDataType dtype = node->inputs[0].dtype;
    if (!op->is_tiny || dtype.code != kDLFloat || dtype.bits != 32) return false;
    for (const struct tensor *input = node->inputs; input < node->inputs + MAX_INPUTS; input++)
        if (!tensor_is_static(input)) return false;
    return op->is_tiny(node);
}

static OrtStatus *check_single(const struct session *session, const struct onnx_operator *op,
                               const struct vertex *vertex) {
    const char *refusal = kernel_refusal(op, vertex);
    if (refusal) return REFUSE("%s", refusal);
    struct node node = {0};
    struct request request;
    TRY(node_from_graph(vertex->node, &node));
    TRY(request_translate(op, &node, &request));
    const TenonOperator *record = tenon_registry_find(session->registry, op->name, kDLCPU);
    TRY(record ? ask_operator(record, &request.call) : REFUSE("no plugin has the operator %s", op->name));
    if (session->strict || (op->needs_tenon && op->needs_tenon(&node))) return NULL;
    if (vertex->adds_rounding && vertex->is_standard) return REFUSE("%s", extra_rounding);
    return is_tiny(op, &node) ? REFUSE("the node is so small that the stock provider is quicker") : NULL;
}

static bool ends_a_region(const struct vertex *vertex) {
    for (size_t i = 0; i < vertex->read_count; i++) {
        const struct value *value = vertex->inputs[i];
        if (value && !value->is_known && value->producer && value->producer->inside) return true;
    }
    return false;
}

/* Of the nodes that are left, a user will ask about those that Tenon is for, and those at which a region ends. */
static OrtStatus *claim_single(const struct claims *claims, const struct vertex *vertex) {
    struct session *session = claims->session;
    const struct onnx_operator *op;
    TRY(find_kernel(claims, vertex, &op));
    if (!op) {
        const char *objection = vertex->objection;
        if (vertex_is(vertex, "QLinearConv") || vertex_is(vertex, "ConvInteger")) objection = quantized_model;
        else if (!is_convolution(vertex) && !ends_a_region(vertex)) objection = NULL;
        if (objection) tenon_note_lasting(session->registry, session, vertex->type, objection);
        return NULL;
    }
    OrtStatus *objection = check_single(session, op, vertex);
    if (!objection) {
        session->claimed_count++;
        return ep_api->EpGraphSupportInfo_AddSingleNode(claims->support, vertex->node);
    }
    tenon_note_lasting(session->registry, session, vertex->type, ort->GetErrorMessage(objection));
    ort->ReleaseStatus(objection);
    return NULL;
}

/* ---- A graph ---- */

static void note_session(struct session *session, const struct model *model) {
    size_t foreign_count = 0;
    EACH_VERTEX (model, vertex) foreign_count += vertex->is_foreign;
    char summary[sizeof((TenonStat *)0)->reason];
    const int length =
        snprintf(summary, sizeof summary, "Tenon runs %zu of %zu nodes", session->claimed_count, session->node_count);
    if (foreign_count)
        snprintf(summary + length, sizeof summary - length, "; providers listed before it took %zu", foreign_count);
    tenon_note_lasting(session->registry, session, "session", summary);
    session->claimed_count = session->node_count = 0;
}

static OrtStatus *claim_model(struct claims *claims, const OrtGraph *graph) {
    const OrtNode *parent;
    TRY(ort->Graph_GetParentNode(graph, &parent));
    TRY(model_read(graph, &claims->model));
    TRY(claim_regions_if_any(claims, parent != NULL));
    find_roundings(&claims->model);
    EACH_VERTEX (&claims->model, vertex) {
        claims->session->node_count++;
        if (vertex->inside) claims->session->claimed_count++;
        else if (!vertex->is_foreign) TRY(claim_single(claims, vertex));
    }
    if (!parent) note_session(claims->session, &claims->model);
    return NULL;
}

OrtStatus *claim_nodes(OrtEp *base, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
    struct session *session = (struct session *)base;
    struct claims claims = {session, support, .graph = tenon_registry_find(session->registry, "graph", kDLCPU)};
    /* ONNX Runtime also asks before it inlines functions, and compiles nothing then. New regions share those plans. */
    struct region *unused = session->pending;
    session->pending = NULL;
    OrtStatus *status = claim_model(&claims, graph);
    model_free(&claims.model);
    regions_free(unused);
    return status;
}
