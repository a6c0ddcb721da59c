#include "graph/dtype.h"

#include <float.h>
#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef enum { KIND_OTHER, KIND_FLOAT, KIND_INTEGER, KIND_BOOL } Kind;

typedef struct {
    const char *name;
    int bits;
    Kind kind;
    double max;
} Facts;

static const Facts facts_by_dtype[DTYPE_COUNT] = {
    [DTYPE_UNKNOWN] = {"unknown"},
    [DTYPE_FLOAT32] = {"float32", 32, KIND_FLOAT, FLT_MAX},
    [DTYPE_UINT8] = {"uint8", 8, KIND_INTEGER, UINT8_MAX},
    [DTYPE_INT8] = {"int8", 8, KIND_INTEGER, INT8_MAX},
    [DTYPE_UINT16] = {"uint16", 16, KIND_INTEGER, UINT16_MAX},
    [DTYPE_INT16] = {"int16", 16, KIND_INTEGER, INT16_MAX},
    [DTYPE_INT32] = {"int32", 32, KIND_INTEGER, INT32_MAX},
    [DTYPE_INT64] = {"int64", 64, KIND_INTEGER, (double)INT64_MAX},
    [DTYPE_STRING] = {"string"},
    [DTYPE_BOOL] = {"bool", 8, KIND_BOOL, 1},
    [DTYPE_FLOAT16] = {"float16", 16, KIND_FLOAT, 0x1.ffcp15},
    [DTYPE_FLOAT64] = {"float64", 64, KIND_FLOAT, DBL_MAX},
    [DTYPE_UINT32] = {"uint32", 32, KIND_INTEGER, UINT32_MAX},
    [DTYPE_UINT64] = {"uint64", 64, KIND_INTEGER, (double)UINT64_MAX},
    [DTYPE_COMPLEX64] = {"complex64", 64},
    [DTYPE_COMPLEX128] = {"complex128", 128},
    [DTYPE_BFLOAT16] = {"bfloat16", 16, KIND_FLOAT, 0x1.fep127},
    [DTYPE_FLOAT8E4M3FN] = {"float8e4m3fn", 8},
    [DTYPE_FLOAT8E4M3FNUZ] = {"float8e4m3fnuz", 8},
    [DTYPE_FLOAT8E5M2] = {"float8e5m2", 8},
    [DTYPE_FLOAT8E5M2FNUZ] = {"float8e5m2fnuz", 8},
    [DTYPE_UINT4] = {"uint4", 4},
    [DTYPE_INT4] = {"int4", 4},
    [DTYPE_FLOAT4E2M1] = {"float4e2m1", 4},
    [DTYPE_FLOAT8E8M0] = {"float8e8m0", 8},
    [DTYPE_UINT2] = {"uint2", 2},
    [DTYPE_INT2] = {"int2", 2},
};

static const Facts *facts(DType dtype)
{
    return &facts_by_dtype[(unsigned)dtype < DTYPE_COUNT ? dtype : DTYPE_UNKNOWN];
}

const char *dtype_name(DType dtype)
{
    return facts(dtype)->name;
}

int dtype_bits(DType dtype)
{
    return facts(dtype)->bits;
}

size_t dtype_size(DType dtype)
{
    return (size_t)facts(dtype)->bits / 8;
}

bool dtype_is_float(DType dtype)
{
    return facts(dtype)->kind == KIND_FLOAT;
}

bool dtype_is_integer(DType dtype)
{
    return facts(dtype)->kind == KIND_INTEGER;
}

bool dtype_is_number(DType dtype)
{
    return facts(dtype)->kind != KIND_OTHER;
}

double dtype_max(DType dtype)
{
    return facts(dtype)->max;
}

typedef union {
    uint8_t u8;
    int8_t i8;
    uint16_t u16;
    int16_t i16;
    uint32_t u32;
    int32_t i32;
    uint64_t u64;
    int64_t i64;
    float f32;
    double f64;
} Scalar;

enum { HALF_SIGN = 0x8000, HALF_INFINITY = 0x7c00, HALF_NAN = 0x7e00, DROPPED_BITS = 13, BFLOAT_QUIET_BIT = 0x40 };

float half_to_float(uint16_t half)
{
    uint32_t magnitude = half & (HALF_SIGN - 1);
    /* The product moves the exponent from one bias to the other, subnormals included. */
    float value = (Scalar){.u32 = magnitude << DROPPED_BITS}.f32 * 0x1p112F;
    if (magnitude >= HALF_INFINITY)
        value = magnitude == HALF_INFINITY ? INFINITY : NAN;
    return half & HALF_SIGN ? -value : value;
}

