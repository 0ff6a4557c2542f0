/* Statements joined into a program of `graph`, and calls of it. */
#ifndef TENON_ONNXRUNTIME_PROGRAM_H
#define TENON_ONNXRUNTIME_PROGRAM_H

#include "registry/hosts/onnxruntime/model.h"
#include "registry/hosts/onnxruntime/translate.h"

enum role { INPUT, WEIGHT, GIVEN, OUTPUT, ROLE_COUNT };

/* An ONNX value that enters or leaves a program. */
struct port {
    enum role role;
    size_t position; /* among those of its role; for GIVEN, of its first number */
    char *name;
    struct tensor tensor; /* as far as it is known before a run. A constant's data lasts as long as the model. */
    size_t index;         /* among the fused node's inputs or outputs, once that exists */
};

struct program {
    char *text;
    size_t length;
    struct port *ports; /* Outputs come last. */
    size_t port_count, counts[ROLE_COUNT];
    bool has_constant_weights; /* No run can replace any. */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `p` is declared here. */
#define EACH_PORT(program, p) for (struct port *p = (program)->ports; p < (program)->ports + (program)->port_count; p++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Fills in a zeroed program, which is to be freed even after a failure. Its outputs are the results that others read,
 * or with `all_results` every one. */
OrtStatus *program_write(struct program *program, struct vertex *const *members, size_t count, bool all_results);
void program_free(struct program *program);

/* A call and all that it points to, but for the program and the tensors' data. */
struct program_call {
    TenonCall call;
    TenonAttr attrs[3];
    int64_t fuse;
    struct slot *slots; /* one for each port */
    double *given;
    bool is_inferred; /* The outputs have the shapes that follow from what is bound. */
};

/* Opens a call with each port as it is known before a run, and with `rank` axes where not even those are. It is to be
 * closed even after a failure. */
OrtStatus *call_open(struct program_call *call, const struct program *program, int rank, bool fuse);
void call_close(struct program_call *call);

/* Puts a run's tensor in the place of a port that is no output. */
OrtStatus *call_bind(struct program_call *call, const struct program *program, const struct port *port,
                     const struct tensor *tensor);

#endif
