/* Shapes past the limits are refused at once, and needs grow no faster than the job. */
#include "tests/abi/fixture.h"

#include <sys/resource.h>

static const TenonPlugin *plugin;

/* Infers and queries, which need no memory behind the tensors. */
static TenonStatus ask(const char *text, TenonNeeds *needs, char message[512]) {
    static struct problem problem;
    *needs = (TenonNeeds){.size = TENON_NEEDS_SIZE};
    TenonStatus status = problem_parse(&problem, plugin, text);
    REQUIRE(status == TENON_OK);
    status = problem_infer(&problem);
    if (status == TENON_OK) status = problem.op->query(problem.op, NULL, &problem.call, &problem.context, needs);
    memcpy(message, problem.message, sizeof problem.message);
    problem_free(&problem);
    return status;
}

static bool is_refused(const char *text, const char *words) {
    TenonNeeds needs;
    char message[512];
    const TenonStatus status = ask(text, &needs, message);
    if ((status == TENON_INVALID || status == TENON_UNSUPPORTED) && strstr(message, words)) return true;
    printf("\n    %s\n    status %d: %s\n", text, status, message);
    return false;
}

static void overflowing_shapes_are_refused(void) {
    CU_ASSERT(is_refused("conv_transpose x=1x1x2 weight=1x1x1073741824 dilation=1099511627776", "dilation"));
    CU_ASSERT(is_refused("conv_transpose x=1x1x4294967296 weight=1x1x2 stride=4294967296", "stride"));
    CU_ASSERT(is_refused("conv_transpose x=1x1x2x2x2 weight=1x1x1x1x1 stride=4294967296", "2^56"));
    CU_ASSERT(is_refused("conv_transpose x=1x1x2 weight=1x1x2 padding=-9223372036854775808", "padding"));
    CU_ASSERT(is_refused("conv_transpose x=1x1x2 weight=1x4x2 groups=4611686018427387904", "groups"));
    CU_ASSERT(is_refused("max_pool x=1x1x8 kernel=4294967296 dilation=4294967296", "kernel"));
    CU_ASSERT(is_refused("max_unpool x=1x1x1x1 indices=1x1x1x1:i64 output_size=4294967296,4294967296", "2^56"));
    CU_ASSERT(is_refused("avg_unpool x=1x1x4294967296 kernel=4294967296", "kernel"));
    CU_ASSERT(is_refused("lstm x=268435456x33554432x1 weight_ih=1024x1 weight_hh=1024x256 y=:", "limit"));
    CU_ASSERT(is_refused("convert x=72057594037927936:u8 y=:f64", "2^56"));
}

/* The caps that main sets end the program if an answer takes memory or time in proportion to a size. */
static void any_huge_number_is_answered_at_once(void) {
    static const char *const larges[] = {"2147483647", "4294967296", "1099511627776", "9007199254740992",
                                         "9223372036854775807"};
    const char *original;
    EACH_SAMPLE (plugin, original) {
        char text[2048], message[512];
        for (size_t i = 0; renumber(original, i / 10, larges[i % 5], i / 5 % 2, text, sizeof text); i++) {
            TenonNeeds needs;
            const TenonStatus status = ask(text, &needs, message);
            CU_ASSERT(status == TENON_OK || ((status == TENON_INVALID || status == TENON_UNSUPPORTED) && *message));
            CU_ASSERT(needs.min_workspace_bytes <= needs.workspace_bytes && needs.workspace_bytes >> 57 == 0);
        }
    }
}

static size_t workspace_of(const char *text) {
    TenonNeeds needs;
    char message[512];
    CU_ASSERT_EQUAL(ask(text, &needs, message), TENON_OK);
    return needs.workspace_bytes;
}

static void workspace_does_not_grow_with_the_image(void) {
    CU_ASSERT(workspace_of("conv x=1x128x20000x20000 weight=64x128x3x3 padding=1 padding_mode=reflect") < 32 << 20);
    CU_ASSERT(workspace_of("conv x=1x32x900x900x900:cl weight=32x32x3x3x3 stride=2") < 32 << 20);
    CU_ASSERT(workspace_of("conv x=1x128x100000000 weight=128x128x11 dilation=5") < 32 << 20);
    CU_ASSERT(workspace_of("conv_backward dy=1x64x20000x20000 x=1x64x20000x20000 weight=64x64x3x3 padding=1 dx=: "
                           "dweight=: dbias=:") < 32 << 20);
    CU_ASSERT(workspace_of("graph input=1x64x20000x20000 weight=64x64x3x3 output=: program=x=input(0);w=weight(0);"
                           "s=sin(x);c=conv(s,w,padding=1);y=add(c,x);output(y)") < 32 << 20);
    CU_ASSERT(workspace_of("conv_transpose x=1x128x20000x20000 weight=128x64x4x4 stride=2 padding=1") < 32 << 20);
    CU_ASSERT(workspace_of("conv_transpose x=1x512x100000000 weight=512x1x16 stride=8") < 32 << 20);
    CU_ASSERT(workspace_of("max_pool x=1x64x20000x20000 kernel=2 indices=:") < 32 << 20);
    CU_ASSERT(workspace_of("max_unpool x=1x64x9000x9000:cl indices=1x64x9000x9000:cl:i64 kernel=2") < 32 << 20);
    CU_ASSERT(workspace_of("convert x=1x64x20000x20000 y=:cl:bf16") < 32 << 20);
    CU_ASSERT(workspace_of("lstm x=10000x8x80 weight_ih=4096x80 weight_hh=4096x1024 y=:") <=
              10 * workspace_of("lstm x=1000x8x80 weight_ih=4096x80 weight_hh=4096x1024 y=:"));
}

int main(int argc, char **argv) {
    const CU_TestInfo tests[] = {TEST(overflowing_shapes_are_refused), TEST(any_huge_number_is_answered_at_once),
                                 TEST(workspace_does_not_grow_with_the_image)};
    TenonRegistry *registry = registry_with(NULL);
    plugin = tenon_registry_plugin(registry, 0);
    setrlimit(RLIMIT_CPU, &(struct rlimit){30, 30});
#ifndef TENON_SANITIZED /* which reserves terabytes */
    setrlimit(RLIMIT_DATA, &(struct rlimit){256 << 20, 256 << 20});
#endif
    const int status = run_tests(argc, argv, tests, COUNT_OF(tests));
    tenon_registry_destroy(registry);
    return status;
}