static uint32_t shift_to_nearest_even(uint32_t bits, int shift)
{
    return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

uint16_t float_to_half(float value)
{
    const float first_overflow = 65520, smallest_normal = 0x1p-14F;
    uint16_t sign = signbit(value) ? HALF_SIGN : 0;
    float magnitude = fabsf(value);
    if (!(magnitude < first_overflow))
        return sign | (isnan(value) ? HALF_NAN : HALF_INFINITY);
    if (magnitude < smallest_normal)
        return sign | (uint16_t)lrintf(magnitude * 0x1p24F);
    return sign | (uint16_t)shift_to_nearest_even((Scalar){.f32 = magnitude * 0x1p-112F}.u32, DROPPED_BITS);
}

float bfloat_to_float(uint16_t bfloat)
{
    return (Scalar){.u32 = (uint32_t)bfloat << 16}.f32;
}

uint16_t float_to_bfloat(float value)
{
    uint32_t bits = (Scalar){.f32 = value}.u32;
    return (uint16_t)(isnan(value) ? bits >> 16 | BFLOAT_QUIET_BIT : shift_to_nearest_even(bits, 16));
}

static Scalar load_scalar(DType dtype, const void *data, int64_t index)
{
    Scalar scalar = {.u64 = 0};
    size_t size = dtype_is_number(dtype) ? dtype_size(dtype) : 0;
    memcpy(&scalar, (const char *)data + (size_t)index * size, size);
    return scalar;
}

static void store_scalar(DType dtype, void *data, int64_t index, Scalar scalar)
{
    size_t size = dtype_is_number(dtype) ? dtype_size(dtype) : 0;
    memcpy((char *)data + (size_t)index * size, &scalar, size);
}

static int64_t saturate(double value)
{
    if (isnan(value))
        return 0;
    return value >= 0x1p63 ? INT64_MAX : value <= -0x1p63 ? INT64_MIN : (int64_t)value;
}

double load_double(DType dtype, const void *data, int64_t index)
{
    Scalar scalar = load_scalar(dtype, data, index);
    switch (dtype) {
    case DTYPE_FLOAT32:
        return scalar.f32;
    case DTYPE_FLOAT64:
        return scalar.f64;
    case DTYPE_FLOAT16:
        return half_to_float(scalar.u16);
    case DTYPE_BFLOAT16:
        return bfloat_to_float(scalar.u16);
    case DTYPE_UINT64:
        return (double)scalar.u64;
    default:
        return (double)load_integer(dtype, data, index);
    }
}

int64_t load_integer(DType dtype, const void *data, int64_t index)
{
    if (dtype_is_float(dtype))
        return saturate(load_double(dtype, data, index));
    Scalar scalar = load_scalar(dtype, data, index);
    switch (dtype) {
    case DTYPE_INT8:
        return scalar.i8;
    case DTYPE_INT16:
        return scalar.i16;
    case DTYPE_INT32:
        return scalar.i32;
    case DTYPE_BOOL:
        return scalar.u8 != 0;
    default:
        return scalar.i64;
    }
}

void store_double(DType dtype, void *data, int64_t index, double value)
{
    Scalar scalar;
    switch (dtype) {
    case DTYPE_FLOAT32:
        scalar.f32 = (float)value;
        break;
    case DTYPE_FLOAT64:
        scalar.f64 = value;
        break;
    case DTYPE_FLOAT16:
        scalar.u16 = float_to_half((float)value);
        break;
    case DTYPE_BFLOAT16:
        scalar.u16 = float_to_bfloat((float)value);
        break;
    case DTYPE_BOOL:
        scalar.u8 = value != 0;
        break;
    default:
        scalar.i64 = saturate(value);
    }
    store_scalar(dtype, data, index, scalar);
}

void store_integer(DType dtype, void *data, int64_t index, int64_t value)
{
    if (dtype_is_integer(dtype))
        store_scalar(dtype, data, index, (Scalar){.i64 = value});
    else
        store_double(dtype, data, index, (double)value);
}

#ifdef __x86_64__
enum { F16C_LANES = 8 };

/* Whole models go this way, so it has to keep up with the disk. Returns how many elements it converted. */
__attribute__((target("avx,f16c"))) static int64_t convert_with_f16c(DType from, const char *source, DType to,
                                                                     char *target, int64_t count)
{
    int64_t whole = count - count % F16C_LANES;
    if (from == DTYPE_FLOAT32 && to == DTYPE_FLOAT16) {
        for (int64_t i = 0; i < whole; i += F16C_LANES) {
            __m256 wide = _mm256_loadu_ps((const void *)(source + i * sizeof(float)));
            _mm_storeu_si128((void *)(target + i * sizeof(uint16_t)), _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
        }
        return whole;
    }
    if (from == DTYPE_FLOAT16 && to == DTYPE_FLOAT32) {
        for (int64_t i = 0; i < whole; i += F16C_LANES) {
            __m128i narrow = _mm_loadu_si128((const void *)(source + i * sizeof(uint16_t)));
            _mm256_storeu_ps((void *)(target + i * sizeof(float)), _mm256_cvtph_ps(narrow));
        }
        return whole;
    }
    return 0;
}
#endif

static void floats_to_bfloats(const char *source, char *target, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        float wide;
        memcpy(&wide, source + i * sizeof wide, sizeof wide);
        uint16_t narrow = float_to_bfloat(wide);
        memcpy(target + i * sizeof narrow, &narrow, sizeof narrow);
    }
}

enum { WHOLE_NUMBER_BLOCK = 256 };

#define NARROW(Type, expression)                                                                                       \
    for (int i = 0; i < WHOLE_NUMBER_BLOCK; i++) {                                                                     \
        Type element = (Type)(expression);                                                                             \
        memcpy(target + i * sizeof element, &element, sizeof element);                                                 \
    }

static bool is_mask_type(DType dtype)
{
    return dtype == DTYPE_BOOL || dtype == DTYPE_INT32 || dtype == DTYPE_INT64;
}

/* A GPU waits while masks and indices go this way. */
static void convert_whole_numbers(DType from, const char *source, DType to, char *target)
{
    int64_t wide[WHOLE_NUMBER_BLOCK];
    if (from == DTYPE_BOOL) {
        for (int i = 0; i < WHOLE_NUMBER_BLOCK; i++)
            wide[i] = source[i] != 0;
    } else if (from == DTYPE_INT32) {
        int32_t narrow[WHOLE_NUMBER_BLOCK];
        memcpy(narrow, source, sizeof narrow);
        for (int i = 0; i < WHOLE_NUMBER_BLOCK; i++)
            wide[i] = narrow[i];
    } else {
        memcpy(wide, source, sizeof wide);
    }
    if (to == DTYPE_BOOL) {
        NARROW(uint8_t, wide[i] != 0)
    } else if (to == DTYPE_INT32) {
        NARROW(uint32_t, wide[i])
    } else if (to == DTYPE_INT64) {
        memcpy(target, wide, sizeof wide);
    } else {
        float reals[WHOLE_NUMBER_BLOCK];
        for (int i = 0; i < WHOLE_NUMBER_BLOCK; i++)
            reals[i] = (float)(double)wide[i];
        convert_elements(DTYPE_FLOAT32, reals, to, target, WHOLE_NUMBER_BLOCK);
    }
}

void convert_elements(DType from, const void *source, DType to, void *target, int64_t count)
{
    if (count <= 0)
        return;
    if (from == to) {
        memmove(target, source, (size_t)count * dtype_size(to));
        return;
    }
    if (from == DTYPE_FLOAT32 && to == DTYPE_BFLOAT16) {
        floats_to_bfloats(source, target, count);
        return;
    }
    int64_t done = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) /* every such processor has F16C, which older compilers cannot ask for */
        done = convert_with_f16c(from, source, to, target, count);
#endif
    if (is_mask_type(from) && (is_mask_type(to) || (dtype_is_float(to) && to != DTYPE_FLOAT64)))
        for (; done + WHOLE_NUMBER_BLOCK <= count; done += WHOLE_NUMBER_BLOCK)
            convert_whole_numbers(from, (const char *)source + done * dtype_size(from), to,
                                  (char *)target + done * dtype_size(to));
    bool exact = dtype_is_integer(from) && dtype_is_integer(to);
    for (int64_t i = done; i < count; i++) {
        if (exact)
            store_integer(to, target, i, load_integer(from, source, i));
        else
            store_double(to, target, i, load_double(from, source, i));
    }
}
