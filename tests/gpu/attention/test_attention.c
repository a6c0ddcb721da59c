/* Every attention kernel against the float64 reference.
 *
 * CK_RUN_CASE=NAME runs one kernel's tests. ATTENTION_CASES=N sets how many cases each family draws, and
 * ATTENTION_SEED=N the first one's seed, which together replay a failure. */
#include "tests/gpu/attention/problem.h"
#include "tests/gpu/attention/reference.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_CASES = 100, SLOW_SHARE = 8, MAX_REPORTS = 8, POISON = 0xff, TIMEOUT_SECONDS = 600 };
enum { SM_80 = 80, ANY_SM = 1000 };

typedef struct {
    const char *name;
    AttentionKernel kernel;
    int capability;
    Family family;
} Subject;

/* mk/attention.mk lists these names too. */
static const Subject subjects[] = {
    {"math", ATTENTION_MATH, ANY_SM, FAMILY_PREFILL},
    {"math", ATTENTION_MATH, ANY_SM, FAMILY_DECODE},
    {"math", ATTENTION_MATH, ANY_SM, FAMILY_ODD},
    {"efficient", ATTENTION_EFFICIENT, ANY_SM, FAMILY_PREFILL},
    {"efficient", ATTENTION_EFFICIENT, ANY_SM, FAMILY_DECODE},
    {"efficient", ATTENTION_EFFICIENT, ANY_SM, FAMILY_ODD},
    {"flash", ATTENTION_FLASH, ANY_SM, FAMILY_PLAIN},
    {"flash", ATTENTION_FLASH, ANY_SM, FAMILY_PREFILL},
    {"flash", ATTENTION_FLASH, ANY_SM, FAMILY_BANDED},
    {"flash-crowded", ATTENTION_FLASH, ANY_SM, FAMILY_CROWDED},
    {"flash-decode", ATTENTION_FLASH, ANY_SM, FAMILY_DECODE},
    {"flash-sm80", ATTENTION_FLASH, SM_80, FAMILY_PREFILL},
    {"flash-sm80-crowded", ATTENTION_FLASH, SM_80, FAMILY_CROWDED},
    {"flash-sm80-decode", ATTENTION_FLASH, SM_80, FAMILY_DECODE},
    {"blocks", ATTENTION_FLASH, ANY_SM, FAMILY_BLOCKED},
    {"blocks", ATTENTION_FLASH, SM_80, FAMILY_BLOCKED},
    {"blocks", ATTENTION_EFFICIENT, ANY_SM, FAMILY_BLOCKED},
    {"cudnn", ATTENTION_CUDNN, ANY_SM, FAMILY_PLAIN},
};

static int setting(const char *name, int otherwise)
{
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 0) : otherwise;
}

static void report(int seed, const Case *test)
{
    char text[512];
    describe_case(test, text, sizeof text);
    printf("  with ATTENTION_SEED=%d: %s\n", seed, text);
    fflush(stdout);
}

static bool finishes_right(Problem *problem, int seed, cudaStream_t stream)
{
    const cudaError_t error = cudaStreamSynchronize(stream);
    const bool right = error == cudaSuccess && problem_check(problem);
    if (!right)
        report(seed, &problem->test);
    CHECK_CUDA(error);
    return right;
}

/* What an earlier launch left in shared memory must not change even the rounding. */
static bool repeats_exactly(const Problem *problem, int seed, cudaGraphExec_t replay, cudaStream_t stream)
{
    const Buffer *output = &problem->buffers[OUTPUT];
    double *before = buffer_download(output);
    CHECK_CUDA(cudaGraphLaunch(replay, stream));
    CHECK_CUDA(cudaStreamSynchronize(stream));
    double *after = buffer_download(output);
    const bool same = memcmp((const char *)before, (const char *)after, output->count * sizeof *before) == 0;
    free(before);
    free(after);
    if (!same) {
        puts("a second run gives other bits");
        report(seed, &problem->test);
    }
    return same;
}

