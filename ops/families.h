#ifndef OPS_FAMILIES_H
#define OPS_FAMILIES_H

/* The operator table, in parts. Each is an array that ends with an entry that has no name. */

#include "ops/op.h"

extern const OpDef control_ops[];

/* In contrib/: attention, and the operators that ONNX Runtime adds. */
extern const OpDef attention_ops[], rotary_ops[], padding_ops[], contrib_norm_ops[], contrib_activation_ops[],
    contrib_product_ops[], block_weight_ops[];

#endif
