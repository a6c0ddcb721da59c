#ifndef OPS_MICROSOFT_STEPS_H
#define OPS_MICROSOFT_STEPS_H

/*
 * Evaluates a fused operator as the standard ones that it stands for. After a failure every step gives NULL, and
 * steps_finish reports it.
 */

#include "ops/op.h"

typedef struct {
    Eval *eval;
    Status status;
    Attributes attributes; /* of the next step only */
} Steps;

/* An input of the node, with floats narrower than float32 widened. NULL if it is left out. */
const Tensor *step_input(Steps *steps, int index);
const Tensor *step_converted(Steps *steps, const Tensor *tensor, DType dtype);
/* A scalar of the same type as `like`. */
const Tensor *step_scalar(Steps *steps, const Tensor *like, double value);
void step_set_float(Steps *steps, const char *name, float value);
void step_set_string(Steps *steps, const char *name, const char *value);

/* The operator's outputs, in an array. An input may be NULL where it is optional. */
const Tensor *step_with(Steps *steps, const char *op_type, int count, const Tensor *const *in, int output_count);
/* The node's input `index` as float32, by its scale and zero point: single numbers, or one for each column. */
const Tensor *step_dequantized(Steps *steps, int index, int scale, int zero_point);
const Tensor *step_unary(Steps *steps, const char *op_type, const Tensor *x);
const Tensor *step_binary(Steps *steps, const char *op_type, const Tensor *a, const Tensor *b);
/* Adds the node's input `index`, if it has one. */
const Tensor *step_add_bias(Steps *steps, const Tensor *x, int index);

/* Makes `result` the node's first output. */
Status steps_finish(Steps *steps, const Tensor *result);

/* The shape rule of a standard operator, for a node whose first inputs play the same parts. */
Status infer_as(Infer *infer, const char *op_type);

#endif
