#ifndef RUNTIME_CPU_SAMPLE_H
#define RUNTIME_CPU_SAMPLE_H

/* Chooses a token from one row of logits on the host, by the rule in runtime/options.h. */

#include "graph/tensor.h"
#include "runtime/options.h"

enum { SAMPLING_ROOM = 4 }; /* floats of scratch memory for each logit */

/* Row `row` of [rows, vocabulary] as float32. */
void read_logits(const Tensor *logits, int64_t row, float *target);
ChosenToken choose_by_rule(const float *logits, int64_t count, const TokenRule *rule, float *scratch);

#endif
