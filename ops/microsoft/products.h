#ifndef OPS_MICROSOFT_PRODUCTS_H
#define OPS_MICROSOFT_PRODUCTS_H

/* What back ends share with the reference of FusedMatMul and MatMulNBits. */

#include "ops/op.h"

/* FusedMatMul multiplies operand 0 or 1, of this rank, with its axes in this order. */
void fused_operand_order(const Node *node, int operand, int rank, int *order);

/* The [depth, columns] weights of MatMulNBits. Each column is cut into blocks that have a scale and a zero point. */
typedef struct {
    int64_t depth, columns, bits, block_size;
    int64_t blocks;                /* in a column */
    const uint8_t *codes;          /* column by column, in whole blocks, low bits first */
    const Tensor *scales;          /* [columns, blocks] */
    const Tensor *zero_points;     /* floats like the scales, packed bytes, or NULL for the middle code */
    const int32_t *block_of_depth; /* or NULL */
} BlockWeights;

/* Element `index` of unsigned codes that are packed into bytes, low bits first. */
int packed_code(const uint8_t *codes, int64_t bits, int64_t index);

/* The inputs g_idx and bias. */
enum { BLOCK_WEIGHTS_ORDER = 4, BLOCK_WEIGHTS_BIAS };

/* `in` holds the resident inputs of a node that op_infer has accepted. */
Status block_weights_open(const Node *node, const Tensor *const *in, BlockWeights *weights, Error *err);
float block_zero_point(const BlockWeights *weights, int64_t column, int64_t block);
float block_scale(const BlockWeights *weights, int64_t column, int64_t block);
uint8_t block_code(const BlockWeights *weights, int64_t column, int64_t depth);

#endif
