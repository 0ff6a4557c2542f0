#include "registry/hosts/onnxruntime/statement.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

void object(struct statement *s, OrtStatus *objection) {
    if (s->objection) ort->ReleaseStatus(objection);
    else s->objection = objection;
}

struct word name_of(const struct value *value, enum form form) {
    struct word name = {"_"};
    if (value) snprintf(name.text, sizeof name.text, "%c%d", form == AS_NUMBERS ? 'n' : 'v', value->id);
    return name;
}

bool is_small(const struct tensor *tensor) {
    return tensor_is_static(tensor) && tensor_elements(tensor) <= MAX_KNOWN_ELEMENTS;
}

/* 9 digits tell all f32 apart. */
static void write_real(FILE *text, double value) {
    fprintf(text, "%.9g", value);
}

void write_elements(FILE *text, const struct tensor *tensor) {
    fputc('[', text);
    for (int64_t i = 0; i < (int64_t)tensor_elements(tensor); i++) {
        if (i) fputs(", ", text);
        if (tensor_is_real(tensor)) write_real(text, tensor_element(tensor, i));
        else fprintf(text, "%.0f", tensor_element(tensor, i));
    }
    fputc(']', text);
}

void write_ints(FILE *text, size_t count, const int64_t *values) {
    fputc('[', text);
    for (size_t i = 0; i < count; i++) fprintf(text, "%s%" PRId64, i ? ", " : "", values[i]);
    fputc(']', text);
}

/* ---- Attributes ---- */

static const char *name_of_attribute(struct statement *s, const OrtOpAttr *attribute) {
    const char *name = "";
    object(s, ort->OpAttr_GetName(attribute, &name));
    return name;
}

const OrtOpAttr *take_attribute(struct statement *s, const char *name) {
    for (int i = 0; i < MAX_NODE_ATTRIBUTES; i++) {
        const OrtOpAttr *attribute = s->attributes[i];
        if (!attribute || strcmp(name_of_attribute(s, attribute), name) != 0) continue;
        s->attributes[i] = NULL;
        return attribute;
    }
    return NULL;
}

static size_t read_attribute(struct statement *s, const OrtOpAttr *attribute, OrtOpAttrType type, void *to,
                             size_t room) {
    size_t bytes = 0;
    if (succeeded(ort->ReadOpAttr(attribute, type, to, room, &bytes))) return bytes;
    object(s, REFUSE("the attribute %s is too long or of another type", name_of_attribute(s, attribute)));
    return 0;
}

/* A model's text must not be able to end a statement and start another. */
static void check_word(struct statement *s, const char *text) {
    for (const char *at = text; *at; at++)
        if (!isalnum((unsigned char)*at) && *at != '_') object(s, REFUSE("an attribute holds '%s'", text));
}

void write_word(struct statement *s, const char *word) {
    check_word(s, word);
    fputs(word, s->text);
}

static struct word read_word(struct statement *s, const OrtOpAttr *attribute) {
    struct word word = {""};
    read_attribute(s, attribute, ORT_OP_ATTR_STRING, word.text, sizeof word.text - 1);
    check_word(s, word.text);
    return word;
}

int64_t take_int(struct statement *s, const char *name, int64_t fallback) {
    const OrtOpAttr *attribute = take_attribute(s, name);
    if (attribute) read_attribute(s, attribute, ORT_OP_ATTR_INT, &fallback, sizeof fallback);
    return fallback;
}

struct word take_word(struct statement *s, const char *name, const char *fallback) {
    const OrtOpAttr *attribute = take_attribute(s, name);
    if (attribute) return read_word(s, attribute);
    struct word word = {""};
    strncat(word.text, fallback, sizeof word.text - 1);
    return word;
}

