/* The norms that the norm kernel does not take: reductions find their statistics, and a map applies them. */

#include "ops/microsoft/defaults.h"
#include "ops/window.h"
#include "runtime/gpu_launches/lower.h"

enum { INPUT, SCALE, SHIFT, MEAN, VARIANCE };
enum { MEAN_OUTPUT = 1, FACTOR_OUTPUT };

/* All are broadcast to the output. The mean and the shift may be NULL. */
typedef struct {
    const View *input, *scale, *shift, *mean, *variance;
} Operands;

/* Leaves the inverse deviations in `factors`. */
static Status standardise(const Call *call, Operands operands, const View *output, View *factors)
{
    enum { FACTORS = VARIANCE };
    Gpu *gpu = call->backend;
    const MapSteps invert = {
        3,
        {{MAP_OFFSET, {0, SOURCE_NONE, SOURCE_NONE}, node_float(call->node, "epsilon", PLAIN_NORM_EPSILON)},
         {MAP_SQUARE_ROOT, {SOURCE_PREVIOUS, SOURCE_NONE, SOURCE_NONE}},
         {MAP_RECIPROCAL, {SOURCE_PREVIOUS, SOURCE_NONE, SOURCE_NONE}}}};
    TRY(gpu_temporary(gpu, DTYPE_FLOAT32, operands.variance->rank, operands.variance->dims, factors, call->err));
    TRY(gpu_map(gpu, &invert, VIEWS(operands.variance), factors, call->err));
    const MapSteps apply = {
        operands.shift ? 4 : 3,
        {{operands.mean ? MAP_SUBTRACT : MAP_IDENTITY, {INPUT, operands.mean ? MEAN : SOURCE_NONE, SOURCE_NONE}},
         {MAP_MULTIPLY, {SOURCE_PREVIOUS, FACTORS, SOURCE_NONE}},
         {MAP_MULTIPLY, {SOURCE_PREVIOUS, SCALE, SOURCE_NONE}},
         {MAP_ADD, {SOURCE_PREVIOUS, SHIFT, SOURCE_NONE}}}};
    return gpu_map(gpu, &apply, VIEWS(operands.input, operands.scale, operands.shift, operands.mean, factors), output,
                   call->err);
}

/* In float32, with size 1 along those axes. */
static Status measure(const Call *call, Reduction reduction, const View *input, unsigned axes, View *result)
{
    int64_t dims[MAX_RANK];
    for (int axis = 0; axis < input->rank; axis++)
        dims[axis] = axes >> axis & 1 ? 1 : input->dims[axis];
    TRY(gpu_temporary(call->backend, DTYPE_FLOAT32, input->rank, dims, result, call->err));
    return gpu_reduce(call->backend, reduction, input, axes, result, call->err);
}

static Status normalise_from(const Call *call, int first_axis, bool centred, Operands operands, const View *output)
{
    unsigned axes = (1U << output->rank) - (1U << first_axis);
    View mean, variance, factors;
    if (centred)
        TRY(measure(call, (Reduction){COMBINE_SUM, .averages = true}, operands.input, axes, &mean));
    operands.mean = centred ? &mean : NULL;
    operands.variance = &variance;
    TRY(measure(call, (Reduction){COMBINE_SUM, MAP_MULTIPLY, .averages = true, operands.mean}, operands.input, axes,
                &variance));
    TRY(standardise(call, operands, output, &factors));
    /* Without a mean, the factors are the only statistic. */
    if (centred && call_output(call, MEAN_OUTPUT))
        TRY(gpu_apply(call->backend, MAP_IDENTITY, VIEWS(&mean), call->out[MEAN_OUTPUT], call->err));
    const View *wanted = call_output(call, centred ? FACTOR_OUTPUT : MEAN_OUTPUT);
    return wanted ? gpu_apply(call->backend, MAP_IDENTITY, VIEWS(&factors), wanted, call->err) : OK;
}

