/* Linear nodes: one launch that reads the weight as it is stored, or else a product with its neighbours. */

#include "runtime/linear/linear.h"

#include "runtime/gpu_launches/fusions.h"
#include "runtime/gpu_launches/weights.h"

#include <math.h>

/* Without the tiled kernel, it pays beyond these rows to unpack the codes for a product. */
enum { MOST_CODED_ROWS = 128, MOST_SCALAR_ROWS = 16 };
/* On a large weight of halves, the matvec's arithmetic soon costs more than a product's further launches. */
enum { LARGE_WEIGHT_ELEMENTS = 1 << 21, LARGE_MATVEC_ROWS = 2 };
/* On a smaller weight of halves, a product is the faster one for more than half a wide group. */
enum { WIDE_WEIGHT_ELEMENTS = 1 << 22 };

static bool takes_weight(void *state, const Node *product, const Weight *weight)
{
    const char *lack = gpu_lacks_format(weight);
    if (lack && weight->bits && IS_ONE_OF(product, "MatMul", "Gemm"))
        note_warning(((Gpu *)state)->notes, "the CUDA back end lacks %s, so it keeps them as floats", lack);
    return !lack;
}

Status fuse_linears_for_gpu(Gpu *gpu, Graph *graph, Error *err)
{
    return fuse_linears(graph, &(LinearLimits){gpu, takes_weight, NORM_MAX_WIDTH}, err);
}

MapOperation map_operation_of(Activation activation)
{
    static const MapOperation operations[] = {[ACTIVATION_NONE] = MAP_IDENTITY,
                                              [ACTIVATION_RELU] = MAP_RELU,
                                              [ACTIVATION_GELU] = MAP_GELU,
                                              [ACTIVATION_TANH_GELU] = MAP_GELU_TANH,
                                              [ACTIVATION_SILU] = MAP_SILU};
    return operations[activation];
}

/* A node's constants as its kernels read them. The views have no buffer where there is none. */
typedef struct {
    StoredWeight weight;
    View bias;
    View scales; /* beside an input of bytes */
    MapOperation activation;
} Prepared;

static Status prepare_linear(const Call *call)
{
    const Linear *linear = linear_of(call->node);
    const Weight *weights = linear->weights;
    Prepared own = {.activation = map_operation_of(linear->activation)};
    const WeightOrder order = {weights, 1 + linear->gated, linear->takes_bytes ? DTYPE_FLOAT16 : linear->dtype,
                               linear->takes_bytes, call->in[LINEAR_WEIGHT]};
    TRY(gpu_store_weight(call, order, &own.weight));
    if (linear->takes_bytes)
        TRY(gpu_join_tables(call, (WeightTable[]){weights[LINEAR_GATE].scales, weights[LINEAR_UP].scales}, &own.weight,
                            1, DTYPE_FLOAT32, &own.scales));
    if (node_input(call->node, LINEAR_UP_BIAS)) {
        const WeightTable biases[] = {table_by_column(value_constant(call->node->inputs[LINEAR_BIAS])),
                                      table_by_column(value_constant(call->node->inputs[LINEAR_UP_BIAS]))};
        TRY(gpu_join_tables(call, biases, &own.weight, 1, linear->dtype, &own.bias));
    } else if (node_input(call->node, LINEAR_BIAS)) {
        own.bias = *call->in[LINEAR_BIAS];
    }
    *call->prepared = arena_copy(call->lasting, &own, sizeof own);
    return OK;
}

static const View *if_present(const View *view)
{
    return view->buffer ? view : NULL;
}

