/* Operators that find positions, or turn positions into flags. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/walk.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Orders like the number, with both zeros alike and NaN above all. */
static int64_t real_key(double value)
{
    int64_t magnitude;
    double absolute = fabs(value);
    memcpy(&magnitude, &absolute, sizeof magnitude);
    return isnan(value) ? INT64_MAX : value < 0 ? -magnitude : magnitude;
}

/* Integers that order like the lane's elements, or the other way round. */
static void read_keys(const Tensor *tensor, Lanes lanes, int64_t lane, bool ascending, int64_t *keys)
{
    bool real = dtype_is_float(tensor->dtype);
    read_lane(tensor, lanes, lane, real ? DTYPE_FLOAT64 : DTYPE_INT64, keys);
    for (int64_t i = 0; i < lanes.length; i++) {
        int64_t key = real ? real_key(load_double(DTYPE_FLOAT64, keys, i)) : keys[i];
        key ^= tensor->dtype == DTYPE_UINT64 ? INT64_MIN : 0;
        keys[i] = ascending ? key : ~key;
    }
}

static Status arg_extreme_infer(Infer *infer)
{
    int axis;
    TRY(infer_axis(infer, 0, &axis));
    Axes axes = axes_between(axis, axis + 1);
    set_reduced_shape(infer, &axes, node_int(infer->node, "keepdims", 1));
    if (dim_is(infer->in[0]->dims[axis], 0) && sizes_differ(type_count(infer->out), dim_of(0)))
        return reject(infer, "axis %d is empty", axis);
    return OK;
}

static Status arg_extreme_eval(Eval *eval)
{
    int axis = eval_axis(eval, 0);
    Lanes lanes = lanes_of(eval->in[0], axis, axis + 1);
    bool largest = node_is(eval->node, "ArgMax"), last = node_int(eval->node, "select_last_index", 0);
    int64_t *keys = eval_scratch(eval, DTYPE_INT64, lanes.length), *found = eval->out->data;
    if (!keys)
        return OUT_OF_MEMORY;
    for (int64_t lane = 0; lane < lane_count(lanes); lane++) {
        read_keys(eval->in[0], lanes, lane, largest, keys);
        int64_t best = 0;
        for (int64_t i = 1; i < lanes.length; i++)
            best = keys[i] > keys[best] || (last && keys[i] == keys[best]) ? i : best;
        found[lane] = best;
    }
    return OK;
}

static Status top_k_infer(Infer *infer)
{
    const Type *input = infer->in[0];
    List list = infer_list(infer, 1, NULL);
    int axis;
    Dim k = dim_of(node_int(infer->node, "k", -1));
    TRY(infer_axis(infer, -1, &axis));
    TRY(require_scalar(infer, 1));
    if (list.given)
        TRY(list_size(infer, &list, 0, &k));
    else if (k.constant < 0)
        return reject(infer, "has no valid k");
    if (!size_is_unknown(k) && dim_at_least(k, dim_add(input->dims[axis], dim_of(1))))
        return reject(infer, "k is larger than axis %d of %s", axis, describe_shape(infer, input));
    for (int i = 0; i < infer->node->output_count; i++) {
        copy_shape(&infer->out[i], input);
        infer->out[i].dims[axis] = k;
    }
    return OK;
}

static int compare_by_key(const void *left, const void *right, void *context)
{
    const int64_t *keys = context, a = *(const int64_t *)left, b = *(const int64_t *)right;
    if (keys[a] != keys[b])
        return keys[a] < keys[b] ? -1 : 1;
    return (a > b) - (a < b);
}

static Status top_k_eval(Eval *eval)
{
    const Tensor *input = eval->in[0];
    int axis = eval_axis(eval, -1);
    Lanes lanes = lanes_of(input, axis, axis + 1), picked = lanes_of(eval->out, axis, axis + 1);
    int64_t *keys = eval_scratch(eval, DTYPE_INT64, lanes.length),
            *order = eval_scratch(eval, DTYPE_INT64, lanes.length);
    if (!keys || !order)
        return OUT_OF_MEMORY;
    for (int64_t lane = 0; lane < lane_count(lanes); lane++) {
        read_keys(input, lanes, lane, !node_int(eval->node, "largest", 1), keys);
        for (int64_t i = 0; i < lanes.length; i++)
            order[i] = i;
        qsort_r(order, (size_t)lanes.length, sizeof *order, compare_by_key, keys);
        write_lane(&eval->out[1], picked, lane, DTYPE_INT64, order);
        for (int64_t i = 0; i < picked.length; i++)
            memcpy(element_at(eval->out, lane_start(picked, lane) + i * lanes.inner),
                   element_at(input, lane_start(lanes, lane) + order[i] * lanes.inner), dtype_size(input->dtype));
    }
    return OK;
}

