/* Generation and benchmarks: the entry points that run a session many times. */

#include "api/entry.h"
#include "api/options.h"
#include "api/session.h"
#include "runtime/generation/generate.h"

typedef struct {
    OnnxFuseSession *session;
    const OnnxFuseOptions *options;
    const OnnxFusePrompt *prompts;
    size_t count;
    OnnxFuseTokenHandler *handler;
    void *context;
    const OnnxFuseGeneration *summary;
} Generation;

static bool hand_over(void *context, size_t prompt, int64_t token)
{
    const Generation *generation = context;
    return !generation->handler || generation->handler(generation->context, prompt, token) == 0;
}

static float temperature_of(const OnnxFuseOptions *options)
{
    if (options->temperature >= 0)
        return options->temperature;
    return options->top_k || options->top_p < 1 ? 1 : 0;
}

static Status generate(void *context, Error *err)
{
    Generation *generation = context;
    OnnxFuseSession *session = generation->session;
    const OnnxFuseOptions *options = generation->options;
    session_forget_results(session);
    TokenList *prompts = NEW_ARRAY(session->scratch, TokenList, generation->count);
    for (size_t i = 0; i < generation->count; i++) {
        prompts[i] = (TokenList){generation->prompts[i].tokens, generation->prompts[i].count};
        if (prompts[i].count && !prompts[i].tokens)
            return fail(err, BAD_INPUT, "the tokens of prompt %zu are NULL", i);
    }
    GenerateOptions request = {
        .prompts = prompts,
        .prompt_count = generation->count,
        .max_tokens = options->max_new_tokens,
        .stop = {options->stop.items, options->stop.count},
        .temperature = temperature_of(options),
        .top_k = options->top_k,
        .top_p = options->top_p,
        .seed = (uint64_t)options->seed,
        .on_token = hand_over,
        .context = generation,
    };
    GenerateResult result;
    TRY(generate_run(session->session, &session->roles, &request, session->scratch, &result, err));
    OnnxFuseGeneration summary = {result.tokens, result.first_token_seconds, result.tokens_per_second};
    generation->summary = arena_copy(session->scratch, &summary, sizeof summary);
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

typedef struct {
    OnnxFuseSession *session;
    const OnnxFuseOptions *options;
    const OnnxFuseTiming **timing;
} Benchmark;

static Status read_bench_options(const OnnxFuseOptions *options, BenchOptions *request, Error *err)
{
    int64_t rows = (int64_t)options->lengths.count;
    *request = options->bench;
    request->seed = (uint64_t)options->seed;
    if (!rows)
        return OK;
    if (request->longest || request->stream || (request->batch && request->batch != rows))
        return fail(err, BAD_USAGE, "lengths gives every row, so it goes with no length, stream or other batch");
    request->batch = rows;
    request->lengths = options->lengths.items;
    return OK;
}

static Status bench(void *context, Error *err)
{
    const Benchmark *benchmark = context;
    OnnxFuseSession *session = benchmark->session;
    session_forget_results(session);
    BenchOptions request;
    BenchResult result;
    TRY(read_bench_options(benchmark->options, &request, err));
    TRY(bench_run(session->session, &session->roles, &request, session->scratch, &result, err));
    OnnxFuseTiming timing = {
        .batch = result.batch,
        .shortest = result.shortest,
        .longest = result.longest,
        .context = result.context,
        .runs = result.runs,
        .tokens = result.tokens,
        .median_seconds = result.median_seconds,
        .least_seconds = result.least_seconds,
        .back_to_back_seconds = result.queued_seconds,
        .tokens_per_second = result.tokens_per_second,
    };
    *benchmark->timing = arena_copy(session->scratch, &timing, sizeof timing);
    return OK;
}

OnnxFuseStatus onnxfuse_session_bench(OnnxFuseSession *session, const OnnxFuseOptions *options,
                                      const OnnxFuseTiming **timing, OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    REQUIRE_ARGUMENT(timing, error);
    return enter_session(session, bench, &(Benchmark){session, options_or_defaults(options), timing}, error);
}
