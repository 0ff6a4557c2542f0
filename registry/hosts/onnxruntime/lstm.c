/* ONNX's LSTM and the tenon domain's ProjectedLSTM. Both stack their directions on each weight's first axis. */
#include "registry/hosts/onnxruntime/translate.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

enum { X, W, R, B, LENGTHS, INITIAL_H, INITIAL_C, PEEPHOLES };
enum { PROJECTION = LENGTHS }; /* ProjectedLSTM has no lengths, and its projection in their place. */
enum { Y, Y_H, Y_C };
enum { TENON_LENGTHS = 3 };

static const struct tensor absent;

static OrtStatus *add_sequence(struct request *request, const struct tensor *in, const struct tensor *lengths,
                               bool batch_first) {
    TRY(add_input(request, "X", &in[X], 3));
    for (int state = INITIAL_H; state <= INITIAL_C; state++) {
        TRY(add_input(request, state == INITIAL_H ? "initial_h" : "initial_c", &in[state], 3));
        if (batch_first && in[state].present) swap_axes(last_input(request), 1);
    }
    TRY(add_input(request, "sequence_lens", lengths, 1));
    return add_input(request, "batch_sizes", &absent, 1);
}

struct side {
    int direction, directions;
};

/* Passes one direction's share of a weight. */
static OrtStatus *add_share(struct request *request, const char *name, const struct tensor *tensor, int ndim,
                            struct side side) {
    TRY(add_input(request, name, tensor, ndim));
    DLTensor *view = last_input(request);
    if (!view) return NULL;
    if (view->shape[0] != TENON_UNKNOWN && view->shape[0] != side.directions)
        return REFUSE("%s holds %" PRId64 " directions; it must hold %d", name, view->shape[0], side.directions);
    view->byte_offset = side.direction * view->strides[0] * (view->dtype.bits / 8);
    view->ndim--, view->shape++, view->strides++;
    return NULL;
}

/* B holds a direction's input bias and then its recurrent one. */
static OrtStatus *add_bias(struct request *request, const struct tensor *bias, int half, struct side side) {
    TRY(add_share(request, "B", bias, 2, side));
    DLTensor *view = last_input(request);
    if (!view || view->shape[0] == TENON_UNKNOWN) return NULL;
    if (view->shape[0] % 2) return REFUSE("B has %" PRId64 " columns; it must have 8 x hidden_size", view->shape[0]);
    view->shape[0] /= 2;
    view->byte_offset += half * view->shape[0] * (view->dtype.bits / 8);
    return NULL;
}

static OrtStatus *add_cells(struct request *request, const struct tensor *in, const struct tensor *projection,
                            int directions) {
    for (struct side side = {0, directions}; side.direction < directions; side.direction++) {
        TRY(add_share(request, "W", &in[W], 3, side));
        TRY(add_share(request, "R", &in[R], 3, side));
        TRY(add_bias(request, &in[B], 0, side));
        TRY(add_bias(request, &in[B], 1, side));
        TRY(add_share(request, "Q", projection, 3, side));
        TRY(add_share(request, "P", &in[PEEPHOLES], 2, side));
    }
    return NULL;
}

static OrtStatus *check_activations(const struct attribute *activations) {
    int index = 0;
    for (size_t at = 0; at < activations->bytes; at += strlen(activations->text + at) + 1, index++)
        if (strcasecmp(activations->text + at, index % 3 ? "Tanh" : "Sigmoid") != 0)
            return REFUSE("activations holds %s; only Sigmoid, Tanh, Tanh is supported", activations->text + at);
    return NULL;
}

static OrtStatus *translate_lstm(const struct node *node, struct request *request) {
    const struct attribute *attributes = node->attributes;
    const struct tensor *in = node->inputs;
    TRY(check_activations(&attributes[ACTIVATIONS]));
    if (attributes[INPUT_FORGET].ints[0]) return REFUSE("input_forget is not supported");
    const int64_t hidden = attributes[HIDDEN_SIZE].ints[0], columns = in[R].ndim == 3 ? in[R].shape[2] : TENON_UNKNOWN;
    if (attributes[HIDDEN_SIZE].bytes && columns != TENON_UNKNOWN && columns != hidden)
        return REFUSE("hidden_size is %" PRId64 " but R has %" PRId64 " columns; they must be equal", hidden, columns);

    const bool batch_first = attributes[LAYOUT].ints[0];
    const char *direction = attributes[DIRECTION].text;
    add_text(request, "direction", direction);
    add_text(request, "gate_order", "iofg");
    add_int(request, "batch_first", batch_first);
    add_int(request, "split_directions", 1);
    request->real = attributes[CLIP].real;
    if (attributes[CLIP].bytes)
        request->attrs[request->call.attr_count++] = (TenonAttr){"clip", TENON_ATTR_FLOATS, 1, &request->real};
    request->swapped[Y] = batch_first ? 0 : 2;
    request->swapped[Y_H] = request->swapped[Y_C] = batch_first;
    TRY(add_sequence(request, in, &in[LENGTHS], batch_first));
    return add_cells(request, in, &absent, strcmp(direction, "bidirectional") == 0 ? 2 : 1);
}

/* In ONNX Runtime a sample of no steps ends in a state of zeros, where Tenon keeps the initial one. */
static void clear_empty_samples(const struct request *request) {
    const DLTensor *lengths = request->inputs[TENON_LENGTHS].tensor;
    for (int output = Y_H; lengths && output <= Y_C; output++) {
        const DLTensor *state = request->outputs[output].tensor;
        for (int64_t n = 0; state && n < state->shape[1]; n++) {
            const int item = state->dtype.bits / 8;
            for (int64_t d = 0; ((const int32_t *)lengths->data)[n] == 0 && d < state->shape[0]; d++)
                memset((char *)state->data + (d * state->strides[0] + n * state->strides[1]) * item, 0,
                       state->shape[2] * item);
        }
    }
}

static bool is_batch_first(const struct node *node) {
    return node->attributes[LAYOUT].ints[0];
}

static bool lstm_is_tiny(const struct node *node) {
    const struct tensor *in = node->inputs;
    const double samples = (double)in[X].shape[0] * (double)in[X].shape[1];
    return samples >= 1 && samples <= 16 && samples * (tensor_elements(&in[W]) + tensor_elements(&in[R])) < 140e3;
}

static OrtStatus *translate_projected(const struct node *node, struct request *request) {
    const struct tensor *in = node->inputs;
    const int directions = in[W].ndim == 3 && in[W].shape[0] == 2 ? 2 : 1;
    add_text(request, "direction", directions == 2 ? "bidirectional" : "forward");
    TRY(add_sequence(request, in, &absent, false));
    return add_cells(request, in, &in[PROJECTION], directions);
}

const struct onnx_operator onnx_lstm = {"",
                                        "LSTM",
                                        22,
                                        "lstm",
                                        1 << W | 1 << R | 1 << B | 1 << PEEPHOLES,
                                        translate_lstm,
                                        clear_empty_samples,
                                        lstm_is_tiny,
                                        is_batch_first};
const struct onnx_operator onnx_projected_lstm = {
    "tenon", "ProjectedLSTM", 1, "lstm", 1 << W | 1 << R | 1 << B | 1 << PROJECTION, .translate = translate_projected};
