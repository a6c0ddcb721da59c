/* Reads the weight of each spelling of a product, and puts a Linear in the product's place. */

#include "ops/microsoft/products.h"
#include "runtime/linear/linear.h"
#include "runtime/program.h"

#include <limits.h>

enum { SCALE = 1, ZERO };

typedef struct {
    Linear linear;
    Value *inputs[LINEAR_INPUT_COUNT];
    Node *last; /* whose result it gives */
} Start;

static bool is_short_float(DType dtype)
{
    return dtype_is_float(dtype) && dtype != DTYPE_FLOAT64;
}

static bool is_byte(DType dtype)
{
    return dtype == DTYPE_UINT8 || dtype == DTYPE_INT8;
}

static bool is_code(DType dtype)
{
    return is_byte(dtype) || dtype == DTYPE_INT4 || dtype == DTYPE_UINT4 || dtype == DTYPE_INT2 || dtype == DTYPE_UINT2;
}

static bool swaps_two_axes(const Node *node)
{
    size_t count = 0;
    const int64_t *permutation = node_is(node, "Transpose") ? node_ints(node, "perm", &count) : NULL;
    return node_is(node, "Transpose") && (!permutation || (count == 2 && *permutation == 1));
}

static const Tensor *constant_matrix(const Value *value)
{
    const Tensor *tensor = value_constant(value);
    return tensor && tensor->rank == 2 && tensor_count(tensor) > 0 ? tensor : NULL;
}

/* Loading leaves a node's faults for the run to report, and checks nothing beside an input of unknown rank. */
static bool is_sound_with(const Node *node, const Type *first)
{
    Arena *arena = arena_create_child(node->graph->model->arena);
    const Type **in = NEW_ARRAY(arena, const Type *, node->input_count);
    for (int i = 0; i < node->input_count; i++)
        in[i] = i == 0 ? first : node->inputs[i] ? &node->inputs[i]->type : NULL;
    Error ignored;
    Infer infer = {node,    model_opset(node->graph->model, node->domain),
                   in,      NEW_ARRAY(arena, Type, node->output_count),
                   NULL,    arena,
                   &ignored};
    const bool is_sound = op_infer(node->op, &infer) == OK;
    arena_destroy(arena);
    return is_sound;
}

static bool dequantizes_matrix(const Node *node)
{
    return node_is(node, "DequantizeLinear") && constant_matrix(node->inputs[0]) &&
           is_code(node->inputs[0]->type.dtype) && value_constant(node->inputs[SCALE]) &&
           (!node_input(node, ZERO) || value_constant(node->inputs[ZERO])) &&
           is_sound_with(node, &node->inputs[0]->type);
}

static bool is_only_multiplied_by(const Value *value, bool may_transpose)
{
    for (const Use *use = value->uses; use; use = use->next) {
        const Node *reader = use->node;
        bool passes_on = may_transpose && swaps_two_axes(reader) && node_output(reader, 0) &&
                         is_only_multiplied_by(reader->outputs[0], false);
        if (!passes_on && ((!node_is(reader, "MatMul") && !node_is(reader, "Gemm")) || use->index != 1))
            return false;
    }
    return true;
}

bool only_spells_weight(const Node *node)
{
    bool transposes = swaps_two_axes(node) && constant_matrix(node->inputs[0]);
    return (transposes || dequantizes_matrix(node)) && node_output(node, 0) &&
           is_only_multiplied_by(node->outputs[0], !transposes);
}

