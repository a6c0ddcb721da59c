#ifndef RUNTIME_CPU_ELEMENTWISE_H
#define RUNTIME_CPU_ELEMENTWISE_H

#include "graph/graph.h"
#include "runtime/cpu/simd.h"

/* First the operands are combined into one, if there are several. Then `unary` is applied. */
typedef struct {
    int operands;
    Binary binary; /* of two; three are a condition and two choices */
    Unary unary;
    float alpha;
} Elementwise;

/* False if the node is no elementwise operator that the inner loops have. */
bool read_elementwise(const Node *node, Elementwise *formula);

#endif
