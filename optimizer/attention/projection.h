#ifndef OPTIMIZER_ATTENTION_PROJECTION_H
#define OPTIMIZER_ATTENTION_PROJECTION_H

/* A product with a constant weight, and its bias. Weights are joined and reordered as recipes, when they are saved. */

#include "optimizer/rewrite.h"

/* A MatMul's weight has a column for each output. The tensors of MatMulNBits, and the bias, have a row. */
typedef enum { PART_WEIGHT, PART_SCALES, PART_ZERO_POINTS, PART_BIAS, PART_COUNT } ProjectionPart;

typedef struct {
    const Node *product;
    Value *input; /* [..., depth], from before any Reshape of the leading axes */
    Value *result;
    int64_t width;
    bool quantised;
    const Tensor *parts[PART_COUNT]; /* NULL for one that is absent */
    const char *names[PART_COUNT];   /* of the tensors that each is made of, so that an error can name them */
} Projection;

bool projection_ending_at(Rewrite *rw, Value *result, Projection *projection);

/* Follows the data upwards to the first product with a weight; NULL if it comes from none. */
Value *nearest_projected(Rewrite *rw, Value *value);

/* Makes one product, and a Split, of the projections behind the queries, keys and values that can share one.
 * An operand that is itself a projection's result is updated. */
void join_projections(Rewrite *rw, BlockReport *block, Value **const operands[3]);

/* The same projection with these outputs, in this order: [..., count]. */
Value *build_reordered(Rewrite *rw, const Projection *projection, const int64_t *columns, int64_t count);

/* NULL for a part that is absent. */
Value *build_part(Rewrite *rw, const Projection *projection, ProjectionPart part);

/* Splits the last axis. Returns the node. */
Node *build_split(Builder *build, Value *value, int count, const int64_t *sizes);

#endif
