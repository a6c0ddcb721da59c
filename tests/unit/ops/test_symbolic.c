/* The idioms by which exporters compute shapes must come out exact, and bad nodes must be told why. */

#include "tests/unit/ops/workbench.h"
#include "tests/unit/suite.h"

#include <string.h>

const char suite_name[] = "symbolic shapes";

#define NODE(name, ...) add_node(&small, op_find(DOMAIN_ONNX, name, NEWEST_OPSET), VALUES(__VA_ARGS__), 1)
#define APPLY(name, ...) inferred(NODE(name, __VA_ARGS__))
#define INTEGERS(...) build_ints(small.build, INTS(__VA_ARGS__))
#define FLOATS_OF(...) add_typed_input(&small, DTYPE_FLOAT32, DIMS(__VA_ARGS__))
#define JOIN(...) with_int(NODE("Concat", __VA_ARGS__), "axis", 0)
#define ASSERT_SHAPE(value, ...) ck_assert(has_shape(value, DIMS(__VA_ARGS__)))

enum { HEADS = 4, HEAD_SIZE = 16, WIDTH = HEADS * HEAD_SIZE, TABLE_ROWS = 512 };

static SmallModel small;
static Dim batch, length, past, one;
static Value *hidden; /* [batch, length, WIDTH] */

static void set_up(void)
{
    small = small_model(NEWEST_OPSET);
    batch = dim_input_size(small.model->dims, &small, 0, 1);
    length = dim_input_size(small.model->dims, &small, 1, 1);
    past = dim_input_size(small.model->dims, &small, 2, 0);
    one = dim_of(1);
    hidden = FLOATS_OF(batch, length, dim_of(WIDTH));
}

static void tear_down(void)
{
    small_model_destroy(&small);
}

static Value *inferred(Node *node)
{
    ASSERT_OK(&small, node_infer(node, small.err));
    return node->outputs[0];
}

static Value *with_int(Node *node, const char *attribute, int64_t value)
{
    node_set_int(node, attribute, value);
    return inferred(node);
}

/* As a list of one. */
static Value *size_of(Value *value, int axis)
{
    return APPLY("Gather", APPLY("Shape", value), INTEGERS(axis));
}

static bool has_shape(const Value *value, int rank, const Dim *dims)
{
    Type wanted;
    set_shape(&wanted, rank, dims);
    return type_same_shape(&value->type, &wanted);
}

static void assert_rejected(Node *node, const char *cause)
{
    ck_assert_int_eq(node_infer(node, small.err), BAD_MODEL);
    ck_assert_msg(strstr(small.err->message, cause), "%s", small.err->message);
}

START_TEST(a_head_split_keeps_clean_indices)
{
    Value *heads = APPLY("Reshape", hidden, JOIN(size_of(hidden, 0), INTEGERS(-1, HEADS, HEAD_SIZE)));
    ASSERT_SHAPE(heads, batch, length, dim_of(HEADS), dim_of(HEAD_SIZE));

    Dim index[MAX_RANK], source[MAX_RANK];
    for (int axis = 0; axis < heads->type.rank; axis++)
        index[axis] = dim_index(small.model->dims, axis, value_dim(heads, axis));
    ck_assert(heads->producer->op->index_map(heads->producer, 0, index, source));
    ck_assert(dim_equal(source[0], index[0]) && dim_equal(source[1], index[1]));
    ck_assert(dim_equal(source[2], dim_add(dim_mul(index[2], dim_of(HEAD_SIZE)), index[3])));
}
END_TEST

START_TEST(torchscript_expands_by_way_of_where)
{
    Value *wanted = JOIN(size_of(hidden, 0), INTEGERS(-1), size_of(hidden, 1));
    Value *shape = APPLY("Where", APPLY("Equal", wanted, INTEGERS(-1)), INTEGERS(1), wanted);
    ASSERT_SHAPE(APPLY("Expand", FLOATS_OF(one, past, one), shape), batch, past, length);
}
END_TEST

START_TEST(slices_clamp_by_proof)
{
    Value *count = size_of(hidden, 1), *keys = FLOATS_OF(dim_add(past, length));
    ASSERT_SHAPE(APPLY("Slice", keys, APPLY("Neg", count), INTEGERS(INT64_MAX)), length);
    ASSERT_SHAPE(APPLY("Slice", keys, count, INTEGERS(INT32_MAX)), past);
    ASSERT_SHAPE(APPLY("Slice", keys, INTEGERS(-1), INTEGERS(INT64_MIN), INTEGERS(0), INTEGERS(-1)),
                 dim_add(past, length));
    ASSERT_SHAPE(APPLY("Range", count, size_of(keys, 0), INTEGERS(1)), past);
}
END_TEST

START_TEST(a_sliced_table_is_assumed_long_enough)
{
    Value *rows = APPLY("Slice", FLOATS_OF(dim_of(TABLE_ROWS), dim_of(WIDTH)), INTEGERS(0), size_of(hidden, 1));
    ASSERT_SHAPE(rows, dim_min(length, dim_of(TABLE_ROWS)), dim_of(WIDTH));
    ASSERT_SHAPE(APPLY("Add", hidden, rows), batch, length, dim_of(WIDTH));
    ck_assert_uint_eq(dim_binding_count(small.model->dims), 1);
    ck_assert_int_eq(dim_binding(small.model->dims, 0)->why, EQUALITY_ASSUMED);
}
END_TEST

