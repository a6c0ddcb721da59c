#ifndef API_REQUIREMENTS_H
#define API_REQUIREMENTS_H

#include "optimizer/report.h"

/* NOT_MET if a required pass was declined anywhere, or if one is required of a model without attention. */
Status check_requirements(const Report *report, const bool required[PASS_COUNT], Error *err);

#endif
