#include "runtime/benchmark/bench.h"

#include "runtime/clock.h"
#include "runtime/inputs/made_up.h"
#include "runtime/inputs/random.h"

#include <inttypes.h>
#include <math.h>

enum { DEFAULT_LENGTH = 128, SHORTEST_DEFAULT_LENGTH = 8, LARGEST_SIZE = INT32_MAX, PREFILL_CHUNK = 512 };
/* A GPU session has uploaded, tuned and captured by the last of the warm-up runs. */
enum { WARM_UP_RUNS = 9, STREAM_RUNS = 200, FEWEST_RUNS = 3, MOST_RUNS = 1000 };

/* For each of the two passes, when the caller leaves the number of runs open. */
static const double pass_seconds = 0.5;

typedef struct {
    Feed feed;
    int64_t tokens;
} Workload;

typedef struct {
    Session *session;
    const Roles *roles;
    BenchOptions options;
    Arena *arena;
    Cache *cache;
    Random random;
    Error *err;
} Bench;

static Status settle_size(const Bench *bench, const char *name, int64_t fixed, int64_t fallback, int64_t *size)
{
    if (*size < 0 || *size > LARGEST_SIZE)
        return fail(bench->err, BAD_USAGE, "the %s cannot be %" PRId64, name, *size);
    if (*size && fixed >= 0 && *size != fixed)
        return fail(bench->err, BAD_INPUT, "the model fixes the %s at %" PRId64 ", so it cannot be %" PRId64, name,
                    fixed, *size);
    if (!*size)
        *size = fixed >= 0 ? fixed : fallback;
    return OK;
}

static Status span_given_lengths(Bench *bench)
{
    BenchOptions *options = &bench->options;
    if (options->stream)
        return fail(bench->err, BAD_USAGE, "a stream draws its own lengths, so it takes a range and not a list");
    options->shortest = options->longest = options->lengths[0];
    for (int64_t row = 0; row < options->batch; row++) {
        if (options->lengths[row] < 1)
            return fail(bench->err, BAD_USAGE, "a row cannot have %" PRId64 " tokens", options->lengths[row]);
        options->shortest = options->lengths[row] < options->shortest ? options->lengths[row] : options->shortest;
        options->longest = options->lengths[row] > options->longest ? options->lengths[row] : options->longest;
    }
    return OK;
}

static Status settle_options(Bench *bench)
{
    BenchOptions *options = &bench->options;
    const Roles *roles = bench->roles;
    if (options->context > 0 && !roles_first(roles, ROLE_CACHE))
        return fail(bench->err, BAD_INPUT, "the model has no cache inputs, so it takes no context");
    TRY(settle_size(bench, "batch", roles->batch, 1, &options->batch));
    TRY(settle_size(bench, "context", roles->past, 0, &options->context));
    TRY(settle_size(bench, "number of runs", -1, options->stream ? STREAM_RUNS : 0, &options->runs));
    if (options->lengths)
        TRY(span_given_lengths(bench));
    TRY(settle_size(bench, "length", roles->length, options->context ? 1 : DEFAULT_LENGTH, &options->longest));
    TRY(settle_size(bench, "length", -1, options->longest, &options->shortest));
    if (options->shortest > options->longest || options->batch == 0)
        return fail(bench->err, BAD_USAGE, "%" PRId64 " rows of %" PRId64 " to %" PRId64 " tokens are no batch",
                    options->batch, options->shortest, options->longest);
    if (options->shortest < options->longest && options->batch > 1 && !roles_first(roles, ROLE_MASK))
        return fail(bench->err, BAD_INPUT, "the model has no mask input, so its rows cannot differ in length");
    return OK;
}

static int64_t draw_length(Bench *bench, int64_t row)
{
    const BenchOptions *options = &bench->options;
    if (options->lengths)
        return options->lengths[row];
    if (row == 0 && !options->stream)
        return options->longest;
    return options->shortest + random_below(&bench->random, options->longest - options->shortest + 1);
}

