#ifndef OPTIMIZER_ANALYSIS_FLOW_H
#define OPTIMIZER_ANALYSIS_FLOW_H

/*
 * Tells activations from side data such as masks, positions and tables. It only guides the search: no proof rests on
 * it, so a wrong guess costs a fusion, never an answer.
 */

#include "ops/op.h"

typedef struct Flow Flow;

/* One serves a whole model. */
Flow *flow_create(Arena *arena);
/* Works out the provenances in a sorted and inferred graph anew. Those of the graphs around it must be known. */
void flow_refresh(const Flow *flow, const Graph *graph);

typedef enum {
    FROM_SIDE_DATA = 1,
    FROM_INPUT_DATA, /* from a floating input, which may be a mask or a cache as well as a hidden state */
    FROM_ACTIVATION, /* from a product, a convolution, a norm or an operator that we do not know */
} Provenance;

Provenance provenance_of(const Flow *flow, const Value *value);
bool is_activation(const Flow *flow, const Value *value);

/* A product of any kind: MatMul, Gemm and their quantised or fused forms. */
bool is_product(const Node *node);
/* A product whose second operand is a weight, not an activation. */
bool is_weight_product(const Flow *flow, const Node *node);

#endif
