#ifndef OPTIMIZER_FORMULA_H
#define OPTIMIZER_FORMULA_H

/*
 * What elementwise float arithmetic computes, as a sum of products of powers. Every spelling of one expression gives
 * the same formula: x / s and x * (1 / s), x * x and Pow(x, 2), (x - m) * s and x * s - m * s. Casts between floats
 * and broadcasts are looked through, so the caller compares shapes.
 */

#include "graph/graph.h"

enum { MAX_FACTORS = 6, MAX_TERMS = 10 };

/* The caller numbers its symbols from 0. */
enum { MAX_SYMBOLS = 5 };

typedef struct {
    Value *value;
    double exponent;
} Factor;

typedef struct {
    double coefficient;
    double powers[MAX_SYMBOLS]; /* of the caller's symbols */
    int count;
    Factor factors[MAX_FACTORS]; /* the values that could not be looked into, by id */
} Summand;

typedef struct {
    int count;
    Summand terms[MAX_TERMS];
} Formula;

typedef struct FormulaReader FormulaReader;

/* The caller embeds this as the first member of its own state. */
struct FormulaReader {
    /* Gives the formula of a value that means something to the caller. False for any other. */
    bool (*recognise)(FormulaReader *reader, Value *value, Formula *formula);
    /* May put a symbol in the place of a sum whose root or reciprocal is taken. Optional. */
    void (*abbreviate)(FormulaReader *reader, Formula *base);
    double rounding; /* the relative error of the coarsest number read so far */
    int steps_left;
};

/* Always succeeds: what cannot be looked into is a factor. */
void formula_read(FormulaReader *reader, Value *value, Formula *formula);
/* The same from within `recognise`. */
void formula_read_operand(FormulaReader *reader, Value *value, Formula *formula);

Formula formula_of_number(double number);
Formula formula_of_symbol(int symbol, double coefficient);
/* These three return false if the result is too long, or no such formula. */
bool formula_add_term(Formula *sum, const Summand *term);
bool formula_multiply(Formula *product, const Formula *other);
bool formula_raise(FormulaReader *reader, Formula *formula, double exponent);

/* True if the term has exactly these powers of the symbols. */
bool term_has_powers(const Summand *term, const double *powers);
bool term_same_factors(const Summand *a, const Summand *b);
/* Removes the term that has these powers and no other factor, and returns its coefficient; 0 if there is none. */
double formula_take(Formula *formula, const double *powers);
#define POWERS(...) ((const double[MAX_SYMBOLS]){__VA_ARGS__})

/* True if they differ by no more than `tolerance`, relatively, or than the rounding of the numbers read explains. */
bool nearly_equal(const FormulaReader *reader, double a, double b, double tolerance);

/* True for the operators that a formula looks through. */
bool is_arithmetic(const Node *node);
/* The value before any casts between floats. */
Value *before_float_casts(Value *value);

enum { MAX_NEIGHBOURS = 32 };

/* A few values near one another, nearest first, each once. */
typedef struct {
    int count;
    Value *values[MAX_NEIGHBOURS];
} Neighbours;

void add_neighbour(Neighbours *neighbours, Value *value);
/* Adds the results of the nodes in the value's graph that read it and pass `test`. */
void add_readers(Neighbours *neighbours, const Value *value, bool (*test)(const Node *node));

#endif
