/* The Fourier transforms of speech front ends, as plain sums: their frames are a few hundred samples long. */

#include "ops/eval.h"
#include "ops/families.h"

#include <complex.h>
#include <math.h>

enum { COMPLEX_PARTS = 2 };
enum { DFT_LENGTH = 1, DFT_AXIS };
enum { STFT_STEP = 1, STFT_WINDOW, STFT_LENGTH };
enum { SIGNAL_BATCH, SIGNAL_TIME, SIGNAL_PARTS, SIGNAL_RANK };

typedef struct {
    int64_t length;
    double complex *turns; /* the roots of unity */
    double complex *samples;
} Transform;

static Status open_transform(Eval *eval, int64_t length, bool inverse, Transform *transform)
{
    *transform =
        (Transform){length, eval_scratch(eval, DTYPE_COMPLEX128, length), eval_scratch(eval, DTYPE_COMPLEX128, length)};
    if (!transform->turns || !transform->samples)
        return OUT_OF_MEMORY;
    for (int64_t i = 0; i < length; i++)
        transform->turns[i] = cexp((inverse ? 2 : -2) * M_PI * I * (double)i / (double)length);
    return OK;
}

static double complex frequency_bin(const Transform *transform, int64_t bin)
{
    double complex sum = 0;
    for (int64_t i = 0, turn = 0; i < transform->length; i++, turn = (turn + bin) % transform->length)
        sum += transform->samples[i] * transform->turns[turn];
    return sum;
}

/* The last axis holds a number's real part, and then perhaps its imaginary part. */
static double complex load_complex(const Tensor *tensor, int64_t index)
{
    if (tensor->dims[tensor->rank - 1] == 1)
        return tensor_double(tensor, index);
    return tensor_double(tensor, COMPLEX_PARTS * index) + I * tensor_double(tensor, COMPLEX_PARTS * index + 1);
}

static void store_complex(Tensor *tensor, int64_t index, double complex value)
{
    int64_t parts = tensor->dims[tensor->rank - 1];
    write_elements(tensor, index * parts, 1, parts, DTYPE_FLOAT64, (double[]){creal(value), cimag(value)});
}

static Status check_parts(const Infer *infer)
{
    const Type *signal = infer->in[0];
    Dim parts = signal->dims[signal->rank - 1];
    if (sizes_differ(parts, dim_of(1)) && sizes_differ(parts, dim_of(COMPLEX_PARTS)))
        return reject(infer, "the last axis of %s must have size 1 or 2", describe_shape(infer, signal));
    return OK;
}

/* Leaves `size` alone if the input is left out. */
static Status read_positive(const Infer *infer, int input, const char *what, Dim *size)
{
    List list = infer_list(infer, input, NULL);
    TRY(require_scalar(infer, input));
    if (list.given)
        TRY(list_size(infer, &list, 0, size));
    if (!size_is_unknown(*size) && dim_at_least(dim_of(0), *size))
        return reject(infer, "%s must be positive", what);
    return OK;
}

static Dim unique_bins(Dim length)
{
    return size_is_unknown(length) ? length : dim_add(dim_div(length, dim_of(2)), dim_of(1));
}

typedef struct {
    int axis;
    bool inverse, one_sided;
    Dim length;
} Dft;

static Status read_dft(const Infer *infer, Dft *dft)
{
    enum { AXIS_INPUT_OPSET = 20, LAST_SIGNAL_AXIS = -2 };
    const Type *input = infer->in[0];
    List axis = infer_list(infer, DFT_AXIS, NULL);
    int64_t given = node_int(infer->node, "axis", infer->opset < AXIS_INPUT_OPSET ? 1 : LAST_SIGNAL_AXIS);
    TRY(resolve_axis(infer, axis.given ? list_at(&axis, 0).constant : given, input->rank, &dft->axis));
    if (dft->axis == input->rank - 1)
        return reject(infer, "the last axis holds the parts of a number, and cannot be transformed");
    dft->inverse = node_int(infer->node, "inverse", 0);
    dft->one_sided = node_int(infer->node, "onesided", 0);
    dft->length = input->dims[dft->axis];
    if (dft->inverse && dft->one_sided)
        dft->length = dim_mul(dim_sub(dft->length, dim_of(1)), dim_of(2));
    return read_positive(infer, DFT_LENGTH, "the length", &dft->length);
}

static Status dft_infer(Infer *infer)
{
    List axis = infer_list(infer, DFT_AXIS, NULL);
    TRY(require_rank(infer, 0, 2, MAX_RANK));
    TRY(require_scalar(infer, DFT_AXIS));
    TRY(check_parts(infer));
    if (!list_is_constant(&axis))
        return infer_rank(infer, infer->in[0]->rank);
    Dft dft;
    TRY(read_dft(infer, &dft));
    TRY(infer_same_shape(infer));
    infer->out->dims[dft.axis] = dft.one_sided && !dft.inverse ? unique_bins(dft.length) : dft.length;
    infer->out->dims[infer->out->rank - 1] = dim_of(dft.one_sided && dft.inverse ? 1 : COMPLEX_PARTS);
    return OK;
}

