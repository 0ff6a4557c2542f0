#include "plugin/ops/lstm/matrix.h"

#include "plugin/kernels/gemm.h"
#include "plugin/tile/copy.h"

enum { PANEL_ROWS = 4, FEW_ROWS = 48, MANY_ROWS = 192 };

static int64_t stride_of(const struct matrix *m, int axis) {
    return m->view->stride[axis ^ m->transposed];
}

static bool has_dense_rows(const struct matrix *m) {
    return m->k <= 1 || stride_of(m, 1) == 1;
}

static bool has_float_rows(const struct matrix *m) {
    return m->k == 0 || (has_dense_rows(m) && m->view->dtype == DTYPE_F32);
}

/* A pack is whole groups, and then the scale of each row. */
static int64_t scales_offset(const struct matrix *m) {
    return ((m->strips + GATES - 1) & -GATES) * m->strip_bytes;
}

static int64_t pack_bytes(const struct matrix *m) {
    return scales_offset(m) + m->strips * STRIP * (int64_t)sizeof(float);
}

static float *strip_scales(const struct matrix *m, int64_t strip) {
    return (float *)(m->pack + scales_offset(m)) + strip * STRIP;
}

bool matrix_needs_packing(const struct view *view, enum dtype storage) {
    return (storage != DTYPE_F32 && storage != view->dtype) || (view->shape[1] > 1 && view->stride[1] != 1);
}

/* Panels multiply a tenth faster than strips from PANEL_ROWS rows at a time, and more so below SHORT_K or six rows.
 * Unless they are kept, the rows of the whole call must repay their packing. */
static bool panels_pay(const struct call *call, const struct matrix *m, const struct network *net, int64_t rows) {
    enum { SHORT_K = 128, LARGE = 1 << 16 };
    /* Panels hold f32, so narrow weights lose their advantage. */
    const int64_t least = m->dtype == DTYPE_F32 ? PANEL_ROWS : net->rows >= FEW_ROWS ? 6 : 12;
    if (rows < least) return false;
    /* A host's cache makes weights constant when it likes, which must not change a bit. */
    const bool kept = !m->transposed && (m->constant || call->reuse_weights);
    if (kept && (net->batch >= PANEL_ROWS || net->rows >= FEW_ROWS)) return true;
    return net->steps > 1 && net->rows >= (m->k < SHORT_K || rows < 6 || m->n * m->k < LARGE ? FEW_ROWS : MANY_ROWS);
}

/* Packed strips stream a little faster than those in place, and repay their packing after STREAM_USES. A transposed
 * matrix is panels as it lies, which is good enough for a few uses. */
static void choose_form(const struct call *call, struct matrix *m, const struct network *net, int64_t steps) {
    enum { STREAM_USES = 40, TRANSPOSE_USES = 32 };
    const int64_t uses = ceil_div(net->steps, steps), rows = min64(steps * net->batch, net->rows);
    /* Seven or eight rows pass half a panel at once, but a whole one twice. */
    m->panel = (int)min64(gemm_kernels()->panel, m->fine || rows == 7 || rows == 8 ? GROUP / 2 : GROUP);
    if (m->transposed && uses < TRANSPOSE_USES && (uses < 4 || net->rows < MANY_ROWS)) {
        m->panels = true;
        m->depth = rows < PANEL_ROWS ? 16 : 128;
        m->packed = m->dtype != DTYPE_F32 || (m->n > 1 && stride_of(m, 0) != 1);
    } else {
        m->panels = panels_pay(call, m, net, rows);
        m->depth = 512;
        m->packed = m->panels || m->constant || m->transposed || uses >= STREAM_USES ||
                    matrix_needs_packing(m->view, m->storage);
    }
}

