/* Each operator on tensors past 2^31 elements. It needs 10 GB and some minutes, so it is not among the quick tests.
 * The large inputs are zero but for their far corner, which holds a small problem. The outputs must then be zero but
 * for their far corner, which must hold that problem's result. */
#include "tests/abi/fixture.h"

#include <sys/mman.h>

struct pair {
    struct problem large, small;
    int64_t shift; /* from an index of the small problem to the same cell's in the large one */
};

static TenonRegistry *registry;

static struct view corner_of(const struct view *large, const struct view *small) {
    struct view corner = *large;
    for (int d = 0; d < large->ndim; d++) {
        corner.data += (large->shape[d] - small->shape[d]) * large->stride[d] * large->item;
        corner.shape[d] = small->shape[d];
    }
    return corner;
}

static void shift_indices(const struct view *view, int64_t shift) {
    for (int64_t i = 0; view->dtype == DTYPE_I64 && i < view_elements(view); i++)
        *(int64_t *)element_at(view, i) += shift;
}

static void build(struct pair *pair, const char *large, const char *small) {
    const TenonPlugin *plugin = tenon_registry_plugin(registry, 0);
    REQUIRE(problem_build(&pair->small, plugin, small, (struct problem_memory){0}) == TENON_OK);
    REQUIRE(problem_parse(&pair->large, plugin, large) == TENON_OK && problem_infer(&pair->large) == TENON_OK);
    int64_t most = 0;
    EACH_TENSOR (&pair->large, i) {
        struct problem_tensor *tensor = pair->large.tensors[i];
        const int64_t count = view_elements(&tensor->view);
        most = count > most ? count : most;
        REQUIRE(buffer_allocate(&tensor->buffer, count * tensor->view.item, AFTER_GUARD));
        madvise(tensor->buffer.pages, tensor->buffer.page_bytes, MADV_HUGEPAGE);
        tensor->dl.data = tensor->view.data = tensor->buffer.data;
        if (is_output_index(i)) continue;
        const struct view corner = corner_of(&tensor->view, &pair->small.tensors[i]->view);
        view_copy_bytes(&corner, &pair->small.tensors[i]->view);
        shift_indices(&corner, pair->shift);
    }
    CU_ASSERT(most > INT32_MAX);
}

static void run(struct pair *pair) {
    if (problem_run(registry, &pair->large) != TENON_OK || problem_run(registry, &pair->small) != TENON_OK) {
        printf("\n    %s%s\n", pair->large.message, pair->small.message);
        CU_FAIL_FATAL("the call fails");
    }
}

static bool is_zero_outside(const struct view *corner, const struct buffer *buffer) {
    for (int64_t i = 0; i < view_elements(corner); i++) memset(element_at(corner, i), 0, corner->item);
    int16_t largest = 0;
    for (size_t i = 0; i < buffer->bytes / 2; i++) {
        const int16_t size = (int16_t)(((const uint16_t *)buffer->data)[i] & 0x7FFF);
        largest = (int16_t)(size > largest ? size : largest);
    }
    /* Winograd's rounding errors reach a tile's other cells, so bf16 may be up to 2^-14. */
    return largest <= (corner->dtype == DTYPE_BF16 ? 0x3880 : 0);
}

static void compare_and_free(struct pair *pair, const char *small) {
    struct problem *got = problem_new(registry, small, 0);
    EACH_TENSOR (got, i) {
        if (!is_output_index(i)) continue;
        const struct view *view = &got->tensors[i]->view, corner = corner_of(&pair->large.tensors[i]->view, view);
        view_copy_bytes(view, &corner);
        shift_indices(view, -pair->shift);
        CU_ASSERT(view->dtype == DTYPE_I64 || is_zero_outside(&corner, &pair->large.tensors[i]->buffer));
    }
    CU_ASSERT(outputs_agree(got, &pair->small, false) || !puts(got->message));
    problem_delete(got);
    problem_free(&pair->large);
    problem_free(&pair->small);
}

