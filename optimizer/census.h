#ifndef OPTIMIZER_CENSUS_H
#define OPTIMIZER_CENSUS_H

/* The figures of a report that are read off the model: nodes, operators, work and versions. */

#include "optimizer/rewrite.h"

void census_before(Rewrite *rw);
void census_after(Rewrite *rw);
/* For a model that will be saved as it was. */
void census_unchanged(Report *report);

#endif
