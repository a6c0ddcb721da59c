#ifndef OPTIMIZER_ATTENTION_SHIFT_H
#define OPTIMIZER_ATTENTION_SHIFT_H

/*
 * Subtracting each row's maximum keeps a Softmax from overflowing. It changes nothing, provided that a sink is shifted
 * along with the scores.
 */

#include "optimizer/attention/core.h"
#include "optimizer/attention/path.h"

typedef struct {
    Element at;
    double factor;
    Element scores; /* whose maximum it is. Its value is NULL once they have been met */
    double scores_factor;
} Shift;

typedef struct {
    Core *core;
    Path *path;
    Element softmax_input; /* for a key */
    Shift shift;           /* the one that was met last */
    int shift_count;
} ShiftReader;

/* Of a sum that the Softmax sees by this factor, the operand beside a row's maximum; otherwise -1. */
int take_shift(ShiftReader *reader, const Term *sum, double factor);
/* Call for each term on the way to the product. The maximum must be that of one of them. */
void meet_scores(ShiftReader *reader, const Term *term, double factor);
bool shift_is_pending(const ShiftReader *reader);
/* Reads the Softmax's one column that belongs to no key, once the scores are read. */
bool read_sink(ShiftReader *reader);

#endif
