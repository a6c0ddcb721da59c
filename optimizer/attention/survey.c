#include "optimizer/attention/survey.h"

#include "optimizer/attention/read.h"

#include <math.h>

/* A block may settle sizes that those before it were read with. */
enum { MAX_ROUNDS = 3 };

typedef struct {
    Crossing crossing;
    Finding *finding;
    bool is_solved;
} Surveyed;

typedef VECTOR(Surveyed) Survey;

/* Where the original's result is then NaN, there is nothing to keep. */
static bool may_see_no_key(Rewrite *rw, const Core *core, const Mask *mask, bool self_attention)
{
    const Scores *scores = &core->scores;
    bool is_banded = mask->window || (mask->causal && !dim_is(scores->queries.length, 1));
    return !core->sink.at.value &&
           (mask->own_key_in_doubt || (mask->padding.source && !self_attention) ||
            (is_banded && !dim_at_least(scores->key_count, scores->queries.length))) &&
           (core->zeroes_dead_rows || core->dead_rows_differ || core->floor ||
            reach_of_addends(rw, &core->addends) & REACHES_HUGE);
}

/* All that enters the block beside its queries, keys and values. */
static Addends side_operands(Rewrite *rw, const Core *core)
{
    Addends all = {0};
    for (size_t i = 0; i < core->addends.count; i++)
        VECTOR_PUSH(rw->scratch, all, core->addends.items[i]);
    if (core->sink.at.value)
        VECTOR_PUSH(rw->scratch, all, core->sink);
    const Gates *gates[] = {&core->on_queries, &core->on_values, &core->on_results};
    for (size_t i = 0; i < COUNT_OF(gates); i++)
        for (size_t j = 0; j < gates[i]->count; j++)
            VECTOR_PUSH(rw->scratch, all, (Addend){gates[i]->items[j].at});
    return all;
}

static Surveyed survey_block(Rewrite *rw, const Core *core)
{
    const Scores *scores = &core->scores;
    bool self_attention = is_self_attention(rw, core);
    Mask mask = mask_analyse(rw, scores, &core->addends, self_attention);
    /* Causality, too, says which key is a query's own. */
    if (!self_attention && mask.causal && !dim_is(scores->queries.length, 1) &&
        dim_at_least(scores->key_count, scores->queries.length)) {
        self_attention = true;
        mask = mask_analyse(rw, scores, &core->addends, self_attention);
    }
    Finding finding = {mask.padding, self_attention, may_see_no_key(rw, core, &mask, self_attention)};
    Crossing crossing = {{core->output->producer, core->anchor, core->product},
                         *scores,
                         core->query,
                         core->key,
                         core->value,
                         side_operands(rw, core),
                         core->output,
                         core->value_size,
                         core->output_by_token,
                         mask.padding};
    crossing.output_by_channel = core->output_by_channel;
    crossing.may_free_padding = self_attention && !finding.may_see_no_key;
    crossing.never_reads_padding = finding.never_reads_padding =
        !finding.may_see_no_key ||
        (core->zeroes_dead_rows && !core->dead_rows_differ && !core->floor && mask.padded_score == -INFINITY);
    return (Surveyed){crossing, arena_copy(rw->scratch, &finding, sizeof finding)};
}

static Survey read_blocks(Rewrite *rw, Arena *arena, Table *findings)
{
    Survey survey = {0};
    Dim past_length = dim_of(0);
    FOR_EACH_NODE (node, rw->graph) {
        if (!table_get_pointer(&rw->blocks, node) || rw->build->status != OK)
            continue;
        Arena *scratch = arena_create_child(arena);
        Tracer tracer = tracer_create(scratch, rw->model->dims, &rw->patterns);
        Core core;
        Obstacle obstacle;
        rewrite_at(rw, node);
        *table_slot_pointer(findings, node) = NULL;
        if (read_core(rw, &tracer, node, &past_length, &core, &obstacle)) {
            Surveyed block = survey_block(rw, &core);
            block.crossing.scores.queries.tracer = NULL;
            *table_slot_pointer(findings, node) = block.finding;
            VECTOR_PUSH(arena, survey, block);
        }
        arena_destroy(scratch);
    }
    return survey;
}

static void find_readers(Rewrite *rw, Survey *survey, const Crossing *first)
{
    Arena *arena = arena_create_child(rw->scratch);
    Needs *needs = needs_create(rw, arena, &first->scores, &first->padding);
    for (size_t i = 0; i < survey->count; i++)
        needs_add_block(needs, &survey->items[i].crossing);
    needs_solve(needs);
    for (Surveyed *block = survey->items; block < survey->items + survey->count; block++) {
        if (!needs_cover(needs, &block->crossing))
            continue;
        const Reader *reader = needed_by(needs, block->crossing.output);
        block->finding->reader = reader ? *reader : (Reader){0};
        block->is_solved = true;
    }
    arena_destroy(arena);
}

Table survey_blocks(Rewrite *rw)
{
    Arena *arena = arena_create_child(rw->scratch);
    Table findings = {rw->scratch};
    Survey survey = {0};
    size_t bindings = SIZE_MAX;
    for (int round = 0; round < MAX_ROUNDS && bindings != dim_binding_count(rw->model->dims); round++) {
        bindings = dim_binding_count(rw->model->dims);
        survey = read_blocks(rw, arena, &findings);
    }
    for (size_t i = 0; i < survey.count && rw->build->status == OK; i++)
        if (survey.items[i].crossing.padding.source && !survey.items[i].is_solved)
            find_readers(rw, &survey, &survey.items[i].crossing);
    arena_destroy(arena);
    return findings;
}
