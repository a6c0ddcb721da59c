#ifndef OPS_MICROSOFT_PRODUCTS_H
#define OPS_MICROSOFT_PRODUCTS_H

/* What back ends share with the reference of FusedMatMul and of the operators on blocks of codes. */

#include "ops/op.h"
#include "ops/weight.h"

/* FusedMatMul multiplies operand 0 or 1, of this rank, with its axes in this order. */
void fused_operand_order(const Node *node, int operand, int rank, int *order);

/* MatMulNBits's inputs g_idx and bias. */
enum { BLOCK_WEIGHTS_ORDER = 4, BLOCK_WEIGHTS_BIAS };

/* Of a MatMulNBits that op_infer has accepted, but for its g_idx. `in` holds its first four inputs. */
Weight block_weight_of(const Node *node, const Tensor *const *in);
/* The table of a GatherBlockQuantized, with a column for each of its rows. False unless it gathers whole rows. */
bool block_table_of(const Node *node, const Tensor *const *in, Weight *table);

#endif