static Status launch_matvec(const Call *call, const void *input, const View *residual, const View *output)
{
    Gpu *gpu = call->backend;
    const Prepared *own = *call->prepared;
    MatvecArgs args = {.type = own->weight.type,
                       .rows = (int32_t)(view_count(output) / own->weight.columns),
                       .columns = own->weight.columns,
                       .depth = own->weight.depth,
                       .input = input,
                       .epsilon = linear_of(call->node)->epsilon,
                       .weight = own->weight.data,
                       .activation = own->activation,
                       .gated = linear_of(call->node)->gated,
                       .output = device_data(output)};
    TRY(gpu_address(gpu, call_input(call, LINEAR_NORM_SCALE), &args.norm_scale, call->err));
    TRY(gpu_address(gpu, if_present(&own->bias), &args.bias, call->err));
    TRY(gpu_address(gpu, residual, &args.residual, call->err));
    *QUEUE_LAUNCH(gpu->queue, matvec) = args;
    return OK;
}

/* The input as a matrix, after its norm or less its zero point. Bytes become `exact`. */
static Status prepare_rows(const Call *call, DType exact, View *rows)
{
    Gpu *gpu = call->backend;
    const Linear *linear = linear_of(call->node);
    const View *scale = call_input(call, LINEAR_NORM_SCALE), *zero = call_input(call, LINEAR_INPUT_ZERO);
    const int64_t depth = linear->weights->depth;
    View input;
    view_reshape(call->in[LINEAR_INPUT], 2, (int64_t[]){view_count(call->in[LINEAR_INPUT]) / depth, depth}, &input);
    *rows = input;
    if (!scale && !linear->takes_bytes)
        return OK;
    TRY(gpu_temporary(gpu, scale ? input.dtype : exact, input.rank, input.dims, rows, call->err));
    if (scale)
        return gpu_norm(gpu, &(Norm){depth, {&input}, .scale = scale, .output = rows, .epsilon = linear->epsilon},
                        call->err);
    return zero ? gpu_apply(gpu, MAP_SUBTRACT, VIEWS(&input, zero), rows, call->err)
                : gpu_apply(gpu, MAP_IDENTITY, VIEWS(&input), rows, call->err);
}

/* Every block then works out the norm of all rows. Beside Hopper's short products of codes, that soon costs more than a
 * launch. */
static bool takes_norm_in(const Call *call, int64_t rows)
{
    enum { MOST_NORMED_FOR_CODES = 3 };
    const Gpu *gpu = call->backend;
    const StoredWeight *weight = &((const Prepared *)*call->prepared)->weight;
    const bool is_short = gpu->queue->device->is_hopper && weight->bits && weight->type != ELEMENT_FLOAT32;
    return !linear_of(call->node)->takes_bytes && rows <= (is_short ? MOST_NORMED_FOR_CODES : NARROW_ROWS) &&
           view_bytes(call->in[LINEAR_INPUT]) / rows * round_to_power_of_two(rows) <= MOST_STAGED_BYTES;
}

static Status launch_stored(const Call *call, bool in_tiles, const View *residual, const View *output)
{
    Gpu *gpu = call->backend;
    const Prepared *own = *call->prepared;
    const int32_t rows = (int32_t)(view_count(output) / own->weight.columns);
    LinearArgs args = {own->weight,
                       rows,
                       rows <= NARROW_ROWS || own->weight.type == ELEMENT_FLOAT32 ? NARROW_ROWS : WIDE_ROWS,
                       .epsilon = linear_of(call->node)->epsilon,
                       .activation = own->activation,
                       .alpha = 1,
                       .limit = INFINITY,
                       .output_type = element_type(output->dtype),
                       .output = device_data(output)};
    View input = *call->in[LINEAR_INPUT];
    if (takes_norm_in(call, rows))
        TRY(gpu_address(gpu, call_input(call, LINEAR_NORM_SCALE), &args.norm_scale, call->err));
    else
        TRY(prepare_rows(call, DTYPE_FLOAT16, &input));
    TRY(gpu_address(gpu, &input, &args.input, call->err));
    TRY(gpu_address(gpu, if_present(&own->scales), (const void **)&args.column_scales, call->err));
    TRY(gpu_address(gpu, call_input(call, LINEAR_INPUT_SCALE), (const void **)&args.input_scale, call->err));
    TRY(gpu_address(gpu, if_present(&own->bias), &args.bias, call->err));
    TRY(gpu_address(gpu, residual, &args.residual, call->err));
    if (!in_tiles) {
        *QUEUE_LAUNCH(gpu->queue, skinny) = args;
        return OK;
    }
    args.activation = cheapest_activation(args.activation, output->dtype);
    args.rows = (int32_t)roomy_rows(rows, VIEWS(&input, residual, output));
    *QUEUE_LAUNCH(gpu->queue, tiled) = args;
    return OK;
}

