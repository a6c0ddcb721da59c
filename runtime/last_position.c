#include "runtime/last_position.h"

#include "ops/infer.h"
#include "runtime/by_token.h"
#include "runtime/program.h"

enum { TOKEN_RANK = 3, TOKEN_AXIS = 1 }; /* [batch, tokens, channels] */
enum { SLICE_STARTS = 1, SLICE_ENDS, SLICE_AXES, SLICE_STEPS };

/* The planner makes the view, and with it the shape. */
const OpDef op_last_position = {DOMAIN_RUNTIME, "LastPosition", 1,        {1, 1},
                                {1, 1},         {T_CUSTOM},     {T_AS_0}, .infer = infer_same_shape};

bool is_always_last(const Node *node)
{
    return node_int(node, "always", 0);
}

static bool is_single(const Value *value, int64_t least, int64_t most)
{
    const Tensor *tensor = value_constant(value);
    return tensor && tensor_count(tensor) == 1 && tensor_integer(tensor, 0) >= least &&
           tensor_integer(tensor, 0) <= most;
}

static bool takes_last_token(const Node *node)
{
    if (!node_is(node, "Slice") || node->inputs[0]->type.rank != TOKEN_RANK)
        return false;
    const Value *axes = node_input(node, SLICE_AXES), *steps = node_input(node, SLICE_STEPS);
    return is_single(node_input(node, SLICE_STARTS), -1, -1) &&
           is_single(node_input(node, SLICE_ENDS), INT32_MAX, INT64_MAX) && (!steps || is_single(steps, 1, 1)) &&
           (is_single(axes, TOKEN_AXIS, TOKEN_AXIS) || is_single(axes, -2, -2));
}

typedef struct {
    Graph *graph;
    bool always;
    const bool *is_state; /* by output: it must stay whole; may be NULL */
    bool *cut;            /* by node id: it computes the last token alone */
    Value **copies;       /* by value id: its LastPosition */
} Cutter;

static bool reads_last_only(const Cutter *cutter, const Use *use)
{
    if (use->node->graph != cutter->graph)
        return false;
    if (use_is_graph_output(use))
        return !cutter->always && cutter->graph->outputs.items[use->index].rank == TOKEN_RANK &&
               !(cutter->is_state && cutter->is_state[use->index]);
    if (use->node->op == &op_last_position)
        return false;
    if (cutter->cut[use->node->id])
        return use_of_input(use->node, use->index) == INPUT_BY_TOKEN || use->node->inputs[use->index]->type.rank < 2;
    return cutter->always && use->index == 0 && takes_last_token(use->node);
}

static bool can_cut(const Cutter *cutter, const Node *node)
{
    if (!works_by_token(node))
        return false;
    for (int i = 0; i < node->output_count; i++)
        for (const Use *use = node->outputs[i] ? node->outputs[i]->uses : NULL; use; use = use->next)
            if (!reads_last_only(cutter, use))
                return false;
    return true;
}

static void cut_input(Cutter *cutter, Node *node, int index)
{
    Value *input = node->inputs[index];
    if (!input || use_of_input(node, index) != INPUT_BY_TOKEN)
        return;
    if (input->producer && cutter->cut[input->producer->id])
        return;
    if (!cutter->copies[input->id]) {
        Node *last = node_create(cutter->graph, node, DOMAIN_RUNTIME, op_last_position.name, input->name);
        last->op = &op_last_position;
        node_set_int(last, "always", cutter->always);
        node_set_input(last, 0, input);
        cutter->copies[input->id] = node_add_output(last, 0, input->name);
        last->outputs[0]->type = input->type;
    }
    node_set_input(node, index, cutter->copies[input->id]);
}

static void cut_graph(Graph *graph, bool always, const bool *is_state)
{
    Arena *arena = arena_create_child(graph->model->arena);
    Cutter cutter = {graph, always, is_state, NEW_ARRAY(arena, bool, graph->model->node_count),
                     NEW_ARRAY(arena, Value *, graph->model->value_count)};
    FOR_EACH_NODE_BACKWARDS (node, graph)
        cutter.cut[node->id] = can_cut(&cutter, node);
    FOR_EACH_NODE (node, graph)
        for (int i = 0; cutter.cut[node->id] && i < node->input_count; i++)
            cut_input(&cutter, node, i);
    /* Such a Slice has nothing left to do, and would stand between a norm and the product that can absorb it. */
    FOR_EACH_NODE (node, graph) {
        const Node *producer = always && takes_last_token(node) ? node->inputs[0]->producer : NULL;
        if (producer && cutter.cut[producer->id]) {
            value_replace(node->outputs[0], node->inputs[0]);
            node_remove(node);
        }
    }
    arena_destroy(arena);
}

static bool has_cache_output(const Graph *graph, const bool *is_state)
{
    for (size_t i = 0; i < graph->outputs.count; i++)
        if (graph->outputs.items[i].rank > TOKEN_RANK || (is_state && is_state[i]))
            return true;
    return false;
}

void cut_to_last_position(Graph *graph, const bool *is_state)
{
    cut_graph(graph, true, is_state);
    /* Only generation asks for it, and in an encoder the cut would stand in the way of fusions. */
    if (has_cache_output(graph, is_state))
        cut_graph(graph, false, is_state);
}
