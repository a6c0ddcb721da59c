#ifndef RUNTIME_GENERATION_COUNTS_H
#define RUNTIME_GENERATION_COUNTS_H

/* A decoder's sizes and integers as formulas, for one row without padding. */

#include "runtime/generation/decoder.h"

typedef struct {
    const Graph *graph;
    const Decoder *decoder;
    Dim past, length;     /* the tokens before this run, and in it */
    bool hides_positions; /* their input may hold anything */
} Counts;

/* False if inference has assumed sizes that such a row does not have. */
bool counts_open(Counts *counts, const Graph *graph, const Decoder *decoder);
/* In terms of `past` and `length`. */
Dim counts_restate(const Counts *counts, Dim dim);
Dim counts_size(const Counts *counts, const Value *value, int axis);
/* An element of a tensor of integers. False if its formula is not known. */
bool counts_element(const Counts *counts, const Value *value, const Dim *index, Dim *element);

/* The role of a graph input; NULL for any other value. */
const InputRole *counts_role(const Counts *counts, const void *value);

#endif
