#ifndef RUNTIME_GPU_LAUNCHES_ATTENTION_KEYS_H
#define RUNTIME_GPU_LAUNCHES_ATTENTION_KEYS_H

/* Which keys each row of an attention node sees. The host knows the lengths, and most masks. */

#include "ops/attention/attention.h"
#include "runtime/gpu_launches/lower.h"

/* Sets the lengths, ranges, bias and mask of `args`. Padding becomes a range of keys where that changes no result. */
Status lower_keys(const Call *call, const AttentionDescription *description, const AttentionRow *rows,
                  AttentionArgs *args);

#endif
