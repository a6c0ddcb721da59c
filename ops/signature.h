#ifndef OPS_SIGNATURE_H
#define OPS_SIGNATURE_H

#include "ops/op.h"

/* Holds a node against its entry's arity and `takes`, and gives the outputs their element types by `gives`. */
Status apply_signature(const OpDef *op, Infer *infer);

/* Whether the node has as many inputs and outputs as the operator may. */
bool arity_fits(const OpDef *op, const Node *node);
bool op_knows_attribute(const OpDef *op, const char *name);
/* ONNX Runtime adds attributes and inputs to its own operators without a new version. Refuses those we do not know. */
Status check_extensions(const OpDef *op, const Node *node, Error *err);

#endif
