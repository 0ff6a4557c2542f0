/* One XLA FFI handler for every operator. Besides the operator's own attributes, a call has:
 *   tenon_operator  the operator's name
 *   tenon_flags     TENON_RUN_*
 *   tenon_inputs, tenon_outputs
 *                   for each argument of the schema, -1 if it is absent; or else the rank of the next buffer and, for
 *                   each of the operator's dimensions, the buffer's axis that it is (~axis: reversed). */
#include "registry/hosts/jax/team.h"
#include "registry/lib/huge_pages.h"

#include <stdlib.h>
#include <string.h>
#include <tenon/registry.h>

enum { MAX_ATTRS = 32, NAME_BYTES = 48 };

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

static bool read_attr(XLA_FFI_AttrType type, const void *value, TenonAttr *attr) {
    if (type == XLA_FFI_AttrType_STRING) {
        const XLA_FFI_ByteSpan *text = value;
        *attr = (TenonAttr){NULL, TENON_ATTR_STRING, text->len, text->ptr};
        return true;
    }
    if (type != XLA_FFI_AttrType_ARRAY) return false;
    const XLA_FFI_Array *array = value;
    const bool floats = array->dtype == XLA_FFI_DataType_F64;
    *attr = (TenonAttr){NULL, floats ? TENON_ATTR_FLOATS : TENON_ATTR_INTS, array->size, array->data};
    return floats || array->dtype == XLA_FFI_DataType_S64;
}

static bool read_attrs(const XLA_FFI_Attrs *given, struct attrs *attrs) {
    attrs->count = given->size;
    if (attrs->count > MAX_ATTRS) return false;
    for (size_t i = 0; i < attrs->count; i++) {
        if (!read_attr(given->types[i], given->attrs[i], &attrs->list[i]) ||
            !copy_name(attrs->names[i], given->names[i]->ptr, given->names[i]->len))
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

static DLDataType dtype_of(XLA_FFI_DataType type) {
    switch (type) {
    case XLA_FFI_DataType_F32: return (DLDataType){kDLFloat, 32, 1};
    case XLA_FFI_DataType_BF16: return (DLDataType){kDLBfloat, 16, 1};
    case XLA_FFI_DataType_F16: return (DLDataType){kDLFloat, 16, 1};
    case XLA_FFI_DataType_F64: return (DLDataType){kDLFloat, 64, 1};
    case XLA_FFI_DataType_S32: return (DLDataType){kDLInt, 32, 1};
    case XLA_FFI_DataType_S64: return (DLDataType){kDLInt, 64, 1};
    default: return (DLDataType){0};
    }
}

static bool view_buffer(const XLA_FFI_Buffer *buffer, const int64_t *axes, struct tensor *tensor) {
    const int rank = (int)buffer->rank;
    int64_t strides[TENON_MAX_RANK], elements = 1, first = 0;
    for (int axis = rank - 1; axis >= 0; elements *= buffer->dims[axis--]) strides[axis] = elements;
    for (int d = 0, seen = 0; d < rank; d++) {
        const int64_t axis = axes[d] < 0 ? ~axes[d] : axes[d];
        if (axis >= rank || (seen >> axis & 1)) return false;
        seen |= 1 << axis;
        tensor->shape[d] = buffer->dims[axis];
        tensor->strides[d] = axes[d] < 0 ? -strides[axis] : strides[axis];
        if (axes[d] < 0 && elements > 0) first += (buffer->dims[axis] - 1) * strides[axis];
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

static bool read_arguments(struct arguments *arguments, TenonAttr views, void **buffers, int64_t buffer_count) {
    const int64_t *view = views.values, *end = view + views.count;
    int64_t used = 0;
    for (; view < end; arguments->count++) {
        const int64_t rank = *view++;
        if (rank < 0) continue;
        if (used == buffer_count || rank > TENON_MAX_RANK || rank > end - view) return false;
        const XLA_FFI_Buffer *buffer = buffers[used];
        if (buffer->rank != rank || !view_buffer(buffer, view, &arguments->tensors[used])) return false;
        arguments->list[arguments->count].tensor = &arguments->tensors[used++].dl;
        view += rank;
    }
    return used == buffer_count;
}

static TenonStatus run(const XLA_FFI_CallFrame *frame, TenonContext *context, struct arguments *inputs,
                       struct arguments *outputs) {
    struct attrs attrs;
    if (!read_attrs(&frame->attrs, &attrs)) return TENON_INVALID;
    const TenonAttr op = take_attr(&attrs, "tenon_operator", TENON_ATTR_STRING);
    const TenonAttr flags = take_attr(&attrs, "tenon_flags", TENON_ATTR_INTS);
    const TenonAttr input_views = take_attr(&attrs, "tenon_inputs", TENON_ATTR_INTS);
    const TenonAttr output_views = take_attr(&attrs, "tenon_outputs", TENON_ATTR_INTS);
    if (!allocate(inputs, input_views, frame->args.size) || !allocate(outputs, output_views, frame->rets.size))
        return TENON_NO_MEMORY;
    char name[NAME_BYTES];
    if (!copy_name(name, op.values, op.count) || flags.count != 1 ||
        !read_arguments(inputs, input_views, frame->args.args, frame->args.size) ||
        !read_arguments(outputs, output_views, frame->rets.rets, frame->rets.size))
        return TENON_INVALID;
    for (int64_t i = 0; i < frame->rets.size; i++) ask_for_huge_pages(&outputs->tensors[i].dl);
    if (!team_begin(frame, context)) return TENON_NO_MEMORY;
    const TenonCall call = {TENON_CALL_SIZE, inputs->list, inputs->count, outputs->list,
                            outputs->count,  attrs.list,   attrs.count};
    const TenonStatus status = tenon_run(registry, name, &call, context, *(const int64_t *)flags.values);
    team_end(context);
    return status;
}

static XLA_FFI_Error_Code error_code(TenonStatus status) {
    switch (status) {
    case TENON_UNSUPPORTED: return XLA_FFI_Error_Code_UNIMPLEMENTED;
    case TENON_INVALID: return XLA_FFI_Error_Code_INVALID_ARGUMENT;
    case TENON_BAD_INDEX: return XLA_FFI_Error_Code_OUT_OF_RANGE;
    case TENON_NO_MEMORY: return XLA_FFI_Error_Code_RESOURCE_EXHAUSTED;
    default: return XLA_FFI_Error_Code_INTERNAL;
    }
}

#pragma GCC visibility push(default)

void tenon_jax_use_registry(TenonRegistry *shared) {
    registry = shared;
}

XLA_FFI_Error *tenon_jax_handler(XLA_FFI_CallFrame *frame) {
    if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
        XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
        metadata->api_version =
            (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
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
    return frame->api->XLA_FFI_Error_Create(
        &(XLA_FFI_Error_Create_Args){XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, error_code(status)});
}

#pragma GCC visibility pop
