/* Between floats and scaled integers, those of 4 and 2 bits included. */

#include "ops/quantize.h"

#include "ops/families.h"

#include <limits.h>
#include <math.h>

enum { SCALE = 1, ZERO_POINT, WIDEST_QUANTIZED = 32 };

static bool is_packed_integer(DType dtype)
{
    return dtype == DTYPE_INT4 || dtype == DTYPE_UINT4 || dtype == DTYPE_INT2 || dtype == DTYPE_UINT2;
}

static int64_t lowest_of(DType dtype)
{
    return dtype_is_signed(dtype) ? -(INT64_C(1) << (dtype_bits(dtype) - 1)) : 0;
}

int64_t quantize_number(double scaled, int64_t zero_point, DType dtype)
{
    int64_t lowest = lowest_of(dtype), highest = lowest + (INT64_C(1) << dtype_bits(dtype)) - 1;
    return (int64_t)fmin(fmax(nearbyint(scaled) + (double)zero_point, (double)lowest), (double)highest);
}

/* Narrow elements fill each byte from its lowest bits up. */
static int64_t load_quantized(const Tensor *tensor, int64_t index)
{
    if (!is_packed_integer(tensor->dtype))
        return load_integer(tensor->dtype, tensor->data, index);
    int bits = dtype_bits(tensor->dtype);
    int64_t bit = index * bits, lowest = lowest_of(tensor->dtype);
    int64_t raw = ((const uint8_t *)tensor->data)[bit / CHAR_BIT] >> bit % CHAR_BIT;
    return ((raw - lowest) & ((1 << bits) - 1)) + lowest;
}

/* The tensor starts out zeroed. */
static void store_quantized(Tensor *tensor, int64_t index, int64_t value)
{
    if (!is_packed_integer(tensor->dtype)) {
        store_integer(tensor->dtype, tensor->data, index, value);
        return;
    }
    int bits = dtype_bits(tensor->dtype);
    int64_t bit = index * bits;
    ((uint8_t *)tensor->data)[bit / CHAR_BIT] |= (uint8_t)((value & ((1 << bits) - 1)) << bit % CHAR_BIT);
}

static Status check_parameters(Infer *infer, DType quantized)
{
    const Type *input = infer->in[0], *scale = infer->in[SCALE], *zero_point = infer_input(infer, ZERO_POINT);
    bool implemented =
        is_packed_integer(quantized) || (dtype_is_integer(quantized) && dtype_bits(quantized) <= WIDEST_QUANTIZED);
    if (is_to_run(infer) && !implemented && (quantized != DTYPE_UNKNOWN || !infer->pool))
        return unsupported(infer, "quantising to %s is not implemented", dtype_name(quantized));
    if (zero_point && zero_point->dtype != quantized && zero_point->dtype != DTYPE_UNKNOWN &&
        quantized != DTYPE_UNKNOWN)
        return reject(infer, "the zero point is %s, but must be %s", dtype_name(zero_point->dtype),
                      dtype_name(quantized));
    TRY(infer_same_shape(infer));
    if (input->rank == RANK_UNKNOWN || scale->rank == RANK_UNKNOWN)
        return OK;
    if (zero_point && zero_point->rank != RANK_UNKNOWN && sizes_differ(type_count(zero_point), type_count(scale)))
        return reject(infer, "the scale and the zero point differ in size");
    if (!sizes_differ(type_count(scale), dim_of(1)))
        return OK;

    int blocked;
    int64_t block = node_int(infer->node, "block_size", 0);
    TRY(infer_axis(infer, 1, &blocked));
    TRY(require_rank(infer, SCALE, block > 0 ? input->rank : 1, block > 0 ? input->rank : 1));
    if (block <= 0)
        return require_equal(infer, scale->dims[0], input->dims[blocked], "the sizes of the scale and of the axis");
    for (int axis = 0; axis < input->rank; axis++) {
        Dim wanted = axis == blocked ? count_steps(input->dims[axis], dim_of(block)) : input->dims[axis];
        TRY(require_equal(infer, scale->dims[axis], wanted, "the sizes of the scale and of the blocks"));
    }
    return OK;
}

/* Which scale belongs to which element. */
typedef struct {
    Lanes lanes;
    int64_t block, blocks; /* along the axis; `block` is 0 if a scale serves a whole slice */
} Granularity;

static Granularity granularity_of(const Eval *eval)
{
    const Tensor *input = eval->in[0], *scale = eval->in[SCALE];
    if (tensor_count(scale) == 1)
        return (Granularity){{1, 1, tensor_count(input)}};
    int axis = eval_axis(eval, 1);
    int64_t block = node_int(eval->node, "block_size", 0);
    return (Granularity){lanes_of(input, axis, axis + 1), block > 0 ? block : 0, block > 0 ? scale->dims[axis] : 0};
}

typedef void Conversion(Eval *eval, int64_t index, double scale, int64_t zero_point);

