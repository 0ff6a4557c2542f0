#include "registry/hosts/onnxruntime/node.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>

const OrtApi *ort;
const OrtEpApi *ep_api;

bool succeeded(OrtStatus *status) {
    ort->ReleaseStatus(status);
    return !status;
}

OrtStatus *failure(OrtErrorCode code, const char *format, ...) {
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return ort->CreateStatus(code, message);
}

OrtStatus *out_of_memory(void) {
    return ort->CreateStatus(ORT_FAIL, "Tenon's provider is out of memory");
}

OrtStatus *close_text(FILE *text) {
    const bool failed = ferror(text);
    return fclose(text) != 0 || failed ? out_of_memory() : NULL;
}

/* ---- Attributes ---- */

static const struct {
    const char *name;
    OrtOpAttrType type;
} specs[ATTRIBUTE_COUNT] = {
    [ACTIVATIONS] = {"activations", ORT_OP_ATTR_STRINGS},
    [AUTO_PAD] = {"auto_pad", ORT_OP_ATTR_STRING},
    [CEIL_MODE] = {"ceil_mode", ORT_OP_ATTR_INT},
    [CLIP] = {"clip", ORT_OP_ATTR_FLOAT},
    [COUNT_INCLUDE_PAD] = {"count_include_pad", ORT_OP_ATTR_INT},
    [DILATIONS] = {"dilations", ORT_OP_ATTR_INTS},
    [DIRECTION] = {"direction", ORT_OP_ATTR_STRING},
    [GROUP] = {"group", ORT_OP_ATTR_INT},
    [HIDDEN_SIZE] = {"hidden_size", ORT_OP_ATTR_INT},
    [INPUT_FORGET] = {"input_forget", ORT_OP_ATTR_INT},
    [KERNEL_SHAPE] = {"kernel_shape", ORT_OP_ATTR_INTS},
    [LAYOUT] = {"layout", ORT_OP_ATTR_INT},
    [OUTPUT_PADDING] = {"output_padding", ORT_OP_ATTR_INTS},
    [OUTPUT_SHAPE] = {"output_shape", ORT_OP_ATTR_INTS},
    [PADS] = {"pads", ORT_OP_ATTR_INTS},
    [STORAGE_ORDER] = {"storage_order", ORT_OP_ATTR_INT},
    [STRIDES] = {"strides", ORT_OP_ATTR_INTS},
};

const char *attribute_name(enum attribute_id id) {
    return specs[id].name;
}

static OrtStatus *attribute_from_graph(const OrtOpAttr *source, struct node *node) {
    const char *name;
    TRY(ort->OpAttr_GetName(source, &name));
    for (int id = 0; id < ATTRIBUTE_COUNT; id++) {
        struct attribute *attribute = &node->attributes[id];
        if (strcmp(name, specs[id].name) != 0) continue;
        if (succeeded(ort->ReadOpAttr(source, specs[id].type, attribute->text, sizeof attribute->text - 1,
                                      &attribute->bytes)))
            return NULL;
        return REFUSE("the attribute %s is too long or of another type", name);
    }
    return REFUSE("the attribute %s is not supported", name);
}

/* A kernel cannot read a list of strings. The only one, `activations`, was checked in the graph. */
static void attribute_from_kernel(const OrtKernelInfo *info, enum attribute_id id, struct attribute *attribute) {
    const char *name = specs[id].name;
    size_t bytes = sizeof attribute->text, count = bytes / sizeof(int64_t);
    OrtStatus *status;
    switch (specs[id].type) {
    case ORT_OP_ATTR_INT:
        status = ort->KernelInfoGetAttribute_int64(info, name, attribute->ints);
        bytes = sizeof(int64_t);
        break;
    case ORT_OP_ATTR_INTS:
        status = ort->KernelInfoGetAttributeArray_int64(info, name, attribute->ints, &count);
        bytes = count * sizeof(int64_t);
        break;
    case ORT_OP_ATTR_FLOAT:
        status = ort->KernelInfoGetAttribute_float(info, name, &attribute->real);
        bytes = sizeof(float);
        break;
    case ORT_OP_ATTR_STRING: status = ort->KernelInfoGetAttribute_string(info, name, attribute->text, &bytes); break;
    default: return;
    }
    if (succeeded(status)) attribute->bytes = bytes;
}

/* ---- Tensors ---- */

bool tensor_is_static(const struct tensor *tensor) {
    for (int d = 0; d < tensor->ndim; d++)
        if (tensor->shape[d] < 0) return false;
    return tensor->ndim != TENON_UNKNOWN;
}

