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

static bool record(void *context, size_t prompt, int64_t token)
{
    Texts *texts = context;
    texts->tokens[prompt][texts->counts[prompt]++] = token;
    return --texts->wanted != 0;
}

static GenerateOptions greedy(const TokenList *first, size_t count)
{
    return (GenerateOptions){first, count, STEPS, .top_p = 1, .on_token = record};
}

static Texts generate(Demo *demo, GenerateOptions options, int wanted)
{
    Texts texts = {.wanted = wanted};
    GenerateResult result;
    options.context = &texts;
    ASSERT_DONE(*demo, generate_run(demo->session, &demo->roles, &options, demo->arena, &result, &demo->err));
    ck_assert_int_eq(result.tokens, texts.counts[0] + texts.counts[1] + texts.counts[2]);
    return texts;
}

START_TEST(a_batch_gives_each_prompt_the_tokens_it_gets_alone)
{
    Demo demo = demo_open("decoder", true);
    GenerateOptions options = greedy(prompts, PROMPTS);
    options.temperature = (float)_i;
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
    Demo demo = demo_open("decoder", true);
    GenerateOptions options = greedy((TokenList[]){prompts[0], prompts[0]}, 2);
    options.temperature = 1;
    Texts first = generate(&demo, options, 0);
    options.seed++;
    Texts second = generate(&demo, options, 0);
    ck_assert_mem_ne(first.tokens[0], first.tokens[1], sizeof first.tokens[0]);
    ck_assert_mem_ne(first.tokens[0], second.tokens[0], sizeof first.tokens[0]);
    arena_destroy(demo.arena);
}

START_TEST(a_stop_token_ends_its_own_row)
{
    Demo demo = demo_open("decoder", true);
    GenerateOptions options = greedy(prompts, PROMPTS);
    Texts whole = generate(&demo, options, 0);
    options.stop = (TokenList){&whole.tokens[0][2], 1};
    Texts stopped = generate(&demo, options, 0);
    for (int i = 0; i < PROMPTS; i++) {
        int count = 1;
        while (count < STEPS && whole.tokens[i][count - 1] != options.stop.tokens[0])
            count++;
        ck_assert_int_eq(stopped.counts[i], count);
        ck_assert_mem_eq(stopped.tokens[i], whole.tokens[i], count * sizeof(int64_t));
    }
    arena_destroy(demo.arena);
}

START_TEST(the_session_serves_on_after_a_cancel_or_a_bad_token)
{
    Demo demo = demo_open("decoder", true);
    Texts cancelled = generate(&demo, greedy(prompts, 1), 2);
    ck_assert_int_eq(cancelled.counts[0], 2);
    GenerateOptions bad = greedy(&(TokenList){(int64_t[]){_i ? -1 : 128}, 1}, 1);
    ck_assert_int_eq(generate_run(demo.session, &demo.roles, &bad, demo.arena, &(GenerateResult){0}, &demo.err),
                     BAD_INPUT);
    ck_assert_ptr_nonnull(strstr(demo.err.message, "outside the vocabulary of 128"));
    Texts whole = generate(&demo, greedy(prompts, 1), 0);
    ck_assert_mem_eq(cancelled.tokens[0], whole.tokens[0], 2 * sizeof(int64_t));
    arena_destroy(demo.arena);
}

START_TEST(a_model_without_a_cache_is_told_so)
{
    Demo demo = demo_open("encoder", true);
    GenerateOptions options = greedy(prompts, 1);
    ck_assert_int_eq(generate_run(demo.session, &demo.roles, &options, demo.arena, &(GenerateResult){0}, &demo.err),
                     BAD_MODEL);
    ck_assert_ptr_nonnull(strstr(demo.err.message, "no cache"));
    arena_destroy(demo.arena);
}

enum { LONG_TEXT = 1000, SETTLED = 50 };

typedef struct {
    int tokens;
    size_t settled, peak;
} HeapWatch;

static bool watch_heap(void *context, size_t prompt, int64_t token)
{
    HeapWatch *watch = context;
    struct mallinfo2 heap = mallinfo2();
    size_t bytes = heap.uordblks + heap.hblkhd;
    watch->peak = bytes > watch->peak ? bytes : watch->peak;
    if (++watch->tokens == SETTLED)
        watch->settled = watch->peak;
    (void)prompt, (void)token;
    return true;
}

START_TEST(a_long_text_keeps_memory_flat)
{
    enum { ROOM_FOR_MASKS = 64 << 10 };
    Demo demo = demo_open("decoder", true);
    HeapWatch watch = {0};
    GenerateOptions options = {prompts, 1, LONG_TEXT, .top_p = 1, .on_token = watch_heap, .context = &watch};
    ASSERT_DONE(demo, generate_run(demo.session, &demo.roles, &options, demo.arena, &(GenerateResult){0}, &demo.err));
    ck_assert_int_eq(watch.tokens, LONG_TEXT);
    ck_assert_uint_le(watch.peak - watch.settled, ROOM_FOR_MASKS);
    arena_destroy(demo.arena);
}

void add_tests(TCase *tests)
{
    tcase_add_test(tests, a_long_text_keeps_memory_flat);
    tcase_add_loop_test(tests, a_batch_gives_each_prompt_the_tokens_it_gets_alone, 0, 2);
    tcase_add_test(tests, seeds_and_repeated_prompts_draw_differently);
    tcase_add_test(tests, a_stop_token_ends_its_own_row);
    tcase_add_loop_test(tests, the_session_serves_on_after_a_cancel_or_a_bad_token, 0, 2);
    tcase_add_test(tests, a_model_without_a_cache_is_told_so);
}
