#include "registry/hosts/onnxruntime/model.h"

#include "registry/hosts/onnxruntime/session.h"

#include <stdlib.h>
#include <string.h>

bool vertex_is(const struct vertex *vertex, const char *type) {
    return vertex->is_standard && strcmp(vertex->type, type) == 0;
}

void vertex_leave(struct vertex *vertex, const char *objection) {
    free(vertex->statement);
    free(vertex->objection);
    vertex->statement = NULL;
    vertex->objection = strdup(objection);
    vertex->inside = false;
}

static OrtStatus *read_vertex(const OrtNode *node, struct vertex *vertex) {
    const char *domain, *owner;
    size_t implicit_count;
    vertex->node = node;
    TRY(ort->Node_GetOperatorType(node, &vertex->type));
    TRY(ort->Node_GetDomain(node, &domain));
    TRY(ort->Node_GetSinceVersion(node, &vertex->version));
    TRY(ort->Node_GetEpName(node, &owner));
    TRY(ort->Node_GetNumInputs(node, &vertex->input_count));
    TRY(ort->Node_GetNumImplicitInputs(node, &implicit_count));
    TRY(ort->Node_GetNumOutputs(node, &vertex->output_count));
    vertex->is_standard = !*domain || strcmp(domain, "ai.onnx") == 0;
    vertex->is_foreign = owner && *owner && strcmp(owner, PROVIDER_NAME) != 0;
    vertex->read_count = vertex->input_count + implicit_count;
    TRY(ALLOCATE(vertex->forms, vertex->input_count));
    TRY(ALLOCATE(vertex->inputs, vertex->read_count + vertex->output_count));
    vertex->outputs = vertex->inputs + vertex->read_count;
    return NULL;
}

static OrtStatus *read_vertices(const OrtGraph *graph, struct model *model) {
    size_t count;
    const OrtNode **nodes;
    TRY(ort->Graph_GetNumNodes(graph, &count));
    TRY(ALLOCATE(model->vertices, count));
    model->vertex_count = count;
    TRY(ALLOCATE(nodes, count));
    OrtStatus *status = ort->Graph_GetNodes(graph, nodes, count);
    for (size_t i = 0; !status && i < count; i++) {
        model->vertices[i].id = (int)i;
        status = read_vertex(nodes[i], &model->vertices[i]);
    }
    free(nodes);
    return status;
}

static OrtStatus *read_value(const OrtValueInfo *info, struct value *value) {
    value->info = info;
    TRY(ort->GetValueInfoName(info, &value->name));
    TRY(ort->ValueInfo_IsGraphOutput(info, &value->is_output));
    TRY(ort->ValueInfo_IsConstantInitializer(info, &value->is_constant));
    TRY(ort->ValueInfo_IsOptionalGraphInput(info, &value->is_overridable));
    if (!succeeded(tensor_from_graph(info, &value->tensor))) value->tensor.present = false;
    const OrtValue *data = NULL;
    if (value->is_constant && value->tensor.present) TRY(ort->ValueInfo_GetInitializerValue(info, &data));
    value->is_constant = data != NULL;
    return data ? tensor_from_value(data, &value->tensor) : NULL;
}

static int by_address(const void *a, const void *b) {
    const uintptr_t first = (uintptr_t) * (const void *const *)a, second = (uintptr_t) * (const void *const *)b;
    return (first > second) - (first < second);
}

/* `ends` has each vertex's reads and then its outputs. `sorted` has room for as many, and `found` maps it to values. */
static OrtStatus *link_values(struct model *model, const OrtValueInfo **ends, size_t count, const OrtValueInfo **sorted,
                              struct value **found) {
    memcpy(sorted, ends, count * sizeof(void *));
    qsort(sorted, count, sizeof(void *), by_address);
    size_t distinct = 0;
    for (size_t i = 0; i < count; i++)
        if (distinct == 0 || sorted[i] != sorted[distinct - 1]) sorted[distinct++] = sorted[i];
    TRY(ALLOCATE(model->values, distinct));
    EACH_VERTEX (model, vertex) {
        for (size_t i = 0; i < vertex->read_count + vertex->output_count; i++, ends++) {
            if (!*ends) continue;
            const OrtValueInfo **place = bsearch(ends, sorted, distinct, sizeof(void *), by_address);
            struct value **value = &found[place - sorted];
            if (!*value) {
                *value = &model->values[model->value_count];
                (*value)->id = (int)model->value_count++;
                TRY(read_value(*ends, *value));
            }
            vertex->inputs[i] = *value;
            const bool reads = i < vertex->read_count;
            if (reads) (*value)->reader_count++;
            else (*value)->producer = vertex;
            if (strcmp(vertex->type, reads ? "QuantizeLinear" : "DequantizeLinear") == 0) (*value)->is_quantized = true;
        }
    }
    return NULL;
}

static OrtStatus *list_ends(const struct model *model, const OrtValueInfo **ends) {
    EACH_VERTEX (model, vertex) {
        const size_t implicit_count = vertex->read_count - vertex->input_count;
        TRY(ort->Node_GetInputs(vertex->node, ends, vertex->input_count));
        TRY(ort->Node_GetImplicitInputs(vertex->node, ends + vertex->input_count, implicit_count));
        TRY(ort->Node_GetOutputs(vertex->node, ends + vertex->read_count, vertex->output_count));
        ends += vertex->read_count + vertex->output_count;
    }
    return NULL;
}

OrtStatus *model_read(const OrtGraph *graph, struct model *model) {
    TRY(read_vertices(graph, model));
    size_t count = 0;
    EACH_VERTEX (model, vertex) count += vertex->read_count + vertex->output_count;
    const OrtValueInfo **ends;
    struct value **found = NULL;
    TRY(ALLOCATE(ends, 2 * count));
    OrtStatus *status = ALLOCATE(found, count);
    if (!status) status = list_ends(model, ends);
    if (!status) status = link_values(model, ends, count, ends + count, found);
    free(ends);
    free(found);
    return status;
}

void model_free(struct model *model) {
    EACH_VERTEX (model, vertex) {
        free(vertex->inputs);
        free(vertex->forms);
        free(vertex->statement);
        free(vertex->objection);
    }
    free(model->vertices);
    free(model->values);
}
