#include "cli/bench.h"

#include "cli/model_session.h"

#include <inttypes.h>

enum { MILLISECONDS = 1000 };

static const Flag bench_flags[] = {
    {"batch", "N", FOR_LIBRARY, "the rows of a run"},
    {"length", "N|MIN:MAX", FOR_LIBRARY, "the new tokens in a row; a range gives a ragged batch"},
    {"lengths", "LIST", FOR_LIBRARY, "exactly these lengths, one for each row"},
    {"context", "N", FOR_LIBRARY, "the tokens in the cache already; the length is then 1\nunless it is given"},
    {"stream", NULL, FOR_LIBRARY, "draw new lengths for each run"},
    {"runs", "N", FOR_LIBRARY, "the runs to time (default: about a second's worth)"},
    {"seed", "N", FOR_LIBRARY, "the seed of the lengths and values (default 0)"},
    {"json", NULL, FOR_PROGRAM, "print one JSON object"},
    {0},
};

static void print_json(const OnnxFuseTiming *timing, bool on_gpu)
{
    printf("{\"device\": \"%s\", \"batch\": %" PRId64 ", \"shortest\": %" PRId64 ", \"longest\": %" PRId64
           ", \"context\": %" PRId64 ", \"runs\": %" PRId64 ", \"tokens\": %.10g, ",
           on_gpu ? "cuda" : "cpu", timing->batch, timing->shortest, timing->longest, timing->context, timing->runs,
           timing->tokens);
    printf("\"median_ms\": %.6g, \"least_ms\": %.6g, \"back_to_back_ms\": %.6g, \"tokens_per_second\": %.6g}\n",
           timing->median_seconds * MILLISECONDS, timing->least_seconds * MILLISECONDS,
           timing->back_to_back_seconds * MILLISECONDS, timing->tokens_per_second);
}

static void print_timing(const OnnxFuseTiming *timing, const char *device)
{
    printf("device: %s\ninputs: batch %" PRId64 ", length %" PRId64, device, timing->batch, timing->shortest);
    if (timing->longest != timing->shortest)
        printf(" to %" PRId64, timing->longest);
    if (timing->context)
        printf(", context %" PRId64, timing->context);
    printf(" (%.0f real tokens)\n", timing->tokens);
    printf("median: %.3f ms of %" PRId64 " runs (least %.3f ms, back to back %.3f ms)\n",
           timing->median_seconds * MILLISECONDS, timing->runs, timing->least_seconds * MILLISECONDS,
           timing->back_to_back_seconds * MILLISECONDS);
    printf("speed:  %.1f tokens/s\n", timing->tokens_per_second);
}

static ExitStatus measure(const Call *call, OnnxFuseSession *session, void *context)
{
    (void)context;
    const OnnxFuseTiming *timing;
    OnnxFuseError error;
    if (onnxfuse_session_bench(session, call->options, &timing, &error) != ONNXFUSE_OK)
        return exit_status_of(error.status, &error);
    if (call_value(call, "json"))
        print_json(timing, onnxfuse_session_gpu(session) >= 0);
    else
        print_timing(timing, onnxfuse_session_device(session));
    return EXIT_DONE;
}

static ExitStatus bench(const Call *call)
{
    return with_session(call, measure, NULL);
}

const Command bench_command = {
    .name = "onnx-run bench",
    .usage = "Usage:\n"
             "  onnx-run bench MODEL [OPTION]...\n"
             "\n"
             "Times a model on made-up inputs, and prints the median time and the real tokens\n"
             "a second. A decoder computes logits for its last position only.\n",
    .flags = {bench_flags, session_flags},
    .epilogue = "Examples:\n"
                "  # An encoder on a ragged batch\n"
                "  onnx-run bench bert.onnx --batch 64 --length 16:512\n"
                "  # A decoder's prefill, and one step of its decoding\n"
                "  onnx-run bench llama.onnx --length 2048\n"
                "  onnx-run bench llama.onnx --context 2048\n",
    .perform = bench,
};
