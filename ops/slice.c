/* Operators that cut boxes out of their input. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/walk.h"

enum { SLICE_STARTS = 1, SLICE_ENDS, SLICE_AXES, SLICE_STEPS };

/* What is kept of one axis. If `count` is unknown, `start` may be too. */
typedef struct {
    Dim start, count;
    int64_t step;
} Cut;

/* No tensor has an axis that reaches the extremes of int64. */
static bool is_beyond(int64_t bound, Dim size)
{
    return bound > INT64_MAX / 2 || dim_assume_at_least(dim_of(bound), size);
}

/* x[:1] has one element unless x is empty. Otherwise a later broadcast would take that size for the whole length. */
static Dim usual_min(Dim a, Dim b)
{
    return dim_at_least(b, a) ? a : dim_expect_at_least(a, b) ? b : dim_expect_at_least(b, a) ? a : dim_min(a, b);
}

static Dim usual_max(Dim a, Dim b)
{
    return dim_at_least(b, a) ? b : dim_expect_at_least(a, b) ? a : dim_max(a, b);
}

/* A bound counted from the front and clamped to [low, size + high], or UNKNOWN_SIZE if its sign is open. */
static Dim clamp_bound(Dim bound, Dim size, int low, int high)
{
    Dim lowest = dim_of(low), highest = dim_add(size, dim_of(high));
    /* Exporters write "to the end" with the extremes of either integer width. */
    bool far = dim_is_constant(bound) && !dim_is_constant(size);
    if (far && bound.constant >= INT32_MAX && is_beyond(bound.constant, size))
        return highest;
    if (far && bound.constant <= -INT32_MAX && is_beyond(-(bound.constant + 1), size))
        return dim_min(lowest, highest);
    if (dim_has_kind(bound, ATOM_NUMBER))
        return UNKNOWN_SIZE;
    if (dim_at_least(bound, dim_of(0)))
        return usual_min(bound, highest);
    if (dim_expect_at_least(dim_of(-1), bound))
        return dim_min(usual_max(dim_add(bound, size), lowest), highest);
    return UNKNOWN_SIZE;
}

static Cut cut_axis(Dim size, Dim start, Dim end, int64_t step)
{
    bool forward = step > 0;
    Cut cut = {clamp_bound(start, size, 0, forward ? 0 : -1), UNKNOWN_SIZE, step};
    /* ONNX Runtime reads these two as "to the end" in either direction. */
    if (!forward && (dim_is(end, INT32_MAX) || dim_is(end, INT64_MAX)))
        end = dim_of(INT64_MIN);
    end = clamp_bound(end, size, forward ? 0 : -1, forward ? 0 : -1);
    if (size_is_unknown(cut.start) || size_is_unknown(end))
        return cut;
    Dim span = forward ? dim_sub(end, cut.start) : dim_sub(cut.start, end);
    bool is_plain = (step == 1 || step == -1) && dim_expect_at_least(span, dim_of(0));
    cut.count = is_plain ? span : count_steps(span, forward ? dim_of(step) : dim_negate(dim_of(step)));
    return cut;
}

static Status read_slice_axes(const Infer *infer, const List *list, int64_t count, Axes *axes)
{
    int rank = infer->in[0]->rank;
    if (list->given)
        return resolve_axes(infer, list, rank, axes);
    if (count > rank)
        return reject(infer, "has %" PRId64 " starts for an input of rank %d", count, rank);
    *axes = axes_between(0, (int)count);
    return OK;
}

static bool lengths_clash(const List *a, const List *b)
{
    return a->given && b->given && a->count >= 0 && b->count >= 0 && a->count != b->count;
}

static Status read_cuts(const Infer *infer, Cut *cuts)
{
    const Type *input = infer->in[0];
    List starts = infer_list(infer, SLICE_STARTS, "starts"), ends = infer_list(infer, SLICE_ENDS, "ends");
    List listed_axes = infer_list(infer, SLICE_AXES, "axes"), steps = infer_list(infer, SLICE_STEPS, NULL);
    if (!starts.given || !ends.given)
        return reject(infer, "needs both starts and ends");
    if (lengths_clash(&starts, &ends) || lengths_clash(&starts, &listed_axes) || lengths_clash(&starts, &steps))
        return reject(infer, "the starts, ends, axes and steps differ in length");

    bool axes_known = listed_axes.given ? list_is_constant(&listed_axes) : starts.count >= 0;
    Axes axes = axes_between(0, input->rank);
    if (axes_known)
        TRY(read_slice_axes(infer, &listed_axes, starts.count, &axes));
    for (int axis = 0; axis < input->rank; axis++)
        cuts[axis] = axes.has[axis] ? (Cut){UNKNOWN_SIZE, UNKNOWN_SIZE} : (Cut){dim_of(0), input->dims[axis], 1};
    if (!axes_known || !starts.known || !ends.known || !list_is_constant(&steps))
        return OK;

    for (int i = 0; i < axes.count; i++) {
        int64_t step = steps.given ? list_at(&steps, i).constant : 1;
        if (step == 0)
            return reject(infer, "the step on axis %d is 0", axes.items[i]);
        cuts[axes.items[i]] = cut_axis(input->dims[axes.items[i]], list_at(&starts, i), list_at(&ends, i), step);
    }
    return OK;
}

