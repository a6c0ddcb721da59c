#include "runtime/generation/generate.h"

#include "runtime/clock.h"

#include <string.h>

typedef struct {
    Engine *engine;
    const GenerateOptions *options;
    uint64_t first_id; /* the others follow it */
    size_t added, unfinished;
    bool *has_begun;
    bool is_cancelled;
    double start, later_seconds; /* the time of the steps that gave tokens after a prompt's first */
    int64_t later_tokens;
    GenerateResult *result;
    Error *err;
    Status status;
} Generation;

/* Equal prompts draw differently, by their order among each other. */
static uint64_t count_equal_before(const GenerateOptions *options, size_t index)
{
    TokenList prompt = options->prompts[index];
    uint64_t equal = 0;
    for (size_t i = 0; i < index; i++)
        equal += options->prompts[i].count == prompt.count &&
                 memcmp(options->prompts[i].tokens, prompt.tokens, prompt.count * sizeof *prompt.tokens) == 0;
    return equal;
}

static Status blame_prompt(const Generation *g, size_t prompt)
{
    bool is_its_own = g->options->prompt_count > 1 && g->err->status != BAD_USAGE && g->err->status != BAD_MODEL;
    return is_its_own ? add_context(g->err, "prompt %zu", prompt + 1) : g->err->status;
}

static Status add_prompts(Generation *g)
{
    const GenerateOptions *options = g->options;
    for (; g->added < options->prompt_count; g->added++) {
        uint64_t id, variant = count_equal_before(options, g->added);
        if (engine_add(g->engine, options->prompts[g->added], &options->request, variant, &id, g->err) != OK)
            return blame_prompt(g, g->added);
        g->first_id = id - g->added;
    }
    return OK;
}

static void take_event(Generation *g, const Event *event)
{
    size_t prompt = event->request - g->first_id;
    g->unfinished -= event->ending != GOES_ON;
    if (event->err && g->status == OK) {
        *g->err = *event->err;
        g->status = blame_prompt(g, prompt);
    }
    if (event->err)
        return;
    g->result->tokens++;
    g->later_tokens += g->has_begun[prompt];
    g->has_begun[prompt] = true;
    g->is_cancelled = g->options->on_token && !g->options->on_token(g->options->context, prompt, event);
}

static Status run_steps(void *context, Error *err)
{
    Generation *g = context;
    (void)err;
    TRY(add_prompts(g));
    for (double before = g->start; g->unfinished > 0 && !g->is_cancelled;) {
        size_t count;
        const Event *events = engine_step(g->engine, &count);
        double now = clock_seconds();
        int64_t later_before = g->later_tokens;
        if (count > 0 && g->result->tokens == 0)
            g->result->first_token_seconds = now - g->start;
        for (size_t i = 0; i < count && !g->is_cancelled; i++)
            take_event(g, &events[i]);
        g->later_seconds += g->later_tokens > later_before ? now - before : 0;
        before = now;
    }
    return g->status;
}

Status generate_run(Engine *engine, const GenerateOptions *options, Arena *arena, GenerateResult *result, Error *err)
{
    *result = (GenerateResult){0};
    EngineState state = engine_state(engine);
    if (options->prompt_count == 0)
        return fail(err, BAD_USAGE, "there is no prompt");
    if (state.waiting + state.running > 0)
        return fail(err, BAD_USAGE, "requests are still open, whose tokens would be lost: finish or cancel them first");
    Generation g = {engine,
                    options,
                    .unfinished = options->prompt_count,
                    .has_begun = NEW_ARRAY(arena, bool, options->prompt_count),
                    .start = clock_seconds(),
                    .result = result,
                    .err = err};
    Status status = arena_guard(arena, run_steps, &g, err);
    for (size_t i = 0; i < g.added; i++)
        engine_cancel(engine, g.first_id + i);
    if (g.later_tokens > 0)
        result->tokens_per_second = (double)g.later_tokens / g.later_seconds;
    return status;
}
