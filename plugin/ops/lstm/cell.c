#include "plugin/ops/lstm/cell.h"

void cell_plan(struct call *call, const struct forward *f, int index, struct cell *cell, struct arena *arena) {
    const struct network *net = &f->net;
    const int first = SEQUENCE_INPUTS + index * CELL_ARGS;
    const int64_t chunk_rows = min64(f->chunk_steps * net->batch, net->rows);
    *cell = (struct cell){.forward = f, .index = index};
    struct matrix *m = cell->matrices;
    m[INPUT] = (struct matrix){.input = first + WEIGHT_IH, .gate_place = net->gate_place};
    m[RECURRENT] = (struct matrix){.input = first + WEIGHT_HH, .gate_place = net->gate_place};
    m[PROJECTION] = (struct matrix){.input = first + WEIGHT_HR, .fine = true};
    for (int i = 0; i < MATRICES; i++) {
        m[i].storage = f->storage;
        matrix_plan(call, &m[i], net, i == INPUT ? f->chunk_steps : 1, arena);
    }
    cell->bias = arena_plane(arena, 2 * GATES, net->hidden);
    if (cell_arg(net, index, PEEPHOLE)->present) cell->peephole = arena_plane(arena, 3, net->hidden);
    for (int i = 0; i < 2; i++) cell->h[i] = arena_plane(arena, net->batch, net->output);
    cell->c = arena_plane(arena, net->batch, net->hidden);
    if (net->projected) cell->m = arena_plane(arena, net->batch, net->hidden);
    if (!f->saving) cell->records = arena_floats(arena, net->blocks * chunk_rows * RECORD);
}

/* ---- Before the first step and after the last ---- */

static void load_vectors(const struct cell *cell, const struct patch *patch) {
    const struct view *args = cell_arg(&cell->forward->net, cell->index, 0);
    const struct plane second = plane_from(cell->bias, GATES, 0);
    load_gate_vector(&args[BIAS_IH], GATES, cell->bias, patch);
    load_gate_vector(&args[BIAS_HH], GATES, second, patch);
    lstm_gates_kernels()->add(&cell->bias, &second, &(struct patch){0, GATES, patch->first, patch->end});
    if (cell->peephole.data) load_gate_vector(&args[PEEPHOLE], 3, cell->peephole, patch);
}

static void load_state(const void *closure, const struct patch *patch, void *scratch) {
    const struct cell *cell = closure;
    const struct forward *f = cell->forward;
    const struct patch share = output_share(&f->net, patch);
    (void)scratch;
    if (patch->row == 0) load_vectors(cell, patch);
    transfer_state(&f->sequence, &f->call->in[IN_C0], cell->index, cell->c, patch, LOAD);
    /* In reverse, a sample may start at an odd step. */
    for (int i = 0; i <= cell_is_reverse(&f->net, cell->index); i++)
        transfer_state(&f->sequence, &f->call->in[IN_H0], cell->index, cell->h[i], &share, LOAD);
}

static int last_h(const struct cell *cell, int64_t sample) {
    const struct forward *f = cell->forward;
    return cell_is_reverse(&f->net, cell->index) ? 1 : (int)(f->sequence.length[sample] % 2);
}

static void store_state(const void *closure, const struct patch *patch, void *scratch) {
    const struct cell *cell = closure;
    const struct forward *f = cell->forward;
    (void)scratch;
    transfer_state(&f->sequence, &f->call->out[OUT_CN], cell->index, cell->c, patch, STORE);
    for (struct patch run = output_share(&f->net, patch); run.row < patch->row + patch->rows; run.row += run.rows) {
        const int which = last_h(cell, run.row);
        for (run.rows = 1; run.row + run.rows < patch->row + patch->rows; run.rows++)
            if (last_h(cell, run.row + run.rows) != which) break;
        transfer_state(&f->sequence, &f->call->out[OUT_HN], cell->index, cell->h[which], &run, STORE);
    }
}

/* ---- Steps ---- */

struct step {
    const struct cell *cell;
    struct chunk chunk;
    struct gates_forward gates;
    struct plane in, out; /* the rows of the chunk, or of the step */
    struct plane old_h, new_h;
    enum dtype dtype; /* of h */
};

static void multiply_input(const void *closure, const struct patch *patch, void *scratch) {
    const struct step *s = closure;
    (void)scratch;
    matrix_multiply_gates(&s->cell->matrices[INPUT], s->in, &s->gates.gates, patch, false);
}

