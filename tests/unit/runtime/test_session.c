/* Inputs, control flow and caches, on the CPU. */

#include "ops/attention/attention.h"
#include "tests/unit/runtime/script.h"
#include "tests/unit/small_model.h"

#include <string.h>

const char suite_name[] = "session";

static Arena *arena;
static Error err;

static void set_up(void)
{
    arena = arena_create();
}

static void tear_down(void)
{
    arena_destroy(arena);
}

static Session *open_on_cpu(Model *model)
{
    Session *session;
    ASSERT_RUNS(session_open(model, &(SessionOptions){DEVICE_CPU, .threads = 1}, &session, &err), &err);
    return session;
}

static const char *text_of(const Tensor *tensor)
{
    const char *text = shape_format(arena, tensor->rank, tensor->dims);
    for (int64_t i = 0; i < tensor_count(tensor); i++)
        text = arena_printf(arena, "%s %g", text, tensor_double(tensor, i));
    return text;
}

/* The last output's shape and values, or the message. */
static const char *outcome(Session *session, Run run)
{
    RunResult result;
    if (session_run(session, &run, &result, &err) != OK)
        return err.message;
    return text_of(&result.outputs[result.output_count - 1].tensor);
}

#define SIX "x input float 2x3 1,2,3,4,5,6; "

static const struct {
    const char *script, *outcome;
} layouts[] = {
    {SIX "t Transpose x; s constant int64 1 6; y Reshape t s", "[6] 1 4 2 5 3 6"},
    {SIX "t Transpose x; a constant int64 1 1; y Unsqueeze t a", "[3, 1, 2] 1 4 2 5 3 6"},
    {SIX "m constant int64 1 -1; e constant int64 1 -9; s constant int64 1 -2; y Slice x m e m s", "[2, 2] 3 1 6 4"},
    {SIX "s constant int64 2 1,2; a,b Split x s axis=1", "[2, 2] 2 3 5 6"},
    {SIX "i constant int64 scalar -2; y Gather x i axis=1", "[2] 2 5"},
    {SIX "e input float 2x0; t Transpose x; u Transpose t; y Concat e u x axis=1", "[2, 6] 1 2 3 1 2 3 4 5 6 4 5 6"},
    {"x input float 2x1 1,2; s input int64 2 1,3; y Expand x s", "[2, 3] 1 1 1 2 2 2"},
    {"x input bool 4 1,0,1,1; n NonZero x; s Shape n; y ConstantOfShape s", "[1, 3] 0 0 0"},
    {"x input float 1x2x2 1,2,3,4; n Neg x; m constant int64 1 -1; e constant int64 1 9999999999; a constant int64 1 "
     "1; "
     "y Slice n m e a",
     "[1, 1, 2] -3 -4"},
};

START_TEST(views_give_the_operators_results)
{
    Script script = script_build(arena, layouts[_i].script, DTYPE_FLOAT32);
    ck_assert_str_eq(outcome(open_on_cpu(script.model), script_run(&script)), layouts[_i].outcome);
}
END_TEST

START_TEST(wrong_inputs_are_named_and_the_session_goes_on)
{
    Script script = script_build(arena, "x input int32 2 1,2; y Neg x", DTYPE_FLOAT32);
    Session *session = open_on_cpu(script.model);
    NamedTensor good = script.inputs.items[0], wide = {"x", {DTYPE_INT64, 1, {2}, (int64_t[]){7, INT64_C(1) << 31}}};
    ck_assert_str_eq(outcome(session, (Run){0}), "input 'x' is missing");
    ck_assert_str_eq(outcome(session, (Run){(NamedTensor[]){good, good}, 2}), "input 'x' is given twice");
    ck_assert_str_eq(outcome(session, (Run){&(NamedTensor){"z", good.tensor}, 1}),
                     "the model has no input named 'z'; its inputs are x");
    ck_assert_str_eq(outcome(session, (Run){&(NamedTensor){"x", {DTYPE_FLOAT32, 1, {2}, good.tensor.data}}, 1}),
                     "input 'x' has the type float32, but the model takes int32");
    ck_assert_str_eq(outcome(session, (Run){&(NamedTensor){"x", {DTYPE_INT32, 2, {2, 1}, good.tensor.data}}, 1}),
                     "input 'x' has the shape [2, 1], but the model takes [2]");
    ck_assert_str_eq(outcome(session, (Run){&wide, 1}),
                     "input 'x' holds 2147483648, which does not fit the model's int32");
    ((int64_t *)wide.tensor.data)[1] = -8;
    ck_assert_str_eq(outcome(session, (Run){&wide, 1}), "[2] -7 8");
}
END_TEST

