/* Nodes that change nothing, and nodes that have a plainer spelling. */

#include "ops/op.h"
#include "simplify/steps.h"

enum { DROPOUT_TRAINING_INPUT = 2, SLICE_STEPS_INPUT = 4, SOFTMAX_ONE_AXIS_OPSET = 13 };

static bool is_scalar(const Value *value, double wanted)
{
    double scalar;
    return value_scalar(value, &scalar) && scalar == wanted;
}

/* A Reshape or Expand whose target is unknown may be there to fail, so it has to stay. */
static bool shape_inputs_are_known(const Node *node)
{
    for (int i = 1; i < node->input_count; i++)
        if (node->inputs[i] && !node->inputs[i]->type.constant && !node->inputs[i]->type.elements)
            return false;
    return true;
}

static bool slices_forwards(const Node *node)
{
    const Value *steps = node_input(node, SLICE_STEPS_INPUT);
    if (steps && !steps->type.constant)
        return false;
    for (int64_t i = 0; steps && i < tensor_count(steps->type.constant); i++)
        if (tensor_integer(steps->type.constant, i) != 1)
            return false;
    return true;
}

static bool keeps_axes_in_place(const Node *transpose)
{
    size_t count;
    const int64_t *permutation = node_ints(transpose, "perm", &count);
    for (size_t i = 0; i < count; i++)
        if (permutation[i] != (int64_t)i)
            return false;
    return permutation != NULL;
}

static bool dropout_is_off(const Node *node)
{
    const Value *training = node_input(node, DROPOUT_TRAINING_INPUT);
    return !training || is_scalar(training, 0);
}

/* For a node whose output has the type and shape of its first input. */
static bool keeps_elements(const Node *node)
{
    if (node->op->traits & OP_RESHAPES || node_is(node, "Expand") || node_is(node, "Tile"))
        return shape_inputs_are_known(node);
    if (node_is(node, "Slice"))
        return shape_inputs_are_known(node) && slices_forwards(node);
    if (node_is(node, "Mul") || node_is(node, "Div") || node_is(node, "Pow"))
        return is_scalar(node->inputs[1], 1);
    if (node_is(node, "Add") || node_is(node, "Sub"))
        return is_scalar(node->inputs[1], 0);
    return node_is(node, "Split") && node->output_count == 1;
}

static bool same_type(const Value *a, const Value *b)
{
    return a->type.dtype != DTYPE_UNKNOWN && a->type.dtype == b->type.dtype;
}

static Value *unchanged_input(const Node *node)
{
    Value *input = node_input(node, 0), *other = node_input(node, 1);
    const Value *output = node->outputs[0];
    if (!input)
        return NULL;
    if (node_is(node, "Dropout"))
        return dropout_is_off(node) ? input : NULL;
    if (node_is(node, "Identity") || (node_is(node, "Concat") && node->input_count == 1) ||
        (node_is(node, "Cast") && same_type(input, output)) ||
        (node_is(node, "Transpose") && keeps_axes_in_place(node)))
        return input;
    if ((node_is(node, "Mul") && is_scalar(input, 1)) || (node_is(node, "Add") && is_scalar(input, 0)))
        if (type_same_shape(&other->type, &output->type))
            return other;
    return same_type(input, output) && type_same_shape(&input->type, &output->type) && keeps_elements(node) ? input
                                                                                                            : NULL;
}

bool bypass_node(Node *node)
{
    Value *input = node->outputs[0]->uses ? unchanged_input(node) : NULL;
    if (input)
        value_replace(node->outputs[0], input);
    return input != NULL;
}

static bool respell_cast_like(Node *node)
{
    const DType dtype = node->inputs[1]->type.dtype;
    if (dtype == DTYPE_UNKNOWN)
        return false;
    node->op_type = "Cast";
    node_truncate_inputs(node, 1);
    node_set_int(node, "to", dtype);
    return true;
}

/* A cast to a wider float loses nothing, so the cast after it can read the original. */
static bool skip_widening_cast(Node *node)
{
    const Node *inner = value_made_by(node->inputs[0], "Cast");
    if (!inner)
        return false;
    const DType narrow = inner->inputs[0]->type.dtype, wide = node->inputs[0]->type.dtype;
    if (!dtype_is_float(narrow) || !dtype_is_float(wide) || dtype_size(wide) <= dtype_size(narrow) ||
        !dtype_is_float(node->outputs[0]->type.dtype))
        return false;
    node_set_input(node, 0, inner->inputs[0]);
    return true;
}

