/* The GPU against the CPU, on the cases that the unit tests plan without a GPU. */

#include "kernels/attention/arguments.h"
#include "tests/unit/runtime/cases.h"
#include "tests/unit/runtime/judge.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const char suite_name[] = "GPU operators";

/* The first five are issued launch by launch and the sixth is replayed. A warm-up tunes for the last. */
enum { RUNS = 7 };

static const DType types[] = {DTYPE_FLOAT32, DTYPE_FLOAT16, DTYPE_BFLOAT16};

static Arena *arena;
static Error err;

static void open_arena(void)
{
    arena = arena_create();
}

static void close_arena(void)
{
    arena_destroy(arena);
}

static Session *open_on(DeviceKind device, const Script *script)
{
    Session *session;
    ASSERT_RUNS(session_open(script->model, &(SessionOptions){device, .threads = 1}, &session, &err), &err);
    return session;
}

static void check_runs(const Judge *judge, const char *text, DType floats, AttentionKernel kernel)
{
    Script script = script_build(arena, text, floats);
    Session *session;
    SessionOptions options = {DEVICE_CUDA, .threads = 1, .sdpa_kernel = kernel};
    ASSERT_RUNS(session_open(script.model, &options, &session, &err), &err);
    Run run = script_run(&script);
    const void **checked = NEW_ARRAY(arena, const void *, judge->exact.output_count);
    for (int repeat = 0; repeat < RUNS; repeat++) {
        RunResult actual;
        if (repeat == RUNS - 1)
            ASSERT_RUNS(session_warm_up(session, &run, &err), &err);
        ASSERT_RUNS(session_run(session, &run, &actual, &err), &err);
        for (size_t i = 0; i < actual.output_count; i++) {
            const Tensor *output = &actual.outputs[i].tensor;
            if (checked[i] && memcmp(checked[i], output->data, tensor_bytes(output)) == 0)
                continue;
            double share = judge_output(judge, i, output);
            ck_assert_msg(share <= 1, "in %s with kernels %d, output %zu errs by %.3g times its bound: %s",
                          dtype_name(floats), kernel, i, share, text);
            checked[i] = arena_copy(arena, output->data, tensor_bytes(output));
        }
    }
    session_close(session);
}

START_TEST(gives_the_result_of_the_cpu)
{
    static const AttentionKernel kernels[] = {ATTENTION_FLASH, ATTENTION_EFFICIENT, ATTENTION_CUDNN, ATTENTION_MATH};
    const OperatorCase *test = &operator_cases[_i];
    for (size_t type = 0; type < COUNT_OF(types); type++) {
        Judge judge = judge_open(arena, test->script, types[type]);
        for (size_t i = 0; i < (strstr(test->launches, "attention") ? COUNT_OF(kernels) : 1); i++)
            check_runs(&judge, test->script, types[type], kernels[i]);
    }
}
END_TEST

enum { ROWS = 6, SEEN = 1100 };

/* Each row has another of the rules. */
static void sample(Session *session, const Script *script, size_t turn, ChosenToken *chosen)
{
    static const TokenRule kinds[] = {
        {0, 0, 1}, {0.7F, 0, 1}, {1, 40, 1}, {0.2F, 0, 0.9F}, {0.5F, 1500, 0.5F}, {1, 1, 1e-6F}, {2, 2000, 0.99F},
    };
    static const float draws[ROWS] = {0, 0.13F, 0.37F, 0.58F, 0.81F, 0.97F};
    static int64_t seen[SEEN];
    for (int i = 0; i < SEEN; i++)
        seen[i] = i * i % (2 * SEEN);
    TokenRule rules[ROWS];
    for (size_t row = 0; row < ROWS; row++) {
        rules[row] = kinds[(turn + row) % COUNT_OF(kinds)];
        rules[row].draw = draws[row];
        rules[row].is_scored = true;
        rules[row].penalty = 2;
        rules[row].seen = seen;
        rules[row].seen_count = turn % 2 ? SEEN : 0;
    }
    Run run = script_run(script);
    run.sampling = &(Sampling){0, rules, ROWS};
    ASSERT_RUNS(session_run(session, &run, &(RunResult){0}, &err), &err);
    ASSERT_RUNS(session_take_tokens(session, chosen, &err), &err);
}

