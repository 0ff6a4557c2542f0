/* A C or C++ program that runs a model in ONNX Runtime with Tenon: onnxruntime_host libtenon_onnxruntime.so MODEL
 * The model takes `x`, f32 of shape (1, 1, 2), and gives `y`. */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (!status) return;
    fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    exit(EXIT_FAILURE);
}

static void use_tenon(OrtEnv *env, OrtSessionOptions *options, const char *library) {
    check(ort->RegisterExecutionProviderLibrary(env, "tenon", library));
    const OrtEpDevice *const *devices;
    size_t count;
    check(ort->GetEpDevices(env, &devices, &count));
    for (size_t i = 0; i < count; i++)
        if (strcmp(ort->EpDevice_EpName(devices[i]), "TenonExecutionProvider") == 0)
            check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, NULL, NULL, 0));
}

static void run(OrtSession *session) {
    float x[] = {1, 2}, *y;
    const int64_t shape[] = {1, 1, 2};
    const char *input_name = "x", *output_name = "y";
    size_t bytes;
    OrtMemoryInfo *memory;
    OrtValue *input, *output = NULL;
    check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
    check(ort->CreateTensorWithDataAsOrtValue(memory, x, sizeof x, shape, 3, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                              &input));
    const OrtValue *inputs[] = {input};
    check(ort->Run(session, NULL, &input_name, inputs, 1, &output_name, 1, &output));
    check(ort->GetTensorMutableData(output, (void **)&y));
    check(ort->GetTensorSizeInBytes(output, &bytes));
    for (size_t i = 0; i < bytes / sizeof *y; i++) printf("%g\n", y[i]);
    ort->ReleaseValue(output);
    ort->ReleaseValue(input);
    ort->ReleaseMemoryInfo(memory);
}

int main(int argc, char **argv) {
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    if (argc != 3 || !ort) return EXIT_FAILURE;
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "example", &env));
    check(ort->CreateSessionOptions(&options));
    use_tenon(env, options, argv[1]);
    check(ort->CreateSession(env, argv[2], options, &session));
    run(session);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    check(ort->UnregisterExecutionProviderLibrary(env, "tenon"));
    ort->ReleaseEnv(env);
    return EXIT_SUCCESS;
}
