/* Conv as a product: the filters are its left side, and panels of the input's patches are gathered as needed. */

#include "ops/walk.h"
#include "ops/window.h"
#include "runtime/cpu/floats.h"
#include "runtime/cpu/product.h"

enum { INPUT, FILTERS, BIAS };

typedef struct {
    Window window;
    const float *input;
    const int64_t *input_sizes, *output_sizes; /* of the spatial axes */
    int64_t channels;                          /* of one group */
    int64_t channel_stride, taps;
} Patches;

static void unflatten(int64_t flat, int rank, const int64_t *dims, int64_t *index)
{
    for (int axis = rank - 1; axis >= 0; axis--) {
        index[axis] = flat % dims[axis];
        flat /= dims[axis];
    }
}

/* Within one channel; -1 in the padding. */
static int64_t input_offset(const Patches *patches, const int64_t *position, const int64_t *tap)
{
    const Window *window = &patches->window;
    int64_t offset = 0;
    for (int axis = 0; axis < window->rank; axis++) {
        int64_t at =
            position[axis] * window->strides[axis] + tap[axis] * window->dilations[axis] - window->pad_before[axis];
        if (at < 0 || at >= patches->input_sizes[axis])
            return -1;
        offset = offset * patches->input_sizes[axis] + at;
    }
    return offset;
}

/* A panel's rows are the taps of one channel after another, so rows that lie `taps` apart share their offsets. */
static const float *read_patches(const void *source, const Simd *simd, PanelPlace place, float *buffer)
{
    const Patches *patches = source;
    const Window *window = &patches->window;
    for (int64_t first = 0; first < place.depth && first < patches->taps; first++) {
        int64_t tap[MAX_SPATIAL_RANK], position[MAX_SPATIAL_RANK], offsets[WIDEST_PANEL];
        unflatten(place.first_depth + first, window->rank, window->kernel, tap);
        unflatten(place.first_column, window->rank, patches->output_sizes, position);
        for (int j = 0; j < simd->panel_width; j++, next_index(window->rank, patches->output_sizes, position))
            offsets[j] = input_offset(patches, position, tap);
        int64_t channel = place.batch * patches->channels + (place.first_depth + first) / patches->taps;
        for (int64_t row = first; row < place.depth; row += patches->taps, channel++) {
            const float *plane = patches->input + channel * patches->channel_stride;
            for (int j = 0; j < simd->panel_width; j++)
                buffer[row * simd->panel_width + j] = offsets[j] < 0 ? 0 : plane[offsets[j]];
        }
    }
    return buffer;
}

static Status open_patches(const Call *call, Patches *patches)
{
    const View *input = call->in[INPUT], *filters = call->in[FILTERS];
    Inspection inspection;
    Eval eval = {call->node, call->opset, input_tensors(call), .arena = call->scratch, .err = call->err};
    const Infer *infer = inspect_eval(&inspection, &eval);
    TRY(read_window(infer, infer->in[FILTERS], &patches->window));
    patches->input_sizes = input->dims + FIRST_SPATIAL_AXIS;
    patches->output_sizes = call->out[0]->dims + FIRST_SPATIAL_AXIS;
    patches->channels = filters->dims[CHANNEL_AXIS];
    patches->channel_stride = shape_count(patches->window.rank, patches->input_sizes);
    patches->taps = shape_count(patches->window.rank, patches->window.kernel);
    patches->input = cpu_floats(call, input);
    return patches->input ? OK : OUT_OF_MEMORY;
}

static Status run_convolution(const Call *call)
{
    cpu_begin(call);
    const View *output = call->out[0];
    Patches patches;
    TRY(open_patches(call, &patches));
    int64_t groups = node_int(call->node, "group", 1), filters = output->dims[CHANNEL_AXIS];
    Product product = {
        .batch = output->dims[BATCH_AXIS] * groups,
        .rows = filters / groups,
        .columns = shape_count(patches.window.rank, patches.output_sizes),
        .depth = patches.channels * patches.taps,
        .right = {read_patches, &patches},
        .result = cpu_staging(call, output),
    };
    const float *bias;
    product.left = (Matrix){cpu_floats(call, call->in[FILTERS]), product.depth, 1};
    TRY(cpu_optional_floats(call, BIAS, &bias));
    if (!product.result || !product.left.data)
        return OUT_OF_MEMORY;
    int64_t *offsets = NEW_ARRAY(call->scratch, int64_t, (size_t)product.batch);
    for (int64_t i = 0; i < product.batch; i++)
        offsets[i] = i % groups * product.rows * product.depth;
    product.left_offsets = offsets;
    TRY(product_run(call, &product));
    for (int64_t plane = 0; bias && plane < product.batch * product.rows; plane++)
        for (int64_t i = 0; i < product.columns; i++)
            product.result[plane * product.columns + i] += bias[plane % filters];
    cpu_store(call, product.result, output);
    return OK;
}

const Kernel *find_convolution_kernel(const Node *node)
{
    static const Kernel kernel = {"convolution", ALL_INPUTS, .accepts = accepts_floats, .run = run_convolution};
    return node_is(node, "Conv") ? &kernel : NULL;
}
