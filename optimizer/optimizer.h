#ifndef OPTIMIZER_OPTIMIZER_H
#define OPTIMIZER_OPTIMIZER_H

#include "optimizer/report.h"

/*
 * Rewrites the model in place. If `*changed` comes back false, nothing was fused or converted, and the caller should
 * save a freshly loaded original: the model in hand has been simplified for analysis.
 */
Status optimize(Model *model, const FuseOptions *options, Report *report, bool *changed, Error *err);

#endif
