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

static Status make_model(void *context, Arena *arena, bool fused, Model **model, Error *err)
{
    const Fault *fault = context;
    TRY(model_load(arena, "models/demo/decoder.onnx", model, err));
    int block = 0;
    FOR_EACH_NODE (node, (*model)->graph) {
        if (!node_is(node, "Softmax"))
            continue;
        node->outputs[0]->name = arena_printf(arena, "witness %d", block);
        if (fused && block == fault->block)
            node->op_type = fault->softmax_becomes;
        block++;
    }
    return OK;
}

static Status verify(Fault fault, Arena *arena, Verification *verification, Error *err)
{
    Report report = {0};
    for (int i = 0; i < BLOCKS; i++) {
        BlockReport block = {arena_printf(arena, "block %d", i), .witness = arena_printf(arena, "witness %d", i)};
        VECTOR_PUSH(arena, report.blocks, arena_copy(arena, &block, sizeof block));
    }
    VerifyOptions options = {make_model, &fault, &report, {DEVICE_CPU, .threads = 1}};
    return verify_fusion(&options, arena, verification, err);
}

START_TEST(an_equal_model_passes)
{
    Arena *arena = arena_create();
    Verification verification;
    Error err;
    ck_assert_msg(verify((Fault){NO_FAULT}, arena, &verification, &err) == OK, "%s", err.message);
    ck_assert(verification.passed);
    ck_assert_uint_eq(verification.sets, 6);
    ck_assert_str_eq(verification.outputs.items[0].name, "logits");
    ck_assert_double_eq(verification.outputs.items[0].error, 0);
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
    ck_assert_double_nan(verification.outputs.items[0].error);
    ck_assert_str_eq(verification.failed_block, "block 1");
    arena_destroy(arena);
}

START_TEST(padding_may_differ_or_be_removed_but_must_be_finite)
{
    const RealTokens real = {&(Tensor){DTYPE_INT64, 2, {2, 2}, (int64_t[]){0, 1, 1, 1}}, .length = 2};
    const Port port = {"y", DTYPE_FLOAT32, 3, {-1, -1, 1}};
    const Tensor original = {DTYPE_FLOAT32, 3, {2, 2, 1}, (float[]){9, 2, -2, 2}};
    float values[] = {0, 2, -2, 2};
    const Tensor padded = {DTYPE_FLOAT32, 3, {2, 2, 1}, values}, packed = {DTYPE_FLOAT32, 2, {3, 1}, values + 1};
    ck_assert_double_eq(compare_tensors(&real, &port, &original, &padded), 0);
    ck_assert_double_eq(compare_tensors(&real, NULL, &original, &packed), 0);
    ck_assert_double_infinite(compare_tensors(&real, &port, &original, &packed));
    values[3] = 3;
    ck_assert_double_eq(compare_tensors(&real, &port, &original, &padded), 0.5);
    ck_assert_double_eq(compare_tensors(&real, NULL, &original, &packed), 0.5);
    values[0] = INFINITY;
    ck_assert_double_nan(compare_tensors(&real, &port, &original, &padded));
}

void add_tests(TCase *tests)
{
    tcase_add_test(tests, an_equal_model_passes);
    tcase_add_loop_test(tests, the_first_block_that_differs_is_named, 0, BLOCKS);
    tcase_add_test(tests, nan_is_a_mismatch);
    tcase_add_test(tests, padding_may_differ_or_be_removed_but_must_be_finite);
}
