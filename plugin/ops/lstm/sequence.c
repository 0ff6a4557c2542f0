#include "plugin/ops/lstm/sequence.h"

#include "plugin/tile/copy.h"

#include <string.h>

/* ---- The order ---- */

void sequence_plan(const struct call *call, const struct network *net, struct sequence *s, struct arena *arena) {
    const int64_t item = sizeof(int64_t), steps = net->batch > 0 ? net->steps : 0;
    *s = (struct sequence){.net = net, .steps = steps};
    s->first = arena_take(arena, (steps + 1) * item);
    s->length = arena_take(arena, net->batch * item);
    if (call->in[IN_LENGTHS].present) s->sample = arena_take(arena, net->batch * item);
}

static int64_t integer_at(const struct view *view, int64_t index) {
    const char *at = view->data + index * view->stride[0] * view->item;
    return view->dtype == DTYPE_I32 ? *(const int32_t *)at : *(const int64_t *)at;
}

/* Both readers leave in first[t] the number of samples alive at step t, and 0 after the last. */
static bool read_batch_sizes(struct call *call, struct sequence *s) {
    const struct network *net = s->net;
    int64_t most = net->batch, rows = 0;
    for (int64_t step = 0; step < net->steps; step++) {
        const int64_t size = integer_at(&call->in[IN_BATCH_SIZES], step);
        if (size < 0 || size > most)
            return INVALID(call, "batch_sizes[%" PRId64 "] is %" PRId64 "; it must be from 0 to %" PRId64 ", %s", step,
                           size, most, step ? "the one before it" : "the batch of the states");
        if (step < s->steps) s->first[step] = size;
        rows += most = size;
    }
    return rows == net->rows ||
           INVALID(call, "batch_sizes adds up to %" PRId64 " but x has %" PRId64 " rows; they must be equal", rows,
                   net->rows);
}

/* A counting sort. */
static bool read_lengths(struct call *call, struct sequence *s) {
    const struct view *lengths = &call->in[IN_LENGTHS];
    const int64_t batch = s->net->batch;
    for (int64_t sample = 0; sample < batch; sample++) {
        const int64_t length = s->length[sample] = integer_at(lengths, sample);
        if (length < 0 || length > s->steps)
            return INVALID(call, "lengths[%" PRId64 "] is %" PRId64 "; it must be from 0 to the %" PRId64 " steps of x",
                           sample, length, s->steps);
        s->first[length]++;
    }
    for (int64_t length = s->steps - 1; length >= 0; length--) s->first[length] += s->first[length + 1];
    for (int64_t sample = batch - 1; sample >= 0; sample--) s->sample[--s->first[s->length[sample]]] = sample;
    if (s->steps > 0 && s->first[s->steps - 1] == batch) s->sample = NULL;
    return true;
}

bool sequence_read(struct call *call, struct sequence *s) {
    const struct network *net = s->net;
    const bool ragged = call->in[IN_LENGTHS].present;
    for (int64_t step = 0; step <= s->steps; step++) s->first[step] = ragged || step == s->steps ? 0 : net->batch;
    if ((ragged && !read_lengths(call, s)) || (net->packed && !read_batch_sizes(call, s))) return false;
    int64_t step = 0;
    for (int64_t sample = net->batch - 1; sample >= 0; sample--) {
        while (s->first[step] > sample) step++;
        s->length[sample] = step;
    }
    s->steps = step;
    for (int64_t t = 0, row = 0; t <= s->steps; t++) {
        const int64_t alive = s->first[t];
        s->first[t] = row;
        row += alive;
    }
    return true;
}

int64_t steps_per_chunk(const struct network *net, int64_t rows) {
    const int64_t steps = max64(net->steps, 1), most = max64(rows / max64(net->batch, 1), 1);
    return ceil_div(steps, ceil_div(steps, most));
}

struct chunk chunk_at(const struct sequence *s, int64_t chunk_steps, int64_t turn, bool descending) {
    const int64_t step = (descending ? chunk_count(s->steps, chunk_steps) - 1 - turn : turn) * chunk_steps;
    const int64_t end = min64(step + chunk_steps, s->steps);
    return (struct chunk){step, end - step, s->first[step], s->first[end] - s->first[step], descending};
}

/* ---- Copies ---- */

enum { PATCH_FLOATS = 8192 };

