#ifndef OPTIMIZER_NORMS_H
#define OPTIMIZER_NORMS_H

/* Reads a value as a layer norm or an RMS norm of x over its last axes. */

#include "optimizer/formula.h"

typedef struct {
    FormulaReader reader;
    Value *x;
    int axis;      /* the first of the normalised ones */
    int64_t width; /* the elements that are normalised together */
    /* Learned from the root that a value divides by. */
    bool is_centred;
    double epsilon;
} Norm;

/* The norm's result is multiplied by `scale`, and `bias` is added. Their factors vary along the normalised axes only.
 */
typedef struct {
    Formula scale, bias;
} Affine;

#define DEFAULT_NORM_EPSILON 1e-5F

bool is_rms_norm(const Node *node);
bool is_mean(const Node *node);
/* True for the reductions that a mean or a variance can be spelled with. */
bool is_summation(const Node *node);
/* The first axis that a reduction or an RMS norm covers, if it covers the last ones; otherwise -1. */
int first_reduced_axis(const Node *reduction);

/* False unless the reduction or RMS norm sums some power of x or of x less its mean, over axes of a fixed size. */
bool norm_start(Norm *norm, Value *x, const Node *reduction);
/* True if the value is scale * norm(x) + bias. */
bool norm_read(Norm *norm, Value *value, Affine *affine);
/* The one value that a scale or a bias is, or NULL. */
Value *sole_factor(const Norm *norm, const Formula *formula);

#endif
