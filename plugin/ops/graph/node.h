/* A graph in memory. Each statement of a program is lowered to a few primitive nodes, whose shapes are those of the
 * call. Equal nodes are made once, known values are computed on the spot, and decomposed forms are recognised as their
 * last node is made: the nodes that they replace just stay unused.
 *
 * A function here that returns a node returns NULL once the call has failed, and passes a NULL operand on. */
#ifndef TENON_GRAPH_NODE_H
#define TENON_GRAPH_NODE_H

#include "plugin/kernels/chain.h"
#include "plugin/ops/conv/engine.h"

enum { MAX_KNOWN = 256, MAX_RESULTS = 3, MAX_MAP_OPERANDS = 4 };
#define MAX_ELEMENTS ((int64_t)1 << 48)

enum node_kind {
    NODE_ARGUMENT,
    NODE_KNOWN,
    NODE_OPAQUE, /* only a shape, where some sizes are unknown and so nothing will run */
    NODE_MAP,    /* elementwise, with its operands broadcast to its shape */
    NODE_CONCAT,
    NODE_CONV,     /* operands: x, weight and perhaps bias */
    NODE_RESAMPLE, /* one axis of a resize or an average pool */
    /* Views of their operand. The first two are copies where its strides allow no view. */
    NODE_RESHAPE,
    NODE_AS_F32,
    NODE_TRANSPOSE,
    NODE_SLICE,
    NODE_EXPAND,
    /* These have no value of their own, but results. */
    NODE_MOMENTS,
    NODE_NESTED, /* another operator */
    NODE_RESULT
};

/* What a map may be besides an enum vector_op. */
enum {
    MAP_NORMALIZE = VECTOR_OPS, /* (a - b) * c + d */
    /* Of known values only */
    KNOWN_POW,
    KNOWN_FLOOR,
    KNOWN_CEIL,
    KNOWN_TRUNC,
    KNOWN_ROUND_F32,
    KNOWN_MOD,
    KNOWN_EQUAL,
    KNOWN_LESS,
    KNOWN_WHERE
};

enum { RESULT_MEAN, RESULT_VARIANCE, RESULT_SUM };

enum coordinates { ASYMMETRIC, HALF_PIXEL, PYTORCH_HALF_PIXEL, ALIGN_CORNERS };
enum resampling { NEAREST_FLOOR, NEAREST_CEIL, NEAREST_PREFER_FLOOR, NEAREST_PREFER_CEIL, LINEAR, AVERAGE };

struct resample {
    int64_t axis, method;                            /* enum resampling */
    int64_t coordinates, reciprocal;                 /* a resize: the output's index is divided by `scale`, or */
    double scale;                                    /* with `reciprocal` multiplied by it */
    int64_t kernel, stride, pad, pad_end, count_pad; /* a pool */
};

/* They are hashed as bytes, so they have no padding, or it stays zero. */
union parameters {
    int64_t index; /* of an argument or a result, or of the statement that a node belongs to alone */
    int64_t axis;
    int64_t by_pixel; /* NODE_AS_F32: channels must also be adjacent */
    struct {
        int64_t op;
        double alpha, beta;
    } map;
    int64_t order[TENON_MAX_RANK];
    struct {
        int64_t start[TENON_MAX_RANK], step[TENON_MAX_RANK];
    } slice;
    struct {
        int64_t axes;  /* a bit for each */
        int64_t group; /* this many successive cells of a result share their sums, and get the same value */
        double correction;
    } moments;
    struct resample resample;
    struct {
        struct geometry g;
        int64_t repeat[3]; /* x is read as if each cell were there this many times along each axis */
    } conv;
};

/* What a node is equal to, where it took several to say so. A later node may use that and skip them. */
struct origin {
    enum { ORIGIN_NONE, ORIGIN_PAD, ORIGIN_REPEAT, ORIGIN_INSTANCE_NORM, ORIGIN_SCALED } kind;
    struct node *x;
    enum padding_mode mode;
    int64_t before[3], after[3], repeat[3]; /* for the axes D, H and W */
    struct node *scale, *bias;
    double epsilon;
};

struct span {
    const char *text;
    int length;
};
#define SPAN(span) (int)min64((span).length, 64), (span).text /* for "%.*s" */

/* Where in the program, for messages and the log. */
struct place {
    int line;
    struct span result, name;
};

struct node {
    enum node_kind kind;
    enum dtype dtype; /* f32, or that of indices */
    int ndim, operand_count;
    int64_t shape[TENON_MAX_RANK];
    bool constant; /* it stays the same while the plan lives */
    bool by_pixel; /* it comes from a convolution, and so is best kept channels-last */
    union parameters is;

    uint64_t digest[2];     /* of all the above, the operands and the values: what it computes */
    struct node **operands; /* only a nested call has NULL among them */
    double *values;         /* NODE_KNOWN, in row-major order. NaN where the graph is symbolic: unknown. */
    const struct origin *origin;
    struct node *results[MAX_RESULTS];
    const struct nested *nested;
    struct place place;
    struct node *previous, *next, *same_bucket;
    int number; /* operands have lower ones */

