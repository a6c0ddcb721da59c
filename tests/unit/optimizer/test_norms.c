/* What the random spellings of tests/e2e do not reach: types, operator choice, residual sums and the report. */

#include "tests/unit/optimizer/run_pass.h"

#include <math.h>

const char suite_name[] = "norms";

enum { WIDTH = 8 };

static SmallModel m;
static Value *x;

static void set_up(void)
{
    m = small_model(14);
    x = add_input(&m, DTYPE_FLOAT32, INTS(DYNAMIC, DYNAMIC, WIDTH));
}

static void tear_down(void)
{
    small_model_destroy(&m);
}

static Value *mean(Value *value, int axis)
{
    return build_reduce(m.build, "ReduceMean", value, axis, true);
}

static Value *rms_norm(Value *value, int axis)
{
    Value *spread = BUILD(m.build, "Add", mean(BUILD(m.build, "Mul", value, value), axis), add_number(&m, 0.01));
    return BUILD(m.build, "Div", value, BUILD(m.build, "Sqrt", spread));
}

static Value *layer_norm(Value *value)
{
    return rms_norm(BUILD(m.build, "Sub", value, mean(value, -1)), -1);
}

static Value *weighted(const char *op_type, Value *value)
{
    return BUILD(m.build, op_type, value, add_weight(&m, INTS(WIDTH)));
}

static Report fuse(Status (*pass)(Rewrite *rw), Value *output)
{
    return run_pass_keeping(&m, output, pass, (FuseOptions){0}, 1e-5);
}

START_TEST(a_layer_norm_takes_in_every_scale_and_shift_and_raises_the_opset)
{
    const Report report = fuse(fuse_norms, weighted("Div", weighted("Add", weighted("Mul", layer_norm(x)))));
    ck_assert_uint_eq(report.norms, 1);
    ck_assert_uint_eq(graph_count_nodes(m.graph), 1);
    ck_assert_int_eq(model_opset(m.model, DOMAIN_ONNX), 17);
}
END_TEST

START_TEST(an_rms_norm_of_a_centred_value_is_a_layer_norm)
{
    model_set_opset(m.model, DOMAIN_ONNX, 23);
    fuse(fuse_norms, weighted("Add", weighted("RMSNormalization", BUILD(m.build, "Sub", x, mean(x, -1)))));
    ck_assert_uint_eq(graph_count_nodes(m.graph), 1);
    ck_assert_str_eq(m.graph->first->op_type, "LayerNormalization");
}
END_TEST

START_TEST(two_norms_may_share_their_statistics)
{
    Value *shared = layer_norm(x);
    Value *first = BUILD(m.build, "Relu", weighted("Mul", shared));
    fuse(fuse_norms, BUILD(m.build, "Add", first, BUILD(m.build, "Relu", weighted("Mul", shared))));
    ck_assert_uint_eq(count_operator(m.graph, "LayerNormalization"), 2);
    ck_assert_uint_eq(count_operator(m.graph, "Mul"), 0);
}
END_TEST

START_TEST(a_half_precision_norm_loses_its_casts)
{
    Value *half = add_input(&m, DTYPE_FLOAT16, INTS(DYNAMIC, WIDTH));
    Value *normed = build_cast(m.build, rms_norm(build_cast(m.build, half, DTYPE_FLOAT32), -1), DTYPE_FLOAT16);
    Value *scaled = BUILD(m.build, "Mul", normed, build_cast(m.build, add_weight(&m, INTS(WIDTH)), DTYPE_FLOAT16));
    run_pass_keeping(&m, scaled, fuse_norms, (FuseOptions){0}, 2e-3);
    ck_assert_uint_eq(graph_count_nodes(m.graph), 1);
    ck_assert_str_eq(m.graph->first->op_type, "SimplifiedLayerNormalization");
}
END_TEST

START_TEST(a_scale_that_the_caller_passes_is_taken_in_but_not_one_for_each_token)
{
    Value *scale = add_input(&m, DTYPE_FLOAT32, INTS(WIDTH));
    Value *gate = add_input(&m, DTYPE_FLOAT32, INTS(DYNAMIC, DYNAMIC, 1));
    fuse(fuse_norms, BUILD(m.build, "Mul", BUILD(m.build, "Mul", rms_norm(x, -1), scale), gate));
    ck_assert_ptr_eq(find_operator(m.graph, "SimplifiedLayerNormalization")->inputs[1], scale);
    ck_assert_uint_eq(graph_count_nodes(m.graph), 2);
}
END_TEST

