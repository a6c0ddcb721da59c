#include "cli/command.h"
#include "cli/progress.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

static const Flag fusion_flags[] = {
    {"target", "TARGET", FOR_LIBRARY,
     "the engine that the result is for:\n"
     "bundled (onnx-run; the default), ort-cuda or ort-cpu\n"
     "(ONNX Runtime), or onnx (standard operators only)"},
    {"dtype", "TYPE", FOR_LIBRARY, "convert weights, activations and cache to fp16 or bf16"},
    {"max-positions", "N", FOR_LIBRARY, "positions that rotary tables cover (default 131072)"},
    {"skip", "FUSION", FOR_LIBRARY, "leave out attention, qkv, rotary, padding or norms;\nmay be repeated"},
    {"remove-padding", NULL, FOR_LIBRARY,
     "for ort-cpu and onnx: run an encoder's products and\nnorms on its real tokens alone"},
    {0},
};

static const Flag report_flags[] = {
    {"report", "FILE", FOR_PROGRAM, "also write the report to FILE.json or FILE.html;\nmay be repeated"},
    {"quiet", NULL, FOR_PROGRAM, "print errors only"},
    {0},
};

static const Flag writing_flags[] = {
    {"require", "FUSION", FOR_LIBRARY, "fail if this fusion is declined anywhere;\nmay be repeated"},
    {"verify", NULL, FOR_LIBRARY, "run the original and the result; fail if they differ"},
    {"external-data", NULL, FOR_LIBRARY, "put the weights in OUT.data even if they would fit"},
    {"dump", "FILE", FOR_LIBRARY, "list the graph after each pass in this new file"},
    {"dry-run", NULL, FOR_PROGRAM, "write no model; OUT may be left out"},
    {0},
};

static const Flag verifying_flags[] = {
    {"inputs", "DIR", FOR_LIBRARY, "verify on these input_N.pb or NAME.npy files,\nin place of made-up inputs"},
    {"device", "DEVICE", FOR_LIBRARY, "verify on cpu (the default), cuda or cuda:N"},
    {"threads", "N", FOR_LIBRARY, "verify with N threads (default: one for each core)"},
    {0},
};

static bool has_extension(const char *path, const char *extension)
{
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, extension) == 0;
}

/* Sets errno if it is not. */
static bool is_writable(const char *path)
{
    struct stat file;
    if (stat(path, &file) == 0 && S_ISDIR(file.st_mode)) {
        errno = EISDIR;
        return false;
    }
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", path);
    return access(dirname(folder), W_OK | X_OK) == 0;
}

/* Reports are saved last, and a mistake in their paths must not show only once the model is replaced. */
static ExitStatus check_report_paths(const Call *call)
{
    size_t position = 0;
    for (const char *path; (path = call_next_value(call, "report", &position));) {
        if (!has_extension(path, ".json") && !has_extension(path, ".html"))
            return complain_of_usage(call, "--report: '%s' ends neither in .json nor in .html", path);
        if (!is_writable(path)) {
            say("%s: cannot write the report: %s", path, strerror(errno));
            return EXIT_BAD_INPUT;
        }
    }
    return EXIT_DONE;
}

static bool wants_colour(void)
{
    const char *no_colour = getenv("NO_COLOR");
    return is_capable_terminal(STDOUT_FILENO) && !(no_colour && *no_colour);
}

/* Prints the report between two lines, which may be empty, and saves it where the flags ask. */
static ExitStatus deliver(const Call *call, OnnxFuseReport *report, const char *before, const char *after)
{
    OnnxFuseError error;
    OnnxFuseStatus status = ONNXFUSE_OK;
    if (!call_value(call, "quiet")) {
        const char *text;
        OnnxFuseReportFormat format = wants_colour() ? ONNXFUSE_REPORT_COLOURED_TEXT : ONNXFUSE_REPORT_TEXT;
        status = onnxfuse_report_render(report, format, &text, &error);
        if (status == ONNXFUSE_OK)
            printf("%s%s%s", before, text, after);
    }
    size_t position = 0;
    for (const char *path; status == ONNXFUSE_OK && (path = call_next_value(call, "report", &position));) {
        OnnxFuseReportFormat format = has_extension(path, ".json") ? ONNXFUSE_REPORT_JSON : ONNXFUSE_REPORT_HTML;
        status = onnxfuse_report_save(report, format, path, &error);
    }
    return exit_status_of(status, &error);
}

static ExitStatus check_call(const Call *call, const char *const *operands)
{
    ExitStatus status = call_check_operands(call, operands);
    return status == EXIT_DONE ? check_report_paths(call) : status;
}

static ExitStatus fuse(const Call *call)
{
    bool dry_run = call_value(call, "dry-run");
    const char *operands[] = {"the input model", dry_run && call->operand_count < 2 ? NULL : "the output path", NULL};
    ExitStatus checked = check_call(call, operands);
    if (checked != EXIT_DONE)
        return checked;

    ProgressBar bar = {0};
    if (!call_value(call, "quiet"))
        progress_attach(&bar, call->options);
    OnnxFuseReport *report;
    OnnxFuseError error;
    OnnxFuseStatus status =
        onnxfuse_fuse(call->operands[0], dry_run ? NULL : call->operands[1], call->options, &report, &error);
    progress_erase(&bar);

    const char *closing = dry_run || status != ONNXFUSE_OK ? "\nNo model was written.\n" : "";
    ExitStatus delivered = report ? deliver(call, report, "", closing) : EXIT_DONE;
    onnxfuse_report_destroy(report);
    return status == ONNXFUSE_OK ? delivered : exit_status_of(status, &error);
}