/* 0 - x is a scaling, and analyses that look for factors should meet it as one. */
static bool respell_negation(Node *sub)
{
    const Tensor *zero = sub->inputs[0]->type.constant;
    if (!is_scalar(sub->inputs[0], 0) || !dtype_is_float(zero->dtype))
        return false;
    Tensor *minus_one = tensor_create(sub->graph->model->arena, zero->dtype, zero->rank, zero->dims, NULL);
    store_double(zero->dtype, minus_one->data, 0, -1);
    sub->op_type = "Mul";
    node_set_input(sub, 0, graph_add_constant(sub->graph, "minus_one", minus_one));
    return true;
}

static bool drop_empty_parts(Node *concat)
{
    if (concat->outputs[0]->type.rank == RANK_UNKNOWN)
        return false;
    const int64_t axis = node_int(concat, "axis", 0);
    int kept = 0;
    for (int i = 0; i < concat->input_count; i++) {
        Value *part = concat->inputs[i];
        const bool is_empty = part && dim_is(value_dim(part, (int)axis), 0);
        if (is_empty && (kept > 0 || i + 1 < concat->input_count))
            continue;
        if (kept != i)
            node_set_input(concat, kept, part);
        kept++;
    }
    const bool changed = kept < concat->input_count;
    node_truncate_inputs(concat, kept);
    return changed;
}

static bool is_over_last_axis(const Node *softmax)
{
    const int64_t axis = node_int(softmax, "axis", -1);
    return axis == -1 || axis == softmax->inputs[0]->type.rank - 1;
}

/* Flatten, Softmax, Reshape is how opset 12's Softmax is spelled later. Over the last axis it needs neither. */
static bool unwrap_softmax(Node *reshape)
{
    const Node *softmax = reshape->inputs[0]->producer;
    if (!(node_is(softmax, "Softmax") || node_is(softmax, "LogSoftmax")) ||
        model_opset(reshape->graph->model, DOMAIN_ONNX) < SOFTMAX_ONE_AXIS_OPSET ||
        !value_only_reader(reshape->inputs[0]) || !is_over_last_axis(softmax))
        return false;
    const Value *rows = softmax->inputs[0];
    const Node *flatten = value_made_by(rows, "Flatten");
    Value *scores = flatten ? flatten->inputs[0] : NULL;
    if (!scores || scores->type.rank < 1 || rows->type.rank < 1 ||
        !type_same_shape(&scores->type, &reshape->outputs[0]->type) ||
        !dim_equal(value_dim(scores, -1), value_dim(rows, -1)))
        return false;
    reshape->op_type = softmax->op_type;
    reshape->name = softmax->name;
    reshape->attributes.count = 0;
    node_set_int(reshape, "axis", -1);
    node_set_input(reshape, 0, scores);
    node_truncate_inputs(reshape, 1);
    return true;
}

bool respell_node(Node *node)
{
    return (node_is(node, "CastLike") && respell_cast_like(node)) ||
           (node_is(node, "Cast") && skip_widening_cast(node)) || (node_is(node, "Concat") && drop_empty_parts(node)) ||
           (node_is(node, "Sub") && respell_negation(node)) || (node_is(node, "Reshape") && unwrap_softmax(node));
}

bool inline_known_branch(Node *node)
{
    double condition;
    if (!node_is(node, "If") || !value_scalar(node_input(node, 0), &condition))
        return false;
    Graph *graph = node->graph, *branch = node_graph(node, condition != 0 ? "then_branch" : "else_branch");
    if (!branch || branch->inputs.count || branch->outputs.count != (size_t)node->output_count)
        return false;
    FOR_EACH_NODE (inner, branch)
        node_move(inner, graph, node);
    for (size_t i = 0; i < branch->initializers.count; i++) {
        Value *constant = branch->initializers.items[i];
        constant->graph = graph;
        graph_set_default(constant, constant->initializer);
    }
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            value_replace(node->outputs[i], graph_output(branch, (size_t)i));
    return true;
}
