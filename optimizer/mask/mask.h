#ifndef OPTIMIZER_MASK_MASK_H
#define OPTIMIZER_MASK_MASK_H

/* What is added to the scores, as key padding, causality, a window, and whatever is none of these. */

#include "optimizer/analysis/columns.h"
#include "optimizer/rewrite.h"

/* A score this far down has no weight. It is the weakest value that models use to mean "never". */
#define MASKED_SCORE (-10000.0)

typedef struct {
    Element at; /* indexed by the Scores' row, head, position and key */
    double factor;
    double fill; /* unless 0, the addend is 0 or this, and this replaces the score instead of adding to it */
} Addend;

/* From the Softmax backwards. */
typedef VECTOR(Addend) Addends;

/* An element of the scores. The last query stands at the last key, so query s has the slot s + key_count - length. */
typedef struct {
    Frame queries;
    Dim key_count, key;
} Scores;

Dim own_slot(const Scores *scores);

typedef enum { TEST_EQUAL, TEST_LESS, TEST_GREATER } TestKind;

/* Which keys are real: those where `source <test> constant` comes out as `real_if`. */
typedef struct {
    Value *source; /* batch * key_count elements; NULL if no key is padding */
    TestKind test;
    double constant;
    bool real_if;
    bool is_declared; /* by the caller, in an input for that purpose. Otherwise the hidden tokens' own values count */
    bool assumes_binary; /* the graph does arithmetic on it, which was followed for 0 and 1 alone */
} Padding;

/* How many keys a query sees on each side of its own. */
typedef struct {
    int64_t before, after;
    bool is_all; /* there is such a window, and the residual does nothing else */
} Window;

typedef struct {
    Padding padding;
    bool causal;
    int64_t window; /* keys that a query sees, its own included; 0 for all */
    int64_t ahead;  /* the same, forwards. Only within the analysis */
    Window both_sides;
    Addends residual;           /* still to be added */
    bool padded_queries_differ; /* the description holds for real queries only */
    bool own_key_in_doubt;      /* the residual is not proved to leave a real query its own key */
    bool is_weak;               /* some key is hidden by a score that a large product could outweigh */
    double padded_score;        /* what every padded key gets; NaN if that is not one known number */
    double shift;               /* what all the keys that are seen get, and the description leaves out */
} Mask;

/* In self-attention each query is one of the keys. */
Mask mask_analyse(Rewrite *rw, const Scores *scores, const Addends *addends, bool self_attention);

bool same_padding(const Padding *a, const Padding *b);
/* The same tokens as `padding`, on the premise that its source holds only 0 and 1. */
Padding as_binary(const Padding *padding);
/* True if an element, indexed by the scores' row and key, is always the one number `*value` at padded keys. */
bool value_at_padding(Rewrite *rw, Arena *arena, const Scores *scores, const Padding *padding, Element element,
                      double *value);

/* As a mask is that is worked out as 0 times infinity. */
bool addends_may_be_nan(Rewrite *rw, const Scores *scores, const Addends *addends);

/* Which numbers addends can reach, beyond those of the size of a score. */
typedef enum {
    REACHES_POSITIONS = 1, /* they grow with the length, as ALiBi does */
    REACHES_HUGE = 2,      /* finite ones that hide a key */
    REACHES_INFINITY = 4,
    REACHES_HIDING = REACHES_HUGE | REACHES_INFINITY,
} Reach;

unsigned reach_of_addends(Rewrite *rw, const Addends *addends);

/* mask_build.c */

/* False if an addend's layout is none that build_bias can bring into shape. */
bool addend_is_buildable(const Scores *scores, const Addend *addend);
/* Moves an element that is broadcast to `whole` to an equal one with such a layout. False if there is none. */
bool make_buildable(Rewrite *rw, const Scores *scores, const Element *whole, Element *element);
/* Stops the run unless the value holds only 0 and 1. */
void guard_binary(Rewrite *rw, Value *source);
/* bool [batch, key_count]. Brings the guard that it needs. */
Value *build_real_keys(Rewrite *rw, const Scores *scores, const Padding *padding);
/* Of those, the slots of the queries: [batch, length]. */
Value *build_last_keys(Builder *build, Value *real_keys, Dim length);
/* The sum as [batch or 1, heads or 1, length or 1, key_count or 1]. */
Value *build_addends(Rewrite *rw, const Scores *scores, const Addends *addends, DType dtype);

typedef enum {
    BIAS_PADDING = 1,
    BIAS_CAUSAL = 2,
    BIAS_WINDOW = 4,
    BIAS_UNCENTRED = 8, /* beside a sink, adding the same to every key is a change */
} BiasParts;

/* The residual and the given parts as [batch or 1, heads or 1, length, key_count], or NULL if all is 0. */
Value *build_bias(Rewrite *rw, const Scores *scores, const Mask *mask, unsigned parts, DType dtype);
/* From int64 [rows, length], each token's position, to [rows, 1, length, length]. */
Value *build_window_bias(Builder *build, Value *positions, Window window, DType dtype);
/* Gives a bias build_bias's shape. */
Value *build_whole_bias(Builder *build, const Scores *scores, Value *bias);
/* True if a bias would lose digits in the type that it ends up in, unless its largest in each row is taken off. */
bool bias_needs_centring(Rewrite *rw, const Addends *addends, DType dtype);

#endif
