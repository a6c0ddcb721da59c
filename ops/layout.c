/* Operators that reorder or repeat their input's elements. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/walk.h"

static Status read_permutation(const Infer *infer, Axes *order)
{
    int rank = infer->in[0]->rank;
    List list = infer_list(infer, NO_INPUT, "perm");
    if (list.given && list.count != rank)
        return reject(infer, "the permutation has %" PRId64 " entries for an input of rank %d", list.count, rank);
    TRY(resolve_axes(infer, &list, rank, order));
    for (int axis = 0; !list.given && axis < rank; axis++)
        order->items[axis] = rank - 1 - axis;
    return OK;
}

static Status transpose_infer(Infer *infer)
{
    Axes order;
    TRY(read_permutation(infer, &order));
    infer->out->rank = infer->in[0]->rank;
    for (int axis = 0; axis < infer->out->rank; axis++)
        infer->out->dims[axis] = infer->in[0]->dims[order.items[axis]];
    return OK;
}

static bool transpose_index(const Node *node, int output, const Dim *index, Dim *input_index)
{
    Inspection inspection;
    const Infer *infer = inspect_node(&inspection, node);
    Axes order;
    if (output != 0 || !infer || read_permutation(infer, &order) != OK)
        return false;
    for (int axis = 0; axis < infer->in[0]->rank; axis++)
        input_index[order.items[axis]] = index[axis];
    return true;
}

static Status transpose_eval(Eval *eval)
{
    Inspection inspection;
    Axes order;
    TRY(read_permutation(inspect_eval(&inspection, eval), &order));
    copy_permuted(eval->in[0], order.items, eval->out);
    return OK;
}

static Status expand_infer(Infer *infer)
{
    TRY(infer_listed_shape(infer, 1));
    return infer->out->rank == RANK_UNKNOWN ? OK
                                            : broadcast_into(infer, infer->out, infer->in[0]->rank, infer->in[0]->dims);
}

/* Serves Tile and Expand: a size that is 1 or the output's, whichever, wraps around just as a tiled one does. */
static bool repeat_index(const Node *node, int output, const Dim *index, Dim *input_index)
{
    const Value *input = node->inputs[0], *result = node->outputs[0];
    if (output != 0 || input->type.rank == RANK_UNKNOWN || result->type.rank < input->type.rank)
        return false;
    int added = result->type.rank - input->type.rank;
    for (int axis = 0; axis < input->type.rank; axis++) {
        Dim size = value_dim(input, axis), at = index[added + axis];
        bool kept = !dim_is(size, 1) && dim_equal(size, value_dim(result, added + axis));
        input_index[axis] = kept ? at : dim_mod(at, size);
    }
    return true;
}

static Status expand_eval(Eval *eval)
{
    const Tensor *input = eval->in[0];
    Tensor *out = eval->out;
    copy_dense(out->rank, out->dims, input, broadcast_layout(input->rank, input->dims, out->rank), out);
    return OK;
}

static Status tile_infer(Infer *infer)
{
    const Type *input = infer->in[0];
    List repeats = infer_list(infer, 1, NULL);
    if (repeats.count >= 0 && repeats.count != input->rank)
        return reject(infer, "has %" PRId64 " repeats for an input of rank %d", repeats.count, input->rank);
    infer->out->rank = input->rank;
    for (int axis = 0; axis < input->rank; axis++) {
        Dim times;
        TRY(list_size(infer, &repeats, axis, &times));
        infer->out->dims[axis] = size_is_unknown(times) ? times : dim_mul(times, input->dims[axis]);
    }
    return OK;
}

static Status tile_eval(Eval *eval)
{
    const Tensor *input = eval->in[0];
    Layout dense = dense_layout(input->rank, input->dims), from = {0};
    int64_t dims[MAX_WALK_RANK];
    for (int axis = 0; axis < input->rank; axis++) {
        dims[2 * axis] = eval->out->dims[axis] / input->dims[axis];
        dims[2 * axis + 1] = input->dims[axis];
        from.strides[2 * axis + 1] = dense.strides[axis];
    }
    copy_dense(2 * input->rank, dims, input, from, eval->out);
    return OK;
}

