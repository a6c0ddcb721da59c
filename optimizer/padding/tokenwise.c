/* Which nodes work token by token, by what their entries say, and in a way that survives the merging of two axes. */

#include "ops/op.h"
#include "optimizer/padding/region.h"
#include "optimizer/rotary/rotary.h"

enum { FIRST_INNER_LABEL = 240 };

int count_token_axes(const Region *region, const Value *value, bool length_first)
{
    Dim batch = region->scores.queries.batch, length = region->scores.key_count;
    int rank = value->type.rank, count = 0;
    if (rank >= 2 && dim_equal(value_dim(value, length_first), batch) &&
        dim_equal(value_dim(value, !length_first), length))
        count = 2;
    else if (rank >= 1 && dim_equal(value_dim(value, 0), dim_mul(batch, length)))
        count = 1;
    for (int axis = count; axis < rank; axis++)
        if (!dim_is_constant(value_dim(value, axis)) || value_dim(value, axis).constant < 1)
            return 0;
    return count;
}

bool swaps_token_axes(const Node *node)
{
    size_t count;
    const int64_t *permutation = node_is(node, "Transpose") ? node_ints(node, "perm", &count) : NULL;
    return permutation && count >= 2 && permutation[0] == 1 && permutation[1] == 0;
}

/* An operand of an elementwise node is the same for all tokens if it is 1, or absent, along their axes. */
static bool read_broadcast(const Node *node, int token_axes, Member *member)
{
    int inner_rank = node->outputs[0]->type.rank - token_axes;
    member->token_inputs = 0;
    for (int i = 0; i < node->input_count; i++) {
        const Value *input = node->inputs[i];
        if (input && input->type.rank == RANK_UNKNOWN)
            return false;
        for (int axis = 0; input && axis < input->type.rank; axis++) {
            bool is_token_axis = axis < input->type.rank - inner_rank;
            if (!is_token_axis && !dim_is_constant(value_dim(input, axis)))
                return false;
            if (is_token_axis && !dim_is(value_dim(input, axis), 1))
                member->token_inputs |= 1U << i;
        }
    }
    return member->token_inputs != 0;
}

/* The element of a value for the key of the scores, at any place within that token. */
static Element element_of_token(const Region *region, Value *value, bool length_first)
{
    const Scores *scores = &region->scores;
    Element element = {value};
    for (int axis = 0; axis < value->type.rank; axis++)
        element.index[axis] = dim_index(region->rw->model->dims, FIRST_INNER_LABEL + axis, value_dim(value, axis));
    Dim outer = length_first ? scores->key : scores->queries.row,
        inner = length_first ? scores->queries.row : scores->key;
    if (count_token_axes(region, value, length_first) == 1)
        outer = dim_add(dim_mul(outer, length_first ? scores->queries.batch : scores->key_count), inner);
    else
        element.index[1] = inner;
    element.index[0] = outer;
    return element;
}

static bool tells_token(const Region *region, Dim index)
{
    return dim_mentions(index, dim_atom(region->scores.key)) ||
           dim_mentions(index, dim_atom(region->scores.queries.row));
}

typedef enum { INPUT_OF_TOKEN, INPUT_SHARED, INPUT_MIXED } InputUse;

static InputUse use_of_input(const Region *region, const Element *result, int input, bool length_first)
{
    const Node *node = result->value->producer;
    Value *value = node->inputs[input];
    if (value->type.rank == RANK_UNKNOWN)
        return INPUT_MIXED;
    Dependence on = node_dependence(node, result->value->output_index, input, result->index);
    int token_axes = count_token_axes(region, value, length_first);
    Element own = element_of_token(region, value, length_first);
    bool is_own = token_axes > 0, is_shared = true;
    for (int axis = 0; axis < value->type.rank; axis++) {
        bool is_followed = !(on.combined >> axis & 1), varies = is_followed && tells_token(region, on.index[axis]);
        is_own &= axis < token_axes ? is_followed && dim_equal(on.index[axis], own.index[axis]) : !varies;
        is_shared &= !varies;
    }
    /* What is broadcast must not reach up to the tokens' axes. */
    int inner_rank =
        result->value->type.rank - count_token_axes(region, result->value, length_first != swaps_token_axes(node));
    is_shared &= value->type.rank - __builtin_popcount(on.combined) <= inner_rank;
    return is_own ? INPUT_OF_TOKEN : is_shared ? INPUT_SHARED : INPUT_MIXED;
}

static bool read_inputs(const Region *region, const Element *result, Member *member)
{
    const Node *node = result->value->producer;
    for (int i = 0; i < node->input_count; i++) {
        InputUse use = node->inputs[i] ? use_of_input(region, result, i, member->length_first) : INPUT_SHARED;
        if (use == INPUT_MIXED)
            return false;
        member->token_inputs |= (uint32_t)(use == INPUT_OF_TOKEN) << i;
    }
    return member->token_inputs != 0;
}

/* The nodes that pack.c writes anew, and those that need at most their axes counted from the end. */
static bool can_be_rewritten(const Region *region, const Node *node, const Member *member)
{
    int token_axes = count_token_axes(region, node->outputs[0], member->length_first != swaps_token_axes(node));
    bool keeps_rank = node->inputs[0]->type.rank == node->outputs[0]->type.rank;
    Rotary rotary;
    if (node_has_trait(node, OP_RESHAPES))
        return member->token_inputs == 1;
    for (int i = 0; i < node->input_count; i++)
        if (member->token_inputs >> i & 1 &&
            count_token_axes(region, node->inputs[i], member->length_first) != token_axes)
            return false;
    if (node_is(node, "Transpose") || node_is(node, "Expand"))
        return keeps_rank && member->token_inputs == 1 && (node_is(node, "Expand") || node_attribute(node, "perm"));
    if (rotary_of_node(node, &rotary))
        return node->inputs[0]->type.rank == 3 && token_axes == 2 && !member->length_first &&
               member->token_inputs == (1U | 1U << node_place_for(node, FOR_POSITIONS));
    return node_spares_leading_axes(node, member->token_inputs & 1 ? token_axes : 0);
}

bool read_member(const Region *region, const Node *node, bool length_first, Member *member)
{
    *member = (Member){.length_first = length_first};
    if (!node->op || node->op->traits & OP_RANDOM || !node->input_count || !node->inputs[0] || !node->output_count ||
        !node->outputs[0] || node->input_count > MAX_MEMBER_INPUTS)
        return false;
    bool results_length_first = length_first != swaps_token_axes(node);
    for (int i = 0; i < node->output_count; i++) {
        Value *output = node->outputs[i];
        bool is_range = i > 0 && output && output->type.rank == 0 && node->op->traits & OP_ROUNDS_BY_RANGE;
        if (!output || is_range)
            continue;
        if (!count_token_axes(region, output, results_length_first))
            return false;
        if (node->op->traits & OP_ELEMENTWISE)
            return read_broadcast(node, count_token_axes(region, output, length_first), member);
        Element result = element_of_token(region, output, results_length_first);
        if (!read_inputs(region, &result, member))
            return false;
    }
    return can_be_rewritten(region, node, member);
}
