#ifndef RUNTIME_CPU_KEY_RANGES_H
#define RUNTIME_CPU_KEY_RANGES_H

/*
 * A mask of any spelling, read at run time as a range of keys for each query. Chunks, blocks on the diagonal and the
 * valid part of a fixed-size cache then cost only the keys that they show.
 */

#include "ops/attention/call.h"
#include "runtime/cpu/state.h"

typedef struct {
    SlotRange slots; /* no other key has any weight */
    bool has_terms;  /* false if the bias and the masks add nothing within them */
} SeenKeys;

/* Gives [batch, queries] of them, or NULL if there are no terms that all heads share. */
Status find_key_ranges(const Call *call, const AttentionCall *attention, const SeenKeys **ranges);
/* `ranges` may be NULL. */
SeenKeys keys_seen_by(const AttentionCall *attention, const SeenKeys *ranges, int64_t row, int64_t query);

#endif
