/* Lets each Linear take in the nodes around it. */

#include "ops/microsoft/defaults.h"
#include "runtime/linear/linear.h"
#include "runtime/program.h"

#include <string.h>

enum { SKIP_SCALE = 2, SKIP_SHIFT, SKIP_SUM_OUTPUT = 3 };

static int64_t columns_of(const Node *linear)
{
    return linear_of(linear)->weights->columns;
}

static bool is_vector_for(const Node *linear, const Value *value, int64_t length)
{
    const Tensor *tensor = value_constant(value);
    return tensor && tensor->rank == 1 && tensor->dims[0] == length && tensor->dtype == linear_of(linear)->dtype;
}

static void absorb_bias(Node *linear)
{
    Node *add = reader_of(linear);
    if (!add || !node_is(add, "Add") || node_input(linear, LINEAR_BIAS))
        return;
    Value *bias = other_input(add, linear->outputs[0]);
    if (is_vector_for(linear, bias, columns_of(linear))) {
        node_set_input(linear, LINEAR_BIAS, bias);
        swallow(linear, add);
    }
}

/* The nodes that activate a value and are its only readers. */
typedef struct {
    Activation activation;
    float alpha;
    Node *sigmoid, *last; /* the first only in x * Sigmoid(x) */
} Activator;

static Activator read_activator(const LinearLimits *limits, Node *node)
{
    const bool approximates = node_is_microsoft(node, "FastGelu") ||
                              (node_is(node, "Gelu") && strcmp(node_string(node, "approximate", ""), "tanh") == 0);
    if (node_is(node, "Relu"))
        return (Activator){ACTIVATION_RELU, 1, .last = node};
    if (approximates || node_is(node, "Gelu") || node_is_microsoft(node, "Gelu") || node_is_microsoft(node, "BiasGelu"))
        return (Activator){approximates ? ACTIVATION_TANH_GELU : ACTIVATION_GELU, 1, .last = node};
    if (!node_is(node, "Swish") && !node_is_microsoft(node, "QuickGelu"))
        return (Activator){0};
    const float alpha = node_float(node, "alpha", node_is(node, "Swish") ? 1 : QUICK_GELU_ALPHA);
    return (Activator){ACTIVATION_SILU, alpha, .last = alpha == 1 || limits->scales_silu ? node : NULL};
}

static Activator find_activator(const LinearLimits *limits, const Value *x)
{
    Node *first = x->uses ? x->uses->node : NULL;
    if (!first || first->graph != x->graph || !node_output(first, 0))
        return (Activator){0};
    if (!x->uses->next)
        return x->uses->index == 0 ? read_activator(limits, first) : (Activator){0};
    Node *second = x->uses->next->node;
    Node *sigmoid = node_is(first, "Sigmoid") ? first : second, *product = sigmoid == first ? second : first;
    bool fits = !x->uses->next->next && node_is(sigmoid, "Sigmoid") && node_is(product, "Mul") &&
                sigmoid->graph == x->graph && reader_of(sigmoid) == product;
    return (Activator){ACTIVATION_SILU, 1, sigmoid, fits ? product : NULL};
}

static Value *bias_of(Activator activator)
{
    return activator.sigmoid ? NULL : node_input(activator.last, 1);
}

static void absorb_activation(const LinearLimits *limits, Node *linear)
{
    Activator activator = find_activator(limits, linear->outputs[0]);
    Value *bias = activator.last ? bias_of(activator) : NULL;
    if (!activator.last ||
        (bias && (node_input(linear, LINEAR_BIAS) || !is_vector_for(linear, bias, columns_of(linear)))))
        return;
    if (bias)
        node_set_input(linear, LINEAR_BIAS, bias);
    linear_of(linear)->activation = activator.activation;
    linear_of(linear)->alpha = activator.alpha;
    swallow(linear, activator.last);
    if (activator.sigmoid)
        node_remove(activator.sigmoid);
}

