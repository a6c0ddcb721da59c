#ifndef RUNTIME_GENERATION_SPLITTING_H
#define RUNTIME_GENERATION_SPLITTING_H

/*
 * Proves that a token's keys, values and logits follow from the tokens up to it and from its position, and not from
 * where its run began or ended. Only then may a prompt go in chunks, or take over the pages of another.
 */

#include "runtime/generation/decoder.h"

/* NULL if that is proved. */
const char *find_why_whole(Arena *arena, const Graph *graph, const Decoder *decoder);

/*
 * The same for more, once `why_whole` is set: that a position enters only through attention or through its own input.
 * The tokens of several texts may then lie end to end in one row.
 */
const char *find_why_unpacked(Arena *arena, const Graph *graph, const Decoder *decoder);

#endif