    /* Set by fuse.c */
    int uses;
    struct node *consumer; /* one of them */
    struct node *producer; /* of a stored map: the convolution whose epilogue it is */
    struct fusion {
        struct node *root, *latest_conv; /* of its group; and the last that it follows through maps alone */
        int steps, streams;              /* of a root: its chain's maps, and its leaves of full size */
        bool shared, pinned;             /* several groups use it; it must be stored */
    } fusion;
    bool inlined; /* it is computed inside its consumers' steps, and never stored */
    bool summed;  /* a norm needs its sums over the pixels */

    /* Set by schedule.c for a node that is stored or a view */
    int output; /* 1 + the output that it is written to directly */
    struct view view;
    struct buffer *buffer; /* NULL: memory of the host's or of the call's, at view.data */
    int64_t offset;        /* bytes into the buffer */
    const struct tile_sums *sums;
    struct {
        const struct chain *chain;
        int block;
    } compiled; /* chain.c: the latest chain that holds it, and where */
};

struct graph {
    struct call *call;
    bool fuse;
    bool symbolic; /* some sizes are unknown */
    bool varying;  /* the present statement has read a known value that changes between calls */
    struct place place;
    struct node *first, *last, **buckets;
    int node_count, bucket_count;
    struct node **outputs;
    int output_count;
    char *free_memory;
    size_t free_bytes;
};

/* ---- node.c ---- */

/* Zeroed, until the call returns. */
void *graph_allocate(struct graph *g, size_t bytes);
#define NEW(g, type, count) ((type *)graph_allocate(g, sizeof(type) * (size_t)(count)))

/* Fails the call, and names the present statement. */
__attribute__((format(printf, 3, 4))) void graph_fail(struct graph *g, TenonStatus status, const char *format, ...);
#define REFUSE(g, ...) (graph_fail(g, TENON_INVALID, __VA_ARGS__), NULL)
#define DECLINE(g, ...) (graph_fail(g, TENON_UNSUPPORTED, __VA_ARGS__), NULL)

static inline bool graph_ok(const struct graph *g) {
    return g->call->status == TENON_OK;
}

/* Passes on the failure of another operator's call, with the node in place of that operator's name. */
bool nested_succeeded(struct graph *g, const struct call *call);

uint64_t hash_bytes(const void *data, size_t bytes, uint64_t seed);

/* A node with the shape and dtype of its first operand, to be filled in and then passed to node_add. */
struct node *node_draft(struct graph *g, enum node_kind kind, int count, struct node *const *operands);

/* Returns the draft, an equal node that exists, or the known value that it has. */
struct node *node_add(struct graph *g, struct node *draft);

struct node *node_known(struct graph *g, int ndim, const int64_t *shape, const double *values);
struct node *node_number(struct graph *g, double value);
struct node *node_opaque(struct graph *g, struct node *like, int ndim, const int64_t *shape);
struct node *node_result(struct graph *g, struct node *of, int index, enum dtype dtype, int ndim, const int64_t *shape);

/* TENON_UNKNOWN if a size is. */
int64_t shape_elements(int ndim, const int64_t *shape);

static inline int64_t node_elements(const struct node *node) {
    return shape_elements(node->ndim, node->shape);
}

bool same_shape(const struct node *a, const struct node *b);

static inline bool is_map(const struct node *node, int op) {
    return node && node->kind == NODE_MAP && node->is.map.op == op;
}

static inline bool is_view(const struct node *node) {
    return node->kind >= NODE_RESHAPE && node->kind <= NODE_EXPAND;
}

/* ---- strides.c ---- */

/* The view that a node of a viewing kind has of its operand's, and how many bytes further it starts. False if there is
 * none. */
bool view_through(const struct node *node, const struct view *of, struct view *view, int64_t *offset);
bool view_reshaped(const struct view *of, int ndim, const int64_t *shape, struct view *view);

/* The strides of a view when it is broadcast to `ndim` dimensions. */
void broadcast_strides(const struct view *view, int ndim, int64_t *strides);

/* Its axes, from the one along which cells lie closest. Those that it does not step along come last. */
void order_axes(const struct view *view, int order[TENON_MAX_RANK]);

/* ---- known.c ---- */

/* The values of a map, a concatenation or a view whose operands are known. */
void compute_known(const struct graph *g, const struct node *node, double *values);

/* ---- arithmetic.c ---- */

struct node *node_map(struct graph *g, int op, int count, struct node *const *operands, double alpha, double beta);
struct node *node_unary(struct graph *g, int op, struct node *x);
struct node *node_binary(struct graph *g, int op, struct node *a, struct node *b);

/* ---- layout.c ---- */

struct node *node_reshape(struct graph *g, struct node *x, int ndim, const int64_t *shape);
struct node *node_expand(struct graph *g, struct node *x, int ndim, const int64_t *shape);
struct node *node_slice(struct graph *g, struct node *x, int axis, int64_t start, int64_t step, int64_t count);
struct node *node_as_f32(struct graph *g, struct node *x, bool by_pixel);

/* Notes what a node is equal to, and returns it. */
struct node *with_origin(struct graph *g, struct node *node, struct origin origin);

/* ---- norms.c ---- */

/* The group norm that `x`, reshaped so, is; or NULL if it is none. */
struct node *as_group_norm(struct graph *g, const struct node *x, int ndim, const int64_t *shape);

#endif
