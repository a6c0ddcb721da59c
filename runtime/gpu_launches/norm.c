/* Layer and RMS norms, with the residual and the bias before them. */

#include "ops/microsoft/defaults.h"
#include "runtime/gpu_launches/lower.h"

enum { MEAN_OUTPUT = 1, DEVIATION_OUTPUT, SUM_OUTPUT };

/* False unless its rows of that width are equally far apart, and their elements adjacent. */
static bool find_row_stride(const View *view, int64_t width, int64_t *stride)
{
    View rows;
    if (!view_reshape(view, 2, (int64_t[]){view_count(view) / width, width}, &rows) ||
        (width > 1 && rows.strides[1] != 1))
        return false;
    *stride = rows.dims[0] > 1 ? rows.strides[0] : width;
    return true;
}

Status gpu_norm(Gpu *gpu, const Norm *norm, Error *err)
{
    int64_t rows = view_count(norm->output) / norm->width, roomy = roomy_rows(rows, VIEWS(norm->output, norm->sum));
    NormArgs args = {.type = element_type(norm->output->dtype),
                     .width = (int32_t)norm->width,
                     .output = device_data(norm->output),
                     .epsilon = norm->epsilon,
                     .centred = norm->centred};
    for (int i = 0; i < NORM_MAX_TERMS; i++) {
        const View *term = norm->terms[i], *list = norm->term_rows[i];
        if (term)
            find_row_stride(term, norm->width, &args.terms[i].stride);
        TRY(gpu_address(gpu, term, &args.terms[i].data, err));
        TRY(gpu_address(gpu, list, (const void **)&args.terms[i].rows, err));
        if (list ? view_count(list) < roomy : !has_room(term, roomy, args.terms[i].stride, norm->width))
            roomy = rows;
    }
    args.rows = (int32_t)roomy;
    TRY(gpu_address(gpu, norm->bias, &args.bias, err));
    TRY(gpu_address(gpu, norm->scale, &args.scale, err));
    TRY(gpu_address(gpu, norm->shift, &args.shift, err));
    TRY(gpu_address(gpu, norm->sum, (const void **)&args.sum, err));
    *QUEUE_LAUNCH(gpu->queue, norm) = args;
    return OK;
}

static int64_t width_of(const Call *call)
{
    int axis = call_axis(call, -1);
    return shape_count(call->in[0]->rank - axis, call->in[0]->dims + axis);
}

static bool fits_kernel(const Call *call)
{
    for (int i = MEAN_OUTPUT; i <= DEVIATION_OUTPUT; i++)
        if (node_output(call->node, i) && call->node->outputs[i]->uses)
            return false;
    int64_t width = width_of(call);
    return has_only_floats(call) && width > 0 && width <= NORM_MAX_WIDTH &&
           view_count(call->in[0]) / width <= INT32_MAX / 2;
}

/* The scale and shift may vary along the normalised axes only. */
static bool takes_one_pass(const Call *call)
{
    int normalised = call->in[0]->rank - call_axis(call, -1);
    for (int i = 1; i < call->node->input_count; i++) {
        const View *factor = call->in[i];
        if (factor && factor->rank > normalised && shape_count(factor->rank - normalised, factor->dims) != 1)
            return false;
    }
    return fits_kernel(call);
}

static bool accepts_plain(const Call *call)
{
    return has_only_floats(call) && width_of(call) > 0;
}

/* A dense view of an input, of the output's type and of the shape of its axes from `first` on. */
static Status spread(const Call *call, int input, int first, const View **spread_view)
{
    const View *view = call_input(call, input), *output = call->out[0];
    *spread_view = view;
    int rank = output->rank - first;
    if (!view || (view->dtype == output->dtype && view_count(view) == shape_count(rank, output->dims + first)))
        return OK;
    View *copy = NEW(call->scratch, View), source = view_count(view) == shape_count(rank, output->dims + first)
                                                        ? *view
                                                        : view_expanded(view, rank, output->dims + first);
    *spread_view = copy;
    return gpu_clone(call->backend, &source, output->dtype, copy, call->err);
}

static Status run_plain(const Call *call)
{
    View input = *call->in[0];
    const View **in = arena_copy(call->scratch, call->in, call->node->input_count * sizeof *in);
    Call own = *call;
    own.in = in;
    in[0] = &input;
    call = &own;
    if (!takes_one_pass(call) || !find_row_stride(&input, width_of(call), &(int64_t){0}))
        TRY(gpu_dense(call->backend, &input, &input, call->err));
    if (!takes_one_pass(call))
        return run_norm_in_passes(call);
    int axis = call_axis(call, -1);
    Norm norm = {.width = width_of(call),
                 .output = call->out[0],
                 .epsilon = node_float(call->node, "epsilon", PLAIN_NORM_EPSILON),
                 .centred = node_is(call->node, "LayerNormalization")};
    TRY(spread(call, 0, 0, &norm.terms[0]));
    TRY(spread(call, 1, axis, &norm.scale));
    TRY(spread(call, 2, axis, &norm.shift));
    return gpu_norm(call->backend, &norm, call->err);
}

static Status run_skip(const Call *call)
{
    enum { SKIP = 1, SCALE, SHIFT, BIAS };
    bool centred = node_is_microsoft(call->node, "SkipLayerNormalization");
    Norm norm = {.width = width_of(call),
                 .bias = call_input(call, centred ? BIAS : SHIFT),
                 .scale = call->in[SCALE],
                 .shift = centred ? call_input(call, SHIFT) : NULL,
                 .output = call->out[0],
                 .sum = call_output(call, SUM_OUTPUT),
                 .epsilon = node_float(call->node, "epsilon", SKIP_NORM_EPSILON),
                 .centred = centred};
    TRY(spread(call, 0, 0, &norm.terms[0]));
    TRY(spread(call, SKIP, 0, &norm.terms[1]));
    return gpu_norm(call->backend, &norm, call->err);
}

const KernelEntry norm_kernels[] = {
    {DOMAIN_ONNX, "LayerNormalization", {"norm", INPUT_BIT(0), .accepts = accepts_plain, .run = run_plain}},
    {DOMAIN_ONNX, "RMSNormalization", {"norm", INPUT_BIT(0), .accepts = accepts_plain, .run = run_plain}},
    {DOMAIN_ONNX, "SimplifiedLayerNormalization", {"norm", INPUT_BIT(0), .accepts = accepts_plain, .run = run_plain}},
    {DOMAIN_MICROSOFT, "SkipLayerNormalization", {"norm", .accepts = fits_kernel, .run = run_skip}},
    {DOMAIN_MICROSOFT, "SkipSimplifiedLayerNormalization", {"norm", .accepts = fits_kernel, .run = run_skip}},
    {0},
};