void pass_attribute(struct statement *s, const char *name, const char *key) {
    const OrtOpAttr *attribute = take_attribute(s, name);
    OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
    if (!attribute) return;
    object(s, ort->OpAttr_GetType(attribute, &type));
    check_word(s, key);
    put(s, "%s=", key);
    int64_t ints[MAX_KNOWN_ELEMENTS] = {0};
    float real = 0;
    switch (type) {
    case ORT_OP_ATTR_INT:
        read_attribute(s, attribute, type, ints, sizeof *ints);
        fprintf(s->text, "%" PRId64, ints[0]);
        break;
    case ORT_OP_ATTR_INTS:
        write_ints(s->text, read_attribute(s, attribute, type, ints, sizeof ints) / sizeof *ints, ints);
        break;
    case ORT_OP_ATTR_FLOAT:
        read_attribute(s, attribute, type, &real, sizeof real);
        write_real(s->text, real);
        break;
    case ORT_OP_ATTR_STRING: fputs(read_word(s, attribute).text, s->text); break;
    default: object(s, REFUSE("the attribute %s is not supported", name));
    }
}

void pass_attributes(struct statement *s) {
    for (int i = 0; i < MAX_NODE_ATTRIBUTES; i++) {
        const char *name = s->attributes[i] ? name_of_attribute(s, s->attributes[i]) : NULL;
        if (name) pass_attribute(s, name, name);
    }
}

/* ---- Lines ---- */

void open_results(struct statement *s, const char *node) {
    const struct vertex *vertex = s->vertex;
    size_t count = vertex->output_count;
    while (count > 1 && !vertex->outputs[count - 1]) count--;
    for (size_t i = 0; i < count; i++)
        fprintf(s->text, "%s%s", i ? ", " : "", name_of(vertex->outputs[i], s->is_known ? AS_NUMBERS : AS_TENSOR).text);
    open_line(s, " = %s", node);
}

void open_line(struct statement *s, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(s->text, format, arguments);
    va_end(arguments);
    fputc('(', s->text);
    s->separator = "";
}

void close_line(struct statement *s) {
    fputs(")\n", s->text);
}

void put(struct statement *s, const char *format, ...) {
    fputs(s->separator, s->text);
    s->separator = ", ";
    va_list arguments;
    va_start(arguments, format);
    vfprintf(s->text, format, arguments);
    va_end(arguments);
}

static struct word refer(struct statement *s, size_t input, enum form form) {
    const struct value *value = vertex_input(s->vertex, input);
    if (value) s->vertex->forms[input] = form;
    return name_of(value, form);
}

void put_tensor(struct statement *s, size_t input) {
    const struct value *value = vertex_input(s->vertex, input);
    put(s, "%s", refer(s, input, value && value->is_known ? AS_NUMBERS : AS_TENSOR).text);
}

void put_operand(struct statement *s, size_t input) {
    const struct value *value = vertex_input(s->vertex, input);
    const struct tensor *tensor = value ? &value->tensor : NULL;
    if (value && value->is_constant && is_small(tensor) &&
        (s->is_known || !tensor_is_real(tensor) || tensor_elements(tensor) == 1)) {
        put(s, "%s", refer(s, input, AS_NUMBERS).text);
        return;
    }
    if (value && !value->is_known && !tensor_is_real(tensor))
        object(s, REFUSE("it computes on integers that do not follow from shapes"));
    put_tensor(s, input);
}

void put_list(struct statement *s, const char *key, size_t input) {
    const struct value *value = vertex_input(s->vertex, input);
    if (!value) return;
    if (!is_small(&value->tensor)) {
        object(s, REFUSE("the length of %s is not known before a run", key));
    } else if (tensor_elements(&value->tensor) == 0 && strcmp(key, "shape") != 0) {
        return; /* ONNX's other spelling of an absent input */
    } else if (value->is_constant) {
        put(s, "%s=", key);
        write_elements(s->text, &value->tensor);
    } else if (!value->is_known && value->producer && value->producer->statement) {
        object(s, REFUSE("%s is computed from a tensor's contents", key));
    } else {
        put(s, "%s=%s", key, refer(s, input, AS_NUMBERS).text);
    }
}
