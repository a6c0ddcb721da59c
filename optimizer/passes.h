#ifndef OPTIMIZER_PASSES_H
#define OPTIMIZER_PASSES_H

/* The passes around attention. optimizer.c says in which order they run. */

#include "optimizer/rewrite.h"

/* Spelled-out layer and RMS norms become one node each. */
Status fuse_norms(Rewrite *rw);

/* Spelled-out GELU becomes one node. */
Status fuse_activations(Rewrite *rw);

/* An Einsum of two operands becomes a MatMul or a Mul. */
Status respell_einsums(Rewrite *rw);

/* A Softmax of scores that is spelled out becomes one node. */
Status respell_softmaxes(Rewrite *rw);

/* Two products of the same attention weights become one. */
Status join_value_streams(Rewrite *rw);

/* An assignment to a fixed slice becomes a Concat. */
Status respell_assignments(Rewrite *rw);

/* A residual sum, and a bias before it, move into the norm that follows. Runs after padding is removed. */
Status fuse_residual_sums(Rewrite *rw);

/* Converts the whole model, subgraphs included, to options->dtype. Runs last, with `graph` the main graph. */
Status convert_dtype(Rewrite *rw);

#endif
