#include "plugin/ops/conv/finite.h"

#include "plugin/tile/balance.h"

static bool is_finite(const struct view *view) {
    enum { FLOATS = 4096 };
    struct view dense = *view;
    view_set_dense(&dense, view_is_channels_last(view));
    bool in_place = view->dtype == DTYPE_F32;
    for (int d = 0; d < DIMS; d++) in_place &= view->shape[d] == 1 || view->stride[d] == dense.stride[d];
    if (in_place) return elementwise_kernels()->all_finite((const float *)view->data, view_elements(view), 1, 0);

    _Alignas(64) float buffer[FLOATS];
    struct tiling parts = tiling_new();
    for (int64_t d = DIM_W, room = FLOATS; d >= 0; room /= parts.size[d--])
        parts.total[d] = view->shape[d], parts.size[d] = min64(view->shape[d], room);
    for (int64_t i = 0; i < tiling_count(&parts); i++) {
        struct box box = {UNIT_STEPS};
        int64_t number = i;
        take_pixels(&parts, &number, &box);
        take_part(&number, parts.total[DIM_C], parts.size[DIM_C], &box.start[DIM_C], &box.count[DIM_C]);
        const int64_t row = box_pixels(&box) / box.count[DIM_N] * box.count[DIM_C];
        const struct stage stage = stage_of_weights(buffer, &box, false, row);
        stage_load(&stage, view, &box);
        if (!elementwise_kernels()->all_finite(buffer, row * box.count[DIM_N], 1, 0)) return false;
    }
    return true;
}

static void note_finite(struct call *call, void *weight, void *answer) {
    (void)call;
    *(bool *)answer = is_finite(weight);
}

bool has_finite_weights(struct call *call, const struct problem *p) {
    struct view weight = p->weight;
    if (view_elements(&weight) == 0) return true;
    if (!p->constant) return is_finite(&weight);
    const bool *finite = plan_pack(call, &p->weight_key, sizeof p->weight_key, sizeof(bool), note_finite, &weight);
    return finite && *finite;
}

bool shows_in_corners(const struct problem *p) {
    return !p->constant && !p->y.add_to && !p->finish.call && p->y.block == 1 &&
           (!p->g.transposed || has_unit_strides(&p->g));
}

bool has_finite_corners(const struct problem *p) {
    struct view corners = p->y;
    corners.shape[DIM_N] = 2, corners.stride[DIM_N] = 0;
    for (int d = DIM_D; d < DIMS; d++)
        corners.stride[DIM_N] += (p->y.shape[d] - 1) * p->y.stride[d], corners.shape[d] = 1;
    return is_finite(&corners);
}
