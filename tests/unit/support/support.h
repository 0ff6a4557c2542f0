/* What the operator tests share: seeded random numbers, tensors in awkward layouts, and a small host that
 * drives the plugin's table. It shares no arithmetic with the plugin. */
#ifndef TENON_TEST_SUPPORT_H
#define TENON_TEST_SUPPORT_H

#include <CUnit/CUnit.h>
#include <stdbool.h>
#include <tenon/plugin.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* ---- Running tests (main.c) ---- */

/* Runs the tests, or those whose names hold argv[1]. Each starts from the same seed: TENON_TEST_SEED, or 1. */
int run_tests(int argc, char **argv, const CU_TestInfo *tests, size_t count);
#define TEST(function) \
    { #function, function }
#define TEST_MAIN(...)                                        \
    int main(int argc, char **argv) {                         \
        const CU_TestInfo tests[] = {__VA_ARGS__};            \
        return run_tests(argc, argv, tests, COUNT_OF(tests)); \
    }

int64_t random_int(int64_t least, int64_t most);
double random_real(void); /* in [-1, 1) */

static inline bool one_in(int n) {
    return random_int(1, n) == 1;
}

/* ---- Tensors (tensor.c) ---- */

#define F32 ((DLDataType){kDLFloat, 32, 1})
#define F64 ((DLDataType){kDLFloat, 64, 1})
#define F16 ((DLDataType){kDLFloat, 16, 1})
#define BF16 ((DLDataType){kDLBfloat, 16, 1})
#define I8 ((DLDataType){kDLInt, 8, 1})
#define U8 ((DLDataType){kDLUInt, 8, 1})
#define I32 ((DLDataType){kDLInt, 32, 1})
#define I64 ((DLDataType){kDLInt, 64, 1})

enum layout {
    ROW_MAJOR,
    CHANNELS_LAST,
    SCRAMBLED, /* permuted, with gaps, negative strides, junk strides on unit axes, at times misaligned */
    BLOCKED_8,
    BLOCKED_16
};

static inline enum layout random_strided(void) {
    return (enum layout)random_int(ROW_MAJOR, SCRAMBLED);
}

static inline enum layout random_layout(void) {
    return (enum layout)random_int(ROW_MAJOR, BLOCKED_16);
}

/* Its memory lies against a guard page at one end or the other, and starts out as 0xFF bytes (NaN). */
struct tensor {
    DLTensor dl;
    uint32_t flags; /* TENON_ARG_*, for the test to set */
    int block;      /* 0 unless blocked */
    int ndim;       /* ndim, shape and count are logical: no lanes, no padding */
    int64_t shape[TENON_MAX_RANK], count;
    int64_t dl_shape[TENON_MAX_RANK], dl_strides[TENON_MAX_RANK];
    char *memory; /* the accessible pages */
    size_t memory_bytes;
    struct tensor *next;
};

/* SHAPE(2, 3) stands for the two arguments ndim and shape. */
#define SHAPE(...) (int)COUNT_OF(((int64_t[]){__VA_ARGS__})), ((int64_t[]){__VA_ARGS__})

struct tensor *tensor_new(DLDataType dtype, int ndim, const int64_t *shape, enum layout layout);
struct tensor *tensor_random(DLDataType dtype, int ndim, const int64_t *shape, enum layout layout);
struct tensor *tensor_of(DLDataType dtype, int ndim, const int64_t *shape, const double *values);

/* Frees every tensor made so far. run_tests calls it after each test. */
void tensors_free(void);

/* `index` is the row-major position in the logical shape. */
void *tensor_at(const struct tensor *tensor, int64_t index);
double tensor_get(const struct tensor *tensor, int64_t index);
void tensor_set(struct tensor *tensor, int64_t index, double value);

/* All values in row-major order, valid until tensors_free. */
double *tensor_values(const struct tensor *tensor);

/* Zeroed doubles, valid until tensors_free. */
double *doubles_new(int64_t count);

/* The nearest value of that dtype, ties to even. */
double round_to(DLDataType dtype, double value);

/* Whether each value is within `tolerance` of the expected one, plus one rounding for bf16 and f16, with
 * NaN and infinities in the same cells, and whether a blocked tensor's padding is zero. Prints the first miss. */
bool tensor_matches(const struct tensor *tensor, const double *expected, double tolerance);
bool tensors_identical(const struct tensor *a, const struct tensor *b);

/* The largest finite magnitude. */
double max_abs(const double *values, int64_t count);

TenonArg tensor_arg(struct tensor *tensor);

/* ---- The host (host.c) ---- */

enum { MAX_TEST_ARGS = 64 };

#define INTS(name, ...) \
    ((TenonAttr){name, TENON_ATTR_INTS, COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__}})
#define INT_LIST(name, count, values) ((TenonAttr){name, TENON_ATTR_INTS, count, values})
#define FLOATS(name, ...) \
    ((TenonAttr){name, TENON_ATTR_FLOATS, COUNT_OF(((double[]){__VA_ARGS__})), (double[]){__VA_ARGS__}})
#define STRING(name, text) ((TenonAttr){name, TENON_ATTR_STRING, (uint32_t)strlen(text), text})

enum order { ORDER_THREADS, ORDER_REVERSED };

/* A call as a test writes it. Unused entries stay NULL. */
struct test_call {
    const char *op;
    struct tensor *inputs[MAX_TEST_ARGS];
    struct tensor *outputs[MAX_TEST_ARGS];
    TenonAttr attrs[24];
    int threads; /* 0: no parallel-for */
    enum order order;
    char message[512]; /* why it failed */
    char log[1024];    /* the last line logged */
    int log_lines;
};

const TenonOperator *find_operator(const char *name);

/* Creates, queries, runs and destroys. Inputs are write-protected, constant ones are unreadable after
 * create, and the workspace is misaligned, full of NaN and against a guard page. A call that succeeds must
 * also agree with infer. */
TenonStatus run_call(struct test_call *test);

/* Whether it returns TENON_OK; prints the message if not. */
bool call_succeeds(struct test_call *call);

/* Whether it returns that status with those words in its message, and leaves its outputs untouched. */
bool call_fails(struct test_call *call, TenonStatus status, const char *words);

#endif
