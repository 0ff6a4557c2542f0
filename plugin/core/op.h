/* What an operator implements, and what it may call. The core turns the five functions of the ABI into an
 * operator's three, after checking all that the schema and DLPack alone decide.
 *
 * A function here that returns bool returns false once the call has failed. The first failure sticks, and
 * accessors then return harmless values, so a run of them needs one test of call->status at its end. */
#ifndef TENON_OP_H
#define TENON_OP_H

#include "dlpack_bridge/view.h"
#include "plugin/core/arith.h"

#include <inttypes.h>

enum { MAX_ATTRS = 24, MAX_ARGS = 4096, MAX_WORKERS = 256 };

enum mode { MODE_INFER, MODE_CREATE, MODE_QUERY, MODE_RUN };

/* What ties a call that an operator makes, such as a graph's LSTM, to its own. All zero in a host's call. */
struct nesting {
    struct call *parent;
    const bool *constant; /* for each input: whether it stays unchanged while the parent's plan lives */
    uint64_t key;         /* tells those inputs from the others of that plan */
};

struct call {
    const TenonOperator *op;
    enum mode mode;
    TenonStatus status;
    TenonContext context;
    TenonPlan *plan;
    const TenonCall *given;

    /* At least one view for each spec, in whole repeated groups; see `present`. Take `data` only in run, where it
     * is aligned to its element. In infer an output holds only the host's requests (`dtype`, DTYPE_OTHER with `item` 0
     * for none, and `block`) until call_output describes it. In create none is present. */
    struct view *in, *out;
    int in_count, out_count;
    const TenonAttr *attrs[MAX_ATTRS]; /* in the schema's order, defaults filled in */

    /* Set by schedule. */
    const char *algorithm; /* for the log */
    size_t shared_bytes;   /* workspace for the whole call */
    size_t worker_bytes;   /* and for each worker */
    int64_t max_workers;   /* how many can be kept busy; 1 unless set */
    bool reuse_weights;    /* TENON_NEEDS_REUSE_WEIGHTS */

    /* Set for run. Workspace is aligned to 64 bytes. */
    int workers;
    char *shared;
    char *scratch;

    struct allocation *allocations; /* records.c */
    struct record *record;
    struct nesting nesting;
};

/* `job` is job_bytes of zeroed memory that lasts for one call and carries what each step works out. */
struct op {
    TenonOperator record;
    size_t job_bytes;
    /* Checks attributes and input metadata, and calls call_output for each output. In infer and create any
     * dimension may be TENON_UNKNOWN. */
    bool (*check)(struct call *call, void *job);
    /* Chooses the algorithm and the tiles, from shapes alone, and states the workspace. */
    bool (*schedule)(struct call *call, void *job);
    /* Computes. Whatever can fail comes before the first write to an output. Neither it nor schedule is
     * called when every output is empty or absent. */
    bool (*run)(struct call *call, void *job);
};

/* ---- The record (entry.c) ---- */

TenonStatus op_infer(const TenonOperator *self, const TenonCall *given, const TenonContext *context);
TenonStatus op_create(const TenonOperator *self, const TenonCall *given, const TenonContext *context, TenonPlan **plan);
TenonStatus op_query(const TenonOperator *self, TenonPlan *plan, const TenonCall *given, const TenonContext *context,
                     TenonNeeds *needs);
TenonStatus op_run(const TenonOperator *self, TenonPlan *plan, const TenonCall *given, const TenonContext *context);
void op_destroy(const TenonOperator *self, TenonPlan *plan);

/* Infers a nested call (MODE_INFER), or checks and schedules it (MODE_QUERY). `given` must outlive it. A failure
 * fails only the nested call, whose context holds the message. Returns NULL when the parent has failed. */
struct call *nested_begin(const struct op *op, enum mode mode, const TenonCall *given, struct nesting nesting);

/* Runs a scheduled one, whose views have got their data, on a parent's workers and their scratch. */
bool nested_run(struct call *call, struct call *parent, char *shared);

/* What the kernels run on, such as "avx512", for the log. Each plugin defines it beside its table. */
const char *plugin_target(void);

/* A version rises when a released schema gains something. */
#define OP_RECORD(...) OP_RECORD_AT(1, __VA_ARGS__)
#define OP_RECORD_AT(version_, name_, doc_, device_, inputs_, outputs_, attrs_, samples_)                             \
    {                                                                                                                 \
        .size = TENON_OPERATOR_SIZE, .name = (name_), .doc = (doc_), .version = (version_), .device_type = (device_), \
        .inputs = (inputs_), .input_count = COUNT_OF(inputs_), .outputs = (outputs_),                                 \
        .output_count = COUNT_OF(outputs_), .attrs = (attrs_), .attr_count = COUNT_OF(attrs_), .samples = (samples_), \
        .sample_count = COUNT_OF(samples_), .infer = op_infer, .create = op_create, .query = op_query, .run = op_run, \
        .destroy = op_destroy                                                                                         \
    }

