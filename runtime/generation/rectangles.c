/*
 * The scheduler for a GPU where a decoder cannot be packed. The requests that wait start together as one batch, padded
 * on the left, and later ones wait until it has ended. Without a penalty, the device chooses tokens one step ahead.
 */

#include "runtime/generation/engine_state.h"

struct Rectangle {
    Arena *arena;
    VECTOR(Request *) rows; /* NULL for one that has left */
    const Request *inputs;  /* has the further inputs of all rows */
    int64_t unfinished;
    Batch batch; /* of the next run */
    int64_t longest, room, steps;
    Cache *cache;
    bool samples_on_device;
    NamedTensor latest;     /* what the last run chose there */
    int64_t started, taken; /* steps */
};

int64_t rectangle_rows(const Rectangle *rectangle)
{
    return rectangle ? rectangle->unfinished : 0;
}

int64_t rectangle_slots(const Rectangle *rectangle)
{
    return rectangle ? rectangle->batch.batch * rectangle->room : 0;
}

static void close_rectangle(Engine *engine)
{
    Session *session = engine->parts.main.session;
    session_wait(session, &(Error){0});
    session_drop_tokens(session);
    cache_close(engine->rectangle->cache);
    arena_destroy(engine->rectangle->arena);
    engine->rectangle = NULL;
}

void leave_rectangle(Engine *engine, Request *request)
{
    Rectangle *rectangle = engine->rectangle;
    for (size_t i = 0; rectangle && i < rectangle->rows.count; i++) {
        if (rectangle->rows.items[i] != request)
            continue;
        rectangle->rows.items[i] = NULL;
        if (--rectangle->unfinished == 0)
            close_rectangle(engine);
        return;
    }
}

/* Padding would move a prompt's positions unless the model is told both where it is and what they are. */
static bool takes_padding(const Engine *engine)
{
    const Decoder *decoder = engine->parts.main.decoder;
    const Roles *roles = &decoder->roles;
    const InputRole *positions = roles_first(roles, ROLE_POSITIONS), *mask = roles_first(roles, ROLE_MASK);
    return !decoder->why_whole && !engine->refuses_padding && positions && positions->port->rank >= 2 && mask &&
           !mask->gives_lengths && !roles_first(roles, ROLE_PAST_LENGTH) && !roles_first(roles, ROLE_TOTAL_LENGTH) &&
           !roles_first(roles, ROLE_LAST_SLOT);
}

static bool can_share(const Engine *engine, const Rectangle *rectangle, Request *other)
{
    /* The keys and values of a source lie outside the limit on the cache. */
    enum { MOST_SOURCES = 32 };
    const EngineParts *parts = &engine->parts;
    const Request *first = rectangle->rows.items[0];
    if (parts->main.decoder->roles.batch > 0 || parts->first_step.session ||
        (parts->encoder && rectangle->rows.count == MOST_SOURCES))
        return false;
    return (first->prompt_length == other->prompt_length || takes_padding(engine)) &&
           can_stack_inputs(engine, first, other);
}

