/* Operators that fold some axes into one number. */

#include "ops/elements.h"
#include "ops/eval.h"
#include "ops/families.h"
#include "ops/walk.h"
#include "ops/window.h"

#include <math.h>

/* Defines a function that starts from `first` and sets `total` to the expression for each element `x`. */
#define DEFINE_FOLD(name, Number, first, expression)                                                                   \
    static Number name(const Number *xs, int64_t count)                                                                \
    {                                                                                                                  \
        Number total = (first);                                                                                        \
        for (int64_t i = 0; i < count; i++) {                                                                          \
            Number x = xs[i];                                                                                          \
            total = (expression);                                                                                      \
        }                                                                                                              \
        return total;                                                                                                  \
    }

DEFINE_FOLD(sum_reals, double, 0, total + x)
DEFINE_FOLD(product_reals, double, 1, (total * x))
DEFINE_FOLD(l1_reals, double, 0, total + fabs(x))
DEFINE_FOLD(sum_square_reals, double, 0, total + x * x)
DEFINE_FOLD(max_reals, double, -INFINITY, total > x || isnan(total) ? total : x)
DEFINE_FOLD(min_reals, double, INFINITY, total < x || isnan(total) ? total : x)
DEFINE_FOLD(sum_integers, uint64_t, 0, total + x)
DEFINE_FOLD(product_integers, uint64_t, 1, (total * x))
DEFINE_FOLD(l1_integers, uint64_t, 0, (int64_t)x < 0 ? total - x : total + x)
DEFINE_FOLD(sum_square_integers, uint64_t, 0, total + x * x)
DEFINE_FOLD(max_keys, uint64_t, 0, total > x ? total : x)
DEFINE_FOLD(min_keys, uint64_t, UINT64_MAX, total < x ? total : x)

/* ONNX leaves the mean of nothing open, and ONNX Runtime gives 0. */
static double mean_reals(const double *xs, int64_t count)
{
    return count ? sum_reals(xs, count) / (double)count : 0;
}

static double l2_reals(const double *xs, int64_t count)
{
    return sqrt(sum_square_reals(xs, count));
}

static double log_sum_reals(const double *xs, int64_t count)
{
    return log(sum_reals(xs, count));
}

static double log_sum_exp_reals(const double *xs, int64_t count)
{
    double peak = max_reals(xs, count), total = 0;
    if (!isfinite(peak))
        return peak;
    for (int64_t i = 0; i < count; i++)
        total += exp(xs[i] - peak);
    return peak + log(total);
}

typedef struct {
    double (*reals)(const double *xs, int64_t count);
    uint64_t (*integers)(const uint64_t *xs, int64_t count); /* if NULL, `reals` serves */
    bool orders;                                             /* `integers` compares them as unsigned numbers */
} Reducer;

/* Lanes along any set of axes, in a rearranged copy if those are not neighbours. */
static Status gather_lanes(Eval *eval, const Tensor *input, const Axes *axes, Tensor *arranged, Lanes *lanes)
{
    int order[MAX_RANK], kept = 0, moved = input->rank - axes->count, first = input->rank, end = 0;
    for (int axis = 0; axis < input->rank; axis++) {
        order[axes->has[axis] ? moved++ : kept++] = axis;
        first = axes->has[axis] && axis < first ? axis : first;
        end = axes->has[axis] ? axis + 1 : end;
    }
    *arranged = *input;
    if (end - first == axes->count) {
        *lanes = lanes_of(input, first, end);
        return OK;
    }
    TRY(tensor_allocate(eval->arena, arranged, eval->err));
    copy_permuted(input, order, arranged);
    *lanes = lanes_of(arranged, kept, input->rank);
    return OK;
}

/* Counting from the type's lowest value makes signed integers order as unsigned ones, and an empty lane yield it. */
static int64_t reduce_integers(const Reducer *reducer, DType dtype, uint64_t *xs, int64_t count)
{
    uint64_t shift = reducer->orders && dtype_is_signed(dtype) ? UINT64_C(1) << (dtype_bits(dtype) - 1) : 0;
    for (int64_t i = 0; shift && i < count; i++)
        xs[i] += shift;
    return (int64_t)(reducer->integers(xs, count) - shift);
}

static Status reduce_axes(Eval *eval, const Axes *axes, const Reducer *reducer)
{
    Tensor input, *out = eval->out;
    Lanes lanes;
    TRY(gather_lanes(eval, eval->in[0], axes, &input, &lanes));
    DType wide = reducer->integers && !dtype_is_float(input.dtype) ? DTYPE_INT64 : DTYPE_FLOAT64;
    void *buffer = eval_scratch(eval, wide, lanes.length);
    if (!buffer)
        return OUT_OF_MEMORY;
    for (int64_t lane = 0; lane < lane_count(lanes); lane++) {
        read_lane(&input, lanes, lane, wide, buffer);
        if (wide == DTYPE_INT64)
            store_integer(out->dtype, out->data, lane, reduce_integers(reducer, out->dtype, buffer, lanes.length));
        else
            store_double(out->dtype, out->data, lane, reducer->reals(buffer, lanes.length));
    }
    return OK;
}

static Status read_axes(const Infer *infer, Axes *axes)
{
    List list = infer_list(infer, 1, "axes");
    if (list.count > 0 && infer->in[0]->rank == 0) {
        *axes = (Axes){0};
        note_oddity(infer, "it names an axis of a scalar");
        return OK;
    }
    if (list.count > 0 || node_int(infer->node, "noop_with_empty_axes", 0))
        return resolve_axis_set(infer, &list, infer->in[0]->rank, axes);
    *axes = axes_between(0, infer->in[0]->rank);
    return OK;
}