static Status concat_infer(Infer *infer)
{
    if (!node_attribute(infer->node, "axis"))
        return reject(infer, "has no axis");
    int axis;
    TRY(infer_axis(infer, 0, &axis));
    Type *out = infer->out;
    int count = infer->node->input_count, first = 0;
    for (int i = 1; i < count; i++)
        TRY(require_rank(infer, i, infer->in[0]->rank, infer->in[0]->rank));
    /* As in ONNX Runtime, a part that adds nothing need not fit the others. */
    while (first < count && dim_is(infer->in[first]->dims[axis], 0))
        first++;
    copy_shape(out, infer->in[first % count]);
    for (int i = 0; i < count; i++) {
        const Type *part = infer->in[i];
        for (int other = 0; other < out->rank; other++) {
            if (other != axis && !dim_is(part->dims[axis], 0))
                TRY(require_equal(infer, out->dims[other], part->dims[other],
                                  "the sizes of an axis that is not joined"));
            else if (other != axis && sizes_differ(out->dims[other], part->dims[other]))
                note_oddity(infer, "an empty part does not fit the others");
        }
        if (i > first)
            out->dims[axis] = dim_add(out->dims[axis], part->dims[axis]);
    }
    return OK;
}

static Status concat_eval(Eval *eval)
{
    int axis = eval_axis(eval, 0);
    Layout to = dense_layout(eval->out->rank, eval->out->dims);
    for (int i = 0; i < eval->node->input_count; i++) {
        const Tensor *part = eval->in[i];
        copy_box(part->rank, part->dims, part, dense_layout(part->rank, part->dims), eval->out, to);
        to.offset += part->dims[axis] * to.strides[axis];
    }
    return OK;
}

static void concat_depends(const Link *link, Dependence *on)
{
    int joined;
    if (infer_axis(link->infer, 0, &joined) != OK)
        return;
    Dim place = link->index[joined];
    for (int i = 0; i < link->input; i++) {
        if (link->node->inputs[i]->type.rank == RANK_UNKNOWN)
            return;
        place = dim_sub(place, value_dim(link->node->inputs[i], joined));
    }
    for (int axis = 0; axis < link->infer->in[0]->rank; axis++)
        follow_axis(on, axis, axis == joined ? place : link->index[axis]);
}

const OpDef layout_ops[] = {
    ONNX_OP("Transpose", 1, {1, 1}, {1, 1}, {T_ANY}, {T_AS_0}, OP_EXACT_RULES, .moved_inputs = INPUT(0),
            .infer = transpose_infer, .index_map = transpose_index, .eval = transpose_eval, .halves = HALVES_BOTH),
    ONNX_OP("Expand", 8, {2, 2}, {1, 1}, {T_ANY, T_INDEX}, {T_AS_0}, .shape_inputs = INPUT(1), .moved_inputs = INPUT(0),
            .infer = expand_infer, .index_map = repeat_index, .eval = expand_eval, .halves = HALVES_BOTH),
    ONNX_OP("Tile", 6, {2, 2}, {1, 1}, {T_ANY, T_INDEX}, {T_AS_0}, .shape_inputs = INPUT(1), .moved_inputs = INPUT(0),
            .infer = tile_infer, .index_map = repeat_index, .eval = tile_eval, .halves = HALVES_FLOAT16),
    ONNX_OP("Concat", 4, {1, VARIADIC}, {1, 1}, {T_ANY, T_AS_0}, {T_AS_0}, .moved_inputs = ALL_INPUTS,
            .infer = concat_infer, .eval = concat_eval, .depends = concat_depends, .halves = HALVES_BOTH,
            .takes_any_rank = true),
    {0},
};
