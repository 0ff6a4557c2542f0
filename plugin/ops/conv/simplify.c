#include "plugin/ops/conv/simplify.h"

/* Gathering a weight from among others costs as much as multiplying it by this many pixels. */
enum { GATHER_PIXELS = 48 };

/* Whether the axis takes one input to just its taps. */
static bool copies_kernel(const struct geometry *g, const struct axis *axis) {
    return g->transposed && axis->in == 1 && axis->pad == 0 && axis->dilation == 1 && axis->out == axis->kernel;
}

static bool is_pointwise(const struct axis *axis) {
    return axis->kernel == 1 && axis->stride == 1 && axis->pad == 0 && axis->out == axis->in;
}

/* Makes one dimension of W and d, if in each view the second continues the first. */
static bool merge_views(struct view *const views[3], int d) {
    for (int i = 0; i < 3; i++)
        if (views[i]->present &&
            (views[i]->shape[DIM_W] == 1 || views[i]->stride[d] != views[i]->stride[DIM_W] * views[i]->shape[DIM_W]))
            return false;
    for (int i = 0; i < 3; i++) views[i]->shape[DIM_W] *= views[i]->shape[d], views[i]->shape[d] = 1;
    return true;
}

/* Drops the taps that join no input to any output, as with a wide dilation on a small image. */
static void drop_idle_taps(struct problem *p) {
    int64_t first[3], count[3];
    for (int a = 0; a < 3; a++) {
        const struct axis *axis = &p->g.axes[a];
        const int64_t narrow = p->g.transposed ? axis->in : axis->out, wide = p->g.transposed ? axis->out : axis->in;
        first[a] = clamp64(ceil_div(axis->pad - (narrow - 1) * axis->stride, axis->dilation), 0, axis->kernel - 1);
        count[a] = clamp64(ceil_div(wide + axis->pad, axis->dilation), first[a] + 1, axis->kernel) - first[a];
    }
    const double kept = (double)(count[0] * count[1] * count[2]) / (double)kernel_volume(&p->g),
                 pixels = (double)view_elements(&p->y) / (double)p->y.shape[DIM_C];
    /* All taps may go through a transform, which at least halves their cost. */
    if (p->g.padding_mode != PAD_ZEROS || 2 * kept * (pixels + GATHER_PIXELS) > pixels + GATHER_PIXELS / 6.0) return;
    for (int a = 0; a < 3; a++) {
        p->g.axes[a].pad -= first[a] * p->g.axes[a].dilation;
        p->g.axes[a].kernel = p->weight.shape[DIM_D + a] = count[a];
        if (p->weight.data) p->weight.data += first[a] * p->weight.stride[DIM_D + a] * p->weight.item;
    }
    p->constant = false;
}

/* As far as memory allows, the pixels of a pointwise layer become one row. So does the small image that a generator's
 * first layer makes of one pixel: its kernel is then its stride, and nothing overlaps. */
struct problem simplified(const struct problem *given) {
    struct problem p = *given;
    struct axis *w = &p.g.axes[2];
    p.x.present = p.y.present = p.weight.present = true;
    /* Without pixels, as without channels, y is its bias. */
    if (p.g.axes[0].in == 0 || p.g.axes[1].in == 0 || w->in == 0) {
        p.g.in_channels = 0;
        for (int a = 0; a < 3; a++) p.g.axes[a].in = max64(p.g.axes[a].in, 1);
        return p;
    }
    drop_idle_taps(&p);
    for (int d = DIM_H; d >= DIM_D && !p.load.call && !p.finish.call; d--) {
        struct axis *axis = &p.g.axes[d - DIM_D];
        if (axis->out == 1) break;
        if (is_pointwise(w) && is_pointwise(axis) && merge_views((struct view *[]){&p.x, &p.y, &p.residual}, d)) {
            w->in = w->out *= axis->out;
        } else if (copies_kernel(&p.g, w) && copies_kernel(&p.g, axis) &&
                   merge_views((struct view *[]){&p.weight, &p.y, &p.residual}, d)) {
            w->out = w->stride = w->kernel *= axis->kernel;
            p.constant = false;
        } else {
            break;
        }
        *axis = (struct axis){1, 1, 1, 1, 1, 0};
    }
    return p;
}
