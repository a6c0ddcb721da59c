#ifndef RUNTIME_GPU_LAUNCHES_ATTENTION_SEQUENCES_H
#define RUNTIME_GPU_LAUNCHES_ATTENTION_SEQUENCES_H

/* Attention over a call's sequences, whose tokens lie end to end. */

#include "ops/attention/attention.h"
#include "runtime/gpu_launches/lower.h"

/* Upper bounds are rounded up, so that a launch stays the same while lengths change. */
int32_t round_length(int64_t tokens);
int64_t round_capacity(int64_t slots);

/* One for the leading sequences of a single token, and one for the others. Either may have no rows. */
enum { PAGED_LAUNCHES = 2 };
/* `args` has all but the rows and the cache. */
Status lower_pages(const Call *call, const AttentionDescription *d, const AttentionArgs *args, AttentionArgs *parts);

/* In place of lower_keys, for the real tokens of a padded batch. It changes `rows`. */
Status lower_real_tokens(const Call *call, const AttentionDescription *d, AttentionRow *rows, AttentionArgs *args);

#endif
