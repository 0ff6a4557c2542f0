#include "plugin/ops/conv/epilogue.h"

#include "plugin/tile/rows.h"

#include <math.h>

/* The whole buffer becomes activation(buffer + the box of `addend`), junk between the cells included. */
static void activate_buffer(const struct sums *sums, const struct view *addend, struct activation activation) {
    if (addend) {
        struct stage stage = sums->stage;
        stage.data = sums->spare + (stage.data - sums->values);
        stage_load(&stage, addend, &sums->box);
    }
    elementwise_kernels()->activate(&(struct rows){sums->values, sums->values, addend ? sums->spare : NULL, 1,
                                                   sums->floats, .activation = activation});
}

void store_sums(const struct view *image, const struct sums *sums) {
    if (image->add_to) activate_buffer(sums, image, (struct activation){ACTIVATION_NONE, 0});
    stage_store(&sums->stage, image, &sums->box);
    zero_padding_lanes(image, &sums->box);
}

/* In one pass, where the sums, the residual and y are contiguous along the same dimension. */
static bool finish_by_rows(const struct problem *p, const struct sums *sums) {
    const struct stage *stage = &sums->stage;
    const bool in_order = stage->period == 1 || stage->stride[DIM_W] == stage->period * stage->phase_stride;
    const bool by_pixel = stage->stride[DIM_C] == 1 && p->y.stride[DIM_C] == 1;
    if (!can_sum_in_y(p) || !(in_order || by_pixel)) return false;
    if (sums->values && (by_pixel ? sums->box.count[DIM_C] : sums->box.count[DIM_W]) < 8) return false;
    const int64_t period = in_order ? 1 : stage->period;
    for (int64_t phase = 0; phase < min64(period, sums->box.count[DIM_W]); phase++) {
        struct box box = sums->box;
        box.start[DIM_W] += phase, box.step[DIM_W] *= period;
        box.count[DIM_W] = ceil_div(box.count[DIM_W] - phase, period);
        struct stage from = *stage;
        const int64_t at = stage->skip + phase;
        from.data += at / stage->period * stage->stride[DIM_W] + at % stage->period * stage->phase_stride;
        if (in_order && stage->period > 1) from.stride[DIM_W] = stage->phase_stride;
        const struct stage to = stage_in_place(&p->y, &box),
                           residual = p->residual.present ? stage_in_place(&p->residual, &box) : to;
        if (!activate_box(&(struct box_rows){&to, &from, p->residual.present ? &residual : NULL, NULL, p->activation},
                          &box))
            return false;
    }
    return true;
}

static void store_any(const struct problem *p, const struct sums *sums) {
    if (DTYPE_BIT(p->y.dtype) & FLOAT_DTYPES) {
        store_sums(&p->y, sums);
        return;
    }
    struct stage stage = sums->stage;
    stage.dtype = p->y.dtype == DTYPE_I32 ? DTYPE_I32 : DTYPE_F32;
    const struct quantization how = {&p->integers.y_scale, &p->integers.y_zero_point, 0};
    stage_quantize(&stage, &p->y, &sums->box, p->y.dtype == DTYPE_I32 ? NULL : &how);
    zero_padding_lanes(&p->y, &sums->box);
}

bool activation_bounds(const struct problem *p, struct bounds *bounds) {
    const enum activation_kind kind = p->activation.kind;
    const bool rectifies = kind == ACTIVATION_RELU || kind == ACTIVATION_BOUNDED_RELU;
    *bounds =
        (struct bounds){rectifies ? 0 : -INFINITY, kind == ACTIVATION_BOUNDED_RELU ? p->activation.alpha : INFINITY};
    return rectifies || kind == ACTIVATION_NONE;
}

void finish_tile(const struct problem *p, const struct sums *sums) {
    const bool changes = !sums->activated && (p->residual.present || p->activation.kind != ACTIVATION_NONE);
    if ((changes || sums->values) && !finish_by_rows(p, sums)) {
        if (changes) activate_buffer(sums, p->residual.present ? &p->residual : NULL, p->activation);
        store_any(p, sums);
    }
    if (!p->finish.call) return;
    const struct stage y = stage_in_place(&p->y, &sums->box);
    p->finish.call(p->finish.closure, &sums->box, &y, sums->tile);
}

void output_memory(const struct problem *p, const struct box *box, struct upcoming memory[2], struct upcoming *then) {
    memory[0] = box_memory(&p->y, box);
    memory[0].then = p->residual.present ? &memory[1] : then;
    if (!p->residual.present) return;
    memory[1] = box_memory(&p->residual, box);
    memory[1].then = then;
}
