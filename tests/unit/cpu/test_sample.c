#include "runtime/cpu/cpu.h"
#include "tests/unit/suite.h"

#include <math.h>

const char suite_name[] = "cpu sampling";

enum { VOCABULARY = 6, DRAWS = 2000 };

static const float probabilities[VOCABULARY] = {0.1F, 0.4F, 0, 0.2F, 0.2F, 0.1F};

static const struct {
    TokenRule rule;
    float shares[VOCABULARY]; /* up to a factor */
} cases[] = {
    {{.temperature = 0}, {0, 1}},
    {{.temperature = 1, .top_p = 1}, {1, 4, 0, 2, 2, 1}},
    {{.temperature = 0.5F, .top_p = 1}, {1, 16, 0, 4, 4, 1}},
    {{.temperature = 1, .top_k = 1, .top_p = 1}, {0, 1}},
    {{.temperature = 1, .top_k = 2, .top_p = 1}, {0, 4, 0, 2, 2}}, /* a tie stays */
    {{.temperature = 1, .top_p = 0.3F}, {0, 1}},
    {{.temperature = 1, .top_p = 0.45F}, {0, 4, 0, 2, 2}},
    {{.temperature = 1, .top_k = 3, .top_p = 0.45F}, {0, 1}}, /* top-p counts within the top k */
    {{.temperature = 1e-30F, .top_p = 1}, {0, 1}},
};

START_TEST(even_draws_give_each_token_its_share)
{
    Arena *arena = arena_create();
    Backend backend;
    Error err;
    ck_assert_int_eq(cpu_backend_open(arena, 1, NULL, &backend, &err), OK);
    float row[VOCABULARY], total = 0;
    int64_t chosen[2 * DRAWS];
    TokenRule *rules = NEW_ARRAY(arena, TokenRule, DRAWS);
    int counts[VOCABULARY] = {0};
    for (int id = 0; id < VOCABULARY; id++) {
        row[id] = logf(probabilities[id]);
        total += cases[_i].shares[id];
    }
    for (int i = 0; i < DRAWS; i++) {
        rules[i] = cases[_i].rule;
        rules[i].draw = (float)i / DRAWS;
    }
    View logits = {DTYPE_FLOAT32, 2, {DRAWS, VOCABULARY}, {0, 1}, .buffer = &(Buffer){.host = row}};
    View tokens = {DTYPE_INT64, 2, {DRAWS, 1}, {1, 1}, .buffer = &(Buffer){.host = chosen}};
    ck_assert_int_eq(backend.sample(backend.state, &logits, rules, &tokens, &err), OK);
    for (int i = 0; i < DRAWS; i++)
        counts[chosen[i]]++;
    for (int id = 0; id < VOCABULARY; id++)
        ck_assert_float_eq_tol(counts[id], DRAWS * cases[_i].shares[id] / total, cases[_i].shares[id] ? 2 : 0.5);
    arena_destroy(arena);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, even_draws_give_each_token_its_share, 0, COUNT_OF(cases));
}
