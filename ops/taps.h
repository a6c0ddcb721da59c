#ifndef OPS_TAPS_H
#define OPS_TAPS_H

/* How an operator that treats its first input one axis after the other makes each position of an axis. */

#include "ops/op.h"

typedef enum { TAPS_COPY, TAPS_WEIGH, TAPS_LARGEST } TapKind;

enum { NO_SOURCE = -1 };

typedef struct Taps {
    TapKind kind;     /* a copy has one tap, and either all its positions have a source or those are consecutive */
    int64_t count;    /* of each position, at most */
    int32_t *sources; /* [positions, count]; NO_SOURCE ends a position's */
    float *weights;   /* the same */
    float fill;       /* for a position without a source... */
    int fill_input;   /* ...unless this is not 0, and names an input that holds one element */
} Taps;

/* Each position starts without a source. */
Taps taps_create(Arena *arena, TapKind kind, int64_t positions, int64_t count);
/* Each position is its own source. */
Taps taps_unchanged(Arena *arena, int64_t positions);

#endif
