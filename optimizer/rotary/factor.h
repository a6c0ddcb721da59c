#ifndef OPTIMIZER_ROTARY_FACTOR_H
#define OPTIMIZER_ROTARY_FACTOR_H

/* What one channel is multiplied by in a rotation, as a function of the token. */

#include "optimizer/analysis/columns.h"
#include "optimizer/rotary/positions.h"
#include "optimizer/rotary/rotary.h"

typedef enum {
    FACTOR_CONSTANT,
    FACTOR_COS, /* of position * frequency */
    FACTOR_SIN,
    FACTOR_TABLE,    /* a constant's element at position * stride + column */
    FACTOR_COMPUTED, /* anything else, such as frequencies that follow the sequence's length */
} FactorKind;

typedef struct {
    FactorKind kind;
    double scale;
    const Term *term; /* without the scale, as it falls for `channel` */
    int64_t channel;
    Position position;
    double frequency;
    const Tensor *table;
    int64_t rows, stride, column;
    /* The operand that the graph multiplies by, if known. It holds `own_scale` times the term. */
    Element operand;
    double own_scale;
} Factor;

/* Multiplies a factor by a term. False if both vary. */
bool factor_multiply(const Frame *frame, Factor *factor, const Term *term, int64_t channel);
/* True if a = sign * b for every token. `cache` remembers comparisons of table columns. */
bool factors_match(const Frame *frame, Table *cache, const Factor *a, const Factor *b, double sign);

/* True if one table each, fixed for all runs, serves all the cosines and all the sines. */
bool factors_share_tables(const Factor *cosines, const Factor *sines, int64_t pairs);
/* Fills in the tables and positions of a rotary whose `pairs` is set. False if the factors differ between heads. */
bool build_tables(Rewrite *rw, const Frame *frame, const Factor *cosines, const Factor *sines, Rotary *rotary);

#endif