static bool splits_columns_in_half(const Node *split, int64_t columns)
{
    if (!node_is(split, "Split") || split->output_count != 2 || !split->outputs[0] || !split->outputs[1])
        return false;
    int64_t axis = node_int(split, "axis", 0);
    for (int i = 0; i < split->output_count; i++) {
        const Type *half = &split->outputs[i]->type;
        if (half->rank < 1 || (axis != -1 && axis != half->rank - 1) || columns % 2 ||
            !dim_is(half->dims[half->rank - 1], columns / 2))
            return false;
    }
    return !node_input(split, 1) || value_constant(split->inputs[1]);
}

/* activation(first half) * second half */
static void absorb_joined_gate(const LinearLimits *limits, Node *node)
{
    Linear *linear = linear_of(node);
    Node *split = reader_of(node);
    if (!split || linear->activation || !splits_columns_in_half(split, columns_of(node)))
        return;
    Activator activator = find_activator(limits, split->outputs[0]);
    Node *product = activator.last && !bias_of(activator) ? reader_of(activator.last) : NULL;
    if (!product || !node_is(product, "Mul") || value_only_reader(split->outputs[1]) != product)
        return;
    const int64_t half = columns_of(node) / 2;
    linear->weights[LINEAR_UP] = weight_columns(linear->weights, half, 1, half);
    linear->weights[LINEAR_GATE].columns = half;
    linear->gated = linear->joined = true;
    linear->activation = activator.activation;
    linear->alpha = activator.alpha;
    swallow(node, product);
    node_remove(activator.last);
    if (activator.sigmoid)
        node_remove(activator.sigmoid);
    node_remove(split);
}

static bool is_bare(const Node *node)
{
    return !linear_of(node)->activation && !linear_of(node)->gated && !node_input(node, LINEAR_RESIDUAL);
}

static bool read_the_same(const Node *a, const Node *b)
{
    return a->inputs[LINEAR_INPUT] == b->inputs[LINEAR_INPUT] &&
           node_input(a, LINEAR_INPUT_SCALE) == node_input(b, LINEAR_INPUT_SCALE) &&
           node_input(a, LINEAR_INPUT_ZERO) == node_input(b, LINEAR_INPUT_ZERO);
}

static void absorb_up_projection(Node *gate)
{
    Linear *linear = linear_of(gate);
    Node *product = reader_of(gate);
    if (!node_is(product, "Mul") || !linear->activation || linear->gated || !other_input(product, gate->outputs[0]))
        return;
    Node *up = other_input(product, gate->outputs[0])->producer;
    if (!linear_of(up) || !is_bare(up) || reader_of(up) != product || !read_the_same(gate, up) ||
        !weights_are_alike(linear->weights, linear_of(up)->weights) ||
        !node_input(up, LINEAR_BIAS) != !node_input(gate, LINEAR_BIAS))
        return;
    linear->weights[LINEAR_UP] = *linear_of(up)->weights;
    linear->gated = true;
    node_set_input(gate, LINEAR_UP_WEIGHT, up->inputs[LINEAR_WEIGHT]);
    node_set_input(gate, LINEAR_UP_BIAS, node_input(up, LINEAR_BIAS));
    swallow(gate, product);
    /* The sweep removes it; until then it must not count as a reader of the input. */
    node_set_input(up, LINEAR_INPUT, NULL);
}

static bool has_readers(const Value *value)
{
    return value && value->uses;
}

static bool is_centred(const Node *skip)
{
    return node_is_microsoft(skip, "SkipLayerNormalization");
}

static Value *bias_of_skip(const Node *skip)
{
    return node_input(skip, SKIP_SHIFT + is_centred(skip));
}

static bool can_split_skip_norm(const Node *linear, const Node *skip)
{
    if (!is_centred(skip) && !node_is_microsoft(skip, "SkipSimplifiedLayerNormalization"))
        return false;
    for (int i = SKIP_SCALE; i < skip->input_count; i++)
        if (skip->inputs[i] && !is_vector_for(linear, skip->inputs[i], columns_of(linear)))
            return false;
    return skip->outputs[0] && !has_readers(node_output(skip, 1)) && !has_readers(node_output(skip, 2)) &&
           !(bias_of_skip(skip) && node_input(linear, LINEAR_BIAS));
}

