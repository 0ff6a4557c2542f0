/* From a problem string to attributes and tensor metadata. */
#include "registry/cli/problem.h"
#include "registry/lib/schema.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SPACES " \t\n"
#define REFUSE(problem, ...) (problem_fail(problem, TENON_INVALID, __VA_ARGS__), false)

TenonStatus problem_fail(struct problem *problem, TenonStatus status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(problem->message, sizeof problem->message, format, values);
    va_end(values);
    return status;
}

static bool read_int(const char *text, int64_t *value) {
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return end != text && !*end && errno == 0;
}

static bool read_float(const char *text, double *value) {
    char *end;
    *value = strtod(text, &end);
    return end != text && !*end;
}

static bool read_attr(struct problem *problem, const TenonAttr *spec, char *text) {
    const size_t index = problem->call.attr_count;
    for (size_t i = 0; i < index; i++)
        if (problem->attrs[i].name == spec->name) return REFUSE(problem, "%s is given twice", spec->name);
    if (index == PROBLEM_MAX_ATTRS) return REFUSE(problem, "the limit is %d attributes", PROBLEM_MAX_ATTRS);
    TenonAttr *attr = &problem->attrs[problem->call.attr_count++];
    *attr = (TenonAttr){spec->name, spec->type, 0, &problem->values[index]};
    if (spec->type == TENON_ATTR_STRING) {
        if (strlen(text) > sizeof problem->values[index]) return REFUSE(problem, "%s is too long", spec->name);
        attr->count = (uint32_t)strlen(text);
        memcpy(problem->values[index].text, text, attr->count);
        return true;
    }
    const bool whole = spec->type == TENON_ATTR_INTS;
    for (char *rest = *text ? text : NULL, *item; (item = strsep(&rest, ",")); attr->count++) {
        if (attr->count == PROBLEM_MAX_VALUES)
            return REFUSE(problem, "%s has over %d values, which is the limit", spec->name, PROBLEM_MAX_VALUES);
        if (whole ? !read_int(item, &problem->values[index].ints[attr->count])
                  : !read_float(item, &problem->values[index].floats[attr->count]))
            return REFUSE(problem, "%s holds '%s'; it must hold %s separated by commas", spec->name, item,
                          whole ? "integers" : "numbers");
    }
    return true;
}

static bool read_shape(struct problem *problem, struct problem_tensor *tensor, char *text) {
    struct view *view = &tensor->view;
    for (char *rest = *text ? text : NULL, *size; (size = strsep(&rest, "x")); view->ndim++) {
        if (view->ndim == TENON_MAX_RANK)
            return REFUSE(problem, "%s has over %d dimensions, which is the limit", tensor->name, TENON_MAX_RANK);
        if (!read_int(size, &view->shape[view->ndim]) || view->shape[view->ndim] < 0)
            return REFUSE(problem, "%s has the size '%s'; a shape is like 2x8x5x6", tensor->name, size);
    }
    return true;
}

static void set_dtype(struct view *view, enum dtype dtype) {
    view->dtype = dtype;
    view->dl_dtype = dtype_to_dlpack(dtype);
    view->item = dtype_bytes(dtype);
}

static bool read_range(struct problem *problem, struct problem_tensor *tensor, char *text) {
    char *dots = strstr(text, "..");
    if (!dots)
        return REFUSE(problem, "%s has the option '%s'; it must be a dtype, cf, cl, c8, c16, const, add or LO..HI",
                      tensor->name, text);
    *dots = '\0';
    if (read_float(text, &tensor->low) && read_float(dots + 2, &tensor->high) && tensor->low <= tensor->high &&
        isfinite(tensor->high - tensor->low))
        return true;
    return REFUSE(problem, "%s has the range '%s..%s'; it must be two finite numbers in order", tensor->name, text,
                  dots + 2);
}

static bool read_option(struct problem *problem, int index, char *text) {
    struct problem_tensor *tensor = problem->tensors[index];
    enum dtype dtype = 0;
    while (dtype < DTYPE_OTHER && strcmp(text, dtype_name(dtype)) != 0) dtype++;
    if (dtype < DTYPE_OTHER) set_dtype(&tensor->view, dtype);
    else if (strcmp(text, "cf") == 0) tensor->order = ORDER_CHANNELS_FIRST;
    else if (strcmp(text, "cl") == 0) tensor->order = ORDER_CHANNELS_LAST;
    else if (strcmp(text, "c8") == 0) tensor->view.block = 8;
    else if (strcmp(text, "c16") == 0) tensor->view.block = 16;
    else if (strcmp(text, "const") == 0) problem->args[index].flags |= TENON_ARG_CONSTANT;
    else if (strcmp(text, "add") == 0) problem->args[index].flags |= TENON_ARG_ADD_TO;
    else if (*text) return read_range(problem, tensor, text);
    return true;
}

