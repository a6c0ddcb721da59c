#ifndef API_VERIFY_TRIALS_H
#define API_VERIFY_TRIALS_H

/* The sets of inputs that verification runs. */

#include "optimizer/report.h"
#include "runtime/inputs/made_up.h"

typedef struct {
    const char *name;
    Feed feed;
    Batch batch; /* zeroed for inputs that were given */
} Trial;

typedef VECTOR(Trial) Trials;

/* The first is an unpadded prompt. Then padding on either side, with and without a past, and beyond the report's widest
 * window. */
Status make_up_trials(const Roles *roles, const Report *report, Arena *arena, Trials *trials, Error *err);
/*
 * Replaces a trial's random past by the original's outputs for an unpadded prompt, repeated as needed. A trained model
 * magnifies rounding errors on a past that it could not have made.
 */
void give_real_past(const Roles *roles, const Tensor *prompt_outputs, Trial *trial);
Status read_trial(const char *folder, const Graph *graph, Arena *arena, Trials *trials, Error *err);

#endif
