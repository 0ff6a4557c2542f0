#include "registry/hosts/onnxruntime/program.h"

#include "registry/hosts/onnxruntime/statement.h"

#include <stdlib.h>
#include <string.h>

/* ---- The text ---- */

static OrtStatus *add_port(struct program *program, enum role role, const struct value *value) {
    struct port *port = &program->ports[program->port_count++];
    *port = (struct port){role, program->counts[role], strdup(value->name), .tensor = value->tensor};
    program->counts[role] += role == GIVEN ? (size_t)tensor_elements(&value->tensor) : 1;
    return port->name ? NULL : out_of_memory();
}

/* Writes the statement that brings in a value from outside. */
static OrtStatus *write_source(struct program *program, FILE *text, const struct value *value, enum form form) {
    fprintf(text, "%s = ", name_of(value, form).text);
    if (form == AS_TENSOR) {
        const bool is_weight = value->is_constant || (value->is_overridable && tensor_is_real(&value->tensor));
        const enum role role = is_weight ? WEIGHT : INPUT;
        if (is_weight && !value->is_constant) program->has_constant_weights = false;
        fprintf(text, "%s(%zu)\n", is_weight ? "weight" : "input", program->counts[role]);
        return add_port(program, role, value);
    }
    if (value->is_constant) {
        fputs("constant(values=", text);
        write_elements(text, &value->tensor);
    } else {
        fprintf(text, "given(%zu", program->counts[GIVEN]);
    }
    fputs(", shape=", text);
    write_ints(text, value->tensor.ndim, value->tensor.shape);
    fputs(")\n", text);
    return value->is_constant ? NULL : add_port(program, GIVEN, value);
}

static enum form form_of_result(const struct value *value) {
    return value->is_known ? AS_NUMBERS : AS_TENSOR;
}

static OrtStatus *write_member(struct program *program, FILE *text, const struct vertex *member) {
    for (size_t i = 0; i < member->input_count; i++) {
        struct value *value = member->inputs[i];
        if (!value) continue;
        value->reads++;
        if (member->forms[i] == UNUSED || value->is_defined[member->forms[i]]) continue;
        value->is_defined[member->forms[i]] = true;
        TRY(write_source(program, text, value, member->forms[i]));
    }
    fputs(member->statement, text);
    for (size_t i = 0; i < member->output_count; i++)
        if (member->outputs[i]) member->outputs[i]->is_defined[form_of_result(member->outputs[i])] = true;
    return NULL;
}

static OrtStatus *write_text(struct program *program, FILE *text, struct vertex *const *members, size_t count,
                             bool all_results) {
    for (size_t m = 0; m < count; m++) TRY(write_member(program, text, members[m]));
    fputs("output(", text);
    for (size_t m = 0; m < count; m++) {
        for (size_t i = 0; i < members[m]->output_count; i++) {
            const struct value *value = members[m]->outputs[i];
            if (!value || !(all_results || value->is_output || value->reads < value->reader_count)) continue;
            fprintf(text, "%s%s", program->counts[OUTPUT] ? ", " : "", name_of(value, form_of_result(value)).text);
            TRY(add_port(program, OUTPUT, value));
        }
    }
    fputs(")", text);
    return NULL;
}

OrtStatus *program_write(struct program *program, struct vertex *const *members, size_t count, bool all_results) {
    size_t most_ports = 0;
    for (size_t m = 0; m < count; m++) {
        const size_t ends = members[m]->read_count + members[m]->output_count;
        most_ports += ends;
        for (size_t i = 0; i < ends; i++) {
            struct value *value = members[m]->inputs[i];
            if (value) value->reads = value->is_defined[AS_TENSOR] = value->is_defined[AS_NUMBERS] = 0;
        }
    }
    TRY(ALLOCATE(program->ports, most_ports));
    program->has_constant_weights = true;
    FILE *text = open_memstream(&program->text, &program->length);
    if (!text) return out_of_memory();
    OrtStatus *status = write_text(program, text, members, count, all_results), *closed = close_text(text);
    if (status) ort->ReleaseStatus(closed);
    return status ? status : closed;
}

