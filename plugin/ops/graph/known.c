/* Known values: small tensors of f64 that are computed while shapes are inferred. */
#include "plugin/ops/graph/node.h"
#include "plugin/tile/copy.h"

#include <math.h>

static double round_to(enum dtype dtype, double value) {
    uint32_t bits;
    const struct view wide = view_dense(&value, DTYPE_F64, 0, NULL), narrow = view_dense(&bits, dtype, 0, NULL);
    copy_view(&narrow, &wide);
    copy_view(&wide, &narrow);
    return value;
}

static double clip(double x, double least, double most) {
    if (x < least) x = least;
    return x > most ? most : x;
}

static double apply(const struct node *node, const double operands[MAX_MAP_OPERANDS]) {
    const double a = operands[0], b = operands[1], c = operands[2], alpha = node->is.map.alpha;
    switch (node->is.map.op) {
    case VECTOR_LINEAR: return a * alpha + node->is.map.beta;
    case VECTOR_CLIP: return clip(a, alpha, node->is.map.beta);
    case VECTOR_ABS: return fabs(a);
    case VECTOR_SQUARE: return a * a;
    case VECTOR_SQRT: return sqrt(a);
    case VECTOR_RSQRT: return 1 / sqrt(a);
    case VECTOR_RECIPROCAL: return 1 / a;
    case VECTOR_EXP: return exp(a);
    case VECTOR_SIN: return sin(a);
    case VECTOR_COS: return cos(a);
    case VECTOR_ERF: return erf(a);
    case VECTOR_TANH: return tanh(a);
    case VECTOR_SIGMOID: return 1 / (1 + exp(-a));
    case VECTOR_SILU: return a / (1 + exp(-a));
    case VECTOR_LEAKY_RELU: return a < 0 ? a * alpha : a;
    case VECTOR_ELU: return a > 0 ? a : alpha * expm1(a);
    case VECTOR_GELU: return a * erfc(-a * M_SQRT1_2) / 2;
    case VECTOR_GELU_TANH: return a * (1 + tanh(M_2_SQRTPI * M_SQRT1_2 * (a + 0.044715 * a * a * a))) / 2;
    case VECTOR_ROUND_BF16: return round_to(DTYPE_BF16, a);
    case VECTOR_ROUND_F16: return round_to(DTYPE_F16, a);
    case VECTOR_ADD: return a + b;
    case VECTOR_SUB: return a - b;
    case VECTOR_MUL: return a * b;
    case VECTOR_DIV: return a / b;
    case VECTOR_MIN: return a < b || isnan(a) ? a : b;
    case VECTOR_MAX: return a > b || isnan(a) ? a : b;
    case VECTOR_PRELU: return a < 0 ? a * b : a;
    case VECTOR_SNAKE: return a + c * pow(sin(M_PI * a * b), 2);
    case MAP_NORMALIZE: return (a - b) * c + operands[3];
    case KNOWN_POW: return pow(a, b);
    case KNOWN_FLOOR: return floor(a);
    case KNOWN_CEIL: return ceil(a);
    case KNOWN_TRUNC: return trunc(a);
    case KNOWN_ROUND_F32: return round_to(DTYPE_F32, a);
    case KNOWN_MOD: return a - floor(a / b) * b;
    case KNOWN_EQUAL: return a == b;
    case KNOWN_LESS: return a < b;
    case KNOWN_WHERE: return a != 0 ? b : c;
    default: return a;
    }
}

static struct view view_of(const struct node *node) {
    return view_dense(node->values, DTYPE_F64, node->ndim, node->shape);
}

static void compute_map(const struct graph *g, const struct node *node, const struct view *result) {
    double broadcast[MAX_MAP_OPERANDS][MAX_KNOWN];
    for (int i = 0; i < node->operand_count; i++) {
        struct view to = *result, from = *result;
        const struct view own = view_of(node->operands[i]);
        to.data = (char *)broadcast[i];
        from.data = own.data;
        broadcast_strides(&own, node->ndim, from.stride);
        view_copy_bytes(&to, &from);
    }
    for (int64_t cell = 0; cell < node_elements(node); cell++) {
        double operands[MAX_MAP_OPERANDS] = {0};
        bool unknown = false;
        for (int i = 0; i < node->operand_count; i++) {
            operands[i] = broadcast[i][cell];
            unknown |= g->symbolic && isnan(operands[i]) && (node->is.map.op != KNOWN_WHERE || i == 0);
        }
        ((double *)result->data)[cell] = unknown ? NAN : apply(node, operands);
    }
}

void compute_known(const struct graph *g, const struct node *node, double *values) {
    struct view result = view_dense(values, DTYPE_F64, node->ndim, node->shape);
    if (node_elements(node) == 0) return;
    if (node->kind == NODE_MAP) {
        compute_map(g, node, &result);
        return;
    }
    for (int i = 0; i < node->operand_count; i++) {
        const struct view own = view_of(node->operands[i]);
        struct view from = own;
        int64_t offset;
        if (node->kind == NODE_CONCAT) result.shape[node->is.axis] = own.shape[node->is.axis];
        else view_through(node, &own, &from, &offset);
        view_copy_bytes(&result, &from);
        if (node->kind == NODE_CONCAT)
            result.data += own.shape[node->is.axis] * result.stride[node->is.axis] * result.item;
    }
}
