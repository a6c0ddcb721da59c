/* What a GPU session asks of its device, seen through one that only records. */

#include "ops/attention/attention.h"
#include "optimizer/optimizer.h"
#include "proto/model_file.h"
#include "runtime/inputs/made_up.h"
#include "runtime/session_state.h"
#include "tests/unit/runtime/cases.h"
#include "tests/unit/runtime/recorder.h"

#include <stdlib.h>
#include <string.h>

const char suite_name[] = "launches";

enum { POSITIONS = 512, CAPACITY = 200 };

static Arena *arena;
static Recorder recorder;
static Error err;
static Roles roles;

static void set_up(void)
{
    arena = arena_create();
    recorder = (Recorder){0};
}

static void tear_down(void)
{
    arena_destroy(arena);
}

static Session *open_demo(const char *name, SessionOptions options)
{
    Model *model;
    ASSERT_RUNS(model_load(arena, arena_printf(arena, "models/demo/%s.onnx", name), &model, &err), &err);
    FuseOptions fusing = {.dtype = DTYPE_FLOAT16, .max_positions = POSITIONS};
    ASSERT_RUNS(optimize(model, &fusing, &(Report){0}, &(bool){0}, &err), &err);
    roles = roles_find(arena, model->graph);
    return recorder_open(&recorder, model, options);
}

static Run run_of(Batch batch, Cache *cache)
{
    Feed feed;
    batch.has_session_cache = cache;
    ASSERT_RUNS(make_up_inputs(&roles, &batch, arena, &feed, &err), &err);
    return (Run){feed.items, feed.count, cache, .leave_on_device = true};
}

static void record(Session *session, Run run)
{
    ASSERT_RUNS(recorder_run(&recorder, session, run, &err), &err);
}

/* After the first run, which uploads the weights, and the second, which joins the pool's blocks. */
static void record_steady(Session *session, Run run)
{
    for (int i = 0; i < 3; i++)
        record(session, run);
}

static Cache *open_cache(Session *session, int64_t rows)
{
    Cache *cache;
    ASSERT_RUNS(open_cache_for(session, &roles, rows, CAPACITY, arena_create_child(arena), &cache, &err), &err);
    return cache;
}

static void assert_replays(Session *session, Run run)
{
    const Launch *earlier = recorder.launches.items;
    size_t count = recorder.launches.count;
    record(session, run);
    ck_assert_uint_eq(recorder.launches.count, count);
    for (size_t i = 0; i < count; i++)
        ck_assert_msg(memcmp((const char *)&earlier[i], (const char *)&recorder.launches.items[i], sizeof *earlier) ==
                          0,
                      "launch %zu, of %s, differs", i, earlier[i].op_type);
    ck_assert_int_eq(recorder.allocations, 0);
    ck_assert_int_eq(recorder.waits, 0);
    ck_assert_int_eq(recorder.uploads, 1);
    ck_assert_int_eq(recorder.submissions, 1);
}

START_TEST(each_case_gets_its_kernels)
{
    const OperatorCase *test = &operator_cases[_i / 2];
    recorder.is_hopper = _i % 2;
    const char *expected = recorder.is_hopper && test->on_hopper ? test->on_hopper : test->launches;
    Script script = script_build(arena, test->script, DTYPE_FLOAT16);
    record_steady(recorder_open(&recorder, script.model, (SessionOptions){0}), script_run(&script));
    ck_assert_msg(strcmp(recorded_kernels(&recorder), expected) == 0, "%s, not %s: %s", recorded_kernels(&recorder),
                  expected, test->script);
    ck_assert_str_eq(recorder.notes, "");
}
END_TEST

