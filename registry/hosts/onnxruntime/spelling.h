/* ONNX's operators, spelled one to one as nodes of `graph`. */
#ifndef TENON_ONNXRUNTIME_SPELLING_H
#define TENON_ONNXRUNTIME_SPELLING_H

#include "registry/hosts/onnxruntime/model.h"

extern const char quantized_model[]; /* an objection */

/* Sets the vertex's `statement` and `forms`, and its outputs' `is_known`; or tells why it has no spelling. Whether the
 * plugin takes it is still to be asked. Numbers are written in the thread's locale. */
OrtStatus *spell(struct vertex *vertex);

#endif
