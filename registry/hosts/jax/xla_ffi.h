/* The part of XLA's foreign function interface that the handler uses, so that building needs no jaxlib. XLA only ever
 * appends to these structs. Each starts with its size and a list of extensions, and is cut after the last field used.
 */
#ifndef TENON_JAX_XLA_FFI_H
#define TENON_JAX_XLA_FFI_H

#include <stddef.h>
#include <stdint.h>

enum { XLA_MAJOR = 0, XLA_MINOR = 3 }; /* as of jaxlib 0.10 */
enum { XLA_EXTENSION_METADATA = 1 };
enum { XLA_ATTR_ARRAY = 1, XLA_ATTR_STRING = 4 };
enum { XLA_S32 = 4, XLA_S64 = 5, XLA_F16 = 10, XLA_F32 = 11, XLA_F64 = 12, XLA_BF16 = 16 };
enum {
    XLA_INVALID_ARGUMENT = 3,
    XLA_RESOURCE_EXHAUSTED = 8,
    XLA_OUT_OF_RANGE = 11,
    XLA_UNIMPLEMENTED = 12,
    XLA_INTERNAL = 13
};

struct xla_error;
struct xla_context;

struct xla_extension {
    size_t size;
    int type;
    struct xla_extension *next;
};

struct xla_header {
    size_t size;
    struct xla_extension *extensions;
};

struct xla_version {
    struct xla_header header;
    int major, minor;
};

/* XLA's first call of a handler has this extension, and only asks for it to be filled in. */
struct xla_metadata_extension {
    struct xla_extension base;
    struct xla_metadata {
        size_t size;
        struct xla_version version;
        uint32_t traits;
    } * metadata;
};

/* ---- Arguments ---- */

struct xla_buffer {
    struct xla_header header;
    int dtype;
    void *data;
    int64_t rank;
    const int64_t *shape;
};

struct xla_buffers {
    struct xla_header header;
    int64_t count;
    const int *types;
    const struct xla_buffer *const *items;
};

struct xla_string {
    const char *text;
    size_t length;
};

struct xla_array {
    int dtype;
    size_t count;
    const void *data;
};

struct xla_attrs {
    struct xla_header header;
    int64_t count;
    const int *types;
    const struct xla_string *const *names;
    const void *const *values;
};

/* ---- XLA's functions. Each takes one struct. ---- */

struct xla_create_error {
    struct xla_header header;
    const char *message;
    int code;
};

struct xla_destroy_error {
    struct xla_header header;
    struct xla_error *error;
};

struct xla_schedule {
    struct xla_header header;
    struct xla_context *context;
    void (*task)(void *data);
    void *data;
};

struct xla_count_threads {
    struct xla_header header;
    struct xla_context *context;
    int64_t *threads;
};

/* A pointer to the arguments of the function `name`. */
#define XLA_ARGUMENTS(name, ...) (&(struct xla_##name){{sizeof(struct xla_##name), NULL}, __VA_ARGS__})

struct xla_api {
    struct xla_header header;
    struct xla_version version;
    const void *internal;
    struct xla_error *(*create_error)(struct xla_create_error *);
    void (*unused_1)(void);
    void (*destroy_error)(struct xla_destroy_error *);
    void (*unused_3_to_10[8])(void);
    struct xla_error *(*schedule)(struct xla_schedule *);
    struct xla_error *(*count_threads)(struct xla_count_threads *);
};

struct xla_frame {
    struct xla_header header;
    const struct xla_api *api;
    struct xla_context *context;
    int stage;
    struct xla_buffers inputs, outputs;
    struct xla_attrs attrs;
};

#endif
