/* A graph from C: a residual block, with one plan for every length. It prints 1 5 9 and then 1 5 9 13 17. */
#include <stdio.h>
#include <tenon/registry.h>

static const char program[] = "x = input(0); w = weight(0)\n"
                              "a = relu(x)\n"
                              "p = pad(a, pads=[1, 0], axes=2)\n"
                              "c = conv(p, w)\n"
                              "y = add(c, x)\n"
                              "output(y)";

static DLTensor dense(float *data, int64_t shape[3]) {
    return (DLTensor){data, {kDLCPU, 0}, 3, {kDLFloat, 32, 1}, shape, NULL, 0};
}

int main(void) {
    float x[] = {1, 2, 3, 4, 5}, weight[] = {3, 0}, y[5];
    int64_t shape[] = {1, 1, TENON_UNKNOWN}, weight_shape[] = {1, 1, 2};
    DLTensor tensors[] = {dense(x, shape), dense(weight, weight_shape), dense(y, shape)};
    const TenonArg inputs[] = {{.tensor = &tensors[0]}, {.tensor = &tensors[1], .flags = TENON_ARG_CONSTANT}};
    TenonArg output = {.tensor = &tensors[2]};
    const TenonAttr attr = {"program", TENON_ATTR_STRING, sizeof program - 1, program};
    const TenonCall call = {TENON_CALL_SIZE, inputs, 2, &output, 1, &attr, 1};

    char message[256] = "out of memory";
    const TenonContext context = {.size = TENON_CONTEXT_SIZE, .message = message, .message_bytes = sizeof message};
    TenonRegistry *registry = tenon_registry_create();
    TenonLayer *layer = NULL;
    int ran = registry && tenon_registry_open(registry, NULL, &context) == TENON_OK &&
              tenon_layer_create(registry, "graph", &call, &context, &layer) == TENON_OK;
    for (shape[2] = 3; ran && shape[2] <= 5; shape[2] += 2) {
        ran = tenon_layer_run(layer, &call, &context) == TENON_OK;
        for (int i = 0; ran && i < shape[2]; i++) printf("%g%s", y[i], i + 1 < shape[2] ? " " : "\n");
    }
    if (!ran) fprintf(stderr, "%s\n", message);
    tenon_layer_destroy(layer);
    tenon_registry_destroy(registry);
    return !ran;
}
