#include "registry/hosts/onnxruntime/spelling.h"

#include "registry/hosts/onnxruntime/statement.h"
#include "registry/hosts/onnxruntime/translate.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* An operator that has changed since may mean something else. */
enum { LAST_OPSET = 25 };

const char quantized_model[] = "the nodes of a quantized model stay with the stock provider";

enum { ALL = 1 << 20 };

/* What a node makes of known operands. */
enum result { TENSOR, KNOWN, KNOWN_AND_ROUNDED, ALWAYS_KNOWN };

struct spelling {
    const char *type, *node;
    unsigned operands; /* The first inputs. */
    enum result result;
    const char *lists[4];                   /* The attributes that the next inputs become. */
    void (*adapt)(struct statement *s);     /* Optional: writes the attributes that ONNX spells differently. */
    const struct onnx_operator *translator; /* For a layer: it gives all the attributes. */
    int first_version;
};

static void require_default(struct statement *s, const char *name, int64_t value) {
    if (take_int(s, name, value) != value) object(s, REFUSE("%s is not %" PRId64, name, value));
}

/* ---- Attributes that differ ---- */

static const char *dtype_word(DLDataType dtype) {
    if (dtype.code == kDLBfloat) return "bf16";
    if (dtype.code == kDLInt) return dtype.bits == 64 ? "i64" : "i32";
    if (dtype.code == kDLFloat) return dtype.bits == 16 ? "f16" : "f32";
    return "bool";
}

static void adapt_cast(struct statement *s) {
    take_attribute(s, "to");
    take_attribute(s, "saturate"); /* This and the next are for 8-bit floats. */
    take_attribute(s, "round_mode");
    put(s, "dtype=%s", dtype_word(s->vertex->outputs[0]->tensor.dtype));
}

static void adapt_mod(struct statement *s) {
    require_default(s, "fmod", 0);
}

static void adapt_swish(struct statement *s) {
    const OrtOpAttr *attribute = take_attribute(s, "alpha");
    float alpha = 1;
    size_t bytes;
    if (attribute) object(s, ort->ReadOpAttr(attribute, ORT_OP_ATTR_FLOAT, &alpha, sizeof alpha, &bytes));
    if (alpha != 1) object(s, REFUSE("alpha is not 1"));
}

static void adapt_reshape(struct statement *s) {
    put(s, "copy_zeros=%d", !take_int(s, "allowzero", 0));
}

static void adapt_constant_of_shape(struct statement *s) {
    const OrtOpAttr *attribute = take_attribute(s, "value");
    OrtValue *value = NULL;
    struct tensor fill = {0};
    if (attribute) object(s, ort->OpAttr_GetTensorAttributeAsOrtValue(attribute, &value));
    if (value) object(s, tensor_from_value(value, &fill));
    put(s, "%.17g", fill.data ? tensor_element(&fill, 0) : 0);
    ort->ReleaseValue(value);
    put_list(s, "shape", 0);
}

/* Going backwards, ONNX Runtime reads the largest integer as "to the start", and ONNX as "no cells". */
static void adapt_slice(struct statement *s) {
    enum { ENDS = 2, STEPS = 4 };
    const struct value *ends = vertex_input(s->vertex, ENDS), *steps = vertex_input(s->vertex, STEPS);
    if (s->objection || !ends || !ends->is_constant || !steps || !steps->is_constant) return;
    for (int i = 0; i < tensor_elements(&ends->tensor) && i < tensor_elements(&steps->tensor); i++)
        if (tensor_element(&steps->tensor, i) < 0 && tensor_element(&ends->tensor, i) >= INT32_MAX)
            object(s, REFUSE("ONNX and ONNX Runtime differ on a backward slice that ends at the largest integer"));
}

static void adapt_split(struct statement *s) {
    require_default(s, "num_outputs", (int64_t)s->vertex->output_count);
    pass_attribute(s, "split", "sizes");
}

