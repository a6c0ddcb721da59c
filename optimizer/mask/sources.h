#ifndef OPTIMIZER_MASK_SOURCES_H
#define OPTIMIZER_MASK_SOURCES_H

/* What can be told of a mask from the values that it is made of. */

#include "optimizer/rewrite.h"

typedef VECTOR(Value *) Sources;

/* The values that the elements of `root` come from, itself included, up to any product. */
Sources sources_of(Rewrite *rw, Value *root);

#endif