void matrix_plan(struct call *call, struct matrix *m, const struct network *net, int64_t steps, struct arena *arena) {
    m->view = &call->in[m->input];
    if (!m->view->present) return;
    m->n = m->view->shape[m->transposed];
    m->k = m->view->shape[!m->transposed];
    m->strips = m->gate_place ? GATES * ceil_div(m->n / GATES, STRIP) : ceil_div(m->n, STRIP);
    m->dtype = m->storage == DTYPE_F32 ? m->view->dtype : m->storage;
    m->constant = input_is_constant(call, m->input);
    choose_form(call, m, net, steps);
    const int64_t float_strip = STRIP * m->k * (int64_t)sizeof(float);
    m->strip_bytes = m->panels ? float_strip : STRIP * round_up(m->k, STRIP) * dtype_bytes(m->dtype);
    if (m->packed && !m->constant) m->pack = arena_take(arena, pack_bytes(m));
    if (m->packed && !has_float_rows(m)) call->worker_bytes = max64((int64_t)call->worker_bytes, float_strip);
}

/* `count` strips that follow each other in memory, from strip `index`. */
static struct strip strips_in_place(const struct matrix *m, uint64_t index, int64_t count) {
    int64_t row = (int64_t)index * STRIP, left = m->n - row;
    if (m->gate_place) {
        const int64_t hidden = m->n / GATES, unit = (int64_t)(index / GATES) * STRIP;
        row = m->gate_place[index % GATES] * hidden + unit;
        left = hidden - unit;
    }
    const int64_t row_bytes = m->n > 1 && m->k > 0 ? stride_of(m, 0) * m->view->item : 0;
    return (struct strip){.data = m->k > 0 ? m->view->data + row * row_bytes : "",
                          .dtype = m->view->dtype,
                          .rows = min64(left, count * STRIP),
                          .row_bytes = row_bytes,
                          .k = m->k};
}

static void pack_strip(void *matrix, int64_t index, void *scratch) {
    const struct matrix *m = matrix;
    struct strip strip = strips_in_place(m, index, 1);
    if (!has_float_rows(m)) {
        const struct view dense = view_dense(scratch, DTYPE_F32, 2, (int64_t[]){strip.rows, m->k});
        struct view rows = view_dense((char *)strip.data, strip.dtype, 2, dense.shape);
        rows.stride[0] = stride_of(m, 0);
        rows.stride[1] = stride_of(m, 1);
        copy_view(&dense, &rows);
        strip = (struct strip){scratch, DTYPE_F32, .rows = strip.rows, m->k * (int64_t)sizeof(float), m->k};
    }
    const int64_t within = m->panels ? index % GATES : 0;
    lstm_weights_kernels()->pack(&strip, &(struct packing){.dtype = m->dtype,
                                                           .data = m->pack + (index - within) * m->strip_bytes,
                                                           .scales = strip_scales(m, index),
                                                           .panel = m->panels ? m->panel : 0,
                                                           .column = (int)within * STRIP});
}

static void fill_pack(struct call *call, void *matrix, void *pack) {
    struct matrix *m = matrix;
    m->pack = pack;
    call_parallel(call, m->strips, pack_strip, m);
}

bool matrices_bind(struct call *call, struct matrix matrices[MATRICES]) {
    for (struct matrix *m = matrices; m < matrices + MATRICES; m++) {
        if (!m->packed || !m->constant) continue;
        int key[4 + GATES] = {m->input, m->transposed, m->panels ? m->panel : 0, (int)m->dtype};
        for (int gate = 0; m->gate_place && gate < GATES; gate++) key[4 + gate] = m->gate_place[gate];
        m->pack = (char *)plan_pack(call, key, sizeof key, pack_bytes(m), fill_pack, m);
        if (!m->pack) return false;
    }
    return true;
}

static void pack_patch(const void *matrix, const struct patch *patch, void *scratch) {
    for (int64_t strip = patch->first; strip < patch->end; strip++) pack_strip((void *)matrix, strip, scratch);
}

void matrices_prepare(struct worker *worker, const struct matrix matrices[MATRICES]) {
    for (const struct matrix *m = matrices; m < matrices + MATRICES; m++)
        if (m->packed && !m->constant) crew_for(worker, grid_of_columns(m->strips, m->fine ? 1 : GATES), pack_patch, m);
}

