#ifndef API_VERIFY_COMPARE_H
#define API_VERIFY_COMPARE_H

/* Measures how far a result is from the original's. */

#include "api/verify/verify.h"

/* One result of the original. */
typedef struct {
    const Tensor *tensor;
    const bool *is_unspecified;            /* for each element; NULL if none is */
    double typical;                        /* the size that a smaller element's error is measured against */
    int64_t finite, infinite, not_numbers; /* among the specified elements; there is nothing to compare a NaN with */
    Difference noise;                      /* what rounding alone does to it */
} Expected;

Expected expect_tensor(const Tensor *tensor, const bool *is_unspecified, double least_typical);

/* Unspecified elements need only be finite where the original's are. */
Difference compare_tensor(const Expected *expected, const Tensor *found);
/* For a value inside a model, whose fused form may have another shape, or hold the real tokens alone. */
Difference compare_inner_value(const Expected *expected, const Tensor *found);
/* Raises the noise to the difference from a disturbed run of the original. */
void add_noise_sample(Expected *expected, const Tensor *disturbed);

#endif
