/* A statement's operands and attributes, with their ranges checked. */
#include "plugin/ops/graph/statement.h"

#include <math.h>
#include <string.h>

struct node *optional_operand(struct statement *s, int index) {
    return index < s->operand_count ? s->operands[index] : NULL;
}

struct node *operand(struct statement *s, int index) {
    struct node *node = optional_operand(s, index);
    return node ? node : REFUSE(s->g, "operand %d is absent; it is required", index + 1);
}

struct attribute *find_attribute(struct statement *s, const char *key) {
    for (struct attribute *attribute = s->attributes; attribute < s->attributes + s->attribute_count; attribute++) {
        if (!spells(attribute->key, key)) continue;
        attribute->read = true;
        return attribute;
    }
    return NULL;
}

struct real_list reals(struct statement *s, const char *key) {
    const struct attribute *attribute = find_attribute(s, key);
    if (!attribute) return (struct real_list){-1, NULL};
    double items[MAX_KNOWN];
    const int count = read_items(s, attribute, items);
    double *kept = NEW(s->g, double, count);
    return kept ? (struct real_list){count, memcpy(kept, items, count * sizeof(double))} : (struct real_list){-1, NULL};
}

int64_t whole_number(struct graph *g, const char *what, double value) {
    if (isnan(value) && g->symbolic) return UNKNOWN_INTEGER;
    if (value == floor(value)) return (int64_t)fmax(-(double)MAX_INTEGER, fmin(value, (double)MAX_INTEGER));
    graph_fail(g, TENON_INVALID, "%s holds %g; it must hold whole numbers", what, value);
    return 0;
}

struct integer_list integers(struct statement *s, const char *key) {
    const struct real_list given = reals(s, key);
    int64_t *at = given.count < 0 ? NULL : NEW(s->g, int64_t, given.count);
    for (int i = 0; at && i < given.count; i++) at[i] = whole_number(s->g, key, given.at[i]);
    return (struct integer_list){at ? given.count : -1, at};
}

struct integer_list required_integers(struct statement *s, const char *key) {
    const struct integer_list list = integers(s, key);
    if (list.count < 0) graph_fail(s->g, TENON_INVALID, "%s is missing; it is required", key);
    return list;
}

double real(struct statement *s, const char *key, double fallback) {
    const struct real_list given = reals(s, key);
    if (given.count >= 0 && given.count != 1)
        graph_fail(s->g, TENON_INVALID, "%s has %d values; it must have one", key, given.count);
    return given.count == 1 ? given.at[0] : fallback;
}

static int64_t in_range(struct graph *g, const char *key, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return value;
    if (value == UNKNOWN_INTEGER) graph_fail(g, TENON_UNSUPPORTED, "%s follows from an unknown size; it may not", key);
    else
        graph_fail(g, TENON_INVALID, "%s is %" PRId64 "; it must be at %s %" PRId64, key, value,
                   value < least ? "least" : "most", value < least ? least : most);
    return least;
}

int64_t integer(struct statement *s, const char *key, int64_t fallback, int64_t least, int64_t most) {
    if (fallback < least && !find_attribute(s, key))
        graph_fail(s->g, TENON_INVALID, "%s is missing; it is required", key);
    return in_range(s->g, key, whole_number(s->g, key, real(s, key, (double)fallback)), least, most);
}

int choice(struct statement *s, const char *key, const char *words) {
    const struct attribute *attribute = find_attribute(s, key);
    if (!attribute) return 0;
    const int position = word_position(words, attribute->value.text, attribute->value.length);
    if (position < 0)
        graph_fail(s->g, TENON_UNSUPPORTED, "%s is '%.*s'; it must be one of %s", key, SPAN(attribute->value), words);
    return (int)max64(position, 0);
}

static int64_t from_start(struct graph *g, const char *key, int64_t axis, int ndim) {
    if (ndim == 0) graph_fail(g, TENON_INVALID, "%s names an axis of a scalar, which has none", key);
    return ndim ? (in_range(g, key, axis, -ndim, ndim - 1) + ndim) % ndim : 0;
}

int axis_attribute(struct statement *s, int fallback, int ndim) {
    return (int)from_start(s->g, "axis", whole_number(s->g, "axis", real(s, "axis", fallback)), ndim);
}

struct integer_list axes_attribute(struct statement *s, const char *key, int fallback, int ndim) {
    struct integer_list axes = integers(s, key);
    if (axes.count < 0) {
        axes = (struct integer_list){fallback, NEW(s->g, int64_t, fallback)};
        for (int i = 0; axes.at && i < fallback; i++) axes.at[i] = i;
    }
    unsigned seen = 0;
    for (int i = 0; axes.at && graph_ok(s->g) && i < axes.count; i++) {
        axes.at[i] = from_start(s->g, key, axes.at[i], ndim);
        if (seen >> axes.at[i] & 1)
            graph_fail(s->g, TENON_INVALID, "%s names axis %d twice; they must differ", key, (int)axes.at[i]);
        seen |= 1U << axes.at[i];
    }
    return graph_ok(s->g) ? axes : (struct integer_list){0, NULL};
}

bool spatial_attribute(struct statement *s, const char *key, int rank, int64_t least, int64_t out[3]) {
    const struct integer_list list = integers(s, key);
    if (list.count <= 0) return false;
    if (list.count != 1 && list.count != rank)
        return REFUSE(s->g, "%s has %d values; it must have one, or one for each of the %d spatial axes", key,
                      list.count, rank);
    for (int a = 0; a < rank; a++)
        out[3 - rank + a] = in_range(s->g, key, list.at[list.count == 1 ? 0 : a], least, MAX_ELEMENTS);
    return true;
}

TenonAttr operator_attribute(struct statement *s, const TenonAttr *spec, bool *unknown) {
    const struct attribute *attribute = find_attribute(s, spec->name);
    if (!attribute) return *spec;
    if (spec->type == TENON_ATTR_STRING)
        return (TenonAttr){spec->name, spec->type, attribute->value.length, attribute->value.text};
    if (spec->type == TENON_ATTR_FLOATS) {
        const struct real_list list = reals(s, spec->name);
        return list.count > 0 ? (TenonAttr){spec->name, spec->type, list.count, list.at} : *spec;
    }
    const struct integer_list list = integers(s, spec->name);
    for (int i = 0; i < list.count; i++) {
        if (list.at[i] != UNKNOWN_INTEGER) continue;
        const bool batch_or_channels = list.count == s->operands[0]->ndim && i < DIM_D;
        list.at[i] = batch_or_channels ? s->operands[0]->shape[i] : 1;
        *unknown = true;
    }
    return list.count > 0 ? (TenonAttr){spec->name, spec->type, list.count, list.at} : *spec;
}

bool expect_image(struct graph *g, const struct node *x) {
    if (x && (x->ndim < 3 || x->ndim > 5))
        return DECLINE(g, "x has %d dimensions; it must have 3 to 5: batch, channels and spatial axes", x->ndim);
    return x && graph_ok(g);
}
