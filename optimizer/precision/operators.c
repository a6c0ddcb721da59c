/* What --dtype asks of an operator's entry. One without half forms keeps its types, with Casts around it. */

#include "optimizer/precision/convert.h"

bool is_understood(const Node *node)
{
    return node && node->op && node_output(node, 0) && node->outputs[0]->type.dtype != DTYPE_UNKNOWN;
}

static bool has_halves(const Node *node)
{
    return is_understood(node) && node->op->halves != HALVES_NONE;
}

/* A norm's mean and deviation are float32 whatever it works in. One that looks up its input gives none. */
static bool gives_statistics(const Node *node)
{
    for (int i = 1; i <= 2 && node_kind(node) == KIND_NORM; i++)
        if (node_output(node, i) && node_purpose(node, 0) == FOR_DATA)
            return true;
    return false;
}

bool operator_takes(const Node *node, DType dtype)
{
    return has_halves(node) && (node->op->halves == HALVES_BOTH || dtype == DTYPE_FLOAT16) && !gives_statistics(node);
}

bool is_layer_operator(const Node *node)
{
    return has_halves(node) && node_kind(node) >= KIND_PRODUCT;
}

bool only_moves_elements(const Node *node)
{
    return has_halves(node) && node_kind(node) == KIND_MOVER;
}
