#include "tests/unit/ops/workbench.h"

void workbench_open(Workbench *bench, int64_t opset)
{
    bench->arena = arena_create();
    bench->model = model_create(bench->arena);
    model_set_opset(bench->model, DOMAIN_ONNX, opset);
    model_set_opset(bench->model, DOMAIN_MICROSOFT, 1);
}

void workbench_close(Workbench *bench)
{
    arena_destroy(bench->arena);
}

Value *add_input(Workbench *bench, DType dtype, int rank, const Dim *dims)
{
    Value *value = graph_add_input(bench->model->graph, (Port){"input", dtype, RANK_UNKNOWN});
    set_shape(&value->type, rank, dims);
    return value;
}

Node *add_node(Workbench *bench, const OpDef *op, int input_count, Value *const *inputs, int output_count)
{
    Node *node = node_create(bench->model->graph, NULL, op->domain, op->name, "tried");
    for (int i = 0; i < input_count; i++)
        node_set_input(node, i, inputs[i]);
    for (int i = 0; i < output_count; i++)
        node_add_output(node, i, "output");
    return node;
}