typedef struct {
    Session *session;
    void *memory;
} Allocation;

static void release_allocation(void *resource)
{
    const Allocation *allocation = resource;
    session_release(allocation->session, allocation->memory);
}

/* Ids and masks stay on the host, as they come from a tokenizer. */
static Status move_floats_to_device(const Bench *bench, Arena *arena, const Feed *feed)
{
    for (NamedTensor *input = feed->items; input < feed->items + feed->count; input++) {
        size_t bytes = tensor_bytes(&input->tensor);
        if (session_device(bench->session) == DEVICE_CPU || !dtype_is_float(input->tensor.dtype) ||
            input->tensor.rank <= 2 || !bytes)
            continue;
        Allocation *allocation = NEW(arena, Allocation);
        allocation->session = bench->session;
        TRY(session_allocate(bench->session, bytes, &allocation->memory, bench->err));
        arena_defer(arena, release_allocation, allocation);
        TRY(session_copy(bench->session, allocation->memory, input->tensor.data, bytes, bench->err));
        input->tensor.data = allocation->memory;
        input->on_device = true;
    }
    return OK;
}

static Status make_workload(Bench *bench, Arena *arena, Workload *workload)
{
    const BenchOptions *options = &bench->options;
    int64_t *padding = NEW_ARRAY(arena, int64_t, (size_t)options->batch), longest = 0;
    workload->tokens = 0;
    for (int64_t row = 0; row < options->batch; row++) {
        padding[row] = draw_length(bench, row);
        longest = padding[row] > longest ? padding[row] : longest;
        workload->tokens += padding[row];
    }
    Batch batch = {options->batch,
                   longest,
                   options->context,
                   padding,
                   .has_session_cache = bench->cache,
                   .seed = (uint64_t)random_below(&bench->random, INT32_MAX)};
    batch_fit(bench->roles, &batch);
    for (int64_t row = 0; row < options->batch; row++)
        padding[row] = batch.length - padding[row];
    TRY(make_up_inputs(bench->roles, &batch, arena, &workload->feed, bench->err));
    return move_floats_to_device(bench, arena, &workload->feed);
}

/* Rewinds the cache for it. */
static Run next_run(const Bench *bench, const Feed *feed, int64_t past)
{
    if (bench->cache)
        cache_truncate(bench->cache, past);
    return (Run){feed->items, feed->count, bench->cache, .last_position_only = roles_first(bench->roles, ROLE_CACHE),
                 .leave_on_device = true};
}

static Status start_run(const Bench *bench, const Feed *feed, int64_t past)
{
    Run run = next_run(bench, feed, past);
    return session_run(bench->session, &run, &(RunResult){0}, bench->err);
}

static Status prefill(Bench *bench)
{
    const BenchOptions *options = &bench->options;
    if (bench->roles->past >= 0)
        return OK;
    TRY(open_cache_for(bench->session, bench->roles, options->batch, options->context + options->longest, bench->arena,
                       &bench->cache, bench->err));
    for (Batch batch = {options->batch, .has_session_cache = true}; batch.past < options->context;
         batch.past += batch.length) {
        int64_t left = options->context - batch.past;
        batch.length = left < PREFILL_CHUNK ? left : PREFILL_CHUNK;
        batch_fit(bench->roles, &batch);
        Arena *scratch = arena_create_child(bench->arena);
        Feed feed;
        TRY(make_up_inputs(bench->roles, &batch, scratch, &feed, bench->err));
        TRY(start_run(bench, &feed, batch.past));
        arena_destroy(scratch);
    }
    return OK;
}

typedef struct {
    int64_t runs;
    double *seconds; /* of each run; NULL to wait only after the last */
    double total_seconds, tokens;
} Pass;

