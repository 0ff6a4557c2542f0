#include "registry/hosts/onnxruntime/partition.h"

#include <limits.h>

enum { NEVER = INT_MAX };

static int earlier(int a, int b) {
    return a < b ? a : b;
}

static int later(int a, int b) {
    return a > b ? a : b;
}

static struct vertex *source_of(const struct vertex *vertex, size_t read) {
    return vertex->inputs[read] ? vertex->inputs[read]->producer : NULL;
}

/* A heavy node takes the earliest stage that it can, and a light one follows a node that is in a region. */
static void grow_forwards(struct vertex *vertex) {
    int in_region = 0, on_host = 0;
    for (size_t i = 0; i < vertex->read_count; i++) {
        const struct vertex *source = source_of(vertex, i);
        if (!source) continue;
        in_region = later(in_region, source->stage);
        on_host = later(on_host, source->stage + source->inside);
    }
    vertex->inside = vertex->statement && (vertex->is_heavy || on_host > in_region);
    vertex->stage = vertex->inside ? in_region : on_host;
    vertex->first_region_reader = vertex->first_host_reader = NEVER;
}

static bool reads_only_a_shape(const struct vertex *vertex) {
    return vertex_is(vertex, "Shape") || vertex_is(vertex, "Size");
}

/* Shape arithmetic that serves only later stages leaves its region. Shape itself stays, or its operand would have to be
 * written out. Then what is left to the host waits as long as it can, and a light node joins the region that reads it.
 */
static void grow_backwards(struct vertex *vertex) {
    if (vertex->inside && !vertex->is_heavy && vertex->first_region_reader != vertex->stage)
        vertex->inside = !(vertex->outputs[0] && vertex->outputs[0]->is_known) || reads_only_a_shape(vertex);
    if (!vertex->inside) {
        vertex->inside = vertex->statement && vertex->first_region_reader < vertex->first_host_reader;
        vertex->stage = earlier(vertex->first_region_reader, vertex->first_host_reader);
    }
    for (size_t i = 0; i < vertex->read_count; i++) {
        struct vertex *source = source_of(vertex, i);
        if (!source) continue;
        int *first = vertex->inside ? &source->first_region_reader : &source->first_host_reader;
        *first = earlier(*first, vertex->stage);
    }
}

int partition(struct model *model) {
    int stages = 0;
    EACH_VERTEX (model, vertex) {
        grow_forwards(vertex);
        if (vertex->inside) stages = later(stages, vertex->stage + 1);
    }
    for (size_t i = model->vertex_count; i > 0; i--) grow_backwards(&model->vertices[i - 1]);
    return stages;
}

static bool is_f16(DLDataType dtype) {
    return dtype.code == kDLFloat && dtype.bits == 16;
}

void find_roundings(struct model *model) {
    EACH_VERTEX (model, vertex) {
        if (vertex_is(vertex, "Cast") || reads_only_a_shape(vertex)) continue;
        for (size_t i = 0; i < vertex->input_count; i++) {
            struct vertex *source = source_of(vertex, i);
            if (!source || !is_f16(vertex->inputs[i]->tensor.dtype) || vertex_is(source, "Cast")) continue;
            if (source->inside && vertex->inside && source->stage == vertex->stage) continue;
            source->adds_rounding = vertex->adds_rounding = true;
        }
    }
}
