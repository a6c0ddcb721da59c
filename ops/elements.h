#ifndef OPS_ELEMENTS_H
#define OPS_ELEMENTS_H

/* Follows the elements of small integer tensors through the operators, so that computed shapes stay symbolic. */

#include "ops/infer.h"

/* How many elements a type has, if they are of the kind that is followed; otherwise 0. */
int tracked_count(const Type *type);
/* Room for the elements of output 0, or NULL if they are not followed, as in the executor. */
Dim *track_output(Infer *infer);

/* For an operator with `moved_inputs`: runs its `eval` on the elements' positions. */
void track_moved_elements(const OpDef *op, Infer *infer);

enum { MAX_RULE_OPERANDS = 3 };

/* Computes one element from one of each input. False if the result is not known. */
typedef bool ElementRule(const Dim *operands, Dim *result);

/* For an elementwise operator whose output shape is set. A rule for two operands is folded over any more. */
void track_elementwise(Infer *infer, int operands, ElementRule *rule);

#endif
