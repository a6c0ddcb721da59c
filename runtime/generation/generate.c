#include "runtime/generation/generate.h"

#include "runtime/clock.h"
#include "runtime/inputs/made_up.h"
#include "runtime/inputs/random.h"

#include <inttypes.h>
#include <math.h>

enum { MOST_TOKENS = INT32_MAX };

typedef struct {
    Session *session;
    const Roles *roles;
    const GenerateOptions *options;
    const InputRole *tokens;
    size_t logits;
    Arena *arena;
    bool cancelled;
    double start, later_seconds; /* the time that the tokens after each prompt's first took */
    int64_t later_tokens;
    GenerateResult *result;
    Error *err;
} Generation;

typedef struct {
    size_t prompt;
    Random random;
    bool finished;
} Row;

/* Prompts that run as one batch, padded on the left. */
typedef struct {
    Row *rows;
    Batch batch;
    Cache *cache;
    Arena *step_arena;
    NamedTensor latest; /* the tokens that the last run chose */
    int64_t started, taken, unfinished;
    double last_taken_at;
} Group;

static Status check_sampling(const GenerateOptions *options, Error *err)
{
    if (options->max_tokens < 1 || options->max_tokens > MOST_TOKENS)
        return fail(err, BAD_USAGE, "the number of new tokens cannot be %" PRId64, options->max_tokens);
    if (!isfinite(options->temperature) || options->temperature < 0)
        return fail(err, BAD_USAGE, "the temperature must be 0 or more, not %g", options->temperature);
    if (options->top_k < 0)
        return fail(err, BAD_USAGE, "top-k must be 0 or more, not %d", options->top_k);
    if (!(options->top_p > 0 && options->top_p <= 1))
        return fail(err, BAD_USAGE, "top-p must be above 0 and at most 1, not %g", options->top_p);
    return options->prompt_count ? OK : fail(err, BAD_USAGE, "there is no prompt");
}

static Status check_prompts(const Generation *g)
{
    int64_t vocabulary = g->tokens->table_rows ? g->tokens->table_rows : INT32_MAX;
    for (size_t i = 0; i < g->options->prompt_count; i++) {
        TokenList prompt = g->options->prompts[i];
        if (prompt.count == 0 || prompt.count > MOST_TOKENS)
            return fail(g->err, BAD_INPUT, "prompt %zu has %zu tokens", i + 1, prompt.count);
        for (size_t j = 0; j < prompt.count; j++)
            if (prompt.tokens[j] < 0 || prompt.tokens[j] >= vocabulary)
                return fail(g->err, BAD_INPUT, "the token id %" PRId64 " is outside the vocabulary of %" PRId64,
                            prompt.tokens[j], vocabulary);
    }
    return OK;
}

/* The first float output that continues no cache, unless one is named for its logits. */
static Status find_logits(Generation *g)
{
    const Graph *graph = session_graph(g->session);
    bool found = false;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const Port *port = &graph->outputs.items[i];
        if (!dtype_is_float(port->dtype) || roles_cache_of_output(g->roles, i))
            continue;
        if (!found || strcmp(port->name, "logits") == 0)
            g->logits = i;
        found = true;
    }
    return found ? OK : fail(g->err, BAD_MODEL, "the model has no output of logits to choose tokens from");
}

static Status check_model(Generation *g)
{
    const Roles *roles = g->roles;
    g->tokens = roles_first(roles, ROLE_TOKENS);
    if (!g->tokens || g->tokens->port->rank != 2)
        return fail(g->err, BAD_MODEL, "the model has no input of token ids, shaped [batch, tokens]");
    if (!roles_first(roles, ROLE_CACHE))
        return fail(g->err, BAD_MODEL,
                    "the model has no cache: no input holds past keys and values that an output continues. Export it "
                    "with its past and present");
    if (roles->length >= 0 || roles->past >= 0 || roles->batch > 1 || roles->batch == 0)
        return fail(g->err, BAD_MODEL, "the model fixes its batch or its lengths, so it cannot follow a growing text");
    for (const InputRole *input = roles->inputs; input < roles->inputs + roles->count; input++)
        if (input->role == ROLE_DATA || (input->role == ROLE_TOKENS && input != g->tokens))
            return fail(g->err, BAD_MODEL, "the model also needs the input '%s', which a prompt does not give",
                        input->port->name);
    return find_logits(g);
}

