/* Python's buffer protocol, to and from DLPack. Before NumPy 2.1 its DLPack could not say whether an array may be
 * written to, so NumPy adopted every array as read-only and refused to lend those. */
#include "registry/python/core.h"

static const struct {
    const char *format; /* as in the struct module */
    DLDataType type;
} formats[] = {
    {"f", {kDLFloat, 32, 1}}, {"l", {kDLInt, 64, 1}},  {"q", {kDLInt, 64, 1}},      {"e", {kDLFloat, 16, 1}},
    {"d", {kDLFloat, 64, 1}}, {"b", {kDLInt, 8, 1}},   {"h", {kDLInt, 16, 1}},      {"i", {kDLInt, 32, 1}},
    {"B", {kDLUInt, 8, 1}},   {"H", {kDLUInt, 16, 1}}, {"I", {kDLUInt, 32, 1}},     {"L", {kDLUInt, 64, 1}},
    {"Q", {kDLUInt, 64, 1}},  {"?", {kDLBool, 8, 1}},  {"Zf", {kDLComplex, 64, 1}}, {"Zd", {kDLComplex, 128, 1}},
};

bool pep3118_describe(const Py_buffer *view, struct tensor *tensor) {
    const char *format = view->format + strspn(view->format, "@=");
    size_t known = 0;
    while (known < COUNT_OF(formats) && strcmp(formats[known].format, format) != 0) known++;
    if (known == COUNT_OF(formats) || formats[known].type.bits != 8 * view->itemsize || view->ndim > TENON_MAX_RANK)
        return false;
    for (int d = 0; d < view->ndim; d++) {
        if (view->strides[d] % view->itemsize != 0) return false;
        tensor->shape[d] = view->shape[d];
        tensor->strides[d] = view->strides[d] / view->itemsize;
    }
    tensor->dl = (DLTensor){view->buf, {kDLCPU, 0}, view->ndim, formats[known].type, tensor->shape, tensor->strides, 0};
    return true;
}

bool pep3118_export(const DLTensor *tensor, Py_ssize_t sizes[2 * TENON_MAX_RANK], Py_buffer *view) {
    size_t known = 0;
    while (known < COUNT_OF(formats) && !same_dtype(formats[known].type, tensor->dtype)) known++;
    if (known == COUNT_OF(formats)) return false;
    const Py_ssize_t item = tensor->dtype.bits / 8;
    *view = (Py_buffer){.buf = tensor->data,
                        .len = item,
                        .itemsize = item,
                        .ndim = tensor->ndim,
                        .format = (char *)formats[known].format,
                        .shape = sizes,
                        .strides = sizes + TENON_MAX_RANK};
    for (int d = 0; d < tensor->ndim; d++) {
        view->len *= view->shape[d] = tensor->shape[d];
        view->strides[d] = tensor->strides[d] * item;
    }
    return true;
}
