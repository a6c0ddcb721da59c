#ifndef TESTS_UNIT_OPTIMIZER_RUN_PASS_H
#define TESTS_UNIT_OPTIMIZER_RUN_PASS_H

#include "optimizer/passes.h"
#include "tests/unit/small_model.h"

/* Simplifies the model, runs one pass as the driver does, and leaves the graph tidy and inferred. */
Status run_pass(SmallModel *small, Status (*pass)(Rewrite *rw), FuseOptions options, Report *report);

/* Makes the value the output, runs the pass, and checks that the output stays within the tolerance. */
Report run_pass_keeping(SmallModel *small, Value *output, Status (*pass)(Rewrite *rw), FuseOptions options,
                        double tolerance);

#endif