/* `both` holds each row's gate, then its up projection. */
static Status apply_gate(const Call *call, const View *both, const View *output)
{
    const Prepared *own = *call->prepared;
    int64_t columns = own->weight.columns;
    View gate = view_narrowed(both, both->rank - 1, 0, columns);
    View up = view_narrowed(both, both->rank - 1, columns, columns);
    MapSteps map = single_map_step(own->activation, 1, 0);
    map.steps[map.step_count++] = (MapStep){MAP_MULTIPLY, {SOURCE_PREVIOUS, 1, SOURCE_NONE}};
    return gpu_map(call->backend, &map, VIEWS(&gate, &up), output, call->err);
}

/* Differences of bytes are exact in TF32, and their scales come after the sums. */
static Status multiply_bytes(const Call *call, const View *left, const View *right, const View *residual,
                             const View *sums)
{
    enum { SUMS, SCALES, INPUT_SCALE, BIAS, RESIDUAL };
    const Prepared *own = *call->prepared;
    const View *in[] = {sums, &own->scales, call_input(call, LINEAR_INPUT_SCALE), if_present(&own->bias), residual};
    MapSteps map = single_map_step(MAP_IDENTITY, 1, 0);
    map.steps[0] = (MapStep){in[INPUT_SCALE] ? MAP_MULTIPLY : MAP_IDENTITY,
                             {SCALES, in[INPUT_SCALE] ? INPUT_SCALE : SOURCE_NONE, SOURCE_NONE}};
    map.steps[map.step_count++] = (MapStep){MAP_MULTIPLY, {SOURCE_PREVIOUS, SUMS, SOURCE_NONE}};
    if (in[BIAS])
        map.steps[map.step_count++] = (MapStep){MAP_ADD, {SOURCE_PREVIOUS, BIAS, SOURCE_NONE}};
    if (own->weight.parts == 1 && own->activation != MAP_IDENTITY)
        map.steps[map.step_count++] = (MapStep){own->activation, {SOURCE_PREVIOUS, SOURCE_NONE, SOURCE_NONE}};
    if (residual)
        map.steps[map.step_count++] = (MapStep){MAP_ADD, {SOURCE_PREVIOUS, RESIDUAL, SOURCE_NONE}};
    TRY(gpu_product(call, left, right, (Epilogue){1, .has_short_factors = true}, sums));
    return gpu_map(call->backend, &map, COUNT_OF(in), in, sums, call->err);
}

static Status multiply_rows(const Call *call, const View *residual, const View *output)
{
    const Linear *linear = linear_of(call->node);
    const Prepared *own = *call->prepared;
    const View *bias = if_present(&own->bias);
    View left, right, both = *output;
    TRY(prepare_rows(call, DTYPE_FLOAT32, &left));
    TRY(gpu_weight_matrix(call, &own->weight, linear->dtype, &right));
    right = view_transposed(&right, (int64_t[]){1, 0});
    if (!linear->gated && linear->takes_bytes)
        return multiply_bytes(call, &left, &right, residual, output);
    if (!linear->gated)
        return gpu_product(call, &left, &right, (Epilogue){1, bias, own->activation, residual}, output);
    both.dims[both.rank - 1] *= 2;
    TRY(gpu_temporary(call->backend, both.dtype, both.rank, both.dims, &both, call->err));
    if (linear->takes_bytes)
        TRY(multiply_bytes(call, &left, &right, NULL, &both));
    else if (own->weight.columns % VECTOR_LENGTH == 0)
        return gpu_product(call, &left, &right, (Epilogue){1, bias, own->activation, .halves = &both}, output);
    else
        TRY(gpu_product(call, &left, &right, (Epilogue){1, bias}, &both));
    return apply_gate(call, &both, output);
}