static void adapt_pad(struct statement *s) {
    const struct word mode = take_word(s, "mode", "constant");
    put(s, "mode=%s",
        strcmp(mode.text, "edge") == 0   ? "replicate"
        : strcmp(mode.text, "wrap") == 0 ? "circular"
                                         : mode.text);
}

static void adapt_depth_to_space(struct statement *s) {
    const struct word mode = take_word(s, "mode", "DCR");
    pass_attribute(s, "blocksize", "factor");
    put(s, "order=%s", strcmp(mode.text, "DCR") == 0 ? "dcr" : strcmp(mode.text, "CRD") == 0 ? "crd" : "other");
}

static void adapt_resize(struct statement *s) {
    enum { SCALES = 2, SIZES };
    put_list(s, "scales", SCALES);
    put_list(s, "sizes", SIZES);
    put(s, "coordinates=%s", take_word(s, "coordinate_transformation_mode", "half_pixel").text);
    put(s, "rounding=%s", take_word(s, "nearest_mode", "round_prefer_floor").text);
    require_default(s, "antialias", 0);
    if (strcmp(take_word(s, "keep_aspect_ratio_policy", "stretch").text, "stretch") != 0)
        object(s, REFUSE("keep_aspect_ratio_policy is not stretch"));
    /* These, like the input `roi`, matter only in modes that the plugin refuses. */
    take_attribute(s, "cubic_coeff_a");
    take_attribute(s, "exclude_outside");
    take_attribute(s, "extrapolation_value");
}

static void adapt_reduction(struct statement *s) {
    const struct value *axes = vertex_input(s->vertex, 1);
    if (axes && is_small(&axes->tensor) && tensor_elements(&axes->tensor) > 0)
        take_attribute(s, "noop_with_empty_axes");
    else require_default(s, "noop_with_empty_axes", 0);
}

static void adapt_global_pool(struct statement *s) {
    static const int64_t spatial_axes[TENON_MAX_RANK - 2] = {2, 3, 4, 5, 6, 7};
    const int ndim = s->vertex->inputs[0]->tensor.ndim;
    if (ndim < 3) object(s, REFUSE("its input is not known to have spatial axes"));
    put(s, "axes=");
    write_ints(s->text, ndim < 3 ? 0 : ndim - 2, spatial_axes);
}

static void adapt_batch_norm(struct statement *s) {
    take_attribute(s, "momentum");
    require_default(s, "spatial", 1);
    require_default(s, "training_mode", 0);
}

