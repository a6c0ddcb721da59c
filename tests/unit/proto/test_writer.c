/* What the writer makes of graphs that only a rewrite can leave. */

#include "tests/unit/proto/workbench.h"

#include "graph/recipe.h"
#include "proto/size_names.h"

const char suite_name[] = "writer";

static Port port_named(const char *name)
{
    return (Port){name, DTYPE_FLOAT32, RANK_UNKNOWN};
}

static Value *add_node(Graph *graph, const char *op_type, const char *name, Value *input)
{
    Node *node = node_create(graph, NULL, DOMAIN_ONNX, op_type, name);
    node_set_input(node, 0, input);
    return node_add_output(node, 0, name);
}

START_TEST(the_first_holder_keeps_a_name)
{
    Model *model = new_model();
    Value *x = graph_add_input(model->graph, port_named("x"));
    Value *first = add_node(model->graph, "Relu", "twin", x), *second = add_node(model->graph, "Neg", "twin", x);
    add_node(model->graph, "Abs", "twin_1", add_node(model->graph, "Exp", "", x));
    node_move(second->producer, model->graph, first->producer);

    const Node *node = save_and_load(model)->graph->first;
    const char *const values[] = {"twin_2", "twin", "value_1", "twin_1"}, *const nodes[] = {"twin_2", "twin", "",
                                                                                            "twin_1"};
    for (size_t i = 0; i < COUNT_OF(values); i++, node = node->next) {
        ck_assert_str_eq(node->outputs[0]->name, values[i]);
        ck_assert_str_eq(node->name, nodes[i]);
    }
}
END_TEST

START_TEST(each_output_gets_its_name)
{
    Model *model = new_model();
    Graph *graph = model->graph;
    Value *x = graph_add_input(graph, port_named("x"));
    Value *result = add_node(graph, "Neg", "inner", add_node(graph, "Relu", "y", x));
    const struct {
        const char *name, *producer;
        Value *value;
    } outputs[] = {
        {"y", "Neg", result},
        {"y_again", "Identity", result},
        {"x_again", "Identity", x},
        {"zero", "Identity", graph_add_constant(graph, "zero", tensor_create(arena, DTYPE_FLOAT32, 0, NULL, NULL))},
    };
    for (size_t i = 0; i < COUNT_OF(outputs); i++)
        graph_add_output(graph, port_named(outputs[i].name), outputs[i].value);
    graph_add_output(graph, port_named("x"), x);

    graph = save_and_load(model)->graph;
    for (size_t i = 0; i < COUNT_OF(outputs); i++) {
        ck_assert_str_eq(graph_output(graph, i)->name, outputs[i].name);
        ck_assert_str_eq(graph_output(graph, i)->producer->op_type, outputs[i].producer);
    }
    ck_assert(graph_output(graph, COUNT_OF(outputs))->is_input);
}
END_TEST

START_TEST(a_subgraph_never_hides_an_outer_name)
{
    Model *model = new_model();
    Value *x = graph_add_input(model->graph, port_named("x"));
    Node *choice = add_node(model->graph, "If", "chosen", x)->producer;
    Graph *branches[] = {graph_create(model, ""), graph_create(model, "")};
    graph_add_output(branches[0], port_named("result"),
                     add_node(branches[0], "Neg", "", add_node(branches[0], "Abs", "x", x)));
    graph_add_output(branches[1], port_named("result"), x);
    node_set_attribute(choice, (Attribute){"then_branch", ATTRIBUTE_GRAPH, .count = 1, .graphs = &branches[0]});
    node_set_attribute(choice, (Attribute){"else_branch", ATTRIBUTE_GRAPH, .count = 1, .graphs = &branches[1]});

    choice = save_and_load(model)->graph->first;
    for (size_t i = 0; i < COUNT_OF(branches); i++) {
        const Graph *branch = node_subgraph(choice, i);
        ck_assert_ptr_eq(branch->first->inputs[0], choice->inputs[0]);
        ck_assert_str_eq(graph_output(branch, 0)->name, "result");
    }
}
END_TEST

