#include "simplify/simplify.h"
#include "tests/unit/small_model.h"

const char suite_name[] = "simplify";

static SmallModel m;
static Value *x;

static void set_up(void)
{
    m = small_model(17);
    x = add_input(&m, DTYPE_FLOAT32, INTS(DYNAMIC, DYNAMIC, 8));
}

static void tear_down(void)
{
    small_model_destroy(&m);
}

/* Makes the value the output, and checks that simplifying keeps it, and that doing so again changes nothing. */
static void simplify_keeping(Value *output)
{
    add_output(&m, output);
    const Tensor *expected = evaluate_model(&m);
    ASSERT_OK(&m, simplify_graph(m.graph, m.err));
    assert_close(evaluate_model(&m), expected, 0);
    const size_t count = graph_count_nodes(m.graph);
    ASSERT_OK(&m, simplify_graph(m.graph, m.err));
    ck_assert_uint_eq(graph_count_nodes(m.graph), count);
}

static Value *size_of(Value *value, int axis)
{
    return BUILD(m.build, "Gather", BUILD(m.build, "Shape", value), build_ints(m.build, INTS(axis)));
}

static Graph *branch_of(const char *op_type, Value *operand)
{
    SmallModel branch = small_subgraph(&m);
    add_output(&branch, BUILD(branch.build, op_type, operand));
    return branch.graph;
}

START_TEST(any_input_may_be_empty_and_a_cache_is_expected_to)
{
    const Value *cache = add_input(&m, DTYPE_FLOAT32, INTS(1, 2, DYNAMIC, 4));
    Value *flat_cache = add_input(&m, DTYPE_FLOAT32, INTS(DYNAMIC, 4));
    add_output(&m,
               build_concat(m.build, 0, VALUES(BUILD(m.build, "Identity", flat_cache), add_weight(&m, INTS(1, 4)))));
    ASSERT_OK(&m, infer_graph(m.graph, m.err));
    ck_assert(!dim_at_least(value_dim(x, 1), dim_of(1)));
    ck_assert(!dim_expect_at_least(value_dim(cache, 2), dim_of(1)));
    ck_assert(!dim_expect_at_least(value_dim(flat_cache, 0), dim_of(1)));
    size_t bindings = dim_binding_count(m.model->dims);
    ck_assert(dim_expect_at_least(value_dim(x, 1), dim_of(1)));
    ck_assert_int_eq(dim_binding(m.model->dims, bindings)->why, EQUALITY_ASSUMED);
}
END_TEST

START_TEST(activations_lose_their_shape_readers)
{
    Value *hidden = BUILD(m.build, "Relu", x);
    Value *target = build_concat(m.build, 0, VALUES(size_of(hidden, 1), size_of(hidden, 0), size_of(hidden, 2)));
    simplify_keeping(BUILD(m.build, "Reshape", hidden, target));
    ck_assert_ptr_nonnull(value_only_reader(hidden));
}
END_TEST

START_TEST(a_reshape_target_becomes_a_constant)
{
    Value *target = build_concat(m.build, 0, VALUES(size_of(x, 0), size_of(x, 1), build_ints(m.build, INTS(2, 4))));
    simplify_keeping(BUILD(m.build, "Reshape", x, target));
    ck_assert_uint_eq(graph_count_nodes(m.graph), 1);
}
END_TEST

START_TEST(nodes_that_change_nothing_go)
{
    Value *y = BUILD(m.build, "Dropout", BUILD(m.build, "Identity", x));
    y = BUILD(m.build, "CastLike", BUILD(m.build, "Expand", y, BUILD(m.build, "Shape", y)), x);
    y = build_cast(m.build, build_cast(m.build, y, DTYPE_FLOAT64), DTYPE_FLOAT32);
    y = BUILD(m.build, "Slice", y, build_ints(m.build, INTS(0)), build_ints(m.build, INTS(INT64_MAX)));
    simplify_keeping(BUILD(m.build, "Relu", BUILD(m.build, "Mul", add_number(&m, 1), y)));
    ck_assert_uint_eq(graph_count_nodes(m.graph), 1);
}
END_TEST

