#ifndef API_VERIFY_VERIFY_H
#define API_VERIFY_VERIFY_H

/* Runs two models on the same inputs, and compares all that the contract specifies. */

#include "optimizer/report.h"
#include "runtime/options.h"

typedef enum { SIDE_ORIGINAL, SIDE_OTHER } Side;

typedef struct {
    /* Gives a fresh model in `arena`, since a session rewrites the one that it runs. */
    Status (*make_model)(void *context, Arena *arena, Side side, Model **model, Error *err);
    void *context;
    const Report *report; /* of the original, with the options that the other was made for */
    SessionOptions session;
    const char *inputs;     /* a folder of tensors; NULL for made-up ones */
    const char *other_name; /* for messages: "the fused model" */
} VerifyOptions;

/* Each element's difference is taken over the larger of its own size and its output's typical size. */
typedef struct {
    double largest, rms; /* NaN if a finite number became none; infinite if the shapes differ */
} Difference;

/* On the set of inputs where the output came nearest to its limit, or went furthest beyond it. */
typedef struct {
    const char *name;
    Difference error, tolerance;
    bool passed;
} OutputCheck;

/* Strings are never NULL. */
typedef struct {
    size_t sets;    /* of inputs that were compared */
    size_t stopped; /* further ones that the other model declined at a guard, as its target may */
    VECTOR(OutputCheck) outputs;
    bool passed;
    const char *failed_set;       /* such as "a left-padded prompt"; empty if it passed */
    const char *failed_block;     /* the first that differs on that set; empty if none was found to */
    const char *overflowing_node; /* the first whose result leaves float16 on that set; or empty */
    Sentences notes;              /* on what could not be compared */
} Verification;

/* Call it under arena_guard. A mismatch is NOT_MET, and `verification` is filled then too. It lives in `arena`. */
Status verify_models(const VerifyOptions *options, Arena *arena, Verification *verification, Error *err);

#endif
