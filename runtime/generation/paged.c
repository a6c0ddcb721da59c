/*
 * The scheduler for pages. Requests start in the order of their arrival, as soon as their text has room. When a running
 * one needs a page and there is none, the youngest gives its own back, and is computed again later.
 */

#include "runtime/generation/paged.h"

typedef struct {
    int64_t most_running;
    /* The tokens of a step. With fewer, the products no longer run at full speed. */
    int64_t beside_answers, alone;
    int64_t tile; /* a product's cost grows in steps of this many rows */
} Limits;

static const Limits *limits_of(const Engine *engine)
{
    static const Limits on_host = {64, 192, 1024, 1}, on_device = {MOST_RUNNING, 2048, 4096, 128};
    return session_device(engine->parts.main.session) == DEVICE_CPU ? &on_host : &on_device;
}

void leave_pages(Engine *engine, Request *request)
{
    leave_packed_runs(engine, request);
    cache_close(request->cache);
    pages_release(&engine->pool, &request->pages);
    request->cache = NULL;
    request->is_running = false;
    request->held = request->pending = 0;
}

static int64_t length_of(const Request *request)
{
    return (int64_t)request->text.count + request->pending;
}

int64_t tokens_left(const Request *request)
{
    return length_of(request) - request->held;
}

/* It runs, and the runs under way will not give its last token. */
static bool goes_on(const Request *request)
{
    return request->is_running && !request->has_ended &&
           length_of(request) - request->prompt_length < request->options.max_tokens;
}

static bool is_reusable(const Engine *engine, const Request *request)
{
    return !engine->why_whole && request->for_decoder.count == 0;
}

void end_with_error(Engine *engine, Request *request, const Error *err)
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
    while (!engine->queue.items[--i]->is_running)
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
    while (request->is_running && !pages_extend(&engine->pool, &request->pages, (int64_t)request->text.count)) {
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
    request->is_running = true;
    if (engine->parts.schedule != SCHEDULE_LANES)
        return OK;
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

bool has_room_to_go_on(Engine *engine)
{
    for (size_t i = 0; i < engine->queue.count; i++) {
        Request *request = engine->queue.items[i];
        if (goes_on(request) && (check_room(engine, length_of(request), &(Error){0}) != OK ||
                                 !pages_extend(&engine->pool, &request->pages, length_of(request))))
            return false;
    }
    return true;
}

/* A packed row has one set of further inputs. */
static bool needs_own_run(const Engine *engine, const Request *request)
{
    return engine->parts.schedule != SCHEDULE_LANES && request->for_decoder.count > 0;
}

static void add_to_plan(const Engine *engine, Request *request, Plan *plan, int64_t *budget)
{
    bool is_chunk = tokens_left(request) > 1;
    if ((is_chunk && *budget <= 0) ||
        (plan->count > 0 && (needs_own_run(engine, request) || needs_own_run(engine, plan->parts->request))))
        return;
    int64_t length = next_length(engine, request, *budget > 0 ? *budget : 1);
    *budget -= is_chunk ? length : 0;
    plan->parts[plan->count++] = (PlanPart){request, length};
}

/* The tokens of prompts that could be computed now. */
static int64_t count_backlog(const Engine *engine, int64_t free_places)
{
    int64_t tokens = 0;
    for (size_t i = 0; i < engine->queue.count; i++) {
        const Request *request = engine->queue.items[i];
        if (request->is_running ? tokens_left(request) > 1 : free_places-- > 0)
            tokens += tokens_left(request);
    }
    return tokens;
}

/* Beside many answers, prompts are spread over steps whose time would otherwise go into reading the weights. */
static int64_t find_budget(const Engine *engine, const Limits *limits, int64_t running, int64_t answers)
{
    enum { STEPS_FOR_BACKLOG = 2 };
    int64_t tokens = answers ? limits->beside_answers : limits->alone;
    if (limits->tile > 1 && answers >= limits->tile / 2) {
        int64_t even = answers + count_backlog(engine, limits->most_running - running) / STEPS_FOR_BACKLOG;
        even = (even / limits->tile + 1) * limits->tile;
        tokens = even < tokens ? even : tokens;
    }
    return tokens - answers;
}

/* A chunk's last tokens wait for the next step if they would begin another tile. */
static void fit_to_tiles(Plan *plan, int64_t tile)
{
    int64_t tokens = 0;
    PlanPart *last = NULL;
    for (PlanPart *part = plan->parts; part < plan->parts + plan->count; part++) {
        tokens += part->length;
        last = part->length > 1 ? part : last;
    }
    if (last && tokens > 2 * tile && last->length > tokens % tile)
        last->length -= tokens % tile;
}

void make_plan(Engine *engine, size_t most_parts, Plan *plan)
{
    const Limits *limits = limits_of(engine);
    bool admits = true;
    int64_t running = 0, answers = 0;
    plan->count = 0;
    for (size_t i = 0; i < engine->queue.count; i++)
        if (goes_on(engine->queue.items[i]))
            admits &= secure_room(engine, engine->queue.items[i]);
    for (size_t i = 0; i < engine->queue.count; i++) {
        running += goes_on(engine->queue.items[i]);
        answers += goes_on(engine->queue.items[i]) && tokens_left(engine->queue.items[i]) == 1;
    }
    int64_t budget = find_budget(engine, limits, running, answers);
    for (size_t i = 0; i < engine->queue.count && plan->count < most_parts; i++) {
        Request *request = engine->queue.items[i];
        size_t known = request->text.count;
        if (!request->is_running && !request->has_ended) {
            admits = admits && running++ < limits->most_running && budget > 0 && admit(engine, request);
            budget -= engine->parts.first_step.session ? request->held : 0;
        }
        if (goes_on(request) && request->text.count == known)
            add_to_plan(engine, request, plan, &budget);
    }
    if (answers >= limits->tile / 2)
        fit_to_tiles(plan, limits->tile);
}

void publish_pages(Engine *engine, const Request *request, int64_t tokens)
{
    if (is_reusable(engine, request))
        pages_publish(&engine->pool, &request->pages, request->text.items, tokens);
}
