#ifndef API_OPTIONS_H
#define API_OPTIONS_H

#include "api/option_values.h"
#include "onnxfuse.h"
#include "optimizer/options.h"
#include "runtime/benchmark/bench.h"
#include "runtime/generation/decoder.h"

typedef struct {
    OnnxFuseMessageHandler *handler;
    void *context;
} Listener;

struct OnnxFuseOptions {
    Arena *arena; /* holds the strings */

    FuseOptions fuse;
    bool require[PASS_COUNT];
    bool external_data, verify;
    const char *inputs, *dump;

    SessionOptions session; /* without its callback; see session_options */
    Listener listener;

    const char *encoder, *first_step;
    PortRoles ports;
    int64_t cache_tokens;

    int64_t max_new_tokens, seed, variant;
    float temperature; /* negative until it is set */
    int top_k;
    float top_p, repetition_penalty;
    bool log_probabilities;
    Integers stop, source;
    const char *request_inputs;

    BenchOptions bench; /* without its seed and its list of lengths */
    Integers lengths;

    OnnxFuseProgressHandler *on_progress;
    void *progress_context;
};

const OnnxFuseOptions *options_or_defaults(const OnnxFuseOptions *options);
/* The result keeps working for as long as `arena`, whatever becomes of `options`. */
SessionOptions session_options(Arena *arena, const OnnxFuseOptions *options);

/* "fp16" or "bf16", as the option `dtype` spells them; NULL for any other type. */
const char *precision_name(DType dtype);

#endif