START_TEST(a_norm_over_another_axis_is_reported)
{
    const Report report = fuse(fuse_norms, rms_norm(x, 1));
    ck_assert_uint_eq(report.norms, 0);
    ck_assert_uint_eq(report.declined.count, 1);
    ck_assert_ptr_nonnull(strstr(report.declined.items[0].reason, "last axes"));
}
END_TEST

START_TEST(the_root_of_a_square_is_not_its_base)
{
    Value *normed = rms_norm(x, -1);
    fuse(fuse_norms, BUILD(m.build, "Sqrt", BUILD(m.build, "Mul", normed, normed)));
    ck_assert_uint_eq(count_operator(m.graph, "Sqrt"), 1);
}
END_TEST

START_TEST(gelu_is_found_inside_a_gated_product)
{
    Value *curve = BUILD(m.build, "Erf", BUILD(m.build, "Div", x, add_number(&m, M_SQRT2)));
    Value *gated = BUILD(m.build, "Mul", x, BUILD(m.build, "Relu", x));
    const Report report =
        fuse(fuse_activations, BUILD(m.build, "Mul", gated, BUILD(m.build, "Add", curve, add_number(&m, 1))));
    ck_assert_uint_eq(report.activations, 1);
    ck_assert_uint_eq(count_operator(m.graph, "Erf"), 0);
}
END_TEST

static Value *fused_norm(Value *value)
{
    model_set_opset(m.model, DOMAIN_ONNX, 17);
    return BUILD(m.build, "LayerNormalization", value, add_weight(&m, INTS(WIDTH)), add_weight(&m, INTS(WIDTH)));
}

START_TEST(packed_tokens_hand_their_sum_and_bias_to_the_norm)
{
    Value *tokens = add_input(&m, DTYPE_FLOAT32, INTS(DYNAMIC, WIDTH));
    Value *sum = BUILD(m.build, "Add", tokens, weighted("Add", BUILD(m.build, "Relu", tokens)));
    const Report report = fuse(fuse_residual_sums, BUILD(m.build, "Mul", fused_norm(sum), sum));
    ck_assert_uint_eq(report.residual_sums, 1);
    ck_assert_uint_eq(count_operator(m.graph, "Add"), 0);
}
END_TEST

START_TEST(a_sum_that_broadcasts_stays)
{
    Value *sum = BUILD(m.build, "Add", add_weight(&m, INTS(1, 1, WIDTH)), x);
    ck_assert_uint_eq(fuse(fuse_residual_sums, fused_norm(sum)).residual_sums, 0);
}
END_TEST

START_TEST(the_onnx_target_keeps_its_sums)
{
    Value *normed = fused_norm(BUILD(m.build, "Add", x, BUILD(m.build, "Relu", x)));
    run_pass_keeping(&m, normed, fuse_residual_sums, (FuseOptions){.target = TARGET_ONNX}, 0);
    ck_assert_int_eq(model_opset(m.model, DOMAIN_MICROSOFT), 0);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, a_layer_norm_takes_in_every_scale_and_shift_and_raises_the_opset);
    tcase_add_test(tests, an_rms_norm_of_a_centred_value_is_a_layer_norm);
    tcase_add_test(tests, two_norms_may_share_their_statistics);
    tcase_add_test(tests, a_half_precision_norm_loses_its_casts);
    tcase_add_test(tests, a_scale_that_the_caller_passes_is_taken_in_but_not_one_for_each_token);
    tcase_add_test(tests, a_norm_over_another_axis_is_reported);
    tcase_add_test(tests, the_root_of_a_square_is_not_its_base);
    tcase_add_test(tests, gelu_is_found_inside_a_gated_product);
    tcase_add_test(tests, packed_tokens_hand_their_sum_and_bias_to_the_norm);
    tcase_add_test(tests, a_sum_that_broadcasts_stays);
    tcase_add_test(tests, the_onnx_target_keeps_its_sums);
}
