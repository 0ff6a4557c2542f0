/* Elementwise nodes, and the forms that several of them are recognised as. */
#include "plugin/ops/graph/statement.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

/* Adding this changes no value, not even -0. */
#define NO_OFFSET (-0.0)

static bool broadcast_into(struct node *result, const struct node *other) {
    const int added = other->ndim - result->ndim;
    if (added > 0) {
        for (int d = other->ndim - 1; d >= 0; d--) result->shape[d] = d >= added ? result->shape[d - added] : 1;
        result->ndim = other->ndim;
    }
    for (int d = 0; d < other->ndim; d++) {
        int64_t *size = &result->shape[d + result->ndim - other->ndim];
        if (other->shape[d] == 1) continue;
        if (*size != 1 && !dims_match(*size, other->shape[d])) return false;
        if (*size == 1 || *size == TENON_UNKNOWN) *size = other->shape[d];
    }
    return true;
}

struct node *node_map(struct graph *g, int op, int count, struct node *const *operands, double alpha, double beta) {
    struct node *node = node_draft(g, NODE_MAP, count, operands);
    if (!node) return NULL;
    for (int i = 1; i < count; i++)
        if (!broadcast_into(node, operands[i]))
            return REFUSE(g, "a has shape %s but b has %s; they must broadcast",
                          shape_text(operands[0]->ndim, operands[0]->shape).text,
                          shape_text(operands[i]->ndim, operands[i]->shape).text);
    node->is.map.op = op;
    node->is.map.alpha = alpha;
    node->is.map.beta = beta;
    node = node_add(g, node);
    if (node && op >= KNOWN_POW && node->kind != NODE_KNOWN)
        return DECLINE(g, "takes only known values, with a result of at most %d elements", MAX_KNOWN);
    return node;
}

struct node *node_unary(struct graph *g, int op, struct node *x) {
    return node_map(g, op, 1, &x, 0, 0);
}

static struct node *linear(struct graph *g, struct node *x, double scale, double offset) {
    return node_map(g, VECTOR_LINEAR, 1, &x, scale, offset);
}

static struct node *clip(struct graph *g, struct node *x, double least, double most) {
    return node_map(g, VECTOR_CLIP, 1, &x, least, most);
}

/* ---- Rewrites. Each returns NULL where it does not apply. ---- */

/* Whether `number` is one known value that leaves the shape of the tensor x as it is. */
static bool is_number_for(const struct node *number, const struct node *x) {
    return number->kind == NODE_KNOWN && node_elements(number) == 1 && number->ndim <= x->ndim && x->kind != NODE_KNOWN;
}

/* A number becomes part of the step, which then reads one operand fewer. */
static struct node *with_number(struct graph *g, int op, struct node *a, struct node *b) {
    const bool first = is_number_for(a, b);
    if (!first && !is_number_for(b, a)) return NULL;
    struct node *x = first ? b : a;
    const double number = (first ? a : b)->values[0];
    if (op == VECTOR_ADD) return linear(g, x, 1, number);
    if (op == VECTOR_SUB) return first ? linear(g, x, -1, number) : linear(g, x, 1, -number);
    if (op == VECTOR_MUL) return linear(g, x, number, NO_OFFSET);
    if (op == VECTOR_DIV && first && number == 1) return node_unary(g, VECTOR_RECIPROCAL, x);
    /* Any other reciprocal is rounded, and 41 / 41 would not be 1. */
    int exponent;
    if (op == VECTOR_DIV && !first && fabs(frexp(number, &exponent)) == 0.5 && abs(exponent) < FLT_MAX_EXP - 2)
        return linear(g, x, 1 / number, NO_OFFSET);
    if (op == VECTOR_MAX && !isnan(number)) return clip(g, x, number, INFINITY);
    if (op == VECTOR_MIN && !isnan(number)) return clip(g, x, -INFINITY, number);
    return NULL;
}

/* Whether x broadcasts the others, and they together are smaller than it. */
static bool dwarfs(const struct node *x, int count, struct node *const *others) {
    struct node joint;
    joint.ndim = 0;
    for (int i = 0; i < count; i++)
        if (!broadcast_into(&joint, others[i])) return false;
    return node_elements(&joint) < node_elements(x) && broadcast_into(&joint, x) && same_shape(&joint, x);
}

