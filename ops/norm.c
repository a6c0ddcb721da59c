/* Normalisations: standardise, then scale and shift. */

#include "ops/families.h"
#include "ops/map.h"
#include "ops/window.h"

#include <math.h>

enum { SCALE = 1, BIAS, RUNNING_MEAN, RUNNING_VARIANCE };
enum { MEAN_OUTPUT = 1, INVERSE_DEVIATION_OUTPUT }; /* a norm that has no mean gives the latter in its place */

static double epsilon_of(const Node *node)
{
    const float usual = 1e-5F;
    return node_float(node, "epsilon", usual);
}

static void store_statistic(Eval *eval, int output, int64_t lane, double value)
{
    Tensor *tensor = eval_output(eval, output);
    if (tensor)
        store_double(tensor->dtype, tensor->data, lane, value);
}

/* Gives each run of `length` elements a mean square of 1, and first, if `centred`, a mean of 0. */
static Status standardise(Eval *eval, int64_t length, bool centred, Tensor *result)
{
    TRY(eval_staging(eval, eval->out, wide_dtype(eval->out->dtype), result));
    if (length == 0)
        return reject(eval, "there is nothing to normalise over");
    Lanes lanes = {tensor_count(result) / length, length, 1};
    double *xs = eval_scratch(eval, DTYPE_FLOAT64, length), epsilon = epsilon_of(eval->node);
    if (!xs)
        return OUT_OF_MEMORY;
    for (int64_t lane = 0; lane < lanes.outer; lane++) {
        read_lane(eval->in[0], lanes, lane, DTYPE_FLOAT64, xs);
        double sum = 0, squares = 0;
        for (int64_t i = 0; centred && i < length; i++)
            sum += xs[i];
        double mean = sum / (double)length;
        for (int64_t i = 0; i < length; i++)
            squares += (xs[i] - mean) * (xs[i] - mean);
        double inverse_deviation = 1 / sqrt(squares / (double)length + epsilon);
        for (int64_t i = 0; i < length; i++)
            xs[i] = (xs[i] - mean) * inverse_deviation;
        write_lane(result, lanes, lane, DTYPE_FLOAT64, xs);
        store_statistic(eval, MEAN_OUTPUT, lane, centred ? mean : inverse_deviation);
        store_statistic(eval, INVERSE_DEVIATION_OUTPUT, lane, inverse_deviation);
    }
    return OK;
}

/* Older releases of ONNX Runtime take one vector for all the normalised axes. */
static bool is_flattened(const Infer *infer, int index, int first)
{
    const Type *input = infer->in[0], *factor = infer_input(infer, index);
    return factor && factor->rank == 1 && !dim_is(factor->dims[0], 1) &&
           sizes_differ(factor->dims[0], input->dims[input->rank - 1]) &&
           !sizes_differ(factor->dims[0], dim_product(input->rank - first, input->dims + first));
}

static Status layer_norm_infer(Infer *infer)
{
    const Type *input = infer->in[0];
    int first;
    TRY(infer_axis(infer, -1, &first));
    for (int i = SCALE; i <= BIAS; i++) {
        if (is_flattened(infer, i, first))
            note_oddity(infer, "its scale or bias is one vector for several axes");
        else
            TRY(require_broadcast_to(infer, i, input->rank, input->dims));
    }
    for (int i = MEAN_OUTPUT; i < infer->node->output_count; i++) {
        TRY(infer_dtype(infer, "stash_type", DTYPE_FLOAT32, &infer->out[i].dtype));
        copy_shape(&infer->out[i], input);
        for (int axis = first; axis < input->rank; axis++)
            infer->out[i].dims[axis] = dim_of(1);
    }
    return infer_same_shape(infer);
}

