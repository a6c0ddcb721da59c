#include "cli/bench.h"
#include "cli/generate.h"
#include "cli/model_session.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { ELEMENTS_SHOWN = 4 };

static const Flag run_flags[] = {
    {"inputs", "DIR", FOR_PROGRAM, "read input_N.pb or NAME.npy files; without it,\nthe inputs are made up"},
    {"outputs", "DIR", FOR_PROGRAM, "write output_N.pb or NAME.npy files, like the inputs"},
    {0},
};

static void print_output(const OnnxFuseTensor *output)
{
    int64_t count = 1;
    print_masked(stdout, output->name);
    printf(": %s [", onnxfuse_type_name(output->type));
    for (int axis = 0; axis < output->rank; axis++) {
        printf("%s%" PRId64, axis ? ", " : "", output->shape[axis]);
        count *= output->shape[axis];
    }
    printf("]");
    for (int64_t i = 0; i < count && i < ELEMENTS_SHOWN; i++)
        printf(" %.6g", onnxfuse_tensor_element(output, i));
    printf("%s\n", count > ELEMENTS_SHOWN ? " ..." : "");
}

static ExitStatus run_once(const Call *call, OnnxFuseSession *session, void *context)
{
    (void)context;
    const char *inputs = call_value(call, "inputs");
    OnnxFuseError error;
    OnnxFuseStatus status = ONNXFUSE_OK;
    /* A first run also prepares the weights, which is not what a profile is to show. */
    if (wants_profile(call))
        status = onnxfuse_session_run_files(session, inputs, NULL, &error);
    if (status == ONNXFUSE_OK)
        status = onnxfuse_session_run_files(session, inputs, call_value(call, "outputs"), &error);
    if (status != ONNXFUSE_OK)
        return exit_status_of(status, &error);

    printf("device: %s\n", onnxfuse_session_device(session));
    if (!inputs)
        printf("inputs: made up; --inputs DIR reads yours\n");
    const OnnxFuseTensor *output;
    for (size_t i = 0; (output = onnxfuse_session_result(session, i)); i++)
        print_output(output);
    return EXIT_DONE;
}

static ExitStatus run(const Call *call)
{
    return with_session(call, run_once, NULL);
}

static const Command run_command = {
    .name = "onnx-run",
    .usage = "Usage:\n"
             "  onnx-run MODEL [OPTION]...\n"
             "  onnx-run generate MODEL --prompt IDS [OPTION]...\n"
             "  onnx-run bench MODEL [OPTION]...\n"
             "\n"
             "Runs an ONNX model, fused or not, on an NVIDIA GPU or the CPU, and prints the\n"
             "shape and first values of each output. The commands generate and bench have a\n"
             "--help of their own.\n",
    .flags = {run_flags, session_flags},
    .epilogue = "Examples:\n"
                "  # Run on in/input_ids.npy and in/attention_mask.npy\n"
                "  onnx-run fused.onnx --inputs in --outputs out\n"
                "  # See which attention kernel each node gets, and where the time goes\n"
                "  onnx-run fused.onnx --kernel-info --profile --trace trace.json\n"
                "\n"
                "Environment:\n"
                "  ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO\n"
                "                          1 is the same as --kernel-info\n"
                "  ORT_DISABLE_FLASH_ATTENTION, ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION\n"
                "                          1 forbids that kernel, unless --sdpa-kernel is given\n"
                "  ORT_ENABLE_CUDNN_FLASH_ATTENTION\n"
                "                          1 allows cudnn and 0 forbids it, likewise\n"
                "\n"
                "Exit status:\n"
                "  0                       done\n"
                "  1                       bad model or input, or no GPU for --device cuda\n"
                "  2                       bad usage\n",
    .perform = run,
};

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "generate") == 0)
        return command_main(&generate_command, argc - 1, argv + 1);
    if (argc > 1 && strcmp(argv[1], "bench") == 0)
        return command_main(&bench_command, argc - 1, argv + 1);
    return command_main(&run_command, argc, argv);
}
