#include "tests/unit/optimizer/run_pass.h"

#include <float.h>

const char suite_name[] = "convert";

enum { WIDTH = 8 };

/* Tests that loop run once for each. */
static const DType dtypes[] = {DTYPE_FLOAT16, DTYPE_BFLOAT16};

static SmallModel m;
static Value *x;

static void set_up(void)
{
    m = small_model(23);
    x = add_input(&m, DTYPE_FLOAT32, INTS(DYNAMIC, DYNAMIC, WIDTH));
}

static void tear_down(void)
{
    small_model_destroy(&m);
}

static Value *dense(Value *value)
{
    return BUILD(m.build, "MatMul", value, add_weight(&m, INTS(WIDTH, WIDTH)));
}

static Value *times(Value *value, double number)
{
    return BUILD(m.build, "Mul", value, add_number(&m, number));
}

static void convert(Value *output, DType dtype)
{
    run_pass_keeping(&m, output, convert_dtype, (FuseOptions){.dtype = dtype}, dtype == DTYPE_FLOAT16 ? 1e-2 : 8e-2);
}

static DType type_read_by(const char *op_type)
{
    return find_operator(m.graph, op_type)->inputs[0]->type.dtype;
}

START_TEST(weights_and_activations_convert_but_not_the_interface)
{
    convert(dense(BUILD(m.build, "Relu", dense(x))), dtypes[_i]);
    ck_assert_uint_eq(count_operator(m.graph, "Cast"), 2);
    ck_assert_int_eq(x->type.dtype, DTYPE_FLOAT32);
    for (size_t i = 0; i < m.graph->initializers.count; i++)
        ck_assert_int_eq(m.graph->initializers.items[i]->type.dtype, dtypes[_i]);
}
END_TEST

START_TEST(angles_stay_wide)
{
    Value *positions = build_cast(m.build, build_range(m.build, dim_of(100001), dim_of(100002)), DTYPE_FLOAT32);
    Value *angles = BUILD(m.build, "Mul", BUILD(m.build, "Add", positions, x), add_weight(&m, INTS(WIDTH)));
    convert(BUILD(m.build, "Mul", dense(x), BUILD(m.build, "Cos", angles)), dtypes[_i]);
    ck_assert_int_eq(type_read_by("Cos"), DTYPE_FLOAT32);
}
END_TEST

START_TEST(statistics_stay_wide)
{
    Value *large = times(dense(x), 1000);
    Value *mean_square = build_reduce(m.build, "ReduceMean", BUILD(m.build, "Mul", large, large), -1, true);
    convert(dense(BUILD(m.build, "Div", large, BUILD(m.build, "Sqrt", mean_square))), DTYPE_FLOAT16);
    ck_assert_int_eq(type_read_by("Sqrt"), DTYPE_FLOAT32);
}
END_TEST

START_TEST(numbers_beyond_the_type_are_applied_in_float32)
{
    convert(dense(times(times(dense(x), 1e9), 1e-9)), DTYPE_FLOAT16);
}
END_TEST

START_TEST(two_masks_do_not_add_up_to_infinity)
{
    Value *seen = add_input(&m, DTYPE_BOOL, INTS(DYNAMIC, DYNAMIC, 1));
    Value *first = BUILD(m.build, "Where", seen, add_number(&m, 0), add_number(&m, -FLT_MAX / 2));
    Value *second = times(build_cast(m.build, BUILD(m.build, "Not", seen), DTYPE_FLOAT32), -1e9);
    Value *weights = BUILD(m.build, "Softmax", BUILD(m.build, "Add", BUILD(m.build, "Add", dense(x), first), second));
    convert(build_reduce(m.build, "ReduceSum", weights, -1, true), dtypes[_i]);
    ck_assert_int_eq(type_read_by("Softmax"), dtypes[_i]);
}
END_TEST

START_TEST(a_weight_that_does_not_fit_is_named)
{
    Value *y = dense(x), *weight = y->producer->inputs[1];
    weight->name = "the.large.one";
    store_double(DTYPE_FLOAT32, weight->type.constant->data, WIDTH + 1, -70000);
    add_output(&m, y);
    Report report;
    ck_assert_int_eq(run_pass(&m, convert_dtype, (FuseOptions){.dtype = DTYPE_FLOAT16}, &report), BAD_MODEL);
    ck_assert_ptr_nonnull(strstr(m.err->message, "the.large.one"));
}
END_TEST

START_TEST(the_cache_converts_at_the_interface)
{
    Value *past = add_input(&m, DTYPE_FLOAT32, INTS(DYNAMIC, 1, DYNAMIC, WIDTH));
    Value *heads = build_unsqueeze(m.build, dense(x), INTS(1));
    Value *present = build_concat(m.build, 2, VALUES(past, heads));
    add_output(&m, BUILD(m.build, "Attention", heads, present, present));
    add_output(&m, present);
    Report report;
    ASSERT_OK(&m, run_pass(&m, convert_dtype, (FuseOptions){.dtype = dtypes[_i]}, &report));
    ck_assert_int_eq(m.graph->inputs.items[1].dtype, dtypes[_i]);
    ck_assert_int_eq(m.graph->outputs.items[1].dtype, dtypes[_i]);
    ck_assert_int_eq(m.graph->outputs.items[0].dtype, DTYPE_FLOAT32);
    ck_assert_uint_eq(count_operator(m.graph, "Cast"), 2);
}
END_TEST

START_TEST(an_operator_that_lacks_the_type_gets_casts)
{
    convert(dense(BUILD(m.build, "Softplus", dense(x))), DTYPE_BFLOAT16);
    ck_assert_int_eq(type_read_by("Softplus"), DTYPE_FLOAT32);
}
END_TEST

START_TEST(branches_convert_and_share_their_weights)
{
    Value *condition = add_input(&m, DTYPE_BOOL, 0, NULL), *weight = add_weight(&m, INTS(WIDTH, WIDTH));
    SmallModel once = small_subgraph(&m), twice = small_subgraph(&m);
    add_output(&once, BUILD(once.build, "MatMul", x, weight));
    add_output(&twice, BUILD(twice.build, "MatMul", BUILD(twice.build, "MatMul", x, weight), weight));
    convert(add_if(&m, condition, once.graph, twice.graph), DTYPE_FLOAT16);
    ck_assert_uint_eq(m.graph->initializers.count, 1);
    ck_assert_int_eq(m.graph->initializers.items[0]->type.dtype, DTYPE_FLOAT16);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, weights_and_activations_convert_but_not_the_interface, 0, COUNT_OF(dtypes));
    tcase_add_loop_test(tests, angles_stay_wide, 0, COUNT_OF(dtypes));
    tcase_add_test(tests, statistics_stay_wide);
    tcase_add_test(tests, numbers_beyond_the_type_are_applied_in_float32);
    tcase_add_loop_test(tests, two_masks_do_not_add_up_to_infinity, 0, COUNT_OF(dtypes));
    tcase_add_test(tests, a_weight_that_does_not_fit_is_named);
    tcase_add_loop_test(tests, the_cache_converts_at_the_interface, 0, COUNT_OF(dtypes));
    tcase_add_test(tests, an_operator_that_lacks_the_type_gets_casts);
    tcase_add_test(tests, branches_convert_and_share_their_weights);
}
