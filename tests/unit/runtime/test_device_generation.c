#include "optimizer/optimizer.h"
#include "proto/model_file.h"
#include "runtime/generation/engine.h"
#include "tests/unit/runtime/recorder.h"

#include <string.h>

const char suite_name[] = "generation on a device";

enum { STEPS = 6, POSITIONS = 256 };

static int count_launches(const Recorder *recorder, const char *kernel)
{
    int count = 0;
    for (const char *next = recorded_kernels(recorder); (next = strstr(next, kernel)); next++)
        count++;
    return count;
}

/* Without a penalty, a step waits only for the tokens of the one before. */
START_TEST(prompts_share_a_run_whose_tokens_are_chosen_on_the_device)
{
    bool in_rectangles = _i % 2, has_penalty = _i / 2;
    Arena *arena = arena_create();
    Error err;
    Model *model;
    ASSERT_RUNS(model_load(arena, "models/demo/decoder.onnx", &model, &err), &err);
    ASSERT_RUNS(optimize(model, &(FuseOptions){.max_positions = POSITIONS}, &(Report){0}, &(bool){0}, &err), &err);
    Recorder recorder = {0};
    SessionOptions options = {0};
    Decoder decoder;
    decoder_read_on_opening(arena, (PortRoles){0}, &decoder, &options);
    Engine *engine = NULL;
    EngineParts parts = {{recorder_open(&recorder, model, options), &decoder},
                         .schedule = in_rectangles ? SCHEDULE_RECTANGLES : SCHEDULE_BEST};
    ASSERT_RUNS(engine_open(arena, &parts, &engine, &err), &err);
    RequestOptions request = {STEPS, .top_p = 1, .repetition_penalty = has_penalty ? 2 : 1, .log_probabilities = true};
    for (size_t length = 1; length <= 3; length++)
        ASSERT_RUNS(engine_add(engine, (TokenList){(int64_t[]){5, 6, 7}, length}, &request, 0, &(uint64_t){0}, &err),
                    &err);
    for (int step = 0; step < STEPS; step++) {
        size_t count;
        recorder.waits = 0;
        const Event *events = engine_step(engine, &count);
        ck_assert_uint_eq(count, 3);
        ck_assert_msg(!events->err, "%s", events->err ? events->err->message : "");
        ck_assert(step == 0 || (in_rectangles && (has_penalty || step == STEPS - 1)) || recorder.waits == 1);
        ck_assert(in_rectangles ||
                  count_launches(&recorder, "sample") == step + 1 + (!has_penalty && step < STEPS - 1));
    }
    ck_assert_int_eq(count_launches(&recorder, "sample"), !in_rectangles ? STEPS : has_penalty ? 0 : STEPS - 1);
    const AttentionArgs *last = &RECORDED(&recorder, attention)->args;
    ck_assert(last->batch == 3 && last->queries == 1 && !last->cache.pages == in_rectangles);
    ck_assert_int_eq(engine_state(engine).tokens_held, 0);
    ck_assert_str_eq(recorder.notes, "");
    engine_close(engine);
    arena_destroy(arena);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, prompts_share_a_run_whose_tokens_are_chosen_on_the_device, 0, 4);
}
