/* Requests, and `generate` on top of them. */

#include "api/entry.h"
#include "api/options.h"
#include "api/session.h"
#include "api/tensor.h"
#include "proto/tensor_file.h"
#include "runtime/generation/generate.h"
#include "runtime/inputs/made_up.h"

static Status open_engine(OnnxFuseSession *session, Error *err)
{
    if (session->origin)
        return fail(err, BAD_USAGE, "a shared handle does not generate: add requests to the one that was opened");
    EngineParts parts = {{session->main.session, &session->main.decoder},
                         {session->first_step.session, &session->first_step.decoder},
                         session->encoder.session,
                         session->encoder.session ? &session->encoder.roles : NULL,
                         session->cache_tokens};
    return session->engine ? OK : engine_open(session->arena, &parts, &session->engine, err);
}

static float temperature_of(const OnnxFuseOptions *options)
{
    if (options->temperature >= 0)
        return options->temperature;
    return options->top_k || options->top_p < 1 ? 1 : 0;
}

static Status read_request(const OnnxFuseSession *session, const OnnxFuseOptions *options, Arena *arena, Feed inputs,
                           RequestOptions *request, Error *err)
{
    TensorFolder folder = {0};
    const OpenModel *reader = session->encoder.session ? &session->encoder : &session->main;
    if (options->request_inputs)
        TRY(tensor_folder_read(arena, options->request_inputs, reader->model->graph, &folder, err));
    for (size_t i = 0; i < folder.files.count; i++)
        VECTOR_PUSH(arena, inputs, (NamedTensor){folder.files.items[i].name, *folder.files.items[i].tensor});
    *request = (RequestOptions){
        .max_tokens = options->max_new_tokens,
        .stop = {options->stop.items, options->stop.count},
        .temperature = temperature_of(options),
        .top_k = options->top_k,
        .top_p = options->top_p,
        .seed = (uint64_t)options->seed,
        .repetition_penalty = options->repetition_penalty,
        .log_probabilities = options->log_probabilities,
        .inputs = inputs.items,
        .input_count = inputs.count,
        .source = {options->source.items, options->source.count},
    };
    return OK;
}

typedef struct {
    OnnxFuseSession *session;
    const OnnxFusePrompt *prompt;
    const OnnxFuseTensor *inputs;
    size_t count;
    const OnnxFuseOptions *options;
    uint64_t *request;
    Arena *arena;
} Adding;

static Status add_request(void *context, Error *err)
{
    Adding *adding = context;
    OnnxFuseSession *session = adding->session;
    if (adding->prompt->count && !adding->prompt->tokens)
        return fail(err, BAD_INPUT, "the tokens of the prompt are NULL");
    TRY(open_engine(session, err));
    adding->arena = arena_create_child(session->arena);
    Feed inputs = {0};
    for (size_t i = 0; i < adding->count; i++) {
        NamedTensor input;
        TRY(tensor_from_public(&adding->inputs[i], &input, err));
        VECTOR_PUSH(adding->arena, inputs, input);
    }
    RequestOptions request;
    TRY(read_request(session, adding->options, adding->arena, inputs, &request, err));
    return engine_add(session->engine, (TokenList){adding->prompt->tokens, adding->prompt->count}, &request,
                      (uint64_t)adding->options->variant, adding->request, err);
}

OnnxFuseStatus onnxfuse_session_add_request(OnnxFuseSession *session, const OnnxFusePrompt *prompt,
                                            const OnnxFuseTensor *inputs, size_t count, const OnnxFuseOptions *options,
                                            uint64_t *request, OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    REQUIRE_ARGUMENT(prompt, error);
    REQUIRE_ARGUMENT(request, error);
    if (count)
        REQUIRE_ARGUMENT(inputs, error);
    Adding adding = {session, prompt, inputs, count, options_or_defaults(options), request};
    OnnxFuseStatus status = enter(session->arena, add_request, &adding, error);
    arena_destroy(adding.arena);
    return status;
}

int onnxfuse_session_cancel(OnnxFuseSession *session, uint64_t request)
{
    return session && session->engine && engine_cancel(session->engine, request);
}