static Status reduce_infer(Infer *infer)
{
    int rank = infer->in[0]->rank;
    bool keep = node_int(infer->node, "keepdims", 1);
    List list = infer_list(infer, 1, "axes");
    if (!list_is_constant(&list)) {
        if (keep)
            return infer_rank(infer, rank);
        return list.count == 1 && rank > 0 ? infer_rank(infer, rank - 1) : OK; /* of several, one may come twice */
    }
    Axes axes;
    TRY(read_axes(infer, &axes));
    set_reduced_shape(infer, &axes, keep);
    return OK;
}

static Status reduce(Eval *eval, const Reducer *reducer)
{
    Inspection inspection;
    Axes axes;
    TRY(read_axes(inspect_eval(&inspection, eval), &axes));
    return reduce_axes(eval, &axes, reducer);
}

#define DEFINE_EVAL(name, ...)                                                                                         \
    static Status name##_eval(Eval *eval)                                                                              \
    {                                                                                                                  \
        return reduce(eval, &(Reducer){name##_reals, __VA_ARGS__});                                                    \
    }

DEFINE_EVAL(sum, sum_integers)
DEFINE_EVAL(product, product_integers)
DEFINE_EVAL(l1, l1_integers)
DEFINE_EVAL(sum_square, sum_square_integers)
DEFINE_EVAL(max, max_keys, true)
DEFINE_EVAL(min, min_keys, true)
DEFINE_EVAL(mean, NULL)
DEFINE_EVAL(l2, NULL)
DEFINE_EVAL(log_sum, NULL)
DEFINE_EVAL(log_sum_exp, NULL)

#define DEFINE_INFER(name, rule)                                                                                       \
    static Status name##_infer(Infer *infer)                                                                           \
    {                                                                                                                  \
        TRY(reduce_infer(infer));                                                                                      \
        track_reduction(infer, rule);                                                                                  \
        return OK;                                                                                                     \
    }

DEFINE_INFER(sum, rule_add)
DEFINE_INFER(product, rule_mul)
DEFINE_INFER(max, rule_max)
DEFINE_INFER(min, rule_min)

static Status global_pool_infer(Infer *infer)
{
    TRY(require_rank(infer, 0, FIRST_SPATIAL_AXIS, MAX_RANK));
    Axes spatial = axes_between(FIRST_SPATIAL_AXIS, infer->in[0]->rank);
    set_reduced_shape(infer, &spatial, true);
    return OK;
}

static Status global_pool_eval(Eval *eval)
{
    Axes spatial = axes_between(FIRST_SPATIAL_AXIS, eval->in[0]->rank);
    return reduce_axes(eval, &spatial, &(Reducer){node_is(eval->node, "GlobalMaxPool") ? max_reals : mean_reals});
}

static void reduce_depends(const Link *link, Dependence *on)
{
    List list = infer_list(link->infer, 1, "axes");
    Axes axes;
    if (list_is_constant(&list) && read_axes(link->infer, &axes) == OK)
        follow_unreduced(link, &axes, on);
}

#define ENTRY(name, infer_function, eval_function, ...)                                                                \
    ONNX_OP(name, 1, {1, 2}, {1, 1}, {T_NUMBER, T_INDEX}, {T_AS_0}, OP_REDUCES, .shape_inputs = INPUT(1),              \
            .infer = (infer_function), .eval = (eval_function), .depends = reduce_depends, .takes_any_rank = true,     \
            .purposes = {[1] = FOR_AXES}, .flags = "keepdims noop_with_empty_axes", __VA_ARGS__)

const OpDef reduce_ops[] = {
    ENTRY("ReduceSum", sum_infer, sum_eval, .kind = KIND_SUM, .formula = {PRIMITIVE_ADD}),
    ENTRY("ReduceProd", product_infer, product_eval, .kind = KIND_SUM, .is_unbounded = true),
    ENTRY("ReduceMax", max_infer, max_eval, .halves = HALVES_FLOAT16, .formula = {PRIMITIVE_MAX}),
    ENTRY("ReduceMin", min_infer, min_eval, .halves = HALVES_FLOAT16, .formula = {PRIMITIVE_MIN}),
    ENTRY("ReduceMean", reduce_infer, mean_eval, .kind = KIND_SUM),
    ENTRY("ReduceL1", reduce_infer, l1_eval, .kind = KIND_SUM),
    ENTRY("ReduceL2", reduce_infer, l2_eval, .kind = KIND_SUM),
    ENTRY("ReduceSumSquare", reduce_infer, sum_square_eval, .kind = KIND_SUM),
    ENTRY("ReduceLogSum", reduce_infer, log_sum_eval, .kind = KIND_SUM, .is_unbounded = true),
    ENTRY("ReduceLogSumExp", reduce_infer, log_sum_exp_eval, .kind = KIND_SUM),
    ONNX_OP("GlobalAveragePool", 1, {1, 1}, {1, 1}, {T_FLOAT}, {T_AS_0}, OP_AVERAGES_CHANNELS,
            .infer = global_pool_infer, .eval = global_pool_eval, .depends = depends_within_channel,
            .halves = HALVES_FLOAT16),
    ONNX_OP("GlobalMaxPool", 1, {1, 1}, {1, 1}, {T_FLOAT}, {T_AS_0}, .infer = global_pool_infer,
            .eval = global_pool_eval, .depends = depends_within_channel, .halves = HALVES_FLOAT16),
    {0},
};
