#include "optimizer/analysis/flow.h"

#include "ops/op.h"

struct Flow {
    Arena *arena;
    VECTOR(unsigned char) * provenances; /* by value id, 0 until known; filled on demand for values made later */
};

bool is_product(const Node *node)
{
    return node_kind(node) == KIND_PRODUCT;
}

bool is_weight_product(const Flow *flow, const Node *node)
{
    const Value *weight = is_product(node) ? node_input_for(node, FOR_WEIGHT) : NULL;
    return weight && !is_activation(flow, weight) && (weight->type.rank <= 2 || weight->type.constant);
}

static bool is_outer_product(const Node *node)
{
    return node_is(node, "MatMul") && node->inputs[0]->type.rank > 0 && dim_is(value_dim(node->inputs[0], -1), 1);
}

static bool makes_activation(const Node *node)
{
    if (!node->op || (node_kind(node) >= KIND_PRODUCT && node_kind(node) != KIND_ROTARY && !is_outer_product(node)))
        return true;
    const Graph *body;
    for (size_t i = 0; (body = node_subgraph(node, i)); i++)
        FOR_EACH_NODE (inner, body)
            if (makes_activation(inner))
                return true;
    return false;
}

/* A floating input that becomes an index, a flag or a wave was a mask or positions, not a hidden state. */
static bool makes_side_data(const Value *value)
{
    DType dtype = value->type.dtype;
    return dtype == DTYPE_INT64 || dtype == DTYPE_INT32 || dtype == DTYPE_BOOL || node_is(value->producer, "Cos") ||
           node_is(value->producer, "Sin");
}

static Provenance find_provenance(const Flow *flow, const Value *value)
{
    const Node *node = value->producer;
    if (!node)
        return value->is_input && dtype_is_float(value->type.dtype) ? FROM_INPUT_DATA : FROM_SIDE_DATA;
    if (makes_activation(node))
        return FROM_ACTIVATION;
    Provenance provenance = FROM_SIDE_DATA;
    for (int i = 0; i < node->input_count && !(node->op->traits & OP_READS_SHAPE); i++)
        if (node->inputs[i] && provenance_of(flow, node->inputs[i]) > provenance)
            provenance = provenance_of(flow, node->inputs[i]);
    return provenance == FROM_INPUT_DATA && makes_side_data(value) ? FROM_SIDE_DATA : provenance;
}

Provenance provenance_of(const Flow *flow, const Value *value)
{
    while (flow->provenances->count <= value->id)
        VECTOR_PUSH(flow->arena, *flow->provenances, 0);
    if (!flow->provenances->items[value->id]) {
        Provenance provenance = find_provenance(flow, value);
        flow->provenances->items[value->id] = provenance;
    }
    return flow->provenances->items[value->id];
}

bool is_activation(const Flow *flow, const Value *value)
{
    return provenance_of(flow, value) == FROM_ACTIVATION;
}

/* In the graph's order, so that no question recurses far. */
void flow_refresh(const Flow *flow, const Graph *graph)
{
    FOR_EACH_NODE (node, graph) {
        for (int i = 0; i < node->output_count; i++) {
            const Value *value = node->outputs[i];
            if (value && value->id < flow->provenances->count)
                flow->provenances->items[value->id] = 0;
            if (value)
                provenance_of(flow, value);
        }
    }
}

Flow *flow_create(Arena *arena)
{
    Flow *flow = NEW(arena, Flow);
    flow->arena = arena;
    flow->provenances = arena_alloc(arena, 1, sizeof *flow->provenances);
    return flow;
}
