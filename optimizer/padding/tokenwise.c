/* Which nodes work token by token. */

#include "ops/op.h"
#include "optimizer/padding/region.h"
#include "optimizer/rotary/rotary.h"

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

/* Weights may be broadcast against the input too, so they must not reach up to the tokens' axes. */
static bool others_are_weights(const Node *node, int first, int most_axes)
{
    for (int i = first; i < node->input_count; i++)
        if (node->inputs[i] && (node->inputs[i]->type.rank == RANK_UNKNOWN || node->inputs[i]->type.rank > most_axes))
            return false;
    return true;
}

static bool slices_within_tokens(const Node *node, int token_axes)
{
    const Tensor *axes = node_input(node, 3) ? node->inputs[3]->type.constant : NULL;
    for (int64_t i = 0; axes && i < tensor_count(axes); i++) {
        int64_t axis = tensor_integer(axes, i);
        if ((axis < 0 ? axis + node->inputs[0]->type.rank : axis) < token_axes)
            return false;
    }
    return axes != NULL;
}

static bool transposes_within_tokens(const Node *node, int token_axes)
{
    size_t count;
    const int64_t *permutation = node_ints(node, "perm", &count);
    if (swaps_token_axes(node))
        return token_axes == 2;
    return permutation && count >= (size_t)token_axes && permutation[0] == 0 &&
           permutation[token_axes - 1] == token_axes - 1;
}

static bool works_within_tokens(const Node *node, int token_axes, Member *member)
{
    int rank = node->inputs[0]->type.rank, inner_rank = rank - token_axes;
    Rotary rotary;
    if (node->op->traits & OP_RESHAPES)
        return true;
    if (node_is(node, "Transpose"))
        return transposes_within_tokens(node, token_axes);
    if (inner_rank < 1)
        return false;
    if (IS_ONE_OF(node, "MatMul", "FusedMatMul", "Gemm"))
        return !node_int(node, "transA", 0) && !node_int(node, "transBatchA", 0) && node->inputs[1]->type.rank == 2 &&
               others_are_weights(node, 2, 1);
    if (IS_ONE_OF(node, "MatMulNBits", "BiasGelu", "FastGelu", "QuickGelu", "Gelu"))
        return true;
    if (IS_ONE_OF(node, "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "Softmax",
                  "LogSoftmax"))
        return axis_attribute(node, -1, rank) >= token_axes && others_are_weights(node, 1, inner_rank);
    if (IS_ONE_OF(node, "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")) {
        member->token_inputs |= 2;
        return inner_rank == 1 && type_same_shape(&node->inputs[0]->type, &node->inputs[1]->type);
    }
    if (node_is(node, "Concat"))
        member->token_inputs = UINT32_MAX >> (MAX_MEMBER_INPUTS - node->input_count);
    if (IS_ONE_OF(node, "Concat", "Split", "Gather", "ArgMax", "ArgMin"))
        return axis_attribute(node, 0, rank) >= token_axes;
    if (node_is(node, "Slice"))
        return slices_within_tokens(node, token_axes);
    if (is_reduction(node))
        return reduced_axis(node) >= token_axes;
    if (!rotary_of_node(node, &rotary) || rank != 3 || member->length_first)
        return false;
    member->token_inputs |= 1U << (node->domain[0] ? 1 : 3);
    return token_axes == 2;
}

bool read_member(const Region *region, const Node *node, bool length_first, Member *member)
{
    *member = (Member){.token_inputs = 1, .length_first = length_first};
    if (!node->op || node->op->traits & OP_RANDOM || !node->input_count || !node->inputs[0] || !node->output_count ||
        !node->outputs[0] || node->input_count > MAX_MEMBER_INPUTS)
        return false;
    bool results_length_first = length_first != swaps_token_axes(node);
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && !count_token_axes(region, node->outputs[i], results_length_first))
            return false;
    if (node->op->traits & OP_ELEMENTWISE)
        return read_broadcast(node, count_token_axes(region, node->outputs[0], length_first), member);
    int token_axes = count_token_axes(region, node->inputs[0], length_first);
    /* Dividing by an expanded norm is how PyTorch normalises. */
    if (node_is(node, "Expand"))
        return token_axes && node->inputs[0]->type.rank == node->outputs[0]->type.rank;
    if (!token_axes || !works_within_tokens(node, token_axes, member))
        return false;
    for (int i = 1; i < node->input_count; i++)
        if (member->token_inputs >> i & 1 && count_token_axes(region, node->inputs[i], length_first) != token_axes)
            return false;
    return true;
}
