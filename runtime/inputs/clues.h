#ifndef RUNTIME_INPUTS_CLUES_H
#define RUNTIME_INPUTS_CLUES_H

/* What a graph does with one of its inputs, seen through the operators that keep its values. Needs no shapes. */

#include "graph/graph.h"

typedef struct {
    int64_t table_rows;      /* of the smallest constant table that it indexes; 0 if there is none */
    bool turns;              /* it becomes rotary angles */
    bool is_summed;          /* as a mask is, for lengths and positions */
    bool chooses_branch;     /* of an If */
    int64_t present;         /* the graph output that it becomes once more is appended; -1 if there is none */
    int64_t width;           /* the rows of a weight matrix that it is multiplied by; 0 if there is none */
    const Node *convolution; /* that it is the image of */
} Clues;

Clues find_clues(Arena *arena, const Graph *graph, const Value *input);
/* An initializer or a Constant's value, also behind a Cast or a DequantizeLinear. Takes NULL; NULL if it is neither. */
const Tensor *stored_tensor(const Value *value);

#endif
