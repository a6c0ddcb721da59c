/* From a request's logits to its next event. */

#include "runtime/cpu/sample.h"
#include "runtime/generation/engine_state.h"

#include <inttypes.h>
#include <math.h>

void fail_request(Engine *engine, Request *request, const Error *err)
{
    const Error *copy = arena_copy(engine->step_arena, err, sizeof *err);
    VECTOR_PUSH(engine->arena, engine->events, (Event){request->id, -1, NAN, ENDED_BY_ERROR, copy});
    request->has_ended = true;
}

void accept_token(Engine *engine, Request *request, int64_t token, float log_probability)
{
    const RequestOptions *options = &request->options;
    VECTOR_PUSH(request->arena, request->text, token);
    Ending ending =
        (int64_t)request->text.count - request->prompt_length < options->max_tokens ? GOES_ON : ENDED_BY_LIMIT;
    for (size_t i = 0; i < options->stop.count; i++)
        ending = options->stop.tokens[i] == token ? ENDED_BY_STOP : ending;
    VECTOR_PUSH(engine->arena, engine->events, (Event){request->id, token, log_probability, ending});
    request->has_ended = ending != GOES_ON;
}

bool has_penalty(const RequestOptions *options)
{
    return options->repetition_penalty != 0 && options->repetition_penalty != 1;
}

float next_draw(Request *request)
{
    return fminf((float)random_fraction(&request->random), nextafterf(1, 0));
}

static bool computes_in_float16(const Engine *engine, const Tensor *logits)
{
    const Graph *graph = session_graph(engine->parts.main.session);
    for (size_t i = 0; i < graph->inputs.count; i++)
        if (graph->inputs.items[i].dtype == DTYPE_FLOAT16)
            return true;
    return logits->dtype == DTYPE_FLOAT16;
}

static void fail_for_logits(Engine *engine, Request *request, const Tensor *logits)
{
    Error err;
    error_set(
        &err, BAD_INPUT, "the logits after %zu tokens are not finite. %s", request->text.count,
        computes_in_float16(engine, logits)
            ? "float16 has probably overflowed: fuse a float32 model with --dtype bf16, or with no --dtype"
            : "Check the model's weights and inputs; onnx-fuse --verify tells whether the original does the same");
    fail_request(engine, request, &err);
}

/* Each token of the text once, however often it came. `logits` stay as they are. */
static void penalize(const Request *request, const float *logits, int64_t count, float *target)
{
    float penalty = request->options.repetition_penalty;
    memcpy(target, logits, (size_t)count * sizeof *target);
    for (size_t i = 0; i < request->text.count; i++) {
        int64_t token = request->text.items[i];
        if (token < count)
            target[token] = logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty;
    }
}

void choose_token(Engine *engine, Request *request, const Tensor *logits, int64_t row)
{
    const RequestOptions *options = &request->options;
    int64_t count = logits->dims[1];
    size_t room = (size_t)count * (2 + SAMPLING_ROOM);
    if (engine->logits.count < room) {
        engine->logits.items = NEW_ARRAY(engine->arena, float, room);
        engine->logits.count = room;
    }
    float *own = engine->logits.items, *penalized = own + count, *scratch = penalized + count;
    read_logits(logits, row, own);
    if (!logits_are_usable(own, count)) {
        fail_for_logits(engine, request, logits);
        return;
    }
    bool is_penalized = has_penalty(options);
    if (is_penalized)
        penalize(request, own, count, penalized);
    Sampling sampling = {0, options->temperature, options->top_k, options->top_p, &(float){next_draw(request)}};
    int64_t token = draw_token(is_penalized ? penalized : own, count, &sampling, scratch);
    accept_token(engine, request, token,
                 options->log_probabilities ? own[token] - log_of_total(own, count, scratch) : NAN);
}
