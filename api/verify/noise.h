#ifndef API_VERIFY_NOISE_H
#define API_VERIFY_NOISE_H

/*
 * How far two right models may be apart. The original is run with its activations disturbed by as much as the coarser
 * model rounds them. The other model's results play no part, so that a damaged one cannot excuse itself.
 */

#include "api/verify/compare.h"

/* How coarsely a model computes. */
typedef struct {
    bool has_float16, has_bfloat16;
    bool quantizes_operands; /* of its products */
    bool quantizes_results;  /* of its other nodes too, with stored scales */
    bool routes;             /* to the best few of several experts, where rounding may tip a close choice */
    int weight_bits;         /* of its narrowest quantised weights; 0 if it has none */
} Coarseness;

typedef struct {
    Coarseness original, other;
} Rounding;

Coarseness coarseness_of(const Graph *graph);

/* False if both compute in float32 on the same weights, where one fixed tolerance serves. */
bool rounding_is_coarse(const Rounding *rounding);
/* The smallest size that a number has all of its digits at. */
double rounding_least_size(const Rounding *rounding);
/* From now on, each run of the original gives another sample of its noise. */
Status add_noise(Model *original, const Rounding *rounding, Error *err);

Difference tolerance_for(const Rounding *rounding, Difference noise);

#endif