START_TEST(a_norm_fetches_the_weights_of_short_products_after_it)
{
    const char *text =
        arena_printf(arena,
                     "x input float %dx64; s constant float 64; a constant float 64x96; b constant float 96x32; "
                     "n LayerNormalization x s; p MatMul n a; r Relu p; y MatMul r b",
                     _i ? 200 : 40);
    Script script = script_build(arena, text, DTYPE_FLOAT16);
    record_steady(recorder_open(&recorder, script.model, (SessionOptions){0}), script_run(&script));
    ck_assert_str_eq(recorded_kernels(&recorder), "norm product product");
    const Ahead *ahead = RECORDED(&recorder, norm)->ahead;
    ck_assert_int_eq(ahead[0].bytes, _i ? 0 : 64 * 96 * 2);
    ck_assert_int_eq(ahead[1].bytes, _i ? 0 : 96 * 32 * 2);
    ck_assert_ptr_eq(ahead[1].data, _i ? NULL : RECORDED(&recorder, product)->right.data);
}
END_TEST

START_TEST(a_decode_step_is_five_launches_a_layer_and_replays_as_the_cache_grows)
{
    Session *session = open_demo("decoder", (SessionOptions){0});
    Cache *cache = open_cache(session, 2);
    int64_t past = 20;
    record(session, run_of((Batch){2, past}, cache));
    for (int step = 0; step < 3; step++)
        record(session, run_of((Batch){2, 1, past++}, cache));
    ck_assert_str_eq(recorded_kernels(&recorder), "gather matvec attention matvec matvec matvec "
                                                  "matvec attention matvec matvec matvec matvec map");
    while (past < CAPACITY)
        assert_replays(session, run_of((Batch){2, 1, past++}, cache));

    ck_assert_int_eq(recorder_run(&recorder, session, run_of((Batch){2, 1, past}, cache), &err), BAD_INPUT);
    ck_assert_ptr_nonnull(strstr(err.message, "the cache is full"));
}
END_TEST

START_TEST(padding_reaches_the_kernel_as_key_ranges)
{
    Session *session = open_demo("decoder", (SessionOptions){0});
    Cache *cache = open_cache(session, 2);
    record(session, run_of((Batch){2, 8, .padding = (int64_t[]){0, 4}, .pads_left = true}, cache));
    record(session, run_of((Batch){2, 1, 8, .padding = (int64_t[]){0, 4}, .pads_left = true}, cache));
    const AttentionArgs *args = &RECORDED(&recorder, attention)->args;
    ck_assert_ptr_null(args->bias.data);
    ck_assert_mem_eq(args->key_ranges, ((int32_t[]){0, 9, 4, 9}), 4 * sizeof(int32_t));
}
END_TEST

#define LEFT_PADDED(term, past, queries)                                                                               \
    "q input float 1x1x" queries "x8; p input float 1x1x" past "x8; m input float 4 " term ",0,0,0; "                  \
    "y,k,v Attention q q q m p p is_causal=1"