static int64_t count_elements(const StoredWeight *weight)
{
    return (int64_t)weight->parts * weight->columns * weight->depth;
}

static bool is_large_in_halves(const StoredWeight *weight)
{
    return weight->type != ELEMENT_FLOAT32 && count_elements(weight) >= LARGE_WEIGHT_ELEMENTS;
}

static bool suits_skinny(const Gpu *gpu, const StoredWeight *weight, int64_t rows)
{
    if (weight->bits)
        return rows <= (weight->type == ELEMENT_FLOAT32 ? MOST_SCALAR_ROWS : MOST_CODED_ROWS);
    if (!gpu->queue->device->is_hopper || weight->type == ELEMENT_FLOAT32 || weight->depth % RECORD_DEPTH)
        return false;
    return rows > (is_large_in_halves(weight) ? 1 : MATVEC_MAX_ROWS) &&
           rows <= (count_elements(weight) >= WIDE_WEIGHT_ELEMENTS ? WIDE_ROWS : WIDE_ROWS / 2);
}

/* Tiles decode the weight again for each group of rows. For very many, a small one is better unpacked once. */
static bool suits_tiles(const Call *call, const StoredWeight *weight, int64_t rows)
{
    enum { MOST_ROWS_FOR_SMALL = 1280, SMALL_ELEMENTS = 1 << 25 };
    const bool is_small = count_elements(weight) <= SMALL_ELEMENTS && !linear_of(call->node)->takes_bytes;
    return weight->bits && gpu_can_tile(call->backend, weight) && rows > WIDE_ROWS &&
           rows <= (is_small ? MOST_ROWS_FOR_SMALL : INT32_MAX / 2);
}

static Status multiply(const Call *call, const View *residual, const View *output)
{
    const StoredWeight *weight = &((const Prepared *)*call->prepared)->weight;
    const View *input = call->in[LINEAR_INPUT];
    const int64_t rows = view_count(input) / weight->depth;
    const void *address, *addends;
    TRY(gpu_address(call->backend, input, &address, call->err));
    TRY(gpu_address(call->backend, residual, &addends, call->err));
    if (weight->depth % VECTOR_LENGTH || !is_vector_aligned(address))
        return multiply_rows(call, residual, output);
    const bool in_tiles =
        suits_tiles(call, weight, rows) && is_vector_aligned(addends) && is_vector_aligned(device_data(output));
    if (in_tiles || suits_skinny(call->backend, weight, rows))
        return launch_stored(call, in_tiles, residual, output);
    bool suits_matvec = !weight->bits && rows <= (is_large_in_halves(weight) ? LARGE_MATVEC_ROWS : MATVEC_MAX_ROWS) &&
                        view_bytes(input) <= MATVEC_MAX_INPUT_BYTES;
    return suits_matvec ? launch_matvec(call, address, residual, output) : multiply_rows(call, residual, output);
}

static Status run_linear(const Call *call)
{
    if (!*call->prepared)
        TRY(prepare_linear(call));
    const View *residual = call_input(call, LINEAR_RESIDUAL), *output = call->out[0];
    View product = *call->in[LINEAR_INPUT];
    product.dims[product.rank - 1] = linear_of(call->node)->weights->columns;
    if (!residual || (view_same_shape(&product, residual) && view_is_dense(residual)))
        return multiply(call, residual, output);
    TRY(gpu_temporary(call->backend, output->dtype, product.rank, product.dims, &product, call->err));
    TRY(multiply(call, NULL, &product));
    return gpu_apply(call->backend, MAP_ADD, VIEWS(&product, residual), output, call->err);
}

const KernelEntry linear_kernels[] = {
    {DOMAIN_RUNTIME, "Linear", {"linear", INPUT_BIT(LINEAR_RESIDUAL), .run = run_linear}},
    {0},
};
