#include "plugin/ops/conv/problem.h"

/* Loads the box of an image to the spare buffer, laid out as the sums are. */
static const float *load_spare(const struct view *image, const struct sums *sums) {
    struct stage stage = sums->stage;
    stage.data = sums->spare + (stage.data - sums->values);
    stage_load(&stage, image, &sums->box);
    return sums->spare;
}

void store_sums(const struct view *image, const struct sums *sums) {
    if (image->add_to)
        elementwise_kernels()->activate(sums->values, load_spare(image, sums), sums->floats, ACTIVATION_NONE, 0);
    stage_store(&sums->stage, image, &sums->box);
    zero_padding_lanes(image, &sums->box);
}

void finish_tile(const struct problem *p, const struct sums *sums) {
    const float *residual = p->residual.present ? load_spare(&p->residual, sums) : NULL;
    if (residual || p->activation != ACTIVATION_NONE)
        elementwise_kernels()->activate(sums->values, residual, sums->floats, p->activation, p->alpha);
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
