#ifndef API_VERIFY_TRIALS_H
#define API_VERIFY_TRIALS_H

/* The sets of inputs that verification runs. */

#include "api/verify/compare.h"
#include "api/verify/subject.h"

typedef struct {
    const char *name;
    Feed feed;
    bool is_given;
    const Tensor *outputs; /* the original's */
    Expected *expected;    /* for each of them; see reference.h */
} Trial;

typedef VECTOR(Trial) Trials;

/* Both run the original's `session` on each set, and add those that it takes to `trials`. They fail if it takes none.
 */
Status make_up_trials(const Subject *subject, const Report *report, Session *session, Arena *arena, Trials *trials,
                      Error *err);
Status read_trial(const Subject *subject, const char *folder, Session *session, Arena *arena, Trials *trials,
                  Error *err);

#endif
