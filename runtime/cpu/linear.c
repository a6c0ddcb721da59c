/* Linear nodes. */

#include "runtime/linear/linear.h"

#include "runtime/cpu/coded.h"
#include "runtime/cpu/floats.h"
#include "runtime/cpu/product.h"

static bool takes_weight(void *state, const Node *product, const Weight *weight)
{
    (void)state, (void)product;
    return !weight->bits || can_pack_codes(weight);
}

Status fuse_for_cpu(void *state, Graph *graph, Error *err)
{
    return fuse_linears(graph, &(LinearLimits){state, takes_weight, .scales_silu = true}, err);
}

static Status prepare_linear(const Call *call, const Linear *linear)
{
    Panels *panels = NEW_ARRAY(call->lasting, Panels, 2);
    for (int part = 0; part <= linear->gated; part++)
        TRY(weight_panels(call, &linear->weights[part], &panels[part]));
    *call->prepared = panels;
    return OK;
}

static Status read_input(const Call *call, const Panels *weights, Product *product)
{
    View input = *call->in[LINEAR_INPUT];
    const int64_t columns = linear_of(call->node)->weights->columns;
    if (!linear_of(call->node)->takes_bytes)
        return product_of_rows(call, &input, columns, product);
    ByteRows *bytes = NEW(call->scratch, ByteRows);
    *product = (Product){1, view_count(&input) / weights->coded->depth, columns, weights->coded->depth, .bytes = bytes};
    ByteScale by = byte_scale_of(&input, call_input(call, LINEAR_INPUT_SCALE), call_input(call, LINEAR_INPUT_ZERO));
    return take_byte_rows(call, &input, by, weights, bytes);
}

/* A residual that is larger than the product takes each of its elements several times. */
static Status add_broadcast(const Call *call, Product *product, const View *residual)
{
    const Cpu *cpu = call->backend;
    const View *output = call->out[0];
    View own = *call->in[LINEAR_INPUT];
    own.dims[own.rank - 1] = product->columns;
    own = view_dense(DTYPE_FLOAT32, own.rank, own.dims);
    own.buffer = &(Buffer){.host = product->result = cpu_take(call, view_count(&own))};
    if (!product->result)
        return OUT_OF_MEMORY;
    TRY(product_run(call, product));
    own = view_expanded(&own, output->rank, output->dims);
    const float *spread = cpu_floats(call, &own), *addends = cpu_floats(call, residual);
    float *sums = cpu_staging(call, output);
    if (!spread || !addends || !sums)
        return OUT_OF_MEMORY;
    cpu->simd->binary(BINARY_ADD, spread, addends, sums, view_count(output));
    cpu_store(call, sums, output);
    return OK;
}

static Status run_linear(const Call *call)
{
    const Linear *linear = linear_of(call->node);
    cpu_begin(call);
    if (!*call->prepared)
        TRY(prepare_linear(call, linear));
    const Panels *weights = *call->prepared;
    const View *output = call->out[0];
    Product product;
    TRY(read_input(call, weights, &product));
    product.right = weights[LINEAR_GATE];
    product.up = weights[LINEAR_UP];
    product.finish = unary_of(linear->activation);
    product.alpha = linear->alpha;
    TRY(cpu_optional_floats(call, LINEAR_BIAS, &product.bias));
    TRY(cpu_optional_floats(call, LINEAR_UP_BIAS, &product.up_bias));
    if (linear->joined && product.bias)
        product.up_bias = product.bias + product.columns;
    if (!call_input(call, LINEAR_RESIDUAL))
        return product_to_output(call, &product);
    const View residual = view_expanded(call->in[LINEAR_RESIDUAL], output->rank, output->dims);
    if (view_count(output) != product.rows * product.columns)
        return add_broadcast(call, &product, &residual);
    product.residual = cpu_floats(call, &residual);
    return product.residual ? product_to_output(call, &product) : OUT_OF_MEMORY;
}

const Kernel *find_linear_kernel(const Node *node)
{
    enum { WEIGHTS = INPUT_BIT(LINEAR_WEIGHT) | INPUT_BIT(LINEAR_UP_WEIGHT) };
    static const Kernel kernels[] = {
        {"product", INPUT_BIT(LINEAR_INPUT) | INPUT_BIT(LINEAR_RESIDUAL), .run = run_linear,
         .unloaded_constants = WEIGHTS},
        {"product by codes", INPUT_BIT(LINEAR_RESIDUAL), .run = run_linear, .unloaded_constants = WEIGHTS},
    };
    return linear_of(node) ? &kernels[linear_of(node)->weights->bits != 0] : NULL;
}
