#include "registry/hosts/onnxruntime/ask.h"

#include "registry/hosts/onnxruntime/spelling.h"
#include "registry/hosts/onnxruntime/statement.h"

#include <stdlib.h>
#include <string.h>

static bool has_unranked_input(const struct program *program) {
    EACH_PORT (program, port)
        if (port->role != OUTPUT && port->tensor.ndim == TENON_UNKNOWN) return true;
    return false;
}

/* Keeps in `common` what it shares with another answer. */
static void keep_common(struct tensor *common, const DLTensor *answer) {
    if (!common->present) {
        *common = (struct tensor){.present = true, .ndim = answer->ndim};
        memcpy(common->shape, answer->shape, answer->ndim * sizeof(int64_t));
    }
    if (common->ndim != answer->ndim) common->ndim = TENON_UNKNOWN;
    for (int d = 0; d < common->ndim; d++)
        if (common->shape[d] != answer->shape[d]) common->shape[d] = TENON_UNKNOWN;
}

static OrtStatus *infer(const TenonOperator *graph, const struct program *program, int rank, struct tensor *results) {
    struct program_call call;
    OrtStatus *status = call_open(&call, program, rank, true);
    if (!status) status = ask_operator(graph, &call.call);
    for (size_t i = 0; results && !status && i < call.call.output_count; i++)
        keep_common(&results[i], call.call.outputs[i].tensor);
    call_close(&call);
    return status;
}

/* ONNX's inference often loses a rank. A program does not state it, so a node is taken if some rank suits it, and of
 * its results is known what holds at each such rank. */
static OrtStatus *infer_at_any_rank(const TenonOperator *graph, const struct program *program, struct tensor *results) {
    enum { USUAL_RANK = 3 }; /* Its refusal says the most. */
    OrtStatus *objection = infer(graph, program, USUAL_RANK, results);
    for (int rank = 0; has_unranked_input(program) && rank <= TENON_MAX_RANK; rank++) {
        if (rank == USUAL_RANK || !succeeded(infer(graph, program, rank, results))) continue;
        ort->ReleaseStatus(objection);
        objection = NULL;
    }
    return objection;
}

static OrtStatus *add_to_shape(struct value *value, const struct tensor *inferred) {
    struct tensor merged = value->tensor;
    if (merged.ndim == TENON_UNKNOWN) {
        merged.ndim = inferred->ndim;
        memcpy(merged.shape, inferred->shape, sizeof merged.shape);
    }
    bool agree = inferred->ndim == TENON_UNKNOWN || inferred->ndim == merged.ndim;
    for (int d = 0; agree && d < inferred->ndim; d++) {
        if (merged.shape[d] == TENON_UNKNOWN) merged.shape[d] = inferred->shape[d];
        agree = inferred->shape[d] == TENON_UNKNOWN || inferred->shape[d] == merged.shape[d];
    }
    if (!agree) return REFUSE("the model states another shape for its result than Tenon infers");
    if (value->is_known && !is_small(&merged)) return REFUSE("the length of its result is not known before a run");
    value->tensor = merged;
    return NULL;
}

static OrtStatus *ask_about_statement(const TenonOperator *graph, struct vertex *vertex) {
    struct program program = {0};
    struct tensor *results = NULL;
    OrtStatus *status = program_write(&program, &vertex, 1, true);
    if (!status) status = ALLOCATE(results, vertex->output_count);
    if (!status) status = infer_at_any_rank(graph, &program, results);
    for (size_t i = 0, next = 0; !status && i < vertex->output_count; i++)
        if (vertex->outputs[i]) status = add_to_shape(vertex->outputs[i], &results[next++]);
    free(results);
    program_free(&program);
    return status;
}

/* The plugin's messages start "graph: line 3, v7 = add: ", which means nothing in the model. */
static const char *without_place(const char *message) {
    const char *place = strncmp(message, "graph: line ", strlen("graph: line ")) == 0 ? strchr(message, ',') : NULL;
    const char *end = place ? strstr(place, ": ") : NULL;
    return end ? end + 2 : message;
}

void ask_about_nodes(const TenonOperator *graph, struct model *model) {
    EACH_VERTEX (model, vertex) {
        if (vertex->is_foreign) continue;
        OrtStatus *objection = spell(vertex);
        if (!objection) objection = ask_about_statement(graph, vertex);
        if (!objection) continue;
        vertex_leave(vertex, without_place(ort->GetErrorMessage(objection)));
        ort->ReleaseStatus(objection);
        for (size_t i = 0; i < vertex->output_count; i++)
            if (vertex->outputs[i]) vertex->outputs[i]->is_known = false;
    }
}

OrtStatus *ask_about_program(const TenonOperator *graph, const struct program *program) {
    return has_unranked_input(program) ? NULL : infer(graph, program, 0, NULL);
}
