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
/* For a reduction whose output shape is set: folds the rule over input 0, if that leaves one element. */
void track_reduction(Infer *infer, ElementRule *rule);

/* Defines an `infer` that broadcasts the inputs and follows their elements by a rule. */
#define DEFINE_TRACKING_INFER(name, operands, rule)                                                                    \
    static Status name(Infer *infer)                                                                                   \
    {                                                                                                                  \
        TRY(infer_broadcast(infer));                                                                                   \
        track_elementwise(infer, operands, rule);                                                                      \
        return OK;                                                                                                     \
    }

ElementRule rule_same, rule_nonzero, rule_negate, rule_abs, rule_not;
ElementRule rule_add, rule_sub, rule_mul, rule_div, rule_mod, rule_fmod, rule_min, rule_max;
ElementRule rule_equal, rule_less, rule_less_or_equal, rule_greater, rule_greater_or_equal;
ElementRule rule_and, rule_or, rule_xor, rule_where;

/*
 * Exporters take sizes through floats, as in ceil(length / 2). This looks back along such a detour for an element's
 * value, rounded toward zero, and gives up where float32 might round on the way.
 */
bool truncated_element(const Value *value, int64_t index, Dim *result);
/* The same for an element that is a whole number already. */
bool whole_element(const Value *value, int64_t index, Dim *result);

#endif
