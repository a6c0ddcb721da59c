#ifndef OPTIMIZER_PRECISION_CONVERT_H
#define OPTIMIZER_PRECISION_CONVERT_H

/*
 * --dtype. First each node is planned to be *narrow*, so that all its floats take the new type, or to keep its types.
 * Then Casts are put wherever the two kinds meet.
 */

#include "ops/op.h"
#include "optimizer/passes.h"

/* Where a float's elements come from, which says how much range and precision they need. */
typedef enum {
    ORIGIN_CONSTANT,
    ORIGIN_POSITIONS, /* integers and the caller's inputs, before any weight: angles, masks, counts */
    ORIGIN_STATISTIC, /* a sum over many elements, or a product with a number beyond the new type */
    ORIGIN_ACTIVATION,
} Origin;

/* How a value reaches the scores of a softmax. The further on in this list, the less range it may use. */
typedef enum { SCORE_NONE, SCORE_WHOLE_BIAS, SCORE_TERM } ScoreRole;

typedef struct {
    DType original;
    Origin origin;
    ScoreRole score_role;
    bool may_overflow; /* it stems from a number beyond the new type, as a mask does */
    bool is_delicate;
    bool is_cache;
    bool has_wide_reader;
    Value *narrowed, *restored; /* the value in the new type and in its original one, once they are made */
} ValuePlan;

typedef enum {
    PRECISION_KEPT,
    PRECISION_AS_READERS, /* it only moves elements, so either type will do */
    PRECISION_NARROW,
} Precision;

typedef struct {
    Rewrite *rw;
    DType dtype;
    ValuePlan *values; /* by id, for those that were there before any edit */
    Precision *nodes;
    uint32_t node_count;
} Conversion;

static inline ValuePlan *plan_of(const Conversion *conversion, const Value *value)
{
    return &conversion->values[value->id];
}

/* Floats other than float64. */
bool is_convertible(DType dtype);
/* False if it would become infinite, or lose most of its digits by being tiny. */
bool number_fits(double number, DType dtype);

/* False for an operator that we do not know, and for a faulty node in a branch. All below take that to mean "no". */
bool is_understood(const Node *node);
/* True if both the ONNX schema and ONNX Runtime let the node work in this type. */
bool operator_takes(const Node *node, DType dtype);
/* Products, norms and attention: worth converting whatever they read. */
bool is_layer_operator(const Node *node);
bool only_moves_elements(const Node *node);

/* Sets `is_cache` on the model's inputs and outputs that hold keys and values from step to step. */
void find_cache(Conversion *conversion);
void plan_precision(Conversion *conversion);

/* Of the finite elements. */
Status largest_magnitude(Rewrite *rw, const Tensor *tensor, float *largest);
/* Fails, naming the weight, if its largest magnitude is beyond the new type. */
Status check_weight_fits(const Conversion *conversion, const Value *weight, float largest);

#endif
