#ifndef OPS_FAMILIES_H
#define OPS_FAMILIES_H

/* The operator table, in parts. Each is an array that ends with an entry that has no name. */

#include "ops/op.h"

extern const OpDef control_ops[];

#endif