/* The other operand of a product that has `factor` as one. */
static struct node *cofactor(const struct node *product, const struct node *factor) {
    const struct origin *origin = product->origin;
    if (origin && origin->kind == ORIGIN_SCALED && origin->x == factor) return origin->scale;
    if (!is_map(product, VECTOR_MUL)) return NULL;
    if (product->operands[0] == factor) return product->operands[1];
    return product->operands[1] == factor ? product->operands[0] : NULL;
}

/* x + gain * sin(frequency * x)^2 */
static struct node *as_snake(struct graph *g, struct node *x, const struct node *term) {
    const bool divided = is_map(term, VECTOR_DIV);
    for (int i = 0; i < (divided ? 1 : 2 * is_map(term, VECTOR_MUL)); i++) {
        struct node *square = term->operands[i], *gain = term->operands[1 - i];
        if (!is_map(square, VECTOR_SQUARE) || !is_map(square->operands[0], VECTOR_SIN)) continue;
        struct node *frequency = cofactor(square->operands[0]->operands[0], x);
        if (!frequency || !dwarfs(x, 1, &gain)) continue;
        if (divided) gain = node_unary(g, VECTOR_RECIPROCAL, gain);
        return node_map(g, VECTOR_SNAKE, 3, (struct node *[]){x, linear(g, frequency, M_1_PI, NO_OFFSET), gain}, 0, 0);
    }
    return NULL;
}

static bool is_centred(const struct node *node) {
    if (!is_map(node, VECTOR_SUB)) return false;
    const struct node *mean = node->operands[1];
    return mean->kind == NODE_RESULT && mean->operands[0]->kind == NODE_MOMENTS && mean->is.index == RESULT_MEAN;
}

/* A norm takes in the scales and shifts that follow it, so that only the small tensors see them. But a scale after a
 * shift starts a step of its own: were it infinite, scaling the two terms apart could give NaN. */
static struct node *into_norm(struct graph *g, int op, struct node *norm, struct node *small) {
    if (op == VECTOR_MUL && is_centred(norm)) {
        struct node *parts[] = {norm->operands[0], norm->operands[1], small, node_number(g, NO_OFFSET)};
        return graph_ok(g) && dwarfs(parts[0], 2, parts + 1) ? node_map(g, MAP_NORMALIZE, 4, parts, 0, 0) : NULL;
    }
    if (!is_map(norm, MAP_NORMALIZE)) return NULL;
    struct node *x = norm->operands[0], *mean = norm->operands[1], *scale = norm->operands[2],
                *shift = norm->operands[3];
    if (!dwarfs(x, 3, (struct node *[]){scale, shift, small})) return NULL;
    const bool shifted = !is_number_for(shift, x) || shift->values[0] != 0;
    if (op == VECTOR_ADD) shift = shifted ? node_binary(g, op, shift, small) : small;
    else if (shifted) x = norm, mean = node_number(g, 0), scale = small, shift = node_number(g, NO_OFFSET);
    else scale = node_binary(g, op, scale, small);
    struct node *merged = node_map(g, MAP_NORMALIZE, 4, (struct node *[]){x, mean, scale, shift}, 0, 0);
    return op == VECTOR_MUL ? with_origin(g, merged, (struct origin){ORIGIN_SCALED, norm, .scale = small}) : merged;
}

/* The rewrites of a sum or a product, for one order of its operands. */
static struct node *commuted(struct graph *g, int op, struct node *a, struct node *b) {
    if (op == VECTOR_MUL && a == b) return node_unary(g, VECTOR_SQUARE, a);
    if (op == VECTOR_MUL && is_map(b, VECTOR_SIGMOID) && b->operands[0] == a) return node_unary(g, VECTOR_SILU, a);
    struct node *snake = op == VECTOR_ADD ? as_snake(g, a, b) : NULL;
    return snake ? snake : into_norm(g, op, a, b);
}

static struct node *rewritten(struct graph *g, int op, struct node *a, struct node *b) {
    struct node *found = NULL;
    if (op == VECTOR_ADD || op == VECTOR_MUL) found = commuted(g, op, a, b);
    if ((op == VECTOR_ADD || op == VECTOR_MUL) && !found) found = commuted(g, op, b, a);
    /* The reciprocal of a square root neither overflows nor underflows. */
    if (op == VECTOR_DIV && is_map(b, VECTOR_SQRT) && dwarfs(a, 1, &b))
        found = node_binary(g, VECTOR_MUL, a, node_unary(g, VECTOR_RSQRT, b->operands[0]));
    return found ? found : with_number(g, op, a, b);
}

