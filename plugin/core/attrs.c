/* Attributes: matched to the schema by name, then read with their ranges checked. */
#include "plugin/core/internal.h"

#include <string.h>
#include <strings.h>

static const char *type_name(uint32_t type) {
    if (type == TENON_ATTR_STRING) return "a string";
    return type == TENON_ATTR_INTS ? "integers" : "floats";
}

bool read_attrs(struct call *call) {
    const TenonAttrSpec *specs = call->op->attrs;
    const size_t count = call->op->attr_count;
    for (size_t i = 0; i < count; i++) call->attrs[i] = &specs[i].value;
    uint32_t seen = 0;
    for (size_t a = 0; a < call->given->attr_count; a++) {
        const TenonAttr *attr = &call->given->attrs[a];
        if (!attr->name) return INVALID(call, "attribute %zu has a NULL name", a);
        size_t i = 0;
        while (i < count && (specs[i].value.name[0] != attr->name[0] || strcmp(specs[i].value.name, attr->name) != 0))
            i++;
        if (i == count) return UNSUPPORTED(call, "has no attribute '%.64s'", attr->name);
        if (seen & (1U << i)) return INVALID(call, "%s is given twice; it may be given once", attr->name);
        seen |= 1U << i;
        if (attr->type < TENON_ATTR_INTS || attr->type > TENON_ATTR_STRING)
            return UNSUPPORTED(call, "%s has the unknown type %u", attr->name, attr->type);
        if (attr->count == 0) continue;
        const uint32_t due = specs[i].value.type;
        if (attr->type != due && !(attr->type == TENON_ATTR_INTS && due == TENON_ATTR_FLOATS))
            return INVALID(call, "%s holds %s; it must hold %s", attr->name, type_name(attr->type), type_name(due));
        if (!attr->values) return INVALID(call, "%s has %u values at a NULL pointer", attr->name, attr->count);
        call->attrs[i] = attr;
    }
    return true;
}

static bool is_scalar(struct call *call, const TenonAttr *attr) {
    return attr->count == 1 || INVALID(call, "%s has %u values; it must have one", attr->name, attr->count);
}

static int64_t in_range(struct call *call, const TenonAttr *attr, uint32_t at, int64_t least, int64_t most) {
    const int64_t value = ((const int64_t *)attr->values)[at];
    if (value >= least && value <= most) return value;
    call_fail(call, TENON_INVALID, "%s is %" PRId64 "; it must be at %s %" PRId64, attr->name, value,
              value < least ? "least" : "most", value < least ? least : most);
    return least;
}

int64_t attr_int(struct call *call, int index, int64_t least, int64_t most) {
    const TenonAttr *attr = call->attrs[index];
    return is_scalar(call, attr) ? in_range(call, attr, 0, least, most) : least;
}

double attr_float(struct call *call, int index) {
    const TenonAttr *attr = call->attrs[index];
    if (!is_scalar(call, attr)) return 0;
    return attr->type == TENON_ATTR_INTS ? (double)*(const int64_t *)attr->values : *(const double *)attr->values;
}

void attr_axes(struct call *call, int index, int rank, int64_t least, int64_t unit, int64_t out[3]) {
    const TenonAttr *attr = call->attrs[index];
    out[0] = out[1] = out[2] = unit;
    if (attr->count != 1 && attr->count != (uint32_t)rank) {
        call_fail(call, TENON_INVALID, "%s has %u values; it must have one, or one for each of the %d spatial axes",
                  attr->name, attr->count, rank);
        return;
    }
    for (int axis = 0; axis < rank; axis++)
        out[3 - rank + axis] = in_range(call, attr, attr->count == 1 ? 0 : axis, least, (int64_t)1 << 56);
}

int word_position(const char *words, const char *text, size_t text_length) {
    for (int position = 0; *words; position++) {
        const size_t length = strcspn(words, ",");
        if (length == text_length && strncasecmp(words, text, length) == 0) return position;
        words += length + strspn(words + length, ", ");
    }
    return -1;
}

int attr_choice(struct call *call, int index, const char *words) {
    const TenonAttr *attr = call->attrs[index];
    const int position = word_position(words, attr->values, attr->count);
    if (position >= 0) return position;
    call_fail(call, TENON_INVALID, "%s is '%.*s'; it must be one of %s", attr->name, (int)min64(attr->count, 64),
              (const char *)attr->values, words);
    return 0;
}
