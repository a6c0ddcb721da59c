/* Grows a Linear node from each product by a constant. */

#include "ops/microsoft/defaults.h"
#include "runtime/gpu_launches/fusions.h"
#include "runtime/program.h"

enum { SKIP_SCALE = 2, SKIP_SHIFT, SKIP_SUM_OUTPUT = 3 };

Node *replace_by_private(Node *replaced, int index, const OpDef *op)
{
    Node *node = node_create(replaced->graph, replaced, op->domain, op->name, node_label(replaced));
    node->op = op;
    Value *old = replaced->outputs[index], *output = node_add_output(node, 0, old->name);
    output->type = old->type;
    value_replace(old, output);
    return node;
}

static bool is_linear(const Node *node)
{
    return node && node->op == &op_linear;
}

static const Tensor *weight_of(const Node *linear)
{
    return value_constant(linear->inputs[LINEAR_WEIGHT]);
}

static int64_t columns_of(const Node *linear)
{
    return weight_of(linear)->dims[node_int(linear, "by_columns", 0) ? 0 : 1];
}

static bool is_vector_for(const Node *linear, const Value *value, int64_t length)
{
    const Tensor *tensor = value_constant(value);
    return tensor && tensor->rank == 1 && tensor->dims[0] == length && tensor->dtype == weight_of(linear)->dtype;
}

static bool is_plain_gemm(const Node *node)
{
    return node_is(node, "Gemm") && !node_int(node, "transA", 0) && node_float(node, "alpha", 1) == 1 &&
           node_float(node, "beta", 1) == 1 && node->inputs[0]->type.rank == 2;
}

static void start_linear(Node *node)
{
    if (!node_is(node, "MatMul") && !is_plain_gemm(node))
        return;
    Value *weight = node->inputs[1];
    bool by_columns = node_int(node, "transB", 0);
    /* Folding leaves a weight's Transpose only where it swaps the two axes. */
    const Node *transpose = value_made_by(weight, "Transpose");
    if (transpose && node_is(node, "MatMul")) {
        weight = transpose->inputs[0];
        by_columns = true;
    }
    const Tensor *tensor = value_constant(weight), *bias = value_constant(node_input(node, 2));
    if (!tensor || tensor->rank != 2 || !is_gpu_float(tensor->dtype) || tensor_count(tensor) == 0)
        return;
    if (node_input(node, 2) && !(bias && bias->rank == 1 && bias->dims[0] == tensor->dims[by_columns ? 0 : 1]))
        return;
    Node *linear = replace_by_private(node, 0, &op_linear);
    node_set_input(linear, LINEAR_INPUT, node->inputs[0]);
    node_set_input(linear, LINEAR_WEIGHT, weight);
    node_set_input(linear, LINEAR_BIAS, node_input(node, 2));
    node_set_int(linear, "by_columns", by_columns);
    node_remove(node);
}

static Node *reader_of(const Node *node)
{
    Node *reader = value_only_reader(node->outputs[0]);
    return reader && reader->graph == node->graph ? reader : NULL;
}

/* The input of a node with two that is not `value`; NULL if both are. */
static Value *other_input(const Node *node, const Value *value)
{
    Value *other = node->inputs[node->inputs[0] == value];
    return other == value ? NULL : other;
}

/* The Linear now gives the reader's result. */
static void swallow(Node *linear, Node *reader)
{
    linear->outputs[0]->type = reader->outputs[0]->type;
    value_replace(reader->outputs[0], linear->outputs[0]);
    node_remove(reader);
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
    MapOperation operation;
    Node *sigmoid, *last; /* the first only in x * Sigmoid(x) */
} Activation;

static Activation find_activation(const Gpu *gpu, const Value *x)
{
    Node *first = x->uses ? x->uses->node : NULL;
    MapSteps map;
    if (!first || first->graph != x->graph)
        return (Activation){0};
    if (!x->uses->next && map_steps_of_node(gpu, first, &map)) {
        MapOperation last = map.steps[map.step_count - 1].operation;
        bool fits = last == MAP_RELU || last == MAP_GELU || last == MAP_GELU_TANH || last == MAP_SILU;
        return (Activation){last, NULL, fits ? first : NULL};
    }
    if (!x->uses->next || x->uses->next->next)
        return (Activation){0};
    Node *second = x->uses->next->node;
    Node *sigmoid = node_is(first, "Sigmoid") ? first : second, *product = sigmoid == first ? second : first;
    bool fits = product && node_is(sigmoid, "Sigmoid") && node_is(product, "Mul") && reader_of(sigmoid) == product;
    return (Activation){MAP_SILU, sigmoid, fits ? product : NULL};
}