static Status step(void *context, Error *err)
{
    static const OnnxFuseEnding endings[] = {[GOES_ON] = ONNXFUSE_GOES_ON,
                                             [ENDED_BY_STOP] = ONNXFUSE_ENDED_BY_STOP,
                                             [ENDED_BY_LIMIT] = ONNXFUSE_ENDED_BY_LIMIT,
                                             [ENDED_BY_ERROR] = ONNXFUSE_ENDED_BY_ERROR};
    OnnxFuseSession *session = context;
    (void)err;
    session_forget_results(session);
    size_t count = 0;
    const Event *events = session->engine ? engine_step(session->engine, &count) : NULL;
    for (size_t i = 0; i < count; i++) {
        const Event *event = &events[i];
        OnnxFuseError *error = event->err ? NEW(session->scratch, OnnxFuseError) : NULL;
        if (error)
            publish(event->err->status, event->err, error);
        VECTOR_PUSH(
            session->arena, session->events,
            (OnnxFuseEvent){event->request, event->token, event->log_probability, endings[event->ending], error});
    }
    return OK;
}

OnnxFuseStatus onnxfuse_session_step(OnnxFuseSession *session, OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    return enter_session(session, step, session, error);
}

const OnnxFuseEvent *onnxfuse_session_event(const OnnxFuseSession *session, size_t index)
{
    return session && index < session->events.count ? &session->events.items[index] : NULL;
}

const OnnxFuseRequests *onnxfuse_session_requests(OnnxFuseSession *session)
{
    if (!session)
        return NULL;
    EngineState state = session->engine ? engine_state(session->engine) : (EngineState){0};
    session->requests =
        (OnnxFuseRequests){state.waiting,     state.running,         state.tokens_held,  state.tokens_kept,
                           state.token_limit, state.tokens_computed, state.tokens_reused};
    return &session->requests;
}

typedef VECTOR(float) Floats;

typedef struct {
    OnnxFuseSession *session;
    const OnnxFuseOptions *options;
    const OnnxFusePrompt *prompts;
    size_t count;
    OnnxFuseTokenHandler *handler;
    void *context;
    Floats *log_probabilities; /* by prompt */
    const OnnxFuseGeneration *summary;
} Generation;

static bool hand_over(void *context, size_t prompt, const Event *event)
{
    const Generation *generation = context;
    if (generation->options->log_probabilities)
        VECTOR_PUSH(generation->session->scratch, generation->log_probabilities[prompt], event->log_probability);
    return !generation->handler || generation->handler(generation->context, prompt, event->token) == 0;
}

static void summarize(Generation *generation, const GenerateResult *result)
{
    Arena *arena = generation->session->scratch;
    const float **lists = NEW_ARRAY(arena, const float *, generation->count);
    for (size_t i = 0; i < generation->count; i++)
        lists[i] = generation->log_probabilities[i].items;
    OnnxFuseGeneration summary = {result->tokens, result->first_token_seconds, result->tokens_per_second,
                                  generation->options->log_probabilities ? lists : NULL};
    generation->summary = arena_copy(arena, &summary, sizeof summary);
}

static Status generate(void *context, Error *err)
{
    Generation *generation = context;
    OnnxFuseSession *session = generation->session;
    session_forget_results(session);
    TokenList *prompts = NEW_ARRAY(session->scratch, TokenList, generation->count);
    for (size_t i = 0; i < generation->count; i++) {
        prompts[i] = (TokenList){generation->prompts[i].tokens, generation->prompts[i].count};
        if (prompts[i].count && !prompts[i].tokens)
            return fail(err, BAD_INPUT, "the tokens of prompt %zu are NULL", i);
    }
    generation->log_probabilities = NEW_ARRAY(session->scratch, Floats, generation->count);
    GenerateOptions options = {prompts, generation->count, .on_token = hand_over, .context = generation};
    GenerateResult result;
    TRY(open_engine(session, err));
    TRY(read_request(session, generation->options, session->scratch, (Feed){0}, &options.request, err));
    TRY(generate_run(session->engine, &options, session->scratch, &result, err));
    summarize(generation, &result);
    return OK;
}

OnnxFuseStatus onnxfuse_session_generate(OnnxFuseSession *session, const OnnxFusePrompt *prompts, size_t count,
                                         const OnnxFuseOptions *options, OnnxFuseTokenHandler *handler, void *context,
                                         const OnnxFuseGeneration **summary, OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    REQUIRE_ARGUMENT(prompts, error);
    Generation generation = {session, options_or_defaults(options), prompts, count, handler, context};
    OnnxFuseStatus status = enter_session(session, generate, &generation, error);
    if (summary)
        *summary = generation.summary;
    return status;
}
