#include "runtime/attention_features.h"

#include "ops/attention/attention.h"
#include "ops/microsoft/defaults.h"
#include "ops/op.h"
#include "runtime/by_token.h"
#include "runtime/program.h"

/* What the value was before it was widened from bfloat16, or NULL. */
static Value *before_widening(const Value *value)
{
    const Node *cast = value_made_by(value, "Cast");
    bool widens = cast && cast->inputs[0]->type.dtype == DTYPE_BFLOAT16 && value->type.dtype == DTYPE_FLOAT32;
    return widens ? cast->inputs[0] : NULL;
}

static bool stands_between_casts(const Node *node)
{
    const Node *reader = node->output_count == 1 ? value_only_reader(node->outputs[0]) : NULL;
    if (node->op->halves != HALVES_FLOAT16 || !node_is(reader, "Cast") ||
        node_int(reader, "to", DTYPE_UNKNOWN) != DTYPE_BFLOAT16 ||
        node->op->takes[node_place_for(node, FOR_BIAS)] != T_FLOAT)
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && (i == 0 || node->op->takes[i] == T_AS_0) && !before_widening(node->inputs[i]))
            return false;
    return true;
}

static Status drop_casts(Node *node, Error *err)
{
    for (int i = 0; i < node->input_count; i++)
        if (before_widening(node->inputs[i]))
            node_set_input(node, i, before_widening(node->inputs[i]));
    const Node *cast = value_only_reader(node->outputs[0]);
    value_replace(cast->outputs[0], node->outputs[0]);
    return node_infer(node, err);
}

static void drop_window_bias(Node *node)
{
    int64_t before, after;
    const Value *bias = node_input_for(node, FOR_BIAS);
    const Node *parts = value_made_by(bias, "Concat");
    if (bias && attention_noted_window(node, BIAS_IS_WINDOW_KEY, &before, &after))
        node_set_input(node, node_place_for(node, FOR_BIAS), NULL);
    else if (parts && parts->input_count == 2 && attention_noted_window(node, BIAS_HAS_WINDOW_KEY, &before, &after))
        node_set_input(node, node_place_for(node, FOR_BIAS), parts->inputs[1]);
}

Status free_attention_from_schemas(Graph *graph, Error *err)
{
    FOR_EACH_NODE (node, graph) {
        if (!node->op || !node_is_attention(node))
            continue;
        if (stands_between_casts(node))
            TRY(drop_casts(node, err));
        drop_window_bias(node);
    }
    return OK;
}

/* The norm, if this input of the attention node is a Reshape of one that runs over single heads. */
static const Node *find_head_norm(const Node *node, int input, int64_t heads)
{
    const Value *tokens = node_input(node, input);
    const Node *reshape = value_made_by(tokens, "Reshape");
    const Node *norm = reshape && value_only_reader(tokens) == node ? reshape->inputs[0]->producer : NULL;
    if (!norm || (!node_is(norm, "SimplifiedLayerNormalization") && !node_is(norm, "RMSNormalization")) ||
        reshape->inputs[0] != norm->outputs[0] || tokens->type.rank < 1)
        return NULL;
    const Type *type = &norm->inputs[0]->type;
    const Tensor *scale = value_constant(norm->inputs[1]);
    int64_t axis = node_int(norm, "axis", -1);
    bool fits = scale && scale->rank == 1 && type->rank >= 1 && (axis == -1 || axis == type->rank - 1) &&
                scale->dtype == type->dtype && tokens->type.dtype == type->dtype &&
                dim_is(type->dims[type->rank - 1], scale->dims[0]) && heads > 0 &&
                dim_equal(value_dim(tokens, -1), dim_mul(dim_of(heads), dim_of(scale->dims[0])));
    return fits && node_float(norm, "epsilon", PLAIN_NORM_EPSILON) > 0 ? norm : NULL;
}

/* The node's input, a Reshape, now takes these heads. If they were cut from tokens of its shape, it takes those. */
static void skip_reshapes(Node *node, int input, Value *heads)
{
    const Node *cut = value_made_by(heads, "Reshape");
    Value *tokens = node->inputs[input];
    if (cut && has_same_tokens(cut->inputs[0], tokens) &&
        dim_equal(value_dim(cut->inputs[0], -1), value_dim(tokens, -1)))
        node_set_input(node, input, cut->inputs[0]);
    else
        node_set_input(tokens->producer, 0, heads);
}

void absorb_head_norms(Graph *graph)
{
    static const char *const epsilons[] = {"q_norm_epsilon", "k_norm_epsilon"};
    FOR_EACH_NODE (node, graph) {
        int place = node_place_for(node, FOR_HEAD_NORM);
        if (place < 0 || node_input(node, place) || node_input(node, place + 1))
            continue;
        const Node *norms[] = {find_head_norm(node, 0, node_int(node, "num_heads", 0)),
                               find_head_norm(node, 1, node_int(node, "kv_num_heads", 0))};
        for (int i = 0; i < 2 && norms[0] && norms[1] && node->inputs[0] != node->inputs[1]; i++) {
            skip_reshapes(node, i, norms[i]->inputs[0]);
            node_set_input(node, place + i, norms[i]->inputs[1]);
            node_set_float(node, epsilons[i], node_float(norms[i], "epsilon", PLAIN_NORM_EPSILON));
        }
    }
    graph_sweep(graph);
}
