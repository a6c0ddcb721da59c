#include "runtime/linear/linear.h"

#include "ops/infer.h"
#include "ops/sizes.h"
#include "runtime/program.h"

/* Loading may not have known these types, and the ranks that it knew may rest on assumptions. */
static Status check_inputs(const Infer *infer, const Linear *linear)
{
    const DType input = infer->in[LINEAR_INPUT]->dtype;
    const Type *residual = infer_input(infer, LINEAR_RESIDUAL), *zero = infer_input(infer, LINEAR_INPUT_ZERO);
    const bool fits = linear->takes_bytes ? input == DTYPE_UINT8 || input == DTYPE_INT8 : input == linear->dtype;
    if (!fits || (residual && residual->dtype != linear->dtype) || (zero && zero->dtype != input))
        return reject(infer, "an input's element type does not suit its weight of %s", dtype_name(linear->dtype));
    TRY(require_scalar(infer, LINEAR_INPUT_SCALE));
    TRY(require_scalar(infer, LINEAR_INPUT_ZERO));
    return require_rank(infer, LINEAR_INPUT, 1, MAX_RANK);
}

static Status linear_infer(Infer *infer)
{
    const Linear *linear = infer->node->payload;
    const Type *input = infer->in[LINEAR_INPUT], *residual = infer_input(infer, LINEAR_RESIDUAL);
    TRY(check_inputs(infer, linear));
    TRY(require_equal(infer, input->dims[input->rank - 1], dim_of(linear->weights->depth), "the inner sizes"));
    copy_shape(infer->out, input);
    infer->out->dtype = linear->dtype;
    infer->out->dims[input->rank - 1] = dim_of(linear->weights->columns);
    return residual ? broadcast_into(infer, infer->out, residual->rank, residual->dims) : OK;
}

const OpDef op_linear = {DOMAIN_RUNTIME, "Linear", 1, {2, LINEAR_INPUT_COUNT}, {1, 1}, .infer = linear_infer};

Node *reader_of(const Node *node)
{
    Node *reader = node_output(node, 0) ? value_only_reader(node->outputs[0]) : NULL;
    return reader && reader->graph == node->graph && node_output(reader, 0) ? reader : NULL;
}

Value *other_input(const Node *node, const Value *value)
{
    Value *other = node->inputs[node->inputs[0] == value];
    return other == value ? NULL : other;
}

void swallow(Node *linear, Node *reader)
{
    linear->outputs[0]->type = reader->outputs[0]->type;
    value_replace(reader->outputs[0], linear->outputs[0]);
    node_remove(reader);
}
