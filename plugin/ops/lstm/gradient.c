#include "plugin/ops/lstm/gradient.h"

#include "plugin/kernels/gemm.h"

enum { HEIGHT = 96, WIDTH = 1024, DEPTH = 128 };

void gradient_plan(struct call *call, const struct view *out, struct gradient *g, struct arena *arena) {
    *g = (struct gradient){0};
    if (!out || !out->present || view_elements(out) == 0) return;
    g->wanted = true;
    g->out = *out;
    if (out->ndim == 1) {
        g->out = view_dense(out->data, out->dtype, 2, (int64_t[]){1, out->shape[0]});
        g->out.stride[1] = out->stride[0];
        g->out.add_to = out->add_to;
    } else {
        call->worker_bytes = max64((int64_t)call->worker_bytes, DEPTH * HEIGHT * (int64_t)sizeof(float));
    }
    const int64_t rows = g->out.shape[0], columns = g->out.shape[1];
    g->staged = out->dtype != DTYPE_F32 || (columns > 1 && g->out.stride[1] != 1);
    g->sums = g->staged ? arena_plane(arena, rows, columns) : (struct plane){(float *)out->data, g->out.stride[0]};
}

struct addition {
    const struct gradient *gradient;
    const struct terms *terms;
};

static void add_patch(const void *closure, const struct patch *patch, void *scratch) {
    static const float one = 1;
    const struct gradient *g = ((const struct addition *)closure)->gradient;
    const struct terms *t = ((const struct addition *)closure)->terms;
    const struct gemm_kernels *kernels = gemm_kernels();
    if (g->staged && t->first && g->out.add_to) transfer_patch(&g->out, 0, g->out.stride, g->sums, patch, LOAD);
    for (int64_t term = 0; term < max64(t->count, 1); term += DEPTH) {
        const int64_t depth = min64(t->count - term, DEPTH);
        /* The product walks down the columns of `left`, so bring them close together. */
        for (int64_t l = 0; t->left.data && l < depth; l++)
            memcpy((float *)scratch + l * HEIGHT, plane_from(t->left, term + l, patch->row).data,
                   patch->rows * sizeof(float));
        kernels->multiply(&(struct product){.m = patch->rows,
                                            .n = patch->end - patch->first,
                                            .k = depth,
                                            .a = t->left.data ? scratch : &one,
                                            .a_row = 1,
                                            .a_column = t->left.data ? HEIGHT : 0,
                                            .b = plane_from(t->right, term, patch->first).data,
                                            .b_row = t->right.row,
                                            .b_panel = kernels->panel,
                                            .c = plane_from(g->sums, patch->row, patch->first).data,
                                            .c_row = g->sums.row,
                                            .accumulate = term > 0 || !t->first || g->out.add_to});
    }
    if (g->staged && t->last) transfer_patch(&g->out, 0, g->out.stride, g->sums, patch, STORE);
}

void gradient_add(struct worker *worker, const struct gradient *g, const struct terms *terms) {
    if (!g->wanted) return;
    const int64_t width = g->out.shape[0] > 4 * HEIGHT ? WIDTH : WIDTH / 4;
    crew_for(worker, (struct grid){g->out.shape[0], g->out.shape[1], HEIGHT, width, false}, add_patch,
             &(struct addition){g, terms});
}
