#ifndef OPS_MICROSOFT_EXPERTS_H
#define OPS_MICROSOFT_EXPERTS_H

/*
 * MoE and QMoE as one description. A token goes to the `chosen` experts with the highest logits, the first among
 * equals. Each gives down(activation(min(gate(x), limit)) * (clamp(up(x), limit) + beta)), or has no second factor.
 * They are mixed by the logits' softmax, or by the input `mixing`.
 */

#include "ops/op.h"
#include "ops/weight.h"

typedef enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_PARTS } ExpertPart;

enum { EXPERTS_INPUT, EXPERTS_LOGITS, EXPERTS_MIXING = 14, EXPERTS_MOST_INPUTS = 21 };

typedef struct {
    Weight weights[EXPERT_PARTS];
    WeightTable biases[EXPERT_PARTS];
    bool gated;
    Activation activation;
    float alpha, beta, limit; /* SiLU is x * sigmoid(alpha * x) */
    int64_t chosen;
    bool normalizes; /* a token's shares then add up to 1 */
} Experts;

bool node_has_experts(const Node *node);
/* True if all its weights, with their scales and biases, are stored in the model. */
bool has_constant_experts(const Node *node);
/* Of a node that op_infer has accepted. Reads only the shapes of the weights and biases among `in`. */
Experts experts_of(const Node *node, const Tensor *const *in);

/* One token's experts and their shares, from one logit for each. `mixing` may be NULL. */
void route_token(const Experts *experts, const float *logits, const float *mixing, int32_t *chosen, float *shares);

#endif