void transfer(const struct view *host, const struct view *own, enum transfer way) {
    if (view_elements(own) == 0) return;
    if (way == LOAD) copy_view(own, host);
    else copy_view(host, own);
}

void transfer_patch(const struct view *tensor, int64_t offset, const int64_t strides[2], struct plane plane,
                    const struct patch *patch, enum transfer way) {
    const int64_t shape[] = {patch->rows, patch->end - patch->first};
    offset += patch->row * strides[0] + patch->first * strides[1];
    struct view host = view_dense(tensor->data + offset * tensor->item, tensor->dtype, 2, shape);
    struct view own = view_dense(plane_from(plane, patch->row, patch->first).data, DTYPE_F32, 2, shape);
    memcpy(host.stride, strides, sizeof shape);
    own.stride[0] = plane.row;
    transfer(&host, &own, way);
}

struct rows_loop {
    const struct sequence *sequence;
    struct view tensor; /* (steps, batch, directions, output); a packed one has its rows as steps */
    struct plane rows;
    enum transfer way;
};

static struct view as_4d(const struct network *net, const struct view *tensor) {
    struct view view = *tensor;
    const int lead = net->packed ? 1 : 2;
    const int axes[4] = {!net->packed && net->batch_first, net->packed ? -1 : !net->batch_first,
                         tensor->ndim > lead + 1 ? lead : -1, tensor->ndim - 1};
    view.ndim = 4;
    for (int d = 0; d < 4; d++) {
        view.shape[d] = axes[d] < 0 ? 1 : tensor->shape[axes[d]];
        view.stride[d] = axes[d] < 0 ? 0 : tensor->stride[axes[d]];
    }
    return view;
}

struct plane rows_plan(const struct call *call, const struct network *net, const struct view *tensor, int64_t width,
                       struct arena *arena) {
    if (tensor->present && tensor->dtype == DTYPE_F32 && !call->in[IN_LENGTHS].present && net->rows * width > 0) {
        const struct view v = as_4d(net, tensor);
        const int64_t row = v.stride[v.shape[1] > 1], expected[] = {v.shape[1] * row, row, v.shape[3], 1};
        bool even = true;
        for (int d = 0; d < 4; d++) even &= v.shape[d] == 1 || v.stride[d] == expected[d];
        if (even) return (struct plane){(float *)v.data, net->rows > 1 ? row : width};
    }
    return arena_plane(arena, net->rows, width);
}

static struct view part_of(const struct view *tensor, int64_t step, int64_t steps, int64_t sample, int64_t samples) {
    struct view part = *tensor;
    part.data += (step * part.stride[0] + sample * part.stride[1]) * part.item;
    part.shape[0] = steps;
    part.shape[1] = samples;
    return part;
}

static void transfer_part(const struct rows_loop *loop, const struct view *part, int64_t row) {
    struct view own = view_dense(plane_from(loop->rows, row, 0).data, DTYPE_F32, 4, part->shape);
    own.stride[1] = loop->rows.row;
    own.stride[0] = part->shape[1] * own.stride[1];
    transfer(part, &own, loop->way);
}

static void zero_part(const struct view *part) {
    float zero = 0;
    struct view zeros = view_dense(&zero, DTYPE_F32, 4, part->shape);
    memset(zeros.stride, 0, sizeof zeros.stride);
    transfer(part, &zeros, STORE);
}

/* The patch is samples by steps. Unless samples are sorted, it is either whole steps or part of one. */
static void transfer_steps(const void *closure, const struct patch *patch, void *scratch) {
    const struct rows_loop *loop = closure;
    const struct sequence *s = loop->sequence;
    (void)scratch;
    if (!s->sample) {
        const struct view part =
            part_of(&loop->tensor, patch->first, patch->end - patch->first, patch->row, patch->rows);
        transfer_part(loop, &part, patch->first * loop->tensor.shape[1] + patch->row);
        return;
    }
    for (int64_t i = patch->row; i < patch->row + patch->rows; i++) {
        const int64_t end = clamp64(s->length[i], patch->first, patch->end);
        for (int64_t step = patch->first; step < end; step++) {
            const struct view part = part_of(&loop->tensor, step, 1, s->sample[i], 1);
            transfer_part(loop, &part, s->first[step] + i);
        }
        if (end == patch->end || loop->way == LOAD || loop->tensor.add_to) continue;
        const struct view padding = part_of(&loop->tensor, end, patch->end - end, s->sample[i], 1);
        zero_part(&padding);
    }
}

