#include "graph/graph.h"
#include "tests/unit/suite.h"

#include <math.h>
#include <string.h>

const char suite_name[] = "graph";

static Arena *arena;
static Graph *graph;
static Value *input;
static Error err;

static void set_up(void)
{
    arena = arena_create();
    graph = model_create(arena)->graph;
    input = graph_add_input(graph, (Port){"x", DTYPE_FLOAT32});
}

static void tear_down(void)
{
    arena_destroy(arena);
}

static Value *add_node(Graph *to, const char *name, Value *operand)
{
    Node *node = node_create(to, NULL, DOMAIN_ONNX, "Relu", name);
    node_set_input(node, 0, operand);
    return node_add_output(node, 0, name);
}

/* A node whose only read of `outer` is inside its body. */
static Value *add_branch(Value *outer)
{
    Graph **body = NEW(arena, Graph *);
    *body = graph_create(graph->model, "body");
    graph_add_output(*body, (Port){"inner"}, add_node(*body, "inner", outer));
    Value *result = add_node(graph, "branch", input);
    node_set_attribute(result->producer, (Attribute){"then_branch", ATTRIBUTE_GRAPH, .count = 1, .graphs = body});
    return result;
}

START_TEST(a_value_read_by_a_subgraph_is_sorted_before_it_and_kept)
{
    Value *late = value_create(graph, "late");
    graph_add_output(graph, (Port){"y"}, add_branch(late));
    Node *producer = node_create(graph, NULL, DOMAIN_ONNX, "Relu", "late");
    node_set_input(producer, 0, input);
    node_adopt_output(producer, 0, late);
    add_node(graph, "unused", late);

    ck_assert_int_eq(graph_sort(graph, &err), OK);
    graph_sweep(graph);
    ck_assert_ptr_eq(graph->first, producer);
    ck_assert_uint_eq(graph_count_nodes(graph), 3);
}
END_TEST

START_TEST(sweeping_a_branch_frees_what_it_read)
{
    Value *outer = add_node(graph, "outer", input);
    add_branch(outer);
    graph_add_output(graph, (Port){"y"}, input);
    graph_sweep(graph);
    ck_assert(value_is_removed(outer));
    ck_assert_ptr_null(graph->first);
}
END_TEST

START_TEST(replacing_reaches_outputs_and_spares_the_replacement)
{
    Value *old = add_node(graph, "old", input), *wrapped = add_node(graph, "wrapped", old);
    graph_add_output(graph, (Port){"y"}, old);
    value_replace(old, wrapped);
    ck_assert_ptr_eq(graph_output(graph, 0), wrapped);
    ck_assert_ptr_eq(value_only_reader(old), wrapped->producer);
}
END_TEST

START_TEST(a_cycle_is_named)
{
    Value *first = add_node(graph, "first", input);
    node_set_input(first->producer, 0, add_node(graph, "second", first));
    ck_assert_int_eq(graph_sort(graph, &err), BAD_MODEL);
    ck_assert_ptr_nonnull(strstr(err.message, "cycle"));
}
END_TEST

static void count_release(void *count)
{
    ++*(int *)count;
}

static Status exhaust(void *released, Error *unused)
{
    (void)unused;
    Arena *child = arena_create_child(arena);
    arena_defer(child, count_release, released);
    arena_alloc(child, SIZE_MAX / 2, 2);
    return OK;
}

START_TEST(a_failed_allocation_unwinds_and_leaks_nothing)
{
    int released = 0;
    ck_assert_int_eq(arena_guard(arena, exhaust, &released, &err), OUT_OF_MEMORY);
    arena_reset(arena);
    ck_assert_int_eq(released, 1);
}
END_TEST

START_TEST(every_half_survives_the_way_through_float)
{
    for (uint32_t half = 0; half <= UINT16_MAX; half++)
        if (!isnan(half_to_float((uint16_t)half)) && float_to_half(half_to_float((uint16_t)half)) != half)
            ck_abort_msg("0x%x changed", half);
    ck_assert(half_to_float(float_to_half(65519)) == 65504 && isinf(half_to_float(float_to_half(65520))));
    ck_assert(half_to_float(float_to_half(2049)) == 2048 && half_to_float(float_to_half(2051)) == 2052);
    ck_assert(bfloat_to_float(float_to_bfloat(257)) == 256 && bfloat_to_float(float_to_bfloat(259)) == 260);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, a_value_read_by_a_subgraph_is_sorted_before_it_and_kept);
    tcase_add_test(tests, sweeping_a_branch_frees_what_it_read);
    tcase_add_test(tests, replacing_reaches_outputs_and_spares_the_replacement);
    tcase_add_test(tests, a_cycle_is_named);
    tcase_add_test(tests, a_failed_allocation_unwinds_and_leaks_nothing);
    tcase_add_test(tests, every_half_survives_the_way_through_float);
}
