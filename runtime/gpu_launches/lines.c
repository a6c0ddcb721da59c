/* Operators that work along one axis: softmax, running sums, and the best elements. */

#include "ops/infer.h"
#include "runtime/gpu_launches/lower.h"

enum { FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13 };

static Status run_softmax(const Call *call)
{
    Gpu *gpu = call->backend;
    const View *input = call->in[0];
    bool one_axis = call->opset >= FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS;
    int axis = call_axis(call, one_axis ? -1 : 1);
    SoftmaxArgs args = {.type = element_type(input->dtype),
                        .logarithm = node_is(call->node, "LogSoftmax"),
                        .output = device_data(call->out[0]),
                        .lines = lines_of(input, axis, one_axis ? axis + 1 : input->rank)};
    TRY(gpu_address(gpu, input, &args.input, call->err));
    *QUEUE_LAUNCH(gpu->queue, softmax) = args;
    return OK;
}

static bool accepts_scan(const Call *call)
{
    return has_element_type(call) && call->in[0]->dtype != DTYPE_BOOL;
}

static Status run_scan(const Call *call)
{
    Gpu *gpu = call->backend;
    const View *input = call->in[0];
    int64_t axis = load_integer(call->in[1]->dtype, view_data(call->in[1]), 0);
    if (axis < -input->rank || axis >= input->rank)
        return fail(call->err, BAD_INPUT, "axis %" PRId64 " is out of range for rank %d", axis, input->rank);
    axis += axis < 0 ? input->rank : 0;
    ScanArgs args = {.type = element_type(input->dtype),
                     .multiplies = node_is(call->node, "CumProd"),
                     .exclusive = node_int(call->node, "exclusive", 0),
                     .reverse = node_int(call->node, "reverse", 0),
                     .output = device_data(call->out[0]),
                     .lines = lines_of(input, (int)axis, (int)axis + 1)};
    TRY(gpu_address(gpu, input, &args.input, call->err));
    *QUEUE_LAUNCH(gpu->queue, scan) = args;
    return OK;
}

/* `args` has its flags and its count. */
static Status launch_top(const Call *call, TopArgs *args, int axis, const View *indices)
{
    Gpu *gpu = call->backend;
    args->type = element_type(call->in[0]->dtype);
    args->lines = lines_of(call->in[0], axis, axis + 1);
    args->indices = device_data(indices);
    TRY(gpu_address(gpu, call->in[0], &args->input, call->err));
    *QUEUE_LAUNCH(gpu->queue, top) = *args;
    return OK;
}

static Status run_top_k(const Call *call)
{
    int axis = call_axis(call, -1);
    Infer infer = call_infer(call);
    List count = infer_list(&infer, 1, NULL);
    const View *values = call->out[0];
    View indices = call->out[1] ? *call->out[1] : *call->in[0];
    indices.dims[axis] = count.given ? list_at(&count, 0).constant : node_int(call->node, "k", 0);
    if (!call->out[1])
        TRY(gpu_temporary(call->backend, DTYPE_INT64, indices.rank, indices.dims, &indices, call->err));
    TopArgs args = {.largest = node_int(call->node, "largest", 1),
                    .values = values ? device_data(values) : NULL,
                    .count = indices.dims[axis]};
    return launch_top(call, &args, axis, &indices);
}

static Status run_arg_extreme(const Call *call)
{
    TopArgs args = {.largest = node_is(call->node, "ArgMax"),
                    .prefers_last = node_int(call->node, "select_last_index", 0),
                    .count = 1};
    return launch_top(call, &args, call_axis(call, 0), call->out[0]);
}

const KernelEntry line_kernels[] = {
    {DOMAIN_ONNX, "Softmax", {"softmax", .accepts = has_one_float_type, .run = run_softmax}},
    {DOMAIN_ONNX, "LogSoftmax", {"softmax", .accepts = has_one_float_type, .run = run_softmax}},
    {DOMAIN_ONNX, "CumSum", {"scan", 0, INPUT_BIT(1), .accepts = accepts_scan, .run = run_scan}},
    {DOMAIN_ONNX, "CumProd", {"scan", 0, INPUT_BIT(1), .accepts = accepts_scan, .run = run_scan}},
    {DOMAIN_ONNX, "TopK", {"top", .accepts = has_element_type, .run = run_top_k}},
    {DOMAIN_ONNX, "ArgMax", {"top", .accepts = has_element_type, .run = run_arg_extreme}},
    {DOMAIN_ONNX, "ArgMin", {"top", .accepts = has_element_type, .run = run_arg_extreme}},
    {0},
};
