#ifndef API_VERIFY_VERIFY_H
#define API_VERIFY_VERIFY_H

/* Runs the original and the fused model on the same inputs, and compares them on real tokens. */

#include "optimizer/report.h"
#include "runtime/options.h"

typedef struct {
    /* Gives a fresh model in `arena`, since a session rewrites the one that it runs. */
    Status (*make_model)(void *context, Arena *arena, bool fused, Model **model, Error *err);
    void *context;
    const Report *report;
    SessionOptions session;
    const char *inputs; /* a folder of tensors; NULL for made-up ones */
} VerifyOptions;

typedef struct {
    const char *name;
    /* The largest difference, over the larger of the element's size and the output's typical size. May be NaN. */
    double error;
    double tolerance;
    bool passed;
} OutputCheck;

/* Strings are never NULL. */
typedef struct {
    size_t sets;    /* of inputs that were compared */
    size_t stopped; /* further ones that the fused model declined at a guard, as its target may */
    VECTOR(OutputCheck) outputs;
    bool passed;
    const char *failed_set;   /* such as "a left-padded prompt"; empty if it passed */
    const char *failed_block; /* the first that differs on that set; empty if none was found to */
} Verification;

/* Call it under arena_guard. A mismatch is NOT_MET, and `verification` is filled then too. It lives in `arena`. */
Status verify_fusion(const VerifyOptions *options, Arena *arena, Verification *verification, Error *err);

#endif
