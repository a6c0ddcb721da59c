/* Constant folding, capped in size and time. */

#include "graph/recipe.h"
#include "ops/op.h"
#include "simplify/steps.h"

enum {
    ALWAYS_FOLDED = 256,       /* elements: cheaper than the node that they replace */
    MAX_ELEMENTS = 1 << 16,    /* of one input or output */
    BYTES_PER_GRAPH = 1 << 25, /* of all results */
    WORK_PER_GRAPH = 1 << 24,  /* roughly, elements visited */
};

void replace_by_constant(Value *value, Graph *home, const Tensor *tensor)
{
    value_replace(value, graph_add_constant(home, value->name, tensor));
}

int64_t fixed_count(const Value *value, int64_t *dims)
{
    for (int axis = 0; axis < value->type.rank; axis++) {
        const Dim size = value_dim(value, axis);
        if (!dim_is_constant(size))
            return -1;
        dims[axis] = size.constant;
    }
    return shape_is_sane(value->type.rank, dims) ? shape_count(value->type.rank, dims) : -1;
}

/* The tensor that inference alone has shown a value to be, or NULL. */
static const Tensor *inferred_tensor(const Value *value)
{
    const Type *type = &value->type;
    if (type->constant || !type->elements || !dtype_is_number(type->dtype))
        return type->constant;
    int64_t dims[MAX_RANK];
    const int64_t count = fixed_count(value, dims);
    if (count < 0)
        return NULL;
    for (int64_t i = 0; i < count; i++)
        if (!dim_is_constant(dim_resolve(type->elements[i])))
            return NULL;
    Tensor *tensor = tensor_create(value->graph->model->arena, type->dtype, type->rank, dims, NULL);
    for (int64_t i = 0; i < count; i++)
        store_integer(type->dtype, tensor->data, i, dim_resolve(type->elements[i]).constant);
    return tensor;
}

static bool fold_inferred_outputs(Node *node)
{
    bool changed = false;
    for (int i = 0; i < node->output_count; i++) {
        Value *output = node->outputs[i];
        const Tensor *tensor = output && output->uses ? inferred_tensor(output) : NULL;
        if (tensor)
            replace_by_constant(output, node->graph, tensor);
        changed |= tensor != NULL;
    }
    return changed;
}

/* Engines find quantised weights by these nodes, and folding one would undo the quantisation. */
static bool is_quantisation(const Node *node)
{
    return node_is(node, "DequantizeLinear") || node_is(node, "QuantizeLinear") ||
           node_is_microsoft(node, "DequantizeLinear") || node_is_microsoft(node, "QuantizeLinear");
}

/* Once folded, frequencies that are broadcast over a fixed batch would seem to differ from row to row. */
static bool broadcasts_floats(const Node *node)
{
    const Value *source = node_is(node, "Expand") ? node->inputs[0] : NULL;
    return source && dtype_is_float(source->type.dtype) && source->type.constant &&
           tensor_count(source->type.constant) > 1 && node->outputs[0]->type.rank != RANK_UNKNOWN &&
           !dim_is(type_count(&node->outputs[0]->type), tensor_count(source->type.constant));
}

static bool is_foldable(const Node *node)
{
    if (!node->op->eval || node->op->traits & OP_RANDOM || is_quantisation(node) || node_subgraph(node, 0) ||
        broadcasts_floats(node))
        return false;
    for (int i = 0; i < node->input_count; i++) {
        const Value *input = node->inputs[i];
        if (input && (!input->type.constant || !dtype_bits(input->type.dtype)))
            return false;
    }
    return true;
}

/* True if the operator visits each element of its inputs and outputs about once. */
static bool takes_linear_time(const Node *node)
{
    static const char *const others[] = {"Range",     "Trilu",     "CumSum",     "ConstantOfShape", "ReduceSum",
                                         "ReduceMax", "ReduceMin", "ReduceProd", "ReduceMean"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (node_is(node, others[i]))
            return true;
    return node->op->moved_inputs || node->op->traits & (OP_ELEMENTWISE | OP_RESHAPES);
}

typedef struct {
    double elements_in, elements_out, work;
    int64_t largest;
    size_t bytes;
} Cost;

/* False if it cannot be told. */
static bool estimate_cost(const Node *node, Cost *cost)
{
    *cost = (Cost){0};
    int64_t smallest = MAX_ELEMENTS;
    for (int i = 0; i < node->input_count; i++) {
        const int64_t count = node->inputs[i] ? tensor_count(node->inputs[i]->type.constant) : 0;
        cost->elements_in += (double)count;
        cost->largest = count > cost->largest ? count : cost->largest;
        smallest = count < smallest ? count : smallest;
    }
    for (int i = 0; i < node->output_count; i++) {
        const Value *output = node->outputs[i];
        int64_t dims[MAX_RANK];
        if (!output)
            continue;
        const int64_t count = node_is(node, "NonZero") ? cost->largest * MAX_RANK : fixed_count(output, dims);
        if (count < 0 || count > MAX_ELEMENTS || !dtype_bits(output->type.dtype))
            return false;
        cost->elements_out += (double)count;
        cost->bytes += (size_t)count * dtype_size(output->type.dtype);
    }
    double per_output = takes_linear_time(node) ? 1 : cost->elements_in;
    if (node_is(node, "MatMul"))
        per_output = (double)smallest;
    cost->work = cost->elements_in + cost->elements_out * per_output;
    return cost->largest <= MAX_ELEMENTS;
}

static bool evaluate(Folder *folder, Node *node)
{
    Error ignored; /* a node that fails stays, and fails when the model runs */
    const Tensor **in = NEW_ARRAY(folder->scratch, const Tensor *, (size_t)node->input_count);
    Tensor *out = NEW_ARRAY(folder->scratch, Tensor, (size_t)node->output_count);
    for (int i = 0; i < node->input_count; i++) {
        const Value *input = node->inputs[i];
        if (input && tensor_make_resident(folder->scratch, input->type.constant, &in[i], &ignored) != OK)
            return false;
    }
    if (node_evaluate(node, in, out, folder->scratch, &ignored) != OK)
        return false;
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        Arena *arena = node->graph->model->arena;
        const Tensor *result = tensor_create(arena, out[i].dtype, out[i].rank, out[i].dims, out[i].data);
        replace_by_constant(node->outputs[i], node->graph, result);
    }
    return true;
}

static bool fold_by_evaluating(Folder *folder, Node *node, const Cost *cost)
{
    const bool is_small = cost->elements_out <= ALWAYS_FOLDED && cost->elements_in <= 2 * ALWAYS_FOLDED;
    if (!is_small) {
        if (folder->bytes_spent + cost->bytes > BYTES_PER_GRAPH || folder->work_spent + cost->work > WORK_PER_GRAPH)
            return false;
        folder->bytes_spent += cost->bytes;
        folder->work_spent += cost->work;
    }
    return evaluate(folder, node);
}

bool fold_node(Folder *folder, Node *node)
{
    if (fold_inferred_outputs(node))
        return true;
    if (!is_foldable(node))
        return false;
    Cost cost;
    const bool is_affordable = estimate_cost(node, &cost);
    const bool folded = (cost.largest > ALWAYS_FOLDED && fold_into_recipes(folder, node)) ||
                        (is_affordable && fold_by_evaluating(folder, node, &cost));
    arena_reset(folder->scratch);
    return folded;
}
