/*
 * A step in which all requests' tokens lie end to end in one row. The model takes them for one text, but for its
 * positions and its attention. A request that runs alone is fed as itself, so a failure then is its own.
 */

#include "runtime/generation/paged.h"

#include <stdlib.h>

enum { MOST_UNDER_WAY = 2 };
/* After a run has failed, fewer requests share one, so that a guard on the row's length passes, or the one at fault is
 * found. This many good runs double their number again. */
enum { RUNS_BEFORE_DOUBLING = 16 };

typedef struct {
    Request *request; /* NULL for one that has left */
    int64_t held;     /* after this run */
    bool gets_token;
} Passenger;

typedef struct {
    Passenger rows[MOST_RUNNING];
    size_t count;
} Flight;

struct PackedSteps {
    Cache *cache; /* it holds no elements */
    Flight under_way[MOST_UNDER_WAY];
    int count;
    size_t most_together;
    int good_runs;
};

void leave_packed_runs(Engine *engine, const Request *request)
{
    PackedSteps *steps = engine->packed;
    for (int i = 0; steps && request->is_running && i < steps->count; i++)
        for (Passenger *row = steps->under_way[i].rows; row < steps->under_way[i].rows + steps->under_way[i].count;
             row++)
            row->request = row->request == request ? NULL : row->request;
}

static void drop_runs(Engine *engine)
{
    if (engine->packed->count > 0)
        session_wait(engine->parts.main.session, &(Error){0});
    session_drop_tokens(engine->parts.main.session);
    engine->packed->count = 0;
}

void close_packed_steps(Engine *engine)
{
    if (!engine->packed)
        return;
    drop_runs(engine);
    cache_close(engine->packed->cache);
    *engine->packed = (PackedSteps){.most_together = MOST_RUNNING};
}

/* Pending tokens come first, then the other single ones, as Sequences and the kernels want them. */
static int compare_parts(const void *left, const void *right)
{
    const PlanPart *a = left, *b = right;
    if (a->request->pending != b->request->pending)
        return a->request->pending > b->request->pending ? -1 : 1;
    if ((a->length > 1) != (b->length > 1))
        return a->length > 1 ? 1 : -1;
    return a->request->id < b->request->id ? -1 : 1;
}

static int32_t find_row(const Flight *flight, const Request *request)
{
    int32_t row = 0;
    while (flight->rows[row].request != request)
        row++;
    return row;
}

static Sequences list_sequences(const Engine *engine, const Plan *plan)
{
    const Decoder *decoder = engine->parts.main.decoder;
    Sequence *items = NEW_ARRAY(engine->step_arena, Sequence, plan->count);
    int32_t *earlier_rows = NEW_ARRAY(engine->step_arena, int32_t, plan->count);
    Sequences sequences = {items, plan->count, .earlier_rows = earlier_rows,
                           .tokens_input = (size_t)(decoder->tokens - decoder->roles.inputs)};
    int64_t first = 0;
    for (size_t i = 0; i < plan->count; first += items[i++].length) {
        const Request *request = plan->parts[i].request;
        items[i] = (Sequence){first, plan->parts[i].length, request->held, request->pages.memory.items};
        if (request->pending)
            earlier_rows[sequences.continued++] = find_row(engine->packed->under_way, request);
    }
    return sequences;
}

static void write_positions(const Sequences *sequences, Tensor *positions)
{
    for (int64_t line = 0; line < tensor_count(positions); line += sequences_tokens(sequences))
        for (const Sequence *own = sequences->items; own < sequences->items + sequences->count; own++)
            for (int64_t token = 0; token < own->length; token++)
                store_integer(positions->dtype, positions->data, line + own->first + token, own->past + token);
}

static Status feed_row(const Engine *engine, const Plan *plan, const Sequences *sequences, Feed *feed, Error *err)
{
    const Decoder *decoder = engine->parts.main.decoder;
    Batch row = {1, sequences_tokens(sequences), plan->count == 1 ? sequences->items->past : 0};
    NamedTensor *ids;
    cache_use_pages(engine->packed->cache, NULL, row.past + row.length, row.past);
    TRY(feed_step(engine, decoder, plan->parts->request, &row, feed, &ids, err));
    for (size_t i = sequences->continued; i < plan->count; i++) {
        const Sequence *own = &sequences->items[i];
        convert_elements(DTYPE_INT64, plan->parts[i].request->text.items + own->past, ids->tensor.dtype,
                         (char *)ids->tensor.data + own->first * (int64_t)dtype_size(ids->tensor.dtype), own->length);
    }
    for (const InputRole *input = decoder->roles.inputs; input < decoder->roles.inputs + decoder->roles.count;
         input++) {
        Tensor *positions = input->role == ROLE_POSITIONS ? feed_find(feed, input) : NULL;
        if (positions && positions->rank > 0 && positions->dims[positions->rank - 1] == row.length)
            write_positions(sequences, positions);
    }
    return OK;
}

