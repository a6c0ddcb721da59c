/* The comparison that judges the GPU's results can fail, in every case and type. */

#include "ops/attention/attention.h"
#include "ops/op.h"
#include "tests/unit/runtime/cases.h"
#include "tests/unit/runtime/judge.h"

#include <math.h>
#include <string.h>

const char suite_name[] = "judge";

static const DType types[] = {DTYPE_FLOAT32, DTYPE_FLOAT16, DTYPE_BFLOAT16};

static Arena *arena;

static void set_up(void)
{
    arena = arena_create();
}

static void tear_down(void)
{
    arena_destroy(arena);
}

/* NULL if that changes nothing. */
static const Tensor *scaled(const Tensor *tensor, double factor)
{
    Tensor *result = tensor_create(arena, tensor->dtype, tensor->rank, tensor->dims, NULL);
    for (int64_t i = 0, count = tensor_count(tensor); i < count; i++)
        store_double(tensor->dtype, result->data, i, factor * tensor_double(tensor, i));
    return memcmp(result->data, tensor->data, tensor_bytes(tensor)) == 0 ? NULL : result;
}

START_TEST(damaged_results_are_rejected)
{
    const char *text = operator_cases[_i].script;
    for (size_t type = 0; type < COUNT_OF(types); type++) {
        Judge judge = judge_open(arena, text, types[type]);
        const double factors[] = {0, types[type] == DTYPE_BFLOAT16 ? 0.92 : 0.99, NAN};
        for (size_t output = 0; output < judge.plain.output_count; output++) {
            const Tensor *plain = &judge.plain.outputs[output].tensor;
            ck_assert_msg(judge_output(&judge, output, plain) <= 1, "%s fails: %s", dtype_name(types[type]), text);
            for (size_t i = 0; i < (dtype_is_float(plain->dtype) ? COUNT_OF(factors) : 1); i++) {
                const Tensor *damaged = scaled(plain, factors[i]);
                ck_assert_msg(!damaged || judge_output(&judge, output, damaged) > 1, "%s times %g passes: %s",
                              dtype_name(types[type]), factors[i], text);
            }
        }
    }
}
END_TEST

static const Tensor *tensor_of(const Script *script, const Value *value)
{
    for (size_t i = 0; value && i < script->inputs.count; i++)
        if (script->model->graph->inputs.items[i].value == value)
            return &script->inputs.items[i].tensor;
    return value ? value->initializer : NULL;
}

/* The GPU is held to the CPU's kernel, so this ties both to the reference. */
START_TEST(the_attention_of_the_cpu_is_that_of_the_reference)
{
    const char *text = operator_cases[_i].script;
    for (size_t type = 0; type < COUNT_OF(types); type++) {
        Script script = script_build(arena, text, types[type]);
        Node *node = script.model->graph->first;
        if (!node_is_attention(node) || node->next || node->metadata.count ||
            node_attribute(node, "sliding_window_cache"))
            return;
        const Tensor **in = NEW_ARRAY(arena, const Tensor *, node->input_count);
        for (int i = 0; i < node->input_count; i++)
            in[i] = tensor_of(&script, node->inputs[i]);
        Tensor *out = NEW_ARRAY(arena, Tensor, node->output_count);
        Error err;
        ASSERT_RUNS(node_infer(node, &err), &err);
        ASSERT_RUNS(node_evaluate(node, in, out, arena, &err), &err);
        Judge judge = judge_open(arena, text, types[type]);
        ck_assert_msg(judge_output(&judge, 0, out) <= 1, "%s differs: %s", dtype_name(types[type]), text);
    }
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, damaged_results_are_rejected, 0, operator_case_count);
    tcase_add_loop_test(tests, the_attention_of_the_cpu_is_that_of_the_reference, 0, operator_case_count);
}