static void adapt_norm(struct statement *s) {
    require_default(s, "stash_type", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
    pass_attribute(s, "num_groups", "groups");
}

/* ---- The table ---- */

static const struct spelling spellings[] = {
    {"Conv", "conv", 3, .translator = &onnx_conv},
    {"ConvTranspose", "conv_transpose", 3, .translator = &onnx_conv_transpose},
    {"AveragePool", "avg_pool", 1, .translator = &onnx_average_pool},
    {"MaxPool", "max_pool", 1, .translator = &onnx_max_pool},
    {"MaxUnpool", "max_unpool", 2, .lists = {"output_size"}, .translator = &onnx_max_unpool},
    {"LSTM", "lstm", .translator = &onnx_lstm},

    {"Add", "add", ALL, .result = KNOWN_AND_ROUNDED},
    {"Sum", "add", ALL, .result = KNOWN_AND_ROUNDED},
    {"Sub", "sub", ALL, .result = KNOWN_AND_ROUNDED},
    {"Mul", "mul", ALL, .result = KNOWN_AND_ROUNDED},
    {"Div", "div", ALL, .result = KNOWN_AND_ROUNDED},
    {"Pow", "pow", ALL, .result = KNOWN_AND_ROUNDED},
    {"Sqrt", "sqrt", 1, .result = KNOWN_AND_ROUNDED},
    {"Min", "min", ALL, .result = KNOWN},
    {"Max", "max", ALL, .result = KNOWN},
    {"Neg", "neg", 1, .result = KNOWN},
    {"Abs", "abs", 1, .result = KNOWN},
    {"Floor", "floor", 1, .result = KNOWN},
    {"Ceil", "ceil", 1, .result = KNOWN},
    {"Mod", "mod", 2, KNOWN, .adapt = adapt_mod},
    {"Equal", "equal", 2, .result = KNOWN},
    {"Less", "less", 2, .result = KNOWN},
    {"Where", "where", 3, .result = KNOWN},
    {"Identity", "identity", 1, .result = KNOWN},
    {"Cast", "cast", 1, KNOWN, .adapt = adapt_cast},

    {"Reciprocal", "reciprocal", .operands = 1},
    {"Exp", "exp", .operands = 1},
    {"Sin", "sin", .operands = 1},
    {"Cos", "cos", .operands = 1},
    {"Erf", "erf", .operands = 1},
    {"Tanh", "tanh", .operands = 1},
    {"Sigmoid", "sigmoid", .operands = 1},
    {"Relu", "relu", .operands = 1},
    {"LeakyRelu", "leaky_relu", .operands = 1},
    {"PRelu", "prelu", 2, .first_version = 7},
    {"Elu", "elu", .operands = 1},
    {"Gelu", "gelu", .operands = 1},
    {"Swish", "silu", 1, .adapt = adapt_swish},
    {"HardSwish", "hard_swish", .operands = 1},
    {"HardSigmoid", "hard_sigmoid", .operands = 1},
    {"Clip", "clip", 1, .lists = {"min", "max"}},

    {"Shape", "shape", 1, .result = ALWAYS_KNOWN},
    {"Size", "size", 1, .result = ALWAYS_KNOWN},
    {"Reshape", "reshape", 1, KNOWN, {"shape"}, .adapt = adapt_reshape},
    {"Squeeze", "squeeze", 1, KNOWN, .lists = {"axes"}},
    {"Unsqueeze", "unsqueeze", 1, KNOWN, .lists = {"axes"}},
    {"Transpose", "transpose", 1, .result = KNOWN},
    {"Expand", "expand", 1, KNOWN, .lists = {"shape"}},
    {"ConstantOfShape", "expand", 0, KNOWN, .adapt = adapt_constant_of_shape},
    {"Slice", "slice", 1, KNOWN, {"starts", "ends", "axes", "steps"}, .adapt = adapt_slice},
    {"Gather", "gather", 2, .result = KNOWN},
    {"Split", "split", 1, KNOWN, {"sizes"}, .adapt = adapt_split},
    {"Concat", "concat", ALL, .result = KNOWN},
    {"Pad", "pad", 1, .lists = {"pads", "value", "axes"}, .adapt = adapt_pad},
    {"DepthToSpace", "pixel_shuffle", 1, .adapt = adapt_depth_to_space},
    {"Resize", "resize", 1, .adapt = adapt_resize, .first_version = 11},

    {"ReduceMean", "mean", 1, .lists = {"axes"}, .adapt = adapt_reduction},
    {"ReduceSum", "sum", 1, .lists = {"axes"}, .adapt = adapt_reduction},
    {"ReduceL2", "l2_norm", 1, .lists = {"axes"}, .adapt = adapt_reduction},
    {"GlobalAveragePool", "mean", 1, .adapt = adapt_global_pool},
    {"BatchNormalization", "batch_norm", 5, .adapt = adapt_batch_norm},
    {"InstanceNormalization", "instance_norm", .operands = 3},
    {"GroupNormalization", "group_norm", 3, .adapt = adapt_norm, .first_version = 21},
    {"LayerNormalization", "layer_norm", 3, .adapt = adapt_norm},
};

/* ---- Layers ---- */

/* The attributes are those that the node would get as a call of its own. */
static void put_translated(struct statement *s, const struct onnx_operator *translator) {
    struct node node = {0};
    struct request request;
    object(s, node_from_graph(s->vertex->node, &node));
    for (size_t i = 0; i < MAX_INPUTS && i < s->vertex->input_count; i++) {
        if (s->vertex->inputs[i]) node.inputs[i] = s->vertex->inputs[i]->tensor;
        node.inputs[i].data = NULL;
    }
    if (!s->objection) object(s, request_translate(translator, &node, &request));
    if (s->objection) return;
    if (request.awaits_sizes) object(s, REFUSE("its padding depends on sizes that are not known before a run"));
    for (const TenonAttr *attr = request.attrs; attr < request.attrs + request.call.attr_count; attr++) {
        if (attr->count == 0) continue;
        put(s, "%s=", attr->name);
        if (attr->type == TENON_ATTR_INTS) write_ints(s->text, attr->count, attr->values);
        else if (attr->type == TENON_ATTR_FLOATS) fprintf(s->text, "%.9g", *(const double *)attr->values);
        else write_word(s, attr->values);
    }
}

/* ONNX stacks the directions on each weight's first axis, holds both biases in B, and has Y's directions before its
 * batch. */
static void spell_lstm(struct statement *s) {
    enum { X, W, R, B, LENGTHS, INITIAL_H, INITIAL_C, PEEPHOLES };
    static const size_t weights[] = {W, R, B, PEEPHOLES};
    const struct vertex *vertex = s->vertex;
    const int id = vertex->id, directions = strcmp(take_word(s, "direction", "").text, "bidirectional") == 0 ? 2 : 1;
    require_default(s, "layout", 0);
    if (vertex_input(vertex, LENGTHS)) object(s, REFUSE("it has sequence_lens"));
    for (int d = 0; d < directions; d++) {
        for (size_t i = 0; i < sizeof weights / sizeof *weights; i++) {
            if (!vertex_input(vertex, weights[i])) continue;
            open_line(s, "t%d.%d.%zu = gather", id, d, weights[i]);
            put_tensor(s, weights[i]);
            put(s, "%d", d);
            close_line(s);
        }
        if (vertex_input(vertex, B))
            fprintf(s->text, "t%d.%d.ih, t%d.%d.hh = split(t%d.%d.%d)\n", id, d, id, d, id, d, B);
    }
    struct word results[MAX_OUTPUTS];
    for (size_t i = 0; i < MAX_OUTPUTS; i++)
        results[i] = name_of(i < vertex->output_count ? vertex->outputs[i] : NULL, AS_TENSOR);
    open_line(s, "t%d, %s, %s = lstm", id, results[1].text, results[2].text);
    put_tensor(s, X);
    put_tensor(s, INITIAL_H);
    put_tensor(s, INITIAL_C);
    put(s, "_, _");
    for (int d = 0; d < directions; d++) {
        put(s, "t%d.%d.%d, t%d.%d.%d", id, d, W, id, d, R);
        if (vertex_input(vertex, B)) put(s, "t%d.%d.ih, t%d.%d.hh, _", id, d, id, d);
        else put(s, "_, _, _");
        if (vertex_input(vertex, PEEPHOLES)) put(s, "t%d.%d.%d", id, d, PEEPHOLES);
        else put(s, "_");
    }
    put_translated(s, &onnx_lstm);
    close_line(s);
    if (vertex->outputs[0]) fprintf(s->text, "%s = transpose(t%d, perm=[0, 2, 1, 3])\n", results[0].text, id);
}

/* ---- Any node ---- */

static size_t operand_count(const struct vertex *vertex, const struct spelling *spelling) {
    return spelling->operands < vertex->input_count ? spelling->operands : vertex->input_count;
}

/* Floats that come of constants alone are better held as weights. */
static bool gives_known(const struct vertex *vertex, const struct spelling *spelling) {
    if (spelling->result == TENSOR || spelling->result == ALWAYS_KNOWN) return spelling->result == ALWAYS_KNOWN;
    const struct tensor *result = &vertex->outputs[0]->tensor;
    bool follows_from_shapes = !tensor_is_real(result);
    for (size_t i = 0; i < operand_count(vertex, spelling); i++) {
        const struct value *operand = vertex->inputs[i];
        if (!operand || !(operand->is_known || (operand->is_constant && is_small(&operand->tensor)))) return false;
        follows_from_shapes |= operand->is_known;
    }
    return follows_from_shapes && result->dtype.bits != 16;
}

static void spell_plainly(struct statement *s, const struct spelling *spelling) {
    const struct vertex *vertex = s->vertex;
    /* The plugin computes known values in f64, where ONNX rounds each result to its dtype. */
    const DLDataType dtype = vertex->outputs[0]->tensor.dtype;
    const bool rounds = s->is_known && spelling->result == KNOWN_AND_ROUNDED;
    if (rounds) open_line(s, "t%d = %s", vertex->id, spelling->node);
    else open_results(s, spelling->node);
    for (size_t i = 0; i < operand_count(vertex, spelling); i++) {
        if (spelling->translator) put_tensor(s, i);
        else put_operand(s, i);
    }
    for (size_t i = 0; i < sizeof spelling->lists / sizeof *spelling->lists && spelling->lists[i]; i++)
        put_list(s, spelling->lists[i], spelling->operands + i);
    if (spelling->adapt) spelling->adapt(s);
    if (spelling->translator) put_translated(s, spelling->translator);
    else pass_attributes(s);
    close_line(s);
    if (!rounds) return;
    open_results(s, "cast");
    put(s, "t%d, dtype=%s", vertex->id, dtype_word(dtype));
    close_line(s);
}

static OrtStatus *check_types(const struct vertex *vertex) {
    for (size_t i = 0; i < vertex->read_count + vertex->output_count; i++) {
        const struct value *value = vertex->inputs[i];
        if (!value) continue;
        if (value->is_quantized) return REFUSE("%s", quantized_model);
        if (!value->tensor.present || (tensor_is_real(&value->tensor) && value->tensor.dtype.bits == 64))
            return REFUSE("it has a tensor of f64, or of another type that a graph lacks");
        /* A graph has no output of this type, and one reader can be kept in the same region. */
        if (i >= vertex->read_count && value->tensor.dtype.code == kDLBool &&
            (value->is_output || value->reader_count != 1))
            return REFUSE("its result is a bool that leaves the graph or has several readers");
    }
    return NULL;
}

static OrtStatus *find_spelling(const struct vertex *vertex, const struct spelling **found) {
    for (*found = spellings; *found < spellings + sizeof spellings / sizeof *spellings; ++*found) {
        if (!vertex_is(vertex, (*found)->type)) continue;
        if (vertex->version < (*found)->first_version || vertex->version > LAST_OPSET)
            return REFUSE("its form of opset %d is not supported", vertex->version);
        if (vertex->output_count == 0 || (!vertex->outputs[0] && (*found)->translator != &onnx_lstm))
            return REFUSE("its first result is absent");
        return check_types(vertex);
    }
    return REFUSE("a graph has no such node");
}

OrtStatus *spell(struct vertex *vertex) {
    const struct spelling *spelling;
    TRY(find_spelling(vertex, &spelling));
    struct statement s = {.vertex = vertex, .is_known = gives_known(vertex, spelling)};
    TRY(ort->Node_GetAttributes(vertex->node, s.attributes, MAX_NODE_ATTRIBUTES));
    size_t length;
    s.text = open_memstream(&vertex->statement, &length);
    if (!s.text) return out_of_memory();
    if (spelling->translator == &onnx_lstm) spell_lstm(&s);
    else spell_plainly(&s, spelling);
    object(&s, close_text(s.text));
    if (!s.is_known && !spelling->translator && !tensor_is_real(&vertex->outputs[0]->tensor))
        object(&s, REFUSE("it computes integers that do not follow from shapes"));
    for (size_t i = 0; i < vertex->output_count; i++)
        if (vertex->outputs[i]) vertex->outputs[i]->is_known = s.is_known;
    return s.objection;
}
