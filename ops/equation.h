#ifndef OPS_EQUATION_H
#define OPS_EQUATION_H

/* Einsum's equation, held against the inputs' shapes. */

#include "ops/infer.h"
#include "ops/walk.h"

enum { MAX_LABELS = MAX_WALK_RANK, MAX_EINSUM_INPUTS = MAX_INSPECTED_INPUTS };

/* The label of each axis of one tensor. Labels are numbered from 0, those under an ellipsis too. */
typedef struct {
    int rank;
    int labels[MAX_LABELS];
} Subscripts;

typedef struct {
    Subscripts inputs[MAX_EINSUM_INPUTS], output;
    int label_count;
    Dim sizes[MAX_LABELS];
} Equation;

/* All inputs must have a known rank. */
Status read_equation(const Infer *infer, Equation *equation);

#endif
