#include "simplify/simplify.h"
#include "tests/unit/small_model.h"

const char suite_name[] = "builder";

static SmallModel m;
static Value *x;
static Dim batch, length; /* 2 and 3 when evaluated */

static void set_up(void)
{
    m = small_model(17);
    x = add_input(&m, DTYPE_FLOAT32, INTS(DYNAMIC, DYNAMIC, 8));
    batch = value_dim(x, 0);
    length = value_dim(x, 1);
}

static void tear_down(void)
{
    small_model_destroy(&m);
}

START_TEST(sizes_are_computed_as_their_formulas_say)
{
    const Dim below_zero = dim_sub(batch, dim_mul(length, length));
    add_output(&m, build_shape(m.build, DIMS(length, batch, dim_of(5), below_zero, dim_div(below_zero, dim_of(2)),
                                             dim_mod(below_zero, length), dim_max(batch, length), dim_negate(batch))));
    const int64_t expected[] = {3, 2, 5, -7, -4, 2, 3, -2}, count = COUNT_OF(expected);
    assert_close(evaluate_model(&m), tensor_create(m.arena, DTYPE_INT64, 1, &count, expected), 0);
}
END_TEST

START_TEST(axes_of_one_input_are_picked_together)
{
    add_output(&m, build_shape(m.build, DIMS(batch, length, dim_of(8))));
    ASSERT_OK(&m, tidy_graph(m.graph, m.err));
    ck_assert_uint_eq(count_operator(m.graph, "Shape"), 1);
    ck_assert_uint_le(graph_count_nodes(m.graph), 3);
}
END_TEST

START_TEST(a_sum_is_read_off_an_input_that_has_it_but_not_for_a_guard)
{
    const Value *mask = add_input(&m, DTYPE_INT64, INTS(DYNAMIC));
    const Dim total = dim_add(batch, length);
    ck_assert(dim_unify(value_dim(mask, 0), total, EQUALITY_ASSUMED));
    const Value *size = build_size(m.build, total);
    ck_assert_ptr_eq(size->producer->inputs[0]->producer->inputs[0], mask);
    ck_assert_ptr_nonnull(value_made_by(build_size_as_written(m.build, total), "Add"));
}
END_TEST

START_TEST(most_reshapes_need_no_sizes)
{
    const Value *heads = build_reshape(m.build, x, DIMS(batch, length, dim_of(2), dim_of(4)));
    const Value *rows = build_reshape(m.build, x, DIMS(dim_mul(batch, length), dim_of(8)));
    ck_assert_uint_eq(graph_count_nodes(m.graph), 2);
    ck_assert(dim_equal(value_dim(heads, 1), length));
    ck_assert(dim_equal(value_dim(rows, 0), dim_mul(batch, length)));
    ck_assert_ptr_eq(build_reshape(m.build, x, DIMS(batch, length, dim_of(8))), x);
}
END_TEST

START_TEST(no_size_is_inferred_beside_one_that_may_be_zero)
{
    const Value *cache = add_input(&m, DTYPE_FLOAT32, INTS(DYNAMIC, 2, DYNAMIC, 4));
    int64_t target[MAX_RANK];
    ck_assert(
        !constant_reshape_target(cache, DIMS(value_dim(cache, 0), dim_mul(value_dim(cache, 2), dim_of(8))), target));
}
END_TEST

START_TEST(the_first_failure_is_kept)
{
    Value *wrong = BUILD(m.build, "MatMul", x, add_weight(&m, INTS(7, 7)));
    build_reshape(m.build, build_slice(m.build, wrong, 1, 0, 1), DIMS(batch));
    ck_assert_int_eq(m.build->status, BAD_MODEL);
    ck_assert_pstr_ne(strstr(m.err->message, "MatMul"), NULL);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, sizes_are_computed_as_their_formulas_say);
    tcase_add_test(tests, axes_of_one_input_are_picked_together);
    tcase_add_test(tests, a_sum_is_read_off_an_input_that_has_it_but_not_for_a_guard);
    tcase_add_test(tests, most_reshapes_need_no_sizes);
    tcase_add_test(tests, no_size_is_inferred_beside_one_that_may_be_zero);
    tcase_add_test(tests, the_first_failure_is_kept);
}
