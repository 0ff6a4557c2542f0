/* Convolutions and pools, which share their attributes. Padding is placed as ONNX Runtime does. */
#include "registry/hosts/onnxruntime/translate.h"

#include <inttypes.h>
#include <string.h>

enum { X, W, B };
enum { INDICES = 1, UNPOOLED_SHAPE };
enum auto_pad { NOTSET, VALID, SAME_UPPER, SAME_LOWER, AUTO_PAD_COUNT };

/* The plugin refuses any larger attribute. With this bound, sizes here are exact in 128 bits. */
#define MAX_EXTENT ((int64_t)1 << 48)

struct windows {
    int rank;
    enum auto_pad auto_pad;
    const int64_t *in;
    int64_t kernel[3], stride[3], dilation[3], pad[3], pad_end[3];
};

static OrtStatus *read_list(const struct node *node, enum attribute_id id, int count, int64_t fallback, int64_t *to) {
    const int given = attribute_ints(node, id);
    if (given && given != count) return REFUSE("%s has %d values; it must have %d", attribute_name(id), given, count);
    for (int i = 0; i < count; i++) {
        to[i] = given ? node->attributes[id].ints[i] : fallback;
        if (to[i] > MAX_EXTENT || to[i] < -MAX_EXTENT)
            return REFUSE("%s holds %" PRId64 "; the limit is 2^48", attribute_name(id), to[i]);
    }
    return NULL;
}

