#ifndef TESTS_UNIT_OPS_RANDOM_NODE_H
#define TESTS_UNIT_OPS_RANDOM_NODE_H

/* Nodes with random inputs and attributes: often valid, and otherwise wrong in every way. */

#include "tests/unit/ops/workbench.h"

enum { MAX_RANDOM_INPUTS = 12, MAX_RANDOM_OUTPUTS = 4 };

typedef struct {
    SmallModel small;
    uint64_t random;
    Node *node; /* its inputs are graph inputs with constant sizes */
    const Tensor *in[MAX_RANDOM_INPUTS];
} RandomNode;

/* Destroy the model afterwards. */
void random_node_open(RandomNode *trial, const OpDef *op, uint64_t seed);
/* A number in [0, limit). */
int random_below(RandomNode *trial, int limit);

#endif