/* Where the scales or zero points of a DequantizeLinear lie, seen from the product. */
static WeightTable parameter_table(const Node *node, int input, bool by_columns, int64_t *block_size)
{
    const Tensor *tensor = value_constant(node_input(node, input)), *scales = value_constant(node->inputs[SCALE]);
    const int64_t blocked = node_int(node, "block_size", 0);
    const bool along_depth = (node_int(node, "axis", 1) % 2 != 0) == by_columns;
    if (tensor_count(scales) == 1)
        return (WeightTable){tensor};
    if (blocked <= 0) {
        *block_size = along_depth ? 0 : *block_size;
        return table_by_column(tensor);
    }
    *block_size = !along_depth ? 0 : blocked < *block_size ? blocked : *block_size;
    return (WeightTable){tensor, .column_stride = by_columns ? scales->dims[1] : 1,
                         .depth_stride = by_columns ? 1 : scales->dims[1]};
}

/* False unless each column has scales of its own, or all have one. */
static bool read_dequantized(const Node *node, bool by_columns, Weight *weight)
{
    *weight = weight_of_matrix(value_constant(node->inputs[0]), by_columns);
    weight->scales = parameter_table(node, SCALE, by_columns, &weight->block_size);
    weight->zeros = parameter_table(node, ZERO, by_columns, &weight->block_size);
    return weight->block_size > 0;
}

static bool is_single(const Value *value)
{
    return !value || value->type.rank == 0 || (value->type.rank == 1 && dim_is(value->type.dims[0], 1));
}

/* Bytes that are dequantised as a whole stay bytes. */
static void read_dequantized_input(Start *start)
{
    const Node *node = value_made_by(start->inputs[LINEAR_INPUT], "DequantizeLinear");
    const Weight *weight = start->linear.weights;
    if (!node || weight->bits != CHAR_BIT || weight_blocks(weight) != 1 || !is_byte(node->inputs[0]->type.dtype) ||
        !is_single(node->inputs[SCALE]) || node->inputs[SCALE]->type.dtype != DTYPE_FLOAT32 ||
        start->linear.dtype != DTYPE_FLOAT32)
        return;
    start->linear.takes_bytes = true;
    start->inputs[LINEAR_INPUT] = node->inputs[0];
    start->inputs[LINEAR_INPUT_SCALE] = node->inputs[SCALE];
    start->inputs[LINEAR_INPUT_ZERO] = node_input(node, ZERO);
}

static bool read_bias(Value *value, Start *start)
{
    const Tensor *bias = value_constant(value);
    start->inputs[LINEAR_BIAS] = value;
    return !value || (bias && bias->rank == 1 && bias->dims[0] == start->linear.weights->columns &&
                      bias->dtype == start->linear.dtype);
}

static bool is_plain_gemm(const Node *node)
{
    return node_is(node, "Gemm") && !node_int(node, "transA", 0) && node_float(node, "alpha", 1) == 1 &&
           node_float(node, "beta", 1) == 1 && node->inputs[0]->type.rank == 2;
}

static bool read_float_product(const Node *node, Start *start)
{
    Value *factor = node->inputs[1];
    bool by_columns = node_is(node, "Gemm") && node_int(node, "transB", 0);
    start->linear.dtype = factor->type.dtype;
    if (swaps_two_axes(factor->producer)) {
        factor = factor->producer->inputs[0];
        by_columns = !by_columns;
    }
    if (constant_matrix(factor)) {
        start->inputs[LINEAR_WEIGHT] = factor;
        *start->linear.weights = weight_of_matrix(constant_matrix(factor), by_columns);
    } else if (dequantizes_matrix(factor->producer) &&
               read_dequantized(factor->producer, by_columns, start->linear.weights)) {
        start->inputs[LINEAR_WEIGHT] = factor->producer->inputs[0];
        read_dequantized_input(start);
    } else {
        return false;
    }
    return read_bias(node_input(node, 2), start);
}