static Status layer_norm_eval(Eval *eval)
{
    Tensor result;
    int64_t length = lanes_of(eval->out, eval_axis(eval, -1), eval->out->rank).length;
    TRY(standardise(eval, length, node_is(eval->node, "LayerNormalization"), &result));
    Tensor rows = {result.dtype, 2, {tensor_count(&result) / length, length}, result.data};
    for (int i = SCALE; i <= BIAS && eval_input(eval, i); i++) {
        Tensor *target = eval->in[i]->rank == 1 && eval->in[i]->dims[0] == length ? &rows : &result;
        map_tensors(i == SCALE ? &mul_loops : &add_loops, target, eval->in[i], target, 0, 0);
    }
    store_result(&result, eval->out);
    return OK;
}

/* All inputs but the first are vectors of this size. */
static Status channel_norm_infer(Infer *infer, Dim size)
{
    for (int i = SCALE; i < infer->node->input_count; i++) {
        TRY(require_rank(infer, i, 1, 1));
        TRY(require_equal(infer, infer->in[i]->dims[0], size, "the sizes of a parameter and of the channels"));
    }
    return infer_same_shape(infer);
}

/* The elements of `factor` split the channels evenly among them. */
static void apply_to_channels(const Loops *loops, const Tensor *factor, const Tensor *result)
{
    int64_t batch = result->dims[0], parts = tensor_count(factor);
    Tensor split = {result->dtype, 3, {batch, parts, tensor_count(result) / batch / parts}, result->data};
    map_tensors(loops, &split, &(Tensor){factor->dtype, 2, {parts, 1}, factor->data}, &split, 0, 0);
}

static Status instance_norm_infer(Infer *infer)
{
    TRY(require_rank(infer, 0, CHANNEL_AXIS + 1, MAX_RANK));
    return channel_norm_infer(infer, infer->in[0]->dims[CHANNEL_AXIS]);
}

static Status group_norm_infer(Infer *infer)
{
    enum { SCALE_PER_CHANNEL_OPSET = 21 };
    TRY(require_rank(infer, 0, CHANNEL_AXIS + 1, MAX_RANK));
    Dim channels = infer->in[0]->dims[CHANNEL_AXIS];
    int64_t groups = node_int(infer->node, "num_groups", 0);
    if (groups <= 0 || (dim_is_constant(channels) && channels.constant % groups))
        return reject(infer, "cannot split the channels of %s into %" PRId64 " groups",
                      describe_shape(infer, infer->in[0]), groups);
    const Dim size = infer->opset < SCALE_PER_CHANNEL_OPSET ? dim_of(groups) : channels;
    for (int i = SCALE; i <= BIAS; i++) /* its definition flattens and broadcasts them */
        if (sizes_differ(type_count(infer->in[i]), dim_of(1)))
            TRY(require_equal(infer, type_count(infer->in[i]), size, "the sizes of a parameter and of the channels"));
    return infer_same_shape(infer);
}

static Status normalise_groups(Eval *eval, int64_t groups)
{
    Tensor result;
    TRY(standardise(eval, tensor_count(eval->out) / eval->out->dims[0] / groups, true, &result));
    apply_to_channels(&mul_loops, eval->in[SCALE], &result);
    apply_to_channels(&add_loops, eval->in[BIAS], &result);
    store_result(&result, eval->out);
    return OK;
}

static Status instance_norm_eval(Eval *eval)
{
    return normalise_groups(eval, eval->out->dims[CHANNEL_AXIS]);
}

static Status group_norm_eval(Eval *eval)
{
    return normalise_groups(eval, node_int(eval->node, "num_groups", 1));
}

static Status batch_norm_infer(Infer *infer)
{
    const bool trains = infer->node->output_count > 1 || node_int(infer->node, "training_mode", 0);
    if (trains || !node_int(infer->node, "spatial", 1)) {
        const char *lack =
            trains ? "training mode is not implemented" : "statistics for each position are not implemented";
        note_oddity(infer, lack);
        return infer->oddity ? infer_same_shape(infer) : unsupported(infer, "%s", lack);
    }
    TRY(require_rank(infer, 0, 1, MAX_RANK));
    return channel_norm_infer(infer, infer->in[0]->rank > CHANNEL_AXIS ? infer->in[0]->dims[CHANNEL_AXIS] : dim_of(1));
}

