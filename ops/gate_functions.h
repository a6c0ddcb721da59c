#ifndef OPS_GATE_FUNCTIONS_H
#define OPS_GATE_FUNCTIONS_H

/* The functions that a recurrent operator names in its attribute `activations`. */

#include "ops/infer.h"

typedef struct {
    int kind;
    double alpha, beta;
} GateFunction;

/* `usual` names the `count` functions of a node that lacks the attribute. */
Status read_gate_functions(const Infer *infer, int count, const char *const *usual, GateFunction *functions);
double apply_gate_function(const GateFunction *function, double x);

#endif