/* Attribute specs: with one number as the default, with a word, or with none. */
#define INT_ATTR(name, value, doc) \
    { {name, TENON_ATTR_INTS, 1, (const int64_t[]){value}}, doc }
#define FLOAT_ATTR(name, value, doc) \
    { {name, TENON_ATTR_FLOATS, 1, (const double[]){value}}, doc }
#define STRING_ATTR(name, value, doc) \
    { {name, TENON_ATTR_STRING, sizeof(value) - 1, value}, doc }
#define EMPTY_ATTR(name, type, doc) \
    { {name, type, 0, NULL}, doc }

/* ---- Failing and logging (report.c) ---- */

/* Fails the call with "<operator>: <message>". Only the calling thread may use it, never a task. */
__attribute__((format(printf, 3, 4))) bool call_fail(struct call *call, TenonStatus status, const char *format, ...);
#define INVALID(call, ...) (call_fail(call, TENON_INVALID, __VA_ARGS__), false)
#define UNSUPPORTED(call, ...) (call_fail(call, TENON_UNSUPPORTED, __VA_ARGS__), false)

/* Whether anybody reads the log; a line for it, from the calling thread; and its clock, in milliseconds. */
bool log_wanted(const struct call *call);
void log_line(const struct call *call, const char *line);
double log_clock(void);

/* ---- Arguments (args.c) ---- */

/* An argument's name in messages: "bias", or "weight_hh[2]" in a repeated group. */
struct short_text arg_name(const struct call *call, const struct view *view);

/* Whether two dimensions can be equal. */
static inline bool dims_match(int64_t a, int64_t b) {
    return a == b || a == TENON_UNKNOWN || b == TENON_UNKNOWN;
}

/* These pass an absent argument. A dtype outside the mask of DTYPE_BIT values is unsupported. */
#define DTYPE_BIT(dtype) (1U << (dtype))
bool expect_dtype(struct call *call, const struct view *view, unsigned mask);
bool expect_shape(struct call *call, const struct view *view, int ndim, const int64_t *shape);

/* States what output `index` is. Infer passes that on to the host, with dense strides: channels-last if
 * asked. Query and run hold the host's tensor to it. An absent output passes. */
bool call_output(struct call *call, int index, DLDataType dtype, int ndim, const int64_t *shape, bool channels_last);

/* ---- Attributes, by their index in the schema (attrs.c) ---- */

/* Whether it has any value, given or by default. */
static inline bool attr_present(const struct call *call, int index) {
    return call->attrs[index]->count > 0;
}

int64_t attr_int(struct call *call, int index, int64_t least, int64_t most);
double attr_float(struct call *call, int index);

/* One value for each of `rank` axes, or one for all, each from `least` to 2^56. They go to the end of
 * out[3], and the axes before them get `unit`. */
void attr_axes(struct call *call, int index, int rank, int64_t least, int64_t unit, int64_t out[3]);

/* The position of its word, in any letter case, among `words`, which are separated by ", ". */
int attr_choice(struct call *call, int index, const char *words);
int word_position(const char *words, const char *text, size_t text_length); /* -1 if it is none of them */

/* ---- Constants and their packed forms (plan.c) ---- */

/* Whether the plan holds this input. If so, call->in[input] views the plan's row-major copy. */
bool input_is_constant(const struct call *call, int input);

/* Returns a packed form of constant inputs, aligned to 64 bytes, which lives as long as the plan. `key`
 * holds all that its contents depend on, with no padding bytes. On first need `fill` makes it, and may use
 * call_parallel. Returns NULL when the call has failed. */
const void *plan_pack(struct call *call, const void *key, size_t key_bytes, size_t bytes,
                      void (*fill)(struct call *call, void *job, void *pack), void *job);

/* ---- Memory for working out a schedule (records.c) ---- */

/* Zeroed, until the host's call returns. Returns NULL when the call has failed. */
void *call_allocate(struct call *call, size_t bytes);

/* If the call has a plan and succeeds, the plan keeps all that memory, for the latest few keys. A later call that has
 * allocated nothing gets it to itself, and `root` with it, or else NULL; it is then kept again. */
bool call_keep(struct call *call, uint64_t key, void *root);
void *call_resume(struct call *call, uint64_t key);

/* ---- The host's threads (parallel.c) ---- */

/* `scratch` is the worker's own worker_bytes. */
typedef void (*tile_fn)(void *job, int64_t tile, void *scratch);

/* Equal to `for (tile = 0; tile < count; tile++) fn(job, tile, scratch)`, on up to call->workers workers.
 * Each starts on its own range of tiles, the same one on every call, and then helps the others. */
void call_parallel(const struct call *call, int64_t count, tile_fn fn, void *job);

#endif