/* Inputs are made before the clock starts. In a stream no batch comes twice, not even in another pass. */
static Status run_pass(Bench *bench, const Workload *fixed, Pass *pass)
{
    Arena *arena = arena_create_child(bench->arena);
    Workload *workloads = NEW_ARRAY(arena, Workload, (size_t)pass->runs);
    for (int64_t i = 0; i < pass->runs; i++) {
        workloads[i] = *fixed;
        if (bench->options.stream)
            TRY(make_workload(bench, arena, &workloads[i]));
        pass->tokens += (double)workloads[i].tokens;
    }
    TRY(session_wait(bench->session, bench->err));
    double first_start = clock_seconds();
    for (int64_t i = 0; i < pass->runs; i++) {
        double start = clock_seconds();
        TRY(start_run(bench, &workloads[i].feed, bench->options.context));
        if (pass->seconds || i + 1 == pass->runs)
            TRY(session_wait(bench->session, bench->err));
        if (pass->seconds)
            pass->seconds[i] = clock_seconds() - start;
    }
    pass->total_seconds = clock_seconds() - first_start;
    arena_destroy(arena);
    return OK;
}

static int compare_seconds(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static Status measure(Bench *bench, BenchResult *result)
{
    const BenchOptions *options = &bench->options;
    TRY(prefill(bench));
    Workload fixed;
    TRY(make_workload(bench, bench->arena, &fixed));
    Run first = next_run(bench, &fixed.feed, options->context);
    TRY(session_warm_up(bench->session, &first, bench->err));
    double warm_up[WARM_UP_RUNS];
    TRY(run_pass(bench, &fixed, &(Pass){WARM_UP_RUNS, warm_up}));
    /* A run that finds the GPU busy comes as other lists of launches, which are captured anew. */
    if (session_device(bench->session) != DEVICE_CPU)
        TRY(run_pass(bench, &fixed, &(Pass){WARM_UP_RUNS}));
    double fitting = fmin(fmax(pass_seconds / warm_up[WARM_UP_RUNS - 1], FEWEST_RUNS), MOST_RUNS);
    int64_t runs = options->runs ? options->runs : (int64_t)fitting;

    Pass waited = {runs, NEW_ARRAY(bench->arena, double, (size_t)runs)}, queued = {runs};
    TRY(run_pass(bench, &fixed, &waited));
    TRY(run_pass(bench, &fixed, &queued));
    qsort(waited.seconds, (size_t)runs, sizeof *waited.seconds, compare_seconds);
    *result = (BenchResult){options->batch, options->shortest, options->longest, options->context, runs};
    result->tokens = queued.tokens / (double)runs;
    result->median_seconds = (waited.seconds[(runs - 1) / 2] + waited.seconds[runs / 2]) / 2;
    result->least_seconds = waited.seconds[0];
    result->queued_seconds = queued.total_seconds / (double)runs;
    result->tokens_per_second = result->tokens / (options->stream ? result->queued_seconds : result->median_seconds);
    return OK;
}

static Status measure_and_release(Bench *bench, Arena *arena, BenchResult *result)
{
    bench->arena = arena_create_child(arena);
    Status status = measure(bench, result);
    /* Runs may still be reading the inputs that are about to be freed. */
    if (status != OK)
        session_wait(bench->session, &(Error){0});
    arena_destroy(bench->arena);
    return status;
}

Status bench_run(Session *session, const Roles *roles, const BenchOptions *options, Arena *arena, BenchResult *result,
                 Error *err)
{
    Bench bench = {session, roles, *options, .random = random_open(options->seed, 0), .err = err};
    TRY(settle_options(&bench));
    bool length_is_open = !options->shortest && !options->longest && !options->lengths && roles->length < 0;
    Status status;
    /* The default length may be more than the model has positions for, and only a run tells. */
    while ((status = measure_and_release(&bench, arena, result)) != OK) {
        if (!length_is_open || bench.options.longest <= SHORTEST_DEFAULT_LENGTH ||
            (status != BAD_INPUT && status != STOPPED_AT_GUARD && status != BAD_MODEL))
            return add_context(err, "on made-up rows of %" PRId64 " tokens",
                               bench.options.context + bench.options.longest);
        bench.options.shortest = bench.options.longest /= 2;
    }
    return OK;
}
