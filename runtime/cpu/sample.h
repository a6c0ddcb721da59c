#ifndef RUNTIME_CPU_SAMPLE_H
#define RUNTIME_CPU_SAMPLE_H

/* Chooses a token from one row of logits on the host, by the rule in runtime/options.h. */

#include "graph/tensor.h"
#include "runtime/options.h"

enum { SAMPLING_ROOM = 3 }; /* floats of scratch memory for each logit */

/* Row `row` of [rows, vocabulary] as float32. */
void read_logits(const Tensor *logits, int64_t row, float *target);
/* False if there is a NaN or plus infinity, or nothing but minus infinity. */
bool logits_are_usable(const float *logits, int64_t count);
/* The logarithm of the softmax's denominator. */
float log_of_total(const float *logits, int64_t count, float *scratch);
/* It takes the first of the draws. */
int64_t draw_token(const float *logits, int64_t count, const Sampling *sampling, float *scratch);

#endif
