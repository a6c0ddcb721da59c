#ifndef API_VERIFY_COMPARE_H
#define API_VERIFY_COMPARE_H

/* Measures how far a fused model's result is from the original's, where the contract promises that they agree. */

#include "runtime/inputs/made_up.h"

/* Which tokens of a set of inputs are real. */
typedef struct {
    const Tensor *mask; /* [batch, slots]; NULL if all are */
    int64_t length;     /* the new tokens are each row's last slots */
    bool length_is_fixed;
} RealTokens;

RealTokens find_real_tokens(const Roles *roles, const Feed *feed);

/*
 * As OutputCheck.error; infinite if the shapes differ. `port` is NULL for a value inside the model, whose fused form
 * may hold the real tokens alone.
 */
double compare_tensors(const RealTokens *real, const Port *port, const Tensor *original, const Tensor *fused);

#endif
