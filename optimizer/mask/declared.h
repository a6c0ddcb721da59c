#ifndef OPTIMIZER_MASK_DECLARED_H
#define OPTIMIZER_MASK_DECLARED_H

#include "optimizer/mask/mask.h"

/*
 * True if just those tokens are hidden that the caller marks in an input for that purpose, which the report then lists.
 * A token that is hidden by its value, its id, its position or a constant is real.
 */
bool is_declared_padding(Rewrite *rw, const Padding *padding);
/* True for an input that the report lists so. */
bool is_mask_input(const Rewrite *rw, const Value *input);
/* True if the element is one known number while those inputs mark every token as real, or every token as padding. */
bool value_if_all_are(Rewrite *rw, Tracer *tracer, Element element, bool real, double *value);

#endif
