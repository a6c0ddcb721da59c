#include "ops/microsoft/defaults.h"
#include "ops/microsoft/products.h"
#include "simplify/expand/expand.h"

static bool expand_gelu(Builder *build, const Node *node)
{
    Node *gelu =
        build_begin(build, DOMAIN_ONNX, "Gelu", VALUES(build_biased(build, node->inputs[0], node_input(node, 1))));
    if (node_is_microsoft(node, "FastGelu"))
        node_set_string(gelu, "approximate", "tanh");
    return hand_over(node, 0, build_end(build, gelu, 1));
}

static Value *build_scaled(Builder *build, Value *value, float factor)
{
    return factor == 1 ? value : BUILD(build, "Mul", value, build_scalar(build, value->type.dtype, factor));
}

static bool expand_quick_gelu(Builder *build, const Node *node)
{
    Value *x = node->inputs[0], *scaled = build_scaled(build, x, node_float(node, "alpha", QUICK_GELU_ALPHA));
    return hand_over(node, 0, BUILD(build, "Mul", x, BUILD(build, "Sigmoid", scaled)));
}

static bool has_readers(const Node *node, int output)
{
    return node_output(node, output) && node->outputs[output]->uses;
}

static bool finish_norm(Builder *build, const Node *node, Value *x, Value *scale, Value *shift, float usual_epsilon)
{
    Node *norm =
        build_begin(build, DOMAIN_ONNX, node_has_trait(node, OP_KEEPS_MEAN) ? "RMSNormalization" : "LayerNormalization",
                    VALUES(x, scale, shift));
    node_set_int(norm, "axis", node_int(node, "axis", -1));
    node_set_float(norm, "epsilon", node_float(node, "epsilon", usual_epsilon));
    return hand_over(node, 0, build_end(build, norm, 1));
}

static bool expand_skip_norm(Builder *build, const Node *node)
{
    enum { SKIP = 1, SCALE, SHIFT, SUM_OUTPUT = 3 };
    const bool is_centred = !node_has_trait(node, OP_KEEPS_MEAN);
    if (has_readers(node, 1) || has_readers(node, 2))
        return false;
    Value *x = build_biased(build, node->inputs[0], node_input(node, SHIFT + is_centred));
    Value *sum = BUILD(build, "Add", x, node->inputs[SKIP]);
    hand_over(node, SUM_OUTPUT, sum);
    return finish_norm(build, node, sum, node->inputs[SCALE], is_centred ? node_input(node, SHIFT) : NULL,
                       SKIP_NORM_EPSILON);
}

static bool expand_embedding_norm(Builder *build, const Node *node)
{
    enum { WORDS, SEGMENTS, WORD_TABLE, POSITION_TABLE, SEGMENT_TABLE, SCALE, SHIFT, MASK, POSITIONS };
    enum { LENGTHS_OUTPUT = 1, SUM_OUTPUT };
    Value *words = node->inputs[WORDS], *positions = node_input(node, POSITIONS), *mask = node_input(node, MASK);
    if (node->outputs[0]->type.rank == RANK_UNKNOWN || (has_readers(node, LENGTHS_OUTPUT) && !mask))
        return false;
    positions = positions ? positions : build_range(build, dim_of(0), value_dim(words, 1));
    Value *sum = BUILD(build, "Gather", node->inputs[WORD_TABLE], words);
    sum = BUILD(build, "Add", sum, BUILD(build, "Gather", node->inputs[POSITION_TABLE], positions));
    if (node_input(node, SEGMENTS))
        sum = BUILD(build, "Add", sum, BUILD(build, "Gather", node->inputs[SEGMENT_TABLE], node->inputs[SEGMENTS]));
    hand_over(node, SUM_OUTPUT, sum);
    if (has_readers(node, LENGTHS_OUTPUT)) {
        Value *ones = build_cast(build, BUILD(build, "Equal", mask, build_scalar(build, DTYPE_INT32, 1)), DTYPE_INT32);
        hand_over(node, LENGTHS_OUTPUT, build_reduce(build, "ReduceSum", ones, 1, false));
    }
    return finish_norm(build, node, sum, node->inputs[SCALE], node->inputs[SHIFT], SKIP_NORM_EPSILON);
}

static bool expand_product(Builder *build, const Node *node)
{
    Value *factors[2];
    if (node->outputs[0]->type.rank == RANK_UNKNOWN)
        return false;
    for (int i = 0; i < 2; i++) {
        const int rank = node->inputs[i]->type.rank;
        int order[MAX_RANK];
        int64_t permutation[MAX_RANK];
        fused_operand_order(node, i, rank, order);
        for (int axis = 0; axis < rank; axis++)
            permutation[axis] = order[axis];
        factors[i] = build_transpose(build, node->inputs[i], rank, permutation);
    }
    return hand_over(node, 0,
                     build_scaled(build, BUILD(build, "MatMul", factors[0], factors[1]), node_float(node, "alpha", 1)));
}

bool expand_layer(Builder *build, Node *node)
{
    if (!node_input(node, 0) || node->inputs[0]->type.dtype == DTYPE_UNKNOWN)
        return false;
    if (node_is(node, "SimplifiedLayerNormalization"))
        return !has_readers(node, 1) &&
               finish_norm(build, node, node->inputs[0], node->inputs[1], NULL, PLAIN_NORM_EPSILON);
    if (!node_is_microsoft(node, node->op_type))
        return false;
    if (IS_ONE_OF(node, "Gelu", "BiasGelu", "FastGelu"))
        return expand_gelu(build, node);
    if (IS_ONE_OF(node, "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
        return expand_skip_norm(build, node);
    if (IS_ONE_OF(node, "EmbedLayerNormalization"))
        return expand_embedding_norm(build, node);
    if (IS_ONE_OF(node, "QuickGelu"))
        return expand_quick_gelu(build, node);
    return IS_ONE_OF(node, "FusedMatMul") && expand_product(build, node);
}
