/* The DLPack bridge: what it refuses, and its overlap test against brute force. */
#include "dlpack_bridge/view.h"
#include "tests/unit/support/support.h"

static bool refused(DLTensor tensor, uint32_t format, TenonStatus status, const char *words) {
    struct view view;
    char why[320] = "";
    return view_from_arg(&view, &(TenonArg){&tensor, format, 0, 0}, VIEW_DATA, why, sizeof why) == status &&
           strstr(why, words);
}

static void bad_tensors_are_refused(void) {
    float data[1];
    const int64_t huge = (int64_t)1 << 40;
    CU_ASSERT(refused((DLTensor){.ndim = -1, .dtype = F32}, 0, TENON_INVALID, "ndim -1"));
    CU_ASSERT(refused((DLTensor){.ndim = 9, .dtype = F32}, 0, TENON_UNSUPPORTED, "limit is 8"));
    CU_ASSERT(refused((DLTensor){.ndim = 1, .dtype = F32}, 0, TENON_INVALID, "NULL shape"));
    CU_ASSERT(refused((DLTensor){.dtype = {kDLInt, 4, 1}}, 0, TENON_UNSUPPORTED, "4 bits"));
    DLTensor tensor = {.ndim = 3, .dtype = F32, .shape = (int64_t[]){2, 1, 8}};
    CU_ASSERT(refused(tensor, 0, TENON_INVALID, "NULL data"));
    tensor.data = data;
    CU_ASSERT(refused(tensor, 16, TENON_INVALID, "blocks of 16"));
    CU_ASSERT(refused(tensor, 5, TENON_UNSUPPORTED, "format 5"));
    tensor.strides = (int64_t[]){INT64_MIN, 1, 1};
    CU_ASSERT(refused(tensor, 0, TENON_INVALID, "span at most"));
    tensor.strides = (int64_t[]){8, INT64_MIN, 1};
    CU_ASSERT(refused(tensor, 0, TENON_OK, ""));
    tensor.shape = (int64_t[]){2, -1, 8};
    CU_ASSERT(refused(tensor, 0, TENON_INVALID, "size -1 in dimension 1"));
    tensor.shape = (int64_t[]){huge, 0, huge};
    CU_ASSERT(refused(tensor, 0, TENON_INVALID, "hold at most"));
}

static void an_axis_of_one_loses_a_huge_stride(void) {
    float data[4];
    DLTensor tensor = {data, {kDLCPU, 0}, 3, F32, (int64_t[]){1, 1, 4}, (int64_t[]){-((int64_t)1 << 50), 4, 1}, 0};
    struct view view;
    char why[320];
    CU_ASSERT_EQUAL(view_from_arg(&view, &(TenonArg){&tensor, 0, 0, 0}, VIEW_DATA, why, sizeof why), TENON_OK);
    CU_ASSERT(view.stride[0] == 0 && view.stride[1] == 4);
}

enum { ARENA = 2048 };

/* A random view of the arena. `uses` counts how often it covers each byte. */
static struct view random_view(char *arena, int *uses) {
    const enum dtype dtypes[] = {DTYPE_U8, DTYPE_F16, DTYPE_F32};
    const int64_t shape[] = {random_int(1, 4), random_int(1, 4), random_int(1, 4)};
    struct view view = view_dense(arena + ARENA / 2 + random_int(-40, 40), dtypes[random_int(0, 2)], 3, shape);
    for (int d = 0; d < 3; d++) view.stride[d] = random_int(-20, 20);
    for (int64_t i = 0; i < view_elements(&view); i++) {
        const int64_t offset = i / shape[2] / shape[1] * view.stride[0] + i / shape[2] % shape[1] * view.stride[1] +
                               i % shape[2] * view.stride[2];
        for (int byte = 0; byte < view.item; byte++) uses[view.data - arena + offset * view.item + byte]++;
    }
    return view;
}

static void overlap_is_exact(void) {
    static char arena[ARENA];
    for (int round = 0; round < 20000; round++) {
        int a_uses[ARENA] = {0}, b_uses[ARENA] = {0};
        const struct view a = random_view(arena, a_uses), b = random_view(arena, b_uses);
        bool shared = false, repeated = false;
        for (int i = 0; i < ARENA; i++) {
            shared |= a_uses[i] && b_uses[i];
            repeated |= a_uses[i] > 1;
        }
        CU_ASSERT_EQUAL_FATAL(view_overlap(&a, &b), shared ? OVERLAP_SOME : OVERLAP_NONE);
        CU_ASSERT_EQUAL_FATAL(view_self_overlap(&a), repeated ? OVERLAP_SOME : OVERLAP_NONE);
    }
}

static void bytes_are_copied_between_any_strides(void) {
    for (int round = 0; round < 200; round++) {
        const int64_t shape[] = {random_int(0, 3), random_int(1, 4), random_int(1, 3), random_int(1, 5)};
        struct tensor *from = tensor_random(F16, 4, shape, random_strided()),
                      *to = tensor_new(F16, 4, shape, random_strided());
        struct view views[2];
        const TenonArg args[] = {tensor_arg(to), tensor_arg(from)};
        for (int i = 0; i < 2; i++)
            CU_ASSERT_EQUAL_FATAL(view_from_arg(&views[i], &args[i], VIEW_DATA, NULL, 0), TENON_OK);
        view_copy_bytes(&views[0], &views[1]);
        CU_ASSERT(tensor_matches(to, tensor_values(from), 0));
    }
}

TEST_MAIN(TEST(bad_tensors_are_refused), TEST(an_axis_of_one_loses_a_huge_stride), TEST(overlap_is_exact),
          TEST(bytes_are_copied_between_any_strides))
