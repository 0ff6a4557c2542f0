#include "plugin/tile/rows.h"

enum { TO, FROM, ADDEND, PEAKS, OPERANDS };

/* A level of the loop nest. The first is a row, and the second the kernel's rows. */
struct level {
    int64_t count, strides[OPERANDS];
};

static bool is_contiguous(const struct stage *const *stages, const struct box *box, int d) {
    for (int i = 0; i < PEAKS; i++)
        if (stages[i] && box->count[d] > 1 && stages[i]->stride[d] != 1) return false;
    return true;
}

static bool continues_level(const struct level *inner, const struct level *outer) {
    for (int i = 0; i < OPERANDS; i++)
        if (outer->strides[i] != inner->strides[i] * inner->count) return false;
    return true;
}

static void nest_levels(const struct stage *const *stages, const struct box *box, const int *order,
                        struct level levels[DIMS]) {
    int depth = 0;
    for (int i = 0; i < DIMS; i++) {
        struct level level = {.count = box->count[order[i]]};
        for (int s = 0; s < OPERANDS; s++) level.strides[s] = !stages[s] ? 0 : i ? stages[s]->stride[order[i]] : 1;
        /* The kernel writes the peaks of its rows side by side. */
        const bool fixed = i < (stages[PEAKS] ? 2 : 1);
        if (!fixed && continues_level(&levels[depth - 1], &level)) levels[depth - 1].count *= level.count;
        else if (fixed || level.count > 1) levels[depth++] = level;
    }
    while (depth < DIMS) levels[depth++] = (struct level){.count = 1};
}

bool activate_box(const struct box_rows *given, const struct box *box) {
    static const int by_pixel[] = {DIM_C, DIM_W, DIM_H, DIM_D, DIM_N},
                     by_channel[] = {DIM_W, DIM_H, DIM_D, DIM_C, DIM_N};
    const struct stage *const stages[OPERANDS] = {given->to, given->from, given->addend, given->peaks};
    const bool channels = is_contiguous(stages, box, DIM_C),
               columns = !given->peaks && is_contiguous(stages, box, DIM_W);
    if (!channels && !columns) return false;
    struct level levels[DIMS];
    nest_levels(stages, box, channels && !(columns && box->count[DIM_C] == 1) ? by_pixel : by_channel, levels);
    struct rows rows = {.count = levels[1].count,
                        .length = levels[0].count,
                        .to_row = levels[1].strides[TO],
                        .from_row = levels[1].strides[FROM],
                        .addend_row = levels[1].strides[ADDEND],
                        .activation = given->activation};
    for (int64_t i = 0; i < levels[4].count; i++) {
        for (int64_t j = 0; j < levels[3].count; j++) {
            for (int64_t k = 0; k < levels[2].count; k++) {
                float *data[OPERANDS];
                for (int s = 0; s < OPERANDS; s++)
                    data[s] = !stages[s] ? NULL
                                         : stages[s]->data + i * levels[4].strides[s] + j * levels[3].strides[s] +
                                               k * levels[2].strides[s];
                rows.to = data[TO], rows.from = data[FROM], rows.addend = data[ADDEND];
                rows.peaks = (int32_t *)data[PEAKS];
                elementwise_kernels()->activate(&rows);
            }
        }
    }
    return true;
}
