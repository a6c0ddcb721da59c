#include "ops/attention/call.h"
#include "runtime/generation/engine.h"
#include "runtime/generation/pages.h"
#include "runtime/inputs/random.h"
#include "tests/unit/generation/demo.h"

const char suite_name[] = "requests";

enum {
    REQUESTS = 20,
    MOST_NEW = 24,
    LONGEST_PROMPT = 2 * PAGE_TOKENS + 8,
    VOCABULARY = 128,
    SCHEDULES = SCHEDULE_RECTANGLES,
    SMALL_CACHE = 4 * PAGE_TOKENS
};

typedef struct {
    int64_t prompt[LONGEST_PROMPT], answer[MOST_NEW];
    size_t length;
    int64_t answered;
    RequestOptions options;
    bool is_cancelled;
} Case;

static Engine *open_engine(Demo *demo, int64_t cache_tokens, Schedule schedule)
{
    Engine *engine = NULL;
    EngineParts parts = {{demo->session, demo->decoder}, .cache_tokens = cache_tokens, .schedule = schedule};
    ASSERT_DONE(*demo, engine_open(demo->arena, &parts, &engine, &demo->err));
    return engine;
}

/* Many begin alike, and end near a page's end. */
static Case draw_case(Random *random)
{
    static const size_t shared[] = {0, PAGE_TOKENS - 12, PAGE_TOKENS, 2 * PAGE_TOKENS - 12};
    Case drawn = {.options = {1 + random_below(random, MOST_NEW), .top_p = 1}};
    size_t common = shared[random_below(random, COUNT_OF(shared))];
    drawn.length = common + 1 + (size_t)random_below(random, 8);
    for (size_t i = 0; i < drawn.length; i++)
        drawn.prompt[i] = i < common ? (int64_t)(i * i % VOCABULARY) : random_below(random, VOCABULARY);
    drawn.options.temperature = (float)random_below(random, 2);
    drawn.options.repetition_penalty = random_below(random, 8) ? 1 : 2;
    static const int64_t stops[] = {3, 17, 40, 77, 90, 111};
    drawn.options.stop = (TokenList){stops, random_below(random, 2) ? COUNT_OF(stops) : 0};
    return drawn;
}

static void add(Demo *demo, Engine *engine, const Case *added)
{
    uint64_t id;
    ASSERT_DONE(*demo,
                engine_add(engine, (TokenList){added->prompt, added->length}, &added->options, 0, &id, &demo->err));
}

/* False once no request is open. */
static bool step(Engine *engine, Case *cases)
{
    size_t count;
    const Event *events = engine_step(engine, &count);
    for (size_t i = 0; i < count; i++) {
        Case *own = &cases[events[i].request - 1];
        ck_assert_msg(!events[i].err, "%s", events[i].err ? events[i].err->message : "");
        ck_assert(!own->is_cancelled && own->answered < own->options.max_tokens);
        own->answer[own->answered++] = events[i].token;
    }
    EngineState state = engine_state(engine);
    ck_assert_int_le(state.tokens_held + state.tokens_kept, state.token_limit);
    return state.waiting + state.running > 0;
}

static void compare_with_lone_run(Demo *demo, const Case *together)
{
    Case alone = *together;
    alone.answered = alone.is_cancelled = false;
    Engine *engine = open_engine(demo, 0, SCHEDULE_LANES);
    add(demo, engine, &alone);
    while (step(engine, &alone))
        continue;
    engine_close(engine);
    ck_assert(together->is_cancelled || together->answered == alone.answered);
    ck_assert_mem_eq(together->answer, alone.answer, (size_t)together->answered * sizeof *alone.answer);
}

