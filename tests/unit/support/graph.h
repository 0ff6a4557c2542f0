/* Writes a graph's program a node at a time, and computes each node by its definition in f64. */
#ifndef TENON_TEST_GRAPH_H
#define TENON_TEST_GRAPH_H

#include "tests/unit/support/support.h"

enum { MAX_PROGRAM_VALUES = 400, MAX_PROGRAM_OUTPUTS = 4 };

/* cells[0] is exact. cells[1] has errors like f32's put into every node, and so shows how far a right result may be. */
struct value {
    char name[8];
    int ndim;
    int64_t shape[TENON_MAX_RANK], count;
    double *cells[2];
};

struct program {
    char text[1 << 15];
    struct test_call call;
    struct value values[MAX_PROGRAM_VALUES];
    int value_count, input_count, weight_count;
    bool awkward; /* arguments get random layouts, and at times other dtypes */
};

/* Random cells: offset + scale * [-1, 1). `poison`, unless 0, takes the place of one. */
struct value *program_input(struct program *p, int ndim, const int64_t *shape, double offset, double poison);
struct value *program_weight(struct program *p, int ndim, const int64_t *shape, double offset, double scale);

/* A name from docs/graph.md, with its default attributes; clip is to [0, 0.75]. */
struct value *op_unary(struct program *p, const char *name, struct value *x);
struct value *op_binary(struct program *p, const char *name, struct value *a, struct value *b);
struct value *op_number(struct program *p, double number);

struct window {
    int64_t kernel, stride, dilation, pad, pad_end; /* the same on every axis */
};

/* Makes its own weights, unless it is given one. */
struct value *op_conv(struct program *p, struct value *x, struct value **given, int64_t channels, int64_t groups,
                      struct window w, bool transposed);
struct value *op_pool(struct program *p, struct value *x, struct window w, bool average, bool count_pad);

/* mean, sum, variance or l2_norm over the axes of a mask. */
struct value *op_reduce(struct program *p, const char *name, struct value *x, unsigned axes);

/* An instance norm if `groups` is 0. */
struct value *op_group_norm(struct program *p, struct value *x, int64_t groups, bool affine);
struct value *op_batch_norm(struct program *p, struct value *x);

struct value *op_reshape(struct program *p, struct value *x, int ndim, const int64_t *shape);
struct value *op_swap_axes(struct program *p, struct value *x, int a, int b);
struct value *op_slice(struct program *p, struct value *x, int axis, int64_t start, int64_t step, int64_t count);
struct value *op_concat(struct program *p, struct value *a, struct value *b, int axis);
struct value *op_pad(struct program *p, struct value *x, const char *mode, int first_axis, int64_t before,
                     int64_t after);
struct value *op_resize(struct program *p, struct value *x, double scale, bool linear);

/* Ends the program, and runs it with fusion on and off, and on several threads for the same bits. Prints what differs.
 * Afterwards p->call.log_lines is one more than the steps of the fused run. */
bool program_is_right(struct program *p, int count, struct value *const *outputs);

#endif
