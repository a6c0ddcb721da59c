#ifndef RUNTIME_GPU_LAUNCHES_FUSIONS_H
#define RUNTIME_GPU_LAUNCHES_FUSIONS_H

/* Fusions that no ONNX operator expresses. Each puts a private operator in place of several nodes. */

#include "runtime/gpu_launches/lower.h"
#include "runtime/last_position.h"

/*
 * A product by a constant weight, with all that its kernels can absorb:
 *     x = rms_norm(input, norm_scale);  y = activation(x weight + bias) * (x up_weight + up_bias) + residual
 * Attributes: "activation" (a MapOperation), "epsilon", "by_columns" where the weights are [columns, depth], and
 * "joined" where the up projection is the second half of the weight's and the bias's columns.
 */
extern const OpDef op_linear;
enum {
    LINEAR_INPUT,
    LINEAR_WEIGHT,
    LINEAR_BIAS,
    LINEAR_UP_WEIGHT,
    LINEAR_UP_BIAS,
    LINEAR_NORM_SCALE,
    LINEAR_RESIDUAL,
    LINEAR_INPUT_COUNT,
};

Status fuse_linears(Gpu *gpu, Graph *graph, Error *err);
void fuse_embeddings(Graph *graph);
/* Reduces truth values where they lie, rather than their Cast to int64. */
void fuse_widening_reductions(Graph *graph);
/* Joins the sum of a GatherElements along rows and the transpose of another, each times a number. */
void fuse_crossed_gathers(Graph *graph);
/* Joins elementwise nodes into Chain nodes, whose chains the back end keeps. */
void fuse_chains(Gpu *gpu, Graph *graph);

/* A node of a private operator that stands where `replaced` does, and takes over the readers of its output `index`. */
Node *replace_by_private(Node *replaced, int index, const OpDef *op);

#endif