START_TEST(a_range_replaces_a_finite_term_only_if_no_result_that_counts_changes)
{
    static const struct {
        const char *script;
        bool is_range;
    } cases[] = {
        {LEFT_PADDED("-10000", "0", "4"), false},
        {LEFT_PADDED("lowest", "0", "4"), false},
        {LEFT_PADDED("-inf", "0", "4"), true},
        {LEFT_PADDED("-10000", "1", "3"), true},
        {LEFT_PADDED("-10000", "0", "4") " @" PADDED_QUERIES_KEY "=" PADDED_QUERIES_UNSPECIFIED, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Script script = script_build(arena_create_child(arena), cases[i].script, DTYPE_FLOAT16);
        Session *session = recorder_open(&recorder, script.model, (SessionOptions){0});
        record(session, script_run(&script));
        const AttentionArgs *args = &RECORDED(&recorder, attention)->args;
        ck_assert_msg(!args->bias.data == cases[i].is_range && !args->key_ranges != cases[i].is_range, "%s",
                      cases[i].script);
        session_close(session);
    }
}
END_TEST

START_TEST(a_mask_with_a_gap_is_a_bias_that_is_not_expanded)
{
    Session *session = open_demo("decoder", (SessionOptions){0});
    Run run = run_of((Batch){2, 9}, open_cache(session, 2));
    Feed feed = {(NamedTensor *)run.inputs, run.input_count};
    ((int64_t *)feed_find(&feed, roles_first(&roles, ROLE_MASK))->data)[3] = 0;
    record(session, run);
    const ScoreTensor *bias = &RECORDED(&recorder, attention)->args.bias;
    ck_assert_ptr_nonnull(bias->data);
    ck_assert_int_eq(bias->query_stride, 0);
    ck_assert_int_eq(bias->batch_stride, 9);
}
END_TEST

START_TEST(a_prefill_for_its_last_position_projects_one_row)
{
    Session *session = open_demo("decoder", (SessionOptions){0});
    Run run = run_of((Batch){1, 32}, open_cache(session, 1));
    run.last_position_only = true;
    record(session, run);
    cache_truncate(run.cache, 0);
    record(session, run);
    ck_assert_ptr_nonnull(strstr(recorded_kernels(&recorder), "attention matvec matvec matvec matvec"));
    ck_assert_int_eq(RECORDED(&recorder, matvec)->rows, 1);
}
END_TEST

START_TEST(an_encoder_replays_while_its_token_count_changes)
{
    Session *session = open_demo("encoder", (SessionOptions){0});
    record_steady(session, run_of((Batch){3, 40, .padding = (int64_t[]){0, 10, 20}}, NULL));
    ck_assert_int_eq(RECORDED(&recorder, norm)->rows, 96);
    ck_assert_str_eq(recorder.launches.items[0].kernel.name, "norm");
    assert_replays(session,
                   run_of((Batch){3, 40, .padding = (int64_t[]){25, 0, 2}, .pads_left = true, .seed = 1}, NULL));
}
END_TEST

START_TEST(an_idle_device_starts_before_a_long_run_is_planned)
{
    const char *text = "x input float 4x8; w constant float 8x8";
    for (int i = 0; i < 40; i++)
        text = arena_printf(arena, "%s; x MatMul x w", text);
    Script script = script_build(arena, text, DTYPE_FLOAT16);
    Run run = script_run(&script);
    run.leave_on_device = _i;
    record_steady(recorder_open(&recorder, script.model, (SessionOptions){0}), run);
    ck_assert_int_eq(recorder.submissions, run.leave_on_device ? 1 : 2);
}
END_TEST

START_TEST(host_work_waits_until_it_is_needed)
{
    Script script = script_build(
        arena, "x input float 4; w constant float 4; i input int64 4 1; n Neg i; a Mul x w; b Hardmax a; y Gather b n",
        DTYPE_FLOAT32);
    Session *session = recorder_open(&recorder, script.model, (SessionOptions){0});
    ck_assert_str_eq(session->program->steps.items[2].node->op_type, "Neg");
}
END_TEST

START_TEST(a_token_outside_the_vocabulary_is_refused_before_any_launch)
{
    Session *session = open_demo(_i ? "decoder" : "encoder", (SessionOptions){0});
    Run run = run_of((Batch){1, 4}, NULL);
    record_steady(session, run);
    Feed feed = {(NamedTensor *)run.inputs, run.input_count};
    int64_t *ids = feed_find(&feed, roles_first(&roles, ROLE_TOKENS))->data;
    ids[2] = 1000000;
    ck_assert_int_eq(recorder_run(&recorder, session, run, &err), BAD_INPUT);
    ck_assert_ptr_nonnull(strstr(err.message, "index 1000000 is out of range"));
    ck_assert_uint_eq(recorder.launches.count, 0);
    ids[2] = 1;
    record(session, run);
}
END_TEST

START_TEST(a_lack_of_memory_leaves_the_session_usable)
{
    Session *session = open_demo("encoder", (SessionOptions){0});
    recorder.memory_limit = 1 << 20;
    ck_assert_int_eq(recorder_run(&recorder, session, run_of((Batch){64, 256}, NULL), &err), OUT_OF_MEMORY);
    ck_assert_ptr_nonnull(strstr(err.message, "out of GPU memory"));
    record(session, run_of((Batch){1, 8}, NULL));
}
END_TEST

START_TEST(memory_is_capped_and_given_back)
{
    Session *session = open_demo("encoder", (SessionOptions){.gpu_mebibytes = 24});
    record(session, run_of((Batch){1, 8}, NULL));
    size_t busy = session_device_bytes(session);
    session_trim(session);
    ck_assert_uint_lt(session_device_bytes(session), busy / 4);
    ck_assert_int_eq(recorder_run(&recorder, session, run_of((Batch){4096, 64}, NULL), &err), OUT_OF_MEMORY);
    ck_assert_ptr_nonnull(strstr(err.message, "of the 24 MiB that gpu_memory allows"));
    record(session, run_of((Batch){1, 8}, NULL));
    ck_assert_uint_le(session_device_bytes(session), 24 << 20);
}
END_TEST

START_TEST(only_a_warm_up_tunes_and_it_leaves_the_cache_as_it_was)
{
    Session *session = open_demo("decoder", (SessionOptions){0});
    Cache *cache = open_cache(session, 1);
    Run run = run_of((Batch){1, CAPACITY}, cache);
    ASSERT_RUNS(session_warm_up(session, &run, &err), &err);
    int slow = recorder.slow_submissions;
    ck_assert_int_ge(slow, 2);
    record(session, run);
    ck_assert_int_eq(recorder.slow_submissions, slow);
    ck_assert_int_eq(recorder.allocations, 0);
}
END_TEST

START_TEST(a_large_float32_product_gets_advice_or_tf32)
{
    Script script =
        script_build(arena, "x input float 1024x512 1; w constant float 512x512 1; y MatMul x w", DTYPE_FLOAT32);
    record(recorder_open(&recorder, script.model, (SessionOptions){.tf32 = _i}), script_run(&script));
    ck_assert_int_eq(RECORDED(&recorder, product)->tf32, _i);
    ck_assert_int_eq(strstr(recorder.notes, "--dtype fp16") == NULL, _i);
}
END_TEST

START_TEST(an_operator_without_a_kernel_runs_on_the_cpu_and_says_so_once)
{
    Script script =
        script_build(arena, "x input float 4x4; w constant float 4; a Mul x w; b Hardmax a; c Add b w", DTYPE_FLOAT32);
    record_steady(recorder_open(&recorder, script.model, (SessionOptions){0}), script_run(&script));
    ck_assert_int_eq(recorder.submissions, 2);
    ck_assert_str_eq(recorder.notes,
                     "the CUDA back end lacks Hardmax on float32, so that runs on the CPU while the GPU waits\n");
}
END_TEST

START_TEST(large_work_on_the_host_is_warned_of)
{
    Script script = script_build(arena, "x input int32 1100x1000 0; y NonZero x", DTYPE_FLOAT32);
    record(recorder_open(&recorder, script.model, (SessionOptions){0}), script_run(&script));
    ck_assert_ptr_nonnull(strstr(recorder.notes, "NonZero on int32, so that runs on the CPU"));
}
END_TEST

START_TEST(every_elementwise_operator_and_reduction_has_a_kernel)
{
    Script script = script_build(arena, "x input float 2; y Neg x", DTYPE_FLOAT32);
    const Backend *device = &recorder_open(&recorder, script.model, (SessionOptions){0})->planner.device;
    for (size_t i = 0; op_at(i); i++) {
        Node *node = node_create(script.model->graph, NULL, op_at(i)->domain, op_at(i)->name, "");
        node->op = op_at(i);
        if (node->op->traits & (OP_ELEMENTWISE | OP_REDUCES))
            ck_assert_msg(device->find_kernel(device->state, node), "%s has none", node->op_type);
    }
}
END_TEST

/* Relative positions, their buckets and a table of biases, as T5 and DeBERTa have them. */
START_TEST(a_large_index_is_made_and_used_on_the_device)
{
    Script script = script_build(arena,
                                 "a input int64 200x1 3; b input int64 200 1; x input float 6x200x8; d Sub a b; "
                                 "s Sign d; k constant int64 scalar 2; h Div d k; i Add s h; "
                                 "n constant int64 3 6,200,200; e Expand i n; y GatherElements x e axis=2",
                                 DTYPE_FLOAT16);
    record_steady(recorder_open(&recorder, script.model, (SessionOptions){0}), script_run(&script));
    ck_assert_str_eq(recorded_kernels(&recorder), "map map map map index");
    ck_assert_int_eq(recorder.submissions, 1);
    ck_assert_int_eq(RECORDED(&recorder, index)->program->repeats, 6);
}
END_TEST

START_TEST(what_is_computed_from_a_broadcast_mask_is_still_padding)
{
    Script script = script_build(arena,
                                 "q input float 2x200x8; m input bool 2x1x1x200 1; s constant int64 4 2,1,200,200; "
                                 "e Expand m s; zero constant float scalar 0; low constant float scalar lowest; "
                                 "b Where e zero low; y ms.MultiHeadAttention q q q - - b num_heads=1",
                                 DTYPE_FLOAT16);
    ((bool *)script.inputs.items[1].tensor.data)[399] = false;
    record_steady(recorder_open(&recorder, script.model, (SessionOptions){0}), script_run(&script));
    ck_assert_str_eq(recorded_kernels(&recorder), "attention");
    ck_assert_mem_eq(RECORDED(&recorder, attention)->args.key_ranges, ((int32_t[]){0, 200, 0, 199}),
                     4 * sizeof(int32_t));
}
END_TEST

START_TEST(a_second_session_reads_the_weights_of_the_first)
{
    Session *first = open_demo("encoder", (SessionOptions){0});
    const Run run = run_of((Batch){2, 16}, NULL);
    record_steady(first, run);
    const char *kernels = recorded_kernels(&recorder);
    Recorder other = {0};
    Arena *own = arena_create();
    ASSERT_RUNS(recorder_run(&other, recorder_share(&other, own, first), run, &err), &err);
    ck_assert_str_eq(recorded_kernels(&other), kernels);
    ck_assert_ptr_eq(RECORDED(&other, product)->right.data, RECORDED(&recorder, product)->right.data);
    arena_destroy(own);
}
END_TEST

START_TEST(a_mask_on_the_device_is_fetched_and_becomes_ranges)
{
    Script script = script_build(
        arena,
        "q input float 2x8x16; m input int64 2x8 1; a constant int64 2 1,2; u Unsqueeze m a; "
        "c Cast u to=10; s constant int64 4 2,1,8,8; b Expand c s; y ms.MultiHeadAttention q q q - - b num_heads=2",
        DTYPE_FLOAT16);
    script.inputs.items[1].on_device = true;
    record_steady(recorder_open(&recorder, script.model, (SessionOptions){0}), script_run(&script));
    ck_assert_str_eq(recorded_kernels(&recorder), "attention");
    ck_assert_ptr_null(RECORDED(&recorder, attention)->args.bias.data);
}
END_TEST

static Status find_output(void *context, size_t index, Tensor *output, Error *error)
{
    (void)index, (void)error;
    output->data = context;
    return OK;
}

START_TEST(an_output_is_written_where_the_caller_wants_it)
{
    alignas(DEVICE_ALIGNMENT) static char memory[DEVICE_ALIGNMENT + 64 * 64 * 2];
    Script script = script_build(arena, "x input float 64x64; w constant float 64x64; y MatMul x w", DTYPE_FLOAT16);
    Run run = script_run(&script);
    run.leave_on_device = true;
    run.find_output = find_output;
    run.context = memory + 2 * _i;
    RunResult result;
    ASSERT_RUNS(session_run(recorder_open(&recorder, script.model, (SessionOptions){0}), &run, &result, &err), &err);
    const bool is_aligned = _i == 0;
    ck_assert((result.outputs->tensor.data == run.context) == is_aligned);
    ck_assert_ptr_eq(RECORDED(&recorder, product)->output, result.outputs->tensor.data);
}
END_TEST

START_TEST(a_shared_bias_is_put_in_order_once_for_all_layers)
{
    Script script =
        script_build(arena,
                     "q input float 3x16x16; t input float 1x16x16x2; u Transpose t perm=0,3,1,2; "
                     "s constant int64 4 3,2,16,16; b Expand u s; p ms.MultiHeadAttention q q q - - b num_heads=2; "
                     "y ms.MultiHeadAttention p p p - - b num_heads=2",
                     DTYPE_FLOAT16);
    record_steady(recorder_open(&recorder, script.model, (SessionOptions){0}), script_run(&script));
    ck_assert_str_eq(recorded_kernels(&recorder), "map attention attention");
    ck_assert_int_eq(RECORDED(&recorder, attention)->args.bias.key_stride, 1);
    ck_assert_int_eq(RECORDED(&recorder, attention)->args.bias.batch_stride, 0);
}
END_TEST

START_TEST(values_smaller_than_keys_keep_causality_and_a_cache_in_place)
{
    Script script = script_build(
        arena,
        "p input float 1x1x0x192; r input float 1x1x0x128; a input float 1x1x5x192; c input float 1x1x5x128; "
        "q input float 1x5x192; b input float 1x1x5x5; s constant int64 3 0,0,-1; k Concat p a axis=2; "
        "v Concat r c axis=2; kt Transpose k perm=0,2,1,3; kr Reshape kt s; vt Transpose v perm=0,2,1,3; "
        "vr Reshape vt s; y ms.MultiHeadAttention q kr vr - - b num_heads=1 @" BIAS_IS_WINDOW_KEY "=2147483647,0; "
        "y,k,v outputs",
        DTYPE_FLOAT16);
    record_steady(recorder_open(&recorder, script.model, (SessionOptions){0}), script_run(&script));
    ck_assert_str_eq(recorded_kernels(&recorder), "attention");
    const AttentionArgs *args = &RECORDED(&recorder, attention)->args;
    ck_assert(args->causal && !args->window && !args->bias.data && args->cache.key.data);
    ck_assert_int_eq(args->value_size, 128);
}
END_TEST

START_TEST(a_cache_of_fixed_size_is_not_copied_to_be_written)
{
    Script script =
        script_build(arena, "c input float 1x2x24x8; u input float 1x2x1x8; i input int64 1 3; y TensorScatter c u i",
                     DTYPE_FLOAT16);
    Session *session = recorder_open(&recorder, script.model, (SessionOptions){0});
    Run run = {script.inputs.items + 1, script.inputs.count - 1, .leave_on_device = true};
    CacheEntry entry = {0, 0, 2, .dims = {1, 2, 24, 8}, .kind = CACHE_REPLACED};
    ASSERT_RUNS(cache_open(session, &entry, 1, &run.cache, &err), &err);
    record_steady(session, run);
    ck_assert_str_eq(recorded_kernels(&recorder), "index");
}
END_TEST

static AttentionKernel kernel_under(SessionOptions options)
{
    Script script =
        script_build(arena, "q input float 1x4x8; y ms.MultiHeadAttention q q q num_heads=2", DTYPE_FLOAT16);
    record_steady(recorder_open(&recorder, script.model, options), script_run(&script));
    return RECORDED(&recorder, attention)->kernel;
}

START_TEST(kernel_info_gives_the_options_and_each_node_once)
{
    ck_assert_int_eq(kernel_under((SessionOptions){.kernel_info = true}), ATTENTION_FLASH);
    ck_assert_str_eq(recorder.notes,
                     "AttentionKernelOptions: FLASH_ATTENTION=1 EFFICIENT_ATTENTION=1 CUDNN_FLASH_ATTENTION=0 MATH=1\n"
                     "Operator=MultiHeadAttention Node=y DataType=fp16 FLASH_ATTENTION=1\n");
}
END_TEST

START_TEST(variables_apply_only_while_the_option_is_unset)
{
    setenv("ORT_DISABLE_FLASH_ATTENTION", "1", true);
    AttentionKernel kernel = kernel_under((SessionOptions){.sdpa_kernel = _i ? ATTENTION_FLASH : 0});
    unsetenv("ORT_DISABLE_FLASH_ATTENTION");
    ck_assert_int_eq(kernel, _i ? ATTENTION_FLASH : ATTENTION_EFFICIENT);
}
END_TEST

START_TEST(falling_back_on_math_says_why)
{
    recorder.unsuited = ATTENTION_FLASH;
    ck_assert_int_eq(kernel_under((SessionOptions){.sdpa_kernel = ATTENTION_FLASH}), ATTENTION_MATH);
    ck_assert_str_eq(recorder.notes, "MultiHeadAttention runs on the slow math kernel, as no allowed one suits it; not "
                                     "flash, since it is told so\n");
}
END_TEST

START_TEST(asking_for_math_is_no_cause_for_a_warning)
{
    ck_assert_int_eq(kernel_under((SessionOptions){.sdpa_kernel = ATTENTION_MATH}), ATTENTION_MATH);
    ck_assert_str_eq(recorder.notes, "");
}
END_TEST

START_TEST(a_profile_has_an_event_for_each_launch_and_no_gap)
{
    Session *session = open_demo("encoder", (SessionOptions){.profile = true});
    record_steady(session, run_of((Batch){2, 8}, NULL));
    size_t count, on_device = 0, flash = 0;
    const ProfileEvent *events = session_profile(session, &count);
    for (size_t i = 0; i < count; i++) {
        ck_assert_double_eq_tol(events[i].start, i ? events[i - 1].start + events[i - 1].duration : 0, 1e-6);
        on_device += events[i].on_device;
        flash += strcmp(events[i].kernel, "flash") == 0;
    }
    ck_assert_uint_eq(on_device, recorder.launches.count);
    ck_assert_uint_eq(flash, 2);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, each_case_gets_its_kernels, 0, 2 * operator_case_count);
    tcase_add_loop_test(tests, a_norm_fetches_the_weights_of_short_products_after_it, 0, 2);
    tcase_add_test(tests, a_decode_step_is_five_launches_a_layer_and_replays_as_the_cache_grows);
    tcase_add_test(tests, padding_reaches_the_kernel_as_key_ranges);
    tcase_add_test(tests, a_range_replaces_a_finite_term_only_if_no_result_that_counts_changes);
    tcase_add_test(tests, a_mask_with_a_gap_is_a_bias_that_is_not_expanded);
    tcase_add_test(tests, a_prefill_for_its_last_position_projects_one_row);
    tcase_add_test(tests, an_encoder_replays_while_its_token_count_changes);
    tcase_add_loop_test(tests, an_idle_device_starts_before_a_long_run_is_planned, 0, 2);
    tcase_add_test(tests, host_work_waits_until_it_is_needed);
    tcase_add_loop_test(tests, a_token_outside_the_vocabulary_is_refused_before_any_launch, 0, 2);
    tcase_add_test(tests, a_lack_of_memory_leaves_the_session_usable);
    tcase_add_test(tests, memory_is_capped_and_given_back);
    tcase_add_test(tests, only_a_warm_up_tunes_and_it_leaves_the_cache_as_it_was);
    tcase_add_loop_test(tests, a_large_float32_product_gets_advice_or_tf32, 0, 2);
    tcase_add_test(tests, an_operator_without_a_kernel_runs_on_the_cpu_and_says_so_once);
    tcase_add_test(tests, large_work_on_the_host_is_warned_of);
    tcase_add_test(tests, every_elementwise_operator_and_reduction_has_a_kernel);
    tcase_add_test(tests, a_large_index_is_made_and_used_on_the_device);
    tcase_add_test(tests, what_is_computed_from_a_broadcast_mask_is_still_padding);
    tcase_add_test(tests, a_second_session_reads_the_weights_of_the_first);
    tcase_add_loop_test(tests, an_output_is_written_where_the_caller_wants_it, 0, 2);
    tcase_add_test(tests, a_mask_on_the_device_is_fetched_and_becomes_ranges);
    tcase_add_test(tests, a_shared_bias_is_put_in_order_once_for_all_layers);
    tcase_add_test(tests, values_smaller_than_keys_keep_causality_and_a_cache_in_place);
    tcase_add_test(tests, a_cache_of_fixed_size_is_not_copied_to_be_written);
    tcase_add_test(tests, kernel_info_gives_the_options_and_each_node_once);
    tcase_add_loop_test(tests, variables_apply_only_while_the_option_is_unset, 0, 2);
    tcase_add_test(tests, falling_back_on_math_says_why);
    tcase_add_test(tests, asking_for_math_is_no_cause_for_a_warning);
    tcase_add_test(tests, a_profile_has_an_event_for_each_launch_and_no_gap);
}
