#include "runtime/padded_queries.h"

#include "ops/attention/form.h"
#include "runtime/by_token.h"
#include "runtime/last_position.h"

#include <string.h>

enum { QUERY_KEY_VALUE = 3 };

/* Payloads, which no file can hold. */
static const char mark, packed_mark;

bool spares_padded_queries(const Node *node)
{
    return node->payload == &mark || takes_real_tokens(node);
}

bool takes_real_tokens(const Node *node)
{
    return node->payload == &packed_mark;
}

void give_real_tokens(Node *node)
{
    node->payload = (void *)&packed_mark;
}

static bool is_group_query(const Node *node)
{
    return node_is_microsoft(node, "GroupQueryAttention") && node_output(node, 0) && node->outputs[0]->type.rank == 3;
}

static bool shares_padding(const Node *node, const Node *first)
{
    const Value *bias = node_input_for(first, FOR_BIAS);
    return is_group_query(node) && node_input_for(node, FOR_BIAS) == bias &&
           (bias || (node_input_for(node, FOR_LENGTHS) == node_input_for(first, FOR_LENGTHS) &&
                     node->inputs[GROUP_QUERY_TOTAL_LENGTH] == first->inputs[GROUP_QUERY_TOTAL_LENGTH]));
}

/* Anything more in the bias might hide a real token. */
static bool is_noted(const Node *node)
{
    const char *note = property_get(&node->metadata, PADDED_QUERIES_KEY);
    const Node *spread = value_made_by(node_input_for(node, FOR_BIAS), "Expand");
    const Node *choice = spread ? value_made_by(spread->inputs[0], "Where") : NULL;
    double kept, hidden;
    return note && strcmp(note, PADDED_QUERIES_UNSPECIFIED) == 0 && choice && value_scalar(choice->inputs[1], &kept) &&
           value_scalar(choice->inputs[2], &hidden) && kept == 0 && hidden <= DEFAULT_MASK_VALUE;
}

static int64_t last_size(const Value *value)
{
    return value->type.rank > 0 && dim_is_constant(value_dim(value, -1)) ? value_dim(value, -1).constant : 0;
}

/* The rows of [batch, tokens, channels] are also those of [batch * tokens, other channels]. */
static bool has_same_rows(const Value *a, const Value *b)
{
    if (a->type.rank == 2 && b->type.rank == 3)
        return dim_equal(value_dim(a, 0), dim_mul(value_dim(b, 0), value_dim(b, 1)));
    return has_same_tokens(a, b);
}

/* `widths` has, by value id, the elements for each token of all that follows from an attention, and 0 for the rest. */
static bool keeps_tokens_apart(const Node *node, int64_t *widths)
{
    const Value *lead = NULL;
    for (int i = 0; i < node->input_count; i++) {
        const Value *input = node->inputs[i];
        if (!input || !widths[input->id])
            continue;
        if (lead && !(node_has_trait(node, OP_ELEMENTWISE) ? has_same_tokens : has_same_rows)(input, lead))
            return false;
        lead = lead ? lead : input;
    }
    if (!lead || node_has_trait(node, OP_READS_SHAPE))
        return true;
    int64_t size = last_size(lead);
    bool has_whole_rows = size > 0 && widths[lead->id] % size == 0;
    bool keeps_order = node_has_trait(node, OP_RESHAPES | OP_ROUNDS_BY_RANGE) ||
                       (node_kind(node) == KIND_ROTARY && has_whole_rows) ||
                       (node->op == &op_last_position && !is_always_last(node));
    if (keeps_order && lead == node->inputs[0] && node->outputs[0]) {
        widths[node->outputs[0]->id] = widths[lead->id];
        return true;
    }
    if (!(works_by_token(node) || routes_tokens(node)) || !has_whole_rows)
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && widths[node->inputs[i]->id] && use_of_input(node, i) != INPUT_BY_TOKEN)
            return false;
    for (int i = 0; i < node->output_count; i++) {
        const Value *output = node->outputs[i];
        if (!output || !output->uses)
            continue;
        if (last_size(output) == 0 || !has_same_tokens(output, lead))
            return false;
        widths[output->id] = widths[lead->id] / size * last_size(output);
    }
    return true;
}

/* For a file that others fused: nothing but causal attention ever moves a result from one token to another. */
static bool padding_stays_in_place(const Graph *graph, const Node *first)
{
    Arena *arena = arena_create_child(graph->model->arena);
    int64_t *widths = NEW_ARRAY(arena, int64_t, graph->model->value_count);
    bool holds = !node_input_for(first, FOR_BIAS);
    for (const Node *node = first; node && holds; node = node->next) {
        if (!shares_padding(node, first)) {
            holds = !node_subgraph(node, 0) && keeps_tokens_apart(node, widths);
            continue;
        }
        for (int i = QUERY_KEY_VALUE; i < node->input_count; i++)
            holds &= !node->inputs[i] || !widths[node->inputs[i]->id];
        for (int i = 1; i < node->output_count; i++)
            holds &= !node->outputs[i] || !node->outputs[i]->uses ||
                     (use_is_graph_output(node->outputs[i]->uses) && !node->outputs[i]->uses->next);
        widths[node->outputs[0]->id] = last_size(node->outputs[0]);
        /* One that is an output as it stands keeps all that the operator defines. */
        holds &= widths[node->outputs[0]->id] > 0 && !value_is_graph_output(node->outputs[0]);
    }
    arena_destroy(arena);
    return holds;
}

Node *mark_padded_queries(Graph *graph)
{
    Node *first = graph->first;
    while (first && !is_group_query(first))
        first = first->next;
    bool is_proved = first && padding_stays_in_place(graph, first);
    for (Node *node = first; node; node = node->next)
        if (shares_padding(node, first) && (is_proved || is_noted(node)))
            node->payload = (void *)&mark;
    return first && spares_padded_queries(first) ? first : NULL;
}
