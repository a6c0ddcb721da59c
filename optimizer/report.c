#include "optimizer/report.h"

const char *pass_name(Pass pass)
{
    static const char *const names[] = {"attention", "qkv", "rotary", "padding", "norms"};
    return names[pass];
}

const char *target_name(Target target)
{
    static const char *const names[] = {"bundled", "ort-cuda", "ort-cpu", "onnx"};
    return names[target];
}