static void check(const char *large, const char *small, int64_t shift) {
    static struct pair pair;
    pair.shift = shift;
    build(&pair, large, small);
    run(&pair);
    compare_and_free(&pair, small);
}

#define CHECK(format, large, small, shift) check(format(large), format(small), shift)
#define PAST_2_31 "2147487744" /* 2^31 + 4096 */
#define SHIFT ((int64_t)1 << 31)

/* Padding at the start only, so that no output outside the corner reads it. */
static void conv(void) {
#define CONV_WIDE(size) "conv x=1x16x" size ":bf16:cl weight=8x16x3x3:bf16 padding=2 padding_end=0"
    CHECK(CONV_WIDE, "11600x11600", "9x9", 0);
#define CONV_THIN(size) "conv x=1x1x" size ":bf16 weight=1x1x5:bf16 padding=4 padding_end=0"
    CHECK(CONV_THIN, PAST_2_31, "100", 0);
#define CONV_STRIDED(size) "conv x=1x8x" size ":bf16 weight=8x8x2x2x2:bf16 stride=2"
    CHECK(CONV_STRIDED, "646x646x646", "6x6x6", 0);
#define CONV_DEPTHWISE(size) "conv x=" size ":bf16:cl weight=32x1x3x3:bf16 stride=2 padding=2 padding_end=0 groups=32"
    CHECK(CONV_DEPTHWISE, "1030x32x256x256", "1x32x10x10", 0);
}

static void conv_backward(void) {
#define GRADIENTS(dy, x) \
    "conv_backward dy=1x4x" dy ":bf16 x=1x16x" x ":bf16 weight=4x16x3x3:bf16 stride=2 dx=: dweight=: dbias=:"
    check(GRADIENTS("5800x5800", "11601x11601"), GRADIENTS("9x9", "19x19"), 0);
}

/* The first program stores a value past 2^31 elements, and the second writes one. */
static void graph(void) {
#define STORED(size)                                                                            \
    "graph input=1x16x" size                                                                    \
    ":bf16:cl weight=16x16x1x1 weight[1]=2x16x2x2 output=:bf16 output[1]=: program=x=input(0);" \
    "u=weight(0);v=weight(1);s=sin(x);c=conv(s,u);a=add(c,x);y=conv(a,v,stride=2);t=sum(a,axes=[2,3]);output(y,t)"
    CHECK(STORED, "11600x11600", "10x10", 0);
#define MAPPED(size) "graph input=1x1x" size ":bf16 output=:bf16 program=x=input(0);r=relu(x);y=add(r,x);output(y)"
    CHECK(MAPPED, PAST_2_31, "4096", 0);
}

static void conv_transpose(void) {
#define WIDE(size) "conv_transpose x=1x16x" size ":bf16:cl weight=16x16x4x4:bf16 stride=2"
    CHECK(WIDE, "5800x5800", "9x9", 0);
#define THIN(size) "conv_transpose x=1x2x" size ":bf16 weight=2x1x16:bf16 stride=8"
    CHECK(THIN, "268440000", "100", 0);
#define DEPTHWISE(size) "conv_transpose x=" size ":bf16 weight=8x1x4x4:bf16 stride=2 groups=8"
    CHECK(DEPTHWISE, "1030x8x256x256", "1x8x9x9", 0);
}

static void conv_transpose_backward(void) {
    check("conv_transpose_backward dy=1x16x11600x11600:bf16 x=1x4x5800x5800:bf16 weight=4x16x2x2:bf16 stride=2 dx=: "
          "dweight=: dbias=:",
          "conv_transpose_backward dy=1x16x18x18:bf16 x=1x4x9x9:bf16 weight=4x16x2x2:bf16 stride=2 dx=: dweight=: "
          "dbias=:",
          0);
}

static void lstm(void) {
#define LONG(size) "lstm x=" size "x16:bf16 weight_ih=64x16 weight_hh=64x16 y=:"
    CHECK(LONG, "131100x1024", "4x3", 0);
}

