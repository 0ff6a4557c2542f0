/* Writing one ONNX node in the text of docs/graph.md.
 *
 * A tensor is named v and its value's id, a known value n and its id, and what a node needs on the way t and the node's
 * id. The first objection is kept, and later calls are then harmless, so a writer need not check each one. */
#ifndef TENON_ONNXRUNTIME_STATEMENT_H
#define TENON_ONNXRUNTIME_STATEMENT_H

#include "registry/hosts/onnxruntime/model.h"

#include <stdio.h>

enum { MAX_KNOWN_ELEMENTS = 256, MAX_NODE_ATTRIBUTES = 16 };

struct statement {
    struct vertex *vertex;
    FILE *text;
    OrtStatus *objection;
    bool is_known; /* Its results are known values. */
    const char *separator;
    const OrtOpAttr *attributes[MAX_NODE_ATTRIBUTES]; /* NULL once taken */
};

struct word {
    char text[32];
};

/* Keeps the first objection, and frees later ones. NULL is none. */
void object(struct statement *s, OrtStatus *objection);

struct word name_of(const struct value *value, enum form form);
bool is_small(const struct tensor *tensor);

/* "[a, b, ...]", of the elements of a constant or of a list of integers. */
void write_elements(FILE *text, const struct tensor *tensor);
void write_ints(FILE *text, size_t count, const int64_t *values);

/* ---- The ONNX node's attributes. Taking one removes it from those that `pass_attributes` writes. ---- */

const OrtOpAttr *take_attribute(struct statement *s, const char *name);
int64_t take_int(struct statement *s, const char *name, int64_t fallback);
struct word take_word(struct statement *s, const char *name, const char *fallback);

/* Writes one, if the node has it, under another key. */
void pass_attribute(struct statement *s, const char *name, const char *key);

/* Writes the rest under their own names. The plugin refuses those that it does not know. */
void pass_attributes(struct statement *s);

/* ---- The parts of a line ---- */

/* "results = node(" with the ONNX node's results, or with some other text before the parenthesis. */
void open_results(struct statement *s, const char *node);
__attribute__((format(printf, 2, 3))) void open_line(struct statement *s, const char *format, ...);
void close_line(struct statement *s);

/* An operand or an attribute, as it is. */
__attribute__((format(printf, 2, 3))) void put(struct statement *s, const char *format, ...);

/* Adds a word from the model to what was put last. */
void write_word(struct statement *s, const char *word);

/* An input as an operand: `put_operand` writes a known value where it can. */
void put_operand(struct statement *s, size_t input);
void put_tensor(struct statement *s, size_t input);

/* An input as an attribute, unless it is absent. */
void put_list(struct statement *s, const char *key, size_t input);

#endif
