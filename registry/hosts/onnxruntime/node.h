/* An ONNX node as plain data, read from a graph while it is partitioned or from a kernel while it runs. */
#ifndef TENON_ONNXRUNTIME_NODE_H
#define TENON_ONNXRUNTIME_NODE_H

#include <onnxruntime_c_api.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <tenon/registry.h>

/* ONNX Runtime 1.24, whichever headers this is built with. */
enum { OLDEST_API = 24 };

extern const OrtApi *ort;
extern const OrtEpApi *ep_api;

#define TRY(expression)                    \
    do {                                   \
        OrtStatus *status_ = (expression); \
        if (status_) return status_;       \
    } while (0)

/* Frees a status, and tells whether it was a success. */
bool succeeded(OrtStatus *status);

__attribute__((format(printf, 2, 3))) OrtStatus *failure(OrtErrorCode code, const char *format, ...);

#define REFUSE(...) failure(ORT_INVALID_ARGUMENT, __VA_ARGS__)

__attribute__((returns_nonnull)) OrtStatus *out_of_memory(void);

/* Points `pointer` to `count` zeroed items and a spare one, and gives a status. */
#define ALLOCATE(pointer, count) \
    (((pointer) = calloc((count) + 1, sizeof(__typeof__(*(pointer))))) ? NULL : out_of_memory())

/* Closes a stream from open_memstream. */
OrtStatus *close_text(FILE *text);

enum attribute_id {
    ACTIVATIONS,
    AUTO_PAD,
    CEIL_MODE,
    CLIP,
    COUNT_INCLUDE_PAD,
    DILATIONS,
    DIRECTION,
    GROUP,
    HIDDEN_SIZE,
    INPUT_FORGET,
    KERNEL_SHAPE,
    LAYOUT,
    OUTPUT_PADDING,
    OUTPUT_SHAPE,
    PADS,
    STORAGE_ORDER,
    STRIDES,
    ATTRIBUTE_COUNT
};

/* All zero where the node has no such attribute. The strings of a list each end in a null. */
struct attribute {
    size_t bytes;
    union {
        int64_t ints[8];
        float real;
        char text[64];
    };
};

/* Dense and row-major. Before a run there is no data, and `ndim` or any dimension may be TENON_UNKNOWN. */
struct tensor {
    bool present;
    DLDataType dtype;
    int ndim;
    int64_t shape[TENON_MAX_RANK];
    const void *data;
};

/* Of a tensor whose shape is known. */
static inline double tensor_elements(const struct tensor *tensor) {
    double count = 1;
    for (int d = 0; d < tensor->ndim; d++) count *= (double)tensor->shape[d];
    return count;
}

/* Whether its rank and all its sizes are known. */
bool tensor_is_static(const struct tensor *tensor);

static inline bool tensor_is_real(const struct tensor *tensor) {
    return tensor->dtype.code == kDLFloat || tensor->dtype.code == kDLBfloat;
}

double tensor_element(const struct tensor *tensor, int64_t index);

enum { MAX_INPUTS = 8, MAX_OUTPUTS = 3 };

struct node {
    struct attribute attributes[ATTRIBUTE_COUNT];
    struct tensor inputs[MAX_INPUTS];
    bool wanted[MAX_OUTPUTS];
};

const char *attribute_name(enum attribute_id id);

static inline int attribute_ints(const struct node *node, enum attribute_id id) {
    return (int)(node->attributes[id].bytes / sizeof(int64_t));
}

/* Each fills in a zeroed node. A graph's node fails if it has an attribute that is not listed above. */
OrtStatus *node_from_graph(const OrtNode *source, struct node *node);
OrtStatus *node_from_kernel(const OrtKernelInfo *info, struct node *node);

OrtStatus *tensor_from_graph(const OrtValueInfo *value, struct tensor *tensor);
OrtStatus *tensor_from_value(const OrtValue *value, struct tensor *tensor);

#endif