struct node *node_binary(struct graph *g, int op, struct node *a, struct node *b) {
    struct node *found = graph_ok(g) && g->fuse && !g->symbolic ? rewritten(g, op, a, b) : NULL;
    return found ? found : node_map(g, op, 2, (struct node *[]){a, b}, 0, 0);
}

/* ---- The nodes of the text ---- */

struct node *lower_map(struct statement *s) {
    const int count = s->most_operands;
    for (int i = 0; i < count; i++)
        if (!operand(s, i)) return NULL;
    if (count == 2) return node_binary(s->g, s->code, s->operands[0], s->operands[1]);
    return node_map(s->g, s->code, count, s->operands, 0, 0);
}

struct node *lower_identity(struct statement *s) {
    return operand(s, 0);
}

struct node *lower_neg(struct statement *s) {
    return linear(s->g, operand(s, 0), -1, NO_OFFSET);
}

struct node *lower_relu(struct statement *s) {
    return clip(s->g, operand(s, 0), 0, INFINITY);
}

struct node *lower_rectifier(struct statement *s) {
    struct node *x = operand(s, 0);
    return node_map(s->g, s->code, 1, &x, real(s, "alpha", s->code == VECTOR_ELU ? 1 : 0.01), 0);
}

struct node *lower_gelu(struct statement *s) {
    return node_unary(s->g, choice(s, "approximate", "none, tanh") ? VECTOR_GELU_TANH : VECTOR_GELU, operand(s, 0));
}

struct node *lower_clip(struct statement *s) {
    return clip(s->g, operand(s, 0), real(s, "min", -INFINITY), real(s, "max", INFINITY));
}

struct node *lower_hard_sigmoid(struct statement *s) {
    return clip(s->g, linear(s->g, operand(s, 0), real(s, "alpha", 0.2), real(s, "beta", 0.5)), 0, 1);
}

struct node *lower_hard_swish(struct statement *s) {
    struct node *x = operand(s, 0);
    return node_binary(s->g, VECTOR_MUL, x, clip(s->g, linear(s->g, x, 1. / 6, 0.5), 0, 1));
}

struct node *lower_pow(struct statement *s) {
    struct graph *g = s->g;
    struct node *x = operand(s, 0), *power = operand(s, 1);
    if (!x || !power) return NULL;
    if (x->kind == NODE_KNOWN) return node_map(g, KNOWN_POW, 2, s->operands, 0, 0);
    const double exponent = is_number_for(power, x) ? power->values[0] : 0;
    if (exponent == 1) return x;
    if (exponent == 2) return node_unary(g, VECTOR_SQUARE, x);
    if (exponent == 3) return node_binary(g, VECTOR_MUL, node_unary(g, VECTOR_SQUARE, x), x);
    if (exponent == 4) return node_unary(g, VECTOR_SQUARE, node_unary(g, VECTOR_SQUARE, x));
    if (exponent == 0.5) return node_unary(g, VECTOR_SQRT, x);
    if (exponent == -0.5) return node_unary(g, VECTOR_RSQRT, x);
    if (exponent == -1) return node_unary(g, VECTOR_RECIPROCAL, x);
    if (exponent == -2) return node_unary(g, VECTOR_SQUARE, node_unary(g, VECTOR_RECIPROCAL, x));
    return DECLINE(g, "the exponent must be a number among -2, -1, -0.5, 0.5, 1, 2, 3 and 4");
}

struct node *lower_cast(struct statement *s) {
    static const int roundings[] = {KNOWN_ROUND_F32, VECTOR_ROUND_BF16, VECTOR_ROUND_F16,
                                    VECTOR_COPY,     KNOWN_TRUNC,       KNOWN_TRUNC};
    struct node *x = operand(s, 0);
    if (!find_attribute(s, "dtype")) return REFUSE(s->g, "dtype is missing; it is required");
    if (!x) return NULL;
    const bool known = x->kind == NODE_KNOWN;
    const int op = roundings[choice(s, "dtype", known ? "f32, bf16, f16, f64, i64, i32" : "f32, bf16, f16")];
    if (op != KNOWN_ROUND_F32 || known) return node_unary(s->g, op, x);
    return x->dtype == DTYPE_F32 ? x : node_unary(s->g, VECTOR_COPY, x); /* which declines indices */
}