static bool read_block_product(const Node *node, Start *start)
{
    const Tensor *in[BLOCK_WEIGHTS_BIAS + 1] = {0};
    for (int i = 1; i <= BLOCK_WEIGHTS_BIAS; i++) {
        in[i] = value_constant(node_input(node, i));
        if (!in[i] && node_input(node, i))
            return false;
    }
    const Type row = {node->inputs[0]->type.dtype, 1, {dim_of(node_int(node, "K", 0))}};
    if (in[BLOCK_WEIGHTS_ORDER] || row.dtype == DTYPE_UNKNOWN || !is_sound_with(node, &row))
        return false;
    start->linear.dtype = node->inputs[0]->type.dtype;
    start->inputs[LINEAR_WEIGHT] = node->inputs[1];
    *start->linear.weights = block_weight_of(node, in);
    return read_bias(node_input(node, BLOCK_WEIGHTS_BIAS), start);
}

static bool is_for_columns(const Tensor *tensor, const Weight *weight)
{
    return tensor && tensor->rank <= 1 && (tensor_count(tensor) == 1 || tensor_count(tensor) == weight->columns);
}

/* The weight's constant scales, the input's one scale, or a product of the two. */
static bool read_scale(Value *factor, Start *start, bool may_be_product)
{
    Weight *weight = start->linear.weights;
    const Node *product = may_be_product ? value_made_by(factor, "Mul") : NULL;
    Start both = *start;
    if (product && read_scale(product->inputs[0], &both, false) && read_scale(product->inputs[1], &both, false))
        *start = both;
    else if (!weight->scales.tensor && is_for_columns(value_constant(factor), weight))
        weight->scales = table_by_column(value_constant(factor));
    else if (!start->inputs[LINEAR_INPUT_SCALE] && is_single(factor))
        start->inputs[LINEAR_INPUT_SCALE] = factor;
    else
        return false;
    return true;
}

/* MatMulInteger, a Cast to float32, and the scales. */
static bool read_byte_product(const Node *node, Start *start)
{
    enum { INPUT_ZERO = 2, WEIGHT_ZERO };
    const Tensor *zeros = value_constant(node_input(node, WEIGHT_ZERO));
    Weight *weight = start->linear.weights;
    start->last = reader_of(node);
    if (!constant_matrix(node->inputs[1]) || !node_is(start->last, "Cast") || !is_single(node_input(node, INPUT_ZERO)))
        return false;
    *weight = weight_of_matrix(constant_matrix(node->inputs[1]), false);
    weight->zeros = table_by_column(zeros);
    start->linear.takes_bytes = true;
    start->linear.dtype = start->last->outputs[0]->type.dtype;
    start->inputs[LINEAR_WEIGHT] = node->inputs[1];
    start->inputs[LINEAR_INPUT_ZERO] = node_input(node, INPUT_ZERO);
    for (Node *next; node_is(next = reader_of(start->last), "Mul"); start->last = next) {
        Value *factor = other_input(next, start->last->outputs[0]);
        if (!factor || !read_scale(factor, start, true))
            break;
    }
    return start->linear.dtype == DTYPE_FLOAT32 && (!node_input(node, WEIGHT_ZERO) || is_for_columns(zeros, weight));
}

static bool read_product(const Node *node, Start *start)
{
    if (node_is(node, "MatMul") || is_plain_gemm(node))
        return read_float_product(node, start);
    if (node_is_microsoft(node, "MatMulNBits"))
        return read_block_product(node, start);
    return node_is(node, "MatMulInteger") && read_byte_product(node, start);
}

void start_linears(Graph *graph, const LinearLimits *limits)
{
    FOR_EACH_NODE (node, graph) {
        Start start = {{.alpha = 1}, {node_input(node, 0)}, node};
        if (!node_output(node, 0) || !read_product(node, &start) || !is_short_float(start.linear.dtype) ||
            (limits->takes && !limits->takes(limits->state, node, start.linear.weights)))
            continue;
        Node *linear = replace_by_private(start.last, 0, &op_linear);
        linear->name = node_label(node);
        linear->payload = arena_copy(graph->model->arena, &start.linear, sizeof start.linear);
        for (int i = 0; i < LINEAR_INPUT_COUNT; i++)
            if (start.inputs[i])
                node_set_input(linear, i, start.inputs[i]);
    }
    graph_sweep(graph);
}
