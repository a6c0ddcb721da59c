#ifndef RUNTIME_INPUTS_MASK_SENSE_H
#define RUNTIME_INPUTS_MASK_SENSE_H

/* How a mask input spells a hidden token, read from the nodes that turn it into a penalty. Needs no shapes. */

#include "graph/graph.h"

typedef enum {
    SENSE_UNKNOWN,
    SENSE_ZERO_HIDES,
    SENSE_ONE_HIDES,
    SENSE_ADDED, /* to the scores as it is: 0 keeps, and the lowest number hides */
} MaskSense;

/* What a score must be lowered by to count as hidden. */
enum { LEAST_PENALTY = 1000 };

MaskSense find_mask_sense(const Value *mask);

#endif
