#include "plugin/ops/conv/fold.h"

#include <string.h>

bool fold_problem(const struct gradients *gradients, struct problem *p) {
    const struct geometry *g = &gradients->g;
    *p = (struct problem){.g = *g, .x = gradients->dy, .weight = gradients->weight, .y = gradients->dx, .unfolded = g};
    p->g.in_channels = g->out_channels * all_folded_phases(g);
    p->g.out_channels = g->in_channels;
    for (int a = 0; a < 3; a++) {
        const struct axis *axis = &g->axes[a];
        const int64_t taps = ceil_div(axis->kernel, axis->stride);
        p->g.axes[a] = (struct axis){
            .in = axis->in + taps - 1, .out = axis->in, .kernel = taps, .stride = 1, .dilation = 1, .pad = taps - 1};
        if (axis->dilation > 1 && axis->kernel > 1) return false;
    }
    return true;
}

struct box folded_taps(const struct geometry *g, int64_t group, int64_t first_channel, int64_t channels) {
    return (struct box){
        {group * g->in_channels, first_channel},
        {1, channels, folded_phases(&g->axes[0]), folded_phases(&g->axes[1]), folded_phases(&g->axes[2])},
        UNIT_STEPS};
}

void fold_load(const struct geometry *g, const struct view *dy, const struct box *cells, const struct box *taps,
               struct stage stage) {
    if (taps_leave_image(g, cells, taps))
        memset(stage.data, 0, box_pixels(cells) * stage.stride[DIM_W] * dtype_bytes(stage.dtype));
    stage.phase_stride = taps->count[DIM_C];
    gather_taps(g, dy, cells, taps, &stage);
}
