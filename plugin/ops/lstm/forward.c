/* The lstm operator: its schema, its workspace, and the order of its cells. */
#include "plugin/ops/lstm/cell.h"

#include <string.h>

enum { ATTR_WEIGHT_STORAGE = NETWORK_ATTR_COUNT };

static const TenonArgSpec inputs[] = {SEQUENCE_SPECS, CELL_SPECS};
static const TenonArgSpec outputs[] = {
    {"y", "Shaped like x, but ending in directions x output.", TENON_SPEC_OPTIONAL, 0},
    {"h_n", "Shaped like h0: each sample's state after its own last step.", TENON_SPEC_OPTIONAL, 1 + IN_H0},
    {"c_n", "Shaped like c0, and of its dtype unless another is asked for.", TENON_SPEC_OPTIONAL, 1 + IN_C0},
    {"saved", "f32: what lstm_backward needs, in a form of its own.", TENON_SPEC_OPTIONAL, 0},
};
static const TenonAttrSpec attrs[] = {
    NETWORK_ATTRS,
    STRING_ATTR("weight_storage", "exact", "exact, or bf16 or int8 to round the matrices. Meant for constant ones."),
};
static const char *const samples[] = {
    "lstm x=5x3x7 weight_ih=40x7 weight_hh=40x10 bias_ih=40 bias_hh=40 y=: h_n=: c_n=:",
    "lstm x=4x2x6 h0=2x2x5 c0=2x2x20 lengths=2:i32:0..4 weight_ih=80x6 weight_hh=80x5 weight_hr=5x20 "
    "weight_ih[1]=80x6 weight_hh[1]=80x5 weight_hr[1]=5x20 direction=bidirectional y=: h_n=: c_n=:",
};

static bool check(struct call *call, void *job) {
    static const enum dtype storages[] = {DTYPE_F32, DTYPE_BF16, DTYPE_I8};
    struct forward *f = job;
    struct network *net = &f->net;
    const struct view *x = &call->in[IN_X], *c0 = &call->in[IN_C0];
    f->call = call;
    f->storage = storages[attr_choice(call, ATTR_WEIGHT_STORAGE, "exact, bf16, int8")];
    return network_read(call, SEQUENCE_INPUTS, net) && float_output(call, OUT_Y, x, net->y.ndim, net->y.dims) &&
           float_output(call, OUT_HN, x, 3, net->h.dims) &&
           float_output(call, OUT_CN, c0->present ? c0 : x, 3, net->c.dims) &&
           call_output(call, OUT_SAVED, dtype_to_dlpack(DTYPE_F32), 3, net->saved.dims, false);
}

/* Cells that never run at once use the same memory. Returns the bytes of workspace. */
static int64_t lay_out(struct call *call, struct forward *f, struct arena arena) {
    const struct network *net = &f->net;
    sequence_plan(call, net, &f->sequence, &arena);
    saved_plan(&call->out[OUT_SAVED], &f->saved, &arena);
    f->x = rows_plan(call, net, &call->in[IN_X], net->input, &arena);
    if (!f->saving) {
        const int64_t width = net->directions * net->output;
        f->y = rows_plan(call, net, &call->out[OUT_Y], width, &arena);
        for (int i = 0; i < min64(net->layers - 1, 2); i++) f->between[i] = arena_plane(&arena, net->rows, width);
    }
    f->cells = arena_take(&arena, net->cells * (int64_t)sizeof(struct cell));
    const int64_t start = arena.used;
    int64_t end = start;
    for (int index = 0; index < net->cells; index++) {
        if (!f->side_by_side || (net->directions == 2 && index % 2 == 0)) arena.used = start;
        struct cell measured;
        cell_plan(call, f, index, f->cells ? &f->cells[index] : &measured, &arena);
        end = max64(end, arena.used);
    }
    return end;
}

