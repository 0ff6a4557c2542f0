/* ONNX's operators, spelled as calls of Tenon's. */
#ifndef TENON_ONNXRUNTIME_TRANSLATE_H
#define TENON_ONNXRUNTIME_TRANSLATE_H

#include "registry/hosts/onnxruntime/node.h"

enum { MAX_ARGS = 17, MAX_ATTRS = 8 };

struct slot {
    DLTensor tensor;
    int64_t shape[TENON_MAX_RANK], strides[TENON_MAX_RANK];
};

/* A call and all that it points to, but for the tensors' data and the node's strings. */
struct request {
    TenonCall call;
    TenonArg inputs[MAX_ARGS], outputs[MAX_OUTPUTS];
    TenonAttr attrs[MAX_ATTRS];
    struct slot input_slots[MAX_ARGS], output_slots[MAX_OUTPUTS];
    int64_t ints[MAX_ATTRS][5];
    double real;
    bool awaits_sizes;        /* Some attribute will change once the input's sizes are known. */
    int swapped[MAX_OUTPUTS]; /* If not 0: ONNX has this axis of the output before the one that precedes it. */
};

struct onnx_operator {
    const char *domain, *type;
    int last_version; /* A later version may mean something else, and is left to the stock provider. */
    const char *name; /* Tenon's */
    unsigned weights; /* A bit for each ONNX input that the operator packs. */
    OrtStatus *(*translate)(const struct node *node, struct request *request);
    void (*finish)(const struct request *request); /* Optional, after a run. */

    /* Optional, for a valid f32 node of known shapes: whether the stock provider is done before the microsecond or
     * two of Tenon's checks would be repaid. */
    bool (*is_tiny)(const struct node *node);

    /* Optional, for a valid node: whether some release of the stock provider would fail, or give another result. */
    bool (*needs_tenon)(const struct node *node);
};

extern const struct onnx_operator onnx_conv_transpose, onnx_max_pool, onnx_max_unpool, onnx_lstm, onnx_projected_lstm;

/* These run only inside a region. */
extern const struct onnx_operator onnx_conv, onnx_average_pool;

/* Builds the call, whose outputs are still to be inferred. */
OrtStatus *request_translate(const struct onnx_operator *op, const struct node *node, struct request *request);

/* Infers a call's outputs while nodes are chosen. Unlike tenon_infer, it adds no refusal to the statistics. */
OrtStatus *ask_operator(const TenonOperator *op, const TenonCall *call);

/* Has ONNX Runtime allocate a node's output in the shape of `tensor`, which becomes a view of it. */
OrtStatus *allocate_output(OrtKernelContext *host, size_t index, DLTensor *tensor);

DLTensor *open_slot(struct slot *slot);

OrtStatus *status_from_tenon(TenonStatus status, const char *message);

/* ---- For the translations ---- */

/* Passes a whole tensor, which must have `ndim` dimensions if present, as the next input. */
OrtStatus *add_input(struct request *request, const char *name, const struct tensor *tensor, int ndim);

/* The view that add_input made last, to be narrowed or permuted; NULL if that input was absent. */
DLTensor *last_input(struct request *request);

void add_ints(struct request *request, const char *name, int count, const int64_t *values);
void add_int(struct request *request, const char *name, int64_t value);
void add_text(struct request *request, const char *name, const char *text);

/* Exchanges an axis with the one that precedes it. */
void swap_axes(DLTensor *tensor, int axis);

void set_dense_strides(DLTensor *tensor);

#endif
