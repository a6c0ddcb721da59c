#ifndef SIMPLIFY_SIMPLIFY_H
#define SIMPLIFY_SIMPLIFY_H

/* Rewrites that keep a model's meaning, which the optimizer and the executor both need. */

#include "graph/graph.h"

/* A guard is a Reshape that stops the run when a rule is broken. It is never folded, dropped or reasoned from. */
#define GUARD_PREFIX "onnx_fuse_requires_"
bool node_is_guard(const Node *node);

/* Replaces each call of a model-local function by its body, in subgraphs too. */
Status inline_functions(Model *model, Error *err);

/*
 * Raises the default domain's opset, rewriting the nodes whose meaning changed. Does nothing if it is high enough.
 * If some node cannot be carried over, the result is UNSUPPORTED and the model is as it was.
 */
Status upgrade_opset(Model *model, int64_t opset, Error *err);

/*
 * Gives every value of one graph its type, until no more equalities between sizes are learned. Those stay bound in
 * the model's pool. What a subgraph's own nodes force is unbound again on leaving it.
 */
Status infer_graph(Graph *graph, Error *err);

/*
 * Infers, folds constants up to a size cap, inlines an If whose condition is known, drops Identity and other nodes
 * that change nothing, merges duplicates, and sweeps. Leaves the graph sorted and inferred. The bodies of If and Loop
 * nodes are inferred but not rewritten: call it on each in turn.
 *
 * The result relies on the pool's EQUALITY_ASSUMED bindings, so whoever calls this must see that they are checked.
 */
Status simplify_graph(Graph *graph, Error *err);

/* The part of simplify_graph that needs no shapes and assumes nothing: sorts, merges duplicates and sweeps. */
Status tidy_graph(Graph *graph, Error *err);

#endif
