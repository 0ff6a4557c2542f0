/* From a graph's nodes to the steps that compute it, and the memory between them. */
#ifndef TENON_GRAPH_SCHEDULE_H
#define TENON_GRAPH_SCHEDULE_H

#include "plugin/ops/graph/node.h"

/* Memory that lives from step `first` to step `last`. */
struct buffer {
    enum arena {
        ARENA_WORKSPACE,
        ARENA_FOLDED,  /* a constant that later calls read from the plan */
        ARENA_FOLDING, /* one that only serves to compute those */
        ARENAS
    } arena;
    int first, last;
    int64_t bytes, offset;
    const struct node *node; /* whose value it is made for, or NULL for a step's own */
    char *data;              /* set for run */
    struct buffer *next, *same_last;
};

struct step {
    const char *name;
    const struct node *node;
    bool (*run)(struct call *call, struct step *step);
    void *work;  /* what `run` needs */
    bool folded; /* it runs once for a plan */
    int number;
    int64_t workers; /* worth waking */
    struct step *next;
};

struct schedule {
    struct graph *g;
    struct step *steps, *last_step;
    struct buffer *buffers, *last_buffer;
    int step_count;
    int64_t bytes[ARENAS], worker_bytes;
    bool reuse_weights;
};

/* ---- fuse.c ---- */

/* Counts the uses of each node, and decides which are inlined. */
void graph_fuse(struct graph *g);

/* ---- schedule.c. Functions that add to a schedule do nothing once the call has failed. ---- */

bool graph_schedule(struct schedule *s);

/* Starts a step with `work_bytes` of zeroed work. The functions below then speak of it. */
struct step *step_add(struct schedule *s, const char *name, struct node *node, size_t work_bytes,
                      bool (*run)(struct call *call, struct step *step));
void step_reads(struct schedule *s, const struct node *node);
struct buffer *step_scratch(struct schedule *s, int64_t bytes);

enum storing {
    STORE_ANYHOW,  /* the step writes any strides and dtype */
    STORE_BY_PIXEL /* it needs f32 with adjacent channels */
};

/* Gives a node that the step writes its view: the host's output, or a buffer. That is channels-last if the node
 * prefers it, or else has its axes in the order of `like`, which may be NULL. */
void step_writes(struct schedule *s, struct node *node, enum storing storing, const struct view *like);

/* The same for a view that the node has already been given. */
void step_writes_buffer(struct schedule *s, struct node *node);

/* ---- place.c ---- */

/* Sets the buffers' offsets so that those that live at once do not overlap, and the arenas' sizes. */
void place_buffers(struct schedule *s);

/* ---- chain.c ---- */

enum { MAX_CHAIN_STEPS = 40 };

/* A node as a function of stored tensors, its leaves. Block 0 is the destination. With no steps it is block 1. */
struct chain {
    int ndim, step_count, block_count;
    struct vector_step *steps;
    struct leaf {
        const struct view *view; /* NULL: the destination, or an intermediate */
        int64_t stride[TENON_MAX_RANK];
    } * leaves;
    const struct view *principal; /* the largest leaf */
};

/* The cells start + i * step along each axis. */
struct region {
    int64_t start[TENON_MAX_RANK], step[TENON_MAX_RANK];
};

/* The chain of an inlined node, of a map that the present step computes, or else one that copies. If `done` is not NULL
 * it is an inlined node whose value is already in `node`'s own view. */
const struct chain *chain_compile(struct schedule *s, struct node *node, struct node *done);

/* Computes the region into `to`, whose shape is its size, on the calling thread. */
void chain_run(const struct chain *chain, const struct region *region, const struct view *to);

/* ---- pass.c ---- */

/* A concatenation of chains, or just one. */
struct source {
    int axis, count;
    struct piece {
        const struct chain *chain;
        int64_t first, size;
    } * pieces;
};
struct source source_compile(struct schedule *s, struct node *node);

/* Steps that are one pass over a tensor: a map or a concatenation; a view that needs a copy; and an output. */
void schedule_pass(struct schedule *s, struct node *node);
void schedule_copy(struct schedule *s, struct node *node);
void schedule_output(struct schedule *s, struct node *node, int index);

/* ---- moments.c ---- */

/* The sums for each sample and channel of an image, gathered by the tiles of the convolution that writes it. */
struct tile_sums {
    int64_t tiles, tile_bytes;
    struct buffer *buffer; /* NULL if they are not gathered */
};

bool sums_over_pixels(const struct node *moments);
void tile_sums_schedule(struct schedule *s, struct node *image, int64_t tiles);
void tile_sums_clear(const struct tile_sums *sums);
void tile_sums_add(const struct tile_sums *sums, int64_t tile, const struct box *box, const struct stage *stage);

void schedule_moments(struct schedule *s, struct node *node);

/* ---- The layers: conv.c, resample.c and nested.c ---- */

/* `node` is a convolution, or a map that has one as its producer. */
void schedule_conv(struct schedule *s, struct node *node);
void schedule_resample(struct schedule *s, struct node *node);
void schedule_nested(struct schedule *s, struct node *node);

#endif