static int64_t larger(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

/* The first in the queue is always among them. */
static void choose_rows(const Engine *engine, Rectangle *rectangle, size_t candidates)
{
    for (size_t i = 0; i < candidates; i++) {
        Request *request = engine->queue.items[i];
        int64_t longest = larger(rectangle->longest, request->prompt_length);
        int64_t steps = larger(rectangle->steps, request->options.max_tokens);
        bool fits = pages_for(&engine->pool, longest + steps) <= engine->pool.limit / (rectangle->unfinished + 1);
        if (i > 0 && !(fits && can_share(engine, rectangle, request)))
            continue;
        VECTOR_PUSH(rectangle->arena, rectangle->rows, request);
        rectangle->unfinished++;
        rectangle->longest = longest;
        rectangle->steps = steps;
        rectangle->samples_on_device &= !has_penalty(&request->options);
    }
}

/* A row's padding repeats its first token, and a row that has left goes on with token 0. */
static void write_tokens(const Rectangle *rectangle, Tensor *ids)
{
    const Batch *batch = &rectangle->batch;
    for (int64_t row = 0; row < batch->batch; row++) {
        const Request *request = rectangle->rows.items[row];
        for (int64_t i = 0; i < batch->length; i++)
            store_integer(ids->dtype, ids->data, row * batch->length + i,
                          request ? request->text.items[larger(batch->past + i - batch->padding[row], 0)] : 0);
    }
}

static Status start_run(Engine *engine, bool samples, RunResult *result, Error *err)
{
    Rectangle *rectangle = engine->rectangle;
    const DecoderModel *main = &engine->parts.main;
    Batch *batch = &rectangle->batch;
    Feed feed;
    NamedTensor *ids;
    TRY(check_room(engine, batch->past + batch->length, err));
    TRY(cache_make_room(rectangle->cache, batch->length, err));
    TRY(feed_step(engine, main->decoder, rectangle->inputs, batch, &feed, &ids, err));
    if (rectangle->latest.tensor.data)
        *ids = (NamedTensor){ids->name, rectangle->latest.tensor, rectangle->latest.on_device};
    else
        write_tokens(rectangle, &ids->tensor);
    TokenRule *rules = NEW_ARRAY(engine->step_arena, TokenRule, (size_t)batch->batch);
    for (int64_t row = 0; samples && row < batch->batch; row++) {
        Request *request = rectangle->rows.items[row];
        if (!request)
            continue;
        rules[row] = next_rule(request);
        request->pending++;
    }

    Sampling sampling = {main->decoder->logits, rules, (size_t)batch->batch};
    Run run = {feed.items,
               feed.count,
               rectangle->cache,
               samples ? &sampling : NULL,
               .last_position_only = true,
               .leave_on_device = true,
               .logits = samples ? NULL : &main->decoder->logits};
    TRY(session_run(main->session, &run, result, err));
    rectangle->latest = result->tokens;
    engine->tokens_computed += batch->batch * batch->length;
    batch->past += batch->length;
    batch->length = 1;
    return samples ? OK : session_wait(main->session, err);
}

static Status step_on_host(Engine *engine, Error *err)
{
    Rectangle *rectangle = engine->rectangle;
    RunResult result = {0};
    if (rectangle->taken == 0 && engine->parts.first_step.session) {
        TRY(run_first_step(engine, rectangle->inputs, rectangle->cache, &result.logits, err));
        rectangle->batch.past = rectangle->longest;
        rectangle->batch.length = 1;
    }
    while (!result.logits.data || rectangle->batch.past < rectangle->longest)
        TRY(start_run(engine, false, &result, err));
    if (result.logits.dims[0] != rectangle->batch.batch)
        return fail(err, BAD_MODEL, "the logits do not have a row for each prompt");
    rectangle->started = ++rectangle->taken;
    for (int64_t row = 0; row < rectangle->batch.batch; row++)
        if (rectangle->rows.items[row])
            choose_token(engine, rectangle->rows.items[row], &result.logits, row);
    return OK;
}

/* The device is kept one step ahead, so that it never waits for the host. */
static Status step_on_device(Engine *engine, Error *err)
{
    Rectangle *rectangle = engine->rectangle;
    for (; rectangle->started <= rectangle->taken + 1 && rectangle->started < rectangle->steps; rectangle->started++) {
        RunResult result;
        if (rectangle->started > rectangle->taken && check_room(engine, rectangle->batch.past + 1, err) != OK)
            break;
        TRY(start_run(engine, true, &result, err));
    }
    ChosenToken *tokens = NEW_ARRAY(engine->step_arena, ChosenToken, (size_t)rectangle->batch.batch);
    TRY(session_take_tokens(engine->parts.main.session, tokens, err));
    rectangle->taken++;
    for (int64_t row = 0; row < rectangle->batch.batch; row++)
        if (rectangle->rows.items[row])
            accept_token(engine, rectangle->rows.items[row], tokens[row]);
    return OK;
}

static Status open_rectangle(Engine *engine, Error *err)
{
    Arena *arena = arena_create_child(engine->arena);
    Rectangle *rectangle = NEW(arena, Rectangle);
    *rectangle = (Rectangle){arena, .samples_on_device = true};
    const Status encoded = encode(engine, engine->queue.items[0], err);
    choose_rows(engine, rectangle, encoded == OK ? engine->queue.count : 1);
    int64_t rows = rectangle->unfinished, *padding = NEW_ARRAY(arena, int64_t, (size_t)rows);
    for (int64_t row = 0; row < rows; row++)
        padding[row] = rectangle->longest - rectangle->rows.items[row]->prompt_length;
    int64_t length = engine->parts.main.decoder->roles.length > 0 ? 1 : rectangle->longest;
    int64_t wanted = rectangle->longest + rectangle->steps, limit = engine->pool.limit * engine->pool.page_tokens;
    rectangle->batch = (Batch){rows, length, 0, padding, .pads_left = true};
    rectangle->room = wanted < limit ? wanted : limit;
    engine->rectangle = rectangle;
    TRY(encoded);
    rectangle->inputs = rows > 1 ? stack_inputs(arena, rectangle->rows.items, (size_t)rows) : engine->queue.items[0];
    return open_states(engine, rectangle->inputs, rows, rectangle->room, &rectangle->cache, err);
}

static bool is_padded(const Rectangle *rectangle)
{
    for (int64_t row = 0; row < rectangle->batch.batch; row++)
        if (rectangle->batch.padding[row] > 0)
            return true;
    return false;
}

void step_in_rectangle(Engine *engine)
{
    Error err;
    Status status = engine->rectangle ? OK : open_rectangle(engine, &err);
    const Rectangle *rectangle = engine->rectangle;
    if (status == OK)
        status = (rectangle->taken > 0 && rectangle->samples_on_device ? step_on_device : step_on_host)(engine, &err);
    if (status == STOPPED_AT_GUARD && rectangle->taken == 0 && is_padded(rectangle)) {
        engine->refuses_padding = true;
        close_rectangle(engine);
        return;
    }
    for (size_t row = 0; status != OK && row < rectangle->rows.count; row++)
        if (rectangle->rows.items[row])
            fail_request(engine, rectangle->rows.items[row], &err);
}