static ExitStatus inspect(const Call *call)
{
    ExitStatus checked = check_call(call, (const char *[]){"the model", NULL});
    if (checked != EXIT_DONE)
        return checked;

    OnnxFuseReport *report;
    OnnxFuseError error;
    OnnxFuseStatus status = onnxfuse_inspect(call->operands[0], call->options, &report, &error);
    if (status != ONNXFUSE_OK)
        return exit_status_of(status, &error);
    const char *origin = onnxfuse_report_was_stored(report)
                             ? "The model carries this report from when it was fused.\n\n"
                             : "The model carries no report. This is what would fuse.\n\n";
    ExitStatus delivered = deliver(call, report, origin, "");
    onnxfuse_report_destroy(report);
    return delivered;
}

static ExitStatus verify(const Call *call)
{
    ExitStatus checked = check_call(call, (const char *[]){"the original model", "the other model", NULL});
    if (checked != EXIT_DONE)
        return checked;

    ProgressBar bar = {0};
    if (!call_value(call, "quiet"))
        progress_attach(&bar, call->options);
    OnnxFuseReport *report;
    OnnxFuseError error;
    OnnxFuseStatus status = onnxfuse_verify(call->operands[0], call->operands[1], call->options, &report, &error);
    progress_erase(&bar);

    ExitStatus delivered = report ? deliver(call, report, "", "") : EXIT_DONE;
    onnxfuse_report_destroy(report);
    return status == ONNXFUSE_OK ? delivered : exit_status_of(status, &error);
}

static const Command fuse_command = {
    .name = "onnx-fuse",
    .usage = "Usage:\n"
             "  onnx-fuse IN OUT [OPTION]...\n"
             "  onnx-fuse inspect MODEL [OPTION]...\n"
             "  onnx-fuse verify ORIGINAL OTHER [OPTION]...\n"
             "\n"
             "Fuses the attention of the ONNX model IN, writes the result to OUT and prints a\n"
             "report. The result has the same inputs and outputs, and gives the same values\n"
             "on real tokens. What cannot be proved equal is left alone, with the reason.\n",
    .flags = {fusion_flags, report_flags, writing_flags, verifying_flags},
    .epilogue = "Examples:\n"
                "  # Fuse for onnx-run on a GPU, and check the result\n"
                "  onnx-fuse model.onnx fused.onnx --dtype fp16 --verify\n"
                "  # Fuse for ONNX Runtime on the CPU, with a report to open in a browser\n"
                "  onnx-fuse model.onnx fused.onnx --target ort-cpu --report report.html\n"
                "  # Fail a pipeline if any attention stays unfused\n"
                "  onnx-fuse model.onnx --dry-run --require attention --quiet\n"
                "\n"
                "Environment:\n"
                "  NO_COLOR                print the report without colour\n"
                "\n"
                "Exit status:\n"
                "  0                       done\n"
                "  1                       bad model or input\n"
                "  2                       bad usage\n"
                "  3                       --require or --verify not met; no model is written\n",
    .perform = fuse,
};

static const Command inspect_command = {
    .name = "onnx-fuse inspect",
    .usage = "Usage:\n"
             "  onnx-fuse inspect MODEL [OPTION]...\n"
             "\n"
             "Shows the report that a fused model carries. On any other model it shows what\n"
             "would fuse with these options.\n",
    .flags = {fusion_flags, report_flags},
    .epilogue = "Examples:\n"
                "  # Draw what happened to a model\n"
                "  onnx-fuse inspect fused.onnx --report report.html\n",
    .perform = inspect,
};

static const Command verify_command = {
    .name = "onnx-fuse verify",
    .usage = "Usage:\n"
             "  onnx-fuse verify ORIGINAL OTHER [OPTION]...\n"
             "\n"
             "Runs two models with the same inputs and outputs, and compares them as --verify\n"
             "does. OTHER may come from any tool, have another float type, or be quantised.\n",
    .flags = {verifying_flags, report_flags},
    .epilogue = "Examples:\n"
                "  # Check a quantised model on your own inputs\n"
                "  onnx-fuse verify model.onnx model_int8.onnx --inputs samples\n"
                "\n"
                "Exit status:\n"
                "  0                       they agree\n"
                "  1                       bad model or input, or different interfaces\n"
                "  2                       bad usage\n"
                "  3                       they differ\n",
    .perform = verify,
};

/* `onnx-fuse verify OUT` fuses a file of that name, since the command takes one operand more. */
static bool fuses_file_named_verify(int argc, char **argv)
{
    struct stat file;
    return stat(argv[1], &file) == 0 && !S_ISDIR(file.st_mode) &&
           command_count_operands(&fuse_command, argc, argv) <= 2;
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "inspect") == 0)
        return command_main(&inspect_command, argc - 1, argv + 1);
    if (argc > 1 && strcmp(argv[1], "verify") == 0 && !fuses_file_named_verify(argc, argv))
        return command_main(&verify_command, argc - 1, argv + 1);
    return command_main(&fuse_command, argc, argv);
}
