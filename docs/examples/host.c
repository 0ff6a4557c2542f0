/* A host on libtenon, in C or C++: one transposed convolution. It prints 3.5 0.5 0.5 6.5. */
#include <stdio.h>
#include <string.h>
#include <tenon/registry.h>

static DLTensor dense(float *data, int rank, int64_t *shape) {
    const DLTensor tensor = {data, {kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape, NULL, 0};
    return tensor;
}

int main(void) {
    float x[] = {1, 2}, weight[] = {3}, bias[] = {0.5F}, y[4] = {0};
    int64_t x_shape[] = {1, 1, 2}, weight_shape[] = {1, 1, 1}, bias_shape[] = {1}, y_shape[] = {1, 1, 4};
    DLTensor tensors[] = {dense(x, 3, x_shape), dense(weight, 3, weight_shape), dense(bias, 1, bias_shape),
                          dense(y, 3, y_shape)};
    TenonArg args[4];
    memset(args, 0, sizeof args);
    for (int i = 0; i < 4; i++) args[i].tensor = &tensors[i];
    const int64_t three = 3;
    const TenonAttr stride = {"stride", TENON_ATTR_INTS, 1, &three};
    const TenonCall call = {TENON_CALL_SIZE, args, 3, args + 3, 1, &stride, 1};

    char message[256] = "out of memory";
    TenonContext context;
    memset(&context, 0, sizeof context);
    context.size = TENON_CONTEXT_SIZE;
    context.message = message;
    context.message_bytes = sizeof message;
    TenonRegistry *registry = tenon_registry_create();
    const int ran = registry && tenon_registry_open(registry, NULL, &context) == TENON_OK &&
                    tenon_run(registry, "conv_transpose", &call, &context, 0) == TENON_OK;
    if (ran) printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);
    else fprintf(stderr, "%s\n", message);
    tenon_registry_destroy(registry);
    return !ran;
}
