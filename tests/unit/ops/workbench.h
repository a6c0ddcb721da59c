#ifndef TESTS_UNIT_OPS_WORKBENCH_H
#define TESTS_UNIT_OPS_WORKBENCH_H

/* Puts single nodes into a small model, with no checks on the way. */

#include "ops/infer.h"
#include "tests/unit/small_model.h"

/* An input of the graph, whose type is set as if it had been inferred. */
Value *add_typed_input(SmallModel *small, DType dtype, int rank, const Dim *dims);
/* With its inputs, of which any may be NULL, and outputs. It is not inferred yet. */
Node *add_node(SmallModel *small, const OpDef *op, int input_count, Value *const *inputs, int output_count);

#endif
