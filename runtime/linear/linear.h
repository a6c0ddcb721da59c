#ifndef RUNTIME_LINEAR_LINEAR_H
#define RUNTIME_LINEAR_LINEAR_H

/*
 * The executor's one product by a weight, of any format and for both back ends, with all that their kernels absorb:
 *     x = rms_norm(input, norm_scale), or (input - input_zero) * input_scale if the input is bytes
 *     y = activation(x gate + bias) * (x up + up_bias) + residual
 */

#include "ops/op.h"
#include "ops/weight.h"

extern const OpDef op_linear;

/* The two weights are the elements that `Linear.weights` describe. An input of bytes has weights of one block. */
enum {
    LINEAR_INPUT,
    LINEAR_WEIGHT,
    LINEAR_BIAS,
    LINEAR_UP_WEIGHT,
    LINEAR_UP_BIAS,
    LINEAR_NORM_SCALE,
    LINEAR_RESIDUAL,
    LINEAR_INPUT_SCALE,
    LINEAR_INPUT_ZERO,
    LINEAR_INPUT_COUNT,
};

enum { LINEAR_GATE, LINEAR_UP };

/* A Linear node's payload. */
typedef struct {
    Weight weights[2]; /* the second only if it is gated */
    DType dtype;       /* of the result */
    bool takes_bytes, gated;
    bool joined; /* the up projection is the second half of the first weight's and bias's columns */
    Activation activation;
    float alpha; /* SiLU is x * sigmoid(alpha * x) */
    float epsilon;
} Linear;

static inline Linear *linear_of(const Node *node)
{
    return node && node->op == &op_linear ? node->payload : NULL;
}

/* How far a back end goes. */
typedef struct {
    void *state;
    bool (*takes)(void *state, const Node *product, const Weight *weight); /* NULL for all */
    int64_t widest_norm;
    bool scales_silu;
} LinearLimits;

/* Makes a Linear of each product by a constant, in any spelling, and lets it take in its neighbours. */
Status fuse_linears(Graph *graph, const LinearLimits *limits, Error *err);
/* The first half of that. */
void start_linears(Graph *graph, const LinearLimits *limits);

/* True for a Transpose or DequantizeLinear of constants that only products read: a Linear reads what it was made of. */
bool only_spells_weight(const Node *node);

/* The one node of its graph that reads its first output, or NULL. */
Node *reader_of(const Node *node);
/* The input of a node with two that is not `value`; NULL if both are. */
Value *other_input(const Node *node, const Value *value);
/* The Linear now gives the reader's result, and the reader goes. */
void swallow(Node *linear, Node *reader);

#endif
