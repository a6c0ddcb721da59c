#ifndef RUNTIME_INPUTS_RANDOM_H
#define RUNTIME_INPUTS_RANDOM_H

#include "graph/table.h"

#include <stdlib.h>
#include <string.h>

/* The state of POSIX's 48-bit generator, which gives the same numbers on every system. */
typedef struct {
    unsigned short state[3];
} Random;

/* Each `stream` of one seed is unrelated to the others. */
static inline Random random_open(uint64_t seed, uint64_t stream)
{
    uint64_t key[] = {seed, stream}, hash = hash_bytes(key, sizeof key);
    Random random;
    memcpy(random.state, &hash, sizeof random.state);
    return random;
}

/* In [0, 1). */
static inline double random_fraction(Random *random)
{
    return erand48(random->state);
}

static inline int64_t random_below(Random *random, int64_t bound)
{
    return (int64_t)(random_fraction(random) * (double)bound);
}

#endif