static Status slice_infer(Infer *infer)
{
    Cut cuts[MAX_RANK];
    TRY(read_cuts(infer, cuts));
    infer->out->rank = infer->in[0]->rank;
    for (int axis = 0; axis < infer->out->rank; axis++)
        infer->out->dims[axis] = cuts[axis].count;
    return OK;
}

static bool slice_index(const Node *node, int output, const Dim *index, Dim *input_index)
{
    Inspection inspection;
    const Infer *infer = inspect_node(&inspection, node);
    Cut cuts[MAX_RANK];
    if (output != 0 || !infer || read_cuts(infer, cuts) != OK)
        return false;
    for (int axis = 0; axis < infer->in[0]->rank; axis++) {
        if (size_is_unknown(cuts[axis].start))
            return false;
        input_index[axis] = dim_add(dim_resolve(cuts[axis].start), dim_mul(index[axis], dim_of(cuts[axis].step)));
    }
    return true;
}

static Status slice_eval(Eval *eval)
{
    const Tensor *input = eval->in[0];
    Inspection inspection;
    Cut cuts[MAX_RANK] = {0};
    TRY(read_cuts(inspect_eval(&inspection, eval), cuts));
    Layout from = dense_layout(input->rank, input->dims);
    for (int axis = 0; axis < input->rank; axis++) {
        from.offset += cuts[axis].start.constant * from.strides[axis];
        if (cuts[axis].count.constant > 1) /* a step that is never taken may be huge */
            from.strides[axis] *= cuts[axis].step;
    }
    copy_dense(input->rank, eval->out->dims, input, from, eval->out);
    return OK;
}

static Status split_evenly(Infer *infer, int axis)
{
    enum { UNEVEN_OPSET = 18 };
    int parts = infer->node->output_count;
    if (node_int(infer->node, "num_outputs", parts) != parts)
        return reject(infer, "has %d outputs, but num_outputs says otherwise", parts);
    Dim size = infer->in[0]->dims[axis];
    bool uneven = infer->opset >= UNEVEN_OPSET;
    Dim part = uneven ? count_steps(size, dim_of(parts)) : dim_div(size, dim_of(parts));
    Dim last = dim_sub(size, dim_mul(part, dim_of(parts - 1)));
    if (dim_is_constant(size) && (uneven ? last.constant < 0 : !dim_equal(last, part)))
        return reject(infer, "cannot split a size of %" PRId64 " into %d parts", size.constant, parts);
    for (int i = 0; i < parts; i++)
        infer->out[i].dims[axis] = uneven && i == parts - 1 ? last : part;
    return OK;
}

static Status split_infer(Infer *infer)
{
    int axis, parts = infer->node->output_count;
    TRY(infer_axis(infer, 0, &axis));
    for (int i = 0; i < parts; i++)
        copy_shape(&infer->out[i], infer->in[0]);
    List sizes = infer_list(infer, 1, "split");
    if (sizes.count == 0)
        return split_evenly(infer, axis);
    if (sizes.count > 0 && sizes.count != parts)
        return reject(infer, "has %" PRId64 " sizes for %d outputs", sizes.count, parts);

    Dim total = dim_of(0);
    for (int i = 0; i < parts; i++) {
        Dim *size = &infer->out[i].dims[axis];
        TRY(list_size(infer, &sizes, i, size));
        total = size_is_unknown(total) || size_is_unknown(*size) ? UNKNOWN_SIZE : dim_add(total, *size);
    }
    return require_equal(infer, total, infer->in[0]->dims[axis], "the sum of the parts and the size of the axis");
}

static bool split_index(const Node *node, int output, const Dim *index, Dim *input_index)
{
    Inspection inspection;
    const Infer *infer = inspect_node(&inspection, node);
    int split_axis;
    if (!infer || infer_axis(infer, 0, &split_axis) != OK)
        return false;
    for (int axis = 0; axis < infer->in[0]->rank; axis++)
        input_index[axis] = index[axis];
    for (int i = 0; i < output; i++)
        input_index[split_axis] = dim_add(input_index[split_axis], value_dim(node->outputs[i], split_axis));
    return true;
}

static Status split_eval(Eval *eval)
{
    const Tensor *input = eval->in[0];
    int axis = eval_axis(eval, 0);
    Layout from = dense_layout(input->rank, input->dims);
    for (int i = 0; i < eval->node->output_count; i++) {
        Tensor *part = &eval->out[i];
        copy_dense(part->rank, part->dims, input, from, part);
        from.offset += part->dims[axis] * from.strides[axis];
    }
    return OK;
}

const OpDef slice_ops[] = {
    ONNX_OP("Slice", 1, {1, 5}, {1, 1}, {T_ANY, T_INDEX, T_INDEX, T_INDEX, T_INDEX}, {T_AS_0},
            .shape_inputs = INPUT(SLICE_STARTS) | INPUT(SLICE_ENDS) | INPUT(SLICE_AXES) | INPUT(SLICE_STEPS),
            .moved_inputs = INPUT(0), .infer = slice_infer, .index_map = slice_index, .eval = slice_eval,
            .purposes = {[SLICE_AXES] = FOR_AXES}, .halves = HALVES_BOTH, .takes_any_rank = true),
    ONNX_OP("Split", 2, {1, 2}, {1, VARIADIC}, {T_ANY, T_INDEX}, {T_AS_0}, .shape_inputs = INPUT(1),
            .moved_inputs = INPUT(0), .infer = split_infer, .index_map = split_index, .eval = split_eval,
            .halves = HALVES_BOTH, .takes_any_rank = true),
    {0},
};
