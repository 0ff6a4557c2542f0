/* Asking the plugin which nodes `graph` takes. */
#ifndef TENON_ONNXRUNTIME_ASK_H
#define TENON_ONNXRUNTIME_ASK_H

#include "registry/hosts/onnxruntime/program.h"

/* Gives each node a `statement` or an `objection`, and adds what the plugin infers to the shapes of its results. */
void ask_about_nodes(const TenonOperator *graph, struct model *model);

/* Whether a whole program is taken, as far as that can be told before a run. */
OrtStatus *ask_about_program(const TenonOperator *graph, const struct program *program);

#endif
