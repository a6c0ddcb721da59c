#ifndef RUNTIME_LOAD_H
#define RUNTIME_LOAD_H

/* The rewrites that make a model ready to run. None of them assumes anything about sizes. */

#include "runtime/backend.h"

/* Afterwards every node has its operator, and each value has its element type and rank where those are certain. */
Status prepare_model(Model *model, const Backend *backend, const SessionOptions *options, Error *err);

/*
 * Evaluates the nodes whose inputs are all constant, whatever their size. One that fails is left for the run, and on
 * request one that only spells a product's weight is left for Linear.
 */
void fold_all_constants(Graph *graph, bool keep_spelled_weights);

/* For a node that came without its metadata: its name tells whether it is a guard, and for whom. */
void restore_guard_metadata(Node *node);
bool node_has_guard_rule(const Node *node);
/* Turns the failure of a guard into the rule that the inputs broke. Returns the status. */
Status explain_guard(const Node *node, Error *err);

#endif
