/* The nodes that a program may name. */
#include "plugin/ops/graph/statement.h"

#include <stdlib.h>
#include <string.h>

/* In alphabetical order. */
static const struct syntax table[] = {
    {"abs", lower_map, 1, 1, VECTOR_ABS},
    {"add", lower_map, 2, 1, VECTOR_ADD},
    {"avg_pool", lower_avg_pool, 1, 1, 0},
    {"batch_norm", lower_batch_norm, 5, 1, 0},
    {"cast", lower_cast, 1, 1, 0},
    {"ceil", lower_map, 1, 1, KNOWN_CEIL},
    {"clip", lower_clip, 1, 1, 0},
    {"concat", lower_concat, ANY_COUNT, 1, 0},
    {"constant", lower_constant, 0, 1, 0},
    {"conv", lower_conv, 3, 1, false},
    {"conv_transpose", lower_conv, 3, 1, true},
    {"cos", lower_map, 1, 1, VECTOR_COS},
    {"div", lower_map, 2, 1, VECTOR_DIV},
    {"elu", lower_rectifier, 1, 1, VECTOR_ELU},
    {"equal", lower_map, 2, 1, KNOWN_EQUAL},
    {"erf", lower_map, 1, 1, VECTOR_ERF},
    {"exp", lower_map, 1, 1, VECTOR_EXP},
    {"expand", lower_expand, 1, 1, 0},
    {"floor", lower_map, 1, 1, KNOWN_FLOOR},
    {"gather", lower_gather, 2, 1, 0},
    {"gelu", lower_gelu, 1, 1, 0},
    {"given", lower_given, 1, 1, 0},
    {"group_norm", lower_group_norm, 3, 1, 0},
    {"hard_sigmoid", lower_hard_sigmoid, 1, 1, 0},
    {"hard_swish", lower_hard_swish, 1, 1, 0},
    {"identity", lower_identity, 1, 1, 0},
    {"input", lower_argument, 1, 1, 0},
    {"instance_norm", lower_instance_norm, 3, 1, 0},
    {"l2_norm", lower_l2_norm, 1, 1, 0},
    {"layer_norm", lower_layer_norm, 3, 1, 0},
    {"leaky_relu", lower_rectifier, 1, 1, VECTOR_LEAKY_RELU},
    {"less", lower_map, 2, 1, KNOWN_LESS},
    {"lstm", lower_nested, ANY_COUNT, 3, NESTED_LSTM},
    {"max", lower_map, 2, 1, VECTOR_MAX},
    {"max_pool", lower_nested, 1, 2, NESTED_MAX_POOL},
    {"max_unpool", lower_nested, 2, 1, NESTED_MAX_UNPOOL},
    {"mean", lower_reduction, 1, 1, RESULT_MEAN},
    {"min", lower_map, 2, 1, VECTOR_MIN},
    {"mod", lower_map, 2, 1, KNOWN_MOD},
    {"mul", lower_map, 2, 1, VECTOR_MUL},
    {"neg", lower_neg, 1, 1, 0},
    {"pad", lower_pad, 1, 1, 0},
    {"pixel_shuffle", lower_pixel_shuffle, 1, 1, 0},
    {"pow", lower_pow, 2, 1, 0},
    {"prelu", lower_map, 2, 1, VECTOR_PRELU},
    {"reciprocal", lower_map, 1, 1, VECTOR_RECIPROCAL},
    {"relu", lower_relu, 1, 1, 0},
    {"reshape", lower_reshape, 1, 1, 0},
    {"resize", lower_resize, 1, 1, 0},
    {"rsqrt", lower_map, 1, 1, VECTOR_RSQRT},
    {"shape", lower_shape, 1, 1, 0},
    {"sigmoid", lower_map, 1, 1, VECTOR_SIGMOID},
    {"silu", lower_map, 1, 1, VECTOR_SILU},
    {"sin", lower_map, 1, 1, VECTOR_SIN},
    {"size", lower_size, 1, 1, 0},
    {"slice", lower_slice, 1, 1, 0},
    {"split", lower_split, 1, ANY_COUNT, 0},
    {"sqrt", lower_map, 1, 1, VECTOR_SQRT},
    {"square", lower_map, 1, 1, VECTOR_SQUARE},
    {"squeeze", lower_squeeze, 1, 1, 0},
    {"sub", lower_map, 2, 1, VECTOR_SUB},
    {"sum", lower_reduction, 1, 1, RESULT_SUM},
    {"tanh", lower_map, 1, 1, VECTOR_TANH},
    {"transpose", lower_transpose, 1, 1, 0},
    {"trunc", lower_map, 1, 1, KNOWN_TRUNC},
    {"unsqueeze", lower_unsqueeze, 1, 1, 0},
    {"variance", lower_reduction, 1, 1, RESULT_VARIANCE},
    {"weight", lower_argument, 1, 1, 1},
    {"weight_norm", lower_weight_norm, 2, 1, 0},
    {"where", lower_map, 3, 1, KNOWN_WHERE},
};

static int compare(const void *key, const void *row) {
    const struct span *name = key;
    const char *text = ((const struct syntax *)row)->name;
    const int order = strncmp(name->text, text, name->length);
    return order ? order : -(text[name->length] != '\0');
}

const struct syntax *find_syntax(struct span name) {
    return bsearch(&name, table, COUNT_OF(table), sizeof *table, compare);
}
