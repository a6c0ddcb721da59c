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

static void add_token(Engine *engine, Request *request, ChosenToken chosen)
{
    const RequestOptions *options = &request->options;
    VECTOR_PUSH(request->arena, request->text, chosen.token);
    random_fraction(&request->random);
    Ending ending =
        (int64_t)request->text.count - request->prompt_length < options->max_tokens ? GOES_ON : ENDED_BY_LIMIT;
    for (size_t i = 0; i < options->stop.count; i++)
        ending = options->stop.tokens[i] == chosen.token ? ENDED_BY_STOP : ending;
    VECTOR_PUSH(engine->arena, engine->events, (Event){request->id, chosen.token, chosen.score, ending});
    request->has_ended = ending != GOES_ON;
}

bool has_penalty(const RequestOptions *options)
{
    return options->repetition_penalty != 0 && options->repetition_penalty != 1;
}

TokenRule next_rule(const Request *request)
{
    const RequestOptions *options = &request->options;
    Random random = request->random;
    for (int64_t i = 0; i < request->pending; i++)
        random_fraction(&random);
    return (TokenRule){options->temperature,
                       options->top_k,
                       options->top_p,
                       fminf((float)random_fraction(&random), nextafterf(1, 0)),
                       options->repetition_penalty,
                       request->text.items,
                       has_penalty(options) ? request->text.count : 0,
                       options->log_probabilities};
}

static bool computes_in_float16(const Engine *engine)
{
    const Graph *graph = session_graph(engine->parts.main.session);
    for (size_t i = 0; i < graph->inputs.count; i++)
        if (graph->inputs.items[i].dtype == DTYPE_FLOAT16)
            return true;
    return graph->outputs.items[engine->parts.main.decoder->logits].dtype == DTYPE_FLOAT16;
}

static void fail_for_logits(Engine *engine, Request *request)
{
    Error err;
    error_set(
        &err, BAD_INPUT, "the logits after %zu tokens are not finite. %s", request->text.count,
        computes_in_float16(engine)
            ? "float16 has probably overflowed: fuse a float32 model with --dtype bf16, or with no --dtype"
            : "Check the model's weights and inputs; onnx-fuse --verify tells whether the original does the same");
    fail_request(engine, request, &err);
}

void accept_token(Engine *engine, Request *request, ChosenToken chosen)
{
    request->pending--;
    if (chosen.score == INFINITY)
        fail_for_logits(engine, request);
    else
        add_token(engine, request, chosen);
}

void choose_token(Engine *engine, Request *request, const Tensor *logits, int64_t row)
{
    int64_t count = logits->dims[1];
    size_t room = (size_t)count * (1 + SAMPLING_ROOM);
    if (engine->logits.count < room) {
        engine->logits.items = NEW_ARRAY(engine->arena, float, room);
        engine->logits.count = room;
    }
    float *own = engine->logits.items;
    read_logits(logits, row, own);
    TokenRule rule = next_rule(request);
    request->pending++;
    accept_token(engine, request, choose_by_rule(own, count, &rule, own + count));
}