START_TEST(requests_come_and_go_under_a_small_cache)
{
    bool is_fused = _i < 3 * SCHEDULES;
    Schedule schedule = is_fused ? SCHEDULE_LANES + _i % SCHEDULES : _i % 2 ? SCHEDULE_RECTANGLES : SCHEDULE_BEST;
    Demo demo = demo_open("decoder", is_fused);
    Engine *engine = open_engine(&demo, SMALL_CACHE, schedule);
    Random random = random_open((uint64_t)_i, 0);
    Case *cases = NEW_ARRAY(demo.arena, Case, REQUESTS);
    for (int64_t added = 0; step(engine, cases) || added < REQUESTS;) {
        for (; added < REQUESTS && random_below(&random, 3) == 0; added++) {
            cases[added] = draw_case(&random);
            add(&demo, engine, &cases[added]);
        }
        int64_t victim = random_below(&random, 2 * REQUESTS);
        if (victim < added && random_below(&random, 4) == 0)
            cases[victim].is_cancelled |= engine_cancel(engine, (uint64_t)victim + 1);
    }
    while (step(engine, cases))
        continue;
    ck_assert_int_eq(engine_state(engine).tokens_held, 0);
    ck_assert_int_eq(engine_state(engine).tokens_reused > 0, is_fused && schedule != SCHEDULE_RECTANGLES);
    engine_close(engine);
    for (int i = 0; i < REQUESTS; i++)
        compare_with_lone_run(&demo, &cases[i]);
    arena_destroy(demo.arena);
}

START_TEST(closing_ends_open_requests)
{
    Demo demo = demo_open("decoder", true);
    Engine *engine = open_engine(&demo, 0, _i);
    Case open = {{1, 2, 3}, .length = 3, .options = {MOST_NEW, .top_p = 1}};
    add(&demo, engine, &open);
    ck_assert(step(engine, &open) && step(engine, &open));
    engine_close(engine);
    open.is_cancelled = true;
    compare_with_lone_run(&demo, &open);
    arena_destroy(demo.arena);
}

START_TEST(a_text_that_outgrows_the_cache_keeps_its_tokens)
{
    Demo demo = demo_open("decoder", true);
    Engine *engine = open_engine(&demo, PAGE_TOKENS, _i);
    Case grows = {.length = PAGE_TOKENS - 3, .options = {MOST_NEW, .top_p = 1}};
    add(&demo, engine, &grows);
    for (int i = 0; i < 4; i++)
        step(engine, &grows);
    size_t count;
    const Event *last = engine_step(engine, &count);
    ck_assert(grows.answered == 4 && count == 1 && last->err && strstr(last->err->message, "can never fit"));
    engine_close(engine);
    arena_destroy(demo.arena);
}

/* The rotary table ends within the first request's answer. */
START_TEST(a_request_that_fails_takes_no_other_with_it)
{
    enum { POSITIONS = 40, BEFORE_THE_END = 3, CASES = 4 };
    Demo demo = demo_open_fused("decoder", POSITIONS);
    Engine *engine = open_engine(&demo, 0, _i);
    Case cases[CASES];
    for (size_t i = 0; i < CASES; i++) {
        cases[i] =
            (Case){{(int64_t)i}, .length = i == 1 ? POSITIONS - BEFORE_THE_END : 2, .options = {MOST_NEW, .top_p = 1}};
        add(&demo, engine, &cases[i]);
    }
    int failures = 0;
    while (engine_state(engine).running + engine_state(engine).waiting > 0) {
        size_t count;
        for (const Event *event = engine_step(engine, &count); count-- > 0; event++) {
            Case *own = &cases[event->request - 1];
            failures += event->err != NULL;
            if (!event->err)
                own->answer[own->answered++] = event->token;
        }
    }
    engine_close(engine);
    ck_assert(failures == 1 && cases[1].answered == BEFORE_THE_END + 1);
    for (size_t i = 0; i < CASES; i++)
        if (i != 1)
            compare_with_lone_run(&demo, &cases[i]);
    arena_destroy(demo.arena);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_request_that_fails_takes_no_other_with_it, SCHEDULE_LANES, SCHEDULE_RECTANGLES);
    tcase_add_loop_test(tests, requests_come_and_go_under_a_small_cache, 0, 3 * SCHEDULES + 2);
    tcase_add_loop_test(tests, closing_ends_open_requests, SCHEDULE_LANES, SCHEDULES + 1);
    tcase_add_loop_test(tests, a_text_that_outgrows_the_cache_keeps_its_tokens, SCHEDULE_LANES, SCHEDULES + 1);
}