void transfer_rows(struct worker *worker, const struct sequence *s, const struct view *tensor, struct plane rows,
                   enum transfer way) {
    if (!tensor->present || view_elements(tensor) == 0 || tensor->data == (char *)rows.data) return;
    const struct rows_loop loop = {s, as_4d(s->net, tensor), rows, way};
    const int64_t *shape = loop.tensor.shape, height = ceil_div(PATCH_FLOATS, shape[2] * shape[3]);
    crew_for(worker, (struct grid){shape[1], shape[0], height, max64(height / shape[1], 1), false}, transfer_steps,
             &loop);
}

struct grid state_grid(const struct worker *worker, const struct network *net) {
    const int64_t width = round_up(max64(ceil_div(net->hidden, crew_size(worker)), 4 * UNITS), UNITS);
    return (struct grid){net->batch, net->hidden, ceil_div(PATCH_FLOATS, width), width, false};
}

struct patch output_share(const struct network *net, const struct patch *patch) {
    const int64_t first = round_up(patch->first * net->output / net->hidden, UNITS);
    const int64_t end = round_up(patch->end * net->output / net->hidden, UNITS);
    return (struct patch){patch->row, patch->rows, min64(first, net->output), min64(end, net->output)};
}

/* Zeroes what loading a patch leaves out: its padding, or all of it if there is no tensor. */
static void zero_rest(const struct view *tensor, struct plane plane, const struct patch *patch) {
    const int64_t first = tensor->present ? patch->end : patch->first, count = round_up(patch->end, UNITS) - first;
    for (int64_t i = 0; i < patch->rows && count > 0 && patch->first < patch->end; i++)
        memset(plane_from(plane, patch->row + i, first).data, 0, count * sizeof(float));
}

void transfer_state(const struct sequence *s, const struct view *tensor, int cell, struct plane state,
                    const struct patch *patch, enum transfer way) {
    if (way == LOAD) zero_rest(tensor, state, patch);
    if (!tensor->present) return;
    struct patch run = {.rows = s->sample ? 1 : patch->rows, patch->first, patch->end};
    for (run.row = patch->row; run.row < patch->row + patch->rows; run.row += run.rows) {
        const int64_t moved = s->sample ? s->sample[run.row] - run.row : 0;
        transfer_patch(tensor, cell * tensor->stride[0] + moved * tensor->stride[1], tensor->stride + 1, state, &run,
                       way);
    }
}

void load_gate_vector(const struct view *tensor, int gates, struct plane to, const struct patch *patch) {
    const struct patch rows = {0, gates, patch->first, patch->end};
    zero_rest(tensor, to, &rows);
    if (!tensor->present) return;
    const int64_t strides[] = {tensor->shape[0] / gates * tensor->stride[0], tensor->stride[0]};
    transfer_patch(tensor, 0, strides, to, &rows, LOAD);
}

struct gates cell_gates(const struct network *net, struct plane peephole) {
    struct gates gates = {.clip = net->clip};
    for (int gate = 0; peephole.data && gate < GATES; gate++)
        if (gate != GATE_G) gates.peephole[gate] = plane_from(peephole, peephole_place(net, gate), 0).data;
    return gates;
}

/* ---- The saved tensor ---- */

void saved_plan(const struct view *tensor, struct saved *saved, struct arena *arena) {
    if (!tensor->present) return;
    saved->dense = view_dense(tensor->data, DTYPE_F32, tensor->ndim, tensor->shape);
    saved->copied = view_elements(tensor) == 0; /* its data may be NULL */
    for (int d = 0; d < tensor->ndim; d++)
        saved->copied |= tensor->shape[d] > 1 && tensor->stride[d] != saved->dense.stride[d];
    if (saved->copied) saved->dense.data = (char *)arena_floats(arena, view_elements(tensor));
}

float *saved_records(const struct network *net, const struct saved *saved, int cell) {
    return (float *)saved->dense.data + cell * net->blocks * net->rows * RECORD;
}

struct plane saved_output(const struct network *net, const struct saved *saved, int layer) {
    const int64_t width = net->directions * net->output;
    return (struct plane){saved_records(net, saved, net->cells) + layer * net->rows * width, width};
}