static int64_t count_flags(const uint8_t *flags, int64_t count)
{
    int64_t set = 0;
    for (int64_t i = 0; i < count; i++)
        set += flags[i] != 0;
    return set;
}

static Status non_zero_infer(Infer *infer)
{
    int rank = infer->in[0]->rank == 0 ? 1 : infer->in[0]->rank; /* ONNX Runtime takes a scalar for a vector */
    set_shape(infer->out, 2, (Dim[]){rank == RANK_UNKNOWN ? UNKNOWN_SIZE : dim_of(rank), UNKNOWN_SIZE});
    return OK;
}

/* Returns how many there are. */
static int64_t list_flags(const uint8_t *flags, int64_t count, int64_t *positions)
{
    int64_t listed = 0;
    while (count > 0 && !flags[count - 1])
        count--;
    /* Without a branch: a position that is not flagged gives way to the next. */
    for (int64_t i = 0; i < count; i++) {
        positions[listed] = i;
        listed += flags[i] != 0;
    }
    return listed;
}

static Status non_zero_eval(Eval *eval)
{
    Tensor flags, *out = eval->out;
    TRY(eval_converted(eval, eval->in[0], DTYPE_BOOL, &flags));
    if (flags.rank == 0)
        flags.dims[flags.rank++] = 1;
    int64_t found = count_flags(flags.data, tensor_count(&flags)), index[MAX_RANK] = {0};
    *out = (Tensor){DTYPE_INT64, 2, {flags.rank, found}};
    TRY(tensor_allocate(eval->arena, out, eval->err));

    int last = flags.rank - 1;
    int64_t *indices = out->data;
    const uint8_t *row = flags.data;
    for (int64_t written = 0; written < found; row += flags.dims[last]) {
        int64_t listed = list_flags(row, flags.dims[last], indices + last * found + written);
        for (int axis = 0; axis < last; axis++)
            copy_elements(sizeof *index, &index[axis], 0, indices + axis * found + written, 1, listed);
        written += listed;
        next_index(last, flags.dims, index);
    }
    return OK;
}

static bool has_axis(const Node *node)
{
    const Attribute *axis = node_attribute(node, "axis");
    return axis && axis->kind == ATTRIBUTE_INT;
}

static Status compress_infer(Infer *infer)
{
    if (infer->in[1]->rank != 1)
        note_oddity(infer, "its condition is no vector");
    if (!has_axis(infer->node))
        return infer_rank(infer, 1);
    int axis;
    TRY(infer_axis(infer, 0, &axis));
    copy_shape(infer->out, infer->in[0]);
    infer->out->dims[axis] = UNKNOWN_SIZE;
    return OK;
}

static Status compress_eval(Eval *eval)
{
    const Tensor *input = eval->in[0], *condition = eval->in[1];
    const uint8_t *keep = condition->data;
    Tensor *out = eval->out;
    *out = (Tensor){input->dtype, 1, {tensor_count(input)}};
    int axis = 0;
    if (has_axis(eval->node)) {
        axis = eval_axis(eval, 0);
        out->rank = input->rank;
        memcpy(out->dims, input->dims, sizeof out->dims);
    }
    Lanes lanes = lanes_of(out, axis, axis + 1);
    int64_t length = tensor_count(condition) < lanes.length ? tensor_count(condition) : lanes.length, written = 0;
    out->dims[axis] = count_flags(keep, length);
    TRY(tensor_allocate(eval->arena, out, eval->err));
    for (int64_t outer = 0; written < tensor_count(out); outer++) {
        for (int64_t i = 0; i < length; i++) {
            if (!keep[i])
                continue;
            copy_elements(dtype_size(out->dtype), element_at(input, (outer * lanes.length + i) * lanes.inner), 1,
                          element_at(out, written), 1, lanes.inner);
            written += lanes.inner;
        }
    }
    return OK;
}

enum { ONE_HOT_DEPTH = 1, ONE_HOT_VALUES };

