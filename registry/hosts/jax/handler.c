/* One XLA FFI handler for every operator. Besides the operator's own attributes, a call has:
 *   tenon_operator  the operator's name
 *   tenon_flags     TENON_RUN_*
 *   tenon_inputs, tenon_outputs
 *                   for each argument of the schema: the rank of the next buffer and, for each of the operator's
 *                   dimensions, the buffer's axis that it is (~axis: reversed); or ABSENT; or STAND_IN, for zeros of
 *                   the first output's shape and dtype.
 * An attribute with no integers is that shape, which a program with symbolic sizes knows only now.
 * Exported programs hold this form, so it may only grow. */
#include "registry/hosts/jax/team.h"
#include "registry/lib/huge_pages.h"

#include <stdlib.h>
#include <string.h>
#include <tenon/registry.h>

enum { MAX_ATTRS = 32, NAME_BYTES = 48 };
enum { ABSENT = -1, STAND_IN = -2 };

struct attrs {
    TenonAttr list[MAX_ATTRS];
    char names[MAX_ATTRS][NAME_BYTES];
    size_t count;
};

struct tensor {
    DLTensor dl;
    int64_t shape[TENON_MAX_RANK], strides[TENON_MAX_RANK];
};

struct arguments {
    TenonArg *list;
    struct tensor *tensors;
    size_t count;
};

static TenonRegistry *registry;

static bool copy_name(char name[NAME_BYTES], const char *text, size_t length) {
    if (length >= NAME_BYTES) return false;
    memcpy(name, text, length);
    name[length] = '\0';
    return true;
}

static bool read_attr(int type, const void *value, TenonAttr *attr) {
    if (type == XLA_ATTR_STRING) {
        const struct xla_string *text = value;
        *attr = (TenonAttr){NULL, TENON_ATTR_STRING, text->length, text->text};
        return true;
    }
    if (type != XLA_ATTR_ARRAY) return false;
    const struct xla_array *array = value;
    const bool floats = array->dtype == XLA_F64;
    *attr = (TenonAttr){NULL, floats ? TENON_ATTR_FLOATS : TENON_ATTR_INTS, array->count, array->data};
    return floats || array->dtype == XLA_S64;
}

static bool read_attrs(const struct xla_attrs *given, struct attrs *attrs) {
    attrs->count = given->count;
    if (attrs->count > MAX_ATTRS) return false;
    for (size_t i = 0; i < attrs->count; i++) {
        if (!read_attr(given->types[i], given->values[i], &attrs->list[i]) ||
            !copy_name(attrs->names[i], given->names[i]->text, given->names[i]->length))
            return false;
        attrs->list[i].name = attrs->names[i];
    }
    return true;
}

/* Removes an attribute from the list. If it is not there, the result is empty. */
static TenonAttr take_attr(struct attrs *attrs, const char *name, uint32_t type) {
    for (size_t i = 0; i < attrs->count; i++) {
        const TenonAttr attr = attrs->list[i];
        if (attr.type != type || strcmp(attr.name, name) != 0) continue;
        attrs->list[i] = attrs->list[--attrs->count];
        return attr;
    }
    return (TenonAttr){.values = ""};
}

static DLDataType dtype_of(int type) {
    switch (type) {
    case XLA_F32: return (DLDataType){kDLFloat, 32, 1};
    case XLA_BF16: return (DLDataType){kDLBfloat, 16, 1};
    case XLA_F16: return (DLDataType){kDLFloat, 16, 1};
    case XLA_F64: return (DLDataType){kDLFloat, 64, 1};
    case XLA_S32: return (DLDataType){kDLInt, 32, 1};
    case XLA_S64: return (DLDataType){kDLInt, 64, 1};
    default: return (DLDataType){0};
    }
}

static bool view_buffer(const struct xla_buffer *buffer, const int64_t *axes, struct tensor *tensor) {
    const int rank = (int)buffer->rank;
    int64_t strides[TENON_MAX_RANK], elements = 1, first = 0;
    for (int axis = rank - 1; axis >= 0; elements *= buffer->shape[axis--]) strides[axis] = elements;
    for (int d = 0, seen = 0; d < rank; d++) {
        const int64_t axis = axes[d] < 0 ? ~axes[d] : axes[d];
        if (axis >= rank || (seen >> axis & 1)) return false;
        seen |= 1 << axis;
        tensor->shape[d] = buffer->shape[axis];
        tensor->strides[d] = axes[d] < 0 ? -strides[axis] : strides[axis];
        if (axes[d] < 0 && elements > 0) first += (buffer->shape[axis] - 1) * strides[axis];
    }
    const DLDataType dtype = dtype_of(buffer->dtype);
    tensor->dl =
        (DLTensor){buffer->data, {kDLCPU, 0}, rank, dtype, tensor->shape, tensor->strides, first * dtype.bits / 8};
    return true;
}

