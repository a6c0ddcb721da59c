#ifndef OPS_FAMILIES_H
#define OPS_FAMILIES_H

/* The operator table, in parts. Each is an array that ends with an entry that has no name. */

#include "ops/dependence.h"

/* An entry: name, first opset, inputs, outputs, `takes`, `gives`, and then the rest. */
// clang-format off
#define ONNX_OP(...) {DOMAIN_ONNX, __VA_ARGS__}
#define MICROSOFT_OP(...) {DOMAIN_MICROSOFT, __VA_ARGS__}
// clang-format on

extern const OpDef source_ops[];
extern const OpDef reshape_ops[];
extern const OpDef layout_ops[];
extern const OpDef slice_ops[];
extern const OpDef gather_ops[];
extern const OpDef arithmetic_ops[];
extern const OpDef cast_ops[];
extern const OpDef matmul_ops[];
extern const OpDef logic_ops[];
extern const OpDef unary_ops[];
extern const OpDef activation_ops[];
extern const OpDef reduce_ops[];
extern const OpDef lanewise_ops[];
extern const OpDef norm_ops[];
extern const OpDef scatter_ops[];
extern const OpDef conv_ops[];
extern const OpDef pool_ops[];
extern const OpDef pad_ops[];
extern const OpDef quantize_ops[];
extern const OpDef quantized_product_ops[];
extern const OpDef search_ops[];
extern const OpDef einsum_ops[];
extern const OpDef resize_ops[];
extern const OpDef grid_sample_ops[];
extern const OpDef block_ops[];
extern const OpDef fourier_ops[];
extern const OpDef lstm_ops[];
extern const OpDef control_ops[];

/* In attention/ and microsoft/. */
extern const OpDef attention_ops[], rotary_ops[], padding_ops[], microsoft_norm_ops[], microsoft_activation_ops[],
    microsoft_product_ops[], block_weight_ops[], block_gather_ops[], quantized_attention_ops[], expert_ops[],
    qlinear_ops[];

#endif
