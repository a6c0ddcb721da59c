#ifndef API_VERIFY_UNSPECIFIED_H
#define API_VERIFY_UNSPECIFIED_H

/*
 * Which elements the contract leaves open. Shapes say where padding may lie in an output. Where they leave a choice,
 * the original runs again with other contents in the padding, and what moves decides.
 */

#include "api/verify/trials.h"

typedef struct {
    const Value *value; /* in the subject's graph; may be NULL */
    OutputScope scope;
} OutputFacts;

typedef struct {
    const Subject *subject;
    const OutputFacts *outputs;
    size_t output_count;
    Session *session;   /* of the original */
    bool is_quantized;  /* so that the padding's contents move all tokens a little */
    bool *follows_mask; /* [masks, outputs]: whether an earlier trial showed that its tokens are the mask's */
} Witness;

/* For each output, a flag for each element, or NULL if all are specified. */
bool **find_unspecified(const Witness *witness, const Trial *trial, Arena *arena);

/* Whether no row is empty, no padding comes before a real token, and each real token's position is its slot. */
bool is_right_padded(const Subject *subject, const Feed *feed, Arena *arena);

#endif