/* Equal prompts draw differently, by their order among each other. */
static Random random_for_prompt(const GenerateOptions *options, size_t index)
{
    TokenList prompt = options->prompts[index];
    size_t bytes = prompt.count * sizeof *prompt.tokens;
    uint64_t stream = hash_bytes(prompt.tokens, bytes);
    for (size_t i = 0; i < index; i++)
        stream +=
            options->prompts[i].count == prompt.count && !memcmp(options->prompts[i].tokens, prompt.tokens, bytes);
    return random_open(options->seed, stream);
}

static void write_prompts(const Generation *g, const Group *group, Tensor *ids)
{
    for (int64_t row = 0; row < group->batch.batch; row++) {
        TokenList prompt = g->options->prompts[group->rows[row].prompt];
        int64_t padding = group->batch.padding[row];
        for (int64_t slot = 0; slot < group->batch.length; slot++)
            store_integer(ids->dtype, ids->data, row * group->batch.length + slot,
                          prompt.tokens[slot < padding ? 0 : slot - padding]);
    }
}

static Status start_step(const Generation *g, Group *group)
{
    const GenerateOptions *options = g->options;
    arena_reset(group->step_arena);
    Feed feed;
    TRY(make_up_inputs(g->roles, &group->batch, group->step_arena, &feed, g->err));
    for (NamedTensor *input = feed.items; input < feed.items + feed.count; input++) {
        if (input->name != g->tokens->port->name)
            continue;
        if (group->started)
            *input = (NamedTensor){input->name, group->latest.tensor, group->latest.on_device};
        else
            write_prompts(g, group, &input->tensor);
    }
    float *draws = NEW_ARRAY(group->step_arena, float, (size_t)group->batch.batch);
    for (int64_t row = 0; row < group->batch.batch; row++)
        draws[row] = fminf((float)random_fraction(&group->rows[row].random), nextafterf(1, 0));

    Sampling sampling = {g->logits, options->temperature, options->top_k, options->top_p, draws};
    Run run = {feed.items, feed.count, group->cache, &sampling, .last_position_only = true, .leave_on_device = true};
    RunResult result;
    TRY(session_run(g->session, &run, &result, g->err));
    group->latest = result.tokens;
    group->batch.past += group->batch.length;
    group->batch.length = 1;
    group->started++;
    return OK;
}

static bool is_stop_token(const GenerateOptions *options, int64_t token)
{
    for (size_t i = 0; i < options->stop.count; i++)
        if (options->stop.tokens[i] == token)
            return true;
    return false;
}

static Status take_step(Generation *g, Group *group, int64_t *tokens)
{
    const GenerateOptions *options = g->options;
    TRY(session_take_tokens(g->session, tokens, g->err));
    double now = clock_seconds();
    if (g->result->tokens == 0)
        g->result->first_token_seconds = now - g->start;
    if (group->taken++ > 0) {
        g->later_seconds += now - group->last_taken_at;
        g->later_tokens += group->unfinished;
    }
    group->last_taken_at = now;
    for (int64_t i = 0; i < group->batch.batch && !g->cancelled; i++) {
        Row *row = &group->rows[i];
        if (row->finished)
            continue;
        g->result->tokens++;
        g->cancelled = options->on_token && !options->on_token(options->context, row->prompt, tokens[i]);
        row->finished = is_stop_token(options, tokens[i]);
        group->unfinished -= row->finished;
    }
    return OK;
}