static OrtStatus *read_auto_pad(const struct node *node, enum auto_pad *auto_pad) {
    static const char *const names[AUTO_PAD_COUNT] = {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"};
    const char *text = node->attributes[AUTO_PAD].text;
    for (*auto_pad = NOTSET; *auto_pad < AUTO_PAD_COUNT; ++*auto_pad)
        if (!*text || strcmp(text, names[*auto_pad]) == 0) return NULL;
    return REFUSE("auto_pad is '%s'; it must be NOTSET, VALID, SAME_UPPER or SAME_LOWER", text);
}

/* Also passes X. */
static OrtStatus *read_windows(const struct node *node, struct request *request, struct windows *w) {
    const int declared = attribute_ints(node, KERNEL_SHAPE);
    const struct tensor *ranked = &node->inputs[node->inputs[X].ndim == TENON_UNKNOWN ? W : X];
    w->rank = declared ? declared : ranked->ndim - 2;
    if (w->rank < 1 || w->rank > 3) return REFUSE("the node is not known to have 1 to 3 spatial axes");
    TRY(add_input(request, "X", &node->inputs[X], w->rank + 2));
    w->in = last_input(request)->shape + 2;
    int64_t pads[6] = {0};
    TRY(read_auto_pad(node, &w->auto_pad));
    TRY(read_list(node, KERNEL_SHAPE, w->rank, TENON_UNKNOWN, w->kernel));
    TRY(read_list(node, STRIDES, w->rank, 1, w->stride));
    TRY(read_list(node, DILATIONS, w->rank, 1, w->dilation));
    TRY(read_list(node, PADS, 2 * w->rank, 0, pads));
    if (w->auto_pad != NOTSET && attribute_ints(node, PADS)) return REFUSE("auto_pad and pads are both given");
    for (int a = 0; a < w->rank; a++) {
        w->pad[a] = pads[a];
        w->pad_end[a] = pads[w->rank + a];
    }
    return NULL;
}

static void share_padding(struct windows *w, int axis, __int128 total) {
    const int64_t cells = total < 0 ? 0 : total > MAX_EXTENT * 4 ? MAX_EXTENT * 4 : (int64_t)total;
    w->pad[axis] = w->auto_pad == SAME_UPPER ? cells / 2 : cells - cells / 2;
    w->pad_end[axis] = cells - w->pad[axis];
}

static void add_windows(struct request *request, const struct windows *w) {
    add_ints(request, "stride", w->rank, w->stride);
    add_ints(request, "padding", w->rank, w->pad);
    add_ints(request, "padding_end", w->rank, w->pad_end);
}

/* ---- Conv and ConvTranspose ---- */

static OrtStatus *read_convolution(const struct node *node, struct request *request, struct windows *w) {
    TRY(read_windows(node, request, w));
    TRY(add_input(request, "W", &node->inputs[W], w->rank + 2));
    const int64_t *taps = last_input(request)->shape + 2;
    for (int a = 0; a < w->rank; a++) {
        if (taps[a] == TENON_UNKNOWN) continue;
        if (w->kernel[a] != TENON_UNKNOWN && w->kernel[a] != taps[a])
            return REFUSE("kernel_shape holds %" PRId64 " where W has %" PRId64 "; they must be equal", w->kernel[a],
                          taps[a]);
        w->kernel[a] = taps[a];
    }
    add_ints(request, "dilation", w->rank, w->dilation);
    add_int(request, "groups", node->attributes[GROUP].ints[0]);
    return add_input(request, "B", &node->inputs[B], 1);
}

static OrtStatus *translate_conv(const struct node *node, struct request *request) {
    struct windows w = {0};
    TRY(read_convolution(node, request, &w));
    for (int a = 0; a < w.rank; a++)
        if (w.pad[a] < 0 || w.pad_end[a] < 0) return REFUSE("pads holds a negative number");
    if (w.auto_pad < SAME_UPPER) {
        add_windows(request, &w);
    } else {
        add_ints(request, "stride", w.rank, w.stride);
        add_text(request, "auto_pad", w.auto_pad == SAME_UPPER ? "same_upper" : "same_lower");
    }
    return NULL;
}

/* Crops an axis to `size`, or to stride x input under SAME. Only an explicit size may add cells, at the end.
 * Returns false if that takes sizes that are not known yet. */
static bool fit_output(struct windows *w, int axis, int64_t extra, const int64_t *size) {
    w->pad[axis] = w->pad_end[axis] = 0;
    if ((size && w->in[axis] == TENON_UNKNOWN) || w->kernel[axis] == TENON_UNKNOWN) return false;
    const __int128 in = size ? w->in[axis] : 1, kernel = w->kernel[axis];
    const __int128 full = (in - 1) * w->stride[axis] + (kernel - 1) * w->dilation[axis] + 1 + extra;
    share_padding(w, axis, full - (size ? *size : in * w->stride[axis]));
    if (size && full < *size) w->pad_end[axis] = (int64_t)(full - *size);
    return true;
}

static OrtStatus *translate_conv_transpose(const struct node *node, struct request *request) {
    struct windows w = {0};
    TRY(read_convolution(node, request, &w));
    const int sizes = attribute_ints(node, OUTPUT_SHAPE), skipped = sizes == w.rank + 2 ? 2 : 0;
    int64_t extra[3], size[5];
    TRY(read_list(node, OUTPUT_PADDING, w.rank, 0, extra));
    TRY(read_list(node, OUTPUT_SHAPE, w.rank + skipped, 0, size));
    for (int a = 0; a < w.rank && (sizes || w.auto_pad >= SAME_UPPER); a++)
        if (!fit_output(&w, a, extra[a], sizes ? &size[skipped + a] : NULL)) request->awaits_sizes = true;
    add_windows(request, &w);
    add_ints(request, "output_padding", w.rank, extra);
    return NULL;
}

/* The stock kernel's releases differ on the attributes that size the output. */
static bool sizes_its_output(const struct node *node) {
    const struct attribute *attributes = node->attributes;
    for (int a = 0; a < attribute_ints(node, OUTPUT_PADDING); a++)
        if (attributes[OUTPUT_PADDING].ints[a] >= (attributes[STRIDES].bytes ? attributes[STRIDES].ints[a] : 1))
            return true;
    return attributes[OUTPUT_SHAPE].bytes || strncmp(attributes[AUTO_PAD].text, "SAME", 4) == 0;
}

/* The stock kernel makes a product for each image and group, and then adds its cells up one at a time. */
static bool conv_transpose_is_tiny(const struct node *node) {
    const struct tensor *x = &node->inputs[X], *w = &node->inputs[W];
    if (tensor_elements(x) == 0 || tensor_elements(w) == 0) return false;
    const double channels = (double)x->shape[1], groups = (double)node->attributes[GROUP].ints[0];
    const double multiplies = tensor_elements(x) * tensor_elements(w) / channels,
                 cells = multiplies / channels * groups;
    const double nanoseconds = multiplies / 50 + cells / 3 + 200 * (double)x->shape[0] * groups;
    return nanoseconds < 4000;
}

/* ---- Pools ---- */

static void add_pool_windows(struct request *request, const struct windows *w) {
    add_windows(request, w);
    add_ints(request, "kernel", w->rank, w->kernel);
}

static OrtStatus *translate_pool(const struct node *node, struct request *request, struct windows *w) {
    TRY(read_windows(node, request, w));
    for (int a = 0; a < w->rank && w->auto_pad >= SAME_UPPER; a++) {
        if (w->dilation[a] != 1 || w->stride[a] < 1 || w->stride[a] > w->kernel[a])
            return REFUSE("ONNX and ONNX Runtime differ on SAME padding of windows that leave gaps");
        /* The last window starts at the last multiple of the stride. */
        if (w->in[a] > 0 || w->stride[a] == 1) share_padding(w, a, w->kernel[a] - 1 - (w->in[a] - 1) % w->stride[a]);
        else request->awaits_sizes = true;
    }
    add_pool_windows(request, w);
    add_int(request, "ceil_mode", node->attributes[CEIL_MODE].ints[0]);
    return NULL;
}

static OrtStatus *translate_average_pool(const struct node *node, struct request *request) {
    struct windows w = {0};
    TRY(translate_pool(node, request, &w));
    for (int a = 0; a < w.rank; a++)
        if (w.dilation[a] != 1) return REFUSE("dilations is not 1");
    add_int(request, "count_include_pad", node->attributes[COUNT_INCLUDE_PAD].ints[0]);
    return NULL;
}

static OrtStatus *translate_max_pool(const struct node *node, struct request *request) {
    if (node->attributes[STORAGE_ORDER].ints[0] && node->wanted[INDICES]) return REFUSE("storage_order is not 0");
    struct windows w = {0};
    TRY(translate_pool(node, request, &w));
    add_ints(request, "dilation", w.rank, w.dilation);
    add_text(request, "index_scope", "tensor");
    return NULL;
}

static OrtStatus *translate_max_unpool(const struct node *node, struct request *request) {
    struct windows w = {0};
    TRY(read_windows(node, request, &w));
    TRY(add_input(request, "I", &node->inputs[INDICES], w.rank + 2));
    add_pool_windows(request, &w);
    add_text(request, "index_scope", "tensor");
    const struct tensor *shape = &node->inputs[UNPOOLED_SHAPE];
    if (!shape->present || shape->ndim == TENON_UNKNOWN) return NULL;
    if (shape->ndim != 1 || (shape->shape[0] != TENON_UNKNOWN && shape->shape[0] != w.rank + 2))
        return REFUSE("output_shape must be a list of %d sizes, one for each dimension of X", w.rank + 2);
    if (shape->data) add_ints(request, "output_size", w.rank + 2, shape->data);
    return NULL;
}

const struct onnx_operator onnx_conv = {"", "Conv", .translate = translate_conv};
const struct onnx_operator onnx_average_pool = {"", "AveragePool", .translate = translate_average_pool};
const struct onnx_operator onnx_conv_transpose = {"",
                                                  "ConvTranspose",
                                                  22,
                                                  "conv_transpose",
                                                  1 << W,
                                                  translate_conv_transpose,
                                                  .is_tiny = conv_transpose_is_tiny,
                                                  .needs_tenon = sizes_its_output};
const struct onnx_operator onnx_max_pool = {"", "MaxPool", 22, "max_pool", 0, .translate = translate_max_pool};
const struct onnx_operator onnx_max_unpool = {"", "MaxUnpool", 22, "max_unpool", 0, .translate = translate_max_unpool};
