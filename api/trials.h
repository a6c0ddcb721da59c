#ifndef API_TRIALS_H
#define API_TRIALS_H

/* The sets of inputs that verification runs. */

#include "optimizer/report.h"
#include "runtime/drive/made_up.h"

typedef struct {
    const char *name;
    Feed feed;
    bool is_unusual; /* a decoder for ort-cuda may decline it */
} Trial;

typedef VECTOR(Trial) Trials;

/* With and without padding on either side, with and without a past, and beyond the report's widest window. */
Status make_up_trials(const Roles *roles, const Report *report, Arena *arena, Trials *trials, Error *err);
Status read_trial(const char *folder, const Graph *graph, Arena *arena, Trials *trials, Error *err);

#endif
