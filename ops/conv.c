/* Convolutions. ConvTranspose visits the same pairs of places as Conv, and carries values the other way. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/walk.h"
#include "ops/window.h"

enum { CONV_WEIGHTS = 1, CONV_BIAS };

static bool has_fixed_kernel(const Infer *infer, const Type *filters)
{
    bool is_fixed = true;
    for (int axis = FIRST_SPATIAL_AXIS; axis < filters->rank; axis++)
        is_fixed &= dim_is_constant(filters->dims[axis]);
    return is_fixed || infer_list(infer, NO_INPUT, "kernel_shape").count > 0;
}

Status infer_convolution(Infer *infer, int weights, int bias)
{
    const Type *input = infer->in[0], *filters = infer->in[weights];
    Window window;
    TRY(require_rank(infer, weights, input->rank, input->rank));
    TRY(require_rank(infer, bias, 1, 1));
    if (input->rank > FIRST_SPATIAL_AXIS && !has_fixed_kernel(infer, filters))
        return infer_rank(infer, input->rank);
    TRY(read_window(infer, filters, &window));
    int64_t groups = node_int(infer->node, "group", 1);
    if (groups <= 0 || (dim_is_constant(filters->dims[0]) && filters->dims[0].constant % groups))
        return reject(infer, "cannot split the weights %s into %" PRId64 " groups", describe_shape(infer, filters),
                      groups);

    bool transposed = node_is(infer->node, "ConvTranspose");
    Dim channels[] = {filters->dims[0], dim_mul(filters->dims[1], dim_of(groups))};
    TRY(require_equal(infer, input->dims[CHANNEL_AXIS], channels[!transposed], "the channels of input and weights"));
    if (infer_input(infer, bias))
        TRY(require_equal(infer, infer->in[bias]->dims[0], channels[transposed], "the channels of bias and weights"));
    set_windowed_shape(infer, &window, channels[transposed]);
    return OK;
}

typedef struct {
    Window window;
    bool transposed;
    const int64_t *input_dims, *output_dims; /* spatial */
    int64_t channels;                        /* of one group of the input */
    int64_t channel_step;                    /* between two channels' weights */
    const double *input, *weights;           /* of the current group and filter */
    double *sums;
} Convolution;

/* The places that one tap connects: walker 0 is in the input, walker 1 in the output. */
static void walk_tap(const Convolution *conv, const int64_t *tap, Walk *walk)
{
    const Window *window = &conv->window;
    const int64_t *dims[] = {conv->input_dims, conv->output_dims};
    Layout layouts[] = {dense_layout(window->rank, dims[0]), dense_layout(window->rank, dims[1])};
    int strided = conv->transposed, dense = !strided;
    int64_t box[MAX_SPATIAL_RANK];
    for (int axis = 0; axis < window->rank; axis++) {
        int64_t start = tap[axis] * window->dilations[axis] - window->pad_before[axis], step = window->strides[axis];
        int64_t first, end;
        steps_inside(start, step, dims[dense][axis], dims[strided][axis], &first, &end);
        box[axis] = end - first;
        if (box[axis] > 0) {
            layouts[dense].offset += first * layouts[dense].strides[axis];
            layouts[strided].offset += (start + first * step) * layouts[strided].strides[axis];
        }
        if (box[axis] > 1)
            layouts[strided].strides[axis] *= step;
    }
    walk_start(walk, window->rank, box, COUNT_OF(layouts), layouts);
}

static void apply_filter(const Convolution *conv)
{
    int64_t tap[MAX_SPATIAL_RANK] = {0}, plane = shape_count(conv->window.rank, conv->input_dims);
    const double *weights = conv->weights;
    do {
        Walk walk;
        walk_tap(conv, tap, &walk);
        while (walk_next(&walk)) {
            double *sums = conv->sums + walk.at[1];
            for (int64_t channel = 0; channel < conv->channels; channel++) {
                const double *xs = conv->input + channel * plane + walk.at[0];
                double weight = weights[channel * conv->channel_step];
                for (int64_t i = 0; i < walk.length; i++)
                    sums[i * walk.step[1]] += weight * xs[i * walk.step[0]];
            }
        }
        weights++;
    } while (next_index(conv->window.rank, conv->window.kernel, tap));
}

Status convolve(Eval *eval, const Tensor *input, const Tensor *weights, const Tensor *bias, Tensor *out)
{
    Convolution conv = {.transposed = node_is(eval->node, "ConvTranspose"),
                        .input_dims = input->dims + FIRST_SPATIAL_AXIS,
                        .output_dims = out->dims + FIRST_SPATIAL_AXIS};
    Inspection inspection;
    Type filter_type = type_of_tensor(weights);
    Tensor wide_input, wide_weights;
    TRY(read_window(inspect_eval(&inspection, eval), &filter_type, &conv.window));
    TRY(eval_converted(eval, input, DTYPE_FLOAT64, &wide_input));
    TRY(eval_converted(eval, weights, DTYPE_FLOAT64, &wide_weights));
    Lanes planes = lanes_of(out, FIRST_SPATIAL_AXIS, out->rank);
    conv.sums = eval_scratch(eval, DTYPE_FLOAT64, planes.length);
    if (!conv.sums)
        return OUT_OF_MEMORY;

    int64_t groups = node_int(eval->node, "group", 1), filters = out->dims[CHANNEL_AXIS] / groups;
    int64_t taps = shape_count(conv.window.rank, conv.window.kernel);
    conv.channels = input->dims[CHANNEL_AXIS] / groups;
    conv.channel_step = conv.transposed ? filters * taps : taps;
    for (int64_t plane = 0; plane < planes.outer; plane++) {
        int64_t channel = plane % out->dims[CHANNEL_AXIS], group = channel / filters, filter = channel % filters;
        double first = bias ? tensor_double(bias, channel) : 0;
        copy_elements(sizeof first, &first, 0, conv.sums, 1, planes.length);
        conv.input =
            element_at(&wide_input, plane / filters * conv.channels * shape_count(conv.window.rank, conv.input_dims));
        conv.weights =
            element_at(&wide_weights,
                       (conv.transposed ? group * conv.channels * filters + filter : channel * conv.channels) * taps);
        if (conv.channels > 0)
            apply_filter(&conv);
        write_lane(out, planes, plane, DTYPE_FLOAT64, conv.sums);
    }
    return OK;
}

static Status conv_infer(Infer *infer)
{
    return infer_convolution(infer, CONV_WEIGHTS, CONV_BIAS);
}

static Status conv_eval(Eval *eval)
{
    return convolve(eval, eval->in[0], eval->in[CONV_WEIGHTS], eval_input(eval, CONV_BIAS), eval->out);
}

const OpDef conv_ops[] = {
    ONNX_OP("Conv", 1, {2, 3}, {1, 1}, {T_FLOAT, T_AS_0, T_AS_0}, {T_AS_0}, .infer = conv_infer, .eval = conv_eval,
            .depends = depends_on_window, .kind = KIND_CONVOLUTION, .purposes = {[1] = FOR_WEIGHT},
            .halves = HALVES_FLOAT16),
    ONNX_OP("ConvTranspose", 1, {2, 3}, {1, 1}, {T_FLOAT, T_AS_0, T_AS_0}, {T_AS_0}, .infer = conv_infer,
            .eval = conv_eval, .depends = depends_on_window, .kind = KIND_CONVOLUTION, .purposes = {[1] = FOR_WEIGHT},
            .halves = HALVES_FLOAT16),
    {0},
};
