/* Matrix products, with what their kernels can do after the sums. */

#include "runtime/gpu_launches/lower.h"

#include <string.h>

enum { BATCH, ROWS, COLUMNS, STACK_RANK };

static View swap_last_axes(const View *view)
{
    int64_t permutation[MAX_RANK];
    for (int axis = 0; axis < view->rank; axis++)
        permutation[axis] = axis < view->rank - 2 ? axis : 2 * view->rank - 3 - axis;
    return view_transposed(view, permutation);
}

/* False unless one axis of each matrix is adjacent, and the other steps over it. */
static bool describe_matrices(const View *stack, Matrix *matrix)
{
    matrix->batch_stride = stack->dims[BATCH] > 1 ? stack->strides[BATCH] : 0;
    for (int adjacent = COLUMNS; adjacent >= ROWS; adjacent--) {
        int other = ROWS + COLUMNS - adjacent;
        matrix->transposed = adjacent == ROWS;
        matrix->stride = stack->dims[other] > 1 ? stack->strides[other] : stack->dims[adjacent];
        if ((stack->strides[adjacent] == 1 || stack->dims[adjacent] == 1) && matrix->stride >= stack->dims[adjacent])
            return true;
    }
    return false;
}

/* Sees the view as a stack of matrices of this shape, by a copy if it must. */
static Status as_matrices(const Call *call, View *view, const int64_t *dims, Matrix *matrix)
{
    View stack;
    if (!view_reshape(view, STACK_RANK, dims, &stack) || !describe_matrices(&stack, matrix)) {
        TRY(gpu_clone(call->backend, view, view->dtype, view, call->err));
        view_reshape(view, STACK_RANK, dims, &stack);
        describe_matrices(&stack, matrix);
    }
    return gpu_address(call->backend, view, &matrix->data, call->err);
}

static void broadcast_batches(View *left, View *right)
{
    int rank = left->rank > right->rank ? left->rank : right->rank;
    View *both[] = {left, right};
    int64_t dims[MAX_RANK];
    for (int axis = 0; axis < rank - 2; axis++) {
        dims[axis] = 1;
        for (size_t i = 0; i < COUNT_OF(both); i++) {
            int own = axis - (rank - both[i]->rank);
            dims[axis] = own >= 0 && both[i]->dims[own] != 1 ? both[i]->dims[own] : dims[axis];
        }
    }
    for (size_t i = 0; i < COUNT_OF(both); i++) {
        memcpy(dims + rank - 2, both[i]->dims + both[i]->rank - 2, 2 * sizeof *dims);
        *both[i] = view_expanded(both[i], rank, dims);
    }
}

/* GELU's tanh form, the only one in cuBLASLt, is within 4.8e-4 of the exact one, which is float16's rounding at 1. */
MapOperation cheapest_activation(MapOperation activation, DType dtype)
{
    return activation == MAP_GELU && dtype != DTYPE_FLOAT32 ? MAP_GELU_TANH : activation;
}

static MapOperation fused_activation(MapOperation wanted, DType dtype)
{
    const MapOperation activation = cheapest_activation(wanted, dtype);
    return activation == MAP_RELU || activation == MAP_GELU_TANH ? activation : MAP_IDENTITY;
}

void advise_on_float32(Gpu *gpu, DType dtype, double multiplications)
{
    const double noticeable = 1 << 28;
    if (dtype == DTYPE_FLOAT32 && multiplications >= noticeable && !gpu->notes->options.tf32)
        note_warning(gpu->notes, "float32 leaves the GPU's tensor cores idle: fusing with --dtype fp16 or bf16 is many "
                                 "times faster, and --tf32 gains a part of that");
}

/* A short product waits long for its first weights. The norm before it leaves the memory idle, and can fetch them. */
static void fetch_weight_early(Queue *queue, const ProductArgs *args, const Buffer *weight)
{
    enum { MOST_ROWS = 128, MOST_BYTES = 6 << 20, MOST_LAUNCHES_BACK = 4 };
    if (weight->kind != BUFFER_CONSTANT || args->right.data != weight->device || !is_vector_aligned(weight->device) ||
        args->rows > MOST_ROWS || weight->bytes > MOST_BYTES)
        return;
    for (size_t back = 1; back <= MOST_LAUNCHES_BACK && back <= queue->launches.count; back++) {
        NormArgs *norm = (NormArgs *)LAUNCH_ARGUMENTS(&queue->launches.items[queue->launches.count - back], norm);
        for (int i = 0; norm && i < NORM_MAX_AHEAD; i++)
            if (!norm->ahead[i].data) {
                norm->ahead[i] = (Ahead){weight->device, (int64_t)weight->bytes};
                return;
            }
    }
}

