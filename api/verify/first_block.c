/* Compares the models again, with a value just after each block as their outputs. */

#include "api/verify/diagnose.h"
#include "api/verify/run.h"

typedef struct {
    const VerifyOptions *options;
    VECTOR(const BlockReport *) blocks; /* those whose witness both models have */
} Witnesses;

static void add_witnesses(const Witnesses *witnesses, Graph *graph)
{
    for (size_t i = 0; i < witnesses->blocks.count; i++) {
        Value *value = find_value(graph, witnesses->blocks.items[i]->witness);
        graph_add_output(graph, (Port){value->name, .rank = RANK_UNKNOWN}, value);
    }
}

static Status make_with_witnesses(void *context, Arena *arena, Side side, Model **model, Error *err)
{
    const Witnesses *witnesses = context;
    TRY(witnesses->options->make_model(witnesses->options->context, arena, side, model, err));
    add_witnesses(witnesses, (*model)->graph);
    return OK;
}

static Status search(const Comparison *comparison, Trial trial, Arena *arena, const char **name, Error *err)
{
    const VerifyOptions *options = comparison->options;
    Model *original, *other;
    TRY(options->make_model(options->context, arena, SIDE_ORIGINAL, &original, err));
    TRY(options->make_model(options->context, arena, SIDE_OTHER, &other, err));
    size_t first = original->graph->outputs.count, first_of_other = other->graph->outputs.count;
    Witnesses witnesses = {options};
    OutputFacts *facts = NEW_ARRAY(arena, OutputFacts, first + options->report->blocks.count);
    for (size_t i = 0; i < options->report->blocks.count; i++) {
        const BlockReport *block = options->report->blocks.items[i];
        if (!find_value(original->graph, block->witness) || !find_value(other->graph, block->witness))
            continue;
        facts[first + witnesses.blocks.count] =
            (OutputFacts){find_value(comparison->subject.graph, block->witness), SCOPE_BY_TOKEN};
        VECTOR_PUSH(arena, witnesses.blocks, block);
    }
    if (witnesses.blocks.count == 0)
        return OK;
    add_witnesses(&witnesses, original->graph);
    add_witnesses(&witnesses, other->graph);

    VerifyOptions inner_options = *options;
    inner_options.make_model = make_with_witnesses;
    inner_options.context = &witnesses;
    Comparison inner = {&inner_options, comparison->subject, comparison->rounding};
    Session *session;
    const Tensor *found;
    TRY(session_open(original, &options->session, &session, err));
    TRY(run_feed(session, &trial.feed, arena, &trial.outputs, err));
    TRY(set_expectations(&inner, facts, session, &(Trials){&trial, 1}, arena, err));
    TRY(session_open(other, &options->session, &session, err));
    TRY(run_feed(session, &trial.feed, arena, &found, err));
    for (size_t i = witnesses.blocks.count; i-- > 0;) {
        const Expected *expected = &trial.expected[first + i];
        Difference error = compare_inner_value(expected, &found[first_of_other + i]);
        if (excess_of(error, tolerance_for(&inner.rounding, expected->noise)) > 1)
            *name = witnesses.blocks.items[i]->name;
    }
    return OK;
}

const char *find_first_differing_block(const Comparison *comparison, const Trial *failed, Arena *arena)
{
    Arena *scratch = arena_create_child(arena);
    const char *name = "";
    search(comparison, *failed, scratch, &name, &(Error){0});
    arena_destroy(scratch);
    return arena_strdup(arena, name);
}
