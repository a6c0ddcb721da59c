/* A convolution is a product with the input's windows, which are a strided view of the padded input. */

#include "ops/walk.h"
#include "ops/window.h"
#include "runtime/gpu_launches/lower.h"

enum { INPUT, WEIGHTS, BIAS };

static bool accepts_convolution(const Call *call)
{
    int spatial_rank = call->in[INPUT]->rank - FIRST_SPATIAL_AXIS;
    return has_one_float_type(call) && FIRST_SPATIAL_AXIS + 2 * spatial_rank <= MAX_RANK &&
           view_count(call->in[INPUT]) > 0;
}

static Status pad(const Call *call, const Window *window, View *padded)
{
    const View *input = call->in[INPUT];
    *padded = *input;
    for (int i = 0; i < window->rank; i++)
        padded->dims[FIRST_SPATIAL_AXIS + i] += window->pad_before[i] + window->pad_after[i];
    if (view_same_shape(padded, input))
        return OK;
    TRY(gpu_temporary(call->backend, input->dtype, input->rank, padded->dims, padded, call->err));
    TRY(gpu_clear(call, padded));
    View inside = *padded;
    for (int i = 0; i < window->rank; i++)
        inside =
            view_narrowed(&inside, FIRST_SPATIAL_AXIS + i, window->pad_before[i], input->dims[FIRST_SPATIAL_AXIS + i]);
    return gpu_copy(call->backend, input, &inside, call->err);
}

/* [batch, channel, taps..., positions...] */
static View windows_of(const View *padded, const Window *window)
{
    View windows = *padded;
    windows.rank += window->rank;
    for (int i = 0; i < window->rank; i++) {
        int tap = FIRST_SPATIAL_AXIS + i, position = tap + window->rank;
        windows.dims[tap] = window->kernel[i];
        windows.strides[tap] = padded->strides[tap] * window->dilations[i];
        windows.dims[position] = window->output[i].constant;
        windows.strides[position] = padded->strides[tap] * window->strides[i];
    }
    return windows;
}

static Status read_call_window(const Call *call, Window *window)
{
    Infer infer = call_infer(call);
    return read_window(&infer, infer.in[WEIGHTS], window);
}

/* `sums` is like the output. */
static Status add_bias(const Call *call, const View *sums)
{
    const View *output = call->out[0];
    int64_t dims[MAX_RANK];
    for (int axis = CHANNEL_AXIS; axis < output->rank; axis++)
        dims[axis - CHANNEL_AXIS] = axis == CHANNEL_AXIS ? output->dims[axis] : 1;
    View bias;
    view_reshape(call->in[BIAS], output->rank - CHANNEL_AXIS, dims, &bias);
    return gpu_apply(call->backend, MAP_ADD, VIEWS(sums, &bias), output, call->err);
}

static Status run_convolution(const Call *call)
{
    const View *weights = call->in[WEIGHTS], *output = call->out[0];
    Window window;
    TRY(read_call_window(call, &window));
    View padded, columns, left, right;
    TRY(pad(call, &window, &padded));
    View windows = windows_of(&padded, &window);
    TRY(gpu_dense(call->backend, &windows, &columns, call->err));

    int64_t groups = node_int(call->node, "group", 1), filters = weights->dims[0],
            depth = view_count(weights) / filters;
    int64_t positions = shape_count(window.rank, output->dims + FIRST_SPATIAL_AXIS);
    view_reshape(weights, 3, (int64_t[]){groups, filters / groups, depth}, &left);
    view_reshape(&columns, 4, (int64_t[]){output->dims[BATCH_AXIS], groups, depth, positions}, &right);
    TRY(gpu_product(call, &left, &right, (Epilogue){1}, output));
    return call_input(call, BIAS) ? add_bias(call, output) : OK;
}

/* `products` is [batch, filter, taps..., positions...]. Each tap adds its own to a strided part of the sums. */
static Status spread_taps(const Call *call, const Window *window, const View *products, const View *sums)
{
    int64_t tap[MAX_SPATIAL_RANK] = {0};
    do {
        View source = *products, target = *sums;
        source.rank = sums->rank;
        for (int i = 0; i < window->rank; i++) {
            int axis = FIRST_SPATIAL_AXIS + i, position = axis + window->rank;
            int64_t start = tap[i] * window->dilations[i] - window->pad_before[i], first, end;
            steps_inside(start, window->strides[i], products->dims[position], sums->dims[axis], &first, &end);
            source.offset += tap[i] * products->strides[axis] + first * products->strides[position];
            source.strides[axis] = products->strides[position];
            target.offset += (start + first * window->strides[i]) * sums->strides[axis];
            target.strides[axis] *= window->strides[i];
            source.dims[axis] = target.dims[axis] = end - first;
        }
        TRY(gpu_apply(call->backend, MAP_ADD, VIEWS(&target, &source), &target, call->err));
    } while (next_index(window->rank, window->kernel, tap));
    return OK;
}

static Status run_transposed(const Call *call)
{
    Gpu *gpu = call->backend;
    const View *input = call->in[INPUT], *weights = call->in[WEIGHTS], *output = call->out[0];
    Window window;
    TRY(read_call_window(call, &window));
    int64_t groups = node_int(call->node, "group", 1), depth = weights->dims[0] / groups;
    View left, right, sums, products = *output;
    products.rank += window.rank;
    for (int i = 0; i < window.rank; i++) {
        products.dims[FIRST_SPATIAL_AXIS + i] = window.kernel[i];
        products.dims[output->rank + i] = input->dims[FIRST_SPATIAL_AXIS + i];
    }
    view_reshape(weights, 3, (int64_t[]){groups, depth, lines_of(weights, 0, 1).inner}, &left);
    left = view_transposed(&left, (int64_t[]){0, 2, 1});
    view_reshape(input, 4,
                 (int64_t[]){input->dims[BATCH_AXIS], groups, depth, lines_of(input, 0, FIRST_SPATIAL_AXIS).inner},
                 &right);
    TRY(gpu_temporary(gpu, output->dtype, products.rank, products.dims, &products, call->err));
    TRY(gpu_product(call, &left, &right, (Epilogue){1}, &products));
    TRY(gpu_temporary(gpu, DTYPE_FLOAT32, output->rank, output->dims, &sums, call->err));
    TRY(gpu_clear(call, &sums));
    TRY(spread_taps(call, &window, &products, &sums));
    return call_input(call, BIAS) ? add_bias(call, &sums)
                                  : gpu_apply(gpu, MAP_IDENTITY, VIEWS(&sums), output, call->err);
}

const KernelEntry convolution_kernels[] = {
    {DOMAIN_ONNX, "Conv", {"product", INPUT_BIT(INPUT), .accepts = accepts_convolution, .run = run_convolution}},
    {DOMAIN_ONNX, "ConvTranspose", {"product", .accepts = accepts_convolution, .run = run_transposed}},
    {0},
};
