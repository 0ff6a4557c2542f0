/* Which inputs a plan holds, and the digests that identify them. */
#include "dlpack_bridge/view.h"
#include "registry/lib/internal.h"
#include "registry/lib/schema.h"

#include <stdlib.h>
#include <string.h>

enum { CHUNK_BYTES = 64 << 10, GATHER_BYTES = 4 << 10, BYTES_PER_WORKER = 256 << 10 };

static bool is_constant(const struct held *held, size_t input) {
    const TenonArg *arg = &held->call->inputs[input];
    return arg->tensor && (arg->flags & TENON_ARG_CONSTANT);
}

static bool is_variable_weight(const struct held *held, size_t input) {
    const TenonOperator *op = held->op;
    if (!held->call->inputs[input].tensor || is_constant(held, input) || op->device_type != kDLCPU) return false;
    const TenonArgSpec *spec = schema_spec(op->inputs, op->input_count, input);
    return spec && (spec->flags & TENON_SPEC_WEIGHT);
}

void held_survey(const struct held *held, bool *constants, bool *weights) {
    for (size_t i = 0; i < held->call->input_count; i++) {
        *constants = *constants || is_constant(held, i);
        *weights = *weights || is_variable_weight(held, i);
    }
}

/* Whether only its contents can identify an input. */
static bool is_hashed(const struct held *held, size_t input) {
    if (held->hold == HOLD_FOR_LAYER) return is_constant(held, input) && held->op->device_type == kDLCPU;
    return held->hold == HOLD_WEIGHTS_TOO && is_variable_weight(held, input);
}

bool held_has(const struct held *held, size_t input) {
    return is_constant(held, input) || is_hashed(held, input);
}

const void *held_address(const struct held *held, size_t input) {
    const DLTensor *tensor = held->call->inputs[input].tensor;
    return held_has(held, input) && tensor->data ? (const char *)tensor->data + tensor->byte_offset : NULL;
}

static bool read_input(const struct held *held, size_t input, struct view *view) {
    return view_from_arg(view, &held->call->inputs[input], VIEW_DATA, NULL, 0) == TENON_OK;
}

/* A tensor's elements in the order of memory, as equal runs of adjacent bytes. Axes go from the innermost. */
struct runs {
    const char *first;
    int64_t run_bytes, bytes;
    int ndim;
    int64_t shape[TENON_MAX_RANK], step[TENON_MAX_RANK];
};

static struct runs runs_of(const struct view *logical) {
    const struct view view = view_physical(logical);
    struct runs runs = {.first = view.data, .run_bytes = view.item, .bytes = view.data ? view.item : 0};
    for (int d = 0; d < view.ndim && view.data; d++) {
        if (view.shape[d] == 1 || view.stride[d] == 0) continue;
        const int64_t step = llabs(view.stride[d]) * view.item;
        if (view.stride[d] < 0) runs.first -= step * (view.shape[d] - 1);
        int at = runs.ndim++;
        for (; at > 0 && runs.step[at - 1] > step; at--) {
            runs.step[at] = runs.step[at - 1];
            runs.shape[at] = runs.shape[at - 1];
        }
        runs.step[at] = step;
        runs.shape[at] = view.shape[d];
        runs.bytes *= view.shape[d];
    }
    int joined = 0;
    while (joined < runs.ndim && runs.step[joined] == runs.run_bytes) runs.run_bytes *= runs.shape[joined++];
    runs.ndim -= joined;
    memmove(runs.shape, runs.shape + joined, runs.ndim * sizeof(int64_t));
    memmove(runs.step, runs.step + joined, runs.ndim * sizeof(int64_t));
    return runs;
}

/* Where byte `at` of the runs lies, and how many follow it in its run. */
static const char *locate(const struct runs *runs, int64_t at, int64_t *adjacent) {
    const char *place = runs->first + at % runs->run_bytes;
    *adjacent = runs->run_bytes - at % runs->run_bytes;
    at /= runs->run_bytes;
    for (int d = 0; d < runs->ndim; at /= runs->shape[d++]) place += at % runs->shape[d] * runs->step[d];
    return place;
}

static void gather(const struct runs *runs, int64_t at, int64_t bytes, char *to) {
    for (int64_t done = 0, adjacent; done < bytes;) {
        const char *from = locate(runs, at + done, &adjacent);
        if (adjacent < runs->run_bytes || adjacent >= bytes - done) {
            adjacent = adjacent < bytes - done ? adjacent : bytes - done;
            memcpy(to + done, from, adjacent);
            done += adjacent;
            continue;
        }
        /* Whole runs along the innermost axis need no division. */
        int64_t left = runs->shape[0] - (at + done) / adjacent % runs->shape[0];
        for (int64_t i = 0; i < left && adjacent <= bytes - done; i++, done += adjacent)
            memcpy(to + done, from + i * runs->step[0], adjacent);
    }
}