/* Runs the call as it is, then as a captured graph: on the same data, and on other lengths and values. */
static bool run_case(AttentionContext *context, AttentionKernel kernel, Problem *problem, int seed, Random *random,
                     cudaStream_t stream)
{
    AttentionArgs *args = &problem->device;
    const size_t workspace_bytes = attention_workspace_size(context, kernel, args);
    if (workspace_bytes > 0) {
        CHECK_CUDA(cudaMalloc(&args->workspace, workspace_bytes));
        CHECK_CUDA(cudaMemset(args->workspace, POISON, workspace_bytes));
    }
    problem_fill(problem, random);
    CHECK_CUDA(attention_run(context, kernel, args, stream));
    bool right = finishes_right(problem, seed, stream);

    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CHECK_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK_CUDA(attention_run(context, kernel, args, stream));
    CHECK_CUDA(cudaStreamEndCapture(stream, &graph));
    CHECK_CUDA(cudaGraphInstantiate(&replay, graph, 0));
    right = repeats_exactly(problem, seed, replay, stream) && right;
    problem_fill(problem, random);
    CHECK_CUDA(cudaGraphLaunch(replay, stream));
    right = finishes_right(problem, seed, stream) && right;
    CHECK_CUDA(cudaGraphExecDestroy(replay));
    CHECK_CUDA(cudaGraphDestroy(graph));
    CHECK_CUDA(cudaFree(args->workspace));
    return right;
}

static Random seeded(int seed)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    return (Random){(seed + 1) * golden_ratio};
}

START_TEST(matches_the_reference)
{
    const Subject *subject = &subjects[_i];
    const int first = setting("ATTENTION_SEED", 0), wanted = setting("ATTENTION_CASES", DEFAULT_CASES);
    const bool is_cudnn = subject->kernel == ATTENTION_CUDNN;
    const int cases = subject->family == FAMILY_CROWDED || is_cudnn ? 1 + wanted / SLOW_SHARE : wanted;
    const bool with_float32 = subject->kernel == ATTENTION_MATH || subject->kernel == ATTENTION_EFFICIENT;
    AttentionContext *context;
    cudaStream_t stream;
    int failures = 0, declined = 0;
    CHECK_CUDA(attention_open(&context));
    CHECK_CUDA(cudaStreamCreate(&stream));
    attention_limit_capability(context, subject->capability);
    for (int seed = first; seed < first + cases && failures < MAX_REPORTS; seed++) {
        Random random = seeded(seed);
        Case test = draw_case(&random, subject->family, with_float32);
        test.clears_slots = is_cudnn;
        Problem *problem = problem_create(&test);
        const char *reason = attention_why_unsuited(context, subject->kernel, &problem->device);
        ck_assert_msg(!reason || is_cudnn, "seed %d does not suit: %s", seed, reason);
        declined += reason != NULL;
        if (reason)
            printf("cudnn declines seed %d: %s\n", seed, reason);
        else
            failures += !run_case(context, subject->kernel, problem, seed, &random, stream);
        problem_free(problem);
    }
    CHECK_CUDA(cudaStreamDestroy(stream));
    attention_close(context);
    ck_assert_int_eq(failures, 0);
    ck_assert_int_le(declined, cases / 2);
}

/* Rotates the queries of a case in place, or into its output. */
static bool rotates_alone(Case *test, Random *random, bool in_place)
{
    test->packed = test->cached = test->paged = test->has_past = false;
    test->layout = random_between(random, LAYOUT_TOKENS_FIRST, LAYOUT_HEADS_FIRST);
    test->shape.value_size = test->shape.head_size;
    test->shape.scale = (float)test->spread;
    Problem *problem = problem_create(test);
    const AttentionArgs *host = &problem->host, *device = &problem->device;
    const RotaryArgs args = {host->type,
                             host->batch,
                             host->queries,
                             host->heads,
                             host->head_size,
                             device->query,
                             in_place ? device->query : device->output,
                             device->rotary};
    problem_fill(problem, random);
    CHECK_CUDA(rotary_run(&args, NULL));
    reference_prepare(host);
    for (int row = 0; !in_place && row < host->batch; row++)
        for (int head = 0; head < host->heads; head++)
            for (int token = 0; token < host->queries; token++)
                memcpy(head_at(&host->output, row, token, head), head_at(&host->query, row, token, head),
                       host->head_size * sizeof(double));
    const bool right = problem_check_buffer(problem, in_place ? QUERY : OUTPUT);
    problem_free(problem);
    return right;
}

