#include "tests/unit/small_model.h"

#include "graph/recipe.h"
#include "ops/op.h"
#include "simplify/simplify.h"

#include <math.h>
#include <string.h>

static SmallModel around(Model *model, Graph *graph, Error *err)
{
    Builder *build = NEW(model->arena, Builder);
    *build = (Builder){.graph = graph, .prefix = "", .err = err};
    return (SmallModel){model->arena, model, graph, build, err};
}

SmallModel small_model(int64_t opset)
{
    Arena *arena = arena_create();
    Model *model = model_create(arena);
    model_set_opset(model, DOMAIN_ONNX, opset);
    return around(model, model->graph, NEW(arena, Error));
}

void small_model_destroy(SmallModel *small)
{
    arena_destroy(small->arena);
}

SmallModel small_subgraph(const SmallModel *outer)
{
    return around(outer->model, graph_create(outer->model, "body"), outer->err);
}

Value *add_input(SmallModel *small, DType dtype, int rank, const int64_t *sizes)
{
    Port port = {arena_printf(small->arena, "input%zu", small->graph->inputs.count), dtype, rank};
    for (int axis = 0; axis < rank; axis++)
        port.sizes[axis] = sizes[axis];
    Value *input = graph_add_input(small->graph, port);
    ASSERT_OK(small, infer_graph(small->graph, small->err));
    return input;
}

void add_output(SmallModel *small, Value *value)
{
    ASSERT_OK(small, small->build->status);
    graph_add_output(small->graph, (Port){"output", value->type.dtype, RANK_UNKNOWN}, value);
}

static const Tensor *varied(Arena *arena, DType dtype, int rank, const int64_t *sizes, uint32_t phase)
{
    Tensor *tensor = tensor_create(arena, dtype, rank, sizes, NULL);
    for (int64_t i = 0; i < tensor_count(tensor); i++) {
        const double number = sin((double)(i * i + phase));
        store_double(dtype, tensor->data, i, dtype_is_float(dtype) ? number : number >= 0);
    }
    return tensor;
}

Value *add_weight(SmallModel *small, int rank, const int64_t *sizes)
{
    const Tensor *tensor = varied(small->arena, DTYPE_FLOAT32, rank, sizes, small->model->value_count);
    return graph_add_constant(small->graph, "weight", tensor);
}

Value *add_number(SmallModel *small, double number)
{
    return build_scalar(small->build, DTYPE_FLOAT32, number);
}

Value *add_if(SmallModel *small, Value *condition, Graph *then_branch, Graph *else_branch)
{
    Graph **branches = arena_copy(small->arena, (Graph *[]){then_branch, else_branch}, 2 * sizeof(Graph *));
    Node *node = build_begin(small->build, DOMAIN_ONNX, "If", VALUES(condition));
    node_set_attribute(node, (Attribute){"then_branch", ATTRIBUTE_GRAPH, .count = 1, .graphs = &branches[0]});
    node_set_attribute(node, (Attribute){"else_branch", ATTRIBUTE_GRAPH, .count = 1, .graphs = &branches[1]});
    return build_end(small->build, node, 1);
}

size_t count_operator(const Graph *graph, const char *op_type)
{
    size_t count = 0;
    FOR_EACH_NODE (node, graph)
        count += strcmp(node->op_type, op_type) == 0;
    return count;
}

Node *find_operator(const Graph *graph, const char *op_type)
{
    FOR_EACH_NODE (node, graph)
        if (strcmp(node->op_type, op_type) == 0)
            return node;
    ck_abort_msg("the graph has no %s", op_type);
    __builtin_unreachable();
}

/* `tensors` is indexed by value id. */
static void evaluate_graph(const SmallModel *small, const Graph *graph, const Tensor **tensors)
{
    for (size_t i = 0; i < graph->initializers.count; i++) {
        const Value *value = graph->initializers.items[i];
        ASSERT_OK(small, tensor_make_resident(small->arena, value->initializer, &tensors[value->id], small->err));
    }
    FOR_EACH_NODE (node, graph) {
        if (node_is(node, "If")) {
            const bool condition = tensor_integer(tensors[node->inputs[0]->id], 0);
            const Graph *branch = node_graph(node, condition ? "then_branch" : "else_branch");
            evaluate_graph(small, branch, tensors);
            tensors[node->outputs[0]->id] = tensors[graph_output(branch, 0)->id];
            continue;
        }
        const Tensor **in = NEW_ARRAY(small->arena, const Tensor *, (size_t)node->input_count);
        Tensor *out = NEW_ARRAY(small->arena, Tensor, (size_t)node->output_count);
        for (int i = 0; i < node->input_count; i++)
            in[i] = node->inputs[i] ? tensors[node->inputs[i]->id] : NULL;
        ASSERT_OK(small, node_evaluate(node, in, out, small->arena, small->err));
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i])
                tensors[node->outputs[i]->id] = &out[i];
    }
}

const Tensor *evaluate_model(const SmallModel *small)
{
    const Graph *graph = small->graph;
    const Tensor **tensors = NEW_ARRAY(small->arena, const Tensor *, small->model->value_count);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const Port *port = &graph->inputs.items[i];
        int64_t sizes[MAX_RANK];
        for (int axis = 0; axis < port->rank; axis++)
            sizes[axis] = port->sizes[axis] == DYNAMIC ? FIRST_DYNAMIC_SIZE + axis : port->sizes[axis];
        tensors[port->value->id] = varied(small->arena, port->dtype, port->rank, sizes, (uint32_t)i);
    }
    evaluate_graph(small, graph, tensors);
    return tensors[graph_output(graph, 0)->id];
}

void assert_close(const Tensor *actual, const Tensor *expected, double tolerance)
{
    ck_assert_int_eq(actual->dtype, expected->dtype);
    ck_assert(tensor_same_shape(actual, expected));
    for (int64_t i = 0; i < tensor_count(expected); i++) {
        const double found = tensor_double(actual, i), wanted = tensor_double(expected, i);
        if (!(fabs(found - wanted) <= tolerance * fmax(1, fabs(wanted))))
            ck_abort_msg("element %lld is %g, not %g", (long long)i, found, wanted);
    }
}