/* f16 has 10 bits of fraction, and bf16 has 7. */
static double widen(uint16_t bits, int fraction_bits) {
    const int top = (1 << (15 - fraction_bits)) - 1, one = 1 << fraction_bits;
    const int exponent = bits >> fraction_bits & top, fraction = bits & (one - 1), scale = top / 2 + fraction_bits;
    double size = exponent ? ldexp(one + fraction, exponent - scale) : ldexp(fraction, 1 - scale);
    if (exponent == top) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

double tensor_element(const struct tensor *tensor, int64_t index) {
    const void *data = tensor->data;
    const bool real = tensor_is_real(tensor);
    switch (tensor->dtype.bits) {
    case 8: return ((const uint8_t *)data)[index];
    case 16: return widen(((const uint16_t *)data)[index], tensor->dtype.code == kDLBfloat ? 7 : 10);
    case 32: return real ? (double)((const float *)data)[index] : (double)((const int32_t *)data)[index];
    default: return real ? ((const double *)data)[index] : (double)((const int64_t *)data)[index];
    }
}

static OrtStatus *describe_tensor(ONNXTensorElementDataType type, size_t ndim, struct tensor *tensor) {
    switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: tensor->dtype = (DLDataType){kDLFloat, 32, 1}; break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: tensor->dtype = (DLDataType){kDLFloat, 16, 1}; break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16: tensor->dtype = (DLDataType){kDLBfloat, 16, 1}; break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: tensor->dtype = (DLDataType){kDLFloat, 64, 1}; break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32: tensor->dtype = (DLDataType){kDLInt, 32, 1}; break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: tensor->dtype = (DLDataType){kDLInt, 64, 1}; break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL: tensor->dtype = (DLDataType){kDLBool, 8, 1}; break;
    default: return REFUSE("ONNX's element type %d is not supported", (int)type);
    }
    if (ndim > TENON_MAX_RANK) return REFUSE("an input has %zu dimensions; the limit is %d", ndim, TENON_MAX_RANK);
    tensor->present = true;
    tensor->ndim = (int)ndim;
    return NULL;
}

OrtStatus *tensor_from_value(const OrtValue *value, struct tensor *tensor) {
    ONNXTensorElementDataType type;
    const int64_t *shape;
    size_t ndim;
    TRY(ort->GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &ndim));
    TRY(describe_tensor(type, ndim, tensor));
    for (size_t d = 0; d < ndim; d++) tensor->shape[d] = shape[d];
    return ort->GetTensorData(value, &tensor->data);
}

OrtStatus *tensor_from_graph(const OrtValueInfo *value, struct tensor *tensor) {
    const OrtTypeInfo *type_info;
    const OrtTensorTypeAndShapeInfo *info;
    ONNXTensorElementDataType type;
    size_t ndim;
    TRY(ort->GetValueInfoTypeInfo(value, &type_info));
    if (!type_info) return REFUSE("an input has no type");
    TRY(ort->CastTypeInfoToTensorInfo(type_info, &info));
    if (!info) return REFUSE("an input is not a tensor");
    TRY(ort->GetTensorElementType(info, &type));
    TRY(ort->GetDimensionsCount(info, &ndim));
    TRY(describe_tensor(type, ndim, tensor));
    if (!ort->TensorTypeAndShape_HasShape(info)) tensor->ndim = TENON_UNKNOWN;
    return ort->GetDimensions(info, tensor->shape, ndim);
}

/* ---- Nodes ---- */

OrtStatus *node_from_graph(const OrtNode *source, struct node *node) {
    const OrtOpAttr *attributes[2 * ATTRIBUTE_COUNT];
    size_t count;
    TRY(ort->Node_GetNumAttributes(source, &count));
    TRY(ort->Node_GetAttributes(source, attributes, 2 * (size_t)ATTRIBUTE_COUNT));
    for (size_t i = 0; i < count; i++) TRY(attribute_from_graph(attributes[i], node));

    const OrtValueInfo *inputs[MAX_INPUTS] = {0}, *outputs[MAX_OUTPUTS] = {0};
    TRY(ort->Node_GetInputs(source, inputs, MAX_INPUTS));
    TRY(ort->Node_GetOutputs(source, outputs, MAX_OUTPUTS));
    for (int i = 0; i < MAX_INPUTS; i++)
        if (inputs[i]) TRY(tensor_from_graph(inputs[i], &node->inputs[i]));
    for (int i = 0; i < MAX_OUTPUTS; i++) node->wanted[i] = outputs[i] != NULL;
    return NULL;
}

OrtStatus *node_from_kernel(const OrtKernelInfo *info, struct node *node) {
    for (int id = 0; id < ATTRIBUTE_COUNT; id++) attribute_from_kernel(info, id, &node->attributes[id]);
    size_t count;
    TRY(ort->KernelInfo_GetOutputCount(info, &count));
    for (size_t i = 0; i < count; i++) {
        size_t name_bytes = 0;
        TRY(ort->KernelInfo_GetOutputName(info, i, NULL, &name_bytes));
        node->wanted[i] = name_bytes > 1;
    }
    return NULL;
}
