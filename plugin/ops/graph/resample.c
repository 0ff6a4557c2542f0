/* Resizing and average pooling. Both are separable: along each axis in turn, a cell is a weighted sum of a few that
 * follow each other. */
#include "plugin/ops/graph/schedule.h"
#include "plugin/ops/graph/statement.h"
#include "plugin/tile/copy.h"

#include <math.h>
#include <string.h>

/* ---- Which cells ---- */

/* In f32 and in the hosts' order of operations, since a nearest cell can turn on the last bit. */
static float source_position(const struct resample *r, int64_t cell, int64_t in, int64_t out) {
    if (out == 1 && r->coordinates >= PYTORCH_HALF_PIXEL) return 0;
    if (r->coordinates == ALIGN_CORNERS)
        return r->reciprocal ? (float)cell * ((float)(in - 1) / (float)(out - 1))
                             : (float)cell * (float)(in - 1) / (float)(out - 1);
    const float half = r->coordinates == ASYMMETRIC ? 0 : 0.5F, centre = (float)cell + half;
    return (r->reciprocal ? centre * (float)r->scale : centre / (float)r->scale) - half;
}

/* Sets the count and the weights, and returns the first cell. */
static inline int64_t find_taps(const struct resample *r, int64_t cell, int64_t in, int64_t out, struct taps *taps) {
    if (r->method == AVERAGE) {
        const int64_t start = cell * r->stride - r->pad, end = min64(start + r->kernel, in + r->pad_end);
        taps->count = min64(end, in) - max64(start, 0);
        taps->first = taps->rest = 1;
        taps->divisor = (float)(r->count_pad ? end - start : taps->count);
        return max64(start, 0);
    }
    float position = source_position(r, cell, in, out);
    position = position > 0 ? position : 0;
    position = position < (float)(in - 1) ? position : (float)(in - 1);
    int64_t first = (int64_t)position;
    const float fraction = position - (float)first;
    if (r->method == NEAREST_CEIL) first += fraction > 0;
    if (r->method == NEAREST_PREFER_FLOOR) first += fraction > 0.5F;
    if (r->method == NEAREST_PREFER_CEIL) first += fraction >= 0.5F;
    taps->count = r->method == LINEAR && first < in - 1 ? 2 : 1;
    taps->first = taps->count == 2 ? 1 - fraction : 1;
    taps->rest = fraction;
    taps->divisor = 1;
    return min64(first, in - 1);
}

/* ---- Lowering ---- */

static struct node *resample(struct graph *g, struct node *x, struct resample how, int64_t size) {
    const int axis = (int)how.axis;
    int64_t shape[TENON_MAX_RANK];
    memcpy(shape, x->shape, sizeof shape);
    shape[axis] = size;
    if (g->symbolic) return node_opaque(g, x, x->ndim, shape);
    if (shape_elements(x->ndim, shape) == 0) return node_expand(g, node_number(g, 0), x->ndim, shape);
    if (x->shape[axis] == 0) return REFUSE(g, "x has no cells on axis %d; it needs one", axis);
    if (axis < DIM_D) {
        const int64_t image[] = {axis ? shape[0] : 1, 1, x->shape[axis],
                                 shape_elements(x->ndim - axis - 1, shape + axis + 1)};
        struct node *rows = node_reshape(g, x, 4, image);
        how.axis = 2;
        return rows ? node_reshape(g, resample(g, rows, how, size), x->ndim, shape) : NULL;
    }
    struct node *node = node_draft(g, NODE_RESAMPLE, 1, (struct node *[]){node_as_f32(g, x, true)});
    if (!node) return NULL;
    node->is.resample = how;
    node->shape[axis] = size;
    return node_add(g, node);
}

/* How many times a resize repeats each cell, or 0 if that is not all it does. */
static int64_t repeats(const struct resample *r, int64_t in, int64_t out) {
    enum { MOST_REPEATS = 8, EXACT_CELLS = 1 << 20 };
    if (in < 1 || out < in || out % in != 0) return 0;
    const int64_t factor = out / in;
    if (r->scale != (r->reciprocal ? 1.F / (float)factor : (float)factor)) return 0;
    if (factor == 1) return 1;
    const bool centred = r->coordinates == HALF_PIXEL || r->coordinates == PYTORCH_HALF_PIXEL;
    const bool nearest = centred ? r->method == NEAREST_PREFER_FLOOR || r->method == NEAREST_PREFER_CEIL
                                 : r->coordinates == ASYMMETRIC && r->method == NEAREST_FLOOR;
    /* The f32 reciprocals of 2 to 8 are not below the true ones, so no multiple of the factor falls short. */
    return nearest && factor <= MOST_REPEATS && out <= EXACT_CELLS ? factor : 0;
}