/* Appends the shape of the forward pass's last output to `text`, as the input `saved`. */
static const char *with_saved(char *text, size_t bytes, const struct problem *forward) {
    const struct view *saved = &forward->tensors[PROBLEM_MAX_ARGS + forward->call.output_count - 1]->view;
    for (int d = 0; d < saved->ndim; d++)
        snprintf(text + strlen(text), bytes - strlen(text), "%s%lld", d ? "x" : " saved=", (long long)saved->shape[d]);
    return text;
}

static void pass_saved(struct problem *backward, struct problem *forward) {
    EACH_TENSOR (backward, i) {
        if (strcmp(backward->tensors[i]->name, "saved") == 0)
            view_copy_bytes(&backward->tensors[i]->view,
                            &forward->tensors[PROBLEM_MAX_ARGS + forward->call.output_count - 1]->view);
    }
    problem_free(forward);
}

static void lstm_backward(void) {
#define FORWARD(size) "lstm x=2x" size "x1024:bf16 weight_ih=16x1024:-0.05..0.05 weight_hh=16x4 saved=:"
#define BACKWARD(size) \
    "lstm_backward x=2x" size "x1024:bf16 dy=2x" size "x4 weight_ih=16x1024 weight_hh=16x4 dx=: dweight_ih=:"
    static struct pair forward, backward;
    build(&forward, FORWARD("1050000"), FORWARD("3"));
    run(&forward);
    char large[256] = BACKWARD("1050000"), small[256] = BACKWARD("3");
    build(&backward, with_saved(large, sizeof large, &forward.large), with_saved(small, sizeof small, &forward.small));
    pass_saved(&backward.large, &forward.large);
    pass_saved(&backward.small, &forward.small);
    run(&backward);
    compare_and_free(&backward, small);
}

static void max_pool(void) {
#define POOL(size) "max_pool x=1x1x" size ":bf16 kernel=16 indices=:"
    CHECK(POOL, PAST_2_31, "4096", SHIFT);
#define POOL_LAST(size) "max_pool x=" size "x64x64x64:bf16:cl kernel=4 indices=:"
    CHECK(POOL_LAST, "8200", "1", 0);
}

static void max_unpool(void) {
#define UNPOOL(size) "max_unpool x=1x1x512:bf16 indices=1x1x512:i64:0..4095 output_size=" size
    CHECK(UNPOOL, PAST_2_31, "4096", SHIFT);
#define UNPOOL_LAST(size) "max_unpool x=" size "x64x16x16:bf16:cl indices=" size "x64x16x16:i64:cl:0..4095 kernel=4"
    CHECK(UNPOOL_LAST, "8200", "1", 0);
}

static void pool_gradients(void) {
#define POOL_BACKWARD(size) "max_pool_backward dy=1x1x512:bf16 indices=1x1x512:i64:0..4095 input_size=" size
    CHECK(POOL_BACKWARD, PAST_2_31, "4096", SHIFT);
#define UNPOOL_BACKWARD(size) "max_unpool_backward dy=1x1x" size ":bf16 indices=1x1x512:i64:0..4095"
    CHECK(UNPOOL_BACKWARD, PAST_2_31, "4096", SHIFT);
#define AVERAGE(size) "avg_unpool x=1x1x" size ":bf16 kernel=4"
    CHECK(AVERAGE, "11600x11600", "9x9", 0);
}

static void convert(void) {
#define CONVERT(size) "convert x=1x64x" size ":bf16 y=:f16:cl"
    CHECK(CONVERT, "5800x5800", "9x9", 0);
}

int main(int argc, char **argv) {
    const CU_TestInfo tests[] = {
        TEST(conv),   TEST(conv_backward), TEST(graph),    TEST(conv_transpose), TEST(conv_transpose_backward),
        TEST(lstm),   TEST(lstm_backward), TEST(max_pool), TEST(max_unpool),     TEST(pool_gradients),
        TEST(convert)};
    registry = registry_with(NULL);
    const int status = run_tests(argc, argv, tests, COUNT_OF(tests));
    tenon_registry_destroy(registry);
    return status;
}
