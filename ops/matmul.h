#ifndef OPS_MATMUL_H
#define OPS_MATMUL_H

#include "ops/eval.h"

/* Gives output 0 the shape of the product of two inputs, by NumPy's rules. */
Status infer_product(Infer *infer, const Type *a, const Type *b);
/* Multiplies by the same rules, summing in float64 or int64. The three types may differ; `out` is allocated. */
Status multiply_tensors(Eval *eval, const Tensor *a, const Tensor *b, Tensor *out);

#endif
