/* Operators that turn each lane along one axis into another of the same length. */

#include "ops/eval.h"
#include "ops/families.h"

#include <math.h>

typedef void LaneFunction(const Node *node, void *lane, int64_t length);

static Status transform_lanes(Eval *eval, Lanes lanes, DType wide, LaneFunction *function)
{
    void *buffer = eval_scratch(eval, wide, lanes.length);
    if (!buffer)
        return OUT_OF_MEMORY;
    for (int64_t lane = 0; lane < lane_count(lanes); lane++) {
        read_lane(eval->in[0], lanes, lane, wide, buffer);
        function(eval->node, buffer, lanes.length);
        write_lane(eval->out, lanes, lane, wide, buffer);
    }
    return OK;
}

static int64_t first_peak(const double *xs, int64_t length)
{
    int64_t peak = 0;
    for (int64_t i = 1; i < length; i++)
        peak = xs[i] > xs[peak] ? i : peak;
    return peak;
}

static void softmax_lane(const Node *node, void *lane, int64_t length)
{
    double *xs = lane, others = 0;
    int64_t highest = first_peak(xs, length);
    double peak = xs[highest];
    bool logarithm = node_is(node, "LogSoftmax");
    for (int64_t i = 0; i < length; i++) {
        double weight = exp(xs[i] - peak);
        xs[i] = logarithm ? xs[i] - peak : weight;
        others += weight - (i == highest); /* apart from the peak's 1, which would swamp a small rest */
    }
    double correction = logarithm ? log1p(others) : 1 / (1 + others);
    for (int64_t i = 0; i < length; i++)
        xs[i] = logarithm ? xs[i] - correction : xs[i] * correction;
}

static void hardmax_lane(const Node *node, void *lane, int64_t length)
{
    (void)node;
    double *xs = lane;
    for (int64_t i = 0, peak = first_peak(xs, length); i < length; i++)
        xs[i] = i == peak;
}

/* Before this, a lane ran over all axes from `axis` on. */
enum { ONE_AXIS_OPSET = 13 };

static int default_softmax_axis(int64_t opset)
{
    return opset < ONE_AXIS_OPSET ? 1 : -1;
}

static Status softmax_infer(Infer *infer)
{
    int axis;
    TRY(infer_axis(infer, default_softmax_axis(infer->opset), &axis));
    return infer_same_shape(infer);
}

static Status softmax_eval(Eval *eval)
{
    int axis = eval_axis(eval, default_softmax_axis(eval->opset));
    Lanes lanes = lanes_of(eval->out, axis, eval->opset < ONE_AXIS_OPSET ? eval->out->rank : axis + 1);
    return transform_lanes(eval, lanes, DTYPE_FLOAT64, node_is(eval->node, "Hardmax") ? hardmax_lane : softmax_lane);
}

static void lp_normalize_lane(const Node *node, void *lane, int64_t length)
{
    double *xs = lane, total = 0;
    bool euclidean = node_int(node, "p", 2) == 2;
    for (int64_t i = 0; i < length; i++)
        total += euclidean ? xs[i] * xs[i] : fabs(xs[i]);
    double norm = euclidean ? sqrt(total) : total;
    for (int64_t i = 0; i < length; i++)
        xs[i] = norm == 0 ? 0 : xs[i] / norm;
}

static Status lp_normalization_infer(Infer *infer)
{
    int axis;
    int64_t p = node_int(infer->node, "p", 2);
    if (p != 1 && p != 2)
        return reject(infer, "p is %" PRId64 ", but must be 1 or 2", p);
    TRY(infer_axis(infer, -1, &axis));
    return infer_same_shape(infer);
}

static Status lp_normalization_eval(Eval *eval)
{
    int axis = eval_axis(eval, -1);
    return transform_lanes(eval, lanes_of(eval->out, axis, axis + 1), DTYPE_FLOAT64, lp_normalize_lane);
}

/* Defines a LaneFunction that keeps a running `total`, which the expression advances by the element `x`. */
#define DEFINE_SCAN(name, Element, first, expression)                                                                  \
    static void name(const Node *node, void *lane, int64_t length)                                                     \
    {                                                                                                                  \
        typedef Element Number;                                                                                        \
        bool exclusive = node_int(node, "exclusive", 0), reverse = node_int(node, "reverse", 0);                       \
        Number total = (first);                                                                                        \
        for (int64_t i = 0; i < length; i++) {                                                                         \
            Number *at = (Number *)lane + (reverse ? length - 1 - i : i), x = *at, before = total;                     \
            total = (expression);                                                                                      \
            *at = exclusive ? before : total;                                                                          \
        }                                                                                                              \
    }

static double log_add_exp(double a, double b)
{
    return a == b ? a + M_LN2 : fmax(a, b) + log1p(exp(-fabs(a - b)));
}