START_TEST(a_retyped_port_keeps_its_shape)
{
    Model *model = new_model();
    graph_add_input(model->graph, (Port){"past", DTYPE_FLOAT32, 3, {-1, 4, -1}, {"batch"}});
    model = save_and_load(model);
    model->graph->inputs.items[0].dtype = DTYPE_FLOAT16;

    const Port *port = save_and_load(model)->graph->inputs.items;
    ck_assert_int_eq(port->dtype, DTYPE_FLOAT16);
    ck_assert_str_eq(port->size_names[0], "batch");
    ck_assert(port->rank == 3 && port->sizes[1] == 4 && port->sizes[2] == -1 && !port->size_names[2]);
}
END_TEST

START_TEST(the_ir_version_rises_only_when_it_must)
{
    Model *model = save_and_load(new_model());
    ck_assert_int_eq(model->ir_version, 8);
    model->ir_version = 7;
    ck_assert_int_eq(save_and_load(model)->ir_version, 7);
    Node *guard = add_node(model->graph, "Relu", "", NULL)->producer;
    property_set(arena, &guard->metadata, "key", "value");
    ck_assert_int_eq(save_and_load(model)->ir_version, 10);
    model_set_opset(model, DOMAIN_ONNX, 23);
    model = save_and_load(model);
    ck_assert_int_eq(model->ir_version, 11);
    ck_assert_str_eq(property_get(&model->graph->first->metadata, "key"), "value");
}
END_TEST

static Value *add_matrix_input(Model *model, const char *rows, const char *columns)
{
    Value *input = graph_add_input(model->graph, (Port){rows, DTYPE_FLOAT32, 2, {-1, -1}, {rows, columns}});
    input->type.rank = 2;
    for (int axis = 0; axis < 2; axis++)
        input->type.dims[axis] = dim_input_size(model->dims, input, axis, 1);
    return input;
}

START_TEST(one_name_never_stands_for_two_sizes)
{
    Model *model = new_model();
    const Value *ids = add_matrix_input(model, "batch", "length"), *mask = add_matrix_input(model, "size_0", "length");
    const Dim length = value_dim(ids, 1);
    const Value value = {
        .type = {DTYPE_FLOAT32, 5, {value_dim(ids, 0), length, value_dim(mask, 1), length, dim_of(8)}}};
    SizeNames names;
    size_names_start(arena, model->graph, &names);

    Port port = size_names_describe(&names, &value);
    const char *const expected[] = {"batch", "size_1", "size_2", "size_1"};
    for (size_t axis = 0; axis < COUNT_OF(expected); axis++)
        ck_assert_str_eq(port.size_names[axis], expected[axis]);
    ck_assert_int_eq(port.sizes[4], 8);
}
END_TEST

/* Large enough to be written in tiles, none of which fits evenly. */
START_TEST(a_large_transposed_weight_lands_in_order)
{
    enum { ROWS = 7001, COLUMNS = 1100 };
    Tensor *source = tensor_create(arena, DTYPE_INT32, 2, (int64_t[]){ROWS, COLUMNS}, NULL);
    for (int32_t i = 0; i < ROWS * COLUMNS; i++)
        ((int32_t *)source->data)[i] = i;
    Model *model = new_model();
    model->had_external_data = _i;
    graph_add_constant(model->graph, "turned", tensor_transposed(arena, source));
    graph_add_constant(model->graph, "next", tensor_gathered(arena, source, 0, (int64_t[]){1}, 1));

    Value *const *saved = save_and_load(model)->graph->initializers.items;
    int32_t row[ROWS];
    int wrong = 0;
    for (int column = 0; column < COLUMNS; column++) {
        tensor_read(saved[0]->initializer, column * ROWS, ROWS, row);
        for (int i = 0; i < ROWS; i++)
            wrong += row[i] != i * COLUMNS + column;
    }
    ck_assert_int_eq(wrong, 0);
    ck_assert_int_eq(tensor_integer(saved[1]->initializer, 0), COLUMNS);
}
END_TEST

void add_tests(TCase *tests)
{
    add_workbench(tests);
    tcase_add_test(tests, the_first_holder_keeps_a_name);
    tcase_add_test(tests, each_output_gets_its_name);
    tcase_add_test(tests, a_subgraph_never_hides_an_outer_name);
    tcase_add_test(tests, a_retyped_port_keeps_its_shape);
    tcase_add_test(tests, the_ir_version_rises_only_when_it_must);
    tcase_add_loop_test(tests, a_large_transposed_weight_lands_in_order, 0, 2);
    tcase_add_test(tests, one_name_never_stands_for_two_sizes);
}