START_TEST(samples_the_tokens_of_the_cpu)
{
    enum { TURNS = 14 };
    static const char *const scripts[] = {"x input float 6x2x2051; y Neg x", "x input float 6x1x5; y Neg x",
                                          "x input float 6x1x40001; y Neg x", "x input float 6x1x2051; y Sqrt x"};
    for (size_t i = 0; i < COUNT_OF(scripts); i++) {
        Script on_cpu = script_build(arena, scripts[i], DTYPE_FLOAT32);
        Script on_gpu = script_build(arena, scripts[i], types[_i]);
        Session *cpu = open_on(DEVICE_CPU, &on_cpu), *gpu = open_on(DEVICE_CUDA, &on_gpu);
        for (size_t turn = 0; turn < TURNS; turn++) {
            ChosenToken expected[ROWS], actual[ROWS];
            sample(cpu, &on_cpu, turn, expected);
            sample(gpu, &on_gpu, turn, actual);
            for (int row = 0; row < ROWS; row++)
                ck_assert_msg(actual[row].token == expected[row].token &&
                                  (actual[row].score == expected[row].score ||
                                   fabsf(actual[row].score - expected[row].score) < 1e-4F),
                              "script %zu, turn %zu, row %d: %d at %g, not %d at %g", i, turn, row,
                              (int)actual[row].token, actual[row].score, (int)expected[row].token, expected[row].score);
        }
    }
}
END_TEST

START_TEST(reports_a_bad_index_on_the_device_and_goes_on)
{
    Script script = script_build(arena, "w constant float 11x8; i input int64 2 3,4; y Gather w i", DTYPE_FLOAT16);
    Session *session = open_on(DEVICE_CUDA, &script);
    NamedTensor *indices = script.inputs.items;
    indices->on_device = true;
    int64_t values[] = {3, 11};
    ASSERT_RUNS(session_allocate(session, sizeof values, &indices->tensor.data, &err), &err);
    Run run = script_run(&script);

    ASSERT_RUNS(session_copy(session, indices->tensor.data, values, sizeof values, &err), &err);
    ck_assert_int_eq(session_run(session, &run, &(RunResult){0}, &err), BAD_INPUT);
    ck_assert_ptr_nonnull(strstr(err.message, "index 11 is out of range"));
    values[1] = -1;
    ASSERT_RUNS(session_copy(session, indices->tensor.data, values, sizeof values, &err), &err);
    ASSERT_RUNS(session_run(session, &run, &(RunResult){0}, &err), &err);
}
END_TEST

START_TEST(reports_what_a_kernel_finds_wrong)
{
    static const struct {
        const char *script, *message;
    } cases[] = {
        {"x input float 3x4; i input int64 3x1 0,4; y GatherElements x i axis=1", "index 4 is out of range"},
        {"a input int64 200x1 1; b input int64 200 1,0; c Div a b", "integer division by zero"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Script script = script_build(arena, cases[i].script, DTYPE_FLOAT16);
        Run run = script_run(&script);
        ck_assert_int_eq(session_run(open_on(DEVICE_CUDA, &script), &run, &(RunResult){0}, &err), BAD_INPUT);
        ck_assert_ptr_nonnull(strstr(err.message, cases[i].message));
    }
}
END_TEST

START_TEST(reports_a_lack_of_memory_and_goes_on)
{
    Script script = script_build(arena, "x input float 1x8; s input int64 2 1,8; e Expand x s; y Neg e", DTYPE_FLOAT16);
    Session *session = open_on(DEVICE_CUDA, &script);
    int64_t *rows = script.inputs.items[1].tensor.data;
    Run run = script_run(&script);
    *rows = INT64_C(1) << 37;
    ck_assert_int_eq(session_run(session, &run, &(RunResult){0}, &err), OUT_OF_MEMORY);
    ck_assert_ptr_nonnull(strstr(err.message, "out of GPU memory"));
    *rows = 2;
    ASSERT_RUNS(session_run(session, &run, &(RunResult){0}, &err), &err);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, open_arena, close_arena);
    /* OPERATOR_PART=I/N runs the Ith of N parts of the cases, counting from 0. */
    char *slash = getenv("OPERATOR_PART");
    const long part = slash ? strtol(slash, &slash, 0) : 0, parts = slash && *slash ? strtol(slash + 1, NULL, 0) : 1;
    for (int index = (int)part; index < operator_case_count && parts > 0; index += (int)parts)
        tcase_add_loop_test(tests, gives_the_result_of_the_cpu, index, index + 1);
    tcase_add_loop_test(tests, samples_the_tokens_of_the_cpu, 0, COUNT_OF(types));
    tcase_add_test(tests, reports_a_bad_index_on_the_device_and_goes_on);
    tcase_add_test(tests, reports_what_a_kernel_finds_wrong);
    tcase_add_test(tests, reports_a_lack_of_memory_and_goes_on);
}