START_TEST(an_initializer_that_is_an_input_can_be_overridden)
{
    Script script = script_build(arena, "x input float 2 1,2; y Neg x", DTYPE_FLOAT32);
    graph_set_default(script.model->graph->inputs.items[0].value,
                      tensor_create(arena, DTYPE_FLOAT32, INTS(2), (float[]){5, 6}));
    Session *session = open_on_cpu(script.model);
    ck_assert_str_eq(outcome(session, script_run(&script)), "[2] -1 -2");
    ck_assert_str_eq(outcome(session, (Run){0}), "[2] -5 -6");
}
END_TEST

START_TEST(a_missing_operator_is_named)
{
    Script script = script_build(arena, "x input float 2; y ms.Unheard x", DTYPE_FLOAT32);
    Session *session;
    ck_assert_int_eq(session_open(script.model, &(SessionOptions){DEVICE_CPU}, &session, &err), UNSUPPORTED);
    ck_assert_str_eq(err.message, "the executor lacks the operator com.microsoft::Unheard (opset 1) of node 'y'");
}
END_TEST

START_TEST(a_guard_gives_its_rule_unless_it_is_for_another_engine)
{
    Script script =
        script_build(arena, "z constant int32 1 0; n input int64 1 2; guard Reshape z n; y Neg guard", DTYPE_FLOAT32);
    Properties *metadata = &script.model->graph->first->metadata;
    property_set(arena, metadata, "onnx_fuse.rule", "n must be 1");
    if (_i)
        property_set(arena, metadata, "onnx_fuse.only_for", "onnxruntime");
    ck_assert_str_eq(outcome(open_on_cpu(script.model), script_run(&script)),
                     _i ? "[1] 0" : "the inputs do not pass the check guard: n must be 1");
}
END_TEST

/* The scores are equal, so each query gives the mean of what it sees. The bias is no band, which shows if it is read.
 */
