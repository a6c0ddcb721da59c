#ifndef OPS_SIGNATURE_H
#define OPS_SIGNATURE_H

#include "ops/op.h"

/* Holds a node against its entry's arity and `takes`, and gives the outputs their element types by `gives`. */
Status apply_signature(const OpDef *op, Infer *infer);

#endif
