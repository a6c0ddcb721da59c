#include "simplify/simplify.h"
#include "tests/unit/small_model.h"

const char suite_name[] = "upgrade";

static SmallModel m;
static Value *x;

static void set_up(void)
{
    m = small_model(11);
    x = add_input(&m, DTYPE_FLOAT32, INTS(DYNAMIC, DYNAMIC, 8));
}

static void tear_down(void)
{
    small_model_destroy(&m);
}

static Value *with_list(const char *op_type, Value *value, const char *attribute, int64_t item)
{
    Node *node = build_begin(m.build, DOMAIN_ONNX, op_type, VALUES(value));
    node_set_ints(node, attribute, &item, 1);
    return build_end(m.build, node, 1);
}

static void upgrade_keeping(Value *output)
{
    add_output(&m, output);
    const Tensor *expected = evaluate_model(&m);
    ASSERT_OK(&m, upgrade_opset(m.model, 23, m.err));
    ck_assert_int_eq(model_opset(m.model, DOMAIN_ONNX), 23);
    ASSERT_OK(&m, simplify_graph(m.graph, m.err));
    assert_close(evaluate_model(&m), expected, 1e-6);
}

START_TEST(axes_become_inputs)
{
    Value *y =
        with_list("ReduceMean", with_list("ReduceSum", with_list("Unsqueeze", x, "axes", 1), "axes", 2), "axes", 0);
    upgrade_keeping(with_list("Squeeze", y, "axes", 2));
    FOR_EACH_NODE (node, m.graph)
        ck_assert_int_eq(node->input_count, 2);
}
END_TEST

START_TEST(an_even_split_gets_its_count)
{
    Node *split = build_begin(m.build, DOMAIN_ONNX, "Split", VALUES(x));
    node_set_int(split, "axis", 2);
    upgrade_keeping(build_end(m.build, split, 2));
    ck_assert_int_eq(node_int(split, "num_outputs", 0), 2);
}
END_TEST

START_TEST(softmax_still_covers_all_later_axes)
{
    upgrade_keeping(BUILD(m.build, "Softmax", x));
    ck_assert_uint_eq(count_operator(m.graph, "Flatten"), 1);
}
END_TEST

START_TEST(softmax_over_the_last_axis_stays_one_node)
{
    upgrade_keeping(build_on_axis(m.build, "Softmax", 2, VALUES(x)));
    ck_assert_uint_eq(graph_count_nodes(m.graph), 1);
}
END_TEST

START_TEST(old_clip_bounds_take_the_type_of_the_data)
{
    model_set_opset(m.model, DOMAIN_ONNX, 9);
    Node *clip = build_begin(m.build, DOMAIN_ONNX, "Clip", VALUES(build_cast(m.build, x, DTYPE_FLOAT16)));
    node_set_float(clip, "max", 0.5F);
    upgrade_keeping(build_end(m.build, clip, 1));
    ck_assert_int_eq(clip->inputs[2]->type.dtype, DTYPE_FLOAT16);
}
END_TEST

START_TEST(a_node_with_no_equal_leaves_the_model_as_it_was)
{
    Value *y = with_list("Unsqueeze", x, "axes", 1);
    node_set_input(node_create(m.graph, NULL, DOMAIN_ONNX, "GroupNormalization", "groups"), 0, y);
    ck_assert_int_eq(upgrade_opset(m.model, 23, m.err), UNSUPPORTED);
    ck_assert_ptr_nonnull(strstr(m.err->message, "groups"));
    ck_assert_int_eq(model_opset(m.model, DOMAIN_ONNX), 11);
    ck_assert_int_eq(y->producer->input_count, 1);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, axes_become_inputs);
    tcase_add_test(tests, an_even_split_gets_its_count);
    tcase_add_test(tests, softmax_still_covers_all_later_axes);
    tcase_add_test(tests, softmax_over_the_last_axis_stays_one_node);
    tcase_add_test(tests, old_clip_bounds_take_the_type_of_the_data);
    tcase_add_test(tests, a_node_with_no_equal_leaves_the_model_as_it_was);
}
