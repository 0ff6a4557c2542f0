#include "plugin/ops/conv/unpad.h"

#include "plugin/ops/conv/epilogue.h"
#include "plugin/tile/rows.h"

#define MAX_ELEMENTS 0x1p44

bool repeats_pixels(const struct geometry *g) {
    for (const struct axis *axis = g->axes; axis < g->axes + 3 && g->padding_mode != PAD_ZEROS; axis++)
        if (axis->pad > 0 || padded_end(axis) > axis->in) return true;
    return false;
}

static double count_elements(const int64_t shape[DIMS]) {
    double elements = 1;
    for (int d = 0; d < DIMS; d++) elements *= (double)shape[d];
    return elements;
}

struct view padded_view(const struct geometry *g, const struct view *dx, void *data) {
    struct view padded = view_dense(data, DTYPE_F32, DIMS, dx->shape);
    for (int a = 0; a < 3; a++)
        padded.shape[DIM_D + a] = g->axes[a].pad + max64(g->axes[a].in, padded_end(&g->axes[a]));
    if (count_elements(padded.shape) < MAX_ELEMENTS) view_set_dense(&padded, true);
    return padded;
}

bool unpad_check(struct call *call, const struct geometry *g, const struct view *padded) {
    return !repeats_pixels(g) || count_elements(padded->shape) < MAX_ELEMENTS ||
           UNSUPPORTED(call, "x has shape %s with its padding; the limit is 2^44 elements",
                       shape_text(DIMS, padded->shape).text);
}

/* Adds the padding of one axis to the pixels, within those that earlier axes have left. */
static void fold_axis(const struct geometry *g, const struct view *padded, int a, struct box *box) {
    const struct axis *axis = &g->axes[a];
    const int d = DIM_D + a;
    box->count[d] = 1;
    for (int64_t at = -axis->pad; at < padded->shape[d] - axis->pad; at++) {
        if (at == 0) at = axis->in;
        if (at == padded->shape[d] - axis->pad) break;
        const int64_t edge = at < 0 ? 0 : axis->in - 1, wrapped = at < 0 ? at + axis->in : at - axis->in;
        box->start[d] = at + axis->pad;
        const struct stage from = stage_in_place(padded, box);
        box->start[d] = axis->pad + (g->padding_mode == PAD_REFLECT    ? 2 * edge - at
                                     : g->padding_mode == PAD_CIRCULAR ? wrapped
                                                                       : edge);
        const struct stage to = stage_in_place(padded, box);
        activate_box(&(struct box_rows){&to, &to, .addend = &from}, box);
    }
    box->start[d] = axis->pad, box->count[d] = axis->in;
}

struct job {
    const struct geometry *g;
    const struct view *padded, *dx;
    int64_t channels, size[DIMS], parts;
};

static void store_part(void *closure, int64_t number, void *scratch) {
    const struct job *job = closure;
    struct box all = {UNIT_STEPS};
    for (int d = 0; d < DIMS; d++) all.count[d] = job->dx->shape[d];
    struct box box = box_part(&all, job->size, number % job->parts);
    number /= job->parts;
    take_part(&number, all.count[DIM_C], job->channels, &box.start[DIM_C], &box.count[DIM_C]);
    struct box inner = box;
    for (int a = 0; a < 3; a++) inner.start[DIM_D + a] += job->g->axes[a].pad;
    struct sums sums = {box,
                        stage_in_place(job->padded, &inner),
                        scratch,
                        (float *)scratch + UNPAD_SCRATCH_FLOATS / 2,
                        box_pixels(&box) * box.count[DIM_C],
                        .tile = 0};
    if (job->dx->add_to) {
        sums.stage = stage_by_pixel(scratch, &box, box.count[DIM_C]);
        stage_load(&sums.stage, job->padded, &inner);
    }
    store_sums(job->dx, &sums);
}

void unpad(struct call *call, const struct geometry *g, const struct view *padded, const struct view *dx) {
    struct box box = {UNIT_STEPS};
    for (int d = 0; d < DIMS; d++) box.count[d] = padded->shape[d];
    for (int a = 0; a < 3; a++) fold_axis(g, padded, a, &box);
    struct job job = {g, padded, dx, .channels = min64(dx->shape[DIM_C], 64)};
    job.parts = cut_box(&box, UNPAD_SCRATCH_FLOATS / 2 / job.channels, job.size);
    call_parallel(call, job.parts * ceil_div(dx->shape[DIM_C], job.channels), store_part, &job);
}