/* The digest of the contents is a sum over pieces, each hashed with its position, so any worker may take any. */
static void add_chunk(struct digest *sum, const struct runs *runs, size_t input, int64_t chunk) {
    const int64_t end = runs->bytes - chunk * CHUNK_BYTES < CHUNK_BYTES ? runs->bytes : (chunk + 1) * CHUNK_BYTES;
    char gathered[GATHER_BYTES];
    for (int64_t at = chunk * CHUNK_BYTES, bytes; at < end; at += bytes) {
        const char *piece = locate(runs, at, &bytes);
        const bool short_runs = runs->ndim > 0 && runs->run_bytes < GATHER_BYTES / 4;
        if (short_runs) bytes = GATHER_BYTES;
        if (bytes > end - at) bytes = end - at;
        if (short_runs) gather(runs, at, bytes, gathered);
        const struct digest contents = digest_of(short_runs ? gathered : piece, bytes);
        const uint64_t placed[] = {contents.low, contents.high, input, at};
        const struct digest term = digest_of(placed, sizeof placed);
        sum->low += term.low;
        sum->high += term.high;
    }
}

struct hashing {
    const struct held *held;
    int64_t workers;
    _Atomic uint64_t low, high;
};

static void hash_share(void *closure, int64_t worker) {
    struct hashing *job = closure;
    struct digest sum = {0};
    for (size_t i = 0, turn = worker; i < job->held->call->input_count; i++) {
        struct view view;
        if (!is_hashed(job->held, i) || !read_input(job->held, i, &view)) continue;
        const struct runs runs = runs_of(&view);
        const int64_t chunks = (runs.bytes + CHUNK_BYTES - 1) / CHUNK_BYTES;
        const int64_t share = (int64_t)(turn++ % job->workers); /* so that odd chunks go round */
        for (int64_t chunk = chunks * share / job->workers; chunk < chunks * (share + 1) / job->workers; chunk++)
            add_chunk(&sum, &runs, i, chunk);
    }
    job->low += sum.low;
    job->high += sum.high;
}

static struct digest hash_weights(const struct held *held, const TenonContext *context) {
    const size_t bytes = held->hashed_bytes;
    const int64_t useful = (int64_t)(bytes / BYTES_PER_WORKER > 1024 ? 1024 : bytes / BYTES_PER_WORKER);
    struct hashing job = {.held = held, .workers = useful < context->concurrency ? useful : context->concurrency};
    if (job.workers > 1) {
        context->parallel_for(context->pool, job.workers, hash_share, &job);
    } else {
        job.workers = 1;
        hash_share(&job, 0);
    }
    return (struct digest){job.low, job.high};
}

/* Chains an input's metadata onto a digest. */
static struct digest describe(struct digest before, const struct held *held, size_t input, const struct view *view) {
    uint64_t words[8 + 2 * TENON_MAX_RANK] = {before.low, before.high, input, view->block, view->lane_stride};
    words[5] = is_hashed(held, input) ? 0 : (uintptr_t)view->data;
    memcpy(&words[6], &view->dl_dtype, sizeof(DLDataType));
    memcpy(&words[7], &held->call->inputs[input].tensor->device, sizeof(DLDevice));
    for (int d = 0; d < view->ndim; d++) {
        words[8 + 2 * d] = view->shape[d];
        words[9 + 2 * d] = view->shape[d] > 1 ? view->stride[d] : 0;
    }
    return digest_of(words, (8 + 2 * view->ndim) * sizeof(uint64_t));
}

bool held_describe(struct held *held) {
    static _Atomic uint64_t unshared_layers;
    uint64_t variant = held->hold == HOLD_FOR_LAYER;
    /* What lies on another device cannot be hashed here, and its address may be used again. */
    if (variant && held->op->device_type != kDLCPU) variant += ++unshared_layers;
    const uint64_t head[] = {(uintptr_t)held->op, held->call->input_count, variant};
    held->kind = digest_of(head, sizeof head);
    uint64_t place[] = {0, 0};
    for (size_t i = 0; i < held->call->input_count; i++) {
        struct view view;
        if (!held_has(held, i)) continue;
        if (!read_input(held, i, &view)) return false;
        held->kind = describe(held->kind, held, i, &view);
        held->bytes += view_elements(&view) * view.item;
        if (!is_hashed(held, i)) continue;
        held->hashed_bytes += view_elements(&view) * view.item;
        place[1] = (uintptr_t)view.data;
        place[0] = digest_of(place, sizeof place).low;
    }
    held->place = held->kind.low ^ place[0];
    return true;
}

void held_identify(struct held *held, const TenonContext *context) {
    held->key = held->kind;
    if (held->hold == HOLD_CONSTANTS) return;
    const struct digest both[] = {held->kind, hash_weights(held, context)};
    held->key = digest_of(both, sizeof both);
}
