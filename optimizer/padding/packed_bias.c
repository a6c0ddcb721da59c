/*
 * Packed attention indexes a bias by each token's rank among the real ones of its row. Usually ranks serve as well as
 * positions. So the bias is joined from itself and a reordered part, and the mask decides which of the two is empty.
 */

#include "optimizer/padding/packed_bias.h"

typedef struct {
    Value *so_far; /* int64 [rows, length]: the real tokens up to and including this one */
    Value *count;  /* int64 [rows, 1] */
} Rows;

static Rows build_rows(Builder *build, Value *real)
{
    Value *flags = build_cast(build, real, DTYPE_INT64);
    return (Rows){BUILD(build, "CumSum", flags, build_scalar(build, DTYPE_INT64, 1)),
                  build_reduce(build, "ReduceSum", flags, 1, true)};
}

/* int64 [rows, length]. The padding ranks after the real tokens. */
static Value *build_positions_by_rank(Builder *build, Value *real)
{
    Rows rows = build_rows(build, real);
    Value *positions = build_range(build, dim_of(0), value_dim(real, 1));
    Value *if_padded = BUILD(build, "Sub", BUILD(build, "Add", rows.count, positions), rows.so_far);
    Value *if_real = BUILD(build, "Sub", rows.so_far, build_scalar(build, DTYPE_INT64, 1));
    Value *ranks = BUILD(build, "Where", real, if_real, if_padded);
    positions = BUILD(build, "Expand", positions, BUILD(build, "Shape", ranks));
    return build_on_axis(build, "ScatterElements", 1, VALUES(ranks, ranks, positions));
}

/* bool [1]: whether any row has padding before a real token, or else only between two. */
static Value *build_has_gap(Builder *build, Value *real, bool counts_leading)
{
    Rows rows = build_rows(build, real);
    Value *zero = build_ints(build, INTS(0));
    Value *gaps = BUILD(build, "And", BUILD(build, "Not", real), BUILD(build, "Less", rows.so_far, rows.count));
    if (!counts_leading)
        gaps = BUILD(build, "And", gaps, BUILD(build, "Greater", rows.so_far, zero));
    Value *total = build_reduce(build, "ReduceSum", build_cast(build, gaps, DTYPE_INT64), REDUCE_ALL, false);
    return BUILD(build, "Greater", total, zero);
}

static Value *build_rows_if(Builder *build, Value *condition, Value *value)
{
    Value *zero = build_ints(build, INTS(0));
    Value *end = BUILD(build, "Where", condition, build_shape(build, DIMS(value_dim(value, 0))), zero);
    return BUILD(build, "Slice", value, zero, end, zero);
}

static Value *build_by_rank(Builder *build, Value *bias, Value *real)
{
    Dim length = value_dim(real, 1), pairs_in_row = dim_mul(length, length);
    Value *positions = build_positions_by_rank(build, real);
    Value *queries = BUILD(build, "Mul", positions, build_size(build, length));
    if (!dim_is(value_dim(bias, 0), 1)) {
        Value *rows = build_unsqueeze(build, build_range(build, dim_of(0), value_dim(real, 0)), INTS(1));
        queries = BUILD(build, "Add", queries, BUILD(build, "Mul", rows, build_size(build, pairs_in_row)));
    }
    Value *pairs =
        BUILD(build, "Add", build_unsqueeze(build, queries, INTS(2)), build_unsqueeze(build, positions, INTS(1)));
    Value *by_head = build_on_axis(build, "Flatten", 1, VALUES(build_transpose(build, bias, INTS(1, 0, 2, 3))));
    return build_transpose(build, build_on_axis(build, "Gather", 1, VALUES(by_head, pairs)), INTS(1, 0, 2, 3));
}

static Value *build_joined(Builder *build, Value *has_gap, Value *bias, Value *reordered)
{
    return build_concat(build, 0, VALUES(build_rows_if(build, BUILD(build, "Not", has_gap), bias), reordered));
}

Value *build_packed_bias(Builder *build, Value *real, Value *bias)
{
    Value *has_gap = build_has_gap(build, real, true);
    Value *moved = dim_is(value_dim(bias, 0), 1) ? bias : build_rows_if(build, has_gap, bias);
    return build_joined(build, has_gap, bias, build_by_rank(build, moved, build_rows_if(build, has_gap, real)));
}

Value *build_packed_window(Builder *build, Value *real, Value *bias, Window window)
{
    Value *has_gap = build_has_gap(build, real, false);
    Value *positions = build_positions_by_rank(build, build_rows_if(build, has_gap, real));
    return build_joined(build, has_gap, bias, build_window_bias(build, positions, window, bias->type.dtype));
}
