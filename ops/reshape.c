/* Operators that keep the elements in their order. */

#include "ops/eval.h"
#include "ops/families.h"

static Status identity_infer(Infer *infer)
{
    if (infer->pool)
        infer->out->constant = infer->in[0]->constant;
    return infer_same_shape(infer);
}

/* The product of the sizes that are known. Those of 0 count only if `with_empty`. */
static Dim known_product(const Type *type, bool with_empty)
{
    Dim product = dim_of(1);
    for (int axis = 0; axis < type->rank; axis++)
        if (!size_is_unknown(type->dims[axis]) && (with_empty || !dim_is(type->dims[axis], 0)))
            product = dim_mul(product, type->dims[axis]);
    return product;
}

static Status reject_reshape(const Infer *infer)
{
    return reject(infer, "cannot reshape %s to %s", describe_shape(infer, infer->in[0]),
                  describe_shape(infer, infer->out));
}

/* Uses that the element count stays: to find the one size that is open, or else to learn an equality. */
static Status conserve_count(Infer *infer, bool has_wildcard)
{
    int open = 0, open_count = 0;
    for (int axis = 0; axis < infer->out->rank; axis++) {
        if (size_is_unknown(infer->out->dims[axis])) {
            open = axis;
            open_count++;
        }
    }
    Dim have = type_count(infer->in[0]), placed = known_product(infer->out, true);
    if (open_count == 0)
        return sizes_differ(have, placed) ? reject_reshape(infer) : require_equal(infer, have, placed, "the counts");
    if (open_count > 1 || (dim_is(placed, 0) && !has_wildcard))
        return OK;
    if (dim_is(placed, 0)) {
        if (sizes_differ(have, placed))
            return reject_reshape(infer);
        if (!dim_is_constant(known_product(infer->in[0], false)))
            return OK;
        /* Any size would do for an empty tensor: take the one that fits the other axes. */
        have = known_product(infer->in[0], false);
        placed = known_product(infer->out, false);
    }
    Dim size;
    if (!dim_divide_exactly(have, placed, &size)) {
        if (dim_is_constant(have) && dim_is_constant(placed))
            return reject_reshape(infer);
        size = dim_div(have, placed);
    }
    infer->out->dims[open] = size;
    return OK;
}

static Status reshape_infer(Infer *infer)
{
    const Type *input = infer->in[0];
    List shape = infer_list(infer, 1, NULL);
    if (shape.count < 0)
        return OK;
    TRY(infer_rank(infer, shape.count));

    bool zero_copies = !node_int(infer->node, "allowzero", 0), has_wildcard = false;
    for (int axis = 0; shape.known && axis < shape.count; axis++) {
        Dim given = list_at(&shape, axis);
        if (dim_is(given, -1)) {
            if (has_wildcard)
                return reject(infer, "the shape has more than one -1");
            has_wildcard = true;
        } else if (!dim_is(given, 0) || !zero_copies) {
            TRY(list_size(infer, &shape, axis, &infer->out->dims[axis]));
            dim_assume_at_least(given, dim_of(0)); /* a computed size must not turn out to be the code -1 */
        } else if (axis < input->rank) {
            infer->out->dims[axis] = input->dims[axis];
        } else if (input->rank != RANK_UNKNOWN) {
            return reject(infer, "the 0 at axis %d copies a size that an input of rank %d lacks", axis, input->rank);
        }
    }
    return input->rank == RANK_UNKNOWN ? OK : conserve_count(infer, has_wildcard);
}

static Status flatten_infer(Infer *infer)
{
    const Type *input = infer->in[0];
    int axis = input->rank;
    if (node_int(infer->node, "axis", 1) != input->rank)
        TRY(infer_axis(infer, 1, &axis));
    set_shape(infer->out, 2,
              (Dim[]){dim_product(axis, input->dims), dim_product(input->rank - axis, input->dims + axis)});
    return OK;
}

/* False if some size may or may not be 1. */
static bool find_unit_axes(const Type *type, Axes *axes)
{
    *axes = (Axes){0};
    for (int axis = 0; axis < type->rank; axis++) {
        axes->has[axis] = dim_is(type->dims[axis], 1);
        if (!axes->has[axis] && !sizes_differ(type->dims[axis], dim_of(1)))
            return false;
    }
    return true;
}

static Status squeeze_infer(Infer *infer)
{
    const Type *input = infer->in[0];
    List list = infer_list(infer, 1, "axes");
    if (!list_is_constant(&list)) /* of several axes, one may come twice */
        return list.count == 1 && input->rank > 0 ? infer_rank(infer, input->rank - 1) : OK;
    Axes axes;
    TRY(resolve_axis_set(infer, &list, input->rank, &axes));
    if (list.count == 0 && !find_unit_axes(input, &axes))
        return OK;

    Type *out = infer->out;
    out->rank = 0;
    for (int axis = 0; axis < input->rank; axis++) {
        if (!axes.has[axis])
            out->dims[out->rank++] = input->dims[axis];
        else if (sizes_differ(input->dims[axis], dim_of(1)))
            return reject(infer, "axis %d of %s is not of size 1", axis, describe_shape(infer, input));
        else
            TRY(require_equal(infer, input->dims[axis], dim_of(1), "the size and 1"));
    }
    return OK;
}

