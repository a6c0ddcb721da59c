#include "ops/dependence.h"

static const Value *source_of(const Link *link)
{
    return link->node->inputs[link->input];
}

static const Value *result_of(const Link *link)
{
    return link->node->outputs[link->output];
}

void follow_axis(Dependence *on, int axis, Dim index)
{
    on->index[axis] = index;
    on->combined &= ~(1U << axis);
}

/* A size that is neither 1 nor the result's may turn out to be either. */
void follow_result_axis(const Link *link, int axis, int result_axis, Dependence *on)
{
    Dim size = value_dim(source_of(link), axis), index = link->index[result_axis];
    bool is_kept = !dim_is(size, 1) && dim_equal(size, value_dim(result_of(link), result_axis));
    follow_axis(on, axis, is_kept ? index : dim_mod(index, size));
}

void follow_broadcast(const Link *link, int count, int first, Dependence *on)
{
    for (int axis = 0; first >= 0 && axis < count; axis++)
        follow_result_axis(link, axis, first + axis, on);
}

void follow_except(const Link *link, const Axes *combined, Dependence *on)
{
    int rank = source_of(link)->type.rank, first = result_of(link)->type.rank - rank;
    for (int axis = 0; first >= 0 && axis < rank; axis++)
        if (!combined->has[first + axis])
            follow_result_axis(link, axis, first + axis, on);
}

void follow_unreduced(const Link *link, const Axes *reduced, Dependence *on)
{
    int rank = source_of(link)->type.rank;
    bool keeps_axes = result_of(link)->type.rank == rank;
    for (int axis = 0, next = 0; link->input == 0 && axis < rank; next += keeps_axes || !reduced->has[axis], axis++)
        if (!reduced->has[axis])
            follow_axis(on, axis, link->index[next]);
}

/* An operand of a matrix product by NumPy's rules, whose last two axes may be stored swapped. */
static void follow_factor(const Link *link, Dependence *on)
{
    const Node *node = link->node;
    bool is_right = link->input > 0;
    bool is_transposed = node_has_trait(node, OP_TRANSPOSES) && node_int(node, is_right ? "transB" : "transA", 0);
    int rank = source_of(link)->type.rank, result_rank = result_of(link)->type.rank;
    int own_axes = (node->inputs[0]->type.rank > 1) + (node_input_for(node, FOR_WEIGHT)->type.rank > 1);
    if (rank < 2)
        return;
    follow_broadcast(link, rank - 2, result_rank - own_axes - (rank - 2), on);
    follow_axis(on, is_right != is_transposed ? rank - 1 : rank - 2,
                link->index[result_rank - (is_right ? 1 : own_axes)]);
}

void depends_elementwise(const Link *link, Dependence *on)
{
    follow_except(link, &(Axes){0}, on);
}

void depends_on_same_element(const Link *link, Dependence *on)
{
    if (link->input == 0)
        depends_elementwise(link, on);
}

void depends_along_last_axis(const Link *link, Dependence *on)
{
    int rank = result_of(link)->type.rank;
    Axes last = axes_between(rank > 0 ? rank - 1 : 0, rank);
    follow_except(link, &last, on);
}

void depends_within_channel(const Link *link, Dependence *on)
{
    if (link->input == 0 && source_of(link)->type.rank >= 2)
        follow_broadcast(link, 2, 0, on);
}

void depends_from_axis_on(const Link *link, Dependence *on)
{
    int first;
    if (infer_axis(link->infer, -1, &first) != OK)
        return;
    Axes axes = axes_between(first, result_of(link)->type.rank);
    follow_except(link, &axes, on);
}

void depends_as_product(const Link *link, Dependence *on)
{
    Purpose purpose = node_purpose(link->node, link->input);
    if (link->input == 0 || purpose == FOR_WEIGHT)
        follow_factor(link, on);
    else if (purpose == FOR_BIAS)
        depends_elementwise(link, on);
}

Dependence node_dependence(const Node *node, int output, int input, const Dim *index)
{
    Dependence on = {.combined = ALL_AXES};
    const OpDef *op = node->op;
    if (!op || node->inputs[input]->type.rank == RANK_UNKNOWN || node->outputs[output]->type.rank == RANK_UNKNOWN)
        return on;
    Inspection inspection;
    Link link = {node, output, input, index};
    if (op->index_map) {
        if (input == 0 && op->index_map(node, output, index, on.index))
            on.combined = 0;
    } else if (op->traits & OP_ELEMENTWISE) {
        depends_elementwise(&link, &on);
    } else if (op->depends && (link.infer = inspect_node(&inspection, node))) {
        op->depends(&link, &on);
    }
    on.combined &= (1U << node->inputs[input]->type.rank) - 1;
    return on;
}

bool node_spares_leading_axes(const Node *node, int count)
{
    Inspection inspection;
    const Infer *infer = node->op && node->op->takes_any_rank ? inspect_node(&inspection, node) : NULL;
    if (!infer)
        return false;
    int rank = infer->in[0]->rank, place = node_place_for(node, FOR_AXES), axis;
    if (place < 0) {
        /* A mover's own default is the first axis. With any other default, `depends` tells. */
        int64_t fallback = node->op->moved_inputs ? 0 : -1;
        return rank == 0 ? count == 0 : infer_axis(infer, fallback, &axis) == OK && axis >= count;
    }
    List list = infer_list(infer, place, "axes");
    Axes axes;
    if (!list_is_constant(&list) || !list.count || resolve_axes(infer, &list, rank, &axes) != OK)
        return false;
    for (axis = 0; axis < count; axis++)
        if (axes.has[axis])
            return false;
    return true;
}
