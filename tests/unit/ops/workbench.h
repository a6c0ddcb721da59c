#ifndef TESTS_UNIT_OPS_WORKBENCH_H
#define TESTS_UNIT_OPS_WORKBENCH_H

/* A model to try single nodes in. */

#include "ops/infer.h"

typedef struct {
    Arena *arena;
    Model *model;
    Error err;
} Workbench;

void workbench_open(Workbench *bench, int64_t opset);
void workbench_close(Workbench *bench);

/* An input of the graph, whose type is set as if it had been inferred. */
Value *add_input(Workbench *bench, DType dtype, int rank, const Dim *dims);
/* With its inputs, of which any may be NULL, and outputs. It is not inferred yet. */
Node *add_node(Workbench *bench, const OpDef *op, int input_count, Value *const *inputs, int output_count);

#endif
