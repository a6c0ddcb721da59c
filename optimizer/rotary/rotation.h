#ifndef OPTIMIZER_ROTARY_ROTATION_H
#define OPTIMIZER_ROTARY_ROTATION_H

/*
 * A value is a rotation if, channel by channel, its term is u * c - v * s or v * c + u * s for two channels u and v
 * of one source, or that source's channel unchanged.
 */

#include "optimizer/analysis/flow.h"
#include "optimizer/rotary/factor.h"

/* How far a sum got towards being a rotation. */
typedef enum { MISS_AXES, MISS_SOURCE, MISS_FACTORS, MISS_PAIRS, MISS_UNTURNED, MISS_TABLES } RotationMiss;

typedef struct {
    Columns input; /* before the rotation */
    int64_t pairs;
    bool interleaved;
    Factor *cosines, *sines;
    RotationMiss miss; /* if it is none */
} FoundRotation;

/* `term` is the frame's element of the value. */
bool find_rotation(const Frame *frame, const Flow *flow, Table *cache, const Term *term, FoundRotation *rotation);

#endif