static bool schedule(struct call *call, void *job) {
    /* A step of fewer than SHORT_STEP products is too short to share, and so is one of twice that if other cells offer
     * work. A pipeline of layers needs many chunks, since it fills and drains a chunk at a time. */
    enum { SHORT_STEP = 1 << 18, CHUNK_ROWS = 128, PIPELINE_CHUNKS = 16, PIPELINE_ROWS = 6 };
    struct forward *f = job;
    const struct network *net = &f->net;
    const int64_t weights = net->hidden * net->output * (GATES + net->projected);
    f->saving = call->out[OUT_SAVED].present;
    const int64_t short_weights = net->steps > 1 ? SHORT_STEP / max64(net->batch, 4) : 0;
    /* A first layer with a far wider input would keep the others waiting. */
    const bool even_layers = net->input <= 6 * (net->layers - 1) * net->output;
    f->side_by_side = weights < 2 * short_weights && net->cells > 1 &&
                      (net->directions == 2 || (net->rows >= 4 * PIPELINE_ROWS && even_layers));
    f->short_steps = weights < short_weights;
    const bool pipeline = f->side_by_side && net->directions == 1;
    f->chunk_steps =
        steps_per_chunk(net, pipeline ? clamp64(net->rows / PIPELINE_CHUNKS, PIPELINE_ROWS, CHUNK_ROWS) : CHUNK_ROWS);
    /* Checking that weights are unchanged costs as much as packing them, unless that converts or gathers them. */
    for (int i = 0; i < net->cells * CELL_ARGS; i++)
        call->reuse_weights |= net->weights[i].ndim == 2 && matrix_needs_packing(&net->weights[i], f->storage);
    call->algorithm = f->side_by_side ? "cells side by side" : "cell by cell";
    call->max_workers = network_workers(net);
    call->shared_bytes = lay_out(call, f, (struct arena){0});
    return true;
}

struct wave {
    const struct forward *f;
    int64_t number;
};

/* Layer l takes the chunk that layer l - 1 finished in the wave before. */
static void run_pipeline_stage(const void *closure, const struct patch *patch, void *scratch) {
    const struct wave *wave = closure;
    const int64_t turn = wave->number - patch->first;
    const struct cell *cell = &wave->f->cells[patch->first];
    struct worker alone = {.scratch = scratch};
    if (wave->number == 0) cell_start(&alone, cell);
    if (turn >= 0 && turn < wave->f->chunks) cell_advance(&alone, cell, turn);
}

static void run_cell(struct worker *worker, const struct cell *cell) {
    cell_start(worker, cell);
    for (int64_t turn = 0; turn < cell->forward->chunks; turn++) cell_advance(worker, cell, turn);
}

static void run_direction(const void *layer, const struct patch *patch, void *scratch) {
    run_cell(&(struct worker){.scratch = scratch}, (const struct cell *)layer + patch->first);
}

static void run_cells(struct worker *worker, void *job) {
    const struct forward *f = job;
    const struct network *net = &f->net;
    transfer_rows(worker, &f->sequence, &f->call->in[IN_X], f->x, LOAD);
    if (!f->side_by_side) {
        for (int cell = 0; cell < net->cells; cell++) run_cell(worker, &f->cells[cell]);
    } else if (net->directions == 2) {
        for (int cell = 0; cell < net->cells; cell += 2)
            crew_for(worker, grid_of_columns(2, 1), run_direction, &f->cells[cell]);
    } else {
        for (struct wave wave = {f, 0}; wave.number < f->chunks + net->layers - 1; wave.number++)
            crew_for(worker, grid_of_columns(net->layers, 1), run_pipeline_stage, &wave);
    }
    transfer_rows(worker, &f->sequence, &f->call->out[OUT_Y], layer_output(f, net->layers - 1), STORE);
}

/* Samples that end early leave rows of `saved` unused. */
static void clear_unused_rows(const struct forward *f) {
    const struct network *net = &f->net;
    const int64_t used = f->sequence.first[f->sequence.steps], unused = net->rows - used;
    for (int64_t block = 0; unused && block < net->cells * net->blocks; block++)
        memset(saved_records(net, &f->saved, 0) + (block * net->rows + used) * RECORD, 0,
               unused * RECORD * sizeof(float));
    for (int layer = 0; layer < net->layers; layer++) plane_zero(layer_output(f, layer), used, unused);
}

static bool run(struct call *call, void *job) {
    struct forward *f = job;
    lay_out(call, f, (struct arena){.base = call->shared});
    if (!sequence_read(call, &f->sequence)) return false;
    f->chunks = chunk_count(f->sequence.steps, f->chunk_steps);
    for (int cell = 0; cell < f->net.cells; cell++)
        if (!matrices_bind(call, f->cells[cell].matrices)) return false;
    crew_run(call, run_cells, f);
    if (f->saving) clear_unused_rows(f);
    if (f->saved.copied) transfer(&call->out[OUT_SAVED], &f->saved.dense, STORE);
    return true;
}

const struct op lstm_op = {
    OP_RECORD("lstm", "Stacked LSTM layers, with or without projection.", kDLCPU, inputs, outputs, attrs, samples),
    sizeof(struct forward), check, schedule, run};
