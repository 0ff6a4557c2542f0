/* One ONNX graph as plain data, for the time in which its nodes are claimed. */
#ifndef TENON_ONNXRUNTIME_MODEL_H
#define TENON_ONNXRUNTIME_MODEL_H

#include "registry/hosts/onnxruntime/node.h"

/* How a program refers to a value: as a tensor, or as what docs/graph.md calls a known value. */
enum form { UNUSED, AS_TENSOR, AS_NUMBERS, FORM_COUNT };

struct value {
    const OrtValueInfo *info;
    const char *name;
    int id;
    struct tensor tensor;    /* Not `present` if Tenon has no such type. A constant has its data. */
    struct vertex *producer; /* NULL for what the graph is given */
    int reader_count;
    bool is_output, is_constant;
    bool is_overridable; /* An initializer that a run may replace. */
    bool is_quantized;   /* It comes from DequantizeLinear, or goes to QuantizeLinear. */
    bool is_known;       /* It follows from shapes alone. */

    /* For program.c, within one program: */
    int reads;
    bool is_defined[FORM_COUNT];
};

/* A node of the graph. */
struct vertex {
    const OrtNode *node;
    const char *type;
    bool is_standard; /* of ONNX's own domain */
    bool is_foreign;  /* claimed by an earlier provider */
    int id, version;
    size_t input_count, output_count;
    size_t read_count;                /* the inputs, and then what its subgraphs use */
    struct value **inputs, **outputs; /* NULL where one is absent */

    char *statement;  /* Its lines of a program, if `graph` takes it. */
    enum form *forms; /* How they refer to each input. */
    char *objection;  /* Why it is in no region, if there is more to say than that none is near. */

    bool is_heavy;                              /* It is worth a region. */
    bool inside;                                /* It is in the region of its stage. */
    int stage;                                  /* See partition.h. */
    int first_region_reader, first_host_reader; /* The earliest stages that read its results. */
    bool adds_rounding;                         /* It shares an f16 tensor with a node that runs elsewhere. */
};

struct model {
    struct vertex *vertices; /* producers before their readers */
    struct value *values;
    size_t vertex_count, value_count;
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `vertex` is declared here. */
#define EACH_VERTEX(model, v) \
    for (struct vertex *v = (model)->vertices; v < (model)->vertices + (model)->vertex_count; v++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Fills in a zeroed model, which is to be freed even after a failure. */
OrtStatus *model_read(const OrtGraph *graph, struct model *model);
void model_free(struct model *model);

bool vertex_is(const struct vertex *vertex, const char *type);

/* NULL if it is absent. */
static inline struct value *vertex_input(const struct vertex *vertex, size_t index) {
    return index < vertex->input_count ? vertex->inputs[index] : NULL;
}

/* Takes the node out of any region, for that reason. */
void vertex_leave(struct vertex *vertex, const char *objection);

#endif
