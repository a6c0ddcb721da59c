#ifndef API_OPTIONS_H
#define API_OPTIONS_H

#include "graph/arena.h"
#include "onnxfuse.h"
#include "optimizer/options.h"
#include "runtime/options.h"

typedef struct {
    OnnxFuseMessageHandler *handler;
    void *context;
} Listener;

struct OnnxFuseOptions {
    Arena *arena; /* holds the strings */

    FuseOptions fuse;
    bool require[PASS_COUNT];
    bool external_data, verify;
    const char *inputs;

    SessionOptions session; /* without its callback; see session_options */
    Listener listener;

    OnnxFuseProgressHandler *on_progress;
    void *progress_context;
};

const OnnxFuseOptions *options_or_defaults(const OnnxFuseOptions *options);
/* The result keeps working for as long as `arena`, whatever becomes of `options`. */
SessionOptions session_options(Arena *arena, const OnnxFuseOptions *options);

/* "fp16" or "bf16", as the option `dtype` spells them; NULL for any other type. */
const char *precision_name(DType dtype);

#endif