START_TEST(a_difference_from_zero_becomes_a_product)
{
    simplify_keeping(BUILD(m.build, "Sub", add_number(&m, 0), x));
    ck_assert_str_eq(m.graph->first->op_type, "Mul");
}
END_TEST

START_TEST(a_reversal_and_a_rounding_stay)
{
    Value *last = build_ints(m.build, INTS(-1));
    Value *reversed = BUILD(m.build, "Slice", x, last, build_ints(m.build, INTS(INT64_MIN)), last, last);
    simplify_keeping(build_cast(m.build, build_cast(m.build, reversed, DTYPE_FLOAT16), DTYPE_FLOAT32));
    ck_assert_uint_eq(graph_count_nodes(m.graph), 3);
}
END_TEST

START_TEST(duplicates_merge_and_constants_fold)
{
    Value *a = BUILD(m.build, "Mul", x, BUILD(m.build, "Sqrt", add_number(&m, 9)));
    Value *b = BUILD(m.build, "Mul", add_number(&m, 3), x);
    simplify_keeping(BUILD(m.build, "Add", a, b));
    ck_assert_uint_eq(graph_count_nodes(m.graph), 2);
    ck_assert_uint_eq(m.graph->initializers.count, 1);
}
END_TEST

START_TEST(weights_fold_into_recipes)
{
    Value *weight = build_transpose(m.build, add_weight(&m, INTS(400, 3, 100)), INTS(1, 2, 0));
    weight = build_slice(m.build, build_reshape(m.build, weight, DIMS(dim_of(300), dim_of(400))), 0, 5, 13);
    weight = build_concat(m.build, 1, VALUES(weight, add_weight(&m, INTS(8, 50))));
    simplify_keeping(BUILD(m.build, "MatMul", x, weight));
    ck_assert_uint_eq(graph_count_nodes(m.graph), 1);
    ck_assert_ptr_null(m.graph->first->inputs[1]->type.constant->data);
}
END_TEST

START_TEST(a_tied_weight_is_not_stored_twice)
{
    Value *table = add_weight(&m, INTS(9000, 8));
    Value *rows = BUILD(m.build, "Gather", table, add_input(&m, DTYPE_INT64, INTS(2)));
    simplify_keeping(BUILD(m.build, "MatMul", rows, build_transpose(m.build, table, INTS(1, 0))));
    ck_assert_uint_eq(m.graph->initializers.count, 1);
}
END_TEST

START_TEST(huge_results_and_quantised_weights_are_not_folded)
{
    Value *codes = build_constant(m.build, tensor_create(m.arena, DTYPE_INT8, INTS(8), NULL));
    add_output(&m, BUILD(m.build, "DequantizeLinear", codes, add_number(&m, 2)));
    add_output(&m, BUILD(m.build, "ConstantOfShape", build_ints(m.build, INTS(1000000, 1000000))));
    ASSERT_OK(&m, simplify_graph(m.graph, m.err));
    ck_assert_uint_eq(graph_count_nodes(m.graph), 2);
}
END_TEST

START_TEST(a_broadcast_of_floats_stays_visible)
{
    simplify_keeping(build_expand(m.build, add_weight(&m, INTS(1, 4)), DIMS(dim_of(3), dim_of(4))));
    ck_assert_uint_eq(count_operator(m.graph, "Expand"), 1);
}
END_TEST

START_TEST(a_guard_survives)
{
    Value *zero = build_ints(m.build, INTS(0));
    Value *guard = BUILD(m.build, "Reshape", zero, add_input(&m, DTYPE_INT64, INTS(1)));
    guard->producer->name = GUARD_PREFIX "rule";
    add_output(&m, BUILD(m.build, "Add", size_of(x, 1), guard));
    ASSERT_OK(&m, simplify_graph(m.graph, m.err));
    ck_assert(node_is_guard(find_operator(m.graph, "Reshape")));
}
END_TEST