/* A failure changes no request. */
static Status start_run(Engine *engine, Plan *plan, Error *err)
{
    PackedSteps *steps = engine->packed;
    if (!steps->cache)
        TRY(open_states(engine, plan->parts->request, 1, 0, &steps->cache, err));
    qsort(plan->parts, plan->count, sizeof *plan->parts, compare_parts);
    Sequences sequences = list_sequences(engine, plan);
    Feed feed;
    TRY(feed_row(engine, plan, &sequences, &feed, err));
    TokenRule *rules = NEW_ARRAY(engine->step_arena, TokenRule, plan->count);
    for (size_t i = 0; i < plan->count; i++)
        rules[i] = next_rule(plan->parts[i].request);
    Sampling sampling = {engine->parts.main.decoder->logits, rules, plan->count};
    Run run = {feed.items,
               feed.count,
               steps->cache,
               &sampling,
               .last_position_only = true,
               .leave_on_device = true,
               .sequences = &sequences};
    TRY(session_run(engine->parts.main.session, &run, &(RunResult){0}, err));

    Flight *flight = &steps->under_way[steps->count++];
    for (flight->count = 0; flight->count < plan->count; flight->count++) {
        Request *request = plan->parts[flight->count].request;
        request->held += plan->parts[flight->count].length;
        flight->rows[flight->count] = (Passenger){request, request->held, tokens_left(request) == 0};
        request->pending += tokens_left(request) == 0;
    }
    engine->tokens_computed += sequences_tokens(&sequences);
    return OK;
}

static void plan_and_start(Engine *engine)
{
    PackedSteps *steps = engine->packed;
    Plan plan;
    Error err;
    make_plan(engine, steps->most_together, &plan);
    if (plan.count == 0)
        return;
    if (start_run(engine, &plan, &err) == OK) {
        if (++steps->good_runs % RUNS_BEFORE_DOUBLING == 0 && steps->most_together < MOST_RUNNING)
            steps->most_together = 2 * steps->most_together < MOST_RUNNING ? 2 * steps->most_together : MOST_RUNNING;
        steps->good_runs %= RUNS_BEFORE_DOUBLING;
    } else if (err.status == OUT_OF_MEMORY && engine->pool.idle > 0) {
        pages_trim(&engine->pool);
    } else if (plan.count > 1) {
        steps->most_together = plan.count / 2;
        steps->good_runs = 0;
    } else if (steps->count == 0) {
        end_with_error(engine, plan.parts->request, &err);
        steps->most_together = MOST_RUNNING;
    }
}

static bool can_run_ahead(Engine *engine)
{
    if (engine->parts.schedule != SCHEDULE_PACKED_AHEAD ||
        engine->parts.main.decoder->tokens->port->dtype != DTYPE_INT64)
        return false;
    for (size_t i = 0; i < engine->queue.count; i++)
        if (engine->queue.items[i]->pending && has_penalty(&engine->queue.items[i]->options))
            return false;
    return has_room_to_go_on(engine);
}

static void fail_runs(Engine *engine, const Error *err)
{
    const PackedSteps *steps = engine->packed;
    for (int i = 0; i < steps->count; i++)
        for (size_t row = 0; row < steps->under_way[i].count; row++)
            if (steps->under_way[i].rows[row].request)
                end_with_error(engine, steps->under_way[i].rows[row].request, err);
    drop_runs(engine);
}

static void finish_run(Engine *engine)
{
    PackedSteps *steps = engine->packed;
    ChosenToken chosen[MOST_RUNNING];
    Error err;
    if (session_take_tokens(engine->parts.main.session, chosen, &err) != OK) {
        fail_runs(engine, &err);
        return;
    }
    for (size_t i = 0; i < steps->under_way->count; i++) {
        const Passenger *row = &steps->under_way->rows[i];
        if (row->request)
            publish_pages(engine, row->request, row->held);
        if (row->request && row->gets_token)
            accept_token(engine, row->request, chosen[i]);
    }
    if (--steps->count > 0)
        steps->under_way[0] = steps->under_way[1];
}

void step_packed(Engine *engine)
{
    if (!engine->packed) {
        engine->packed = NEW(engine->arena, PackedSteps);
        engine->packed->most_together = MOST_RUNNING;
    }
    if (engine->packed->count == 0)
        plan_and_start(engine);
    if (engine->packed->count == 0)
        return;
    if (can_run_ahead(engine))
        plan_and_start(engine);
    finish_run(engine);
}
