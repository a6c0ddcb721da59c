#ifndef SIMPLIFY_BUILDER_H
#define SIMPLIFY_BUILDER_H

/*
 * Adds nodes to a graph of opset 13 or later, inferring each as it is made. The first failure is kept in `status`,
 * and later calls still return values, so a rewrite reads as a formula and is checked once.
 */

#include "graph/graph.h"

enum { BUILDER_OPSET = 13 };

typedef struct {
    Graph *graph;
    Node *before;       /* new nodes go here, or last if NULL; graph_sort mends any other order */
    const char *prefix; /* of their names */
    Status status;
    Error *err;
} Builder;

/* An argument list as two arguments: its length and its items. */
#define VALUES(...)                                                                                                    \
    (int)(sizeof((Value *[]){__VA_ARGS__}) / sizeof(Value *)), (Value *[])                                             \
    {                                                                                                                  \
        __VA_ARGS__                                                                                                    \
    }
#define INTS(...)                                                                                                      \
    (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), (int64_t[])                                             \
    {                                                                                                                  \
        __VA_ARGS__                                                                                                    \
    }
#define DIMS(...)                                                                                                      \
    (int)(sizeof((Dim[]){__VA_ARGS__}) / sizeof(Dim)), (Dim[])                                                         \
    {                                                                                                                  \
        __VA_ARGS__                                                                                                    \
    }

/* In two steps, with the attributes set between them. Inputs may be NULL. build_end returns the first output. */
Node *build_begin(Builder *builder, const char *domain, const char *op_type, int count, Value *const *inputs);
Value *build_end(Builder *builder, Node *node, int output_count);

/* A standard operator with one output and no attributes. */
Value *build_op(Builder *builder, const char *op_type, int count, Value *const *inputs);
#define BUILD(builder, op_type, ...) build_op(builder, op_type, VALUES(__VA_ARGS__))

Value *build_constant(Builder *builder, const Tensor *tensor);
Value *build_scalar(Builder *builder, DType dtype, double value);
/* An int64 list. */
Value *build_ints(Builder *builder, int count, const int64_t *values);

/* Those that would change nothing return their input. */
Value *build_cast(Builder *builder, Value *value, DType dtype);
Value *build_transpose(Builder *builder, Value *value, int rank, const int64_t *permutation);
Value *build_unsqueeze(Builder *builder, Value *value, int count, const int64_t *axes);
Value *build_concat(Builder *builder, int axis, int count, Value *const *parts);
Value *build_slice(Builder *builder, Value *value, int axis, int64_t start, int64_t end);
/* Gather, GatherElements and the like: an operator whose only attribute is `axis`. */
Value *build_on_axis(Builder *builder, const char *op_type, int axis, int count, Value *const *inputs);
/* Any Reduce operator, over one axis or, with REDUCE_ALL, over all. */
enum { REDUCE_ALL = MAX_RANK };
Value *build_reduce(Builder *builder, const char *op_type, Value *value, int axis, bool keep_axis);

/* True if the size can be computed from the shapes of the model's inputs alone. */
bool dim_is_buildable(Dim dim);
/* Sizes as an int64 list, or one as a scalar, computed from the shapes that they stem from. */
Value *build_shape(Builder *builder, int count, const Dim *dims);
Value *build_size(Builder *builder, Dim dim);
/* A list of one. Makes no use of the equalities between sizes, so that a guard can check one. */
Value *build_size_as_written(Builder *builder, Dim dim);
/* Reshape's second input for these sizes, if constants, 0 for "as before" and one -1 can stand for them. */
bool constant_reshape_target(const Value *value, int rank, const Dim *dims, int64_t *target);
Value *build_reshape(Builder *builder, Value *value, int rank, const Dim *dims);
Value *build_expand(Builder *builder, Value *value, int rank, const Dim *dims);
/* The int64 numbers start, start + 1, ... below `end`. */
Value *build_range(Builder *builder, Dim start, Dim end);

#endif
