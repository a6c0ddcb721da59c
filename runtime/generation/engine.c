#include "runtime/generation/engine_state.h"

#include <inttypes.h>
#include <math.h>

enum { MOST_TOKENS = INT32_MAX };
/* Parts of the memory that the session may have. */
enum { SHARE_FOR_PAGES = 2, SHARE_FOR_IDLE_PAGES = 16 };

static void open_pool(Engine *engine)
{
    PagePool *pool = &engine->pool;
    pages_open(pool, engine->parts.main.session);
    int64_t fitting = (int64_t)(session_most_bytes(pool->session) / (lay_out_states(engine) + 1));
    pool->limit = pool->idle_limit = pages_for(pool, engine->parts.cache_tokens);
    if (pool->limit > 0)
        return;
    bool has_pages = engine->parts.schedule != SCHEDULE_RECTANGLES;
    pool->limit = has_pages ? fitting / SHARE_FOR_PAGES + 1 : MOST_TOKENS / pool->page_tokens;
    pool->idle_limit = fitting / SHARE_FOR_IDLE_PAGES + 1;
}

static Status check_parts(const EngineParts *parts, Error *err)
{
    const Decoder *main = parts->main.decoder, *first = parts->first_step.decoder;
    if (main->refusal.status != BAD_USAGE && !roles_first(&main->roles, ROLE_CACHE))
        return fail(err, BAD_MODEL,
                    "the model has no cache: no input holds past keys and values that an output continues. Export it "
                    "with its past and present, or pair them with --port INPUT=OUTPUT");
    if (main->refusal.status != OK)
        return fail(err, main->refusal.status, "%s", main->refusal.message);
    if (parts->first_step.session && first->refusal.status != OK)
        return fail(err, first->refusal.status, "the model for the first step: %s", first->refusal.message);
    return OK;
}

Status engine_open(Arena *arena, const EngineParts *parts, Engine **opened, Error *err)
{
    TRY(check_parts(parts, err));
    arena = arena_create_child(arena);
    Engine *engine = NEW(arena, Engine);
    *engine = (Engine){arena, arena_create_child(arena), *parts, .why_whole = parts->main.decoder->why_whole};
    open_pool(engine);
    *opened = engine;
    return OK;
}

static void remove_ended(Engine *engine)
{
    size_t kept = 0;
    for (size_t i = 0; i < engine->queue.count; i++) {
        Request *request = engine->queue.items[i];
        if (!request->has_ended) {
            engine->queue.items[kept++] = request;
            continue;
        }
        (engine->parts.schedule == SCHEDULE_RECTANGLES ? leave_rectangle : leave_pages)(engine, request);
        arena_destroy(request->arena);
    }
    engine->queue.count = kept;
    if (kept == 0)
        close_packed_steps(engine);
}

void engine_close(Engine *engine)
{
    if (!engine)
        return;
    for (size_t i = 0; i < engine->queue.count; i++)
        engine->queue.items[i]->has_ended = true;
    remove_ended(engine);
    pages_trim(&engine->pool);
    arena_destroy(engine->arena);
}

static Status check_options(const RequestOptions *options, Error *err)
{
    if (options->max_tokens < 1 || options->max_tokens > MOST_TOKENS)
        return fail(err, BAD_USAGE, "the number of new tokens cannot be %" PRId64, options->max_tokens);
    if (!isfinite(options->temperature) || options->temperature < 0)
        return fail(err, BAD_USAGE, "the temperature must be 0 or more, not %g", options->temperature);
    if (options->top_k < 0)
        return fail(err, BAD_USAGE, "top-k must be 0 or more, not %d", options->top_k);
    if (!(options->top_p > 0 && options->top_p <= 1))
        return fail(err, BAD_USAGE, "top-p must be above 0 and at most 1, not %g", options->top_p);
    return OK;
}

