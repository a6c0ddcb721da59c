#include "proto/names.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    Table holders;  /* name -> the place where its holder keeps it, or NULL once it is free again */
    Table suffixes; /* name -> the last number tried after it */
} Namespace;

typedef struct {
    uint32_t id;
    const char *wish;
    const char **name;
} Claim;

typedef VECTOR(Claim) Claims;

typedef struct {
    Arena *arena;
    Names *names;
    Namespace values;
} Namer;

static bool try_claim(Namespace *space, const char *wish, const char **name)
{
    void **holder = table_slot_text(&space->holders, wish);
    if (*holder || !wish[0])
        return false;
    *holder = name;
    *name = wish;
    return true;
}

static void claim(Arena *arena, Namespace *space, const char *wish, const char **name)
{
    if (try_claim(space, wish, name))
        return;
    void **last = table_slot_text(&space->suffixes, wish);
    if (!*last)
        *last = NEW(space->suffixes.arena, size_t);
    while (!try_claim(space, arena_printf(arena, "%s_%zu", wish[0] ? wish : "value", ++*(size_t *)*last), name))
        continue;
}

static int compare_claims(const void *a, const void *b)
{
    uint32_t first = ((const Claim *)a)->id, second = ((const Claim *)b)->id;
    return (first > second) - (first < second);
}

/* Every wish that can be granted is, before a suffix could take it. */
static void settle(Arena *arena, Namespace *space, Claims claims)
{
    if (claims.count)
        qsort(claims.items, claims.count, sizeof *claims.items, compare_claims);
    for (size_t i = 0; i < claims.count; i++)
        if (!*claims.items[i].name)
            try_claim(space, claims.items[i].wish, claims.items[i].name);
    for (size_t i = 0; i < claims.count; i++)
        if (!*claims.items[i].name)
            claim(arena, space, claims.items[i].wish, claims.items[i].name);
}

static void name_nodes(Namer *namer, const Graph *graph)
{
    Arena *scratch = arena_create_child(namer->arena);
    Claims claims = {0};
    FOR_EACH_NODE (node, graph)
        if (node->name[0])
            VECTOR_PUSH(scratch, claims, (Claim){node->id, node->name, &namer->names->nodes[node->id]});
    settle(namer->arena, &(Namespace){{scratch}, {scratch}}, claims);
    arena_destroy(scratch);
}

static const char **name_outputs(Namer *namer, const Graph *graph)
{
    const char **outputs = NEW_ARRAY(namer->arena, const char *, graph->outputs.count);
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const char *wish = graph->outputs.items[i].name;
        const Value *value = graph_output(graph, i);
        const char **own = &namer->names->values[value->id];
        bool is_local = value->graph == graph;
        /* An input, or an output that is listed twice. */
        if (is_local && *own && strcmp(*own, wish) == 0) {
            outputs[i] = *own;
            continue;
        }
        claim(namer->arena, &namer->values, wish, &outputs[i]);
        if (is_local && value->producer && !*own)
            *own = outputs[i];
    }
    return outputs;
}

static void push_value(Arena *scratch, Claims *claims, const Names *names, const Value *value)
{
    if (value)
        VECTOR_PUSH(scratch, *claims, (Claim){value->id, value->name, &names->values[value->id]});
}

static Claims claims_of_values(Arena *scratch, const Names *names, const Graph *graph)
{
    Claims claims = {0};
    for (size_t i = 0; i < graph->inputs.count; i++)
        push_value(scratch, &claims, names, graph->inputs.items[i].value);
    for (size_t i = 0; i < graph->initializers.count; i++)
        push_value(scratch, &claims, names, graph->initializers.items[i]);
    FOR_EACH_NODE (node, graph)
        for (int i = 0; i < node->output_count; i++)
            push_value(scratch, &claims, names, node->outputs[i]);
    return claims;
}

static void name_graph(Namer *namer, const Graph *graph);

static void name_graphs_in(Namer *namer, const Attributes *attributes)
{
    for (size_t i = 0; i < attributes->count; i++)
        for (size_t j = 0; attributes->items[i].graphs && j < attributes->items[i].count; j++)
            name_graph(namer, attributes->items[i].graphs[j]);
}

static void name_graph(Namer *namer, const Graph *graph)
{
    Names *names = namer->names;
    name_nodes(namer, graph);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const Port *port = &graph->inputs.items[i];
        claim(namer->arena, &namer->values, port->name, &names->values[port->value->id]);
    }
    const char **outputs = name_outputs(namer, graph);
    *table_slot_pointer(&names->outputs, graph) = outputs;
    Arena *scratch = arena_create_child(namer->arena);
    Claims claims = claims_of_values(scratch, names, graph);
    settle(namer->arena, &namer->values, claims);

    FOR_EACH_NODE (node, graph)
        name_graphs_in(namer, &node->attributes);

    /* Graphs side by side, like the branches of an If, may use the same names. */
    for (size_t i = 0; i < claims.count; i++)
        *table_slot_text(&namer->values.holders, *claims.items[i].name) = NULL;
    for (size_t i = 0; i < graph->outputs.count; i++)
        *table_slot_text(&namer->values.holders, outputs[i]) = NULL;
    arena_destroy(scratch);
}

void names_assign(Arena *arena, const Model *model, Names *names)
{
    *names = (Names){
        NEW_ARRAY(arena, const char *, model->value_count), NEW_ARRAY(arena, const char *, model->node_count), {arena}};
    Arena *scratch = arena_create_child(arena);
    Namer namer = {arena, names, {{scratch}, {scratch}}};
    name_graph(&namer, model->graph);
    for (size_t i = 0; i < model->functions.count; i++) {
        name_graph(&namer, model->functions.items[i].body);
        name_graphs_in(&namer, &model->functions.items[i].defaults);
    }
    arena_destroy(scratch);
}

const char *names_of_output(const Names *names, const Graph *graph, size_t index)
{
    const char *const *outputs = table_get_pointer(&names->outputs, graph);
    return outputs[index];
}