static Status run_steps(Generation *g, Group *group)
{
    int64_t steps = g->options->max_tokens;
    int64_t *tokens = NEW_ARRAY(g->arena, int64_t, (size_t)group->batch.batch);
    while (group->taken < steps && group->unfinished > 0 && !g->cancelled) {
        /* After the first token a GPU is kept one step ahead, so that it never waits for the host. */
        int64_t ahead = session_device(g->session) == DEVICE_CUDA && group->taken > 0 ? 1 : 0;
        while (group->started <= group->taken + ahead && group->started < steps)
            TRY(start_step(g, group));
        TRY(take_step(g, group, tokens));
    }
    return OK;
}

static Status run_group(Generation *g, Row *rows, int64_t count)
{
    Arena *arena = arena_create_child(g->arena);
    int64_t *padding = NEW_ARRAY(arena, int64_t, (size_t)count), longest = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t length = (int64_t)g->options->prompts[rows[i].prompt].count;
        longest = length > longest ? length : longest;
    }
    for (int64_t i = 0; i < count; i++) {
        padding[i] = longest - (int64_t)g->options->prompts[rows[i].prompt].count;
        rows[i].random = random_for_prompt(g->options, rows[i].prompt);
    }
    Group group = {rows,
                   {count, longest, 0, padding, .pads_left = true, .has_session_cache = true},
                   .step_arena = arena_create_child(arena),
                   .unfinished = count};
    Status status =
        open_cache_for(g->session, g->roles, count, longest + g->options->max_tokens, arena, &group.cache, g->err);
    if (status == OK)
        status = run_steps(g, &group);
    Status ending = session_wait(g->session, status == OK ? g->err : &(Error){0});
    session_drop_tokens(g->session);
    arena_destroy(arena);
    return status == OK ? ending : status;
}

/* Without padding: prompts of one length run together, or each alone if the model takes one row. */
static Status run_unpadded(Generation *g)
{
    const GenerateOptions *options = g->options;
    Row *rows = NEW_ARRAY(g->arena, Row, options->prompt_count);
    bool *placed = NEW_ARRAY(g->arena, bool, options->prompt_count);
    for (size_t first = 0; first < options->prompt_count && !g->cancelled; first++) {
        int64_t count = 0;
        for (size_t i = first; i < options->prompt_count && count != g->roles->batch; i++) {
            if (!placed[i] && options->prompts[i].count == options->prompts[first].count) {
                rows[count++] = (Row){i};
                placed[i] = true;
            }
        }
        if (count > 0)
            TRY(run_group(g, rows, count));
    }
    return OK;
}

static Status generate(Generation *g)
{
    TRY(check_sampling(g->options, g->err));
    TRY(check_model(g));
    TRY(check_prompts(g));
    /* Padding would move a prompt's positions unless the model is told both where it is and what they are. */
    const InputRole *positions = roles_first(g->roles, ROLE_POSITIONS), *mask = roles_first(g->roles, ROLE_MASK);
    if (!positions || positions->port->rank < 2 || !mask || mask->gives_lengths || g->roles->batch >= 0)
        return run_unpadded(g);
    Row *rows = NEW_ARRAY(g->arena, Row, g->options->prompt_count);
    for (size_t i = 0; i < g->options->prompt_count; i++)
        rows[i].prompt = i;
    Status status = run_group(g, rows, (int64_t)g->options->prompt_count);
    bool refuses_padding = status == STOPPED_AT_GUARD && g->result->tokens == 0;
    return refuses_padding ? run_unpadded(g) : status;
}

Status generate_run(Session *session, const Roles *roles, const GenerateOptions *options, Arena *arena,
                    GenerateResult *result, Error *err)
{
    *result = (GenerateResult){0};
    Generation g = {session,          roles,     options, .arena = arena_create_child(arena), .start = clock_seconds(),
                    .result = result, .err = err};
    Status status = generate(&g);
    if (g.later_tokens > 0)
        result->tokens_per_second = (double)g.later_tokens / g.later_seconds;
    arena_destroy(g.arena);
    return status;
}
