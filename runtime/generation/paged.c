/*
 * The scheduler for pages. Requests start in the order of their arrival, as soon as their text has room. When a running
 * one needs a page and there is none, the youngest gives its own back, and is computed again later.
 */

#include "runtime/generation/engine_state.h"

enum { MOST_RUNNING = 64 };
/* The tokens of prompts in one step. With fewer, the products no longer run at full speed. */
enum { CHUNK_BESIDE_ANSWERS = 128, CHUNK_ALONE = 1024 };

typedef struct {
    Request *requests[MOST_RUNNING];
    int64_t lengths[MOST_RUNNING];
    Run runs[MOST_RUNNING];
    size_t count;
    int64_t budget;
} Plan;

void leave_pages(Engine *engine, Request *request)
{
    cache_close(request->cache);
    pages_release(&engine->pool, &request->pages);
    request->cache = NULL;
    request->held = 0;
}

static int64_t tokens_left(const Request *request)
{
    return (int64_t)request->text.count - request->held;
}

static bool is_reusable(const Engine *engine, const Request *request)
{
    return !engine->why_whole && request->for_decoder.count == 0;
}

static void end_with_error(Engine *engine, Request *request, const Error *err)
{
    fail_request(engine, request, err);
    leave_pages(engine, request);
}

static void fail_for_memory(Engine *engine, Request *request)
{
    Error err;
    error_set(&err, OUT_OF_MEMORY, "out of memory for the cache of a text of %zu tokens", request->text.count);
    end_with_error(engine, request, &err);
}

static Request *youngest_running(const Engine *engine)
{
    size_t i = engine->queue.count;
    while (!engine->queue.items[--i]->cache)
        continue;
    return engine->queue.items[i];
}

/* Gives a running request room for its latest token. False if others had to make way, or it had to itself. */
static bool secure_room(Engine *engine, Request *request)
{
    Error err;
    if (check_room(engine, (int64_t)request->text.count, &err) != OK) {
        end_with_error(engine, request, &err);
        return true;
    }
    bool had_room = true;
    while (request->cache && !pages_extend(&engine->pool, &request->pages, (int64_t)request->text.count)) {
        had_room = false;
        if (youngest_running(engine) == request && engine_state(engine).running == 1)
            fail_for_memory(engine, request);
        else
            leave_pages(engine, youngest_running(engine));
    }
    return had_room;
}

/* The first step's logits are needed only the first time. */
static Status begin(Engine *engine, Request *request, Error *err)
{
    TRY(encode(engine, request, err));
    TRY(open_states(engine, request, 1, 0, &request->cache, err));
    if (!engine->parts.first_step.session)
        return OK;
    Tensor logits;
    TRY(run_first_step(engine, request, request->cache, &logits, err));
    request->held = request->prompt_length;
    if (tokens_left(request) == 0)
        choose_token(engine, request, &logits, 0);
    return OK;
}

/* False if it must wait. */
static bool admit(Engine *engine, Request *request)
{
    int64_t count = (int64_t)request->text.count;
    Error err;
    if (check_room(engine, count, &err) != OK) {
        end_with_error(engine, request, &err);
        return true;
    }
    bool has_room = is_reusable(engine, request)
                        ? pages_find(&engine->pool, &request->pages, request->text.items, count, &request->held)
                        : pages_extend(&engine->pool, &request->pages, count);
    if (!has_room) {
        leave_pages(engine, request);
        if (engine->pool.used == 0)
            fail_for_memory(engine, request);
        return false;
    }
    engine->tokens_reused += request->held;
    if (begin(engine, request, &err) != OK)
        end_with_error(engine, request, &err);
    return true;
}

/* Where cuts matter, a text is computed again just as it was the first time. */
static int64_t next_length(const Engine *engine, const Request *request, int64_t budget)
{
    const Decoder *decoder = engine->parts.main.decoder;
    if (!decoder->why_whole)
        return tokens_left(request) < budget ? tokens_left(request) : budget;
    return request->held == 0 && decoder->roles.length < 0 ? request->prompt_length : 1;
}

static Status plan_run(const Engine *engine, Request *request, int64_t length, Run *run, Error *err)
{
    const Decoder *decoder = engine->parts.main.decoder;
    Feed feed;
    NamedTensor *ids;
    TRY(cache_make_room(request->cache, length, err));
    cache_use_pages(request->cache, request->pages.memory.items, request->pages.memory.count, request->held);
    TRY(feed_step(engine, decoder, request, &(Batch){1, length, request->held}, &feed, &ids, err));
    convert_elements(DTYPE_INT64, request->text.items + request->held, ids->tensor.dtype, ids->tensor.data, length);
    *run = (Run){feed.items, feed.count, request->cache, .last_position_only = true, .logits = &decoder->logits};
    return OK;
}

static void add_to_plan(Engine *engine, Request *request, Plan *plan)
{
    if (tokens_left(request) > 1 && plan->budget <= 0)
        return;
    int64_t length = next_length(engine, request, plan->budget > 0 ? plan->budget : 1);
    Error err;
    if (plan_run(engine, request, length, &plan->runs[plan->count], &err) != OK) {
        end_with_error(engine, request, &err);
        return;
    }
    plan->budget -= tokens_left(request) > 1 ? length : 0;
    plan->requests[plan->count] = request;
    plan->lengths[plan->count++] = length;
}

static void make_plan(Engine *engine, Plan *plan)
{
    bool admits = true;
    int64_t running = 0;
    plan->budget = CHUNK_ALONE;
    for (size_t i = 0; i < engine->queue.count; i++)
        if (engine->queue.items[i]->cache)
            admits &= secure_room(engine, engine->queue.items[i]);
    for (size_t i = 0; i < engine->queue.count; i++) {
        const Request *request = engine->queue.items[i];
        running += request->cache != NULL;
        if (request->cache && tokens_left(request) == 1)
            plan->budget = CHUNK_BESIDE_ANSWERS;
    }
    for (size_t i = 0; i < engine->queue.count; i++) {
        Request *request = engine->queue.items[i];
        size_t known = request->text.count;
        if (!request->cache && !request->has_ended) {
            admits = admits && running++ < MOST_RUNNING && plan->budget > 0 && admit(engine, request);
            plan->budget -= engine->parts.first_step.session ? request->held : 0;
        }
        if (request->cache && !request->has_ended && request->text.count == known)
            add_to_plan(engine, request, plan);
    }
}

static void advance(Engine *engine, Request *request, int64_t length, const Tensor *logits)
{
    request->held += length;
    engine->tokens_computed += length;
    if (is_reusable(engine, request))
        pages_publish(&engine->pool, &request->pages, request->text.items, request->held);
    if (tokens_left(request) == 0)
        choose_token(engine, request, logits, 0);
}

void step_in_pages(Engine *engine)
{
    Plan *plan = NEW(engine->step_arena, Plan);
    make_plan(engine, plan);
    if (plan->count == 0)
        return;
    LaneResult *results = NEW_ARRAY(engine->step_arena, LaneResult, plan->count);
    Error err;
    Status status = session_run_lanes(engine->parts.main.session, plan->runs, plan->count, results, &err);
    for (size_t i = 0; i < plan->count; i++) {
        if (status != OK || results[i].err.status != OK)
            fail_request(engine, plan->requests[i], status != OK ? &err : &results[i].err);
        else
            advance(engine, plan->requests[i], plan->lengths[i], &results[i].logits);
    }
}
