#include "ops/op.h"
#include "runtime/inputs/made_up.h"
#include "tests/unit/generation/demo.h"
#include "tests/unit/small_model.h"

const char suite_name[] = "roles and made-up inputs";

enum { TOKENS, MASK, POSITIONS, FIRST_CACHE, DEMO_VOCABULARY = 128 };

START_TEST(a_decoder_is_understood_without_names)
{
    Demo demo = demo_open("decoder", _i);
    const InputRole *inputs = demo.roles.inputs;
    ck_assert_int_eq(inputs[TOKENS].role, ROLE_TOKENS);
    ck_assert_int_eq(inputs[TOKENS].table_rows, DEMO_VOCABULARY);
    ck_assert_int_eq(inputs[MASK].role, ROLE_MASK);
    ck_assert_int_eq(inputs[POSITIONS].role, ROLE_POSITIONS);
    for (size_t i = FIRST_CACHE; i < demo.roles.count; i++) {
        ck_assert_int_eq(inputs[i].role, ROLE_CACHE);
        ck_assert_uint_eq(inputs[i].present, i - FIRST_CACHE + 1);
        ck_assert_int_eq(inputs[i].token_axis, 2);
    }
    arena_destroy(demo.arena);
}

START_TEST(an_encoder_is_understood_without_names)
{
    Demo demo = demo_open("encoder", _i);
    ck_assert_int_eq(demo.roles.inputs[TOKENS].role, ROLE_TOKENS);
    ck_assert_int_eq(demo.roles.inputs[MASK].role, ROLE_MASK);
    ck_assert_int_eq(demo.roles.inputs[MASK + 1].role, ROLE_SEGMENTS);
    ck_assert_int_eq(demo.roles.past, 0);
    arena_destroy(demo.arena);
}

START_TEST(positions_count_real_tokens)
{
    Demo demo = demo_open("decoder", false);
    Batch batch = {2, .length = 2, .past = 3, .padding = (int64_t[]){0, 2}, .pads_left = true};
    Feed feed;
    ASSERT_DONE(demo, make_up_inputs(&demo.roles, &batch, demo.arena, &feed, &demo.err));
    const int64_t mask[] = {1, 1, 1, 1, 1, 0, 0, 1, 1, 1}, positions[] = {3, 4, 1, 2};
    ck_assert_mem_eq(feed.items[MASK].tensor.data, mask, sizeof mask);
    ck_assert_mem_eq(feed.items[POSITIONS].tensor.data, positions, sizeof positions);
    ASSERT_DONE(demo, session_run(demo.session, &(Run){feed.items, feed.count}, &(RunResult){0}, &demo.err));
    arena_destroy(demo.arena);
}

START_TEST(an_image_gets_one_patch_for_each_position)
{
    enum { CHANNELS = 3, WIDTH = 8, PATCH = 4, PATCHES_A_SIDE = 5 };
    SmallModel small = small_model(NEWEST_OPSET);
    Value *image = add_input(&small, DTYPE_FLOAT32, INTS(DYNAMIC, DYNAMIC, DYNAMIC, DYNAMIC));
    Node *node = build_begin(small.build, DOMAIN_ONNX, "Conv",
                             VALUES(image, add_weight(&small, INTS(WIDTH, CHANNELS, PATCH, PATCH))));
    node_set_ints(node, "strides", (int64_t[]){PATCH, PATCH}, 2);
    Value *patches =
        BUILD(small.build, "Reshape", build_end(small.build, node, 1), build_ints(small.build, INTS(0, -1, WIDTH)));
    Value *table = add_weight(&small, INTS(1, PATCHES_A_SIDE * PATCHES_A_SIDE, WIDTH));
    add_output(&small, BUILD(small.build, "Add", patches, table));

    Roles roles = roles_find(small.arena, small.graph);
    Feed feed;
    ASSERT_OK(&small, make_up_default_inputs(&roles, small.arena, &feed, small.err));
    const int64_t shape[] = {1, CHANNELS, PATCH * PATCHES_A_SIDE, PATCH * PATCHES_A_SIDE};
    ck_assert_mem_eq(feed.items[0].tensor.dims, shape, sizeof shape);
    small_model_destroy(&small);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_decoder_is_understood_without_names, 0, 2);
    tcase_add_loop_test(tests, an_encoder_is_understood_without_names, 0, 2);
    tcase_add_test(tests, positions_count_real_tokens);
    tcase_add_test(tests, an_image_gets_one_patch_for_each_position);
}