/* A list's value for an axis, if it has one. */
static bool value_on_axis(struct real_list list, int axis, int ndim, double *value) {
    const int at = axis - (ndim - list.count);
    if (list.count > 0 && at >= 0) *value = list.at[at];
    return list.count > 0 && at >= 0;
}

struct node *lower_resize(struct statement *s) {
    struct graph *g = s->g;
    struct node *x = operand(s, 0);
    const struct real_list sizes = reals(s, "sizes"), scales = reals(s, "scales");
    struct resample how = {.coordinates =
                               choice(s, "coordinates", "asymmetric, half_pixel, pytorch_half_pixel, align_corners"),
                           .method = choice(s, "rounding", "floor, ceil, round_prefer_floor, round_prefer_ceil"),
                           .reciprocal = integer(s, "reciprocal", 0, 0, 1)};
    if (choice(s, "mode", "nearest, linear")) how.method = LINEAR;
    if (!expect_image(g, x)) return NULL;
    const int ndim = x->ndim;
    if ((sizes.count <= 0 && scales.count <= 0) ||
        (sizes.count > 0 && sizes.count != ndim && sizes.count != ndim - 2) ||
        (scales.count > 0 && scales.count != ndim && scales.count != ndim - 2))
        return REFUSE(g, "sizes or scales is required, with a value for each spatial axis or for each axis");
    struct origin origin = {ORIGIN_REPEAT, x, .repeat = {1, 1, 1}};
    bool repeats_only = true;
    for (int d = ndim - 1; x && d >= 0; d--) {
        const int64_t in = x->shape[d];
        double scale = 1, wanted;
        const bool scaled = value_on_axis(scales, d, ndim, &scale);
        if (!(scale > 0 && scale < (double)MAX_ELEMENTS) && !(isnan(scale) && g->symbolic))
            return REFUSE(g, "scales holds %g; it must hold positive numbers", scale);
        if (!value_on_axis(sizes, d, ndim, &wanted))
            wanted = in < 0           ? NAN
                     : scale == 1     ? (double)in
                     : how.reciprocal ? floor(scale * (double)in)
                                      : floorf((float)scale * (float)in);
        const int64_t out = whole_number(g, "sizes", wanted);
        if (out < 0 && out != UNKNOWN_INTEGER) return REFUSE(g, "sizes holds %" PRId64 "; it must hold sizes", out);
        if (scaled) how.scale = (float)(how.reciprocal ? 1 / scale : scale);
        else how.scale = in == out ? 1 : how.reciprocal ? (float)in / (float)out : (float)out / (float)in;
        how.axis = d;
        const int64_t factor = repeats(&how, in, out);
        repeats_only &= factor == 1 || (factor > 1 && d >= DIM_D);
        if (d >= DIM_D) origin.repeat[3 - ndim + d] = factor;
        if (factor != 1) x = resample(g, x, how, max64(out, TENON_UNKNOWN));
    }
    return repeats_only ? with_origin(g, x, origin) : x;
}

struct node *lower_avg_pool(struct statement *s) {
    struct graph *g = s->g;
    struct node *x = operand(s, 0);
    if (!expect_image(g, x)) return NULL;
    const int rank = x->ndim - 2;
    int64_t kernel[3] = {1, 1, 1}, stride[3], pad[3] = {0}, pad_end[3];
    if (!spatial_attribute(s, "kernel", rank, 1, kernel))
        return REFUSE(g, "kernel is missing; the windows need a size");
    if (!spatial_attribute(s, "stride", rank, 1, stride)) memcpy(stride, kernel, sizeof stride);
    spatial_attribute(s, "padding", rank, 0, pad);
    if (!spatial_attribute(s, "padding_end", rank, 0, pad_end)) memcpy(pad_end, pad, sizeof pad);
    const bool ceil_mode = integer(s, "ceil_mode", 0, 0, 1), count_pad = integer(s, "count_include_pad", 1, 0, 1);
    for (int a = 3 - rank; a < 3 && graph_ok(g); a++) {
        const int axis = a + rank - 1;
        const int64_t in = x->shape[axis], slack = in + pad[a] + pad_end[a] - kernel[a];
        if (max64(pad[a], pad_end[a]) >= kernel[a]) return DECLINE(g, "padding must be less than the kernel");
        int64_t out = (ceil_mode ? ceil_div(slack, stride[a]) : floor_div(slack, stride[a])) + 1;
        if (ceil_mode && (out - 1) * stride[a] >= in + pad[a]) out--;
        if (in != TENON_UNKNOWN && out < 1)
            return REFUSE(
                g, "kernel is %" PRId64 " but axis %d has %" PRId64 " cells with its padding; one window must fit",
                kernel[a], axis, slack + kernel[a]);
        const struct resample how = {axis, AVERAGE, .kernel = kernel[a], stride[a], pad[a], pad_end[a], count_pad};
        if (kernel[a] > 1 || stride[a] > 1) x = resample(g, x, how, in == TENON_UNKNOWN ? in : out);
    }
    return x;
}

