#include "runtime/benchmark/bench.h"
#include "tests/unit/generation/demo.h"

#include <string.h>

const char suite_name[] = "bench";

static const int64_t lengths[] = {3, 9, 1};

static const struct {
    const char *model;
    BenchOptions options;
    double fewest_tokens, most_tokens;
} workloads[] = {
    {"encoder", {.batch = 3, .lengths = lengths, .runs = 1}, 13, 13},
    {"encoder", {.batch = 2, .shortest = 1, .longest = 20, .runs = 2}, 21, 40},
    {"encoder", {.batch = 2, .shortest = 4, .longest = 8, .stream = true, .runs = 8}, 9, 15},
    {"decoder", {.batch = 2, .context = 20, .runs = 30}, 2, 2},
    {"decoder", {.longest = 7, .runs = 3}, 7, 7},
};

START_TEST(it_counts_the_real_tokens_of_the_runs_asked_for)
{
    Demo demo = demo_open(workloads[_i].model, true);
    BenchResult result;
    ASSERT_DONE(demo, bench_run(demo.session, &demo.roles, &workloads[_i].options, demo.arena, &result, &demo.err));
    ck_assert_int_eq(result.runs, workloads[_i].options.runs);
    ck_assert_double_ge(result.tokens, workloads[_i].fewest_tokens);
    ck_assert_double_le(result.tokens, workloads[_i].most_tokens);
    ck_assert_double_le(result.least_seconds, result.median_seconds);
    arena_destroy(demo.arena);
}

static const struct {
    BenchOptions options;
    const char *message;
} refusals[] = {
    {{.context = 5}, "no cache"},
    {{.shortest = 9, .longest = 4}, "9 to 4 tokens"},
    {{.longest = 513}, "on made-up rows of 513 tokens"},
    {{.batch = -1}, "batch cannot be -1"},
    {{.batch = 3, .lengths = lengths, .stream = true}, "takes a range"},
};

START_TEST(it_names_what_it_cannot_run)
{
    Demo demo = demo_open("encoder", true);
    BenchResult result;
    ck_assert_int_ne(bench_run(demo.session, &demo.roles, &refusals[_i].options, demo.arena, &result, &demo.err), OK);
    ck_assert_msg(strstr(demo.err.message, refusals[_i].message), "%s", demo.err.message);
    arena_destroy(demo.arena);
}

START_TEST(the_default_length_shrinks_to_what_the_model_takes)
{
    enum { POSITIONS = 40 };
    Demo demo = demo_open_fused("decoder", POSITIONS);
    BenchResult result;
    ASSERT_DONE(demo, bench_run(demo.session, &demo.roles, &(BenchOptions){.runs = 1}, demo.arena, &result, &demo.err));
    ck_assert_int_eq(result.longest, 32);
    arena_destroy(demo.arena);
}

void add_tests(TCase *tests)
{
    tcase_add_test(tests, the_default_length_shrinks_to_what_the_model_takes);
    tcase_add_loop_test(tests, it_counts_the_real_tokens_of_the_runs_asked_for, 0, COUNT_OF(workloads));
    tcase_add_loop_test(tests, it_names_what_it_cannot_run, 0, COUNT_OF(refusals));
}
