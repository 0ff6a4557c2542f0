/* The inner loops of pooling and unpooling, on some channels of one image. */
#ifndef TENON_KERNELS_POOL_H
#define TENON_KERNELS_POOL_H

#include "dlpack_bridge/view.h"
#include "plugin/kernels/isa.h"
#include "plugin/kernels/pool_axis.h"

#include <stdlib.h>

/* Channels that are evenly spaced in a tensor. Steps are in bytes. */
struct planes {
    char *data;
    int64_t channel, step[3];
};

static inline char *cell_at(const struct planes *planes, int64_t channel, int64_t d, int64_t h, int64_t w) {
    return planes->data + channel * planes->channel + d * planes->step[0] + h * planes->step[1] + w * planes->step[2];
}

struct pool_group {
    struct planes full, pooled, indices;
    int64_t channels;
    enum dtype dtype;
    int index_bytes;         /* 0 if there are no indices */
    int64_t base, base_step; /* cell i of channel c has the index base + c * base_step + i */
};

static inline struct pool_group one_channel(struct pool_group group, int64_t channel) {
    group.full.data += channel * group.full.channel;
    group.pooled.data += channel * group.pooled.channel;
    group.indices.data += channel * group.indices.channel;
    group.base += channel * group.base_step;
    group.channels = 1;
    return group;
}

/* ---- Windows ---- */

/* Part of a group's output. Rows count through the first two axes. */
struct pool_tile {
    struct pool_group group;
    struct pool_axis axes[3];
    struct span rows, columns;
    bool depth_is_batch; /* the first axis leads through images, so indices do not count it */
    bool count_padding;  /* these two as in struct pooling */
    int64_t divisor;
};

/* Average unpooling takes tiles of at most so many cells a row, and kernels on rows take windows that reach as far. */
enum { MAX_ROW_CELLS = 1024 };

typedef void (*pool_kernel)(const struct pool_tile *tile);

/* Each is named for what its vectors run along, which must be contiguous in every tensor. Only `channels` and `cells`
 * take f64, and all but `cells` count cells in 32 bits. */
struct max_pool_kernels {
    pool_kernel channels;
    pool_kernel rows;
    pool_kernel windows; /* for no dilation on the last axis */
    pool_kernel cells;   /* one at a time, for anything */
};
DECLARE_KERNELS(max_pool)

struct avg_unpool_kernels {
    pool_kernel channels, rows, cells;
};
DECLARE_KERNELS(avg_unpool)

/* ---- Indices ---- */

static inline int64_t index_at(const struct pool_group *group, int64_t channel, int64_t cell) {
    const void *at = group->indices.data + channel * group->indices.channel + cell * group->indices.step[2];
    return group->index_bytes == 8 ? *(const int64_t *)at : *(const int32_t *)at;
}

static inline bool has_channels_last(const struct pool_group *group) {
    return group->channels > 1 && llabs(group->full.channel) <= llabs(group->full.step[2]);
}

/* A pass over some pooled cells of a group whose planes are flat: step[2] leads through a whole
 * plane. It touches only the full cells from `low` up to `high`, and notes the indices that name others. */
struct sweep {
    int64_t low, high;
    int64_t zeroed;    /* scatter: the full cells from here on are yet to be zeroed */
    int64_t below_end; /* one past the last pooled cell whose index was below `low`, or 0 */
    bool above;
};

enum action { STORE, ADD, GATHER };

enum { MAX_SPREAD_TAPS = 16, MAX_TINY_VALUES = 128 };

/* Some images of at most MAX_TINY_VALUES pooled values each, of which `group` is all of the first. */
struct tiny_images {
    struct pool_group group;
    int64_t count, pooled_cells, full_cells;
    int64_t full_step, pooled_step, index_step; /* from one image to the next, in bytes */
};

struct indexed_kernels {
    /* Takes the pooled cells in order. A scatter keeps a front of zeros just ahead, so that the two meet in cache.
     * Those cells' values and indices are packed, with channels innermost if has_channels_last and else outermost. */
    void (*follow)(const struct pool_group *group, struct span cells, struct sweep *sweep, enum action action);
    /* Zeroes the rest of a scatter's cells. */
    void (*finish)(const struct pool_group *group, struct sweep *sweep);
    /* Scatters a tile of pooled cells by building whole vectors of full ones. Its windows have no gaps, overlap or
     * padding, and at most MAX_SPREAD_TAPS taps. Values are of 2 or 4 bytes, indices fit in 31 bits, and each tensor is
     * contiguous along channels or else along rows. Returns false if an index was outside its window. */
    bool (*spread)(const struct pool_tile *tile, bool along_channels, bool add);
    /* Does all of `follow` and `finish`, for images that would not repay their set-up. Returns false if an index was
     * outside its plane. */
    bool (*follow_tiny)(const struct tiny_images *images, enum action action);
};
DECLARE_KERNELS(indexed)

#endif
