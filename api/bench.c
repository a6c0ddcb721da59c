#include "api/entry.h"
#include "api/options.h"
#include "api/session.h"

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
    TRY(bench_run(session->main.session, &session->main.roles, &request, session->scratch, &result, err));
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