static Status check_prompt(const Engine *engine, TokenList prompt, Error *err)
{
    int64_t rows = engine->parts.main.decoder->tokens->table_rows, vocabulary = rows ? rows : INT32_MAX;
    if (prompt.count == 0 || prompt.count > MOST_TOKENS)
        return fail(err, BAD_INPUT, "a prompt has %zu tokens", prompt.count);
    for (size_t i = 0; i < prompt.count; i++)
        if (prompt.tokens[i] < 0 || prompt.tokens[i] >= vocabulary)
            return fail(err, BAD_INPUT, "the token id %" PRId64 " is outside the vocabulary of %" PRId64,
                        prompt.tokens[i], vocabulary);
    return check_room(engine, (int64_t)prompt.count, err);
}

/* A short prompt loses nothing by it. */
static void warn_if_whole(const Engine *engine, const Request *request)
{
    if (engine->why_whole && request->prompt_length > engine->pool.page_tokens && !request->for_decoder.count &&
        !engine->parts.encoder)
        session_warn(engine->parts.main.session,
                     arena_printf(request->arena, "each prompt is computed whole, and none reuses an earlier one: %s",
                                  engine->why_whole));
}

Status engine_add(Engine *engine, TokenList prompt, const RequestOptions *options, uint64_t variant, uint64_t *id,
                  Error *err)
{
    TRY(check_options(options, err));
    TRY(check_prompt(engine, prompt, err));
    Arena *arena = arena_create_child(engine->arena);
    size_t bytes = prompt.count * sizeof *prompt.tokens;
    Request *request = NEW(arena, Request);
    *request = (Request){arena,
                         engine->last_id + 1,
                         *options,
                         {arena_copy(arena, prompt.tokens, bytes), prompt.count, prompt.count},
                         (int64_t)prompt.count,
                         random_open(options->seed, hash_bytes(prompt.tokens, bytes) + variant),
                         .pages.arena = arena};
    if (options->stop.count)
        request->options.stop.tokens = arena_copy(arena, options->stop.tokens, options->stop.count * sizeof(int64_t));
    if (take_inputs(engine, request, options, err) != OK) {
        arena_destroy(arena);
        return err->status;
    }
    warn_if_whole(engine, request);
    VECTOR_PUSH(engine->arena, engine->queue, request);
    *id = ++engine->last_id;
    return OK;
}

bool engine_cancel(Engine *engine, uint64_t id)
{
    for (size_t i = 0; i < engine->queue.count; i++) {
        if (engine->queue.items[i]->id == id) {
            engine->queue.items[i]->has_ended = true;
            remove_ended(engine);
            return true;
        }
    }
    return false;
}

const Event *engine_step(Engine *engine, size_t *count)
{
    static void (*const steps[])(Engine *) = {[SCHEDULE_LANES] = step_in_lanes,
                                              [SCHEDULE_PACKED] = step_packed,
                                              [SCHEDULE_PACKED_AHEAD] = step_packed,
                                              [SCHEDULE_RECTANGLES] = step_in_rectangle};
    remove_ended(engine);
    arena_reset(engine->step_arena);
    engine->events.count = 0;
    if (engine->queue.count > 0)
        steps[engine->parts.schedule](engine);
    remove_ended(engine);
    *count = engine->events.count;
    return engine->events.items;
}

EngineState engine_state(const Engine *engine)
{
    const PagePool *pool = &engine->pool;
    int64_t running = rectangle_rows(engine->rectangle);
    for (size_t i = 0; i < engine->queue.count; i++)
        running += engine->queue.items[i]->is_running;
    return (EngineState){(int64_t)engine->queue.count - running,
                         running,
                         pool->used * pool->page_tokens + rectangle_slots(engine->rectangle),
                         pool->idle * pool->page_tokens,
                         pool->limit * pool->page_tokens,
                         engine->tokens_computed,
                         engine->tokens_reused};
}

void engine_trim(Engine *engine)
{
    pages_trim(&engine->pool);
}