static bool add_tensor(struct problem *problem, int index, const char *name) {
    if (problem->tensors[index]) return REFUSE(problem, "%s is given twice", name);
    struct problem_tensor *tensor = problem->tensors[index] = malloc(sizeof *tensor);
    if (!tensor) return REFUSE(problem, "cannot allocate the record of %s", name);
    *tensor = (struct problem_tensor){.view = {.present = true, .block = 1}, .low = -1, .high = 1};
    snprintf(tensor->name, sizeof tensor->name, "%s", name);
    const TenonOperator *op = problem->op;
    tensor->spec = is_output_index(index) ? schema_spec(op->outputs, op->output_count, index - PROBLEM_MAX_ARGS)
                                          : schema_spec(op->inputs, op->input_count, index);
    if (!is_output_index(index)) set_dtype(&tensor->view, DTYPE_F32);
    size_t *count = is_output_index(index) ? &problem->call.output_count : &problem->call.input_count;
    if (*count <= (size_t)index % PROBLEM_MAX_ARGS) *count = index % PROBLEM_MAX_ARGS + 1;
    return true;
}

static bool read_tensor(struct problem *problem, int index, const char *name, char *text) {
    if (!add_tensor(problem, index, name)) return false;
    char *shape = strsep(&text, ":");
    if (is_output_index(index) && *shape) return REFUSE(problem, "%s is an output; its shape is inferred", name);
    if (!read_shape(problem, problem->tensors[index], shape)) return false;
    while (text)
        if (!read_option(problem, index, strsep(&text, ":"))) return false;
    return true;
}

/* The position of `name` or `name[group]` among the arguments, or -1. */
static int find_arg(const TenonArgSpec *specs, size_t count, const char *name) {
    const size_t length = strcspn(name, "[");
    char *end = NULL;
    const long group = name[length] ? strtol(name + length + 1, &end, 10) : 0;
    if (end && (end == name + length + 1 || strcmp(end, "]") != 0 || group < 0 || group >= PROBLEM_MAX_ARGS)) return -1;
    const size_t repeated = count - schema_fixed_count(specs, count);
    for (size_t i = 0; i < count; i++) {
        if (strncmp(specs[i].name, name, length) != 0 || specs[i].name[length]) continue;
        if (group > 0 && !(specs[i].flags & TENON_SPEC_REPEATED)) break;
        return i + group * repeated < PROBLEM_MAX_ARGS ? (int)(i + group * repeated) : -1;
    }
    return -1;
}

static bool read_word(struct problem *problem, char *value) {
    const TenonOperator *op = problem->op;
    const char *name = strsep(&value, "=");
    if (!value) return REFUSE(problem, "'%s' has no value; it must be name=value", name);
    int index = find_arg(op->inputs, op->input_count, name);
    if (index >= 0) return read_tensor(problem, index, name, value);
    index = find_arg(op->outputs, op->output_count, name);
    if (index >= 0) return read_tensor(problem, PROBLEM_MAX_ARGS + index, name, value);
    for (size_t i = 0; i < op->attr_count; i++)
        if (strcmp(op->attrs[i].value.name, name) == 0) return read_attr(problem, &op->attrs[i].value, value);
    return REFUSE(problem, "%s has no argument or attribute '%s'; `tenon list` shows those that it has", op->name,
                  name);
}

static bool read_words(struct problem *problem, const TenonPlugin *plugin, char *text) {
    char *rest;
    const char *name = strtok_r(text, SPACES, &rest);
    if (!name) return REFUSE(problem, "the problem is empty; it must start with an operator's name");
    for (size_t i = 0; i < plugin->operator_count && !problem->op; i++)
        if (strcmp(plugin->operators[i]->name, name) == 0) problem->op = plugin->operators[i];
    if (!problem->op) return REFUSE(problem, "%s has no operator '%s'", plugin->name, name);
    for (char *word; (word = strtok_r(NULL, SPACES, &rest));)
        if (!read_word(problem, word)) return false;
    for (size_t i = 0; i < problem->op->output_count && i < PROBLEM_MAX_ARGS; i++) {
        const TenonArgSpec *spec = &problem->op->outputs[i];
        const int index = PROBLEM_MAX_ARGS + (int)i;
        if (!(spec->flags & TENON_SPEC_OPTIONAL) && !problem->tensors[index] && !add_tensor(problem, index, spec->name))
            return false;
    }
    return true;
}

TenonStatus problem_parse(struct problem *problem, const TenonPlugin *plugin, const char *text) {
    memset(problem, 0, sizeof *problem);
    problem->call = (TenonCall){.size = TENON_CALL_SIZE,
                                .inputs = problem->args,
                                .outputs = problem->args + PROBLEM_MAX_ARGS,
                                .attrs = problem->attrs};
    problem->context = (TenonContext){
        .size = TENON_CONTEXT_SIZE, .message = problem->message, .message_bytes = sizeof problem->message};
    char *copy = strdup(text);
    if (!copy) return problem_fail(problem, TENON_NO_MEMORY, "cannot allocate a copy of the problem");
    const bool read = read_words(problem, plugin, copy);
    free(copy);
    return read ? TENON_OK : TENON_INVALID;
}
