/* Loads, fuses and writes a model, and renders its report. What was written must load again. */

#include "tests/fuzz/harness.h"

#include "onnxfuse.h"
#include "proto/model_file.h"
#include "proto/schema.h"

#include <unistd.h>

const ProtobufCMessageDescriptor *const fuzzed_message = &onnx__model_proto__descriptor;

static void set_option(OnnxFuseOptions *options, const char *name, const char *value)
{
    OnnxFuseError error;
    if (value && onnxfuse_options_set(options, name, value, &error) != ONNXFUSE_OK)
        report_finding("the harness sets a wrong option", error.message);
}

static OnnxFuseOptions *choose_options(uint64_t *choices)
{
    static const char *const targets[] = {"bundled", "bundled", "ort-cuda", "ort-cpu", "onnx"};
    static const char *const dtypes[] = {NULL, NULL, "fp16", "bf16"};
    OnnxFuseOptions *options = onnxfuse_options_create();
    set_option(options, "target", targets[choose(choices, COUNT_OF(targets))]);
    set_option(options, "dtype", dtypes[choose(choices, COUNT_OF(dtypes))]);
    return options;
}

Status fuzz_file(Arena *arena, const char *path, uint64_t choices, Error *err)
{
    const char *output = scratch_path(arena, "fused.onnx");
    if (choose(&choices, 4))
        unlink(output);
    OnnxFuseOptions *options = choose_options(&choices);
    OnnxFuseReport *report;
    OnnxFuseError error;
    OnnxFuseStatus status = onnxfuse_fuse(path, output, options, &report, &error);
    onnxfuse_options_destroy(options);
    if (status != ONNXFUSE_OK)
        return fail(err, BAD_MODEL, "%s", error.message);

    const char *text;
    onnxfuse_report_render(report, (OnnxFuseReportFormat)choose(&choices, ONNXFUSE_REPORT_HTML + 1), &text, &error);
    onnxfuse_report_destroy(report);
    Model *model;
    if (model_load(arena, output, &model, err) == BAD_MODEL)
        report_finding("our own file is refused", err->message);
    return OK;
}
