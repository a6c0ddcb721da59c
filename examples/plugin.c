/*
 * Runs a BERT-like encoder in stock ONNX Runtime, through the plug-in provider.
 *
 *     cc examples/plugin.c -I$ORT_INCLUDE -lonnxruntime -o plugin
 *     ./plugin $PWD/build/lib/libonnxfuse_ep.so models/demo/encoder.onnx
 */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 2, TOKENS = 4, INPUTS = 3 };

static const char PROVIDER[] = "OnnxFuseExecutionProvider";
static const char *const names[INPUTS] = {"input_ids", "attention_mask", "token_type_ids"};
static const int64_t shape[] = {BATCH, TOKENS};
static int64_t values[INPUTS][BATCH][TOKENS] = {{{11, 25, 37, 12}, {11, 42, 12, 0}}, {{1, 1, 1, 1}, {1, 1, 1, 0}}};

static const OrtApi *ort;

static void check(OrtStatus *status)
{
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

static void add_provider(OrtEnv *environment, const char *plugin, OrtSessionOptions *options)
{
    const OrtEpDevice *const *devices;
    size_t count;
    check(ort->RegisterExecutionProviderLibrary(environment, PROVIDER, plugin));
    check(ort->GetEpDevices(environment, &devices, &count));
    /* There is one for each GPU, or else one for the CPU. */
    size_t first = 0;
    while (first + 1 < count && strcmp(ort->EpDevice_EpName(devices[first]), PROVIDER) != 0)
        first++;
    check(ort->SessionOptionsAppendExecutionProvider_V2(options, environment, &devices[first], 1, NULL, NULL, 0));
    /* Only to show that no node is left over. */
    check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "Usage: %s PLUGIN MODEL\n", argv[0]);
        return 2;
    }
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtMemoryInfo *host;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &environment));
    check(ort->CreateSessionOptions(&options));
    add_provider(environment, argv[1], options);
    check(ort->CreateSession(environment, argv[2], options, &session));

    OrtValue *inputs[INPUTS], *output = NULL;
    float *states;
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &host));
    for (int i = 0; i < INPUTS; i++)
        check(ort->CreateTensorWithDataAsOrtValue(host, values[i], sizeof values[i], shape, 2,
                                                  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &inputs[i]));
    check(ort->Run(session, NULL, names, (const OrtValue *const *)inputs, INPUTS, (const char *[]){"last_hidden_state"},
                   1, &output));
    check(ort->GetTensorMutableData(output, (void **)&states));
    printf("last_hidden_state begins with %.4f\n", (double)states[0]);

    ort->ReleaseValue(output);
    for (int i = 0; i < INPUTS; i++)
        ort->ReleaseValue(inputs[i]);
    ort->ReleaseMemoryInfo(host);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(environment);
    return 0;
}