static Lanes number_lanes(const Tensor *tensor, int axis)
{
    Lanes lanes = lanes_of(tensor, axis, axis + 1);
    lanes.inner /= tensor->dims[tensor->rank - 1];
    return lanes;
}

static Status dft_eval(Eval *eval)
{
    Inspection inspection;
    Dft dft;
    Transform transform;
    TRY(read_dft(inspect_eval(&inspection, eval), &dft));
    int64_t length = dft.length.constant;
    TRY(open_transform(eval, length, dft.inverse, &transform));
    Lanes from = number_lanes(eval->in[0], dft.axis), to = number_lanes(eval->out, dft.axis);
    for (int64_t lane = 0; lane < lane_count(to); lane++) {
        for (int64_t i = 0; i < length; i++) {
            bool mirrored = dft.inverse && dft.one_sided && i > length / 2;
            int64_t at = mirrored ? length - i : i;
            double complex sample =
                at < from.length ? load_complex(eval->in[0], lane_start(from, lane) + at * from.inner) : 0;
            transform.samples[i] = mirrored ? conj(sample) : sample;
        }
        for (int64_t bin = 0; bin < to.length; bin++)
            store_complex(eval->out, lane_start(to, lane) + bin * to.inner,
                          frequency_bin(&transform, bin) / (dft.inverse ? (double)length : 1));
    }
    return OK;
}

static Status read_frames(const Infer *infer, Dim *step, Dim *length)
{
    const Type *window = infer_input(infer, STFT_WINDOW);
    *step = UNKNOWN_SIZE;
    *length = window ? window->dims[0] : infer->in[0]->dims[SIGNAL_TIME];
    TRY(read_positive(infer, STFT_STEP, "the frame step", step));
    TRY(read_positive(infer, STFT_LENGTH, "the frame length", length));
    return window ? require_equal(infer, *length, window->dims[0], "the lengths of frame and window") : OK;
}

static Status stft_infer(Infer *infer)
{
    const Type *signal = infer->in[0];
    Dim step, length, frames = UNKNOWN_SIZE;
    TRY(require_rank(infer, 0, SIGNAL_PARTS, SIGNAL_RANK)); /* a real signal may go without its last axis */
    TRY(require_rank(infer, STFT_WINDOW, 1, MAX_RANK));
    if (signal->rank == SIGNAL_RANK)
        TRY(check_parts(infer));
    const Type *window = infer_input(infer, STFT_WINDOW);
    if (window && window->rank > 1)
        TRY(require_equal(infer, type_count(window), window->dims[0], "the window's length and its elements"));
    TRY(read_frames(infer, &step, &length));
    if (!size_is_unknown(step) && !size_is_unknown(length))
        frames = dim_add(dim_div(dim_sub(signal->dims[SIGNAL_TIME], length), step), dim_of(1));
    Dim dims[] = {signal->dims[SIGNAL_BATCH], frames,
                  node_int(infer->node, "onesided", 1) ? unique_bins(length) : length, dim_of(COMPLEX_PARTS)};
    set_shape(infer->out, COUNT_OF(dims), dims);
    return OK;
}

static Status stft_eval(Eval *eval)
{
    const Tensor *window = eval_input(eval, STFT_WINDOW);
    Tensor signal = *eval->in[0];
    if (signal.rank < SIGNAL_RANK)
        signal.dims[signal.rank++] = 1;
    Inspection inspection;
    Dim step, length;
    Transform transform;
    TRY(read_frames(inspect_eval(&inspection, eval), &step, &length));
    TRY(open_transform(eval, length.constant, false, &transform));
    int64_t frames = eval->out->dims[1], bins = eval->out->dims[2];
    for (int64_t frame = 0; frame < signal.dims[SIGNAL_BATCH] * frames; frame++) {
        int64_t first = frame / frames * signal.dims[SIGNAL_TIME] + frame % frames * step.constant;
        for (int64_t i = 0; i < transform.length; i++)
            transform.samples[i] = load_complex(&signal, first + i) * (window ? tensor_double(window, i) : 1);
        for (int64_t bin = 0; bin < bins; bin++)
            store_complex(eval->out, frame * bins + bin, frequency_bin(&transform, bin));
    }
    return OK;
}

const OpDef fourier_ops[] = {
    ONNX_OP("DFT", 17, {1, 3}, {1, 1}, {T_FLOAT, T_INDEX, T_INDEX}, {T_AS_0},
            .shape_inputs = INPUT(DFT_LENGTH) | INPUT(DFT_AXIS), .infer = dft_infer, .eval = dft_eval),
    ONNX_OP("STFT", 17, {2, 4}, {1, 1}, {T_FLOAT, T_INDEX, T_AS_0, T_INDEX}, {T_AS_0},
            .shape_inputs = INPUT(STFT_STEP) | INPUT(STFT_LENGTH), .infer = stft_infer, .eval = stft_eval),
    {0},
};
