/* A statement of a program (docs/graph.md), and the functions that lower each to nodes. */
#ifndef TENON_GRAPH_STATEMENT_H
#define TENON_GRAPH_STATEMENT_H

#include "plugin/ops/graph/node.h"

enum { MAX_STATEMENT_ATTRS = 16 };

/* An integer of an attribute that follows from an unknown size. The others are clamped to MAX_INTEGER either way, so
 * that a few of them add up without overflow. */
#define UNKNOWN_INTEGER INT64_MIN
#define MAX_INTEGER ((int64_t)1 << 52)

struct attribute {
    struct span key, value; /* a list without its brackets */
    bool is_list, read;
};

struct statement {
    struct graph *g;
    struct names *names;
    int code, most_operands; /* from the node's row in the table */
    struct node **operands, **results;
    int operand_count, result_count, attribute_count;
    struct attribute attributes[MAX_STATEMENT_ATTRS];
};

/* As strcmp. Names are too short to repay a call of that. */
static inline int compare_word(struct span span, const char *word) {
    for (int i = 0; i < span.length; i++)
        if (span.text[i] != word[i]) return span.text[i] - word[i];
    return -word[span.length];
}

static inline bool spells(struct span span, const char *word) {
    return compare_word(span, word) == 0;
}

/* ---- parse.c ---- */

/* Builds the nodes of a program, and sets the graph's outputs. */
bool graph_parse(struct graph *g, const char *text, size_t length);

/* The items of an attribute, with known values spliced in. Returns how many, or 0 if the call has failed. */
int read_items(struct statement *s, const struct attribute *attribute, double items[MAX_KNOWN]);

/* ---- statement.c: as with a call's attributes, the first failure sticks and the values are then harmless ---- */

/* NULL if it is absent, which fails the call for the second form. */
struct node *optional_operand(struct statement *s, int index);
struct node *operand(struct statement *s, int index);

struct real_list {
    int count; /* -1 if the attribute is absent */
    const double *at;
};
struct integer_list {
    int count;
    int64_t *at;
};

struct attribute *find_attribute(struct statement *s, const char *key);
struct real_list reals(struct statement *s, const char *key);
struct integer_list integers(struct statement *s, const char *key);
struct integer_list required_integers(struct statement *s, const char *key);
double real(struct statement *s, const char *key, double fallback);

/* It is never unknown. A fallback below `least` means that it is required. */
int64_t integer(struct statement *s, const char *key, int64_t fallback, int64_t least, int64_t most);
int64_t whole_number(struct graph *g, const char *what, double value);

/* The position of its word among `words`, which are separated by ", "; 0 if it is absent. */
int choice(struct statement *s, const char *key, const char *words);

/* Axes of a tensor of `ndim` dimensions, counted from the start. The list is distinct ones; if it is absent, the first
 * `fallback` axes. */
int axis_attribute(struct statement *s, int fallback, int ndim);
struct integer_list axes_attribute(struct statement *s, const char *key, int fallback, int ndim);

/* One value, or one for each spatial axis, at the end of out[3]. Returns whether the attribute is there. */
bool spatial_attribute(struct statement *s, const char *key, int rank, int64_t least, int64_t out[3]);

/* An attribute as another operator takes it, or that one's default. In place of a size that is unknown it holds one
 * that will pass, and sets `unknown`. */
TenonAttr operator_attribute(struct statement *s, const TenonAttr *spec, bool *unknown);

/* Whether x is (N, C, spatial...) with 1 to 3 spatial axes. */
bool expect_image(struct graph *g, const struct node *x);

/* ---- The nodes of the text. Each returns its first result, and sets any others. ---- */

typedef struct node *lower_fn(struct statement *s);

struct syntax {
    const char *name;
    lower_fn *lower;
    int most_operands, most_results, code;
};

/* NULL if there is no such node (table.c). */
const struct syntax *find_syntax(struct span name);

enum { ANY_COUNT = 1 << 16 };

lower_fn lower_argument, lower_constant, lower_given, lower_shape, lower_size; /* sources.c */
lower_fn lower_map, lower_neg, lower_relu, lower_rectifier, lower_gelu, lower_clip, lower_hard_sigmoid,
    lower_hard_swish, lower_pow, lower_cast, lower_identity; /* arithmetic.c */
lower_fn lower_reshape, lower_squeeze, lower_unsqueeze, lower_transpose, lower_expand, lower_slice, lower_gather,
    lower_split, lower_concat, lower_pad, lower_pixel_shuffle; /* layout.c */
lower_fn lower_reduction, lower_l2_norm, lower_batch_norm, lower_instance_norm, lower_group_norm, lower_layer_norm,
    lower_weight_norm;                 /* norms.c */
lower_fn lower_resize, lower_avg_pool; /* resample.c */
lower_fn lower_conv;                   /* conv.c */
lower_fn lower_nested;                 /* nested.c */

enum { NESTED_MAX_POOL, NESTED_MAX_UNPOOL, NESTED_LSTM };

/* The operator's attributes, in its schema's order. */
enum { ATTR_PROGRAM, ATTR_GIVEN, ATTR_FUSE };

#endif