DEFINE_SCAN(sum_reals, double, 0, total + x)
DEFINE_SCAN(sum_integers, uint64_t, 0, total + x)
DEFINE_SCAN(product_reals, double, 1, (total * x))
DEFINE_SCAN(product_integers, uint64_t, 1, (total * x))
DEFINE_SCAN(log_sum_exp_reals, double, -INFINITY, log_add_exp(total, x))

/* The axis is an input, but for LogCumSumExp. One that is not known yet counts as 0. */
static Status read_scan_axis(const Infer *infer, int *axis)
{
    List list = infer_list(infer, 1, NULL);
    if (!list.given)
        return infer_axis(infer, 0, axis);
    TRY(require_scalar(infer, 1));
    return resolve_axis(infer, list_is_constant(&list) ? list_at(&list, 0).constant : 0, infer->in[0]->rank, axis);
}

static Status scan_infer(Infer *infer)
{
    int axis;
    TRY(read_scan_axis(infer, &axis));
    return infer_same_shape(infer);
}

static Status scan(Eval *eval, LaneFunction *reals, LaneFunction *integers)
{
    Inspection inspection;
    int axis;
    TRY(read_scan_axis(inspect_eval(&inspection, eval), &axis));
    bool real = !integers || dtype_is_float(eval->out->dtype);
    return transform_lanes(eval, lanes_of(eval->out, axis, axis + 1), real ? DTYPE_FLOAT64 : DTYPE_INT64,
                           real ? reals : integers);
}

static Status cum_sum_eval(Eval *eval)
{
    return scan(eval, sum_reals, sum_integers);
}

static Status cum_prod_eval(Eval *eval)
{
    return scan(eval, product_reals, product_integers);
}

static Status log_cum_sum_exp_eval(Eval *eval)
{
    return scan(eval, log_sum_exp_reals, NULL);
}

static void along_axes(const Link *link, int first, int end, Dependence *on)
{
    Axes axes = axes_between(first, end);
    if (link->input == 0)
        follow_except(link, &axes, on);
}

static void softmax_depends(const Link *link, Dependence *on)
{
    const Infer *infer = link->infer;
    int axis;
    if (infer_axis(infer, default_softmax_axis(infer->opset), &axis) == OK)
        along_axes(link, axis, infer->opset < ONE_AXIS_OPSET ? infer->in[0]->rank : axis + 1, on);
}

static void lp_normalization_depends(const Link *link, Dependence *on)
{
    int axis;
    if (infer_axis(link->infer, -1, &axis) == OK)
        along_axes(link, axis, axis + 1, on);
}

static void scan_depends(const Link *link, Dependence *on)
{
    List list = infer_list(link->infer, 1, NULL);
    int axis;
    if (list_is_constant(&list) && read_scan_axis(link->infer, &axis) == OK)
        along_axes(link, axis, axis + 1, on);
}

#define ENTRY(name, since, inputs, rule, infer_function, eval_function, ...)                                           \
    ONNX_OP(name, since, {inputs, inputs}, {1, 1}, {rule, T_INDEX}, {T_AS_0}, .infer = (infer_function),               \
            .eval = (eval_function), __VA_ARGS__)

const OpDef lanewise_ops[] = {
    ENTRY("Softmax", 1, 1, T_FLOAT, softmax_infer, softmax_eval, .depends = softmax_depends, .traits = OP_EXACT_RULES,
          .halves = HALVES_BOTH, .takes_any_rank = true),
    ENTRY("LogSoftmax", 1, 1, T_FLOAT, softmax_infer, softmax_eval, .depends = softmax_depends,
          .halves = HALVES_FLOAT16, .takes_any_rank = true),
    ENTRY("Hardmax", 1, 1, T_FLOAT, softmax_infer, softmax_eval, .depends = softmax_depends, .takes_any_rank = true),
    ENTRY("LpNormalization", 1, 1, T_FLOAT, lp_normalization_infer, lp_normalization_eval,
          .depends = lp_normalization_depends, .kind = KIND_NORM, .takes_any_rank = true),
    ENTRY("CumSum", 11, 2, T_NUMBER, scan_infer, cum_sum_eval, .depends = scan_depends, .kind = KIND_SUM,
          .purposes = {[1] = FOR_AXES}, .takes_any_rank = true),
    ENTRY("CumProd", 26, 2, T_NUMBER, scan_infer, cum_prod_eval, .depends = scan_depends, .purposes = {[1] = FOR_AXES},
          .is_unbounded = true),
    ENTRY("LogCumSumExp", 29, 1, T_FLOAT, scan_infer, log_cum_sum_exp_eval, .depends = scan_depends),
    {0},
};
