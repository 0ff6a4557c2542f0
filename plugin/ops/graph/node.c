/* Making nodes. A node's digest stands for all that it computes, from the arguments on. So equal nodes are found by it,
 * and it names a folded or packed weight in the plan whatever the program, its names and the sizes of the call. */
#include "plugin/ops/graph/node.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum { MAX_NODES = 1 << 19, MEMORY_CHUNK = 32 << 10 };

void *graph_allocate(struct graph *g, size_t bytes) {
    if (!graph_ok(g)) return NULL;
    bytes = round_up((int64_t)bytes + 1, _Alignof(max_align_t));
    if (bytes > MEMORY_CHUNK / 4) return call_allocate(g->call, bytes);
    if (bytes > g->free_bytes) {
        g->free_memory = call_allocate(g->call, MEMORY_CHUNK);
        if (!g->free_memory) return NULL;
        g->free_bytes = MEMORY_CHUNK;
    }
    g->free_bytes -= bytes;
    g->free_memory += bytes;
    return g->free_memory - bytes;
}

void graph_fail(struct graph *g, TenonStatus status, const char *format, ...) {
    char rule[400];
    va_list values;
    va_start(values, format);
    vsnprintf(rule, sizeof rule, format, values);
    va_end(values);
    const struct place *at = &g->place;
    if (at->line == 0) call_fail(g->call, status, "%s", rule);
    else if (at->name.length == 0) call_fail(g->call, status, "line %d: %s", at->line, rule);
    else if (at->result.length == 0) call_fail(g->call, status, "line %d, %.*s: %s", at->line, SPAN(at->name), rule);
    else call_fail(g->call, status, "line %d, %.*s = %.*s: %s", at->line, SPAN(at->result), SPAN(at->name), rule);
}

bool nested_succeeded(struct graph *g, const struct call *call) {
    const size_t name_length = call ? strlen(call->op->name) + strlen(": ") : 0;
    if (call && call->status != TENON_OK) graph_fail(g, call->status, "%s", call->context.message + name_length);
    return call && graph_ok(g);
}

uint64_t hash_bytes(const void *data, size_t bytes, uint64_t seed) {
    return XXH3_64bits_withSeed(data, bytes, seed);
}

int64_t shape_elements(int ndim, const int64_t *shape) {
    int64_t count = 1;
    for (int d = 0; d < ndim; d++) {
        if (shape[d] == TENON_UNKNOWN) return TENON_UNKNOWN;
        if (__builtin_mul_overflow(count, shape[d], &count)) count = INT64_MAX;
    }
    return count;
}

bool same_shape(const struct node *a, const struct node *b) {
    return a->ndim == b->ndim && memcmp(a->shape, b->shape, a->ndim * sizeof(int64_t)) == 0;
}

struct node *node_draft(struct graph *g, enum node_kind kind, int count, struct node *const *operands) {
    struct node *node = graph_allocate(g, sizeof *node + count * sizeof(struct node *));
    if (!node) return NULL;
    node->kind = kind;
    node->operands = (struct node **)(node + 1);
    node->operand_count = count;
    for (int i = 0; i < count; i++) node->operands[i] = operands[i];
    if (count == 0) return node;
    node->dtype = operands[0]->dtype;
    node->ndim = operands[0]->ndim;
    memcpy(node->shape, operands[0]->shape, sizeof node->shape);
    return node;
}

/* An empty tensor's other sizes count too, since strides are products of them. */
static bool within_limits(struct graph *g, const struct node *node) {
    int64_t sizes[TENON_MAX_RANK];
    for (int d = 0; d < node->ndim; d++) sizes[d] = max64(node->shape[d], 1);
    if (shape_elements(node->ndim, sizes) > MAX_ELEMENTS)
        return DECLINE(g, "a value has shape %s; the limit is 2^48 elements", shape_text(node->ndim, node->shape).text);
    if (g->node_count == MAX_NODES)
        return DECLINE(g, "the program takes over %d primitive nodes, the limit", MAX_NODES);
    if (is_view(node) || node->kind == NODE_NESTED || node->kind == NODE_RESULT || node->kind == NODE_OPAQUE)
        return true;
    for (int i = 0; i < node->operand_count; i++)
        if (node->operands[i]->dtype != DTYPE_F32)
            return DECLINE(g, "an operand is %s; it must be f32, bf16, f16 or known",
                           dtype_name(node->operands[i]->dtype));
    return true;
}

