#ifndef OPTIMIZER_MASK_CASES_H
#define OPTIMIZER_MASK_CASES_H

/*
 * A mask's term depends on whether the key is real and on its distance from the query. Both fall into a few cases,
 * and interval arithmetic bounds the term in each: a proof for every size, where probing with samples is none.
 */

#include "optimizer/mask/mask.h"

enum { MAX_BANDS = 12, QUERY_UNKNOWN = -1 };

typedef struct {
    double low, high;
} Interval;

typedef struct {
    const Scores *scores;
    const Flow *flow;
    Padding flag;           /* all but its polarity */
    bool reads_query;       /* the flag at the query's own slot */
    bool has_conflict;      /* between several sources: then none counts */
    Rewrite *trusts_biases; /* if set, a float that is made of nothing that hides counts as of the size of a score */
    const Term *pinned;     /* unless NULL, a condition that is taken to be `pinned_truth` */
    bool pinned_truth;
    /* Band i holds the distances, key minus the query's slot, from starts[i] up to starts[i + 1]. */
    int band_count;
    int64_t starts[MAX_BANDS];
} Cases;

typedef struct {
    bool key_passes; /* the flag's test */
    int band;
    int query_passes; /* the same at the query's own slot: 0, 1 or QUERY_UNKNOWN */
} Case;

/* One that follows reductions over the keys. */
Tracer key_tracer(Rewrite *rw, const Scores *scores, Arena *arena);

Cases cases_of(const Scores *scores, const Flow *flow, const Term *term);
/* False if no query and key are that far apart, given the sizes. */
bool band_occurs(const Cases *cases, int band);
Interval evaluate_case(const Cases *cases, const Term *term, Case when);

/* interval.c */

/* What an element that is not understood may be: anything that a bias can be, down to minus infinity. */
Interval interval_unknown(DType dtype);
/* Of a term without operands, in any case. */
Interval interval_of_leaf(const Term *term);
Interval interval_hull(Interval a, Interval b);
/* Applies an operator of term.h that works element by element. */
Interval interval_apply(TermKind kind, DType dtype, const Interval *operands);

#endif
