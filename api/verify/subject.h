#ifndef API_VERIFY_SUBJECT_H
#define API_VERIFY_SUBJECT_H

/* What verification knows of the original before it runs. */

#include "api/verify/verify.h"
#include "runtime/inputs/made_up.h"

typedef struct {
    const Graph *graph; /* simplified, with symbolic shapes as far as they can be inferred */
    Roles roles;
    VECTOR(const InputRole *)
    masks; /* the inputs that mark padding: the optimizer's, or by their roles if it understood no attention */
} Subject;

/* Rewrites the model, which must outlive the subject. */
Subject subject_study(Model *model, const Report *report);

/* The roles with every size set: as the batch asks where the graph allows, and otherwise as its operators force. */
Roles subject_fit_sizes(const Subject *subject, const Batch *batch, Arena *arena);
/* The elements of the largest value whose size follows from those of the fitted inputs. */
double subject_largest_value(const Subject *subject, const Roles *fitted, Arena *arena);

#endif
