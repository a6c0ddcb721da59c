#ifndef API_VERIFY_REFERENCE_H
#define API_VERIFY_REFERENCE_H

/* What is expected of the other model in each trial: the original's outputs, which of their elements count, and their
 * noise. */

#include "api/verify/noise.h"
#include "api/verify/unspecified.h"

typedef struct {
    const VerifyOptions *options;
    Subject subject;
    Rounding rounding;
} Comparison;

/* Sets the `expected` of trials whose outputs the original's `session` has made, and closes that. */
Status set_expectations(const Comparison *comparison, const OutputFacts *outputs, Session *session, Trials *trials,
                        Arena *arena, Error *err);

/* Raises the noise of what the trials expect. set_expectations does so where rounding is coarse. */
Status measure_noise(const Comparison *comparison, Trials *trials, Arena *arena, Error *err);

/* How many times its tolerance the error is, by the worse of its two measures. Infinite for NaN. */
double excess_of(Difference error, Difference tolerance);

/* On the CPU whatever the options say, since probes read every value there. */
Status open_probed(const VerifyOptions *options, Model *model, Session **session, Error *err);

#endif
