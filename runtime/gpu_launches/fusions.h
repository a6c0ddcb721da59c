#ifndef RUNTIME_GPU_LAUNCHES_FUSIONS_H
#define RUNTIME_GPU_LAUNCHES_FUSIONS_H

/* Fusions that no ONNX operator expresses. Each puts a private operator in place of several nodes. */

#include "runtime/gpu_launches/lower.h"
#include "runtime/program.h"

Status fuse_linears_for_gpu(Gpu *gpu, Graph *graph, Error *err);
void fuse_embeddings(Graph *graph);
/* Reduces truth values where they lie, rather than their Cast to int64. */
void fuse_widening_reductions(Graph *graph);
/* Joins the sum of a GatherElements along rows and the transpose of another, each times a number. */
void fuse_crossed_gathers(Graph *graph);
/* Joins elementwise nodes into Chain nodes. */
void fuse_chains(Graph *graph);

#endif