static Status one_hot_infer(Infer *infer)
{
    const Type *indices = infer->in[0], *values = infer->in[ONE_HOT_VALUES];
    infer->out->dtype = values->dtype;
    TRY(require_scalar(infer, ONE_HOT_DEPTH));
    TRY(require_equal(infer, type_count(values), dim_of(2), "the number of values and 2"));
    TRY(infer_rank(infer, indices->rank + 1));
    int added;
    TRY(resolve_axis(infer, node_int(infer->node, "axis", -1), infer->out->rank, &added));
    for (int axis = 0; axis < indices->rank; axis++)
        infer->out->dims[axis + (axis >= added)] = indices->dims[axis];
    List depth = infer_list(infer, ONE_HOT_DEPTH, NULL);
    return list_size(infer, &depth, 0, &infer->out->dims[added]);
}

static Status one_hot_eval(Eval *eval)
{
    const Tensor *values = eval->in[ONE_HOT_VALUES];
    Tensor *out = eval->out;
    int axis = (int)((node_int(eval->node, "axis", -1) + out->rank) % out->rank);
    Lanes lanes = lanes_of(out, axis, axis + 1);
    fill_tensor(out, values->data);
    for (int64_t lane = 0; lane < lane_count(lanes); lane++) {
        int64_t index = tensor_integer(eval->in[0], lane);
        index += index < 0 ? lanes.length : 0;
        if (index >= 0 && index < lanes.length)
            memcpy(element_at(out, lane_start(lanes, lane) + index * lanes.inner), element_at(values, 1),
                   dtype_size(out->dtype));
    }
    return OK;
}

static void extreme_depends(const Link *link, int default_axis, Dependence *on)
{
    int axis;
    if (infer_axis(link->infer, default_axis, &axis) != OK)
        return;
    Axes axes = axes_between(axis, axis + 1);
    follow_unreduced(link, &axes, on);
}

static void arg_extreme_depends(const Link *link, Dependence *on)
{
    extreme_depends(link, 0, on);
}

static void top_k_depends(const Link *link, Dependence *on)
{
    extreme_depends(link, -1, on);
}

static void compress_depends(const Link *link, Dependence *on)
{
    if (has_axis(link->node))
        extreme_depends(link, 0, on);
}

static void one_hot_depends(const Link *link, Dependence *on)
{
    int rank = link->infer->in[0]->rank, added;
    if (link->input != 0 || resolve_axis(link->infer, node_int(link->node, "axis", -1), rank + 1, &added) != OK)
        return;
    for (int axis = 0; axis < rank; axis++)
        follow_axis(on, axis, link->index[axis + (axis >= added)]);
}

const OpDef search_ops[] = {
    ONNX_OP("ArgMax", 1, {1, 1}, {1, 1}, {T_NUMBER}, {T_INT64}, .infer = arg_extreme_infer, .eval = arg_extreme_eval,
            .depends = arg_extreme_depends, .halves = HALVES_FLOAT16, .flags = "keepdims", .takes_any_rank = true,
            .formula = {PRIMITIVE_MAX}),
    ONNX_OP("ArgMin", 1, {1, 1}, {1, 1}, {T_NUMBER}, {T_INT64}, .infer = arg_extreme_infer, .eval = arg_extreme_eval,
            .depends = arg_extreme_depends, .halves = HALVES_FLOAT16, .flags = "keepdims", .takes_any_rank = true,
            .formula = {PRIMITIVE_MIN}),
    ONNX_OP("TopK", 1, {1, 2}, {2, 2}, {T_NUMBER, T_INDEX}, {T_AS_0, T_INT64}, .shape_inputs = INPUT(1),
            .infer = top_k_infer, .eval = top_k_eval, .depends = top_k_depends, .halves = HALVES_FLOAT16,
            .flags = "largest", .takes_any_rank = true),
    ONNX_OP("NonZero", 9, {1, 1}, {1, 1}, {T_NUMBER}, {T_INT64},
            OP_SIZED_BY_DATA | OP_TAKES_UNRANKED | OP_LISTS_NONZERO, .shape_inputs = INPUT(0), .infer = non_zero_infer,
            .eval = non_zero_eval),
    ONNX_OP("Compress", 9, {2, 2}, {1, 1}, {T_ANY, T_BOOL}, {T_AS_0}, OP_SIZED_BY_DATA, .shape_inputs = INPUT(1),
            .infer = compress_infer, .eval = compress_eval, .depends = compress_depends, .kind = KIND_MOVER,
            .halves = HALVES_FLOAT16),
    ONNX_OP("OneHot", 9, {3, 3}, {1, 1}, {T_NUMBER, T_NUMBER, T_ANY}, .shape_inputs = INPUT(ONE_HOT_DEPTH),
            .infer = one_hot_infer, .eval = one_hot_eval, .depends = one_hot_depends),
    {0},
};