static Status launch_product(const Call *call, View left, View right, Epilogue epilogue, const View *output)
{
    Gpu *gpu = call->backend;
    int parts = epilogue.halves ? 2 : 1;
    ProductArgs args = {.type = element_type(output->dtype),
                        .batch = 1,
                        .columns = right.dims[right.rank - 1] / parts,
                        .depth = left.dims[left.rank - 1],
                        .scale = epilogue.scale,
                        .activation = epilogue.activation,
                        .tf32 =
                            output->dtype == DTYPE_FLOAT32 && (gpu->notes->options.tf32 || epilogue.has_short_factors),
                        .output = device_data(output),
                        .halves = epilogue.halves ? device_data(epilogue.halves) : NULL};
    if (shape_count(right.rank - 2, right.dims) > 1) {
        broadcast_batches(&left, &right);
        args.batch = shape_count(left.rank - 2, left.dims);
    }
    args.rows = view_count(output) / args.columns / args.batch;
    if (!args.tf32)
        advise_on_float32(gpu, output->dtype, (double)view_count(output) * (double)args.depth);
    TRY(as_matrices(call, &left, (int64_t[]){args.batch, args.rows, args.depth}, &args.left));
    TRY(as_matrices(call, &right, (int64_t[]){args.batch, args.depth, parts * args.columns}, &args.right));
    if (args.batch == 1 && view_is_dense(&left) && !args.left.transposed)
        args.rows = roomy_rows(args.rows, VIEWS(&left, epilogue.residual, epilogue.halves, output));
    TRY(gpu_address(gpu, epilogue.bias, &args.bias, call->err));
    TRY(gpu_address(gpu, epilogue.residual, &args.residual, call->err));
    fetch_weight_early(gpu->queue, &args, right.buffer);
    *QUEUE_LAUNCH(gpu->queue, product) = args;
    return OK;
}

/* The library reads these in whole vectors. */
static bool can_fuse(const View *view)
{
    return view && view->offset == 0 && view->buffer->kind != BUFFER_BORROWED;
}

Status gpu_product(const Call *call, const View *left, const View *right, Epilogue epilogue, const View *output)
{
    if (view_count(output) == 0)
        return OK;
    if (epilogue.halves) {
        epilogue.activation = cheapest_activation(epilogue.activation, output->dtype);
        return launch_product(call, *left, *right, epilogue, output);
    }
    /* Each part goes into the product only if all before it did. */
    Epilogue fused = {epilogue.scale, .has_short_factors = epilogue.has_short_factors};
    if (view_count(left) == 0) {
        TRY(gpu_clear(call, output));
    } else {
        fused.bias = can_fuse(epilogue.bias) ? epilogue.bias : NULL;
        if (fused.bias == epilogue.bias)
            fused.activation = fused_activation(epilogue.activation, output->dtype);
        if (epilogue.activation == MAP_IDENTITY && can_fuse(epilogue.residual))
            fused.residual = epilogue.residual;
        TRY(launch_product(call, *left, *right, fused, output));
    }
    if (epilogue.bias != fused.bias)
        TRY(gpu_apply(call->backend, MAP_ADD, VIEWS(output, epilogue.bias), output, call->err));
    if (epilogue.activation != MAP_IDENTITY && fused.activation == MAP_IDENTITY)
        TRY(gpu_apply(call->backend, epilogue.activation, VIEWS(output), output, call->err));
    if (epilogue.residual != fused.residual)
        TRY(gpu_apply(call->backend, MAP_ADD, VIEWS(output, epilogue.residual), output, call->err));
    return OK;
}

/* A vector on the left is one row, and on the right one column. */
static View operand(const Call *call, int index)
{
    View view = *call->in[index];
    if (view.rank > 1)
        return node_int(call->node, index ? "transB" : "transA", 0) ? swap_last_axes(&view) : view;
    view = view_expanded(&view, 2, (int64_t[]){1, view.dims[0]});
    return index ? swap_last_axes(&view) : view;
}

static Status run_product(const Call *call)
{
    View left = operand(call, 0), right = operand(call, 1);
    const View *addend = call_input(call, 2), *output = call->out[0];
    TRY(gpu_product(call, &left, &right, (Epilogue){node_float(call->node, "alpha", 1)}, output));
    if (!addend)
        return OK;
    const MapSteps add_scaled = {2,
                                 {{MAP_SCALE, {1, SOURCE_NONE, SOURCE_NONE}, node_float(call->node, "beta", 1)},
                                  {MAP_ADD, {SOURCE_PREVIOUS, 0, SOURCE_NONE}}}};
    return gpu_map(call->backend, &add_scaled, VIEWS(output, addend), output, call->err);
}

static bool accepts_product(const Call *call)
{
    return has_one_float_type(call) && !node_int(call->node, "transBatchA", 0) &&
           !node_int(call->node, "transBatchB", 0);
}

const KernelEntry product_kernels[] = {
    {DOMAIN_ONNX, "MatMul", {"product", ALL_INPUTS, .accepts = accepts_product, .run = run_product}},
    {DOMAIN_ONNX, "Gemm", {"product", ALL_INPUTS, .accepts = accepts_product, .run = run_product}},
    {DOMAIN_MICROSOFT, "FusedMatMul", {"product", ALL_INPUTS, .accepts = accepts_product, .run = run_product}},
    {0},
};
