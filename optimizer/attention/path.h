#ifndef OPTIMIZER_ATTENTION_PATH_H
#define OPTIMIZER_ATTENTION_PATH_H

/*
 * The values between two of a block's own, such as its product and its Softmax, as terms. These values are the
 * carriers. All others are leaves, so a term shows what is done to the scores or the weights, and with what.
 */

#include "optimizer/analysis/term.h"
#include "optimizer/rewrite.h"

typedef struct {
    Rewrite *rw;
    Tracer tracer; /* points back at the path, which must stay where it is */
    const Value *start;
    Table seen;
    VECTOR(const Value *) carriers;
} Path;

/* False unless `end` is made from `start` element by element, by layouts, and by reductions. */
bool path_between(Path *path, Rewrite *rw, Arena *arena, const Value *start, const Value *end);
bool path_carries(const Path *path, const Value *value);
/* A carrier that a node outside the path reads, other than `reader`; or NULL. */
const Value *path_shared_value(const Path *path, const Node *reader);

bool is_carried(const Path *path, const Term *term);
/* Of two operands from `first` on, the only one that is carried; otherwise -1. */
int carried_operand(const Path *path, const Term *term, int first);
/* True for a leaf that is one known number wherever its element can be. */
bool leaf_is_uniform(const Path *path, const Term *term, double *number);
/* Takes casts, signs and constant factors off a term, and multiplies `*factor` by them. */
const Term *without_factors(const Path *path, const Term *term, double *factor);

typedef enum { IF_FINITE, IF_NAN, IF_MINUS_INFINITY, IF_INFINITY, NUMBER_CLASSES } NumberClass;

/* A choice that keeps every finite number, like the steps of nan_to_num. */
typedef struct {
    const Term *kept;
    bool replaces[NUMBER_CLASSES];
    double replacement;
} Filter;

bool read_filter(Path *path, const Term *term, Filter *filter);

#endif
