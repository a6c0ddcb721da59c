/* Folds constant subgraphs at load, such as the rotary tables. */

#include "graph/recipe.h"
#include "graph/table.h"
#include "runtime/linear/linear.h"
#include "runtime/load.h"
#include "runtime/program.h"

typedef struct {
    Graph *graph;
    Table homes; /* from a folded value to the arena of its elements, while nothing else refers to them */
} Folder;

static bool has_constant_inputs(const Node *node)
{
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !value_constant(node->inputs[i]))
            return false;
    return !(node->op->traits & (OP_RANDOM | OP_CONTROL_FLOW)) && node->op->eval;
}

static bool transposes_matrix(const Node *node)
{
    size_t count = 0;
    const int64_t *permutation = node_ints(node, "perm", &count);
    const Tensor *input = node_is(node, "Transpose") ? value_constant(node->inputs[0]) : NULL;
    return input && input->rank == 2 && dtype_size(input->dtype) && (!permutation || (count == 2 && *permutation == 1));
}

static bool has_constant_shape(const Type *type)
{
    for (int axis = 0; axis < type->rank; axis++)
        if (!dim_is_constant(type->dims[axis]))
            return false;
    return type->rank != RANK_UNKNOWN;
}

/* Weights stay in their file where a recipe can stand for the result. NULL if none does. */
static const Tensor *describe_result(Arena *arena, const Node *node)
{
    if (node_is(node, "Constant"))
        return node_tensor(node, "value");
    const Tensor *input = value_constant(node_input(node, 0));
    if (!input || input->data)
        return NULL;
    if (node_is(node, "Identity"))
        return input;
    const Type *result = &node->outputs[0]->type;
    if (node_has_trait(node, OP_RESHAPES) && has_constant_shape(result)) {
        int64_t dims[MAX_RANK];
        for (int axis = 0; axis < result->rank; axis++)
            dims[axis] = result->dims[axis].constant;
        return tensor_reshaped(arena, input, result->rank, dims);
    }
    DType target = (DType)node_int(node, "to", DTYPE_UNKNOWN);
    if (node_is(node, "Cast") && dtype_is_float(input->dtype) && dtype_is_float(target))
        return tensor_converted(arena, input, target);
    return transposes_matrix(node) ? tensor_transposed(arena, input) : NULL;
}

static bool evaluate(const Node *node, Arena *home, Tensor *out)
{
    Error ignored;
    Arena *scratch = arena_create_child(home);
    const Tensor **in = NEW_ARRAY(scratch, const Tensor *, node->input_count);
    Status status = OK;
    for (int i = 0; i < node->input_count && status == OK; i++) {
        in[i] = value_constant(node->inputs[i]);
        if (in[i] && !(node->op->traits & OP_READS_SHAPE))
            status = tensor_make_resident(scratch, in[i], &in[i], &ignored);
    }
    if (status == OK)
        status = node_evaluate(node, in, out, home, &ignored);
    arena_destroy(scratch);
    return status == OK;
}

static Value *replace_output(const Folder *folder, const Node *node, int index, const Tensor *tensor)
{
    Value *constant = graph_add_constant(folder->graph, node->outputs[index]->name, tensor);
    value_replace(node->outputs[index], constant);
    return constant;
}

/* Removes the node, and frees the results of earlier folds that it was the last to read. */
static void retire(Folder *folder, Node *node)
{
    for (int i = 0; i < node->input_count; i++) {
        Value *input = node->inputs[i];
        node_set_input(node, i, NULL);
        if (input && !input->uses)
            arena_destroy(table_get_pointer(&folder->homes, input));
    }
    node_remove(node);
}

static void fold_node(Folder *folder, Node *node)
{
    Arena *arena = folder->graph->model->arena;
    const Tensor *described = describe_result(arena, node);
    if (described) {
        replace_output(folder, node, 0, described);
        node_remove(node);
        return;
    }
    Arena *home = arena_create_child(arena);
    Tensor *out = NEW_ARRAY(arena, Tensor, node->output_count);
    if (!evaluate(node, home, out)) {
        arena_destroy(home);
        return;
    }
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        Value *constant = replace_output(folder, node, i, &out[i]);
        if (node->output_count == 1)
            *table_slot_pointer(&folder->homes, constant) = home;
    }
    retire(folder, node);
}

void fold_all_constants(Graph *graph, bool keep_spelled_weights)
{
    Folder folder = {graph, {.arena = arena_create_child(graph->model->arena)}};
    FOR_EACH_NODE (node, graph) {
        if (!(keep_spelled_weights && only_spells_weight(node)) && has_constant_inputs(node))
            fold_node(&folder, node);
    }
    arena_destroy(folder.homes.arena);
    graph_sweep(graph);
}
