/* The "fused" model here is the demo decoder with a fault planted in one block. */

#include "api/verify/compare.h"
#include "api/verify/verify.h"
#include "proto/model_file.h"
#include "tests/unit/suite.h"

#include <math.h>
#include <string.h>

const char suite_name[] = "verify";

enum { BLOCKS = 2, NO_FAULT = -1 };

typedef struct {
    int block;
    const char *softmax_becomes;
} Fault;

static Status make_model(void *context, Arena *arena, Side side, Model **model, Error *err)
{
    const Fault *fault = context;
    TRY(model_load(arena, "models/demo/decoder.onnx", model, err));
    int block = 0;
    FOR_EACH_NODE (node, (*model)->graph) {
        if (!node_is(node, "Softmax"))
            continue;
        node->outputs[0]->name = arena_printf(arena, "witness %d", block);
        if (side == SIDE_OTHER && block == fault->block)
            node->op_type = fault->softmax_becomes;
        block++;
    }
    return OK;
}

static Status verify(Fault fault, Arena *arena, Verification *verification, Error *err)
{
    Report report = {.options = {.max_positions = 64}};
    for (int i = 0; i < BLOCKS; i++) {
        BlockReport block = {arena_printf(arena, "block %d", i), "", .witness = arena_printf(arena, "witness %d", i)};
        VECTOR_PUSH(arena, report.blocks, arena_copy(arena, &block, sizeof block));
    }
    VerifyOptions options = {make_model, &fault, &report, {DEVICE_CPU, .threads = 1}, .other_name = "the other"};
    return verify_models(&options, arena, verification, err);
}

START_TEST(an_equal_model_passes)
{
    Arena *arena = arena_create();
    Verification verification;
    Error err;
    ck_assert_msg(verify((Fault){NO_FAULT}, arena, &verification, &err) == OK, "%s", err.message);
    ck_assert(verification.passed);
    ck_assert_uint_eq(verification.sets, 10);
    ck_assert_str_eq(verification.outputs.items[0].name, "logits");
    ck_assert_double_eq(verification.outputs.items[0].error.largest, 0);
    arena_destroy(arena);
}

START_TEST(the_first_block_that_differs_is_named)
{
    Arena *arena = arena_create();
    Verification verification;
    Error err;
    ck_assert_int_eq(verify((Fault){_i, "Sigmoid"}, arena, &verification, &err), NOT_MET);
    ck_assert(!verification.passed && !verification.outputs.items[0].passed);
    ck_assert_str_eq(verification.failed_block, arena_printf(arena, "block %d", _i));
    ck_assert_ptr_nonnull(strstr(err.message, verification.failed_block));
    arena_destroy(arena);
}

START_TEST(nan_is_a_mismatch)
{
    Arena *arena = arena_create();
    Verification verification;
    Error err;
    ck_assert_int_eq(verify((Fault){1, "Identity"}, arena, &verification, &err), NOT_MET);
    ck_assert_double_nan(verification.outputs.items[0].error.largest);
    ck_assert_str_eq(verification.failed_block, "block 1");
    arena_destroy(arena);
}

START_TEST(padding_may_differ_or_be_removed_but_must_be_finite)
{
    const Tensor original = {DTYPE_FLOAT32, 3, {2, 2, 1}, (float[]){9, 2, -2, 4}};
    const Expected expected = expect_tensor(&original, (bool[]){true, false, false, false}, 0);
    float values[] = {0, 2, -2, 4};
    const Tensor padded = {DTYPE_FLOAT32, 3, {2, 2, 1}, values}, packed = {DTYPE_FLOAT32, 2, {3, 1}, values + 1};
    ck_assert_double_eq(compare_tensor(&expected, &padded).largest, 0);
    ck_assert_double_eq(compare_inner_value(&expected, &packed).largest, 0);
    ck_assert_double_infinite(compare_tensor(&expected, &packed).largest);
    values[3] = 6;
    ck_assert_double_eq_tol(compare_tensor(&expected, &padded).largest, 0.5, 0.1);
    ck_assert_double_eq_tol(compare_inner_value(&expected, &packed).largest, 0.5, 0.1);
    values[0] = INFINITY;
    ck_assert_double_nan(compare_tensor(&expected, &padded).largest);
}

START_TEST(markers_hide_no_error_however_many_they_are)
{
    enum { COUNT = 64 };
    const float marker = (float[]){-1e4F, -1e9F, -3e38F, -INFINITY}[_i];
    float wanted[COUNT], found[COUNT];
    for (int i = 0; i < COUNT; i++)
        wanted[i] = found[i] = i < 2 ? 3 : marker;
    found[1] = 3.3F;
    const Tensor original = {DTYPE_FLOAT32, 1, {COUNT}, wanted}, other = {DTYPE_FLOAT32, 1, {COUNT}, found};
    const Expected expected = expect_tensor(&original, NULL, 0);
    ck_assert_double_eq_tol(compare_tensor(&expected, &other).largest, 0.1, 0.02);
}

START_TEST(an_id_that_is_off_by_one_is_wrong)
{
    const Tensor original = {DTYPE_INT64, 1, {1}, (int64_t[]){50000}},
                 other = {DTYPE_INT32, 1, {1}, (int32_t[]){50001}};
    const Expected expected = expect_tensor(&original, NULL, 0);
    ck_assert_double_eq(compare_tensor(&expected, &other).largest, 1);
}

void add_tests(TCase *tests)
{
    tcase_add_test(tests, an_equal_model_passes);
    tcase_add_loop_test(tests, the_first_block_that_differs_is_named, 0, BLOCKS);
    tcase_add_test(tests, nan_is_a_mismatch);
    tcase_add_test(tests, padding_may_differ_or_be_removed_but_must_be_finite);
    tcase_add_loop_test(tests, markers_hide_no_error_however_many_they_are, 0, 4);
    tcase_add_test(tests, an_id_that_is_off_by_one_is_wrong);
}