struct grid matrix_grid(const struct matrix *m, int64_t rows, int64_t turn) {
    /* A patch is worth a few hundred nanoseconds. A row costs as much as four while weights come from L2. */
    enum { HEIGHT = 96, LEAST_PRODUCTS = 1 << 16, MOST_PIECES = 8 };
    const int64_t piece = !m->fine    ? GROUP
                          : m->panels ? max64(m->panel, STRIP)
                                      : STRIP,
                  products = piece * max64(m->k, 1) * max64(rows, 4);
    /* In place, larger patches make longer streams. */
    int64_t pieces = m->packed || m->panels ? 1 : clamp64(m->n / piece / 16, 1, 4);
    while (pieces < MOST_PIECES && pieces * products < LEAST_PRODUCTS) pieces *= 2;
    const bool backwards = !m->panels && rows < PANEL_ROWS && turn % 2;
    if (m->gate_place) return (struct grid){rows, m->n / GATES, HEIGHT, pieces * UNITS, backwards};
    return (struct grid){rows, m->n, HEIGHT, pieces * piece, backwards};
}

static void multiply_panels(const struct matrix *m, int64_t first, int64_t columns, const struct operands *p) {
    gemm_kernels()->multiply(
        &(struct product){.m = p->m,
                          .n = columns,
                          .k = m->k,
                          .a = p->a,
                          .a_row = p->a_row,
                          .a_column = 1,
                          .b = m->packed ? (const float *)m->pack + first * m->k : (const float *)m->view->data + first,
                          .b_row = m->packed ? m->panel : stride_of(m, 1),
                          .b_panel = m->panel * (m->packed ? m->k : 1),
                          .c = p->c,
                          .panel = m->panel,
                          .depth = m->depth,
                          .c_row = p->c_row,
                          .accumulate = p->accumulate});
}

/* p->c is that of column `first`, which starts a strip. */
static void multiply(const struct matrix *m, int64_t first, int64_t columns, const struct operands *p) {
    const int64_t start = first / STRIP, end = ceil_div(first + columns, STRIP);
    if (m->panels) {
        multiply_panels(m, first, columns, p);
    } else if (m->packed) {
        const struct strip strips = {
            m->pack + start * m->strip_bytes, m->dtype, true, (end - start) * STRIP, .k = m->k, strip_scales(m, start)};
        lstm_weights_kernels()->multiply(&strips, p, m->pack + end * m->strip_bytes);
    } else {
        const struct strip strips = strips_in_place(m, start, end - start);
        lstm_weights_kernels()->multiply(&strips, p, strips_in_place(m, min64(end, m->strips - 1), 1).data);
    }
}

void matrix_multiply(const struct matrix *m, struct plane a, struct plane c, const struct patch *patch,
                     bool accumulate) {
    multiply(m, patch->first, patch->end - patch->first,
             &(struct operands){patch->rows, plane_from(a, patch->row, 0).data, a.row,
                                plane_from(c, patch->row, patch->first).data, c.row, STRIP, accumulate});
}

void matrix_multiply_gates(const struct matrix *m, struct plane a, const struct gates *gates, const struct patch *patch,
                           bool accumulate) {
    const int64_t first = patch->first / UNITS, end = ceil_div(patch->end, UNITS);
    float *records = gates->records + patch->row * RECORD;
    struct operands p = {patch->rows, plane_from(a, patch->row, 0).data, a.row, NULL, RECORD, STRIP, accumulate};
    if (m->packed) {
        for (int64_t block = first; block < end; block++) {
            p.c = records + block * gates->block_stride;
            multiply(m, block * GROUP, GROUP, &p);
        }
        return;
    }
    /* In place, the longest runs of memory are those of one gate. */
    p.c_strip = gates->block_stride;
    for (int gate = 0; gate < GATES; gate++) {
        const struct strip strips = strips_in_place(m, first * GATES + gate, end - first);
        const int64_t next = gate + 1 < GATES ? first * GATES + gate + 1 : min64(end * GATES, m->strips - 1);
        p.c = records + first * gates->block_stride + gate * UNITS;
        lstm_weights_kernels()->multiply(&strips, &p, strips_in_place(m, next, 1).data);
    }
}
