/* Linear nodes: one matrix-vector launch for a few rows, and a product with its neighbours for more. */

#include "ops/infer.h"
#include "runtime/gpu_launches/fusions.h"

static Status linear_infer(Infer *infer)
{
    const Type *input = infer->in[LINEAR_INPUT], *weight = infer->in[LINEAR_WEIGHT];
    bool by_columns = node_int(infer->node, "by_columns", 0);
    TRY(require_rank(infer, LINEAR_INPUT, 1, MAX_RANK));
    TRY(require_equal(infer, input->dims[input->rank - 1], weight->dims[by_columns], "the inner sizes"));
    copy_shape(infer->out, input);
    infer->out->dims[input->rank - 1] =
        dim_div(weight->dims[!by_columns], dim_of(node_int(infer->node, "joined", 0) ? 2 : 1));
    const Type *residual = infer_input(infer, LINEAR_RESIDUAL);
    return residual ? broadcast_into(infer, infer->out, residual->rank, residual->dims) : OK;
}

const OpDef op_linear = {DOMAIN_RUNTIME,
                         "Linear",
                         1,
                         {2, LINEAR_INPUT_COUNT},
                         {1, 1},
                         {T_FLOAT, T_AS_0, T_AS_0, T_AS_0, T_AS_0, T_AS_0, T_AS_0},
                         {T_AS_0},
                         .infer = linear_infer};

/* A node's constants as its kernels read them. */
typedef struct {
    View weight; /* [columns, depth], the gate's rows before the up projection's */
    View bias;   /* without a buffer if there is none */
    int64_t columns, depth;
    bool gated;
    MapOperation activation;
    float epsilon;
} Linear;

static Status prepare_linear(const Call *call)
{
    Linear linear = {.gated = call_input(call, LINEAR_UP_WEIGHT) || node_int(call->node, "joined", 0),
                     .activation = (MapOperation)node_int(call->node, "activation", MAP_IDENTITY),
                     .epsilon = node_float(call->node, "epsilon", 0)};
    TRY(gpu_pack(call, call->in[LINEAR_WEIGHT], call_input(call, LINEAR_UP_WEIGHT),
                 !node_int(call->node, "by_columns", 0), &linear.weight));
    if (node_input(call->node, LINEAR_BIAS))
        TRY(gpu_pack(call, call->in[LINEAR_BIAS], call_input(call, LINEAR_UP_BIAS), false, &linear.bias));
    linear.columns = linear.weight.dims[0] / (linear.gated ? 2 : 1);
    linear.depth = linear.weight.dims[1];
    *call->prepared = arena_copy(call->lasting, &linear, sizeof linear);
    return OK;
}

static const View *bias_of(const Linear *linear)
{
    return linear->bias.buffer ? &linear->bias : NULL;
}

static Status launch_matvec(const Call *call, const void *input, const View *residual, const View *output)
{
    Gpu *gpu = call->backend;
    const Linear *linear = *call->prepared;
    MatvecArgs args = {.type = element_type(output->dtype),
                       .rows = (int32_t)(view_count(output) / linear->columns),
                       .columns = (int32_t)linear->columns,
                       .depth = (int32_t)linear->depth,
                       .input = input,
                       .epsilon = linear->epsilon,
                       .activation = linear->activation,
                       .gated = linear->gated,
                       .output = device_data(output)};
    TRY(gpu_address(gpu, call_input(call, LINEAR_NORM_SCALE), &args.norm_scale, call->err));
    TRY(gpu_address(gpu, &linear->weight, &args.weight, call->err));
    TRY(gpu_address(gpu, bias_of(linear), &args.bias, call->err));
    TRY(gpu_address(gpu, residual, &args.residual, call->err));
    *QUEUE_LAUNCH(gpu->queue, matvec) = args;
    return OK;
}

/* `both` holds each row's gate, then its up projection. */
static Status apply_gate(const Call *call, const View *both, const View *output)
{
    Gpu *gpu = call->backend;
    const Linear *linear = *call->prepared;
    int64_t columns = linear->columns;
    View gate = view_narrowed(both, both->rank - 1, 0, columns);
    View up = view_narrowed(both, both->rank - 1, columns, columns);
    MapSteps map = single_map_step(linear->activation, 1, 0);
    map.steps[map.step_count++] = (MapStep){MAP_MULTIPLY, {SOURCE_PREVIOUS, 1, SOURCE_NONE}};
    return gpu_map(gpu, &map, VIEWS(&gate, &up), output, call->err);
}

static Status multiply_rows(const Call *call, const View *residual, const View *output)
{
    Gpu *gpu = call->backend;
    const Linear *linear = *call->prepared;
    const View *input = call->in[LINEAR_INPUT], *scale = call_input(call, LINEAR_NORM_SCALE);
    View left, right = view_transposed(&linear->weight, (int64_t[]){1, 0});
    view_reshape(input, 2, (int64_t[]){view_count(input) / linear->depth, linear->depth}, &left);
    if (scale) {
        TRY(gpu_temporary(gpu, left.dtype, left.rank, left.dims, &left, call->err));
        Norm norm = {linear->depth, {input}, .scale = scale, .output = &left, .epsilon = linear->epsilon};
        TRY(gpu_norm(gpu, &norm, call->err));
    }
    if (!linear->gated)
        return gpu_product(call, &left, &right, (Epilogue){1, bias_of(linear), linear->activation, residual}, output);
    View both = *output;
    both.dims[both.rank - 1] *= 2;
    TRY(gpu_temporary(gpu, both.dtype, both.rank, both.dims, &both, call->err));
    if (linear->columns % VECTOR_LENGTH == 0)
        return gpu_product(call, &left, &right, (Epilogue){1, bias_of(linear), linear->activation, .halves = &both},
                           output);
    TRY(gpu_product(call, &left, &right, (Epilogue){1, bias_of(linear)}, &both));
    return apply_gate(call, &both, output);
}

static Status multiply(const Call *call, const View *residual, const View *output)
{
    const Linear *linear = *call->prepared;
    const View *input = call->in[LINEAR_INPUT];
    const void *address;
    TRY(gpu_address(call->backend, input, &address, call->err));
    bool few_rows = view_count(input) <= MATVEC_MAX_ROWS * linear->depth && view_bytes(input) <= MATVEC_MAX_INPUT_BYTES;
    if (few_rows && linear->depth % VECTOR_LENGTH == 0 && is_vector_aligned(address) && linear->columns < INT32_MAX / 2)
        return launch_matvec(call, address, residual, output);
    return multiply_rows(call, residual, output);
}

static Status run_linear(const Call *call)
{
    if (!*call->prepared)
        TRY(prepare_linear(call));
    const Linear *linear = *call->prepared;
    const View *residual = call_input(call, LINEAR_RESIDUAL), *output = call->out[0];
    View product = *call->in[LINEAR_INPUT];
    product.dims[product.rank - 1] = linear->columns;
    if (!residual || (view_same_shape(&product, residual) && view_is_dense(residual)))
        return multiply(call, residual, output);
    TRY(gpu_temporary(call->backend, product.dtype, product.rank, product.dims, &product, call->err));
    TRY(multiply(call, NULL, &product));
    return gpu_apply(call->backend, MAP_ADD, VIEWS(&product, residual), output, call->err);
}

const KernelEntry linear_kernels[] = {
    {DOMAIN_RUNTIME, "Linear", {"linear", INPUT_BIT(LINEAR_RESIDUAL), .run = run_linear}},
    {0},
};
