#ifndef RUNTIME_CPU_EPILOGUES_H
#define RUNTIME_CPU_EPILOGUES_H

#include "ops/op.h"

/*
 * finish(input * weights + bias), with constant weights and bias. Attributes: "finish" (a Unary), its "alpha", and
 * Gemm's "transA" and "transB".
 */
extern const OpDef op_finished_product;
enum { PRODUCT_BIAS = 2 };

/* Backend.prepare: each product by a weight becomes that operator, and takes in the bias and activation after it. */
Status fuse_epilogues(void *state, Graph *graph, Error *err);

#endif
