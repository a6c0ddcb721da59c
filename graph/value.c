/* Values and their types. */

#include "graph/graph.h"

Value *value_create(Graph *graph, const char *name)
{
    Value *value = NEW(graph->model->arena, Value);
    value->name = name;
    value->id = graph->model->value_count++;
    value->graph = graph;
    value->type = type_unknown();
    return value;
}

void value_replace(Value *old, Value *replacement)
{
    if (old == replacement)
        return;
    for (Use *use = old->uses, *next; use; use = next) {
        next = use->next;
        if (use->node != replacement->producer)
            node_set_input(use->node, use->index, replacement);
    }
}

bool use_is_graph_output(const Use *use)
{
    return use->node == use->node->graph->sink;
}

Node *value_only_reader(const Value *value)
{
    const Use *first = value->uses;
    if (!first || use_is_graph_output(first))
        return NULL;
    for (const Use *use = first->next; use; use = use->next)
        if (use->node != first->node)
            return NULL;
    return first->node;
}

bool value_is_removed(const Value *value)
{
    return value->producer && !value->producer->graph;
}

bool value_is_graph_output(const Value *value)
{
    for (const Use *use = value->uses; use; use = use->next)
        if (use_is_graph_output(use))
            return true;
    return false;
}

Node *value_made_by(const Value *value, const char *op_type)
{
    return value && node_is(value->producer, op_type) ? value->producer : NULL;
}

Dim value_dim(const Value *value, int axis)
{
    return dim_resolve(value->type.dims[axis < 0 ? axis + value->type.rank : axis]);
}

bool value_scalar(const Value *value, double *scalar)
{
    const Tensor *tensor = value ? value->type.constant : NULL;
    if (!tensor || tensor_count(tensor) != 1 || !dtype_is_number(tensor->dtype))
        return false;
    *scalar = tensor_double(tensor, 0);
    return true;
}

Type type_unknown(void)
{
    return (Type){.rank = RANK_UNKNOWN};
}

Type type_of_tensor(const Tensor *tensor)
{
    Type type = {.dtype = tensor->dtype, .rank = tensor->rank, .constant = tensor};
    for (int i = 0; i < tensor->rank; i++)
        type.dims[i] = dim_of(tensor->dims[i]);
    return type;
}

Dim type_count(const Type *type)
{
    return dim_resolve(dim_product(type->rank, type->dims));
}

bool type_same_shape(const Type *a, const Type *b)
{
    if (a->rank != b->rank || a->rank == RANK_UNKNOWN)
        return false;
    for (int i = 0; i < a->rank; i++)
        if (!dim_equal(dim_resolve(a->dims[i]), dim_resolve(b->dims[i])))
            return false;
    return true;
}