START_TEST(a_branch_that_sizes_decide_is_inlined)
{
    Value *is_eight = BUILD(m.build, "Equal", size_of(x, 2), build_ints(m.build, INTS(8)));
    simplify_keeping(add_if(&m, is_eight, branch_of("Relu", x), branch_of("Neg", x)));
    ck_assert_uint_eq(graph_count_nodes(m.graph), 1);
    ck_assert_uint_eq(count_operator(m.graph, "Relu"), 1);
}
END_TEST

START_TEST(an_if_has_the_sizes_that_its_branches_agree_on)
{
    SmallModel shorter = small_subgraph(&m);
    add_output(&shorter, build_slice(shorter.build, x, 2, 0, 4));
    const Value *y = add_if(&m, add_input(&m, DTYPE_BOOL, 0, NULL), branch_of("Relu", x), shorter.graph);
    ASSERT_OK(&m, infer_graph(m.graph, m.err));
    ck_assert(dim_equal(value_dim(y, 1), value_dim(x, 1)));
    ck_assert(dim_has_kind(value_dim(y, 2), ATOM_FOUND_SIZE));
}
END_TEST

START_TEST(a_faulty_branch_is_no_error_and_forces_nothing_outside)
{
    Value *condition = add_input(&m, DTYPE_BOOL, 0, NULL);
    SmallModel faulty = small_subgraph(&m);
    Value *joined = build_concat(faulty.build, 2, VALUES(x, add_weight(&faulty, INTS(4, 4, 1))));
    Value *product = BUILD(faulty.build, "MatMul", joined, add_weight(&faulty, INTS(7, 7)));
    graph_add_output(faulty.graph, (Port){"product", DTYPE_FLOAT32, RANK_UNKNOWN}, product);
    dim_unbind_to(m.model->dims, 0);
    add_output(&m, add_if(&m, condition, faulty.graph, branch_of("Relu", x)));
    ASSERT_OK(&m, simplify_graph(m.graph, m.err));
    ck_assert_uint_eq(dim_binding_count(m.model->dims), 0);
    ck_assert_int_eq(graph_output(m.graph, 0)->type.dtype, DTYPE_FLOAT32);
}
END_TEST

START_TEST(an_unknown_operator_keeps_its_rank_but_not_its_sizes)
{
    Node *custom = node_create(m.graph, NULL, "org.example", "Custom", "");
    node_set_input(custom, 0, x);
    Value *y = node_add_output(custom, 0, "y");
    y->type = x->type;
    add_output(&m, y);
    ASSERT_OK(&m, simplify_graph(m.graph, m.err));
    ck_assert_int_eq(y->type.rank, 3);
    ck_assert(dim_has_kind(value_dim(y, 2), ATOM_FOUND_SIZE));
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, any_input_may_be_empty_and_a_cache_is_expected_to);
    tcase_add_test(tests, activations_lose_their_shape_readers);
    tcase_add_test(tests, a_reshape_target_becomes_a_constant);
    tcase_add_test(tests, nodes_that_change_nothing_go);
    tcase_add_test(tests, a_difference_from_zero_becomes_a_product);
    tcase_add_test(tests, a_reversal_and_a_rounding_stay);
    tcase_add_test(tests, duplicates_merge_and_constants_fold);
    tcase_add_test(tests, weights_fold_into_recipes);
    tcase_add_test(tests, a_tied_weight_is_not_stored_twice);
    tcase_add_test(tests, huge_results_and_quantised_weights_are_not_folded);
    tcase_add_test(tests, a_broadcast_of_floats_stays_visible);
    tcase_add_test(tests, a_guard_survives);
    tcase_add_test(tests, a_branch_that_sizes_decide_is_inlined);
    tcase_add_test(tests, an_if_has_the_sizes_that_its_branches_agree_on);
    tcase_add_test(tests, a_faulty_branch_is_no_error_and_forces_nothing_outside);
    tcase_add_test(tests, an_unknown_operator_keeps_its_rank_but_not_its_sizes);
}