START_TEST(only_a_forced_equality_fixes_a_size)
{
    ASSERT_SHAPE(APPLY("Add", FLOATS_OF(length), FLOATS_OF(dim_of(HEADS))), dim_of(HEADS));
    ck_assert_uint_eq(dim_binding_count(small.model->dims), 0);
    APPLY("MatMul", FLOATS_OF(length), FLOATS_OF(dim_of(HEADS)));
    ck_assert(dim_is(dim_resolve(length), HEADS));
}
END_TEST

START_TEST(sizes_survive_an_exact_detour_through_floats)
{
    Value *count = with_int(NODE("Cast", size_of(hidden, 1)), "to", DTYPE_FLOAT32);
    Value *third = APPLY("Div", count, add_number(&small, 3));
    Value *rounded_up = with_int(NODE("Cast", APPLY("Ceil", third)), "to", DTYPE_INT64);
    ck_assert(dim_equal(rounded_up->type.elements[0], dim_negate(dim_div(dim_negate(length), dim_of(3)))));
    ASSERT_SHAPE(APPLY("Range", add_number(&small, 0), count, add_number(&small, 1)), length);

    ck_assert_ptr_null(
        with_int(NODE("Cast", APPLY("Mul", third, add_number(&small, 3))), "to", DTYPE_INT64)->type.elements);
    ck_assert_ptr_null(
        with_int(NODE("Cast", APPLY("Mul", count, add_number(&small, 0.1F))), "to", DTYPE_INT64)->type.elements);
}
END_TEST

START_TEST(a_size_from_data_leaves_the_others_known)
{
    Value *shape = JOIN(size_of(hidden, 0), add_typed_input(&small, DTYPE_INT64, 1, &one));
    Value *zeros = APPLY("ConstantOfShape", shape);
    ASSERT_SHAPE(zeros, batch, dim_found_size(small.model->dims, zeros, 1));
    ASSERT_SHAPE(APPLY("Reshape", hidden, shape), batch, dim_mul(length, dim_of(WIDTH)));
}
END_TEST

START_TEST(division_of_sizes_rounds_toward_zero)
{
    Value *half = APPLY("Div", APPLY("Neg", size_of(hidden, 1)), INTEGERS(2));
    ck_assert(dim_equal(half->type.elements[0], dim_negate(dim_div(length, dim_of(2)))));
}
END_TEST

START_TEST(bad_nodes_name_their_cause)
{
    Node *transpose = NODE("Transpose", hidden);
    node_set_ints(transpose, "perm", (int64_t[]){0, 1, 1}, 3);
    assert_rejected(transpose, "Transpose node 'tried': axis 1 is named twice");
    assert_rejected(NODE("Unsqueeze", hidden, INTEGERS(4)), "axis 4 is out of range for rank 4");
    assert_rejected(NODE("Reshape", FLOATS_OF(dim_of(6)), INTEGERS(4, -1)), "cannot reshape [6] to [4, ?]");
    assert_rejected(NODE("Add", hidden, INTEGERS(1)), "input 1 is int64, but must be float32");
    assert_rejected(NODE("Add", hidden), "has 1 inputs, but needs at least 2");
    assert_rejected(NODE("MatMul", hidden, FLOATS_OF(dim_of(3), one)), "cannot multiply [?, ?, 64] by [3, 1]");
    assert_rejected(NODE("Slice", hidden, INTEGERS(0), INTEGERS(1), INTEGERS(0), INTEGERS(0)),
                    "the step on axis 0 is 0");
    assert_rejected(NODE("ConstantOfShape", INTEGERS(INT64_MAX, 2)), "too large");
}
END_TEST

START_TEST(a_rank_beyond_the_limit_is_left_unknown)
{
    Value *wide = APPLY("Unsqueeze", hidden, INTEGERS(0, 1, 2, 3, 4, 5));
    ck_assert_int_eq(wide->type.rank, RANK_UNKNOWN);
    ck_assert_int_eq(wide->type.dtype, DTYPE_FLOAT32);
}
END_TEST

START_TEST(a_refused_node_is_unknown_and_binds_nothing)
{
    Node *node = NODE("Concat", FLOATS_OF(batch, one, one), FLOATS_OF(length, dim_of(2), one));
    node_set_int(node, "axis", 2);
    ASSERT_OK(&small, node_infer_or_refuse(node, small.err));
    ck_assert_ptr_nonnull(node->refusal);
    ck_assert(!node->op && !node_entry(node) && !node_is(node, "Concat") && !IS_ONE_OF(node, "Concat"));
    ck_assert_uint_eq(dim_binding_count(small.model->dims), 0);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, a_head_split_keeps_clean_indices);
    tcase_add_test(tests, torchscript_expands_by_way_of_where);
    tcase_add_test(tests, slices_clamp_by_proof);
    tcase_add_test(tests, a_sliced_table_is_assumed_long_enough);
    tcase_add_test(tests, only_a_forced_equality_fixes_a_size);
    tcase_add_test(tests, sizes_survive_an_exact_detour_through_floats);
    tcase_add_test(tests, a_size_from_data_leaves_the_others_known);
    tcase_add_test(tests, division_of_sizes_rounds_toward_zero);
    tcase_add_test(tests, bad_nodes_name_their_cause);
    tcase_add_test(tests, a_rank_beyond_the_limit_is_left_unknown);
    tcase_add_test(tests, a_refused_node_is_unknown_and_binds_nothing);
}
