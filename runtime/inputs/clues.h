#ifndef RUNTIME_INPUTS_CLUES_H
#define RUNTIME_INPUTS_CLUES_H

/* What a graph does with one of its inputs, seen through the operators that keep its values. Needs no shapes. */

#include "graph/graph.h"

enum { MOST_MARKS = 4 };

/* The constants that an input's elements are compared with, such as the id of a hidden token, or NaN. */
typedef struct {
    double values[MOST_MARKS];
    int count;
} Marks;

typedef struct {
    int64_t table_rows;      /* of the smallest constant table that it indexes; 0 if there is none */
    bool turns;              /* it becomes rotary angles */
    bool is_summed;          /* as a mask is, for lengths and positions */
    bool gives_lengths;      /* that sum says how far a cache is filled */
    bool chooses_branch;     /* of an If */
    int64_t present;         /* the graph output that it becomes once more is appended; -1 if there is none */
    int64_t width;           /* the rows of a weight matrix that it is multiplied by; 0 if there is none */
    const Node *convolution; /* that it is the image of */
    Marks marks;
} Clues;

Clues find_clues(Arena *arena, const Graph *graph, const Value *input);
/* An initializer or a Constant's value, also behind a Cast or a DequantizeLinear. Takes NULL; NULL if it is neither. */
const Tensor *stored_tensor(const Value *value);
/* True if that is one number. */
bool stored_scalar(const Value *value, double *number);
/* Whether the reader's results are made of the elements that it reads here. */
bool use_keeps_values(const Use *use);

#endif
