#ifndef OPTIMIZER_MASK_GATES_H
#define OPTIMIZER_MASK_GATES_H

/* A gate multiplies scores or weights by something that varies. It is harmless where a mask hides the key anyway. */

#include "optimizer/mask/cases.h"

typedef enum { GATE_MULTIPLIES, GATE_DIVIDES, GATE_KEEPS_IF, GATE_CLEARS_IF } GateKind;

typedef struct {
    Element at; /* indexed like an addend */
    GateKind kind;
} Gate;

typedef VECTOR(Gate) Gates;

/* What the addends are where the gate is 1, and where it is not. */
typedef struct {
    Interval open, closed; /* over all addends */
    bool is_binary;        /* the gate is 0 or 1, and each case tells which */
    bool is_covered;       /* it lies between these, and where it is not 1 some addend hides the key */
    Value *binary_source;  /* unless NULL, all this holds only while that has nothing but 0 and 1 */
} GateEffect;

GateEffect effect_of_gate(Rewrite *rw, const Scores *scores, Gate gate, const Addends *addends);

/* Its factor, with the axes of build_addends. */
Value *build_gate(Rewrite *rw, const Scores *scores, Gate gate, DType dtype);

#endif
