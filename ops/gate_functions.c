#include "ops/gate_functions.h"

#include <math.h>
#include <strings.h>

enum { SIGMOID, TANH, RELU, AFFINE, LEAKY, THRESHOLDED, SCALED_TANH, HARD_SIGMOID, ELU, SOFTSIGN, SOFTPLUS, KINDS };

static const struct {
    const char *name;
    int parameters;
    float alpha, beta;
} kinds[KINDS] = {
    [SIGMOID] = {"Sigmoid"},
    [TANH] = {"Tanh"},
    [RELU] = {"Relu"},
    [AFFINE] = {"Affine", 2},
    [LEAKY] = {"LeakyRelu", 1, 0.01F},
    [THRESHOLDED] = {"ThresholdedRelu", 1},
    [SCALED_TANH] = {"ScaledTanh", 2},
    [HARD_SIGMOID] = {"HardSigmoid", 2, 0.2F, 0.5F},
    [ELU] = {"Elu", 1, 1},
    [SOFTSIGN] = {"Softsign"},
    [SOFTPLUS] = {"Softplus"},
};

/* Only the functions that have a parameter take one from its list. */
static float next_parameter(const Node *node, const char *name, size_t *taken, float fallback)
{
    const Attribute *list = node_attribute(node, name);
    return list && list->kind == ATTRIBUTE_FLOATS && *taken < list->count ? list->floats[(*taken)++] : fallback;
}

Status read_gate_functions(const Infer *infer, int count, const char *const *usual, GateFunction *functions)
{
    const Attribute *listed = node_attribute(infer->node, "activations");
    const char *const *names = listed && listed->words ? listed->words : usual;
    size_t alphas = 0, betas = 0;
    for (int i = 0; i < count; i++) {
        if (!names[i])
            return reject(infer, "names %d activations, but needs %d", i, count);
        int kind = 0;
        while (kind < KINDS && strcasecmp(names[i], kinds[kind].name) != 0)
            kind++;
        if (kind == KINDS)
            return unsupported(infer, "'%s' is no activation that we know", names[i]);
        functions[i] = (GateFunction){kind};
        if (kinds[kind].parameters > 0)
            functions[i].alpha = next_parameter(infer->node, "activation_alpha", &alphas, kinds[kind].alpha);
        if (kinds[kind].parameters > 1)
            functions[i].beta = next_parameter(infer->node, "activation_beta", &betas, kinds[kind].beta);
    }
    return OK;
}

double apply_gate_function(const GateFunction *function, double x)
{
    const double alpha = function->alpha, beta = function->beta;
    switch (function->kind) {
    case SIGMOID:
        return 1 / (1 + exp(-x));
    case TANH:
        return tanh(x);
    case AFFINE:
        return alpha * x + beta;
    case RELU:
    case LEAKY:
        return x < 0 ? alpha * x : x;
    case THRESHOLDED:
        return x > alpha ? x : 0;
    case SCALED_TANH:
        return alpha * tanh(beta * x);
    case HARD_SIGMOID:
        return fmin(fmax(alpha * x + beta, 0), 1);
    case ELU:
        return x < 0 ? alpha * expm1(x) : x;
    case SOFTSIGN:
        return x / (1 + fabs(x));
    default:
        return fmax(x, 0) + log1p(exp(-fabs(x)));
    }
}
