#ifndef OPS_QUANTIZE_H
#define OPS_QUANTIZE_H

#include "ops/eval.h"

/* Rounds to the nearest even, adds the zero point, and saturates to an integer type of up to 32 bits. */
int64_t quantize_number(double scaled, int64_t zero_point, DType dtype);

/* DynamicQuantizeLinear's parameters for a range that holds 0. */
uint8_t dynamic_zero_point(float low, float high, float *scale);

#endif