/* ---- Running ---- */

struct resampling_job {
    const struct resample *how;
    struct view x, y;
    int axis;
    int64_t columns; /* of y, in a tile: a part of a line along W */
};

/* Across lines, all of a line's pixels have the same taps. */
static void resample_across(const struct resampling_job *job, struct block to, struct block from, int64_t cell,
                            int64_t pixels) {
    const struct view *x = &job->x, *y = &job->y;
    const int64_t channels = y->shape[DIM_C];
    struct taps taps = {from, .stride = x->stride[job->axis]};
    taps.block.data += find_taps(job->how, cell, x->shape[job->axis], y->shape[job->axis], &taps) * taps.stride;
    if (to.pitch == channels && from.pitch == channels) chain_kernels()->weigh(to, &taps, 1, pixels * channels);
    else chain_kernels()->weigh(to, &taps, pixels, channels);
}

/* How many of the cells from this one on have windows of an average that lie wholly inside the line. */
static int64_t whole_windows(const struct resample *r, int64_t cell, int64_t in) {
    const int64_t start = cell * r->stride - r->pad;
    return r->method != AVERAGE || start < 0 || start + r->kernel > in ? 0 : (in - r->kernel - start) / r->stride + 1;
}

static void resample_along(const struct resampling_job *job, struct block to, struct block line, int64_t cell,
                           int64_t pixels) {
    enum { FEW_CHANNELS = 3 }; /* which would not repay the call of a kernel for each pixel */
    const struct resample how = *job->how;
    const int64_t channels = job->y.shape[DIM_C], in = job->x.shape[DIM_W], out = job->y.shape[DIM_W];
    const bool dense = how.stride == 1 && to.pitch == channels && line.pitch == channels;
    for (int64_t run; pixels > 0; pixels -= run, cell += run, to.data += run * to.pitch) {
        run = clamp64(whole_windows(&how, cell, in), 1, pixels);
        struct taps taps = {{line.data, run > 1 ? line.pitch * how.stride : 0}, .stride = line.pitch};
        taps.block.data += find_taps(&how, cell, in, out, &taps) * line.pitch;
        if (dense && run > 1) chain_kernels()->weigh(to, &taps, 1, run * channels);
        else if (channels > FEW_CHANNELS || run > 1) chain_kernels()->weigh(to, &taps, run, channels);
        else
            for (int64_t c = 0; c < channels; c++) {
                float sum = taps.block.data[c] * taps.first;
                for (int64_t tap = 1; tap < taps.count; tap++) sum += taps.block.data[c + tap * line.pitch] * taps.rest;
                to.data[c] = sum / taps.divisor;
            }
    }
}

static void resample_tile(void *closure, int64_t tile, void *scratch) {
    const struct resampling_job *job = closure;
    const struct view *x = &job->x, *y = &job->y;
    int64_t at[DIMS] = {0}, pixels, one;
    (void)scratch;
    take_part(&tile, y->shape[DIM_W], job->columns, &at[DIM_W], &pixels);
    take_part(&tile, y->shape[DIM_H], 1, &at[DIM_H], &one);
    take_part(&tile, y->shape[DIM_D], 1, &at[DIM_D], &one);
    at[DIM_N] = tile;
    struct block to = {(float *)y->data, y->stride[DIM_W]}, from = {(float *)x->data, x->stride[DIM_W]};
    for (int d = 0; d < DIMS; d++) {
        if (d != job->axis) from.data += at[d] * x->stride[d];
        to.data += at[d] * y->stride[d];
    }
    (job->axis == DIM_W ? resample_along : resample_across)(job, to, from, at[job->axis], pixels);
}

static bool run_resample(struct call *call, struct step *step) {
    enum { TILE_CELLS = 1 << 13 };
    const struct node *node = step->node;
    struct resampling_job job = {&node->is.resample, view_as_5d(&node->operands[0]->view), view_as_5d(&node->view),
                                 (int)node->is.resample.axis + DIMS - node->ndim,
                                 max64(TILE_CELLS / node->shape[DIM_C], 1)};
    const int64_t *shape = job.y.shape;
    call_parallel(call, shape[DIM_N] * shape[DIM_D] * shape[DIM_H] * ceil_div(shape[DIM_W], job.columns), resample_tile,
                  &job);
    return true;
}

void schedule_resample(struct schedule *s, struct node *node) {
    struct step *step = step_add(s, "resample", node, 0, run_resample);
    if (!step) return;
    step->workers =
        workers_for_bytes((node_elements(node) + node_elements(node->operands[0])) * (int64_t)sizeof(float));
    step_reads(s, node->operands[0]);
    step_writes(s, node, STORE_BY_PIXEL, NULL);
}
