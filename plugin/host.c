#include "plugin/host.h"

const OrtApi *ort;

Status from_host(OrtStatus *status, Error *err)
{
    if (!status)
        return OK;
    error_set(err, BAD_MODEL, "%s", ort->GetErrorMessage(status));
    ort->ReleaseStatus(status);
    return BAD_MODEL;
}

static OrtErrorCode host_code(Status status)
{
    switch (status) {
    case BAD_INPUT:
    case BAD_USAGE:
    case STOPPED_AT_GUARD:
        return ORT_INVALID_ARGUMENT;
    case BAD_MODEL:
        return ORT_INVALID_GRAPH;
    case UNSUPPORTED:
        return ORT_NOT_IMPLEMENTED;
    default:
        return ORT_FAIL;
    }
}

OrtStatus *to_host(Error *err)
{
    return ort->CreateStatus(host_code(add_context(err, "onnx-fuse")), err->message);
}

OrtStatus *enter_from_host(Arena *arena, Status (*work)(void *context, Error *err), void *context)
{
    Error err = {0};
    Status status = arena ? arena_guard(arena, work, context, &err) : fail(&err, OUT_OF_MEMORY, "out of memory");
    return status == OK ? NULL : to_host(&err);
}

void log_to_host(const OrtLogger *logger, OrtLoggingLevel level, const char *line)
{
    ort->ReleaseStatus(ort->Logger_LogMessage(logger, level, line, "onnx-fuse", 0, "provider"));
}
