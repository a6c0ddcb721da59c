#include "simplify/simplify.h"
#include "tests/unit/small_model.h"

const char suite_name[] = "inline";

static SmallModel m;

static void set_up(void)
{
    m = small_model(17);
}

static void tear_down(void)
{
    small_model_destroy(&m);
}

static Value *call(SmallModel *caller, const char *name, Value *operand)
{
    return build_end(caller->build, build_begin(caller->build, "local", name, VALUES(operand)), 1);
}

static Value *add_parameter(SmallModel *body)
{
    return graph_add_input(body->graph, (Port){"parameter", DTYPE_UNKNOWN, RANK_UNKNOWN});
}

static Function *define(const char *name, SmallModel *body, Value *result)
{
    add_output(body, result);
    VECTOR_PUSH(m.arena, m.model->functions, (Function){"local", name, "", body->graph});
    return &m.model->functions.items[m.model->functions.count - 1];
}

START_TEST(attributes_come_from_the_call_or_the_default)
{
    static const float half = 0.5F;
    SmallModel body = small_subgraph(&m);
    Value *leaky = BUILD(body.build, "LeakyRelu", add_parameter(&body));
    node_set_attribute(leaky->producer, (Attribute){"alpha", ATTRIBUTE_FLOAT, .reference = "slope"});
    Function *function = define("Leaky", &body, leaky);
    VECTOR_PUSH(m.arena, function->defaults, (Attribute){"slope", ATTRIBUTE_FLOAT, .count = 1, .floats = &half});

    Value *first = call(&m, "Leaky", add_number(&m, -8));
    node_set_float(first->producer, "slope", 0.25F);
    add_output(&m, call(&m, "Leaky", first));
    ASSERT_OK(&m, inline_functions(m.model, m.err));
    ck_assert_uint_eq(m.model->functions.count, 0);
    ck_assert_double_eq(tensor_double(evaluate_model(&m), 0), -1);
}
END_TEST

START_TEST(calls_inside_the_branches_of_a_body_are_inlined)
{
    SmallModel inner = small_subgraph(&m), outer = small_subgraph(&m);
    define("Negate", &inner, BUILD(inner.build, "Neg", add_parameter(&inner)));
    Value *parameter = add_parameter(&outer);
    SmallModel taken = small_subgraph(&m), other = small_subgraph(&m);
    add_output(&taken, call(&taken, "Negate", parameter));
    add_output(&other, parameter);
    define("Choose", &outer, add_if(&outer, build_scalar(outer.build, DTYPE_BOOL, 1), taken.graph, other.graph));

    add_output(&m, call(&m, "Choose", add_number(&m, 3)));
    ASSERT_OK(&m, inline_functions(m.model, m.err));
    ck_assert_double_eq(tensor_double(evaluate_model(&m), 0), -3);
}
END_TEST

START_TEST(a_function_that_calls_itself_is_refused)
{
    SmallModel body = small_subgraph(&m);
    define("Again", &body, call(&body, "Again", add_parameter(&body)));
    add_output(&m, call(&m, "Again", add_number(&m, 1)));
    ck_assert_int_eq(inline_functions(m.model, m.err), BAD_MODEL);
    ck_assert_ptr_nonnull(strstr(m.err->message, "call itself"));
}
END_TEST

START_TEST(a_doubling_chain_of_functions_is_refused)
{
    const char *callee = "Unknown";
    for (int level = 0; level < 40; level++) {
        SmallModel body = small_subgraph(&m);
        Value *twice = call(&body, callee, call(&body, callee, add_parameter(&body)));
        callee = arena_printf(m.arena, "Level%d", level);
        define(callee, &body, twice);
    }
    add_output(&m, call(&m, callee, add_number(&m, 1)));
    ck_assert_int_eq(inline_functions(m.model, m.err), BAD_MODEL);
    ck_assert_ptr_nonnull(strstr(m.err->message, "expand to more than"));
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, attributes_come_from_the_call_or_the_default);
    tcase_add_test(tests, calls_inside_the_branches_of_a_body_are_inlined);
    tcase_add_test(tests, a_function_that_calls_itself_is_refused);
    tcase_add_test(tests, a_doubling_chain_of_functions_is_refused);
}
