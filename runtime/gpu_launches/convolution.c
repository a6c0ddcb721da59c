/* A convolution is a product with the input's windows, which are a strided view of the padded input. */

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

static Status run_convolution(const Call *call)
{
    const View *weights = call->in[WEIGHTS], *output = call->out[0];
    const Type *const *types = call_types(call);
    Window window;
    TRY(read_window(&(Infer){call->node, call->opset, types, .arena = call->scratch, .err = call->err}, types[WEIGHTS],
                    &window));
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
    if (!call_input(call, BIAS))
        return OK;
    View bias, by_filter;
    view_reshape(call->in[BIAS], 2, (int64_t[]){filters, 1}, &bias);
    view_reshape(output, 3, (int64_t[]){output->dims[BATCH_AXIS], filters, positions}, &by_filter);
    return gpu_apply(call->backend, MAP_ADD, VIEWS(&by_filter, &bias), &by_filter, call->err);
}

const KernelEntry convolution_kernels[] = {
    {DOMAIN_ONNX, "Conv", {"product", INPUT_BIT(INPUT), .accepts = accepts_convolution, .run = run_convolution}},
    {0},
};