static void update_units(const void *closure, const struct patch *patch, void *scratch) {
    const struct step *s = closure;
    if (s->chunk.steps == 1) multiply_input(s, patch, scratch);
    matrix_multiply_gates(&s->cell->matrices[RECURRENT], s->old_h, &s->gates.gates, patch, true);
    lstm_gates_kernels()->forward(&s->gates, patch);
    if (!s->cell->m.data) lstm_gates_kernels()->emit(&s->new_h, &s->out, s->dtype, patch);
}

static void project(const void *closure, const struct patch *patch, void *scratch) {
    const struct step *s = closure;
    (void)scratch;
    matrix_multiply(&s->cell->matrices[PROJECTION], s->cell->m, s->new_h, patch, false);
    lstm_gates_kernels()->emit(&s->new_h, &s->out, s->dtype, patch);
}

static void run_steps(struct worker *worker, const struct step *start) {
    const struct cell *cell = start->cell;
    const struct sequence *sequence = &cell->forward->sequence;
    struct step s = *start;
    /* A chunk of one step multiplies its input in the same patches, so the larger product sets their size. */
    const bool input_leads = s.chunk.steps == 1 && cell->matrices[INPUT].k > cell->matrices[RECURRENT].k;
    const struct matrix *gates = &cell->matrices[input_leads ? INPUT : RECURRENT];
    for (int64_t turn = 0; turn < s.chunk.steps; turn++) {
        const int64_t t = chunk_step(&s.chunk, turn), row = sequence->first[t] - s.chunk.row;
        s.old_h = cell->h[t % 2];
        s.new_h = cell->h[1 - t % 2];
        s.out = plane_from(start->out, row, 0);
        s.gates.gates.records = start->gates.gates.records + row * RECORD;
        s.gates.gates.ahead = records_ahead(sequence, &s.chunk, t);
        s.gates.gates.m = cell->m.data ? cell->m : s.new_h;
        crew_for(worker, matrix_grid(gates, samples_at(sequence, t), t), update_units, &s);
        if (cell->m.data)
            crew_for(worker, matrix_grid(&cell->matrices[PROJECTION], samples_at(sequence, t), t), project, &s);
    }
}

static void run_steps_alone(const void *start, const struct patch *patch, void *scratch) {
    (void)patch;
    run_steps(&(struct worker){.scratch = scratch}, start);
}

static struct step start_chunk(const struct cell *cell, int64_t turn) {
    const struct forward *f = cell->forward;
    const struct network *net = &f->net;
    const int layer = cell->index / net->directions;
    const struct chunk chunk = chunk_at(&f->sequence, f->chunk_steps, turn, cell_is_reverse(net, cell->index));
    struct step s = {.cell = cell,
                     .chunk = chunk,
                     .gates = {.gates = cell_gates(net, cell->peephole), .c = cell->c, .save = f->saving},
                     .in = plane_from(layer ? layer_output(f, layer - 1) : f->x, chunk.row, 0),
                     .out = plane_from(layer_output(f, layer), chunk.row, cell->index % net->directions * net->output),
                     .dtype = f->call->in[IN_X].dtype};
    s.gates.gates.records = f->saving ? saved_records(net, &f->saved, cell->index) + chunk.row * RECORD : cell->records;
    s.gates.gates.block_stride = (f->saving ? net->rows : chunk.rows) * RECORD;
    for (int gate = 0; gate < GATES; gate++) s.gates.bias[gate] = plane_from(cell->bias, net->gate_place[gate], 0).data;
    return s;
}

void cell_start(struct worker *worker, const struct cell *cell) {
    matrices_prepare(worker, cell->matrices);
    crew_for(worker, state_grid(worker, &cell->forward->net), load_state, cell);
}

void cell_advance(struct worker *worker, const struct cell *cell, int64_t turn) {
    const struct forward *f = cell->forward;
    const struct step start = start_chunk(cell, turn);
    if (start.chunk.steps > 1)
        crew_for(worker, matrix_grid(&cell->matrices[INPUT], start.chunk.rows, 0), multiply_input, &start);
    if (f->short_steps) crew_for(worker, grid_of_columns(1, 1), run_steps_alone, &start);
    else run_steps(worker, &start);
    if (turn == f->chunks - 1) crew_for(worker, state_grid(worker, &f->net), store_state, cell);
}
