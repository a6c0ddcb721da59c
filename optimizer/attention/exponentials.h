#ifndef OPTIMIZER_ATTENTION_EXPONENTIALS_H
#define OPTIMIZER_ATTENTION_EXPONENTIALS_H

/* What a spelled-out Softmax sums up, and the one node that can stand for it. */

#include "optimizer/attention/core.h"

enum { MAX_GATES = 4 };

/* exp(scores), or a Softmax of them, with some keys set to 0. */
typedef struct {
    const Node *sum;
    int axis;
    Value *value, *scores;
    bool is_normalised;
    int gate_count;
    struct {
        Value *value, *integers; /* the latter is an input that must hold only 0 and 1, or NULL */
        bool keeps_if;
    } gates[MAX_GATES];
} Exponentials;

/* False unless that is what this ReduceSum adds up. */
bool read_exponentials(Rewrite *rw, const Node *sum, Exponentials *found);
/*
 * True if the element is a sum of multiples of the exponentials that make `total`, and goes nowhere but into `*reader`.
 * That becomes the node which reads them.
 */
bool is_linear_in_exponentials(Tracer *tracer, const Exponentials *found, const Element *total, Element element,
                               Node **reader);
/* One more column of scores, from an element that goes with `total`. NULL if it is not lined up with that. */
Value *build_sink_column(Builder *build, const Exponentials *found, const Element *total, const Element *sink);
/* A Softmax of the scores and `sink`, which may be NULL, in the exponentials' shape. */
Value *build_weights(Rewrite *rw, const Exponentials *found, Value *sink);

#endif