static Status batch_norm_eval(Eval *eval)
{
    const Tensor *input = eval->in[0];
    int64_t channels = eval->in[SCALE]->dims[0];
    Lanes rows = {input->dims[0] * channels, tensor_count(input) / input->dims[0] / channels, 1};
    double *xs = eval_scratch(eval, DTYPE_FLOAT64, rows.length);
    if (!xs)
        return OUT_OF_MEMORY;
    for (int64_t row = 0; row < rows.outer; row++) {
        int64_t channel = row % channels;
        double deviation = sqrt(tensor_double(eval->in[RUNNING_VARIANCE], channel) + epsilon_of(eval->node));
        double scale = tensor_double(eval->in[SCALE], channel) / deviation;
        double mean = tensor_double(eval->in[RUNNING_MEAN], channel), bias = tensor_double(eval->in[BIAS], channel);
        read_lane(input, rows, row, DTYPE_FLOAT64, xs);
        for (int64_t i = 0; i < rows.length; i++)
            xs[i] = (xs[i] - mean) * scale + bias;
        write_lane(eval->out, rows, row, DTYPE_FLOAT64, xs);
    }
    return OK;
}

static void group_norm_depends(const Link *link, Dependence *on)
{
    if (link->input == 0)
        follow_axis(on, 0, link->index[0]);
}

const OpDef norm_ops[] = {
    /* ONNX Runtime puts this one in the default domain, though ONNX does not define it. */
    ONNX_OP("SimplifiedLayerNormalization", 1, {2, 2}, {1, 2}, {T_FLOAT, T_FLOAT}, {T_AS_1}, .infer = layer_norm_infer,
            .eval = layer_norm_eval, .depends = depends_from_axis_on, .kind = KIND_NORM, .traits = OP_KEEPS_MEAN,
            .halves = HALVES_BOTH, .takes_any_rank = true),
    /* ONNX Runtime has taken LayerNormalization in the default domain since long before opset 17. */
    ONNX_OP("LayerNormalization", 1, {2, 3}, {1, 3}, {T_FLOAT, T_FLOAT, T_FLOAT}, {T_AS_0}, .infer = layer_norm_infer,
            .eval = layer_norm_eval, .depends = depends_from_axis_on, .kind = KIND_NORM, .halves = HALVES_BOTH,
            .takes_any_rank = true),
    ONNX_OP("RMSNormalization", 23, {2, 2}, {1, 1}, {T_FLOAT, T_FLOAT}, {T_AS_1}, .infer = layer_norm_infer,
            .eval = layer_norm_eval, .depends = depends_from_axis_on, .kind = KIND_NORM, .traits = OP_KEEPS_MEAN,
            .halves = HALVES_BOTH, .takes_any_rank = true),
    ONNX_OP("InstanceNormalization", 6, {3, 3}, {1, 1}, {T_FLOAT, T_AS_0, T_AS_0}, {T_AS_0},
            .infer = instance_norm_infer, .eval = instance_norm_eval, .depends = depends_within_channel,
            .kind = KIND_NORM, .halves = HALVES_FLOAT16),
    ONNX_OP("GroupNormalization", 18, {3, 3}, {1, 1}, {T_FLOAT, T_AS_0, T_AS_0}, {T_AS_0}, .infer = group_norm_infer,
            .eval = group_norm_eval, .depends = group_norm_depends, .kind = KIND_NORM),
    ONNX_OP("BatchNormalization", 7, {5, 5}, {1, 5}, {T_FLOAT, T_FLOAT, T_FLOAT, T_FLOAT, T_FLOAT}, {T_AS_0},
            .infer = batch_norm_infer, .eval = batch_norm_eval, .depends = depends_on_same_element, .kind = KIND_NORM,
            .halves = HALVES_FLOAT16),
    {0},
};
