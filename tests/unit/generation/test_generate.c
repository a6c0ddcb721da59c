#include "runtime/generation/generate.h"
#include "tests/unit/generation/demo.h"

#include <malloc.h>
#include <string.h>

const char suite_name[] = "generate";

enum { PROMPTS = 3, STEPS = 12 };

static const int64_t ids[] = {5, 17, 99, 3, 42, 8, 61};
static const TokenList prompts[PROMPTS] = {{ids, 7}, {ids + 2, 1}, {ids + 3, 4}};

typedef struct {
    int64_t tokens[PROMPTS][STEPS];
    int counts[PROMPTS];
    int wanted; /* tokens in all before it cancels; 0 for no limit */
} Texts;

static bool record(void *context, size_t prompt, const Event *event)
{
    Texts *texts = context;
    texts->tokens[prompt][texts->counts[prompt]++] = event->token;
    return --texts->wanted != 0;
}

static GenerateOptions greedy(const TokenList *first, size_t count)
{
    return (GenerateOptions){first, count, {STEPS, .top_p = 1}, record};
}

/* Each test runs with every schedule. */
enum { SCHEDULES = SCHEDULE_RECTANGLES };
static Schedule schedule;

static Status run(Demo *demo, const GenerateOptions *options, GenerateResult *result)
{
    Engine *engine;
    TRY(engine_open(demo->arena, &(EngineParts){{demo->session, demo->decoder}, .schedule = schedule}, &engine,
                    &demo->err));
    Status status = generate_run(engine, options, demo->arena, result, &demo->err);
    ck_assert_int_eq(engine_state(engine).tokens_held, 0);
    engine_close(engine);
    return status;
}

static Demo open_decoder(int variant)
{
    schedule = SCHEDULE_LANES + variant % SCHEDULES;
    return demo_open("decoder", true);
}

static Texts generate(Demo *demo, GenerateOptions options, int wanted)
{
    Texts texts = {.wanted = wanted};
    GenerateResult result;
    options.context = &texts;
    ASSERT_DONE(*demo, run(demo, &options, &result));
    ck_assert_int_eq(result.tokens, texts.counts[0] + texts.counts[1] + texts.counts[2]);
    return texts;
}

START_TEST(a_batch_gives_each_prompt_the_tokens_it_gets_alone)
{
    Demo demo = open_decoder(_i);
    GenerateOptions options = greedy(prompts, PROMPTS);
    options.request.temperature = _i < SCHEDULES ? 0 : 1;
    Texts together = generate(&demo, options, 0);
    for (int i = 0; i < PROMPTS; i++) {
        options.prompts = &prompts[i];
        options.prompt_count = 1;
        Texts alone = generate(&demo, options, 0);
        ck_assert_int_eq(alone.counts[0], STEPS);
        ck_assert_mem_eq(together.tokens[i], alone.tokens[0], sizeof alone.tokens[0]);
    }
    arena_destroy(demo.arena);
}

START_TEST(seeds_and_repeated_prompts_draw_differently)
{
    Demo demo = open_decoder(_i);
    GenerateOptions options = greedy((TokenList[]){prompts[0], prompts[0]}, 2);
    options.request.temperature = 1;
    Texts first = generate(&demo, options, 0);
    options.request.seed++;
    Texts second = generate(&demo, options, 0);
    ck_assert_mem_ne(first.tokens[0], first.tokens[1], sizeof first.tokens[0]);
    ck_assert_mem_ne(first.tokens[0], second.tokens[0], sizeof first.tokens[0]);
    arena_destroy(demo.arena);
}

START_TEST(a_stop_token_ends_its_own_row)
{
    Demo demo = open_decoder(_i);
    GenerateOptions options = greedy(prompts, PROMPTS);
    Texts whole = generate(&demo, options, 0);
    options.request.stop = (TokenList){&whole.tokens[0][2], 1};
    Texts stopped = generate(&demo, options, 0);
    for (int i = 0; i < PROMPTS; i++) {
        int count = 1;
        while (count < STEPS && whole.tokens[i][count - 1] != options.request.stop.tokens[0])
            count++;
        ck_assert_int_eq(stopped.counts[i], count);
        ck_assert_mem_eq(stopped.tokens[i], whole.tokens[i], count * sizeof(int64_t));
    }
    arena_destroy(demo.arena);
}

START_TEST(the_session_serves_on_after_a_cancel_or_a_bad_token)
{
    Demo demo = open_decoder(_i);
    Texts cancelled = generate(&demo, greedy(prompts, 1), 2);
    ck_assert_int_eq(cancelled.counts[0], 2);
    GenerateOptions bad = greedy(&(TokenList){(int64_t[]){_i < SCHEDULES ? -1 : 128}, 1}, 1);
    ck_assert_int_eq(run(&demo, &bad, &(GenerateResult){0}), BAD_INPUT);
    ck_assert_ptr_nonnull(strstr(demo.err.message, "outside the vocabulary of 128"));
    Texts whole = generate(&demo, greedy(prompts, 1), 0);
    ck_assert_mem_eq(cancelled.tokens[0], whole.tokens[0], 2 * sizeof(int64_t));
    arena_destroy(demo.arena);
}

START_TEST(a_model_without_a_cache_is_told_so)
{
    Demo demo = demo_open("encoder", true);
    GenerateOptions options = greedy(prompts, 1);
    ck_assert_int_eq(run(&demo, &options, &(GenerateResult){0}), BAD_MODEL);
    ck_assert_ptr_nonnull(strstr(demo.err.message, "no cache"));
    arena_destroy(demo.arena);
}

enum { LONG_TEXT = 1000, SETTLED = 50 };

typedef struct {
    int tokens;
    size_t settled, peak;
} HeapWatch;

static bool watch_heap(void *context, size_t prompt, const Event *event)
{
    HeapWatch *watch = context;
    struct mallinfo2 heap = mallinfo2();
    size_t bytes = heap.uordblks + heap.hblkhd;
    watch->peak = bytes > watch->peak ? bytes : watch->peak;
    if (++watch->tokens == SETTLED)
        watch->settled = watch->peak;
    (void)prompt, (void)event;
    return true;
}

START_TEST(a_long_text_takes_no_memory_but_its_cache)
{
    enum { ROOM_FOR_MASKS = 96 << 10, TOKEN_BYTES = 1024 };
    Demo demo = open_decoder(_i);
    HeapWatch watch = {0};
    GenerateOptions options = {prompts, 1, {LONG_TEXT, .top_p = 1}, watch_heap, &watch};
    ASSERT_DONE(demo, run(&demo, &options, &(GenerateResult){0}));
    ck_assert_int_eq(watch.tokens, LONG_TEXT);
    ck_assert_uint_le(watch.peak - watch.settled,
                      ROOM_FOR_MASKS + (schedule == SCHEDULE_RECTANGLES ? 0 : LONG_TEXT * TOKEN_BYTES));
    arena_destroy(demo.arena);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_long_text_takes_no_memory_but_its_cache, 0, SCHEDULES);
    tcase_add_loop_test(tests, a_batch_gives_each_prompt_the_tokens_it_gets_alone, 0, 2 * SCHEDULES);
    tcase_add_loop_test(tests, seeds_and_repeated_prompts_draw_differently, 0, SCHEDULES);
    tcase_add_loop_test(tests, a_stop_token_ends_its_own_row, 0, SCHEDULES);
    tcase_add_loop_test(tests, the_session_serves_on_after_a_cancel_or_a_bad_token, 0, 2 * SCHEDULES);
    tcase_add_test(tests, a_model_without_a_cache_is_told_so);
}