void program_free(struct program *program) {
    EACH_PORT (program, port) free(port->name);
    free(program->ports);
    free(program->text);
}

/* ---- Calls ---- */

static void describe(DLTensor *view, const struct tensor *tensor, int rank) {
    const bool ranked = tensor->ndim != TENON_UNKNOWN;
    view->data = (void *)tensor->data;
    view->dtype = tensor->dtype;
    view->ndim = ranked ? tensor->ndim : rank;
    for (int d = 0; d < view->ndim; d++) view->shape[d] = ranked ? tensor->shape[d] : TENON_UNKNOWN;
    set_dense_strides(view);
}

OrtStatus *call_open(struct program_call *call, const struct program *program, int rank, bool fuse) {
    static float unread;
    static DLTensor no_input = {&unread, {kDLCPU, 0}, .dtype = {kDLFloat, 32, 1}}; /* The first must be present. */
    const size_t *counts = program->counts;
    const size_t pairs = counts[INPUT] > counts[WEIGHT] ? counts[INPUT] : counts[WEIGHT];
    const size_t input_count = pairs ? 2 * pairs : 1;
    *call = (struct program_call){.fuse = fuse};
    TenonArg *args;
    TRY(ALLOCATE(args, input_count + counts[OUTPUT]));
    call->call = (TenonCall){TENON_CALL_SIZE, args, input_count, args + input_count, counts[OUTPUT], call->attrs, 2};
    TRY(ALLOCATE(call->slots, program->port_count));
    TRY(ALLOCATE(call->given, counts[GIVEN]));
    call->attrs[0] = (TenonAttr){"program", TENON_ATTR_STRING, program->length, program->text};
    call->attrs[1] = (TenonAttr){"fuse", TENON_ATTR_INTS, 1, &call->fuse};
    call->attrs[2] = (TenonAttr){"given", TENON_ATTR_FLOATS, counts[GIVEN], call->given};
    args[0].tensor = &no_input;
    EACH_PORT (program, port) {
        if (port->role == GIVEN) continue;
        DLTensor *view = open_slot(&call->slots[port - program->ports]);
        if (port->role == OUTPUT) {
            if (port->tensor.dtype.code != kDLBool) view->dtype = port->tensor.dtype;
            call->call.outputs[port->position].tensor = view;
        } else {
            describe(view, &port->tensor, rank);
            const uint32_t flags = port->role == WEIGHT && program->has_constant_weights ? TENON_ARG_CONSTANT : 0;
            args[2 * port->position + (port->role == WEIGHT)] = (TenonArg){view, .flags = flags};
        }
    }
    return NULL;
}

void call_close(struct program_call *call) {
    free((void *)call->call.inputs);
    free(call->slots);
    free(call->given);
}

OrtStatus *call_bind(struct program_call *call, const struct program *program, const struct port *port,
                     const struct tensor *tensor) {
    if (port->role != GIVEN) {
        DLTensor *view = &call->slots[port - program->ports].tensor;
        if (view->ndim != tensor->ndim || memcmp(view->shape, tensor->shape, tensor->ndim * sizeof(int64_t)) != 0)
            call->is_inferred = false;
        describe(view, tensor, 0);
        return NULL;
    }
    const double count = tensor_elements(&port->tensor);
    if (tensor_elements(tensor) != count)
        return REFUSE("%s has %.0f elements, but the model says %.0f", port->name, tensor_elements(tensor), count);
    double *given = call->given + port->position;
    for (int64_t i = 0; i < (int64_t)count; i++) {
        if (given[i] != tensor_element(tensor, i)) call->is_inferred = false;
        given[i] = tensor_element(tensor, i);
    }
    call->call.attr_count = 3;
    return NULL;
}
