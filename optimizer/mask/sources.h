#ifndef OPTIMIZER_MASK_SOURCES_H
#define OPTIMIZER_MASK_SOURCES_H

/* What can be told of a mask from the values that it is made of. */

#include "optimizer/rewrite.h"

typedef VECTOR(Value *) Sources;

/* The values that the elements of `root` come from, itself included, up to any product. */
Sources sources_of(Rewrite *rw, Value *root);

/* True if its elements come from inputs, none of which are features or ids that an embedding looks up. */
bool is_made_of_mask_inputs(Rewrite *rw, Value *root);

/* True if a caller passes in something for each query and key. */
bool reads_mask_by_query(Rewrite *rw, Value *root);

#endif
