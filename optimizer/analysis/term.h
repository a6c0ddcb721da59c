#ifndef OPTIMIZER_ANALYSIS_TERM_H
#define OPTIMIZER_ANALYSIS_TERM_H

/*
 * What one element is, as a formula. Tracing composes index maps, so nodes that only move elements leave no mark, and
 * all spellings of a mask or a rotation give much the same term. What it cannot see through becomes a load.
 */

#include "graph/table.h"
#include "ops/op.h"
#include "optimizer/analysis/element.h"

typedef enum {
    TERM_LOAD, /* the element `at` itself */
    TERM_NUMBER,
    TERM_INTEGER,
    TERM_NONNEGATIVE, /* 1 if `integer` >= 0, else 0 */
    TERM_CAST,        /* to `dtype` */
    TERM_NEGATE,
    TERM_NOT,
    TERM_COS,
    TERM_SIN,
    TERM_ADD,
    TERM_SUB,
    TERM_MUL,
    TERM_DIV,
    TERM_MIN, /* also And */
    TERM_MAX, /* also Or */
    TERM_LESS,
    TERM_EQUAL,
    TERM_SELECT,
    TERM_MIN_OVER_KEYS, /* the operand, for every value of the tracer's key index */
    TERM_MAX_OVER_KEYS,
    TERM_SUM_OVER_KEYS,
} TermKind;

enum { MAX_OPERANDS = 3 };

typedef struct Term {
    TermKind kind;
    DType dtype;
    int size; /* as a tree; capped, so that walks need no memory of their own */
    double number;
    Dim integer;
    const struct Term *operands[MAX_OPERANDS];
    Element at; /* the element that it describes; a part of one node's formula has no value here */
} Term;

typedef struct {
    Arena *arena;
    DimPool *pool;
    Dim key, key_count; /* the one axis over which reductions are followed, if any */
    /* Either may be NULL. A trace still follows an opaque value to what it is a copy of, but ends at a leaf. */
    bool (*is_opaque)(const Value *value, const void *context);
    bool (*is_leaf)(const Value *value, const void *context);
    const void *context;
    Table terms, numbers, *patterns;
    int depth;
} Tracer;

/* `patterns` remembers what was found in constants, and may outlive the tracer. */
Tracer tracer_create(Arena *arena, DimPool *pool, Table *patterns);

const Term *trace(Tracer *tracer, Element element);

/* For a load of what a function such as PRIMITIVE_EXP gives, that function's argument; otherwise NULL. */
const Term *term_argument(Tracer *tracer, const Term *term, Primitive function);
/* The term before any casts between floats. */
const Term *term_before_casts(const Term *term);

/* True if an input of the elementwise node that makes `of` is one known number wherever `of` can be. */
bool input_is_uniform(Tracer *tracer, const Element *of, int input, double *number);

/* Moves to the element that this one is a copy of. False, with no change, if its node does more or cannot be followed.
 */
bool step_back(Tracer *tracer, Element *element);

/* For the result of a lookup: its dependence on the data, with each combined axis at the address that the indices give.
 */
bool read_addresses(Tracer *tracer, const Element *result, Dependence *data);

/* An integer term as an index. One that is no polynomial becomes an atom, which term_of_atom turns back. */
Dim term_as_dim(Tracer *tracer, const Term *term);
const Term *term_of_atom(const Tracer *tracer, const Atom *atom);

/* Along one axis of an assignment's target: the entries start, start + step and so on, `count` of them. */
typedef struct {
    Dim start, step, count;
    int update_axis; /* that runs over them; -1 if there is one entry */
} Stretch;

typedef struct {
    int depth; /* the axes after these are written in full */
    Stretch stretches[MAX_RANK];
} Assignment;

/* Of all its inputs. */
bool node_ranks_are_known(const Node *node);
/* False unless such a ScatterND assigns to a slice. */
bool read_assignment(Tracer *tracer, const Node *node, Assignment *assignment);

/* For the tracer's own files. */
/* For the result of a ScatterND that assigns to a slice: whether the element is written, and which update it gets. */
const Term *locate_update(Tracer *tracer, const Element *result, Element *update);
const Term *term_number(Tracer *tracer, DType dtype, double number);
const Term *term_integer(Tracer *tracer, DType dtype, Dim integer);
const Term *term_nonnegative(Tracer *tracer, Dim integer);
/* Works out what can be worked out at once. NULL if an operand is, or the term grows too large. */
const Term *term_apply(Tracer *tracer, TermKind kind, DType dtype, const Term *a, const Term *b);
/* NULL unless both are indices. */
const Term *term_remainder(Tracer *tracer, const Term *a, const Term *b);
const Term *term_select(Tracer *tracer, const Term *condition, const Term *chosen, const Term *otherwise);
/* Sets the index to 0 along each axis on which a constant only repeats itself, as after a folded Expand. */
void ignore_repeats(Tracer *tracer, Element *element);
/* A formula for an element of a constant that is uniform, counts up, or is banded; otherwise NULL. */
const Term *term_of_constant(Tracer *tracer, const Element *element);

#endif