static Status unsqueeze_infer(Infer *infer)
{
    const Type *input = infer->in[0];
    List list = infer_list(infer, 1, "axes");
    if (!list.given)
        return reject(infer, "has no axes");
    if (list.count < 0)
        return OK;
    TRY(infer_rank(infer, input->rank + list.count));
    if (!list_is_constant(&list))
        return OK;
    Axes axes;
    TRY(resolve_axes(infer, &list, infer->out->rank, &axes));
    for (int axis = 0, kept = 0; axis < infer->out->rank; axis++)
        infer->out->dims[axis] = axes.has[axis] ? dim_of(1) : input->dims[kept++];
    return OK;
}

/* The axes [first, end) of a shape. */
typedef struct {
    Type type;
    int first, end;
} Group;

static Dim group_count(const Group *group)
{
    return dim_product(group->end - group->first, group->type.dims + group->first);
}

/* The shortest next groups with as many elements on both sides; failing that, all that is left. */
static void next_groups(Group *from, Group *to)
{
    from->first = from->end;
    to->first = to->end;
    for (from->end = from->first + 1; from->end <= from->type.rank; from->end++)
        for (to->end = to->first; to->end <= to->type.rank; to->end++)
            if (dim_equal(group_count(from), group_count(to)))
                return;
    from->end = from->type.rank;
    to->end = to->type.rank;
}

static void map_group(const Group *from, const Group *to, const Dim *index, Dim *input_index)
{
    Dim flat = dim_of(0);
    for (int axis = to->first; axis < to->end; axis++)
        if (!dim_is(to->type.dims[axis], 1))
            flat = dim_add(dim_mul(flat, to->type.dims[axis]), index[axis]);

    bool outermost = true; /* which needs no remainder */
    for (int axis = from->first; axis < from->end; axis++) {
        Dim size = from->type.dims[axis];
        input_index[axis] = dim_of(0);
        if (dim_is(size, 1))
            continue;
        Dim quotient = dim_div(flat, dim_product(from->end - axis - 1, from->type.dims + axis + 1));
        input_index[axis] = outermost ? quotient : dim_mod(quotient, size);
        outermost = false;
    }
}

static bool reshape_index(const Node *node, int output, const Dim *index, Dim *input_index)
{
    Group from = {current_type(node->inputs[0])}, to = {current_type(node->outputs[0])};
    if (output != 0 || from.type.rank == RANK_UNKNOWN || to.type.rank == RANK_UNKNOWN)
        return false;
    while (from.end < from.type.rank) {
        next_groups(&from, &to);
        map_group(&from, &to, index, input_index);
    }
    return true;
}

enum { DROPOUT_RATIO = 1, DROPOUT_TRAINING };

/* As far as constants tell. */
static bool is_training(const Infer *infer)
{
    const Type *ratio = infer_input(infer, DROPOUT_RATIO), *training = infer_input(infer, DROPOUT_TRAINING);
    return training && training->constant && tensor_integer(training->constant, 0) &&
           (!ratio || (ratio->constant && tensor_double(ratio->constant, 0) != 0));
}

static Status dropout_infer(Infer *infer)
{
    TRY(require_scalar(infer, DROPOUT_RATIO));
    TRY(require_scalar(infer, DROPOUT_TRAINING));
    if (is_to_run(infer) && is_training(infer))
        return unsupported(infer, "training mode is not implemented");
    enum { BOOL_MASK_OPSET = 10 };
    for (int i = 0; i < infer->node->output_count; i++)
        copy_shape(&infer->out[i], infer->in[0]);
    if (infer->node->output_count > 1 && infer->opset < BOOL_MASK_OPSET)
        infer->out[1].dtype = infer->out[0].dtype;
    return OK;
}

static Status dropout_eval(Eval *eval)
{
    Inspection inspection;
    if (is_training(inspect_eval(&inspection, eval)))
        return unsupported(eval, "training mode is not implemented");
    Tensor *mask = eval_output(eval, 1);
    if (mask) {
        double one;
        store_integer(mask->dtype, &one, 0, 1);
        fill_tensor(mask, &one);
    }
    return eval_copy(eval);
}

#define ENTRY(name, since, least, most, more_traits, infer_function, ...)                                              \
    ONNX_OP(name, since, {least, most}, {1, 1}, {T_PACKED, T_INDEX}, {T_AS_0}, OP_RESHAPES | (more_traits),            \
            .shape_inputs = (most) > 1 ? INPUT(1) : 0, .moved_inputs = INPUT(0), .infer = (infer_function),            \
            .index_map = reshape_index, .eval = eval_copy, __VA_ARGS__)

const OpDef reshape_ops[] = {
    ENTRY("Identity", 1, 1, 1, OP_ELEMENTWISE, identity_infer, .halves = HALVES_BOTH),
    ENTRY("Reshape", 5, 2, 2, OP_TAKES_UNRANKED | OP_EXACT_RULES, reshape_infer, .halves = HALVES_BOTH,
          .flags = "allowzero"),
    ENTRY("Flatten", 1, 1, 1, 0, flatten_infer, .halves = HALVES_BOTH),
    ENTRY("Squeeze", 1, 1, 2, 0, squeeze_infer, .halves = HALVES_BOTH),
    ENTRY("Unsqueeze", 1, 1, 2, 0, unsqueeze_infer, .halves = HALVES_BOTH),
    ONNX_OP("Dropout", 7, {1, 3}, {1, 2}, {T_NUMBER, T_FLOAT, T_BOOL}, {T_AS_0, T_BOOL}, OP_RANDOM | OP_TAKES_UNRANKED,
            .infer = dropout_infer, .eval = dropout_eval, .depends = depends_on_same_element),
    {0},
};