START_TEST(a_bias_that_is_said_to_be_a_window_becomes_one)
{
    static const struct {
        const char *note, *outcome;
    } cases[] = {
        {"1,2", "[1, 5, 1] 3 4.5 7.5 9 10.5"}, {"0,0", "[1, 5, 1] 0 3 6 9 12"}, {"1,x", "[1, 5, 1] 6 6 6 6 6"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const char *text =
            arena_printf(arena,
                         "q input float 1x5x1 0; v input float 1x5x1 0,3,6,9,12; b input float 1x1x5x5 0; "
                         "y ms.MultiHeadAttention q q v - - b num_heads=1 @" BIAS_IS_WINDOW_KEY "=%s",
                         cases[i].note);
        Script script = script_build(arena, text, DTYPE_FLOAT32);
        ck_assert_str_eq(outcome(open_on_cpu(script.model), script_run(&script)), cases[i].outcome);
    }
}
END_TEST

START_TEST(sizes_that_look_equal_still_broadcast)
{
    SmallModel small = small_model(17);
    Value *a = add_input(&small, DTYPE_FLOAT32, INTS(DYNAMIC)), *b = add_input(&small, DTYPE_FLOAT32, INTS(DYNAMIC));
    add_output(&small, BUILD(small.build, "Shape", BUILD(small.build, "Add", a, b)));
    small.graph->inputs.items[0].name = "a";
    small.graph->inputs.items[1].name = "b";
    float zeros[3] = {0};
    NamedTensor inputs[] = {{"a", {DTYPE_FLOAT32, 1, {1}, zeros}}, {"b", {DTYPE_FLOAT32, 1, {3}, zeros}}};
    ck_assert_str_eq(outcome(open_on_cpu(small.model), (Run){inputs, 2}), "[1] 3");
    small_model_destroy(&small);
}
END_TEST

/* Doubles x as often as it is told, but negates it in odd iterations, and gives each iteration's x. */
static void build_loop(SmallModel *small)
{
    Value *trips = add_input(small, DTYPE_INT64, 0, NULL), *x = add_input(small, DTYPE_FLOAT32, INTS(1));
    SmallModel body = small_subgraph(small), odd = small_subgraph(small), even = small_subgraph(small);
    Value *iteration = add_input(&body, DTYPE_INT64, 0, NULL), *condition = add_input(&body, DTYPE_BOOL, 0, NULL);
    Value *carried = add_input(&body, DTYPE_FLOAT32, INTS(1));
    add_output(&odd, BUILD(odd.build, "Neg", carried));
    add_output(&even, BUILD(even.build, "Add", carried, carried));
    Value *remainder = BUILD(body.build, "Mod", iteration, build_scalar(body.build, DTYPE_INT64, 2));
    Value *next = add_if(&body, build_cast(body.build, remainder, DTYPE_BOOL), odd.graph, even.graph);
    add_output(&body, condition);
    add_output(&body, next);
    add_output(&body, next);
    body.graph->outputs.items[2] = (Port){"x", DTYPE_FLOAT32, 1, {1}};

    Node *loop = build_begin(small->build, DOMAIN_ONNX, "Loop", VALUES(trips, NULL, x));
    Graph **graphs = arena_copy(small->arena, &body.graph, sizeof body.graph);
    node_set_attribute(loop, (Attribute){"body", ATTRIBUTE_GRAPH, .count = 1, .graphs = graphs});
    add_output(small, build_end(small->build, loop, 2));
    add_output(small, loop->outputs[1]);
    small->graph->inputs.items[0].name = "trips";
    small->graph->inputs.items[1].name = "x";
}

START_TEST(loops_carry_branch_and_stack)
{
    SmallModel small = small_model(17);
    build_loop(&small);
    Session *session = open_on_cpu(small.model);
    int64_t trips = 4;
    NamedTensor inputs[] = {{"trips", {DTYPE_INT64, .data = &trips}}, {"x", {DTYPE_FLOAT32, 1, {1}, &(float){3}}}};
    ck_assert_str_eq(outcome(session, (Run){inputs, 2}), "[4, 1] 6 -6 -12 12");
    trips = 0;
    ck_assert_str_eq(outcome(session, (Run){inputs, 2}), "[0, 1]");
    small_model_destroy(&small);
}
END_TEST

/* The first present grows in place, and the second, which is put before its past, has to be copied. */
START_TEST(a_cache_feeds_each_present_to_the_next_run)
{
    Script script = script_build(arena,
                                 _i ? "past input float 2x1; x input float 2x1 1,2; present Concat x past axis=1"
                                    : "past input float 2x1; x input float 2x1 1,2; present Concat past x axis=1",
                                 DTYPE_FLOAT32);
    Graph *graph = script.model->graph;
    graph->inputs.items[0].sizes[1] = DYNAMIC;
    graph_add_output(graph, (Port){"copy", .rank = RANK_UNKNOWN}, graph_output(graph, 0));
    Session *session = open_on_cpu(script.model);
    Cache *cache;
    ASSERT_RUNS(cache_open(session, &(CacheEntry){0, 0, 1, {2, 2}}, 1, &cache, &err), &err);
    Run run = {script.inputs.items + 1, 1, cache};
    ck_assert_str_eq(outcome(session, run), "[2, 1] 1 2");
    *(float *)run.inputs->tensor.data = 7;
    ck_assert_str_eq(outcome(session, run), _i ? "[2, 2] 7 1 2 2" : "[2, 2] 1 7 2 2");
    ck_assert_str_eq(outcome(session, run), "the cache is full: 'present' has 3 tokens, but room for 2");
    cache_truncate(cache, 0);
    ck_assert_str_eq(outcome(session, run), "[2, 1] 7 2");
}
END_TEST

START_TEST(kernel_lists_are_names_or_bits)
{
    unsigned bits;
    ASSERT_RUNS(sdpa_kernel_parse("flash,math", &bits, &err), &err);
    ck_assert_uint_eq(bits, 17);
    ASSERT_RUNS(sdpa_kernel_parse("10", &bits, &err), &err);
    ck_assert_uint_eq(bits, 10);
    ck_assert_int_eq(sdpa_kernel_parse("flash,", &bits, &err), BAD_USAGE);
    ck_assert_int_eq(sdpa_kernel_parse("fast", &bits, &err), BAD_USAGE);
    ck_assert_ptr_nonnull(strstr(err.message, "'fast': give a list of flash, efficient, cudnn and math"));
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, views_give_the_operators_results, 0, COUNT_OF(layouts));
    tcase_add_test(tests, wrong_inputs_are_named_and_the_session_goes_on);
    tcase_add_test(tests, an_initializer_that_is_an_input_can_be_overridden);
    tcase_add_test(tests, a_missing_operator_is_named);
    tcase_add_loop_test(tests, a_guard_gives_its_rule_unless_it_is_for_another_engine, 0, 2);
    tcase_add_test(tests, a_bias_that_is_said_to_be_a_window_becomes_one);
    tcase_add_test(tests, sizes_that_look_equal_still_broadcast);
    tcase_add_test(tests, loops_carry_branch_and_stack);
    tcase_add_loop_test(tests, a_cache_feeds_each_present_to_the_next_run, 0, 2);
    tcase_add_test(tests, kernel_lists_are_names_or_bits);
}
