#include "cli/model_session.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

const Flag session_flags[] = {
    {"device", "DEVICE", FOR_LIBRARY, "auto (the default), cpu, cuda or cuda:N"},
    {"threads", "N", FOR_LIBRARY, "threads on the CPU (default: one for each core)"},
    {"sdpa-kernel", "LIST", FOR_LIBRARY,
     "the attention kernels allowed: flash, efficient, cudnn\nand math, between commas, or ONNX Runtime's bit set"},
    {"tf32", NULL, FOR_LIBRARY,
     "let float32 products on a GPU round their factors\nto 10 bits, which is several times faster"},
    {"gpu-memory", "MIB", FOR_LIBRARY, "the most memory to take on the GPU"},
    {"kernel-info", NULL, FOR_LIBRARY, "print the kernel of each attention node"},
    {"profile", NULL, FOR_PROGRAM, "print the last run's time by operator and kernel"},
    {"trace", "FILE", FOR_PROGRAM, "write that profile as a Chrome trace, for Perfetto"},
    {0},
};

bool wants_profile(const Call *call)
{
    return call_value(call, "profile") || call_value(call, "trace");
}

static ExitStatus write_trace(const char *path, const char *trace)
{
    FILE *file = fopen(path, "w");
    bool written = file && fputs(trace, file) != EOF;
    if (file && fclose(file) == 0 && written)
        return EXIT_DONE;
    say("%s: cannot write the trace: %s", path, strerror(errno));
    return EXIT_BAD_INPUT;
}

static ExitStatus show_profile(const Call *call, OnnxFuseSession *session)
{
    const char *path = call_value(call, "trace"), *text;
    OnnxFuseError error;
    if (call_value(call, "profile")) {
        if (onnxfuse_session_profile(session, ONNXFUSE_PROFILE_TABLE, &text, &error) != ONNXFUSE_OK)
            return exit_status_of(error.status, &error);
        printf("\n%s%s", text, path ? "" : "Add --trace FILE.json for a Chrome trace that Perfetto opens.\n");
    }
    if (!path)
        return EXIT_DONE;
    if (onnxfuse_session_profile(session, ONNXFUSE_PROFILE_TRACE, &text, &error) != ONNXFUSE_OK)
        return exit_status_of(error.status, &error);
    return write_trace(path, text);
}

ExitStatus with_session(const Call *call, SessionWork *work, void *context)
{
    ExitStatus status = call_check_operands(call, (const char *[]){"the model", NULL});
    if (status != EXIT_DONE)
        return status;
    OnnxFuseSession *session;
    OnnxFuseError error;
    if (onnxfuse_options_set(call->options, "profile", wants_profile(call) ? "1" : "0", &error) != ONNXFUSE_OK ||
        onnxfuse_session_open(call->operands[0], call->options, &session, &error) != ONNXFUSE_OK)
        return exit_status_of(error.status, &error);
    status = work(call, session, context);
    if (status == EXIT_DONE)
        status = show_profile(call, session);
    onnxfuse_session_close(session);
    return status;
}
