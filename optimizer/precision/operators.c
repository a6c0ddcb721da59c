/* What --dtype needs to know of each operator. One that is not listed keeps its types, with Casts around it. */

#include "optimizer/precision/convert.h"

#include <string.h>

typedef enum { FLOAT16_ONLY, BOTH_TYPES } Types;
typedef enum { ARITHMETIC, MOVER, LAYER } Kind;

typedef struct {
    const char *domain;
    Kind kind;
    Types types;
    const char *names; /* each between spaces */
} Group;

static const Group groups[] = {
    {DOMAIN_ONNX, MOVER, BOTH_TYPES,
     " Cast Concat Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Transpose"
     " Unsqueeze "},
    {DOMAIN_ONNX, MOVER, FLOAT16_ONLY, " Compress DepthToSpace Pad SpaceToDepth Tile Trilu Where "},
    {DOMAIN_ONNX, ARITHMETIC, BOTH_TYPES,
     " Add Div Gelu Mul Relu ScatterElements ScatterND Sigmoid Softmax Sub Sum Tanh "},
    {DOMAIN_ONNX, ARITHMETIC, FLOAT16_ONLY,
     " Abs ArgMax ArgMin AveragePool Clip Elu Equal Erf GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual"
     " HardSigmoid HardSwish IsNaN LeakyRelu Less LessOrEqual LogSoftmax Max MaxPool Min Neg PRelu Pow ReduceMax"
     " ReduceMin Resize Selu Softplus Sqrt TopK "},
    {DOMAIN_ONNX, LAYER, BOTH_TYPES,
     " Attention Gemm LayerNormalization MatMul RMSNormalization RotaryEmbedding SimplifiedLayerNormalization "},
    {DOMAIN_ONNX, LAYER, FLOAT16_ONLY, " BatchNormalization Conv ConvTranspose Einsum InstanceNormalization "},
    {DOMAIN_MICROSOFT, ARITHMETIC, BOTH_TYPES, " BiasGelu FastGelu Gelu QuickGelu "},
    {DOMAIN_MICROSOFT, ARITHMETIC, FLOAT16_ONLY, " RemovePadding RestorePadding "},
    {DOMAIN_MICROSOFT, LAYER, BOTH_TYPES,
     " FusedMatMul GroupQueryAttention MatMulNBits MultiHeadAttention RotaryEmbedding SkipLayerNormalization"
     " SkipSimplifiedLayerNormalization "},
    {DOMAIN_MICROSOFT, LAYER, FLOAT16_ONLY,
     " Attention EmbedLayerNormalization PackedAttention PackedMultiHeadAttention "},
};

static bool is_listed(const char *names, const char *name)
{
    const size_t length = strlen(name);
    if (length == 0 || strchr(name, ' '))
        return false;
    for (const char *found = strstr(names, name); found; found = strstr(found + 1, name))
        if (found[-1] == ' ' && found[length] == ' ')
            return true;
    return false;
}

bool is_understood(const Node *node)
{
    return node && node->op && node_output(node, 0) && node->outputs[0]->type.dtype != DTYPE_UNKNOWN;
}

static const Group *group_of(const Node *node)
{
    for (size_t i = 0; is_understood(node) && i < COUNT_OF(groups); i++)
        if (strcmp(groups[i].domain, node->domain) == 0 && is_listed(groups[i].names, node->op_type))
            return &groups[i];
    return NULL;
}

/* The later outputs of a norm are statistics in float32, but for the sum of one with a skip input. */
static bool gives_statistics(const Node *node)
{
    return strstr(node->op_type, "Normalization") && !node_is_microsoft(node, "EmbedLayerNormalization") &&
           (node_output(node, 1) || node_output(node, 2));
}

bool operator_takes(const Node *node, DType dtype)
{
    const Group *group = group_of(node);
    return group && (group->types == BOTH_TYPES || dtype == DTYPE_FLOAT16) && !gives_statistics(node);
}

bool is_layer_operator(const Node *node)
{
    const Group *group = group_of(node);
    return group && group->kind == LAYER;
}

bool only_moves_elements(const Node *node)
{
    const Group *group = group_of(node);
    return group && group->kind == MOVER;
}

bool reads_any_float(const Node *node)
{
    return node_is(node, "Shape") || node_is(node, "Size");
}

bool input_follows_node(const Node *node, int index)
{
    enum { GQA_FIRST_CACHE_SCALE = 12, GQA_LAST_CACHE_SCALE = 13 };
    if (node_is_microsoft(node, "GroupQueryAttention"))
        return index < GQA_FIRST_CACHE_SCALE || index > GQA_LAST_CACHE_SCALE;
    return index == 0 || !node_is(node, "Resize");
}

const AttentionLayout *attention_layout(const Node *node)
{
    static const AttentionLayout layouts[] = {
        {DOMAIN_ONNX, "Attention", .key = 1, .past_key = 4, .bias = 3},
        {DOMAIN_MICROSOFT, "Attention", .key = -1, .past_key = 4, .bias = 5},
        {DOMAIN_MICROSOFT, "GroupQueryAttention", .key = 1, .past_key = 3, .bias = 10},
        {DOMAIN_MICROSOFT, "MultiHeadAttention", .key = 1, .past_key = 6, .bias = 5},
        {DOMAIN_MICROSOFT, "PackedAttention", .key = -1, .past_key = -1, .bias = 5},
        {DOMAIN_MICROSOFT, "PackedMultiHeadAttention", .key = -1, .past_key = -1, .bias = 6},
    };
    for (size_t i = 0; is_understood(node) && i < COUNT_OF(layouts); i++)
        if (strcmp(layouts[i].op_type, node->op_type) == 0 && strcmp(layouts[i].domain, node->domain) == 0)
            return &layouts[i];
    return NULL;
}