START_TEST(rotary_matches_the_reference)
{
    const int first = setting("ATTENTION_SEED", 0), cases = setting("ATTENTION_CASES", DEFAULT_CASES);
    for (int seed = first; seed < first + cases; seed++) {
        Random random = seeded(seed);
        Case test = draw_case(&random, random_chance(&random, 2) ? FAMILY_ODD : FAMILY_PREFILL, true);
        if (test.shape.rotary.pairs > 0 && !rotates_alone(&test, &random, random_chance(&random, 2))) {
            report(seed, &test);
            ck_abort_msg("rotary differs from the reference");
        }
    }
}

START_TEST(chooses_the_fastest_kernel_that_suits)
{
    const unsigned all = ATTENTION_FLASH | ATTENTION_EFFICIENT | ATTENTION_MATH;
    AttentionArgs args = {.type = ATTENTION_FLOAT16,
                          .batch = 1,
                          .heads = 4,
                          .kv_heads = 2,
                          .head_size = 64,
                          .value_size = 64,
                          .queries = 200,
                          .keys = 200};
    AttentionContext *context;
    CHECK_CUDA(attention_open(&context));
    ck_assert_int_eq(attention_choose(context, all, &args), ATTENTION_FLASH);
    ck_assert_int_eq(attention_choose(context, ATTENTION_EFFICIENT, &args), ATTENTION_EFFICIENT);
    args.type = ATTENTION_FLOAT32;
    ck_assert_int_eq(attention_choose(context, all, &args), ATTENTION_EFFICIENT);
    ck_assert_int_eq(attention_choose(context, ATTENTION_FLASH, &args), ATTENTION_MATH);
    ck_assert_str_eq(attention_why_unsuited(context, ATTENTION_FLASH, &args), "it needs fp16 or bf16");
    ck_assert_int_eq(attention_run(context, ATTENTION_FLASH, &args, NULL), cudaErrorInvalidValue);
    args.head_size = MAX_TEST_CHANNELS;
    ck_assert_int_eq(attention_choose(context, all, &args), ATTENTION_MATH);
    args.kv_heads = 3;
    ck_assert_str_eq(attention_why_unsuited(context, ATTENTION_MATH, &args),
                     "the query heads are not a multiple of the key heads");
    attention_close(context);
}

static bool has_cudnn(void)
{
#if __has_include(<cudnn.h>)
    if (dlopen("libcudnn.so.9", RTLD_LAZY))
        return true;
#endif
    puts("cuDNN is not installed, so its kernel is not tested");
    return false;
}

static TCase *add_case(Suite *suite, const char *name)
{
    TCase *tests = tcase_create(name);
    tcase_set_timeout(tests, TIMEOUT_SECONDS);
    suite_add_tcase(suite, tests);
    return tests;
}

int main(void)
{
    Suite *suite = suite_create("attention kernels");
    for (int i = 0; i < (int)(sizeof subjects / sizeof subjects[0]); i++)
        if (subjects[i].kernel != ATTENTION_CUDNN || has_cudnn())
            tcase_add_loop_test(add_case(suite, subjects[i].name), matches_the_reference, i, i + 1);
    tcase_add_test(add_case(suite, "rotary"), rotary_matches_the_reference);
    tcase_add_test(add_case(suite, "choice"), chooses_the_fastest_kernel_that_suits);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