/* Leaves a plain norm, which has half as much to read. The next Linear can absorb an RMS norm in turn. */
static Status split_skip_norm(Node *linear, Node *skip, Error *err)
{
    Value *sum = linear->outputs[0];
    Node *norm =
        node_create(skip->graph, skip, DOMAIN_ONNX,
                    is_centred(skip) ? "LayerNormalization" : "SimplifiedLayerNormalization", node_label(skip));
    node_set_float(norm, "epsilon", node_float(skip, "epsilon", SKIP_NORM_EPSILON));
    node_set_input(norm, 0, sum);
    node_set_input(norm, 1, skip->inputs[SKIP_SCALE]);
    if (is_centred(skip))
        node_set_input(norm, 2, node_input(skip, SKIP_SHIFT));
    if (bias_of_skip(skip))
        node_set_input(linear, LINEAR_BIAS, bias_of_skip(skip));
    value_replace(skip->outputs[0], node_add_output(norm, 0, skip->outputs[0]->name));
    if (node_output(skip, SKIP_SUM_OUTPUT))
        value_replace(skip->outputs[SKIP_SUM_OUTPUT], sum);
    sum->type = skip->outputs[0]->type;
    node_remove(skip);
    return node_infer(norm, err);
}

static Status absorb_residual(Node *linear, Error *err)
{
    Node *reader = reader_of(linear);
    if (!reader)
        return OK;
    bool is_skip = can_split_skip_norm(linear, reader);
    Value *residual = is_skip || node_is(reader, "Add") ? other_input(reader, linear->outputs[0]) : NULL;
    if (!residual || !is_bare(linear))
        return OK;
    node_set_input(linear, LINEAR_RESIDUAL, residual);
    if (is_skip)
        return split_skip_norm(linear, reader, err);
    swallow(linear, reader);
    return OK;
}

static void absorb_norm(const LinearLimits *limits, Node *linear)
{
    Node *norm = linear->inputs[LINEAR_INPUT]->producer;
    if ((!node_is(norm, "SimplifiedLayerNormalization") && !node_is(norm, "RMSNormalization")) ||
        reader_of(norm) != linear || node_input(linear, LINEAR_RESIDUAL) == norm->outputs[0] ||
        linear->inputs[LINEAR_INPUT] != norm->outputs[0])
        return;
    int64_t depth = linear_of(linear)->weights->depth, axis = node_int(norm, "axis", -1);
    Value *input = norm->inputs[0];
    if ((axis != -1 && axis != input->type.rank - 1) || input->type.dtype != linear_of(linear)->dtype ||
        !is_vector_for(linear, norm->inputs[1], depth) || depth > limits->widest_norm)
        return;
    node_set_input(linear, LINEAR_INPUT, input);
    node_set_input(linear, LINEAR_NORM_SCALE, norm->inputs[1]);
    linear_of(linear)->epsilon = node_float(norm, "epsilon", PLAIN_NORM_EPSILON);
}

/* These steps remove other nodes than the current one, which FOR_EACH_NODE does not allow. */
static Node *next_linear(Node *node)
{
    while (node && !(linear_of(node) && node->inputs[LINEAR_INPUT]))
        node = node->next;
    return node;
}

Status fuse_linears(Graph *graph, const LinearLimits *limits, Error *err)
{
    start_linears(graph, limits);
    for (Node *node = next_linear(graph->first); node; node = next_linear(node->next)) {
        absorb_bias(node);
        absorb_activation(limits, node);
        absorb_joined_gate(limits, node);
    }
    for (Node *node = next_linear(graph->first); node; node = next_linear(node->next))
        absorb_up_projection(node);
    for (Node *node = next_linear(graph->first); node; node = next_linear(node->next))
        TRY(absorb_residual(node, err));
    for (Node *node = next_linear(graph->first); node; node = next_linear(node->next))
        absorb_norm(limits, node);
    TRY(graph_sort(graph, err));
    graph_sweep(graph);
    return OK;
}