/* What follows from the operands: whether it is constant, and its preferred layout. */
static void inherit(const struct graph *g, struct node *node) {
    if (node->kind == NODE_ARGUMENT) return;
    node->constant = !g->varying && node->kind != NODE_CONV && node->kind != NODE_NESTED;
    const bool keeps_axes = node->kind != NODE_TRANSPOSE && node->kind != NODE_RESHAPE;
    for (int i = 0; i < node->operand_count; i++) {
        const struct node *from = node->operands[i];
        if (!from) continue;
        node->constant &= from->constant;
        node->by_pixel |= keeps_axes && from->by_pixel && from->ndim == node->ndim;
    }
}

static bool can_compute_now(const struct node *node) {
    if (node->kind != NODE_MAP && node->kind != NODE_CONCAT && (!is_view(node) || node->kind == NODE_AS_F32))
        return false;
    for (int i = 0; i < node->operand_count; i++)
        if (node->operands[i]->kind != NODE_KNOWN) return false;
    return node_elements(node) >= 0 && node_elements(node) <= MAX_KNOWN;
}

static void add_to_digest(struct node *node, const void *data, size_t bytes) {
    const XXH128_hash_t hash = XXH3_128bits_withSeed(data, bytes, node->digest[0]);
    node->digest[0] = hash.low64;
    node->digest[1] = node->digest[1] * 3 + hash.high64;
}

struct node *node_add(struct graph *g, struct node *draft) {
    if (!draft || !graph_ok(g) || !within_limits(g, draft)) return NULL;
    inherit(g, draft);
    if (can_compute_now(draft)) {
        draft->values = NEW(g, double, node_elements(draft));
        if (!draft->values) return NULL;
        compute_known(g, draft, draft->values);
        draft->kind = NODE_KNOWN;
        draft->operand_count = 0;
    }
    memset(draft->shape + draft->ndim, 0, (TENON_MAX_RANK - draft->ndim) * sizeof(int64_t));
    add_to_digest(draft, draft, offsetof(struct node, is));
    if (draft->kind != NODE_KNOWN) add_to_digest(draft, &draft->is, sizeof draft->is);
    if (draft->values) add_to_digest(draft, draft->values, node_elements(draft) * sizeof(double));
    for (int i = 0; i < draft->operand_count; i++)
        add_to_digest(draft, draft->operands[i] ? draft->operands[i]->digest : (uint64_t[2]){0}, sizeof draft->digest);

    struct node **bucket = &g->buckets[draft->digest[0] % g->bucket_count];
    for (struct node *other = *bucket; other; other = other->same_bucket)
        if (memcmp(other->digest, draft->digest, sizeof draft->digest) == 0) return other;
    draft->same_bucket = *bucket;
    *bucket = draft;
    draft->place = g->place;
    draft->number = g->node_count++;
    draft->previous = g->last;
    *(g->last ? &g->last->next : &g->first) = draft;
    g->last = draft;
    return draft;
}

static struct node *shaped(struct node *draft, int ndim, const int64_t *shape) {
    if (!draft) return NULL;
    draft->ndim = ndim;
    for (int d = 0; d < ndim; d++) draft->shape[d] = shape[d];
    return draft;
}

struct node *node_known(struct graph *g, int ndim, const int64_t *shape, const double *values) {
    struct node *node = shaped(node_draft(g, NODE_KNOWN, 0, NULL), ndim, shape);
    if (!node || !(node->values = NEW(g, double, node_elements(node)))) return NULL;
    for (int64_t i = 0; i < node_elements(node); i++) node->values[i] = values[i];
    return node_add(g, node);
}

struct node *node_number(struct graph *g, double value) {
    return node_known(g, 0, NULL, &value);
}

struct node *node_opaque(struct graph *g, struct node *like, int ndim, const int64_t *shape) {
    return node_add(g, shaped(node_draft(g, NODE_OPAQUE, 1, &like), ndim, shape));
}

struct node *node_result(struct graph *g, struct node *of, int index, enum dtype dtype, int ndim,
                         const int64_t *shape) {
    struct node *node = shaped(node_draft(g, NODE_RESULT, 1, &of), ndim, shape);
    if (!node) return NULL;
    node->dtype = dtype;
    node->is.index = index;
    return of->results[index] = node_add(g, node);
}
