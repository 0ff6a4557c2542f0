/* A pooling call's tensors, cut into the groups of channels that the kernels take. */
#ifndef TENON_POOL_GROUPS_H
#define TENON_POOL_GROUPS_H

#include "plugin/kernels/pool.h"
#include "plugin/ops/pool/schema.h"

enum { TILE_BYTES = 1 << 17 };

enum { FULL, POOLED, INDICES, POOL_TENSORS };

struct groups {
    struct pooling pooling;            /* first, for the check */
    struct view tensors[POOL_TENSORS]; /* of 5 dimensions */
    int64_t width;                     /* channels in a group, and what is left in an image's last */
    int64_t per_image;
    bool depth_is_batch;
};

/* `indices` may be NULL. */
void groups_set_tensors(struct groups *groups, const struct view *full, const struct view *pooled,
                        const struct view *indices);

/* These make one image of the batch, so that a tile can hold many small ones. The first returns whether the strides
 * allow it. The second is for 1D and 2D pools, whose indices count within a plane. */
bool groups_fold_batch_into_channels(struct groups *groups);
void groups_fold_batch_into_depth(struct groups *groups);

/* At most `width` channels, and never across the end of any tensor's block. */
void groups_set_width(struct groups *groups, int64_t width);

/* Groups are numbered through the batch. */
struct pool_group group_at(const struct groups *groups, int64_t number);
struct pool_group group_of(const struct groups *groups, int64_t image, int64_t channel, int64_t channels);

/* The bytes of one channel of one image, in all of the tensors together. */
int64_t plane_bytes(const struct groups *groups);

/* A cut of every group's cells, the full or the pooled ones, into tiles. */
struct tiling {
    int64_t rows, columns;
    int64_t tile_rows, tile_columns, elements; /* the most in a tile */
    int64_t row_tiles, column_tiles, count;
};

/* The channels in a tile of `tensor`. A kernel that runs along them gets many, if that leaves enough tiles. */
int64_t tile_width(const struct groups *groups, int tensor, bool along_channels);

/* Sets the groups' width too. */
struct tiling cut_tiles(struct groups *groups, int tensor, int64_t width, int64_t most_columns);
struct pool_tile tile_at(const struct groups *groups, const struct tiling *tiling, int64_t number);

/* Along channels, or else along rows. An absent tensor is. */
static inline bool is_contiguous(const struct view *view, bool along_channels) {
    return !view->present || (along_channels ? view_channel_offset(view, 1) : view->stride[4]) == 1;
}

#endif
