/* Reductions and softmax over a run of adjacent axes. */

#include "runtime/gpu_launches/lower.h"

enum { FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13 };

static Status launch_reduce(const Call *call, Reduction reduction, int first, int end)
{
    Gpu *gpu = call->backend;
    const View *input = call->in[0];
    ReduceArgs args = {.type = element_type(input->dtype),
                       .reduction = reduction,
                       .output = device_data(call->out[0]),
                       .outer = shape_count(first, input->dims),
                       .length = shape_count(end - first, input->dims + first),
                       .inner = shape_count(input->rank - end, input->dims + end)};
    TRY(gpu_address(gpu, input, &args.input, call->err));
    *QUEUE_LAUNCH(gpu->queue, reduce) = args;
    return OK;
}

static Status run_softmax(const Call *call)
{
    int rank = call->in[0]->rank;
    bool one_axis = call->opset >= FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS;
    int axis = call_axis(call, one_axis ? -1 : 1);
    Reduction reduction = node_is(call->node, "Softmax") ? REDUCE_SOFTMAX : REDUCE_LOG_SOFTMAX;
    return launch_reduce(call, reduction, axis, one_axis ? axis + 1 : rank);
}

/* False unless the reduced axes are [first, end). */
static bool find_axes(const Call *call, int *first, int *end)
{
    int rank = call->in[0]->rank;
    size_t count = 0;
    const int64_t *axes = node_ints(call->node, "axes", &count);
    const View *listed = call_input(call, 1);
    if (listed) {
        axes = view_data(listed);
        count = (size_t)view_count(listed);
    }
    *first = count ? rank : 0;
    *end = count ? 0 : rank;
    for (size_t i = 0, seen = 0; i < count; i++) {
        int axis = (int)(axes[i] < 0 ? axes[i] + rank : axes[i]);
        if (rank == 0 || seen >> axis & 1)
            return false;
        seen |= 1U << axis;
        *first = axis < *first ? axis : *first;
        *end = axis >= *end ? axis + 1 : *end;
    }
    return count ? (size_t)(*end - *first) == count : !node_int(call->node, "noop_with_empty_axes", 0);
}

static bool accepts_reduce(const Call *call)
{
    int first, end;
    return is_gpu_float(call->in[0]->dtype) && view_count(call->in[0]) > 0 && find_axes(call, &first, &end);
}

static Status run_reduce(const Call *call)
{
    static const char *const op_types[] = {
        [REDUCE_SUM] = "ReduceSum",     [REDUCE_MEAN] = "ReduceMean", [REDUCE_SUM_OF_SQUARES] = "ReduceSumSquare",
        [REDUCE_L1] = "ReduceL1",       [REDUCE_L2] = "ReduceL2",     [REDUCE_MAXIMUM] = "ReduceMax",
        [REDUCE_MINIMUM] = "ReduceMin",
    };
    size_t reduction = 0;
    while (reduction + 1 < COUNT_OF(op_types) && !node_is(call->node, op_types[reduction]))
        reduction++;
    int first, end;
    find_axes(call, &first, &end);
    return launch_reduce(call, (Reduction)reduction, first, end);
}

#define REDUCTION(op_type)                                                                                             \
    {                                                                                                                  \
        DOMAIN_ONNX, op_type,                                                                                          \
        {                                                                                                              \
            "reduce", .accepts = accepts_reduce, .run = run_reduce                                                     \
        }                                                                                                              \
    }

const KernelEntry reduce_kernels[] = {
    {DOMAIN_ONNX, "Softmax", {"reduce", .accepts = has_one_float_type, .run = run_softmax}},
    {DOMAIN_ONNX, "LogSoftmax", {"reduce", .accepts = has_one_float_type, .run = run_softmax}},
    REDUCTION("ReduceSum"),
    REDUCTION("ReduceMean"),
    REDUCTION("ReduceSumSquare"),
    REDUCTION("ReduceL1"),
    REDUCTION("ReduceL2"),
    REDUCTION("ReduceMax"),
    REDUCTION("ReduceMin"),
    {0},
};