static Value *bias_of(Activation activation)
{
    return activation.sigmoid ? NULL : node_input(activation.last, 1);
}

static void absorb_activation(const Gpu *gpu, Node *linear)
{
    Activation activation = find_activation(gpu, linear->outputs[0]);
    Value *bias = activation.last ? bias_of(activation) : NULL;
    if (!activation.last ||
        (bias && (node_input(linear, LINEAR_BIAS) || !is_vector_for(linear, bias, columns_of(linear)))))
        return;
    if (bias)
        node_set_input(linear, LINEAR_BIAS, bias);
    node_set_int(linear, "activation", activation.operation);
    swallow(linear, activation.last);
    if (activation.sigmoid)
        node_remove(activation.sigmoid);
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
static void absorb_joined_gate(const Gpu *gpu, Node *linear)
{
    Node *split = reader_of(linear);
    if (!split || node_int(linear, "activation", MAP_IDENTITY) || !splits_columns_in_half(split, columns_of(linear)))
        return;
    Activation activation = find_activation(gpu, split->outputs[0]);
    Node *product = activation.last && !bias_of(activation) ? reader_of(activation.last) : NULL;
    if (!product || !node_is(product, "Mul") || value_only_reader(split->outputs[1]) != product)
        return;
    node_set_int(linear, "activation", activation.operation);
    node_set_int(linear, "joined", true);
    swallow(linear, product);
    node_remove(activation.last);
    if (activation.sigmoid)
        node_remove(activation.sigmoid);
    node_remove(split);
}

static bool is_bare(const Node *linear)
{
    return !node_int(linear, "activation", MAP_IDENTITY) && !node_input(linear, LINEAR_UP_WEIGHT) &&
           !node_input(linear, LINEAR_RESIDUAL);
}

static void absorb_up_projection(Node *gate)
{
    Node *product = reader_of(gate);
    if (!product || !node_is(product, "Mul") || is_bare(gate) || !other_input(product, gate->outputs[0]))
        return;
    Node *up = other_input(product, gate->outputs[0])->producer;
    if (!is_linear(up) || !is_bare(up) || reader_of(up) != product ||
        up->inputs[LINEAR_INPUT] != gate->inputs[LINEAR_INPUT] || !tensor_same_shape(weight_of(up), weight_of(gate)) ||
        node_int(up, "by_columns", 0) != node_int(gate, "by_columns", 0) ||
        !node_input(up, LINEAR_BIAS) != !node_input(gate, LINEAR_BIAS))
        return;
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

static void absorb_norm(Node *linear)
{
    Node *norm = linear->inputs[LINEAR_INPUT]->producer;
    if ((!node_is(norm, "SimplifiedLayerNormalization") && !node_is(norm, "RMSNormalization")) ||
        reader_of(norm) != linear || node_input(linear, LINEAR_RESIDUAL) == norm->outputs[0] ||
        linear->inputs[LINEAR_INPUT] != norm->outputs[0])
        return;
    int64_t depth = tensor_count(weight_of(linear)) / columns_of(linear), axis = node_int(norm, "axis", -1);
    Value *input = norm->inputs[0];
    if ((axis != -1 && axis != input->type.rank - 1) || input->type.dtype != weight_of(linear)->dtype ||
        !is_vector_for(linear, norm->inputs[1], depth) || depth > NORM_MAX_WIDTH)
        return;
    node_set_input(linear, LINEAR_INPUT, input);
    node_set_input(linear, LINEAR_NORM_SCALE, norm->inputs[1]);
    node_set_float(linear, "epsilon", node_float(norm, "epsilon", PLAIN_NORM_EPSILON));
}

/* These steps remove other nodes than the current one, which FOR_EACH_NODE does not allow. */
#define FOR_EACH_LINEAR(node, graph)                                                                                   \
    for (Node * (node) = (graph)->first; node; (node) = (node)->next)                                                  \
        if (is_linear(node) && (node)->inputs[LINEAR_INPUT])

Status fuse_linears(Gpu *gpu, Graph *graph, Error *err)
{
    FOR_EACH_NODE (node, graph)
        start_linear(node);
    FOR_EACH_LINEAR(node, graph)
    {
        absorb_bias(node);
        absorb_activation(gpu, node);
        absorb_joined_gate(gpu, node);
    }
    FOR_EACH_LINEAR(node, graph)
    if (!node_input(node, LINEAR_UP_WEIGHT) && !node_int(node, "joined", 0))
        absorb_up_projection(node);
    FOR_EACH_LINEAR(node, graph)
    TRY(absorb_residual(node, err));
    FOR_EACH_LINEAR(node, graph)
    absorb_norm(node);
    TRY(graph_sort(graph, err));
    graph_sweep(graph);
    return OK;
}
