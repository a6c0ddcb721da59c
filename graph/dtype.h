#ifndef GRAPH_DTYPE_H
#define GRAPH_DTYPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Numbered as in ONNX. A model may hold later numbers too, which pass through. */
typedef enum {
    DTYPE_UNKNOWN,
    DTYPE_FLOAT32,
    DTYPE_UINT8,
    DTYPE_INT8,
    DTYPE_UINT16,
    DTYPE_INT16,
    DTYPE_INT32,
    DTYPE_INT64,
    DTYPE_STRING,
    DTYPE_BOOL,
    DTYPE_FLOAT16,
    DTYPE_FLOAT64,
    DTYPE_UINT32,
    DTYPE_UINT64,
    DTYPE_COMPLEX64,
    DTYPE_COMPLEX128,
    DTYPE_BFLOAT16,
    DTYPE_FLOAT8E4M3FN,
    DTYPE_FLOAT8E4M3FNUZ,
    DTYPE_FLOAT8E5M2,
    DTYPE_FLOAT8E5M2FNUZ,
    DTYPE_UINT4,
    DTYPE_INT4,
    DTYPE_FLOAT4E2M1,
    DTYPE_FLOAT8E8M0,
    DTYPE_UINT2,
    DTYPE_INT2,
    DTYPE_COUNT
} DType;

const char *dtype_name(DType dtype);
/* 0 for strings and unknown types. */
int dtype_bits(DType dtype);
/* Bytes of one element; 0 also for types narrower than a byte. */
size_t dtype_size(DType dtype);

/* float16, bfloat16, float32 and float64. */
bool dtype_is_float(DType dtype);
/* Of 8 to 64 bits, without bool. */
bool dtype_is_integer(DType dtype);
/* Floats, integers and bool: the types that the functions below serve. */
bool dtype_is_number(DType dtype);
/* The largest finite value. */
double dtype_max(DType dtype);

float half_to_float(uint16_t half);
uint16_t float_to_half(float value);
float bfloat_to_float(uint16_t bfloat);
uint16_t float_to_bfloat(float value);

/* One element of an array, which need not be aligned. Floats saturate on the way to an integer, and NaN becomes 0. */
double load_double(DType dtype, const void *data, int64_t index);
int64_t load_integer(DType dtype, const void *data, int64_t index);
void store_double(DType dtype, void *data, int64_t index, double value);
void store_integer(DType dtype, void *data, int64_t index, int64_t value);

/* As ONNX's Cast does. Neither array need be aligned. */
void convert_elements(DType from, const void *source, DType to, void *target, int64_t count);

#endif