static inline void convert_each(Eval *eval, Conversion *convert)
{
    const Tensor *zero_points = eval_input(eval, ZERO_POINT);
    Granularity grain = granularity_of(eval);
    int64_t index = 0, loaded = -1, zero_point = 0;
    double scale = 1;
    for (int64_t row = 0; row < grain.lanes.outer * grain.lanes.length; row++) {
        int64_t outer = row / grain.lanes.length, along = row % grain.lanes.length;
        int64_t first = grain.block ? (outer * grain.blocks + along / grain.block) * grain.lanes.inner : along;
        for (int64_t inner = 0; inner < grain.lanes.inner; inner++, index++) {
            int64_t parameter = grain.block ? first + inner : first;
            if (parameter != loaded) {
                scale = tensor_double(eval->in[SCALE], parameter);
                zero_point = zero_points ? load_quantized(zero_points, parameter) : 0;
                loaded = parameter;
            }
            convert(eval, index, scale, zero_point);
        }
    }
}

static Status quantize_infer(Infer *infer)
{
    const Type *zero_point = infer_input(infer, ZERO_POINT);
    int64_t named = node_int(infer->node, "output_dtype", 0), precision = node_int(infer->node, "precision", 0);
    if (named < 0 || named > INT32_MAX || precision < 0 || precision >= DTYPE_COUNT ||
        (precision && !dtype_is_float((DType)precision)))
        return reject(infer, "output_dtype or precision names no fitting element type");
    infer->out->dtype = named ? (DType)named : zero_point ? zero_point->dtype : DTYPE_UINT8;
    return check_parameters(infer, infer->out->dtype);
}

static void quantize_element(Eval *eval, int64_t index, double scale, int64_t zero_point)
{
    DType named = (DType)node_int(eval->node, "precision", 0), precision = named ? named : eval->in[SCALE]->dtype;
    double quotient = tensor_double(eval->in[0], index) / scale, rounded;
    if (dtype_is_float(precision)) {
        store_double(precision, &rounded, 0, quotient);
        quotient = load_double(precision, &rounded, 0);
    }
    store_quantized(eval->out, index, quantize_number(quotient, zero_point, eval->out->dtype));
}

static Status quantize_eval(Eval *eval)
{
    fill_tensor(eval->out, NULL);
    convert_each(eval, quantize_element);
    return OK;
}

static Status dequantize_infer(Infer *infer)
{
    TRY(infer_dtype(infer, "output_dtype", infer->in[SCALE]->dtype, &infer->out->dtype));
    return check_parameters(infer, infer->in[0]->dtype);
}

static void dequantize_element(Eval *eval, int64_t index, double scale, int64_t zero_point)
{
    store_double(eval->out->dtype, eval->out->data, index,
                 (double)(load_quantized(eval->in[0], index) - zero_point) * scale);
}

static Status dequantize_eval(Eval *eval)
{
    convert_each(eval, dequantize_element);
    return OK;
}

static Status dynamic_quantize_infer(Infer *infer)
{
    infer->out[SCALE].rank = infer->out[ZERO_POINT].rank = 0;
    return infer_same_shape(infer);
}

static uint8_t saturate_byte(float value)
{
    return value > UINT8_MAX ? UINT8_MAX : value > 0 ? (uint8_t)value : 0;
}

uint8_t dynamic_zero_point(float low, float high, float *scale)
{
    *scale = high == low ? 1 : (high - low) / UINT8_MAX;
    return saturate_byte(rintf(-low / *scale));
}

static Status dynamic_quantize_eval(Eval *eval)
{
    const float *xs = eval->in[0]->data;
    int64_t count = tensor_count(eval->in[0]);
    float low = 0, high = 0;
    for (int64_t i = 0; i < count; i++) {
        low = xs[i] < low ? xs[i] : low;
        high = xs[i] > high ? xs[i] : high;
    }
    float scale;
    uint8_t zero_point = dynamic_zero_point(low, high, &scale), *quantized = eval->out->data;
    for (int64_t i = 0; i < count; i++)
        quantized[i] = saturate_byte(rintf(xs[i] / scale) + (float)zero_point);
    *(float *)eval->out[SCALE].data = scale;
    *(uint8_t *)eval->out[ZERO_POINT].data = zero_point;
    return OK;
}

/* The scale and the zero point stand for the range, and so for no element. */
static void dynamic_quantize_depends(const Link *link, Dependence *on)
{
    if (link->output == 0)
        depends_elementwise(link, on);
    else if (link->infer->in[0]->rank > 0)
        follow_axis(on, 0, dim_of(-1));
}

const OpDef quantize_ops[] = {
    ONNX_OP("QuantizeLinear", 10, {2, 3}, {1, 1}, {T_NUMBER, T_NUMBER, T_PACKED}, .traits = OP_TAKES_UNRANKED,
            .infer = quantize_infer, .eval = quantize_eval, .depends = depends_on_same_element),
    ONNX_OP("DequantizeLinear", 10, {2, 3}, {1, 1}, {T_PACKED, T_FLOAT, T_PACKED}, .traits = OP_TAKES_UNRANKED,
            .infer = dequantize_infer, .eval = dequantize_eval, .depends = depends_on_same_element),
    ONNX_OP("DynamicQuantizeLinear", 11, {1, 1}, {3, 3}, {T_FLOAT32}, {T_UINT8, T_FLOAT32, T_UINT8},
            OP_TAKES_UNRANKED | OP_ROUNDS_BY_RANGE, .infer = dynamic_quantize_infer, .eval = dynamic_quantize_eval,
            .depends = dynamic_quantize_depends, .takes_any_rank = true),
    {0},
};
