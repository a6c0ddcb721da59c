#include "api/entry.h"

#include <stdio.h>

OnnxFuseStatus publish(Status status, const Error *err, OnnxFuseError *error)
{
    static const OnnxFuseStatus public_statuses[] = {
        [OK] = ONNXFUSE_OK,
        [BAD_MODEL] = ONNXFUSE_BAD_MODEL,
        [BAD_INPUT] = ONNXFUSE_BAD_INPUT,
        [STOPPED_AT_GUARD] = ONNXFUSE_BAD_INPUT,
        [BAD_USAGE] = ONNXFUSE_BAD_USAGE,
        [UNSUPPORTED] = ONNXFUSE_UNSUPPORTED,
        [NOT_MET] = ONNXFUSE_NOT_MET,
        [IO_ERROR] = ONNXFUSE_IO_ERROR,
        [OUT_OF_MEMORY] = ONNXFUSE_OUT_OF_MEMORY,
        [DEVICE_ERROR] = ONNXFUSE_DEVICE_ERROR,
    };
    if (error) {
        error->status = public_statuses[status];
        snprintf(error->message, sizeof error->message, "%s", status == OK ? "" : err->message);
    }
    return public_statuses[status];
}

OnnxFuseStatus enter(Arena *arena, Status (*work)(void *context, Error *err), void *context, OnnxFuseError *error)
{
    Error err = {0};
    Status status = arena ? arena_guard(arena, work, context, &err) : fail(&err, OUT_OF_MEMORY, "out of memory");
    return publish(status, &err, error);
}

OnnxFuseStatus refuse_null(const char *function, const char *argument, OnnxFuseError *error)
{
    Error err;
    return publish(fail(&err, BAD_USAGE, "%s: %s is NULL", function, argument), &err, error);
}
