#include "tests/unit/ops/workbench.h"

Value *add_typed_input(SmallModel *small, DType dtype, int rank, const Dim *dims)
{
    Value *value = graph_add_input(small->graph, (Port){"input", dtype, RANK_UNKNOWN});
    set_shape(&value->type, rank, dims);
    return value;
}

Node *add_node(SmallModel *small, const OpDef *op, int input_count, Value *const *inputs, int output_count)
{
    Node *node = node_create(small->graph, NULL, op->domain, op->name, "tried");
    for (int i = 0; i < input_count; i++)
        node_set_input(node, i, inputs[i]);
    for (int i = 0; i < output_count; i++)
        node_add_output(node, i, "output");
    return node;
}