/* A scale or shift may be one vector for all the normalised axes. */
static const View *unflattened(const Call *call, int index)
{
    const View *factor = call_input(call, index), *input = call->in[INPUT];
    int first = call_axis(call, -1);
    if (!factor || factor->rank != 1 || factor->dims[0] != lines_of(input, first, input->rank).length)
        return factor;
    View *shaped = NEW(call->scratch, View);
    view_reshape(factor, input->rank - first, input->dims + first, shaped);
    return shaped;
}

Status run_norm_in_passes(const Call *call)
{
    Operands operands = {call->in[INPUT], unflattened(call, SCALE), unflattened(call, SHIFT)};
    return normalise_from(call, call_axis(call, -1), !node_has_trait(call->node, OP_KEEPS_MEAN), operands,
                          call->out[0]);
}

/* It has an element for each channel, for each group, or for all. */
static View by_groups(const View *factor, int64_t groups)
{
    int64_t count = view_count(factor), rows = count > 1 ? groups : 1;
    View shaped;
    view_reshape(factor, 3, (int64_t[]){rows, count / rows, 1}, &shaped);
    return shaped;
}

static Status run_group_norm(const Call *call)
{
    enum { RANK = 4 };
    View input = *call->in[INPUT], output;
    int64_t channels = input.dims[CHANNEL_AXIS],
            groups = node_is(call->node, "GroupNormalization") ? node_int(call->node, "num_groups", 1) : channels;
    const int64_t dims[RANK] = {input.dims[BATCH_AXIS], groups, channels / groups,
                                lines_of(&input, 0, FIRST_SPATIAL_AXIS).inner};
    view_reshape(&input, RANK, dims, &input);
    view_reshape(call->out[0], RANK, dims, &output);
    View scale = by_groups(call->in[SCALE], groups), shift = by_groups(call->in[SHIFT], groups);
    return normalise_from(call, FIRST_SPATIAL_AXIS, true, (Operands){&input, &scale, &shift}, &output);
}

static Status run_batch_norm(const Call *call)
{
    const View *input = call->in[INPUT];
    int rank = input->rank > CHANNEL_AXIS ? input->rank - CHANNEL_AXIS : 1;
    int64_t dims[MAX_RANK];
    for (int axis = 0; axis < rank; axis++)
        dims[axis] = axis ? 1 : view_count(call->in[SCALE]);
    View vectors[VARIANCE + 1];
    for (int i = SCALE; i <= VARIANCE; i++)
        view_reshape(call->in[i], rank, dims, &vectors[i]);
    Operands operands = {input, &vectors[SCALE], &vectors[SHIFT], &vectors[MEAN], &vectors[VARIANCE]};
    return standardise(call, operands, call->out[0], &(View){0});
}

static Status run_lp_norm(const Call *call)
{
    bool euclidean = node_int(call->node, "p", 2) == 2;
    Reduction length = {COMBINE_SUM, euclidean ? MAP_MULTIPLY : MAP_ABSOLUTE,
                        euclidean ? MAP_SQUARE_ROOT : MAP_IDENTITY};
    View lengths;
    TRY(measure(call, length, call->in[INPUT], 1U << call_axis(call, -1), &lengths));
    /* A length of 0 gives itself. */
    const MapSteps divide = {2, {{MAP_DIVIDE, {0, 1, SOURCE_NONE}}, {MAP_WHERE, {1, SOURCE_PREVIOUS, 1}}}};
    return gpu_map(call->backend, &divide, VIEWS(call->in[INPUT], &lengths), call->out[0], call->err);
}

const KernelEntry statistic_kernels[] = {
    {DOMAIN_ONNX, "InstanceNormalization", {"norm", .accepts = has_only_floats, .run = run_group_norm}},
    {DOMAIN_ONNX, "GroupNormalization", {"norm", .accepts = has_only_floats, .run = run_group_norm}},
    {DOMAIN_ONNX, "BatchNormalization", {"norm", INPUT_BIT(INPUT), .accepts = has_only_floats, .run = run_batch_norm}},
    {DOMAIN_ONNX, "LpNormalization", {"norm", .accepts = has_only_floats, .run = run_lp_norm}},
    {0},
};
