/* Operators that only move or convert a weight's elements fold into recipes, which read no data. */

#include "graph/recipe.h"
#include "ops/op.h"
#include "simplify/steps.h"

enum {
    MAX_RECIPE_DEPTH = 8, /* folded nodes behind one tensor: reading it recurses through them all */
    MAX_SLICES = 1 << 20, /* a recipe lists the slices that it takes */
    READERS_SEARCHED = 64,
};

static bool is_recipe_step(const Node *node)
{
    static const char *const steps[] = {"Cast",    "Concat",  "Transpose", "Slice",    "Split",
                                        "Reshape", "Flatten", "Squeeze",   "Unsqueeze"};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        if (node_is(node, steps[i]))
            return true;
    return false;
}

/* A weight that is also read as it is, like an embedding tied to the output layer, would be stored twice. */
static bool dies_once_folded(const Value *weight)
{
    int searched = 0;
    for (const Use *use = weight->uses; use; use = use->next)
        if (++searched > READERS_SEARCHED || !is_recipe_step(use->node))
            return false;
    return true;
}

/* Integers that become floats are quantised weights, and stay small in the file. */
static const Tensor *converted(Arena *arena, const Tensor *source, DType dtype)
{
    if (!dtype_is_number(source->dtype) || !dtype_is_number(dtype))
        return NULL;
    return dtype_is_integer(source->dtype) && dtype_is_float(dtype) ? NULL : tensor_converted(arena, source, dtype);
}

/* A permutation that rotates the axes is the transpose of a matrix. */
static const Tensor *transposed(Arena *arena, const Node *node, const Tensor *source, const int64_t *dims)
{
    size_t count;
    const int64_t *permutation = node_ints(node, "perm", &count);
    const int rank = source->rank;
    if (rank < 2 || (permutation ? count != (size_t)rank : rank != 2))
        return NULL;
    const int first = permutation ? (int)permutation[0] : 1;
    for (int i = 0; permutation && i < rank; i++)
        if (first < 0 || permutation[i] != (first + i) % rank)
            return NULL;
    const int64_t matrix[] = {shape_count(first, source->dims), shape_count(rank - first, source->dims + first)};
    return tensor_reshaped(arena, tensor_transposed(arena, tensor_reshaped(arena, source, 2, matrix)), rank, dims);
}

static const Tensor *concatenated(Folder *folder, const Node *node)
{
    const Tensor **parts = NEW_ARRAY(folder->scratch, const Tensor *, (size_t)node->input_count);
    for (int i = 0; i < node->input_count; i++) {
        /* A part that is repeated would make the file grow without bound. */
        const Value *part = node->inputs[i];
        if (!part || (part->uses->next && !part->type.constant->data))
            return NULL;
        parts[i] = part->type.constant;
    }
    const int64_t axis = node_int(node, "axis", 0);
    const int forward_axis = (int)(axis < 0 ? axis + parts[0]->rank : axis);
    return tensor_concatenated(node->graph->model->arena, parts, node->input_count, forward_axis);
}

/* Slice and Split take an arithmetic sequence along each axis, which two points of their index map give away. */
static const Tensor *sliced(Folder *folder, const Node *node, int output, const Tensor *source, const int64_t *dims)
{
    Dim index[MAX_RANK] = {0}, first[MAX_RANK], second[MAX_RANK];
    if (!node->op->index_map || !node->op->index_map(node, output, index, first))
        return NULL;
    for (int axis = 0; axis < source->rank; axis++)
        index[axis] = dim_of(dims[axis] > 1 ? 1 : 0);
    if (!node->op->index_map(node, output, index, second))
        return NULL;

    for (int axis = 0; axis < source->rank; axis++) {
        const int64_t start = first[axis].constant, step = second[axis].constant - start;
        if (start == 0 && dims[axis] == source->dims[axis])
            continue;
        if (dims[axis] > MAX_SLICES)
            return NULL;
        int64_t *indices = NEW_ARRAY(folder->scratch, int64_t, (size_t)dims[axis]);
        for (int64_t i = 0; i < dims[axis]; i++)
            indices[i] = start + i * step;
        source = tensor_gathered(node->graph->model->arena, source, axis, indices, dims[axis]);
    }
    return source;
}

static const Tensor *describe_output(Folder *folder, const Node *node, int index)
{
    Arena *arena = node->graph->model->arena;
    const Tensor *source = node->inputs[0]->type.constant;
    const Value *output = node->outputs[index];
    int64_t dims[MAX_RANK];
    if (fixed_count(output, dims) <= 0)
        return NULL;
    if (node_is(node, "Cast"))
        return converted(arena, source, output->type.dtype);
    if (node->op->traits & OP_RESHAPES)
        return tensor_reshaped(arena, source, output->type.rank, dims);
    if (!dtype_size(source->dtype))
        return NULL;
    if (node_is(node, "Transpose"))
        return transposed(arena, node, source, dims);
    if (node_is(node, "Concat"))
        return concatenated(folder, node);
    return node_is(node, "Slice") || node_is(node, "Split") ? sliced(folder, node, index, source, dims) : NULL;
}

static int recipe_depth(const Folder *folder, const Node *node)
{
    int deepest = 0;
    for (int i = 0; i < node->input_count; i++) {
        const Value *input = node->inputs[i];
        const int *depth = input ? table_get_pointer(&folder->recipe_depths, input->type.constant) : NULL;
        if (depth && *depth > deepest)
            deepest = *depth;
    }
    return deepest + 1;
}

bool fold_into_recipes(Folder *folder, Node *node)
{
    const int depth = recipe_depth(folder, node);
    if (!is_recipe_step(node) || depth > MAX_RECIPE_DEPTH || !dies_once_folded(node->inputs[0]))
        return false;
    const Tensor **results = NEW_ARRAY(folder->scratch, const Tensor *, (size_t)node->output_count);
    for (int i = 0; i < node->output_count; i++) {
        results[i] = node->outputs[i] ? describe_output(folder, node, i) : NULL;
        if (node->outputs[i] && !results[i])
            return false;
    }
    /* Beside its source, so that two branches of an If that fold alike share the result. */
    Graph *home = node_is(node, "Concat") ? node->graph : node->inputs[0]->graph;
    for (int i = 0; i < node->output_count; i++) {
        if (!results[i])
            continue;
        *table_slot_pointer(&folder->recipe_depths, results[i]) =
            arena_copy(folder->recipe_depths.arena, &depth, sizeof depth);
        replace_by_constant(node->outputs[i], home, results[i]);
    }
    return true;
}