static bool allocate(struct arguments *arguments, TenonAttr views, int64_t buffer_count) {
    arguments->list = calloc(views.count + 1, sizeof(TenonArg));
    arguments->tensors = calloc(buffer_count + 1, sizeof(struct tensor));
    return arguments->list && arguments->tensors;
}

static bool read_arguments(struct arguments *arguments, TenonAttr views, const struct xla_buffers *buffers,
                           DLTensor *stand_in) {
    const int64_t *view = views.values, *end = view + views.count;
    int64_t used = 0;
    for (; view < end; arguments->count++) {
        const int64_t rank = *view++;
        if (rank == STAND_IN) arguments->list[arguments->count].tensor = stand_in;
        if (rank <= ABSENT) continue;
        if (used == buffers->count || rank > TENON_MAX_RANK || rank > end - view) return false;
        const struct xla_buffer *buffer = buffers->items[used];
        if (buffer->rank != rank || !view_buffer(buffer, view, &arguments->tensors[used])) return false;
        arguments->list[arguments->count].tensor = &arguments->tensors[used++].dl;
        view += rank;
    }
    return used == buffers->count;
}

static TenonStatus run(const struct xla_frame *frame, TenonContext *context, struct arguments *inputs,
                       struct arguments *outputs) {
    struct attrs attrs;
    if (!read_attrs(&frame->attrs, &attrs)) return TENON_INVALID;
    const TenonAttr op = take_attr(&attrs, "tenon_operator", TENON_ATTR_STRING);
    const TenonAttr flags = take_attr(&attrs, "tenon_flags", TENON_ATTR_INTS);
    const TenonAttr input_views = take_attr(&attrs, "tenon_inputs", TENON_ATTR_INTS);
    const TenonAttr output_views = take_attr(&attrs, "tenon_outputs", TENON_ATTR_INTS);
    if (!allocate(inputs, input_views, frame->inputs.count) || !allocate(outputs, output_views, frame->outputs.count))
        return TENON_NO_MEMORY;
    char name[NAME_BYTES];
    DLTensor stand_in;
    if (!copy_name(name, op.values, op.count) || flags.count != 1 ||
        !read_arguments(inputs, input_views, &frame->inputs, &stand_in) ||
        !read_arguments(outputs, output_views, &frame->outputs, NULL))
        return TENON_INVALID;
    const DLTensor *first = &outputs->tensors[0].dl;
    static const int64_t zeros[TENON_MAX_RANK];
    stand_in = (DLTensor){(void *)zeros, first->device, first->ndim, first->dtype, first->shape, (int64_t *)zeros, 0};
    for (TenonAttr *attr = attrs.list; attr < attrs.list + attrs.count; attr++)
        if (attr->type == TENON_ATTR_INTS && attr->count == 0)
            *attr = (TenonAttr){attr->name, TENON_ATTR_INTS, first->ndim, first->shape};
    for (int64_t i = 0; i < frame->outputs.count; i++) ask_for_huge_pages(&outputs->tensors[i].dl);
    struct team team;
    team_begin(&team, frame, context);
    const TenonCall call = {TENON_CALL_SIZE, inputs->list, inputs->count, outputs->list,
                            outputs->count,  attrs.list,   attrs.count};
    const TenonStatus status = tenon_run(registry, name, &call, context, *(const int64_t *)flags.values);
    team_end(&team);
    return status;
}

static int error_code(TenonStatus status) {
    switch (status) {
    case TENON_UNSUPPORTED: return XLA_UNIMPLEMENTED;
    case TENON_INVALID: return XLA_INVALID_ARGUMENT;
    case TENON_BAD_INDEX: return XLA_OUT_OF_RANGE;
    case TENON_NO_MEMORY: return XLA_RESOURCE_EXHAUSTED;
    default: return XLA_INTERNAL;
    }
}

#pragma GCC visibility push(default)

void tenon_jax_use_registry(TenonRegistry *shared) {
    registry = shared;
}

struct xla_error *tenon_jax_handler(struct xla_frame *frame) {
    const struct xla_extension *extension = frame->header.extensions;
    if (extension && extension->type == XLA_EXTENSION_METADATA) {
        struct xla_metadata *metadata = ((const struct xla_metadata_extension *)extension)->metadata;
        metadata->version = (struct xla_version){{sizeof(struct xla_version), NULL}, XLA_MAJOR, XLA_MINOR};
        metadata->traits = 0;
        return NULL;
    }
    char message[512] = "tenon: the custom call is malformed, or memory is short";
    TenonContext context = {.size = TENON_CONTEXT_SIZE, .message = message, .message_bytes = sizeof message};
    struct arguments inputs = {0}, outputs = {0};
    const TenonStatus status = run(frame, &context, &inputs, &outputs);
    free(inputs.list);
    free(inputs.tensors);
    free(outputs.list);
    free(outputs.tensors);
    if (status == TENON_OK) return NULL;
    return frame->api->create_error(XLA_ARGUMENTS(create_error, message, error_code(status)));
}

#pragma GCC visibility pop
